"""Residual and influence plots: R's six diagnostics, and the Q-Q plot of quantile residuals."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from glmkit.array_types import AnyArray, Array
from glmkit.checks import residuals
from glmkit.checks.influence import compute_influence
from glmkit.checks.posterior_models import (
    build_central_model,
    require_fit_to_data,
    select_joint_draw,
)
from glmkit.checks.simulation import generate_entropy
from glmkit.data.columns import Factor, to_factor
from glmkit.errors import RequestError, format_suggestion, validate_choice
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.labeled_estimates import format_label
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import Uncertainty
from glmkit.model.specification import ColumnType
from glmkit.plots.context import PanelDrawer, PlotContext
from glmkit.plots.scatter import (
    add_jitter,
    describe_thinning,
    draw_scatter,
    draw_trend,
    gather_rows,
    select_drawn_rows,
    subsample_model_rows,
)
from glmkit.plots.style import (
    BLUE,
    LIGHT_GRAY,
    REFERENCE_LINE_STYLE,
    format_plot_text,
    label_axes,
    label_categories,
)

_LABELED_ROW_COUNT = 3
_MAX_QUANTILE_POINTS = 1_500
_ROW_LABEL_NOTE = "Numbers are rows of the data, counted from 1."
_MODES_NOTE = "Influence and each row's Pearson or deviance residual use the random effects' modes."
_DRAW_NOTE = (
    "Quantile residuals and binned values use one draw of the random effects, given the data."
)
_POSTERIOR_NOTE = (
    "Residuals and fitted values are posterior medians. Standardized residuals and influence are "
    "at the posterior means."
)
_MEAN_NOTE = "Predictions are at the posterior means of the parameters."
_JOINT_DRAW_NOTE = (
    "Quantile residuals and binned values use one posterior draw of the parameters and the effects."
)


class ResidualPanels:
    """The residuals of a model, with a method that draws each panel and returns its notes.

    ``uncertainty`` is None for a single-level model that is evaluated at its own parameters.
    """

    def __init__(
        self, model: FittedModel, seed: int | None = 0, *, uncertainty: Uncertainty | None
    ) -> None:
        require_fit_to_data(uncertainty, "A diagnostic plot")
        self.model, self.uncertainty, self.entropy = model, uncertainty, generate_entropy(seed)
        # The note on the parameters and the effects at which the residuals are computed.
        self.effects_note = None if model.mixed is None else _MODES_NOTE
        if isinstance(uncertainty, Posterior):
            self.effects_note = _POSTERIOR_NOTE

    def _replace_model(
        self, model: FittedModel, uncertainty: Uncertainty | None, effects_note: str | None
    ) -> ResidualPanels:
        panels = ResidualPanels(model, uncertainty=uncertainty)
        panels.entropy, panels.effects_note = self.entropy, effects_note
        return panels

    @cached_property
    def _central_model(self) -> FittedModel:
        return build_central_model(self.model, self.uncertainty)

    @cached_property
    def _at_drawn_effects(self) -> ResidualPanels:
        """The panels of the single-level model that has one draw of any random effects as offsets.

        At the modes or the means of the effects, shrinkage would appear as misfit in a true model.
        """
        if self.model.mixed is None:
            return self
        model = select_joint_draw(self.model, self.uncertainty, self.entropy).conditional_model
        note = _JOINT_DRAW_NOTE if isinstance(self.uncertainty, Posterior) else _DRAW_NOTE
        return self._replace_model(model, None, note)

    def bind_model(self, draw: Callable[[Axes, FittedModel], list[str | None]]) -> PanelDrawer:
        """Return a drawer that passes a single-level model to ``draw``, which checks its rows."""

        def draw_panel(ax: Axes) -> list[str | None]:
            source = self._at_drawn_effects
            note = _MEAN_NOTE if isinstance(source.uncertainty, Posterior) else source.effects_note
            return [*draw(ax, source._central_model), note]

        return draw_panel

    @cached_property
    def _influence(self) -> dict[str, Array]:
        return compute_influence(self._central_model, False)

    @cached_property
    def _row_numbers(self) -> AnyArray:
        return gather_rows(self.model, lambda block: block.frame.to_index_array() + 1)

    @cached_property
    def _weights(self) -> Array:
        return gather_rows(self.model, lambda block: block.observed.frequency)

    @cached_property
    def _linear_predictor(self) -> tuple[Array, str]:
        """Each row's first linear predictor, and the axis label."""
        family = self.model.family
        values = residuals.evaluate_rows(
            self.model, lambda _, rows, parameters: parameters[0] + 0 * rows.y, self.uncertainty
        )
        if (label := family.predictors[0].label) is not None:
            return values, f"Linear predictor ({format_label(label)})"
        return values, "Fitted value" if family.link.name == "identity" else "Linear predictor"

    @property
    def _standardized_residuals(self) -> tuple[Array, str]:
        """Each row's standardized residual, Pearson's if the family has it, and the axis label."""
        if "std_pearson" in self._influence:
            return self._influence["std_pearson"], "Std. Pearson residual"
        return self._influence["std_residual"], "Std. deviance residual"

    def _compute_residuals(self, kind: str) -> tuple[Array, str]:
        """Return each row's residual of this ``kind``, and the axis label."""
        validate_choice(
            "residuals", kind, [*residuals.RESIDUAL_FUNCTIONS, "standardized", "quantile"]
        )
        if kind == "standardized":
            return self._influence["std_residual"], "Std. deviance residual"
        if kind == "quantile":
            values = residuals.compute_quantile_residuals(
                self.model, self.uncertainty, self.entropy
            )
        else:
            values = residuals.evaluate_rows(
                self.model, residuals.RESIDUAL_FUNCTIONS[kind], self.uncertainty
            )
        if values.ndim > 1:
            raise RequestError(
                f"A row of a categorical outcome has a {kind} residual for each category.\n"
                'Use residuals="quantile" or "deviance".'
            )
        return values, f"{kind.capitalize()} residual"

    def _draw_scatter(self, ax: Axes, x: Array, y: Array, extremity: Array) -> list[str | None]:
        drawn_rows = select_drawn_rows(x, y)
        draw_scatter(ax, x[drawn_rows], y[drawn_rows])
        _label_extreme_rows(ax, self._row_numbers, x, y, extremity)
        non_finite_count = len(x) - int((np.isfinite(x) & np.isfinite(y)).sum())
        note = f"Rows with no finite value ({non_finite_count:,}) are excluded."
        notes = [self.effects_note, _ROW_LABEL_NOTE, describe_thinning(len(x))]
        return [*notes, note if non_finite_count else None]

    def draw_residuals(
        self, ax: Axes, x: str | None = None, kind: str | None = None
    ) -> list[str | None]:
        """Draw the residuals against the linear predictor or the column ``x``."""
        kind = kind or ("quantile" if self.model.family.is_categorical else "pearson")
        if kind == "quantile" and self.model.mixed is not None:
            return self._at_drawn_effects.draw_residuals(ax, x, kind)
        y, y_label = self._compute_residuals(kind)
        positions, x_label = (
            self._linear_predictor if x is None else (compute_axis_positions(self.model, x, ax), x)
        )
        is_factor = x is not None and is_categorical(self.model, x)
        ax.axhline(0, **REFERENCE_LINE_STYLE)
        notes = self._draw_scatter(ax, add_jitter(positions, 0.2 * is_factor), y, np.abs(y))
        if not is_factor:
            draw_trend(ax, positions, y, self._weights)
        label_axes(ax, x_label, y_label)
        notes.append(None if is_factor else "The solid line is a local average.")
        if x is None and self.model.mixed is not None:
            notes.append("In small groups, shrinkage tilts it upward even in a true model.")
        return notes

    def draw_normal_quantiles(self, ax: Axes, kind: str | None = None) -> list[str | None]:
        """Draw the normal Q-Q plot of the residuals."""
        kind = kind or ("quantile" if self.model.family.has_likelihood else "standardized")
        source, sample_note = self._at_drawn_effects if kind == "quantile" else self, None
        if kind == "quantile" and self.model.specification.weight_columns.frequency:
            # Each observation of a row with a frequency weight has its own quantile residual.
            subsampled, sample_note = subsample_model_rows(source.model, 100_000)
            source = self._replace_model(subsampled, source.uncertainty, source.effects_note)
        values, y_label = source._compute_residuals(kind)
        notes = draw_quantile_points(
            ax,
            values,
            source._row_numbers,
            has_band=kind == "quantile",
            is_standardized=kind in ("quantile", "standardized"),
        )
        label_axes(ax, y=y_label)
        return [source.effects_note, sample_note, *notes, _ROW_LABEL_NOTE]

    def draw_scale_location(self, ax: Axes) -> list[str | None]:
        (x, label), (values, y_label) = self._linear_predictor, self._standardized_residuals
        y = np.sqrt(np.abs(values))
        notes = self._draw_scatter(ax, x, y, y)
        draw_trend(ax, x, y, self._weights)
        ax.set_ylim(bottom=0)
        label_axes(ax, label, f"√|{y_label}|")
        return notes

    def draw_cooks_distances(self, ax: Axes) -> list[str | None]:
        return draw_distances_by_row(ax, self._row_numbers, self._influence["cooks_distance"])

    def draw_leverage(self, ax: Axes) -> list[str | None]:
        x, (y, y_label) = self._influence["leverage"], self._standardized_residuals
        ax.axhline(0, **REFERENCE_LINE_STYLE)
        ax.update_datalim([(0, 0)])
        notes = self._draw_scatter(ax, x, y, self._influence["cooks_distance"])
        ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
        ax.locator_params("x", nbins=4)
        # Cook's distance is a function of these two axes only with one linear predictor.
        family = self.model.family
        if len(family.predictors) == 1 and not family.scalars and self.model.mixed is None:
            grid = np.linspace(0, min(ax.get_xlim()[1], 1), 101)[1:]
            for distance in (0.5, 1):
                line = np.sqrt(distance * len(self.model.solution.point) * (1 - grid) / grid)
                if line[-1] < np.abs(ax.get_ylim()).max():
                    ax.plot(grid, line, grid, -line, color=LIGHT_GRAY, linestyle=":", gid="contour")
                    notes.append("Dotted curves mark Cook's distances of 0.5 and 1.")
        label_axes(ax, "Leverage", y_label)
        return notes

    def draw_cooks_by_leverage(self, ax: Axes) -> list[str | None]:
        leverage, y = self._influence["leverage"], self._influence["cooks_distance"]
        complement = 1 - leverage / len(self.model.family.predictors)
        ax.update_datalim([(0, 0)])
        notes = self._draw_scatter(
            ax, leverage / np.where(complement > 0, complement, np.nan), y, y
        )
        ax.set(xlim=(0, None), ylim=(0, None))
        ax.locator_params("x", nbins=4)
        label_axes(ax, "Leverage / (1 − leverage)", "Cook's distance")
        return notes


