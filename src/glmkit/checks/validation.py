"""Out-of-sample losses of a model and of the null model: on held-out rows, or cross-validated."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array, Mask
from glmkit.checks.call_formatting import format_formula, format_right_side, is_in_formula
from glmkit.checks.folds import split_fold
from glmkit.checks.holdout_prediction import HoldoutPredictor, fit_null_predictor, score_block
from glmkit.checks.metrics import LossSums, ScoredRows
from glmkit.config import get_execution_options
from glmkit.data.columns import Frame, Level, format_level, to_factor
from glmkit.errors import DataError, GlmError, GlmWarning, format_list
from glmkit.execution.blocks import Blocks
from glmkit.fitting.estimability import compute_null_direction
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.encoded_terms import Part, collect_expressions
from glmkit.formula.evaluation import evaluate_expression
from glmkit.formula.expansion import ExpandedPart, abbreviate_label, expand_formula
from glmkit.formula.grammar import parse_formula
from glmkit.formula.syntax import Node, format_node_label
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import UnitKeys
from glmkit.model.block import ModelBlock, build_blocks
from glmkit.model.model_data import ModelData, build_model_data
from glmkit.model.parameter_layout import ParameterLayout
from glmkit.model.specification import ModelSpecification

# The fractional parts of its multiples are evenly distributed, and match no period of the rows.
_INVERSE_GOLDEN_RATIO = 0.6180339887498949
# A row has no prediction if a null direction changes its predictor by more than this fraction.
_ESTIMABILITY_TOLERANCE = 1e-8


class ValidatedFit(NamedTuple):
    """A model and, if it is Bayesian, the posterior that it predicts from."""

    model: FittedModel
    posterior: Posterior | None


@dataclass(kw_only=True)
class ValidationLosses:
    """One model's losses in each block and, if ``should_retain_rows``, its scored rows."""

    should_retain_rows: bool
    losses: list[LossSums] = field(default_factory=list)
    rows: list[ScoredRows] = field(default_factory=list)


@dataclass(kw_only=True)
class HoldoutEvaluation:
    """The accumulated losses of a model and of the null model on the same rows.

    Attributes
    ----------
    retained_fraction
        The fraction of the scored rows that is retained in memory. The losses include all rows.
    excluded_counts
        The number of rows without a prediction, by the printed reason.
    """

    model: ValidationLosses
    null: ValidationLosses
    retained_fraction: float
    unit_keys: Sequence[UnitKeys]
    excluded_counts: Counter[str] = field(default_factory=Counter)


def evaluate_training_rows(fit: ValidatedFit, null: HoldoutPredictor) -> HoldoutEvaluation:
    """Evaluate ``fit`` and ``null`` on the fitted rows."""
    model = fit.model
    evaluation = _create_evaluation(model, model.rows, (), needs_calibration=False)
    _accumulate_losses(evaluation, fit, null, model.rows, model.family.outcome.levels)
    return evaluation


def evaluate_held_out_rows(
    fit: ValidatedFit, null: HoldoutPredictor, frames: Blocks[Frame], unit_keys: Sequence[UnitKeys]
) -> HoldoutEvaluation:
    """Evaluate ``fit`` and ``null`` on ``frames``, which have no missing values."""
    model = fit.model
    evaluation = _create_evaluation(model, frames, unit_keys)
    blocks = _build_known_level_blocks(evaluation, model.specification, frames)
    _accumulate_losses(evaluation, fit, null, blocks, model.family.outcome.levels)
    return evaluation


def cross_validate(
    model: FittedModel,
    frames: Blocks[Frame],
    fold_count: int,
    unit_keys: Sequence[UnitKeys],
    refit: Callable[[ModelData, int], ValidatedFit],
) -> HoldoutEvaluation:
    """Evaluate each fold of ``frames`` under a ``refit`` of ``model`` to the other folds.

    ``refit`` also takes the index of the fold.
    """
    build_data, levels = _make_model_data_builder(model), model.family.outcome.levels
    evaluation = _create_evaluation(model, model.rows, unit_keys)
    for fold_index in range(fold_count):
        training, held_out = split_fold(frames, fold_index)
        if not held_out.sum(len):
            continue
        try:
            with warnings.catch_warnings(action="ignore", category=GlmWarning):
                fit = refit(build_data(training), fold_index)
                blocks = _build_known_level_blocks(evaluation, fit.model.specification, held_out)
                null = fit_null_predictor(*fit)
        except GlmError as error:
            raise DataError(
                t"The model cannot be fitted without fold {fold_index + 1} of {fold_count}. "
                t"{error}\nWith more folds, each fit has more rows."
            ) from error
        with warnings.catch_warnings(action="ignore", category=GlmWarning):
            _accumulate_losses(evaluation, fit, null, blocks, levels)
    return evaluation


