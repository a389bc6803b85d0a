"""Predictive plots, overall and by group."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import glmkit as gk


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(7)
    x, indices = generator.normal(size=600), np.arange(600)
    return pd.DataFrame(
        {
            "x": x,
            "g": np.array(list("abc"))[indices % 3],
            # Unit k has 2 k + 1 rows, except for the last.
            "unit": np.sqrt(indices).astype(int),
            "y": 3 + x + generator.normal(size=600),
            "count": generator.poisson(np.exp(0.5 + 0.3 * x)),
            "grade": np.digitize(x + generator.logistic(size=600), [-1, 1]),
            "cost": generator.gamma(2, 1, 600) * (indices % 4 > 0),
        }
    )


@pytest.fixture(scope="module")
def normal(data):
    return gk.glm("y ~ 1", data, keep=["g", "x", "unit"])


@pytest.fixture(scope="module")
def poisson(data):
    return gk.glm("count ~ x", data, "poisson", keep=["g", "unit"])


def find_artist(ax, name):
    return next(artist for artist in ax.get_children() if artist.get_gid() == name)


def get_bounds(ax):
    return np.array(find_artist(ax, "interval").get_segments())[..., 0]


def get_caption(figure):
    return " ".join(figure.get_supxlabel().split())


def test_observed_density_is_a_gaussian_kernel_estimate(data, normal):
    grid, density = find_artist(normal.plot("predictive", draws=3).axes[0], "observed").get_data()
    bandwidth = 0.9 * min(data.y.std(), stats.iqr(data.y) / 1.34) * 600**-0.2
    expected = stats.gaussian_kde(data.y, bandwidth / data.y.std())(grid)
    assert_allclose(density, expected, atol=0.003)


def test_density_excludes_a_point_mass_at_zero(data):
    ax = gk.glm("cost ~ 1", data, "tweedie").plot("predictive", draws=5).axes[0]
    grid, density = find_artist(ax, "observed").get_data()
    assert grid.min() > 0
    assert density.sum() * (grid[1] - grid[0]) == pytest.approx(0.75, abs=0.005)
    assert "25% observed" in find_artist(ax, "zeros").get_text()


def test_bars_count_rows_by_group(data, poisson):
    axes = poisson.plot("predictive", by="g", draws=300).axes
    for ax, (level, rows) in zip(axes, data.groupby("g"), strict=True):
        assert ax.get_title("left").startswith(f"g = {level}")
        assert [bar.get_height() for bar in ax.patches][:4] == [*np.bincount(rows["count"])[:4]]
        expected = stats.poisson.pmf(np.arange(4)[:, None], poisson.fitted()[rows.index]).sum(1)
        assert_allclose(find_artist(ax, "simulated").get_ydata()[:4], expected, atol=2)


def test_intervals_of_means_are_those_of_the_model(data, normal):
    ax = normal.plot("predictive", by="g", statistic="mean", draws=2000).axes[0]
    assert_allclose(find_artist(ax, "observed").get_xdata(), data.groupby("g").y.mean())
    expected = stats.norm.interval(0.9, data.y.mean(), data.y.std() / np.sqrt(200))
    assert_allclose(get_bounds(ax), [expected] * 3, atol=0.02)


@pytest.mark.parametrize(
    ("statistic", "function"),
    [
        ("median", np.median),
        ("sd", lambda y: np.std(y, ddof=1)),
        ("min", np.min),
        ("max", np.max),
        ("zeros", lambda y: np.mean(y == 0)),
        (np.ptp, np.ptp),
    ],
)
def test_histogram_marks_the_observed_statistic(data, poisson, statistic, function):
    ax = poisson.plot("predictive", statistic=statistic, draws=30).axes[0]
    assert find_artist(ax, "observed").get_xdata()[0] == pytest.approx(function(data["count"]))
    assert find_artist(ax, "simulated").get_data().values.sum() == 30


def test_continuous_column_is_binned_and_reveals_the_omitted_slope(data, normal):
    figure = normal.plot("predictive", by="x", statistic="mean")
    expected = data.groupby(pd.qcut(data.x, 10), observed=True).y.mean()
    assert_allclose(find_artist(figure.axes[0], "observed").get_xdata(), expected)
    assert {0, 1, 8, 9} <= set(find_artist(figure.axes[0], "outside").get_ydata())


def test_date_bins_are_labeled_with_dates(data):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(600), "D")
    fit = gk.glm("y ~ 1", data.assign(day=days), keep="day")
    ax = fit.plot("predictive", by="day", statistic="mean", draws=5).axes[0]
    assert ax.get_yticklabels()[0].get_text() == "2020-01-01 to 2020-02-29"


def test_largest_groups_are_selected_unless_where_names_others(poisson):
    def list_units(figure):
        return [int(ax.get_title("left").split()[2]) for ax in figure.axes]

    figure = poisson.plot("predictive", by="unit", draws=2)
    assert list_units(figure) == list(range(12, 24))
    assert "12 largest of the 25 groups" in get_caption(figure)
    assert list_units(poisson.plot("predictive", by="unit", where="unit < 2", draws=2)) == [0, 1]


def test_category_proportions_have_separate_panels(data):
    fit = gk.glm("grade ~ x", data, "ordinal", keep="g")
    axes = fit.plot("predictive", by="g", statistic="mean", draws=5).axes
    actual = [find_artist(ax, "observed").get_xdata() for ax in axes]
    assert_allclose(actual, pd.crosstab(data.grade, data.g, normalize="columns"))
    with pytest.raises(gk.RequestError, match='statistic="mean"'):
        fit.plot("predictive", statistic="sd")


def test_statistics_count_successes_and_frequencies():
    table = {"k": [0, 1, 3, 2], "n": [2, 3, 7, 4], "f": [5, 10, 20, 1], "g": list("aabb")}
    fit = gk.glm("k ~ 1", table, "binomial", trials="n", frequency="f", keep="g")
    ax = fit.plot("predictive", by="g", statistic="mean", where="k != 2", draws=5).axes[0]
    assert_allclose(find_artist(ax, "observed").get_xdata(), [10 / 15, 3])


def test_prior_predictive_uses_the_priors(data):
    priors = {"Intercept": "normal(40, 2)", "sigma": "exponential(10)"}
    post = gk.bayes_glm("y ~ 1", data, priors=priors, prior_only=True, keep="g", draws=500, seed=1)
    for kind in ("prior_predictive", "predictive"):
        figure = post.plot(kind, by="g", statistic="mean", draws=1000)
        assert_allclose(get_bounds(figure.axes[0]), [stats.norm.interval(0.9, 40, 2)] * 3, atol=0.4)
        assert figure.legends[0].get_texts()[1].get_text() == "Prior predictive"


def test_invalid_arguments_raise(normal):
    for kind, options, pattern in [
        ("prior_predictive", {}, "bayes_glm"),
        ("predictive", {"statistic": "maen"}, "mean"),
        ("predictive", {"statistic": np.sort}, r"shape \(600,\)"),
        ("predictive", {"by": "count"}, "keep="),
        ("predictive", {"where": "x > 99"}, "No row"),
        ("predictive", {"draws": 0}, "draws"),
        ("predictive", {"draws": 10**9}, "limit"),
        ("predictive", {"random_effects": "zero"}, "group-level"),
        ("predictive", {"by": "unit", "where": "unit == 0", "statistic": "sd"}, "undefined"),
    ]:
        with pytest.raises(gk.RequestError, match=pattern):
            normal.plot(kind, **options)
    assert not plt.get_fignums()


def test_zero_one_outcome_by_group_has_proportions(data):
    data = data.assign(event=(data["count"] > 1).astype(int))
    (ax,) = gk.glm("event ~ g", data, "binomial").plot("predictive", by="g", draws=5).axes
    assert_allclose(find_artist(ax, "observed").get_xdata(), data.groupby("g")["event"].mean())


def test_panel_title_pairs_names_with_values(poisson):
    figure = poisson.plot("predictive", by=["g", "unit"], where="unit == 1", draws=2)
    assert figure.axes[0].get_title("left").startswith("g = a, unit = 1 ")
