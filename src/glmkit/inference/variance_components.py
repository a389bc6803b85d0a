"""The standard deviations and correlations of a mixed model's random effects."""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array, Mask
from glmkit.errors import RequestError, format_list
from glmkit.fitting.estimability import find_infinite_parameters
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.estimands import Estimand, Reweighting
from glmkit.inference.joint_estimates import JointEstimates
from glmkit.inference.labeled_estimates import LabeledEstimates, TitleParts, build_label_column
from glmkit.inference.uncertainty import Covariance, Uncertainty
from glmkit.inference.wald import BOUND_COLUMNS, IntervalScale, compute_critical_value
from glmkit.model.random_structure import CovarianceBlock, RandomStructure
from glmkit.model.specification import ModelSpecification

RESIDUAL_GROUP = "Residual"
# The scale of estimates that have no test against zero, which is the boundary of their range.
UNTESTED_SCALE = IntervalScale(null=np.nan)
# In a block of reduced rank, the relative distance from 0 or 1 that is only rounding error.
_BOUNDARY_TOLERANCE = 1e-10


class VarianceComponent(NamedTuple):
    """The standard deviation of one effect of a ``block``, or the correlation of two.

    The residual standard deviation has no block.
    """

    group: str
    term: str
    block: CovarianceBlock | None = None
    effect_indices: tuple[int, ...] = ()

    @property
    def is_correlation(self) -> bool:
        return len(self.effect_indices) == 2


def require_random_structure(specification: ModelSpecification, subject: str) -> RandomStructure:
    """Return the random effects, or raise an error that ``subject`` needs some."""
    if specification.random_structure is None:
        raise RequestError(
            f"{subject} needs a mixed model, and the formula {specification.formula!r:.200} has no "
            "group-level term.\nAdd one, such as (1 | group)."
        )
    return specification.random_structure


def list_variance_components(specification: ModelSpecification) -> list[VarianceComponent]:
    """List each block's standard deviations and correlations, then any residual one."""
    components = []
    for block in require_random_structure(specification, "variance_components()").blocks:
        group, names = block.term.grouping.label, [effect.name for effect in block.effects]
        for index, name in enumerate(names):
            components.append(VarianceComponent(group, f"sd({name})", block, (index,)))
        for left, right in combinations(range(block.size), 2):
            term = f"cor({names[left]}, {names[right]})"
            components.append(VarianceComponent(group, term, block, (left, right)))
    if specification.family.has_residual_sd:
        components.append(VarianceComponent(RESIDUAL_GROUP, "sd"))
    return components


def locate_log_dispersion(specification: ModelSpecification) -> int:
    """Return the raw index of log(dispersion), in a mixed model of a family that has one."""
    assert specification.random_structure is not None
    return int(specification.random_structure.blocks[0].parameter_slice.start) - 1


@dataclass(frozen=True, eq=False)
class ComponentEstimand:
    """An `Estimand` of some ``components``. A correlation with a zero variance is NaN."""

    specification: ModelSpecification
    components: list[VarianceComponent]

    @property
    def size(self) -> int:
        return len(self.components)

    def evaluate(self, points: Array, reweighting: Reweighting | None = None) -> Array:
        values = np.empty((len(points), self.size))
        for column, (_, _, block, indices) in zip(values.T, self.components, strict=True):
            if block is None:
                column[:] = np.exp(points[:, locate_log_dispersion(self.specification)] / 2)
                continue
            rows = block.get_root(points)[:, indices]
            norms = np.linalg.norm(rows, axis=2)
            if len(indices) == 1:
                column[:] = norms[:, 0]
            else:
                with np.errstate(invalid="ignore"):
                    column[:] = (np.vecdot(rows[:, 0], rows[:, 1]) / norms.prod(1)).clip(-1, 1)
        return values

    def linearize(self, point: Array) -> tuple[Array, Array]:
        values, jacobian = self.evaluate(point[None])[0], np.zeros((self.size, len(point)))
        for row, value, component in zip(jacobian, values, self.components, strict=True):
            if (block := component.block) is None:
                row[locate_log_dispersion(self.specification)] = value / 2
                continue
            indices = list(component.effect_indices)
            rows, gradient = block.get_root(point)[indices], np.zeros((block.size, block.size))
            norms = np.linalg.norm(rows, axis=1, keepdims=True)
            if norms.all():
                units = rows / norms
                is_correlation = component.is_correlation
                gradient[indices] = (
                    (units[::-1] - value * units) / norms if is_correlation else units
                )
            row[block.parameter_slice] = gradient.T.ravel()
        return values, jacobian


