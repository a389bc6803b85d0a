"""The No-U-Turn sampler, with the gradients of all chains computed in one pass over the rows.

This is the multinomial variant (Betancourt, A conceptual introduction to Hamiltonian Monte Carlo,
2017) of Hoffman and Gelman, 2014. Each chain is a coroutine that yields a position and receives the
log density and its gradient there, so that one matrix product serves all the chains.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import count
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

MAX_TREE_DEPTH = 10

type _Coroutine[Result] = Generator[Array, tuple[float, Array], Result]


# These records are named tuples because they are built at every step, and those are the fastest.
class _IntegratorState(NamedTuple):
    position: Array
    momentum: Array
    log_density: float
    gradient: Array
    energy: float


class _Trajectory(NamedTuple):
    """Consecutive states from ``first`` to ``last``, and the ``proposal`` sampled from them."""

    first: _IntegratorState
    last: _IntegratorState
    momentum_sum: Array
    log_weight: float
    proposal: _IntegratorState
    is_turning: bool = False


class _IntegrationStatistics(NamedTuple):
    """The totals over the leapfrog steps of one transition."""

    leapfrog_count: int = 0
    acceptance_sum: float = 0.0
    is_divergent: bool = False


class _Transition(NamedTuple):
    state: _IntegratorState
    tree_depth: int
    acceptance_rate: float
    is_divergent: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class _ChainSegment:
    """Consecutive transitions of one chain, and its step size after them."""

    transitions: list[_Transition]
    step_size: float


def sample_nuts(
    target: WhitenedTarget,
    *,
    chain_count: int,
    draw_count: int,
    warmup_count: int,
    target_accept: float,
    report_fraction: Callable[[float], None],
) -> ChainDraws:
    """Run chains that adapt a common metric and their step sizes in ``warmup_count`` transitions.

    ``report_fraction`` receives the completed fraction of all the transitions.
    """
    dimension, generators = target.dimension, target.generator.spawn(chain_count)
    positions = draw_initial_points(target, chain_count)
    step_sizes, completed_counts = [dimension**-0.25] * chain_count, count(1)

    def report_transition() -> None:
        report_fraction(next(completed_counts) / (chain_count * (warmup_count + draw_count)))

    def run_chains(length: int, acceptance: float | None) -> list[_ChainSegment]:
        starts = zip(generators, positions, step_sizes, strict=True)
        chains = [_run_chain(*start, length, acceptance, report_transition) for start in starts]
        return _run_in_lockstep(target, chains)

    for fraction in METRIC_WINDOWS:
        segments = run_chains(int(fraction * warmup_count), target_accept)
        step_sizes = [segment.step_size for segment in segments]
        visited = _stack_values(segments, lambda transition: transition.state.position)
        gradients = _stack_values(segments, lambda transition: transition.state.gradient)
        adapted = adapt_metric(target, visited, gradients)
        target, positions = adapted, adapted.to_points(target.to_positions(visited[:, -1]))
    segments = run_chains(int(STEP_SIZE_WINDOW * warmup_count), target_accept)
    step_sizes = [segment.step_size for segment in segments]
    positions = np.array([segment.transitions[-1].state.position for segment in segments])
    segments = run_chains(draw_count, None)
    acceptance_rates = _stack_values(segments, lambda transition: transition.acceptance_rate)
    visited = _stack_values(segments, lambda transition: transition.state.position)
    return ChainDraws(
        sampler="nuts",
        points=target.to_positions(visited),
        log_density=_stack_values(segments, lambda transition: transition.state.log_density),
        statistics={"acceptance": acceptance_rates.mean(1), "step_size": np.array(step_sizes)},
        traces={
            "energy": _stack_values(segments, lambda transition: transition.state.energy),
            "diverging": _stack_values(segments, lambda transition: transition.is_divergent),
            "tree_depth": _stack_values(segments, lambda transition: transition.tree_depth),
        },
    )


def _stack_values(
    segments: Sequence[_ChainSegment], get_value: Callable[[_Transition], object]
) -> Array:
    """Return one value of every transition, with the leading shape (chains, transitions)."""
    return np.array([list(map(get_value, segment.transitions)) for segment in segments])


def _run_in_lockstep[Result](
    target: WhitenedTarget, chains: Sequence[_Coroutine[Result]]
) -> list[Result]:
    """Run the coroutines to completion, evaluating all their pending positions together."""
    pending = {index: next(chain) for index, chain in enumerate(chains)}
    results: dict[int, Result] = {}
    while pending:
        values, gradients = target.compute_values_and_gradients(np.array(list(pending.values())))
        for index, value, gradient in zip(list(pending), values.tolist(), gradients, strict=True):
            try:
                pending[index] = chains[index].send((value, gradient))
            except StopIteration as stop:
                results[index] = stop.value
                del pending[index]
    return [results[index] for index in range(len(chains))]


def _run_chain(
    generator: np.random.Generator,
    position: Array,
    step_size: float,
    length: int,
    target_accept: float | None,
    report_transition: Callable[[], None],
) -> _Coroutine[_ChainSegment]:
    """Make ``length`` transitions, and adapt the step size unless ``target_accept`` is None."""
    log_density, gradient = yield position
    # Each transition resamples the momentum, and with it the energy.
    state = _IntegratorState(
        position=position, momentum=position, log_density=log_density, gradient=gradient, energy=0.0
    )
    adaptation, transitions = None, []
    if target_accept is not None:
        adaptation = DualAveraging.from_step_size(step_size, target_accept)
    for _ in range(length):
        transition = yield from _sample_transition(generator, state, step_size)
        state = transition.state
        transitions.append(transition)
        if adaptation is not None:
            adaptation = adaptation.update(transition.acceptance_rate)
            step_size = math.exp(adaptation.log_step_size)
        report_transition()
    if adaptation is not None:
        step_size = math.exp(adaptation.mean_log_step_size)
    return _ChainSegment(transitions=transitions, step_size=step_size)


def _sample_transition(
    generator: np.random.Generator, state: _IntegratorState, step_size: float
) -> _Coroutine[_Transition]:
    """Double a trajectory through ``state`` until it turns or diverges, and sample from it."""
    momentum = generator.standard_normal(len(state.position))
    energy = float(momentum.dot(momentum)) / 2 - state.log_density
    state = state._replace(momentum=momentum, energy=energy)
    trajectory = _Trajectory(
        first=state, last=state, momentum_sum=momentum, log_weight=0.0, proposal=state
    )
    statistics, depth = _IntegrationStatistics(), 0
    while depth < MAX_TREE_DEPTH and not trajectory.is_turning:
        if generator.random() < 0.5:
            trajectory = trajectory._replace(first=trajectory.last, last=trajectory.first)
            step_size = -step_size
        subtree, statistics = yield from _build_subtree(
            generator, trajectory.last, step_size, depth, energy, statistics
        )
        if subtree is None:
            break
        trajectory = _merge_trajectories(generator, trajectory, subtree, is_biased=True)
        depth += 1
    return _Transition(
        state=trajectory.proposal,
        tree_depth=depth,
        acceptance_rate=statistics.acceptance_sum / statistics.leapfrog_count,
        is_divergent=statistics.is_divergent,
    )


def _build_subtree(
    generator: np.random.Generator,
    state: _IntegratorState,
    step_size: float,
    depth: int,
    initial_energy: float,
    statistics: _IntegrationStatistics,
) -> _Coroutine[tuple[_Trajectory | None, _IntegrationStatistics]]:
    """Integrate ``2**depth`` leapfrog steps from ``state``, and add them to ``statistics``.

    The trajectory is None if it diverges, or if any of its subtrees makes a U-turn.
    """
    stack: list[_Trajectory] = []
    acceptance_sum, is_divergent, is_turning = statistics.acceptance_sum, False, False
    for step_count in range(1, 2**depth + 1):
        momentum = state.momentum + (step_size / 2) * state.gradient
        position = state.position + step_size * momentum
        log_density, gradient = yield position
        momentum += (step_size / 2) * gradient
        energy = float(momentum.dot(momentum)) / 2 - log_density
        log_weight = initial_energy - energy
        if is_divergent := not log_weight > -DIVERGENCE_THRESHOLD:
            break
        acceptance_sum += math.exp(min(log_weight, 0.0))
        state = _IntegratorState(position, momentum, log_density, gradient, energy)
        subtree = _Trajectory(
            first=state, last=state, momentum_sum=momentum, log_weight=log_weight, proposal=state
        )
        # One subtree is complete for each factor of two in the step count.
        for _ in range((step_count & -step_count).bit_length() - 1):
            subtree = _merge_trajectories(generator, stack.pop(), subtree, is_biased=False)
            if subtree.is_turning:
                break
        if is_turning := subtree.is_turning:
            break
        stack.append(subtree)
    return None if is_divergent or is_turning else stack[0], _IntegrationStatistics(
        leapfrog_count=statistics.leapfrog_count + step_count,
        acceptance_sum=acceptance_sum,
        is_divergent=is_divergent,
    )


def _merge_trajectories(
    generator: np.random.Generator, old: _Trajectory, new: _Trajectory, is_biased: bool
) -> _Trajectory:
    """Append ``new`` to ``old``, by progressive sampling that favors ``new`` if ``is_biased``."""
    log_ratio = new.log_weight - old.log_weight
    log_weight = max(old.log_weight, new.log_weight) + math.log1p(math.exp(-abs(log_ratio)))
    probability = math.exp(min(log_ratio, 0.0) if is_biased else new.log_weight - log_weight)
    proposal = new.proposal if generator.random() < probability else old.proposal
    momentum_sum = old.momentum_sum + new.momentum_sum
    is_turning = _is_turning(momentum_sum, old.first, new.last)
    if not is_turning and old.first is not old.last:
        # Near a full period, only the tests across the junction detect the U-turn.
        is_turning = _is_turning(old.momentum_sum + new.first.momentum, old.first, new.first)
        is_turning = is_turning or _is_turning(
            new.momentum_sum + old.last.momentum, old.last, new.last
        )
    return _Trajectory(
        first=old.first,
        last=new.last,
        momentum_sum=momentum_sum,
        log_weight=log_weight,
        proposal=proposal,
        is_turning=is_turning,
    )


def _is_turning(momentum_sum: Array, first: _IntegratorState, last: _IntegratorState) -> bool:
    """Test whether the momentum of either end state opposes ``momentum_sum`` (a U-turn)."""
    return bool(momentum_sum.dot(first.momentum) <= 0 or momentum_sum.dot(last.momentum) <= 0)
