"""Fitting by sampling the posterior."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from glmkit.api.arguments import RowArguments
from glmkit.api.bayes_fit import BayesFit
from glmkit.api.model_request import read_model_request
from glmkit.bayes.prior_assignment import PriorArgument
from glmkit.bayes.sampling import SAMPLERS, SamplerOptions
from glmkit.checks import simulation
from glmkit.data.columns import Level
from glmkit.errors import (
    Option,
    RequestError,
    Usage,
    validate_choice,
    validate_count,
    validate_flag,
    warn,
)
from glmkit.execution.threads import limit_blas_threads
from glmkit.families import Family, Link, resolve_family
from glmkit.inference.posterior_fit import fit_posterior
from glmkit.inference.prior_fit import fit_priors
from glmkit.io.provenance import track_provenance
from glmkit.io.reader import open_table
from glmkit.model.weights import validate_count_weights
from glmkit.report.summary import format_fit_warnings


@track_provenance
def bayes_glm(
    formula: str,
    data: Any,
    family: str | Family = "gaussian",
    link: str | Link | None = None,
    *,
    priors: PriorArgument = None,
    prior_only: bool = False,
    chains: int = 4,
    draws: int = 1000,
    seed: int | None = None,
    sampler: str = "auto",
    warmup: int = 300,
    target_accept: float = 0.8,
    progress: bool = True,
    subset: Any = None,
    weights: Any = None,
    frequency: Any = None,
    survey: None = None,
    trials: Any = None,
    offset: Any = None,
    exposure: Any = None,
    order: Sequence[Level] | None = None,
    vcov: str = "model",
    cluster: None = None,
    method: str = "ml",
    keep: str | Sequence[str] = (),
) -> BayesFit:
    """Fit a generalized linear model by drawing from its posterior.

    The formula, with any group-level terms, and the arguments that are not listed here are those of
    `glm`. ``survey``, ``vcov``, ``cluster`` and ``method`` have no meaning for a posterior, and
    must keep their defaults.

    Parameters
    ----------
    priors
        One prior for all the slopes, or a dict keyed by "slopes", "Intercept", "thresholds", a
        term, a coefficient, or a parameter such as "sigma" or "theta". Group-level terms add keys
        such as "sd", "sd(g)", "sd(x | g)", "cor" and "cor(g)". A prior is an object such as
        ``gk.Normal(0, 1)``, or text such as "normal(0, 1)". "flat" alone covers the intercept too.
        The defaults are weak, and scaled to the data.
    prior_only
        Whether to make independent draws from the priors, without the likelihood. The outcomes then
        determine only the scales of the default priors.
    chains, draws
        The number of chains, and the number of draws to retain from each.
    seed
        The same seed gives the same draws, on any number of threads.
    sampler
        "auto" tries independence Metropolis-Hastings, Hamiltonian Monte Carlo and NUTS in turn,
        until the diagnostics pass. "independence", "hmc" and "nuts" force that sampler.
    warmup, target_accept
        For HMC and NUTS, the most adaptation steps in a chain, and the target acceptance rate.
    progress
        Whether a long run shows a progress bar.

    Examples
    --------
    >>> post = gk.bayes_glm("vote ~ age + ideology", gk.example("election"), "binomial", seed=1)
    >>> post.effects("ideology")["prob_direction"]
    array([1.])
    """
    validate_choice("sampler", sampler, SAMPLERS)
    validate_flag("prior_only", prior_only)
    if not isinstance(target_accept, float | np.floating) or not 0 < target_accept < 1:
        raise RequestError(t"{Option('target_accept', target_accept)} must be between 0 and 1.")
    options = SamplerOptions(
        sampler=sampler,
        chain_count=validate_count("chains", chains),
        draw_count=validate_count("draws", draws, 10),
        warmup_count=validate_count("warmup", warmup, 20),
        target_accept=float(target_accept),
        entropy=simulation.generate_entropy(seed),
        should_show_progress=progress,
    )
    resolved_family = resolve_family(family, link)
    if not resolved_family.has_likelihood:
        raise resolved_family.build_unsupported_error("likelihood, and no posterior")
    if survey is not None:
        raise RequestError(
            t"A survey design has no likelihood, so it has no posterior.\n"
            t"Use {Usage('gk.glm(..., survey=...)', 'a fit without --bayes')}, or put the design's "
            t"variables in the formula."
        )
    if cluster is not None or not (isinstance(vcov, str) and vcov == "model"):
        raise RequestError(
            t"A posterior's uncertainty comes from its draws, so it takes no {Option('vcov')} or "
            t"{Option('cluster')}.\nUse {Usage('gk.glm', 'a fit without --bayes')} for robust "
            t"standard errors, or give the clusters a term such as (1 | g)."
        )
    if method != "ml":
        raise RequestError(
            t"A posterior has priors instead of a penalty, so omit {Option('method')}."
        )
    with limit_blas_threads():
        request = read_model_request(
            formula,
            RowArguments(open_table(data)),
            resolved_family,
            weights=weights,
            frequency=frequency,
            trials=trials,
            offset=offset,
            exposure=exposure,
            order=order,
            subset=subset,
            keep=keep,
        )
        model_data = request.build_model_data()
        validate_count_weights(model_data.specification.family)
        fit_model = fit_priors if prior_only else fit_posterior
        model, posterior = fit_model(model_data, priors, options)
    for message in (*format_fit_warnings(posterior.reasons), *posterior.warning_messages):
        warn(message)
    return BayesFit(model, posterior, request.notes, time_columns=request.time_columns)
