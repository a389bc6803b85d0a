"""In-sample goodness of fit: the chi-squared tests, dispersions and variants of R²."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from glmkit.array_types import Array
from glmkit.checks.effect_projection import iter_row_slices
from glmkit.checks.exposure import ExposureChecker
from glmkit.checks.model_structure import is_single_trial
from glmkit.checks.moments import build_block_evaluator
from glmkit.checks.posterior_models import build_central_model
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.null_model import fit_baseline_model
from glmkit.fitting.statistics import (
    compute_deviance,
    compute_log_likelihood,
    compute_pearson_statistic,
)
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import Uncertainty
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights

# A row is sparse if its expected count is below _MIN_EXPECTED_COUNT. The chi-squared approximation
# is adequate up to _MAX_SPARSE_FRACTION of such rows.
_MAX_SPARSE_FRACTION = 0.2
_MIN_EXPECTED_COUNT = 5.0
# The first-order bias of a unit deviance is capped here, since it diverges as the mean goes to 0.
_MAX_UNIT_DEVIANCE_BIAS = 0.25


@dataclass(frozen=True)
class FitMeasure:
    """One row of the goodness-of-fit table."""

    name: str
    value: float
    _: KW_ONLY
    df: float | None = None
    p_value: float | None = None


class _OutcomeSums(NamedTuple):
    """Weighted sums over the rows. Unless they are proportions, outcomes and means are centered.

    ``deviance_bias`` approximates the expected deviance minus its degrees of freedom, as a sixth
    of each row's squared coefficient of variation.
    """

    weight: float
    y: float
    squared_y: float
    squared_error: float
    fitted: float
    y_times_fitted: float
    sparse_count: float
    deviance_bias: float


def compute_goodness_of_fit(
    model: FittedModel, uncertainty: Uncertainty
) -> tuple[list[FitMeasure], list[str]]:
    """Compute the measures that apply to ``model``, and notes on their validity."""
    if model.mixed is not None:
        return _compute_mixed_measures(model, uncertainty)
    model = build_central_model(model, uncertainty)
    notes: list[str] = []
    family, baseline, df = model.family, fit_baseline_model(model), model.df_residual
    explained = FitMeasure(
        "deviance_explained", 1 - compute_deviance(model) / np.float64(baseline.deviance)
    )
    if family.is_categorical:
        measures = [FitMeasure("deviance", compute_deviance(model), df=df), explained]
    else:
        sums = _sum_outcomes(model)
        is_dependent = uncertainty.build_total_variance(model) is not None
        measures, notes = _compute_chi_squared_measures(model, sums, is_dependent)
        measures += [explained, *_iter_r_squared_measures(model, sums)]
    is_discrete = family.support.whole or family.is_trial_based or family.is_categorical
    if family.has_likelihood and is_discrete:
        ratio = compute_log_likelihood(model) / np.float64(baseline.log_likelihood)
        measures.append(FitMeasure("mcfadden_r_squared", 1 - ratio))
    if isinstance(uncertainty, Posterior):
        notes.append(
            "These are the measures at the posterior means of the parameters. r_squared() gives "
            "the posterior of R²."
        )
    reference = "intercept-only model" if baseline.has_intercept else "model with no terms"
    return measures, [*notes, f"The fractions explained are relative to the {reference}."]


def _compute_mixed_measures(
    model: FittedModel, uncertainty: Uncertainty
) -> tuple[list[FitMeasure], list[str]]:
    """Compute Nakagawa and Schielzeth's (2013) two R², and the conditional deviance."""
    from glmkit.inference import variance_decomposition

    marginal = conditional = np.nan
    if isinstance(uncertainty, Posterior):
        points, center = uncertainty.points, "posterior means"
        fixed = _compute_fixed_variances(model, uncertainty)
    else:
        points, center = model.parameters[None], "modes"
        fixed = np.array([variance_decomposition.compute_fixed_variance(model)])
    if reason := variance_decomposition.explain_undefined_decomposition(model.family):
        note = f"The marginal and conditional R² are undefined: {reason}."
    elif np.isnan(fixed).any():
        note = "The marginal and conditional R² are undefined: a coefficient is infinite."
    else:
        decomposition = variance_decomposition.decompose_variance(model)
        explained = fixed + decomposition.compute_random_variances(points).sum(1)
        total = explained + decomposition.compute_distribution_variance(points)
        marginal, conditional = np.median([fixed / total, explained / total], 1).tolist()
        note = (
            "The marginal R² is the fraction of the variance, on the link scale, that the fixed "
            "terms explain. The conditional R² adds the random effects. The unexplained variance "
            f"is {decomposition.description}."
        )
        if isinstance(uncertainty, Posterior):
            note += " Both are posterior medians."
    measures = [
        FitMeasure("marginal_r_squared", marginal),
        FitMeasure("conditional_r_squared", conditional),
        FitMeasure("deviance", compute_deviance(build_central_model(model, uncertainty))),
    ]
    deviance_note = (
        f"The deviance is conditional on the {center} of the effects, so it has no chi-squared "
        "distribution. check() has valid tests."
    )
    return measures, [note, deviance_note]


