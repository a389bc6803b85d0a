"""The log posterior density, as an objective and at many points in one pass over the rows.

A *point* has the working parameters, followed by log(sigma) if the family has a Pearson dispersion.
A *position* is a point in unconstrained coordinates, in which the density includes the Jacobian.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from glmkit.array_types import AnyArray, Array, IntArray
from glmkit.bayes.joint_likelihood import JointLogLikelihood
from glmkit.bayes.prior_assignment import PriorSet
from glmkit.bayes.prior_penalty import PriorPenalty
from glmkit.execution.threads import map_in_order
from glmkit.fitting.barrier import BarrierPenalty
from glmkit.jets import Value
from glmkit.model.aggregation import aggregate_duplicate_rows
from glmkit.model.basis import WorkingBasis
from glmkit.model.block import ModelBlock
from glmkit.model.likelihood import LogLikelihood
from glmkit.model.random_structure import RandomStructure
from glmkit.model.specification import ModelSpecification
from glmkit.optimize.objective import Objective, ObjectiveEvaluation
from glmkit.optimize.penalty import Penalty, add_penalties

# The design of this many rows fits in the CPU cache.
_MAX_TILE_ROWS = 4096
# The number of points times rows that justifies a pair of thread tasks.
_MIN_THREADED_ELEMENTS = 800_000


def iter_tiles(block: ModelBlock, structure: RandomStructure | None = None) -> Iterator[ModelBlock]:
    """Yield a block's distinct rows with their frequencies, in one tile or an even number."""
    columns: list[AnyArray] = []
    if structure is not None:
        columns += structure.encode_levels(block.frame.columns)
        columns += chain(*structure.evaluate_covariates(block.frame.columns, len(block)))
    block = aggregate_duplicate_rows(block, columns)[0]
    # A multilevel posterior is evaluated at few points at a time.
    max_rows = _MAX_TILE_ROWS if structure is None else 2 * _MAX_TILE_ROWS
    count = 1 if len(block) <= max_rows else 2 * math.ceil(len(block) / (2 * max_rows))
    size = math.ceil(len(block) / count)
    return (block.take(slice(start, start + size)) for start in range(0, len(block), size))


@dataclass(frozen=True, eq=False)
class _PaddedBarrier(Penalty):
    """A ``barrier`` in the working parameters, as a function of a point."""

    barrier: BarrierPenalty

    def add_to(
        self, evaluation: ObjectiveEvaluation, point: Array, order: int
    ) -> ObjectiveEvaluation:
        count = self.barrier.likelihood.parameter_layout.parameter_count
        term, padding = self.barrier.evaluate(point[:count], order), (0, len(point) - count)
        matrix = term.negative_hessian
        matrix = None if matrix is None else np.pad(np.asarray(matrix), padding)
        return evaluation.add(term.value, np.pad(term.gradient, padding), matrix)


@dataclass(frozen=True, eq=False)
class _InterpolationPenalty(Penalty):
    """The term ``observation_count * log(sigma)``, for a model that can interpolate the data.

    Its density has a spike at sigma = 0. This term accounts for the vanishing width of the spike.
    """

    observation_count: float

    def add_to(
        self, evaluation: ObjectiveEvaluation, point: Array, order: int
    ) -> ObjectiveEvaluation:
        gradient = evaluation.gradient.copy()
        gradient[-1] += self.observation_count
        value = evaluation.value + self.observation_count * point[-1]
        return replace(evaluation, value=value, gradient=gradient)


@dataclass(frozen=True, eq=False, kw_only=True)
class PositionTransform:
    """The bijection from unconstrained positions to valid points.

    Attributes
    ----------
    increment_indices
        The thresholds after the first, which are cumulative sums of positive increments.
    log_indices
        Those increments and the positive coefficients, of which a position has the logarithm.
    """

    increment_indices: IntArray
    log_indices: IntArray

    def to_points(self, positions: Array) -> Array:
        if not len(self.log_indices):
            return positions
        points = positions.copy()
        points[..., self.log_indices] = np.exp(points[..., self.log_indices])
        points[..., self.increment_indices] = points[..., self.increment_indices].cumsum(-1)
        return points

    def to_position(self, point: Array, parameter_scales: Array) -> Array:
        """Return the position of ``point``, or of a nearby point that satisfies the constraints."""
        position, indices = point.copy(), self.log_indices
        position[self.increment_indices] = np.diff(point[self.increment_indices], prepend=0.0)
        position[indices] = np.log(np.maximum(position, 0.01 / parameter_scales)[indices])
        return position

    def compute_log_jacobians(self, positions: Array) -> Value:
        return positions[..., self.log_indices].sum(-1) if len(self.log_indices) else 0.0

    def pull_back(self, positions: Array, derivatives: Array) -> Array:
        """Convert ``derivatives`` in the points to derivatives in the positions, in place."""
        if len(self.log_indices):
            descending = self.increment_indices[::-1]
            derivatives[..., descending] = derivatives[..., descending].cumsum(-1)
            derivatives[..., self.log_indices] *= np.exp(positions[..., self.log_indices])
        return derivatives

    def pull_back_density(self, positions: Array, gradients: Array) -> Array:
        """Apply `pull_back` to the ``gradients`` of a log density, and add the log Jacobian's."""
        if len(self.log_indices):
            self.pull_back(positions, gradients)[:, self.log_indices] += 1
        return gradients


