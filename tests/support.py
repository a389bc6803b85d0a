"""R's reference values, assertions, and selection of the code paths for large data."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import glmkit as gk
from glmkit.config import override_execution_options

CODE_PATHS = ("small", "coded", "blocks", "coded blocks")

# The models of reference/effects.R.
MODELS = {
    "logit": ("event ~ x * g + z * treated + I(z^2) + h", "binomial", {"keep": ["k", "trials"]}),
    "counts": ("count ~ log(x) * h + factor(k) + poly(z, 2)", "poisson", {"exposure": "time"}),
    "curved": (
        "amount ~ ns(x, df = 3) * g + sqrt(x):z + g * h",
        "gamma",
        {"link": "log", "weights": "w"},
    ),
    "linear": ("amount ~ C(g, sum) * h + x + z", "gaussian", {}),
    "grouped": (
        "cbind(successes, trials - successes) ~ log(x) * g + z",
        "binomial",
        {"link": "probit"},
    ),
    "repeated": ("event ~ x * g + z", "binomial", {"link": "cloglog", "frequency": "repeats"}),
    "simple": ("event ~ x", "binomial", {}),
    "logged": ("event ~ log(x)", "binomial", {}),
}


@cache
def load_reference(name):
    """Return the JSON output of reference/<name>.R."""
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def load_reference_data(name="effects", part="rows"):
    return pd.DataFrame(load_reference(name)[part])


@contextmanager
def force_code_path(path):
    """Store factors as codes, split the rows into blocks, or both, whatever the row count."""
    changes = {}
    if "coded" in path:
        changes["max_dense_design_elements"] = 0
    if "blocks" in path:
        changes["block_rows"] = 64
    if path == "coded blocks":
        changes |= {"max_dense_matrix_columns": 0, "min_eliminated_fraction": 0.01}
    with override_execution_options(**changes):
        yield


@cache
def fit_reference_model(name, path="small"):
    formula, family, options = MODELS[name]
    with force_code_path(path):
        return gk.glm(formula, load_reference_data(), family, **options)


def assert_close(actual, expected, rtol=1e-6, message=""):
    """Assert agreement within ``rtol`` of each value, or of a thousandth of the largest."""
    expected = np.array(expected, float)
    atol = 1e-3 * rtol * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert np.size(actual) == expected.size, message
    np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=message)


def assert_columns(actual, expected, rtol=1e-6):
    """Assert that the table ``actual`` agrees with each column of ``expected``."""
    assert expected
    for name, values in expected.items():
        assert_close(actual[name], values, rtol, name)


def assert_same(actual, expected, rtol=1e-9):
    assert_columns(actual, {name: expected[name] for name in ("estimate", "std_error")}, rtol)


def assert_posteriors_agree(actual, expected, draw_count):
    """Assert that two samples' medians are within five Monte Carlo errors of each other.

    The error is that of normal draws, half of which are effective.
    """
    error = np.sqrt(2 * np.pi / draw_count) * expected["std_error"]
    np.testing.assert_array_less(np.abs(actual["estimate"] - expected["estimate"]), 5 * error)


def assert_published(actual, printed, rtol=0.0):
    """Assert that ``actual`` rounds to the ``printed`` numbers, within their error ``rtol``."""
    for value, text in zip(actual, printed.split(), strict=True):
        rounding_error = 0.5 * 10.0 ** -len(text.partition(".")[2])
        assert abs(value - float(text)) <= rounding_error + rtol * abs(value), (
            f"{value} is not {text}"
        )


def mark_slow_except(values, quick_values):
    """Return ``values`` as test parameters, of which `make test` runs only ``quick_values``."""
    assert set(quick_values) <= set(values)
    return [
        pytest.param(value, marks=() if value in quick_values else pytest.mark.slow)
        for value in values
    ]


def parametrize_examples(*strategies, quick_count, full_count):
    """Apply Hypothesis's `given`, with ``full_count`` examples only in `make test-slow`."""
    from hypothesis import given, settings

    def build_test(check_property):
        @pytest.mark.parametrize(
            "example_count", mark_slow_except([quick_count, full_count], [quick_count])
        )
        def run_examples(example_count):
            configure = settings(
                max_examples=example_count, derandomize=True, deadline=None, database=None
            )
            configure(given(*strategies)(check_property))()

        return run_examples

    return build_test
