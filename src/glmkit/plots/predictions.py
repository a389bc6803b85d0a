"""Plots of predictions over the observations, against a variable or the linear predictor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from glmkit.array_types import AnyArray, Array, Mask
from glmkit.checks.posterior_models import build_central_model
from glmkit.checks.residuals import evaluate_rows
from glmkit.data.columns import Factor, Frame
from glmkit.data.time_zones import TimeColumn
from glmkit.effects.grid import get_column_type, list_predictor_columns
from glmkit.effects.level_labels import find_level_labels
from glmkit.effects.population import Population
from glmkit.effects.prediction_blocks import is_discrete
from glmkit.errors import RequestError, validate_count
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.date_binding import DateColumns
from glmkit.inference.labeled_estimates import build_label_column, format_label
from glmkit.inference.uncertainty import Uncertainty
from glmkit.model.outcome_transform import find_outcome_transform
from glmkit.plots.context import PlotContext
from glmkit.plots.curves import CurvePanel, plot_curves
from glmkit.plots.group_selection import GroupSelection
from glmkit.plots.plot_data import PlotData, PlottableEstimates, build_plot_data
from glmkit.plots.scatter import (
    MAX_POINTS,
    add_jitter,
    assign_quantile_bins,
    compute_bin_means,
    compute_jitter_width,
    draw_scatter,
    gather_rows,
    subsample_model_rows,
)
from glmkit.plots.style import (
    DARK_GRAY,
    MAX_SERIES,
    SeriesStyle,
    build_series_styles,
    capitalize_first,
    label_axes,
)

MAX_VARIABLES = 12
_OTHERS_NOTES = {
    "observed": "Other variables are averaged over as observed.",
    "means": "Other variables are at their means.",
    "balanced": "Other variables are at their means, with factors balanced.",
}
_BINARY_JITTER = 0.03


class _MarginsTable(PlottableEstimates, Protocol):
    @property
    def draws(self) -> Array: ...
    def __len__(self) -> int: ...


class _MarginsSource(Protocol):
    """The members of a fit that `plot_predictions` uses."""

    @property
    def model(self) -> FittedModel: ...
    @property
    def time_columns(self) -> Mapping[str, TimeColumn]: ...
    @property
    def margins(self) -> Callable[..., _MarginsTable]: ...


def plot_predictions(
    context: PlotContext,
    fit: _MarginsSource,
    x: Sequence[str],
    by: Sequence[str],
    panel: Sequence[str],
    at: dict[str, Any],
    data: bool,
    draws: int | None,
    margins_options: dict[str, Any],
) -> Figure:
    """Plot the margins of ``fit`` against each variable in ``x``, or against all variables.

    ``data`` adds the observations, and ``draws`` replaces the band by that many draws.
    ``margins_options`` has the other arguments of ``margins``.
    """
    model = fit.model
    column_types = model.specification.column_types
    predictor_names = list_predictor_columns(model.specification)
    selection = GroupSelection.from_arguments(
        model.specification, by, panel, at, margins_options["random_effects"]
    )
    notes = [selection.describe()]
    at = {name: values for name, values in at.items() if name not in selection.columns}
    if selection.has_thin_curves:
        if draws is not None or panel:
            raise RequestError(
                f"With more than {MAX_SERIES} groups in by=, each is a thin line, so omit draws= "
                "and panel=.\nOr select fewer groups with at=."
            )
        by, margins_options = (), margins_options | {"random_effects": "zero"}
    else:
        margins_options = margins_options | {"where": selection.format_condition()}
    grouping_names = list(dict.fromkeys([*by, *panel]))
    names = list(x) or [name for name in predictor_names if name not in (*grouping_names, *at)]
    is_discrete_by_name = {
        name: is_discrete(column_type) for name, column_type in column_types.items()
    }
    if selection.has_thin_curves:
        names = _select_thin_curve_axes(names, is_discrete_by_name, bool(x))
    if not names:
        raise RequestError('No variable is left to plot along. Name one, or use "coefficients".')
    if len({*names, *grouping_names}) < len(names) + len(by) + len(panel):
        raise RequestError("x=, by= and panel= must name different columns.")
    if not x and len(names) > MAX_VARIABLES:
        notes.append(f"These are the first {MAX_VARIABLES} of {len(names)} variables.")
        names = names[:MAX_VARIABLES]
    grouping_grids = {
        name: "grid" if is_discrete_by_name[name] else "quartiles"
        for name in grouping_names
        if name in predictor_names
    }
    groups = [name for name in grouping_names if name not in predictor_names]
    is_response_scale = (
        margins_options["scale"] in ("response", "outcome") and margins_options["part"] is None
    )
    has_data = (
        data
        and is_response_scale
        and (margins_options["outcome"] is None or model.family.is_categorical)
    )
    dates = DateColumns.from_time_columns(fit.time_columns)
    observations = _ObservationLayer.from_model(model, groups, dates) if has_data else None
    if observations is not None and margins_options["scale"] == "outcome":
        transform = find_outcome_transform(model.specification)
        if transform is not None:
            observations = replace(observations, y=transform.invert(observations.y))
    panels, series_labels = [], list(by)
    for name in names:
        if name not in model.specification.grouping_columns:
            get_column_type(model.specification, "x=", name)
        result = fit.margins({name: "grid"} | grouping_grids | at, by=groups, **margins_options)
        plot_data = build_plot_data({"": result})
        labels = {variable: text for text, variable in result.quantities.user_variables.items()}
        series_labels = [labels[item] for item in by]
        varying_labels = [
            n
            for n in plot_data.labels
            if n not in (labels[name], *series_labels) and plot_data.count_distinct(n) > 1
        ]
        if not by and (
            unassigned_labels := [n for n in varying_labels if n not in map(labels.get, panel)]
        ):
            series_labels = ["outcome" if "outcome" in unassigned_labels else unassigned_labels[0]]
        line_draws = None if draws is None else _thin_draws(result, validate_count("draws", draws))
        if selection.has_thin_curves:
            line_draws = _predict_thin_curves(fit, selection, result, margins_options)
        panel_groups = plot_data.group_rows([n for n in varying_labels if n not in series_labels])
        for k, title in enumerate(panel_groups.texts):
            is_in_panel = panel_groups.codes == k
            panel_data = plot_data.take(is_in_panel)
            underlay, is_numeric = None, not is_discrete_by_name.get(name, True)
            if observations is not None:
                matched_columns = {
                    labels[n]: n
                    for n in (*groups, *grouping_grids, *at)
                    if is_discrete_by_name.get(n, True) and n != name
                }
                underlay = observations.build_underlay(
                    name, labels[name], matched_columns, is_numeric, panel_data, series_labels
                )
            panel_draws = None if line_draws is None else line_draws[:, is_in_panel]
            panels.append(
                CurvePanel(panel_data, labels[name], is_numeric, title, underlay, panel_draws)
            )
        if set(column_types) - {name, *grouping_grids, *at}:
            notes.append(_OTHERS_NOTES[margins_options["others"]])
            notes.append("Each group has its own rows' values." if selection.columns else None)
        if fixed_labels := [labels[n] for n in at if plot_data.count_distinct(labels[n]) == 1]:
            notes.append(f"At {plot_data.group_rows(fixed_labels).texts[0]}.")
    if draws is not None and any(item.is_curve for item in panels):
        note = f"The thin lines are {len(panels[0].draws):,} draws."  # type: ignore[arg-type]
        notes.insert(0, note)
    if (draws is not None or selection.has_thin_curves) and all(item.is_curve for item in panels):
        panels[0] = replace(panels[0], plot_data=replace(panels[0].plot_data, note=""))
    return plot_curves(
        context, panels, series_labels, True, [*notes, observations.note if observations else None]
    )


def _select_thin_curve_axes(
    names: Sequence[str], is_discrete_by_name: Mapping[str, bool], is_explicit: bool
) -> list[str]:
    """Omit the discrete ``names``. Raise an error if they were explicit, or if no other is left."""
    discrete_names = [name for name in names if is_discrete_by_name.get(name, True)]
    if discrete_names and (is_explicit or len(discrete_names) == len(names)):
        raise RequestError(
            f"With more than {MAX_SERIES} groups in by=, each is a thin line, so x= must be "
            f"numeric, and {discrete_names[0]!r} is not.\nSelect fewer groups with at=."
        )
    return [name for name in names if name not in discrete_names]


def _predict_thin_curves(
    fit: _MarginsSource, selection: GroupSelection, average: _MarginsTable, options: dict[str, Any]
) -> Array:
    """Predict the rows of ``average`` for the selected groups, with shape (groups, rows)."""
    # The values are explicit, because statistics of the selected rows would give another grid.
    grid = {
        variable: list(dict.fromkeys(average[label].tolist()))
        for label, variable in average.quantities.user_variables.items()
    }
    options = options | {"random_effects": "conditional", "where": selection.format_condition()}
    result = fit.margins(grid, by=selection.columns, **options)
    labels = {variable: text for text, variable in result.quantities.user_variables.items()}
    codes = build_plot_data({"": result}).group_rows([labels[selection.columns[0]]]).codes
    return result["estimate"][np.argsort(codes, kind="stable")].reshape(codes.max() + 1, -1)


def _thin_draws(result: _MarginsTable, count: int) -> Array:
    all_draws: Array = result.draws.reshape(-1, len(result))
    return all_draws[np.linspace(0, len(all_draws) - 1, min(count, len(all_draws))).astype(np.intp)]


@dataclass(frozen=True, eq=False)
class _ObservationLayer:
    """The observations under a prediction plot. Categories are drawn as binned proportions."""

    model: FittedModel
    y: Array
    weights: Array
    groups: dict[str, AnyArray]
    note: str

    @classmethod
    def from_model(
        cls, model: FittedModel, groups: Sequence[str], dates: DateColumns
    ) -> _ObservationLayer:
        is_categorical = model.family.is_categorical
        subsampled, sample_note = subsample_model_rows(
            model, 100_000 if is_categorical else MAX_POINTS
        )
        y = gather_rows(subsampled, lambda b: b.observed.y)
        weights = gather_rows(subsampled, lambda b: b.observed.kernel_weight)
        note = "Points are the data, jittered where they tie."
        if is_categorical:
            note = "Hollow points are observed proportions, unadjusted."
        elif np.ptp(weights) > 1e-9 * weights.max():
            note += " Their areas show their weights."
        note += f" {sample_note}" if sample_note else ""
        labels = {}
        if groups:
            population = Population.from_model(model).group_rows(groups, dates)
            row_index = replace(population, source=subsampled.rows).build_row_index()
            row_indices = gather_rows(subsampled, lambda block: block.frame.to_index_array())
            assert row_index.groups is not None
            group_by_row = dict(zip(row_index.positions.tolist(), row_index.groups.tolist()))
            group_indices = np.array([group_by_row.get(row, -1) for row in row_indices.tolist()])
            labels = {
                k: np.array([*v.tolist(), None], object)[group_indices]
                for k, v in population.build_group_labels().items()
            }
        return cls(subsampled, y, weights / weights.mean(), labels, note)

    def gather_column(self, name: str) -> AnyArray:
        if name in self.groups:
            return self.groups[name]
        column_type = self.model.specification.column_types.get(name)
        if column_type is not None and column_type.missing_level is not None:
            codes = gather_rows(
                self.model, lambda block: column_type.encode_levels(name, block.frame[name])
            )
            values = np.array(column_type.levels, object).take(codes)
        else:
            values = gather_rows(self.model, lambda block: get_column_values(block.frame, name))
        if labels := find_level_labels(self.model.specification, name):
            return build_label_column([labels.get(value, value) for value in values.tolist()])
        return values

    def build_underlay(
        self,
        name: str,
        label: str,
        matched_columns: dict[str, str],
        is_numeric: bool,
        panel_data: PlotData,
        series_labels: Sequence[str],
    ) -> Callable[[Axes, PlotData, Array, SeriesStyle], None]:
        """Return a function that draws the observations of one series of ``panel_data``."""
        values = self.gather_column(name)
        keys = {k: self.gather_column(v) for k, v in matched_columns.items()}
        levels = self.model.family.outcome.levels or ()
        series_count = len(panel_data.group_rows(series_labels))
        # No rows belong to a series at a quartile of a numeric variable, so all are drawn under the
        # first series.
        is_shared = any(
            series_label not in (*matched_columns, "outcome") for series_label in series_labels
        )
        series_texts = panel_data.group_rows(series_labels).texts
        jitter_width = (
            compute_jitter_width(values, 0.2)
            if is_numeric
            else 0.2 / series_count ** (1 - is_shared)
        )

        def draw(ax: Axes, series: PlotData, positions: Array, style: SeriesStyle) -> None:
            if is_shared and series.group_rows(series_labels).texts[0] != series_texts[0]:
                return
            rows = np.ones(len(values), bool)
            for key, column in keys.items():
                rows &= column == series.labels[key][0]
            x = values[rows]
            if not is_numeric:
                centers = positions.round() if is_shared else positions
                position_by_level = dict(zip(series.labels[label].tolist(), centers))
                x = np.array([position_by_level.get(value, np.nan) for value in x.tolist()], float)
            style = replace(style, color=DARK_GRAY) if is_shared or series_count == 1 else style
            outcome = series.labels.get("outcome")
            category = None if outcome is None else levels.index(outcome[0])
            strip_index = None
            if is_numeric and style.color != DARK_GRAY:
                strip_index = series_texts.index(series.group_rows(series_labels).texts[0])
            # More transparent observations keep a single estimate of the same color visible.
            density = series_count * (1 if is_numeric else 8)
            self.draw_points(ax, x, rows, category, jitter_width, style, density, strip_index)

        return draw

    def draw_points(
        self,
        ax: Axes,
        x: Array,
        rows: Mask | slice,
        category: int | None,
        jitter_width: float,
        style: SeriesStyle,
        series_count: int = 1,
        strip_index: int | None = None,
    ) -> None:
        """Draw the outcomes of ``rows`` at ``x``, or the binned proportions of one ``category``.

        ``series_count`` multiplies the point density, and so the opacity. ``strip_index`` selects
        this series' strip for a binary outcome.
        """
        y, weights, is_defined = self.y[rows], self.weights[rows], ~np.isnan(x)
        x, y, weights = x[is_defined], y[is_defined], weights[is_defined]
        if category is None:
            is_binary = self.model.family.is_trial_based and np.isin(self.y, (0, 1)).all()
            jitter_height = (
                _BINARY_JITTER * (len(self.y) > 50)
                if is_binary
                else compute_jitter_width(self.y, 0.15)
            )
            if is_binary and jitter_height and strip_index is not None:
                # Each series has its own strip outside [0, 1], or the last would hide the others.
                jitter_height = min(0.015, 0.06 / series_count)
                y = y + np.sign(y - 0.5) * jitter_height * (1 + 2.2 * strip_index)
            x, y = add_jitter(x, jitter_width), add_jitter(y, jitter_height, 1)
            draw_scatter(ax, x, y, style.color, weights, style.marker, len(x) * series_count)
        elif len(x):
            bins = assign_quantile_bins(x, weights, int(np.clip(len(x) / 80, 3, 10)))
            bins = np.unique(x, return_inverse=True)[1] if jitter_width else bins
            x, y = (compute_bin_means(bins, weights, values) for values in (x, y == category))
            marker_style: dict[str, Any] = {
                "markerfacecolor": "none",
                "markersize": 4,
                "markeredgewidth": 0.7,
            }
            ax.plot(x, y, style.marker, color=style.color, gid="data", **marker_style)


def get_column_values(frame: Frame, name: str) -> AnyArray:
    column = frame[name]
    return column.to_objects() if isinstance(column, Factor) else column


def plot_link(context: PlotContext, model: FittedModel, uncertainty: Uncertainty) -> Figure:
    """Plot the outcome and the fitted mean against the linear predictor."""
    family, response = model.family, model.family.build_response(None, None)
    if response.predictor_index is None and len(family.predictors) > 1:
        raise RequestError(
            f"In the {family.name} family the prediction depends on {len(family.predictors)} "
            'linear predictors, so no single curve shows it.\nUse plot("calibration").'
        )
    data = _ObservationLayer.from_model(model, (), DateColumns())
    eta = evaluate_rows(
        data.model, lambda family, rows, parameters: parameters[0] + 0 * rows.y, uncertainty
    )
    grid = np.linspace(eta.min(), eta.max(), 200)
    if response.predictor_index is None:
        lines = response.compute([grid, *build_central_model(model, uncertainty).scalars])
    else:
        lines = [response.link.mean(grid)]
    styles, subplots = build_series_styles(len(lines)), context.create_subplots()
    ax, handles = subplots.axes[0], []
    for k, (line, style) in enumerate(zip(lines, styles)):
        handles += ax.plot(
            grid, line, color=style.color, linestyle=style.line_style, gid="estimate"
        )
        category, style = (
            (k, style) if response.outcomes else (None, replace(style, color=DARK_GRAY))
        )
        data.draw_points(ax, eta, slice(None), category, compute_jitter_width(eta, 0.2), style)
    label_axes(ax, x=f"Linear predictor ({family.link.name} scale)")
    subplots.set_y_label(capitalize_first(response.description))
    if response.outcomes:
        subplots.add_legend(handles, [*map(format_label, response.outcomes)], family.outcome.label)
    note = None
    if model.estimator.is_bayesian:
        suffix = "" if model.mixed is None else ", with its random effects"
        note = f"The linear predictor is each row's median over the draws{suffix}."
    elif model.mixed is not None:
        note = "The linear predictor includes the modes of each row's random effects."
    return subplots.finalize_figure([note, data.note])
