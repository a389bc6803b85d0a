"""Expectations of a function of normal variables, with their derivatives, for many rows at once.

Each row ascends a sequence of quadrature rules until two in succession agree, so its result does
not depend on the other rows. Gauss-Hermite rules come first. A link's poles near the real axis make
them inefficient for a large standard deviation, where the trapezoidal rule still converges
geometrically (Trefethen and Weideman, The exponentially convergent trapezoidal rule, 2014).
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy import special
from scipy.sparse import csr_array

from glmkit.array_types import Array, IntArray
from glmkit.families.numerics import compose_derivatives
from glmkit.families.records import Parameters
from glmkit.jets import Jet, Value, get_partials, get_value

# The entries (j, k) with j <= k of a covariance matrix of some inputs. An absent entry is zero.
type Covariances = Mapping[tuple[int, int], Value]
type VectorFunction = Callable[[Parameters], Sequence[Value]]
# Weighted sums over the nodes, by the output's index followed by those of its derivative's inputs.
type _Sums = dict[tuple[int, ...], Array]

# Above this dimension a product rule is too large, and quasi-Monte Carlo points replace it.
MAX_QUADRATURE_DIMENSION, SOBOL_POINT_COUNT = 3, 4096


class Accuracy(NamedTuple):
    """The requirements on an integral.

    Attributes
    ----------
    tolerance
        The relative agreement of two rules. The error of the finer one is a small fraction of it.
    deviation_factor
        The multiple of `_MAX_DEVIATIONS` up to which each rule is expected to meet ``tolerance``.
    is_strict
        Whether every result of a product rule agrees with another. Otherwise a standard deviation
        of hundreds has the finest rule's result.
    """

    tolerance: float
    deviation_factor: float
    is_strict: bool


FULL_ACCURACY = Accuracy(1e-9, 1.0, True)
# An integral is repeated in thousands of draws, whose Monte Carlo error is far above its own.
POSTERIOR_ACCURACY = Accuracy(1e-6, 2.0, False)

_HERMITE_NODE_COUNTS = (3, 5, 8, 12, 17, 23)
_TRAPEZOID_STEPS = 0.55 / 1.25 ** np.arange(26)
# The largest standard deviation for which each rule integrates the logistic function to 1e-9.
_MAX_DEVIATIONS = np.array([0.08, 0.25, 0.5, 0.75, 1.05, 1.35, *(0.87 / _TRAPEZOID_STEPS)])
_ABSOLUTE_TOLERANCE = 1e-18
_MAX_NODE_COUNT = 4_000_000
# Added to each variance, so that the Cholesky factor of a singular covariance is differentiable.
_VARIANCE_FLOOR = 1e-12
# The elements of an array of nodes by rows, which fit in the CPU cache.
_CHUNK_ELEMENTS = 24_000
# A table has this step, and is interpolated between this many points if that saves this factor.
_TABLE_STEP, _STENCIL_SIZE, _MIN_TABLE_SAVING = 1 / 32, 6, 3
# The error of that interpolation is at most this multiple of the table's sixth difference.
_STENCIL_ERROR = 0.005
_STENCIL_POLYNOMIALS = np.linalg.inv(np.vander(np.arange(_STENCIL_SIZE) - 2.0))


@dataclass(frozen=True, eq=False)
class QuadratureRule:
    """The ``nodes``, of shape (nodes, dimension), and ``weights`` of a standard normal mean."""

    nodes: Array
    weights: Array

    @cached_property
    def moment_weights(self) -> Array:
        """The weights times 1 and times each coordinate, with shape (1 + dimension, nodes)."""
        return np.vstack([self.weights, self.weights * self.nodes.T])

    @cached_property
    def product_weights(self) -> Array:
        """The `moment_weights` times 1 and times each coordinate, stacked."""
        return np.vstack([self.moment_weights, *(self.moment_weights * z for z in self.nodes.T)])


@lru_cache(maxsize=40)
def _build_product_rule(index: int, dimension: int) -> QuadratureRule | None:
    """Build the rule at ``index`` of the sequence, or return None if it has too many nodes."""
    step_index = index - len(_HERMITE_NODE_COUNTS)
    # The radius grows too, because an unbounded function shifts the mass of the integrand.
    radius = 7.0 + 0.4 * step_index if step_index >= 0 else 9.0
    if step_index < 0:
        nodes, weights = hermegauss(_HERMITE_NODE_COUNTS[index])
    else:
        step = _TRAPEZOID_STEPS[step_index]
        nodes = step * np.arange(-int(radius / step), int(radius / step) + 1)
        weights = np.exp(-0.5 * nodes * nodes)
    if len(nodes) ** dimension > _MAX_NODE_COUNT:
        return None
    indices = np.nonzero(reduce(np.add.outer, [nodes * nodes] * dimension) <= radius * radius)
    products = np.prod([weights[axis] for axis in indices], 0)
    return QuadratureRule(
        np.column_stack([nodes[axis] for axis in indices]), products / products.sum()
    )


@lru_cache(maxsize=4)
def build_sobol_rule(dimension: int, point_count: int) -> QuadratureRule:
    """Build scrambled Sobol points with exactly the mean and covariance of the normal."""
    from scipy.stats import qmc

    points = special.ndtri(qmc.Sobol(dimension, rng=0).random(point_count) + 2.0**-31)
    points -= points.mean(0)
    factor = np.linalg.cholesky(points.T @ points / len(points))
    return QuadratureRule(
        np.linalg.solve(factor, points.T).T, np.full(len(points), 1 / len(points))
    )


def compute_expectations(
    function: VectorFunction,
    inputs: Parameters,
    covariances: Covariances,
    scale: float = 1.0,
    accuracy: Accuracy = FULL_ACCURACY,
) -> list[Value]:
    """Compute the mean of ``function`` when normal errors with ``covariances`` shift ``inputs``.

    The inputs and the covariances are arrays or jets up to the second order, and broadcast against
    each other. A result is NaN if the quadrature does not converge. ``scale`` is the change of an
    input over which the function resembles the logistic; it selects the first rule that is tried.
    """
    factor = factor_covariances(covariances)
    variables = [*inputs, *factor.values()]
    shape = np.broadcast_shapes(*(np.shape(get_value(x)) for x in variables))
    flattened = [np.broadcast_to(get_value(x), shape).reshape(-1) for x in variables]
    jets = {index: x for index, x in enumerate(inputs) if isinstance(x, Jet)}
    order = min([jet.order for jet in jets.values()], default=0)
    dimension = 1 + max(axis for _, axis in factor)
    roots = {k: np.zeros((dimension, math.prod(shape))) for k, _ in factor}
    for (k, axis), values in zip(factor, flattened[len(inputs) :], strict=True):
        roots[k][axis] = values
    integral = _Integral(
        function=function,
        inputs=[
            np.reshape(get_value(x), 1) if np.size(get_value(x)) == 1 else values
            for x, values in zip(inputs, flattened, strict=False)
        ],
        roots=roots,
        variable_indices=frozenset(jets),
        accuracy=accuracy,
    )
    sums = integral.interpolate(order, scale, shape[-1]) or integral.integrate(order, scale)
    # An entry of the factor acts as its input does, times a coordinate of the node.
    sources = [*((k, 0) for k in range(len(inputs))), *((k, 1 + axis) for k, axis in factor)]

    def build_jet(output: int) -> Value:
        first = {
            index: sums[output, k][moment].reshape(shape)
            for index, (k, moment) in enumerate(sources)
            if (output, k) in sums
        }
        second = {}
        for (i, (j, a)), (m, (k, b)) in combinations_with_replacement(enumerate(sources), 2):
            if (key := (output, min(j, k), max(j, k))) in sums:
                second[i, m] = sums[key][a * (1 + dimension) + b].reshape(shape)
        jet = Jet(sums[output,][0].reshape(shape), first, second)
        return compose_derivatives(lambda values, order: jet, variables)

    return [build_jet(key[0]) for key in sorted(sums) if len(key) == 1]


def factor_covariances(covariances: Covariances) -> dict[tuple[int, int], Value]:
    """Compute the entries of the Cholesky factor, by input index and axis."""
    indices, factor = sorted({k for k, _ in covariances}), dict[tuple[int, int], Value]()
    for axis, j in enumerate(indices):
        for k in indices[axis:]:
            entry = covariances.get((j, k), 0.0)
            entry = entry + _VARIANCE_FLOOR * (1 + get_value(entry)) if j == k else entry
            for previous in range(axis):
                entry = entry - factor[j, previous] * factor[k, previous]
            factor[k, axis] = np.sqrt(entry) if j == k else entry / factor[j, axis]
    return factor


@dataclass(frozen=True, eq=False, kw_only=True)
class _Integral:
    """The mean of ``function`` in each row, whose input k is shifted by ``node @ roots[k]``.

    Each of ``inputs`` has shape (1,) or (rows,), and each of ``roots`` (dimension, rows).
    Derivatives are taken in the inputs ``variable_indices``.
    """

    function: VectorFunction
    inputs: list[Array]
    roots: dict[int, Array]
    variable_indices: frozenset[int]
    accuracy: Accuracy

    def take(self, rows: IntArray) -> _Integral:
        return replace(
            self,
            inputs=[x[rows] if len(x) > 1 else x for x in self.inputs],
            roots={k: root[:, rows] for k, root in self.roots.items()},
        )

    def interpolate(self, order: int, scale: float, run_length: int) -> _Sums | None:
        """Compute the result of `integrate` from a table, or return None if that saves nothing.

        A table applies if only the mean of the single random input varies within each run of
        ``run_length`` rows, as under random intercepts.
        """
        (k, root), *other_roots = self.roots.items()
        positions = self.inputs[k] / _TABLE_STEP
        is_finite = np.isfinite(positions)
        low = np.floor(positions.min(where=is_finite, initial=np.inf)) - 3
        size = positions.max(where=is_finite, initial=-np.inf) - low + 5
        if other_roots or len(positions) == 1 or not 0 < size < run_length / _MIN_TABLE_SAVING:
            return None
        others = [root, *(x for j, x in enumerate(self.inputs) if j != k and len(x) > 1)]
        if any(np.ptp(x.reshape(-1, run_length), axis=1).any() for x in others):
            return None
        runs, steps = np.divmod(np.arange(len(positions) // run_length * int(size)), int(size))
        tabulated = self.take(runs * run_length)
        tabulated.inputs[k] = (low + steps) * _TABLE_STEP
        table = tabulated.integrate(order, scale)
        values = _stack_values(table)
        errors = _STENCIL_ERROR * np.abs(np.diff(values, _STENCIL_SIZE)).max(1)
        is_accurate = (errors <= self._compute_error_limits(values)[:, 3:-3] / 10).all(0)

        positions = np.where(is_finite, positions, low + 3)
        cells = np.floor(positions)
        starts = (cells - low - 2).astype(np.intp) + np.arange(len(cells)) // run_length * int(size)
        weights = np.vander(positions - cells, _STENCIL_SIZE) @ _STENCIL_POLYNOMIALS
        columns = starts[:, None] + np.arange(_STENCIL_SIZE)
        pointers = np.arange(len(cells) + 1) * _STENCIL_SIZE
        matrix = csr_array((weights.ravel(), columns.ravel(), pointers), (len(cells), len(steps)))
        result = {key: (matrix @ array.T).T for key, array in table.items()}
        rows = np.flatnonzero(~(is_finite & is_accurate[starts] & is_accurate[starts - 1]))
        for key, array in self.take(rows).integrate(order, scale).items() if len(rows) else ():
            result[key][:, rows] = array
        return result

    def integrate(self, order: int, scale: float) -> _Sums:
        """Compute each row's sums under the first rule that agrees with its predecessor."""
        dimension, row_count = next(iter(self.roots.values())).shape
        if dimension > MAX_QUADRATURE_DIMENSION:
            sobol_rule = build_sobol_rule(dimension, SOBOL_POINT_COUNT)
            return self._apply_rule(sobol_rule, np.arange(row_count), order)
        scale *= self.accuracy.deviation_factor
        variances = reduce(np.maximum, [np.square(root).sum(0) for root in self.roots.values()])
        starts = np.searchsorted(_MAX_DEVIATIONS, np.nan_to_num(np.sqrt(variances)) / scale)
        last_index, is_exempt = len(_MAX_DEVIATIONS) - 1, np.zeros(row_count, bool)
        if not self.accuracy.is_strict:
            starts, is_exempt = np.minimum(starts, last_index - 1), starts >= last_index - 4
        # One row under the cheapest rule gives the keys and shapes, even if no row converges.
        first_rule = _build_product_rule(0, dimension)
        assert first_rule is not None
        template = self._apply_rule(first_rule, np.arange(1), order)
        result = {key: np.full((len(x), row_count), np.nan) for key, x in template.items()}
        pending, previous = np.arange(0), _stack_values(template)[..., :0]
        for index in range(starts.min(), len(_MAX_DEVIATIONS)):
            entering = np.flatnonzero(starts == index)
            if not len(pending) and not len(entering):
                if index > starts.max():
                    break
                continue
            if (rule := _build_product_rule(index, dimension)) is None:
                break
            if len(pending):
                sums = self._apply_rule(rule, pending, order)
                values = _stack_values(sums)
                limits = self._compute_error_limits(values)
                is_pending = (np.abs(values - previous).max(1) > limits).any(0)
                if index == last_index:
                    is_pending &= ~is_exempt[pending]
                for key, array in sums.items():
                    array[:, is_pending] = np.nan
                    result[key][:, pending] = array
                pending, previous = pending[is_pending], values[..., is_pending]
            if len(entering):
                values = _stack_values(self._apply_rule(rule, entering, 0))
                pending, previous = np.append(pending, entering), np.dstack([previous, values])
        return result

    def _compute_error_limits(self, values: Array) -> Array:
        """Compute the tolerance of each output and row, from the result of `_stack_values`."""
        limits: Array = self.accuracy.tolerance * np.abs(values).sum(1) + _ABSOLUTE_TOLERANCE
        return limits

    def _apply_rule(self, rule: QuadratureRule, rows: IntArray, order: int) -> _Sums:
        """Sum the outputs and their derivatives over the nodes, each as (moments, rows)."""
        step, sums = max(1, _CHUNK_ELEMENTS // len(rule.weights)), dict[tuple[int, ...], Array]()
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            inputs: list[Value] = [x[chunk] if len(x) > 1 else x for x in self.inputs]
            for k, root in self.roots.items():
                nodes, entries = rule.nodes, root[:, chunk]
                inputs[k] = inputs[k] + (nodes * entries if len(root) == 1 else nodes @ entries)
            for k in self.variable_indices if order else ():
                inputs[k] = Jet(inputs[k], {k: 1.0}, {} if order == 2 else None)
            for index, output in enumerate(self.function(inputs)):
                terms: dict[tuple[int, ...], Value] = {(): get_value(output)}
                terms |= {(k,): x for k, x in get_partials(output).items()}
                terms |= (output.second or {}).items() if isinstance(output, Jet) else ()
                for pair, term in terms.items():
                    weights = rule.product_weights if len(pair) == 2 else rule.moment_weights
                    if (key := (index, *pair)) not in sums:
                        sums[key] = np.zeros((len(weights), len(rows)))
                    if np.shape(term) != (shape := (len(rule.weights), len(chunk))):
                        term = np.broadcast_to(term, shape).copy()
                    sums[key][:, start : start + step] = weights @ term
        for key, array in sums.items():
            # A function that selects NaN outside its domain can have finite derivatives there.
            array[:, np.isnan(sums[key[:1]][0])] = np.nan
        return sums


def _stack_values(sums: _Sums) -> Array:
    """Stack the sums of the outputs themselves, giving the shape (outputs, moments, rows)."""
    return np.array([array for key, array in sums.items() if len(key) == 1])
