"""A posterior's simulations, fitted values, residuals, influence and goodness of fit."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import glmkit as gk

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")

OPTIONS = {"seed": 1, "chains": 2, "draws": 200, "warmup": 60}
GROUP_COUNT = 200


def simulate_pairs():
    generator = np.random.default_rng(0)
    groups = np.arange(2 * GROUP_COUNT) // 2
    x = generator.normal(size=len(groups))
    eta = 0.5 * x + generator.normal(0, 1.5, GROUP_COUNT)[groups]
    counts = generator.poisson(np.exp(eta / 3)) * (generator.random(len(x)) > 0.2)
    grades = np.digitize(generator.logistic(eta), [-1, 1])
    columns = {"y": generator.normal(eta), "count": counts, "grade": grades}
    return pd.DataFrame({"g": groups, "x": x, "z": x + generator.normal(size=len(x)), **columns})


PAIRS = simulate_pairs()
SMALL = PAIRS.iloc[:80:2].reset_index(drop=True)


@pytest.fixture(scope="module")
def multilevel():
    return gk.bayes_glm("y ~ x + z + (1 | g)", PAIRS, **OPTIONS)


@pytest.fixture(scope="module")
def poisson():
    return gk.bayes_glm("count ~ x", SMALL, "poisson", **OPTIONS)


def compute_fixed_draws(fit, data):
    """Compute the fixed terms from the public draws, with shape (draws, rows)."""
    columns = {name: np.asarray(data.get(name, np.ones(len(data)))) for name in fit.coef}
    return sum(np.outer(fit.draws[name], values) for name, values in columns.items())


def compute_mean_draws(fit):
    effects = fit.random_effects().draws.reshape(-1, GROUP_COUNT)
    return compute_fixed_draws(fit, PAIRS) + effects[:, PAIRS["g"]]


def test_fitted_values_are_medians_with_the_group_effects(multilevel):
    expected = np.median(compute_mean_draws(multilevel), 0)
    np.testing.assert_allclose(multilevel.fitted(), expected, atol=1e-12)
    np.testing.assert_allclose(multilevel.predict()["estimate"], expected, atol=1e-12)
    np.testing.assert_allclose(multilevel.residuals("response"), PAIRS["y"] - expected, atol=1e-12)


@pytest.mark.parametrize("kind", ["response", "pearson", "working", "deviance"])
def test_residuals_are_medians_over_the_draws(poisson, kind):
    y, mean = SMALL["count"].to_numpy(), np.exp(compute_fixed_draws(poisson, SMALL))
    deviance = 2 * (special.xlogy(y, y / mean) - y + mean)
    expected = {
        "response": y - mean,
        "pearson": (y - mean) / np.sqrt(mean),
        "working": (y - mean) / mean,
        "deviance": np.sign(y - mean) * np.sqrt(deviance),
    }
    np.testing.assert_allclose(poisson.residuals(kind), np.median(expected[kind], 0), atol=1e-7)


@pytest.mark.parametrize(
    ("formula", "family"), [("count ~ x | 1", "zero_inflated_poisson"), ("grade ~ x", "ordinal")]
)
def test_fitted_values_equal_predictions_with_several_row_parameters(formula, family):
    fit = gk.bayes_glm(formula, SMALL, family, **OPTIONS | {"draws": 51, "chains": 1})
    fitted = fit.fitted()
    np.testing.assert_allclose(fitted.ravel(), fit.predict()["estimate"], atol=1e-12)
    observed = SMALL["count"] if fitted.ndim == 1 else pd.get_dummies(SMALL["grade"], dtype=float)
    np.testing.assert_allclose(fit.residuals("response"), observed - fitted, atol=1e-12)


def test_quantile_residuals_are_those_of_the_predictive_distribution():
    fit = gk.bayes_glm("y ~ x", SMALL, **OPTIONS)
    sigma = fit.draws["sigma"].reshape(-1, 1)
    probabilities = stats.norm.cdf(SMALL["y"].to_numpy(), compute_fixed_draws(fit, SMALL), sigma)
    np.testing.assert_allclose(fit.residuals("quantile"), special.ndtri(probabilities.mean(0)))


def test_discrete_quantile_residuals_are_within_the_predictive_jump(poisson):
    y, mean = SMALL["count"].to_numpy(), np.exp(compute_fixed_draws(poisson, SMALL))
    lower, upper = (stats.poisson.cdf(bound, mean).mean(0) for bound in (y - 1, y))
    fractions = (special.ndtr(poisson.residuals("quantile", seed=1)) - lower) / (upper - lower)
    assert 0 < fractions.min() < 0.2
    assert 0.8 < fractions.max() < 1


def test_quantile_residuals_are_standard_normal_in_pairs(multilevel):
    residuals = multilevel.residuals("quantile", seed=1)
    assert stats.kstest(residuals, "norm").pvalue > 0.05
    assert residuals.std() == pytest.approx(1, abs=0.1)
    assert abs(np.corrcoef(residuals[::2], residuals[1::2])[0, 1]) < 0.2
    np.testing.assert_array_equal(multilevel.residuals("quantile", seed=1), residuals)


def test_replicate_uses_the_effects_of_its_draw(multilevel):
    means, sigma = compute_mean_draws(multilevel), multilevel.draws["sigma"]
    replicates = multilevel.simulate(400, seed=2)
    errors = replicates - means.mean(0)[:, None]
    assert errors.var() == pytest.approx(means.var(0).mean() + np.mean(sigma**2), rel=0.02)
    # The two rows of a group share the draw of its effect.
    covariance = np.mean((means - means.mean(0))[:, ::2] * (means - means.mean(0))[:, 1::2])
    assert np.mean(errors[::2] * errors[1::2]) == pytest.approx(covariance, rel=0.05)
    np.testing.assert_array_equal(multilevel.simulate(400, seed=2), replicates)


@pytest.mark.parametrize("choice", ["marginal", "zero"])
def test_replicates_can_have_new_effects_or_none(multilevel, choice):
    replicates = multilevel.simulate(400, seed=2, random_effects=choice)
    errors = replicates - compute_fixed_draws(multilevel, PAIRS).mean(0)[:, None]
    variance = np.mean(multilevel.draws["sd(Intercept | g)"] ** 2) * (choice == "marginal")
    assert np.mean(errors[::2] * errors[1::2]) == pytest.approx(variance, abs=0.06)
    assert errors.mean(1).std() < 0.12


def test_single_level_simulation_rejects_random_effects(poisson):
    with pytest.raises(gk.RequestError, match="random_effects="):
        poisson.simulate(random_effects="marginal")


def test_leverage_under_weak_priors_equals_hat_values_even_near_one():
    data = SMALL.assign(x=np.append(300.0, SMALL["x"][1:]))
    fit = gk.bayes_glm("y ~ x", data, priors="flat", **OPTIONS)
    design = np.column_stack([np.ones(len(data)), data["x"]])
    expected = np.diag(design @ np.linalg.pinv(design))
    np.testing.assert_allclose(1 - fit.influence()["leverage"], 1 - expected, rtol=1e-6)
    np.testing.assert_allclose(fit.influence()["fitted"], fit.fitted())


def test_strong_prior_removes_the_leverage_of_its_column():
    fit = gk.bayes_glm("y ~ x", SMALL, priors={"x": gk.Normal(0, 0.001)}, **OPTIONS)
    np.testing.assert_allclose(fit.influence()["leverage"], 1 / len(SMALL), rtol=0.01)


def test_multilevel_influence_equals_the_dense_hat_matrix(multilevel):
    design = np.column_stack(
        [np.ones(len(PAIRS)), PAIRS["x"], PAIRS["z"], pd.get_dummies(PAIRS["g"])]
    )
    design = design.astype(float)
    variance, group_variance = (
        np.median(multilevel.draws[name] ** 2) for name in ("sigma", "sd(Intercept | g)")
    )
    penalty = np.diag([0, 0, 0, *[variance / group_variance] * GROUP_COUNT])
    leverage = np.diag(design @ np.linalg.solve(design.T @ design + penalty, design.T))
    np.testing.assert_allclose(multilevel.influence()["leverage"], leverage)
    residuals = PAIRS["y"] - compute_mean_draws(multilevel).mean(0)
    expected = residuals / np.sqrt(variance * (1 - leverage))
    np.testing.assert_allclose(multilevel.residuals("standardized"), expected)


def test_variance_inflation_is_that_of_the_draws(multilevel):
    correlation = np.corrcoef(multilevel.draws["x"].ravel(), multilevel.draws["z"].ravel())[0, 1]
    np.testing.assert_allclose(multilevel.vif()["vif"], 1 / (1 - correlation**2))


def test_multilevel_r_squared_is_the_posterior_median(multilevel):
    fixed = compute_fixed_draws(multilevel, PAIRS).var(1, ddof=1)
    groups, residual = (multilevel.draws[x].ravel() ** 2 for x in ("sd(Intercept | g)", "sigma"))
    measures, total = multilevel.goodness_of_fit(), fixed + groups + residual
    assert measures["marginal_r_squared"] == pytest.approx(np.median(fixed / total))
    assert measures["conditional_r_squared"] == pytest.approx(np.median(1 - residual / total))


def test_goodness_of_fit_is_at_the_posterior_means(poisson):
    mean = np.exp(compute_fixed_draws(poisson, SMALL).mean(0))
    expected = np.sum(np.square(SMALL["count"] - mean) / mean)
    assert poisson.goodness_of_fit()["pearson"] == pytest.approx(expected)


@pytest.mark.parametrize("method", ["residuals", "influence", "vif", "goodness_of_fit", "check"])
def test_prior_only_fit_is_not_compared_with_the_outcomes(method):
    fit = gk.bayes_glm("y ~ x + z + (1 | g)", PAIRS[:20], prior_only=True, **OPTIONS)
    with pytest.raises(gk.RequestError, match=rf"(?s){method}\(\).*prior_only"):
        getattr(fit, method)()
    assert fit.fitted().shape == fit.simulate()[:, 0].shape == (20,)
