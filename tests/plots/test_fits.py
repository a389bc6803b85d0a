import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import glmkit as gk
from glmkit.families import FAMILIES


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(2)
    x, g = rng.normal(size=200), rng.choice(list("ab"), 200)
    mean = np.exp(1 + 0.4 * x)
    return pd.DataFrame(
        {
            "x": x,
            "g": g,
            "count": rng.negative_binomial(3, 3 / (3 + mean)) * (rng.random(200) > 0.25),
            "amount": rng.gamma(4, mean / 4),
            "yes": 1 * (x + rng.logistic(size=200) > 0),
            "proportion": rng.beta(mean, 3),
            "grade": np.digitize(x + rng.logistic(size=200), [-1, 1]),
        }
    )


@pytest.fixture(scope="module")
def fit(data):
    return gk.glm("count ~ x + g", data, "poisson")


def find_artists(ax, name):
    return [artist for artist in ax.get_children() if artist.get_gid() == name]


def get_scatter_points(ax):
    return np.asarray(find_artists(ax, "data")[0].get_offsets()).T


def get_caption(figure):
    return " ".join(figure.get_supxlabel().split())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_plots_or_raises(data, family):
    outcomes = {"binomial": "yes", "beta": "proportion", "ordinal": "grade", "multinomial": "grade"}
    outcomes |= dict.fromkeys(["gaussian", "gamma", "inverse_gaussian"], "amount")
    outcome = outcomes.get(family.removeprefix("quasi"), "count")
    fit, unavailable = gk.glm(f"{outcome} ~ x + g", data, family), set()
    for kind in ("x", "link", "qq", "binned", "leverage", "rootogram", "predictive"):
        try:
            assert all(ax.has_data() for ax in fit.plot(kind).axes)
        except gk.GlmError:
            unavailable.add(kind)
    expected = {"rootogram", "predictive"} if family.startswith("quasi") else set()
    if outcome in ("amount", "proportion") or family == "tweedie":
        expected.add("rootogram")
    if family.startswith(("zero", "hurdle", "multi")):
        expected.add("link")
    assert unavailable == expected


def test_curves_are_margins_over_group_rows(data):
    fit = gk.glm("amount ~ x * g", data, "gamma", "log")
    for ax, level in zip(fit.plot("x", panel="g").axes, "ab", strict=True):
        table = fit.margins({"x": "grid", "g": level})
        assert_allclose(find_artists(ax, "estimate")[0].get_ydata(), table["estimate"])
        assert_allclose(get_scatter_points(ax), data[data.g == level][["x", "amount"]].T)


def test_groups_may_be_expressions_and_numbers(data):
    fit = gk.glm("amount ~ x + proportion", data, "gamma", "log")
    ax = fit.plot("x", panel="proportion > 0.5").axes[1]
    assert_allclose(get_scatter_points(ax)[1], data.amount[data.proportion > 0.5])
    ax = fit.plot("x", by="proportion").axes[0]
    assert len(find_artists(ax, "estimate")) == 3
    assert [len(artist.get_offsets()) for artist in find_artists(ax, "data")] == [200]


def test_column_may_have_the_name_of_a_plot_kind(data):
    fit = gk.glm("amount ~ link", data.rename(columns={"x": "link"}))
    assert fit.plot(x="link").axes[0].get_xlabel() == "link"
    assert fit.plot("link").axes[0].get_xlabel().startswith("Linear predictor")


def test_six_diagnostics_show_the_influence_table(fit):
    axes, table = fit.plot("diagnostics").axes, fit.influence()
    assert_allclose(get_scatter_points(axes[0]), [np.log(fit.fitted()), fit.residuals("pearson")])
    assert_allclose(get_scatter_points(axes[1])[1], np.sort(table["std_residual"]))
    assert_allclose(get_scatter_points(axes[4]), [table["leverage"], table["std_pearson"]])
    most_influential = table["row"][np.argsort(table["cooks_distance"])[-3:]]
    assert {int(artist.get_text()) for artist in find_artists(axes[3], "row")} == set(
        most_influential
    )


def test_quantile_residuals_follow_the_seed(fit):
    x, y = get_scatter_points(fit.plot("qq", seed=4).axes[0])
    assert_allclose(x, stats.norm.ppf((np.arange(200) + 0.5) / 200))
    assert_allclose(y, np.sort(fit.residuals("quantile", seed=4)))


def test_rootogram_hangs_observed_from_expected(data, fit):
    figure = fit.plot("rootogram")
    ax = figure.axes[0]
    expected = find_artists(ax, "expected")[0].get_ydata() ** 2
    observed = np.square([bar.get_height() for bar in ax.patches])
    assert_allclose(expected[:6], stats.poisson.pmf(np.arange(6)[:, None], fit.fitted()).sum(1))
    assert_allclose(observed[:6], np.bincount(data["count"])[:6])
    assert_allclose([observed.sum(), expected.sum()], 200)
    assert f"Zeros: {(data['count'] == 0).sum()} observed" in get_caption(figure)


def test_rootogram_counts_successes_and_frequencies():
    table = {"k": [0, 1, 3, 2], "n": [2, 3, 4, 4], "f": [5, 10, 20, 1]}
    fit = gk.glm("k ~ 1", table, "binomial", trials="n", frequency="f")
    expected = find_artists(fit.plot("rootogram").axes[0], "expected")[0].get_ydata() ** 2
    probabilities = stats.binom.pmf(np.arange(3)[:, None], table["n"], fit.fitted())
    assert_allclose(expected[:3], probabilities @ table["f"])


