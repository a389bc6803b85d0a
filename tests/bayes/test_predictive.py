"""PSIS-LOO, and the posterior and prior predictive distributions."""

import numpy as np
import pytest
from scipy import special, stats

import glmkit as gk
from glmkit.bayes.predictive_moments import draw_predictive_means
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.bayes.psis import compute_psis_loo, smooth_log_weights
from glmkit.execution.threads import limit_blas_threads

from support import load_reference, load_reference_data


@pytest.mark.parametrize("case", load_reference("psis")["cases"], ids=lambda case: case["draws"])
def test_psis_matches_r_loo_package(case):
    z = special.ndtri(np.arange(1, case["draws"] + 1) * (np.sqrt(5) - 1) / 2 % 1)
    log_likelihoods = -np.square(1 + np.outer([0.01, 0.3, 0.7, 1.5, 6], z)) / 2
    with limit_blas_threads():
        elpd, in_sample, pareto_k = compute_psis_loo(log_likelihoods, case["efficiency"])
        log_weights, weight_k = smooth_log_weights(-log_likelihoods, case["efficiency"])
    np.testing.assert_allclose(special.logsumexp(log_weights + log_likelihoods, 1), case["elpd"])
    np.testing.assert_allclose(weight_k, case["pareto_k"], 1e-7)
    np.testing.assert_allclose(elpd, case["elpd"], 1e-9)
    np.testing.assert_allclose(in_sample - elpd, case["p_loo"], 1e-8)
    np.testing.assert_allclose(pareto_k, case["pareto_k"], 1e-7)


def test_degenerate_weights_are_not_smoothed():
    # The same in every draw, tied in the tail, and too far apart for a float.
    log_likelihoods = np.array(
        [np.full(100, -2.0), np.repeat([-1.0, -3.0], 50), -2000.0 * np.arange(100)]
    )
    with limit_blas_threads():
        elpd, _, pareto_k = compute_psis_loo(log_likelihoods, 1.0)
    np.testing.assert_allclose(elpd, np.log(100) - special.logsumexp(-log_likelihoods, 1))
    np.testing.assert_array_equal(pareto_k, [np.nan, np.inf, np.inf])


@pytest.mark.parametrize(("family", "mean"), [("poisson", 0.01), ("poisson", 9), ("binomial", 6)])
def test_predictive_mean_has_distribution_of_total(family, mean):
    row_count, draw_count = 300, 4000
    data = {
        "y": np.resize([0, 1, 5], row_count),
        "x": np.arange(row_count),
        "n": np.full(row_count, 20),
    }
    if family == "poisson":
        distribution, eta, options = stats.poisson(row_count * mean), np.log(mean), {}
    else:
        distribution, eta = stats.binom(20 * row_count, mean / 20), special.logit(mean / 20)
        options = {"trials": "n"}
    model = gk.glm("y ~ x", data, family, **options).model
    with limit_blas_threads():
        totals = row_count * draw_predictive_means(
            model, ParameterDraws(np.tile([eta, 0.0], (draw_count, 1)), np.ones(draw_count))
        )
    quantiles = np.unique(distribution.ppf(np.linspace(0.01, 0.99, 50))) + 0.5
    np.testing.assert_allclose(
        (totals < quantiles[:, None]).mean(1), distribution.cdf(quantiles), atol=0.03
    )
    assert totals.min() >= 0


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
@pytest.mark.parametrize("family", ["poisson", "negbin", "tweedie", "hurdle_negbin"])
def test_prior_predictive_supports_very_large_means(family):
    fit = gk.bayes_glm(
        "clumped ~ z", load_reference_data("bayes"), family, priors="normal(0, 40)", seed=1
    )
    outcomes = fit.prior_predictive(200, seed=1)
    assert outcomes.min() == 0
    assert outcomes.max() > 1e19
