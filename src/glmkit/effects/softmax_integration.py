"""Marginal probabilities of unordered categories, for the millions of values of a posterior.

The odds of a category are a factor of the row times a factor of the quadrature node. Consecutive
rows with the same covariance share the latter, so most nodes cost a division and no exponential.
"""

import math
from functools import lru_cache
from itertools import combinations

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from glmkit.array_types import Array, IntArray
from glmkit.effects.normal_integration import (
    Covariances,
    QuadratureRule,
    build_sobol_rule,
    factor_covariances,
)
from glmkit.execution.compilation import compile_on_first_call
from glmkit.families.numerics import compose_derivatives
from glmkit.families.records import Parameters
from glmkit.jets import Jet, Value, get_value

# Gauss-Hermite rules, and the largest standard deviation for which each has an error of 1e-4.
_NODE_COUNTS = (3, 5, 8, 12, 17, 23, 32, 45, 64, 90, 128)
_MAX_DEVIATIONS = np.array([0.5, 1.0, 1.55, 2.1, 2.6, 3.1, 3.8, 4.6, 5.6, 6.7, 8.0])
# A product rule omits its nodes of the least weight, up to this total.
_OMITTED_WEIGHT = 1e-5
# A larger product rule is replaced by this number of quasi-Monte Carlo points.
_MAX_NODE_COUNT, _MAX_GRID_SIZE = 1024, 200_000
# The lower bound of a factor's logarithm, which keeps a product of two from underflowing.
_MIN_EXPONENT = -300.0


def integrate_softmax(predictors: Parameters, covariances: Covariances) -> list[Value]:
    """Compute the mean probability of the reference, and then of each predictor's category.

    Normal errors with ``covariances`` shift ``predictors``. Both are arrays or first-order jets.
    """
    factor = factor_covariances(covariances)
    variables = [*predictors, *factor.values()]
    shape = np.broadcast_shapes(*(np.shape(get_value(x)) for x in variables))
    count, dimension = 1 + len(predictors), 1 + max(axis for _, axis in factor)
    log_odds, roots = np.zeros((count, *shape)), np.zeros((count, dimension, *shape))
    for k, predictor in enumerate(predictors, 1):
        log_odds[k] = get_value(predictor)
    for (k, axis), entry in factor.items():
        roots[1 + k, axis] = get_value(entry)
    # A variable's category, and the index of the moment that gives the derivatives in it.
    sources = [(k, 0) for k in range(1, count)] + [(1 + k, 1 + axis) for k, axis in factor]
    sources_by_index = {i: x for i, x in enumerate(sources) if isinstance(variables[i], Jet)}
    moment_count = max((1 + moment for _, moment in sources_by_index.values()), default=0)
    means, products = _compute_moments(
        log_odds.reshape(count, -1), roots.reshape(count, dimension, -1), moment_count
    )
    partials: list[dict[int, Value]] = [{} for _ in range(count)]
    for pair, moments in zip(combinations(range(count), 2), products, strict=True):
        for index, (category, moment) in sources_by_index.items():
            if category in pair:
                other, term = sum(pair) - category, moments[moment].reshape(shape)
                partials[other][index] = -term
                partials[category][index] = partials[category].get(index, 0.0) + term

    def compose(jet: Jet) -> Value:
        return compose_derivatives(lambda values, order: jet, variables)

    return [compose(Jet(x.reshape(shape), first)) for x, first in zip(means, partials, strict=True)]


def _compute_moments(log_odds: Array, roots: Array, moment_count: int) -> tuple[Array, Array]:
    """Integrate the probabilities, and each pair's product times 1 and the normal coordinates.

    ``roots`` has shape (categories, dimension, rows). The results have the shapes (categories,
    rows) and (pairs, ``moment_count``, rows). A row's rule depends on its largest contrast.
    """
    count, dimension, row_count = roots.shape
    odds = np.exp(np.maximum(log_odds - log_odds.max(0), _MIN_EXPONENT))
    deviations = np.ptp(roots, axis=0).max(0)
    indices = np.where(np.isfinite(deviations), np.searchsorted(_MAX_DEVIATIONS, deviations), -1)
    means = np.full((count, row_count), np.nan)
    products = np.full((math.comb(count, 2), moment_count, row_count), np.nan)
    for index in np.flatnonzero(np.bincount(1 + indices)[1:]).tolist():
        rule, rows = _build_rule(index, dimension), np.flatnonzero(indices == index)
        nodes, weights = (np.array(x, order="C") for x in (rule.nodes.T, rule.moment_weights))
        _sum_nodes(odds, roots, rows, nodes, weights, means, products)
    return means, products


