"""Means of predictions and slopes over a population, with the Jacobian summed in each block."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.config import get_execution_options
from glmkit.data.columns import find_distinct_rows
from glmkit.design.matrix import DesignMatrix
from glmkit.effects.block_evaluation import BlockPredictor, PredictionValues
from glmkit.effects.counterfactuals import (
    CounterfactualGroup,
    PredictionSpec,
    group_counterfactuals,
)
from glmkit.effects.group_sums import GroupSummation
from glmkit.effects.interpolated_sums import split_cells
from glmkit.effects.interpolation import interpolate_chebyshev
from glmkit.effects.population import Population
from glmkit.effects.prediction_blocks import (
    WEIGHT_COLUMN,
    PredictionBlock,
    get_group_codes,
    get_row_weights,
    is_discrete,
)
from glmkit.effects.row_estimand import PerRowEstimand
from glmkit.effects.targets import PredictionTarget
from glmkit.execution.threads import map_in_order
from glmkit.formula.syntax import Name
from glmkit.inference.estimands import Reweighting
from glmkit.inference.joint_estimates import validate_result_size
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.specification import ModelSpecification

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# An index into the sums of `AverageEstimand._accumulate_means`, and the values to add there.
type _PartialSum = tuple[tuple[IntArray | slice | int, ...], Array]
_ALL = slice(None)
# With more points or counterfactuals than this, aggregating duplicate rows saves time.
_MAX_UNAGGREGATED_POINTS = 16
# Points are batched up to about this many predictions.
_MAX_BATCH_ELEMENTS = 30_000


class _EvaluationPlan(NamedTuple):
    """The specs that are computed, and the requested specs as linear combinations of them.

    Each term of ``combinations`` has the index of a computed spec, and that of the parameter that
    multiplies it, or None for a multiplier of 1.
    """

    groups: list[CounterfactualGroup]
    spec_count: int
    combinations: list[list[tuple[int, int | None]]]


@dataclass(frozen=True, eq=False, kw_only=True)
class AverageEstimand:
    """A `MeanEstimand` of weighted means, ordered by spec, group of rows and outcome."""

    target: PredictionTarget
    population: Population
    specs: Sequence[PredictionSpec]

    @property
    def size(self) -> int:
        return len(self.specs) * self.population.group_count * self.target.outcome_count

    @cached_property
    def _plan(self) -> _EvaluationPlan:
        # The slope of a column that is only a linear term is its coefficient times the slope with
        # respect to the linear predictor, so any number of such columns cost one average.
        computed: dict[PredictionSpec, int] = {}
        combinations, effects = [], self.target.group_effects
        random_slopes = () if effects is None else effects.covariate_columns
        for spec in self.specs:
            terms: list[tuple[PredictionSpec, int | None]] = [(spec, None)]
            is_fixed = spec.slope not in random_slopes
            if isinstance(spec.slope, str) and is_fixed and not spec.log_variable:
                coefficients = _find_linear_coefficients(self.target.specification, spec.slope)
                terms = [(replace(spec, slope=k), index) for k, index in coefficients] or terms
            combinations.append([(computed.setdefault(x, len(computed)), k) for x, k in terms])
        groups = group_counterfactuals(self.target, list(computed))
        return _EvaluationPlan(groups, len(computed), combinations)

    def evaluate(self, points: Array, reweighting: Reweighting | None = None) -> Array:
        """Compute the means at each of ``points``, with shape (points, size)."""
        means = self._compute_means(points, 0, None if self.population.is_typical else reweighting)
        return self._combine_means(np.moveaxis(means, -1, 0), points)

    def linearize(self, point: Array) -> tuple[Array, Array]:
        """Compute the means at ``point``, and their Jacobian with shape (size, parameters)."""
        means = self._compute_means(point[None], 1, None)
        values, gradients = means[..., 0], means[..., means.shape[-1] - len(point) :]
        for group in self._plan.groups:
            for k, (parameter_indices, constants) in group.constant_gradients.items():
                rows, columns = np.divmod(np.flatnonzero(constants != 0), len(parameter_indices))
                specs, multipliers = group.spec_indices[:, rows], constants[rows, columns]
                gradients[specs, :, :, parameter_indices[columns]] += (
                    means[specs, :, :, 1 + k] * multipliers[:, None, None]
                )
        jacobian = np.zeros((len(self.specs), *gradients.shape[1:]))
        for gradient, combination in zip(jacobian, self._plan.combinations, strict=True):
            for source, index in combination:
                gradient += gradients[source] if index is None else gradients[source] * point[index]
                if index is not None:
                    gradient[..., index] += values[source]
        estimates = self._combine_means(values[None], point[None])[0]
        return estimates, jacobian.reshape(self.size, len(point))

    def linearize_effects(self, point: Array) -> csr_array:
        """Compute the Jacobian in the target's group effects, with shape (size, effects)."""
        from scipy import sparse

        population, plan = self.population, self._plan
        sum_block = partial(_sum_effect_jacobians, plan, population.group_count, point)
        total = None
        for addend in population.map_blocks(sum_block):
            total = addend if total is None else total + addend
            validate_result_size(total.nnz, 1, "The derivatives in the groups' effects")
        assert total is not None
        terms = [(row, *term) for row, x in enumerate(plan.combinations) for term in x]
        rows, sources, indices = zip(*terms, strict=True)
        factors = [1.0 if index is None else point[index] for index in indices]
        multipliers = sparse.csr_array((factors, (rows, sources)))
        scales = np.repeat(1 / population.totals.weights, self.target.outcome_count)
        return sparse.csr_array(sparse.kron(multipliers, sparse.diags_array(scales), "csr") @ total)

    def build_row_influence(self, point: Array, means: Array) -> Callable[[ModelBlock], Array]:
        """Build the function of a block that gives each row's influence on ``means``.

        Its result has shape (size, rows), and treats the parameters ``point`` as known.
        """
        population, group_weights = self.population.drop_source(), self.population.totals.weights
        per_row = PerRowEstimand(
            target=self.target,
            population=population,
            specs=self.specs,
            spec_indices=[(k,) for k in range(len(self.specs))],
        )
        means = means.reshape(len(self.specs), len(group_weights), -1)

        def compute_influence(model_block: ModelBlock) -> Array:
            influence = np.zeros((*means.shape, len(model_block)))
            for block in population.iter_prediction_blocks(model_block):
                frame = block.frame
                rows = np.searchsorted(model_block.frame.to_index_array(), frame.to_index_array())
                if (groups := get_group_codes(frame)) is None:
                    groups = np.zeros_like(rows)
                centered = per_row.evaluate(block, point[None])[0] - means[:, groups].swapaxes(1, 2)
                weights = get_row_weights(frame)
                centered *= apply_weights(1 / group_weights[groups], weights, len(rows))
                influence[:, groups, :, rows] = np.moveaxis(centered, -1, 0)
            return influence.reshape(-1, len(model_block))

        return compute_influence

    def _compute_means(self, points: Array, order: int, reweighting: Reweighting | None) -> Array:
        """Compute the result of `_accumulate_means` for the whole plan.

        The means of levels that only shift a linear predictor are a smooth function of the shift.
        They are interpolated, so that thousands of levels cost no more than a hundred.
        """
        groups, min_count = self._plan.groups, get_execution_options().min_interpolation_points
        can_interpolate = len(points) <= _MAX_UNAGGREGATED_POINTS and not self.population.is_typical
        interpolated_groups = [
            group
            for group in groups
            if can_interpolate and len(group.counterfactuals) >= min_count and group.is_shift
        ]
        direct_groups = [group for group in groups if group not in interpolated_groups]
        spec_count = self._plan.spec_count
        means = self._accumulate_means(direct_groups, spec_count, points, order, reweighting)
        for group in interpolated_groups:
            (shifts,) = group.compute_shifts(points).values()
            for k in range(len(points)):
                curve = partial(self._compute_shifted_means, group, points, k, order, reweighting)
                values = interpolate_chebyshev(curve, shifts[:, k]).swapaxes(0, 1)
                means[group.spec_indices, ..., _ALL if order else slice(k, k + 1)] = values
        return means

    def _compute_shifted_means(
        self,
        group: CounterfactualGroup,
        points: Array,
        point_index: int,
        order: int,
        reweighting: Reweighting | None,
        shifts: Array,
    ) -> Array:
        """Compute a group's means at one point for ``shifts``, with shape (shifts, slopes, ...)."""
        shifted, point_slice = group.replace_shifts(shifts), slice(point_index, point_index + 1)
        point_reweighting = reweighting and (lambda frame, _: reweighting(frame, point_slice))
        means = self._accumulate_means(
            [shifted], shifted.spec_indices.size, points[point_slice], order, point_reweighting
        )
        return means.reshape(len(shifts), len(group.slopes), *means.shape[1:])

    def _accumulate_means(
        self,
        groups: Sequence[CounterfactualGroup],
        spec_count: int,
        points: Array,
        order: int,
        reweighting: Reweighting | None,
    ) -> Array:
        """Compute means in one pass, with shape (specs, groups of rows, outcomes, components).

        For ``order`` 0 the components are the values at ``points``. For ``order`` 1 they are the
        value at the single point, its derivative with respect to each row parameter, and its
        Jacobian without the `constant_gradients`.
        """
        population, layout = self.population, self.target.specification.parameter_layout
        component_count = 1 + len(layout.slices) + layout.parameter_count if order else len(points)
        # An extra spec holds the total weights, if reweighting makes them differ among the points.
        sums = np.zeros(
            (spec_count + 1, population.group_count, self.target.outcome_count, component_count)
        )
        if not groups:
            return sums[:-1]
        summation = _BlockSummation(
            groups=groups,
            row_group_count=population.group_count,
            points=points,
            order=order,
            reweighting=reweighting,
            is_typical=population.is_typical,
        )
        for partial_sums in population.map_blocks(lambda block: list(summation.iter_sums(block))):
            for index, addend in partial_sums:
                sums[index] += addend
        sums[:-1] /= sums[-1, :, :1] if reweighting else population.totals.weights[:, None, None]
        return sums[:-1]

    def _combine_means(self, values: Array, points: Array) -> Array:
        """Convert the computed specs' ``values`` to the requested ones, of shape (points, size)."""
        combined = np.zeros((len(points), len(self.specs), *values.shape[2:]))
        for spec_index, combination in enumerate(self._plan.combinations):
            for source, index in combination:
                multiplier = 1.0 if index is None else points[:, index, None, None]
                combined[:, spec_index] += multiplier * values[:, source]
        return combined.reshape(len(points), -1)


