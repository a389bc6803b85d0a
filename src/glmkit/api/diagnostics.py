"""Residuals, influence and model checks as results. The larger checks are imported on first use."""

import numpy as np

from glmkit import config
from glmkit.api.prediction import choose_random_effects
from glmkit.api.results import Findings, Goodness, InfluenceTable, VarianceInflationTable
from glmkit.array_types import AnyArray, Array
from glmkit.checks import residuals, simulation
from glmkit.checks.posterior_models import build_central_model, require_fit_to_data
from glmkit.checks.simulation import generate_entropy
from glmkit.errors import validate_choice, validate_count, warn
from glmkit.execution.threads import limit_blas_threads
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.date_binding import DateColumns
from glmkit.inference.joint_estimates import validate_result_size
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import Uncertainty
from glmkit.inference.wald import validate_confidence_level


def compute_fitted_means(model: FittedModel, uncertainty: Uncertainty) -> Array:
    """Implement `FitBase.fitted`."""
    with limit_blas_threads():
        return residuals.evaluate_rows(model, residuals.compute_fitted_values, uncertainty)


def simulate_fitted_rows(
    model: FittedModel,
    n: int,
    seed: int | None,
    random_effects: str | None,
    posterior: Posterior | None = None,
) -> AnyArray:
    """Implement `Fit.simulate`, and with a ``posterior`` `BayesFit.simulate`."""
    default = "marginal" if posterior is None else "conditional"
    choice, entropy = choose_random_effects(model, random_effects, default), generate_entropy(seed)
    count = validate_count("n", n)
    validate_result_size(model.row_counts.used_count, count, "The simulated outcomes")
    with limit_blas_threads():
        draws = simulation.select_replicate_draws(model, posterior, count, entropy, choice)
        outcomes = simulation.simulate_at_draws(model, draws, entropy)
    return simulation.decode_outcomes(model, outcomes)


def compute_residuals_of_kind(
    model: FittedModel, kind: str, seed: int | None, uncertainty: Uncertainty
) -> Array:
    """Implement `FitBase.residuals`."""
    functions = residuals.RESIDUAL_FUNCTIONS
    validate_choice("kind", kind, [*functions, "standardized", "standardised", "quantile"])
    require_fit_to_data(uncertainty, "residuals()")
    with limit_blas_threads():
        if kind == "quantile":
            return residuals.compute_quantile_residuals(model, uncertainty, generate_entropy(seed))
        if kind not in functions:
            from glmkit.checks.influence import compute_standardized_residuals

            return compute_standardized_residuals(build_central_model(model, uncertainty))
        values = residuals.evaluate_rows(model, functions[kind], uncertainty)
    if kind == "working" and (nonfinite_count := np.count_nonzero(~np.isfinite(values))):
        warn(
            "Rows fitted at a limit, as under separation, have no working residual "
            f'({nonfinite_count:,} here). Use "deviance" or "quantile".'
        )
    return values


def tabulate_influence(
    model: FittedModel, dfbetas: bool | None, uncertainty: Uncertainty
) -> InfluenceTable:
    """Implement `FitBase.influence`."""
    from glmkit.checks.influence import compute_influence

    require_fit_to_data(uncertainty, "influence()")
    notes = []
    row_count, column_count = model.row_counts.used_count, len(model.specification.coefficients)
    if dfbetas is None:
        dfbetas = row_count * column_count <= config.MAX_RESULT_ELEMENTS // 5
        if not dfbetas:
            notes.append("DFBETAs are omitted to save memory. Request them with dfbetas=True.")
    if dfbetas:
        validate_result_size(row_count, column_count, "The DFBETAs")
    if model.specification.weight_columns.frequency:
        notes.append("A row with a frequency has the values of one of its repeats.")
    if is_posterior := isinstance(uncertainty, Posterior):
        notes.append(
            "These are one-step approximations of a row's influence on the posterior means. "
            "The Pareto k of loo() measures its influence on the whole posterior."
        )
    if model.mixed is not None:
        notes.append(
            "The variance parameters are held at their estimates. cooks_distance includes the "
            "change of the random effects, and cooks_distance_fixed only that of the coefficients."
        )
    with limit_blas_threads():
        columns = compute_influence(build_central_model(model, uncertainty), dfbetas)
    if is_posterior and "fitted" in columns:
        columns["fitted"] = compute_fitted_means(model, uncertainty)
    return InfluenceTable(columns, title="Influence of each row", notes=notes)


def tabulate_variance_inflation(
    model: FittedModel, uncertainty: Uncertainty
) -> VarianceInflationTable:
    """Implement `FitBase.vif`."""
    from glmkit.checks.collinearity import compute_variance_inflation

    require_fit_to_data(uncertainty, "vif()")
    notes = []
    if isinstance(uncertainty, Posterior):
        notes.append("The factors are those of the posterior covariance, which priors can reduce.")
    if any(len(term.variables) > 1 for part in model.specification.parts for term in part.terms):
        notes.append("Interactions inflate the factors of their own variables, which is harmless.")
    with limit_blas_threads():
        columns = compute_variance_inflation(build_central_model(model, uncertainty))
    return VarianceInflationTable(columns, title="Variance inflation", notes=notes)


def tabulate_goodness_of_fit(model: FittedModel, uncertainty: Uncertainty) -> Goodness:
    """Implement `FitBase.goodness_of_fit`."""
    from glmkit.checks.goodness_of_fit import compute_goodness_of_fit

    require_fit_to_data(uncertainty, "goodness_of_fit()")
    with limit_blas_threads():
        return Goodness(*compute_goodness_of_fit(model, uncertainty))


def tabulate_checks(
    model: FittedModel, uncertainty: Uncertainty, level: float, dates: DateColumns
) -> Findings:
    """Implement `FitBase.check`."""
    from glmkit.checks.model_checker import check_model

    require_fit_to_data(uncertainty, "check()")
    with limit_blas_threads():
        results, notes = check_model(model, uncertainty, validate_confidence_level(level))
    return Findings(results, notes, model, uncertainty, dates)
