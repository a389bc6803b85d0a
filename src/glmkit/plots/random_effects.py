"""Plots of a mixed model's random effects and variance components."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from glmkit.array_types import AnyArray, Array, IntArray, Mask
from glmkit.checks.posterior_models import require_fit_to_data, select_joint_draw
from glmkit.checks.simulation import generate_entropy
from glmkit.errors import RequestError, validate_count
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.labeled_estimates import format_label
from glmkit.inference.uncertainty import Uncertainty
from glmkit.inference.variance_components import compute_components, require_random_structure
from glmkit.model.random_structure import CovarianceBlock
from glmkit.plots.context import PlotContext
from glmkit.plots.forest import MAX_LABELED_LEVELS, add_series_legend, label_ranks, label_rows
from glmkit.plots.intervals import (
    compute_dodge_offsets,
    configure_value_axis,
    describe_markers,
    draw_intervals,
)
from glmkit.plots.plot_data import PlotData
from glmkit.plots.residuals import draw_quantile_points
from glmkit.plots.style import (
    DARK_GRAY,
    REFERENCE_LINE_STYLE,
    SKY,
    SeriesStyle,
    build_series_styles,
    capitalize_first,
    format_plot_text,
    label_axes,
)

_MAX_DRAWN_LEVELS = 300
# The levels at each end of a thinned panel, which are all drawn.
_EXTREME_LEVEL_COUNT = 10
_INCHES_PER_LEVEL = 0.17
# The factor by which the axis of the standard deviations may extend beyond their estimates.
_MAX_BOUND_RATIO = 30.0


def plot_caterpillars(
    context: PlotContext, plot_data: PlotData, by: Sequence[str], panel: Sequence[str]
) -> Figure:
    """Plot each level's random effect in sorted order, in a panel for each group and term."""
    panel_labels = [name for name in plot_data.labels if name not in ("level", *by, *panel)]
    panels, series = plot_data.group_rows([*panel_labels, *panel]), plot_data.group_rows(by, False)
    styles = build_series_styles(len(series))
    level_counts = np.bincount(panels.codes) / len(series)
    heights = np.where(
        level_counts > MAX_LABELED_LEVELS, 2.2, _INCHES_PER_LEVEL * level_counts * len(series)
    )
    size = 5.0 if len(panels) == 1 else 3.7, 1.1 + float(np.clip(heights.max(), 1.0, 9.0))
    subplots, notes = context.create_subplots(len(panels), panel_size=size), []
    for k, ax in enumerate(subplots.axes):
        is_selected = panels.codes == k
        panel_data = replace(plot_data.take(is_selected), null_value=0.0)
        notes += _draw_caterpillar(ax, panel_data, series.codes[is_selected], styles)
        label_axes(ax, x=capitalize_first(plot_data.unit), title=panels.texts[k])
    add_series_legend(subplots, plot_data, by, series, styles)
    return subplots.finalize_figure([plot_data.note, *notes])


