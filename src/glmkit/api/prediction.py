"""The arguments of `predict`, `margins`, `effects` and `dose`, converted to queries of effects/."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from glmkit.api.arguments import RowArguments, to_name_list
from glmkit.api.estimates import Estimates
from glmkit.api.new_data import open_new_table, read_population, read_predictors
from glmkit.data.adapters import is_library_instance
from glmkit.data.time_zones import TimeColumn
from glmkit.effects import margins
from glmkit.effects.changes import COMPARE_CHOICES, ChangeResolver
from glmkit.effects.dose import compute_doses
from glmkit.effects.grid import CrossedGrids, ValueResolver
from glmkit.effects.nesting import find_nesting, group_nested_columns
from glmkit.effects.population import Population
from glmkit.effects.query import OTHERS_DESCRIPTIONS, PredictionQuery
from glmkit.effects.targets import (
    SCALES,
    PredictionTarget,
    build_outcome_target,
    build_prediction_target,
)
from glmkit.effects.unseen_levels import mask_unseen_levels
from glmkit.errors import Option, RequestError, validate_choice, validate_flag
from glmkit.execution.threads import limit_blas_threads
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.date_binding import DateColumns
from glmkit.inference.labeled_estimates import LabeledEstimates
from glmkit.inference.uncertainty import Covariance, Draws, Uncertainty
from glmkit.inference.wald import validate_confidence_level
from glmkit.model.column_types import restore_omitted_levels
from glmkit.model.outcome_transform import OutcomeTransform, find_outcome_transform
from glmkit.model.specification import ModelSpecification
from glmkit.model.weights import list_weight_columns

if TYPE_CHECKING:
    from glmkit.effects.conditional_uncertainty import EffectDistribution
    from glmkit.inference.retransformation import Retransformation


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionContext:
    """The parts of a fit that predictions need."""

    model: FittedModel
    uncertainty: Uncertainty
    time_columns: Mapping[str, TimeColumn]
    saved_retransformation: Retransformation | None

    @cached_property
    def retransformation(self) -> Retransformation:
        """The smearing estimate of a transformed outcome."""
        if self.saved_retransformation is not None:
            return self.saved_retransformation
        from glmkit.inference.retransformation import estimate_retransformation

        transform = find_outcome_transform(self.model.specification)
        assert transform is not None
        if not self.model.rows.is_available:
            raise RequestError(
                t"{Option('scale', 'outcome')} needs the residuals of the fitted rows, which this "
                t"fit does not have.\nRefit the model, and save it with "
                t"{Option('with_data', True)}."
            )
        return estimate_retransformation(self.model, self.uncertainty, transform)

    @cached_property
    def effect_distribution(self) -> EffectDistribution:
        """The conditional distribution of a mixed model's effects."""
        from glmkit.effects.conditional_uncertainty import EffectDistribution

        return EffectDistribution.from_model(self.model)

    def find_retransformation(self) -> Retransformation | None:
        """Return `retransformation`, or None if the outcome needs none or none can be estimated."""
        transform = find_outcome_transform(self.model.specification)
        if transform is None or transform.is_affine or transform.inverse_error is not None:
            return None
        if self.model.mixed is not None:
            return None
        try:
            return self.retransformation
        except RequestError:
            return None


@dataclass(frozen=True, eq=False, kw_only=True)
class RowPredictionOptions:
    """The arguments of `FitBase.predict`, other than ``data`` and ``to``."""

    scale: str
    interval: str
    part: str | None
    outcome: Any
    offset: Any
    exposure: Any
    unseen: str
    level: float
    random_effects: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragingArguments:
    """The arguments that `FitBase.margins`, `FitBase.effects` and `FitBase.dose` share."""

    at: Any
    by: str | Sequence[str] | None
    where: str | None
    others: str
    data: Any
    part: str | None
    outcome: Any
    level: float
    scale: str = "response"
    weights: Any = None
    offset: Any = None
    exposure: Any = None
    unconditional: bool | None = False
    random_effects: str | None = None


