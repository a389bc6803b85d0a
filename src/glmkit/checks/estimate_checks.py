"""Checks of the estimates: whether they exist, and their sensitivity to columns and rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import special

from glmkit.checks.check_result import NOTE, OK, PROBLEM, CheckResult
from glmkit.checks.collinearity import compute_main_effect_inflation
from glmkit.checks.influence import find_most_influential_rows
from glmkit.checks.model_structure import (
    ABSORBING_LEVEL_COUNT,
    find_fixed_effects,
    find_linearly_dependent_terms,
)
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.errors import format_list
from glmkit.fitting.estimability import find_infinite_parameters
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.statistics import is_exact_fit
from glmkit.formula.encoded_terms import Term
from glmkit.inference.uncertainty import NonEstimabilityReasons

# The limit of a variance inflation factor, per degree of freedom.
MAX_VARIANCE_INFLATION = 10.0
# The standardized residuals from which a row is an outlier: if it is influential, and in any case.
LARGE_RESIDUAL = 2.5
EXTREME_RESIDUAL = 5.0
_MAX_REPORTED_ROWS = 6


def check_estimability(
    model: FittedModel, reasons: NonEstimabilityReasons, recommendations: RecommendationBuilder
) -> Iterator[CheckResult]:
    """Report aliased coefficients, infinite estimates and missing standard errors."""
    if reasons.unidentified:
        yield _check_aliasing(model, reasons.unidentified, recommendations)
    if reasons.infinite_estimates:
        text = f"The likelihood has no finite maximum: {reasons.infinite_estimates}."
        infinite_indices = find_infinite_parameters(model).keys()
        coefficients = model.specification.coefficients
        infinite_terms = {
            coefficient.term
            for coefficient in coefficients
            if coefficient.index in infinite_indices
        }
        if not infinite_terms:
            yield CheckResult("finite estimates", NOTE, text)
        elif infinite_terms <= _get_nuisance_labels(model, find_fixed_effects(model)):
            text += " Only fixed effects are infinite: the other coefficients are unaffected."
            yield CheckResult("finite estimates", NOTE, text)
        else:
            remedy = recommendations.format_penalized_fit()
            yield CheckResult("finite estimates", PROBLEM, text, remedy=remedy)
    if reasons.no_standard_errors and not is_exact_fit(model) and model.df_residual > 0:
        text = f"There are no standard errors: {reasons.no_standard_errors}."
        remedy = recommendations.format_unconstrained_link()
        yield CheckResult("standard errors", PROBLEM, text, remedy=remedy)


def _get_nuisance_labels(model: FittedModel, fixed_effects: list[Term]) -> set[str]:
    """Return the labels of ``fixed_effects`` and the intercept; none without fixed effects."""
    intercepts = [term for term in model.specification.parts[0].terms if not term.variables]
    return {term.label for term in fixed_effects + intercepts} if fixed_effects else set()


def _find_primary_term(model: FittedModel, fixed_effects: list[Term]) -> Term:
    """Return the first predictor other than ``fixed_effects``: by convention, the treatment."""
    terms = model.specification.parts[0].terms
    return next(term for term in terms if term.variables and term not in fixed_effects)


def _find_marginal_labels(model: FittedModel) -> set[str]:
    """Return the labels of the terms whose variables all enter a higher-order interaction."""
    variables = {
        term.label: {variable.label for variable in term.variables}
        for term in model.specification.parts[0].terms
    }
    return {
        label
        for label, names in variables.items()
        if any(names < other_names for other_names in variables.values())
    }


def _check_aliasing(
    model: FittedModel, reason: str, recommendations: RecommendationBuilder
) -> CheckResult:
    """Report aliasing: as a note if only fixed effects are redundant, otherwise as a problem."""
    text = f"Some coefficients have no estimate: {reason}."
    fixed_effects = find_fixed_effects(model, ABSORBING_LEVEL_COUNT)
    nuisance_labels = _get_nuisance_labels(model, fixed_effects)
    dependencies = find_linearly_dependent_terms(model) if fixed_effects else []
    harmless_labels = nuisance_labels | _find_marginal_labels(model)
    if dependencies and all(
        labels <= harmless_labels and any(term.label in labels for term in fixed_effects)
        for labels in dependencies
    ):
        text += (
            " Only fixed effects, or an interaction's main effects that they absorb, are "
            "redundant: the other coefficients are unaffected."
        )
        return CheckResult("aliasing", NOTE, text)
    absorbing_terms, absorbed_labels = [], set()
    for labels in dependencies:
        terms = [term for term in fixed_effects if term.label in labels]
        if terms and not labels <= nuisance_labels:
            absorbing_terms += terms
            absorbed_labels |= labels - nuisance_labels
    if not absorbed_labels:
        text += " Drop terms or merge levels."
        return CheckResult(
            "aliasing", PROBLEM, text, remedy=recommendations.format_without_aliased()
        )
    alternative = "random intercepts" if model.estimator.is_bayesian else "cluster="
    text += (
        f" The fixed effects {format_list(dict.fromkeys(term.label for term in absorbing_terms))} "
        f"absorb {format_list(sorted(absorbed_labels))}. A control variable is then adjusted for "
        f"already. To estimate an absorbed term, replace the fixed effects with {alternative}, "
        "which does not adjust for confounding between their levels."
    )
    is_primary = _find_primary_term(model, fixed_effects).label in absorbed_labels
    remedy = recommendations.format_without_fixed_effects(absorbing_terms) if is_primary else None
    return CheckResult("aliasing", PROBLEM, text, remedy=remedy)


def check_collinearity(
    model: FittedModel, recommendations: RecommendationBuilder
) -> Iterator[CheckResult]:
    """Check the variance inflation factors, within the levels of any fixed effects."""
    total_factors = compute_main_effect_inflation(model)
    if not total_factors:
        return
    fixed_effects = find_fixed_effects(model, ABSORBING_LEVEL_COUNT)
    columns = _find_most_inflated(total_factors)
    text = "No predictor is nearly a linear combination of the others."
    result = CheckResult(
        "collinearity",
        OK,
        text,
        measure="largest VIF",
        statistic=total_factors[columns],
        term=", ".join(columns),
    )
    if total_factors[columns] <= MAX_VARIANCE_INFLATION:
        yield result
        return
    factors = (
        compute_main_effect_inflation(model, fixed_effects) if fixed_effects else total_factors
    )
    inflated = {key: factor for key, factor in factors.items() if factor > MAX_VARIANCE_INFLATION}
    if not inflated:
        labels = format_list(term.label for term in fixed_effects)
        text = (
            f"The fixed effects {labels} absorb most of the variance of {result.term}, which "
            f"inflates its standard error by a factor of {np.sqrt(total_factors[columns]):.3g}. "
            "That is inherent in comparing within their levels, and no reason to drop a term."
        )
        yield replace(result, verdict=NOTE, text=text)
        return
    columns = _find_most_inflated(inflated)
    term = ", ".join(columns)
    names = format_list(map(", ".join, inflated), 6)
    text = (
        f"These are nearly collinear with the other predictors: {names}. The standard error of "
        f"{term} is inflated by a factor of {np.sqrt(inflated[columns]):.3g}. Predictions are "
        "unaffected; to interpret the coefficients, drop or combine terms."
    )
    result = replace(result, verdict=PROBLEM, text=text, statistic=inflated[columns], term=term)
    inflated.pop(_find_primary_term(model, fixed_effects).variables[0].columns, None)
    remedy = (
        recommendations.format_without_columns(_find_most_inflated(inflated)) if inflated else None
    )
    yield replace(result, remedy=remedy)


def _find_most_inflated(factors: dict[tuple[str, ...], float]) -> tuple[str, ...]:
    """Return the key of the largest factor. Of two that tie, as a pair does, it is the later."""
    return max(reversed(factors), key=lambda key: round(np.log(factors[key]), 6))


def check_influential_rows(
    model: FittedModel, dispersion_ratio: float, recommendations: RecommendationBuilder
) -> Iterator[CheckResult]:
    """Check Cook's distances, under a variance of ``dispersion_ratio`` times the model's."""
    parameter_count, df = len(model.solution.point), model.df_residual
    row_indices, distances, residuals = find_most_influential_rows(model, _MAX_REPORTED_ROWS)
    if not len(row_indices):
        return
    distances, residuals = distances / dispersion_ratio, residuals / np.sqrt(dispersion_ratio)
    # Above this, deleting a row moves the estimates out of their 50% region (Cook, 1977).
    max_distance = max(special.fdtri(parameter_count, df, 0.5), 1.0)
    is_influential = distances > max_distance
    # A residual that is standardized by an estimated dispersion cannot exceed sqrt(df).
    residual_bound = np.sqrt(df) if model.family.has_pearson_dispersion else np.inf
    is_outlier = is_influential & (residuals > min(LARGE_RESIDUAL, 0.95 * residual_bound))
    is_outlier |= residuals > max(EXTREME_RESIDUAL, np.sqrt(df / 10))
    is_scaled = dispersion_ratio != 1
    qualifier = ", once the overdispersion is allowed for" if is_scaled else ""
    result = CheckResult(
        "influential rows",
        OK,
        f"No row has a Cook's distance above {max_distance:.2g}{qualifier}.",
        measure="Cook's D / dispersion" if is_scaled else "largest Cook's D",
        statistic=float(distances[0]),
        term=f"row {row_indices[0] + 1:,.0f}",
    )
    has_outlier = is_outlier.any()
    if indices := row_indices[is_outlier if has_outlier else is_influential].astype(int).tolist():
        numbers = format_list(f"{index + 1:,}" for index in indices)
        rows = f"row{'s' * (len(indices) > 1)} {numbers}"
        text = f"The estimates depend strongly on {rows} (counting from 1). "
        if has_outlier:
            text += "The outcome there is an outlier: check the data for errors."
        else:
            text += "The outcome there is no outlier, but the predictors are extreme: verify them."
        remedy = recommendations.format_without_rows(indices)
        result = replace(result, verdict=PROBLEM if has_outlier else NOTE, text=text, remedy=remedy)
    yield result
