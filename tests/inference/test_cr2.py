"""CR2 and its Satterthwaite degrees of freedom, against their dense n by n definitions."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import glmkit as gk
from glmkit.families import FAMILIES
from glmkit.inference.covariances import cluster_leverage
from glmkit.inference.covariances.cluster_levels import EliminatedLevels

from support import (
    CODE_PATHS,
    assert_close,
    assert_columns,
    force_code_path,
    load_reference,
    load_reference_data,
)

COLUMNS = ("estimate", "std_error", "df", "conf_low")


def compute_dense_cr2(design, residuals, clusters, gradients=None):
    """Compute CR2 and each gradient's degrees of freedom, from a whitened design and residuals."""
    bread = np.linalg.inv(design.T @ design)
    residual_maker = np.eye(len(design)) - design @ bread @ design.T
    gradients = np.eye(len(bread)) if gradients is None else np.atleast_2d(gradients)
    influences, loadings = [], []
    for cluster in np.unique(clusters):
        rows = np.flatnonzero(clusters == cluster)
        values, vectors = np.linalg.eigh(residual_maker[np.ix_(rows, rows)])
        inverse_roots = np.where(values > 1e-9, 1 / np.sqrt(np.abs(values) + 1e-300), 0.0)
        adjusted = (vectors * inverse_roots) @ vectors.T @ design[rows] @ bread @ gradients.T
        influences.append(residuals[rows] @ adjusted)
        loadings.append(residual_maker[:, rows] @ adjusted)
    influences = np.array(influences)
    # Strided matrices would bypass BLAS.
    stacked_loadings = np.ascontiguousarray(np.moveaxis(np.array(loadings), 2, 0))
    products = stacked_loadings @ stacked_loadings.mT
    df = [np.trace(product) ** 2 / np.sum(product**2) for product in products]
    return influences.T @ influences, np.array(df)


def build_design(data, numeric, factors=()):
    dummies = [pd.get_dummies(data[name], dtype=float).to_numpy()[:, 1:] for name in factors]
    return np.column_stack([np.ones(len(data)), data[list(numeric)], *dummies])


@cache
def simulate_rows(cluster_count=14, mean_size=20, seed=0):
    """Simulate clusters of unequal size, three of which are treated."""
    rng = np.random.default_rng(seed)
    sizes = 3 + rng.poisson(rng.exponential(mean_size - 3, cluster_count))
    cluster = rng.permutation(np.repeat(np.arange(cluster_count), sizes))
    x, treated = rng.normal(size=len(cluster)), 1.0 * (cluster < 3)
    predictor = 0.4 * x + 0.5 * treated + 0.4 * rng.normal(size=cluster_count)[cluster]
    return pd.DataFrame(
        {
            "cluster": cluster,
            "x": x,
            "treated": treated,
            "kind": rng.choice(list("abc"), len(x)),
            "period": rng.integers(6, size=len(x)),
            "weight": rng.uniform(0.5, 3, len(x)),
            "amount": predictor + rng.normal(size=len(x)),
            "count": rng.poisson(np.exp(predictor)),
            "event": 1 * (predictor > rng.logistic(size=len(x))),
            "rank": np.digitize(predictor + rng.logistic(size=len(x)), [-0.7, 0.8]),
        }
    )


def whiten_fit(fit, data, outcome, design):
    """Scale the design and residuals of a canonical link by the roots of the working weights."""
    mean = fit.fitted()
    weights = {"amount": data.weight.to_numpy(), "count": mean, "event": mean * (1 - mean)}[outcome]
    scores = (data[outcome].to_numpy() - mean) * (weights if outcome == "amount" else 1)
    return design * np.sqrt(weights)[:, None], scores / np.sqrt(weights)


OPTIONS = {
    "amount": {"weights": "weight"},
    "count": {"family": "poisson"},
    "event": {"family": "binomial"},
}


