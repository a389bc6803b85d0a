"""A table of the estimates of several models in adjacent columns."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.statistics import compute_log_likelihood
from glmkit.inference.labeled_estimates import LabeledEstimates, format_label
from glmkit.inference.uncertainty import Uncertainty
from glmkit.inference.variance_components import RESIDUAL_GROUP, build_variance_components
from glmkit.report.layout import FormattedColumn, FormattedTable
from glmkit.report.markup import render_latex_float
from glmkit.report.number_formats import format_number
from glmkit.report.summary import (
    compute_likelihood_statistics,
    count_group_levels,
    describe_method,
    list_accuracy_notes,
)
from glmkit.report.table import Table

_SIGNIFICANCE_LEVELS = (0.05, 0.01, 0.001)


@dataclass(frozen=True, kw_only=True)
class ComparisonColumn:
    """The estimates of one result, and what is printed below them if it is a fit.

    ``counts`` has the numbers of observations and of groups, by their labels.
    """

    quantities: LabeledEstimates
    estimates: Table
    level: float
    notes_without_intervals: Sequence[str]
    variance_components: Table | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
    statistics: Mapping[str, float] = field(default_factory=dict)
    model_notes: Sequence[str] = ()

    def add_model_rows(self, model: FittedModel, uncertainty: Uncertainty) -> ComparisonColumn:
        """Return the column with the counts, likelihood and variance components of ``model``."""
        counts = {"n": int(model.row_counts.observation_count)}
        counts |= {f"Groups: {label}": count for label, count in count_group_levels(model).items()}
        column = replace(self, counts=counts)
        is_maximum = not (model.estimator.is_penalized or model.estimator.is_bayesian)
        if is_maximum and not math.isnan(compute_log_likelihood(model)):
            column = replace(column, statistics=compute_likelihood_statistics(model))
        if model.mixed is None:
            return column
        components = build_variance_components(model, uncertainty, self.level)
        table = Table(components.labels | components.summarize(self.level).columns)
        notes = [f"Fitted by {method}."] if (method := describe_method(model)) else []
        notes += [*list_accuracy_notes(model), *components.notes]
        if self.quantities.scale.is_ratio:
            notes.append("Standard deviations are on the linear predictor's scale, not ratios.")
        return replace(column, variance_components=table, model_notes=notes)


class ModelComparisonTable(Table):
    """A table of formatted text, whose ``cells`` columns are aligned as numbers."""

    def __init__(
        self,
        labels: Mapping[str, list[str]],
        cells: Mapping[str, list[str]],
        title: str,
        notes: Sequence[str],
    ) -> None:
        super().__init__({**labels, **cells}, title=title, notes=notes)
        self._estimate_columns = set(cells)

    def _format_table(self, is_abridged: bool) -> FormattedTable:
        table = super()._format_table(is_abridged)
        columns = [
            _AnnotatedNumberColumn(column.name, column.texts, True)
            if column.name in self._estimate_columns
            else column
            for column in table.columns
        ]
        return replace(table, columns=columns)

    def to_latex(self) -> str:
        table = self._format_table(is_abridged=False)
        columns = [
            replace(
                column, texts=[re.sub(r"\*+", r"\\rlap{$^{\g<0>}$}", text) for text in column.texts]
            )
            if column.is_numeric
            else column
            for column in table.columns
        ]
        return render_latex_float(replace(table, columns=columns))


@dataclass(frozen=True)
class _AnnotatedNumberColumn(FormattedColumn):
    """A column of numbers that may have significance stars or parentheses."""

    def escape_text(self, escape: Callable[[str], str]) -> FormattedColumn:
        return replace(self, name=escape(self.name))

    def compute_paddings(self) -> list[int]:
        # In LaTeX, the stars have zero width.
        texts = [text.partition("\\")[0] for text in self.texts]
        # An interval is aligned at its comma, and a number at its decimal point.
        fraction_lengths = [
            len(text) - text.index(",") if "," in text else len(re.sub(r"^\(?-?\w*", "", text))
            for text in texts
        ]
        return [
            max(fraction_lengths) - length if text else 0
            for text, length in zip(texts, fraction_lengths)
        ]


def build_comparison_table(
    columns: Mapping[str, ComparisonColumn], beneath: str | None, digits: int, stars: bool
) -> ModelComparisonTable:
    """Align the rows of ``columns`` by their labels, in order of first appearance.

    ``beneath`` is "std_error", "interval" or None: the row below each estimate.
    """
    label_names = list(
        dict.fromkeys(name for column in columns.values() for name in column.quantities.labels)
    )
    # A one-part model is aligned with the first part of the two-part models.
    labels_by_model = (column.quantities.labels for column in columns.values() if column.counts)
    first_parts = (labels["part"][0] for labels in labels_by_model if "part" in labels)
    default_labels = {"part": next(first_parts, None)}
    row_indices_by_column = [
        _index_rows(column.quantities, label_names, default_labels if column.counts else {})
        for column in columns.values()
    ]
    keys = _sort_by_part(list(dict.fromkeys(chain(*row_indices_by_column))), label_names)
    lines_per_estimate = 1 if beneath is None else 2
    footer_labels, footer_cells = _format_footer(list(columns.values()), beneath, digits)
    labels = {
        name: [text for key in keys for text in (key[k], "")[:lines_per_estimate]]
        + [label if k == 0 else "" for label in footer_labels]
        for k, name in enumerate(label_names)
    }
    cells: dict[str, list[str]] = {}
    for (name, column), row_indices, footer in zip(
        columns.items(), row_indices_by_column, footer_cells, strict=True
    ):
        pairs = (
            _format_estimate_cells(column.estimates, row_indices.get(key), beneath, digits, stars)
            for key in keys
        )
        texts = [text for pair in pairs for text in pair[:lines_per_estimate]]
        cells[f"{name} " if name in labels else name] = texts + footer

    titles = {name: column.estimates.title for name, column in columns.items()}
    notes = _merge_column_notes(titles) if len(set(titles.values())) > 1 else []
    if beneath is not None:
        descriptions = {
            name: "Standard errors"
            if beneath == "std_error"
            else f"{100 * column.level:g}% intervals"
            for name, column in columns.items()
        }
        notes += _merge_column_notes(
            {name: f"{text} are in parentheses." for name, text in descriptions.items()}
        )
    if stars:
        notes.append(
            ", ".join(f"{'*' * k} p < {p}" for k, p in enumerate(_SIGNIFICANCE_LEVELS, 1)) + "."
        )
    notes_by_column = {name: _select_notes(column, beneath) for name, column in columns.items()}
    for note in dict.fromkeys(chain(*notes_by_column.values())):
        names = [name for name, column_notes in notes_by_column.items() if note in column_notes]
        notes.append(note if len(names) == len(columns) else f"{', '.join(names)}: {note}")
    title = next(iter(titles.values())) if len(set(titles.values())) == 1 else "Estimates"
    return ModelComparisonTable(labels, cells, title, notes)


def _format_footer(
    columns: Sequence[ComparisonColumn], beneath: str | None, digits: int
) -> tuple[list[str], list[list[str]]]:
    """Format the variance components, counts and statistics: their labels, and each column's cells.

    A variance component has no stars, because zero is the boundary of a standard deviation's range.
    """
    tables = [column.variance_components or Table({"group": [], "term": []}) for column in columns]
    row_indices = [dict(zip(zip(t["group"], t["term"]), range(len(t)))) for t in tables]
    keys = list(dict.fromkeys(chain(*row_indices)))
    groups = [*dict.fromkeys(group for group, _ in keys if group != RESIDUAL_GROUP), RESIDUAL_GROUP]
    keys.sort(key=lambda key: groups.index(key[0]))
    names = list(
        dict.fromkeys(chain(*(c.counts for c in columns), *(c.statistics for c in columns)))
    )
    line_count = 1 if beneath is None else 2
    labels = [text for group, term in keys for text in (f"{group}: {term}", "")[:line_count]]
    cells = []
    for column, table, indices in zip(columns, tables, row_indices, strict=True):
        pairs = (
            _format_estimate_cells(table, indices.get(key), beneath, digits, False) for key in keys
        )
        values = {**column.counts, **column.statistics}
        texts = [text for pair in pairs for text in pair[:line_count]]
        cells.append(texts + [_format_statistic(values.get(name, np.nan)) for name in names])
    return labels + names, cells


def _select_notes(column: ComparisonColumn, beneath: str | None) -> Sequence[str]:
    """Return the notes of ``column``, without the text about intervals that are not printed."""
    should_shorten = beneath != "interval" and "p_value" not in column.quantities.overrides
    notes = column.notes_without_intervals if should_shorten else column.estimates.notes
    return [*notes, *column.model_notes]


def _merge_column_notes(texts: Mapping[str, str]) -> list[str]:
    """Return one note if all columns have the same text, and otherwise one for each column."""
    if len(set(texts.values())) == 1:
        return [next(iter(texts.values()))]
    return [f"{name}: {text.rstrip('.')}." for name, text in texts.items()]


def _index_rows(
    quantities: LabeledEstimates, names: Sequence[str], default_labels: Mapping[str, object]
) -> dict[tuple[str, ...], int]:
    """Map each row's tuple of labels to its index.

    ``default_labels`` fills the labels that ``quantities`` lacks. The last element of a key
    distinguishes rows with equal labels.
    """
    row_indices: dict[tuple[str, ...], int] = {}
    labels = quantities.labels
    for row in range(len(quantities)):
        values = (
            labels[name][row] if name in labels else default_labels.get(name) for name in names
        )
        key = (*("" if value is None else format_label(value) for value in values), "")
        row_indices[(*key[:-1], str(row)) if key in row_indices else key] = row
    return row_indices


def _sort_by_part(keys: list[tuple[str, ...]], names: list[str]) -> list[tuple[str, ...]]:
    """Group ``keys`` by model part, so that terms of a later model are listed in their part."""
    if "part" not in names:
        return keys
    k = names.index("part")
    parts = list(dict.fromkeys(key[k] for key in keys))
    return sorted(keys, key=lambda key: parts.index(key[k]))


def _format_estimate_cells(
    table: Table, row: int | None, beneath: str | None, digits: int, stars: bool
) -> tuple[str, str]:
    """Return the text of the estimate in ``row``, and of the line below it."""
    if row is None:
        return "", ""
    estimate = _format_fixed(table["estimate"][row], digits)
    if stars:
        estimate += "*" * sum(table["p_value"][row] < p for p in _SIGNIFICANCE_LEVELS)
    names = ("std_error",) if beneath == "std_error" else ("conf_low", "conf_high")
    values = [table[name][row] for name in names]
    if np.isnan(values).all():
        return estimate, ""
    return estimate, f"({', '.join(_format_fixed(value, digits) for value in values)})"


def _format_fixed(value: float, digits: int) -> str:
    """Format ``value`` to ``digits`` decimals, unless it would round to zero or exceed 1e9."""
    if not math.isfinite(value) or abs(value) >= 1e9 or (value and not round(value, digits)):
        return format_number(value, 2 if abs(value) < 1 else 4)
    return f"{value:z.{digits}f}"


def _format_statistic(value: float) -> str:
    return "" if math.isnan(value) else str(value) if isinstance(value, int) else f"{value:.1f}"