@lru_cache(maxsize=64)
def _build_rule(index: int, dimension: int) -> QuadratureRule:
    """Build the product rule at ``index`` of `_NODE_COUNTS`, or Sobol points if it is too large."""
    if index < len(_NODE_COUNTS) and _NODE_COUNTS[index] ** dimension <= _MAX_GRID_SIZE:
        nodes, weights = hermegauss(_NODE_COUNTS[index])
        grid = np.indices([len(nodes)] * dimension).reshape(dimension, -1)
        products = (weights / weights.sum())[grid].prod(0)
        ordered = np.sort(products)
        # The margin retains all the nodes of equal weight, so that the rule stays symmetric.
        is_retained = products > 0.999 * ordered[np.searchsorted(ordered.cumsum(), _OMITTED_WEIGHT)]
        if is_retained.sum() <= _MAX_NODE_COUNT:
            products = products[is_retained]
            return QuadratureRule(nodes[grid.T[is_retained]], products / products.sum())
    return build_sobol_rule(dimension, _MAX_NODE_COUNT)


@compile_on_first_call
def _sum_nodes(
    odds: Array,
    roots: Array,
    rows: IntArray,
    nodes: Array,
    weights: Array,
    means: Array,
    products: Array,
) -> None:
    """Set ``rows`` of the results of `_compute_moments`, under one rule."""
    count, dimension, node_count = len(odds), len(nodes), nodes.shape[1]
    factors, probabilities = np.empty((count, node_count)), np.empty((count, node_count))
    flattened, scales, previous_row = factors.ravel(), np.empty(node_count), -1
    for row in rows:
        is_repeated = previous_row >= 0
        for k in range(count):
            for axis in range(dimension):
                is_repeated &= roots[k, axis, row] == roots[k, axis, previous_row]
        previous_row = row
        if not is_repeated:
            flattened[:] = 0.0
            scales[:] = 0.0
            for k in range(1, count):
                for axis in range(dimension):
                    entry = roots[k, axis, row]
                    for i in range(node_count):
                        factors[k, i] += entry * nodes[axis, i]
                for i in range(node_count):
                    scales[i] = max(scales[i], factors[k, i])
            for k in range(count):
                for i in range(node_count):
                    factors[k, i] = max(factors[k, i] - scales[i], _MIN_EXPONENT) * (1 / 512)
            # A power series and nine squarings, since a call of the exponential is not vectorized.
            for i in range(len(flattened)):
                x = flattened[i]
                series = 1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))
                flattened[i] = 1 + x * (1 + x * (1 / 2 + x * series))
            for _ in range(3):
                for i in range(len(flattened)):
                    x = flattened[i] * flattened[i]
                    x *= x
                    flattened[i] = x * x
        scales[:] = 0.0
        for k in range(count):
            entry = odds[k, row]
            for i in range(node_count):
                scales[i] += entry * factors[k, i]
        for i in range(node_count):
            scales[i] = 1 / scales[i]
        for k in range(count):
            entry, total = odds[k, row], 0.0
            for i in range(node_count):
                probability = entry * factors[k, i] * scales[i]
                probabilities[k, i] = probability
                total += weights[0, i] * probability
            means[k, row] = total
        for moment in range(products.shape[1]):
            pair = 0
            for j in range(count):
                for k in range(j + 1, count):
                    total = 0.0
                    for i in range(node_count):
                        total += weights[moment, i] * probabilities[j, i] * probabilities[k, i]
                    products[pair, moment, row] = total
                    pair += 1
