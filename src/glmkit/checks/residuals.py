"""The fitted value and the residuals of each fitted row."""

from collections.abc import Callable

import numpy as np
from scipy import special

from glmkit.array_types import AnyArray, Array
from glmkit.bayes.predictive_rows import EncodedRows, ParameterDraws, compute_row_values
from glmkit.checks.effect_design import get_fitted_effects
from glmkit.checks.posterior_models import select_joint_draw
from glmkit.families import Family
from glmkit.families.records import ObservedRows, Parameters
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import Uncertainty
from glmkit.jets import Value, get_partials, seed_jets
from glmkit.model.block import ModelBlock

# Above this normal score, a distribution function is too close to 1 to be inverted accurately.
_MAX_NORMAL_SCORE = 7.5
# The posterior predictive distribution of a row is averaged over enough draws for about this Monte
# Carlo error in its normal score.
_SCORE_TOLERANCE = 0.003
_MIN_DRAW_COUNT = 100

# Maps rows and their parameters, which may have a leading axis of draws, to the rows' values.
type RowFunction = Callable[[Family, ObservedRows, Parameters], Value]


def gather_columns(
    model: FittedModel, compute: Callable[[ModelBlock], dict[str, AnyArray]]
) -> dict[str, AnyArray]:
    """Concatenate the arrays that ``compute`` returns for each block of ``model.likelihood.rows``.

    The blocks of a mixed model are those of its ``conditional_model``. Each block's arrays are
    copied as they arrive, so that the next block can reuse their memory.
    """
    model = model.conditional_model
    columns: dict[str, AnyArray] = {}
    row_count, start = model.row_counts.used_count, 0
    for size, chunks in model.likelihood.rows.map(lambda block: (len(block), compute(block))):
        if size == row_count:
            return chunks
        for name, chunk in chunks.items():
            if not start:
                columns[name] = np.empty((row_count, *chunk.shape[1:]), chunk.dtype)
            columns[name][start : start + size] = chunk
        start += size
    return columns


def gather_array(model: FittedModel, compute: Callable[[ModelBlock], Value]) -> Array:
    """Concatenate one array over all blocks, as `gather_columns` does."""
    return gather_columns(model, lambda block: {"values": compute(block)})["values"]


def evaluate_rows(
    model: FittedModel, function: RowFunction, uncertainty: Uncertainty | None = None
) -> Array:
    """Evaluate ``function`` of each fitted row's outcome and parameters, in the rows' order.

    If ``uncertainty`` is a posterior, the result is the median over its draws, each with its own
    group effects. Otherwise the parameters of a mixed model's rows include their effects' modes.
    """
    if isinstance(uncertainty, Posterior):
        return _compute_posterior_medians(model, uncertainty, function)
    model = model.conditional_model
    family, layout, point = model.family, model.likelihood.parameter_layout, model.solution.point
    model.rows.validate_memory("The fitted values or residuals", len(layout.part_indices))

    def evaluate_block(block: ModelBlock) -> Value:
        parameters = layout.compute_row_parameters(block.designs, block.offsets, point)
        return function(family, block.observed, parameters)

    return gather_array(model, evaluate_block)


def _compute_posterior_medians(
    model: FittedModel, posterior: Posterior, function: RowFunction
) -> Array:
    """Compute each row's median of ``function``.

    Where one linear predictor determines the mean, ``function`` is evaluated only at the medians of
    the row parameters. That is exact for a monotone function of the mean.
    """
    family = model.family
    model.rows.validate_memory("The fitted values or residuals", len(family.predictors))
    if model.mixed is not None:
        get_fitted_effects(model)
    draws = ParameterDraws.from_posterior(model, posterior)
    is_monotone = len(family.predictors) == 1 and not family.is_categorical
    is_monotone = is_monotone and family.build_response(None, None).predictor_index == 0
    scalars = [np.median(x) for x in model.specification.parameter_layout.get_scalars(draws.points)]

    def evaluate_chunk(chunk: ModelBlock, parameters: list[Value]) -> Array:
        if is_monotone:
            parameters = [_select_middle_draws(parameters[0]), *scalars]
        medians: Array = _select_middle_draws(function(family, chunk.observed, parameters)).mean(0)
        return medians.T

    return compute_row_values(model, draws, evaluate_chunk).T