def format_nonfinite_loss_warning(deviance: float, model: FittedModel) -> str | None:
    """Explain a held-out ``deviance`` that is not finite. Return None if it is finite."""
    if np.isfinite(deviance):
        return None
    if np.isnan(deviance) and model.mixed is not None:
        return (
            f"The held-out deviance is undefined: under the {model.family.link.name} link, normal "
            "random effects give a new group no valid mean. Compare models by log_density, or "
            "refit with the logit link for a probability, or the log link for another mean."
        )
    if np.isnan(deviance):
        return (
            "The held-out deviance is undefined: under this link, some predicted means are outside "
            "the family's range."
        )
    return (
        "The held-out deviance is infinite: an observed outcome has a predicted probability of 0, "
        "because of separation in the training rows. Merge rare levels, or use fewer terms."
    )


def format_exclusion_warning(evaluation: HoldoutEvaluation) -> str | None:
    """Describe the held-out rows that have no prediction. Return None if there are none."""
    if not (counts := +evaluation.excluded_counts):
        return None
    reasons = format_list((f"{reason} ({count:,})" for reason, count in counts.most_common()), 4)
    total = counts.total()
    subject = "1 held-out row is" if total == 1 else f"{total:,} held-out rows are"
    return f"{subject} not scored, by the model or the null model: {reasons}."


def _create_evaluation(
    model: FittedModel,
    rows: Blocks[Frame] | Blocks[ModelBlock],
    unit_keys: Sequence[UnitKeys],
    *,
    needs_calibration: bool = True,
) -> HoldoutEvaluation:
    """Create an empty evaluation, which retains the rows that calibration and the AUC need."""
    has_auc = model.family.is_trial_based
    max_row_count = get_execution_options().max_validation_rows
    return HoldoutEvaluation(
        model=ValidationLosses(should_retain_rows=has_auc or needs_calibration),
        null=ValidationLosses(should_retain_rows=has_auc),
        retained_fraction=min(max_row_count / max(rows.external_row_count, 1), 1.0),
        unit_keys=unit_keys,
    )


def _make_model_data_builder(model: FittedModel) -> Callable[[Blocks[Frame]], ModelData]:
    """Make a function that sets ``model`` up on other rows, and learns its state from them."""
    specification = model.specification
    family, weight_columns = specification.family, specification.weight_columns
    # These include any column that only a statistic reads, as in I(x / sd(z)).
    columns = next(model.rows.map(lambda block: list(block.frame.columns)))
    formula = format_formula(specification, map(format_right_side, specification.parts))
    offsets = [
        offset.expression for offset in specification.parts[0].offsets if not is_in_formula(offset)
    ]
    expanded = expand_formula(parse_formula(formula), columns)
    parts = tuple(map(_bind_factor_options, expanded.parts, specification.parts))
    expanded = replace(expanded, parts=parts)
    return lambda frames: build_model_data(
        formula,
        expanded,
        frames,
        family,
        weight_columns,
        offsets=offsets,
        order=family.outcome.levels,
    )


def _bind_factor_options(expanded: ExpandedPart, fitted: Part) -> ExpandedPart:
    """Take each factor that has options from the ``fitted`` part.

    ``labels`` and ``ref`` refer to the levels of all the rows, of which a fold can lack some.
    """
    bound_expressions, variables = collect_expressions([fitted]), []
    for label, node in expanded.variables:
        has_options = label == abbreviate_label(node) != format_node_label(node)
        variables.append((label, bound_expressions[label] if has_options else node))
    group_terms = tuple(
        replace(term, effects=_bind_factor_options(term.effects, fitted))
        for term in expanded.group_terms
    )
    return replace(expanded, variables=tuple(variables), group_terms=group_terms)


