"""A table of the link of a marginal mean, for the millions of values that a posterior needs.

That link depends only on the mean and the variance of the linear predictor. It is nearly linear in
the mean, also in the tails, so cubic interpolation preserves a probability's relative accuracy.
"""

from functools import lru_cache

import numpy as np

from glmkit.array_types import Array
from glmkit.effects.normal_integration import (
    FULL_ACCURACY,
    POSTERIOR_ACCURACY,
    Accuracy,
    compute_expectations,
)
from glmkit.execution.compilation import compile_on_first_call
from glmkit.families.links import Link, SymmetricLink
from glmkit.families.numerics import compose_derivatives
from glmkit.jets import Jet, Value, get_partials, get_value, seed_jets

# The table has means within this bound, and these steps for each unit of the mean.
_MAX_MEAN, _MEAN_RESOLUTION = 14, 32
# Its rows are equally spaced in (1 + variance) ** -0.25, which decreases from 1.
_ROW_COUNT, _ROW_RESOLUTION = 104, 192
# The error of cubic interpolation is at most this multiple of the fourth difference.
_STENCIL_ERROR = 1 / 24


def interpolate_marginal_predictor(link: Link, mean: Value, variance: Value) -> Value:
    """Compute the link of the marginal mean, from arrays or first-order jets.

    A value that the table does not cover accurately is integrated instead.
    """
    means, variances = np.broadcast_arrays(get_value(mean), get_value(variance))
    shape, order = means.shape, int(isinstance(mean, Jet) or isinstance(variance, Jet))
    means, variances = (np.require(x, float, ["C", "W"]).ravel() for x in (means, variances))
    results = np.empty((1 + 2 * order, len(means)))
    _interpolate_table(_build_table(link), means, variances, results)
    if len(rows := np.flatnonzero(np.isnan(results[0]))):
        results[:, rows] = _integrate_link(
            link, means[rows], variances[rows], order, POSTERIOR_ACCURACY
        )
    value, *partials = results.reshape(-1, *shape)
    jet = Jet(value, dict(enumerate(partials)))
    return compose_derivatives(lambda values, order: jet, [mean, variance])


def _integrate_link(
    link: Link, means: Array, variances: Array, order: int, accuracy: Accuracy
) -> Array:
    """Compute the link of the marginal mean, stacked with its two derivatives if ``order`` is 1."""
    mean, variance = seed_jets([means, variances], order)
    # A probability near 1 has lost the digits that its complement retains.
    signs = np.where((means > 0) & isinstance(link, SymmetricLink), -1.0, 1.0)
    (marginal,) = compute_expectations(
        lambda values: [link.mean(values[0])], [signs * mean], {(0, 0): variance}, 1.0, accuracy
    )
    # A mean that rounds to a limit has no finite link, and its derivative would be NaN.
    low, high = np.sort(link.mean(np.array([-np.inf, np.inf])))
    is_saturated = (get_value(marginal) <= low) | (get_value(marginal) >= high)
    limits = np.copysign(link.saturation_distance, means)
    result = np.where(is_saturated, limits, signs * link.predictor(marginal))
    partials = get_partials(result)
    return np.array([get_value(result), *(partials[k] for k in sorted(partials))])


@lru_cache(maxsize=4)
def _build_table(link: Link) -> Array:
    """Tabulate the value and its two derivatives, as (3, variances, means); NaN if inaccurate."""
    means = np.arange(2 * _MAX_MEAN * _MEAN_RESOLUTION + 1) / _MEAN_RESOLUTION - _MAX_MEAN
    variances = (1 - np.arange(_ROW_COUNT)[:, None] / _ROW_RESOLUTION) ** -4.0 - 1
    table = _integrate_link(link, means, variances, 1, FULL_ACCURACY)
    errors = sum(
        np.pad(np.abs(np.diff(table, 4, axis)), {axis: 2}, "edge").max(0) for axis in (1, 2)
    )
    table[:, ~(_STENCIL_ERROR * errors <= POSTERIOR_ACCURACY.tolerance / 10)] = np.nan
    return table


@compile_on_first_call
def _interpolate_table(table: Array, means: Array, variances: Array, out: Array) -> None:
    """Set ``out[k, i]`` by bicubic interpolation in ``table[k]``, or to NaN outside it."""
    last_row, last_column = table.shape[1] - 1, table.shape[2] - 1
    for i in range(len(means)):
        y = (1 - 1 / np.sqrt(np.sqrt(1 + variances[i]))) * _ROW_RESOLUTION
        x = (means[i] + _MAX_MEAN) * _MEAN_RESOLUTION
        if not (0 <= y <= last_row and 0 <= x <= last_column):
            out[:, i] = np.nan
            continue
        top, left = min(max(int(y) - 1, 0), last_row - 3), min(max(int(x) - 1, 0), last_column - 3)
        y, x = y - top, x - left
        # The Lagrange polynomials of the nodes 0 to 3, times 6.
        a, b, c, d = x * (x - 1), (x - 2) * (x - 3), y * (y - 1), (y - 2) * (y - 3)
        column_weights = (1 - x) * b, 3 * x * b, 3 * a * (3 - x), a * (x - 2)
        row_weights = (1 - y) * d, 3 * y * d, 3 * c * (3 - y), c * (y - 2)
        for k in range(len(out)):
            total = 0.0
            for row in range(4):
                for column in range(4):
                    entry = table[k, np.uint64(top + row), np.uint64(left + column)]
                    total += row_weights[row] * column_weights[column] * entry
            out[k, i] = total * (1 / 36)
