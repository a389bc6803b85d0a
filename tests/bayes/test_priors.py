"""Prior distributions, their assignment to parameters, and improper posteriors."""

import numpy as np
import pytest
from scipy import special, stats

import glmkit as gk
from glmkit.bayes.mode import find_mode
from glmkit.bayes.prior_assignment import assign_priors
from glmkit.bayes.priors import to_prior
from glmkit.execution.threads import limit_blas_threads
from glmkit.families import Gamma
from glmkit.jets import seed_jets
from glmkit.model.basis import WorkingBasis
from glmkit.model.model_data import ModelData

from support import force_code_path, load_reference_data

DISTRIBUTIONS = {
    gk.Normal(1, 2): stats.norm(1, 2),
    gk.StudentT(3, -1, 0.5): stats.t(3, -1, 0.5),
    gk.Cauchy(0.1, 2.5): stats.cauchy(0.1, 2.5),
    gk.Laplace(1, 1 / 3): stats.laplace(1, 1 / 3),
    gk.Exponential(4): stats.expon(scale=0.25),
    gk.Gamma(2.5, 3): stats.gamma(2.5, scale=1 / 3),
    gk.LogNormal(-0.5, 0.7): stats.lognorm(0.7, scale=np.exp(-0.5)),
    gk.HalfNormal(2): stats.halfnorm(scale=2),
    gk.HalfStudentT(1, 3): stats.halfcauchy(scale=3),
    gk.HalfCauchy(0.5): stats.halfcauchy(scale=0.5),
}
SEPARATED = {"x": [1.0, 2, 3, 4, 5, 6], "y": [0, 0, 0, 1, 1, 1]}


def fit_posterior(formula, family="binomial", data=None, **options):
    data = load_reference_data("bayes") if data is None else data
    return gk.bayes_glm(formula, data, family, seed=1, **options)


def get_priors(fit):
    return dict(zip(fit.priors["term"], fit.priors["prior"]))


