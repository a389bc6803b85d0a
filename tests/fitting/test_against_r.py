"""Every family and link against R's glm, on each code path."""

import numpy as np
import pytest

import glmkit as gk
from glmkit.fitting import maximum_likelihood

from support import (
    CODE_PATHS,
    assert_close,
    assert_columns,
    force_code_path,
    load_reference,
    load_reference_data,
    mark_slow_except,
)

CASES = load_reference("fits")["cases"]
ROWS, NEW_ROWS = load_reference_data("fits"), load_reference_data("fits", "new")


def fit_case(case, rows=ROWS):
    return gk.glm(case["formula"], rows, case["family"], case["link"], **dict(case["options"]))


@pytest.mark.parametrize("path", [CODE_PATHS[0], CODE_PATHS[-1]])
@pytest.mark.parametrize("name", CASES)
def test_fit_agrees_with_r(name, path):
    case = CASES[name]
    with force_code_path(path):
        fit = fit_case(case)
    has_factors = any(variable.levels for variable in fit.model.specification.variables)
    assert fit.model.specification.uses_codes == (has_factors and "coded" in path)
    assert (len(list(fit.model.rows.map(len))) > 1) == ("blocks" in path)

    coefficients = fit.coefficients()
    assert_columns(coefficients, case["coefficients"])
    assert_close(list(fit.coef.values()), case["coefficients"]["estimate"])
    assert_close(np.sqrt(fit.vcov.diagonal()), case["coefficients"]["std_error"])
    for statistic, expected in case["values"].items():
        assert_close(getattr(fit, statistic), expected, 1e-7, statistic)
    assert_close(fit.fitted()[::30], case["fitted"], 1e-7)
    for residual_type, expected in case["residuals"].items():
        assert_close(fit.residuals(residual_type)[::30], expected, message=residual_type)
    for scale, expected in case["predictions"].items():
        assert_columns(fit.predict(NEW_ROWS, scale), expected)


# The other cases learn knots or bases from the data, which change when rows are stacked.
STACKABLE_CASES = [name for name in CASES if "spline" not in name]
COPY_COUNT = 140


@pytest.fixture(scope="module")
def stacked_rows():
    order = np.random.default_rng(0).permutation(len(ROWS) * COPY_COUNT) % len(ROWS)
    return ROWS.astype({"g": "category", "h": "category", "patchy": "category"}).iloc[order]


@pytest.mark.parametrize("name", mark_slow_except(STACKABLE_CASES, STACKABLE_CASES[::3]))
def test_subsample_start_agrees_with_r(name, stacked_rows, monkeypatch, set_options):
    set_options(min_subsample_start_rows=10_000)
    case, attempts, original = CASES[name], [], maximum_likelihood.maximize_from_subsample

    def record_attempt(*arguments):
        attempts.append(original(*arguments))
        return attempts[-1]

    monkeypatch.setattr(maximum_likelihood, "maximize_from_subsample", record_attempt)
    with force_code_path("coded" if STACKABLE_CASES.index(name) % 2 else "small"):
        fit = fit_case(case, stacked_rows)
    # Least squares converges in one step, so it uses no subsample.
    assert not attempts if fit.model.family.is_linear_normal else attempts[0] is not None

    values, expected = case["values"], case["coefficients"]
    error_ratio = np.sqrt(COPY_COUNT * values["dispersion"] / fit.dispersion)
    assert_close(list(fit.coef.values()), expected["estimate"])
    assert_close(np.sqrt(fit.vcov.diagonal()) * error_ratio, expected["std_error"])
    assert_close(fit.deviance / COPY_COUNT, values["deviance"], 1e-8)
    assert_close(fit.null_deviance / COPY_COUNT, values["null_deviance"], 1e-8)
    if values["dispersion"] != 1:
        pearson = values["dispersion"] * values["df_residual"]
        assert_close(fit.dispersion * fit.df_residual / COPY_COUNT, pearson)


@pytest.mark.parametrize("name", ["binomial probit", "three ways", "factor by spline", "wide"])
def test_results_are_identical_for_any_thread_count(name, monkeypatch):
    results = []
    for threads in "13":
        monkeypatch.setenv("GLMKIT_THREADS", threads)
        with force_code_path("coded blocks"):
            fit = fit_case(CASES[name])
        results.append((fit.coef, fit.vcov.tolist(), fit.deviance, fit.effects().to_dict()))
    assert results[0] == results[1]
    assert_close(list(results[0][0].values()), CASES[name]["coefficients"]["estimate"])
