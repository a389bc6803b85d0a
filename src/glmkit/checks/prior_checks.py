"""The check for priors that conflict with the data, or that determine the posterior."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import optimize, special

from glmkit.array_types import Array
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.bayes.prior_density import compute_log_priors, iter_prior_quantities
from glmkit.bayes.prior_slots import ParameterPrior
from glmkit.bayes.sensitivity import SENSITIVITY_THRESHOLD, PowerScaling, sum_log_likelihoods
from glmkit.checks.check_result import NOTE, PROBLEM, CheckResult
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.errors import GlmError, format_list
from glmkit.fitting.estimability import find_infinite_parameters
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.maximum_likelihood import MAXIMUM_LIKELIHOOD
from glmkit.inference.posterior import Posterior
from glmkit.mixed.estimator import MixedLikelihood
from glmkit.model.block import ModelBlock
from glmkit.model.model_data import ModelData
from glmkit.model.parameter_layout import apply_weights
from glmkit.optimize.newton import NewtonOptions, maximize_objective

# The significance level of the likelihood-ratio test of all parameters together.
JOINT_SIGNIFICANCE_LEVEL = 0.005
# A prior is reported if it supplies more than this fraction of a parameter's posterior precision,
# or moves its estimate by more than this many standard errors.
MAX_PRIOR_PRECISION_FRACTION = 0.75
MAX_STANDARDIZED_SHIFT = 1.0
_PRIOR_SAMPLE_SIZE = 20_000


def check_priors(posterior: Posterior, model: FittedModel, level: float) -> Iterator[CheckResult]:
    """Yield at most one result: a problem if the data reject a prior, a note if one matters.

    ``model`` is at the posterior means.
    """
    # The default priors are scaled to the data, and the fit warns when they dominate.
    priors = [prior for prior in posterior.priors.parameter_priors if not prior.is_default]
    checks = [partial(_check_sensitivity, posterior, model, level)]
    if priors and model.mixed is None:
        checks.insert(0, partial(_check_posterior_mean, model))
    if priors:
        checks.insert(0, partial(_check_parameters, posterior, model, priors, level))
    results = []
    for result in filter(None, (check() for check in checks)):
        if result.verdict == PROBLEM:
            results = [result]
            break
        results.append(result)
    blocks = posterior.priors.covariance_priors
    entries = (x for block in blocks for x in (*block.sd_priors, block.correlation_prior) if x)
    has_user_priors = bool(priors) or not all(entry.is_default for entry in entries)
    remedy = RecommendationBuilder(model).format_posterior() if has_user_priors else None
    yield from (replace(result, remedy=remedy) for result in results[:1])


def _check_sensitivity(
    posterior: Posterior, model: FittedModel, level: float
) -> CheckResult | None:
    """Report the parameters that are sensitive to power scaling of the priors.

    Sensitivity to the likelihood too only suggests a conflict, and is common under suitable priors.
    So it is a problem only if the posterior is also in the tail of a given prior that it is
    sensitive to. Under true priors, a draw's tail probability is uniform.
    """
    arguments = model.specification, posterior.priors, posterior.points, posterior.dispersion
    log_priors = compute_log_priors(*arguments)
    quantities = [item for item in iter_prior_quantities(*arguments) if item[1].ndim == 1]
    draws = np.column_stack([values for _, values in quantities])
    sensitivities = _compute_sensitivities(np.sum(list(log_priors.values()), 0), draws)
    indices = np.flatnonzero(sensitivities >= SENSITIVITY_THRESHOLD)
    if not len(indices):
        return None
    indices = indices[np.argsort(-sensitivities[indices], kind="stable")]
    log_likelihoods = sum_log_likelihoods(model, ParameterDraws.from_posterior(model, posterior))
    likelihood_sensitivities = _compute_sensitivities(log_likelihoods, draws[:, indices])
    conflicting = indices[likelihood_sensitivities >= SENSITIVITY_THRESHOLD]
    names = [entry.name for entry, _ in quantities]
    text = f"The posterior of {format_list(names[k] for k in indices)} is sensitive to the priors. "
    if len(conflicting):
        text += f"They may conflict with the data for {format_list(names[k] for k in conflicting)}."
    else:
        text += "The data have little information about that."
    result = CheckResult(
        "priors",
        NOTE,
        f"{text} See sensitivity().",
        measure="prior sensitivity",
        statistic=float(sensitivities[indices[0]]),
        term=names[indices[0]],
    )
    user_prior_count = sum(not entry.is_default for entry, _ in quantities)
    for index in conflicting.tolist():
        (entry, values), median = quantities[index], float(np.median(draws[:, index]))
        if entry.is_default or not entry.prior.is_proper:
            continue
        p_value = min(_compute_prior_p_value(entry, median) * user_prior_count, 1.0)
        sensitivity = float(_compute_sensitivities(log_priors[entry.name], values[:, None])[0])
        if p_value < 1 - level and sensitivity >= SENSITIVITY_THRESHOLD:
            text = (
                f"The data move {entry.name} to {median:.3g}, in the tail of its prior "
                f"{entry.prior:.3g}, which constrains it. Compare the prior's scale with the units "
                "of the variables."
            )
            result = replace(result, statistic=sensitivity, p_value=p_value, term=entry.name)
            return replace(result, verdict=PROBLEM, text=text)
    return result


def _compute_sensitivities(log_densities: Array, draws: Array) -> Array:
    return PowerScaling.from_log_densities(log_densities).compute_sensitivities(draws)


def _compute_prior_p_value(entry: ParameterPrior, value: float) -> float:
    """Estimate the two-sided tail probability of ``value`` from a seeded sample of the prior."""
    sample = entry.prior.random(np.random.default_rng(0), _PRIOR_SAMPLE_SIZE)
    sample = sample[sample > 0] if entry.is_log_scale else sample
    tail_count = min(np.count_nonzero(sample < value), np.count_nonzero(sample > value))
    return 2 * (int(tail_count) + 1) / (len(sample) + 1)


def _check_posterior_mean(model: FittedModel) -> CheckResult | None:
    """Test the mean by a likelihood ratio, which needs no finite maximum of the likelihood."""
    point, likelihood = model.solution.point, model.likelihood
    options = NewtonOptions(early_stop_decrement=0.01, max_infeasible_steps=2)
    optimum = maximize_objective(likelihood, point, model.solution.parameter_scales, options)
    deviance = float(2 * (optimum.value - likelihood(point, 1).value) / model.dispersion)
    p_value = float(special.chdtrc(len(point), deviance))
    if not p_value < JOINT_SIGNIFICANCE_LEVEL:
        return None
    text = (
        "The priors move the estimates far from the maximum likelihood estimates. That can "
        "trigger the other checks: compare a fit without these priors."
    )
    return CheckResult(
        "priors",
        PROBLEM,
        text,
        measure=f"deviance, {len(point)} df",
        statistic=deviance,
        p_value=p_value,
    )


def _check_parameters(
    posterior: Posterior, model: FittedModel, priors: list[ParameterPrior], level: float
) -> CheckResult | None:
    """Compare each parameter's posterior mean with its maximum likelihood estimate.

    Under a normal prior and likelihood, the difference has the variance of the estimate minus
    that of the posterior, and its test is the prior predictive test.
    """
    if model.df_residual <= 0:
        return None
    estimator = MAXIMUM_LIKELIHOOD if model.mixed is None else MixedLikelihood()
    try:
        ml_model = estimator.fit(
            ModelData(
                specification=model.specification, row_counts=model.row_counts, rows=model.rows
            )
        )
    except GlmError:
        # The priors can identify a model that the likelihood alone does not.
        return None
    draws, estimates, variances = _compute_estimates(posterior, ml_model, priors)
    if model.mixed is not None:
        # With few groups, the standard errors omit the uncertainty of the variance components.
        variances = np.maximum(variances, draws.var(0))
    precision_fractions = 1 - draws.var(0) / variances
    shifts = np.abs(draws.mean(0) - estimates) / np.sqrt(variances)
    is_shifted = shifts > MAX_STANDARDIZED_SHIFT
    indices = np.flatnonzero(is_shifted | (precision_fractions > MAX_PRIOR_PRECISION_FRACTION))
    if not len(indices):
        return None
    # The lower bound covers priors that move an estimate without reducing its variance.
    z = shifts / np.sqrt(np.maximum(precision_fractions, MAX_PRIOR_PRECISION_FRACTION))
    indices = indices[np.argsort(-z[indices], kind="stable")]
    index, prior = indices[0], priors[indices[0]]
    p_value = min(1.0, float(2 * special.ndtr(-z[index])) * len(priors))
    name = prior.name
    if prior.is_log_scale:
        name = f"log({name})"
    elif prior.is_centered:
        name = f"{name}, at the predictors' means,"
    text = (
        f"The data alone estimate {name} as {estimates[index]:.3g} with a standard error of "
        f"{np.sqrt(variances[index]):.3g}. Under the prior {prior.prior:.3g}, it is "
        f"{draws[:, index].mean():.3g} with a standard deviation of {draws[:, index].std():.3g}. "
        f"The priors dominate the likelihood for {format_list(priors[k].name for k in indices)}: "
        "compare their scales with the units of the variables."
    )
    return CheckResult(
        "priors",
        PROBLEM if p_value < 1 - level else NOTE,
        text,
        measure="shift / standard error",
        statistic=float(shifts[index]),
        p_value=p_value,
        term=prior.name,
    )


def _compute_estimates(
    posterior: Posterior, ml_model: FittedModel, priors: list[ParameterPrior]
) -> tuple[Array, Array, Array]:
    """Return the draws, estimates and sampling variances of the quantities with ``priors``.

    A variance is NaN where the likelihood has no finite, unique maximum.
    """
    specification, solution = ml_model.specification, ml_model.solution
    sigma_index = specification.parameter_layout.slices[-1].stop

    def select_parameters(points: Array) -> Array:
        """Center the intercepts as their priors do. Only a mixed model has log(sigma)."""
        centered = points + posterior.priors.compute_centering_shifts(specification, points)
        centered[:, sigma_index:] /= 2
        return np.pad(centered, [(0, 0), (0, 1)])[:, [prior.index for prior in priors]]

    jacobian = select_parameters(solution.basis.expand_parameters(np.eye(len(solution.point))))
    variances = solution.factorization.compute_quadratic_forms(jacobian.T) * ml_model.dispersion
    draws, estimates = select_parameters(posterior.points), solution.point @ jacobian
    infinite_indices = find_infinite_parameters(ml_model)
    for column, prior in enumerate(priors):
        if prior.index == sigma_index and ml_model.mixed is None:
            draws[:, column] = np.log(posterior.dispersion) / 2
            estimates[column] = _estimate_log_sigma(ml_model)
            variances[column] = 1 / (2 * ml_model.df_residual)
        elif prior.index in infinite_indices or (prior.is_centered and infinite_indices):
            variances[column] = np.nan
    return draws, estimates, np.where(variances > 0, variances, np.nan)


def _estimate_log_sigma(model: FittedModel) -> float:
    """Maximize the likelihood in log(sigma), and correct for the residual degrees of freedom."""
    likelihood, point = model.likelihood, model.solution.point

    def compute_loss(log_sigma: float) -> float:
        def sum_block(block: ModelBlock) -> float:
            parameters, observed = likelihood.compute_row_parameters(block, point), block.observed
            density = model.family.log_density(observed, parameters, np.exp(2 * log_sigma))
            return float(apply_weights(density, observed.frequency, len(block)).sum())

        return -likelihood.rows.sum(sum_block)

    initial_value = np.log(model.dispersion) / 2
    bounds = initial_value - 3, initial_value + 3
    log_sigma = optimize.minimize_scalar(compute_loss, bounds=bounds).x
    return float(log_sigma + np.log(model.row_counts.observation_count / model.df_residual) / 2)
