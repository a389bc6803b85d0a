"""Each level's random effects: their conditional distribution, or their posterior draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from glmkit.array_types import AnyArray, Array, IntArray
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.joint_estimates import (
    DrawEstimates,
    EstimateSummary,
    JointEstimates,
    summarize_wald,
    validate_result_size,
)
from glmkit.inference.labeled_estimates import LabeledEstimates, TitleParts, build_label_column
from glmkit.inference.uncertainty import Draws, NonEstimabilityReasons, Uncertainty
from glmkit.inference.variance_components import (
    UNTESTED_SCALE,
    describe_boundary,
    describe_undetermined_blocks,
    find_undetermined_blocks,
    require_random_structure,
)
from glmkit.inference.wald import IntervalScale
from glmkit.jets import Value, get_partials, get_value, seed_jets
from glmkit.linalg.sparse_cholesky import SparseCholesky
from glmkit.model.random_structure import RandomStructure

# An estimate with at most this many effects is faster by a sparse quadratic form than by a solve.
_MAX_SPARSE_ENTRIES = 16
# The elements of the right sides of one solve.
_SOLVE_ELEMENTS = 4_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalEstimates(JointEstimates):
    """Estimates with a sparse ``jacobian`` in spherical effects that have this ``precision``.

    ``errors`` are their standard deviations, if those are known.
    """

    value: Array
    jacobian: sparse.csr_array
    precision: SparseCholesky
    errors: Array | None = None

    def __len__(self) -> int:
        return len(self.value)

    def summarize(self, scale: IntervalScale, level: float) -> EstimateSummary:
        errors = np.sqrt(self._compute_variances()) if self.errors is None else self.errors
        return summarize_wald(self.value, errors, None, np.inf, scale, level)

    def _compute_variances(self) -> Array:
        jacobian, counts = self.jacobian, np.diff(self.jacobian.indptr)
        if not jacobian.nnz:
            return np.zeros(len(self))
        if counts.max() > _MAX_SPARSE_ENTRIES:
            chunks = [
                (jacobian[rows] * self._solve_rows(rows).T).sum(1) for rows in self._split_rows()
            ]
            return np.concatenate(chunks)
        offsets = np.arange(counts.max())[:, None]
        positions = np.minimum(jacobian.indptr[:-1] + offsets, jacobian.nnz - 1)
        values = np.where(offsets < counts, jacobian.data[positions], 0.0)
        forms = self.precision.compute_quadratic_forms(jacobian.indices[positions], values)
        return np.maximum(forms, 0.0)

    def _split_rows(self) -> list[slice]:
        step = max(1, _SOLVE_ELEMENTS // self.jacobian.shape[1])
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _solve_rows(self, rows: slice) -> Array:
        """Compute the covariances of all spherical effects with the estimates ``rows``."""
        return self.precision.solve(self.jacobian[rows].toarray().T)

    def compute_covariance(self) -> Array:
        validate_result_size(len(self), len(self), "The covariance of these estimates")
        covariance = np.empty((len(self), len(self)))
        for rows in self._split_rows():
            covariance[:, rows] = self.jacobian @ self._solve_rows(rows)
        return (covariance + covariance.T) / 2

    def take(self, indices: IntArray) -> ConditionalEstimates:
        errors = None if self.errors is None else self.errors[indices]
        jacobian = self.jacobian[indices]
        return replace(self, value=self.value[indices], jacobian=jacobian, errors=errors)

    def combine(
        self, function: Callable[..., Value], inputs: Sequence[IntArray]
    ) -> ConditionalEstimates:
        count = len(inputs[0])
        jet = function(*seed_jets([self.value[indices] for indices in inputs], 1))
        jacobian = sparse.csr_array((count, self.jacobian.shape[1]))
        for k, derivative in get_partials(jet).items():
            factors = np.broadcast_to(derivative, count).astype(float)
            jacobian = jacobian + sparse.diags_array(factors) @ self.jacobian[inputs[k]]
        value = np.broadcast_to(get_value(jet), count).astype(float)
        return replace(self, value=value, jacobian=jacobian, errors=None)

    def combine_linearly(self, matrix: Array) -> ConditionalEstimates:
        jacobian = sparse.csr_array(matrix) @ self.jacobian
        return replace(self, value=matrix @ self.value, jacobian=jacobian, errors=None)

    def concatenate(self, others: Sequence[ConditionalEstimates]) -> ConditionalEstimates:
        chunks = [self, *others]
        value = np.concatenate([chunk.value for chunk in chunks])
        jacobian = sparse.vstack([chunk.jacobian for chunk in chunks], format="csr")
        return replace(self, value=value, jacobian=jacobian, errors=None)


def build_random_effects(
    model: FittedModel, uncertainty: Uncertainty | None = None
) -> LabeledEstimates:
    """Build each level's effects, ordered by grouping factor, then term, then level.

    They are the draws of ``uncertainty`` if it has any, and otherwise the conditional modes.
    """
    structure = require_random_structure(model.specification, "random_effects()")
    conditional = model.get_conditional_effects()
    note = "Each estimate is a level's deviation from the coefficient"
    estimates: JointEstimates
    if isinstance(uncertainty, Draws) and (draws := uncertainty.group_effects) is not None:
        indices = [
            conditional.locate_effects(index, np.arange(factor.shape[1]))
            for index, factor in enumerate(structure.factors)
        ]
        samples = draws[np.concatenate(indices, None)].T
        estimates, scale = DrawEstimates(samples=samples, source=uncertainty), IntervalScale()
        notes, source = [f"{note}."], uncertainty.describe()
    else:
        estimates, scale = _build_conditional_estimates(model), UNTESTED_SCALE
        notes = [f"{note}, at the mode of its distribution given the data."]
        notes += filter(None, (*describe_undetermined_blocks(model), describe_boundary(model)))
        source = (
            "Standard errors: conditional standard deviations, with the model's parameters taken "
            "as known."
        )
    return LabeledEstimates(
        labels=_build_labels(structure),
        joint_estimates=estimates,
        kind="random_effects",
        title_parts=TitleParts(subject="Random effects"),
        unit=f"random effect ({model.family.link.name} scale)",
        uncertainty_note=source,
        reasons=NonEstimabilityReasons(),
        scale=scale,
        notes=tuple(notes),
    )


def _build_labels(structure: RandomStructure) -> dict[str, AnyArray]:
    labels: dict[str, list[AnyArray]] = {"group": [], "level": [], "term": []}
    for factor in structure.factors:
        (effect_count, level_count), grouping = factor.shape, factor.grouping
        size, names = effect_count * level_count, [effect.name for effect in factor.effects]
        labels["group"].append(build_label_column([grouping.label]).repeat(size))
        labels["level"].append(np.tile(np.array(grouping.format_levels(), object), effect_count))
        labels["term"].append(build_label_column(names).repeat(level_count))
    return {name: np.concatenate(chunks) for name, chunks in labels.items()}


def _build_conditional_estimates(model: FittedModel) -> ConditionalEstimates:
    """Build the conditional modes of ``b``, with their distribution given the parameters."""
    conditional, parameters = model.get_conditional_effects(), model.parameters
    undetermined_blocks = find_undetermined_blocks(model)
    errors, jacobians = [], []
    for index, factor in enumerate(conditional.structure.factors):
        effect_count, level_count = factor.shape
        size = effect_count * level_count
        is_undetermined = [x in undetermined_blocks for x in factor.blocks for _ in x.effects]
        multipliers = np.where(is_undetermined, np.nan, 1.0)[:, None]
        variances = conditional.compute_covariances(parameters, index).diagonal(0, 1, 2)
        errors.append(np.sqrt(np.maximum(multipliers * variances.T, 0.0)).ravel())
        columns = np.tile(
            conditional.locate_effects(index, np.arange(level_count)).T.ravel(), effect_count
        )
        entries = (multipliers * factor.build_root(parameters)).repeat(level_count, 0).ravel()
        starts, shape = np.arange(size + 1) * effect_count, (size, len(conditional.modes))
        jacobians.append(sparse.csr_array((entries, columns, starts), shape))
    jacobian = sparse.vstack(jacobians, format="csr")
    return ConditionalEstimates(
        value=jacobian @ conditional.modes,
        jacobian=jacobian,
        precision=conditional.precision,
        errors=np.concatenate(errors),
    )
