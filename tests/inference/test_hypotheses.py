"""Hypotheses, joint tests and equivalence against car, emmeans and numDeriv."""

import warnings

import numpy as np
import pytest

import glmkit as gk

from support import assert_close, assert_columns, assert_same, fit_reference_model, load_reference

EXPECTED = load_reference("effects")["hypotheses"]


def build_weights(**by_name):
    return [by_name.get(name, 0) for name in fit_reference_model("logit").coef]


@pytest.mark.parametrize(
    "statements",
    [
        ("`x:g[b]` = `x:g[c]`", "2 * x + z = 1"),
        ("x:g[b] == x:g[c]", "2 * x = 1 - z"),
        (["x:g[b] - x:g[c]", "2 * b2 + z - 1"],),
    ],
)
def test_linear_hypotheses_match_r(statements):
    assert_columns(fit_reference_model("logit").test(*statements), EXPECTED["linear"])


def test_matrix_with_null_values_matches_r():
    matrix = [build_weights(**{"x:g[b]": 1, "x:g[c]": -1}), build_weights(x=2, z=1)]
    assert_columns(fit_reference_model("logit").test(matrix, null=[0, 1]), EXPECTED["linear"])


def test_nonlinear_hypotheses_match_r():
    actual = fit_reference_model("logit").test("exp(treated) = 2", "z / x = g[b]^2")
    assert_columns(actual, EXPECTED["nonlinear"])
    assert actual["term"].tolist() == ["exp(treated) = 2", "z / x = g[b]^2"]


@pytest.mark.parametrize("statement", ["`I(z^2)` = 0", "I(z^2) = 0"])
def test_coefficient_name_is_not_parsed_as_arithmetic(statement):
    assert_columns(fit_reference_model("logit").test(statement), EXPECTED["named"])


def test_hypotheses_about_effects_match_r():
    assert_columns(fit_reference_model("logit").effects().test("x / z = 2"), EXPECTED["of_effects"])


def test_rows_are_referenced_by_label_or_number():
    margins = fit_reference_model("logit").margins("g")
    assert_same(margins.test("b = a", "b3 = b1"), margins.contrast("reference"))


def test_joint_chi_squared_matches_r():
    actual = fit_reference_model("logit").test("x:g[b] = 0", "x:g[c] = 0", "z = 0.5").joint()
    assert_columns(actual, EXPECTED["chi_squared"])


def test_joint_test_is_f_with_estimated_dispersion():
    actual = fit_reference_model("linear").test("x = 0.5", "z = 0.3").joint()
    assert_columns(actual, EXPECTED["f"])
    assert actual["df_residual"].tolist() == [fit_reference_model("linear").df_residual]


def test_redundant_hypotheses_add_no_degrees_of_freedom():
    margins = fit_reference_model("logit").margins("g")
    pairwise, independent = margins.contrast().joint(), margins.contrast("reference").joint()
    assert_columns(pairwise, independent.to_dict(), 1e-9)
    assert pairwise["df"].tolist() == [2]


def test_contradictory_hypotheses_have_no_joint_test():
    with warnings.catch_warnings(action="ignore", category=gk.GlmWarning):
        assert np.isnan(
            fit_reference_model("logit").test("x = 0", "x = 1").joint()["p_value"]
        ).all()


def test_ratios_are_tested_on_the_log_scale():
    fit = fit_reference_model("logit")
    ratios, logs = fit.coefficients(exponentiate=True), fit.coefficients()
    assert_columns(ratios.joint(), logs.joint().to_dict(), 1e-9)
    assert_close(ratios.test(null=2)["p_value"], logs.test(null=np.log(2))["p_value"], 1e-9)


def test_scalar_null_is_broadcast():
    margins = fit_reference_model("logit").margins("g")
    assert_close(margins.test(null=[0.5] * 3)["p_value"], margins.test(null=0.5)["p_value"])


def test_null_vector_aligns_with_predictions_across_blocks():
    predictions = fit_reference_model("logit", "blocks").predict(scale="link")
    nulls = np.linspace(-1, 1, len(predictions))
    expected = (predictions["estimate"] - nulls) / predictions["std_error"]
    assert_close(predictions.test(null=nulls)["statistic"], expected, 1e-10)


@pytest.mark.parametrize("bounds", [(0.5,), (-0.5, 0.5), ((-0.5, 0.5),)])
def test_equivalence_agrees_with_emmeans(bounds):
    differences = (
        fit_reference_model("linear").margins("g", others="balanced").contrast("sequential")
    )
    actual = differences.equivalence(*bounds)
    assert_columns(actual, EXPECTED["equivalence"])
    assert_close(actual["conf_low"], differences.test(level=0.9)["conf_low"], 1e-12)


def test_equivalence_of_ratios_agrees_with_emmeans():
    margins = fit_reference_model("logit").margins("g", others="balanced")
    ratios = margins.contrast("sequential", compare="odds_ratio")
    assert_columns(ratios.equivalence(3), EXPECTED["equivalent_ratios"])


def test_equivalence_p_value_is_alpha_at_interval_bound():
    margins = fit_reference_model("logit").margins()
    (bound,) = margins.equivalence(0.01, 0.99)["conf_low"]
    assert_close(margins.equivalence(bound, 0.99)["p_value"], [0.05])


def test_equivalence_margin_ignores_earlier_null():
    effects = fit_reference_model("logit").effects()
    assert_close(
        effects.test(null=1).equivalence(0.2)["p_value"], effects.equivalence(0.2)["p_value"]
    )


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("tretaed = 0", "no estimate 'tretaed'.*'treated'"),
        ("x != 0", "one equation or inequality"),
        ("x > 0 & x < 1", "one equation or inequality"),
        ("1 = 1", "names no estimate"),
        ("mean(x) = 0", "cannot be used here"),
        ("x = ", "ends unexpectedly"),
        ([1, -1], "11 finite numbers"),
    ],
)
def test_invalid_hypothesis_raises(statement, message):
    with pytest.raises(gk.GlmError, match=message):
        fit_reference_model("logit").test(statement)


@pytest.mark.parametrize("bounds", [(-1,), (1, 0), ("wide",)])
def test_invalid_equivalence_bounds_raise(bounds):
    with pytest.raises(gk.GlmError, match="margin above 0"):
        fit_reference_model("logit").effects().equivalence(*bounds)


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_posterior_has_no_joint_or_equivalence_test():
    fit = gk.bayes_glm("y ~ x", {"y": [1.0, 3, 2, 5, 4], "x": range(5)}, seed=1, draws=100)
    for estimates in (fit.coefficients(), fit.predict(), fit.coefficients().contrast([0, 0])):
        with pytest.raises(gk.RequestError, match="posterior has no joint test"):
            estimates.joint()
        with pytest.raises(gk.RequestError, match="posterior has no equivalence test"):
            estimates.equivalence(1)