def compute_components(model: FittedModel) -> tuple[list[VarianceComponent], Array, Mask]:
    """Compute the components, and mark those without a standard error: 0, 1, -1 or NaN."""
    specification, solution = model.specification, model.solution
    components = list_variance_components(specification)
    values = ComponentEstimand(specification, components).evaluate(model.parameters[None])[0]
    undetermined_blocks = find_undetermined_blocks(model)
    is_on_boundary = np.array([component.block in undetermined_blocks for component in components])
    values[is_on_boundary] = np.nan
    singular_blocks = _find_singular_blocks(model)
    if not singular_blocks:
        return components, values, is_on_boundary
    magnitudes = solution.basis.expand_bounds(np.ones(len(solution.point)))
    largest = np.abs(solution.point[solution.basis.working_layout.blocks[-1].parameter_slice]).max()
    for index, (_, _, block, indices) in enumerate(components):
        if block is None or block not in singular_blocks:
            continue
        sds = np.linalg.norm(block.get_root(model.parameters), axis=1)
        scales = np.linalg.norm(block.get_root(magnitudes), axis=1)
        is_zero = sds <= _BOUNDARY_TOLERANCE * scales * min((sds / scales).max(), largest)
        if is_zero[list(indices)].any():
            values[index], is_on_boundary[index] = 0.0 if len(indices) == 1 else np.nan, True
        elif len(indices) == 2 and 1 - abs(values[index]) < _BOUNDARY_TOLERANCE:
            values[index], is_on_boundary[index] = np.sign(values[index]), True
    return components, values, is_on_boundary


def find_undetermined_blocks(model: FittedModel) -> list[CovarianceBlock]:
    """Find the blocks that enter only predictors at an infinite limit, and so have no estimate."""
    if model.estimator.is_bayesian:
        return []
    structure, limits = model.specification.random_structure, find_infinite_parameters(model)
    assert structure is not None
    return [block for block in structure.blocks if block.parameter_slice.start in limits]


def describe_undetermined_blocks(model: FittedModel) -> tuple[str, ...]:
    """Return a note on the result of `find_undetermined_blocks`, if it is not empty."""
    labels = dict.fromkeys(block.term.label for block in find_undetermined_blocks(model))
    note = (
        f"No estimate exists for the variance of {format_list(labels)}: its linear predictor is at "
        "an infinite limit, where the likelihood does not depend on it."
    )
    return (note,) if labels else ()


def _find_singular_blocks(model: FittedModel) -> dict[CovarianceBlock, int]:
    """Find the blocks whose covariance has less than full rank at a maximum, with their ranks."""
    structure = model.specification.random_structure
    if structure is None or model.mixed is None or model.estimator.is_bayesian:
        return {}
    pairs = zip(structure.blocks, model.mixed.ranks, strict=True)
    return {block: rank for block, rank in pairs if rank < block.size}


def describe_singular_fit(model: FittedModel) -> list[str]:
    """Return a clause for each estimate on the boundary, such as "sd(x) of clinic is 0"."""
    if not (singular_blocks := _find_singular_blocks(model)):
        return []
    components, values, is_on_boundary = compute_components(model)
    clauses = []
    for block, rank in singular_blocks.items():
        determined_indices = set()
        for index in np.flatnonzero(is_on_boundary & ~np.isnan(values)):
            group, term, owner, effect_indices = components[index]
            if owner is block:
                clauses.append(f"{term} of {group} is {values[index]:g}")
                determined_indices.add(effect_indices[-1])
        if block.size - len(determined_indices) > rank:
            clauses.append(
                f"the covariance of the {block.size} effects of {block.term.label} has rank {rank}"
            )
    return clauses


def describe_boundary(model: FittedModel) -> str | None:
    """Return a note on a singular fit, or None if every covariance has full rank."""
    if not (clauses := describe_singular_fit(model)):
        return None
    return (
        f"The fit is singular: {'; '.join(clauses)}. That is a maximum on the boundary, not a "
        "failure to converge; the other estimates are those of the reduced model."
    )