def predict_rows(
    context: PredictionContext,
    options: RowPredictionOptions,
    data: Any,
    output_path: str | os.PathLike[str] | None = None,
) -> Estimates | Any:
    """Implement `FitBase.predict`: return estimates or a Dask frame, or write ``output_path``."""
    validate_choice("interval", options.interval, ("confidence", "prediction"))
    validate_choice("unseen", options.unseen, ("error", "nan"))
    model, part = context.model, options.part
    has_groups = model.mixed is not None and model.mixed.conditional is not None
    default_choice = "conditional" if has_groups else "marginal"
    choice = choose_random_effects(model, options.random_effects, default_choice)
    if output_path is None and is_library_instance(data, "dask.dataframe", "DataFrame"):
        from glmkit.api.batch_prediction import predict_dask_frame

        predict = partial(predict_rows, context, options)
        offsets = options.offset, options.exposure
        return predict_dask_frame(predict, model.specification, data, offsets)
    if options.interval == "prediction" and part is None and options.outcome is None:
        part = model.family.observation_part
    with limit_blas_threads():
        model_target = build_prediction_target(
            model.specification, options.scale, part, options.outcome
        )
        target, retransformation = _derive_target(context, model_target, options.scale, choice)
        specification = target.specification if choice else model_target.specification
        target, uncertainty = _add_effect_uncertainty(context, target, context.uncertainty)
        if retransformation is not None:
            uncertainty = retransformation.extend_uncertainty(uncertainty)
        is_defaulted = choice is not None and options.random_effects is None
        may_have_new_groups = data is not None and (is_defaulted or choice == "conditional")

        def predict_population(population: Population) -> Estimates:
            notes = _describe_new_groups(population) if may_have_new_groups else ()
            query = PredictionQuery(
                target=target, uncertainty=uncertainty, population=population, notes=notes
            )
            estimates = margins.compute_predictions(query)
            if options.interval == "prediction":
                level = validate_confidence_level(options.level)
                transform = model_target.transform if options.scale == "outcome" else None
                if transform is not None:
                    query = _build_untransformed_query(context, query, model_target, choice)
                estimates = _add_intervals(estimates, query, model, choice, transform, level)
            return Estimates(estimates, options.level)

        needs_weights = options.interval == "prediction" or target.takes_row_weights
        population = _read_prediction_rows(context, specification, options, data, needs_weights)
        if output_path is None:
            population.source.validate_memory("The predictions", 8 * model_target.outcome_count)
            return predict_population(population if data is None else population.copy_rows())
        from glmkit.api.batch_prediction import write_predictions

        write_predictions(predict_population, population, output_path)
        return None


def _build_untransformed_query(
    context: PredictionContext, query: PredictionQuery, target: PredictionTarget, choice: str | None
) -> PredictionQuery:
    """Return ``query`` for the model's own ``target``, without its retransformation."""
    if choice is None:
        return replace(query, target=target, uncertainty=context.uncertainty)
    target = _derive_target(context, target, "response", choice)[0]
    return replace(
        query,
        target=replace(target, group_effects=query.target.group_effects),
        population=replace(query.population, specification=target.specification),
    )


def _add_intervals(
    estimates: LabeledEstimates,
    query: PredictionQuery,
    model: FittedModel,
    choice: str | None,
    transform: OutcomeTransform | None,
    level: float,
) -> LabeledEstimates:
    """Add the prediction intervals of ``query``, after inverting any ``transform`` of them."""
    from glmkit.effects.prediction_intervals import add_prediction_intervals, retransform_interval

    compute_bounds = None
    if choice is not None:
        from glmkit.effects.mixed_intervals import compute_mixed_bounds

        compute_bounds = partial(compute_mixed_bounds, query, model, choice, level)
    if transform is None:
        return add_prediction_intervals(estimates, query, model, level, compute_bounds)
    transformed = margins.compute_predictions(query)
    transformed = add_prediction_intervals(transformed, query, model, level, compute_bounds)
    return retransform_interval(estimates, transformed, transform)


def _read_prediction_rows(
    context: PredictionContext,
    specification: ModelSpecification,
    options: RowPredictionOptions,
    data: Any,
    needs_weights: bool,
) -> Population:
    """Return the rows of ``data``, incomplete ones included, or by default the fitted rows."""
    offsets = {"offset": options.offset, "exposure": options.exposure}
    if data is None:
        _validate_absent(offsets)
        return Population.from_model(context.model, specification)
    table = open_new_table(data, context.time_columns)
    weight_names = list_weight_columns(specification, table.names) if needs_weights else []
    frames = read_predictors(
        specification, RowArguments(table), extra_names=weight_names, offsets=offsets
    )
    if options.unseen == "nan":
        frames = frames.transform(partial(mask_unseen_levels, specification))
    return Population.from_frames(specification, frames, None)


def tabulate_margins(
    context: PredictionContext, arguments: AveragingArguments, variables: Any
) -> Estimates:
    """Implement `FitBase.margins`."""
    with limit_blas_threads():
        arguments = replace(arguments, at=CrossedGrids(variables, arguments.at))
        query, _ = _build_query(context, arguments)
        return Estimates(margins.compute_margins(query), arguments.level)


