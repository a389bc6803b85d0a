"""The arguments of `FitBase.validate` converted to held-out rows, and their losses to a table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from glmkit.api.arguments import RowArguments
from glmkit.api.loo import build_refit_options, collect_user_priors, has_converged
from glmkit.api.new_data import open_new_table, read_predictors
from glmkit.api.results import Validation
from glmkit.api.validation_groups import attach_groups, get_groups_column, resolve_grouping_factor
from glmkit.checks import validation
from glmkit.checks.folds import (
    REPLICATE_UNIT,
    assign_group_folds,
    assign_row_folds,
    build_grouping,
    find_connected_groups,
)
from glmkit.checks.group_structure import find_outermost_groupings
from glmkit.checks.holdout_prediction import fit_null_predictor
from glmkit.checks.metrics import (
    ScoredRows,
    compute_calibration,
    compute_metrics,
    format_scale_suffix,
)
from glmkit.checks.simulation import generate_entropy
from glmkit.config import get_execution_options
from glmkit.data.columns import Frame, compute_missing_mask
from glmkit.data.time_zones import TimeColumn
from glmkit.effects.prediction_blocks import encode_known_levels
from glmkit.effects.random_effects import apply_random_effects
from glmkit.effects.targets import build_prediction_target
from glmkit.errors import (
    DataError,
    Message,
    Option,
    RequestError,
    format_list,
    format_suggestion,
    validate_count,
    warn,
)
from glmkit.execution.blocks import Blocks
from glmkit.execution.progress import report_progress
from glmkit.execution.threads import limit_blas_threads
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.encoded_terms import list_groupings
from glmkit.formula.grouping import GroupingFactor
from glmkit.formula.syntax import format_node_label, list_column_names
from glmkit.inference.grouping import Grouping, format_column_name, get_fitted_frames
from glmkit.inference.posterior import Posterior
from glmkit.inference.posterior_fit import fit_posterior
from glmkit.inference.uncertainty import CovarianceType, Uncertainty, UnitKeys
from glmkit.io.tables import DataTable
from glmkit.model.arguments import ArgumentColumn
from glmkit.model.model_data import ModelData
from glmkit.model.row_filter import RowRequirements, filter_rows
from glmkit.report.table import Table

_DEFAULT_FOLD_COUNT = 10
_ROW_ARGUMENTS = ("offset", "exposure", "weights", "frequency", "trials")
_GROUPS_COLUMN = ArgumentColumn("groups")
# A refit without one level of a grouping factor needs two others.
_MIN_HELD_OUT_LEVEL_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class _FoldAssignment:
    """The fitted rows with a column of folds, and ``notes`` on which rows share a fold."""

    frames: Blocks[Frame]
    fold_count: int
    notes: list[str]


def validate_model(
    model: FittedModel,
    uncertainty: Uncertainty,
    time_columns: Mapping[str, TimeColumn],
    *,
    data: Any,
    folds: int | None,
    groups: Any,
    seed: int | None,
    bins: int | None,
    row_arguments: Mapping[str, Any],
) -> Validation:
    """Implement `FitBase.validate`."""
    if isinstance(uncertainty, Posterior):
        uncertainty.validate_conditioned("validate()")
    bin_count = None if bins is None else validate_count("bins", bins)
    for name in row_arguments:
        if name not in _ROW_ARGUMENTS:
            hint = format_suggestion(name, ("folds", "groups", "seed", "bins", *_ROW_ARGUMENTS))
            raise RequestError(f"The argument {name}= is not known. {hint}")
    with limit_blas_threads():
        if data is None:
            if row_arguments:
                raise RequestError(
                    t"{Option(next(iter(row_arguments)))} goes with {Option('data')}. Folds use "
                    t"the values of the fitted rows."
                )
            return _cross_validate(model, uncertainty, folds, groups, seed, bin_count)
        if folds is not None or groups is not None:
            raise RequestError(
                t"Give held-out rows as {Option('data')}, or give {Option('folds')} and "
                t"{Option('groups')}, but not both."
            )
        table = open_new_table(data, time_columns)
        return _validate_on_table(model, uncertainty, table, row_arguments, bin_count)


def _cross_validate(
    model: FittedModel,
    uncertainty: Uncertainty,
    folds: int | None,
    groups: Any,
    seed: int | None,
    bin_count: int | None,
) -> Validation:
    fold_count = None if folds is None else validate_count("folds", folds, 2)
    groups = _resolve_groups(model, uncertainty, groups)
    entropy, fit = generate_entropy(seed), _build_validated_fit(model, uncertainty)
    assignment = _assign_folds(model, uncertainty, fold_count, groups, entropy)
    frames, fold_count = assignment.frames, assignment.fold_count
    unit_keys = uncertainty.build_unit_keys(get_fitted_frames(model))
    if groups is not None:
        unit_keys.append(
            Grouping.from_frames([get_groups_column(groups, "groups")], frames).encode_rows
        )
    training = validation.evaluate_training_rows(fit, fit_null_predictor(*fit))
    posterior, notes, unconverged_folds = fit.posterior, assignment.notes, list[int]()

    def refit(data: ModelData, fold_index: int) -> validation.ValidatedFit:
        report_fraction(fold_index / fold_count)
        if posterior is None:
            return validation.ValidatedFit(model.estimator.fit(data), None)
        options = build_refit_options(posterior, (entropy, fold_index))
        # A fold can lack a level, and so a coefficient that has a prior.
        priors = collect_user_priors(posterior.priors)
        result = fit_posterior(data, priors, options, should_validate_keys=False)
        if not has_converged(*result):
            unconverged_folds.append(fold_index + 1)
        return validation.ValidatedFit(*result)

    should_show_progress = posterior is not None and (
        posterior.options is None or posterior.options.should_show_progress
    )
    with report_progress("Refitting", should_show_progress) as report_fraction:
        held_out = validation.cross_validate(model, frames, fold_count, unit_keys, refit)
    if unconverged_folds:
        notes.append(
            Message(
                t"The sampler did not converge without fold {format_list(unconverged_folds)}, so "
                t"the held-out measures are unreliable. Fit the model with more {Option('draws')}."
            )
        )
        warn(notes[-1])
    return _tabulate_validation(model, training, held_out, fold_count, bin_count, notes)


def _build_validated_fit(model: FittedModel, uncertainty: Uncertainty) -> validation.ValidatedFit:
    return validation.ValidatedFit(
        model, uncertainty if isinstance(uncertainty, Posterior) else None
    )


def _resolve_groups(model: FittedModel, uncertainty: Uncertainty, groups: Any) -> Any:
    """Return the grouping factor that ``groups`` names or defaults to, or else ``groups``."""
    if groups is not None or uncertainty.unit_columns:
        return resolve_grouping_factor(model, groups)
    return _select_default_grouping(model)


def _select_default_grouping(model: FittedModel) -> GroupingFactor | None:
    """Select the outermost grouping factor; of crossed ones, that with the most levels."""
    groupings = list_groupings(model.specification.parts)
    candidates = [x for x in groupings if x.level_count >= _MIN_HELD_OUT_LEVEL_COUNT]
    return next(iter(find_outermost_groupings(model, candidates)), None)


def _validate_on_table(
    model: FittedModel,
    uncertainty: Uncertainty,
    table: DataTable,
    row_arguments: Mapping[str, Any],
    bin_count: int | None,
) -> Validation:
    unit_names = list(dict.fromkeys(chain(*uncertainty.unit_columns)))
    if grouping := None if unit_names else _select_default_grouping(model):
        unit_names = list(grouping.columns)
    frames, notes = _read_holdout_rows(model, table, row_arguments, unit_names)
    unit_keys: list[UnitKeys] = []
    if incomplete_names := _find_incomplete_columns(frames, unit_names):
        notes.append(
            "Calibration intervals treat the rows as independent, because data= has no "
            f"complete column for {format_list(map(format_column_name, incomplete_names))}."
        )
    elif grouping:
        unit_keys = [Grouping.from_frames(unit_names, frames).encode_rows]
    else:
        unit_keys = uncertainty.build_unit_keys(frames)
    if model.mixed is not None:
        notes += _describe_new_levels(model, frames)
    fit = _build_validated_fit(model, uncertainty)
    null_predictor = fit_null_predictor(*fit)
    training = validation.evaluate_training_rows(fit, null_predictor)
    held_out = validation.evaluate_held_out_rows(fit, null_predictor, frames, unit_keys)
    return _tabulate_validation(model, training, held_out, None, bin_count, notes)


def _describe_new_levels(model: FittedModel, frames: Blocks[Frame]) -> list[str]:
    """Count the held-out rows whose level of each grouping factor is new, missing or absent."""
    groupings = list_groupings(model.specification.parts)

    def count_new_rows(frame: Frame) -> list[int]:
        levels = (encode_known_levels(x, frame.columns, len(frame)) for x in groupings)
        return [int((indices < 0).sum()) for indices in levels]

    row_count = frames.sum(len)
    return [
        f"{count:,} of the {row_count:,} held-out rows have no fitted level of {grouping.label}."
        for grouping, count in zip(groupings, frames.sum(count_new_rows), strict=True)
    ]


def _tabulate_validation(
    model: FittedModel,
    training: validation.HoldoutEvaluation,
    held_out: validation.HoldoutEvaluation,
    fold_count: int | None,
    bin_count: int | None,
    notes: list[str],
) -> Validation:
    """Build the result, extending ``notes``. ``fold_count`` is None for a held-out table."""
    family, specification = model.family, model.specification
    if message := validation.format_exclusion_warning(held_out):
        if not held_out.model.losses:
            raise DataError(t"Nothing can be validated. {message}")
        warn(message)
        notes.append(message)
    metrics = {
        (rows_label, model_label): compute_metrics(losses.losses, losses.rows, family)
        for rows_label, evaluation in (("training", training), ("held out", held_out))
        for model_label, losses in (("fitted", evaluation.model), ("null", evaluation.null))
    }
    notes.append(
        "The null model has only an intercept and any offset, fitted to the training rows."
    )
    if model.mixed is not None:
        notes.append(
            "Predictions use the effects of the groups that were fitted, and average over those of "
            "new groups. The null model has no random effects."
        )
    title = "Validation on held-out rows"
    if fold_count is not None:
        title = f"Cross-validation in {fold_count} folds"
        notes.append(
            "The folds are pooled. Each fold's null model is fitted without that fold, so it does "
            "slightly worse than the mean of all the rows."
        )
        if "auc" in metrics["held out", "null"] and not specification.parts[0].offsets:
            # Pooling would rank the folds by their training means, which correlate negatively
            # with their held-out means.
            metrics["held out", "null"]["auc"] = 0.5
    if min(held_out.retained_fraction, training.retained_fraction) < 1:
        notes.append(
            "Calibration and any AUC use an even sample of at most about "
            f"{get_execution_options().max_validation_rows:,} rows. "
            "The other measures use every row."
        )
    if model.estimator.is_bayesian:
        notes.append(
            "Predictions and densities are those of the posterior predictive distribution. The "
            "null model is fitted by maximum likelihood."
        )
    deviance = metrics["held out", "fitted"]["deviance"]
    if message := validation.format_nonfinite_loss_warning(deviance, model):
        warn(message)
        notes.append(message)
    scored = ScoredRows.concatenate(held_out.model.rows)
    bin_count = bin_count or (10 if scored.frequencies.sum() >= 500 else 5)
    scale_suffix = format_scale_suffix(specification)
    calibration = Table(
        compute_calibration(scored, family, bin_count),
        title=f"Calibration on the held-out rows{scale_suffix and ','}{scale_suffix}",
    )
    outcome = family.build_response(None, None).description + scale_suffix
    return Validation(metrics, calibration, scored, outcome, title, notes)


def _assign_folds(
    model: FittedModel, uncertainty: Uncertainty, fold_count: int | None, groups: Any, entropy: int
) -> _FoldAssignment:
    """Assign the fitted rows to folds that keep ``groups``, clusters or sampling units whole."""
    frames, column_sets = _find_dependent_units(model, uncertainty)
    weight_columns = model.specification.weight_columns
    is_survey = weight_columns.sampling is not None
    if groups is not None:
        frames, name = attach_groups(model, frames, groups, "groups")
        # groups= overrides clusters, since a model with a term for each cannot predict a new one.
        column_sets = [(name,), *column_sets] if is_survey else [(name,)]
    if column_sets:
        assignment = _assign_folds_by_group(frames, column_sets, fold_count, is_survey, entropy)
        if not isinstance(groups, GroupingFactor):
            return assignment
        return replace(assignment, notes=[f"Rows with the same {groups.label} share a fold."])
    fold_count = fold_count or _DEFAULT_FOLD_COUNT
    if fold_count > (row_count := int(model.row_counts.observation_count)):
        raise RequestError(f"There are only {row_count:,} rows, too few for {fold_count:,} folds.")
    frames = assign_row_folds(frames, fold_count, weight_columns.frequency, entropy)
    return _FoldAssignment(frames=frames, fold_count=fold_count, notes=[])


def _find_dependent_units(
    model: FittedModel, uncertainty: Uncertainty
) -> tuple[Blocks[Frame], list[tuple[str, ...]]]:
    """Return the fitted rows, and the columns that define each kind of cluster or sampling unit."""
    frames = get_fitted_frames(model)
    has_replicates = uncertainty.covariance_type is CovarianceType.SURVEY_REPLICATES
    # A model that was saved without rows has no replicate weights either.
    if not (has_replicates and frames.is_available):
        return frames, uncertainty.unit_columns
    (label_units,) = uncertainty.build_unit_keys(frames)
    labeled_frames = frames.flat_map_lazily(
        lambda frame: (frame.with_columns({REPLICATE_UNIT: label_units(frame)}),)
    )
    return labeled_frames, [(REPLICATE_UNIT,)]


def _assign_folds_by_group(
    frames: Blocks[Frame],
    column_sets: list[tuple[str, ...]],
    fold_count: int | None,
    is_survey: bool,
    entropy: int,
) -> _FoldAssignment:
    """Assign folds that divide no group of any of ``column_sets``.

    If crossed groups leave too few components, a survey raises. Other fits use the first set.
    """
    groupings = [build_grouping(names, frames, "groups") for names in column_sets]
    descriptions = {_GROUPS_COLUMN: "group", REPLICATE_UNIT: "unit of the replicate weights"}
    labels = [descriptions.get(names[-1], format_column_name(names[-1])) for names in column_sets]
    components = find_connected_groups(groupings, frames)
    note = f"Rows with the same {' or '.join(labels)} share a fold."
    if len(groupings) > 1 and components.max() + 1 < (fold_count or 2):
        if is_survey:
            raise RequestError(
                t"{Option('groups')} divides the survey's sampling units, and keeping both whole "
                t"leaves too few groups ({components.max() + 1}) for the folds.\nOmit "
                t"{Option('groups')}, or give groups that contain whole units."
            )
        components = np.arange(len(groupings[0]))
        note = (
            f"Rows with the same {labels[0]} share a fold. The clusters of {labels[1]} cross "
            "those, so they occur in several folds."
        )
    fold_count = fold_count or int(np.clip(components.max() + 1, 2, _DEFAULT_FOLD_COUNT))
    frames = assign_group_folds(frames, fold_count, groupings[0], components, entropy)
    return _FoldAssignment(frames=frames, fold_count=fold_count, notes=[note])


def _find_incomplete_columns(frames: Blocks[Frame], names: list[str]) -> list[str]:
    """Return those of ``names`` that ``frames`` lacks, or has with missing values."""

    def count_missing(frame: Frame) -> dict[str, int]:
        return {
            name: int(compute_missing_mask(frame[name]).sum()) if name in frame.columns else 1
            for name in names
        }

    return [name for name, count in frames.sum(count_missing).items() if count] if names else []


def _read_holdout_rows(
    model: FittedModel, table: DataTable, row_arguments: Mapping[str, Any], unit_names: list[str]
) -> tuple[Blocks[Frame], list[str]]:
    """Return the complete rows of ``table``, with outcomes, weights and any units, and notes."""
    specification, arguments = model.specification, RowArguments(table)
    weight_columns, remaining_arguments = specification.weight_columns, dict(row_arguments)
    source_by_weight = {}
    for role, name in weight_columns.to_dict().items():
        # Sampling weights are the only weights that a survey's new rows can be given.
        argument = "weights" if role == "sampling" and not weight_columns.weights else role
        value = remaining_arguments.pop(argument, name if name in table.names else None)
        if (source := arguments.add_argument(argument, value)) is None:
            raise DataError(
                t"The model's rows had {argument}, so held-out rows need them too.\n"
                t"Give {Option(argument)} a column's name or an array."
            )
        source_by_weight[name] = source
    if unused := sorted(remaining_arguments.keys() - {"offset", "exposure"}):
        raise RequestError(t"The model was fitted without {Option(unused[0])}, so omit it.")
    outcome_names = [name for node in specification.outcomes for name in list_column_names(node)]
    if absent := [name for name in outcome_names if name not in table.names]:
        raise DataError(f"The held-out rows need the outcome, and have no column '{absent[0]}'.")
    outcomes = {format_node_label(node): node for node in specification.outcomes}
    requirements = RowRequirements.from_expressions(
        outcomes | specification.expressions, source_by_weight
    )

    def select_usable_rows(frame: Frame) -> tuple[Frame, int]:
        """Return the usable rows, and the number of all rows."""
        weights = {name: frame[source] for name, source in source_by_weight.items()}
        frame = frame.with_columns(weights)
        usable_rows = filter_rows(frame, requirements, weight_columns, specification.outcomes)[0]
        return usable_rows, len(frame)

    extra_names = [*outcome_names, *(name for name in unit_names if name in table.names)]
    if model.mixed is not None:
        # This specification also reads the grouping columns that the table has.
        target = build_prediction_target(specification, "response", None, None)
        specification = apply_random_effects(target, model, "conditional").specification
    filtered = read_predictors(
        specification, arguments, extra_names=extra_names, offsets=remaining_arguments
    ).transform(select_usable_rows)
    frames = filtered.transform(lambda pair: pair[0])
    input_count, used_count = filtered.sum(lambda pair: pair[1]), frames.sum(len)
    if not used_count:
        raise DataError("No held-out row is complete and has a positive weight.")
    note = f"Held-out rows excluded for missing values or no weight: {input_count - used_count:,}."
    return frames, [note] if used_count < input_count else []
