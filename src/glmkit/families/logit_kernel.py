"""The logit's kernel and scores for a batch, in a compiled loop that uses vector instructions.

The exponential and the logarithm are power series, since calls to the C library are not vectorized.
Their absolute error is below 1e-14.
"""

import math

import numpy as np

from glmkit.array_types import Array
from glmkit.execution.compilation import compile_on_first_call
from glmkit.families.records import Parameters
from glmkit.jets import Value

# Beyond this linear predictor, the odds of the less likely outcome are negligible.
_MAX_PREDICTOR = 40.0
_EXP_COEFFICIENTS = np.array([1 / math.factorial(k) for k in range(14, -1, -1)])
_ATANH_COEFFICIENTS = np.array([2 / k for k in range(29, 0, -2)])
_NO_TOTALS = np.empty(0)


@compile_on_first_call
def _evaluate_rows(y: Array, eta: Array, weight: Array, totals: Array) -> None:
    """Sum the weighted kernel into ``totals``, or if that is empty, replace ``eta`` by scores."""
    count = len(y)
    arguments, odds, series = np.empty(count), np.empty(count), np.empty(count)

    def sum_series(coefficients: Array) -> None:
        # Short loops keep the processor from waiting on one long chain of multiplications.
        series[:] = 0.0
        for k in range(0, len(coefficients), 5):
            a, b, c, d, e = coefficients[k : k + 5]
            for i in range(count):
                x = arguments[i]
                series[i] = ((((series[i] * x + a) * x + b) * x + c) * x + d) * x + e

    for point in range(len(eta)):
        values, total = eta[point], 0.0
        for i in range(count):
            arguments[i] = min(abs(values[i]), _MAX_PREDICTOR) * (-1 / 32)
        sum_series(_EXP_COEFFICIENTS)
        for i in range(count):
            odds[i] = series[i] ** 32
        if not len(totals):
            for i in range(count):
                numerator = max(odds[i], math.copysign(1.0, values[i]))
                values[i] = y[i] - numerator / (1 + odds[i])
            continue
        # log(1 + odds) is twice the inverse hyperbolic tangent of odds / (2 + odds).
        for i in range(count):
            odds[i] /= 2 + odds[i]
            arguments[i] = odds[i] * odds[i]
        sum_series(_ATANH_COEFFICIENTS)
        for i in range(count):
            residual = y[i] - (values[i] > 0)
            total += weight[i] * (residual * values[i] - odds[i] * series[i])
        totals[point] = total


def sum_rows(y: Array, parameters: Parameters, weight: Array | None) -> Array:
    """Implement `BatchKernel.sum_rows`."""
    totals = np.empty(len(parameters[0]))
    _evaluate_rows(y, parameters[0], np.ones(len(y)) if weight is None else weight, totals)
    return totals


def compute_scores(y: Array, parameters: Parameters) -> dict[int, Value]:
    """Implement `BatchKernel.compute_scores`."""
    _evaluate_rows(y, parameters[0], y, _NO_TOTALS)
    return {0: parameters[0]}
