"""Predictive checks of the outcome's distribution: bars with intervals, or overlaid densities."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import ndimage

from glmkit.array_types import Array, IntArray
from glmkit.plots.context import PlotContext, SubplotGrid
from glmkit.plots.distribution import (
    BAR_STYLE,
    count_by_bin,
    gather_outcomes_per_unit,
    has_discrete_outcome,
    label_bars,
    prepare_bars,
)
from glmkit.plots.replicates import Replicates
from glmkit.plots.style import (
    BLUE,
    SKY,
    compute_histogram_edges,
    label_axes,
    set_integer_ticks,
    set_ratio_ticks,
)

MAX_GROUP_PANELS = 12
_GRID_SIZE = 256
# An axis is logarithmic if it would otherwise extend to this multiple of the observed median.
MAX_LINEAR_RATIO = 40.0
# Bars are decades if simulations extend to this multiple of the observed bars' range.
_MAX_BAR_RANGE_RATIO = 5.0
_MAX_DECADE = 5
_MIN_REPORTED_FRACTION = 0.01


def plot_predictive_distributions(context: PlotContext, replicates: Replicates) -> Figure:
    """Plot the observed distribution among the simulated ones, in a panel for each group."""
    sample = replicates.sample
    subplots = context.create_subplots(
        len(sample.labels), panel_size=(2.7, 2.1) if len(sample.labels) > 4 else None
    )
    draw = _draw_bars if has_discrete_outcome(sample.model) else _draw_densities
    notes = draw(subplots, replicates)
    for k, (ax, rows) in enumerate(zip(subplots.axes, sample.group_rows)):
        if sample.by:
            # Non-breaking spaces keep the row count on one line.
            label_axes(ax, title=f"{sample.titles[k]} (n\xa0=\xa0{len(rows):,})")
        if subplots.is_new_figure and k < len(subplots.axes) - subplots.column_count:
            ax.set_xlabel("")
    return subplots.finalize_figure([*notes, *replicates.notes])


def add_predictive_legend(
    subplots: SubplotGrid, handles: Sequence[Artist], replicates: Replicates
) -> None:
    """Add the legend of the observed and the simulated values, whose ``handles`` are in order."""
    subplots.add_legend(handles, ["Observed", replicates.name])


def _draw_bars(subplots: SubplotGrid, replicates: Replicates) -> list[str | None]:
    model = replicates.sample.model
    _, weights, edges, last_note = prepare_bars(model)
    steps = gather_outcomes_per_unit(model)
    simulated_limit = np.quantile(replicates.first_batch * steps, 0.9, method="lower")
    if last_note is not None and simulated_limit > _MAX_BAR_RANGE_RATIO * edges[-1]:
        decade_count = np.ceil(np.log10(min(simulated_limit + 1, 10**_MAX_DECADE)))
        edges = np.append(0, 10 ** np.arange(decade_count + 1)) - 0.5

    def count_outcomes(outcomes: Array, rows: IntArray) -> Array:
        return np.array([count_by_bin(y, weights[rows], edges) for y in outcomes * steps[rows]])

    positions = np.arange(len(edges) - 1.0)
    marker_size = 3.5 if len(subplots.axes) == 1 or len(positions) <= 12 else 2.0
    for ax, observed, simulated in zip(subplots.axes, *replicates.summarize(count_outcomes)):
        low, median, high = np.quantile(simulated, [0.05, 0.5, 0.95], axis=0)
        ax.bar(positions, observed, 0.85, **BAR_STYLE)
        ax.vlines(positions, low, high, color=BLUE, linewidth=0.4 * marker_size, gid="interval")
        ax.plot(positions, median, "o", color=BLUE, markersize=marker_size, gid="simulated")
        label_bars(ax, model.family, edges, is_open=last_note is not None)
        ax.set_ylim(bottom=0)
        set_integer_ticks(ax.yaxis)
    subplots.set_y_label("Frequency")
    handles = Patch(**BAR_STYLE), Line2D([], [], color=BLUE, marker="o", markersize=3.5)
    add_predictive_legend(subplots, handles, replicates)
    return [f"Medians and 90% intervals of {replicates.count:,} simulated data sets.", last_note]


@dataclass(frozen=True, eq=False)
class _DensityGrid:
    """Equal bins of the outcome, or of its logarithm if ``is_logarithmic``.

    With ``has_zeros``, the family has a point mass at 0, which is not part of a density.
    """

    edges: Array
    is_logarithmic: bool
    has_zeros: bool

    @classmethod
    def from_replicates(cls, replicates: Replicates) -> _DensityGrid:
        """Cover the observed outcomes and most of the simulated ones, within the support."""
        support = replicates.sample.model.family.support
        y, simulated = replicates.sample.y, replicates.first_batch
        has_zeros = support.low == 0 and support.closed and support.high == np.inf
        if has_zeros and y.any():
            y, simulated = y[y > 0], np.where(simulated > 0, simulated, np.nan)
        simulated = simulated[np.isfinite(simulated).any(1)]
        bounds = np.quantile(y, [0.002, 0.998])
        if len(simulated):
            # A few data sets from a weak prior can be orders of magnitude wider than the rest.
            lows, highs = np.nanquantile(simulated, [0.005, 0.995], axis=1, method="nearest")
            bounds = np.r_[bounds, np.quantile(lows, 0.2), np.quantile(highs, 0.8)]
            bounds = bounds[np.isfinite(bounds)]
        is_unbounded = support.bounds == (0, np.inf) and y.min() > 0
        if is_unbounded and bounds.max() > MAX_LINEAR_RATIO * np.median(y):
            low, high = np.log10(np.maximum([bounds.min(), bounds.max()], 1e-4 * y.min()))
            margin = 0.05 * (high - low)
            return cls(np.linspace(low - margin, high + margin, _GRID_SIZE + 1), True, has_zeros)
        low, high = compute_histogram_edges(bounds)[[0, -1]]
        low, high = np.clip([low - 0.1 * (high - low), high + 0.1 * (high - low)], *support.bounds)
        return cls(np.linspace(low, high, _GRID_SIZE + 1), False, has_zeros)

    def estimate_density(self, y: Array, weights: Array) -> Array:
        """Return a Gaussian kernel density, then the fractions of zeros and of values beyond it.

        The bandwidth is Silverman's (1986, equation 3.31). The kernel is reflected at the ends.
        """
        weights, is_zero = weights / weights.sum(), (y == 0) & self.has_zeros
        zero_fraction, y, weights = weights[is_zero].sum(), y[~is_zero], weights[~is_zero]
        width = self.edges[1] - self.edges[0]
        positions = ((np.log10(y) if self.is_logarithmic else y) - self.edges[0]) / width
        is_inside = (positions >= 0) & (positions <= _GRID_SIZE)
        bins = np.minimum(positions[is_inside].astype(np.intp), _GRID_SIZE - 1)
        masses, bandwidth = np.bincount(bins, weights[is_inside], _GRID_SIZE).astype(float), 0.0
        if len(bins):
            quartiles = np.searchsorted(masses.cumsum() / masses.sum(), [0.25, 0.75])
            deviation = min(bins.std(), np.ptp(quartiles) / 1.34 or np.inf)
            bandwidth = 0.9 * deviation * len(bins) ** -0.2
        density = ndimage.gaussian_filter1d(masses, max(bandwidth, 1.5), mode="reflect") / width
        return np.append(density, [zero_fraction, weights[~is_inside].sum()])


def _draw_densities(subplots: SubplotGrid, replicates: Replicates) -> list[str | None]:
    sample, grid = replicates.sample, _DensityGrid.from_replicates(replicates)

    def estimate_densities(outcomes: Array, rows: IntArray) -> Array:
        return np.array([grid.estimate_density(y, sample.weights[rows]) for y in outcomes])

    observed, simulated = replicates.summarize(estimate_densities)
    centers, limits = (grid.edges[1:] + grid.edges[:-1]) / 2, grid.edges[[0, -1]]
    if grid.is_logarithmic:
        centers, limits = 10**centers, 10**limits
    opacity = float(np.clip(3.5 / np.sqrt(replicates.count), 0.1, 0.8))
    for ax, curve, curves in zip(subplots.axes, observed[:, :-2], simulated[..., :-2]):
        ax.plot(centers, curves.T, color=SKY, linewidth=0.5, alpha=opacity, gid="simulated")
        ax.plot(centers, curve, "k", linewidth=1.8 if len(observed) == 1 else 1.3, gid="observed")
        if grid.is_logarithmic:
            ax.set_xscale("log")
            set_ratio_ticks(ax.xaxis)
        elif len(observed) > 1:
            ax.locator_params("x", nbins=4)
        ax.set_xlim(*limits)
        ax.set_ylim(0, 1.08 * max(curve.max(), np.quantile(curves.max(1), 0.9)) or 1.0)
        ax.locator_params("y", nbins=4)
        label_axes(ax, sample.model.family.outcome.label + " (log scale)" * grid.is_logarithmic)
    for ax, fraction, fractions in zip(subplots.axes, observed[:, -2], simulated[..., -2]):
        if grid.has_zeros:
            _annotate_zeros(ax, fraction, fractions)
    subplots.set_y_label("Density per decade" if grid.is_logarithmic else "Density")
    handles = Line2D([], [], color="k", linewidth=1.8), Line2D([], [], color=SKY)
    add_predictive_legend(subplots, handles, replicates)
    outside_fraction = np.average(simulated[..., -1].mean(1), weights=np.bincount(sample.codes))
    return [
        f"Kernel densities of the data and of {replicates.count:,} simulated data sets.",
        "Zeros are not in the curves; their simulated range is a 90% interval." * grid.has_zeros,
        f"{outside_fraction:.0%} of the simulated values are beyond the axis."
        if outside_fraction > _MIN_REPORTED_FRACTION
        else None,
    ]


def _annotate_zeros(ax: Axes, observed_fraction: float, simulated_fractions: Array) -> None:
    low, high = np.quantile(simulated_fractions, [0.05, 0.95])
    text = f"Zeros: {observed_fraction:.0%} observed,\n{low:.0%} to {high:.0%} simulated"
    ax.text(0.98, 0.98, text, ha="right", va="top", fontsize=8, transform=ax.transAxes, gid="zeros")
