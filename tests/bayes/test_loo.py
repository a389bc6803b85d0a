"""Leave-one-out cross-validation by row and by group, against exact predictive densities."""

from functools import cache

import numpy as np
import pytest
from scipy import special, stats

import glmkit as gk
from glmkit.bayes.predictive_rows import ParameterDraws, compute_log_likelihoods
from glmkit.bayes.psis import compute_psis_loo

from support import mark_slow_except

FLAT_PRIORS = {"Intercept": "flat", "slopes": "flat", "sigma": "flat"}


def simulate_groups(sizes, sd, seed=1):
    generator = np.random.default_rng(seed)
    g = generator.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = generator.normal(size=len(g))
    y = x + generator.normal(0, sd, len(sizes))[g] + generator.normal(size=len(g))
    return {"g": g, "x": x - x.mean(), "y": y}


def compute_regression_density(rows, is_held_out):
    """Compute the exact predictive density under `FLAT_PRIORS`, which is multivariate t."""
    design = np.column_stack([np.ones(len(is_held_out)), rows["x"]])
    training, new = design[~is_held_out], design[is_held_out]
    coefficients, (squares,), *_ = np.linalg.lstsq(training, rows["y"][~is_held_out])
    df = len(training) - 3
    shape = squares / df * (np.eye(len(new)) + new @ np.linalg.solve(training.T @ training, new.T))
    return stats.multivariate_t(new @ coefficients, shape, df).logpdf(rows["y"][is_held_out])


MULTILEVEL_PRIORS = {
    "Intercept": "normal(0, 3)",
    "x": "normal(0, 3)",
    "sd": "exponential(0.5)",
    "sigma": "exponential(1)",
}


def compute_multilevel_evidence(rows, is_used):
    """Integrate the likelihood of some rows under `MULTILEVEL_PRIORS`, on a grid of the scales."""
    g, x, y = (rows[name][is_used] for name in "gxy")
    sds, sigmas = np.geomspace(0.01, 30, 50), np.geomspace(0.2, 12, 60)
    covariances = 9 * (1 + np.outer(x, x)) + np.square(sds)[:, None, None] * np.equal.outer(g, g)
    eigenvalues, eigenvectors = np.linalg.eigh(covariances)
    variances = eigenvalues + np.square(sigmas)[:, None, None]
    values = stats.norm.logpdf(y @ eigenvectors, scale=np.sqrt(variances)).sum(-1)
    return special.logsumexp(values + (np.log(sds) - sds / 2) + (np.log(sigmas) - sigmas)[:, None])


@pytest.fixture(scope="module")
def multilevel():
    rows = simulate_groups([1, 1, 1, 2, 2, 2, 2, 3, 4, 6], 3.0)
    rows["y"][rows["g"] == 4] += 14
    return rows, gk.bayes_glm("y ~ x + (1 | g)", rows, priors=MULTILEVEL_PRIORS, seed=1)


@pytest.mark.parametrize("by", [None, "g"])
def test_multilevel_densities_match_exact_leave_one_out(multilevel, by):
    rows, fit = multilevel
    units = np.arange(len(rows["y"])) if by is None else rows["g"]
    evidence = compute_multilevel_evidence(rows, units >= 0)
    expected = [evidence - compute_multilevel_evidence(rows, units != k) for k in np.unique(units)]
    result = fit.loo(by)
    np.testing.assert_allclose(result.pointwise, expected, atol=0.15)
    assert result.elpd == pytest.approx(sum(expected), abs=0.3)
    assert not result.unreliable.any()
    # Conditional weights fail in most of these rows.
    assert result.refitted.sum() <= 2


def test_group_with_extreme_outlier_matches_exact_density():
    rows = simulate_groups([5] * 6, 1.0)
    rows["y"][0] += 25
    fit = gk.bayes_glm("y ~ x + (1 | g)", rows, priors=MULTILEVEL_PRIORS, seed=1)
    is_retained = rows["g"] != rows["g"][0]
    expected = compute_multilevel_evidence(rows, rows["g"] >= 0)
    expected -= compute_multilevel_evidence(rows, is_retained)
    assert fit.loo("g").pointwise[rows["g"][0]] == pytest.approx(expected, abs=0.3)


