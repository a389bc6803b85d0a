"""Validation of a Bayesian fit, which predicts from the posterior and not from its mode."""

import numpy as np
import pytest
from scipy import special, stats

import glmkit as gk

GENERATOR = np.random.default_rng(3)
GROUPS, X = np.arange(48) % 8, GENERATOR.normal(size=48)
ETA = 0.7 * X + GENERATOR.normal(size=8)[GROUPS]
ROWS = {
    "g": GROUPS,
    "x": X,
    "y": ETA + GENERATOR.normal(size=48),
    "event": 1 * (ETA + GENERATOR.logistic(size=48) > 0),
    "grade": np.digitize(ETA + GENERATOR.logistic(size=48), [-0.7, 0.7]),
}


def select_rows(selection):
    return {name: values[selection] for name, values in ROWS.items()}


def test_folds_match_exact_student_t_densities():
    rows, folds = select_rows(slice(15)), np.arange(15) % 3
    priors = {"Intercept": "flat", "slopes": "flat", "sigma": "flat"}
    fit = gk.bayes_glm("y ~ x", rows, priors=priors, seed=1)
    design, expected = np.column_stack([np.ones(15), rows["x"]]), []
    for fold in range(3):
        training, new = design[folds != fold], design[folds == fold]
        coefficients, (squares,), *_ = np.linalg.lstsq(training, rows["y"][folds != fold])
        leverage = (new @ np.linalg.inv(training.T @ training) * new).sum(1)
        scale = np.sqrt(squares / 7 * (1 + leverage))
        expected += [stats.t.logpdf(rows["y"][folds == fold], 7, new @ coefficients, scale)]
    result = fit.validate(groups=folds, seed=1)
    assert result.held_out["log_density"] == pytest.approx(np.mean(expected), abs=0.015)
    np.testing.assert_equal(result.held_out, fit.validate(groups=folds, seed=1).held_out)


def test_categories_have_posterior_mean_probabilities():
    fit, new = (
        gk.bayes_glm("grade ~ x", select_rows(slice(20)), "ordinal", seed=1),
        select_rows(slice(20, 48)),
    )
    probabilities = fit.predict(new).draws.mean((0, 1))
    result = fit.validate(new)
    np.testing.assert_allclose(np.sort(result.scored.predicted, None), np.sort(probabilities))
    log_loss = -np.log(result.scored.predicted[np.arange(28), new["grade"]]).mean()
    assert result.held_out["log_loss"] == pytest.approx(log_loss)
    assert result.held_out["log_density"] == pytest.approx(-log_loss)


@pytest.fixture(scope="module")
def multilevel():
    return gk.bayes_glm("y ~ x + (x | g)", select_rows(GROUPS < 6), draws=250, seed=1)


def test_new_groups_are_integrated_and_known_groups_use_their_draws(multilevel):
    draws = {name: values.reshape(-1, 1) for name, values in multilevel.draws.items()}
    effects = multilevel.uncertainty.group_effects.reshape(2, 6, -1)[:, GROUPS % 6].T
    mean = draws["Intercept"] + draws["x"] * X
    mean = mean + (GROUPS < 6) * (effects[..., 0] + effects[..., 1] * X)
    intercept_sd, slope_sd = draws["sd(Intercept | g)"], draws["sd(x | g)"] * X
    variance = (
        intercept_sd**2 + slope_sd**2 + 2 * draws["cor(Intercept, x | g)"] * intercept_sd * slope_sd
    )
    scale = np.sqrt(draws["sigma"] ** 2 + (GROUPS >= 6) * variance)
    expected = special.logsumexp(stats.norm.logpdf(ROWS["y"], mean, scale), 0, b=1 / len(mean))
    result = multilevel.validate(ROWS)
    np.testing.assert_allclose(result.scored.predicted, mean.mean(0))
    assert result.held_out["log_density"] == pytest.approx(expected.mean())
    assert result.training["log_density"] == pytest.approx(expected[GROUPS < 6].mean())


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_probability_of_absent_group_averages_over_effects_and_draws():
    fit = gk.bayes_glm("event ~ x + (1 | g)", ROWS, "binomial", chains=2, draws=50, seed=1)
    draws = {name: values.reshape(-1, 1, 1) for name, values in fit.draws.items()}
    z = np.linspace(-7, 7, 401)
    eta = draws["Intercept"] + draws["x"] * X[:, None] + draws["sd(Intercept | g)"] * z
    expected = (special.expit(eta) @ special.softmax(-np.square(z) / 2)).mean(0)
    result = fit.validate({"x": X, "event": ROWS["event"]})
    np.testing.assert_allclose(result.scored.predicted, expected, 1e-6)
    log_density = stats.bernoulli.logpmf(ROWS["event"], expected).mean()
    assert result.held_out["log_density"] == pytest.approx(log_density, abs=1e-3)


def test_folds_keep_user_priors_and_ignore_those_of_absent_levels():
    rows = ROWS | {"kind": np.where(np.arange(48) == 0, "rare", np.where(X > 0, "a", "b"))}
    priors = {"kind": "normal(0, 0.001)", "sd": "exponential(1000)"}
    fit = gk.bayes_glm("y ~ kind + (1 | g)", rows, priors=priors, draws=400, seed=1)
    with pytest.warns(gk.GlmWarning, match="kind is 'rare'"):
        result = fit.validate(folds=2, groups=np.arange(48) // 24, seed=1)
    assert result.held_out["rmse"] == pytest.approx(result.null["rmse"], rel=0.01)


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
@pytest.mark.parametrize("choice", ["marginal", "zero"])
def test_r_squared_of_new_groups_matches_lognormal_moments(choice):
    rows, priors = ROWS | {"count": ROWS["grade"]}, {"sd": "half_normal(0.5)"}
    fit = gk.bayes_glm("count ~ x + (1 | g)", rows, "poisson", priors=priors, draws=20, seed=1)
    draws = {name: values.reshape(-1, 1) for name, values in fit.draws.items()}
    variance = draws["sd(Intercept | g)"] ** 2 * (choice == "marginal")
    mean = np.exp(draws["Intercept"] + draws["x"] * X + variance / 2)
    explained, residual = mean.var(1, ddof=1), (mean + mean**2 * np.expm1(variance)).mean(1)
    actual = fit.r_squared(random_effects=choice).draws.ravel()
    np.testing.assert_allclose(actual, explained / (explained + residual), 1e-5)


def test_marginal_r_squared_counts_random_slopes_as_unexplained(multilevel):
    draws, x = {k: v.reshape(-1, 1) for k, v in multilevel.draws.items()}, X[GROUPS < 6]
    intercept_sd, slope_sd = draws["sd(Intercept | g)"], draws["sd(x | g)"] * x
    covariance = draws["cor(Intercept, x | g)"] * intercept_sd * slope_sd
    residual = (draws["sigma"] ** 2 + intercept_sd**2 + slope_sd**2 + 2 * covariance).mean(1)
    explained = (draws["x"] * x).var(1, ddof=1)
    actual = multilevel.r_squared(random_effects="marginal").draws.ravel()
    np.testing.assert_allclose(actual, explained / (explained + residual))
