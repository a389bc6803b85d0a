"""Sums of predictions and slopes over many rows, at many draws, from a few nodes for each draw.

Among rows that differ only in the first linear predictor, the response is a smooth function of that
predictor. It is evaluated at the nodes of a `ChebyshevRule`, so a row's cost does not depend on the
number of outcomes, on a grid of shifts, or on an integral over random effects.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.config import get_execution_options
from glmkit.data.columns import Column, find_distinct_rows
from glmkit.effects.block_evaluation import BlockEvaluator, BlockPredictor
from glmkit.effects.chebyshev_rules import CHEBYSHEV_RULES, ChebyshevRule
from glmkit.effects.counterfactuals import CounterfactualGroup
from glmkit.effects.prediction_blocks import PredictionBlock, get_group_codes, get_row_weights
from glmkit.execution.threads import map_in_order
from glmkit.formula.encoded_terms import collect_columns, list_variables
from glmkit.jets import Value, get_partials, get_value
from glmkit.model.parameter_layout import apply_weights

# The error relative to the largest prediction, unless the predictions are less accurate integrals.
_TOLERANCE = 1e-12
# The limits of one batch: on points times rows, on counterfactuals, and on both times points.
_MAX_PREDICTOR_ELEMENTS, _MAX_COUNTERFACTUALS, _MAX_FUNCTION_COUNT = 500_000, 64, 2000
# This many points select the first rule that is tried, at a tolerance divided by the margin.
_PILOT_POINT_COUNT, _PILOT_MARGIN = 24, 10.0


class BatchSums(NamedTuple):
    """The weighted ``sums`` of a batch, with shape (slopes, counterfactuals, outcomes, points).

    They are None if the response is not smooth, or not finite, over the range of the predictor.
    """

    counterfactuals: slice
    points: slice
    sums: Array | None


class _Term(NamedTuple):
    """A function's ``values`` at the nodes, to be summed with the weights ``weight_index``."""

    slope_index: int
    outcome_index: int
    weight_index: int
    values: Array


def split_cells(
    group: CounterfactualGroup, block: PredictionBlock, point_count: int
) -> tuple[list[InterpolatedCell], IntArray]:
    """Find the large sets of rows that differ only in the first predictor, and the other rows."""
    options, target = get_execution_options(), group.target
    min_row_count, values_per_row = options.min_interpolation_points, target.outcome_count
    values_per_row *= point_count * len(group.counterfactuals)
    # A multilevel model's predictions cost more, and its fit has loaded Numba already.
    is_cheap = target.specification.random_structure is None and (
        len(block) * values_per_row < options.min_interpolated_predictions
    )
    if is_cheap or len(block) < min_row_count:
        return [], np.arange(len(block))
    keys, is_integrated = _list_cell_keys(group, block)
    cell_indices = find_distinct_rows(keys, len(block))[1]
    is_large = np.bincount(cell_indices) >= min_row_count
    cells = [
        InterpolatedCell(
            rows=BlockPredictor(group, rows := block.take(np.flatnonzero(cell_indices == index))),
            first_row=BlockPredictor(group, rows.take(slice(1))),
            tolerance=max(_TOLERANCE, is_integrated * group.target.integral_tolerance),
        )
        for index in np.flatnonzero(is_large)
    ]
    return cells, np.flatnonzero(~is_large[cell_indices])


def _list_cell_keys(
    group: CounterfactualGroup, block: PredictionBlock
) -> tuple[list[Column], bool]:
    """List the columns that determine a row's group and its other inputs of the response.

    Also returns whether the response of any row is an integral over random effects.
    """
    specification, effects = group.target.specification, group.target.group_effects
    keys: list[Column] = []
    if (group_codes := get_group_codes(block.frame)) is not None:
        keys.append(group_codes.astype(float))
    names, has_unknown_levels = set[str](), effects is None
    for factor in () if effects is None else effects.structure.factors:
        if not group.changed_names.isdisjoint(factor.grouping.columns):
            names.update(factor.grouping.columns)
            has_unknown_levels = True
        elif (is_new := block.encode_groups(factor.grouping, {}).levels < 0).any():
            keys.append(is_new.astype(float))
            has_unknown_levels = True
        for effect in factor.effects:
            if effect.predictor_index:
                variables = (x for term in effect.term.terms for x in term.variables)
                names.update(factor.grouping.columns, collect_columns(variables))
    part_indices = specification.parameter_layout.part_indices
    # The predictors after the family's are loadings, which affect only a row of an unknown level.
    count = len(specification.family.predictors)
    parts = [
        specification.parts[k] for k in part_indices[1 : None if has_unknown_levels else count]
    ]
    names.update(collect_columns(list_variables(parts)))
    names.intersection_update(block.frame.columns)
    keys += [block.frame[name] for name in sorted(names.difference(group.fixed_columns))]
    return keys, has_unknown_levels and len(part_indices) > count


