"""Convergence diagnostics, and the warnings that they cause."""

from types import SimpleNamespace

import numpy as np
import pytest

import glmkit as gk
from glmkit.bayes import convergence as statistics
from glmkit.bayes.chains import WhitenedTarget
from glmkit.bayes.tail_mass import compute_mass_beyond_draws

from support import load_reference, load_reference_data


def test_diagnostics_match_r_posterior_package():
    draws, expected = (
        np.transpose(load_reference("bayes")["chains"]),
        load_reference("bayes")["diagnostics"],
    )
    actual = statistics.compute_convergence_statistics(draws)
    for name in ("rhat", "ess_bulk", "ess_tail"):
        np.testing.assert_allclose(getattr(actual, name), expected[name], 1e-6, err_msg=name)
    np.testing.assert_allclose(statistics.compute_monte_carlo_error(draws), expected["mcse"], 1e-6)


def test_ebfmi_of_independent_energies_is_two():
    energy = np.random.default_rng(0).normal(size=(2, 20_000))
    np.testing.assert_allclose(statistics.compute_ebfmi(energy), 2, atol=0.05)


@pytest.mark.parametrize("dimension", [2, 30])
@pytest.mark.parametrize("has_tail", [False, True])
def test_heavy_tail_beyond_draws_is_detected(has_tail, dimension):
    def compute_values(points):
        last, others = points[:, -1], np.square(points[:, :-1]).sum(1)
        tail = np.where((last > 0) & has_tail, -8 - last / 200, -np.inf)
        return np.logaddexp(-np.square(last) / 2, tail) - others / 2

    target = WhitenedTarget(
        density=SimpleNamespace(compute_values=compute_values),
        center=np.zeros(dimension),
        root=np.eye(dimension),
        generator=None,
    )
    tail_masses = compute_mass_beyond_draws(
        target, np.random.default_rng(0).normal(size=(4000, dimension))
    )
    assert (tail_masses > 0.01).tolist() == [False] * (dimension - 1) + [has_tail]


def test_sigma_with_many_coefficients_has_no_missed_tail():
    row_count, level_count = 1200, 80
    y = np.random.default_rng(0).normal(size=(row_count // level_count, level_count))
    data = {"y": y.ravel(), "g": np.arange(row_count) % level_count}
    flat = dict.fromkeys(["slopes", "Intercept", "sigma"], "flat")
    fit = gk.bayes_glm("y ~ factor(g)", data, priors=flat, seed=1)
    assert (fit.sampler, fit.uncertainty.warning_messages) == ("independence", ())
    # Under these priors, the sum of squares over sigma squared is chi-squared.
    scaled = np.square(y - y.mean(0)).sum() / np.square(fit.draws["sigma"])
    assert scaled.mean() == pytest.approx(row_count - level_count - 1, abs=4)


def test_short_chains_warn_with_remedy():
    with pytest.warns(gk.GlmWarning) as caught:
        fit = gk.bayes_glm("event ~ z", load_reference_data("bayes"), "binomial", draws=20, seed=1)
    assert any("effective sample size" in str(w.message) for w in caught)
    assert "Increase draws=" in " ".join(fit.effects().notes)


def test_divergences_warn():
    data = {"x": [0.0, 0, 1, 1, 2, 2], "y": [0, 0, 1, 2, 5, 3]}
    with pytest.warns(gk.GlmWarning) as caught:
        fit = gk.bayes_glm(
            "y ~ x", data, "poisson", "identity", sampler="nuts", draws=30, warmup=30, seed=1
        )
    assert any("diverged" in str(w.message) for w in caught)
    assert fit.sampler_diagnostics()["divergences"].sum() > 0


def test_hmc_is_fallback_when_proposals_fail():
    # Each level's one event gives a skewed coefficient, and the skews multiply.
    data = {"g": [f"level {k}" for k in range(40)], "y": [1] * 40}
    fit = gk.bayes_glm(
        "y ~ 0 + factor(g)", data, "poisson", priors="flat", seed=1, draws=700, warmup=150
    )
    assert fit.sampler == "hmc"
    # Each rate's posterior is a standard exponential.
    rates = np.exp(fit.coefficients().draws)
    assert rates.mean() == pytest.approx(1, abs=0.02)
    assert (rates < 0.01).mean() == pytest.approx(0.01, abs=0.003)
