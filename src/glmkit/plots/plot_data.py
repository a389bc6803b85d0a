"""One or several tables of estimates, converted to the columns that a plot draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import Protocol

import numpy as np

from glmkit.array_types import AnyArray, Array, IntArray, Mask
from glmkit.data.columns import Level, find_distinct_rows
from glmkit.errors import RequestError, format_list
from glmkit.execution.threads import limit_blas_threads
from glmkit.formula.date_values import days_to_dates
from glmkit.inference.labeled_estimates import LabeledEstimates, build_label_column, format_label
from glmkit.io.tables import to_column

# The label that distinguishes results that are drawn together.
SOURCE_LABEL = "model"
_INNER_LEVEL = 0.8


class PlottableEstimates(Protocol):
    """The members of an estimates table that a plot reads."""

    quantities: LabeledEstimates
    level: float
    _is_prior_only: bool

    def __getitem__(self, name: str) -> AnyArray: ...
    def __contains__(self, name: object) -> bool: ...


@dataclass(frozen=True, eq=False)
class LabelGroups:
    """The group code of each row, and the text of each group in order of first appearance."""

    codes: IntArray
    texts: list[str]

    def __len__(self) -> int:
        return len(self.texts)


@dataclass(frozen=True, eq=False, kw_only=True)
class PlotData:
    """Labeled estimates, ready to draw.

    ``values`` has shape (rows, 5): the estimate, its interval and its inner interval.
    ``variables`` names the labels that are data columns, and ``source_label`` the label that
    identifies each row's result. ``null_value`` is the value of no effect, if there is one. The
    labels in ``date_labels`` are in days, and so are the values if ``is_date``.
    """

    labels: dict[str, AnyArray]
    values: Array
    kind: str
    unit: str
    variables: tuple[str, ...]
    source_label: str | None
    null_value: float | None
    is_ratio: bool
    note: str
    part_units: Mapping[Level | None, str | None]
    date_labels: frozenset[str]
    is_date: bool

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Mask | IntArray) -> PlotData:
        labels = {name: column[rows] for name, column in self.labels.items()}
        return replace(self, labels=labels, values=self.values[rows])

    @property
    def is_logarithmic(self) -> bool:
        return self.is_ratio and not (self.values < 0).any()

    @property
    def axis_values(self) -> Array:
        """The values, with a ratio of zero replaced by -inf on a logarithmic axis."""
        return np.where(self.is_logarithmic & (self.values == 0), -np.inf, self.values)

    def count_distinct(self, name: str) -> int:
        labels = self.labels[name]
        return len(set(labels.tolist()) - {None} if labels.dtype == object else np.unique(labels))

    def is_numeric(self, name: str) -> bool:
        return name in (*self.variables, "p") and self.labels[name].dtype.kind in "if"

    def group_rows(self, names: Sequence[str], should_show_names: bool = True) -> LabelGroups:
        """Group the rows by the labels ``names``. Several labels always show their names."""
        columns = {name: self.labels[name] for name in names}
        first_rows, codes = find_distinct_rows(map(_encode_labels, columns.values()), len(self))
        order, should_show_names = np.argsort(first_rows), should_show_names or len(names) > 1
        keys = (
            {name: column[row] for name, column in columns.items()} for row in first_rows[order]
        )
        return LabelGroups(
            np.argsort(order)[codes], [self._format_labels(key, should_show_names) for key in keys]
        )

    def _format_labels(self, values: dict[str, object], should_show_names: bool) -> str:
        texts = {
            name: format_label(days_to_dates([value])[0] if name in self.date_labels else value)
            for name, value in values.items()
            if value is not None
        }
        if "term" in texts and "contrast" in texts and "contrast" not in self.variables:
            contrast = texts.pop("contrast")
            texts["term"] += " (per unit)" if contrast == "dy/dx" else f" ({contrast})"
        prefixed_names = (*self.variables, "outcome", "row", "p") if should_show_names else ()
        return ", ".join(f"{k} = {v}" if k in prefixed_names else v for k, v in texts.items())


def build_plot_data(results_by_name: Mapping[str, PlottableEstimates]) -> PlotData:
    """Concatenate the rows of several results, which must share an axis scale."""
    tables = list(results_by_name.values())
    results = [table.quantities for table in tables]
    first = results[0]
    if len({(result.kind == "predictions", result.scale.is_ratio) for result in results}) > 1:
        titles = format_list(dict.fromkeys(result.title for result in results))
        raise RequestError(
            f"These cannot share an axis: {titles}.\n"
            "Request the same quantity from each fit, or draw each on separate axes with ax=."
        )
    date_labels = frozenset(
        name
        for result in results
        for name, values in result.labels.items()
        if len(values) and isinstance(values[0], date)
    )
    labels = _concatenate_labels(results, date_labels)
    source_label = None
    if len(tables) > 1:
        source_label = SOURCE_LABEL
        while source_label in labels:
            source_label += "_"
        names = build_label_column(list(results_by_name))
        labels[source_label] = np.repeat(names, [*map(len, results)])
    nulls = np.unique(np.concatenate([np.ravel(result.scale.null) for result in results]))
    has_null = first.kind != "predictions" and ("p" not in labels or "p" in first.user_variables)
    has_null = has_null and len(nulls) == 1 and bool(np.isfinite(nulls[0]))
    has_same_units = all(result.part_units == first.part_units for result in results)
    return PlotData(
        labels=labels,
        values=np.vstack([_stack_values(table) for table in tables]),
        kind=first.kind,
        unit=" or ".join(dict.fromkeys(result.unit for result in results)),
        variables=tuple(
            dict.fromkeys(name for result in results for name in result.user_variables)
        ),
        source_label=source_label,
        null_value=float(nulls[0]) if has_null else None,
        is_ratio=first.scale.is_ratio,
        note=" ".join(dict.fromkeys(map(_describe_intervals, tables))),
        part_units=first.part_units if has_same_units else {},
        date_labels=date_labels,
        is_date=all(result.scale.is_date for result in results),
    )


def _concatenate_labels(
    results: Sequence[LabeledEstimates], date_labels: frozenset[str]
) -> dict[str, AnyArray]:
    """Concatenate the label columns, with dates as days and None where a result lacks a label."""

    def get_column(result: LabeledEstimates, name: str) -> AnyArray:
        if name not in result.labels:
            return np.full(len(result), None)
        values = result.labels[name]
        return np.asarray(to_column(values, "dates")) if name in date_labels else values

    names = dict.fromkeys(name for result in results for name in result.labels)
    if len(results) == 1:
        return {name: get_column(results[0], name) for name in names}
    return {
        name: build_label_column(
            [value for result in results for value in get_column(result, name).tolist()]
        )
        for name in names
    }


def _encode_labels(labels: AnyArray) -> Array:
    """Return numeric codes that are equal exactly where ``labels`` are equal."""
    if labels.dtype.kind in "iu":
        # A float cannot represent every 64-bit identifier.
        return np.unique(labels, return_inverse=True)[1].astype(float)
    if labels.dtype != object:
        return labels.astype(float)
    codes = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    return np.fromiter(map(codes.__getitem__, labels), float, len(labels))


def _has_inner_interval(result: PlottableEstimates) -> bool:
    quantities = result.quantities
    has_default_intervals = quantities.override_note is None and "row" not in quantities.labels
    return "prob_direction" in result and result.level > _INNER_LEVEL and has_default_intervals


def _stack_values(result: PlottableEstimates) -> Array:
    inner = [np.full(len(result.quantities), np.nan)] * 2
    if _has_inner_interval(result):
        with limit_blas_threads():
            columns = result.quantities.summarize(_INNER_LEVEL).columns
        inner = [columns["conf_low"], columns["conf_high"]]
    return np.column_stack([result["estimate"], result["conf_low"], result["conf_high"], *inner])


def _describe_intervals(result: PlottableEstimates) -> str:
    level = f"{100 * result.level:g}%"
    if result.quantities.override_note:
        return result.quantities.override_note
    if "prob_direction" not in result:
        if result.quantities.kind == "random_effects":
            return f"Conditional modes with {level} intervals, given the estimated parameters."
        return f"Estimates with {level} confidence intervals."
    inner = f"{_INNER_LEVEL:.0%} and " if _has_inner_interval(result) else ""
    subject = "Prior" if result._is_prior_only else "Posterior"
    return f"{subject} medians with {inner}{level} credible intervals."
