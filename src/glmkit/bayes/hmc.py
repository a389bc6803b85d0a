"""Hamiltonian Monte Carlo for a nearly standard normal target, with all chains in one batch.

The motion under a standard normal density is a rotation, which is computed exactly, so only the
remainder of the density causes an energy error. Each step is a rotation, a kick and a rotation
(Casas, Sanz-Serna and Shaw, Split Hamiltonian Monte Carlo revisited, 2022). A quarter of a period
gives a nearly independent draw, and takes a few steps in hundreds of dimensions.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.adaptation import (
    DIVERGENCE_THRESHOLD,
    METRIC_WINDOWS,
    STEP_SIZE_WINDOW,
    DualAveraging,
    adapt_metric,
    draw_initial_points,
)
from glmkit.bayes.chains import ChainDraws, WhitenedTarget

# The mean integration time, slightly above a quarter of a period, and the range of its jitter.
_INTEGRATION_TIME, _JITTER = 0.58 * math.pi, 0.2
_MAX_STEP_COUNT = 32
# With a step this long, a better metric would not repay its window of the warm-up.
_MIN_SUFFICIENT_STEP = 0.85
# The chains are thinned until no coordinate has a higher autocorrelation than this.
_MAX_AUTOCORRELATION, _MAX_THINNING = 0.55, 8
# A target is stiff if more than this fraction of transitions have a large energy error. Some of
# its trajectories then have shorter steps.
_LARGE_ENERGY_ERROR, _MAX_LARGE_ERROR_FRACTION = 5.0, 0.008
_SHORT_STEP_PROBABILITY, _SHORT_STEP_RATIO = 0.2, 0.35
_MAX_RUNS = 2
# A later run has this fraction of the rejection rate, or this multiple of the thinning.
_RETRY_REJECTION_RATIO, _RETRY_THINNING = 0.15, 2
_PILOT_CHAIN_COUNT, _PILOT_WINDOWS = 4, (20, 24)


class _Transition(NamedTuple):
    """The state of each chain after a transition, and that transition's statistics."""

    points: Array
    log_densities: Array
    energies: Array
    energy_errors: Array

    @property
    def acceptance_rates(self) -> Array:
        return np.fmax(np.exp(-np.maximum(self.energy_errors, 0.0)), 0.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Chains:
    """Chains at the whitened ``points`` of ``target``, with a common maximum ``step_size``.

    ``is_stiff`` means that this step is far too long somewhere, where a chain could stay for long.
    """

    target: WhitenedTarget
    points: Array
    step_size: float
    is_stiff: bool = False

    @classmethod
    def from_target(cls, target: WhitenedTarget, chain_count: int) -> _Chains:
        return cls(target=target, points=draw_initial_points(target, chain_count), step_size=0.4)


def iter_hmc_runs(
    target: WhitenedTarget,
    *,
    chain_count: int,
    draw_count: int,
    warmup_count: int,
    target_accept: float,
    report_fraction: Callable[[float], None],
) -> Iterator[ChainDraws]:
    """Yield a run, and then one with shorter steps if that diverged, or else with more thinning.

    ``report_fraction`` receives the completed fraction of each run.
    """
    chains, min_thinning = _Chains.from_target(target, chain_count), 1
    warmup_fraction = warmup_count / (warmup_count + draw_count)

    def report_draws(fraction: float) -> None:
        report_fraction(warmup_fraction + fraction * (1 - warmup_fraction))

    for _ in range(_MAX_RUNS):
        completed = 0.0
        for fraction in METRIC_WINDOWS:
            chains, _ = _adapt_window(chains, int(fraction * warmup_count), target_accept, True)
            report_fraction(completed := completed + fraction * warmup_fraction)
            if chains.step_size > _MIN_SUFFICIENT_STEP:
                break
        length = int(STEP_SIZE_WINDOW * warmup_count)
        chains, points = _adapt_window(chains, length, target_accept, False)
        thinning = max(_estimate_thinning(points[..., len(target.scales) :]), min_thinning)
        yield (draws := _sample_chains(chains, draw_count, thinning, report_draws))
        if draws.traces["diverging"].any():
            target_accept = 1 - _RETRY_REJECTION_RATIO * (1 - target_accept)
        else:
            min_thinning = _RETRY_THINNING * thinning


def run_pilot(target: WhitenedTarget) -> tuple[WhitenedTarget, Array]:
    """Run short chains. Return the adapted target, and approximate draws of its positions."""
    chains = _Chains.from_target(target, _PILOT_CHAIN_COUNT)
    for length in _PILOT_WINDOWS:
        target, (chains, points) = chains.target, _adapt_window(chains, length, 0.8, True)
    return chains.target, target.to_positions(points.reshape(-1, target.dimension))


def _sample_transition(
    target: WhitenedTarget, points: Array, log_densities: Array, step_size: float
) -> _Transition:
    """Integrate each chain for a random time, and apply the Metropolis-Hastings test.

    A trajectory that crosses a boundary is rejected, and has an energy error of NaN.
    """
    generator = target.generator
    time = _INTEGRATION_TIME * (1 + _JITTER * (2 * generator.random() - 1))
    if target.has_boundary:
        # In some places, only short trajectories stay inside.
        time *= min(2 * generator.random(), 1.0) + 1e-3
    step_count = min(math.ceil(time / step_size), _MAX_STEP_COUNT)
    step_size = min(time / step_count, step_size)
    momenta = generator.standard_normal(points.shape)
    initial_energies = np.vecdot(momenta, momenta) / 2 - log_densities
    # The real part is the point and the imaginary part the momentum, so a rotation is a product.
    half_rotation = complex(math.cos(step_size / 2), -math.sin(step_size / 2))
    state = (points + 1j * momenta) * half_rotation
    for index in range(step_count):
        current = np.ascontiguousarray(state.real)
        forces = target.compute_gradients(current)
        forces += current
        forces *= step_size
        state.imag += forces
        state *= half_rotation if index == step_count - 1 else half_rotation**2
    proposals, momenta = np.ascontiguousarray(state.real), state.imag
    values = target.compute_values(proposals)
    energies = np.vecdot(momenta, momenta) / 2 - values
    errors = energies - initial_energies
    errors[~np.isfinite(errors)] = np.nan if target.has_boundary else np.inf
    is_accepted = generator.standard_exponential(len(points)) > errors
    return _Transition(
        points=np.where(is_accepted[:, None], proposals, points),
        log_densities=np.where(is_accepted, values, log_densities),
        energies=np.where(is_accepted, energies, initial_energies),
        energy_errors=errors,
    )


def _adapt_window(
    chains: _Chains, length: int, target_accept: float, should_adapt_metric: bool
) -> tuple[_Chains, Array]:
    """Adapt in ``length`` transitions. Also return their points, as (chains, length, dimension)."""
    target, points, step_size = chains.target, chains.points, chains.step_size
    adaptation = DualAveraging.from_step_size(step_size / 2, target_accept)
    visited = np.empty((len(points), length, target.dimension))
    rates, large_error_count = np.zeros(len(points)), 0
    log_densities = target.compute_values(points)
    for index in range(length):
        transition = _sample_transition(target, points, log_densities, step_size)
        points, log_densities = transition.points, transition.log_densities
        visited[:, index], rates = points, rates + transition.acceptance_rates
        # If most chains have large errors, the cause is the trial step and not their positions.
        errors = np.sort(transition.energy_errors)
        if errors[(len(errors) - 1) * 3 // 4] < 1 or len(errors) == 1:
            large_error_count += int(np.count_nonzero(errors > _LARGE_ENERGY_ERROR))
        # No step size prevents the crossing of a boundary.
        is_outside = np.isnan(transition.energy_errors)
        rate = float(np.where(is_outside, target_accept, transition.acceptance_rates).mean())
        # One step that is always accepted gives no evidence for a longer one.
        is_longest = step_size > _INTEGRATION_TIME * (1 + _JITTER)
        adaptation = adaptation.update(min(rate, target_accept) if is_longest else rate)
        step_size = math.exp(adaptation.log_step_size)
    if should_adapt_metric:
        # The chains share a step size, so one that started in a stiff region may not leave it.
        is_mobile = rates >= rates.max() / 3
        points = np.where(is_mobile[:, None], points, visited[rates.argmax(), length // 2])
        mobile = visited[is_mobile]
        gradients = target.compute_gradients(mobile.reshape(-1, target.dimension))
        adapted = adapt_metric(target, mobile, gradients.reshape(mobile.shape))
        target, points = adapted, adapted.to_points(target.to_positions(points))
    step_size = math.exp(adaptation.mean_log_step_size)
    is_stiff = large_error_count > _MAX_LARGE_ERROR_FRACTION * length * len(points)
    return _Chains(target=target, points=points, step_size=step_size, is_stiff=is_stiff), visited


def _estimate_thinning(points: Array) -> int:
    """Estimate the transitions per draw, from the autocorrelations of ``points`` and squares."""
    centered = points - points.mean((0, 1))
    series = np.concatenate([centered, np.abs(centered)], 2)
    correlations = 1 - np.square(np.diff(series, axis=1)).mean((0, 1)) / (2 * series.var((0, 1)))
    # Sampling error inflates the largest of many estimates.
    bias = math.sqrt(2 * math.log(max(points.shape[2] / 30, 1)) / points[..., 0].size)
    correlation = np.clip(np.nan_to_num(correlations, nan=1.0).max() - bias, 0.01, 0.99)
    return min(math.ceil(math.log(_MAX_AUTOCORRELATION) / math.log(correlation)), _MAX_THINNING)


def _sample_chains(
    chains: _Chains, draw_count: int, thinning: int, report_fraction: Callable[[float], None]
) -> ChainDraws:
    """Retain one state in ``thinning``. A draw diverged if any of its transitions did.

    The transitions are reversible, so a stationary chain can grow backward from its middle as well
    as forward. Doing both in one batch halves the interpreter's time.
    """
    target, step_size, chain_count = chains.target, chains.step_size, len(chains.points)
    points, length = np.tile(chains.points, (2, 1)), draw_count // 2 + 1
    positions = np.empty((chain_count, 2 * length - 1, target.dimension))
    traces, rates = np.zeros((3, *positions.shape[:2])), np.zeros(len(points))
    log_densities = target.compute_values(points)
    indices = np.tile(np.arange(chain_count), 2), np.full(len(points), length - 1)
    steps = np.repeat([-1, 1], chain_count)
    energies = target.generator.chisquare(target.dimension, len(points)) / 2 - log_densities
    is_divergent = np.zeros(len(points), bool)
    for index in range(length):
        positions[indices] = target.to_positions(points)
        traces[:, *indices] = log_densities, energies, is_divergent
        indices[1][:] += steps
        is_divergent[:] = False
        for _ in range(thinning if index < length - 1 else 0):
            is_short = chains.is_stiff and target.generator.random() < _SHORT_STEP_PROBABILITY
            ratio = _SHORT_STEP_RATIO if is_short else 1.0
            transition = _sample_transition(target, points, log_densities, ratio * step_size)
            points, log_densities, energies, errors = transition
            rates += transition.acceptance_rates
            is_divergent |= errors > DIVERGENCE_THRESHOLD
        report_fraction((index + 1) / length)
    log_densities, energies, divergences = traces[..., :draw_count]
    return ChainDraws(
        sampler="hmc",
        points=positions[:, :draw_count],
        log_density=log_densities,
        statistics={
            "acceptance": rates.reshape(2, -1).mean(0) / ((length - 1) * thinning),
            "step_size": np.full(chain_count, step_size),
            "proposals": np.full(chain_count, thinning),
        },
        traces={"energy": energies, "diverging": divergences > 0},
    )
