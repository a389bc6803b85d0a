"""Quantiles of a multilevel posterior's predictive distribution, as a mixture over its draws."""

from dataclasses import replace

import numpy as np

from glmkit.array_types import Array, IntArray, Mask
from glmkit.effects.mixture_quantiles import PredictiveMixture
from glmkit.effects.prediction_intervals import (
    MAX_DRAW_COUNT,
    build_normal_nodes,
    compute_cholesky_factors,
    to_outcome_bounds,
)
from glmkit.families import Family
from glmkit.families.records import ObservedRows

# Each quantile is first found in a thinned mixture, with about this many components in each tail.
_TAIL_COMPONENT_COUNT = 7
_MAX_STANDARD_ERRORS = 4.0


def compute_posterior_bounds(
    family: Family, rows: ObservedRows, nodes: Array, covariances: Array, tail_probability: float
) -> Array:
    """Compute the prediction interval of each of ``rows``, with shape (2, rows).

    ``nodes`` are the draws of the parameters of a `PredictiveMixture`. ``covariances``, of shape
    (predictors, predictors, draws, rows), are due to the effects of levels that are not known.
    """
    quantiles = np.full((2, nodes.shape[-1]), np.nan)
    is_finite = np.isfinite(nodes.sum((0, 1)) + covariances.sum((0, 1, 2)) + rows.precision)
    if not len(indices := np.flatnonzero(is_finite)):
        return quantiles
    if not is_finite.all():
        rows, nodes, covariances = (
            rows.take(indices),
            nodes[..., indices],
            covariances[..., indices],
        )
    if covariances.any():
        nodes = _add_unknown_effects(family, rows, nodes, covariances)
    mixture = PredictiveMixture(family=family, rows=rows, nodes=nodes)
    step = max(1, int(nodes.shape[1] * tail_probability / _TAIL_COMPONENT_COUNT))
    thinned = replace(mixture, nodes=np.ascontiguousarray(nodes[:, ::step]))
    for values, probability in zip(
        quantiles, (tail_probability, 1 - tail_probability), strict=True
    ):
        result, cdf_range = thinned.compute_quantile(probability)
        # The range is 0 for a discrete quantile that no weighting of the components would change.
        if len(pending := np.flatnonzero(cdf_range != 0)):
            pending = pending[_is_undecided(thinned, result[pending], pending, probability)]
        if len(pending):
            full = replace(mixture, rows=rows.take(pending), nodes=nodes[..., pending])
            result[pending] = full.compute_quantile(probability, result[pending])[0]
        values[indices] = result
    return to_outcome_bounds(family, quantiles)


def _is_undecided(
    thinned: PredictiveMixture, quantiles: Array, rows: IntArray, probability: float
) -> Mask:
    """Test whether the sampling error of a ``thinned`` mixture could change its ``quantiles``."""
    cdfs = np.array(np.broadcast_arrays(*thinned.compute_cdf(quantiles, rows)))
    count = cdfs.shape[1]
    # The second term covers a rare kind of component, which the standard deviation can miss.
    errors = cdfs.std(1) / np.sqrt(count) + np.ptp(cdfs, axis=1) / count
    is_decided: Mask = (np.abs(cdfs.mean(1) - probability) > _MAX_STANDARD_ERRORS * errors).all(0)
    return ~is_decided


def _add_unknown_effects(
    family: Family, rows: ObservedRows, nodes: Array, covariances: Array
) -> Array:
    """Return the components of the mixture over both the draws and the unknown effects."""
    if family.is_linear_normal:
        variances = np.exp(nodes[-1]) + covariances[0, 0] * rows.precision
        return np.array([nodes[0], np.log(variances)])
    # Each component has one quasi-random value of the effects, so few draws are repeated.
    repeat_count, count = max(1, MAX_DRAW_COUNT // nodes.shape[1]), len(covariances)
    factors = compute_cholesky_factors(covariances.reshape(count, count, -1))
    factors = factors.reshape(count, -1, *nodes.shape[1:])
    # The first coordinate is sorted, which would pair each chain with one part of the distribution.
    normals = build_normal_nodes(1 + factors.shape[1], repeat_count * nodes.shape[1])[:, 1:]
    normals = normals.reshape(repeat_count, nodes.shape[1], -1)
    nodes = np.tile(nodes, (1, repeat_count, 1))
    nodes[:count] += np.einsum("kadr,mda->kmdr", factors, normals).reshape(count, *nodes.shape[1:])
    return nodes
