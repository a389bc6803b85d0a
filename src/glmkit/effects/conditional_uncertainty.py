"""The uncertainty of results that depend on the effects of the fitted groups.

Given the parameters, the effects are normal around their modes, which move with the parameters. A
result's variance is that from the parameters, by its total derivative, plus that from the
conditional covariance of the effects (Kass and Steffey, JASA, 1989). In a normal linear model the
modes' derivatives in the variance parameters are omitted, which gives Henderson's prediction error
variance.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Protocol, cast

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from glmkit.array_types import Array, IntArray
from glmkit.config import get_execution_options
from glmkit.effects.prediction_blocks import PredictionBlock
from glmkit.effects.row_estimand import PerRowEstimand
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.estimands import Estimand, RowEstimand
from glmkit.inference.joint_estimates import (
    DeltaMethodEstimates,
    EstimateSummary,
    compute_sensitivity,
    summarize_wald,
    validate_result_size,
)
from glmkit.inference.row_estimates import build_dense_jacobian, concatenate_in_row_order
from glmkit.inference.uncertainty import Covariance, Draws, get_covariance_fields
from glmkit.inference.wald import IntervalScale, JointDf
from glmkit.jets import Value, get_partials, seed_jets
from glmkit.linalg.sparse_cholesky import SparseCholesky

# A gradient with more nonzero entries than this is solved for as a dense vector.
_MAX_SPARSE_ENTRIES = 32
_MAX_DENSE_ELEMENTS = 2_000_000


class _EffectEstimand(Estimand, Protocol):
    """An `Estimand` that also depends on the effects."""

    def linearize_effects(self, point: Array) -> csr_array:
        """Compute the Jacobian in the effects ``b``, with shape (size, effects)."""


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectDistribution:
    """The conditional distribution of all effects, ``b = root @ u``.

    Attributes
    ----------
    precision
        That of ``u``.
    mode_jacobian
        The derivatives of the modes of ``b``, with shape (effects, working parameters).
    dispersion_gradient
        The gradient of log(dispersion) in the working parameters; zero if there is none.
    """

    root: csr_array
    precision: SparseCholesky
    mode_jacobian: Array
    dispersion_gradient: Array

    @classmethod
    def from_model(cls, model: FittedModel) -> EffectDistribution:
        conditional, family = model.get_conditional_effects(), model.family
        factors, blocks = conditional.structure.factors, conditional.structure.blocks
        steps = model.solution.basis.expand_parameters(np.eye(len(model.solution.point)))
        jacobian, roots = np.empty(conditional.mode_jacobian.shape), []
        for index, factor in enumerate(factors):
            select = partial(conditional.get_factor_values, factor_index=index)
            root = factor.build_root(model.parameters)
            select(jacobian)[...] = np.tensordot(root, select(conditional.mode_jacobian), 1)
            changes = factor.build_root(steps) @ select(conditional.modes)
            select(jacobian)[...] += np.moveaxis(changes, 0, -1)
            roots.append(sparse.kron(csr_array(root), sparse.eye_array(factor.shape[1]), "coo"))
        first_root, gradient = blocks[0].parameter_slice.start, np.zeros(len(steps))
        if family.has_pearson_dispersion:
            gradient = steps[:, first_root - 1]
        if family.is_linear_normal:
            jacobian[:, steps[:, first_root - 1 :].any(1)] = 0.0
        return cls(
            root=csr_array(sparse.block_diag([roots[k] for k in np.argsort(conditional.offsets)])),
            precision=conditional.precision,
            mode_jacobian=jacobian,
            dispersion_gradient=gradient,
        )

    def extend_estimates(
        self, estimates: DeltaMethodEstimates, effect_jacobian: csr_array
    ) -> ConditionalEstimates:
        """Add the uncertainty of the effects to ``estimates`` with that Jacobian in ``b``."""
        # An unconditional covariance has further parameters before the model's.
        jacobian, count = estimates.jacobian.copy(), len(self.dispersion_gradient)
        jacobian[:, -count:] += effect_jacobian @ self.mode_jacobian
        fields: dict[str, Any] = vars(estimates) | {"jacobian": jacobian}
        return ConditionalEstimates(
            **fields,
            effect_jacobian=effect_jacobian @ self.root,
            precision=self.precision,
            dispersion_gradient=np.pad(self.dispersion_gradient, (jacobian.shape[1] - count, 0)),
        )

    def draw_effects(self, uncertainty: Draws, model: FittedModel, modes: Array) -> Array:
        """Draw the effects at each point, from their conditional distribution around moved modes.

        The result has shape (effects, points). A point that is not a draw has the ``modes``.
        """
        points = uncertainty.points
        validate_result_size(len(modes), len(points), "The draws of the groups' effects")
        indices = np.arange(len(points), dtype=float)[:, None]
        sampled = uncertainty.to_chains(indices).ravel().astype(np.intp)
        expansion = model.solution.basis.expand_parameters(np.eye(len(self.dispersion_gradient)))
        steps = np.linalg.lstsq(expansion.T, (points[sampled] - uncertainty.point).T)[0]
        normals = np.random.default_rng(0).standard_normal((len(modes), len(sampled)))
        draws = np.repeat(modes[:, None], len(points), 1)
        draws[:, sampled] += self.root @ self.precision.solve_upper(normals)
        draws[:, sampled] += self.mode_jacobian @ steps
        return draws


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalEstimates(DeltaMethodEstimates):
    """Estimates that also have an ``effect_jacobian`` in ``u``. See `EffectDistribution`."""

    effect_jacobian: csr_array
    precision: SparseCholesky
    dispersion_gradient: Array

    @cached_property
    def effect_variances(self) -> Array:
        """The part of each variance that is due to the conditional covariance of the effects."""
        return compute_effect_variances(self.precision, self.effect_jacobian)

    def compute_delta_errors(self) -> Array:
        errors: Array = np.sqrt(np.square(super().compute_delta_errors()) + self.effect_variances)
        return errors

    def compute_mixed_df(self, variance: Value = 0.0, gradient: Value = 0.0) -> Array | None:
        """Compute Satterthwaite's df with a further ``variance``; None in a model without them.

        The variance due to the effects is treated as proportional to the dispersion.
        """
        if self.corrections is None or self.corrections.mixed_df is None:
            return None
        variances = self.effect_variances
        gradient = gradient + np.outer(variances, self.dispersion_gradient)
        return self.corrections.mixed_df.compute_df(self.jacobian, variances + variance, gradient)

    def summarize(self, scale: IntervalScale, level: float) -> EstimateSummary:
        if (df := self.compute_mixed_df()) is None:
            return super().summarize(scale, level)
        errors = self.compute_standard_errors()
        return summarize_wald(self.value, errors, self.sensitivity, df, scale, level)

    def compute_joint_df(self, rank: int) -> JointDf:
        if (df := self.compute_mixed_df()) is None:
            return JointDf(denominator=self.common_df)
        return JointDf(denominator=float(np.fmin.reduce(df)))

    def compute_covariance(self) -> Array:
        covariance = super().compute_covariance()
        for rows, solutions in _iter_solutions(self.precision, self.effect_jacobian):
            covariance[:, rows] += self.effect_jacobian @ solutions
        symmetric: Array = (covariance + covariance.T) / 2
        return symmetric

    def _attach_jacobian(
        self, estimates: DeltaMethodEstimates, matrix: Any
    ) -> DeltaMethodEstimates:
        assert isinstance(estimates, ConditionalEstimates)
        return replace(estimates, effect_jacobian=csr_array(matrix))

    def take(self, indices: IntArray) -> DeltaMethodEstimates:
        return self._attach_jacobian(super().take(indices), self.effect_jacobian[indices])

    def combine(
        self, function: Callable[..., Value], inputs: Sequence[IntArray]
    ) -> DeltaMethodEstimates:
        estimates, count = super().combine(function, inputs), len(inputs[0])
        jet = function(*seed_jets([self.value[indices] for indices in inputs], 1))
        matrix = csr_array((count, len(self)))
        for k, derivative in get_partials(jet).items():
            entries = derivative * np.ones(count), inputs[k], np.arange(count + 1)
            matrix = matrix + csr_array(entries, matrix.shape)
        return self._attach_jacobian(estimates, matrix @ self.effect_jacobian)

    def combine_linearly(self, matrix: Array) -> DeltaMethodEstimates:
        estimates = super().combine_linearly(matrix)
        return self._attach_jacobian(estimates, csr_array(matrix) @ self.effect_jacobian)

    def concatenate(self, others: Sequence[DeltaMethodEstimates]) -> DeltaMethodEstimates:
        matrices = [cast(ConditionalEstimates, x).effect_jacobian for x in (self, *others)]
        return self._attach_jacobian(super().concatenate(others), sparse.vstack(matrices))


def compute_effect_variances(precision: SparseCholesky, jacobian: csr_array) -> Array:
    """Compute the diagonal of ``jacobian @ inv(precision) @ jacobian.T``."""
    counts, variances = np.diff(jacobian.indptr), np.zeros(jacobian.shape[0])
    for count in np.flatnonzero(np.bincount(counts[counts <= _MAX_SPARSE_ENTRIES])[1:]) + 1:
        rows = np.flatnonzero(counts == count)
        positions = jacobian.indptr[rows] + np.arange(count)[:, None]
        entries = jacobian.indices[positions], jacobian.data[positions]
        variances[rows] = precision.compute_quadratic_forms(*entries)
    if len(rows := np.flatnonzero(counts > _MAX_SPARSE_ENTRIES)):
        selected = jacobian[rows]
        for batch, solutions in _iter_solutions(precision, selected):
            variances[rows[batch]] = selected[batch].multiply(solutions.T).sum(1)
    return np.maximum(variances, 0.0)


def _iter_solutions(
    precision: SparseCholesky, jacobian: csr_array
) -> Iterator[tuple[slice, Array]]:
    """Yield ranges of the rows of ``jacobian``, with ``inv(precision)`` times their transpose."""
    step = max(1, _MAX_DENSE_ELEMENTS // jacobian.shape[1])
    for start in range(0, jacobian.shape[0], step):
        rows = slice(start, start + step)
        yield rows, precision.solve(jacobian[rows].toarray().T)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalCovariance(Covariance):
    """A ``base`` covariance of the parameters, with the ``distribution`` of the effects."""

    base: Covariance
    distribution: EffectDistribution

    @classmethod
    def from_covariance(
        cls, covariance: Covariance, distribution: EffectDistribution
    ) -> ConditionalCovariance:
        return cls(**get_covariance_fields(covariance), base=covariance, distribution=distribution)

    def propagate(self, estimand: Estimand) -> DeltaMethodEstimates:
        estimates = self.base.propagate(estimand)
        jacobian = cast(_EffectEstimand, estimand).linearize_effects(self.point)
        return self.distribution.extend_estimates(estimates, jacobian)

    def _bind_rows(
        self, estimand: RowEstimand[Any]
    ) -> Callable[[PredictionBlock], Iterator[ConditionalEstimates]]:
        """Bind `iter_row_estimates` to a covariance that holds no rows, for use on workers."""
        assert isinstance(estimand, PerRowEstimand)
        covariance = Covariance(**get_covariance_fields(self))
        estimand = replace(estimand, population=estimand.population.drop_source())
        return partial(iter_row_estimates, covariance, self.distribution, estimand)

    def summarize_rows(
        self, estimand: RowEstimand[Any], scale: IntervalScale, level: float
    ) -> EstimateSummary:
        iterate = self._bind_rows(estimand)
        chunks = estimand.blocks.map(lambda x: [y.summarize(scale, level) for y in iterate(x)])
        summaries = list(chain.from_iterable(chunks))
        return EstimateSummary.from_chunks(summaries, partial(concatenate_in_row_order, estimand))

    def materialize_rows(
        self, estimand: RowEstimand[Any], estimate_count: int
    ) -> DeltaMethodEstimates:
        validate_result_size(estimate_count, len(self.point), "The Jacobian of these estimates")
        iterate = self._bind_rows(estimand)
        chunks = list(chain.from_iterable(estimand.blocks.map(lambda x: list(iterate(x)))))
        indices = np.split(
            np.arange(estimate_count), np.cumsum([*map(len, chunks[:-1])], dtype=int)
        )
        return chunks[0].concatenate(chunks[1:]).take(concatenate_in_row_order(estimand, indices))


def iter_row_estimates(
    covariance: Covariance,
    distribution: EffectDistribution | None,
    estimand: PerRowEstimand,
    block: PredictionBlock,
) -> Iterator[Any]:
    """Yield the estimates of consecutive ranges of rows, each ordered by set, output and row.

    They are `ConditionalEstimates` if there is a ``distribution``.
    """
    point, directions = covariance.point, covariance.null_directions
    row_elements = len(point) * estimand.set_count * estimand.output_count
    step = max(1, get_execution_options().max_row_batch_elements // row_elements)
    for start in range(0, len(block), step):
        rows = block if len(block) <= step else block.take(slice(start, start + step))
        value, jacobians, effect_jacobians = estimand.linearize_with_effects(rows, point)
        dense = np.vstack([build_dense_jacobian(x, len(rows), len(point)) for x in jacobians])
        estimates = covariance.linearize(value.ravel(), dense)
        if len(directions):
            sensitivity = compute_sensitivity(
                estimates.value,
                estimates.compute_delta_errors(),
                estimand.evaluate(rows, point + directions).reshape(len(directions), -1),
                covariance.has_alias,
                covariance.basis.is_orthogonalized,
            )
            estimates = replace(estimates, sensitivity=sensitivity)
        if distribution is not None:
            estimates = distribution.extend_estimates(estimates, sparse.vstack(effect_jacobians))
        yield estimates
