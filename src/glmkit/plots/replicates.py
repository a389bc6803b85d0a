"""The rows of a predictive check: their selection, their groups and their replicated outcomes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from glmkit.array_types import Array, IntArray, Mask
from glmkit.effects.population import Population
from glmkit.effects.prediction_blocks import get_group_codes
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.date_binding import DateColumns
from glmkit.inference.joint_estimates import validate_result_size
from glmkit.inference.labeled_estimates import format_label
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.plots.scatter import assign_quantile_bins, gather_rows, subsample_model_rows

_MAX_ROWS = 20_000
# The simulations times rows, or times group effects, that are held at once.
_MAX_BATCH_ELEMENTS = 1_000_000
# A numeric variable with more distinct values is grouped by its quantiles.
_MAX_UNBINNED_VALUES = 12

# Maps a model, and a batch's size and index, to encoded outcomes of shape (size, rows).
type Simulator = Callable[[FittedModel, int, int], Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class RowSample:
    """The rows that a plot shows, which are those of ``model``, and their groups.

    Attributes
    ----------
    by
        The columns or expressions that group the rows, as text. Empty if there is one group.
    codes, labels
        Each row's group index, and each group's label.
    titles
        Each group's label with the names of its variables, as in ``age = 30, arm = b``.
    is_grouping_factor
        Whether the groups are those of a group-level term, which have no order of their own.
    notes
        The caption on the selection of rows and groups.
    """

    model: FittedModel
    by: str
    codes: IntArray
    labels: list[str]
    titles: Sequence[str] = ()
    is_grouping_factor: bool = False
    notes: tuple[str | None, ...]

    @cached_property
    def y(self) -> Array:
        return gather_rows(self.model, lambda block: block.observed.y)

    @cached_property
    def weights(self) -> Array:
        return gather_rows(self.model, lambda block: block.observed.frequency)

    @cached_property
    def group_rows(self) -> list[IntArray]:
        """The row indices of each group."""
        order = np.argsort(self.codes, kind="stable")
        return np.split(order, np.cumsum(np.bincount(self.codes))[:-1])


def select_rows(
    model: FittedModel,
    by: Sequence[str],
    where: str | None,
    dates: DateColumns,
    max_group_count: int,
    bin_count: int,
) -> RowSample:
    """Select the rows that meet ``where``, in at most ``max_group_count`` groups of ``by``.

    A continuous variable has ``bin_count`` groups. Groups are selected before the rows are
    subsampled, so that small groups of a large data set retain their rows.
    """
    where_note = None
    if where is not None:
        model = _filter_rows(model, Population.from_model(model).filter_rows(where, dates))
        where_note = f"Rows where {where}."
    sample, sample_note = subsample_model_rows(model, _MAX_ROWS)
    if not by:
        codes = np.zeros(len(gather_rows(sample, lambda block: None)), np.intp)
        return RowSample(
            model=sample, by="", codes=codes, labels=[""], notes=(where_note, sample_note)
        )
    name, groups = ", ".join(by), Population.from_model(sample).group_rows(by, dates)
    is_selected, selection_note = None, None
    if is_binned := _is_continuous(groups, dates):
        sample = _filter_rows(sample, groups)
    else:
        groups = Population.from_model(model).group_rows(by, dates)
        is_selected, selection_note = _select_groups(groups.totals.weights, max_group_count, name)
        selected_model = _filter_rows(model, groups, is_selected)
        sample, sample_note = subsample_model_rows(selected_model, _MAX_ROWS)
    codes = gather_rows(sample, partial(_encode_groups, groups.drop_source()))
    indices, codes = np.unique(codes, return_inverse=True)
    columns = [
        dates.to_labels(key, column[indices]) if key in dates else column[indices]
        for key, column in groups.build_group_labels().items()
    ]
    texts = [[*map(format_label, values)] for values in zip(*columns)]
    if is_binned:
        bins = assign_quantile_bins(codes.astype(float), np.ones(len(codes)), bin_count)
        bounds = ((codes[bins == k].min(), codes[bins == k].max()) for k in range(bins.max() + 1))
        texts = [[" to ".join(dict.fromkeys(texts[k][0] for k in pair))] for pair in bounds]
        codes, selection_note = bins, f"The groups are quantile bins of {name}."
    return RowSample(
        model=sample,
        by=name,
        codes=codes,
        labels=[", ".join(values) for values in texts],
        titles=[", ".join(map("{} = {}".format, by, values)) for values in texts],
        is_grouping_factor=not is_binned and set(by) <= set(model.specification.grouping_columns),
        notes=(where_note, selection_note, sample_note),
    )


def _is_continuous(groups: Population, dates: DateColumns) -> bool:
    """Test for one variable with many values that are numbers or dates, and not identifiers."""
    specification, (key, *other_keys) = groups.specification, groups.group_keys
    if other_keys or len(key.levels) <= _MAX_UNBINNED_VALUES:
        return False
    if (column_type := specification.column_types.get(key.name)) is not None:
        return column_type.levels is None
    has_fractions = any(isinstance(level, float) and level % 1 for level in key.levels)
    return (has_fractions or key.name in dates) and key.name not in specification.grouping_columns


def _select_groups(sizes: Array, max_count: int, name: str) -> tuple[Mask | None, str | None]:
    """Select the largest groups, and describe them.

    Ties are broken at random: a selection by the outcome would look like misfit in a true model.
    """
    if len(sizes) <= max_count:
        return None, None
    order = np.lexsort([np.random.default_rng(0).random(len(sizes)), -sizes])
    is_selected = np.isin(np.arange(len(sizes)), order[:max_count])
    subject = f"a random {max_count}" if np.ptp(sizes) == 0 else f"the {max_count} largest"
    note = f"These are {subject} of the {len(sizes):,} groups of {name}; where= selects others."
    return is_selected, note


def _encode_groups(population: Population, block: ModelBlock) -> IntArray:
    """Return each row's group index, or -1 if it is not in the ``population``."""
    codes = np.full(len(block), -1)
    for selected in population.iter_prediction_blocks(block):
        is_selected = np.isin(block.frame.to_index_array(), selected.frame.to_index_array())
        group_codes = get_group_codes(selected.frame)
        codes[is_selected] = 0 if group_codes is None else group_codes
    return codes


