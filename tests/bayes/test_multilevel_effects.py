"""Predictions, effects and doses of multilevel posteriors, against NumPy on their draws."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.polynomial.hermite_e import hermegauss
from scipy import special, stats

import glmkit as gk

from support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")

CHOICES = ("marginal", "conditional", "zero")
NODES, WEIGHTS = hermegauss(80)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
MODELS = {
    "logit": ("event ~ x + treated + (1 | g) + (1 | h)", "binomial"),
    "slopes": ("event ~ x + treated + (1 + x | g)", "binomial"),
    "poisson": ("count ~ x + treated + (1 + treated | g)", "poisson"),
    "ordinal": ("grade ~ x + treated + (1 | g)", "ordinal"),
    "linear": ("y ~ x + treated + (1 | g)", "gaussian"),
    "hurdle": ("count ~ x + treated + (1 | g) | treated", "hurdle_poisson"),
}


def simulate_data(row_count=240):
    generator = np.random.default_rng(5)
    x, treated = generator.normal(size=row_count), generator.integers(0, 2, row_count)
    g, h = np.arange(row_count) % 8, generator.integers(0, 12, row_count)
    eta = 0.8 * x + 0.5 * treated + generator.normal(0, 0.7, 8)[g] + generator.normal(0, 0.3, 12)[h]
    latent = eta + generator.logistic(size=row_count)
    return pd.DataFrame(
        {
            "x": x,
            "treated": treated,
            "g": [f"g{index}" for index in g],
            "h": [f"h{index:02}" for index in h],
            "event": latent > 0,
            "grade": np.digitize(latent, [-1, 1]),
            "count": generator.poisson(np.exp(0.5 + 0.5 * eta)),
            "y": eta + generator.normal(size=row_count),
        }
    )


DATA = simulate_data()
NEW_ROWS = pd.DataFrame(
    {"x": [0.5, -1, 2], "treated": [0, 1, 1], "g": ["g3", "new", "g0"], "h": ["h02", "h05", None]}
)


def sample_posterior(formula, family, **options):
    options = {"chains": 1, "draws": 30, "warmup": 40, "seed": 1, "sampler": "hmc"} | options
    return gk.bayes_glm(formula, DATA, family, **options)


@cache
def get_posterior(name):
    return sample_posterior(*MODELS[name])


def get_draws(estimates):
    return estimates.draws.reshape(-1, len(estimates))


def get_named_draws(post, name):
    """Return a coefficient's draws as a column, or 0 if the model does not have it."""
    draws = dict(zip(post.coef, get_draws(post.coefficients()).T[:, :, None], strict=True))
    return draws.get(name, 0.0)


def compute_moments(post, rows, choice, prefix=""):
    """Compute the predictor's mean and its variance due to unknown effects, as (draws, rows)."""
    covariates = {"Intercept": np.ones(len(rows))} | {
        k: rows[k].to_numpy() for k in ("x", "treated")
    }
    eta = sum(get_named_draws(post, prefix + name) * values for name, values in covariates.items())
    variance = np.zeros(eta.shape)
    effects, components = post.random_effects(), post.variance_components()
    effect_draws, component_draws = get_draws(effects), get_draws(components)
    for group in dict.fromkeys(effects["group"]) if choice != "zero" else ():
        is_known = rows[group].isin(DATA[group]).to_numpy() & (choice == "conditional")
        for index in np.flatnonzero(effects["group"] == group):
            is_used = is_known & (rows[group] == effects["level"][index]).to_numpy(bool, na_value=0)
            eta = eta + effect_draws[:, [index]] * is_used * covariates[effects["term"][index]]
        indices = np.flatnonzero(components["group"] == group)
        values = component_draws[:, indices].T[:, :, None]
        terms = [term[3:-1] for term in components["term"][indices] if term.startswith("sd")]
        loadings = [sd * covariates[term] for sd, term in zip(values, terms, strict=False)]
        total = sum(np.square(loading) for loading in loadings)
        if len(terms) == 2:
            total = total + 2 * values[2] * loadings[0] * loadings[1]
        variance += total * ~is_known
    return eta, variance


