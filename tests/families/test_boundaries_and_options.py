"""Maxima at infinity, numerical accuracy, family options and error messages."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import glmkit as gk
from glmkit.families import Beta, NegativeBinomial, Poisson, Tweedie, resolve_family
from glmkit.families.compound_poisson import compute_log_series
from glmkit.families.numerics import compute_log_rising_factorial, draw_poisson

from support import assert_close, load_reference_data

ROWS = load_reference_data("families")


def assert_fit_matches(fit, estimates, errors, loglik):
    assert_close(fit.coefficients()["estimate"], estimates, 1e-8)
    assert_close(fit.coefficients()["std_error"], errors, 1e-7)
    assert fit.loglik == pytest.approx(loglik, abs=1e-7)


def test_underdispersed_counts_give_the_poisson_fit(pitfall):
    with pytest.warns(gk.GlmWarning, match="theta is infinite.*Poisson fit"):
        fit = gk.glm("y ~ x", pitfall(8), "negbin")
    assert fit.auxiliary == {"theta": np.inf, "alpha": 0}
    assert_fit_matches(fit, [1.322480517, 0.2771106989], [0.0732415676, 0.125610155], -89.09908816)


@pytest.mark.filterwarnings("ignore:No finite estimate")
def test_no_excess_zeros_gives_infinite_zero_intercept(pitfall):
    with pytest.warns(gk.GlmWarning, match="no excess zeros: the probability.* is 0"):
        fit = gk.glm("y ~ x | 1", pitfall("09a"), "zero_inflated_poisson")
    estimates, errors = [0.5113310993, 0.446862089, -np.inf], [0.1031875589, 0.1718410524, np.nan]
    assert_fit_matches(fit, estimates, errors, -88.1926682)
    assert fit.margins(part="zero")["estimate"][0] == 0


def test_zero_inflation_with_large_units_matches_reference(pitfall):
    fit = gk.glm("y ~ area | area", pitfall("09b"), "zero_inflated_poisson")
    estimates = [0.1366253002, 4.911609413e-05, 0.3480294181, -5.504344946e-05]
    errors = [0.2075240234, 6.780686275e-06, 0.5133077124, 2.155867668e-05]
    assert_fit_matches(fit, estimates, errors, -219.8765036)


def test_ordinal_order_sources_give_same_fit(pitfall):
    rows, order = pitfall(24), ["low", "medium", "high"]
    with pytest.raises(gk.DataError, match=r"have no order(.|\n)*order="):
        gk.glm("rating ~ x", rows, "ordinal")
    ranked = rows.assign(rating=pd.Categorical(rows["rating"], [*order, "top"], ordered=True))
    with pytest.warns(gk.GlmWarning, match="never occur.*top"):
        fits = [gk.glm("rating ~ x", ranked, "ordinal")]
    fits += [
        gk.glm("score ~ x", rows, "ordinal"),
        gk.glm("rating ~ x", rows, "ordinal", order=order),
    ]
    for fit in fits:
        estimates = [1.646498121, -0.7184832522, 1.495365805]
        assert_fit_matches(fit, estimates, [0.3266072817, 0.2760542426, 0.3174899195], -69.00639712)
        effects = fit.effects()
        assert_close(effects["estimate"], [-0.27259978, 0.04714429193, 0.2254554881], 1e-7)
        assert_close(effects["std_error"], [0.0271295858, 0.02409365223, 0.03419377311], 1e-7)
        assert abs(effects["estimate"].sum()) < 1e-15
    assert list(fit.coef) == ["x", "low|medium", "medium|high"]
    assert list(effects["outcome"]) == order
    probabilities = fit.margins()["estimate"]
    assert_close(fit.margins(part="cumulative")["estimate"], probabilities.cumsum()[:2])
    assert_close(fit.margins(outcome="high")["estimate"], probabilities[2:])
    assert_close(fit.margins(part="score")["estimate"], [probabilities @ [1, 2, 3]])
    assert_close(fits[1].margins(part="score")["estimate"], [probabilities @ [2, 9, 10]])


@pytest.mark.parametrize(
    ("link", "distribution"), [("logit", stats.logistic), ("probit", stats.norm)]
)
def test_ordinal_kernel_is_accurate_in_tails(link, distribution):
    family, y = gk.glm("grade ~ x", ROWS, "ordinal", link).model.family, np.array([1.0])
    with np.errstate(all="ignore"):
        expected = distribution.logcdf(-29) + np.log1p(
            -np.exp(distribution.logcdf(-30) - distribution.logcdf(-29))
        )
        assert family.kernel(y, [np.array([30.0]), 0.0, 1.0, 2.0]) == pytest.approx(expected)
        assert family.kernel(y, [np.array([-29.0]), 0.0, 1.0, 2.0]) == pytest.approx(expected)
        assert not np.isfinite(family.kernel(y, [np.array([0.0]), 1.0, 0.0, 2.0]))


@pytest.mark.filterwarnings("ignore:No finite estimate")
def test_multinomial_empty_cell_gives_infinite_coefficient(pitfall):
    with pytest.warns(gk.GlmWarning, match=r"bus:zone\[rural\] goes to -inf"):
        fit = gk.glm("mode ~ zone", pitfall(25), "multinomial")
    assert fit.coef["bus:zone[rural]"] == -np.inf
    assert fit.coef["car:zone[rural]"] == pytest.approx(1.16315081)
    assert fit.loglik == pytest.approx(-67.29105349)
    rural = fit.predict({"zone": ["rural"]})
    assert dict(zip(rural["outcome"], rural["estimate"], strict=True)) == pytest.approx(
        {"bike": 0.2, "bus": 0, "car": 0.8}
    )


@pytest.mark.parametrize("theta", [Fraction(1, 1000), Fraction(3), Fraction(10**12)])
def test_rising_factorials_are_exact_at_any_theta(theta):
    counts = [0, 1, 7, 256, 257, 900]
    value, first, second = compute_log_rising_factorial(np.array(counts, float), math.log(theta), 2)
    for k, count in enumerate(counts):
        probabilities = [float(j / (theta + j)) for j in range(count)]
        exact = math.fsum(math.log1p(j / theta) for j in range(count))
        assert value[k] == pytest.approx(exact, rel=1e-12, abs=1e-12)
        assert first[k] == pytest.approx(-math.fsum(probabilities), rel=1e-12, abs=1e-12)
        assert second[k] == pytest.approx(
            math.fsum(q - q * q for q in probabilities), rel=1e-9, abs=1e-11
        )


def test_large_theta_gives_poisson_kernel():
    y, eta = np.array([0.0, 3, 5000]), np.array([-750, 1, 8.5])
    for log_theta in (750.0, 1e6):
        actual = NegativeBinomial().kernel(y, [eta, log_theta])
        np.testing.assert_allclose(actual, Poisson().kernel(y, [eta]), 1e-14, 1e-300)


def test_hurdle_with_zero_theta_is_logarithmic():
    generator = np.random.default_rng(3)
    x = generator.normal(size=300)
    y = generator.zipf(2.6, 300) * (generator.random(300) < 0.7)
    with pytest.warns(gk.GlmWarning, match="theta is 0.*logarithmic"):
        fit = gk.glm("y ~ x | 1", {"y": y, "x": x}, "hurdle_negbin")
    is_positive = y > 0

    def build_distribution(b):
        return stats.logser(stats.logistic.cdf(b[0] + b[1] * x))

    optimum = optimize.minimize(
        lambda b: -build_distribution(b).logpmf(y)[is_positive].sum(), [0, 0], tol=1e-9
    )
    assert (fit.theta, fit.coef["count:Intercept"]) == (0, -np.inf)
    assert fit.coef["count:x"] == pytest.approx(optimum.x[1], abs=1e-5)
    assert_close(
        fit.predict()["estimate"], is_positive.mean() * build_distribution(optimum.x).mean(), 1e-5
    )
    assert fit.simulate(200, seed=1).mean() == pytest.approx(fit.fitted().mean(), rel=0.03)
    assert "Deviance" in str(fit)


def test_tweedie_power_at_bound_warns():
    with pytest.warns(gk.GlmWarning, match="bound of 1.99.*gamma"):
        fit = gk.glm("I(exp(3 * x)) ~ z", ROWS, "tweedie")
    assert fit.auxiliary["power"] == pytest.approx(1.99)


@pytest.mark.parametrize("family", ["tweedie", "tweedie(power=1.9)", "negbin"])
def test_level_with_only_zeros_is_separated(family):
    outcome = "count" if family == "negbin" else "cost"
    rows = ROWS.assign(y=ROWS[outcome] * (ROWS["g"] != "c"))
    with pytest.warns(gk.GlmWarning, match=r"g\[c\] goes to -inf"):
        fit = gk.glm("y ~ x + g", rows, family)
    reduced_fit = gk.glm("y ~ x + g", rows[rows["g"] != "c"], family)
    assert list(fit.coef.values()) == pytest.approx([*reduced_fit.coef.values(), -np.inf])
    assert fit.deviance == pytest.approx(reduced_fit.deviance)


@pytest.mark.parametrize("shape", [0.02, 1.0, 60.0])
def test_tweedie_series_matches_direct_sum(shape):
    # The modes are on both sides of the switch from the polynomial to a window.
    shapes, counts = shape * np.array([[1.0], [1.2]]), np.arange(1.0, 4000)[:, None, None]
    z = (1 + shapes) * np.log(np.geomspace(1e-9, 3000, 60)) + shapes * np.log(shapes)
    terms = counts * z - special.gammaln(counts + 1) - special.gammaln(counts * shapes)
    probabilities, is_positive = special.softmax(terms, 0), np.arange(60) % 7 > 0
    mean = (probabilities * counts).sum(0)
    with np.errstate(all="ignore"):
        actual = compute_log_series(is_positive, z, shapes, 2)
    np.testing.assert_allclose(
        actual.value, special.logsumexp(terms, 0) * is_positive, 1e-12, 1e-12
    )
    np.testing.assert_allclose(actual.first[0], mean * is_positive, 1e-11)
    variance = (probabilities * np.square(counts - mean)).sum(0)
    np.testing.assert_allclose(actual.second[0, 0], variance * is_positive, 1e-8, 1e-12)


@pytest.mark.parametrize("phi", [0.001, 0.7, 30.0, 2000.0])
def test_beta_density_is_accurate_in_tails(phi):
    y, eta = np.array([1e-200, 1e-9, 0.3, 1 - 1e-12]), np.array([[-30.0], [-1.0], [0.2], [25.0]])
    expected = stats.beta.logpdf(y, phi * special.expit(eta), phi * special.expit(-eta))
    np.testing.assert_allclose(Beta(phi).kernel(y, [eta]), expected, 1e-11)


@pytest.mark.parametrize("noise", [1e-6, 1e-8])
def test_beta_with_large_phi_matches_weighted_least_squares(noise):
    x = np.linspace(-1, 1, 50)
    y, mean = special.expit(0.3 + x + noise * np.cos(40 * x)), special.expit(0.3 + x)
    root = np.sqrt(mean * (1 - mean))
    (squares,) = np.linalg.lstsq(np.c_[root, root * x], (y - mean) / root)[1]
    fit = gk.glm("y ~ x", {"x": x, "y": y}, "beta")
    assert fit.auxiliary["phi"] == pytest.approx(50 / squares, rel=1e-5)


@pytest.mark.parametrize(
    ("fit", "formula", "family", "message"),
    [
        (gk.glm, "curve ~ x", "beta", "'curve' exactly, so.* phi is inf"),
        (gk.glm, "half ~ g | g", "beta", "'half' exactly in some rows"),
        (gk.bayes_glm, "curve ~ x", "beta", "'curve' exactly"),
        (gk.glm, "exp(x) ~ x", "tweedie", "dispersion is nearly 0"),
    ],
)
def test_exact_fit_error_names_cause(fit, formula, family, message):
    # Tweedie's series is slow at a small dispersion.
    x = np.linspace(-1, 1, 6 if family == "tweedie" else 20)
    curve = special.expit(0.3 + x)
    rows = {"x": x, "g": x > 0, "curve": curve, "half": np.where(x > 0, 0.3, curve)}
    with pytest.raises(gk.ConvergenceError, match=message):
        fit(formula, rows, family)


@pytest.mark.filterwarnings("ignore:.*power is at its bound")
@pytest.mark.parametrize("noise", [0.01, 0.05])
def test_tweedie_estimates_small_dispersion(noise):
    x = np.linspace(-1, 1, 20)
    rows = {"x": x, "y": np.exp(x + noise * np.cos(40 * x))}
    fit, fixed_power_fit = (
        gk.glm("y ~ x", rows, family) for family in ("tweedie", "tweedie(power=1.5)")
    )
    assert fit.loglik >= fixed_power_fit.loglik
    assert fit.auxiliary["dispersion"] == pytest.approx(fixed_power_fit.dispersion, rel=0.3)


def test_poisson_draws_support_any_mean():
    means = np.repeat([3.0, 1e20], 2000)
    draws = draw_poisson(np.random.default_rng(0), means)
    for scores in np.split((draws - means) / np.sqrt(means), 2):
        assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=0.08)


def test_beta_draws_support_means_that_round_to_a_bound():
    eta = np.array([-800.0, 8.0])
    draws = Beta(5, link="cloglog").random(np.random.default_rng(0), None, [eta], 1.0)
    assert 0 < draws[0] < 1e-100
    assert 1 - 1e-15 < draws[1] < 1


def test_count_probabilities_match_scipy():
    counts = gk.glm("count ~ x", ROWS, "poisson")
    expected = stats.poisson.pmf([0, 4], counts.fitted()[:, None])
    assert_close(counts.predict(outcome=[0, 4])["estimate"], expected.ravel(), 1e-10)
    events = gk.glm("(grade > 2) ~ x", ROWS, "binomial")
    assert_close(events.predict(outcome=0)["estimate"], 1 - events.fitted(), 1e-10)
    for invalid in (-1, 1.5, "a", []):
        with pytest.raises(gk.RequestError, match="such as outcome=0"):
            counts.margins(outcome=invalid)


def test_options_are_parsed_from_family_name():
    assert resolve_family("negbin(theta = 2)", "sqrt") == NegativeBinomial(2, link="sqrt")
    assert resolve_family("tweedie(power=1.5)", None) == Tweedie(1.5)
    assert resolve_family("hurdle_poisson", "probit").zero_link == "probit"
    ordered_fit = gk.glm("choice ~ 1", ROWS, "multinomial", order=["car", "bike", "bus"])
    assert ordered_fit.coef == pytest.approx(
        gk.glm("choice ~ 1", ROWS, "multinomial(reference=car)").coef
    )


@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("count ~ x", "negbin(theta=-1)", "above 0"),
        ("count ~ x", "negbin(thta=1)", "Did you mean 'theta'"),
        ("count ~ x", "negbin(2)", "named options"),
        ("count ~ x", "negbin(theta=exp(1))", r"theta is exp\(1\)"),
        ("cost ~ x", "negbin", "non-negative integers"),
        ("cost ~ x", "tweedie(power=0.5)", "between 0 and 1"),
        ("cost ~ x", "tweedie(power=2.5)", "power below 2"),
        ("cost ~ x", "beta", "above 0 and below 1"),
        ("share ~ x | z", "beta(phi=3)", "also models it"),
        ("large ~ x", "hurdle_poisson", "never 0"),
        ("choice ~ x", "multinomial(reference='cat')", "Did you mean 'car'"),
        ("share ~ x", "ordinal", "distinct values"),
        ("I(0 * x) ~ x", "multinomial", "at least two categories"),
    ],
)
def test_invalid_family_or_outcome_raises(formula, family, message):
    with pytest.raises(gk.GlmError, match=message):
        gk.glm(formula, ROWS, family)


def test_significant_inflation_retains_regular_maximum():
    # A corner is slightly higher here. The expected values are from pscl's zeroinfl.
    generator = np.random.default_rng(1)
    x, z = generator.normal(size=(2, 400))
    counts = generator.poisson(generator.gamma(2, np.exp(0.6 + 0.3 * x) / 2))
    rows = {"y": counts * (generator.random(400) > 0.3), "x": x, "z": z}
    fit = gk.glm("y ~ x | x + z", rows, "zero_inflated_negbin")
    expected = [0.5790637053, 0.2424312716, -0.5890058368, -0.0847796841, 0.2596905544]
    assert_close(list(fit.coef.values()), expected, 1e-5)
