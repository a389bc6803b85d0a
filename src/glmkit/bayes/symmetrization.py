"""A change of coordinates that makes skewed marginals nearly symmetric.

The logarithm of a standard deviation that may be near zero has a long left tail and a steep right
one, so no single step size suits it. The map ``center + slope * x + skew * (sqrt(1 + x^2) - 1)``
has a different slope on each side, and is fitted to three quantiles of each coordinate.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from glmkit.array_types import Array
from glmkit.bayes.chains import LogDensity, WhitenedTarget

# The outer quantiles are those of this many standard deviations of a normal distribution.
_QUANTILE_DISTANCE = 2.5
# The ratios of skew to slope that are worth correcting, and that leave both sides a slope.
_MIN_SKEW_RATIO, _MAX_SKEW_RATIO = 0.15, 0.75
# The nodes of a profile, in standard deviations of the normal approximation.
_NODES = np.sinh(np.linspace(-3.0, 3.0, 41))


@dataclass(frozen=True, eq=False, kw_only=True)
class SymmetrizedDensity:
    """A ``density`` whose ``coordinates`` are images of the map."""

    density: LogDensity
    coordinates: slice
    centers: Array
    slopes: Array
    skews: Array

    @property
    def row_count(self) -> int:
        return self.density.row_count

    def _apply_map(self, positions: Array) -> tuple[Array, Array, Array]:
        """Return the positions of ``density``, the map's derivatives, and ``sqrt(1 + x^2)``."""
        x, images = positions[:, self.coordinates], positions.copy()
        lengths = np.hypot(1.0, x)
        images[:, self.coordinates] = self.centers + self.slopes * x + self.skews * (lengths - 1)
        return images, self.slopes + self.skews * x / lengths, lengths

    def to_images(self, positions: Array) -> tuple[Array, Array]:
        """Return the positions of ``density``, and the log Jacobians of the map."""
        images, derivatives, _ = self._apply_map(positions)
        return images, np.log(derivatives).sum(1)

    def compute_values(self, positions: Array) -> Array:
        images, log_jacobians = self.to_images(positions)
        return self.density.compute_values(images) + log_jacobians

    def _pull_back(self, gradients: Array, derivatives: Array, lengths: Array) -> Array:
        changes = self.skews / (derivatives * lengths**3)
        gradients[:, self.coordinates] = gradients[:, self.coordinates] * derivatives + changes
        return gradients

    def compute_gradients(self, positions: Array) -> Array:
        images, derivatives, lengths = self._apply_map(positions)
        return self._pull_back(self.density.compute_gradients(images), derivatives, lengths)

    def compute_values_and_gradients(self, positions: Array) -> tuple[Array, Array]:
        images, derivatives, lengths = self._apply_map(positions)
        values, gradients = self.density.compute_values_and_gradients(images)
        return values + np.log(derivatives).sum(1), self._pull_back(gradients, derivatives, lengths)


def symmetrize_target(target: WhitenedTarget, coordinates: slice) -> WhitenedTarget:
    """Return a target in which some of the dense ``coordinates`` are less skewed, if any is.

    The quantiles are those along the line on which the others have their conditional means.
    """
    rows = slice(coordinates.start - len(target.scales), coordinates.stop - len(target.scales))
    deviations, quantiles = np.linalg.norm(target.root[rows], axis=1), []
    probabilities = special.ndtr(_QUANTILE_DISTANCE * np.array([-1.0, 0.0, 1.0]))
    nodes = np.linspace(_NODES[0], _NODES[-1], 2001)
    for direction in target.root[rows] / deviations[:, None]:
        points = np.outer(_NODES, np.concatenate([np.zeros(len(target.scales)), direction]))
        values = np.maximum(target.compute_values(points), -1e100)
        masses = np.exp(np.interp(nodes, _NODES, values - values.max())).cumsum()
        quantiles.append(np.interp(probabilities * masses[-1], masses, nodes))
    low, median, high = np.transpose(quantiles) * deviations
    slopes = (high - low) / (2 * _QUANTILE_DISTANCE)
    ratios = (high + low - 2 * median) / (2 * slopes * (np.hypot(1, _QUANTILE_DISTANCE) - 1))
    if not np.abs(ratios).max() > _MIN_SKEW_RATIO:
        return target
    density = SymmetrizedDensity(
        density=target.density,
        coordinates=coordinates,
        centers=target.center[coordinates] + median,
        slopes=slopes,
        skews=slopes * np.clip(ratios, -_MAX_SKEW_RATIO, _MAX_SKEW_RATIO),
    )
    center, root = target.center.copy(), target.root.copy()
    center[coordinates], root[rows] = 0.0, root[rows] / deviations[:, None]
    return replace(target, density=density, center=center, root=root)


def remove_symmetrization(density: LogDensity, positions: Array) -> tuple[Array, Array | float]:
    """Apply `SymmetrizedDensity.to_images` if ``density`` is one."""
    if isinstance(density, SymmetrizedDensity):
        return density.to_images(positions)
    return positions, 0.0
