"""The kinds of plot of a fit. Each is a function of the fit, a context and its own options."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, cast

from matplotlib.figure import Figure

from glmkit.api.arguments import to_name_list
from glmkit.api.prediction import choose_random_effects
from glmkit.api.predictive_plots import build_predictive_plot
from glmkit.effects.prediction_blocks import list_grouping_only_columns
from glmkit.effects.targets import SCALES
from glmkit.errors import (
    RequestError,
    format_list,
    format_suggestion,
    validate_choice,
    validate_count,
)
from glmkit.inference.coefficients import has_ratio_link
from glmkit.inference.posterior import Posterior
from glmkit.inference.variance_components import require_random_structure
from glmkit.plots import calibration, checks, distribution, posterior, predictions
from glmkit.plots.context import PlotContext
from glmkit.plots.estimates import plot_estimates
from glmkit.plots.random_effects import plot_effect_quantiles
from glmkit.plots.residuals import ResidualPanels, plot_diagnostics
from glmkit.report.posterior_summary import collect_parameter_draws

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from glmkit.api.base import FitBase
    from glmkit.api.bayes_fit import BayesFit


def plot_fit(fit: FitBase, context: PlotContext, kind: Any, options: dict[str, Any]) -> Figure:
    """Implement `FitBase.plot`."""
    if kind is not None and not (isinstance(kind, str) and kind in PLOT_KINDS):
        specification = fit.model.specification
        columns = [*specification.column_types, *specification.grouping_columns]
        if isinstance(kind, str) and kind not in columns:
            raise RequestError(
                f"{kind!r} is neither a variable of the model nor a kind of plot. "
                f"{format_suggestion(kind, [*PLOT_KINDS, *columns])}"
            )
        if "x" in options:
            raise RequestError(f"{kind!r} and x= both name the variable. Give only one of them.")
        kind, options = None, options | {"x": kind}
    function = PLOT_KINDS[kind or "predictions"]
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    accepted_names = list(signature.parameters)[2:]
    if function is _plot_effects:
        accepted_names = list(inspect.signature(fit.effects).parameters)
    if unknown_names := [name for name in options if name not in accepted_names]:
        hint = f"It takes: {format_list(['ax', *accepted_names], 20)}."
        raise RequestError(
            f"The plot {kind or 'predictions'!r} takes no {unknown_names[0]}=. {hint}"
        )
    with context:
        return function(fit, context, **options)


def _draw_panel(context: PlotContext, draw: Callable[[Axes], Sequence[str | None]]) -> Figure:
    return context.draw_panels([("", draw)])


def _plot_predictions(
    fit: FitBase,
    context: PlotContext,
    x: Any = None,
    by: Any = None,
    panel: Any = None,
    data: bool = True,
    draws: int | None = None,
    at: Mapping[str, Any] | None = None,
    others: str | None = None,
    scale: str = "response",
    part: str | None = None,
    outcome: Any = None,
    random_effects: str | None = None,
    level: float = 0.95,
) -> Figure:
    if not isinstance(data, bool):
        raise RequestError(
            "Here data= is True or False: whether to draw the fitted rows.\n"
            "For other rows, use margins(..., data=...).plot()."
        )
    if not isinstance(at, Mapping | None):
        raise RequestError('at= takes a dict of values by variable, as in at={"age": [30, 50]}.')
    # With an infinite coefficient, the linear predictor at the means is infinite too, so the curve
    # would be flat.
    if others is None:
        others = "observed" if fit.uncertainty.reasons.infinite_estimates else "means"
    validate_choice("scale", scale, SCALES)
    options = {"others": others, "scale": scale, "part": part, "outcome": outcome, "level": level}
    names = to_name_list("x", x), to_name_list("by", by), to_name_list("panel", panel)
    at = dict(at or {})
    # Marginal curves would not show how the named groups differ.
    has_groups = {*chain(*names, at)} & {*list_grouping_only_columns(fit.model.specification)}
    default = "conditional" if has_groups else "marginal"
    options["random_effects"] = choose_random_effects(fit.model, random_effects, default)
    return predictions.plot_predictions(context, fit, *names, at, data, draws, options)


def _plot_coefficients(
    fit: FitBase,
    context: PlotContext,
    exponentiate: bool | None = None,
    intercept: bool = False,
    level: float = 0.95,
) -> Figure:
    if exponentiate is None:
        exponentiate = has_ratio_link(fit.model.specification)
    table = fit.coefficients(exponentiate, level=level)
    return plot_estimates(context, {"": table}, intercept=intercept)


def _plot_effects(fit: FitBase, context: PlotContext, **options: Any) -> Figure:
    return plot_estimates(context, {"": fit.effects(**options)})


def _build_residual_panels(fit: FitBase, seed: int = 0) -> ResidualPanels:
    return ResidualPanels(fit.model, seed, uncertainty=fit.uncertainty)


def _plot_residuals(
    fit: FitBase,
    context: PlotContext,
    x: str | None = None,
    residuals: str | None = None,
    seed: int = 0,
) -> Figure:
    return _draw_panel(
        context, lambda ax: _build_residual_panels(fit, seed).draw_residuals(ax, x, residuals)
    )


def _plot_quantiles(
    fit: FitBase, context: PlotContext, residuals: str | None = None, seed: int = 0
) -> Figure:
    return _draw_panel(
        context, lambda ax: _build_residual_panels(fit, seed).draw_normal_quantiles(ax, residuals)
    )


def _plot_binned_residuals(
    fit: FitBase, context: PlotContext, x: str | None = None, bins: int | None = None
) -> Figure:
    bin_count = None if bins is None else validate_count("bins", bins)
    draw = partial(
        calibration.draw_binned_residuals, uncertainty=fit.uncertainty, x=x, bins=bin_count
    )
    return _draw_panel(context, _build_residual_panels(fit).bind_model(draw))


def _plot_calibration(fit: FitBase, context: PlotContext, bins: int | None = None) -> Figure:
    bin_count = None if bins is None else validate_count("bins", bins)
    draw = partial(calibration.draw_fitted_calibration, uncertainty=fit.uncertainty, bins=bin_count)
    return _draw_panel(context, _build_residual_panels(fit).bind_model(draw))


def _build_posterior_plot(plot: Callable[..., Figure]) -> Callable[..., Figure]:
    def plot_draws(fit: FitBase, context: PlotContext, terms: Any = None) -> Figure:
        if not isinstance(fit.uncertainty, Posterior):
            raise RequestError("This plot shows a posterior's draws. Fit with gk.bayes_glm.")
        draws, names = (
            collect_parameter_draws(fit.model, fit.uncertainty),
            to_name_list("terms", terms),
        )
        coefficient_count = sum(x.name in draws for x in fit.model.specification.coefficients)
        if not draws.keys() >= set(names):
            draws |= cast("BayesFit", fit)._monitored_draws
        return plot(context, draws, fit.uncertainty, names, coefficient_count)

    return plot_draws


def _plot_intervals(fit: FitBase, context: PlotContext, level: float = 0.95) -> Figure:
    return _plot_coefficients(fit, context, False, True, level)


def _plot_link(fit: FitBase, context: PlotContext) -> Figure:
    return predictions.plot_link(context, fit.model, fit.uncertainty)


def _plot_checks(fit: FitBase, context: PlotContext) -> Figure:
    return checks.plot_checks(context, fit.model, fit.uncertainty, fit.check().problems)


def _plot_diagnostics(fit: FitBase, context: PlotContext) -> Figure:
    return plot_diagnostics(context, fit.model, fit.uncertainty)


def _plot_scale_location(fit: FitBase, context: PlotContext) -> Figure:
    return _draw_panel(context, _build_residual_panels(fit).draw_scale_location)


def _plot_cooks_distances(fit: FitBase, context: PlotContext) -> Figure:
    return _draw_panel(context, _build_residual_panels(fit).draw_cooks_distances)


def _plot_leverage(fit: FitBase, context: PlotContext) -> Figure:
    return _draw_panel(context, _build_residual_panels(fit).draw_leverage)


def _plot_rootogram(fit: FitBase, context: PlotContext) -> Figure:
    return _draw_panel(context, _build_residual_panels(fit).bind_model(distribution.draw_rootogram))


def _plot_random_effects(fit: FitBase, context: PlotContext, level: float = 0.95) -> Figure:
    require_random_structure(fit.model.specification, 'plot("random_effects")')
    return plot_estimates(context, {"": fit.random_effects(level=level)})


def _plot_effect_quantiles(fit: FitBase, context: PlotContext, seed: int = 0) -> Figure:
    return plot_effect_quantiles(context, fit.model, fit.uncertainty, seed)


def _plot_variance_components(fit: FitBase, context: PlotContext, level: float = 0.95) -> Figure:
    require_random_structure(fit.model.specification, 'plot("variance_components")')
    return plot_estimates(context, {"": fit.variance_components(level=level)})


PLOT_KINDS: dict[str, Callable[..., Figure]] = {
    "predictions": _plot_predictions,
    "coefficients": _plot_coefficients,
    "effects": _plot_effects,
    "link": _plot_link,
    "check": _plot_checks,
    "diagnostics": _plot_diagnostics,
    "residuals": _plot_residuals,
    "scale": _plot_scale_location,
    "cooks": _plot_cooks_distances,
    "leverage": _plot_leverage,
    "qq": _plot_quantiles,
    "binned": _plot_binned_residuals,
    "rootogram": _plot_rootogram,
    "calibration": _plot_calibration,
    "predictive": build_predictive_plot(is_prior=False),
    "prior_predictive": build_predictive_plot(is_prior=True),
    "random_effects": _plot_random_effects,
    "random_effects_qq": _plot_effect_quantiles,
    "variance_components": _plot_variance_components,
    "intervals": _plot_intervals,
    "trace": _build_posterior_plot(posterior.plot_traces),
    "pairs": _build_posterior_plot(posterior.plot_pairs),
}