def build_grouped_data(level_count=6):
    generator, rows = np.random.default_rng(0), np.arange(60)
    x, g = generator.normal(size=60), rows % level_count
    y = x + generator.normal(size=level_count)[g] + generator.normal(size=60)
    return {"x": x, "g": g, "h": rows // 12, "year": 2000 + rows // 6, "y": y, "sd": x**2}


def assign_grouped_priors(formula, priors, family="gaussian", data=None):
    """Return the priors that a posterior would have, by name, without sampling it."""
    data = build_grouped_data() if data is None else data
    model = gk.bayes_glm(formula, data, family, prior_only=True, chains=1, draws=10).model
    basis = WorkingBasis(model.family, model.solution.basis.parts)
    with limit_blas_threads():
        prior_set = assign_priors(model.specification, model.rows, priors, basis, True)
    return {entry.name: entry for entry in prior_set.entries}


@pytest.mark.parametrize("prior", DISTRIBUTIONS, ids=str)
def test_prior_matches_scipy_and_round_trips(prior):
    x, expected = np.array([0.2, 0.9, 3.0]), DISTRIBUTIONS[prior]
    np.testing.assert_allclose(prior.compute_log_density(x), expected.logpdf(x))
    assert stats.kstest(prior.random(np.random.default_rng(0), 2000), expected.cdf).pvalue > 0.001
    assert to_prior(str(prior)) == prior


@pytest.mark.parametrize("prior", DISTRIBUTIONS, ids=str)
def test_kernel_derivatives_match_differences_of_scipy(prior):
    x, step = np.array([0.2, 0.9, 3.0]), 1e-4
    jet = prior.kernel(*seed_jets([x], 2), *vars(prior).values())
    low, middle, high = (DISTRIBUTIONS[prior].logpdf(x + k * step) for k in (-1, 0, 1))
    np.testing.assert_allclose(jet.first[0], (high - low) / (2 * step), rtol=1e-5)
    second_differences = (high - 2 * middle + low) / step**2
    np.testing.assert_allclose(jet.second.get((0, 0), 0), second_differences, atol=1e-4)


@pytest.mark.parametrize("prior", DISTRIBUTIONS, ids=str)
def test_truncated_prior_matches_scipy(prior):
    x, expected = np.array([0.2, 0.9, 3.0]), DISTRIBUTIONS[prior]
    np.testing.assert_allclose(
        prior.compute_log_density(x, is_truncated=True), expected.logpdf(x) - expected.logsf(0)
    )
    draws = prior.draw_positive(np.random.default_rng(0), 2000)
    assert stats.kstest(expected.sf(draws) / expected.sf(0), "uniform").pvalue > 0.001


def test_truncated_draws_are_accurate_in_far_tail():
    draws = gk.Normal(-20, 1).draw_positive(np.random.default_rng(0), 2000)
    assert stats.kstest(draws, stats.truncnorm(20, np.inf, -20).cdf).pvalue > 0.001


@pytest.mark.parametrize(("eta", "size"), [(1, 2), (0.5, 3), (3, 4)])
def test_every_lkj_correlation_has_beta_marginal(eta, size):
    # Lewandowski, Kurowicka and Joe, 2009, section 3.2.
    roots = gk.LKJ(eta).draw_roots(np.random.default_rng(0), 2000, size)
    matrices, shape = roots @ roots.mT, eta - 1 + size / 2
    np.testing.assert_allclose(matrices.diagonal(0, 1, 2), 1)
    for row, column in zip(*np.tril_indices(size, -1)):
        expected = stats.beta(shape, shape, -1, 2)
        assert stats.kstest(matrices[:, row, column], expected.cdf).pvalue > 0.001


def test_lkj_density_is_normalized():
    root = np.array([[1, 0], [0.6, 0.8]])
    assert gk.LKJ(2.5).compute_log_density(root) == pytest.approx(
        stats.beta(2.5, 2.5, -1, 2).logpdf(0.6)
    )
    # The 3 by 3 correlation matrices have the volume pi^2 / 2.
    assert gk.LKJ(1).compute_log_density(np.eye(3)) == pytest.approx(-np.log(np.pi**2 / 2))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("half_t(3, 2.5)", gk.HalfStudentT(3, 2.5)),
        ("half-t(3, 0, 2.5)", gk.HalfStudentT(3, 2.5)),
        ("HalfStudentT(4)", gk.HalfStudentT(4, 1)),
        ("half_normal(0, 2)", gk.HalfNormal(2)),
        ("half_cauchy(5)", gk.HalfCauchy(5)),
        ("lkj_corr(2)", gk.LKJ(2)),
        ("lkj_corr_cholesky(2)", gk.LKJ(2)),
        ("log_normal(0, 1)", gk.LogNormal(0, 1)),
        ("double_exponential(0, 2)", gk.Laplace(0, 2)),
        ("StudentT(3, 0, 1)", gk.StudentT(3)),
    ],
)
def test_other_spellings_are_parsed(text, expected):
    assert to_prior(text) == expected


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ("norml(0, 1)", "Did you mean 'normal'"),
        ("normal(0, -1)", "above 0"),
        ("normal(0, nan)", "finite"),
        ("normal(a)", r"normal\(location, scale\)"),
        ("student_t", "df"),
        (2.5, "not a prior"),
        ({"intercept": "flat"}, "Did you mean 'Intercept'"),
        ({"sigma": "flat"}, "key 'sigma'"),
        ({"Intercept": "exponential(1)"}, "not for Intercept"),
        ({"Intercept": "half_normal(1)"}, "not for Intercept"),
        ("half_normal(1, 2)", r"half_normal\(scale\)"),
        ("gamma", r"gamma\(shape, rate\)"),
        (Gamma(), "a family, not a prior"),
        (gk.LKJ(2), "key 'cor'"),
        ({"z": "lkj(2)"}, "not for z"),
        ({"sd": "exponential(1)"}, "needs a group-level term"),
    ],
)
def test_invalid_priors_raise(priors, message):
    with pytest.raises(gk.RequestError, match=message):
        fit_posterior("event ~ z", priors=priors)


