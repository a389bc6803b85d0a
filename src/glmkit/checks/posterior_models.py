"""A Bayesian model at one of its draws, or at their mean, for the checks that need one point.

If the model and its priors are true, a draw and the outcomes have the joint distribution of the
true parameters and the outcomes. A residual or a score at a draw thus has its exact distribution
for known parameters, however many there are (Johnson, Bayesian Analysis, 2007). That includes the
effects of small groups. The mean has no such property, and serves only to describe the fit.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from glmkit.array_types import Array
from glmkit.checks.effect_design import get_fitted_effects
from glmkit.checks.effect_draws import EffectDraw, draw_conditional_effects
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import Uncertainty
from glmkit.linalg.factorization import ExplicitInverse
from glmkit.model.basis import WorkingBasis

# The draws establish a prior's information only in directions in which the likelihood has less than
# this fraction of the precision that their sampling error could explain.
_MAX_LIKELIHOOD_FRACTION = 0.8
_EIGENVALUE_TOLERANCE = 1e-13


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelAtDraw(FittedModel):
    """A model whose parameters are one posterior draw. They cost no degrees of freedom."""

    @property
    def df_residual(self) -> float:
        return self.row_counts.observation_count


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelAtMean(FittedModel):
    """A model at the mean of ``draw_count`` draws, whose covariance is in its factorization.

    The coefficients and the group effects are posterior means. The variances, whose posteriors can
    have no mean, are medians.
    """

    draw_count: int

    def add_prior_information(self, information: Array) -> Array:
        """Add to the likelihood's ``information`` the priors', as far as the draws establish it.

        The inverse covariance of the draws estimates the same sum. But its Monte Carlo error would
        decide the influence of a row whose leverage is near 1.
        """
        size = len(information)
        covariance = self.solution.factorization.compute_inverse_block(np.arange(size))
        scales = np.sqrt(covariance.diagonal())[:, None]
        variances, vectors = np.linalg.eigh(covariance / scales / scales.T)
        is_spanned = variances > _EIGENVALUE_TOLERANCE * variances.max(initial=0.0)
        deviations, vectors = np.sqrt(variances[is_spanned]), vectors[:, is_spanned]
        root = scales * vectors * deviations
        fractions, rotation = np.linalg.eigh(root.T @ information @ root)
        # The smallest eigenvalue of a white sample's covariance (Marchenko and Pastur, 1967).
        min_eigenvalue = max(1 - np.sqrt(size / self.draw_count), 0.1) ** 2
        is_informed = fractions < _MAX_LIKELIHOOD_FRACTION * min_eigenvalue
        directions = (vectors / deviations / scales) @ rotation[:, is_informed]
        total: Array = information + (directions * (1 - fractions[is_informed])) @ directions.T
        return total


def require_fit_to_data(uncertainty: Uncertainty | None, subject: str) -> None:
    """Raise an error that names ``subject`` if the draws are those of the priors alone."""
    if isinstance(uncertainty, Posterior):
        uncertainty.validate_conditioned(subject)


def build_central_model(model: FittedModel, uncertainty: Uncertainty | None) -> FittedModel:
    """Return the `ModelAtMean` of a posterior, and any other fit's ``model`` unchanged."""
    if not isinstance(uncertainty, Posterior):
        return model
    points, dispersion = uncertainty.points, float(np.median(uncertainty.dispersion))
    working, parameters = _to_working_points(model, points), points.mean(0)
    if (structure := model.specification.random_structure) is not None:
        if model.family.has_pearson_dispersion:
            parameters[structure.blocks[0].parameter_slice.start - 1] = np.log(dispersion)
        for block in structure.blocks:
            root = _compute_central_root(block.get_root(points))
            parameters[block.parameter_slice] = root.T.ravel()
    deviations = working - working.mean(0)
    covariance = deviations.T @ deviations / ((len(points) - 1) * dispersion)
    covariance = np.pad(covariance, (0, len(model.solution.point) - len(covariance)))
    model = replace(
        model, solution=replace(model.solution, factorization=ExplicitInverse(covariance))
    )
    arguments = _list_fields_at(model, uncertainty, parameters, dispersion)
    return ModelAtMean(**arguments, draw_count=len(points))


