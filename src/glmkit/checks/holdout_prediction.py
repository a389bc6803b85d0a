"""The predictions of a model and of the null model for a block of rows, and their losses."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.checks.metrics import LossSums, ScoredRows
from glmkit.checks.predictive_density import (
    PosteriorPredictor,
    RowPredictions,
    compute_log_densities,
)
from glmkit.data.columns import Level
from glmkit.design.matrix import DesignMatrix
from glmkit.effects.row_predictor import RowPredictor
from glmkit.errors import GlmWarning
from glmkit.families import Family
from glmkit.families.records import Parameters
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.maximum_likelihood import MAXIMUM_LIKELIHOOD
from glmkit.fitting.null_model import compute_null_predictor
from glmkit.formula.encoded_terms import Part, build_intercept
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import UnitKeys
from glmkit.jets import Value
from glmkit.model.aggregation import aggregate_blocks
from glmkit.model.block import ModelBlock
from glmkit.model.model_data import ModelData
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.specification import ModelSpecification

type _ParameterFunction = Callable[[ModelBlock], Parameters]


@dataclass(frozen=True, eq=False, kw_only=True)
class HoldoutPredictor:
    """Functions that compute the row parameters of a block of new rows.

    ``compute_extrapolated_parameters`` evaluates them further along a direction of recession. It
    is None unless the fit is separated. Both omit any random effects and any posterior, over which
    ``predict_rows`` integrates. ``density_predictor`` is the null model with its own scalars and
    dispersion, if it is compared with a mixed or Bayesian model.
    """

    family: Family
    compute_parameters: _ParameterFunction
    compute_extrapolated_parameters: _ParameterFunction | None = None
    dispersion: float = 1.0
    predict_rows: Callable[[ModelBlock], RowPredictions] | None = None
    density_predictor: HoldoutPredictor | None = None

    @classmethod
    def from_model(
        cls, model: FittedModel, convert_block: Callable[[ModelBlock], ModelBlock] | None = None
    ) -> HoldoutPredictor:
        """Predict from ``model``. ``convert_block`` gives a block that model's design matrices."""
        layout, solution = model.specification.parameter_layout, model.solution

        def compute_parameters(point: Array, block: ModelBlock) -> Parameters:
            designs = (convert_block(block) if convert_block else block).designs
            return layout.compute_row_parameters(designs, block.offsets, point)

        extrapolate = None
        if len(solution.recession_directions):
            direction = solution.basis.expand_parameters(solution.recession_directions[0])
            extrapolate = partial(compute_parameters, model.parameters + direction)
        predict_rows = None
        if model.mixed is not None:
            predict_rows = partial(_predict_at_modes, RowPredictor.from_model(model))
        return cls(
            family=model.family,
            compute_parameters=partial(compute_parameters, model.parameters),
            compute_extrapolated_parameters=extrapolate,
            dispersion=model.dispersion,
            predict_rows=predict_rows,
        )

    @classmethod
    def from_posterior(cls, model: FittedModel, posterior: Posterior) -> HoldoutPredictor:
        """Predict from the posterior predictive distribution."""
        draws = ParameterDraws.from_posterior(model, posterior)
        predictor = cls.from_model(_center_model(model, posterior))
        return replace(
            predictor, predict_rows=PosteriorPredictor(model.specification, draws).predict
        )

    def compute_log_densities(self, block: ModelBlock, parameters: Parameters) -> Array:
        return np.asarray(self.family.log_density(block.observed, parameters, self.dispersion))


def _center_model(model: FittedModel, posterior: Posterior) -> FittedModel:
    """Return ``model`` at the posterior mean, whose scalars define the deviance."""
    dispersion = float(np.median(posterior.dispersion))
    return replace(model, parameters=posterior.points.mean(0), dispersion=dispersion)


def fit_null_predictor(model: FittedModel, posterior: Posterior | None) -> HoldoutPredictor:
    """Fit only the intercepts and offsets, in the family that defines this model's deviance."""
    if posterior is not None:
        model = _center_model(model, posterior)
    family = model.family.fix_scalars(model.scalars)
    if (eta := compute_null_predictor(model, family)) is not None:
        predictor = HoldoutPredictor(family=family, compute_parameters=lambda block: [eta])
    else:
        predictor = _fit_intercepts(model, family)
    if model.mixed is None and posterior is None:
        return predictor
    return replace(predictor, density_predictor=_fit_intercepts(model, model.family))


def _fit_intercepts(model: FittedModel, family: Family) -> HoldoutPredictor:
    intercept = build_intercept()
    parts = tuple(Part((intercept,), part.offsets) for part in model.specification.parts)
    specification = replace(model.specification, family=family, parts=parts, uses_codes=False)
    rows, subsample, stride = model.rows.transform(_to_intercept_block), None, 1
    if rows.is_streamed:
        rows, subsample, stride = aggregate_blocks(rows, model.row_counts.used_count)
    data = ModelData(
        specification=specification,
        row_counts=model.row_counts,
        rows=rows,
        subsample=subsample,
        subsample_stride=stride,
    )
    with warnings.catch_warnings(action="ignore", category=GlmWarning):
        return HoldoutPredictor.from_model(MAXIMUM_LIKELIHOOD.fit(data), _to_intercept_block)