def test_binned_residuals_have_the_models_bounds(data):
    fit = gk.glm("count ~ x", data, "poisson", keep="g")
    ax = fit.plot("binned", x="g").axes[0]
    groups = data.assign(mean=fit.fitted(), residual=fit.residuals("response")).groupby("g")
    means = dict(pair for line in find_artists(ax, "estimate") for pair in line.get_xydata())
    assert_allclose([means[0], means[1]], groups.residual.mean())
    bounds = np.array(find_artists(ax, "band")[0].get_segments())[:, 1, 1]
    assert_allclose(bounds, 2 * np.sqrt(groups["mean"].sum()) / groups.size())


def test_large_data_are_subsampled_with_outliers_retained():
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(2, 40_000))
    y[123] = 50
    fit = gk.glm("y ~ x", {"x": x, "y": y})
    figure = fit.plot("residuals")
    assert get_scatter_points(figure.axes[0]).shape[1] < 10_000
    assert get_scatter_points(figure.axes[0])[1].max() == fit.residuals("pearson")[123]
    assert "of the 40,000 rows" in get_caption(figure)
    first, second = fit.plot("x"), fit.plot("x")
    assert "of 40,000 observations" in get_caption(first)
    assert_allclose(get_scatter_points(first.axes[0]), get_scatter_points(second.axes[0]))


def test_posterior_plots_show_the_draws(data):
    post = gk.bayes_glm("yes ~ x", data, "binomial", seed=1, draws=500)
    draws = post.draws
    assert_allclose([line.get_ydata() for line in post.plot("trace").axes[1].lines], draws["x"])
    assert_allclose(
        get_scatter_points(post.plot("pairs").axes[2]),
        [chains.ravel() for chains in draws.values()],
    )
    lines = find_artists(post.plot("x", draws=20).axes[0], "draw")
    x, y = lines[0].get_data()
    assert len(lines) == 20
    assert_allclose(y, stats.logistic.cdf(draws["Intercept"][0, 0] + draws["x"][0, 0] * x))
    ax = post.plot("predictive").axes[0]
    assert [bar.get_height() for bar in ax.patches] == np.bincount(data.yes).tolist()
    assert_allclose(find_artists(ax, "simulated")[0].get_ydata(), np.bincount(data.yes), atol=5)


def test_result_tables_plot_their_values(data, fit):
    checks = fit.check()
    assert "overdispersion" in get_caption(checks.plot())
    with pytest.raises(gk.GlmError, match="holds no rows"):
        pickle.loads(pickle.dumps(checks)).plot()
    result = fit.validate(folds=3, seed=1)
    bins = [result.calibration["predicted"], result.calibration["observed"]]
    assert_allclose(find_artists(result.plot().axes[0], "estimate")[0].get_data(), bins)
    goodness = fit.goodness_of_fit()
    assert goodness.plot().axes[1].patches[0].get_width() == goodness["pearson_dispersion"]
    exploration = gk.explore(data, "amount")
    assert [ax.get_xlabel() for ax in exploration.plot(columns=["x", "g"]).axes] == ["x", "g"]
    assert_allclose(
        get_scatter_points(exploration.plot("outcome", columns="x").axes[0]), [data.x, data.amount]
    )
    image = exploration.plot("correlations", columns=["x", "proportion"]).axes[0].images[0]
    assert_allclose(image.get_array(), data[["x", "proportion"]].corr())


def test_errors_name_the_cause_and_close_the_figure(fit, tmp_path):
    fit.save(tmp_path / "model")
    saved = gk.load(tmp_path / "model")
    for call, pattern in [
        (lambda: fit.plot("rootgram"), "Did you mean 'rootogram'"),
        (lambda: fit.plot("qq", bins=3), "takes no bins="),
        (lambda: fit.plot("trace"), "bayes_glm"),
        (lambda: fit.plot("x", by="x"), "different columns"),
        (lambda: fit.plot("binned", x="other"), "keep="),
        (lambda: saved.plot("x"), "rows"),
        (lambda: saved.plot("qq"), "rows"),
    ]:
        with pytest.raises(gk.GlmError, match=pattern):
            call()
    assert not plt.get_fignums()
    assert saved.plot("coefficients").axes[0].get_xscale() == "log"


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_separated_level_does_not_flatten_curve(data):
    fit = gk.glm("yes ~ x + g", data.assign(yes=data.yes * (data.g == "a")), "binomial")
    curve = find_artists(fit.plot("x").axes[0], "estimate")[0].get_ydata()
    assert_allclose(curve, fit.margins("x")["estimate"])
    assert np.ptp(curve) > 0.2


def test_influence_and_inflation_are_drawn_from_their_tables(fit):
    table, factors = fit.influence(), fit.vif()
    lines = table.plot().axes[0].collections[0].get_segments()
    assert_allclose([line[1, 1] for line in lines], table["cooks_distance"])
    bars = factors.plot().axes[0].patches
    assert_allclose([bar.get_width() for bar in bars], np.sqrt(factors["vif"]))


@pytest.mark.usefixtures("no_figure_rendering")
def test_report_prints_check_statistics(fit, tmp_path):
    fit.report(tmp_path / "page.html")
    ratio = fit.goodness_of_fit()["pearson_dispersion"]
    assert f"ratio: {ratio:.2f}; p &lt; 0.0001" in (tmp_path / "page.html").read_text("utf-8")


def test_forest_labels_the_ratio_of_every_part(data):
    axes = gk.glm("count ~ x", data, "hurdle_poisson").plot("coefficients").axes
    assert [ax.get_xlabel() for ax in axes] == ["Rate ratio (log scale)", "Odds ratio (log scale)"]