def _select_middle_draws(values: Array) -> Array:
    """Return the two order statistics along the first axis whose mean is the median."""
    # A selection of one order statistic along a contiguous axis is several times quicker.
    ordered, index = np.array(np.moveaxis(values, 0, -1), order="C"), len(values) // 2
    ordered.partition(index)
    return np.array([ordered[..., : (len(values) + 1) // 2].max(-1), ordered[..., index]])


def compute_fitted_values(family: Family, rows: ObservedRows, parameters: Parameters) -> Value:
    """Compute the means, or a categorical outcome's probabilities with shape (rows, categories)."""
    if family.is_categorical:
        return np.stack(family.build_response(None, None).compute(parameters), -1)
    return family.mean(parameters)


def compute_response_residuals(family: Family, rows: ObservedRows, parameters: Parameters) -> Value:
    """Compute the outcome, or each category's indicator, minus its fitted value."""
    fitted = compute_fitted_values(family, rows, parameters)
    if not family.is_categorical:
        return rows.y - fitted
    return (rows.y[:, None] == np.arange(fitted.shape[-1])) - fitted


def compute_pearson_residuals(family: Family, rows: ObservedRows, parameters: Parameters) -> Value:
    """Compute the response residuals over their standard deviations at unit dispersion."""
    if not family.is_categorical:
        return family.compute_pearson_residuals(rows.y, parameters) * np.sqrt(rows.precision)
    residuals = compute_response_residuals(family, rows, parameters)
    variance = compute_fitted_values(family, rows, parameters) / np.reshape(rows.precision, (-1, 1))
    # A separated row's residual and variance are both zero.
    return np.where(np.square(residuals) == 0, 0.0, residuals / np.sqrt(variance))


def compute_deviance_residuals(family: Family, rows: ObservedRows, parameters: Parameters) -> Value:
    """Compute the signed square root of each row's deviance."""
    if family.is_categorical:
        # The sign is that of the observed category's index minus its expectation.
        residuals = compute_response_residuals(family, rows, parameters)
        signs = residuals @ np.arange(residuals.shape[-1])
    else:
        signs = family.compute_residual_signs(rows.y, parameters)
    values = family.unit_deviance(rows.y, parameters) * rows.precision
    # Rounding error can make the deviance of an exact fit slightly negative.
    np.sqrt(np.abs(values, out=values), out=values)
    return np.copysign(values, signs, out=values)


def compute_working_residuals(family: Family, rows: ObservedRows, parameters: Parameters) -> Value:
    """Compute the response residuals over the mean's derivative in the first linear predictor."""
    if family.is_categorical:
        raise family.build_unsupported_error('working residuals; use "deviance" or "quantile"')
    residuals = compute_response_residuals(family, rows, parameters)
    if family.is_trial_based:
        # 1 - mean suffers cancellation near 1, and variance / mean does not.
        mean = family.mean(parameters)
        is_cancelling = (rows.y == 1) & (mean > 0.5)
        residuals = np.where(is_cancelling, family.variance(parameters) / mean, residuals)
    return residuals / get_partials(family.mean(seed_jets(parameters, 1)))[0]


RESIDUAL_FUNCTIONS = {
    "deviance": compute_deviance_residuals,
    "pearson": compute_pearson_residuals,
    "response": compute_response_residuals,
    "working": compute_working_residuals,
}


def compute_quantile_residuals(
    model: FittedModel, uncertainty: Uncertainty | None, entropy: int
) -> Array:
    """Compute the normal score of each outcome in its fitted distribution (Dunn and Smyth, 1996).

    For a discrete outcome, the probability is drawn uniformly within the distribution's jump. The
    distribution of a single-level posterior is its predictive one. With group-level terms, it is
    conditional on one draw of the effects, and of a posterior's parameters. Residuals at the modes,
    or from the average over the draws, would be too narrow in small groups.
    """
    if model.mixed is not None:
        model = select_joint_draw(model, uncertainty, entropy).conditional_model
    elif isinstance(uncertainty, Posterior):
        return _compute_predictive_scores(model, uncertainty, entropy)
    family, layout, point = model.family, model.likelihood.parameter_layout, model.solution.point
    dispersion = model.dispersion
    model.rows.validate_memory("The residuals", 1)

    def compute_block_scores(block: ModelBlock) -> Array:
        parameters = layout.compute_row_parameters(block.designs, block.offsets, point)
        bounds = family.cdf(block.observed, parameters, dispersion)
        scores = _draw_normal_scores(block, *bounds, entropy)
        return _replace_extreme_scores(scores, family, block.observed, parameters, dispersion)

    return gather_array(model, compute_block_scores)


def _compute_predictive_scores(model: FittedModel, posterior: Posterior, entropy: int) -> Array:
    """Compute the normal scores in a single-level model's posterior predictive distribution."""
    specification, family = model.specification, model.family
    model.rows.validate_memory("The residuals", 1)
    # The posterior variance of a row's score is about its leverage.
    mean_leverage = model.parameter_count / model.row_counts.observation_count
    draw_count = max(mean_leverage / _SCORE_TOLERANCE**2, _MIN_DRAW_COUNT)
    stride = max(int(len(posterior.points) / draw_count), 1)
    draws = ParameterDraws.from_posterior(model, posterior).take(slice(None, None, stride))
    mean_point, dispersion = draws.points.mean(0), float(np.median(draws.dispersion))

    def average_bounds(chunk: ModelBlock, parameters: list[Value]) -> Array:
        lower, upper = family.cdf(chunk.observed, parameters, draws.dispersion[:, None])
        return np.array([bound.mean(0) for bound in np.broadcast_arrays(lower, upper)])

    def compute_block_scores(block: ModelBlock) -> Array:
        distinct, indices = EncodedRows.from_block(specification, block).aggregate_duplicates()
        lower, upper = np.hstack(list(distinct.map_chunks(draws, average_bounds)))[:, indices]
        scores, layout = (
            _draw_normal_scores(block, lower, upper, entropy),
            specification.parameter_layout,
        )
        parameters = layout.compute_row_parameters(block.designs, block.offsets, mean_point)
        return _replace_extreme_scores(scores, family, block.observed, parameters, dispersion)

    return np.concatenate(list(model.rows.map(compute_block_scores)))


def _draw_normal_scores(block: ModelBlock, lower: Value, upper: Value, entropy: int) -> Array:
    """Return the normal quantile of a uniform probability between each row's two bounds."""
    # A row's draw depends only on its index, and not on the division into blocks.
    indices = block.frame.to_index_array()
    first_index, stream = int(indices.min()), np.random.PCG64([entropy, 0])
    generator = np.random.Generator(stream.advance(first_index))
    uniforms = generator.random(indices.max() - first_index + 1)[indices - first_index]
    scores: Array = special.ndtri(lower + uniforms * (upper - lower))
    return scores


def _replace_extreme_scores(
    scores: Array, family: Family, rows: ObservedRows, parameters: Parameters, dispersion: float
) -> Array:
    """Replace inaccurate ``scores`` by the deviance residual, their saddlepoint approximation."""
    if not (is_extreme := (scores > _MAX_NORMAL_SCORE) | np.isneginf(scores)).any():
        return scores
    residuals = compute_deviance_residuals(family, rows, parameters)
    magnitudes = np.maximum(np.abs(residuals) / np.sqrt(dispersion), _MAX_NORMAL_SCORE)
    return np.where(is_extreme, np.copysign(magnitudes, scores), scores)
