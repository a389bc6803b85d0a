"""The check of a posterior's sampler."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.convergence import (
    MAX_RHAT,
    MIN_ESS,
    compute_convergence_statistics,
    find_slowest_variables,
)
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.checks.check_result import NOTE, OK, PROBLEM, CheckResult
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.posterior import Posterior
from glmkit.inference.variance_components import ComponentEstimand, list_variance_components


def check_sampler(
    posterior: Posterior, model: FittedModel, recommendations: RecommendationBuilder
) -> Iterator[CheckResult]:
    """Check R-hat, the effective sample size and divergences, and report other warnings."""
    draws = posterior.to_chains(np.column_stack(list(_iter_monitored_draws(posterior, model))))
    statistics = compute_convergence_statistics(draws[..., np.ptp(draws, axis=(0, 1)) > 0])
    max_rhat, min_ess = float(statistics.rhat.max()), statistics.min_ess
    divergence_count = int(np.sum(posterior.traces.get("diverging", 0)))
    text = (
        f"The largest R-hat is {max_rhat:.3f}, and the smallest effective sample size is "
        f"{min_ess:,.0f}."
    )
    if "diverging" in posterior.traces:
        text += f" The number of divergent transitions is {divergence_count:,}."
    result = CheckResult("sampler", OK, text, measure="largest R-hat", statistic=max_rhat)
    warning_text = " ".join(posterior.warning_messages)
    if divergence_count or not (max_rhat <= MAX_RHAT and min_ess >= MIN_ESS):
        arguments = dict(recommendations.arguments)
        if divergence_count:
            arguments["target_accept"] = "0.99"
        else:
            arguments["draws"] = str(max(4 * draws.shape[1], 1000))
        if divergence_count or posterior.sampler == "independence":
            arguments["sampler"] = '"nuts"'
        remedy = replace(recommendations, arguments=arguments).format_call()
        yield replace(result, verdict=PROBLEM, text=warning_text or text, remedy=remedy)
    else:
        yield result
        if warning_text:
            yield CheckResult("posterior", NOTE, warning_text)


def _iter_monitored_draws(posterior: Posterior, model: FittedModel) -> Iterator[Array]:
    """Yield the parameters, the variance components and each factor's slowest effect."""
    specification = model.specification
    yield posterior.points[:, : specification.parameter_layout.slices[-1].stop]
    if model.mixed is None:
        yield posterior.dispersion
        return
    components = ComponentEstimand(specification, list_variance_components(specification))
    yield from (components.evaluate(posterior.points), posterior.dispersion)
    for effects in ParameterDraws.from_posterior(model, posterior).group_effects:
        chains = effects.reshape(
            -1, posterior.chain_count, effects.shape[-1] // posterior.chain_count
        )
        yield chains[find_slowest_variables(chains, 1)].ravel()
