"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024).

It is vectorized over the rows, which makes it five times as fast as ArviZ's loop.
"""

import math

import numpy as np

from glmkit.array_types import Array, Mask

_MIN_TAIL_LENGTH = 5


def compute_max_pareto_k(draw_count: int) -> float:
    """Return the Pareto k above which ``draw_count`` draws give an unreliable estimate."""
    return min(1 - 1 / math.log10(draw_count), 0.7)


def smooth_log_weights(log_ratios: Array, efficiency: float) -> tuple[Array, Array]:
    """Return the normalized, smoothed log weights of (rows, draws) ``log_ratios``, and Pareto k.

    ``efficiency`` is the effective sample size per draw. Constant ratios have a k of NaN.
    """
    length = _compute_tail_length(log_ratios.shape[1], efficiency)
    log_weights = log_ratios - log_ratios.max(1, keepdims=True)
    indices = np.argsort(log_weights)[:, -length - 1 :]
    tail = np.take_along_axis(log_weights, indices, 1)
    weights, is_fitted, shape = _smooth_tail(tail)
    np.put_along_axis(
        log_weights, indices[:, 1:], np.where(is_fitted, np.log(weights), tail[:, 1:]), 1
    )
    is_constant = np.ptp(log_ratios, 1, keepdims=True) == 0
    pareto_k = np.where(is_fitted, shape, np.where(is_constant, np.nan, np.inf))
    return log_weights - np.log(np.exp(log_weights).sum(1, keepdims=True)), pareto_k[:, 0]


def compute_psis_loo(log_likelihoods: Array, efficiency: float) -> Array:
    """Return each row's leave-one-out and in-sample log predictive density, and its Pareto k.

    ``log_likelihoods`` has the shape (rows, draws), and the result (3, rows). ``efficiency`` is
    the effective sample size per draw.
    """
    draw_count = log_likelihoods.shape[1]
    length = _compute_tail_length(draw_count, efficiency)
    # A draw's weight is the reciprocal of its likelihood, so the tail of the weights comes first.
    values = np.partition(log_likelihoods, length)
    tail = np.sort(values[:, : length + 1])[:, ::-1]
    min_value, max_value = tail[:, -1:], values.max(1, keepdims=True)
    weights, is_fitted, shape = _smooth_tail(min_value - tail)
    # Outside the tail, a weight times its likelihood is the same in every draw.
    log_ratios = np.where(is_fitted, np.log(weights) + (tail[:, 1:] - min_value), 0.0)
    shift = log_ratios.max(1, initial=0.0)
    numerator = (draw_count - length) * np.exp(-shift) + np.exp(log_ratios.T - shift).sum(0)
    total_weight = weights.sum(1) + np.exp(min_value - values[:, length:]).sum(1)
    elpd = min_value[:, 0] + (shift + np.log(numerator)) - np.log(total_weight)
    in_sample = max_value[:, 0] + np.log(np.exp(values - max_value).mean(1))
    # If the likelihood is the same in every draw, the weights are constant and have no tail.
    pareto_k = np.where(is_fitted, shape, np.where(min_value == max_value, np.nan, np.inf))
    return np.array([elpd, in_sample, pareto_k[:, 0]])


def _compute_tail_length(draw_count: int, efficiency: float) -> int:
    return math.ceil(min(0.2 * draw_count, 3 * math.sqrt(draw_count / efficiency)))


def _smooth_tail(log_weights: Array) -> tuple[Array, Mask, Array]:
    """Smooth rows of ``log_weights`` that increase from the cutoff to 0.

    Returns the weights above the cutoff, whether a row could be smoothed, and its Pareto k.
    """
    length = log_weights.shape[1] - 1
    cutoff, raw_weights = np.split(np.exp(log_weights), [1], 1)
    shape, scale = _fit_generalized_pareto(raw_weights - cutoff)
    quantiles = np.expm1(-shape * np.log1p(-(np.arange(length) + 0.5) / length)) * (scale / shape)
    is_fitted = np.isfinite(quantiles[:, -1:]) & (length >= _MIN_TAIL_LENGTH)
    return np.where(is_fitted, np.minimum(cutoff + quantiles, 1.0), raw_weights), is_fitted, shape


def _fit_generalized_pareto(exceedances: Array) -> tuple[Array, Array]:
    """Return the shape and scale of each sorted row (Zhang and Stephens, 2009)."""
    length = exceedances.shape[1]
    grid_size = 30 + math.isqrt(length)
    quartile = exceedances[:, max(int(length / 4 + 0.5) - 1, 0), None]
    # A grid of values of shape / scale, which are averaged by their profile likelihoods.
    grid = np.sqrt(grid_size / (np.arange(grid_size) + 0.5)) - 1
    rates = grid / (3 * quartile) - 1 / exceedances[:, -1:]
    products = rates[:, :, None] * exceedances[:, None]
    shapes = np.log1p(products, out=products).mean(2)
    profile = length * (np.log(rates / shapes) - shapes)
    weights = np.exp(profile - profile.max(1, keepdims=True))
    rate = (rates * weights).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
    shape = np.log1p(rate * exceedances).mean(1, keepdims=True)
    # A prior equivalent to ten draws at 0.5 regularizes the shape.
    return (length * shape + 5) / (length + 10), shape / rate