def _compute_fixed_variances(model: FittedModel, posterior: Posterior) -> Array:
    """Compute, in each draw, the variance over the rows of the first predictor's fixed terms."""
    coefficients = posterior.points[:, model.specification.parameter_layout.slices[0]]
    # Sums about the first row's values avoid cancellation.
    origin = next(
        model.rows.map(lambda block: block.take(slice(1)).designs[0].matvec(coefficients))
    )

    def sum_block(block: ModelBlock) -> Array:
        sums, frequencies = 0.0, apply_weights(1.0, block.observed.frequency, len(block))
        for rows in iter_row_slices(len(block), len(coefficients)):
            values = block.designs[0].take(rows).matvec(coefficients) - origin
            sums += np.array([values @ frequencies[rows], np.square(values) @ frequencies[rows]])
        return np.asarray(sums)

    (totals, squares), count = model.rows.sum(sum_block), model.row_counts.observation_count
    variances: Array = (squares - np.square(totals) / count) / (count - 1)
    return variances


def _compute_chi_squared_measures(
    model: FittedModel, sums: _OutcomeSums, is_dependent: bool
) -> tuple[list[FitMeasure], list[str]]:
    """Compute the Pearson and deviance statistics, with their tests, dispersions and notes."""
    family, df = model.family, model.df_residual
    statistics = {"pearson": compute_pearson_statistic(model), "deviance": compute_deviance(model)}
    # With several linear predictors, the deviance is -2 log-likelihood, which is not chi-squared.
    chi_squared_names = list(statistics) if len(family.predictors) == 1 else ["pearson"]
    is_discrete = family.support.whole or family.is_trial_based
    # A statistic that estimates the dispersion cannot also test it.
    is_testable = is_discrete and not (family.has_pearson_dispersion or is_dependent) and df > 0
    exposure, p_values, note = ExposureChecker(model, None), {}, None
    if is_testable and exposure.is_binary and exposure.ends_at_event:
        note = (
            "Follow-up ends at the event, so the counts are not Poisson: the chi-squared tests do "
            "not apply, and neither dispersion is near 1 in a true model. check() has valid tests."
        )
    elif is_testable:
        is_sparse = sums.sparse_count > _MAX_SPARSE_FRACTION * model.row_counts.observation_count
        is_biased = sums.deviance_bias > np.sqrt(2 * df)
        invalid_names = [
            name for name in chi_squared_names if is_biased and (is_sparse or name == "deviance")
        ]
        p_values = {name: float(special.chdtrc(df, statistics[name])) for name in chi_squared_names}
        p_values |= dict.fromkeys(invalid_names, np.nan)
        note = _explain_small_counts(model, invalid_names, is_sparse)
    elif is_discrete and is_dependent:
        note = "The rows are not independent, so the chi-squared tests do not apply."
    measures = [
        FitMeasure(name, value, df=df, p_value=p_values.get(name))
        for name, value in statistics.items()
    ]
    measures += [
        FitMeasure(f"{name}_dispersion", statistics[name] / df if df > 0 else np.nan)
        for name in chi_squared_names
    ]
    return measures, [note] if note else []


