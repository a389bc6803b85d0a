"""Plots of the results of model checks and validation."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from glmkit.array_types import AnyArray
from glmkit.checks.check_result import CheckResult
from glmkit.checks.metrics import ScoredRows
from glmkit.errors import RequestError, format_list
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.labeled_estimates import format_label
from glmkit.inference.uncertainty import Uncertainty
from glmkit.plots.calibration import (
    draw_binned_residuals,
    draw_calibration,
    draw_fitted_calibration,
)
from glmkit.plots.context import PanelDrawer, PlotContext
from glmkit.plots.distribution import draw_rootogram, has_discrete_outcome
from glmkit.plots.residuals import ResidualPanels
from glmkit.plots.scatter import describe_thinning, draw_scatter, select_drawn_rows
from glmkit.plots.style import BLUE, REFERENCE_LINE_STYLE, format_plot_text, label_axes
from glmkit.report.number_formats import format_number


def build_check_panels(
    model: FittedModel, uncertainty: Uncertainty, problems: Sequence[CheckResult]
) -> list[tuple[str, PanelDrawer]]:
    """Return the titles and drawers of four diagnostic panels that suit the model."""
    residuals, family = ResidualPanels(model, uncertainty=uncertainty), model.family
    third_panel: tuple[str, PanelDrawer] = "Scale and location", residuals.draw_scale_location
    if family.is_categorical or family.is_trial_based:
        third_panel = (
            "Calibration",
            residuals.bind_model(lambda ax, m: draw_fitted_calibration(ax, m, uncertainty, None)),
        )
    elif has_discrete_outcome(model):
        third_panel = "Rootogram", residuals.bind_model(draw_rootogram)
    curved_terms = [problem.term for problem in problems if problem.check == "curvature"]
    x = next((term for term in curved_terms if term in model.specification.column_types), None)
    draw_binned = residuals.bind_model(lambda ax, m: draw_binned_residuals(ax, m, uncertainty, x))
    return [
        ("Binned residuals", draw_binned),
        ("Normal Q-Q", residuals.draw_normal_quantiles),
        third_panel,
        ("Influence", residuals.draw_leverage),
    ]


def plot_checks(
    context: PlotContext,
    model: FittedModel,
    uncertainty: Uncertainty,
    problems: Sequence[CheckResult],
) -> Figure:
    caption = f"Problems: {format_list(dict.fromkeys(problem.check for problem in problems), 12)}."
    panels = build_check_panels(model, uncertainty, problems)
    return context.draw_panels(panels, caption if problems else "The checks found no problem.")


def _draw_bars(
    ax: Axes,
    names: Sequence[str],
    values: Sequence[float],
    unit: str,
    reference_value: float | None,
) -> list[str | None]:
    """Draw a labeled bar for each value. As a `PanelDrawer`, it returns an empty list of notes."""
    lengths = np.nan_to_num(values)
    bars = ax.barh(range(len(names)), lengths, 0.5, color=BLUE)
    texts = ["no estimate" if np.isnan(value) else format_number(value, 3) for value in values]
    ax.bar_label(bars, texts, padding=3, fontsize=9)
    ax.set_yticks(range(len(names)), [format_plot_text(name, 34, 1) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.set_xlim(min(0, lengths.min()), max(1, 1.25 * max(lengths.max(), reference_value or 0)))
    if reference_value is not None:
        ax.axvline(reference_value, **REFERENCE_LINE_STYLE)
    label_axes(ax, unit)
    return []


def plot_variance_inflation(context: PlotContext, table: Mapping[str, AnyArray]) -> Figure:
    """Plot the ratio of each term's standard errors to those without collinearity."""
    labels = [table[name] for name in ("part", "outcome", "term") if name in table]
    names = [": ".join(map(format_label, row_labels)) for row_labels in zip(*labels)]
    ratios, unit = list(table["se_ratio"]), "Inflation of the standard error"
    note = (
        "For a term with one coefficient, this is the square root of its VIF; 1 is no collinearity."
    )
    size = 6.0, 1.1 + 0.24 * len(names)
    return context.draw_panels(
        [("", lambda ax: _draw_bars(ax, names, ratios, unit, 1.0))], note, size
    )


def plot_goodness(context: PlotContext, values: Mapping[str, float]) -> Figure:
    """Plot the fractions explained, and the dispersion estimates against 1."""

    def build_drawer(
        suffixes: tuple[str, ...], unit: str, reference_value: float | None
    ) -> PanelDrawer | None:
        selected = {k: v for k, v in values.items() if k.endswith(suffixes) and np.isfinite(v)}

        def draw(ax: Axes) -> list[str | None]:
            names = [k.replace("r_squared", "R²").replace("_", " ") for k in selected]
            names = [name[0].upper() + name[1:].replace("cfadden", "cFadden") for name in names]
            return _draw_bars(ax, names, list(selected.values()), unit, reference_value)

        return draw if selected else None

    panels = [build_drawer(("r_squared", "explained"), "Fraction explained", None)]
    # A dispersion is expected to be 1 only in the families that have this test.
    if "pearson_p_value" in values:
        panels.append(build_drawer(("dispersion",), "Dispersion", 1.0))
    if not any(panels):
        raise RequestError('This fit has no measure to draw. Use fit.plot("calibration").')
    return context.draw_panels([("", drawer) for drawer in panels if drawer], panel_size=(4.2, 2.4))


def plot_validation(
    context: PlotContext, table: Mapping[str, AnyArray], scored: ScoredRows | None, outcome: str
) -> Figure:
    """Plot the calibration of the held-out rows, over the ``scored`` rows if there are any."""

    def draw(ax: Axes) -> list[str | None]:
        notes: list[str | None] = []
        if scored is not None and scored.predicted.ndim == 1:
            rates = scored.to_rates()
            rows = select_drawn_rows(rates.predicted, rates.y)
            draw_scatter(ax, rates.predicted[rows], rates.y[rows], "#999999")
            notes = ["Gray points are single rows.", describe_thinning(len(scored.y))]
        return ["Held-out rows.", *draw_calibration(ax, table, outcome), *notes]

    return context.draw_panels([("", draw)], panel_size=(4.8, 4.4))
