"""The log-likelihood given the effects, at a batch of coefficient vectors."""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Protocol

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.joint_likelihood import JointLogLikelihood
from glmkit.bayes.multilevel.quadratic import QuadraticKernel
from glmkit.execution.blocks import MemoryBlocks
from glmkit.jets import Value
from glmkit.mixed.problem import MixedProblem
from glmkit.mixed.rows import MixedBlock, MixedRows

# With fewer rows, waking a thread for each pass costs more than the thread saves.
_MIN_THREADED_ROWS = 20_000


class ConditionalLikelihood(Protocol):
    """A log-likelihood up to a constant. ``coefficients`` has a vector in each row."""

    def compute_values(self, coefficients: Array, /) -> Array: ...

    def compute_derivatives(
        self, coefficients: Array, needs_values: bool, /
    ) -> tuple[Array, Array]:
        """Return the values, which are unspecified without ``needs_values``, and the gradients."""


@dataclass(frozen=True, eq=False)
class RowLikelihood:
    """The log-likelihood of any family, by a pass over the rows."""

    problem: MixedProblem
    joint: JointLogLikelihood

    @cached_property
    def _rows(self) -> MixedRows:
        rows = self.problem.rows
        if self.problem.row_count >= _MIN_THREADED_ROWS:
            return rows
        return MixedRows(MemoryBlocks([list(chain.from_iterable(rows.partitions.map(list)))]))

    def _compute_parameters(self, block: MixedBlock, coefficients: Array) -> list[Value]:
        problem = self.problem
        points = coefficients[:, problem.pattern.size :]
        return problem.design.compute_row_parameters(block, self.joint.layout, points, coefficients)

    def compute_values(self, coefficients: Array) -> Array:
        def sum_block(block: MixedBlock) -> Array:
            return self.joint.sum_values(block.rows, self._compute_parameters(block, coefficients))

        return self._rows.accumulate([], sum_block)[0]

    def compute_derivatives(self, coefficients: Array, needs_values: bool) -> tuple[Array, Array]:
        add_block = partial(self._add_block, coefficients, needs_values)
        values, (gradients,) = self._rows.accumulate([coefficients.shape], add_block)
        return values, gradients

    def _add_block(
        self, coefficients: Array, needs_values: bool, block: MixedBlock, out: Array
    ) -> Array:
        layout, parameters = self.joint.layout, self._compute_parameters(block, coefficients)
        values, scores = self.joint.compute_scores(block.rows, parameters, needs_values)
        self.problem.design.add_rmatvec(block, scores, out)
        gradients = layout.compute_gradient(block.rows.designs, scores, None)
        out[:, self.problem.pattern.size :] += gradients
        return values


@dataclass(frozen=True, eq=False)
class NormalLikelihood:
    """The log-likelihood of a normal linear model, whose ``kernel`` is exact. It reads no rows."""

    kernel: QuadraticKernel
    observation_count: float

    def compute_values(self, coefficients: Array) -> Array:
        return self.compute_derivatives(coefficients, True)[0]

    def compute_derivatives(self, coefficients: Array, needs_values: bool) -> tuple[Array, Array]:
        kernel, log_sigmas = self.kernel, coefficients[:, -1]
        deviations, precisions = coefficients - kernel.origin, np.exp(-2 * log_sigmas)
        gradients = kernel.scores - kernel.multiply(deviations)
        totals = (
            kernel.value + (deviations.dot(kernel.scores) + np.vecdot(deviations, gradients)) / 2
        )
        totals *= precisions
        gradients *= precisions[:, None]
        gradients[:, -1] = -2 * totals - self.observation_count
        return totals - self.observation_count * log_sigmas, gradients