def predict_directly(post, rows, choice):
    """Compute the predictions, with shape (draws, rows, outcomes)."""
    eta, variance = compute_moments(post, rows, choice, "count:" * ("hurdle" in post.family))
    if post.family == "gaussian":
        return eta[..., None]
    if post.family == "poisson":
        return np.exp(eta + variance / 2)[..., None]
    nodes, weights = (NODES, WEIGHTS) if variance.any() else (np.zeros(1), np.ones(1))
    eta = eta + np.sqrt(variance) * nodes[:, None, None]
    if post.family == "ordinal":
        cdf = [special.expit(get_named_draws(post, name) - eta) for name in ("0|1", "1|2")]
        outcomes = [cdf[0], cdf[1] - cdf[0], 1 - cdf[1]]
    elif post.family == "binomial":
        outcomes = [special.expit(eta)]
    else:
        positive = special.expit(compute_moments(post, rows, "zero", "zero:")[0])
        outcomes = [positive * np.exp(eta) / -np.expm1(-np.exp(eta))]
    return np.stack([np.tensordot(weights, values, 1) for values in outcomes], -1)


def average_directly(post, choice, **columns):
    return predict_directly(post, DATA.assign(**columns), choice).mean(1)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("name", MODELS)
def test_predictions_match_draws(name, choice):
    post = get_posterior(name)
    actual = post.predict(NEW_ROWS, random_effects=choice)
    expected = predict_directly(post, NEW_ROWS, choice).reshape(30, -1)
    assert_close(get_draws(actual), expected, 1e-5)
    assert_close(actual["estimate"], np.median(expected, 0), 1e-5)
    assert_close(actual["std_error"], expected.std(0, ddof=1), 1e-5)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("name", MODELS)
def test_average_effects_match_draws(name, choice):
    post, step = get_posterior(name), 1e-4
    high, low = (average_directly(post, choice, x=DATA["x"] + sign * step) for sign in (1, -1))
    treated, control = (average_directly(post, choice, treated=value) for value in (1, 0))
    expected = np.hstack([(high - low) / (2 * step), treated - control])
    actual = get_draws(post.effects(["x", "treated"], random_effects=choice))
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-6 if choice == "marginal" else 1e-8)


def test_defaults_are_those_of_likelihood_fits():
    post = get_posterior("logit")
    assert_close(get_draws(post.margins()), average_directly(post, "marginal"))
    assert_close(get_draws(post.predict()), predict_directly(post, DATA, "conditional")[..., 0])


def test_contrast_of_groups_uses_their_joint_draws():
    post = get_posterior("slopes")
    margins = post.margins({"g": ["g1", "g4"]}, random_effects="conditional")
    first, second = (average_directly(post, "conditional", g=level) for level in ("g1", "g4"))
    assert_close(get_draws(margins.contrast(compare="ratio")), second / first, 1e-10)


@pytest.mark.parametrize("name", ["logit", "slopes", "poisson", "hurdle"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"by": "treated", "variables": "x"},
        {"at": {"treated": [0, 1]}, "variables": "x", "compare": "eyex"},
        {"at": {"x": [-1, 0, 2]}, "variables": "treated", "compare": "ratio"},
        {"variables": "x", "change": 0.5, "data": DATA.replace({"g": {"g1": "new", "g2": "new"}})},
    ],
)
def test_interpolated_averages_equal_direct_ones(name, arguments, set_options):
    post = get_posterior(name)
    actual = post.effects(**arguments, random_effects="conditional")
    set_options(min_interpolation_points=1000)
    expected = post.effects(**arguments, random_effects="conditional")
    tolerance = 1e-6 if "data" in arguments else 1e-10
    np.testing.assert_allclose(actual.draws, expected.draws, tolerance, tolerance)


@pytest.mark.parametrize("name", ["slopes", "ordinal"])
def test_tabulated_marginal_means_equal_integrals(name, set_options):
    post, rows = get_posterior(name), pd.DataFrame({"x": [-40, -9, 0.1, 3, 60], "treated": 1})
    predictions, effects = post.predict(rows).draws, post.effects().draws
    set_options(min_tabulated_integrals=0)
    np.testing.assert_allclose(post.predict(rows).draws, predictions, 2e-6)
    # An effect is a difference, which can be arbitrarily near zero.
    assert 0 < np.abs(post.effects().draws - effects).max() < 1e-7


