"""The effect of deleting each row, by one Newton step (Pregibon, 1981; Williams, 1987)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np

from glmkit.array_types import AnyArray, Array, IntArray
from glmkit.checks.mixed_leverage import MixedBlockLeverage, MixedHatMatrix, invert_information
from glmkit.checks.posterior_models import ModelAtMean
from glmkit.checks.residuals import (
    compute_deviance_residuals,
    compute_fitted_values,
    compute_pearson_residuals,
    gather_array,
    gather_columns,
)
from glmkit.fitting.estimability import find_infinite_parameters
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.statistics import compute_deviance
from glmkit.inference.leverage import EXACT_FIT_TOLERANCE, BlockLeverage, HatMatrix, RowInformation
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import HessianSums

# The columns of the influence table, apart from the DFBETAs.
_MAX_COLUMN_COUNT = 9


@dataclass(frozen=True, eq=False, kw_only=True)
class _BlockInfluence:
    """The influence of each row of a block, for a frequency of 1.

    ``deletion_scores`` are the scores by row parameter, divided by 1 minus the leverage.
    ``fixed_distance`` is the part of ``cooks_distance`` that is not a change of random effects.
    """

    hat_block: BlockLeverage
    leverage: Array
    variance_fraction: Array
    deletion_scores: dict[int, Array]
    cooks_distance: Array
    fixed_distance: Array


def _build_hat_matrix(model: FittedModel) -> HatMatrix | MixedHatMatrix:
    if model.mixed is not None:
        return MixedHatMatrix.from_model(model)
    return HatMatrix.from_model(model, _compute_inverse_information(model))


def _compute_inverse_information(model: FittedModel) -> Array:
    """Compute it at unit dispersion for a single-level model, with any priors' information."""
    if not isinstance(model, ModelAtMean):
        return model.solution.factorization.compute_inverse()
    likelihood, row_information = model.likelihood, RowInformation.from_model(model)
    layout = likelihood.parameter_layout

    def sum_block(block: ModelBlock) -> HessianSums:
        return layout.compute_cross_products(
            block.designs, row_information(block).information, None
        )

    information = layout.assemble_dense(likelihood.structures, likelihood.rows.sum(sum_block))
    return invert_information(model.add_prior_information(information))


def _compute_variance_fraction(hat_block: BlockLeverage, leverage: Array) -> Array:
    """Compute a residual's variance over its error's; NaN for a row that is fitted exactly."""
    fraction = 1 - leverage / max(len(hat_block.row_parameter_indices), 1)
    fraction[fraction <= EXACT_FIT_TOLERANCE] = np.nan
    return fraction


def compute_standardized_residuals(model: FittedModel) -> Array:
    """Compute the deviance residuals, divided by their standard deviations."""
    model.rows.validate_memory("The residuals", 1)
    hat_matrix, family, dispersion = _build_hat_matrix(model), model.family, model.dispersion

    def compute_block_residuals(block: ModelBlock) -> Array:
        hat_block = hat_matrix(block)
        residuals: Array = compute_deviance_residuals(family, block.observed, hat_block.parameters)
        fraction = _compute_variance_fraction(hat_block, hat_block.compute_hat_values())
        return residuals / np.sqrt(dispersion * fraction)

    return gather_array(model, compute_block_residuals)


