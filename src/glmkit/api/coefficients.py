"""Tables of a fit's coefficients, and tests of coefficients and terms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from glmkit.api.estimates import Estimates
from glmkit.array_types import Array
from glmkit.errors import Option, RequestError, validate_choice, validate_flag
from glmkit.execution.threads import limit_blas_threads
from glmkit.families.links import IDENTITY, LOG
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.coefficients import (
    build_auxiliary_estimates,
    build_coefficient_estimates,
    build_estimable_coefficients,
    exponentiate_coefficients,
)
from glmkit.inference.hypothesis_tests.hypotheses import evaluate_hypotheses, is_text
from glmkit.inference.hypothesis_tests.multiplicity import adjust_for_multiplicity
from glmkit.inference.joint_estimates import DrawEstimates, JointEstimates
from glmkit.inference.labeled_estimates import LabeledEstimates, build_label_column
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import Uncertainty
from glmkit.inference.wald import validate_confidence_level
from glmkit.report.table import Table

_ANOVA_KINDS_BY_TYPE = {"1": "sequential", "2": "type2", "3": "type3"}
_ANOVA_KINDS_BY_TYPE |= {"I": "sequential", "II": "type2", "III": "type3"}


def select_coefficients(model: FittedModel, uncertainty: Uncertainty) -> JointEstimates:
    """Return the reported coefficients with their joint uncertainty, without labels."""
    indices = [coefficient.index for coefficient in model.specification.coefficients]
    return uncertainty.select_parameters(np.array(indices, np.intp))


def compute_auxiliary_values(model: FittedModel, uncertainty: Uncertainty) -> dict[str, float]:
    """Return the estimates of the family's scalar parameters, by name."""
    with limit_blas_threads():
        estimates = build_auxiliary_estimates(
            model.specification, uncertainty, with_residual_sd=True
        )
        if estimates is None:
            return {}
        values = estimates.summarize(0.5).columns["estimate"]
    return dict(zip(estimates.labels["term"], values.tolist(), strict=True))


def validate_interval_method(model: FittedModel, ci: str) -> None:
    """Raise an error unless the argument ``ci`` applies to ``model``."""
    if model.estimator.is_bayesian and ci != "wald":
        raise RequestError(t"A posterior's intervals come from its draws, so omit {Option('ci')}.")
    validate_choice("ci", ci, ("wald", "profile"))


def tabulate_coefficients(
    model: FittedModel,
    uncertainty: Uncertainty,
    *,
    exponentiate: bool,
    standardize: bool,
    ci: str,
    level: float,
) -> Estimates:
    """Implement `FitBase.coefficients`."""
    validate_interval_method(model, ci)
    validate_flag("exponentiate", exponentiate)
    validate_flag("standardize", standardize)
    level = validate_confidence_level(level)
    specification, jacobian = model.specification, None
    with limit_blas_threads():
        estimates = unstandardized = build_coefficient_estimates(specification, uncertainty)
        if standardize:
            from glmkit.inference.standardization import standardize_coefficients

            estimates, jacobian = standardize_coefficients(model, uncertainty, estimates)
        if ci == "profile":
            if jacobian is None:
                indices = [coefficient.index for coefficient in specification.coefficients]
                jacobian = np.eye(specification.parameter_layout.parameter_count)[indices]
            estimates = _add_profile_intervals(model, uncertainty, estimates, jacobian, level)
        if exponentiate:
            estimates = exponentiate_coefficients(specification, estimates)
        if standardize:
            summary = unstandardized.joint_estimates.summarize(estimates.scale, level)
            overrides = estimates.overrides | {"per_unit": summary.columns["estimate"]}
            estimates = replace(estimates, overrides=overrides)
        return Estimates(estimates, level)


def _add_profile_intervals(
    model: FittedModel,
    uncertainty: Uncertainty,
    estimates: LabeledEstimates,
    jacobian: Array,
    level: float,
) -> LabeledEstimates:
    if model.mixed is None:
        from glmkit.inference.hypothesis_tests.profile import add_profile_intervals

        return add_profile_intervals(model, uncertainty, estimates, jacobian, level)
    from glmkit.inference.hypothesis_tests.mixed_profile import add_coefficient_intervals

    return add_coefficient_intervals(model, uncertainty, estimates, jacobian, level)