def _draw_caterpillar(
    ax: Axes, plot_data: PlotData, series_codes: IntArray, styles: Sequence[SeriesStyle]
) -> list[str]:
    """Draw the levels of one panel, the largest at the top, and return the notes on it."""
    levels = plot_data.labels["level"]
    if np.isnan(plot_data.values[:, 0]).all():
        ax.text(0.5, 0.5, "no estimates", ha="center", transform=ax.transAxes, gid="missing")
        ax.set(xticks=[], yticks=[])
        return ["Effects have no estimates where the data do not determine their variance."]
    # With one series, each row is a level, and a million labels need not be compared.
    codes = np.arange(len(levels)) if len(styles) == 1 else plot_data.group_rows(["level"]).codes
    means = np.bincount(codes, plot_data.values[:, 0]) / np.bincount(codes)
    level_count, order = len(means), np.argsort(-means, kind="stable")
    ranks, level_rows = np.empty(level_count, np.intp), np.empty(level_count, np.intp)
    ranks[order], level_rows[codes] = np.arange(level_count), np.arange(len(levels))
    is_drawn = _select_ranks(level_count)[ranks[codes]]
    drawn, positions = plot_data.take(is_drawn), ranks[codes[is_drawn]]
    notes = []
    if not plot_data.values[:, 0].any():
        notes.append("Where all effects are 0, their estimated variance is 0.")
        drawn = replace(drawn, values=drawn.values[:, [0, 0, 0, 3, 4]])
    if level_count <= MAX_LABELED_LEVELS:
        _draw_series(ax, drawn, positions, series_codes, styles, 4.0)
        texts = [format_label(level) for level in levels[level_rows[order]]]
        label_rows(ax, [format_plot_text(text, 22, 1) for text in texts])
        return notes
    # Dense intervals of the points' color would hide the points.
    interval_color = SKY if len(styles) == 1 else None
    _draw_series(ax, drawn, positions + 1, series_codes[is_drawn], styles, 2.0, interval_color)
    ax.axvline(0, **REFERENCE_LINE_STYLE | {"zorder": 2.8})
    label_ranks(ax, level_count)
    label_axes(ax, y=f"Rank of {level_count:,} levels")
    if not notes:
        for rank, word, corner in ((0, "Highest", 1), (-1, "Lowest", 0)):
            name = format_plot_text(format_label(levels[level_rows[order[rank]]]), 22, 1)
            ax.text(
                0.02 + 0.98 * corner, 0.01 + 0.99 * corner, f"{word}: {name}", fontsize=8,
                color=DARK_GRAY, ha="right" if corner else "left", va="top" if corner else "bottom",
                transform=ax.transAxes, gid="level",
            )  # fmt: skip
    if not is_drawn.all():
        notes.append(
            f"Above {_MAX_DRAWN_LEVELS} levels, only evenly spaced ranks and the "
            f"{_EXTREME_LEVEL_COUNT} at each end are drawn."
        )
    return notes


def _select_ranks(level_count: int) -> Mask:
    """Select all ranks, or `_MAX_DRAWN_LEVELS` evenly spaced ones and those at both ends."""
    is_selected = np.zeros(level_count, bool)
    is_selected[np.rint(np.linspace(0, level_count - 1, _MAX_DRAWN_LEVELS)).astype(np.intp)] = True
    is_selected[:_EXTREME_LEVEL_COUNT] = is_selected[-_EXTREME_LEVEL_COUNT:] = True
    return is_selected


def _draw_series(
    ax: Axes,
    plot_data: PlotData,
    positions: IntArray,
    series_codes: IntArray,
    styles: Sequence[SeriesStyle],
    marker_size: float,
    interval_color: str | None = None,
) -> None:
    """Scale the x axis to ``plot_data``, and draw each series' intervals around ``positions``."""
    configure_value_axis(ax, plot_data, True)
    ax.set_xlim(ax.get_xlim())
    for j, (style, dodge) in enumerate(zip(styles, compute_dodge_offsets(len(styles), 0.8))):
        rows = series_codes == j
        y: Array = positions[rows] + dodge
        draw_intervals(ax, y, plot_data.take(rows), style, True, marker_size, interval_color)


def list_varying_effects(model: FittedModel) -> list[tuple[CovarianceBlock, int, float]]:
    """List the block, index and standard deviation of each effect for which that is positive."""
    components, values, _ = compute_components(model)
    return [
        (component.block, component.effect_indices[0], value)
        for component, value in zip(components, values.tolist(), strict=True)
        if component.block is not None and not component.is_correlation and value > 0
    ]


