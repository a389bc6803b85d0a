"""Power-scaling sensitivity, against a conjugate model. test_arviz.py compares it with ArviZ's."""

from functools import cache

import numpy as np
import pytest
from scipy import special, stats

import glmkit as gk
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.bayes.prior_density import compute_log_priors
from glmkit.bayes.sensitivity import PowerScaling, sum_log_likelihoods

from support import load_reference_data

OUTCOMES = np.array([1.2, 2.9, 2.1, 0.7, 3.3, 1.8])


def compute_normal_sensitivity(fixed, scaled, bounds):
    """Differentiate the cumulative Jensen-Shannon distance of a product of two normal factors.

    ``fixed`` and ``scaled`` are each a mean and a precision. The integral is within ``bounds``.
    """
    grid, distances = np.linspace(*bounds, 2000), []

    def build_posterior(power):
        precision = fixed[1] + power * scaled[1]
        mean = (np.prod(fixed) + power * np.prod(scaled)) / precision
        return stats.norm(mean, precision**-0.5)

    for function in ("cdf", "sf"):
        p, q = (getattr(build_posterior(power), function)(grid) for power in (1, 1.001))
        divergence = (special.rel_entr(p, (p + q) / 2) + special.rel_entr(q, (p + q) / 2)).sum()
        distances.append(np.sqrt(divergence / np.log(2) / (p + q).sum()))
    return max(distances) / np.log2(1.001)


@cache
def fit_logit(priors=None):
    data = load_reference_data("bayes")
    return gk.bayes_glm("event ~ z + g", data, "binomial", priors=priors, seed=1)


@pytest.mark.parametrize(
    ("location", "scale", "diagnosis"),
    [(0, 10, "ok"), (0, 0.4, "prior-data conflict"), (2, 0.1, "strong prior / weak likelihood")],
)
def test_conjugate_normal_model_matches_closed_form(location, scale, diagnosis):
    # The prior of sigma fixes it at 1, and is not scaled.
    priors = {"Intercept": gk.Normal(location, scale), "sigma": gk.Normal(1, 1e-4)}
    fit = gk.bayes_glm("y ~ 1", {"y": OUTCOMES}, priors=priors, draws=2500, seed=1)
    actual, draws = fit.sensitivity(priors="Intercept"), fit.draws["Intercept"]
    prior, likelihood = (location, scale**-2), (OUTCOMES.mean(), len(OUTCOMES))
    bounds = draws.min(), draws.max()
    for column, factors in {
        "prior": (likelihood, prior),
        "likelihood": (prior, likelihood),
    }.items():
        expected = compute_normal_sensitivity(*factors, bounds)
        assert actual[column][0] == pytest.approx(expected, rel=0.06)
    assert actual["diagnosis"][0] == diagnosis


def test_flat_priors_have_no_sensitivity():
    np.testing.assert_allclose(fit_logit("flat").sensitivity()["prior"], 0, atol=1e-9)


def test_sensitivity_of_estimates_is_invariant_to_affine_maps():
    fit = fit_logit()
    expected = fit.sensitivity()
    actual = fit.sensitivity(fit.test("3 - 1000 * z = 0"))
    for column in ("prior", "likelihood"):
        assert actual[column][0] == pytest.approx(expected[column][1])


def test_estimates_retain_their_labels():
    fit = fit_logit()
    margins = fit.margins(by="g")
    assert fit.sensitivity(margins)["g"].tolist() == margins["g"].tolist()
    assert len(fit.sensitivity(fit.predict())) == fit.n


def test_frequency_is_equivalent_to_repeated_rows():
    counts = {"x": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": [7, 3, 4, 6]}
    rows = {name: np.repeat(counts[name], counts["n"]) for name in "xy"}
    actual = gk.bayes_glm("y ~ x", counts, "binomial", frequency="n", seed=1).sensitivity()
    expected = gk.bayes_glm("y ~ x", rows, "binomial", seed=1).sensitivity()
    np.testing.assert_allclose(actual["likelihood"], expected["likelihood"], rtol=0.1)


def test_log_likelihood_with_trials_matches_scipy_up_to_constant():
    data = load_reference_data("bayes")
    fit = gk.bayes_glm("successes ~ z", data, "binomial", trials="trials", seed=1)
    sample = ParameterDraws.from_posterior(fit.model, fit.uncertainty).take(slice(50))
    means = special.expit(sample.points[:, :1] + sample.points[:, 1:] * data["z"].to_numpy())
    expected = stats.binom.logpmf(data["successes"], data["trials"], means).sum(1)
    assert np.ptp(sum_log_likelihoods(fit.model, sample) - expected) < 1e-9


def test_unidentified_estimate_has_no_sensitivity():
    data = load_reference_data("bayes").assign(copy=lambda rows: 2 * rows["z"])
    with pytest.warns(gk.GlmWarning, match="aliased"):
        fit = gk.bayes_glm("event ~ z + copy", data, "binomial", seed=1)
    assert fit.sensitivity(fit.coefficients())["diagnosis"].tolist() == ["ok", "ok", None]


def test_heavy_tailed_weights_have_large_pareto_k():
    # Under the upper power, the weights have a Pareto distribution with k = 1.
    log_densities = 100 * np.random.default_rng(0).exponential(size=4000)
    assert PowerScaling.from_log_densities(log_densities).pareto_k == pytest.approx(1, abs=0.25)


def test_multilevel_log_priors_match_scipy():
    data, priors = load_reference_data("bayes"), {"sd": "student_t(3, 0, 2)", "cor": "lkj(2)"}
    priors |= {"Intercept": "normal(1, 2)", "z": "laplace(0, 1)", "theta": "gamma(2, 0.1)"}
    fit = gk.bayes_glm(
        "count ~ z + (z | g)", data, "negbin", priors=priors, prior_only=True, draws=10, seed=1
    )
    draws, sample = fit.draws, fit.uncertainty
    actual = compute_log_priors(
        fit.model.specification, sample.priors, sample.points, sample.dispersion
    )
    expected = {
        "Intercept": stats.norm(1, 2).logpdf(draws["Intercept"] + draws["z"] * data["z"].mean()),
        "z": stats.laplace.logpdf(draws["z"]),
        "theta": stats.gamma(2, scale=10).logpdf(draws["theta"]),
        "cor(g)": stats.beta(2, 2, -1, 2).logpdf(draws["cor(Intercept, z | g)"]),
    }
    for name in ("sd(Intercept | g)", "sd(z | g)"):
        expected[name] = stats.t(3, 0, 2).logpdf(draws[name]) + np.log(2)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values.ravel())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": "zz"}, "Did you mean 'z'"),
        ({"threshold": 0}, "threshold=0"),
        ({"estimates": "z"}, "estimates of this fit"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(gk.RequestError, match=message):
        fit_logit().sensitivity(**options)


def test_estimates_of_another_fit_raise():
    with pytest.raises(gk.RequestError, match="another"):
        fit_logit().sensitivity(fit_logit("flat").effects())
