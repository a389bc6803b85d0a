"""Self-rated health in NHANES II: effects in a Bayesian ordinal model with an effect by stratum."""

import numpy as np
import pandas as pd
import pytest
from numpy.polynomial.hermite_e import hermegauss
from scipy import special

import glmkit as gk

FORMULA = "health ~ female + black + age + (1 | stratid)"
PREDICTORS = ["female", "black", "age"]


@pytest.fixture(scope="module")
def people(case_data):
    return pd.read_csv(case_data / "nhanes2.csv").dropna(subset="health")


@pytest.fixture(scope="module")
def post(people):
    return gk.bayes_glm(FORMULA, people, "ordinal", priors=gk.Normal(0, 1), seed=1)


@pytest.fixture(scope="module")
def fit(people):
    return gk.glm(FORMULA, people, "ordinal")


def compute_effects(people, coefficients, shifts, weights):
    """Compute one draw's effects, for a mixture of ``shifts`` that broadcast to (nodes, rows)."""
    slopes, thresholds = coefficients[:3], coefficients[3:, None, None]

    def compute_cdf(**columns):
        eta = people[PREDICTORS].assign(**columns).to_numpy() @ slopes
        return special.expit(thresholds - eta - shifts)

    changes = [compute_cdf(**{name: 1}) - compute_cdf(**{name: 0}) for name in PREDICTORS[:2]]
    changes.append(-slopes[2] * (cdf := compute_cdf()) * (1 - cdf))
    return np.diff(np.array(changes).mean(-1) @ weights, prepend=0, append=0).ravel()


@pytest.mark.parametrize("choice", ["marginal", "conditional"])
def test_effects_by_category_match_draws_and_likelihood_fit(people, post, fit, choice):
    actual = post.effects(random_effects=choice)
    assert actual.draws.shape == (4, 1000, 15)
    assert actual["outcome"].tolist() == [1, 2, 3, 4, 5] * 3

    group_effects = post.random_effects()
    levels = pd.Index(group_effects["level"].astype(int)).get_indexer(people["stratid"])
    nodes, weights = hermegauss(10)
    for index in [(0, 0), (2, 517), (3, 999)]:
        mixture = group_effects.draws[index][None, levels], np.ones(1)
        if choice == "marginal":
            sd = post.variance_components().draws[index]
            mixture = sd * nodes[:, None], weights / weights.sum()
        expected = compute_effects(people, post.coefficients().draws[index], *mixture)
        np.testing.assert_allclose(actual.draws[index], expected, rtol=1e-6)

    expected = fit.effects(random_effects=choice)
    differences = (actual["estimate"] - expected["estimate"]) / expected["std_error"]
    assert np.abs(differences).max() < 0.25
    np.testing.assert_allclose(actual["std_error"], expected["std_error"], rtol=0.1)
