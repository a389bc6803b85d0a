"""The input and the output of the samplers."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from glmkit.array_types import Array


class LogDensity(Protocol):
    """An unnormalized log density, evaluated at the rows of a (positions, parameters) matrix."""

    @property
    def row_count(self) -> int:
        """The number of data rows that one evaluation processes, as a measure of its cost."""

    def compute_values(self, positions: Array, /) -> Array: ...

    def compute_gradients(self, positions: Array, /) -> Array: ...

    def compute_values_and_gradients(self, positions: Array, /) -> tuple[Array, Array]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class WhitenedTarget:
    """A ``density`` in whitened coordinates: the point z is the position ``center + R @ z``.

    ``R`` is block diagonal. It has ``scales`` for the first coordinates, which are nearly
    independent, and the dense matrix ``root`` for the others. With ``has_boundary``, the density
    drops to zero where a mean leaves the range of its link.
    """

    density: LogDensity
    center: Array
    scales: Array = field(default_factory=lambda: np.empty(0))
    root: Array
    generator: np.random.Generator
    has_boundary: bool = False

    @property
    def dimension(self) -> int:
        return len(self.center)

    def _multiply(self, vectors: Array, matrix: Array) -> Array:
        if not (count := len(self.scales)):
            return vectors @ matrix
        return np.concatenate(
            [vectors[..., :count] * self.scales, vectors[..., count:] @ matrix], -1
        )

    def to_dense(self) -> WhitenedTarget:
        """Return the same target, with all its coordinates in ``root``."""
        root = self._multiply(np.eye(self.dimension), self.root.T).T
        return replace(self, scales=self.scales[:0], root=root)

    def to_positions(self, points: Array) -> Array:
        return self.center + self._multiply(points, self.root.T)

    def to_points(self, positions: Array) -> Array:
        """Invert `to_positions` for the rows of ``positions``."""
        diagonal, dense = np.split(positions - self.center, [len(self.scales)], 1)
        return np.hstack([diagonal / self.scales, np.linalg.solve(self.root, dense.T).T])

    def compute_values(self, points: Array) -> Array:
        return self.density.compute_values(self.to_positions(points))

    def compute_gradients(self, points: Array) -> Array:
        return self._multiply(self.density.compute_gradients(self.to_positions(points)), self.root)

    def compute_values_and_gradients(self, points: Array) -> tuple[Array, Array]:
        """Return the log density at each row of ``points``, and its gradient in that point."""
        values, gradients = self.density.compute_values_and_gradients(self.to_positions(points))
        return values, self._multiply(gradients, self.root)


@dataclass(frozen=True, eq=False, kw_only=True)
class ChainDraws:
    """The draws of a sampler.

    Attributes
    ----------
    points, log_density
        Of shapes (chains, draws, parameters) and (chains, draws). A sampler's points are positions.
    statistics, traces
        The sampler's diagnostics by name, of shapes (chains,) and (chains, draws).
    """

    sampler: str
    points: Array
    log_density: Array
    statistics: dict[str, Array]
    traces: dict[str, Array] = field(default_factory=dict)
