"""Extended precision agrees with exact rational arithmetic, whatever ``np.longdouble`` is."""

from fractions import Fraction

import mpmath
import numpy as np
import pytest

import glmkit as gk
from glmkit.double_double import DoubleDouble

to_fractions = np.vectorize(Fraction, otypes=[object])


def compute_error(actual, expected):
    return abs(to_fractions(actual.high) + to_fractions(actual.low) - expected)


@pytest.mark.parametrize(
    "function", [lambda x: x**10, lambda x: x**-3, lambda x: -(x + 3) * x / 7, lambda x: 1 / x]
)
def test_arithmetic_has_thirty_digits(function):
    x = np.random.default_rng(0).uniform(1, 2000, 20)
    expected = function(to_fractions(x))
    error = compute_error(function(DoubleDouble.from_value(x)), expected)
    assert (error < 1e-30 * abs(expected)).all()


def test_matrix_product_has_twenty_digits_in_any_units():
    generator, scales = np.random.default_rng(1), 10.0 ** np.arange(-60, 60, 10)
    left = generator.normal(size=(3, 12)) / scales
    right = generator.normal(size=(12, 9)) * scales[:, None]
    expected = to_fractions(left) @ to_fractions(right)
    assert compute_error(left @ DoubleDouble.from_value(right), expected).max() < 1e-20


@pytest.mark.parametrize("degree", [3, 4])
def test_polynomial_in_years_is_accurate_without_long_double(degree, monkeypatch):
    monkeypatch.setattr(np, "longdouble", np.float64)
    x = np.arange(1990.0, 2021)
    y = np.sin((x - x.mean()) / x.std()) + np.random.default_rng(0).normal(size=31) / 100
    with mpmath.workdps(100):
        matrix = mpmath.matrix([[mpmath.mpf(v) ** k for k in range(degree + 1)] for v in x])
        expected = mpmath.lu_solve(matrix.T * matrix, matrix.T * mpmath.matrix(y.tolist()))
    actual = gk.glm(f"y ~ poly(x, {degree}, raw = TRUE)", {"x": x, "y": y}).coef
    np.testing.assert_allclose(list(actual.values()), [float(v) for v in expected], 1e-10)
