"""Normal linear models with many coefficients, against quadrature of the dense marginal."""

import warnings

import numpy as np
import pytest
from scipy import stats

import glmkit as gk


@pytest.mark.parametrize(
    ("row_count", "sampler"), [(60, "auto"), (22, "auto"), (12, "auto"), (60, "hmc")]
)
def test_posterior_matches_quadrature(row_count, sampler):
    generator, count = np.random.default_rng(row_count), 20
    design, weights = generator.normal(size=(row_count, count)), generator.uniform(1, 3, row_count)
    y = design @ generator.normal(0.2, 0.3, count) + generator.normal(size=row_count) / weights**0.5
    data = {f"x{k}": column for k, column in enumerate(design.T)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The data alone do not identify")
        fit = gk.bayes_glm(
            "y ~ 0 + " + " + ".join(data),
            data | {"y": y},
            weights=weights,
            priors={"slopes": "normal(0.2, 0.3)", "sigma": "exponential(1)"},
            sampler=sampler,
            seed=1,
        )
    sigmas, log_masses, moments = np.linspace(0.002, 5, 400), [], []
    for sigma in sigmas:
        covariance = 0.09 * design @ design.T + np.diag(sigma**2 / weights)
        residuals = y - 0.2 * design.sum(1)
        log_masses.append(stats.multivariate_normal.logpdf(residuals, cov=covariance) - sigma)
        gains = np.linalg.solve(covariance, 0.09 * design[:, 0])
        mean, variance = 0.2 + gains @ residuals, 0.09 * (1 - gains @ design[:, 0])
        moments.append([sigma, mean, sigma**2, mean**2 + variance])
    masses = np.exp(np.array(log_masses) - max(log_masses))
    means, squares = np.average(moments, 0, masses).reshape(2, 2)
    deviations, draws = np.sqrt(squares - means**2), [fit.draws["sigma"], fit.draws["x0"]]
    # These are four Monte Carlo errors of 2,000 effective draws.
    np.testing.assert_allclose((np.mean(draws, (1, 2)) - means) / deviations, 0, atol=0.09)
    np.testing.assert_allclose(np.std(draws, (1, 2)), deviations, 0.07)