def _build_influence_function(
    model: FittedModel, hat_matrix: HatMatrix | MixedHatMatrix
) -> Callable[[ModelBlock], _BlockInfluence]:
    """Build a function that computes the influence of a block of ``model.likelihood.rows``."""
    slices = model.likelihood.parameter_layout.slices
    indices = hat_matrix.row_information.row_parameter_indices
    parameter_count = sum(slices[index].stop - slices[index].start for index in indices)
    scale = np.float64(model.dispersion * (parameter_count or np.nan))

    def compute_block_influence(block: ModelBlock) -> _BlockInfluence:
        hat_block = hat_matrix(block)
        leverage = hat_block.compute_hat_values()
        fraction = _compute_variance_fraction(hat_block, leverage)
        if len(indices) > 1:
            inflated = hat_block.inflate_scores(1.0).derivatives
            scores = {index: inflated[index] for index in indices}
        else:
            scores = {index: hat_block.scores.derivatives[index] / fraction for index in indices}
        if (frequencies := hat_block.scores.frequencies) is not None:
            scores = {index: values / frequencies for index, values in scores.items()}
        stacked = np.array(list(scores.values())).reshape(-1, len(block))

        def compute_distance(covariance: Array) -> Array:
            return np.asarray(np.einsum("ji,jki,ki->i", stacked, covariance, stacked) / scale)

        distance = fixed_distance = compute_distance(hat_block.covariance)
        if isinstance(hat_block, MixedBlockLeverage):
            fixed_distance = compute_distance(hat_block.fixed_covariance)
        return _BlockInfluence(
            hat_block=hat_block,
            leverage=leverage,
            variance_fraction=fraction,
            deletion_scores=scores,
            cooks_distance=distance,
            fixed_distance=fixed_distance,
        )

    return compute_block_influence


def find_most_influential_rows(model: FittedModel, row_count: int) -> Array:
    """Find the ``row_count`` rows with the largest Cook's distances, in decreasing order.

    In a mixed model, the distances are those of the coefficients alone.

    Returns
    -------
    An array of shape (3, rows): the row indices, the distances and the absolute standardized
    residuals. Each residual is the smaller of the deviance and the Pearson residual, since either
    has a long tail in some family.
    """
    hat_matrix, model = _build_hat_matrix(model), model.conditional_model
    family, layout, point = model.family, model.likelihood.parameter_layout, model.solution.point
    compute_block_influence = _build_influence_function(model, hat_matrix)
    dispersion = model.dispersion

    def select_largest(distances: Array) -> IntArray:
        indices = np.flatnonzero(distances >= 0)
        if len(indices) > row_count:
            indices = indices[np.argpartition(-distances[indices], row_count)[:row_count]]
        return indices[np.lexsort((indices, -distances[indices]))]

    def find_in_block(block: ModelBlock) -> Array:
        influence = compute_block_influence(block)
        indices = select_largest(influence.fixed_distance)
        if not len(indices):
            return np.empty((3, 0))
        rows = block.take(indices)
        parameters = layout.compute_row_parameters(rows.designs, rows.offsets, point)
        residuals = np.abs(compute_deviance_residuals(family, rows.observed, parameters))
        if not family.is_categorical:
            pearson = compute_pearson_residuals(family, rows.observed, parameters)
            residuals = np.minimum(residuals, np.abs(pearson))
        residuals /= np.sqrt(dispersion * influence.variance_fraction[indices])
        return np.array([rows.frame.to_index_array(), influence.fixed_distance[indices], residuals])

    def merge_results(left: Array, right: Array) -> Array:
        merged = np.hstack([left, right])
        return merged[:, select_largest(merged[1])]

    return model.likelihood.rows.reduce(find_in_block, merge_results)