def tabulate_effects(
    context: PredictionContext,
    arguments: AveragingArguments,
    *,
    variables: str | Sequence[str] | Mapping[str, Any] | None,
    change: Any,
    compare: str,
    average: bool,
    together: bool,
) -> Estimates:
    """Implement `FitBase.effects`."""
    validate_choice("compare", compare, COMPARE_CHOICES)
    validate_choice("scale", arguments.scale, SCALES)
    validate_flag("average", average)
    validate_flag("together", together)
    if (compare, arguments.scale) == ("dyex", "response"):
        transform = find_outcome_transform(context.model.specification)
        if transform and transform.log_slope:
            # The numerator of this semi-elasticity is a change in the untransformed outcome.
            arguments = replace(arguments, scale="outcome")
    if not average:
        arguments = replace(arguments, unconditional=False)
    with limit_blas_threads():
        query, values = _build_query(context, arguments)
        if arguments.data is not None and not average:
            query = replace(query, population=query.population.copy_rows())
        resolver = ChangeResolver(values, compare)
        changes = resolver.resolve_changes(variables, change, together, query.grid[0])
        effects = margins.compute_effects(query, resolver, changes, average)
        return Estimates(effects, arguments.level)


def tabulate_doses(
    context: PredictionContext,
    arguments: AveragingArguments,
    variable: str,
    probabilities: ArrayLike,
    interval: str,
) -> Estimates:
    """Implement `FitBase.dose`."""
    with limit_blas_threads():
        query, values = _build_query(context, arguments)
        level = validate_confidence_level(arguments.level)
        doses = compute_doses(query, values, variable, probabilities, interval, level)
        return Estimates(doses, level)


def _build_query(
    context: PredictionContext, arguments: AveragingArguments
) -> tuple[PredictionQuery, ValueResolver]:
    """Return the query, and the resolver of statistics such as "mean" in ``at`` and ``change``."""
    model, others, unconditional = context.model, arguments.others, arguments.unconditional
    validate_choice("others", others, OTHERS_DESCRIPTIONS)
    validate_flag("unconditional", False if unconditional is None else unconditional)
    target = build_prediction_target(
        model.specification, arguments.scale, arguments.part, arguments.outcome
    )
    specification, groups = target.specification, to_name_list("by", arguments.by)
    choice = choose_random_effects(model, arguments.random_effects, "marginal")
    target, retransformation = _derive_target(context, target, arguments.scale, choice)
    specification = target.specification if choice else specification
    population = fitted_population = Population.from_model(model, specification)
    dates = DateColumns.from_time_columns(context.time_columns)
    has_rows = model.rows.is_available
    notes: list[str] = []
    offsets = {"offset": arguments.offset, "exposure": arguments.exposure}
    if arguments.data is None:
        _validate_absent({"weights": arguments.weights, **offsets})
    else:
        table = open_new_table(arguments.data, context.time_columns)
        expressions = [("by", text) for text in groups]
        expressions += [] if arguments.where is None else [("where", arguments.where)]
        resolver = ValueResolver(fitted_population, dates)
        population, notes = read_population(
            specification,
            table,
            weights=arguments.weights,
            offsets=offsets,
            fixed_names=resolver.build_grid(arguments.at)[0] if has_rows else (),
            expressions=expressions,
            needs_precision=target.takes_precision,
        )
        # A fitted column's time zone takes precedence over the new table's.
        zoned = {name: column for name, column in context.time_columns.items() if column.zone}
        dates = DateColumns.from_time_columns(
            {**context.time_columns, **table.time_columns, **zoned}
        )
    if not has_rows:
        specification = restore_omitted_levels(specification, population.frames)
        target = replace(target, specification=specification)
        population = replace(population, specification=specification)
    values = ValueResolver(fitted_population if has_rows else population, dates)
    grid = values.build_grid(arguments.at)
    if arguments.where is not None:
        population = population.filter_rows(arguments.where, dates)
    if groups:
        population = population.group_rows(groups, dates)
    uses_fitted_rows = arguments.data is None and others == "observed"
    uncertainty = _select_averaging_uncertainty(
        context, unconditional, uses_fitted_rows, has_fixed_groups=choice == "conditional"
    )
    target, uncertainty = _add_effect_uncertainty(context, target, uncertainty)
    is_any_fixed = not grid[0].keys().isdisjoint(specification.grouping_columns)
    if choice == "conditional" and (arguments.data is not None or is_any_fixed):
        notes += _describe_new_groups(population, grid[0])
    moments = None
    if retransformation is not None:
        uncertainty, moments = retransformation.extend_for_averages(uncertainty)
    # Levels that do not exist within a parent always leave some coefficients aliased.
    if others != "observed" and len(model.solution.basis.aliased_indices):
        nesting = find_nesting(
            model.specification if choice else specification, values.population.frames
        )
        population = replace(population, nesting=nesting)
        target = replace(target, nested_columns=group_nested_columns(nesting))
    query = PredictionQuery(
        target=target,
        uncertainty=uncertainty,
        population=population,
        grid=grid,
        others=others,
        notes=tuple(notes),
        dates=dates,
        moments=moments,
    )
    return query, values


