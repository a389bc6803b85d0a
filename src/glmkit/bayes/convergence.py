"""Convergence diagnostics of Markov chains, vectorized over the parameters.

The statistics are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner, Rank-normalization,
folding, and localization, 2021. Every fit needs them, and importing ArviZ takes many times as long
as most fits. ``draws`` has the shape (chains, draws, parameters), and the argument ``chains`` of
the private functions has the shape (parameters, chains, draws).
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from glmkit.array_types import Array, IntArray
from glmkit.execution.threads import map_in_order

MAX_RHAT = 1.01
MIN_ESS = 400
# Up to this lag, autocovariances are computed directly and not by FFT.
_MAX_DIRECT_LAGS = 32
# The draws of this many parameters fit in the CPU cache, and make one task for a thread.
_PARAMETERS_PER_TASK = 12


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvergenceStatistics:
    """Each parameter's rank-normalized split R-hat, and bulk and tail effective sample sizes."""

    rhat: Array
    ess_bulk: Array
    ess_tail: Array

    @property
    def min_ess(self) -> float:
        """The smallest effective sample size of either kind, with NaN counted as 0."""
        return float(np.nan_to_num(np.minimum(self.ess_bulk, self.ess_tail)).min())


def compute_convergence_statistics(draws: Array) -> ConvergenceStatistics:
    starts = range(0, draws.shape[2], _PARAMETERS_PER_TASK)
    tasks = [draws[..., start : start + _PARAMETERS_PER_TASK] for start in starts]
    rhat, ess_bulk, ess_tail = np.hstack(list(map_in_order(_compute_statistics, tasks)))
    return ConvergenceStatistics(rhat=rhat, ess_bulk=ess_bulk, ess_tail=ess_tail)


def _compute_statistics(draws: Array) -> Array:
    """Return R-hat and the bulk and tail effective sample sizes, with the shape (3, parameters)."""
    chains, ordered = _split_chains(draws), np.sort(draws.reshape(-1, draws.shape[2]).T.copy())
    low, median, high = (
        compute_sorted_quantile(ordered, probability)[:, None, None]
        for probability in (0.05, 0.5, 0.95)
    )
    scores, folded_scores = _rank_normalize(chains), _rank_normalize(np.abs(chains - median))
    tail_ess = [_compute_ess((chains <= quantile).astype(float)) for quantile in (low, high)]
    rhat = np.maximum(_compute_rhat(scores), _compute_rhat(folded_scores))
    return np.array([rhat, _compute_ess(scores), np.minimum(*tail_ess)])


def find_slowest_variables(chains: Array, count: int) -> IntArray:
    """Return which ``count`` of many variables, with shape (variables, chains, draws), mix worst.

    They have the smallest squared jumps relative to their variance, a cheaper measure than R-hat.
    """
    ratios = []
    for start in range(0, len(chains), _PARAMETERS_PER_TASK):
        batch = chains[start : start + _PARAMETERS_PER_TASK]
        centered, jumps = batch - batch.mean((1, 2), keepdims=True), np.diff(batch)
        ratios.append(np.vecdot(jumps, jumps).sum(1) / np.vecdot(centered, centered).sum(1))
    return np.argsort(np.concatenate(ratios), kind="stable")[:count]


def compute_sorted_quantile(ordered: Array, probability: float) -> Array:
    """Return a quantile of each sorted row. NumPy sorts several times as fast as it selects."""
    last_index = ordered.shape[1] - 1
    index, fraction = divmod(probability * last_index, 1)
    low, high = ordered[:, int(index)], ordered[:, min(int(index) + 1, last_index)]
    quantiles = np.where(low == high, low, low + fraction * (high - low))
    return np.where(np.isnan(ordered[:, -1]), np.nan, quantiles)


def compute_monte_carlo_error(draws: Array) -> Array:
    """Return the standard error of each parameter's mean as an estimate of its posterior mean."""
    error: Array = draws.std((0, 1), ddof=1) / np.sqrt(_compute_ess(_split_chains(draws)))
    return error


