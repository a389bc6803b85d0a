"""Variance components, random effects and ICCs of multilevel posteriors, against their draws."""

import numpy as np
import pytest

import glmkit as gk

from support import assert_close, assert_columns

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(8)
    x, g, h = generator.normal(1, 1, 240), np.arange(240) % 6, np.arange(240) // 12
    effects = generator.normal(0, 2, 6), generator.normal(0, 2, 20)
    y = x + effects[0][g] + effects[1][h] + generator.normal(0, 0.1, 240)
    count = generator.negative_binomial(3, 3 / (3 + np.exp(1 + effects[0][g] / 4)))
    return {"x": x, "g": g, "h": h, "y": y, "count": count}


@pytest.fixture(scope="module")
def linear(data):
    # The sampler orders the larger factor first, and the tables follow the formula.
    return gk.bayes_glm(
        "y ~ x + (1 + x | g) + (1 | h)", data, chains=2, draws=40, warmup=50, seed=1
    )


def compute_covariances(post):
    points = post.uncertainty.points
    roots = (block.get_root(points) for block in post.model.specification.random_structure.blocks)
    return [root @ root.swapaxes(1, 2) for root in roots]


def assert_summarizes(actual, draws):
    low, median, high = np.quantile(draws, [0.025, 0.5, 0.975], axis=0)
    expected = {"estimate": median, "std_error": draws.std(0, ddof=1)}
    assert_columns(actual, expected | {"conf_low": low, "conf_high": high}, 1e-9)
    assert_close(actual.draws.reshape(draws.shape), draws, 1e-9)


def test_variance_components_summarize_draws(linear):
    first, second = compute_covariances(linear)
    sds = np.sqrt(first.diagonal(0, 1, 2))
    sigma = np.sqrt(linear.uncertainty.dispersion)
    expected = np.column_stack([sds, first[:, 0, 1] / sds.prod(1), np.sqrt(second[:, 0]), sigma])
    actual = linear.variance_components()
    assert_summarizes(actual, expected)
    assert actual.draws.shape == (2, 40, 5)
    assert actual.test("sd(x) < 0.05")["probability"][0] == (sds[:, 1] < 0.05).mean()
    assert_close(linear.auxiliary["residual_sd"], np.median(sigma))
    assert "singular" not in str(actual)
    with pytest.raises(gk.RequestError, match="ci="):
        linear.variance_components(ci="profile")


def test_random_effects_reproduce_outcomes_by_draw(data, linear):
    actual = linear.random_effects()
    draws = actual.draws.reshape(80, -1)
    assert_summarizes(actual, draws)
    assert actual["term"].tolist() == ["Intercept"] * 6 + ["x"] * 6 + ["Intercept"] * 20
    intercept, slope = linear.coefficients().draws.reshape(80, 2).T[:, :, None]
    means = intercept + draws[:, data["g"]] + draws[:, 12 + data["h"]]
    means += (slope + draws[:, 6 + data["g"]]) * data["x"]
    # The residual sd is 0.1. The effects of another level or another draw would give about 1.
    assert (data["y"] - means).std(1).max() < 0.13


def test_icc_averages_slopes_over_rows_by_draw(data, linear):
    (first, second), design = compute_covariances(linear), np.column_stack([[1] * 240, data["x"]])
    slopes = np.einsum("ij,djk,ik->d", design, first, design) / 240
    variances = np.column_stack([slopes, second[:, 0, 0], slopes + second[:, 0, 0]])
    totals = variances[:, 2] + linear.uncertainty.dispersion
    assert_summarizes(linear.icc(), variances / totals[:, None])


def test_count_icc_uses_mean_outcome_and_draws_of_theta(data):
    post = gk.bayes_glm("count ~ x + (1 | g)", data, "negbin", chains=1, draws=40, seed=1)
    variance, theta = compute_covariances(post)[0][:, 0], post.draws["theta"].T
    within = np.log1p(1 / data["count"].mean() + 1 / theta)
    assert_summarizes(post.icc(), variance / (variance + within))
    assert_close(post.theta, np.median(theta))


def test_coefficients_and_their_covariance_come_from_draws(linear):
    draws = linear.uncertainty.points[:, :2]
    assert_close(list(linear.coef.values()), np.median(draws, 0), 1e-12)
    assert_close(linear.vcov, np.cov(draws.T), 1e-12)