def test_single_level_averages_are_interpolated_accurately(set_options):
    post = gk.bayes_glm("event ~ ns(x, 3) * treated", DATA, "binomial", draws=20, seed=1)
    expected = post.effects().draws
    set_options(min_interpolated_predictions=0)
    actual = post.effects().draws
    assert not np.array_equal(actual, expected)
    np.testing.assert_allclose(actual, expected, 0, 1e-11)


@pytest.mark.parametrize("choice", CHOICES)
def test_dose_is_root_by_draw(choice):
    post = get_posterior("logit")
    levels = {"g": "g2", "h": "h03"}
    at = {"treated": 1} | (levels if choice == "conditional" else {})
    doses = get_draws(post.dose("x", 0.7, at=at, random_effects=choice))[:, 0]
    rows = pd.DataFrame({"x": doses, "treated": 1} | levels)
    assert_close(predict_directly(post, rows, choice)[..., 0].diagonal(), [0.7] * 30)


@pytest.mark.parametrize("choice", CHOICES)
def test_normal_prediction_interval_has_quantiles_of_mixture(choice):
    post = get_posterior("linear")
    actual = post.predict(NEW_ROWS, interval="prediction", random_effects=choice)
    eta, variance = compute_moments(post, NEW_ROWS, choice)
    deviation = np.sqrt(variance + np.square(get_draws(post.variance_components())[:, -1:]))
    for column, probability in (("conf_low", 0.025), ("conf_high", 0.975)):
        assert_close(
            stats.norm.cdf(actual[column], eta, deviation).mean(0), [probability] * 3, 1e-4
        )


def test_count_prediction_interval_has_quantiles_of_mixture():
    post = get_posterior("poisson")
    actual = post.predict(NEW_ROWS, interval="prediction", level=0.8)
    eta, variance = compute_moments(post, NEW_ROWS, "conditional")
    means = np.exp(eta + np.sqrt(variance) * NODES[:, None, None])
    cdf = np.array([WEIGHTS @ stats.poisson.cdf(y, means).mean(1) for y in range(30)])
    assert actual["conf_low"].tolist() == (cdf < 0.1).sum(0).tolist()
    assert actual["conf_high"].tolist() == (cdf < 0.9).sum(0).tolist()


def test_binary_prediction_interval_excludes_only_rare_outcomes():
    post, rows = get_posterior("logit"), pd.DataFrame({"x": np.linspace(-8, 8, 41), "treated": 0})
    actual = post.predict(rows, interval="prediction")
    means = predict_directly(post, rows.assign(g="new", h="new"), "marginal")[..., 0].mean(0)
    assert actual["conf_low"].tolist() == (means > 0.975).tolist()
    assert actual["conf_high"].tolist() == (means > 0.025).tolist()


def test_continuous_prediction_interval_integrates_new_group():
    post = sample_posterior("I(exp(y / 3)) ~ x + treated + (1 | g)", "gamma", link="log")
    actual = post.predict(NEW_ROWS, interval="prediction")["conf_high"]
    eta, variance = compute_moments(post, NEW_ROWS, "conditional")
    means = np.exp(eta + np.sqrt(variance) * NODES[:, None, None])
    dispersion = post.uncertainty.dispersion[:, None]
    cdf = stats.gamma.cdf(actual, 1 / dispersion, scale=means * dispersion)
    np.testing.assert_allclose(WEIGHTS @ cdf.mean(1), 0.975, atol=1e-3)


def test_transformed_outcome_has_lognormal_mean_by_draw():
    post = sample_posterior("log(count + 1) ~ x + treated + (1 | g)", "gaussian")
    eta, variance = compute_moments(post, NEW_ROWS, "conditional")
    variance += np.square(get_draws(post.variance_components())[:, -1:])
    actual = post.predict(NEW_ROWS, scale="outcome", interval="prediction")
    assert_close(get_draws(actual), np.expm1(eta + variance / 2))
    cdf = stats.norm.cdf(np.log1p(actual["conf_high"]), eta, np.sqrt(variance))
    assert_close(cdf.mean(0), [0.975] * 3, 1e-4)