def test_most_specific_key_has_precedence():
    priors = {
        "g[c]": "cauchy(0, 3)",
        "g": "laplace",
        "slopes": gk.Normal(0, 2),
        "sigma": "normal(0, 30)",
    }
    actual = get_priors(fit_posterior("amount ~ z + g", "gaussian", priors=priors))
    del actual["Intercept"]
    assert actual == {
        "z": "normal(0, 2)",
        "g[b]": "laplace(0, 1)",
        "g[c]": "cauchy(0, 3)",
        "sigma": "normal(0, 30)",
    }


def test_specific_covariance_key_overrides_general_key():
    priors = {"sd": "exponential(1)", "sd(g)": "half_normal(2)", "sd(x|g)": "gamma(2, 3)"}
    actual = assign_grouped_priors("y ~ (x | g) + (x | h)", priors | {"cor(h)": gk.LKJ(2)})
    assert {name: str(entry.prior) for name, entry in actual.items() if "(" in name} == {
        "sd(Intercept | g)": "half_normal(2)",
        "sd(x | g)": "gamma(2, 3)",
        "cor(g)": "lkj(1)",
        "sd(Intercept | h)": "exponential(1)",
        "sd(x | h)": "exponential(1)",
        "cor(h)": "lkj(2)",
    }


def test_default_sd_priors_scale_with_outcome_and_column():
    data = build_grouped_data()
    actual, scale = assign_grouped_priors("y ~ (x | g)", None), 2.5 * data["y"].std(ddof=1)
    assert actual["sd(Intercept | g)"].prior.scale == pytest.approx(scale)
    assert actual["sd(x | g)"].prior.scale == pytest.approx(scale / data["x"].std())


def test_blocks_of_one_factor_have_distinct_correlation_keys():
    priors = {"cor": "flat", "cor(Intercept, x | g)": "lkj(3)"}
    actual = assign_grouped_priors("y ~ (x | g) + (0 + sd + h | g)", priors)
    assert actual["cor(Intercept, x | g)"].prior == gk.LKJ(3)
    assert actual["cor(sd, h | g)"].prior == gk.LKJ(1)


def test_term_named_sd_has_precedence_over_covariance_key():
    actual = assign_grouped_priors("y ~ sd + (1 | g)", {"sd": "laplace", "(sd)": "exponential"})
    assert actual["sd"].prior == gk.Laplace()
    assert actual["sd(Intercept | g)"].prior == gk.Exponential()


@pytest.mark.parametrize(
    ("priors", "expected"),
    [({"cor": "lkj(2)", "sd(year | g)": "exponential"}, True), ({"sd": "exponential"}, False)],
)
def test_intercept_sd_is_centered_only_under_default_prior(priors, expected):
    actual = assign_grouped_priors("y ~ (year | g)", priors)
    assert actual["sd(Intercept | g)"].is_centered == actual["cor(g)"].is_centered == expected


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"sd": "lkj(2)"}, r"not for sd\(Intercept \| g\)"),
        ({"cor": "normal(0, 1)"}, r"correlations cor\(g\)"),
        ({"sd(z | g)": "exponential"}, r"Did you mean 'sd\(x \| g\)'"),
        ({"sd(x|g)": "exponential", "sd(x | g)": "gamma(2)"}, "two keys"),
        ({"sigma": "normal(-100, 1)"}, "no mass above 0"),
    ],
)
def test_invalid_covariance_priors_raise(priors, message):
    with pytest.raises(gk.RequestError, match=message):
        assign_grouped_priors("y ~ (x | g)", priors)


def test_flat_sd_prior_needs_three_groups_with_flat_intercept():
    priors = {"Intercept": "flat", "sd": "flat"}
    actual = assign_grouped_priors("y ~ (1 | g)", priors, data=build_grouped_data(3))
    assert actual["sd(Intercept | g)"].prior == gk.Flat()
    with pytest.raises(gk.RequestError, match=r"improper.*2 of its 2 levels, where 3"):
        assign_grouped_priors("y ~ (1 | g)", priors, data=build_grouped_data(2))


