"""Tables of a mixed model's variance components, random effects and intraclass correlations."""

from glmkit.api.coefficients import validate_interval_method
from glmkit.api.estimates import Estimates
from glmkit.execution.threads import limit_blas_threads
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.uncertainty import Uncertainty
from glmkit.inference.variance_components import build_variance_components
from glmkit.inference.variance_decomposition import build_intraclass_correlations
from glmkit.inference.wald import validate_confidence_level


def tabulate_variance_components(
    model: FittedModel, uncertainty: Uncertainty, *, ci: str, level: float
) -> Estimates:
    """Implement `FitBase.variance_components`."""
    validate_interval_method(model, ci)
    level = validate_confidence_level(level)
    with limit_blas_threads():
        estimates = build_variance_components(model, uncertainty, level)
        if ci == "profile":
            from glmkit.inference.hypothesis_tests.mixed_profile import add_component_intervals

            estimates = add_component_intervals(model, uncertainty, estimates, level)
        return Estimates(estimates, level)


def tabulate_random_effects(
    model: FittedModel, uncertainty: Uncertainty, *, level: float
) -> Estimates:
    """Implement `FitBase.random_effects`."""
    from glmkit.inference.group_effects import build_random_effects

    level = validate_confidence_level(level)
    with limit_blas_threads():
        return Estimates(build_random_effects(model, uncertainty), level)


def tabulate_icc(model: FittedModel, uncertainty: Uncertainty, *, level: float) -> Estimates:
    """Implement `FitBase.icc`."""
    level = validate_confidence_level(level)
    with limit_blas_threads():
        return Estimates(build_intraclass_correlations(model, uncertainty), level)
