"""Both samplers against quadrature and long rstanarm runs, to within Monte Carlo error."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import glmkit as gk
from glmkit.bayes.convergence import compute_convergence_statistics, compute_monte_carlo_error
from glmkit.families import FAMILIES

from support import load_reference, load_reference_data

pytestmark = pytest.mark.filterwarnings("ignore:.*(set by the priors|diverged)")
BOTH_SAMPLERS = pytest.mark.parametrize(
    "sampler", ["independence", pytest.param("nuts", marks=pytest.mark.slow)]
)
SAMPLER_OPTIONS = {"independence": {"draws": 4000}, "nuts": {"draws": 600, "warmup": 150}}

# Under a probit, rstanarm widens even the scales that it is given.
PROBIT_SCALE = stats.norm.pdf(0) / stats.logistic.pdf(0)
RSTANARM_CASES = {
    "steep": ("event ~ x + g", "binomial", None, None),
    "linear": ("amount ~ x * z + g", "gaussian", None, None),
    "rates": ("count ~ x + g + offset(log(time))", "poisson", None, "laplace(0, 0.5)"),
    "clumped": ("clumped ~ x", "negbin", None, {"theta": "exponential(1)"}),
    "grouped": (
        "cbind(successes, trials - successes) ~ x + z",
        "binomial",
        "probit",
        {"slopes": gk.StudentT(4, 0, 0.2 * PROBIT_SCALE), "Intercept": gk.Cauchy(0, PROBIT_SCALE)},
    ),
}


def assert_summaries_match(draws, mean, sd, low, high, errors=(0, 0, 0, 0)):
    """Each summary is within four combined Monte Carlo errors of the draws and the reference."""

    def compute_error(values):
        with np.errstate(all="ignore"):
            return compute_monte_carlo_error(1.0 * values[..., None])[0]

    assert compute_convergence_statistics(draws[..., None]).min_ess > 300
    assert abs(draws.mean() - mean) < 4 * np.hypot(compute_error(draws), errors[0])
    squares = np.square(draws - mean)
    assert abs(draws.std() - sd) < 4 * np.hypot(compute_error(squares) / (2 * sd), errors[1])
    for bound, probability, reference_error in ((low, 0.025, errors[2]), (high, 0.975, errors[3])):
        tolerance = 4 * compute_error(draws < bound)
        minimum, maximum = np.quantile(
            draws, np.clip([probability - tolerance, probability + tolerance], 0, 1)
        )
        assert minimum - 3 * reference_error <= bound <= maximum + 3 * reference_error


def assert_matches_grid(fit, log_density, axes):
    """``log_density`` takes a grid of each of the named ``axes``."""
    log_densities = log_density(*np.meshgrid(*axes.values(), indexing="ij", sparse=True))
    mass = np.exp(log_densities - log_densities.max())
    for k, (name, axis) in enumerate(axes.items()):
        masses = np.moveaxis(mass, k, 0).reshape(len(axis), -1).sum(1) / mass.sum()
        mean = masses @ axis
        bounds = np.interp([0.025, 0.975], masses.cumsum() - masses / 2, axis)
        errors = (0, 0, *[(axis[1] - axis[0]) / 20] * 2)
        assert_summaries_match(
            fit.draws[name], mean, np.sqrt(masses @ (axis - mean) ** 2), *bounds, errors
        )


def fit_posterior(formula, data, family, sampler, **options):
    return gk.bayes_glm(
        formula, data, family, seed=1, sampler=sampler, **SAMPLER_OPTIONS[sampler], **options
    )


def compute_logit_log_likelihood(x, y, a, b):
    return sum(
        special.log_expit((2 * y_value - 1) * (a + b * x_value)) for x_value, y_value in zip(x, y)
    )


@pytest.mark.parametrize(
    ("name", "sampler"),
    [
        *((name, "independence") for name in RSTANARM_CASES),
        ("steep", "nuts"),
        *(
            pytest.param(name, "nuts", marks=pytest.mark.slow)
            for name in ("clumped", "linear", "rates", "grouped")
        ),
    ],
)
def test_posterior_matches_rstanarm(name, sampler):
    formula, family, link, priors = RSTANARM_CASES[name]
    fit = fit_posterior(
        formula, load_reference_data("bayes"), family, sampler, link=link, priors=priors
    )
    expected = pd.DataFrame(load_reference("bayes")["models"][name]["table"])
    assert fit.sampler == sampler
    assert len(fit.draws) >= len(expected)
    for draws, (_, row) in zip(fit.draws.values(), expected.iterrows()):
        errors = row[["mcse_mean", "mcse_sd", "mcse_q2.5", "mcse_q97.5"]].tolist()
        assert_summaries_match(draws, *row[["mean", "sd", "q2.5", "q97.5"]], errors)


@pytest.mark.parametrize("name", ["steep", "linear", "clumped"])
def test_default_priors_match_rstanarm(name):
    formula, family, _, priors = RSTANARM_CASES[name]
    fit = gk.bayes_glm(formula, load_reference_data("bayes"), family, priors=priors, seed=1)
    expected = load_reference("bayes")["models"][name]
    scales = [
        entry.prior.scale for entry in fit.uncertainty.priors.parameter_priors[: len(fit.coef)]
    ]
    expected_scales = np.append(expected["intercept_scale"] or 2.5, expected["slope_scales"])
    np.testing.assert_allclose(scales, expected_scales, 1e-6)


@pytest.mark.parametrize("name", RSTANARM_CASES)
def test_loo_and_r_squared_match_rstanarm(name):
    formula, family, link, priors = RSTANARM_CASES[name]
    fit = fit_posterior(
        formula, load_reference_data("bayes"), family, "independence", link=link, priors=priors
    )
    expected = load_reference("bayes")["models"][name]
    with warnings.catch_warnings(action="ignore", category=gk.GlmWarning):
        loo = fit.loo()
    np.testing.assert_allclose([loo.elpd, loo.p_loo], expected["loo"][:2], atol=0.25)
    np.testing.assert_allclose(loo.std_error, expected["loo_error"], rtol=0.05)
    is_stable = loo.pareto_k < 0.5
    np.testing.assert_allclose(
        loo.pointwise[is_stable], np.array(expected["pointwise"])[is_stable], atol=0.06
    )
    if expected["r_squared"]:
        assert fit.r_squared()["estimate"].tolist() == pytest.approx(
            expected["r_squared"], abs=0.006
        )


@BOTH_SAMPLERS
def test_flat_prior_logit_matches_quadrature(case_data, sampler):
    data = pd.read_csv(case_data / "polis.csv")
    assert_matches_grid(
        fit_posterior("PA ~ RATIO", data, "binomial", sampler, priors="flat"),
        lambda a, b: compute_logit_log_likelihood(data["RATIO"], data["PA"], a, b),
        {"Intercept": np.linspace(-3, 28, 400), "RATIO": np.linspace(-1.7, 0.1, 400)},
    )


@BOTH_SAMPLERS
@pytest.mark.parametrize("has_overlap", [True, False])
def test_separated_logit_matches_quadrature(sampler, has_overlap):
    x = np.linspace(-2, 2, 12)
    y = np.array([0] * 5 + ([1, 0] if has_overlap else [0, 1]) + [1] * 5)
    assert_matches_grid(
        fit_posterior("y ~ x", {"x": x, "y": y}, "binomial", sampler, priors=gk.Normal(0, 10)),
        lambda a, b: (
            compute_logit_log_likelihood(x, y, a, b) - (a / 2.5) ** 2 / 2 - (b / 10) ** 2 / 2
        ),
        {"Intercept": np.linspace(-12, 12, 300), "x": np.linspace(-2, 55, 500)},
    )


@BOTH_SAMPLERS
def test_rare_ordinal_category_matches_quadrature(sampler):
    cells = {"x": [-1, -1, 1, 1, 1], "y": [1, 3, 1, 2, 3], "n": [7, 3, 2, 1, 7]}

    def log_density(b, low, high):
        total = (
            stats.norm.logpdf(b) + stats.t.logpdf(low, 3, 0, 2.5) + stats.t.logpdf(high, 3, 0, 2.5)
        )
        for x, y, count in zip(*cells.values()):
            cumulative = [0, special.expit(low - b * x), special.expit(high - b * x), 1]
            total = total + count * np.log(np.maximum(cumulative[y] - cumulative[y - 1], 1e-300))
        return total

    axis = np.linspace(-3.5, 3.5, 140)
    assert_matches_grid(
        fit_posterior("y ~ x", cells, "ordinal", sampler, priors="normal(0, 1)", frequency="n"),
        log_density,
        {"x": np.linspace(-1.5, 3.5, 80), "1|2": axis, "2|3": axis},
    )


@pytest.mark.parametrize("sampler", ["independence", "nuts"])
def test_positive_slope_prior_matches_quadrature(sampler):
    x, y = np.linspace(-1, 1, 10), np.array([1, 0, 1, 1, 0, 0, 1, 0, 1, 0])
    assert_matches_grid(
        fit_posterior("y ~ x", {"x": x, "y": y}, "binomial", sampler, priors=gk.Exponential(1)),
        lambda a, b: compute_logit_log_likelihood(x, y, a, b) - (a / 2.5) ** 2 / 2 - b,
        {"Intercept": np.linspace(-4, 4, 200), "x": np.arange(0.005, 6, 0.01)},
    )


def build_prior_conflict(slope):
    """Return the options of a fit whose slope conflicts with its prior, and its posterior."""
    x = np.linspace(-1, 1, 20)
    y = slope * x + 0.1 * np.cos(7 * x)
    sigma = np.geomspace(0.02, 300, 600)[:, None]
    slopes = np.linspace(-4, 22, 13_001)
    squares = np.square(y - y.mean() - slopes[:, None] * x).sum(1)
    # The flat intercept integrates to one factor of sigma, and the grid's spacing gives another.
    log_densities = -18 * np.log(sigma) - squares / sigma**2 / 2 - sigma / 10 - slopes**2 / 2
    mass = np.exp(log_densities - log_densities.max()).sum(0)
    priors = {"x": gk.Normal(0, 1), "Intercept": "flat", "sigma": gk.Exponential(0.1)}
    return {"data": {"x": x, "y": y}, "priors": priors}, slopes, mass / mass.sum()


@pytest.mark.parametrize("slope", [11.0, 12.6, 13.0, 100.0])
def test_prior_conflict_gives_two_modes(slope):
    options, slopes, mass = build_prior_conflict(slope)
    draws = gk.bayes_glm("y ~ x", seed=1, **options).draws["x"]
    assert (draws > 8).mean() == pytest.approx(mass[slopes > 8].sum(), abs=0.03)
    assert abs(draws.mean() - mass @ slopes) < 4 * compute_monte_carlo_error(draws[..., None])[0]


@pytest.mark.slow
def test_nuts_samples_both_modes_of_a_prior_conflict():
    options, slopes, mass = build_prior_conflict(12.6)
    draws = gk.bayes_glm(
        "y ~ x", seed=1, sampler="nuts", **SAMPLER_OPTIONS["nuts"], **options
    ).draws["x"]
    assert (draws > 8).mean() == pytest.approx(mass[slopes > 8].sum(), abs=0.04)


def test_mode_on_boundary_matches_quadrature():
    x, y = np.array([0.0, 0, 1, 1, 2, 2]), np.array([0, 0, 1, 2, 5, 3])
    assert_matches_grid(
        fit_posterior(
            "y ~ x", {"x": x, "y": y}, "poisson", "independence", link="identity", priors="flat"
        ),
        lambda a, b: sum(
            stats.poisson.logpmf(k, np.maximum(a + b * x_value, 1e-300)) for x_value, k in zip(x, y)
        ),
        {"Intercept": np.arange(0.005, 5, 0.01), "x": np.linspace(-1.5, 6, 300)},
    )


@pytest.mark.parametrize("row_count", [7, 12, 40])
def test_weighted_regression_under_flat_priors_is_student_t(row_count):
    data = load_reference_data("bayes")[:row_count]
    flat = dict.fromkeys(["slopes", "Intercept", "sigma"], "flat")
    fit = fit_posterior("amount ~ x", data, "gaussian", "independence", priors=flat, weights="time")
    root = np.sqrt(data["time"].to_numpy())
    matrix = np.column_stack([root, root * data["x"]])
    estimates, (squares,), *_ = np.linalg.lstsq(matrix, root * data["amount"])
    # A prior that is flat in sigma, and not in its logarithm, costs one degree of freedom.
    df = row_count - 3
    distribution = stats.t(
        df, estimates[1], np.sqrt(squares / df * np.linalg.inv(matrix.T @ matrix)[1, 1])
    )
    assert_summaries_match(
        fit.draws["x"], distribution.mean(), distribution.std(), *distribution.ppf([0.025, 0.975])
    )


@pytest.mark.slow
def test_many_coefficients_agree_between_the_samplers():
    generator = np.random.default_rng(3)
    data = {f"x{k}": generator.normal(size=300) for k in range(20)}
    data["y"] = generator.binomial(1, special.expit(2 * data["x0"] - 1))
    independence_draws, nuts_draws = (
        fit_posterior("y ~ .", data, "binomial", sampler).draws for sampler in SAMPLER_OPTIONS
    )
    for name in ("Intercept", "x0", "x1"):
        bounds = np.quantile(independence_draws[name], [0.025, 0.975])
        errors = independence_draws[name].std() * np.array([0.01, 0.01, 0.03, 0.03])
        assert_summaries_match(
            nuts_draws[name],
            independence_draws[name].mean(),
            independence_draws[name].std(),
            *bounds,
            errors,
        )


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("row_count", "scale"), [(5, 1), (16, 1), (1003, 1), (1003, 9), (40, 500)])
def test_batch_logit_sum_is_accurate(row_count, scale, is_weighted):
    generator = np.random.default_rng(row_count)
    eta, y = generator.normal(0, scale, (7, row_count)), 1.0 * generator.integers(0, 2, row_count)
    weight = generator.uniform(1, 9, row_count) if is_weighted else None
    expected = special.log_expit((2 * y - 1) * eta) @ (
        weight if is_weighted else np.ones(row_count)
    )
    actual = FAMILIES["binomial"]().batch_kernel.sum_rows(y, [eta], weight)
    np.testing.assert_allclose(actual, expected, 1e-14)


def test_1992_vote_posterior_matches_publication(case_data):
    fit = gk.bayes_glm("vote ~ income", case_data / "nes1992.csv", "binomial", seed=1, draws=5000)
    actual = fit.diagnostics()
    np.testing.assert_allclose(actual["mean"][:2], [-1.407, 0.327], rtol=0.01)
    np.testing.assert_allclose(actual["sd"][:2], [0.191, 0.057], rtol=0.03)
    np.testing.assert_allclose([actual["q2.5"][1], actual["q97.5"][1]], [0.216, 0.441], atol=0.006)
    assert actual["term"].tolist()[2:] == ["(log posterior)", "(predictive mean)"]


def test_ordinal_health_posterior_matches_publication(case_data):
    fit = gk.bayes_glm(
        "health ~ female + black + age",
        case_data / "nhanes2.csv",
        "ordinal",
        priors=gk.Normal(0, 1),
        seed=1,
    )
    effects = fit.effects(["black", "female", "age"])
    expected = [0.073852, 0.092646, 0.020851, -0.067714, -0.119635]
    expected += [0.007427, 0.011791, 0.006517, -0.006809, -0.018927]
    expected += [0.002613, 0.004134, 0.002272, -0.002391, -0.006628]
    assert (np.abs(effects["estimate"] - expected) < 0.15 * effects["std_error"]).all()
    errors = [0.006432, 0.006193, 0.001803, 0.005307, 0.006473]
    np.testing.assert_allclose(effects["std_error"][:5], errors, rtol=0.06)