@pytest.mark.parametrize("family", ["binomial", "poisson", "ordinal", "multinomial"])
def test_flat_sd_prior_needs_groups_that_bound_their_effects(family):
    g, y = np.arange(60) % 6, np.zeros(60, int)
    y[0] = 1
    with pytest.raises(gk.RequestError, match=r"improper.*1 of its 6 levels"):
        assign_grouped_priors("y ~ (1 | g)", {"sd": "flat"}, family, {"g": g, "y": y})
    y[1] = 1
    actual = assign_grouped_priors("y ~ (1 | g)", {"sd": "flat"}, family, {"g": g, "y": y})
    assert gk.Flat() in [entry.prior for entry in actual.values()]


@pytest.mark.parametrize("prior", [gk.Gamma(2.5, 3), gk.LogNormal(-0.5, 0.7), gk.HalfNormal(2)])
def test_positive_priors_give_the_posterior_of_quadrature(prior):
    x, y = np.array([-1.0, 0.5, 1, 2, -0.3]), np.array([0.4, 0.9, -0.6, 1.1, -1.2])
    fit = fit_posterior(
        "y ~ 0 + x", "gaussian", {"x": x, "y": y}, priors={"x": prior, "sigma": prior}
    )
    grid = np.linspace(0.01, 8, 400)
    log_priors, residuals = DISTRIBUTIONS[prior].logpdf(grid), y - np.outer(grid, x)
    log_likelihoods = stats.norm.logpdf(residuals[:, None], scale=grid[:, None]).sum(2)
    masses = special.softmax(log_likelihoods + log_priors + log_priors[:, None])
    for name, expected in {"x": masses.sum(1) @ grid, "sigma": masses.sum(0) @ grid}.items():
        assert abs(fit.draws[name].mean() - expected) < 0.07 * fit.draws[name].std()


@pytest.mark.parametrize("prior", [gk.Gamma(2.5, 3), gk.LogNormal(-0.5, 0.7)])
def test_prior_of_theta_gives_the_posterior_of_quadrature(prior):
    y, grid = np.array([0, 3, 0, 1, 7, 0, 2]), np.linspace(0.005, 8, 800)
    fit = fit_posterior("y ~ 0", "negbin", {"y": y}, priors={"theta": prior})
    log_likelihoods = stats.nbinom.logpmf(y[:, None], grid, grid / (grid + 1)).sum(0)
    expected = special.softmax(log_likelihoods + DISTRIBUTIONS[prior].logpdf(grid)) @ grid
    assert abs(fit.draws["theta"].mean() - expected) < 0.07 * fit.draws["theta"].std()


def test_prior_key_can_select_one_part():
    actual = get_priors(
        fit_posterior("clumped ~ z", "hurdle_poisson", priors={"zero:z": "normal(0, 0.3)"})
    )
    assert actual["zero:z"] == "normal(0, 0.3)" != actual["count:z"]


@pytest.mark.parametrize(
    ("family", "link", "power"),
    [("gaussian", None, 1), ("gamma", "identity", 1), ("gamma", None, -1), ("gamma", "log", 0)],
)
def test_defaults_do_not_depend_on_units(family, link, power):
    data = load_reference_data("bayes")
    rescaled_data = data.assign(amount=data["amount"] * 1e6, x=data["x"] / 1e3 + 1e3)
    original, rescaled = (
        fit_posterior("amount ~ x", family, frame, link=link) for frame in (data, rescaled_data)
    )
    difference = rescaled.coef["x"] / (1e3 * 1e6**power) - original.coef["x"]
    assert abs(difference) < 0.1 * original.draws["x"].std()


def test_hundreds_of_levels_have_the_conjugate_mode():
    level_count = 320
    y = np.random.default_rng(0).normal(1, 1, (3, level_count))
    data = {"y": y.ravel(), "g": np.arange(y.size) % level_count}
    model = gk.glm("y ~ 0 + factor(g)", data).model
    with limit_blas_threads():
        mode = find_mode(
            ModelData(
                specification=model.specification, row_counts=model.row_counts, rows=model.rows
            ),
            "normal(0, 2)",
        )
        gradient = mode.log_posterior.compute_values_and_gradients(mode.position[None])[1]
    variance = np.exp(2 * mode.position[-1])
    np.testing.assert_allclose(mode.model.parameters, y.sum(0) / (3 + variance / 4), atol=1e-7)
    np.testing.assert_allclose(gradient, 0, atol=1e-5)