def plot_effect_quantiles(
    context: PlotContext, model: FittedModel, uncertainty: Uncertainty, seed: int | None
) -> Figure:
    """Plot the normal Q-Q plot of each random effect that has a positive variance.

    The modes are shrunk, by an amount that varies with the group's size, so they are not normal in
    a true model. One draw from the effects' conditional distribution is (Waagepetersen, 2006).
    """
    structure = require_random_structure(model.specification, 'plot("random_effects_qq")')
    require_fit_to_data(uncertainty, 'plot("random_effects_qq")')
    # The seed 0 gives the draw that check() tests.
    entropy = generate_entropy(None) if seed is None else validate_count("seed", seed, 0)
    joint_draw = select_joint_draw(model, uncertainty, entropy)
    levels = [np.array(factor.grouping.format_levels(), object) for factor in structure.factors]
    panels = []
    for block, index, sd in list_varying_effects(joint_draw.model):
        values = joint_draw.coefficients[block.factor_index][block.effect_slice][index] / sd
        draw = partial(_draw_effect_quantiles, values, levels[block.factor_index])
        panels.append((f"{block.term.grouping.label}, {block.effects[index].name}", draw))
    if not panels:
        raise RequestError(
            "Every variance of the random effects is estimated as 0 or is undetermined, so they "
            "have no distribution to plot.\nSee variance_components()."
        )
    note = (
        "Each point is one draw of a level's effect given the data, divided by the effects' "
        "standard deviation."
    )
    return context.draw_panels(panels, note)


def _draw_effect_quantiles(values: Array, levels: AnyArray, ax: Axes) -> list[str]:
    label_axes(ax, y="Standardized effect")
    return draw_quantile_points(ax, values, levels, has_band=True, is_standardized=True)


def plot_variance_components(
    context: PlotContext, plot_data: PlotData, is_correlation: Mask, by: Sequence[str]
) -> Figure:
    """Plot the standard deviations and, in a second panel, the rows that are correlations."""
    row_labels = [name for name in plot_data.labels if name not in by]
    series = plot_data.group_rows(by, False)
    styles = build_series_styles(len(series))
    selections = [rows for rows in (~is_correlation, is_correlation) if rows.any()]
    rows_by_panel = [plot_data.take(rows).group_rows(row_labels) for rows in selections]
    row_height = max(0.1 + 0.12 * len(series), 0.3)
    subplots = context.create_subplots(
        len(selections),
        column_count=1,
        panel_size=(6.0, 0.8 + row_height * sum(map(len, rows_by_panel)) / len(selections)),
        height_ratios=[len(rows) + 0.2 for rows in rows_by_panel],
    )
    notes = [plot_data.note]
    for ax, is_selected, rows in zip(subplots.axes, selections, rows_by_panel):
        panel_data = plot_data.take(is_selected)
        if is_correlation[is_selected][0]:
            panel_data, unit = replace(panel_data, null_value=0.0), "Correlation"
            ax.set_xlim(-1.05, 1.05)
        else:
            # The standard deviations of intercepts and slopes can differ by orders of magnitude.
            is_logarithmic = bool((panel_data.values[:, 0] > 0).any())
            values = _truncate_bounds(panel_data.values) if is_logarithmic else panel_data.values
            panel_data = replace(
                panel_data, values=values, is_ratio=is_logarithmic, null_value=None
            )
            unit = "Standard deviation" + " (log scale)" * is_logarithmic
        _draw_series(ax, panel_data, rows.codes, series.codes[is_selected], styles, 5.0)
        label_rows(ax, [format_plot_text(text, 34, 2) for text in rows.texts])
        label_axes(ax, x=unit)
        notes.append(describe_markers(panel_data, "An arrowhead marks a value beyond the axis."))
    add_series_legend(subplots, plot_data, by, series, styles)
    return subplots.finalize_figure(notes)


def _truncate_bounds(values: Array) -> Array:
    """Replace the bounds that are far from every positive estimate by 0 or infinity.

    The Wald interval of a standard deviation near zero spans many orders of magnitude.
    """
    estimates = values[values[:, 0] > 0, 0]
    values = np.where(values < estimates.min() / _MAX_BOUND_RATIO, 0.0, values)
    return np.where(values > estimates.max() * _MAX_BOUND_RATIO, np.inf, values)