@dataclass(frozen=True, eq=False, kw_only=True)
class InterpolatedCell:
    """Some ``rows`` of one group, whose inputs are those of ``first_row`` except for the first."""

    rows: BlockPredictor
    first_row: BlockPredictor
    tolerance: float

    def iter_sums(self, points: Array) -> Iterator[BatchSums]:
        """Yield the sums of all the counterfactuals at all ``points``."""
        group, row_count = self.rows.group, len(self.rows.block)
        count = len(group.counterfactuals)
        width = min(count, _MAX_COUNTERFACTUALS) if group.has_shared_rows else 1
        height = max(1, min(_MAX_PREDICTOR_ELEMENTS // row_count, _MAX_FUNCTION_COUNT // width))
        rules = [rule for rule in CHEBYSHEV_RULES if 2 * rule.node_count <= row_count]
        pilot = _Batch.from_cell(self, points[:: -(-len(points) // _PILOT_POINT_COUNT)], slice(1))
        if (result := pilot.select_rule(rules, self.tolerance / _PILOT_MARGIN)) is None:
            yield BatchSums(slice(0, count), slice(0, len(points)), None)
            return
        rules = rules[rules.index(result[0]) :]

        def sum_batch(starts: tuple[int, int]) -> BatchSums:
            counterfactuals = slice(starts[0], min(starts[0] + width, count))
            selected = slice(starts[1], min(starts[1] + height, len(points)))
            batch = _Batch.from_cell(self, points[selected], counterfactuals)
            result = batch.select_rule(rules, self.tolerance)
            return BatchSums(counterfactuals, selected, result and batch.sum_terms(*result))

        starts = [(j, k) for j in range(0, count, width) for k in range(0, len(points), height)]
        yield from map_in_order(sum_batch, starts)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Batch:
    """A cell at some points and counterfactuals.

    Attributes
    ----------
    evaluator
        That of the cell's first row.
    eta, centers, radii
        The first predictor without its shifts, of shape (points, rows), and each point's range.
    weights
        The rows' weights, then their products with each slope of ``eta`` that varies by row.
    weight_indices
        For each slope, the index of the weights that multiply the derivative in ``eta``.
    """

    evaluator: BlockEvaluator
    eta: Array
    centers: Array
    radii: Array
    weights: list[Array]
    weight_indices: list[int]

    @classmethod
    def from_cell(cls, cell: InterpolatedCell, points: Array, counterfactuals: slice) -> _Batch:
        rows, start = cell.rows, counterfactuals.start or 0
        evaluator = BlockEvaluator(predictor=rows, points=points, batch=slice(start, start + 1))
        eta = evaluator.complete_predictor(0, rows.compute_unchanged_predictor(0, points))[0]
        row_weights = apply_weights(1.0, get_row_weights(rows.block.frame), len(rows.block))
        weights, weight_indices = [row_weights[None]], []
        for slope, log_variable in rows.group.slopes:
            step = evaluator.compute_direction(slope, log_variable, 1).steps.get(0, 0.0)
            weight_indices.append(len(weights) if np.ndim(step) else 0)
            if np.ndim(step):
                weights.append((step * row_weights)[0])
        low, high = eta.min(1), eta.max(1)
        return cls(
            evaluator=BlockEvaluator(
                predictor=cell.first_row, points=points, batch=counterfactuals
            ),
            eta=eta,
            centers=(low + high) / 2,
            radii=(high - low) / 2,
            weights=weights,
            weight_indices=weight_indices,
        )

    def select_rule(
        self, rules: list[ChebyshevRule], tolerance: float
    ) -> tuple[ChebyshevRule, list[_Term]] | None:
        """Return the first of ``rules`` that interpolates every term, with the terms."""
        for rule in rules if np.isfinite(self.radii).all() else ():
            terms = list(self._iter_terms(rule))
            error = np.max([rule.measure_error(term.values) for term in terms], initial=0.0)
            if error <= tolerance:
                return rule, terms
            if np.isnan(error):
                break
        return None

    def _iter_terms(self, rule: ChebyshevRule) -> Iterator[_Term]:
        """Evaluate each outcome, or the terms of its slopes, at the nodes of ``rule``."""
        evaluator, group = self.evaluator, self.evaluator.predictor.group
        nodes = self.centers[:, None] + self.radii[:, None] * rule.nodes
        shape = len(evaluator.overrides), *nodes.shape
        shifts = {
            k: values[evaluator.batch, :, None]
            for k, values in group.compute_shifts(evaluator.points).items()
        }
        predictors = [nodes[None] + shifts.get(0, 0.0)]
        for k in range(1, len(group.target.specification.parameter_layout.part_indices)):
            unchanged = evaluator.predictor.compute_unchanged_predictor(k, evaluator.points)
            predictors.append(evaluator.complete_predictor(k, unchanged + shifts.get(k, 0.0)))
        outputs = evaluator.compute_responses(predictors, 0)
        for index, (slope, log_variable) in enumerate(group.slopes):
            steps = evaluator.compute_direction(slope, log_variable).steps
            for outcome, output in enumerate(outputs):
                functions: list[tuple[int, Value]] = [(0, get_value(output))] * (slope is None)
                for k in steps.keys() & get_partials(output).keys():
                    # The step of the first predictor is 1, or else is part of its weights.
                    derivative = get_partials(output)[k]
                    functions.append(
                        (0, derivative * steps[k])
                        if k
                        else (self.weight_indices[index], derivative)
                    )
                for weight_index, values in functions:
                    yield _Term(index, outcome, weight_index, np.broadcast_to(values, shape))

    def sum_terms(self, rule: ChebyshevRule, terms: list[_Term]) -> Array:
        """Compute `BatchSums.sums` from the result of `select_rule`."""
        group = self.evaluator.predictor.group
        weights = {
            index: rule.compute_weights(self.eta, self.centers, self.radii, self.weights[index])
            for index in {term.weight_index for term in terms}
        }
        counts = len(group.slopes), len(self.evaluator.overrides), group.target.outcome_count
        sums = np.zeros((*counts, len(self.eta)))
        for slope_index, outcome_index, weight_index, values in terms:
            sums[slope_index, :, outcome_index] += np.vecdot(values, weights[weight_index])
        return sums