def _build_known_level_blocks(
    evaluation: HoldoutEvaluation, specification: ModelSpecification, frames: Blocks[Frame]
) -> Blocks[ModelBlock]:
    """Build blocks of the rows whose levels were fitted, and count the others in ``evaluation``."""
    factors = {
        variable.label: (variable.expression, variable.levels)
        for variable in specification.variables
        if variable.levels
    }
    outcome = specification.family.outcome
    if outcome.levels and specification.family.is_categorical:
        factors[outcome.label] = specification.outcomes[0], outcome.levels
    filtered = frames.flat_map_lazily(lambda frame: (_filter_known_levels(frame, factors),))
    evaluation.excluded_counts.update(filtered.sum(lambda pair: pair[1]))
    return build_blocks(specification, filtered.flat_map_lazily(lambda pair: (pair[0],)))


def _filter_known_levels(
    frame: Frame, factors: dict[str, tuple[Node, tuple[Level, ...]]]
) -> tuple[Frame, dict[str, int]]:
    """Return the rows whose levels are all in ``factors``, and counts of the others by reason."""
    is_known: Mask = np.ones(len(frame), bool)
    excluded_counts = {}
    for label, (node, levels) in factors.items():
        values = to_factor(evaluate_expression(node, frame.columns))
        is_unseen = is_known & (values.recode(levels).codes < 0)
        if not is_unseen.any():
            continue
        for level, count in Counter(values[is_unseen].to_objects().tolist()).items():
            predicate = "has no level" if level is None else f"is '{format_level(level)}'"
            excluded_counts[f"{label} {predicate}, which no training row has"] = count
        is_known &= ~is_unseen
    return frame if is_known.all() else frame.take(is_known), excluded_counts


def _accumulate_losses(
    evaluation: HoldoutEvaluation,
    fit: ValidatedFit,
    null: HoldoutPredictor,
    blocks: Blocks[ModelBlock],
    levels: tuple[Level, ...] | None,
) -> None:
    """Add the losses of ``fit`` and ``null`` on ``blocks`` to ``evaluation``.

    ``levels`` are the outcome's categories in all the data, of which ``fit`` may lack some.
    """
    (model, posterior), specification = fit, fit.model.specification
    if posterior is None:
        predictor, null_direction = (
            HoldoutPredictor.from_model(model),
            compute_null_direction(model),
        )
    else:
        predictor = HoldoutPredictor.from_posterior(model, posterior)
        null_direction = posterior.null_direction
    scorers = (
        partial(score_block, specification, predictor, levels or (), evaluation.unit_keys),
        partial(score_block, replace(specification, family=null.family), null, levels or (), ()),
    )
    accumulators = evaluation.model, evaluation.null
    retention_flags = [accumulator.should_retain_rows for accumulator in accumulators]
    layout, fraction = specification.parameter_layout, evaluation.retained_fraction

    def evaluate_block(block: ModelBlock) -> tuple[list[tuple[LossSums, list[ScoredRows]]], int]:
        input_row_count = len(block)
        if null_direction is not None:
            block = block.take(_find_estimable_rows(block, layout, null_direction))
        if not len(block):
            return [], input_row_count
        results = []
        for score, should_retain in zip(scorers, retention_flags, strict=True):
            sums, rows = score(block)
            if should_retain and fraction < 1:
                indices = block.frame.to_index_array()
                rows = rows.take(indices * _INVERSE_GOLDEN_RATIO % 1 < fraction)
            results.append((sums, [rows] if should_retain else []))
        return results, input_row_count - len(block)

    reason = "a combination of values that the training rows do not identify"
    for results, excluded_count in blocks.map(evaluate_block):
        evaluation.excluded_counts[reason] += excluded_count
        for accumulator, (sums, rows) in zip(accumulators, results, strict=False):
            accumulator.losses.append(sums)
            accumulator.rows += rows


def _find_estimable_rows(block: ModelBlock, layout: ParameterLayout, null_direction: Array) -> Mask:
    """Find the rows whose linear predictors do not change along ``null_direction``."""
    changes = layout.compute_row_parameters(block.designs, None, null_direction)
    max_changes = np.abs(changes[: len(layout.part_indices)]).max(0)
    scales = layout.compute_row_parameters(block.designs, None, np.abs(null_direction))[0]
    is_estimable: Mask = max_changes <= _ESTIMABILITY_TOLERANCE * max(np.abs(scales).max(), 1.0)
    return is_estimable
