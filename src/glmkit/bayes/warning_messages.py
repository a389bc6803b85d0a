"""Warnings about a posterior: results that depend on the priors, and failed diagnostics."""

from collections.abc import Iterator

import numpy as np

from glmkit.array_types import Array, Mask
from glmkit.bayes.convergence import MAX_RHAT, MIN_ESS, compute_ebfmi
from glmkit.bayes.log_posterior import LogPosterior
from glmkit.bayes.mode import PosteriorMode, explain_unbounded_likelihood
from glmkit.bayes.nuts import MAX_TREE_DEPTH
from glmkit.bayes.sampling import SamplingResult
from glmkit.errors import Message, Option, format_list
from glmkit.fitting.estimability import find_infinite_parameters
from glmkit.fitting.fitted_model import FittedModel

MIN_EBFMI = 0.3
MAX_TRUNCATED_FRACTION = 0.05


def format_posterior_warnings(mode: PosteriorMode, result: SamplingResult) -> tuple[str, ...]:
    """Return the warnings about the influence of the priors and about the draws in ``result``."""
    messages = [_format_prior_warning(mode), *_iter_convergence_warnings(result)]
    if result.chains.sampler != "independence":
        messages += _iter_trajectory_warnings(mode.log_posterior, result)
    return tuple(filter(None, messages))


def _format_prior_warning(mode: PosteriorMode) -> str | None:
    """Name the results that the priors determine more than the data do, unless by user choice."""
    ml_model, posterior = mode.ml_model, mode.log_posterior
    if ml_model is None:
        return (
            "The data alone do not identify every parameter (the likelihood has no unique "
            "maximum), so these results depend on the priors. Compare them under other priors."
        )
    entries = posterior.priors.parameter_priors
    if limits := find_infinite_parameters(ml_model):
        names = format_list(entry.name for entry in entries if entry.index in limits)
        return Message(
            t"The magnitude of {names} is set by the priors, not by the data: under maximum "
            t"likelihood, {explain_unbounded_likelihood(ml_model)}. Compare the results under "
            t"other priors."
        )
    # With group-level terms, the single-level standard errors are no measure of the data.
    if posterior.priors.covariance_priors or not all(entry.is_default for entry in entries):
        return None
    ml_estimates = ml_model.parameters
    ml_variances = _compute_raw_variances(ml_model) * np.nan_to_num(ml_model.dispersion, nan=np.inf)
    if len(mode.modes) > 1:
        # The likelihood's maximum need not correspond to the mode with the most mass.
        centers = posterior.to_raw_points(np.array([other.center for other in mode.modes]))
        distances = np.square(centers[:, : len(ml_estimates)] - ml_estimates) / ml_variances
        if np.nansum(distances, 1).argmin() > 0:
            return None
    is_dominated = np.square(mode.model.parameters - ml_estimates) > ml_variances
    is_dominated |= _compute_raw_variances(mode.model) * mode.model.dispersion < ml_variances / 4
    labels = mode.model.specification.coefficients
    if not (dominated := [label.name for label in labels if is_dominated[label.index]]):
        return None
    return (
        f"The default priors outweigh the data for {format_list(dominated)}. Center the variables "
        "in powers or interactions, or specify the priors."
    )


def _compute_raw_variances(model: FittedModel) -> Array:
    """Return the variance of each raw parameter at unit dispersion."""
    solution = model.solution
    return solution.basis.expand_covariance(solution.factorization.compute_inverse()).diagonal()


def _iter_convergence_warnings(result: SamplingResult) -> Iterator[str]:
    """Yield warnings of a high R-hat, a low effective sample size and an unvisited tail."""
    statistics = result.convergence
    if result.chains.sampler != "independence":
        remedy = t"Increase {Option('draws')} and {Option('warmup')}"
    else:
        remedy = t"Increase {Option('draws')}, use {Option('sampler', 'nuts')}"
    remedy += t", or give more informative priors."

    def format_names(mask: Mask) -> str:
        return format_list(dict.fromkeys(result.names[k] for k in np.flatnonzero(mask)), 5)

    if (has_high_rhat := ~(statistics.rhat <= MAX_RHAT)).any():
        yield Message(
            t"The chains have not converged for {format_names(has_high_rhat)}: R-hat is up to "
            t"{statistics.rhat.max():.3f}, and should be below {MAX_RHAT}. {remedy}"
        )
    if statistics.min_ess < MIN_ESS:
        has_low_ess = ~(np.minimum(statistics.ess_bulk, statistics.ess_tail) >= MIN_ESS)
        yield Message(
            t"The effective sample size of {format_names(has_low_ess)} is as low as "
            t"{statistics.min_ess:.0f}, and intervals need {MIN_ESS}. {remedy}"
        )
    if result.unexplored_names:
        yield Message(
            t"The posterior of {format_list(result.unexplored_names)} has a heavy tail that the "
            t"chains did not visit, so intervals may be too narrow. Give priors with lighter "
            t"tails, or increase {Option('draws')}."
        )


def _iter_trajectory_warnings(posterior: LogPosterior, result: SamplingResult) -> Iterator[str]:
    """Yield warnings of divergences, a low E-BFMI and truncated trajectories."""
    traces = result.chains.traces
    if divergence_count := int(traces["diverging"].sum()):
        is_bounded = posterior.basis.family.domain.is_bounded
        note = " That includes steps across the boundary of the parameter space." * is_bounded
        yield Message(
            t"{divergence_count:,} of {traces['diverging'].size:,} transitions diverged, so part "
            t"of the posterior may be missed.{note} Increase {Option('target_accept')} to 0.99, "
            t"or give more informative priors."
        )
    if (min_ebfmi := compute_ebfmi(traces["energy"]).min()) < MIN_EBFMI:
        yield (
            f"The energy statistic (E-BFMI) is {min_ebfmi:.2f}, and should be above {MIN_EBFMI}: "
            "the tails are explored slowly. Give priors with lighter tails."
        )
    if (
        fraction := np.mean(traces.get("tree_depth", 0) >= MAX_TREE_DEPTH)
    ) > MAX_TRUNCATED_FRACTION:
        yield Message(
            t"{fraction:.0%} of the trajectories reached the maximum tree depth of "
            t"{MAX_TREE_DEPTH}. Increase {Option('warmup')}, or give more informative priors."
        )