def _explain_small_counts(
    model: FittedModel, invalid_names: list[str], is_sparse: bool
) -> str | None:
    """Return a note if small expected counts invalidate or impair the chi-squared tests."""
    if is_single_trial(model):
        return (
            "For ungrouped 0/1 data the Pearson and deviance tests and dispersions are invalid, "
            "whatever their p-values. check() has a valid test of fit."
        )
    if invalid_names:
        return (
            f"The expected counts are too small for a chi-squared test on {model.df_residual:,.0f} "
            f"degrees of freedom, so there is no {' or '.join(invalid_names)} p-value. "
            "check() has valid tests."
        )
    if is_sparse:
        return (
            "Many rows have an expected count below 5, so the p-values are approximate, especially "
            "the deviance's. check() has tests that do not need large counts."
        )
    return None


def _sum_outcomes(model: FittedModel) -> _OutcomeSums:
    evaluate_block, family = build_block_evaluator(model), model.family
    center = 0.0 if family.is_trial_based else family.outcome.mean

    def sum_block(block: ModelBlock) -> Array:
        rows, observed, row_count = evaluate_block(block), block.observed, len(block)
        mean = apply_weights(family.mean(rows.parameters), None, row_count)
        y, fitted = observed.y - center, mean - center
        errors = y - fitted
        event_rate = np.minimum(mean, 1 - mean) if family.is_trial_based else mean
        is_sparse = event_rate * observed.precision < _MIN_EXPECTED_COUNT
        squared_variation = family.variance(rows.parameters) / (event_rate**2 * observed.precision)
        biases = np.fmin(squared_variation / 6, _MAX_UNIT_DEVIANCE_BIAS)
        weights, weighted_y, weighted_errors = (
            apply_weights(values, observed.kernel_weight, row_count) for values in (1.0, y, errors)
        )
        sums = _OutcomeSums(
            weight=weights.sum(),
            y=float(weights @ y),
            squared_y=float(weighted_y @ y),
            squared_error=float(weighted_errors @ errors),
            fitted=float(weights @ fitted),
            y_times_fitted=float(weighted_y @ fitted),
            sparse_count=rows.weight_by_frequency(is_sparse).sum(),
            deviance_bias=rows.weight_by_frequency(biases).sum(),
        )
        return np.array(sums, np.float64)

    return _OutcomeSums(*model.likelihood.rows.sum(sum_block))


def _iter_r_squared_measures(model: FittedModel, sums: _OutcomeSums) -> Iterator[FitMeasure]:
    """Yield R², and its adjusted form or Tjur's where the family has one."""
    family, baseline = model.family, fit_baseline_model(model)
    total_squares = sums.squared_y - sums.y * sums.y / sums.weight
    if not baseline.has_intercept and not family.is_trial_based:
        # As in R, the sum of squares of a model through the origin is uncentered.
        total_squares += sums.weight * (sums.y / sums.weight + family.outcome.mean) ** 2
    unexplained = sums.squared_error / total_squares if total_squares > 0 else np.nan
    yield FitMeasure("r_squared", 1 - unexplained)
    if family.has_pearson_dispersion and model.df_residual > 0:
        df_ratio = baseline.df_residual / model.df_residual
        yield FitMeasure("adjusted_r_squared", 1 - unexplained * df_ratio)
    if family.is_trial_based and family.has_likelihood:
        event_mean = sums.y_times_fitted / sums.y
        non_event_mean = (sums.fitted - sums.y_times_fitted) / (sums.weight - sums.y)
        yield FitMeasure("tjur_r_squared", event_mean - non_event_mean)