@pytest.fixture(scope="module")
def outliers():
    rows = simulate_groups([6] * 5, 0.0)
    rows["y"][0] += 25
    rows["x"][1] += 15
    return rows, gk.bayes_glm("y ~ x", rows, priors=FLAT_PRIORS, keep="g", seed=1)


@pytest.mark.parametrize("by", [None, "g"])
def test_refits_match_conjugate_leave_one_out(outliers, by):
    rows, fit = outliers
    units = np.arange(len(rows["y"])) if by is None else rows["g"]
    expected = [compute_regression_density(rows, units == k) for k in np.unique(units)]
    result = fit.loo(by, refit=True)
    assert result.refitted[units[:2]].all()
    np.testing.assert_array_equal(result.refitted, result.pareto_k > 0.7)
    np.testing.assert_allclose(result.pointwise, expected, atol=0.2)


def test_refit_limit_takes_highest_pareto_k_and_warns(outliers):
    _, fit = outliers
    with pytest.warns(gk.GlmWarning, match="1 of 30 rows.*refit=True"):
        limited = fit.loo(refit=1)
    assert np.flatnonzero(limited.refitted).tolist() == [np.argmax(limited.pareto_k)]
    np.testing.assert_array_equal(limited.refitted | limited.unreliable, limited.pareto_k > 0.7)


def test_no_refits_give_psis_of_log_likelihood_matrix(outliers):
    _, fit = outliers
    with pytest.warns(gk.GlmWarning, match="2 of 30 rows"):
        result = fit.loo(refit=False)
    values = compute_log_likelihoods(
        fit.model, ParameterDraws.from_posterior(fit.model, fit.uncertainty)
    )
    # The tail's length depends on the efficiency, which is nearly 1.
    np.testing.assert_allclose(
        result.pointwise[2:], compute_psis_loo(values.T, 1.0)[0, 2:], atol=0.01
    )


def test_refit_holds_out_one_observation_of_frequency():
    rows = simulate_groups([12], 0.0)
    rows["y"][:1] += 30
    frequency = np.array([2, *[3] * 11])
    fit = gk.bayes_glm("y ~ x", rows, priors=FLAT_PRIORS, frequency=frequency, seed=1)
    repeated = {name: values.repeat(frequency) for name, values in rows.items()}
    indices = np.arange(frequency.sum())
    expected = [compute_regression_density(repeated, indices == k) for k in frequency.cumsum() - 1]
    result = fit.loo()
    assert result.refitted[0]
    np.testing.assert_allclose(result.pointwise, expected, atol=0.1)
    assert result.elpd == pytest.approx(frequency @ result.pointwise)
    assert result.elpd == fit.loo().elpd


def test_only_row_of_fixed_level_is_predicted_from_prior():
    rows = simulate_groups([20], 0.0) | {"rare": 1.0 * (np.arange(20) == 0)}
    priors = FLAT_PRIORS | {"rare": "normal(0, 50)"}
    result = gk.bayes_glm("y ~ x + rare", rows, priors=priors, seed=1).loo()
    assert result.refitted[0]
    assert result.pointwise[0] == pytest.approx(stats.norm.logpdf(0, scale=50), abs=0.15)


def test_compare_by_group_takes_column_from_any_fit(multilevel):
    rows, fit = multilevel
    pooled = gk.bayes_glm("y ~ x", rows, seed=1)
    table = gk.compare(pooled, fit, by="g")
    # The labels of this array sort in the opposite order.
    by_array, by_name = pooled.loo(by=-rows["g"]), fit.loo(by="g")
    assert by_name.groups.tolist() == [*map(str, range(10))]
    assert table["elpd"][1] == by_name.elpd
    assert table["delta_elpd"][0] == pytest.approx(by_array.difference(by_name)[0], abs=0.5)
    assert table["delta_std_error"][0] == pytest.approx(by_array.difference(by_name)[1], abs=0.5)
    with pytest.raises(gk.RequestError, match="same by="):
        by_name.difference(fit.loo())


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"by": "clinic"}, r"keep=\['clinic'\]"),
        ({"by": [1, 2]}, "by= has 2 values"),
        ({"by": np.ones(30)}, "by= has one group"),
        ({"by": np.r_[np.nan, np.arange(29)]}, "by= is missing in row 1"),
        ({"refit": -1}, "refit=-1"),
    ],
)
def test_invalid_option_raises(outliers, options, pattern):
    with pytest.raises(gk.GlmError, match=pattern):
        outliers[1].loo(**options)