def build_model_at_draw(model: FittedModel, posterior: Posterior, index: int) -> FittedModel:
    """Return the model at the parameters of one draw. Any effects are at their posterior means."""
    dispersion = float(posterior.dispersion[index])
    return ModelAtDraw(**_list_fields_at(model, posterior, posterior.points[index], dispersion))


def build_joint_draw(model: FittedModel, posterior: Posterior, index: int) -> EffectDraw:
    """Return one draw of a multilevel model's parameters together with its group effects."""
    get_fitted_effects(model)
    assert posterior.group_effects is not None
    values = _to_spherical_effects(
        model, posterior.points[index], posterior.group_effects[:, index]
    )
    return EffectDraw(model=build_model_at_draw(model, posterior, index), values=values)


def select_joint_draw(
    model: FittedModel, uncertainty: Uncertainty | None, entropy: int
) -> EffectDraw:
    """Select a random posterior draw, or draw the effects at the estimates of another fit."""
    if not isinstance(uncertainty, Posterior):
        return draw_conditional_effects(model, entropy)
    index = np.random.default_rng([entropy, 1]).integers(len(uncertainty.points))
    return build_joint_draw(model, uncertainty, int(index))


def _list_fields_at(
    model: FittedModel, posterior: Posterior, parameters: Array, dispersion: float
) -> dict[str, Any]:
    """Return the fields of ``model`` at the raw ``parameters``.

    The modes of a multilevel model are replaced by the posterior means. Its working variance
    parameters and the precision of its effects are not updated, and no check reads their values.
    """
    working, point = _to_working_points(model, parameters), model.solution.point.copy()
    point[: len(working)] = working
    mixed = model.mixed
    if mixed is not None and mixed.conditional is not None and posterior.group_effects is not None:
        means = _to_spherical_effects(model, parameters, posterior.group_effects.mean(1))
        mixed = replace(mixed, conditional=replace(mixed.conditional, modes=means))
    return {
        field.name: getattr(model, field.name) for field in fields(FittedModel) if field.init
    } | {
        "solution": replace(model.solution, point=point),
        "parameters": parameters,
        "dispersion": dispersion,
        "mixed": mixed,
    }


def _to_working_points(model: FittedModel, points: Array) -> Array:
    """Convert raw ``points`` to the working basis, without any variance parameters."""
    basis = WorkingBasis(model.family, model.solution.basis.parts)
    points = points[..., : basis.raw_layout.parameter_count]
    if basis.working_layout is basis.raw_layout:
        return points
    matrix = basis.expand_parameters(np.eye(basis.working_layout.parameter_count))
    # The other raw parameters are always zero: aliased ones, and an ordinal model's intercept.
    is_free = matrix.any(0)
    return np.asarray(np.linalg.solve(matrix[:, is_free].T, points[..., is_free].T).T)


def _to_spherical_effects(model: FittedModel, parameters: Array, effects: Array) -> Array:
    """Solve ``b = root @ u`` for a vector of all ``effects``, at the raw ``parameters``."""
    conditional, values = model.get_conditional_effects(), np.empty(len(effects))
    for index, factor in enumerate(conditional.structure.factors):
        conditional.get_factor_values(values, index)[:] = _solve_root(
            factor.build_root(parameters), conditional.get_factor_values(effects, index)
        )
    return values


def _solve_root(root: Array, right_side: Array) -> Array:
    """Compute ``root^-1 @ right_side``, for any scales of the effects and a singular ``root``."""
    scales = np.linalg.norm(root, axis=1, keepdims=True)
    scales[scales == 0] = 1.0
    return np.asarray(np.linalg.pinv(root / scales) @ (right_side / scales))


def _compute_central_root(roots: Array) -> Array:
    """Return a root of the mean covariance, scaled to the median of ``roots``' relative sizes.

    Unlike the medians of the standard deviations and correlations, it does not depend on the origin
    of a slope's variable.
    """
    size = roots.shape[-1]
    root = np.linalg.qr(roots.swapaxes(1, 2).reshape(-1, size), mode="r").T
    relative_variances = np.square(_solve_root(root, roots)).sum((1, 2)) / size
    return np.asarray(root * np.sqrt(np.median(relative_variances)))
