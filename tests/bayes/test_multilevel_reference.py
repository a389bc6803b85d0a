"""Multilevel posteriors against long runs of rstanarm and NumPyro, and against quadrature.

The mean, the variance and each quantile of a quantity are compared through the mean of a function
of its draws: the identity, the squared deviation, and an indicator. Any warning fails a test.
"""

from itertools import combinations

import numpy as np
import pytest
from scipy import optimize, special, stats

import glmkit as gk
from glmkit.bayes.convergence import compute_monte_carlo_error

from support import load_reference

CASES = load_reference("posterior_rstanarm") | load_reference("posterior_numpyro")
QUICK_CASES = ("gaussian_five_groups", "binomial_crossed", "gamma_two_effects", "poisson_nested")
PROBABILITIES = (0.025, 0.5, 0.975)
TAIL_PROBABILITIES = (0.001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.999)
# In joint Monte Carlo errors. A normal error exceeds it once in 150,000 comparisons, and all these
# tests make about 3,000.
MAX_Z_SCORE = 4.5
# Without this, a sampler that mixes badly would pass by its large Monte Carlo error.
MIN_EFFECTIVE_SAMPLE_SIZE = 400

# Rubin, Estimation in parallel randomized experiments, 1981.
SCHOOL_ESTIMATES = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def collect_draws(fit):
    """Return the draws of every parameter and effect as (chains, draws), named as in the JSON."""
    posterior, conditional, draws = fit.uncertainty, fit.model.mixed.conditional, fit.draws
    for factor_index, factor in enumerate(conditional.structure.factors):
        group, names = factor.grouping.label, [effect.name for effect in factor.effects]
        root = factor.build_root(posterior.points)
        sds = np.linalg.norm(root, axis=2)
        effects = conditional.get_factor_values(posterior.group_effects, factor_index)
        for i, name in enumerate(names):
            draws[f"sd({name} | {group})"] = sds[:, i]
            for level, values in enumerate(effects[i]):
                draws[f"effect({name} | {group})[{level}]"] = values
        for i, j in combinations(range(len(names)), 2):
            correlations = np.vecdot(root[:, i], root[:, j]) / (sds[:, i] * sds[:, j])
            draws[f"cor({names[i]}, {names[j]} | {group})"] = correlations
    return {name: values.reshape(posterior.chain_count, -1) for name, values in draws.items()}


def compute_z_scores(draws, summary):
    """Return each statistic's difference from ``summary``, in joint Monte Carlo errors."""
    probabilities = summary.get("probabilities", PROBABILITIES)
    indicators = [draws < quantile for quantile in summary["quantiles"]]
    values = np.stack([draws, np.square(draws - summary["mean"]), *indicators], -1)
    sds = values.std((0, 1))
    assert sds.all(), f"No draw is beyond one of the quantiles {summary['quantiles']}."
    errors = compute_monte_carlo_error(values)
    assert np.square(sds / errors)[0] > MIN_EFFECTIVE_SAMPLE_SIZE
    # A sample that has few points in a tail understates the sd of a skewed function.
    errors *= np.maximum(summary["function_sds"] / sds, 1)
    differences = values.mean((0, 1)) - [summary["mean"], summary["sd"] ** 2, *probabilities]
    z_scores = differences / np.hypot(errors, summary["function_errors"])
    return dict(zip(["mean", "variance", *probabilities], z_scores, strict=True))


def find_discrepancies(draws, summaries):
    return {
        (name, statistic): z_score
        for name, summary in summaries.items()
        for statistic, z_score in compute_z_scores(draws[name], summary).items()
        if not abs(z_score) < MAX_Z_SCORE
    }


def fit_case(name, **options):
    case = CASES[name]
    arguments = (case[key] for key in ("formula", "data", "family", "link"))
    return gk.bayes_glm(*arguments, **{"priors": case["priors"], "seed": 1} | options)


