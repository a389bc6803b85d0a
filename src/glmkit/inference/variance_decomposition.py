"""The variances of a mixed model on the scale of its linear predictor, and their ratios.

See Nakagawa, Johnson and Schielzeth, Journal of the Royal Society Interface, 2017; and for random
slopes Johnson, Methods in Ecology and Evolution, 2014.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from glmkit.array_types import Array
from glmkit.errors import RequestError
from glmkit.families import Family
from glmkit.families.links import LOG, LOGIT
from glmkit.fitting.estimability import describe_divergence
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.encoded_terms import build_intercept
from glmkit.inference.estimands import Reweighting
from glmkit.inference.labeled_estimates import LabeledEstimates, TitleParts, build_label_column
from glmkit.inference.uncertainty import Covariance, Uncertainty
from glmkit.inference.variance_components import (
    describe_boundary,
    describe_variance_uncertainty,
    find_undetermined_blocks,
    locate_log_dispersion,
    propagate_variance_estimand,
    require_random_structure,
)
from glmkit.inference.wald import IntervalScale
from glmkit.jets import Value, get_partials, get_value, seed_jets
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.random_structure import RandomStructure
from glmkit.model.specification import ModelSpecification


@dataclass(frozen=True, eq=False, kw_only=True)
class VarianceDecomposition:
    """The random and distribution-specific variances, as functions of the raw parameters.

    Attributes
    ----------
    moment_roots
        For each factor, an ``R`` such that ``R' R`` is the mean over the rows of ``z z'``, where
        ``z`` multiplies its effects. That mean itself loses the variance of a column far from 0.
    predictor
        The linear predictor at which the distribution-specific variance is evaluated.
    uses_null_model
        Whether that is at the null model's mean, and not at the mean outcome.
    """

    specification: ModelSpecification
    moment_roots: list[Array]
    predictor: float
    uses_null_model: bool = False

    @property
    def structure(self) -> RandomStructure:
        assert self.specification.random_structure is not None
        return self.specification.random_structure

    @property
    def description(self) -> str:
        """The definition of the distribution-specific variance."""
        family = self.specification.family
        if family.is_linear_normal:
            return "the residual variance"
        if _has_latent_variable(family):
            return f"that of the {family.link.name} link's latent variable"
        if family.link == LOG:
            mean = "null model's mean" if self.uses_null_model else "mean outcome"
            return f"the lognormal approximation, at the {mean}"
        return "the delta method's approximation, at the mean outcome"

    def compute_random_variances(self, points: Array) -> Array:
        """Compute each factor's mean variance over the rows, with shape (..., factors)."""
        roots = [factor.build_root(points) for factor in self.structure.factors]
        pairs = zip(self.moment_roots, roots, strict=True)
        return np.stack([np.square(left @ right).sum((-1, -2)) for left, right in pairs], -1)

    def compute_distribution_variance(self, points: Array) -> Array:
        """Compute the variance of a row of unit weight, with the leading shape of ``points``."""
        value = self._compute_from_scalars([points[..., k] for k in self._scalar_indices])
        return np.broadcast_to(value, points.shape[:-1])

    def linearize(self, point: Array) -> tuple[Array, Array]:
        """Compute each factor's variance and then the distribution's, with their Jacobian."""
        jacobian = np.zeros((len(self.moment_roots) + 1, len(point)))
        for block in self.structure.blocks:
            columns = self.moment_roots[block.factor_index][:, block.effect_slice]
            gradient = 2 * columns.T @ (columns @ block.get_root(point))
            jacobian[block.factor_index, block.parameter_slice] = gradient.T.ravel()
        jet = self._compute_from_scalars(seed_jets(point[self._scalar_indices], 1))
        for k, derivative in get_partials(jet).items():
            jacobian[-1, self._scalar_indices[k]] = np.squeeze(derivative)
        return np.append(self.compute_random_variances(point), get_value(jet)), jacobian

    @property
    def _scalar_indices(self) -> list[int]:
        """The raw indices of the family's scalars, and then of any log(dispersion)."""
        specification = self.specification
        indices = [scalar.start for scalar in specification.parameter_layout.slices[1:]]
        has_dispersion = specification.family.has_pearson_dispersion
        return indices + [locate_log_dispersion(specification)] * has_dispersion

    def _compute_from_scalars(self, scalars: list[Value]) -> Value:
        family, count = self.specification.family, len(self.specification.family.scalars)
        if _has_latent_variable(family):
            return family.link.latent_variance
        variance = family.variance([self.predictor, *scalars[:count]])
        if family.has_pearson_dispersion:
            variance = variance * np.exp(scalars[count])
        slope = get_partials(family.mean([*seed_jets([self.predictor], 1), *[0.0] * count]))[0]
        variance = variance / np.square(slope)
        return np.log1p(variance) if family.link == LOG else variance


