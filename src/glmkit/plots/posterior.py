"""Trace plots and pair plots of posterior draws."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from glmkit.array_types import Array
from glmkit.errors import RequestError, validate_choice
from glmkit.inference.posterior import Posterior
from glmkit.plots.context import PlotContext
from glmkit.plots.scatter import draw_scatter
from glmkit.plots.style import (
    BLUE,
    RED,
    build_series_styles,
    compute_histogram_edges,
    format_plot_text,
    label_axes,
)


def _select_parameters(
    draws: Mapping[str, Array], terms: Sequence[str], max_count: int, coefficient_count: int
) -> tuple[dict[str, Array], str | None]:
    """Return the draws of the parameters to plot, and a note if some are omitted.

    The first ``coefficient_count`` of ``draws`` are coefficients. However many there are, up to
    half of ``max_count`` is reserved for the other parameters, which usually mix more slowly.
    """
    names = list(draws)
    other_count = min(len(names) - coefficient_count, (max_count + 1) // 2)
    del names[max_count - other_count : coefficient_count]
    note = f"These are {max_count} of the {len(draws):,} parameters; terms= selects others."
    for name in terms:
        validate_choice("terms", name, draws)
    selected = {name: draws[name] for name in terms or names[:max_count]}
    return selected, None if terms or len(draws) <= max_count else note


def plot_traces(
    context: PlotContext,
    draws: Mapping[str, Array],
    posterior: Posterior,
    terms: Sequence[str],
    coefficient_count: int,
) -> Figure:
    """Plot each chain of each parameter. ``draws`` has arrays of shape (chains, draws)."""
    selected, note = _select_parameters(draws, terms, 12, coefficient_count)
    size = (4.2, 1.9) if context.is_interactive else (2.6, 1.6)
    subplots = context.create_subplots(
        len(selected), column_count=min(len(selected), 2), panel_size=size, share_x=True
    )
    styles, handles = build_series_styles(posterior.chain_count), []
    diverging = np.flatnonzero(np.any(posterior.traces.get("diverging", [[]]), 0)) + 1
    for k, (ax, (name, chains)) in enumerate(zip(subplots.axes, selected.items())):
        draw_numbers = np.arange(1, chains.shape[1] + 1)
        handles = [
            ax.plot(
                draw_numbers, chain, color=style.color, linewidth=0.5, alpha=0.7, rasterized=True
            )[0]
            for chain, style in zip(chains, styles)
        ]
        if len(diverging):
            heights, transform = 0 * diverging + 0.02, ax.get_xaxis_transform()
            ax.plot(diverging, heights, "|", color=RED, transform=transform, gid="diverging")
        ax.margins(x=0)
        label_axes(ax, x="Draw" if k >= len(selected) - 2 else "", title=name)
    subplots.add_legend(handles, [str(k + 1) for k in range(len(handles))], "Chain")
    for legend in subplots.figure.legends if subplots.is_new_figure else ():
        for line in legend.get_lines():
            line.set(linewidth=2, alpha=1)
    return subplots.finalize_figure(
        [note, "Ticks mark divergent transitions." if len(diverging) else None]
    )


def plot_pairs(
    context: PlotContext,
    draws: Mapping[str, Array],
    posterior: Posterior,
    terms: Sequence[str],
    coefficient_count: int,
) -> Figure:
    """Plot the scatter matrix of 2 to 6 parameters, with the divergent transitions."""
    selected, note = _select_parameters(draws, terms, 5, coefficient_count)
    if not 2 <= (count := len(selected)) <= 6:
        raise RequestError(f"A plot of pairs needs 2 to 6 parameters, not {count}. Give terms=.")
    side_length = max(1.7, 5 / count)
    subplots = context.create_subplots(
        count**2, column_count=count, panel_size=(side_length, side_length)
    )
    names, values = list(selected), [chains.ravel() for chains in selected.values()]
    diverging = np.flatnonzero(posterior.traces.get("diverging", []))
    thinning = slice(None, None, -(-len(values[0]) // 4_000))
    for k, ax in enumerate(subplots.axes):
        row, column = divmod(k, count)
        x, y = values[column], values[row]
        if row < column:
            correlation = np.corrcoef(x, y)[0, 1] if np.ptp(x) and np.ptp(y) else np.nan
            text = f"r = {correlation:z.2f}".replace("-", "−")
            ax.text(0.5, 0.5, text, ha="center", va="center", transform=ax.transAxes)
            ax.set_axis_off()
            continue
        if row == column:
            ax.stairs(
                *np.histogram(x, compute_histogram_edges(x)), fill=True, color=BLUE, alpha=0.7
            )
            ax.set_yticks([])
            ax.spines["left"].set_visible(False)
        else:
            draw_scatter(ax, x[thinning], y[thinning], BLUE)
            ax.plot(x[diverging], y[diverging], "x", color=RED, markersize=4, gid="diverging")
            ax.locator_params("y", nbins=3)
        ax.set_xlim(x.min() - np.ptp(x) / 20 - 1e-300, x.max() + np.ptp(x) / 20 + 1e-300)
        ax.locator_params("x", nbins=3)
        ax.tick_params(labelbottom=row == count - 1, labelleft=column == 0, labelsize=8)
        ax.set_xlabel(format_plot_text(names[column], 18) if row == count - 1 else "")
        ax.set_ylabel(format_plot_text(names[row], 18) if column == 0 else "")
    return subplots.finalize_figure(
        [note, "Crosses mark divergent transitions." if len(diverging) else None]
    )
