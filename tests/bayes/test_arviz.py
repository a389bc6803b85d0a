"""The tree of `to_arviz`, and ArviZ's own statistics and plots of it."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

import glmkit as gk
from glmkit import config

from support import load_reference_data

pytestmark = pytest.mark.filterwarnings("ignore:The (effective|chains)")

ROW_GROUPS = {"log_likelihood", "posterior_predictive", "prior_predictive"}


@cache
def build_data():
    generator, indices = np.random.default_rng(0), np.arange(36) % 6
    x = generator.normal(size=36)
    y = 1 + x + generator.normal(size=6)[indices] + generator.normal(size=36)
    return {"x": x, "group": np.array(list("fedcba"))[indices], "y": y}


@cache
def fit_multilevel():
    priors = {"x": "normal(0, 0.3)", "sd": "exponential(1)"}
    return gk.bayes_glm("y ~ x + (1 | group)", build_data(), priors=priors, draws=250, seed=1)


@cache
def build_tree():
    return fit_multilevel().to_arviz()


def fit_reference(formula, family, **options):
    return gk.bayes_glm(formula, load_reference_data("bayes"), family, draws=100, seed=1, **options)


def test_row_groups_agree_with_the_labeled_effects():
    tree, data = build_tree(), build_data()
    observed = tree["observed_data"]["y"]
    np.testing.assert_array_equal(observed, data["y"])
    np.testing.assert_array_equal(tree["constant_data"]["group"], data["group"])
    for group in ("prior", "posterior"):
        draws = tree[group]
        effects = draws["Intercept | group"].sel(group_level=data["group"]).to_numpy()
        intercept, slope, sigma = (
            draws[x].to_numpy()[..., None] for x in ("Intercept", "x", "sigma")
        )
        distribution = stats.norm(intercept + slope * data["x"] + effects, sigma)
        uniforms = distribution.cdf(tree[f"{group}_predictive"]["y"])
        assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 0.001
    np.testing.assert_allclose(tree["log_likelihood"]["y"], distribution.logpdf(observed))
    np.testing.assert_allclose(tree["log_prior"]["x"], stats.norm(0, 0.3).logpdf(slope[..., 0]))
    assert stats.kstest(tree["prior"]["x"][0], stats.norm(0, 0.3).cdf).pvalue > 0.001


def test_arviz_plots_the_tree():
    import arviz_plots

    tree = build_tree()
    for collection, axes_count in (
        (arviz_plots.plot_ppc_dist(tree, num_samples=3), 1),
        (arviz_plots.plot_ppc_dist(tree, group="prior_predictive", num_samples=3), 1),
        (arviz_plots.plot_loo_pit(tree), 1),
        (arviz_plots.plot_prior_posterior(tree, coords={"group_level": ["a"]}), 5),
    ):
        figure = collection.viz["figure"].item()
        assert sum(bool(axes.lines) for axes in figure.axes) == axes_count


@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_sensitivity_and_loo_match_arviz():
    import arviz_stats

    fit, tree = fit_multilevel(), build_tree()
    actual = fit.sensitivity()
    for group in ("prior", "likelihood"):
        expected = arviz_stats.psense(tree, list(actual["term"]), group=group)
        np.testing.assert_allclose(actual[group], [expected[x] for x in actual["term"]], rtol=0.01)
    # ArviZ's estimate is reliable only where its weights have a light tail.
    loo, arviz_loo = fit.loo(refit=False), arviz_stats.loo(tree, pointwise=True)
    is_light = arviz_loo.pareto_k.to_numpy() < 0.5
    np.testing.assert_allclose(loo.pointwise[is_light], arviz_loo.elpd_i[is_light], atol=0.02)
    assert loo.elpd + loo.p_loo == pytest.approx(arviz_loo.elpd + arviz_loo.p)


def test_sensitivity_of_conditional_estimates_matches_arviz():
    import arviz_stats

    fit, tree = fit_multilevel(), build_tree().copy()
    tree["posterior/mean"] = tree["posterior/Intercept"] + tree["posterior/Intercept | group"].sel(
        group_level="a", drop=True
    )
    actual = fit.sensitivity(fit.predict({"x": [0.0], "group": ["a"]}))
    expected = float(arviz_stats.psense(tree, "mean")["mean"])
    assert actual["prior"][0] == pytest.approx(expected, rel=0.01)


def test_thinning_selects_the_same_draws_in_every_group():
    actual, expected = fit_multilevel().to_arviz(thin=7), build_tree()
    for group in ("posterior", "sample_stats", "log_prior", "log_likelihood"):
        for name, values in expected[group].data_vars.items():
            np.testing.assert_allclose(actual[group][name], values[:, ::7])


def test_flags_omit_groups():
    fit = fit_multilevel()
    omitted = build_tree().keys() - fit.to_arviz(False, predictive=False).keys()
    assert omitted == ROW_GROUPS
    assert build_tree().keys() - fit.to_arviz(prior=False).keys() == {"prior", "prior_predictive"}


def test_size_limit_omits_default_groups_and_rejects_required_groups(monkeypatch):
    fit = fit_multilevel()
    monkeypatch.setattr(config, "MAX_RESULT_ELEMENTS", 40_000)
    with pytest.warns(gk.GlmWarning, match="thin=3"):
        tree = fit.to_arviz()
    assert not tree.keys() & ROW_GROUPS
    assert "thin=3" in tree.attrs["omitted_log_likelihood"]
    assert fit.to_arviz(thin=3).keys() >= ROW_GROUPS
    with pytest.warns(gk.GlmWarning, match="posterior_predictive"):
        assert fit.to_arviz(log_likelihood=True).keys() & ROW_GROUPS == {"log_likelihood"}
    with pytest.raises(gk.RequestError, match="72,000 elements"):
        fit.to_arviz(log_likelihood=True, predictive=True)


def test_repeated_rows_have_independent_integer_outcomes():
    data = {"x": [0, 0, 1, 1], "y": ["no", "yes", "no", "yes"], "n": [7, 3, 4, 6]}
    tree = gk.bayes_glm("y ~ x", data, "binomial", frequency="n", seed=1).to_arviz()
    observed, predicted = tree["observed_data"]["y"], tree["posterior_predictive"]["y"]
    assert observed.to_numpy().tolist() == np.repeat([0, 1, 0, 1], data["n"]).tolist()
    assert observed.attrs["categories"] == ["no", "yes"]
    assert observed.dtype == predicted.dtype == np.int64
    assert predicted.shape == tree["log_likelihood"]["y"].shape == (4, 1000, 20)
    assert 0.3 < (predicted[..., 0] != predicted[..., 1]).mean() < 0.5


def test_binomial_outcomes_are_success_counts():
    data = load_reference_data("bayes")
    tree = fit_reference("successes ~ z", "binomial", trials="trials").to_arviz()
    np.testing.assert_array_equal(tree["observed_data"]["y"], data["successes"])
    np.testing.assert_array_less(
        tree["posterior_predictive"]["y"].max(("chain", "draw")), data["trials"] + 1
    )
    assert tree["posterior_predictive"]["y"].max() > 1


def test_flat_prior_omits_prior_groups():
    fit = fit_reference("event ~ z", "binomial", priors="flat")
    tree = fit.to_arviz()
    assert "prior" not in tree
    assert "flat" in tree.attrs["omitted_prior"]
    assert "posterior_predictive" in fit.to_arviz(predictive=True)
    with pytest.raises(gk.RequestError, match="flat"):
        fit.to_arviz(prior=True)


def test_prior_only_fit_has_no_posterior_group():
    fit = fit_reference("count ~ z + (1 | g)", "poisson", prior_only=True)
    tree = fit.to_arviz()
    assert set(tree) == {"prior", "prior_predictive", "observed_data", "constant_data"}
    np.testing.assert_array_equal(tree["prior"]["z"], fit.draws["z"])


def test_model_without_rows_or_groups_has_its_parameters(tmp_path):
    fit_multilevel().save(tmp_path / "fit.glmkit")
    fit = gk.load(tmp_path / "fit.glmkit")
    tree = fit.to_arviz()
    assert set(tree) == {"posterior", "sample_stats", "log_prior", "prior"}
    assert list(tree["posterior"]) == list(tree["prior"]) == list(fit.draws)
    with pytest.raises(gk.RequestError, match="saved without"):
        fit.to_arviz(log_likelihood=True)