def _to_intercept_block(block: ModelBlock) -> ModelBlock:
    design = DesignMatrix.from_array(np.ones((len(block), 1)))
    return replace(block, designs=(design,) * len(block.designs))


def score_block(
    specification: ModelSpecification,
    predictor: HoldoutPredictor,
    levels: tuple[Level, ...],
    unit_keys: Sequence[UnitKeys],
    block: ModelBlock,
) -> tuple[LossSums, ScoredRows]:
    """Predict the rows of ``block``, with a category for each of ``levels``, and sum the losses."""
    family, observed, row_count = predictor.family, block.observed, len(block)

    def compute_deviances(parameters: Parameters) -> Array:
        unit_deviances = family.unit_deviance(observed.y, parameters)
        return apply_weights(unit_deviances, observed.kernel_weight, row_count)

    parameters = predictor.compute_parameters(block)
    deviances = compute_deviances(parameters)
    scored = ScoredRows.from_block(
        specification,
        block,
        lambda other: parameters if other is block else predictor.compute_parameters(other),
        unit_keys,
    )
    is_diverging, log_densities = None, None
    if extrapolate := predictor.compute_extrapolated_parameters:
        # In the limit, a separated fit gives some outcomes a probability of 0 and an infinite loss.
        is_diverging = compute_deviances(extrapolate(block)) > deviances + 1
    if predictor.predict_rows is not None:
        predictions = predictor.predict_rows(block)
        scored, log_densities = _replace_means(scored, predictions.means), predictions.log_densities
        unit_deviances = _compute_predictive_deviances(predictor, block, predictions)
        deviances = apply_weights(unit_deviances, observed.kernel_weight, row_count)
    elif null := predictor.density_predictor:
        log_densities = null.compute_log_densities(block, null.compute_parameters(block))
    if is_diverging is not None:
        deviances = np.where(is_diverging, np.inf, deviances)
    if family.is_categorical:
        level_indices = np.array([levels.index(level) for level in family.outcome.levels or ()])
        predicted = np.zeros((row_count, len(levels)))
        predicted[:, level_indices] = scored.predicted
        y = level_indices[observed.y.astype(np.intp)]
        scored = replace(scored, y=y, predicted=predicted, rates=predicted)
    frequency = row_count if observed.frequency is None else observed.frequency.sum()
    sums = LossSums.from_scored_rows(scored, family, deviance=deviances.sum(), frequency=frequency)
    if log_densities is not None:
        log_densities = np.where(np.isposinf(deviances), -np.inf, log_densities)
        total = apply_weights(log_densities, observed.frequency, row_count).sum()
        sums = replace(sums, log_density=float(total))
    return sums, scored


def _predict_at_modes(row_predictor: RowPredictor, block: ModelBlock) -> RowPredictions:
    """Predict with the modes of known groups, and integrate over the effects of new ones."""
    model = row_predictor.model
    parameters, covariances = row_predictor.compute_moments(block.frame)
    log_densities = compute_log_densities(
        model.family, block.observed, parameters, covariances, model.dispersion
    )
    return RowPredictions(parameters, row_predictor.predict(block.frame), log_densities)


def _replace_means(scored: ScoredRows, means: Array) -> ScoredRows:
    """Return ``scored`` with the predictions ``means``, of shape (outcomes, rows)."""
    if scored.predicted.ndim == 2:
        return replace(scored, predicted=means.T, rates=means.T)
    rates = means[0]
    if not np.array_equal(scored.rates, scored.predicted):
        rates = rates * scored.rates / scored.predicted
    return replace(scored, predicted=means[0], rates=rates)


def _compute_predictive_deviances(
    predictor: HoldoutPredictor, block: ModelBlock, predictions: RowPredictions
) -> Value:
    """Compute the unit deviances of the means, or of the densities if no mean determines them."""
    family, observed = predictor.family, block.observed
    parameters, means, log_densities = predictions
    if not family.is_categorical and len(family.predictors) == 1:
        eta = family.link.predictor(means[0])
        # A separated row's mean is rounded to its bound.
        is_unchanged = np.isinf(eta) | np.isclose(means[0], family.mean(parameters), 1e-13, 0.0)
        at_means = [np.where(is_unchanged, parameters[0], eta), *parameters[1:]]
        # A user-defined family's mean need not be the inverse link.
        if np.allclose(family.mean(at_means), means[0], equal_nan=True):
            return family.unit_deviance(observed.y, at_means)
    log_ratios = log_densities - predictor.compute_log_densities(block, parameters)
    deviances = family.unit_deviance(observed.y, parameters)
    return deviances - 2 * predictor.dispersion * log_ratios / observed.precision
