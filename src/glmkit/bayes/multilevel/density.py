"""The log posterior density of a multilevel model, in coordinates that make it nearly normal.

A position has, in order: the standard normal variates of the *inner* effects and of the *outer*
effects, a position of the single-level posterior, and the coordinates of the covariances. The
inner effects are mapped exactly given everything else. Crossed factors that would make this too
slow are outer, and are mapped level by level. The density includes the Jacobian, so it is exact
however poor the approximation that defines the map.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.bayes.log_posterior import LogPosterior
from glmkit.bayes.multilevel.conditional import (
    ConditionalMap,
    ConditionalState,
    build_conditional_map,
)
from glmkit.bayes.multilevel.covariances import CovarianceCoordinates, CovarianceState
from glmkit.bayes.multilevel.likelihood import (
    ConditionalLikelihood,
    NormalLikelihood,
    RowLikelihood,
)
from glmkit.bayes.multilevel.quadratic import QuadraticKernel
from glmkit.bayes.priors import LocationScalePrior
from glmkit.config import get_execution_options
from glmkit.execution.threads import map_in_order
from glmkit.mixed.problem import MixedProblem

# The arrays of this many elements fit in the CPU cache.
_MAX_BATCH_ELEMENTS = 60_000
# Both directions of four chains.
_MIN_BATCH_SIZE = 8
# The multiplications of a factorization that take as long as one row of a gradient.
_OPERATIONS_PER_ROW = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class MultilevelModel:
    """A ``problem`` with its priors. ``fixed`` is the posterior without the group-level terms."""

    problem: MixedProblem
    fixed: LogPosterior
    covariances: CovarianceCoordinates

    @cached_property
    def factor_indices(self) -> tuple[list[int], list[int]]:
        """The inner factors in their order of elimination, and the outer factors."""
        pattern, options = self.problem.pattern, get_execution_options()
        sparse, sizes = pattern.sparse, [k * n for k, n in pattern.shapes]
        inner = sorted(range(len(sizes)), key=pattern.offsets.__getitem__)
        crossed = [index for index in inner if pattern.offsets[index] >= sparse.sparse_count]
        is_inner, outer = np.ones(sparse.size), []
        max_cost = (
            options.min_conditional_cost + options.conditional_row_cost * self.problem.row_count
        )
        for index in sorted(crossed, key=sizes.__getitem__, reverse=True):
            counts = np.add.reduceat(is_inner[sparse.rows], sparse.starts[:-1])
            cost = np.square(counts[: sparse.sparse_count]).sum() / 2
            if cost + is_inner[sparse.sparse_count :].sum() ** 3 / 6 <= max_cost:
                break
            is_inner[pattern.offsets[index] : pattern.offsets[index] + sizes[index]] = 0.0
            outer.append(index)
        return [index for index in inner if index not in outer], outer

    def add_prior(self, kernel: QuadraticKernel) -> QuadraticKernel:
        """Add a normal approximation of the single-level priors to ``kernel``."""
        fixed, size = self.fixed, self.problem.pattern.size
        point, gradient = kernel.origin[None, size:], np.zeros((1, fixed.parameter_count))
        fixed.prior_penalty.add_to_batch(point, np.zeros(1), gradient)
        priors = [entry.prior for entry in fixed.priors.parameter_priors]
        precisions = [x.scale**-2 if isinstance(x, LocationScalePrior) else 0.0 for x in priors]
        matrix = (fixed.prior_matrix * precisions) @ fixed.prior_matrix.T
        count, border, scores = self.problem.fixed_count, kernel.border.copy(), kernel.scores.copy()
        dispersion = np.exp(2 * point[0, count:].sum())
        border[:count, size : size + count] += dispersion * matrix[:count, :count]
        scores[size : size + count] += dispersion * gradient[0, :count]
        return replace(kernel, border=border, scores=scores)


class _MappedBatch(NamedTuple):
    coefficients: Array
    covariances: CovarianceState
    roots: Array
    precisions: Array | None
    inner: ConditionalState
    outer: ConditionalState | None


class MultilevelPosterior:
    """A `LogDensity` whose map is defined by a ``kernel``.

    The fixed coefficients ``mapped_indices`` are mapped with the inner effects, so a position has
    their variates in place of their values. In a normal linear model the variates of the inner
    effects are exactly independent of all else. They are then integrated out, and a position omits
    them.
    """

    def __init__(
        self, model: MultilevelModel, kernel: QuadraticKernel, mapped_indices: IntArray
    ) -> None:
        problem, covariances = model.problem, model.covariances
        pattern, (inner, outer) = problem.pattern, model.factor_indices
        self.model, self.mapped_indices = model, mapped_indices
        self.kernel, self.is_integrated = model.add_prior(kernel), problem.family.is_linear_normal
        arguments = pattern, covariances, self.kernel
        self.inner = build_conditional_map(*arguments, inner, mapped_indices, True)
        self.outer: ConditionalMap | None = None
        self.likelihood: ConditionalLikelihood = RowLikelihood(
            problem, replace(model.fixed.joint_likelihood, is_compiled=True)
        )
        self.inner_count = 0 if self.is_integrated else self.inner.effect_count
        # The scores are expanded about effects of zero, and the kernel's other coefficients.
        self._origin, self._scores = kernel.origin.copy(), self.kernel.scores
        effects = np.concatenate([kernel.origin[: pattern.size], np.zeros(len(kernel.border))])
        if outer:
            self.outer = build_conditional_map(*arguments, outer, mapped_indices[:0], False)
            self._outer_scores = kernel.scores + _multiply_level_blocks(problem, kernel, effects)
        self._scores = self._scores + self.kernel.multiply(effects[None])[0]
        self._origin[: pattern.size] = 0.0
        lengths = np.diff(self.inner.pattern.pattern.starts)
        self.row_count = len(kernel.information) + int(lengths.dot(lengths)) // _OPERATIONS_PER_ROW
        width = max(len(self.inner.product_indices), len(kernel.origin))
        if self.is_integrated:
            self.likelihood = NormalLikelihood(kernel, model.fixed.observation_count)
        else:
            self.row_count += problem.row_count
            tile_size = max(problem.likelihood.rows.map(len))
            scale = _MAX_BATCH_ELEMENTS / problem.family.batch_kernel.max_element_count
            width = max(width, int(tile_size * min(scale, 3)))
        self._batch_size = max(_MIN_BATCH_SIZE, _MAX_BATCH_ELEMENTS // width)
        start = self.inner_count + (0 if self.outer is None else self.outer.size)
        self.fixed_slice = slice(start, start + model.fixed.parameter_count)
        self.dimension = self.fixed_slice.stop + covariances.count

    def _map_batch(self, positions: Array, normals: Array | None = None) -> _MappedBatch:
        model, indices, size = self.model, self.mapped_indices, self.model.problem.pattern.size
        covariances = model.covariances.compute_state(positions[:, self.fixed_slice.stop :])
        roots, fixed = covariances.roots.reshape(len(positions), -1), positions[:, self.fixed_slice]
        coefficients = np.zeros((len(positions), len(self._origin)))
        points = coefficients[:, size:]
        points[:] = model.fixed.transform.to_points(fixed)
        if normals is None:
            normals = positions[:, : self.inner_count]
            if self.is_integrated:
                normals = np.zeros((len(positions), self.inner.effect_count))
        if len(indices):
            normals = np.hstack([normals, fixed[:, indices]])
            points[:, indices] = self._origin[size + indices]
        precisions, outer = None, None
        if model.problem.family.has_pearson_dispersion:
            precisions = np.exp(-2 * fixed[:, -1:])
        if self.outer is None:
            scores = self._scores - (points - self._origin[size:]) @ self.kernel.border
        else:
            scores = self._outer_scores[None] * (1.0 if precisions is None else precisions)
            outer_normals = positions[:, self.inner_count : self.fixed_slice.start]
            outer = self.outer.apply(roots, precisions, scores, outer_normals, coefficients)
            scores = self._scores - self.kernel.multiply(coefficients - self._origin)
        if precisions is not None:
            scores *= precisions
        inner = self.inner.apply(roots, precisions, scores, normals, coefficients)
        return _MappedBatch(coefficients, covariances, roots, precisions, inner, outer)

    def _split_batch(self, positions: Array) -> list[Array]:
        size = self._batch_size
        return [positions[start : start + size] for start in range(0, len(positions), size)]

    def to_coefficients(self, positions: Array, generator: np.random.Generator | None) -> Array:
        """Map ``positions`` to coefficients. Integrated effects are drawn by any ``generator``."""
        batches = []
        for batch in self._split_batch(positions):
            normals = None
            if self.is_integrated and generator is not None:
                normals = generator.standard_normal((len(batch), self.inner.effect_count))
            batches.append(self._map_batch(batch, normals).coefficients)
        return np.vstack(batches)

    def _add_log_priors(
        self, positions: Array, batch: _MappedBatch, values: Array, gradients: Array | None
    ) -> Array:
        """Add the single-level priors' terms, with ``gradients`` in the coefficients."""
        size, fixed = self.model.problem.pattern.size, self.model.fixed
        point_gradients = None if gradients is None else gradients[:, size:]
        fixed.prior_penalty.add_to_batch(batch.coefficients[:, size:], values, point_gradients)
        values += fixed.transform.compute_log_jacobians(positions[:, self.fixed_slice])
        return values

    def _add_map_densities(self, batch: _MappedBatch, values: Array) -> None:
        values += self.inner.compute_log_density(batch.inner)
        if self.outer is not None and batch.outer is not None:
            values += self.outer.compute_log_density(batch.outer)

    def compute_values(self, positions: Array) -> Array:
        """Return the log density at each row of ``positions``."""
        if len(positions) > self._batch_size:
            batches = self._split_batch(positions)
            return np.concatenate(list(map_in_order(self.compute_values, batches)))
        batch = self._map_batch(positions)
        values = self.likelihood.compute_values(batch.coefficients)
        self._add_log_priors(positions, batch, values, None)
        self._add_map_densities(batch, values)
        self.model.covariances.add_log_prior(positions[:, self.fixed_slice.stop :], values, None)
        return np.where(np.isfinite(values), values, -np.inf)

    def compute_gradients(self, positions: Array) -> Array:
        """Return the gradient of the log density at each row of ``positions``."""
        return self._differentiate(positions, False)[1]

    def compute_values_and_gradients(self, positions: Array) -> tuple[Array, Array]:
        """Return the log density and its gradient at each row of ``positions``."""
        return self._differentiate(positions, True)

    def _differentiate(self, positions: Array, needs_values: bool) -> tuple[Array, Array]:
        if len(positions) > self._batch_size:
            batches = self._split_batch(positions)
            results = map_in_order(lambda x: self._differentiate(x, needs_values), batches)
            all_values, all_gradients = map(np.concatenate, zip(*results, strict=True))
            return all_values, all_gradients
        model, fixed_slice, size = self.model, self.fixed_slice, self.model.problem.pattern.size
        batch, result = self._map_batch(positions), np.empty(positions.shape)
        values, gradients = self.likelihood.compute_derivatives(batch.coefficients, needs_values)
        self._add_log_priors(positions, batch, values, gradients)
        if needs_values:
            self._add_map_densities(batch, values)
        root_gradients, sigma_gradients = np.zeros(batch.roots.shape), np.zeros(len(positions))
        arguments = batch.roots, batch.precisions, gradients, root_gradients, sigma_gradients
        inner_gradients, score_gradients = self.inner.pull_back(batch.inner, *arguments)
        result[:, : self.inner_count] = inner_gradients[:, : self.inner_count]
        if batch.precisions is not None:
            score_gradients *= batch.precisions
        if self.outer is None or batch.outer is None:
            gradients[:, size:] -= score_gradients @ self.kernel.border.T
        else:
            gradients -= self.kernel.multiply(score_gradients)
            outer_gradients = self.outer.pull_back(batch.outer, *arguments)[0]
            result[:, self.inner_count : fixed_slice.start] = outer_gradients
        fixed_gradients = gradients[:, size:]
        if batch.precisions is not None:
            fixed_gradients[:, -1] += sigma_gradients
        if len(self.mapped_indices):
            fixed_gradients[:, self.mapped_indices] = inner_gradients[:, self.inner.effect_count :]
        transform = model.fixed.transform
        result[:, fixed_slice] = transform.pull_back_density(
            positions[:, fixed_slice], fixed_gradients
        )
        covariance_gradients = result[:, fixed_slice.stop :]
        root_gradients = root_gradients.reshape(batch.covariances.roots.shape)
        model.covariances.pull_back(batch.covariances, root_gradients, covariance_gradients)
        model.covariances.add_log_prior(
            positions[:, fixed_slice.stop :], values, covariance_gradients
        )
        return values, result


def _multiply_level_blocks(problem: MixedProblem, kernel: QuadraticKernel, vector: Array) -> Array:
    """Multiply the effects in ``vector`` by the part of ``A`` that is within each level."""
    pattern, result = problem.pattern, np.zeros(len(vector))
    sources, targets = pattern.split_vectors(vector), pattern.split_vectors(result)
    for block, source, target in zip(pattern.blocks, sources, targets, strict=False):
        target[:] = (block.get_values(kernel.information) * source).sum(1)
    return result