def _has_latent_variable(family: Family) -> bool:
    return family.is_trial_based or family.is_categorical


def explain_undefined_decomposition(family: Family) -> str | None:
    """Return why the family's variance has no decomposition, or None if it has one."""
    if len(family.predictors) > 1:
        return f"this {family.name} model has several linear predictors, and so no single scale"
    if _has_latent_variable(family) and family.link.latent_variance is None:
        return f"the {family.link.name} link has no latent variable of finite variance"
    return None


def decompose_variance(model: FittedModel, subject: str = "R-squared") -> VarianceDecomposition:
    """Set up the decomposition. Raise an error that names ``subject`` if there is none.

    It needs the rows if there are random slopes, or if the variance under a log link depends on the
    mean. The latter also fits the null model, except for a posterior, which uses the mean outcome.
    """
    specification, family = model.specification, model.family
    require_random_structure(specification, subject)
    reason = explain_undefined_decomposition(family)
    if reason is None and find_undetermined_blocks(model):
        reason = describe_divergence(model)
    if reason:
        raise RequestError(
            f"{subject} is undefined: {reason}.\nReport variance_components() instead."
        )
    roots, predictor = _factor_effect_moments(model), 0.0
    uses_null_model = family.link == LOG and not model.estimator.is_bayesian
    if uses_null_model and not _has_latent_variable(family):
        variances = [family.variance([eta, *model.scalars]) / np.exp(2 * eta) for eta in (0.0, 1.0)]
        if not np.allclose(variances[0], variances[1], rtol=1e-12, atol=0.0):
            predictor = _estimate_log_mean(model)
    elif not (_has_latent_variable(family) or family.is_linear_normal):
        predictor = float(family.link.predictor(np.float64(family.outcome.mean)))
    return VarianceDecomposition(
        specification=specification,
        moment_roots=roots,
        predictor=predictor,
        uses_null_model=uses_null_model,
    )


def _get_frequencies(block: ModelBlock) -> Array:
    return apply_weights(1.0, block.observed.frequency, len(block))


def _factor_effect_moments(model: FittedModel) -> list[Array]:
    """Compute `VarianceDecomposition.moment_roots`. Intercepts need no pass over the rows."""
    structure = model.specification.random_structure
    assert structure is not None
    if not any(term.variables for block in structure.blocks for term in block.term.terms):
        return [np.ones((1, len(factor.effects))) for factor in structure.factors]

    def factor_block(block: ModelBlock) -> list[Array]:
        covariates = structure.evaluate_covariates(block.frame.columns, len(block))
        scales = np.sqrt(_get_frequencies(block) / model.row_counts.observation_count)
        return [np.asarray(np.linalg.qr((values * scales).T, "r")) for values in covariates]

    def merge_roots(left: list[Array], right: list[Array]) -> list[Array]:
        pairs = zip(left, right, strict=True)
        return [np.asarray(np.linalg.qr(np.vstack(pair), "r")) for pair in pairs]

    return model.rows.reduce(factor_block, merge_roots)


