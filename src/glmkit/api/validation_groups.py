"""The groups of fitted rows that cross-validation holds out together."""

from typing import Any

from glmkit.api.fitted_rows import list_fitted_columns
from glmkit.data.columns import Frame
from glmkit.errors import DataError, Option, RequestError
from glmkit.execution.blocks import Blocks
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.encoded_terms import list_groupings
from glmkit.formula.grouping import GroupingFactor
from glmkit.io.tables import to_column
from glmkit.model.arguments import ArgumentColumn


def resolve_grouping_factor(model: FittedModel, groups: Any) -> Any:
    """Return the grouping factor that ``groups`` names, or else ``groups``."""
    groupings = list_groupings(model.specification.parts) if isinstance(groups, str) else ()
    return next((grouping for grouping in groupings if grouping.label == groups), groups)


def has_groups(model: FittedModel, groups: Any) -> bool:
    """Test whether ``groups`` is anything but the name of a column that ``model`` does not hold."""
    groups = resolve_grouping_factor(model, groups)
    return not isinstance(groups, str) or groups in list_fitted_columns(model)


def get_groups_column(groups: Any, argument: str) -> str:
    """Return the name of the column that `attach_groups` provides."""
    if isinstance(groups, GroupingFactor):
        return f"({groups.label})"
    return groups if isinstance(groups, str) else ArgumentColumn(argument)


def attach_groups(
    model: FittedModel, frames: Blocks[Frame], groups: Any, argument: str
) -> tuple[Blocks[Frame], str]:
    """Return the fitted ``frames`` with a column for ``groups``, and that column's name.

    ``groups`` is a grouping factor, a column's name or an array, from the option ``argument``.
    """
    name = get_groups_column(groups, argument)
    if isinstance(groups, GroupingFactor):
        return frames.flat_map_lazily(
            lambda frame: (frame.with_columns({name: groups.encode_rows(frame.columns) * 1.0}),)
        ), name
    if isinstance(groups, str):
        if not has_groups(model, groups):
            raise RequestError(
                t"The fit does not hold the column '{groups}'.\nRefit with "
                t"{Option('keep', [groups])}, or give {Option(argument)} its values, one for each "
                t"row of the data."
            )
        return frames, name
    column = to_column(groups, argument, is_identifier=True)
    if len(column) != model.row_counts.input_count:
        raise DataError(
            t"{Option(argument)} has {len(column):,} values, but the model was given "
            t"{model.row_counts.input_count:,} rows.\nGive one value for each row of its data."
        )
    frames = frames.flat_map_lazily(
        lambda frame: (frame.with_columns({name: column[frame.to_index_array()]}),)
    )
    return frames, name