@pytest.mark.parametrize("path", CODE_PATHS)
@pytest.mark.parametrize("outcome", OPTIONS)
def test_default_matches_dense_definition(outcome, path):
    data = simulate_rows()
    with force_code_path(path):
        fit = gk.glm(f"{outcome} ~ x + treated + kind", data, cluster="cluster", **OPTIONS[outcome])
    design = build_design(data, ["x", "treated"], ["kind"])
    covariance, df = compute_dense_cr2(*whiten_fit(fit, data, outcome, design), data.cluster)
    actual, errors = fit.coefficients(), np.sqrt(covariance.diagonal())
    assert_close(fit.vcov, covariance)
    assert_close(actual["df"], df)
    assert_close(actual["conf_high"], actual["estimate"] + stats.t.isf(0.025, df) * errors)
    assert_close(actual["p_value"], 2 * stats.t.sf(np.abs(actual["estimate"]) / errors, df))


def test_least_squares_matches_sandwich():
    fit = gk.glm("amount ~ x + g", load_reference_data("covariances"), cluster="site")
    assert_close(fit.vcov, load_reference("cr2")["least_squares"])


def test_equal_clusters_give_the_t_test_of_cluster_means():
    cluster = np.arange(120) // 10
    y = np.random.default_rng(1).normal(size=120)
    actual = gk.glm("y ~ arm", {"y": y, "arm": cluster % 2}, cluster=cluster).coefficients()
    means = y.reshape(12, 10).mean(1)
    expected = stats.ttest_ind(means[1::2], means[::2])
    assert_columns(actual.take([1]), {"df": [10], "p_value": [expected.pvalue]})


@pytest.mark.parametrize("path", ["small", "coded blocks"])
def test_df_carries_into_predictions_effects_and_contrasts(path):
    data = simulate_rows()
    with force_code_path(path):
        fit = gk.glm("count ~ x + treated + kind", data, "poisson", cluster="cluster")
    design, coefficients = build_design(data, ["x", "treated"], ["kind"]), list(fit.coef.values())

    def compute_margin_gradient(treated):
        rows = build_design(data.assign(treated=treated), ["x", "treated"], ["kind"])
        return np.exp(rows @ coefficients) @ rows / len(rows)

    margins = np.array([compute_margin_gradient(0), compute_margin_gradient(1)])
    row_gradients = fit.fitted()[:, None] * design
    cases = [
        (fit.margins(at={"treated": [0, 1]}), margins),
        (fit.margins(at={"treated": [0, 1]}).contrast(), margins[1] - margins[0]),
        (fit.effects("treated"), margins[1] - margins[0]),
        (fit.test("x = treated"), [0, 1, -1, 0, 0]),
        (fit.predict(), row_gradients),
        (fit.predict().take([5, 2]), row_gradients[[5, 2]]),
    ]
    for actual, gradients in cases:
        covariance, df = compute_dense_cr2(
            *whiten_fit(fit, data, "count", design), data.cluster, gradients
        )
        assert_columns(actual, {"std_error": np.sqrt(covariance.diagonal()), "df": df})


def test_multinomial_matches_dense_definition():
    data = simulate_rows()
    fit = gk.glm("factor(rank) ~ x + treated", data, "multinomial", cluster="cluster")
    designs, residuals = [], []
    for row, probabilities, residual in zip(
        build_design(data, ["x", "treated"]), fit.fitted()[:, 1:], fit.residuals("response")[:, 1:]
    ):
        root = linalg.sqrtm(np.diag(probabilities) - np.outer(probabilities, probabilities))
        designs.append(root @ np.kron(np.eye(2), row))
        residuals.append(np.linalg.solve(root, residual))
    covariance, df = compute_dense_cr2(
        np.vstack(designs), np.concatenate(residuals), data.cluster.to_numpy().repeat(2)
    )
    assert_close(fit.vcov, covariance)
    assert_close(fit.coefficients()["df"], df)


