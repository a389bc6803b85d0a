"""A diagnostic for what R-hat cannot detect: posterior mass in a tail that no chain visited."""

from itertools import pairwise

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.bayes.chains import WhitenedTarget

# The quadrature nodes, as multiples of the distance to the most extreme draw.
_DISTANCE_MULTIPLES = (1.0, 1.5, 2.5, 5.0, 15.0, 100.0)
# A smaller fraction of the mass is negligible.
MIN_MISSED_MASS = 0.002
# Up to this dimension, the density at the mean of the draws is close to that at a typical draw.
_MAX_LOW_DIMENSION = 8


def find_unexplored_coordinates(target: WhitenedTarget, positions: Array, ess: float) -> IntArray:
    """Return the coordinates with more mass beyond the draws than their ``ess`` explains."""
    masses = compute_mass_beyond_draws(target, target.to_points(positions))
    # The mass beyond the most extreme of n independent draws exceeds 10 / n once in 20,000 times.
    # Each factor of e in the number of coordinates adds 1 to that numerator.
    max_mass = (10 + np.log(max(target.dimension / 8, 1))) / max(ess, 1.0)
    return np.flatnonzero(masses > max(MIN_MISSED_MASS, max_mass))


def compute_mass_beyond_draws(target: WhitenedTarget, points: Array) -> Array:
    """Return, for each coordinate, the largest fraction of a line's mass beyond all ``points``.

    The lines pass through the mean of the points. Along them the coordinate changes alone, or
    with the others at their conditional means.
    """
    dimension, center = target.dimension, points.mean(0)
    covariance = np.atleast_2d(np.cov(points.T))
    # With few draws per parameter, spurious correlations would understate their spread.
    shrinkage = min(4 * dimension / len(points), 1.0)
    diagonal = np.diag(shrinkage * covariance.diagonal() + 1e-6)
    root = np.linalg.cholesky((1 - shrinkage) * covariance + diagonal)
    to_position = (target.to_positions(root.T) - target.center).T
    axes = np.vstack([to_position, np.linalg.inv(to_position).T])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    whitened = np.linalg.solve(root, (points - center).T).T
    projections = whitened @ axes.T
    extremes = np.concatenate([projections.max(0), projections.min(0)])
    directions = np.tile(axes @ root.T, (2, 1))
    masses = _compute_tail_masses(target, center[None], directions, extremes)
    if dimension > _MAX_LOW_DIMENSION and len(indices := np.flatnonzero(masses > MIN_MISSED_MASS)):
        # The mean of many coefficients fits far better than any draw, so on a line through it a
        # dispersion has its mode below its draws. A real tail also appears through a typical draw.
        typical = np.argsort(np.square(whitened).sum(1))[len(points) // 2]
        offsets = np.tile(projections[typical], 2)[indices, None] * directions[indices]
        typical_masses = _compute_tail_masses(
            target, points[typical] - offsets, directions[indices], extremes[indices]
        )
        masses[indices] = np.minimum(masses[indices], typical_masses)
    return np.asarray(masses.reshape(4, dimension).max(0))


def _compute_tail_masses(
    target: WhitenedTarget, origins: Array, directions: Array, extremes: Array
) -> Array:
    """Return the fraction of each line's mass beyond ``origins + extremes * directions``.

    Each direction has a length of one standard deviation.
    """
    offsets = directions * extremes[:, None]
    origin_values = np.broadcast_to(target.compute_values(origins), len(offsets))
    origins = np.broadcast_to(origins, offsets.shape)
    values = target.compute_values(origins + offsets) - origin_values
    masses = np.zeros(len(offsets))
    for start, stop in pairwise(_DISTANCE_MULTIPLES):
        if not (is_active := values > -12).any():
            break
        nodes = origins[is_active] + stop * offsets[is_active]
        next_values = target.compute_values(nodes) - origin_values[is_active]
        # The integral of a density whose logarithm is linear between the two nodes.
        decrease = np.clip(values[is_active] - next_values, 1e-6, None)
        mean_density = np.exp(values[is_active]) * -np.expm1(-decrease) / decrease
        masses[is_active] += mean_density * (stop - start)
        values[is_active] = next_values
    masses *= np.abs(extremes)
    return np.asarray(masses / (masses + np.sqrt(2 * np.pi)))