def draw_quantile_points(
    ax: Axes, values: Array, labels: AnyArray, *, has_band: bool, is_standardized: bool
) -> list[str]:
    """Draw ``values`` against normal quantiles, and the ``labels`` of the most extreme ones.

    The line is the identity if ``is_standardized``, and otherwise passes through the quartiles.
    ``has_band`` adds the pointwise 95% band of independent standard normal values.
    """
    order, notes = np.argsort(values), []
    order = order[np.isfinite(values[order])]
    count = len(order)
    offset = 0.375 if count <= 10 else 0.5
    expected = np.full(len(values), np.nan)
    expected[order] = special.ndtri((np.arange(1, count + 1) - offset) / (count + 1 - 2 * offset))
    ranks = np.arange(count)
    if count > _MAX_QUANTILE_POINTS:
        # Points that are evenly spaced on the axis include every row of the tails.
        low, high = expected[order[[0, -1]]]
        ranks = np.unique(
            np.searchsorted(expected[order], np.linspace(low, high, _MAX_QUANTILE_POINTS))
        )
    x, y = expected[order[ranks]], values[order[ranks]]
    if has_band:
        shapes = ranks + 1.0, count - ranks
        low, high = (special.ndtri(special.betaincinv(*shapes, p)) for p in (0.025, 0.975))
        ax.fill_between(x, low, high, color=BLUE, alpha=0.18, linewidth=0, gid="band")
        notes.append(
            "In a true model, each point of the Q-Q plot is in its band about 95% of the time."
        )
    line_x = np.concatenate([x[:1], x[-1:]])
    if is_standardized or not count:
        line_y = line_x
    else:
        low, high = np.quantile(values[order], [0.25, 0.75])
        line_y = (low + high) / 2 + line_x * (high - low) / 1.349
    ax.plot(line_x, line_y, **REFERENCE_LINE_STYLE)
    draw_scatter(ax, x, y, panel_point_count=min(len(x), 300))
    _label_extreme_rows(ax, labels, expected, values, np.abs(values))
    label_axes(ax, "Normal quantile")
    return notes