def compute_influence(model: FittedModel, dfbetas: bool) -> dict[str, AnyArray]:
    """Compute the columns of R's ``influence.measures``, and the standardized residuals.

    Those of a mixed model are lme4's: they hold the variance parameters at their estimates.
    """
    names = [f"dfbetas[{coefficient.name}]" for coefficient in model.specification.coefficients]
    model.rows.validate_memory("The influence measures", _MAX_COLUMN_COUNT + dfbetas * len(names))
    hat_matrix, is_mixed = _build_hat_matrix(model), model.mixed is not None
    model = model.conditional_model
    family, layout = model.family, model.likelihood.parameter_layout
    dispersion, deviance, df = model.dispersion, compute_deviance(model), model.df_residual
    compute_block_influence = _build_influence_function(model, hat_matrix)
    compute_dfbetas = _build_dfbetas_function(model, hat_matrix) if dfbetas else None

    def compute_block_columns(block: ModelBlock) -> dict[str, AnyArray]:
        influence, observed = compute_block_influence(block), block.observed
        parameters, fraction = influence.hat_block.parameters, influence.variance_fraction
        scores, deviation = influence.deletion_scores, np.sqrt(dispersion * fraction)
        residuals = compute_deviance_residuals(family, observed, parameters)
        columns: dict[str, AnyArray] = {
            "row": np.add(block.frame.to_index_array(), 1, dtype=np.int64)
        }
        if not family.is_categorical:
            columns["fitted"] = compute_fitted_values(family, observed, parameters)
        columns |= {
            "leverage": influence.leverage,
            "cooks_distance": influence.cooks_distance,
            "std_residual": residuals / deviation,
        }
        if is_mixed:
            columns["cooks_distance_fixed"] = influence.fixed_distance
        if not family.is_categorical:
            pearson = compute_pearson_residuals(family, observed, parameters)
            columns["std_pearson"] = pearson / deviation
        if len(layout.part_indices) == len(scores) == 1 and not family.is_categorical:
            # R uses the deviance residual as the score, and estimates sigma without the row.
            squares = np.square(residuals)
            sigma = np.sqrt(dispersion if is_mixed else (deviance - squares / fraction) / (df - 1))
            step = residuals / (fraction * sigma)
            deleted_squares = squares + influence.leverage * np.square(pearson) / fraction
            studentized = np.copysign(np.sqrt(deleted_squares), residuals)
            columns["studentized"] = studentized / (sigma if family.has_pearson_dispersion else 1.0)
            columns["dffits"] = step * np.sqrt(influence.leverage)
            # Under a decreasing link, the score and the residual have opposite signs. R omits that.
            information = influence.hat_block.information[0, 0]
            scores = {0: np.copysign(step, scores[0]) * np.sqrt(information)}
        else:
            scores = {index: values / np.sqrt(dispersion) for index, values in scores.items()}
        if compute_dfbetas is not None:
            columns |= zip(names, compute_dfbetas(block, scores), strict=True)
        return columns

    return gather_columns(model, compute_block_columns)


def _compute_coefficient_sensitivity(model: FittedModel, inverse: Array) -> Array:
    """Compute each coefficient's change, in standard errors, per unit of each working score."""
    basis = model.solution.basis
    standard_errors = np.sqrt(basis.expand_covariance(inverse).diagonal())
    sensitivity = basis.expand_parameters(inverse).T / standard_errors[:, None]
    sensitivity[[*basis.aliased_indices.tolist(), *find_infinite_parameters(model)]] = np.nan
    return sensitivity[[coefficient.index for coefficient in model.specification.coefficients]]


def _build_dfbetas_function(
    model: FittedModel, hat_matrix: HatMatrix | MixedHatMatrix
) -> Callable[[ModelBlock, dict[int, Array]], Array]:
    """Build a function from a block and its scores to the changes, as (coefficients, rows)."""
    layout = model.likelihood.parameter_layout

    def multiply_design(block: ModelBlock, points: Array) -> dict[int, Array]:
        return dict(enumerate(layout.compute_row_parameters(block.designs, None, points)))

    if isinstance(hat_matrix, MixedHatMatrix):
        inverse, multiply = hat_matrix.inverse, hat_matrix.multiply_residual_design
    else:
        inverse, multiply = _compute_inverse_information(model), multiply_design
    sensitivity = _compute_coefficient_sensitivity(model, inverse)

    def compute_dfbetas(block: ModelBlock, scores: dict[int, Array]) -> Array:
        derivatives = multiply(block, sensitivity)
        terms = [derivatives[index] * values for index, values in scores.items()]
        return reduce(iadd, terms) if terms else np.zeros((len(sensitivity), len(block)))

    return compute_dfbetas
