"""Comparison of several fits: information criteria, tests, and tables of their estimates."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from glmkit.api.base import FitBase
from glmkit.api.estimates import collect_estimates, name_results
from glmkit.errors import Option, RequestError, validate_choice, validate_count, validate_flag
from glmkit.execution.threads import limit_blas_threads
from glmkit.inference.hypothesis_tests import model_comparison
from glmkit.io.provenance import track_provenance
from glmkit.report.model_comparison import ComparisonColumn, build_comparison_table
from glmkit.report.table import Table

if TYPE_CHECKING:
    from glmkit.api.bayes_fit import BayesFit


@track_provenance
def compare(
    *fits: Any,
    names: Sequence[str] | None = None,
    by: Any = None,
    refit: bool | int | None = None,
) -> Table:
    """Compare fits to the same data: by AIC, AICc and BIC, and by a test where they are nested.

    Each fit is tested against the one before it, if either is a special case of the other. The test
    is the likelihood ratio; F where the dispersion is estimated; and Wald where the larger fit has
    a robust or survey covariance. Bayesian fits are compared by leave-one-out cross-validation.

    Mixed models are compared by the likelihood ratio, which allows for a variance of zero being on
    the boundary. REML fits are refitted by maximum likelihood if their fixed terms differ.

    Parameters
    ----------
    fits
        Two or more fits, or one list of them, or one dict of them by name.
    names
        The fits' names; by default "(1)", "(2)" and so on.
    by, refit
        For Bayesian fits, as in `BayesFit.loo`. Only one fit needs to hold the column ``by``.

    Examples
    --------
    >>> data = gk.example("election")
    >>> small = gk.glm("vote ~ age", data, "binomial")
    >>> large = gk.glm("vote ~ poly(age, 2) + ideology", data, "binomial")
    >>> gk.compare(small, large)["df"].tolist()
    [nan, 2.0]
    """
    results = name_results("compare", fits, names, accepts_estimates=False)
    named_fits = cast("dict[str, FitBase]", results)
    if len(named_fits) < 2:
        raise RequestError(
            "compare() needs two or more fits. To test the terms of one, use fit.anova()."
        )
    candidates = [
        model_comparison.CandidateModel(name=name, model=fit.model, uncertainty=fit.uncertainty)
        for name, fit in named_fits.items()
    ]
    bayesian_count = sum(fit.model.estimator.is_bayesian for fit in named_fits.values())
    if 0 < bayesian_count < len(named_fits):
        raise RequestError(
            "Bayesian fits are compared by cross-validation and the others by their likelihoods, "
            "so the two cannot be mixed.\nFit them all with gk.glm, or all with gk.bayes_glm."
        )
    if not bayesian_count and (by is not None or refit is not None):
        raise RequestError(
            t"{Option('refit' if by is None else 'by')} applies to Bayesian fits, so omit it.\n"
            t"To cross-validate another fit, use its validate()."
        )
    legend = [
        f"{name}: {fit.formula}; {fit.family}, {fit.link} link." for name, fit in named_fits.items()
    ]
    with limit_blas_threads():
        if bayesian_count:
            model_comparison.validate_same_data(candidates)
            return _compare_by_loo(cast("dict[str, BayesFit]", results), by, refit, legend)
        comparison = model_comparison.compare_models(candidates)
    return Table(comparison.columns, title=comparison.title, notes=[*legend, *comparison.notes])


def _compare_by_loo(
    fits: Mapping[str, BayesFit], by: Any, refit: bool | int | None, legend: list[str]
) -> Table:
    from glmkit.api.loo import DEFAULT_REFIT_COUNT, compute_loo, find_loo_groups
    from glmkit.api.validation_groups import has_groups

    refit = DEFAULT_REFIT_COUNT if refit is None else refit
    for fit in fits.values():
        fit.uncertainty.validate_conditioned("compare()")
    models = [fit.model for fit in fits.values()]
    groups = find_loo_groups(next((x for x in models if has_groups(x, by)), models[0]), by)
    results = [
        compute_loo(fit.model, fit.uncertainty, groups, refit, True) for fit in fits.values()
    ]
    best = max(results, key=lambda result: result.elpd)
    differences, errors = np.transpose([result.difference(best) for result in results])
    columns = {
        "model": list(fits),
        "elpd": [result.elpd for result in results],
        "std_error": [result.std_error for result in results],
        "p_loo": [result.p_loo for result in results],
        "delta_elpd": differences,
        "delta_std_error": errors,
    }
    note = (
        "Higher elpd predicts better. Differences are from the best model, with standard errors "
        f"from the {'groups' if groups else 'rows'}' paired differences. One under two standard "
        "errors, or under 4, is inconclusive."
    )
    diagnostic_notes = [
        f"{name}: {result.notes[0]}" for name, result in zip(fits, results, strict=True)
    ]
    title = "Comparison by leave-one-out cross-validation" + (
        f", by {groups.name}" if groups else ""
    )
    return Table(columns, title=title, notes=[*legend, note, *diagnostic_notes])


@track_provenance
def table(
    *results: Any,
    names: Sequence[str] | None = None,
    exponentiate: bool = False,
    beneath: str | None = "std_error",
    digits: int = 3,
    stars: bool = False,
    level: float = 0.95,
) -> Table:
    """Tabulate models or estimates side by side, as in a paper.

    Parameters
    ----------
    results
        Fits, whose coefficients are shown with n, the log-likelihood, AIC and BIC, and with any
        variance components and group counts; or estimates, such as ``fit.effects()``; or one list
        of them, or one dict of them by name.
    names
        The columns' headings; by default "(1)", "(2)" and so on.
    exponentiate, level
        As for a fit's ``coefficients``. Estimates are not transformed.
    beneath
        The row under each estimate: "std_error", "interval" or None.
    digits
        The number of decimals. A number that would round to zero gets two significant digits.
    stars
        Mark p-values below 0.05, 0.01 and 0.001.

    Examples
    --------
    >>> data = gk.example("election")
    >>> fits = [gk.glm(f"vote ~ {x}", data, "binomial") for x in ("age", "age + ideology")]
    >>> gk.table(fits, exponentiate=True, beneath=None)["term"].tolist()
    ['Intercept', 'age', 'ideology', 'n', 'Log-likelihood', 'AIC', 'BIC']
    """
    if beneath is not None:
        validate_choice("beneath", beneath, ("std_error", "interval"))
    validate_flag("stars", stars)
    digits = validate_count("digits", digits, 0)
    columns = {}
    named_results = name_results("table", results, names)
    for name, estimates in collect_estimates(named_results, exponentiate, level).items():
        columns[name] = ComparisonColumn(
            quantities=estimates.quantities,
            estimates=estimates,
            level=estimates.level,
            notes_without_intervals=estimates._notes_without_intervals,
        )
        if isinstance(result := named_results[name], FitBase):
            with limit_blas_threads():
                columns[name] = columns[name].add_model_rows(result.model, result.uncertainty)
    return build_comparison_table(columns, beneath, digits, stars)