def test_aliased_columns_give_only_identified_predictions():
    data = DATA.assign(copy=DATA["treated"])
    formula = "event ~ x + treated + copy + (1 | g)"
    post = gk.bayes_glm(formula, data, "binomial", chains=1, draws=30, warmup=40, seed=1)
    for choice in CHOICES:
        actual = get_draws(post.predict(NEW_ROWS.assign(copy=[0, 1, 0]), random_effects=choice))
        expected = predict_directly(post, NEW_ROWS, choice)[..., 0] * [1, 1, np.nan]
        assert_close(actual, expected, 1e-5)
        effects = post.effects(["x", "treated"], random_effects=choice)
        assert np.isnan(effects["estimate"]).tolist() == [False, True]


def test_batch_predictions_equal_those_in_memory(tmp_path):
    post, path = get_posterior("logit"), tmp_path / "predictions.csv"
    post.predict(NEW_ROWS, to=path)
    expected = np.median(predict_directly(post, NEW_ROWS, "conditional")[..., 0], 0)
    assert_close(pd.read_csv(path)["estimate"], expected, 1e-5)


def test_multinomial_marginal_probabilities_match_quadrature():
    post = sample_posterior("factor(grade) ~ x + (1 | g)", "multinomial")
    first_sd, second_sd, correlation = get_draws(post.variance_components()).T
    u, v = NODES[:, None, None], NODES[:, None]
    effects = [first_sd * u, second_sd * (correlation * u + np.sqrt(1 - correlation**2) * v)]
    coefficients = get_draws(post.coefficients()).T.reshape(2, 2, -1)
    etas = [a + 0.5 * b + effect for (a, b), effect in zip(coefficients, effects, strict=True)]
    probabilities = special.softmax(np.stack(np.broadcast_arrays(0.0, *etas), -1), -1)
    expected = np.einsum("u,v,uvdk->dk", WEIGHTS, WEIGHTS, probabilities)
    np.testing.assert_allclose(get_draws(post.margins({"x": 0.5})), expected, atol=3e-4)


def test_multinomial_marginal_slope_includes_that_of_covariance():
    family, priors = gk.families.Multinomial(reference=1), {"sd": gk.LogNormal(0, 0.3)}
    post = gk.bayes_glm(
        "grade ~ x + (1 + x | g)", DATA, family, priors=priors, prior_only=True, draws=10, seed=1
    )
    high, low = (post.margins({"x": 0.5 + step}, outcome=[2, 1]).draws for step in (1e-6, -1e-6))
    actual = post.effects("x", at={"x": 0.5}, outcome=[2, 1]).draws
    np.testing.assert_allclose(actual, (high - low) / 2e-6, atol=1e-7)
    # With negligible variances, each category has its probability at zero effects.
    priors = {"sd": gk.LogNormal(-9, 0.1)}
    post = gk.bayes_glm(
        "grade ~ x + (1 | g)", DATA, family, priors=priors, prior_only=True, draws=10, seed=1
    )
    assert_close(post.margins().draws, post.margins(random_effects="zero").draws, 1e-6)


def test_tabulated_slope_is_zero_where_probability_rounds_to_one(set_options):
    priors = {"x": gk.Normal(1, 0.1), "sd": gk.LogNormal(-1, 0.2)}
    post = gk.bayes_glm(
        "event ~ x + (1 | g)",
        DATA,
        "binomial",
        "cloglog",
        priors=priors,
        prior_only=True,
        draws=10,
        seed=1,
    )
    expected = post.effects(at={"x": [-1000, 0, 20]}).draws
    set_options(min_tabulated_integrals=0)
    np.testing.assert_allclose(post.effects(at={"x": [-1000, 0, 20]}).draws, expected, atol=1e-6)


@pytest.mark.parametrize("family", ["poisson", "hurdle_poisson"])
def test_huge_standard_deviation_leaves_median_and_interval(family):
    priors = {"sd": gk.LogNormal(1, 1.8), "slopes": gk.Normal(0, 0.2)}
    post = gk.bayes_glm(
        "count ~ treated + (1 | g)", DATA, family, priors=priors, prior_only=True, draws=25, seed=2
    )
    sds = get_draws(post.variance_components())
    assert sds.max() > 40
    actual = post.effects(level=0.5)
    assert np.isfinite([actual[name] for name in ("estimate", "conf_low", "conf_high")]).all()
    if family == "poisson":
        intercept, slope = (get_named_draws(post, name) for name in ("Intercept", "treated"))
        with np.errstate(over="ignore"):
            expected = np.exp(intercept + sds**2 / 2) * np.expm1(slope)
        assert_close(actual["estimate"], [np.median(expected)])