def test_coded_factors_get_the_same_defaults():
    expected = get_priors(fit_posterior("amount ~ x * g", "gaussian"))
    with force_code_path("coded blocks"):
        assert get_priors(fit_posterior("amount ~ x * g", "gaussian")) == expected


@pytest.mark.parametrize(
    ("formula", "family", "data", "priors", "message"),
    [
        ("y ~ x", "binomial", SEPARATED, "flat", "x is flat, and there is separation"),
        ("y ~ x", "ordinal", SEPARATED | {"y": [1, 1, 2, 2, 3, 3]}, "flat", "separation"),
        ("y ~ g", "poisson", {"g": list("aabb"), "y": [2, 3, 0, 0]}, "flat", r"g\[b\] is flat"),
        ("clumped ~ x", "negbin", None, {"theta": "flat"}, "theta is flat"),
        ("clumped ~ x", "negbin", None, {"log(theta)": "flat"}, "positive limit"),
        ("clumped ~ 1", "zero_inflated_negbin", None, "flat", "zero:Intercept"),
    ],
)
def test_improper_posterior_raises(formula, family, data, priors, message):
    with pytest.raises(gk.RequestError, match=f"improper.*{message}"):
        fit_posterior(formula, family, data, priors=priors)


def test_separation_under_proper_prior_is_noted_in_results():
    with pytest.warns(gk.GlmWarning, match="set by the priors"):
        fit = fit_posterior("y ~ x", data=SEPARATED, priors={"Intercept": "flat"})
    assert np.isfinite(fit.coef["x"])
    assert "separation" in " ".join(fit.effects().notes)


def test_default_priors_that_outweigh_the_data_warn():
    year = np.arange(1990.0, 2020)
    y = (year - 2005) ** 2 + np.random.default_rng(0).normal(size=30)
    with pytest.warns(gk.GlmWarning, match="default priors outweigh"):
        fit_posterior("y ~ year + square", "gaussian", {"year": year, "square": year**2, "y": y})


@pytest.mark.parametrize(
    "terms",
    ["year + I(year^2)", "poly(year, 2, raw = TRUE)", "year * I(year > 2005)", "arm * year"],
)
def test_default_priors_do_not_shrink_powers_or_interactions_of_uncentered_variable(terms):
    year, is_treated = np.repeat(np.arange(1990.0, 2020), 2), np.tile([0, 1], 30)
    columns = {
        "year * I(year > 2005)": [year, year > 2005, (year - 2005) * (year > 2005)],
        "arm * year": [is_treated, year, is_treated * (year - 2005)],
    }.get(terms, [year, (year - 2005) ** 2])
    y = columns[-1] + np.random.default_rng(0).normal(size=60)
    expected = np.linalg.lstsq(np.column_stack([np.ones(60), *columns]), y)[0][-1]
    data = {"year": year, "arm": np.array(["a", "b"])[is_treated], "y": y}
    draws = fit_posterior(f"y ~ {terms}", "gaussian", data).coefficients().draws[..., -1]
    assert abs(draws.mean() - expected) < 0.25 * draws.std()


def test_prior_predictive_has_the_priors_variance():
    priors = {"Intercept": "normal(200, 3)", "z": "normal(0, 2)", "sigma": "exponential(0.5)"}
    outcomes = fit_posterior("amount ~ z", "gaussian", priors=priors).prior_predictive(
        40_000, seed=1
    )
    z = load_reference_data("bayes")["z"]
    np.testing.assert_allclose(outcomes.mean(1), 200, atol=0.2)
    np.testing.assert_allclose(outcomes.var(1), 9 + 4 * (z - z.mean()) ** 2 + 8, rtol=0.06)
    with pytest.raises(gk.RequestError, match="flat"):
        fit_posterior("event ~ z", priors="flat").prior_predictive()
