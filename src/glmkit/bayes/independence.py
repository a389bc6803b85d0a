"""Independence Metropolis-Hastings (Tierney, Markov chains for exploring posteriors, 1994).

No proposal depends on the state of a chain, so thousands are evaluated in one pass over the rows.
The proposal distribution is adapted first and then fixed, so the chains target the exact posterior.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.bayes.chains import ChainDraws, WhitenedTarget
from glmkit.bayes.proposal import MixtureProposal, compute_effective_count, normalize_weights

_PILOT_SAMPLE_SIZE = 256
_MAX_ADAPTATION_ROUNDS = 7
_MAX_RUNS = 3
# Up to this dimension, importance weights suffice to fit a proposal. Above it, gradients are used.
_MAX_LOW_DIMENSION = 12


@dataclass(frozen=True, eq=False, kw_only=True)
class _ImportanceSample:
    """Points from a ``proposal``, with their target log densities and log importance weights."""

    proposal: MixtureProposal
    points: Array
    log_densities: Array
    log_weights: Array

    @classmethod
    def from_proposal(
        cls, target: WhitenedTarget, proposal: MixtureProposal, size: int
    ) -> _ImportanceSample:
        points = proposal.random(target.generator, size)
        values = target.compute_values(points)
        log_weights = values - proposal.log_density(points)
        return cls(proposal=proposal, points=points, log_densities=values, log_weights=log_weights)

    @property
    def efficiency(self) -> float:
        """The effective sample size per point; 0 if no point has a positive density."""
        effective_count = compute_effective_count(normalize_weights(self.log_weights))
        return float(np.nan_to_num(effective_count)) / len(self.points)

    def refit_proposal(self) -> MixtureProposal:
        return self.proposal.refit(self.points, self.log_weights)

    def estimate_thinning(self) -> int:
        """Estimate the number of proposals per draw that makes the draws nearly independent."""
        weights = np.sort(normalize_weights(self.log_weights))
        size = len(weights)
        # The probability of accepting a proposal, from each point.
        acceptance = (weights.cumsum() / weights + np.arange(size)[::-1]) / size
        weights, acceptance = weights[weights > 0], acceptance[weights > 0]
        thinning = max(1, int(np.ceil(1 / (5 * acceptance[-1]))))
        while weights @ (2 / (1 - (1 - np.minimum(acceptance, 1)) ** thinning) - 1) > 1.5:
            thinning += 1 + thinning // 8
        return thinning


@dataclass(frozen=True, eq=False, kw_only=True)
class _ChainState:
    point: Array
    log_density: float
    log_weight: float


def iter_independence_runs(
    target: WhitenedTarget,
    *,
    chain_count: int,
    draw_count: int,
    is_required: bool,
    gradient_count: float,
    report_fraction: Callable[[float], None],
) -> Iterator[ChainDraws]:
    """Yield runs of increasing cost, until a Hamiltonian sampler would be cheaper.

    That sampler takes about ``gradient_count`` gradients for each draw. With ``is_required``, the
    first run is made at any cost. ``report_fraction`` receives the completed fraction of each run.
    """
    cost = target.density.row_count + 30 * target.dimension + 100
    # A gradient takes as long as 1.4 proposals, plus a fixed time for the interpreter.
    max_thinning, min_thinning = min(int(gradient_count * (1.43 + 8_600 / cost)), 80), 1
    sample = _adapt_proposal(target, 4000 if cost < 2000 else 1000, 400 * max_thinning)
    for run_index in range(_MAX_RUNS if sample.efficiency else 0):
        thinning = max(sample.estimate_thinning(), min_thinning)
        if thinning > max_thinning and not (is_required and run_index == 0):
            return
        draws, max_weight_sample = _run_chains(
            target, sample, chain_count, draw_count, min(thinning, max_thinning), report_fraction
        )
        yield draws
        min_thinning = 2 * thinning
        sample = _ImportanceSample.from_proposal(target, max_weight_sample.refit_proposal(), 4000)


def _adapt_proposal(target: WhitenedTarget, size: int, max_size: int) -> _ImportanceSample:
    """Return a sample of the best proposal found, by samples of ``size`` to ``max_size`` points."""
    dimension = target.dimension
    proposal = MixtureProposal.from_normal(np.zeros(dimension), np.eye(dimension))
    sample = _ImportanceSample.from_proposal(target, proposal, _PILOT_SAMPLE_SIZE)
    if sample.efficiency > 0.88:
        return sample
    if is_high_dimensional := dimension > _MAX_LOW_DIMENSION:
        proposal = _fit_variational_normal(target)
    best = sample = _ImportanceSample.from_proposal(target, proposal, size)
    # A sample with far fewer points than the covariance has elements cannot improve it.
    for round_index in range(_MAX_ADAPTATION_ROUNDS if dimension**2 < 4 * max_size else 0):
        best_efficiency = best.efficiency
        if not sample.efficiency or best_efficiency > (0.5 if is_high_dimensional else 0.85):
            break
        is_final_size = size >= max_size or best_efficiency > 0.35
        size = size if is_final_size else min(2 * size, max_size)
        sample = _ImportanceSample.from_proposal(target, sample.refit_proposal(), size)
        # An early sample can overstate its efficiency, if it missed a tail of the target.
        min_ratio = 0.9 if round_index or is_high_dimensional else 0.7
        is_better = sample.efficiency > min_ratio * best_efficiency
        if is_better or sample.estimate_thinning() < best.estimate_thinning():
            best = sample
        is_stalled = round_index and is_final_size and sample.efficiency < 1.15 * best_efficiency
        if is_stalled and (best_efficiency > 0.2 or round_index > 3):
            break
    return best


def _fit_variational_normal(target: WhitenedTarget) -> MixtureProposal:
    """Fit the normal distribution whose score matches the target's, on average over its draws.

    In high dimensions importance weights degenerate, but each gradient informs every coordinate.
    This is the fixed point of Gaussian variational inference (Salimans and Knowles, 2013).
    """
    dimension, identity = target.dimension, np.eye(target.dimension)
    center, root = np.zeros(dimension), identity
    # The more coefficients there are, the farther the mass of a dispersion is above its mode.
    max_shift = max(1.5, dimension**0.5 / 4)
    for pair_count in (dimension + 30, 4 * dimension + 50):
        normals = target.generator.standard_normal((pair_count, dimension))
        # Antithetic pairs separate the even terms, which move the center, from the odd ones.
        points = center + np.vstack([normals, -normals]) @ root.T
        batches = np.array_split(points, 1 + pair_count // 16)
        results = map(target.compute_values_and_gradients, batches)
        values, gradients = map(np.concatenate, zip(*results, strict=True))
        if not np.isfinite(values.sum() + gradients.sum()):
            break
        positive, negative = np.split(gradients @ root, 2)
        residuals = normals.T @ ((negative - positive) / 2 - normals)
        correction = np.linalg.solve(normals.T @ normals + dimension * identity, residuals)
        precisions, axes = np.linalg.eigh(identity + (correction + correction.T) / 2)
        scales = np.clip(precisions, 0.25, 4.0) ** -0.5
        root, shift = root @ (axes * scales), ((positive + negative).mean(0) / 2 @ axes) * scales
        center = center + root @ np.clip(shift, -max_shift, max_shift)
    return MixtureProposal.from_normal(center, np.linalg.cholesky(root @ root.T).astype(float))


def _run_chains(
    target: WhitenedTarget,
    sample: _ImportanceSample,
    chain_count: int,
    draw_count: int,
    thinning: int,
    report_fraction: Callable[[float], None],
) -> tuple[ChainDraws, _ImportanceSample]:
    """Return chains that retain one state in ``thinning``, and the batch of the largest weight."""
    generator, max_weight_sample = target.generator, sample
    points = np.empty((chain_count, draw_count, target.dimension))
    values, accepted_counts = np.empty((chain_count, draw_count)), np.zeros(chain_count)
    max_proposals = min(2_000_000 // target.dimension, 200_000_000 // target.density.row_count)
    batch_size = max(1, max_proposals // thinning)
    # Importance resampling starts each chain approximately in the posterior.
    probabilities = normalize_weights(sample.log_weights)
    start_indices = generator.choice(len(sample.points), chain_count, p=probabilities)
    for chain, index in enumerate(start_indices):
        state = _ChainState(
            point=sample.points[index],
            log_density=sample.log_densities[index],
            log_weight=sample.log_weights[index],
        )
        for start in range(0, draw_count, batch_size):
            stop = min(start + batch_size, draw_count)
            proposal_count = thinning * (stop - start)
            batch = _ImportanceSample.from_proposal(target, sample.proposal, proposal_count)
            indices = _accept_proposals(state.log_weight, batch.log_weights, generator)
            accepted_counts[chain] += np.count_nonzero(np.diff(indices, prepend=0))
            retained = indices[thinning - 1 :: thinning]
            points[chain, start:stop] = np.vstack([state.point, batch.points])[retained]
            values[chain, start:stop] = np.append(state.log_density, batch.log_densities)[retained]
            state = _ChainState(
                point=points[chain, stop - 1],
                log_density=values[chain, stop - 1],
                log_weight=np.append(state.log_weight, batch.log_weights)[retained[-1]],
            )
            is_heavier = batch.log_weights.max() > max_weight_sample.log_weights.max()
            if is_heavier and proposal_count >= _PILOT_SAMPLE_SIZE:
                max_weight_sample = batch
            report_fraction((chain * draw_count + stop) / (chain_count * draw_count))
    statistics = {
        "acceptance": accepted_counts / (draw_count * thinning),
        "proposals": np.full(chain_count, thinning),
    }
    draws = ChainDraws(
        sampler="independence",
        points=target.to_positions(points),
        log_density=values,
        statistics=statistics,
    )
    return draws, max_weight_sample


def _accept_proposals(
    initial_log_weight: float, log_weights: Array, generator: np.random.Generator
) -> IntArray:
    """Apply the Metropolis-Hastings test to each proposal, and return the state after each.

    State 0 is the initial one, and state k is the k-th proposal.
    """
    # log(weight / uniform) exceeds the current log weight with the acceptance probability.
    thresholds = log_weights + generator.standard_exponential(len(log_weights))
    indices, current_index, current_log_weight = [], 0, float(initial_log_weight)
    pairs = zip(thresholds.tolist(), log_weights.tolist(), strict=True)
    for index, (threshold, log_weight) in enumerate(pairs, 1):
        if threshold > current_log_weight:
            current_index, current_log_weight = index, log_weight
        indices.append(current_index)
    return np.array(indices)