@dataclass(frozen=True, eq=False, kw_only=True)
class _BlockSummation:
    """The contributions of blocks to `AverageEstimand._accumulate_means`, by its arguments."""

    groups: Sequence[CounterfactualGroup]
    row_group_count: int
    points: Array
    order: int
    reweighting: Reweighting | None
    is_typical: bool

    def iter_sums(self, block: PredictionBlock) -> Iterator[_PartialSum]:
        """Yield a block's contributions with their indices. The full array may be far larger."""
        target = self.groups[0].target
        types = target.specification.column_types
        # New rows need not have the grouping columns.
        names = [name for name in types if name in block.frame.columns]
        # Rows that are equal in the model's columns may still differ in their weights or trials.
        can_aggregate = self.reweighting is None and not target.takes_row_weights
        has_many_points = can_aggregate and len(self.points) > _MAX_UNAGGREGATED_POINTS
        if has_many_points:
            block = _aggregate_duplicate_rows(block, names)
        for group in self.groups:
            rows, free_names = block, [name for name in names if name not in group.fixed_columns]
            is_tabular = len(group.counterfactuals) > _MAX_UNAGGREGATED_POINTS and all(
                is_discrete(types[name]) for name in free_names
            )
            if group.fixed_columns and (has_many_points or (can_aggregate and is_tabular)):
                rows = _aggregate_duplicate_rows(block, free_names)
            if has_many_points and not self.is_typical:
                yield from self._iter_interpolated_sums(group, rows)
            else:
                yield from self._iter_direct_sums(BlockPredictor(group, rows))

    def _iter_interpolated_sums(
        self, group: CounterfactualGroup, block: PredictionBlock
    ) -> Iterator[_PartialSum]:
        """Yield the sums by interpolation in the first predictor, wherever that is accurate."""
        cells, other_rows = split_cells(group, block, len(self.points))
        for cell in cells:
            codes = get_group_codes(cell.rows.block.frame)
            row_group = 0 if codes is None else int(codes[0])
            for counterfactuals, points, sums in cell.iter_sums(self.points):
                if sums is None:
                    yield from self._iter_direct_sums(cell.rows, counterfactuals, points)
                else:
                    yield (group.spec_indices[:, counterfactuals], row_group, _ALL, points), sums
        if len(other_rows):
            rows = block.take(other_rows) if cells else block
            yield from self._iter_direct_sums(BlockPredictor(group, rows))

    def _iter_direct_sums(
        self, predictor: BlockPredictor, counterfactuals: slice = _ALL, points: slice = _ALL
    ) -> Iterator[_PartialSum]:
        """Yield the sums of every row's own values, at some counterfactuals and points."""
        count = min(len(predictor.group.spec_indices[0, counterfactuals]), 4)
        size = max(1, _MAX_BATCH_ELEMENTS // (len(predictor.block) * count))
        first, stop, _ = points.indices(len(self.points))
        batches = [slice(start, min(start + size, stop)) for start in range(first, stop, size)]
        iter_sums = partial(self._iter_batch_sums, predictor, counterfactuals)
        if self.reweighting is not None:
            return chain.from_iterable(map(iter_sums, batches))
        return chain.from_iterable(map_in_order(lambda batch: list(iter_sums(batch)), batches))

    def _iter_batch_sums(
        self, predictor: BlockPredictor, counterfactuals: slice, batch: slice
    ) -> Iterator[_PartialSum]:
        group, rows, reweighting = predictor.group, predictor.block, self.reweighting
        weights = get_row_weights(rows.frame)
        if reweighting is not None:
            weights = reweighting(rows.frame, batch) * (1.0 if weights is None else weights)
        summation = GroupSummation(
            weights=weights,
            group_codes=get_group_codes(rows.frame),
            group_count=self.row_group_count,
            row_count=len(rows),
        )
        if reweighting is not None and group is self.groups[0]:
            yield (-1, _ALL, 0, batch), summation.compute_weighted_sums(1.0)[0].T
        for values in predictor.iter_values(self.points[batch], self.order, counterfactuals):
            sums = summation.compute_weighted_sums(values.value).swapaxes(1, 2)
            yield (values.spec_indices, _ALL, values.outcome_index, batch), sums
            if self.order:
                yield from _iter_derivative_sums(group, values, summation)


def _sum_effect_jacobians(
    plan: _EvaluationPlan, row_group_count: int, point: Array, block: PredictionBlock
) -> csr_array:
    """Sum a block's Jacobians in the group effects, by computed spec, group of rows and outcome."""
    from scipy.sparse import csr_array

    target, codes = plan.groups[0].target, get_group_codes(block.frame)
    assert target.group_effects is not None
    weights = apply_weights(1.0, get_row_weights(block.frame), len(block))
    codes = np.zeros(len(block), np.intp) if codes is None else codes
    shape, entries = (plan.spec_count, row_group_count, target.outcome_count), []
    for group in plan.groups:
        for values in BlockPredictor(group, block).iter_values(point[None], 1):
            count = len(values.spec_indices)
            cells = np.add.outer(row_group_count * np.arange(count), codes).ravel()
            summation = csr_array((np.tile(weights, count), (cells, np.arange(len(cells)))))
            sums = (summation @ values.build_effect_jacobian(len(block))).tocoo()
            counterfactuals, row_groups = np.divmod(sums.row, row_group_count)
            indices = values.spec_indices[counterfactuals], row_groups, values.outcome_index
            entries.append((sums.data, np.ravel_multi_index(indices, shape), sums.col))
    data, rows, columns = map(np.concatenate, zip(*entries, strict=True))
    return csr_array((data, (rows, columns)), (np.prod(shape), len(target.group_effects.modes)))


def _iter_derivative_sums(
    group: CounterfactualGroup, values: PredictionValues, summation: GroupSummation
) -> Iterator[_PartialSum]:
    """Yield the derivative components of `AverageEstimand._accumulate_means`."""
    slices, outcome = group.target.specification.parameter_layout.slices, values.outcome_index
    for contribution in values.contributions:
        k = contribution.parameter_index
        vectors = summation.apply_weights(contribution.derivative)[:, 0]
        if contribution.includes_constants and k in group.constant_gradients:
            yield (values.spec_indices, _ALL, outcome, 1 + k), summation.sum_rows(vectors)
        for columns, designs in contribution.design_slices:
            if not len(columns):
                continue
            components = 1 + len(slices) + slices[k].start + columns
            for specs, design, rows in _iter_design_vectors(values.spec_indices, designs, vectors):
                row_groups, column_indices, sums = summation.rmatvec(design, rows)
                yield (specs, row_groups, outcome, components[column_indices]), sums


def _iter_design_vectors(
    spec_indices: IntArray, designs: DesignMatrix | list[DesignMatrix], vectors: Array
) -> Iterator[tuple[IntArray, DesignMatrix, Array]]:
    """Yield each design with the spec indices and the vectors of its counterfactuals."""
    if isinstance(designs, DesignMatrix):
        yield spec_indices[:, None], designs, vectors
    else:
        for k, design in enumerate(designs):
            yield spec_indices[k, None, None], design, vectors[min(k, len(vectors) - 1), None]


def _find_linear_coefficients(
    specification: ModelSpecification, name: str
) -> list[tuple[int, int]]:
    """Find the predictor index and parameter index of each coefficient of the column ``name``.

    The result is empty if the model uses the column other than as a linear term.
    """
    layout, coefficients = specification.parameter_layout, []
    for k, part in enumerate(layout.part_indices):
        builder = specification.design_builders[part]
        if any(name in offset.columns for offset in specification.parts[part].offsets):
            return []
        for index in builder.term_indices_by_column.get(name, []):
            if [variable.expression for variable in builder.terms[index].variables] != [Name(name)]:
                return []
            coefficients.append((k, layout.slices[k].start + builder.term_ranges[index].start))
    return coefficients


def _aggregate_duplicate_rows(block: PredictionBlock, names: Sequence[str]) -> PredictionBlock:
    """Merge the rows that are equal in their group and the columns ``names``, summing weights."""
    keys = [block.frame[name] for name in names]
    if (group_codes := get_group_codes(block.frame)) is not None:
        keys.append(group_codes.astype(float))
    first_rows, inverse = find_distinct_rows(keys, len(block))
    distinct, weights = block.take(first_rows), np.bincount(inverse, get_row_weights(block.frame))
    return replace(distinct, frame=distinct.frame.with_columns({WEIGHT_COLUMN: 1.0 * weights}))
