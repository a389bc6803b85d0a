"""Quadrature rules that replace a weighted sum over many values by one over a few Chebyshev nodes.

A smooth function equals its interpolant at the nodes, and within a narrow cell that is a polynomial
of low degree. Its sum therefore depends only on a few moments of the values in each cell, whose
cost depends neither on the function nor on the number of nodes.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebpts2, chebvander

from glmkit.array_types import Array
from glmkit.execution.compilation import compile_on_first_call

# With these, the error within a cell is about 1e-12 for a function that the nodes resolve.
_CELLS_PER_NODE, _MOMENT_COUNT = 4, 6
# A function that underflows at every node may have a maximum between them.
_MIN_MAGNITUDE = 1e-280


@dataclass(frozen=True, eq=False)
class ChebyshevRule:
    """A rule on [-1, 1] with ``node_count`` nodes."""

    node_count: int

    @cached_property
    def nodes(self) -> Array:
        """The extrema of a Chebyshev polynomial, which include -1 and 1."""
        return np.asarray(chebpts2(self.node_count))

    @cached_property
    def _values_to_coefficients(self) -> Array:
        return np.asarray(np.linalg.inv(chebvander(self.nodes, self.node_count - 1)))

    @cached_property
    def _moments_to_weights(self) -> Array:
        """The nodes' Lagrange polynomials in each cell's powers, as (cells * powers, nodes)."""
        offsets, cell_count = chebpts1(_MOMENT_COUNT) / 2, _CELLS_PER_NODE * self.node_count
        x = 2 * np.add.outer(np.arange(cell_count) + 0.5, offsets) / cell_count - 1
        lagrange = chebvander(x, self.node_count - 1) @ self._values_to_coefficients
        coefficients = np.linalg.solve(np.vander(offsets, increasing=True), lagrange)
        return coefficients.reshape(-1, self.node_count)

    def measure_error(self, values: Array) -> float:
        """Estimate the largest relative error of interpolating ``values``, of shape (..., nodes).

        That is the ratio of a function's last two Chebyshev coefficients to its largest value. It
        is NaN if a function is not finite, or underflows.
        """
        columns = np.ascontiguousarray(values.reshape(-1, self.node_count).T)
        magnitudes = np.abs(columns).max(0)
        if not magnitudes.min() > _MIN_MAGNITUDE:
            return np.nan
        return float((np.abs(self._values_to_coefficients[-2:] @ columns) / magnitudes).max())

    def compute_weights(self, values: Array, centers: Array, radii: Array, weights: Array) -> Array:
        """Compute the nodes' weights for each sample of ``values``, with shape (samples, nodes).

        ``values`` has the shape (samples, values), and ``weights`` that or (1, values). The nodes
        of a sample are at ``centers + radii * nodes``, which must cover its values.
        """
        cell_count = _CELLS_PER_NODE * self.node_count
        scales = np.divide(cell_count / 2, radii, out=np.zeros(len(radii)), where=radii > 0)
        values, weights = (np.require(x, float, ["C", "W"]) for x in (values, weights))
        moments = np.zeros((len(values), cell_count, _MOMENT_COUNT))
        _add_moments(values, centers - radii, scales, weights, moments)
        return moments.reshape(len(values), -1) @ self._moments_to_weights


@compile_on_first_call
def _add_moments(values: Array, lows: Array, scales: Array, weights: Array, out: Array) -> None:
    """Add each value's weighted powers of its offset in its cell to ``out[sample, cell]``."""
    last_cell = out.shape[1] - 1
    for sample in range(len(values)):
        row, row_weights, moments = values[sample], weights[sample % len(weights)], out[sample]
        low, scale = lows[sample], scales[sample]
        for i in range(len(row)):
            position = (row[i] - low) * scale
            cell = min(max(int(position), 0), last_cell)
            offset, term = position - cell - 0.5, row_weights[i]
            for k in range(_MOMENT_COUNT):
                moments[np.uint64(cell), k] += term
                term *= offset


# The rules in increasing size. The first is exact for a linear function.
CHEBYSHEV_RULES = tuple(
    map(ChebyshevRule, (4, 12, 16, 20, 24, 28, 32, 40, 48, 56, 64, 80, 96, 120, 152, 192, 256))
)
