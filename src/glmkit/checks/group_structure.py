"""Properties of a mixed model's groups: their nesting, and the predictors that vary within them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from glmkit.array_types import Array, IntArray, Mask
from glmkit.checks.effect_design import IndexedSums, accumulate_sums, sum_by_index
from glmkit.checks.model_structure import find_numeric_variables
from glmkit.data.columns import Frame
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.encoded_terms import Variable, list_groupings
from glmkit.formula.evaluation import evaluate_codes, evaluate_numeric_columns
from glmkit.formula.grouping import GroupingFactor
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights

# The tests need sums for each group and column, so they take only the first columns of a formula.
MAX_COLUMN_COUNT = 30
# A factor with more levels is not tested.
_MAX_LEVEL_COUNT = 13
# A smaller fraction of a column's variance, within or between the groups, is rounding error.
_VARIANCE_TOLERANCE = 1e-10


def is_nested(model: FittedModel, inner: GroupingFactor, outer: GroupingFactor) -> bool:
    """Test whether each level of ``inner`` occurs with only one level of ``outer``."""
    if inner is outer or inner.level_count < outer.level_count:
        return inner is outer
    parents = find_parent_levels(model, inner, lambda frame: outer.encode_rows(frame.columns))
    return parents is not None


def find_parent_levels(
    model: FittedModel, inner: GroupingFactor, encode_outer: Callable[[Frame], IntArray]
) -> IntArray | None:
    """Find the outer level of each level of ``inner``, or None if one occurs with several."""

    def encode_block(block: ModelBlock) -> tuple[IntArray, IntArray]:
        return inner.encode_rows(block.frame.columns), encode_outer(block.frame)

    parents = np.full(inner.level_count, -1)
    for levels, outer_levels in model.rows.map(encode_block):
        is_new = parents[levels] < 0
        parents[levels[is_new]] = outer_levels[is_new]
        if (parents[levels] != outer_levels).any():
            return None
    return parents


def find_outermost_groupings(
    model: FittedModel, groupings: Sequence[GroupingFactor] | None = None
) -> list[GroupingFactor]:
    """Find those of ``groupings``, by default the model's, that are nested in none of the others.

    They are in order of decreasing level count. There is only one unless factors are crossed.
    """
    groupings = list_groupings(model.specification.parts) if groupings is None else groupings
    outermost: list[GroupingFactor] = []
    for grouping in sorted(groupings, key=lambda grouping: grouping.level_count):
        if not any(is_nested(model, grouping, outer) for outer in outermost):
            outermost.append(grouping)
    return sorted(outermost, key=lambda grouping: -grouping.level_count)


@dataclass(frozen=True, eq=False)
class PredictorColumns:
    """A function from a frame to some variables' columns, with shape (columns, rows).

    A numeric variable has one column. A factor has an indicator of each level but the first.
    """

    variables: tuple[Variable, ...]

    @classmethod
    def from_model(cls, model: FittedModel) -> PredictorColumns:
        """Select the predictors of the first part. A spline's variable is untransformed."""
        numeric = {variable.columns: variable for variable in find_numeric_variables(model, 0)}
        selected: dict[tuple[str, ...], Variable] = {}
        for term in model.specification.parts[0].terms:
            for variable in term.variables:
                is_small = len(variable.levels or ()) <= _MAX_LEVEL_COUNT
                if is_small and (variable.levels or len(variable.suffixes) == 1):
                    selected.setdefault(variable.columns, variable)
                if variable.columns in numeric:
                    selected[variable.columns] = numeric[variable.columns]
        stops = np.cumsum([_count_columns(variable) for variable in selected.values()])
        return cls(tuple(selected.values())[: np.count_nonzero(stops <= MAX_COLUMN_COUNT)])

    @property
    def column_variables(self) -> list[Variable]:
        """The variable of each column."""
        return [variable for variable in self.variables for _ in range(_count_columns(variable))]

    def __call__(self, frame: Frame) -> Array:
        columns = [np.empty((0, len(frame)))]
        for variable in self.variables:
            if variable.levels is None:
                columns.append(evaluate_numeric_columns(variable, frame.columns)[0])
            else:
                codes = evaluate_codes(variable, frame.columns)
                columns.append(codes == np.arange(1, len(variable.levels))[:, None])
        return np.vstack(columns)


def _count_columns(variable: Variable) -> int:
    return len(variable.levels) - 1 if variable.levels else 1


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupMeans:
    """The weighted means of some ``columns`` in each level of a ``grouping``.

    Attributes
    ----------
    means
        The means minus ``origin``, with shape (levels, columns).
    origin
        The columns' values in one row. Subtracting them prevents cancellation.
    varies_within, varies_between
        For each column, whether it varies within some level, and whether its means differ.
    """

    grouping: GroupingFactor
    columns: PredictorColumns
    means: Array
    origin: Array
    varies_within: Mask
    varies_between: Mask

    @classmethod
    def from_model(
        cls, model: FittedModel, grouping: GroupingFactor, columns: PredictorColumns
    ) -> GroupMeans:
        origin = next(model.rows.map(lambda block: columns(block.frame.take(slice(1)))))

        def sum_block(block: ModelBlock) -> IndexedSums:
            weights = apply_weights(1.0, block.observed.kernel_weight, len(block))
            values, levels = (
                columns(block.frame) - origin,
                grouping.encode_rows(block.frame.columns),
            )
            weighted = values * weights
            return sum_by_index(
                levels, [weights, *weighted, *weighted * values], grouping.level_count
            )

        sums = accumulate_sums(model.rows, grouping.level_count, sum_block)
        weights, (totals, squares) = sums[:, 0], np.hsplit(sums[:, 1:], 2)
        means = totals / weights[:, None]
        between = weights @ np.square(means - totals.sum(0) / weights.sum())
        within = (squares - totals * means).sum(0)
        min_variation = _VARIANCE_TOLERANCE * (between + within)
        return cls(
            grouping=grouping,
            columns=columns,
            means=means,
            origin=origin,
            varies_within=within > min_variation,
            varies_between=between > min_variation,
        )

    def compute_row_means(self, frame: Frame) -> Array:
        """Return the `means` of each row's level, with shape (columns, rows)."""
        return self.means[self.grouping.encode_rows(frame.columns)].T

    def build_deviations(self, is_selected: Mask) -> Callable[[Frame], Array]:
        """Build a function that centers the selected columns within the levels."""
        return lambda frame: (self.columns(frame) - self.origin - self.compute_row_means(frame))[
            is_selected
        ]
