"""Fits that draw from the priors alone, and prior predictions of multilevel models."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

import glmkit as gk
from glmkit import config

from support import load_reference_data, mark_slow_except

PRIORS = {
    "Intercept": "normal(5, 2)",
    "x": "student_t(4, 1, 0.5)",
    "sigma": "gamma(4, 4)",
    "sd(Intercept | g)": "half_normal(2)",
    "sd(x | g)": "normal(0.2, 0.5)",
    "sd(h)": "lognormal(0, 0.3)",
    "cor": "lkj(3)",
}
FORMULA = "y ~ x + (1 | h) + (x | g)"
OUTCOMES = {
    "gaussian": "cost",
    "binomial": "event",
    "poisson": "count",
    "poisson(link=identity)": "count",
    "gamma": "large",
    "inverse_gaussian": "large",
    "negbin": "count",
    "tweedie": "cost",
    "beta": "share",
    "zero_inflated_negbin": "count",
    "hurdle_poisson": "count",
    "ordinal": "grade",
    "multinomial": "grade",
}


def build_data(seed=0):
    generator, rows = np.random.default_rng(seed), np.arange(40)
    x = np.linspace(-1, 3, 40)
    return {"x": x, "g": rows % 8, "h": rows % 3, "y": generator.normal(size=40), "year": x + 2000}


def fit_priors(formula, data=None, family="gaussian", **options):
    data = build_data() if data is None else data
    return gk.bayes_glm(formula, data, family, prior_only=True, seed=1, **options)


@cache
def fit_multilevel_priors():
    return fit_priors(FORMULA, priors=PRIORS)


def assert_distribution(draws, distribution):
    assert stats.kstest(np.ravel(draws), distribution.cdf).pvalue > 0.001


def test_parameters_have_their_priors():
    fit = fit_multilevel_priors()
    draws = fit.draws
    assert fit.sampler == "prior"
    assert_distribution(
        draws["Intercept"] + draws["x"] * build_data()["x"].mean(), stats.norm(5, 2)
    )
    for name, expected in {
        "x": stats.t(4, 1, 0.5),
        "sigma": stats.gamma(4, scale=0.25),
        "sd(Intercept | g)": stats.halfnorm(scale=2),
        "sd(x | g)": stats.truncnorm(-0.4, np.inf, 0.2, 0.5),
        "sd(Intercept | h)": stats.lognorm(0.3),
        "cor(Intercept, x | g)": stats.beta(3, 3, -1, 2),
    }.items():
        assert_distribution(draws[name], expected)


def test_group_effects_have_the_covariance_of_their_draw():
    fit = fit_multilevel_priors()
    effects, draws = fit.random_effects(), fit.draws

    def standardize_effects(term, group):
        is_selected = (effects["term"] == term) & (effects["group"] == group)
        return effects.draws[..., is_selected] / draws[f"sd({term} | {group})"][..., None]

    intercepts, slopes = standardize_effects("Intercept", "g"), standardize_effects("x", "g")
    correlations = draws["cor(Intercept, x | g)"][..., None]
    residuals = (slopes - correlations * intercepts) / np.sqrt(1 - correlations**2)
    for values in (intercepts, residuals, standardize_effects("Intercept", "h")):
        assert_distribution(values, stats.norm)


def test_default_sd_prior_applies_at_mean_of_distant_column():
    data = build_data()
    draws = fit_priors("y ~ (year | g)", data).draws
    intercept_sd, slope_sd = draws["sd(Intercept | g)"], draws["sd(year | g)"] * data["year"].mean()
    covariance = draws["cor(Intercept, year | g)"] * intercept_sd * slope_sd
    centered_sd = np.sqrt(intercept_sd**2 + 2 * covariance + slope_sd**2)
    scale = 2.5 * data["y"].std(ddof=1)
    assert_distribution(2 * stats.t.sf(centered_sd / scale, 3), stats.uniform)


def test_prior_predictive_has_the_covariance_of_the_groups():
    priors = {"Intercept": "normal(5, 1)", "sd": "half_normal(2)", "sigma": "half_normal(1.5)"}
    outcomes = fit_priors("y ~ (1 | g)", priors=priors, draws=10).prior_predictive(20_000, seed=1)
    g = build_data()["g"]
    np.testing.assert_allclose(outcomes.mean(1), 5, atol=0.1)
    expected = 1 + 4 * (g[:, None] == g) + 2.25 * np.eye(40)
    np.testing.assert_allclose(np.cov(outcomes), expected, atol=0.45)


@pytest.mark.parametrize("y", [build_data(1)["y"], np.zeros(40), 2 * build_data()["x"]])
def test_draws_do_not_depend_on_outcomes(y):
    actual = fit_priors(FORMULA, build_data() | {"y": y}, priors=PRIORS)
    for name, expected in fit_multilevel_priors().draws.items():
        np.testing.assert_array_equal(actual.draws[name], expected)


def test_constant_outcome_cannot_scale_default_priors():
    with pytest.raises(gk.DataError, match=r"priors= for Intercept, sigma"):
        fit_priors("y ~ x", build_data() | {"y": np.ones(40)}, priors="normal(0, 1)")


@pytest.mark.parametrize("y", [np.arange(40) > 20, np.zeros(40)])
def test_separation_has_no_effect(y):
    data = build_data() | {"y": y}
    draws = fit_priors("y ~ x", data, "binomial").draws
    assert_distribution(draws["x"], stats.norm(0, 2.5 / data["x"].std(ddof=1)))


def test_defaults_are_those_of_the_posterior():
    formula, data = "y ~ year + I(year^2)", build_data()
    expected = gk.bayes_glm(formula, data, seed=1).priors
    assert fit_priors(formula, data).priors.to_dict() == expected.to_dict()


def test_aliased_coefficient_has_no_draws():
    with pytest.warns(gk.GlmWarning, match="aliased"):
        fit = fit_priors("y ~ x + year", draws=100)
    assert list(fit.draws) == ["Intercept", "x", "sigma"]
    assert np.isfinite(fit.predict()["estimate"]).all()


def test_draws_with_invalid_means_are_rejected():
    priors = {"Intercept": "normal(1, 1)", "sd": "exponential(2)"}
    data = {"g": np.arange(400) // 100, "y": np.arange(400) % 3}
    fit = fit_priors("y ~ (1 | g)", data, "poisson(link=identity)", priors=priors, draws=500)
    generator = np.random.default_rng(0)
    sds = generator.exponential(0.5, 10_000)
    means = generator.normal(1, 1, 10_000) + sds * generator.normal(size=(4, 10_000))
    assert (fit.draws["Intercept"][..., None] + fit.random_effects().draws > 0).all()
    expected = sds[(means > 0).all(0)]
    assert stats.ks_2samp(fit.draws["sd(Intercept | g)"].ravel(), expected).pvalue > 0.001


@pytest.mark.parametrize("terms", ["x", "x + (1 | group)"])
@pytest.mark.parametrize("family", mark_slow_except(OUTCOMES, ["ordinal"]))
def test_methods_work_in_every_family(family, terms, tmp_path):
    data = load_reference_data("families")[:60].assign(
        event=lambda rows: 1 * (rows["grade"] > 2), group=np.arange(60) % 5
    )
    fit = fit_priors(f"{OUTCOMES[family]} ~ {terms}", data, family, chains=2, draws=50)
    assert "prior only" in str(fit)
    assert np.isfinite(fit.predict()["estimate"]).all()
    # Under a bounded link, there is no mean over normal effects.
    is_bounded = terms != "x" and fit.model.family.domain.is_bounded
    options = {"random_effects": "conditional"} if is_bounded else {}
    assert np.isfinite(fit.margins(**options)["estimate"]).all()
    assert np.isfinite(fit.effects(**options)["estimate"]).all()
    for outcomes in (fit.simulate(20, seed=1), fit.prior_predictive(20, seed=1)):
        assert outcomes.shape == (60, 20)
        assert not np.isnan(outcomes.astype(float)).any()
    fit.save(tmp_path / "fit.glmkit", with_data=True)
    assert str(gk.load(tmp_path / "fit.glmkit")) == str(fit)


@pytest.mark.parametrize("kind", ["predictive", "random_effects"])
def test_plots_work(kind):
    assert fit_multilevel_priors().plot(kind).axes[0].has_data()


@pytest.mark.parametrize("method", ["loo", "check", "validate", "r_squared", "sensitivity"])
def test_methods_that_need_a_posterior_raise(method):
    with pytest.raises(gk.RequestError, match="prior_only"):
        getattr(fit_multilevel_priors(), method)()


@pytest.mark.parametrize("key", ["x", "sd"])
def test_flat_prior_raises(key):
    with pytest.raises(gk.RequestError, match=f"prior of {key}.* is flat"):
        fit_priors("y ~ x + (1 | g)", priors={key: "flat"})


def test_effect_count_limit_raises(monkeypatch):
    monkeypatch.setattr(config, "MAX_RESULT_ELEMENTS", 30_000)
    with pytest.raises(gk.RequestError, match=r"effects would have shape \(4000, 8\)"):
        fit_priors("y ~ (1 | g)")
