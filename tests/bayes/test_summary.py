"""The summary, diagnostics, table, plots and report of a multilevel posterior."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import glmkit as gk
from glmkit.api.plot_kinds import PLOT_KINDS

pytestmark = pytest.mark.filterwarnings("ignore:The (effective|chains)")

FORMULA = "y ~ dose + (1 + dose | site)"
COMPONENTS = ["sd(Intercept | site)", "sd(dose | site)", "cor(Intercept, dose | site)"]


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(5)
    codes, dose = np.arange(120) % 12, generator.normal(size=120)
    intercepts, slopes = generator.normal(size=(2, 12)) * [[2.0], [0.7]]
    y = 1 + intercepts[codes] + (0.5 + slopes[codes]) * dose + generator.normal(0, 0.5, 120)
    return pd.DataFrame({"y": y, "dose": dose, "site": [f"<b>{code:02}" for code in codes]})


@pytest.fixture(scope="module")
def post(data):
    return gk.bayes_glm(FORMULA, data, priors={"dose": "normal(0, 7)"}, draws=200, seed=1)


@pytest.fixture(scope="module")
def prior(data):
    return gk.bayes_glm(FORMULA, data, prior_only=True, draws=100, seed=1)


def find_rows(text, name):
    """Return the cells that follow ``name`` in each line that starts with it."""
    return [
        re.split(" {2,}", line)[1:] for line in text.splitlines() if line.startswith(f"{name}  ")
    ]


def find_artists(ax, name):
    return [artist for artist in ax.get_children() if artist.get_gid() == name]


def get_caption(figure):
    return " ".join(figure.get_supxlabel().split())


def test_draws_have_the_covariances_of_the_roots(post):
    draws = post.draws
    assert list(draws) == ["Intercept", "dose", *COMPONENTS, "sigma"]
    roots = post.uncertainty.points[:, -4:].reshape(-1, 2, 2)
    covariances = roots.swapaxes(1, 2) @ roots
    first, second, correlation = (draws[name].ravel() for name in COMPONENTS)
    assert_allclose(covariances[:, 0, 0], first**2)
    assert_allclose(covariances[:, 1, 1], second**2)
    assert_allclose(covariances[:, 0, 1], correlation * first * second)


def test_summary_has_one_row_per_parameter(post):
    text, diagnostics = str(post), post.diagnostics().to_pandas().set_index("term")
    assert "site (12 levels)" in text
    for name, draws in post.draws.items():
        (cells,), row = find_rows(text, name), diagnostics.loc[name]
        expected = [np.median(draws), draws.std(ddof=1), *np.quantile(draws, [0.025, 0.975])]
        assert_allclose(np.array(cells[:4], float), expected, atol=0.01 * draws.std())
        assert float(cells[4]) == min(row["ess_bulk"], row["ess_tail"])
        assert cells[5] == f"{row['rhat']:.3f}"
    assert find_rows(text, "dose")[0][-1] == "normal(0, 7) *"
    assert find_rows(text, COMPONENTS[0])[0][-1] == post.priors["prior"][3]
    assert find_rows(text, COMPONENTS[2])[0][-1] == "lkj(1)"


def test_diagnostics_name_a_group_effect_that_does_not_mix(post):
    effects = post.uncertainty.group_effects.copy()
    # The slope of the fourth site, in the first chain.
    effects[12 + 3, :200] += 5
    table = replace(
        post, uncertainty=replace(post.uncertainty, group_effects=effects)
    ).diagnostics()
    index = table["rhat"].argmax()
    assert table["term"][index] == "(dose | site = <b>03)"
    assert table["rhat"][index] > 1.3
    assert table["mean"][index] == pytest.approx(effects[15].mean())


def test_sampler_diagnostics_depend_on_the_sampler(data, prior):
    fit = gk.bayes_glm("y ~ dose", data, sampler="hmc", draws=50, warmup=30, seed=1)
    table = fit.sampler_diagnostics()
    assert {"acceptance", "divergences", "e_bfmi"} <= set(table) - {"tree_depth"}
    assert "tree_depth" not in table
    assert f"smallest E-BFMI {table['e_bfmi'].min():.2f}" in str(fit)
    assert "independent" in str(prior.sampler_diagnostics())


def test_prior_only_output_is_marked(prior):
    text = str(prior)
    assert "from the prior only" in text
    assert "rhat" not in text
    assert "posterior" not in (text + str(prior.diagnostics())).lower()
    for kind in ("intervals", "random_effects", "dose"):
        assert "Prior medians" in get_caption(prior.plot(kind))


def test_table_has_medians_of_components_and_no_likelihood(post):
    table = gk.table(post, beneath=None)
    cells = dict(zip(table["term"], table["(1)"], strict=True))
    assert cells["site: sd(dose)"] == f"{np.median(post.draws['sd(dose | site)']):.3f}"
    assert cells["Residual: sd"] == f"{np.median(post.draws['sigma']):.3f}"
    assert list(cells)[-2:] == ["n", "Groups: site"]
    assert "Fitted by" not in str(table)


def test_caterpillars_show_the_medians_of_the_draws(post):
    figure = post.plot("random_effects")
    medians = np.median(post.uncertainty.group_effects, 1).reshape(2, 12)
    for ax, expected in zip(figure.axes, medians, strict=True):
        assert_allclose(find_artists(ax, "estimate")[0].get_xdata(), expected)
    assert get_caption(figure).startswith("Posterior medians")


def test_link_plot_shows_row_medians(post):
    points = find_artists(post.plot("link").axes[0], "data")[0].get_offsets()
    assert_allclose(points[:, 0], post.predict()["estimate"])


def test_traces_include_the_components_beside_many_coefficients(data):
    fit = gk.bayes_glm("y ~ poly(dose, 14) + (1 | site)", data, prior_only=True, draws=10, seed=1)
    axes = fit.plot("trace").axes
    assert [ax.get_title("left") for ax in axes[-2:]] == [COMPONENTS[0], "sigma"]
    assert_allclose([line.get_ydata() for line in axes[-2].lines], fit.draws[COMPONENTS[0]])


def test_trace_takes_the_terms_of_the_diagnostics(post):
    table = post.diagnostics()
    ax = post.plot("trace", terms=table["term"][6]).axes[0]
    assert np.mean([line.get_ydata() for line in ax.lines]) == pytest.approx(table["mean"][6])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in PLOT_KINDS if kind != "rootogram"])
def test_every_plot_kind_takes_a_multilevel_posterior(post, kind):
    assert post.plot(kind).axes[0].has_data()


def test_predictive_means_follow_the_choice_of_random_effects(data, post):
    def get_intervals(**options):
        ax = post.plot("predictive", by="site", statistic="mean", **options).axes[0]
        labels = [label.get_text() for label in ax.get_yticklabels()]
        observed = data.groupby("site")["y"].mean()[labels]
        assert_allclose(find_artists(ax, "observed")[0].get_xdata(), observed)
        return observed, np.array(find_artists(ax, "interval")[0].get_segments())[..., 0]

    # With little shrinkage, a group's mean and its replicate each have the variance sigma² / 10.
    observed, bounds = get_intervals()
    width = 2 * 1.645 * np.sqrt(2 / 10) * np.median(post.draws["sigma"])
    assert_allclose(bounds.mean(1), observed, atol=0.1)
    assert np.ptp(bounds, axis=1).mean() == pytest.approx(width, rel=0.1)
    width = 2 * 1.645 * np.sqrt(13 / 12 * np.mean(post.draws[COMPONENTS[0]] ** 2))
    _, bounds = get_intervals(random_effects="marginal")
    assert np.ptp(bounds, axis=1).mean() == pytest.approx(width, rel=0.15)


@pytest.mark.usefixtures("no_figure_rendering")
@pytest.mark.parametrize("name", ["post", pytest.param("prior", marks=pytest.mark.slow)])
def test_report_describes_the_groups_from_the_draws(request, name, tmp_path):
    fit = request.getfixturevalue(name)
    fit.report(tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text("utf-8")
    assert not re.search("Not shown|confidence interval|<b>0", text)
    median = re.search(r"the intercept has a standard deviation of ([\d.]+) \(95%", text)[1]
    assert float(median) == pytest.approx(np.median(fit.draws[COMPONENTS[0]]), rel=0.1)
    assert "mean by site" in text
    assert ("from the prior only" in text.partition("</header>")[0]) == (name == "prior")