def _estimate_log_mean(model: FittedModel) -> float:
    """Estimate the log of the mean outcome from the model with no fixed term but an intercept."""
    from glmkit.inference.submodels import refit_with_terms

    def sum_exposures(block: ModelBlock) -> float:
        offset = block.offsets[0]
        return float((_get_frequencies(block) * (1.0 if offset is None else np.exp(offset))).sum())

    null = refit_with_terms(model, [[build_intercept()]])
    decomposition = VarianceDecomposition(
        specification=null.specification, moment_roots=_factor_effect_moments(null), predictor=0.0
    )
    variance = decomposition.compute_random_variances(null.parameters).sum()
    exposure = model.rows.sum(sum_exposures) / model.row_counts.observation_count
    return float(null.parameters[0] + variance / 2 + np.log(exposure))


def compute_fixed_variance(model: FittedModel) -> float:
    """Compute the variance over the rows of the first predictor's fixed terms, without offsets."""
    coefficients = model.parameters[model.specification.parameter_layout.slices[0]]
    if model.solution.recession_directions[:, model.solution.basis.working_layout.slices[0]].any():
        return np.nan

    def sum_powers(center: float, power: int, block: ModelBlock) -> float:
        deviations = block.designs[0].matvec(coefficients) - center
        return float(_get_frequencies(block) @ deviations**power)

    count = model.row_counts.observation_count
    mean = model.rows.sum(partial(sum_powers, 0.0, 1)) / count
    return model.rows.sum(partial(sum_powers, mean, 2)) / (count - 1)


@dataclass(frozen=True, eq=False)
class _CorrelationEstimand:
    """An `Estimand` of fractions of the total variance. ``weights`` selects their factors."""

    decomposition: VarianceDecomposition
    weights: Array

    @property
    def size(self) -> int:
        return len(self.weights)

    def evaluate(self, points: Array, reweighting: Reweighting | None = None) -> Array:
        variances = self.decomposition.compute_random_variances(points)
        totals = variances.sum(1) + self.decomposition.compute_distribution_variance(points)
        fractions: Array = variances @ self.weights.T / totals[:, None]
        return fractions

    def linearize(self, point: Array) -> tuple[Array, Array]:
        variances, jacobian = self.decomposition.linearize(point)
        values = self.weights @ variances[:-1] / variances.sum()
        changes = self.weights @ jacobian[:-1] - np.outer(values, jacobian.sum(0))
        return values, changes / variances.sum()


def build_intraclass_correlations(model: FittedModel, uncertainty: Uncertainty) -> LabeledEstimates:
    """Build each grouping factor's adjusted intraclass correlation, and the total of several."""
    decomposition = decompose_variance(model, "icc()")
    structure = decomposition.structure
    groups = [factor.grouping.label for factor in structure.factors]
    weights = np.eye(len(groups))
    if len(groups) > 1:
        groups, weights = [*groups, "Total"], np.vstack([weights, np.ones(len(groups))])
    estimand = _CorrelationEstimand(decomposition, weights)
    values = estimand.evaluate(model.parameters[None])[0]
    notes = [
        "Each is a fraction of the variance that remains after the fixed terms.",
        f"The variance within groups is {decomposition.description}.",
    ]
    if any(term.variables for block in structure.blocks for term in block.term.terms):
        notes.append("The variance due to random slopes is averaged over the fitted rows.")
    if note := describe_boundary(model):
        notes.append(note)
    if isinstance(uncertainty, Covariance) and not values.all():
        notes.append("An estimate of 0 has no standard error. For an interval, use the bootstrap.")
    return LabeledEstimates(
        labels={"group": build_label_column(groups)},
        joint_estimates=propagate_variance_estimand(uncertainty, estimand, values, values == 0),
        kind="icc",
        title_parts=TitleParts(subject="Intraclass correlations"),
        unit="intraclass correlation",
        uncertainty_note=describe_variance_uncertainty(uncertainty),
        reasons=uncertainty.reasons,
        scale=IntervalScale(link=LOGIT, low=0.0, high=1.0, null=np.nan),
        notes=tuple(notes),
    )