def describe_components(model: FittedModel) -> tuple[str, ...]:
    """Return the notes on a table of variance components that apply to any kind of interval."""
    notes = list(describe_undetermined_blocks(model))
    if note := describe_boundary(model):
        components, values, _ = compute_components(model)
        zero_blocks = {x.block for x, value in zip(components, values, strict=True) if value == 0}
        notes.append(note)
        if any(x.is_correlation and x.block in zero_blocks for x in components):
            notes.append("A correlation is undefined where a standard deviation is 0.")
    return tuple(notes)


def propagate_variance_estimand(
    uncertainty: Uncertainty, estimand: Estimand, values: Array, is_on_boundary: Mask
) -> JointEstimates:
    """Attach the uncertainty to ``values``, which are those of a function of variance parameters.

    The delta method gives no standard error where ``is_on_boundary``. Replicates do. A posterior
    has only its draws, and ignores both arrays.
    """
    if uncertainty.base_covariance is None:
        return uncertainty.propagate(estimand)
    if not isinstance(uncertainty, Covariance):
        estimates = uncertainty.propagate(estimand)
        factors = np.where(np.isnan(values), np.nan, 1.0)
        return estimates.combine(lambda samples: samples * factors, [np.arange(len(values))])
    jacobian = estimand.linearize(uncertainty.point)[1]
    jacobian[is_on_boundary] = np.nan
    df = np.inf if uncertainty.is_model_based else uncertainty.df
    return replace(uncertainty.linearize(values, jacobian), corrections=None, common_df=df)


def describe_variance_uncertainty(uncertainty: Uncertainty) -> str:
    """Return the source of variance parameters' standard errors, which no df method adjusts."""
    if isinstance(uncertainty, Covariance) and uncertainty.is_model_based:
        return "Standard errors: model-based."
    return uncertainty.describe_source()


def build_variance_components(
    model: FittedModel, uncertainty: Uncertainty, level: float = 0.95
) -> LabeledEstimates:
    """Build the standard deviations and correlations, with intervals at ``level``."""
    components, values, is_on_boundary = compute_components(model)
    estimand = ComponentEstimand(model.specification, components)
    joint_estimates = propagate_variance_estimand(uncertainty, estimand, values, is_on_boundary)
    is_correlation = np.array([component.is_correlation for component in components])
    notes = list(describe_components(model))
    estimates = LabeledEstimates(
        labels={
            "group": build_label_column([component.group for component in components]),
            "term": build_label_column([component.term for component in components]),
        },
        joint_estimates=joint_estimates,
        kind="variance_components",
        title_parts=TitleParts(subject="Variance components"),
        unit="standard deviation or correlation",
        uncertainty_note=describe_variance_uncertainty(uncertainty),
        reasons=uncertainty.reasons,
        scale=UNTESTED_SCALE,
        notes=tuple(notes),
        is_correlation=is_correlation,
    )
    if not isinstance(uncertainty, Covariance):
        return estimates
    errors = joint_estimates.summarize(UNTESTED_SCALE, level).columns["std_error"]
    steps = np.outer([-1, 1], compute_critical_value(level, joint_estimates.common_df) * errors)
    with np.errstate(all="ignore"):
        fisher_bounds = np.tanh(np.arctanh(values) + steps / (1 - np.square(values)))
        bounds = np.where(is_correlation, fisher_bounds, values * np.exp(steps / values))
    note = f"{100 * level:g}% intervals, built on the log scale"
    note += " and for correlations on Fisher's z scale." if is_correlation.any() else "."
    if (is_on_boundary & ~np.isnan(values)).any():
        note += " An estimate on the boundary has no standard error, but has a profile interval."
    if len(rows := np.flatnonzero(~is_correlation & (errors > values))):
        names = format_list(f"{components[k].term} of {components[k].group}" for k in rows)
        notes.append(
            f"The standard error exceeds the estimate for {names}, so a log-scale interval is "
            'uninformative. For a better one, use variance_components(ci="profile").'
        )
    overrides = dict(zip(BOUND_COLUMNS, bounds, strict=True))
    return replace(estimates, notes=tuple(notes), overrides=overrides, override_note=note)