def compute_ebfmi(energy: Array) -> Array:
    """Return each chain's E-BFMI (Betancourt, 2016). Below 0.3, the energy mixes poorly."""
    ebfmi: Array = np.square(np.diff(energy)).mean(1) / energy.var(1, ddof=1)
    return ebfmi


def _split_chains(draws: Array) -> Array:
    """Return each half of each chain as a chain, with the shape (parameters, chains, draws)."""
    half = draws.shape[1] // 2
    return np.ascontiguousarray(np.vstack([draws[:, :half], draws[:, -half:]]).transpose(2, 0, 1))


@lru_cache(4)
def _build_score_table(draw_count: int) -> Array:
    """Return the normal score of each rank from 0, in steps of 1/2 for the mean ranks of ties."""
    table: Array = special.ndtri((np.arange(2 * draw_count) / 2 + 0.625) / (draw_count + 0.25))
    return table


def _rank_normalize(chains: Array) -> Array:
    rows = chains.reshape(len(chains), -1)
    table, scores = _build_score_table(rows.shape[1]), np.empty_like(rows)
    for row, order, output in zip(rows, rows.argsort(), scores, strict=True):
        ordered = row[order]
        # The bounds of each run of tied values.
        bounds = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
        output[order] = table[bounds[:-1] + bounds[1:] - 1].repeat(bounds[1:] - bounds[:-1])
    return scores.reshape(chains.shape)


def _compute_variances(chains: Array) -> tuple[Array, Array]:
    """Return the variance within chains, and the estimate of the marginal posterior variance."""
    length, within = chains.shape[2], chains.var(2, ddof=1).mean(1)
    return within, within * (length - 1) / length + chains.mean(2).var(1, ddof=1)


def _compute_rhat(chains: Array) -> Array:
    within, marginal = _compute_variances(chains)
    return np.sqrt(marginal / within)


def _compute_ess(chains: Array) -> Array:
    """Return the effective sample size, by Geyer's initial monotone sequence estimator."""
    draw_count, length = chains[0].size, chains.shape[2]
    within, marginal = _compute_variances(chains)
    centered, max_lags = chains - chains.mean(2, keepdims=True), 2 * max(length // 2 - 1, 2)
    # In chains that mix well, the sequence ends within a few lags.
    for lag_count in (min(_MAX_DIRECT_LAGS, max_lags), max_lags):
        autocovariance = _compute_autocovariance(centered, lag_count)
        correlation = 1 - (within[:, None] - autocovariance) / marginal[:, None]
        correlation[:, 0] = 1.0
        pairs = correlation[:, ::2] + correlation[:, 1::2]
        if not (pairs > 0).all(1).any():
            break
    pairs[:, -1] = 0.0
    pairs = np.maximum(np.minimum.accumulate(pairs, 1), 0.0)
    next_correlation = correlation[np.arange(len(chains)), 2 * (pairs > 0).sum(1)]
    autocorrelation_time = 2 * pairs.sum(1) - 1 + np.maximum(next_correlation, 0.0)
    ess = draw_count / np.maximum(autocorrelation_time, 1 / np.log10(draw_count))
    return np.where(marginal > 0, ess, np.nan)


def _compute_autocovariance(centered: Array, lag_count: int) -> Array:
    """Return the mean over chains, with the shape (parameters, lags)."""
    length = centered.shape[2]
    if lag_count <= _MAX_DIRECT_LAGS:
        sums = [np.vecdot(centered[..., k:], centered[..., : length - k]) for k in range(lag_count)]
        return np.asarray(np.mean(sums, 2).T / length)
    spectrum = np.fft.rfft(centered, 2 * length)
    power = (np.square(spectrum.real) + np.square(spectrum.imag)).mean(1)
    return np.asarray(np.fft.irfft(power)[:, :lag_count] / length)