def tabulate_hypotheses(
    model: FittedModel,
    uncertainty: Uncertainty,
    statements: Sequence[str | ArrayLike],
    *,
    null: ArrayLike | None,
    adjust: str | None,
    level: float,
) -> Estimates:
    """Implement `FitBase.test`."""
    with limit_blas_threads():
        coefficients = build_estimable_coefficients(model.specification, uncertainty)
        if isinstance(uncertainty, Posterior) and is_text(statements):
            coefficients = _append_other_parameters(coefficients, model, uncertainty)
        result = evaluate_hypotheses(coefficients, statements, null)
        level = validate_confidence_level(level)
        return Estimates(adjust_for_multiplicity(result, adjust, level), level)


def _append_other_parameters(
    coefficients: LabeledEstimates, model: FittedModel, posterior: Posterior
) -> LabeledEstimates:
    """Append a row for each other name of `BayesFit.draws`, such as sigma or ``sd(x | g)``."""
    from glmkit.report.posterior_summary import collect_parameter_draws

    draws, estimates = collect_parameter_draws(model, posterior), coefficients.joint_estimates
    for coefficient in model.specification.coefficients:
        draws.pop(coefficient.name, None)
    assert isinstance(estimates, DrawEstimates)
    # The points that detect aliasing follow the draws, and these parameters are equal in both.
    padding = 0, len(estimates.samples) - len(posterior.points)
    columns = (np.pad(values.ravel(), padding, "edge") for values in draws.values())
    labels = {
        name: build_label_column([*values, *(x if name == "term" else None for x in draws)])
        for name, values in coefficients.labels.items()
    }
    estimates = replace(estimates, samples=np.column_stack([estimates.samples, *columns]))
    return replace(coefficients, labels=labels, joint_estimates=estimates)


def tabulate_rope(
    model: FittedModel, posterior: Uncertainty, low: float | None, high: float | None, level: float
) -> Estimates:
    """Implement `BayesFit.rope`. Without bounds, the coefficients are standardized."""
    is_default = low is None and high is None
    margin = _compute_default_margin(model) if is_default else low
    table = tabulate_coefficients(
        model, posterior, exponentiate=False, standardize=is_default, ci="wald", level=level
    )
    return table.rope(cast(float, margin), high)


def _compute_default_margin(model: FittedModel) -> float:
    """Compute a tenth of the outcome's standard deviation on the link scale.

    Under a log link, whose coefficients have no unit, the margin is a change of about 10%.
    """
    family, link, count = model.family, model.family.link, model.row_counts.observation_count
    sample_variance = family.outcome.variance * count / max(count - 1, 1)
    variance = {IDENTITY: sample_variance, LOG: 1.0}.get(link, link.latent_variance)
    if any(predictor.part_index for predictor in family.predictors):
        reason = f"the parts of this {family.name} model have different scales"
    elif variance is None or not variance > 0:
        reason = f"the outcome has no standard deviation on the {link.name} scale"
    else:
        return 0.1 * float(np.sqrt(variance))
    raise RequestError(
        t"There is no default region of practical equivalence: {reason}.\n"
        t"Give {Option('low')} and {Option('high')}, in the units of the coefficients."
    )


def tabulate_anova(
    model: FittedModel,
    uncertainty: Uncertainty,
    *,
    kind: str | None,
    type_number: int | str | None,
    test: str | None,
) -> Table:
    """Implement `Fit.anova`."""
    from glmkit.inference.hypothesis_tests.anova import ANOVA_TYPES, compute_anova
    from glmkit.inference.hypothesis_tests.constraints import ConstraintTester

    if type_number is not None:
        if kind is not None:
            raise RequestError("kind= and type= are alternatives. Give only one of them.")
        kind = str(type_number)
        validate_choice("type", kind, _ANOVA_KINDS_BY_TYPE)
    kind = "type2" if kind is None else _ANOVA_KINDS_BY_TYPE.get(str(kind), str(kind))
    validate_choice("kind", kind, ANOVA_TYPES)
    with limit_blas_threads():
        result = compute_anova(ConstraintTester.from_fit(model, uncertainty, test), kind)
    return Table(result.columns, title=result.title, notes=result.notes)
