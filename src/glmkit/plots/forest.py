"""Forest plots: one row for each estimate, with its interval."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from glmkit.formula.date_values import format_days
from glmkit.plots.context import PlotContext, SubplotGrid
from glmkit.plots.intervals import (
    compute_dodge_offsets,
    configure_value_axis,
    describe_markers,
    draw_intervals,
)
from glmkit.plots.plot_data import LabelGroups, PlotData
from glmkit.plots.style import (
    SeriesStyle,
    build_series_styles,
    capitalize_first,
    format_plot_text,
    label_axes,
)
from glmkit.report.number_formats import format_interval

_MAX_ROW_LABELS = 80
# A panel with more levels of a group has ranks on its axis instead of their names.
MAX_LABELED_LEVELS = 40


def plot_forest(
    context: PlotContext,
    plot_data: PlotData,
    row_labels: Sequence[str],
    by: Sequence[str],
    panel: Sequence[str],
) -> Figure:
    """Plot a row per combination of ``row_labels``, a series per ``by`` and axes per ``panel``."""
    rows = plot_data.group_rows(row_labels)
    series = plot_data.group_rows(by, False)
    panels = plot_data.group_rows(panel)
    styles, label_step = build_series_styles(len(series)), math.ceil(len(rows) / _MAX_ROW_LABELS)
    labels = [
        format_plot_text(text or "average", 34, 2 if label_step == 1 else 1)
        for text in rows.texts[::label_step]
    ]
    max_label_length = max(len(line) for label in labels for line in label.split("\n"))
    has_numbers = (
        len(series) == len(panels) == label_step == 1
        and context.is_interactive
        and context.ax is None
    )
    row_height = max(
        0.1 + 0.12 * len(series), 0.34 if any("\n" in label for label in labels) else 0.24
    )
    # A report must be legible on a narrow screen, so its panels are stacked.
    column_count = min(len(panels), 5 if context.is_interactive else 1 + (len(panels) > 3))
    axes_width = (3.8 if context.is_interactive else 3.2) if column_count == 1 else 2.3
    width = axes_width + (0.4 + 0.075 * max_label_length + 1.8 * has_numbers) / column_count
    size = width, max(0.9 + row_height * len(labels), 1.6)
    subplots = context.create_subplots(
        len(panels), column_count=column_count, panel_size=size, share_y=True
    )
    for k, ax in enumerate(subplots.axes):
        # Each part of a model has its own units. Other panels share one scale.
        scale_data = plot_data.take(panels.codes == k) if "part" in panel else plot_data
        configure_value_axis(ax, scale_data, True)
        part = (
            scale_data.labels["part"][0]
            if "part" in panel and plot_data.kind == "coefficients"
            else ""
        )
        unit = capitalize_first(plot_data.part_units.get(part) or plot_data.unit)
        unit += " (log scale)" * plot_data.is_logarithmic
        ax.set_xlim(ax.get_xlim())
        for j, (style, dodge) in enumerate(zip(styles, compute_dodge_offsets(len(series), 0.8))):
            is_selected = (panels.codes == k) & (series.codes == j)
            positions = rows.codes[is_selected] + dodge
            draw_intervals(
                ax, positions, plot_data.take(is_selected), style, True, max(5 / label_step, 2)
            )
        label_rows(ax, labels, label_step, len(rows))
        label_axes(ax, title=panels.texts[k])
        ax.set_xlabel(format_plot_text(unit, 48 if column_count == 1 else 26, 4))
    if has_numbers and len(rows) == len(plot_data):
        _annotate_estimates(subplots.axes[0], plot_data)
    add_series_legend(subplots, plot_data, by, series, styles)
    thinning_note = (
        f"One row in {label_step} of the {len(rows):,} is labeled." if label_step > 1 else None
    )
    return subplots.finalize_figure([plot_data.note, describe_markers(plot_data), thinning_note])


def label_rows(
    ax: Axes, labels: Sequence[str], label_step: int = 1, row_count: int | None = None
) -> None:
    """Label every ``label_step``-th row of the y axis from the top, and shade alternate rows."""
    row_count = len(labels) if row_count is None else row_count
    ax.set_yticks(range(0, row_count, label_step), labels)
    ax.set_ylim(row_count - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    for line in range(0, row_count if label_step == 1 and row_count > 3 else 0, 2):
        ax.axhspan(line - 0.5, line + 0.5, color="0.5", alpha=0.08, linewidth=0, zorder=0)


def label_ranks(ax: Axes, count: int) -> None:
    """Label the positions 1 to ``count`` of the y axis, from the top, with round ranks."""
    ax.set_ylim(1.09 * count, -0.09 * count)
    ticks = ticker.MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]).tick_values(0, count)
    ticks = [1, *(tick for tick in ticks if 1 < tick <= count)]
    ax.set_yticks(ticks, [f"{tick:,.0f}" for tick in ticks])


def add_series_legend(
    subplots: SubplotGrid,
    plot_data: PlotData,
    by: Sequence[str],
    series: LabelGroups,
    styles: Sequence[SeriesStyle],
) -> None:
    """Add a legend of the markers of the ``series``, if there are several."""
    if len(series) > 1:
        handles = [Line2D([], [], color=style.color, marker=style.marker) for style in styles]
        subplots.add_legend(handles, series.texts, get_legend_title(plot_data, by))


def get_legend_title(plot_data: PlotData, by: Sequence[str]) -> str:
    return by[0] if len(by) == 1 and by[0] in (*plot_data.variables, "outcome") else ""


def _annotate_estimates(ax: Axes, plot_data: PlotData) -> None:
    """Write each estimate and its interval as text on the right of its row."""
    # A ratio of 0.96 must not print as 1.0, and all ratios have the same number of decimals.
    is_narrow = bool((plot_data.values[:, 2] - plot_data.values[:, 1] < 0.1).any())
    texts, decimals = [], (2 + is_narrow) * plot_data.is_ratio
    for estimate, low, high in plot_data.values[:, :3].tolist():
        if plot_data.is_date:
            estimate_text, *bound_texts = format_days(np.array([estimate, low, high]))
        else:
            estimate_text, *bound_texts = format_interval(estimate, low, high, decimals)
        text = (
            estimate_text
            if np.isnan(low)
            else f"{estimate_text} ({bound_texts[0]} to {bound_texts[1]})"
        )
        texts.append("" if np.isnan(estimate) else text)
    text_axis = ax.secondary_yaxis("right")
    text_axis.set_yticks(range(len(plot_data)), texts, fontsize=9)
    text_axis.tick_params(length=0, pad=8)
    text_axis.spines["right"].set_visible(False)
