"""Bars of a discrete outcome's frequencies, and the rootogram."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from glmkit.array_types import Array
from glmkit.errors import RequestError
from glmkit.families import Family
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.labeled_estimates import format_label
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.plots.scatter import gather_rows, subsample_model_rows
from glmkit.plots.style import (
    BLUE,
    REFERENCE_LINE_STYLE,
    label_axes,
    label_categories,
    measure_width,
)

_MAX_BARS = 45
BAR_STYLE: dict[str, Any] = {"facecolor": "#CCCCCC", "edgecolor": "#8C8C8C", "linewidth": 0.5}


def has_discrete_outcome(model: FittedModel) -> bool:
    family = model.family
    return family.has_likelihood and next(
        model.rows.map(lambda b: family.count_outcomes_per_unit(b.observed) is not None)
    )


def gather_outcomes_per_unit(model: FittedModel) -> Array:
    """Return each row's factor from an encoded outcome to a count, successes or a category."""
    count = model.family.count_outcomes_per_unit
    return gather_rows(model, lambda block: apply_weights(count(block.observed), None, len(block)))


def _compute_integer_bin_edges(counts: Array, max_value: float) -> Array:
    """Return bin edges over the integers up to ``max_value``. Zero has its own bin."""
    low = 0 if counts.min() < 0.25 * max_value else counts.min()
    step = np.ceil((max_value - low + 1) / _MAX_BARS)
    edges = np.arange(low + (low == 0), max_value + step + 1, step) - 0.5
    return np.append(-0.5, edges) if low == 0 else edges


def label_bars(ax: Axes, family: Family, edges: Array, is_open: bool) -> None:
    """Label the bars at positions 0, 1, ... with their categories or ranges.

    If ``is_open``, the last bar includes all higher values.
    """
    levels, label = family.outcome.levels, family.outcome.label
    ranges = zip(edges[:-1] + 0.5, edges[1:] - 0.5)
    texts = [f"{low:,.0f}" if low == high else f"{low:,.0f}–{high:,.0f}" for low, high in ranges]
    texts[-1] = f"{edges[-2] + 0.5:,.0f}+" if is_open else texts[-1]
    if levels is not None or len(texts) <= 8:
        label_categories(ax, texts if levels is None else [*map(format_label, levels)])
    else:
        min_step = len(texts) * (max(map(len, texts)) + 2) / min(34, 13 * measure_width(ax))
        positions = range(0, len(texts), next((k for k in (1, 2, 5, 10) if k >= min_step), 20))
        ax.set_xticks(positions, [texts[k] for k in positions])
    label_axes(ax, label)


def prepare_bars(model: FittedModel) -> tuple[Array, Array, Array, str | None]:
    """Return the integer outcomes, their weights, the bin edges and a note on the last bin."""
    family = model.family
    y = gather_rows(model, lambda block: block.observed.y)
    counts = np.rint(y * gather_outcomes_per_unit(model))
    weights = gather_rows(model, lambda block: block.observed.frequency)
    if family.outcome.levels is not None:
        return counts, weights, np.arange(-0.5, len(family.outcome.levels), dtype=float), None
    max_value = min(counts.max(), np.ceil(1.3 * np.quantile(counts, 0.99)) + 1)
    edges = _compute_integer_bin_edges(counts, max(max_value, 1))
    is_binary = family.is_trial_based and counts.max() <= 1
    return counts, weights, edges, None if is_binary else "The last bar includes all higher values."


def count_by_bin(values: Array, weights: Array, edges: Array) -> Array:
    bins = np.searchsorted(edges[1:-1], values, "right")
    return np.bincount(bins, weights, len(edges) - 1).astype(float)


def draw_rootogram(ax: Axes, model: FittedModel) -> list[str | None]:
    """Draw a hanging rootogram of observed and expected counts (Kleiber and Zeileis, 2016)."""
    family = model.family
    if not family.has_likelihood:
        raise family.build_unsupported_error("expected frequencies, and no rootogram")
    if not has_discrete_outcome(model):
        raise RequestError(
            f"A rootogram counts each value of the outcome, but the {family.name} family is "
            'continuous.\nUse plot("qq") or plot("predictive").'
        )
    subsampled, sample_note = subsample_model_rows(model, 50_000)
    counts, weights, edges, last_note = prepare_bars(subsampled)
    layout, point = model.specification.parameter_layout, subsampled.parameters
    dispersion = subsampled.dispersion

    def sum_cdf_at_edges(block: ModelBlock) -> Array:
        rows = block.observed
        parameters = layout.compute_row_parameters(block.designs, block.offsets, point)
        steps = family.count_outcomes_per_unit(rows)
        frequencies = apply_weights(1.0, rows.frequency, len(block))
        max_outcome = 1.0 if family.is_trial_based else np.inf
        thresholds = (
            np.minimum(np.full(len(block), edge - 0.5) / steps, max_outcome) for edge in edges[1:-1]
        )
        return np.array(
            [
                frequencies @ family.cdf(replace(rows, y=y), parameters, dispersion)[1]
                for y in thresholds
            ]
        )

    cumulative_counts = subsampled.rows.sum(sum_cdf_at_edges)
    expected = np.maximum(np.diff([0, *cumulative_counts, weights.sum()]), 0)
    observed, positions = count_by_bin(counts, weights, edges), np.arange(len(expected))
    tops, heights = np.sqrt(expected), np.sqrt(observed)
    ax.use_sticky_edges = False
    bars = ax.bar(positions, heights, 0.85, tops - heights, **BAR_STYLE)
    line = ax.plot(positions, tops, "o-", color=BLUE, markersize=3.5, linewidth=1.2, gid="expected")
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    ax.legend([bars, *line], ["Observed", "Expected"], fontsize=8, frameon=False)
    ax.yaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
    label_axes(ax, y="√frequency")
    zeros_note = None
    if family.outcome.levels is None and edges[0] < 0:
        zeros_note = f"Zeros: {observed[0]:,.0f} observed, {expected[0]:,.1f} expected."
    legend_note = "A bar that extends below zero has more rows than the model expects."
    label_bars(ax, family, edges, is_open=last_note is not None)
    return [legend_note, zeros_note, last_note, sample_note]