@pytest.mark.filterwarnings("ignore:The likelihood has no finite maximum")
@pytest.mark.parametrize("path", ["small", "coded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_clusters_of_one_row_give_hc2(family, path):
    outcomes = {"binomial": "yes", "ordinal": "rank", "multinomial": "rank", "beta": "fraction"}
    outcomes |= {"quasibinomial": "yes", "gamma": "amount", "inverse_gaussian": "amount"}
    data = load_reference_data("covariances").assign(
        fraction=lambda rows: rows.amount / (1 + rows.amount)
    )
    outcome = outcomes.get(family, "count")
    with force_code_path(path):
        fit = gk.glm(f"{outcome} ~ x + g", data, family, "log" if outcome == "amount" else None)
    actual = fit.with_vcov(cluster=np.arange(len(data))).coefficients()
    assert_close(actual["std_error"], fit.with_vcov("HC2").coefficients()["std_error"])


def test_two_way_clusters_adjust_all_terms_and_use_smaller_df():
    data = simulate_rows()
    fit = gk.glm("count ~ x + treated", data, "poisson", cluster=["cluster", "period"])
    whitened = whiten_fit(fit, data, "count", build_design(data, ["x", "treated"]))
    first, second, both = (
        compute_dense_cr2(*whitened, keys)
        for keys in (data.cluster, data.period, 6 * data.cluster + data.period)
    )
    assert_close(fit.vcov, first[0] + second[0] - both[0])
    assert_close(fit.coefficients()["df"], np.minimum(first[1], second[1]))


@pytest.mark.parametrize("path", ["small", "coded"])
@pytest.mark.parametrize("outcome", ["amount", "count"])
def test_cluster_dummies_leave_the_slopes_exact(outcome, path, set_options):
    set_options(nested_elimination_cost=0)
    data = simulate_rows()
    formula = f"{outcome} ~ x + kind + factor(cluster)"
    with force_code_path(path), pytest.warns(gk.GlmWarning, match="single cluster"):
        fit = gk.glm(formula, data, cluster="cluster", **OPTIONS[outcome])
    whitened = whiten_fit(fit, data, outcome, build_design(data, ["x"], ["kind", "cluster"]))
    covariance, df = compute_dense_cr2(*whitened, data.cluster, np.eye(17)[1:4])
    actual = fit.coefficients()
    assert_columns(actual.take([1, 2, 3]), {"std_error": np.sqrt(covariance.diagonal()), "df": df})
    assert np.isnan(np.delete(actual["std_error"], [1, 2, 3])).all()


def test_eliminated_levels_give_the_same_sums_by_row_and_by_slot(set_options):
    set_options(crossed_elimination_cost=0)
    formula, data, results = "factor(rank) ~ x + factor(period)", simulate_rows(14, 40), []
    # The 14 clusters have 14 by 14 cross products. If those exceed the limit, rows are whitened.
    for max_elements in (14**3, 14**3 - 1):
        set_options(max_cluster_product_elements=max_elements)
        with force_code_path("coded blocks"):
            fit = gk.glm(formula, data, "multinomial", cluster="cluster")
            term = fit.uncertainty.meat.terms[0]
            passes = EliminatedLevels.from_model(fit.model, term.grouping).passes
        assert term.compute_scores
        assert passes._is_whitened_by_row == (max_elements < 14**3)
        results.append(fit.coefficients())
    assert_columns(results[0], {name: results[1][name] for name in COLUMNS})


@pytest.mark.parametrize("rows_per_level", [3, 10])
def test_eliminated_levels_that_span_clusters_are_within_one_percent(rows_per_level, set_options):
    set_options(crossed_elimination_cost=0)
    data = simulate_rows(60, 20)
    data = data.assign(level=np.arange(len(data)) % (len(data) // rows_per_level))
    with force_code_path("coded"):
        fit = gk.glm("amount ~ x + factor(level)", data, weights="weight", cluster="cluster")
    assert fit.uncertainty.meat.terms[0].compute_scores
    whitened = whiten_fit(fit, data, "amount", build_design(data, ["x"], ["level"]))
    covariance, df = compute_dense_cr2(*whitened, data.cluster)
    expected = stats.t.isf(0.025, df) * np.sqrt(covariance.diagonal())
    actual = fit.coefficients()
    ratios = (actual["conf_high"] - actual["estimate"]) / expected
    assert ratios[1] == pytest.approx(1, abs=0.01)
    assert_close(np.median(actual["std_error"] / np.sqrt(covariance.diagonal())), 1, 0.01)
    assert np.median(ratios) == pytest.approx(1, abs=0.05)


def test_series_and_skipped_clusters_move_no_interval_by_one_percent(set_options):
    data = simulate_rows(700, 4).assign(x=lambda rows: rows.x**3)
    expected = gk.glm("amount ~ x + treated + kind", data, cluster="cluster").coefficients()
    set_options(max_exact_cr2_cost=0, max_cluster_product_elements=2_000)
    fit = gk.glm("amount ~ x + treated + kind", data, cluster="cluster")
    form = fit.uncertainty.corrections.satterthwaite[0].form
    assert 0 < len(form.inflated) < len(form.leverages) < 700
    actual = fit.coefficients()
    assert_close(*(entry["conf_high"] - entry["estimate"] for entry in (actual, expected)), 0.01)


def test_row_level_df_by_quartic_form_and_by_bound(set_options):
    fit = gk.glm("count ~ x + treated", simulate_rows(), "poisson", cluster="cluster")
    data = pd.concat([simulate_rows()] * 10)
    expected = fit.predict(data)
    set_options(negligible_df_cost=0)
    assert_close(fit.predict(data)["df"], expected["df"], 1e-9)
    log_error = expected["std_error"] / expected["estimate"]
    upper = expected["estimate"] * np.exp(stats.t.isf(0.025, expected["df"]) * log_error)
    assert_close(expected["conf_high"], upper, 1e-9)
    set_options(max_exact_df_cost=0)
    bounded = fit.predict(data)
    assert (bounded["df"] <= expected["df"] + 1e-9).all()
    assert "lower bound" in " ".join(bounded.notes)


def test_joint_test_of_balanced_clusters_is_hotellings():
    # With the same design in each cluster, the coefficients are means of the clusters' own.
    rng = np.random.default_rng(2)
    x, z = np.tile(rng.normal(size=(2, 8)), 9)
    y, cluster = rng.normal(size=72) + 0.3 * x, np.arange(72) // 8
    data = {"y": y, "x": x, "z": z}
    fit = gk.glm("y ~ x + z", data, cluster=cluster)
    slopes = np.linalg.lstsq(np.c_[np.ones(8), x[:8], z[:8]], y.reshape(9, 8).T)[0][1:]
    t_squared = 9 * slopes.mean(1) @ np.linalg.solve(np.cov(slopes), slopes.mean(1))
    statistic = t_squared * 7 / (2 * 8)
    expected = {"statistic": [statistic], "p_value": [stats.f.sf(statistic, 2, 7)]}
    assert_columns(fit.coefficients().take([1, 2]).joint(), expected | {"df_residual": [7]})
    comparison = gk.compare(gk.glm("y ~ 1", data, cluster=cluster), fit)
    assert_close(comparison["p_value"][1:], expected["p_value"])
    assert "on 2 and 7 degrees" in " ".join(str(fit).split())


def test_anova_adjustments_and_equivalence_use_row_df():
    fit = gk.glm("amount ~ x + treated", simulate_rows(), cluster="cluster")
    slopes = fit.coefficients().take([1, 2])
    assert_columns(fit.anova(), {"p_value": slopes["p_value"], "df_residual": slopes["df"]})
    critical = stats.t.isf(0.0125, slopes["df"])
    upper = slopes["estimate"] + critical * slopes["std_error"]
    assert_close(slopes.adjust("bonferroni")["conf_high"], upper)
    tukey = slopes.adjust("tukey")
    assert (slopes["conf_high"] < tukey["conf_high"]).all()
    assert (tukey["conf_high"] <= upper).all()
    statistics = (5 - slopes["estimate"]) / slopes["std_error"]
    assert_close(slopes.equivalence(-50, 5)["p_value"], stats.t.sf(statistics, slopes["df"]))


@pytest.mark.filterwarnings("ignore:.*two-way clustered variance is negative")
@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize("cluster", ["cluster", ["cluster", "period"]])
def test_saved_and_pickled_fits_keep_their_df(cluster, with_data, tmp_path):
    data = simulate_rows()
    fit = gk.glm("count ~ x + treated + kind", data, "poisson", cluster=cluster)
    fit.save(tmp_path / "fit.glm", with_data=with_data)
    for copy in (gk.load(tmp_path / "fit.glm"), pickle.loads(pickle.dumps(fit))):
        for compute in (
            lambda model: model.coefficients(),
            lambda model: model.predict(data),
            lambda model: model.effects(data=data),
        ):
            expected = compute(fit)
            assert_columns(compute(copy), {name: expected[name] for name in COLUMNS}, 1e-8)


def test_large_saved_model_has_exact_coefficient_df_and_bounds_otherwise(tmp_path, set_options):
    set_options(max_quartic_dimension=2)
    data = simulate_rows()
    fit = gk.glm("count ~ x + treated", data, "poisson", cluster="cluster")
    fit.save(tmp_path / "fit.glm")
    loaded = gk.load(tmp_path / "fit.glm")
    assert_close(loaded.coefficients(exponentiate=True)["df"], fit.coefficients()["df"])
    effects = loaded.effects(data=data)
    assert (effects["df"] <= fit.effects()["df"]).all()
    assert "lower bound" in " ".join(effects.notes)


def test_limit_raises_before_allocation(set_options):
    set_options(max_cr2_cost=100)
    with pytest.raises(gk.RequestError, match="vcov='HC1'"):
        gk.glm("amount ~ x + treated", simulate_rows(), cluster="cluster")


@pytest.mark.slow
def test_interval_has_nominal_coverage_with_few_treated_clusters():
    rng = np.random.default_rng(0)
    covered_count = 0
    for _ in range(600):
        cluster = np.repeat(np.arange(40), np.maximum(3, rng.lognormal(3, 0.9, 40)).astype(int))
        y = 0.5 * rng.normal(size=40)[cluster] + rng.normal(size=len(cluster))
        fit = gk.glm("y ~ treated", {"y": y, "treated": 1.0 * (cluster < 4)}, cluster=cluster)
        actual = fit.coefficients()
        covered_count += actual["conf_low"][1] < 0 < actual["conf_high"][1]
    assert 0.92 < covered_count / 600 < 0.99


def test_cholesky_screen_skips_only_clusters_of_negligible_leverage(set_options):
    rng = np.random.default_rng(3)
    cluster = np.repeat(np.arange(1500), np.where(np.arange(1500) < 5, 300, 10))
    design = rng.normal(size=(len(cluster), 20))
    data = {f"x{k}": column for k, column in enumerate(design.T)} | {
        "y": rng.normal(size=len(cluster))
    }
    fit = gk.glm("y ~ .", data, cluster=cluster)
    orthonormal = np.linalg.qr(np.c_[np.ones(len(cluster)), design])[0]
    leverages = np.array([np.linalg.norm(orthonormal[cluster == g], 2) ** 2 for g in range(1500)])
    form = fit.uncertainty.corrections.satterthwaite[0].form
    assert len(form.leverages) == (leverages > cluster_leverage.NEGLIGIBLE_LEVERAGE).sum() < 50
    set_options(max_exact_cr2_cost=np.inf)
    actual, expected = fit.coefficients(), fit.with_vcov(cluster=cluster).coefficients()
    assert_close(*(entry["conf_high"] - entry["estimate"] for entry in (actual, expected)), 0.01)
