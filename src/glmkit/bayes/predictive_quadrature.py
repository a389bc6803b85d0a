"""The likelihood of sets of rows with some nested group effects integrated out, in every draw.

The Gauss-Hermite rule is centered and scaled at the mode of each set and draw (Liu and Pierce,
1994). The effects are integrated one after another, so the cost is linear in the number of levels
(Rabe-Hesketh, Skrondal and Pickles, 2005). Every array has the shape (draws, rows or segments).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from operator import add
from typing import NamedTuple

import numpy as np

from glmkit.array_types import AnyArray, Array, IntArray
from glmkit.families import Family
from glmkit.families.records import ObservedRows, Parameters
from glmkit.jets import Value
from glmkit.model.parameter_layout import apply_weights

_NODE_COUNTS = (1, 3, 5, 7, 11, 17, 27, 43)
# The most nodes of a product rule, in the pilot draws and in all draws.
_MAX_PILOT_NODES, _MAX_NODES = 4000, 250
_PILOT_DRAW_COUNT = 16
# The draws times rows that are evaluated at a time, so that their arrays stay in the cache.
_CHUNK_SIZE = 24_000
_MAX_ITERATIONS = 100
# The Newton decrement at which one more step gives an accurate center for the rule.
_DECREMENT_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Segments:
    """A division of ``item_count`` items into consecutive segments, which begin at ``starts``."""

    starts: IntArray
    item_count: int

    @classmethod
    def from_labels(cls, labels: IntArray) -> Segments:
        """Return the runs of equal non-negative ``labels``."""
        return cls(np.flatnonzero(np.diff(labels, prepend=-1)), len(labels))

    @cached_property
    def sizes(self) -> IntArray:
        return np.diff(self.starts, append=self.item_count)

    def group_segments(self, inner: Segments) -> Segments:
        """Return this division as one of the segments of ``inner``, which subdivides it."""
        return Segments(np.searchsorted(inner.starts, self.starts), len(inner.starts))

    def sum(self, values: Array) -> Array:
        """Sum the items of each segment, along the last axis."""
        is_identity = len(self.starts) == self.item_count
        return values if is_identity else np.add.reduceat(values, self.starts, -1)

    def repeat(self, values: AnyArray) -> AnyArray:
        """Repeat each segment's value for its items, along the last axis."""
        return values if len(self.starts) == self.item_count else values.repeat(self.sizes, -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectDimension:
    """A standard normal effect that is independent between the ``segments`` of the rows.

    ``loadings`` has its multiplier in each row, by predictor index. Newton's method starts at
    ``initial_values``.
    """

    segments: Segments
    loadings: dict[int, Array]
    initial_values: Array


class _Pivot(NamedTuple):
    """An effect's normal approximation, given the earlier effects.

    Its distance from the current point is ``scale * (score + z)``, minus the products of ``slopes``
    and the distances of the earlier effects, where ``z`` is standard normal.
    """

    scale: Array
    score: Array
    slopes: list[Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectIntegrand:
    """The joint density of some rows, with their frequencies, and of the effects ``dimensions``.

    ``parameters`` are the row parameters where those effects are zero. The segments of the first
    dimension subdivide the ``sets``, and those of each other dimension subdivide the previous ones.
    """

    family: Family
    observed: ObservedRows
    parameters: Parameters
    dispersion: Value
    sets: Segments
    dimensions: Sequence[EffectDimension]

    @cached_property
    def _weights(self) -> Array:
        return apply_weights(1 / self.dispersion, self.observed.kernel_weight, self.sets.item_count)

    @cached_property
    def _row_family(self) -> Family:
        return self.family.bind_rows(self.observed)

    @cached_property
    def _children(self) -> list[Segments]:
        """Each dimension's segments, as a division of the next dimension's or of the rows."""
        segments = [dimension.segments for dimension in self.dimensions]
        return [*map(Segments.group_segments, segments, segments[1:]), segments[-1]]

    def integrate(self, node_counts: Sequence[int]) -> Iterator[Array]:
        """Yield each set's log-likelihood, by the rule with each of ``node_counts`` nodes."""
        if not self.dimensions:
            yield self.sets.sum(self._compute_log_densities(self.parameters))
            return
        # A single-level posterior never imports the engine, which would slow its start.
        from glmkit.mixed.quadrature import build_product_rule

        effects, pivots = self._find_modes()
        steps = self._compute_steps(pivots)
        modes = [effect + step for effect, step in zip(effects, steps, strict=True)]
        parameters = self._shift_parameters(self.parameters, modes)
        kernels = self._compute_kernels(parameters)
        constants = self._compute_log_densities(parameters) - kernels
        constants = self.sets.sum(np.where(np.isfinite(kernels), constants, -np.inf))
        top_segments = self.sets.group_segments(self.dimensions[0].segments)

        def integrate_from(
            index: int, count: int, shifted: Parameters, outer: list[Array]
        ) -> Array:
            """Integrate the effects from ``index`` on, given the ``outer`` ones' distances."""
            if index == len(modes):
                return kernels if count == 1 else self._compute_kernels(shifted)
            pivot, children, terms = pivots[index], self._children[index], []
            center = -sum(map(np.multiply, pivot.slopes, outer), np.zeros_like(pivot.scale))
            for node, log_weight in zip(*build_product_rule(count, 1), strict=True):
                distance = center + pivot.scale * node[0]
                inner = [children.repeat(x) for x in (*outer, distance) if index + 1 < len(modes)]
                at_node = self._shift_parameters(shifted, [distance], index)
                values = children.sum(integrate_from(index + 1, count, at_node, inner))
                terms.append(values + (log_weight - np.square(modes[index] + distance) / 2))
            return compute_log_sum(np.array(terms)) + np.log(pivot.scale)

        for count in node_counts:
            yield constants + top_segments.sum(integrate_from(0, count, parameters, []))

    def _shift_parameters(
        self, parameters: Parameters, effects: Sequence[Array], first_index: int = 0
    ) -> list[Value]:
        shifted = list(parameters)
        for dimension, values in zip(self.dimensions[first_index:], effects, strict=False):
            row_values = dimension.segments.repeat(values)
            for k, loadings in dimension.loadings.items():
                shifted[k] = shifted[k] + loadings * row_values
        return shifted

    def _compute_kernels(self, parameters: Parameters) -> Array:
        kernels = self._row_family.kernel(self.observed.y, parameters)
        return mask_undefined_values(self.family, parameters, self._weights * kernels)

    def _compute_log_densities(self, parameters: Parameters) -> Array:
        values = self.family.log_density(self.observed, parameters, self.dispersion)
        values = apply_weights(values, self.observed.frequency, self.sets.item_count)
        return mask_undefined_values(self.family, parameters, values)

    def _factorize(self, effects: list[Array]) -> tuple[Array, list[_Pivot], Array]:
        """Eliminate the effects from the quadratic approximation at ``effects``, the last first.

        Returns the log joint density, the pivots and the Newton decrement. The first and last are
        by segment of the first dimension.
        """
        parameters = self._shift_parameters(self.parameters, effects)
        jet = self._row_family.compute_derivatives(self.observed.y, parameters, 2)
        weights, rows, second = self._weights, self._children[-1], jet.second or {}

        def sum_rows(loadings: dict[int, Array], factors: dict[int, Value]) -> Array:
            sums = rows.sum(reduce(add, (loadings[k] * factors[k] for k in loadings)))
            return np.where(np.isfinite(sums), sums, 0.0)

        loadings = [dimension.loadings for dimension in self.dimensions]
        predictors = sorted({k for values in loadings for k in values})
        scores = {k: weights * jet.first.get(k, 0.0) for k in predictors}
        gradient, information = [sum_rows(values, scores) for values in loadings], []
        for index, values in enumerate(loadings):
            products = {
                j: reduce(
                    add,
                    (
                        -weights * second.get((min(j, k), max(j, k)), 0.0) * values[k]
                        for k in values
                    ),
                )
                for j in predictors
            }
            information.append([sum_rows(other, products) for other in loadings[: index + 1]])
        totals = rows.sum(mask_undefined_values(self.family, parameters, weights * jet.value))
        decrement, pivots = np.zeros_like(totals), []
        for index in reversed(range(len(effects))):
            *cross, diagonal = information.pop()
            # A log-concave likelihood has no smaller pivot, and a smaller one would widen the rule.
            variance = 1 / (1 + np.maximum(diagonal, 0.0))
            score, scale = gradient.pop() - effects[index], np.sqrt(variance)
            pivots.append(pivot := _Pivot(scale, score * scale, [x * variance for x in cross]))
            totals = totals - np.square(effects[index]) / 2
            decrement = decrement + np.square(pivot.score)
            if index:
                total = self._children[index - 1].sum
                totals, decrement = total(totals), total(decrement)
                gradient = [total(x - score * s) for x, s in zip(gradient, pivot.slopes)]
                information = [
                    [total(x - slope * c) for x, c in zip(row, cross)]
                    for row, slope in zip(information, pivot.slopes)
                ]
        return totals, pivots[::-1], decrement

    def _compute_steps(self, pivots: list[_Pivot]) -> list[Array]:
        """Compute the Newton step by back substitution."""
        steps, outer = list[Array](), list[Array]()
        for pivot, children in zip(pivots, self._children, strict=True):
            steps.append(pivot.scale * pivot.score - sum(map(np.multiply, pivot.slopes, outer)))
            if len(steps) < len(pivots):
                outer = [children.repeat(values) for values in (*outer, steps[-1])]
        return steps

    def _repeat_by_dimension(self, values: AnyArray) -> list[AnyArray]:
        """Repeat the ``values`` of the first dimension's segments for those of each dimension."""
        return list(accumulate(self._children[:-1], lambda x, s: s.repeat(x), initial=values))

    def _find_modes(self) -> tuple[list[Array], list[_Pivot]]:
        """Find a point within a step of the mode by damped Newton steps, with its pivots."""
        effects = [dimension.initial_values for dimension in self.dimensions]
        values, pivots, decrement = self._factorize(effects)
        if self.family.is_linear_normal:
            return effects, pivots
        step_sizes = np.ones_like(values)
        for _ in range(_MAX_ITERATIONS):
            if not (step_sizes * decrement > _DECREMENT_TOLERANCE).any():
                break
            steps = map(
                np.multiply, self._compute_steps(pivots), self._repeat_by_dimension(step_sizes)
            )
            candidates = list(map(np.add, effects, steps))
            result = self._factorize(candidates)
            is_better = result[0] > values - 1e-9 * (1 + np.abs(values))
            if not is_better.all():
                masks = self._repeat_by_dimension(is_better)
                candidates = list(map(np.where, masks, candidates, effects))
                result = self._factorize(candidates)
            effects, (values, pivots, decrement) = candidates, result
            step_sizes = np.where(is_better, np.minimum(4 * step_sizes, 1.0), step_sizes / 4)
        # A full step from a maximum on the boundary would leave the family's domain.
        masks = self._repeat_by_dimension(decrement <= _DECREMENT_TOLERANCE)
        return effects, [x._replace(score=x.score * m) for x, m in zip(pivots, masks, strict=True)]


def mask_undefined_values(family: Family, parameters: Parameters, values: Array) -> Array:
    """Return log-likelihood ``values`` with -inf for NaN, and outside the family's domain."""
    for bound in family.domain.bounds:
        values = np.where(bound.compute_margin(parameters) > 0, values, -np.inf)
    return np.asarray(np.fmax(values, -np.inf))


def compute_log_sum(values: Array) -> Array:
    """Return the logarithm of the sum of ``exp(values)`` over the first axis."""
    if len(values) == 1:
        return np.asarray(values[0])
    shift = np.maximum(values.max(0), -1e300)
    return np.asarray(shift + np.log(np.exp(values - shift).sum(0)))


def integrate_draws(
    build_integrand: Callable[[slice], EffectIntegrand], draw_count: int, tolerance: float
) -> tuple[Array, Array]:
    """Return the log-likelihoods of the sets as (draws, sets), and each set's estimated error.

    ``build_integrand`` takes a selection of the draws. Rules of increasing size are applied to a
    few pilot draws until two agree within ``tolerance``. All draws then use the smallest rule whose
    error is nearly constant over the pilot draws, and that constant is subtracted.
    """
    pilot = build_integrand(slice(0, None, max(draw_count // _PILOT_DRAW_COUNT, 1)))
    node_count, corrections, errors = _select_rule(pilot, tolerance)
    size = max(1, _CHUNK_SIZE // pilot.sets.item_count)
    chunks = [
        next(build_integrand(slice(start, start + size)).integrate([node_count]))
        for start in range(0, draw_count, size)
    ]
    return np.concatenate(chunks) + corrections, errors


def _select_rule(pilot: EffectIntegrand, tolerance: float) -> tuple[int, Array, Array]:
    """Return a node count, and each set's correction and remaining error under that rule."""
    dimension, zeros = len(pilot.dimensions), np.zeros(len(pilot.sets.starts))
    if not dimension or pilot.family.is_linear_normal:
        return 1, zeros, zeros

    def subtract(left: Array, right: Array) -> Array:
        # A draw in which the rows are impossible has no error to measure.
        return np.where(np.isfinite(left - right), left - right, 0.0)

    counts = [count for count in _NODE_COUNTS if count**dimension <= _MAX_PILOT_NODES]
    results, errors = list[Array](), zeros + np.inf
    for values in pilot.integrate(counts):
        if results:
            errors = np.sqrt(np.square(subtract(values, results[-1])).mean(0))
        results.append(values)
        if errors.max() <= tolerance:
            break
    for count, values in zip(counts, results, strict=False):
        if count**dimension <= _MAX_NODES:
            node_count, differences = count, subtract(results[-1], values)
            if differences.std(0).max() <= tolerance:
                break
    return node_count, differences.mean(0), np.maximum(errors, differences.std(0))