def mark_slow_unless(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("name", CASES)
def test_reference_run_converged(name):
    assert CASES[name]["divergence_count"] == 0
    assert CASES[name]["max_rhat"] < 1.005


@pytest.mark.parametrize(
    ("name", "sampler"),
    [
        mark_slow_unless(name in QUICK_CASES and sampler == "auto", name, sampler)
        for sampler in ("auto", "nuts")
        for name in CASES
    ],
)
def test_posterior_matches_reference(name, sampler):
    draws = collect_draws(fit_case(name, sampler=sampler))
    assert find_discrepancies(draws, CASES[name]["summaries"]) == {}


def test_comparison_detects_a_different_prior():
    case = CASES["gaussian_five_groups"]
    fit = fit_case("gaussian_five_groups", priors=case["priors"] | {"sd": "student_t(3, 0, 1)"})
    assert ("sd(Intercept | g)", "mean") in find_discrepancies(
        collect_draws(fit), case["summaries"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_default_settings_give_no_warning_or_divergence(name):
    fit = fit_case(name, priors=None, seed=2)
    assert not np.any(fit.uncertainty.traces.get("diverging", False))
    assert fit.uncertainty.warning_messages == ()


def summarize_quadrature(mean, variance, fourth_moment, compute_cdf, probabilities):
    """Return an exact summary in the layout of the JSON, from central moments and the CDF."""
    function_variances = [variance, fourth_moment - variance**2]
    return {
        "mean": mean,
        "sd": np.sqrt(variance),
        "probabilities": probabilities,
        "quantiles": [
            optimize.brentq(lambda q, p=p: compute_cdf(q) - p, -200, 200) for p in probabilities
        ],
        "function_sds": np.sqrt(function_variances + [p * (1 - p) for p in probabilities]),
        "function_errors": 0.0,
    }


def summarize_histogram(masses, edges, probabilities=PROBABILITIES):
    centers = (edges[1:] + edges[:-1]) / 2
    deviations = centers - masses @ centers
    return summarize_quadrature(
        masses @ centers,
        masses @ deviations**2,
        masses @ deviations**4,
        lambda value: np.interp(value, edges, np.append(0, masses.cumsum())),
        probabilities,
    )


def summarize_normal_mixture(masses, means, variances):
    mean = masses @ means
    squares = np.square(means - mean)
    return summarize_quadrature(
        mean,
        masses @ (squares + variances),
        masses @ (squares**2 + 6 * squares * variances + 3 * variances**2),
        lambda value: masses @ stats.norm.cdf(value, means, np.sqrt(variances)),
        PROBABILITIES,
    )


def integrate_eight_schools(intercept_scale, sd_prior):
    """Integrate over the schools' sd by the midpoint rule. Given it, the posterior is normal."""
    edges = np.linspace(0, 200, 4001)
    sds = (edges[1:] + edges[:-1]) / 2
    precisions = 1 / (np.square(sds[:, None]) + np.square(SCHOOL_ERRORS))
    intercept_variances = 1 / (precisions.sum(1) + intercept_scale**-2)
    intercept_means = intercept_variances * (precisions @ SCHOOL_ESTIMATES)
    sum_of_squares = precisions @ SCHOOL_ESTIMATES**2 - intercept_means**2 / intercept_variances
    masses = np.sqrt(intercept_variances * precisions.prod(1)) * np.exp(-sum_of_squares / 2)
    masses *= sd_prior.pdf(sds)
    masses /= masses.sum()
    summaries = {
        "Intercept": summarize_normal_mixture(masses, intercept_means, intercept_variances),
        "sd(Intercept | school)": summarize_histogram(masses, edges),
    }
    for level, (estimate, error) in enumerate(zip(SCHOOL_ESTIMATES, SCHOOL_ERRORS)):
        weights = sds**2 * precisions[:, level]
        means, variances = weights * (estimate - intercept_means), weights * error**2
        summaries[f"effect(Intercept | school)[{level}]"] = summarize_normal_mixture(
            masses, means, variances + weights**2 * intercept_variances
        )
        summaries[f"mean[{level}]"] = summarize_normal_mixture(
            masses, means + intercept_means, variances + (1 - weights) ** 2 * intercept_variances
        )
    return summaries


@pytest.mark.parametrize(
    "sampler", [mark_slow_unless(name == "auto", name) for name in ("auto", "hmc", "nuts")]
)
def test_eight_schools_matches_quadrature(sampler):
    fit = gk.bayes_glm(
        "estimate ~ 1 + (1 | school)",
        {"estimate": SCHOOL_ESTIMATES, "school": np.arange(8)},
        weights=SCHOOL_ERRORS**-2,
        # This holds sigma at 1, so that the weights are the known precisions.
        priors={"Intercept": "normal(0, 5)", "sd": "cauchy(0, 5)", "sigma": "lognormal(0, 0.001)"},
        sampler=sampler,
        seed=1,
    )
    draws = collect_draws(fit)
    for level in range(8):
        draws[f"mean[{level}]"] = draws["Intercept"] + draws[f"effect(Intercept | school)[{level}]"]
    assert find_discrepancies(draws, integrate_eight_schools(5, stats.halfcauchy(scale=5))) == {}


def integrate_binomial_groups(successes, trial_count, intercept_prior, sd_prior, probabilities):
    """Integrate a logit model with a random intercept over a grid of the intercept and log(sd).

    Each group's likelihood is a step function of its linear predictor, so its integral against a
    normal density is a sum of normal probabilities.
    """
    edges, log_sd_edges = np.linspace(-15, 15, 601), np.linspace(-14, 7, 421)
    centers, sds = (edges[1:] + edges[:-1]) / 2, np.exp((log_sd_edges[1:] + log_sd_edges[:-1]) / 2)
    distinct_successes, group_counts = np.unique(successes, return_counts=True)
    likelihoods = stats.binom.pmf(distinct_successes, trial_count, special.expit(centers)[:, None])
    distances, step_indices = np.unique(
        np.round(centers[:, None] - edges[1:-1], 6), return_inverse=True
    )
    steps, masses = np.diff(likelihoods, axis=0), np.empty((len(sds), len(centers)))
    for index, sd in enumerate(sds):
        marginals = likelihoods[0] + special.ndtr(distances / sd)[step_indices] @ steps
        masses[index] = (marginals**group_counts).prod(1) * sd * sd_prior.pdf(sd)
    masses *= intercept_prior.pdf(centers)
    masses /= masses.sum()
    return {
        "Intercept": summarize_histogram(masses.sum(0), edges, probabilities),
        "log(sd)": summarize_histogram(masses.sum(1), log_sd_edges, probabilities),
    }


def find_binomial_discrepancies(successes, trial_count, probabilities, **options):
    data = {"y": successes, "trials": [trial_count] * len(successes), "g": range(len(successes))}
    fit = gk.bayes_glm(
        "y ~ 1 + (1 | g)",
        data,
        "binomial",
        trials="trials",
        priors={"Intercept": "normal(0, 2.5)", "sd": "student_t(3, 0, 2.5)"},
        seed=1,
        **options,
    )
    draws = collect_draws(fit)
    draws["log(sd)"] = np.log(draws["sd(Intercept | g)"])
    priors = stats.norm(0, 2.5), stats.t(3, 0, 2.5)
    expected = integrate_binomial_groups(successes, trial_count, *priors, probabilities)
    return find_discrepancies(draws, expected)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["auto", "hmc"])
@pytest.mark.parametrize(
    ("successes", "trial_count"),
    [
        pytest.param([0, 1, 3, 8, 10], 10, id="five_groups"),
        pytest.param([24, 26, 25, 23, 27], 50, id="small_sd"),
        pytest.param([0] * 6 + [1] * 3 + [2] * 6, 2, id="pairs"),
    ],
)
def test_tails_match_quadrature(successes, trial_count, sampler):
    options = {"sampler": sampler, "draws": 5000}
    assert find_binomial_discrepancies(successes, trial_count, TAIL_PROBABILITIES, **options) == {}


@pytest.mark.slow
def test_separated_groups_warn_and_match_quadrature_in_the_bulk():
    # The sampler visits the top 1% of this sd too rarely: see docs/validation.md.
    with pytest.warns(gk.GlmWarning, match="prior"):
        discrepancies = find_binomial_discrepancies([0, 0, 0, 8, 8], 8, (0.025, 0.1, 0.5, 0.9))
    assert discrepancies == {}