def _filter_rows(
    model: FittedModel, population: Population, is_group_selected: Mask | None = None
) -> FittedModel:
    """Return ``model`` with the rows of ``population``, or of some of its groups."""
    selector, frequency_column = (
        population.drop_source(),
        model.specification.weight_columns.frequency,
    )

    def filter_block(block: ModelBlock) -> list[ModelBlock]:
        codes = _encode_groups(selector, block)
        mask = codes >= 0 if is_group_selected is None else (codes >= 0) & is_group_selected[codes]
        return [block.take(mask)] if mask.any() else []

    def count_rows(block: ModelBlock) -> Array:
        frequencies = (
            None if frequency_column is None else np.asarray(block.frame[frequency_column])
        )
        return np.array([len(block), apply_weights(1.0, frequencies, len(block)).sum()])

    rows = model.rows.flat_map(filter_block)
    row_count, observation_count = rows.sum(count_rows)
    counts = replace(
        model.row_counts, used_count=int(row_count), observation_count=observation_count
    )
    return replace(model, rows=rows, row_counts=counts)


@dataclass(frozen=True, eq=False, kw_only=True)
class Replicates:
    """``count`` simulated data sets of a ``sample``, which are generated in batches.

    ``name`` is their label in a legend, and ``note`` the caption on their random effects.
    """

    sample: RowSample
    simulate: Simulator
    count: int
    name: str
    is_prior: bool
    note: str | None

    @property
    def notes(self) -> list[str | None]:
        return [self.note, *self.sample.notes]

    @cached_property
    def _batch_size(self) -> int:
        structure = self.sample.model.specification.random_structure
        factors = () if structure is None else structure.factors
        size = max(len(self.sample.y), sum(factor.shape[0] * factor.shape[1] for factor in factors))
        return min(max(_MAX_BATCH_ELEMENTS // size, 1), self.count)

    @cached_property
    def first_batch(self) -> Array:
        """The first batch of outcomes, from which a plot chooses its bins."""
        return self.simulate(self.sample.model, self._batch_size, 0)

    def _iter_batches(self) -> Iterator[Array]:
        yield self.first_batch
        for index, start in enumerate(range(self._batch_size, self.count, self._batch_size), 1):
            yield self.simulate(self.sample.model, min(self._batch_size, self.count - start), index)

    def summarize(self, function: Callable[[Array, IntArray], Array]) -> tuple[Array, Array]:
        """Apply ``function`` to each group's outcomes, of shape (data sets, rows), and row indices.

        Returns
        -------
        The observed values with shape (groups, ...), and the simulated as (groups, count, ...).
        """

        def summarize_groups(outcomes: Array) -> Array:
            return np.array([function(outcomes[:, rows], rows) for rows in self.sample.group_rows])

        observed = summarize_groups(self.sample.y[None])[:, 0]
        validate_result_size(self.count, observed.size, "The summaries of the simulations")
        return observed, np.concatenate([*map(summarize_groups, self._iter_batches())], 1)