@dataclass(frozen=True, eq=False, kw_only=True)
class LogPosterior:
    """The unnormalized log posterior density of a position. It is an `Objective`.

    Attributes
    ----------
    prior_matrix
        The matrix that maps a point to the argument of each of the ``priors``.
    barrier_weight
        The weight of a barrier at the bounds of the domain, which only the objective includes.
    """

    basis: WorkingBasis
    joint_likelihood: JointLogLikelihood
    priors: PriorSet
    prior_matrix: Array
    prior_penalty: PriorPenalty
    transform: PositionTransform
    observation_count: float
    barrier_weight: float = 0.0

    @classmethod
    def from_likelihood(
        cls,
        likelihood: LogLikelihood,
        *,
        specification: ModelSpecification,
        basis: WorkingBasis,
        priors: PriorSet,
        observation_count: float,
    ) -> LogPosterior:
        """Combine a ``likelihood`` in the working ``basis`` with ``priors``."""
        joint, entries = JointLogLikelihood(likelihood), priors.parameter_priors
        matrix = _expand_points(basis, np.eye(joint.layout.parameter_count))
        matrix += priors.compute_centering_shifts(specification, matrix)
        matrix = matrix[:, [entry.index for entry in entries]]
        increments = [joint.layout.slices[k].start for k in basis.family.threshold_indices[1:]]
        positive_indices = [
            np.abs(column).argmax()
            for entry, column in zip(entries, matrix.T, strict=True)
            if entry.is_sign_constraint
        ]
        return cls(
            basis=basis,
            joint_likelihood=joint,
            priors=priors,
            prior_matrix=matrix,
            prior_penalty=PriorPenalty.from_priors(entries, matrix),
            transform=PositionTransform(
                increment_indices=np.array(increments, np.intp),
                log_indices=np.array([*increments, *positive_indices], np.intp),
            ),
            observation_count=observation_count,
        )

    @property
    def likelihood(self) -> LogLikelihood:
        return self.joint_likelihood.likelihood

    @property
    def parameter_count(self) -> int:
        return self.joint_likelihood.layout.parameter_count

    @cached_property
    def row_count(self) -> int:
        return self.likelihood.rows.sum(len)

    @cached_property
    def coordinate_names(self) -> list[str]:
        """The name of the last prior that each coordinate affects. The first is an intercept's."""
        entries = self.priors.parameter_priors
        return [entries[np.flatnonzero(row)[-1]].name for row in self.prior_matrix]

    def expand_points(self, points: Array) -> Array:
        """Convert ``points`` to the raw parameters, followed by any log(sigma)."""
        return _expand_points(self.basis, points)

    def to_raw_points(self, positions: Array) -> Array:
        """Apply `expand_points` to the points of ``positions``."""
        return self.expand_points(self.transform.to_points(positions))

    @cached_property
    def _point_objective(self) -> Objective:
        penalties: list[Penalty] = [self.prior_penalty]
        if self.barrier_weight:
            penalties.append(_PaddedBarrier(BarrierPenalty(self.likelihood, self.barrier_weight)))
        count = self.observation_count
        if self.basis.family.has_pearson_dispersion and self.parameter_count > count:
            penalties.append(_InterpolationPenalty(count))
        return add_penalties(self.joint_likelihood, *penalties)

    def __call__(self, position: Array, order: int) -> ObjectiveEvaluation:
        """Evaluate a smooth approximation of the density, with its Hessian for either ``order``."""
        transform, indices = self.transform, self.transform.log_indices
        evaluation = self._point_objective(transform.to_points(position), 2)
        value = evaluation.value + transform.compute_log_jacobians(position)
        if not np.isfinite(value):
            return ObjectiveEvaluation.from_undefined(position, self.basis.family.domain.is_bounded)
        gradient = transform.pull_back(position, evaluation.gradient)
        matrix = transform.pull_back(position, np.asarray(evaluation.negative_hessian))
        matrix = transform.pull_back(position, matrix.T)
        matrix[indices, indices] -= gradient[indices]
        gradient[indices] += 1
        return ObjectiveEvaluation(float(value), gradient, matrix)

    def compute_values(self, positions: Array) -> Array:
        """Return the log density at each row of ``positions``."""
        if self.row_count > _MAX_TILE_ROWS:
            return self._compute_batch_values(positions)
        # There is only one tile, so the threads divide the positions.
        element_count = len(positions) * (self.row_count + self.parameter_count)
        batches = np.array_split(positions, max(1, 2 * (element_count // _MIN_THREADED_ELEMENTS)))
        return np.concatenate(list(map_in_order(self._compute_batch_values, batches)))

    def _compute_batch_values(self, positions: Array) -> Array:
        points = self.transform.to_points(positions)
        values = self.joint_likelihood.compute_values(points)
        values += self.transform.compute_log_jacobians(positions)
        self.prior_penalty.add_to_batch(points, values)
        return np.where(np.isfinite(values), values, -np.inf)

    def compute_gradients(self, positions: Array) -> Array:
        """Return the gradient of the log density at each row of ``positions``."""
        return self._differentiate(positions, False)[1]

    def compute_values_and_gradients(self, positions: Array) -> tuple[Array, Array]:
        """Return the log density and its gradient at each row of ``positions``."""
        return self._differentiate(positions, True)

    def _differentiate(self, positions: Array, needs_values: bool) -> tuple[Array, Array]:
        transform = self.transform
        points = transform.to_points(positions)
        values, gradients = self.joint_likelihood.compute_derivatives(points, needs_values)
        self.prior_penalty.add_to_batch(points, values, gradients)
        values += transform.compute_log_jacobians(positions)
        return values, transform.pull_back_density(positions, gradients)


def _expand_points(basis: WorkingBasis, points: Array) -> Array:
    """Convert ``points`` to the raw parameters, followed by any log(sigma)."""
    count = basis.working_layout.parameter_count
    return np.concatenate([basis.expand_parameters(points[..., :count]), points[..., count:]], -1)
