"""Profile-likelihood intervals, against R and against refits with an offset."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import glmkit as gk
from glmkit.fitting.constrained import ConstrainedFitter
from glmkit.inference.hypothesis_tests.profile import _find_bound

from support import (
    assert_close,
    assert_columns,
    force_code_path,
    load_reference,
    load_reference_data,
    mark_slow_except,
)

EXPECTED = load_reference("tests")
ROWS = load_reference_data("tests")
CUTOFF = stats.chi2.ppf(0.95, 1)


def get_bounds(estimates, row):
    return [estimates["conf_low"][row], estimates["conf_high"][row]]


@pytest.mark.parametrize("path", ["small", "coded blocks"])
@pytest.mark.parametrize("name", EXPECTED["cases"])
def test_intervals_agree_with_refits_in_r(name, path):
    case = EXPECTED["cases"][name]
    with force_code_path(path):
        fit = gk.glm(case["formula"], ROWS, case["family"], **case["options"] or {})
    actual = fit.coefficients(ci="profile")
    for bound, expected in case["profile"].items():
        np.testing.assert_allclose(actual[bound], expected, rtol=0, atol=1e-7)


def test_ordinal_slope_and_threshold_bounds_match_references():
    actual = gk.glm("grade ~ x * h + g", ROWS, "ordinal").coefficients(ci="profile")
    assert_close(get_bounds(actual, 0), EXPECTED["ordinal_x"])
    cumulative_counts = np.cumsum(np.bincount(ROWS.grade))[1:-1]
    thresholds = gk.glm("grade ~ 1", ROWS, "ordinal").coefficients(ci="profile")
    for row, lower_count in enumerate(cumulative_counts):
        # With no predictors, one threshold's profile is that of a binomial split there.
        split = gk.glm("y ~ 1", {"y": 1 * (np.arange(len(ROWS)) < lower_count)}, "binomial")
        assert_close(get_bounds(thresholds, row), get_bounds(split.coefficients(ci="profile"), 0))


def test_two_category_multinomial_matches_logit():
    actual = gk.glm("event ~ x + g", ROWS, "multinomial").coefficients(ci="profile")
    expected = gk.glm("event ~ x + g", ROWS, "binomial").coefficients(ci="profile")
    assert_columns(actual, {bound: expected[bound] for bound in ("conf_low", "conf_high")})


@pytest.mark.parametrize("family", EXPECTED["two_part"])
def test_two_part_loss_equals_cutoff_at_bounds(family):
    fit = gk.glm("inflated ~ x + g | x", ROWS, family)
    for bound in get_bounds(fit.coefficients(ci="profile"), 1):
        constrained = gk.glm("inflated ~ g | x", ROWS, family, offset=bound * ROWS.x)
        assert 2 * (fit.loglik - constrained.loglik) == pytest.approx(CUTOFF, 1e-7)


def test_bounds_follow_level_and_exponentiation():
    fit = gk.glm("event ~ x", ROWS, "binomial")
    log_ratios, ratios = (
        fit.coefficients(exponentiate, ci="profile", level=0.8) for exponentiate in (False, True)
    )
    assert_close(get_bounds(ratios, 1), np.exp(get_bounds(log_ratios, 1)), 1e-12)
    constrained = gk.glm("event ~ 1", ROWS, "binomial", offset=log_ratios["conf_low"][1] * ROWS.x)
    assert constrained.deviance - fit.deviance == pytest.approx(stats.chi2.ppf(0.8, 1), 1e-8)
    assert "80% intervals from the profile likelihood" in ratios.to_text().replace("\n", " ")


@pytest.mark.filterwarnings("ignore:.*separation")
def test_separated_coefficient_has_one_finite_bound():
    actual = gk.glm("lacking ~ x + g", ROWS, "binomial").coefficients(ci="profile")
    assert_close(get_bounds(actual, 1), EXPECTED["separated"]["x"])
    assert_close(get_bounds(actual, 3), [-np.inf, EXPECTED["separated"]["last_high"]])


@pytest.mark.filterwarnings("ignore:.*separation")
def test_complete_separation_gives_infinite_bounds(pitfall):
    data = pitfall(1)
    actual = gk.glm("y ~ x1 + x2", data, "binomial").coefficients(ci="profile")
    assert get_bounds(actual, 0) == [-np.inf, np.inf]
    assert (actual["conf_high"][1], actual["conf_low"][2]) == (np.inf, -np.inf)
    constrained = gk.glm("y ~ x2", data, "binomial", offset=actual["conf_low"][1] * data.x1)
    assert constrained.deviance == pytest.approx(CUTOFF, 1e-7)


@pytest.mark.filterwarnings("ignore:.*separation")
def test_all_zero_counts_give_exact_upper_bound():
    actual = gk.glm("y ~ 1", {"y": np.zeros(30)}, "poisson").coefficients(True, ci="profile")
    assert_close(get_bounds(actual, 0), [0.0, CUTOFF / 60])


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_coefficient_without_information_is_unbounded(pitfall):
    actual = gk.glm("count ~ g + x", pitfall(2), "hurdle_poisson").coefficients(ci="profile")
    assert get_bounds(actual, 2) == [-np.inf, np.inf]
    zeros = gk.glm("I(count > 0) ~ g + x", pitfall(2), "binomial").coefficients(ci="profile")
    assert_close(get_bounds(actual, 6), get_bounds(zeros, 2))


@pytest.mark.filterwarnings("ignore:.*boundary")
def test_boundary_fit_loss_equals_cutoff_at_bounds(pitfall):
    data = pitfall("06b")
    fit = gk.glm("cbind(events, trials - events) ~ dose", data, "binomial", "log")

    def minimize_loss(slope):
        def compute_loss(intercept):
            probabilities = np.minimum(np.exp(intercept + slope * data.dose), 1.0)
            failure_terms = special.xlog1py(data.trials - data.events, -probabilities)
            return -2 * (special.xlogy(data.events, probabilities) + failure_terms).sum()

        max_intercept = -(slope * data.dose).max()
        interior = optimize.minimize_scalar(
            compute_loss, bounds=(max_intercept - 3, max_intercept), options={"xatol": 1e-12}
        )
        return min(interior.fun, compute_loss(max_intercept))

    for bound in get_bounds(fit.coefficients(ci="profile"), 1):
        assert minimize_loss(bound) - minimize_loss(0.4621370248) == pytest.approx(CUTOFF, 1e-6)


@pytest.mark.filterwarnings("ignore:.*aliased")
def test_aliased_coefficient_has_no_interval():
    actual = gk.glm("count ~ x + z + total", ROWS, "poisson").coefficients(ci="profile")
    expected = gk.glm("count ~ x + z", ROWS, "poisson").coefficients(ci="profile")
    assert_close(actual["conf_low"], [*expected["conf_low"], np.nan])


def test_bounds_are_invariant_to_predictor_origin():
    data = ROWS.assign(year=2000 + ROWS.x)
    raw = gk.glm("event ~ year + I(year^2)", data, "binomial").coefficients(ci="profile")
    centered = gk.glm("event ~ x + I(x^2)", data, "binomial").coefficients(ci="profile")
    assert_close(get_bounds(raw, 2), get_bounds(centered, 2))
    assert np.isfinite([raw["conf_low"], raw["conf_high"]]).all()


def test_invalid_profile_requests_raise():
    fit = gk.glm("event ~ x", ROWS, "binomial")
    with pytest.raises(gk.RequestError, match="ci='wald'"):
        gk.glm("event ~ x", ROWS, "binomial", vcov="HC1").coefficients(ci="profile")
    with pytest.raises(gk.RequestError, match="Did you mean 'profile'"):
        fit.coefficients(ci="profiled")


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
@pytest.mark.parametrize("scope", mark_slow_except(["one bound", "table"], ["one bound"]))
def test_mixture_bound_follows_highest_corner(scope):
    rng = np.random.default_rng(5)
    x, z, w = rng.normal(size=(3, 40))
    y = rng.poisson(np.exp(0.3 + 0.4 * x))

    def compute_log_likelihood(structural, slope):
        """A hyperplane separates these zeros, so in the limit the other rows are Poisson."""
        remaining = np.delete(np.arange(40), structural)
        mean = np.exp(slope * x[remaining])
        return stats.poisson.logpmf(y[remaining], mean * y[remaining].sum() / mean.sum()).sum()

    maximum = -optimize.minimize_scalar(
        lambda slope: -compute_log_likelihood([7, 15, 26, 30, 36, 37], slope)
    ).fun
    bound = optimize.brentq(
        lambda slope: 2 * (maximum - compute_log_likelihood([4, 7], slope)) - CUTOFF, 0.6, 0.8
    )
    fit = gk.glm("y ~ x | x + z + w", {"y": y, "x": x, "z": z, "w": w}, "zero_inflated_poisson")
    if scope == "table":
        actual = fit.coefficients(ci="profile")["conf_high"][1]
    else:
        (constraint,) = fit.model.solution.basis.reduce_jacobian(np.eye(len(fit.coef))[1:2])
        fitter = ConstrainedFitter(fit.model)
        actual = _find_bound(fitter, constraint, np.sqrt(CUTOFF), is_unimodal=False, side=1)
    assert_close(actual, bound, 1e-6)
