"""Adjustments of p-values and intervals for multiple comparisons."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import special

from glmkit.array_types import Array, IntArray
from glmkit.errors import Option, RequestError, validate_choice
from glmkit.inference.hypothesis_tests.hypotheses import to_test_scale
from glmkit.inference.joint_estimates import EstimateSummary, validate_result_size
from glmkit.inference.labeled_estimates import LabeledEstimates
from glmkit.inference.wald import (
    BOUND_COLUMNS,
    compute_chi_squared_or_f_test,
    compute_critical_value,
    compute_upper_tail,
)

_METHOD_LABELS = {
    "bonferroni": "Bonferroni's method",
    "holm": "Holm's method",
    "bh": "the Benjamini-Hochberg method",
    "tukey": "Tukey's single-step method",
}
_METHOD_ALIASES = {"fdr": "bh", "benjamini-hochberg": "bh", "single-step": "tukey"}


def adjust_for_multiplicity(
    estimates: LabeledEstimates, method: str | None, level: float
) -> LabeledEstimates:
    """Adjust the p-values by ``method``. Bonferroni's and Tukey's also adjust Wald intervals."""
    if method is None or (isinstance(method, str) and method == "none"):
        return estimates
    if isinstance(method, str):
        method = method.lower().replace("_", "-")
        method = _METHOD_ALIASES.get(method, method)
    validate_choice("adjust", method, _METHOD_LABELS)
    assert method is not None
    overrides, label = estimates.overrides, _METHOD_LABELS[method]
    has_custom_intervals = "conf_low" in overrides and "p_value" not in overrides
    is_wald = not (estimates.is_equivalence_test or has_custom_intervals)
    if method == "tukey" and (not is_wald or estimates.scale.is_one_sided):
        raise RequestError(
            t"Tukey's method is for two-sided Wald tests. Use {Option('adjust', 'holm')}."
        )
    summary = estimates.joint_estimates.summarize(estimates.scale, level)
    p_values = summary.columns["p_value"].copy()
    if estimates.is_equivalence_test:
        p_values = compute_upper_tail(overrides["statistic"], summary.df)
    is_tested = np.isfinite(p_values)
    if not (test_count := int(is_tested.sum())):
        raise RequestError(t"These estimates have no p-values to adjust. Omit {Option('adjust')}.")
    unadjusted, individual_level = p_values[is_tested], None
    if method == "tukey":
        p_values[is_tested], individual_level = _adjust_single_step(
            estimates, summary, np.flatnonzero(is_tested), level
        )
    elif method == "bonferroni":
        p_values[is_tested] = np.minimum(test_count * unadjusted, 1)
        individual_level = 1 - (1 - level) / test_count
    else:
        p_values[is_tested] = _adjust_stepwise(unadjusted, method)
    if not is_wald:
        note = f"{estimates.override_note} P-values alone are adjusted, by {label}."
        return replace(estimates, overrides=overrides | {"p_value": p_values}, override_note=note)
    overrides = {"p_value": p_values}
    if individual_level is not None:
        columns = estimates.joint_estimates.summarize(estimates.scale, individual_level).columns
        overrides |= {name: columns[name] for name in BOUND_COLUMNS}
    note = (
        f"P-values are adjusted for {test_count:,} comparisons by {label}; the {100 * level:g}% "
        f"intervals are {'not' if individual_level is None else 'too'}."
    )
    return replace(estimates, overrides=overrides, override_note=note)


def _adjust_single_step(
    estimates: LabeledEstimates, summary: EstimateSummary, rows: IntArray, level: float
) -> tuple[Array, float]:
    """Compute the max-t p-values of ``rows``, and the level that each interval needs."""
    validate_result_size(len(rows), len(rows), "The covariance of these estimates")
    unadjusted, df = summary.columns["p_value"][rows], float(summary.df[rows].max())
    statistics = np.abs(summary.columns["statistic"][rows])
    if "df" in summary.columns:
        # Each row is put on common degrees of freedom with its own p-value unchanged.
        statistics = -special.stdtrit(df, unadjusted / 2)
    covariance = to_test_scale(estimates)[0].take(rows).compute_covariance()
    compute_survival = _build_max_t_survival_function(covariance, df)
    p_values = np.clip(
        list(map(compute_survival, statistics)), unadjusted, np.minimum(len(rows) * unadjusted, 1)
    )
    # Bisection between the unadjusted critical value and Bonferroni's.
    bracket = [compute_critical_value(1 - (1 - level) / count, df) for count in (1, len(rows))]
    for _ in range(40):
        middle = (bracket[0] + bracket[1]) / 2
        bracket[int(compute_survival(middle) <= 1 - level)] = middle
    return p_values, 1 - 2 * float(compute_upper_tail(bracket[1], df))


def _adjust_stepwise(p_values: Array, method: str) -> Array:
    """Adjust by the step-down ``method`` "holm", or the step-up method "bh"."""
    order, test_count = np.argsort(p_values), len(p_values)
    ranked, ranks = p_values[order], np.arange(1, test_count + 1)
    if method == "holm":
        ranked = np.maximum.accumulate(ranked * (test_count + 1 - ranks))
    else:
        ranked = np.minimum.accumulate((ranked * test_count / ranks)[::-1])[::-1]
    result: Array = np.minimum(ranked, 1)[np.argsort(order)]
    return result


def _build_max_t_survival_function(covariance: Array, df: float) -> Callable[[float], float]:
    """Build the survival function of the largest of some correlated |t| statistics.

    The statistics are a radius, whose distribution is known, times the projections of a direction.
    Only the direction is integrated numerically, so the tails keep their relative accuracy
    (Somerville, Multiple testing and simultaneous confidence intervals, 1997).
    """
    from scipy.stats import qmc

    errors = np.sqrt(covariance.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(errors, errors))
    is_positive = eigenvalues > 1e-12 * len(eigenvalues)
    root = eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])
    rank = root.shape[1]
    sobol, maxima = qmc.Sobol(rank, rng=0), []
    for _ in range(int(np.clip(2e8 / (root.size * 4096), 2, 64))):
        directions = special.ndtri(np.clip(sobol.random(4096), 1e-12, 1 - 1e-12))
        maxima.append(np.abs(directions @ root.T).max(1) / np.linalg.norm(directions, axis=1))
    projections = np.sort(np.concatenate(maxima)).reshape(2048, -1).mean(1)
    return lambda t: float(
        compute_chi_squared_or_f_test(np.square(t / projections), rank, df)[1].mean()
    )
