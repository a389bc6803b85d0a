"""Sampler selection: the cheapest sampler whose diagnostics pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.chains import ChainDraws, WhitenedTarget
from glmkit.bayes.convergence import MIN_ESS, ConvergenceStatistics, compute_convergence_statistics
from glmkit.bayes.hmc import iter_hmc_runs
from glmkit.bayes.independence import iter_independence_runs
from glmkit.bayes.log_posterior import LogPosterior
from glmkit.bayes.mode import PosteriorMode
from glmkit.bayes.normal_linear import SigmaPosterior, can_integrate_coefficients
from glmkit.bayes.nuts import sample_nuts
from glmkit.bayes.tail_mass import find_unexplored_coordinates
from glmkit.bayes.warping import WarpedDensity
from glmkit.errors import ConvergenceError, Option, RequestError
from glmkit.execution.progress import report_progress

SAMPLERS = ("auto", "independence", "hmc", "nuts")
# The default tries the independence sampler up to the first dimension, and HMC from the second.
_MAX_INDEPENDENCE_DIMENSION, _MIN_HMC_DIMENSION = 60, 13
_MAX_INDEPENDENCE_EFFECTS = 200
# The typical cost of a draw, with its share of the warm-up.
_HMC_GRADIENT_COUNT, _NUTS_GRADIENT_COUNT = 3, 7


@dataclass(frozen=True, kw_only=True)
class SamplerOptions:
    """How to run ``sampler``, one of `SAMPLERS`. Only HMC and NUTS have a warm-up."""

    sampler: str
    chain_count: int
    draw_count: int
    warmup_count: int
    target_accept: float
    entropy: int
    should_show_progress: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class SamplingResult:
    """Draws and their diagnostics.

    Attributes
    ----------
    chains
        The raw parameters. In a single-level model, log(sigma) follows them if the family has a
        Pearson dispersion.
    names, convergence
        The statistics of each parameter that has a prior, and of each factor's slowest effect.
    group_effects
        The effects in the raw columns, with shape (effects, draws).
    unexplored_names
        The parameters with a tail that the chains did not visit.
    """

    chains: ChainDraws
    names: tuple[str, ...]
    convergence: ConvergenceStatistics
    unexplored_names: tuple[str, ...]
    group_effects: Array | None = None


def sample_posterior(mode: PosteriorMode, options: SamplerOptions) -> SamplingResult:
    """Draw from a single-level posterior, whitened by its Laplace approximation at ``mode``."""
    posterior, generator = mode.log_posterior, np.random.default_rng(options.entropy)
    if posterior.parameter_count >= _MIN_HMC_DIMENSION and can_integrate_coefficients(mode):
        scale = float(np.linalg.norm(mode.covariance_root[-1]))
        target = SigmaPosterior.from_mode(mode).build_target(scale, generator)
    else:
        target = WhitenedTarget(
            density=WarpedDensity(posterior, mode.modes) if len(mode.modes) > 1 else posterior,
            center=mode.position,
            root=mode.covariance_root,
            generator=generator,
            has_boundary=posterior.basis.family.domain.is_bounded,
        )
    return run_samplers(target, options, partial(_build_result, posterior, target))


def run_samplers(
    target: WhitenedTarget,
    options: SamplerOptions,
    build_result: Callable[[ChainDraws], SamplingResult],
) -> SamplingResult:
    """Return the result of the first run whose diagnostics pass, or else of the best."""
    result: SamplingResult | None = None
    with report_progress("Sampling", options.should_show_progress) as report_fraction:
        for draws in _iter_runs(target, options, report_fraction):
            if _is_acceptable(candidate := build_result(draws), options):
                return candidate
            # An independence run that failed has missed some region, whatever its sample size.
            if result is None or result.chains.sampler == "independence":
                result = candidate
            else:
                result = max(candidate, result, key=_rank_result)
    if result is None:
        raise ConvergenceError(
            t"No proposal has a positive posterior density. Use {Option('sampler', 'nuts')}."
        )
    return result


def _iter_runs(
    target: WhitenedTarget, options: SamplerOptions, report_fraction: Callable[[float], None]
) -> Iterator[ChainDraws]:
    """Yield the runs that ``options`` allow, in order of their cost."""
    sampler, effect_count = options.sampler, len(target.scales)
    if sampler == "independence" and effect_count > _MAX_INDEPENDENCE_EFFECTS:
        raise RequestError(
            t"The model has {effect_count:,} group effects, and {Option('sampler', sampler)} can "
            t"sample {_MAX_INDEPENDENCE_EFFECTS}.\nOmit it, or use {Option('sampler', 'hmc')}."
        )
    is_automatic = sampler == "auto"
    tries_hmc = is_automatic and (effect_count > 0 or target.dimension >= _MIN_HMC_DIMENSION)
    arguments: dict[str, Any] = {
        "chain_count": options.chain_count,
        "draw_count": options.draw_count,
        "report_fraction": report_fraction,
    }
    if sampler == "independence" or (
        is_automatic and target.dimension <= _MAX_INDEPENDENCE_DIMENSION
    ):
        runs = iter_independence_runs(
            target.to_dense(),
            is_required=not is_automatic,
            gradient_count=_HMC_GRADIENT_COUNT if tries_hmc else _NUTS_GRADIENT_COUNT,
            **arguments,
        )
        # In many dimensions, a proposal that missed a tail is rarely worth refitting.
        yield from islice(runs, 1 if tries_hmc else None)
    arguments |= {"warmup_count": options.warmup_count, "target_accept": options.target_accept}
    if sampler == "hmc" or tries_hmc:
        yield from iter_hmc_runs(target, **arguments)
    if sampler == "nuts" or is_automatic:
        yield sample_nuts(target, **arguments)


def _build_result(
    posterior: LogPosterior, target: WhitenedTarget, draws: ChainDraws
) -> SamplingResult:
    """Transform ``draws`` to the raw parameters, and compute their diagnostics."""
    priors, shape = posterior.priors.parameter_priors, draws.log_density.shape
    positions = sampled = draws.points.reshape(-1, target.dimension)
    values = draws.log_density.ravel()
    if isinstance(target.density, WarpedDensity):
        positions, values = target.density.unwarp(sampled, target.generator)
    elif isinstance(target.density, SigmaPosterior):
        positions, conditional_values = target.density.draw_points(sampled, target.generator)
        values = values + conditional_values
    raw_points = posterior.to_raw_points(positions).reshape(*shape, -1)
    convergence = compute_convergence_statistics(raw_points[..., [prior.index for prior in priors]])
    indices = find_unexplored_coordinates(target, sampled, convergence.min_ess)
    names = posterior.coordinate_names[-target.dimension :]
    return SamplingResult(
        chains=replace(draws, points=raw_points, log_density=values.reshape(shape)),
        names=tuple(prior.name for prior in priors),
        convergence=convergence,
        unexplored_names=tuple(dict.fromkeys(names[index] for index in indices)),
    )


def _rank_result(result: SamplingResult) -> tuple[bool, bool, float]:
    has_diverged = result.chains.traces["diverging"].any()
    return not result.unexplored_names, not has_diverged, result.convergence.min_ess


def _is_acceptable(result: SamplingResult, options: SamplerOptions) -> bool:
    """Test whether R-hat, the effective sample size and the tails need no further run.

    The limits are stricter than those of the warnings, but allow for the noise of short chains.
    """
    draw_count, chains = options.draw_count, result.chains
    min_ess = min(0.3, 0.1 + draw_count / 2500) * options.chain_count * draw_count
    # Thinning makes the independence sampler's draws nearly independent, unless it missed a tail.
    if chains.sampler != "independence":
        min_ess = min(min_ess, 1.1 * MIN_ESS) if draw_count >= MIN_ESS else min_ess / 2
    return bool(
        not result.unexplored_names
        and not np.any(chains.traces.get("diverging", False))
        and result.convergence.rhat.max() < 1 + max(0.008, 8 / draw_count)
        and result.convergence.min_ess > min_ess
    )