def test_fits_without_posterior_raise(outliers):
    rows, fit = outliers
    prior = gk.bayes_glm("y ~ x", rows, prior_only=True, draws=10, seed=1)
    for call in (prior.loo, prior.validate, lambda: gk.compare(fit, prior)):
        with pytest.raises(gk.RequestError, match="prior_only"):
            call()
    with pytest.raises(gk.RequestError, match="by= applies to Bayesian"):
        gk.compare(gk.glm("y ~ x", rows), gk.glm("y ~ 1", rows), by="g")


@pytest.mark.parametrize("by", [None, "g"])
def test_saved_fit_in_small_blocks_gives_same_densities(multilevel, by, tmp_path, set_options):
    _, fit = multilevel
    expected = fit.loo(by)
    fit.save(tmp_path / "rows.glm", with_data=True)
    fit.save(tmp_path / "bare.glm")
    np.testing.assert_allclose(gk.load(tmp_path / "rows.glm").loo(by).pointwise, expected.pointwise)
    set_options(block_rows=7)
    actual, is_smoothed = gk.load(tmp_path / "rows.glm").loo(by), ~expected.refitted
    np.testing.assert_array_equal(actual.refitted, expected.refitted)
    # The order of the sums changes the draws of a refit.
    np.testing.assert_allclose(actual.pointwise[is_smoothed], expected.pointwise[is_smoothed])
    with pytest.raises(gk.RequestError, match="with_data"):
        gk.load(tmp_path / "bare.glm").loo(by)


def compute_count_evidence(y, g, family):
    """Integrate the likelihood of ``y ~ (1 | g)`` under `MULTILEVEL_PRIORS`, on a grid."""
    etas, intercepts = np.linspace(-25, 25, 1001), np.linspace(-8, 8, 81)
    sds = np.geomspace(0.04, 20, 50)
    if family == "poisson":
        values = y[:, None] * etas - np.exp(etas) - special.gammaln(y + 1)[:, None]
    else:
        values = y[:, None] * etas - np.logaddexp(0, etas)
    likelihoods = np.exp(np.equal.outer(np.unique(g), g) @ values)
    return special.logsumexp(
        np.log(
            compute_normal_masses(*map(tuple, (etas, intercepts, sds))) @ likelihoods.T + 1e-300
        ).sum(-1)
        + (np.log(sds) - sds / 2)[:, None]
        - np.square(intercepts) / 18
    )


@cache
def compute_normal_masses(nodes, means, sds):
    """Return the normal probability of each node's cell, with shape (sds, means, nodes)."""
    edges = np.concatenate([[-np.inf], np.convolve(nodes, [0.5, 0.5], "valid"), [np.inf]])
    return np.diff(special.ndtr((edges - np.array(means)[:, None]) / np.array(sds)[:, None, None]))


@pytest.mark.parametrize("family", mark_slow_except(["poisson", "binomial"], ["poisson"]))
def test_generalized_densities_match_exact_leave_one_out(family):
    g = np.repeat(np.arange(8), [1, 1, 2, 2, 2, 3, 3, 4])
    y = np.array([0, 9, 0, 0, 2, 14, 1, 3, 0, 0, 1, 5, 4, 7, 0, 2, 1, 0])
    y = y if family == "poisson" else 1 * (y > 1)
    priors = {key: MULTILEVEL_PRIORS[key] for key in ("Intercept", "sd")}
    fit = gk.bayes_glm("y ~ (1 | g)", {"y": y, "g": g}, family, priors=priors, seed=1)
    evidence = compute_count_evidence(y, g, family)
    for by, units in ((None, np.arange(len(y))), ("g", g)):
        expected = [
            evidence - compute_count_evidence(y[units != k], g[units != k], family)
            for k in np.unique(units)
        ]
        result = fit.loo(by)
        np.testing.assert_allclose(result.pointwise, expected, atol=0.15)
        assert result.elpd == pytest.approx(sum(expected), abs=0.3)