def draw_distances_by_row(ax: Axes, rows: AnyArray, distances: Array) -> list[str | None]:
    x, y = rows.astype(float), distances
    drawn = select_drawn_rows(x, y)
    ax.vlines(x[drawn], 0, y[drawn], color=BLUE, linewidth=0.8, gid="data", rasterized=len(x) > 300)
    _label_extreme_rows(ax, rows, x, y, y)
    ax.set_ylim(bottom=0)
    ax.locator_params("x", nbins=4, integer=True)
    label_axes(ax, "Row", "Cook's distance")
    return [_ROW_LABEL_NOTE, describe_thinning(len(x))]


def _label_extreme_rows(ax: Axes, labels: AnyArray, x: Array, y: Array, extremity: Array) -> None:
    """Label the rows with the largest ``extremity``, without overlapping labels."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y) & np.isfinite(extremity))
    if len(rows) > _LABELED_ROW_COUNT:
        rows = rows[np.argpartition(-extremity[rows], _LABELED_ROW_COUNT)[:_LABELED_ROW_COUNT]]
    ax.plot(x[rows], y[rows], "k.", markersize=4)
    ax.margins(y=0.08)
    ax.autoscale_view()
    label_positions: list[Array] = []
    texts = {row: format_plot_text(str(labels[row]), 20, 1) for row in rows}
    width = max([0.14, *(0.028 * len(text) for text in texts.values())])
    for row in rows[np.argsort(-y[rows], kind="stable")]:
        position = ax.transLimits.transform((x[row], y[row]))
        side, line_offset = (-1 if position[0] > 0.5 else 1), 0
        while any(
            (np.abs(position - (0, 0.055 * line_offset) - other) < (width, 0.05)).all()
            for other in label_positions
        ):
            line_offset += 1
        label_positions.append(position - (0, 0.055 * line_offset))
        ax.annotate(
            texts[row],
            (x[row], y[row]),
            (4 * side, -8 * line_offset),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize=7,
            gid="row",
        )


def is_categorical(model: FittedModel, name: str) -> bool:
    column_type = model.specification.column_types.get(name)
    return bool(column_type and column_type.levels) or next(
        model.rows.map(lambda b: isinstance(b.frame[name], Factor))
    )


def compute_axis_positions(model: FittedModel, name: str, ax: Axes) -> Array:
    """Return each row's position on an axis for column ``name``, and label its categories."""
    stored_names = next(model.rows.map(lambda block: list(block.frame.columns)))
    if name not in stored_names:
        raise RequestError(
            f"This fit stores no column {name!r}. {format_suggestion(name, stored_names)}\n"
            f"To plot against another column, refit with keep=[{name!r}]."
        )
    if not is_categorical(model, name):
        return gather_rows(model, lambda block: block.frame[name])
    column_type = model.specification.column_types.get(name, ColumnType())
    if not column_type.levels:
        levels_by_block = model.rows.map(lambda block: to_factor(block.frame[name]).levels)
        column_type = ColumnType(
            levels=tuple(dict.fromkeys(level for levels in levels_by_block for level in levels))
        )
    label_categories(ax, [*map(format_label, column_type.levels or ())])
    codes = gather_rows(model, lambda block: column_type.encode_levels(name, block.frame[name]))
    return np.where(codes < 0, np.nan, codes)


def plot_diagnostics(context: PlotContext, model: FittedModel, uncertainty: Uncertainty) -> Figure:
    """Plot the six diagnostic panels of R's ``plot.lm``."""
    panels = ResidualPanels(model, uncertainty=uncertainty)
    drawers: dict[str, PanelDrawer] = {
        "Residuals against fit": panels.draw_residuals,
        "Normal Q-Q": lambda ax: panels.draw_normal_quantiles(ax, "standardized"),
        "Scale and location": panels.draw_scale_location,
        "Cook's distance": panels.draw_cooks_distances,
        "Residuals against leverage": panels.draw_leverage,
        "Cook's distance against leverage": panels.draw_cooks_by_leverage,
    }
    return context.draw_panels(list(drawers.items()))
