"""The plots and the HTML report of a mixed model."""

import html
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import glmkit as gk

GROUP_COUNT = 400


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(3)
    g, x = np.repeat(np.arange(GROUP_COUNT), 4), generator.normal(size=4 * GROUP_COUNT)
    eta = 1.5 * generator.normal(size=GROUP_COUNT)[g] + 0.5 * x
    event = 1 * (eta + generator.logistic(size=len(g)) > 0)
    return {"g": g, "x": x, "event": event, "y": eta + generator.normal(size=len(g))}


@pytest.fixture(scope="module")
def logit(data):
    return gk.glm("event ~ x + (1 | g)", data, "binomial")


@pytest.fixture(scope="module")
def slopes():
    return gk.glm("log(investment) ~ year + (1 + year | firm)", gk.example("investment"))


@pytest.fixture(scope="module")
def singular():
    return gk.glm("y ~ 1 + (1 | g)", {"y": [1, 5, 2, 4, 0, 6], "g": list("aabbcc")})


def find_artists(ax, name):
    return [artist for artist in ax.get_children() if artist.get_gid() == name]


def get_caption(figure):
    return " ".join(figure.get_supxlabel().split())


def read_report(fit, directory):
    fit.report(directory / "report.html")
    return html.unescape((directory / "report.html").read_text("utf-8"))


def test_caterpillar_panels_are_sorted(slopes):
    effects = slopes.random_effects()
    for ax, term in zip(effects.plot().axes, ["Intercept", "year"], strict=True):
        expected = effects.to_pandas().query(f"term == {term!r}")
        assert ax.get_title("left") == f"firm, {term}"
        names = [label.get_text() for label in ax.get_yticklabels()]
        assert names == expected.sort_values("estimate", ascending=False)["level"].tolist()
        segments = np.array(find_artists(ax, "interval")[0].get_segments())
        assert [names[int(y)] for y in segments[:, 0, 1]] == expected["level"].tolist()
        assert_allclose(segments[:, :, 0], expected[["conf_low", "conf_high"]])


def test_caterpillar_of_many_levels_is_thinned_and_keeps_the_extremes(logit):
    values, ax = np.sort(logit.random_effects()["estimate"]), logit.plot("random_effects").axes[0]
    drawn = np.sort(find_artists(ax, "estimate")[0].get_xdata())
    assert 300 <= len(drawn) <= 320
    assert_allclose(drawn[np.r_[:10, -10:0]], values[np.r_[:10, -10:0]])


def test_variance_components_have_a_panel_for_correlations(slopes):
    components = slopes.variance_components()
    sds, correlations = components.plot().axes
    assert sds.get_xscale() == "log"
    assert_allclose(find_artists(sds, "estimate")[0].get_xdata(), components["estimate"][[0, 1, 3]])
    assert_allclose(correlations.get_xlim(), [-1.05, 1.05])
    assert [ax.get_xlabel() for ax in components.take([2]).plot().axes] == ["Correlation"]
    with pytest.raises(gk.RequestError, match="share an axis"):
        components.plot(slopes.random_effects())


def test_singular_fit_plots_its_zero_variance(singular):
    assert "variance is 0" in get_caption(singular.plot("random_effects"))
    ax = singular.plot("variance_components").axes[0]
    assert [text.get_text() for text in find_artists(ax, "missing")] == ["0"]
    with pytest.raises(gk.RequestError, match="estimated as 0"):
        singular.plot("random_effects_qq")


@pytest.mark.parametrize("kind", ["random_effects", "random_effects_qq", "variance_components"])
def test_single_level_fit_has_no_group_plots(data, kind):
    with pytest.raises(gk.RequestError, match=f"{kind}.* needs a mixed model"):
        gk.glm("y ~ x", data).plot(kind)


def test_effect_quantiles_are_standard_normal_in_a_true_model(logit):
    # The modes of groups of four binary rows have only about 0.7 of the effects' deviation.
    points = find_artists(logit.plot("random_effects_qq").axes[0], "data")[0].get_offsets()
    assert len(points) == GROUP_COUNT
    assert points[:, 1].std() == pytest.approx(1, abs=0.1)


def test_calibration_shows_no_shrinkage_in_a_true_model(logit):
    x, y = find_artists(logit.plot("calibration").axes[0], "estimate")[0].get_data()
    assert np.polyfit(x, y, 1)[0] == pytest.approx(1, abs=0.08)


