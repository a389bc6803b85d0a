"""One-sided hypotheses and regions of practical equivalence, against the draws and SciPy."""

import numpy as np
import pytest
from scipy import stats

import glmkit as gk

from support import assert_close, assert_columns


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(3)
    x, z = generator.normal(0, 4, 80), generator.integers(0, 2, 80)
    y = 0.1 * x + 0.3 * z + generator.normal(0, 1.5, 80)
    return {"x": x, "z": z, "y": y, "event": y > 0, "count": np.maximum(np.rint(y), 0)}


@pytest.fixture(scope="module")
def linear(data):
    return gk.bayes_glm("y ~ x + z", data, seed=1)


@pytest.fixture(scope="module")
def logit(data):
    return gk.bayes_glm("event ~ x + z", data, "binomial", seed=1)


def compute_region_probabilities(draws, low, high):
    masks = {
        "below": draws < low,
        "inside": (low <= draws) & (draws <= high),
        "above": draws > high,
    }
    return {f"prob_{name}": mask.mean((0, 1)) for name, mask in masks.items()}


def test_inequality_has_posterior_probability_and_evidence_ratio(linear):
    x, z = linear.draws["x"], linear.draws["z"]
    actual = linear.test("x > 0.1", "exp(z) <= 1 + 4 * x", "0.2 >= z", "x = z")
    expected = np.array(
        [(x > 0.1).mean(), (np.exp(z) < 1 + 4 * x).mean(), (z < 0.2).mean(), np.nan]
    )
    assert_columns(actual, {"probability": expected, "evidence_ratio": expected / (1 - expected)})
    assert_close(actual["estimate"][0], np.median(x) - 0.1)
    assert_close(actual.take([2, 0])["probability"], expected[[2, 0]])
    assert "evidence_ratio" in str(actual)
    assert "probability" not in linear.test("x = z")


def test_inequality_in_every_draw_has_infinite_evidence_ratio(linear):
    actual = linear.test("x > -100", "x > 100")
    assert actual["evidence_ratio"].tolist() == [np.inf, 0.0]
    assert "every draw" in str(actual)


def test_inequality_compares_rows_of_estimates(logit):
    margins = logit.margins("z")
    expected = (margins.draws[..., 0] < margins.draws[..., 1]).mean()
    assert margins.test("b1 < b2")["probability"][0] == expected


def test_posterior_rows_take_vector_of_null_values(linear):
    above = (linear.coefficients().draws > [0.0, 0.1, 0.2]).mean((0, 1))
    actual = linear.test(null=[0.0, 0.1, 0.2])
    assert_close(actual["prob_direction"], np.maximum(above, 1 - above))


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_inequality_in_aliased_coefficient_has_no_probability(data):
    post = gk.bayes_glm("y ~ x + z + I(2 * z)", data, seed=1, draws=200)
    actual = post.test("z > 0", "x > 0.1")["probability"]
    assert_close(actual, [np.nan, (post.draws["x"] > 0.1).mean()])


def test_one_sided_p_values_match_t_test(data):
    fit, y = gk.glm("y ~ 1", data), data["y"]
    actual = fit.test("Intercept > 0.1", "Intercept < 0.1", "Intercept = 0.1")
    alternatives = "greater", "less", "two-sided"
    expected = np.array([stats.ttest_1samp(y, 0.1, alternative=x).pvalue for x in alternatives])
    assert_close(actual["p_value"], expected)
    assert_close(actual.adjust("bonferroni")["p_value"], np.minimum(3 * expected, 1))
    assert "one-sided" in str(actual)
    assert "Joint test" not in str(actual)


def test_bootstrap_has_one_sided_p_value(data):
    actual = gk.glm("y ~ x", data).bootstrap(50, seed=1).test("x < 0.2")
    assert_close(actual["p_value"], stats.norm.cdf(actual["estimate"] / actual["std_error"]))


def test_two_sided_methods_reject_inequalities(data):
    fit = gk.glm("y ~ x + z", data)
    with pytest.raises(gk.RequestError, match="inequality"):
        fit.test("x > 0", "z > 0").joint()
    with pytest.raises(gk.RequestError, match="two-sided"):
        fit.test("x > 0", "z > 0", adjust="tukey")
    with pytest.raises(gk.RequestError, match="null="):
        fit.test("x > 0", null=1)


def test_rope_has_fractions_of_draws(logit):
    for estimates, bounds in [(logit.effects(), (-0.01, 0.03)), (logit.predict(), (0.4, 0.6))]:
        expected = compute_region_probabilities(estimates.draws, *bounds)
        assert_columns(estimates.rope(*bounds), expected)


def test_rope_margin_of_ratios_is_multiplicative(logit):
    expected = compute_region_probabilities(logit.coefficients().draws, -np.log(1.25), np.log(1.25))
    actual = logit.coefficients(exponentiate=True).rope(1.25)
    assert_columns(actual, expected)
    assert "0.8 to 1.25" in str(actual)


def test_rope_rejects_invalid_bounds_and_likelihood_fits(data, logit):
    with pytest.raises(gk.RequestError, match=r"low=-0\.1"):
        logit.coefficients(exponentiate=True).rope(-0.1, 0.1)
    with pytest.raises(gk.RequestError, match="equivalence"):
        gk.glm("y ~ x", data).coefficients().rope(0.1)


def test_default_rope_is_for_standardized_coefficients(data, linear, logit):
    for post, margin in ((linear, 0.1 * data["y"].std(ddof=1)), (logit, 0.1 * np.pi / np.sqrt(3))):
        slopes = post.coefficients().draws[..., 1:]
        draws = slopes * [data["x"].std(ddof=1), 1]
        assert_columns(
            post.rope().take([1, 2]), compute_region_probabilities(draws, -margin, margin)
        )
        expected = compute_region_probabilities(slopes, -0.1, 0.2)
        assert_columns(post.rope(-0.1, 0.2).take([1, 2]), expected)


def test_two_part_model_has_no_default_rope(data):
    post = gk.bayes_glm("count ~ x", data, "hurdle_poisson", seed=1, prior_only=True, draws=200)
    with pytest.raises(gk.RequestError, match="low="):
        post.rope()


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_hypothesis_names_any_parameter_of_posterior(data):
    rows = data | {"copy": data["z"], "g": np.arange(80) % 8}
    formula = "y ~ x + z + copy + (1 + x | g)"
    post = gk.bayes_glm(formula, rows, prior_only=True, draws=50, seed=1)
    draws = post.draws
    actual = post.test("sigma > sd(Intercept | g)", "cor(Intercept, x|g) < x", "z > 0")
    expected = [
        (draws["sigma"] > draws["sd(Intercept | g)"]).mean(),
        (draws["cor(Intercept, x | g)"] < draws["x"]).mean(),
    ]
    assert_close(actual["probability"][:2], expected)
