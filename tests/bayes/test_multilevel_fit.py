"""What a user sees when a multilevel posterior is sampled."""

import numpy as np
import pytest

import glmkit as gk

GENERATOR = np.random.default_rng(2)
GROUPS = np.arange(72) % 12
EFFECTS, X = GENERATOR.normal(size=12)[GROUPS], GENERATOR.normal(size=72)
DATA = {
    "x": X,
    "g": GROUPS,
    "year": 2000 + 4 * X,
    "y": EFFECTS + X + GENERATOR.normal(size=72),
    "count": GENERATOR.poisson(np.exp(1 + EFFECTS / 2 + X / 3)),
}
SHORT = {"draws": 20, "warmup": 20, "seed": 1}
allow_short_chains = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")


@allow_short_chains
@pytest.mark.parametrize("sampler", ["independence", "hmc", "nuts"])
def test_sampler_can_be_selected(sampler):
    fit = gk.bayes_glm("count ~ 0 + (1 | g)", DATA, "poisson", sampler=sampler, **SHORT)
    assert fit.sampler == sampler
    # Shrinkage moves each group's total by about a Poisson standard deviation at most.
    totals, means = np.bincount(GROUPS, DATA["count"]), 6 * np.exp(fit.random_effects()["estimate"])
    assert np.all(np.abs(means - totals) < 1.5 * np.sqrt(means))


@allow_short_chains
def test_draws_do_not_depend_on_threads(set_options, monkeypatch):
    set_options(block_rows=20)
    draws = []
    for count in "12":
        monkeypatch.setenv("GLMKIT_THREADS", count)
        fit = gk.bayes_glm("count ~ x + (1 | g)", DATA, "poisson", sampler="hmc", **SHORT)
        draws.append(fit.random_effects().draws)
    np.testing.assert_array_equal(*draws)


def test_default_priors_do_not_depend_on_units():
    scaled = DATA | {"y": 1e9 + 1e6 * DATA["y"], "x": 1e-5 * X}
    fits = [gk.bayes_glm("y ~ x + (x | g)", data, seed=1) for data in (DATA, scaled)]
    expected, actual = (fit.variance_components() for fit in fits)
    differences = actual["estimate"] / [1e6, 1e11, 1, 1e6] - expected["estimate"]
    assert np.all(np.abs(differences) < 0.15 * expected["std_error"])


def test_default_priors_do_not_depend_on_distant_origin():
    near = gk.bayes_glm("y ~ x + (x | g)", DATA | {"x": X - X.mean()}, seed=1)
    distant = gk.bayes_glm("y ~ year + (year | g)", DATA, seed=1)
    expected, actual = near.draws["sd(x | g)"], 4 * distant.draws["sd(year | g)"]
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.12 * expected.std())


@pytest.mark.parametrize(("family", "link"), [("gaussian", None), ("gamma", "log")])
def test_outcome_constant_within_groups_raises(family, link):
    with pytest.raises(gk.DataError, match=r"\(1 \| g\) fit every row"):
        gk.bayes_glm("y ~ x + (1 | g)", DATA | {"y": np.exp(EFFECTS)}, family, link)


def test_unidentified_variance_warns():
    with pytest.warns(gk.GlmWarning, match=r"(?s)set by the priors.*\(1 \| g\)"):
        gk.bayes_glm("y ~ factor(g) + (1 | g)", DATA, seed=1)


def test_too_many_draws_of_effects_raises():
    data = {"y": np.arange(60_000.0) % 7, "g": np.arange(60_000) // 2}
    with pytest.raises(gk.RequestError, match="effects"):
        gk.bayes_glm("y ~ (1 | g)", data)


def test_too_many_crossed_effects_raises():
    indices = np.arange(12_000)
    data = {"y": indices % 7.0, "a": indices // 2, "b": indices % 5_001}
    with pytest.raises(gk.FormulaError, match=r"5,001 effects, and the limit is 5,000"):
        gk.bayes_glm("y ~ (1 | a) + (1 | b)", data)


def test_independence_sampler_with_many_effects_raises():
    data = {"y": np.arange(900) % 7, "g": np.arange(900) // 3}
    with pytest.raises(gk.RequestError, match=r"300 group effects.*sampler="):
        gk.bayes_glm("y ~ (1 | g)", data, "poisson", sampler="independence")