def test_predictive_check_simulates_the_variation_between_groups(data):
    ax = gk.glm("y ~ x + (1 | g)", data).plot("predictive", draws=5).axes[0]

    def compute_variance(line):
        return np.cov(line.get_xdata(), aweights=line.get_ydata(), ddof=0)

    simulated = np.mean([compute_variance(line) for line in find_artists(ax, "simulated")])
    assert simulated == pytest.approx(np.var(data["y"]), rel=0.15)


def test_link_plot_includes_the_effects(slopes):
    points = find_artists(slopes.plot("link").axes[0], "data")[0].get_offsets()
    assert_allclose(points[:, 0], slopes.fitted())


@pytest.mark.parametrize("choice", [None, "zero"])
def test_prediction_curve_is_marginal_by_default(logit, choice):
    figure = logit.plot("x", data=False, random_effects=choice)
    x, actual = find_artists(figure.axes[0], "estimate")[0].get_data()
    sd = 0.0 if choice else logit.variance_components()["estimate"][0]
    nodes, weights = special.roots_hermitenorm(80)
    eta = logit.coef["Intercept"] + logit.coef["x"] * x[:, None] + sd * nodes
    assert_allclose(actual, special.expit(eta) @ weights / weights.sum(), rtol=1e-6)
    assert (choice or "marginal") in get_caption(figure)


@pytest.mark.parametrize("at", [None, {"firm": ["IBM", "US Steel"]}])
def test_conditional_curves_include_the_modes(slopes, at):
    figure = slopes.plot("year", by="firm", at=at)
    names = [text.get_text() for text in figure.legends[0].get_texts()]
    assert len(names) == (2 if at else 11)
    curves = dict(zip(names, find_artists(figure.axes[0], "estimate"), strict=True))
    effects = slopes.random_effects().to_pandas().query("level == 'IBM'")["estimate"]
    intercept, slope = effects + list(slopes.coef.values())
    x, y = curves["IBM"].get_data()
    assert_allclose(y, intercept + slope * x)
    assert {len(points.get_offsets()) for points in find_artists(figure.axes[0], "data")} == {20}


def test_many_groups_are_thin_lines(logit):
    ax = logit.plot("x", by="g", scale="link").axes[0]
    lines, modes = find_artists(ax, "draw"), logit.random_effects()["estimate"]
    assert len(lines) == 100
    for line in lines:
        deviations = line.get_ydata() - logit.coef["Intercept"] - logit.coef["x"] * line.get_xdata()
        assert np.ptp(deviations) < 1e-9
        assert np.abs(modes - deviations[0]).min() < 1e-9


@pytest.mark.parametrize("options", [{"panel": "g"}, {"by": "g", "random_effects": "marginal"}])
def test_too_many_groups_raise(logit, options):
    with pytest.raises(gk.RequestError, match=f"{next(iter(options))}=, 'g' has 400 groups"):
        logit.plot("x", **options)


@pytest.mark.usefixtures("no_figure_layout")
def test_report_describes_the_groups(slopes, tmp_path):
    text = read_report(slopes, tmp_path)
    assert "Not shown" not in text
    assert "A linear mixed model" in text
    assert "the population of groups" in text
    actual = re.search(r"11 levels of firm, the intercept has a standard deviation of (\S+)", text)
    assert float(actual[1]) == pytest.approx(slopes.variance_components()["estimate"][0], abs=0.06)
    assert "alt=\"Each group's random effects" in text


def test_report_of_a_model_without_groups_has_its_variance_components(singular, tmp_path):
    singular.save(tmp_path / "model.glm")
    text = read_report(gk.load(tmp_path / "model.glm"), tmp_path)
    assert "estimated standard deviation of 0" in text
    assert "with_groups" in text


def test_large_identifiers_select_distinct_groups(data):
    fit = gk.glm("y ~ x + (1 | g)", data | {"g": data["g"] + 10**18})
    at = {"g": [10**18 + 1, 10**18 + 7]}
    figure = fit.plot("x", by="g", at=at, random_effects="conditional", data=False)
    assert [int(text.get_text()) for text in figure.legends[0].get_texts()] == at["g"]


def test_undetermined_variance_has_no_effects_to_plot():
    rows = {"y": [0, 1] * 6, "x": [-1, 1, -2, 2] * 3, "g": np.arange(12) // 4}
    with pytest.warns(gk.GlmWarning, match="separation"):
        fit = gk.glm("y ~ x + (1 | g)", rows, "binomial")
    for kind in ("random_effects", "variance_components"):
        (text,) = find_artists(fit.plot(kind).axes[0], "missing")
        assert "no estimate" in text.get_text()