def choose_random_effects(model: FittedModel, choice: str | None, default: str) -> str | None:
    """Validate the argument ``random_effects``. The result is None for a single-level model."""
    if model.mixed is None:
        if choice is not None:
            raise RequestError(
                t"{Option('random_effects')} applies to a model with group-level terms, and this "
                t"one has none.\nOmit it, or add a term such as (1 | group) to the formula."
            )
        return None
    from glmkit.effects.random_effects import RANDOM_EFFECTS

    choice = default if choice is None else choice
    validate_choice("random_effects", choice, RANDOM_EFFECTS)
    return choice


def _derive_target(
    context: PredictionContext, target: PredictionTarget, scale: str, choice: str | None
) -> tuple[PredictionTarget, Retransformation | None]:
    """Apply ``scale="outcome"`` and the ``choice`` of random effects to a model's ``target``.

    Also returns any smearing estimate that the result needs.
    """
    transform = target.transform if scale == "outcome" else None
    if transform is not None and transform.inverse_error is not None:
        raise RequestError(
            t"{Option('scale', 'outcome')} is not available. {transform.inverse_error}"
        )
    if choice is not None:
        from glmkit.effects.random_effects import apply_random_effects

        return apply_random_effects(target, context.model, choice, transform), None
    if transform is None:
        return target, None
    retransformation = None if transform.is_affine else context.retransformation
    basis = None if retransformation is None else retransformation.basis
    return build_outcome_target(target, transform, basis), retransformation


def _add_effect_uncertainty(
    context: PredictionContext, target: PredictionTarget, uncertainty: Uncertainty
) -> tuple[PredictionTarget, Uncertainty]:
    """Extend ``uncertainty`` to the group effects of a conditional ``target``, if it has any."""
    if (effects := target.group_effects) is None:
        return target, uncertainty
    if isinstance(uncertainty, Covariance):
        from glmkit.effects.conditional_uncertainty import ConditionalCovariance

        distribution = context.effect_distribution
        return target, ConditionalCovariance.from_covariance(uncertainty, distribution)
    assert isinstance(uncertainty, Draws)
    if (draws := uncertainty.group_effects) is None:
        draws = context.effect_distribution.draw_effects(uncertainty, context.model, effects.modes)
    target = replace(target, group_effects=replace(effects, draws=draws))
    return target, uncertainty.append_point_indices()


def _describe_new_groups(
    population: Population, fixed_names: Collection[str] = ()
) -> tuple[str, ...]:
    from glmkit.effects.random_effects import describe_new_groups

    return describe_new_groups(population, fixed_names)


def _select_averaging_uncertainty(
    context: PredictionContext,
    unconditional: bool | None,
    uses_fitted_rows: bool,
    has_fixed_groups: bool,
) -> Uncertainty:
    """Return the uncertainty of averages, which may include the sampling of the fitted rows."""
    model, uncertainty = context.model, context.uncertainty
    if uncertainty.base_covariance is None:
        if unconditional:
            raise RequestError(t"{Option('unconditional', True)} needs a fit with a covariance.")
        return uncertainty
    if unconditional and not uses_fitted_rows:
        raise RequestError(
            t"{Option('unconditional', True)} is for averages over the fitted rows at their "
            t"observed values.\nOmit it, or omit {Option('data')} and {Option('others')}."
        )
    if not isinstance(uncertainty, Covariance):
        from glmkit.inference.resampling.bootstrap import Bootstrap

        assert isinstance(uncertainty, Bootstrap)
        should_reweight = uses_fitted_rows and (unconditional is None or bool(unconditional))
        return replace(uncertainty, should_reweight_rows=should_reweight)
    if unconditional is None:
        is_survey = model.specification.weight_columns.sampling is not None
        # Only the variation between clusters measures the variance of per-cluster parameters.
        unconditional = uses_fitted_rows and (is_survey or uncertainty.has_cluster_parameters)
    if not unconditional:
        return uncertainty
    from glmkit.inference.unconditional import UnconditionalCovariance

    return UnconditionalCovariance.from_conditional(uncertainty, model, has_fixed_groups)


def _validate_absent(row_arguments: Mapping[str, Any]) -> None:
    """Raise an error for an argument that describes new rows, in a call without ``data=``."""
    for argument, value in row_arguments.items():
        if value is not None:
            raise RequestError(
                t"{Option(argument)} describes the rows of {Option('data')}, so give that too."
            )
