"""Predictive checks of a statistic of the outcome, overall or by group.

See Gabry, Simpson, Vehtari, Betancourt and Gelman, Visualization in Bayesian workflow, 2019.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from glmkit.array_types import Array, IntArray
from glmkit.errors import RequestError, validate_choice
from glmkit.families import Family
from glmkit.inference.labeled_estimates import format_label
from glmkit.plots.context import PlotContext
from glmkit.plots.forest import MAX_LABELED_LEVELS, label_ranks, label_rows
from glmkit.plots.predictive_distributions import MAX_LINEAR_RATIO, add_predictive_legend
from glmkit.plots.replicates import Replicates
from glmkit.plots.scatter import gather_rows
from glmkit.plots.style import (
    BLUE,
    RED,
    SKY,
    compute_histogram_edges,
    format_plot_text,
    label_axes,
    set_integer_ticks,
    set_ratio_ticks,
)

MAX_STATISTIC_GROUPS = 200
_INCHES_PER_GROUP = 0.22
# The label of each statistic, and its function of outcomes with shape (data sets, rows).
_STATISTICS: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "mean": ("Mean of", lambda y: y.mean(1)),
    "median": ("Median of", lambda y: np.median(y, 1)),
    "sd": (
        "Standard deviation of",
        lambda y: np.sqrt(y.var(1) * np.divide(y.shape[1], y.shape[1] - 1)),
    ),
    "min": ("Minimum of", lambda y: y.min(1)),
    "max": ("Maximum of", lambda y: y.max(1)),
    "zeros": ("Proportion of zeros in", lambda y: np.mean(y == 0, 1)),
}


@dataclass(frozen=True)
class Statistic:
    """A function from outcomes (data sets, rows) to (data sets, panels), with its axis label."""

    label: str
    compute: Callable[[Array], Array]
    panel_titles: tuple[str, ...] = ("",)

    @classmethod
    def from_argument(cls, argument: Any, family: Family) -> Statistic:
        """Interpret ``statistic=``. The mean of a categorical outcome is its proportions."""
        outcome, levels = family.outcome.label, family.outcome.levels or ()
        if not callable(argument):
            validate_choice("statistic", argument, _STATISTICS)
        if family.is_categorical:
            if argument != "mean":
                raise RequestError(
                    f"The outcome of the {family.name} family is categorical, so it has no "
                    'statistic but its proportions.\nGive statistic="mean" for those.'
                )
            return cls(
                "Proportion",
                lambda y: np.column_stack([np.mean(y == k, 1) for k in range(len(levels))]),
                tuple(f"{outcome} = {format_label(level)}" for level in levels),
            )
        if callable(argument):
            name = getattr(argument, "__name__", "")
            label = f"{name}({outcome})" if name.isidentifier() else f"Statistic of {outcome}"
            return cls(label, lambda y: np.array([[_apply_statistic(argument, row)] for row in y]))
        prefix, function = _STATISTICS[argument]
        label = f"{prefix} {outcome}"
        if argument == "mean" and len(levels) == 2:
            label = f"Proportion of {outcome} = {format_label(levels[1])}"
        return cls(label, lambda y: function(y)[:, None])


def _apply_statistic(function: Callable[[Array], Any], outcomes: Array) -> float:
    value = np.asarray(function(outcomes))
    if value.shape or value.dtype.kind not in "biuf":
        raise RequestError(
            f"The function of statistic= returned {value.dtype} of shape {value.shape}; it must "
            "return one number for an array of outcomes."
        )
    return float(value)


def plot_predictive_statistic(
    context: PlotContext, replicates: Replicates, statistic: Statistic
) -> Figure:
    """Plot the observed ``statistic`` in a histogram of the simulated, or by group in intervals."""
    model = replicates.sample.model
    units = gather_rows(model, lambda x: model.family.to_input_scale(x.observed, np.ones(len(x))))

    def compute_values(outcomes: Array, rows: IntArray) -> Array:
        # A count of successes is encoded as a proportion, which does not convert exactly.
        is_count = units[rows] != 1
        return statistic.compute(np.where(is_count, np.rint(outcomes * units[rows]), outcomes))

    observed, simulated = replicates.summarize(compute_values)
    if not np.isfinite(observed).any():
        raise RequestError(
            f"{statistic.label} is undefined in every group of these rows.\nGive another "
            "statistic=, or a by= with larger groups."
        )
    if replicates.sample.by:
        return _plot_group_intervals(context, replicates, statistic, observed, simulated)
    subplots = context.create_subplots(len(statistic.panel_titles))
    notes: list[str | None] = [
        f"The statistic in each of {replicates.count:,} simulated data sets."
    ]
    for ax, title, value, values in zip(
        subplots.axes, statistic.panel_titles, observed[0], simulated[0].T
    ):
        notes.append(_draw_histogram(ax, value, values, statistic.label))
        # Ties count half, so that a discrete statistic of a true model has a mean of 1/2.
        p_value = np.mean(values > value) + np.mean(values == value) / 2
        label_axes(ax, title=title)
        ax.text(
            0.98, 0.98, f"p = {p_value:.2f}", ha="right", va="top", fontsize=9,
            transform=ax.transAxes, gid="p_value",
        )  # fmt: skip
    subplots.set_y_label("Simulated data sets")
    handles = Line2D([], [], color="k", linewidth=1.8), Patch(color=SKY)
    add_predictive_legend(subplots, handles, replicates)
    notes.append("p is the fraction of simulations above the observed value.")
    notes.append(None if replicates.is_prior else "A p near 0 or 1 indicates misfit.")
    return subplots.finalize_figure([*notes, *replicates.notes])


def _should_use_log_scale(observed: Array, simulated: Array) -> bool:
    """Test whether non-negative ``simulated`` values would flatten the ``observed`` ones."""
    typical = np.nanmedian(observed)
    is_non_negative = min(np.nanmin(observed), np.nanmin(simulated)) >= 0
    limit = max(MAX_LINEAR_RATIO * typical, 1.0)
    return bool(is_non_negative and typical > 0 and np.nanmax(simulated) > limit)


def _draw_histogram(ax: Axes, observed: float, simulated: Array, label: str) -> str | None:
    """Draw the histogram, and return a note if its outer bins include extreme values."""
    values = simulated[np.isfinite(simulated)]
    bounds = np.append(np.quantile(values, [0.005, 0.995]) if len(values) else [], observed)
    if _should_use_log_scale(np.array([observed]), bounds):
        bounds = np.maximum(bounds, np.append(values[values > 0], observed).min())
        edges = 10 ** compute_histogram_edges(np.log10(bounds))
        ax.set_xscale("log")
        set_ratio_ticks(ax.xaxis)
        label += " (log scale)"
    else:
        edges = _align_edges(compute_histogram_edges(bounds), np.unique(values))
    counts = np.histogram(np.clip(simulated, edges[0], edges[-1]), edges)[0]
    ax.stairs(counts, edges, fill=True, color=SKY, gid="simulated")
    ax.axvline(observed, color="k", linewidth=1.8, gid="observed")
    ax.set_ylim(0, 1.12 * counts.max(initial=1))
    set_integer_ticks(ax.yaxis)
    label_axes(ax, label)
    has_outliers = np.any((simulated < edges[0]) | (simulated > edges[-1]))
    return "The first and last bins include the tails." if has_outliers else None


def _align_edges(edges: Array, unique_values: Array) -> Array:
    """Give each bin equally many of a discrete statistic's possible values."""
    step = np.diff(unique_values).min(initial=np.inf)
    if not (edges[1] - edges[0]) / 20 < step < np.inf:
        return edges
    width = step * np.ceil((edges[1] - edges[0]) / step)
    return np.arange(edges[0] - step / 2, edges[-1] + width, width)


def _plot_group_intervals(
    context: PlotContext,
    replicates: Replicates,
    statistic: Statistic,
    observed: Array,
    simulated: Array,
) -> Figure:
    """Plot ``observed`` (groups, panels) over the intervals of (groups, simulations, panels)."""
    sample, group_count = replicates.sample, len(observed)
    quantiles = np.quantile(simulated, [0.05, 0.25, 0.5, 0.75, 0.95], axis=1, method="nearest")
    is_labeled, order = group_count <= MAX_LABELED_LEVELS, np.arange(group_count)
    if sample.is_grouping_factor or not is_labeled:
        scores = np.arange(1, observed.shape[1] + 1)
        order = np.lexsort([-simulated.mean(1) @ scores, -quantiles[2] @ scores])
    panel_count = len(statistic.panel_titles)
    height = 1.0 + (max(_INCHES_PER_GROUP * group_count, 1.0) if is_labeled else 3.6)
    width = 2.6 if panel_count > 1 else 6.0 if context.is_interactive else 4.4
    subplots = context.create_subplots(panel_count, panel_size=(width, height), share_y=True)
    is_outside = (observed < quantiles[0]) | (observed > quantiles[-1])
    positions, size = np.arange(group_count) + (not is_labeled), 5.0 if is_labeled else 2.5
    for k, (ax, title) in enumerate(zip(subplots.axes, statistic.panel_titles)):
        low, inner_low, _, inner_high, high = quantiles[:, order, k]
        values, outside = observed[order, k], is_outside[order, k]
        ax.hlines(positions, low, high, color=SKY, linewidth=size / 3.5, gid="interval")
        color = BLUE if is_labeled else "#2B93CE"
        ax.hlines(
            positions, inner_low, inner_high, color, linewidth=size / 1.7, gid="inner interval"
        )
        ax.plot(values, positions, "ko", markersize=0.85 * size, gid="observed")
        ax.plot(values[outside], positions[outside], "D", color=RED, markersize=size, gid="outside")
        is_logarithmic = _configure_axis(ax, values, quantiles[..., k])
        if is_labeled:
            label_rows(ax, [format_plot_text(sample.labels[j], 26, 1) for j in order])
        else:
            label_ranks(ax, group_count)
        label_axes(ax, statistic.label + " (log scale)" * is_logarithmic, title=title)
    subplots.set_y_label(sample.by if is_labeled else f"{sample.by}, ranked by the simulations")
    handles = (
        Line2D([], [], color="k", marker="o", markersize=4, linestyle=""),
        Line2D([], [], color=BLUE, linewidth=3),
    )
    add_predictive_legend(subplots, handles, replicates)
    defined_count = np.count_nonzero(~np.isnan(observed))
    notes = [
        f"50% and 90% intervals of {replicates.count:,} simulated data sets.",
        f"Diamonds are observed values outside them: {is_outside.sum():,} of {defined_count:,}."
        if is_outside.any()
        else None,
        "A blank row's statistic is undefined." if defined_count < observed.size else None,
    ]
    return subplots.finalize_figure([*notes, *replicates.notes])


def _configure_axis(ax: Axes, observed: Array, quantiles: Array) -> bool:
    """Set the scale of the x axis, and return whether it is logarithmic."""
    if not _should_use_log_scale(observed, quantiles):
        ax.locator_params("x", nbins=5, steps=[1, 2, 5, 10])
        return False
    if np.nanmin(observed) > 0 and np.nanmin(quantiles) > 0:
        ax.set_xscale("log")
        set_ratio_ticks(ax.xaxis)
    else:
        threshold = 10 ** np.floor(np.log10(observed[observed > 0].min()))
        ax.set_xscale("symlog", linthresh=threshold, linscale=1.0)
        ax.xaxis.set_major_formatter("{x:g}")
        ax.set_xlim(left=-0.2 * threshold)
    return True
