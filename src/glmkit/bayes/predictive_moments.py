"""Moments of the fitted rows in each draw: the Bayesian R² and the mean of replicated outcomes."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.predictive_rows import (
    EncodedRows,
    ParameterDraws,
    sum_over_encoded_tiles,
    sum_over_tiles,
    sum_row_chunks,
)
from glmkit.errors import RequestError
from glmkit.fitting.fitted_model import FittedModel
from glmkit.jets import Value
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights

# A total whose mean is this many standard deviations from its bounds is normal, to well within
# the Monte Carlo error of its quantiles.
_MIN_NORMAL_MARGIN = 30


def compute_row_moments(rows: EncodedRows, draws: ParameterDraws) -> tuple[Array, Array]:
    """Return the mean and the variance of each row's outcome, with shape (draws, rows)."""
    family, parameters = rows.specification.family, rows.compute_parameters(draws)
    dispersion = draws.dispersion[:, None] / rows.block.observed.precision
    return family.mean(parameters), family.variance(parameters) * dispersion


def compute_r_squared_draws(
    model: FittedModel,
    draws: ParameterDraws,
    compute_moments: Callable[
        [EncodedRows, ParameterDraws], tuple[Array, Array]
    ] = compute_row_moments,
) -> Array:
    """Return, for each draw, the variance of the means over that plus the residual variance.

    See Gelman, Goodrich, Gabry and Vehtari, R-squared for Bayesian regression models, 2019.
    """
    family = model.family
    if family.is_categorical:
        raise RequestError(
            f"The outcome of the {family.name} family is categorical, so it has no variance to "
            "explain.\nCompare models with loo()."
        )

    # Sums about the outcome's mean avoid cancellation if it is far from zero.
    origin = 0.0 if family.is_trial_based else family.outcome.mean

    def sum_moments(tile: EncodedRows, batch: ParameterDraws) -> Array:
        counts = apply_weights(1.0, tile.block.observed.frequency, len(tile))
        mean, variance = compute_moments(tile, batch)
        mean = mean - origin
        return np.array([mean @ counts, np.square(mean) @ counts, variance @ counts])

    count = model.row_counts.observation_count
    mean_sum, square_sum, variance_sum = sum_over_encoded_tiles(model, draws, sum_moments)
    explained = np.maximum(square_sum - mean_sum**2 / count, 0.0) / (count - 1)
    r_squared: Array = explained / (explained + variance_sum / count)
    return r_squared


def draw_predictive_means(model: FittedModel, draws: ParameterDraws) -> Array:
    """Draw, for each draw, the mean of replicated outcomes of the fitted rows."""
    family, dispersion = model.family, draws.dispersion

    def sum_moments(tile: ModelBlock, parameters: list[Value]) -> Array:
        observed = tile.observed
        unit = family.to_input_scale(observed, 1.0)
        counts = apply_weights(unit, observed.frequency, len(tile))
        mean = family.mean(parameters) @ counts
        variance = family.variance(parameters) @ (counts * unit / observed.precision)
        return np.array([mean, variance, np.full_like(mean, counts.sum())])

    def draw_totals(chunk: ModelBlock, parameters: list[Value]) -> Value:
        observed, generator = chunk.observed, np.random.default_rng(int(chunk.frame.row_indices[0]))
        outcomes = family.random(generator, observed, parameters, dispersion[:, None])
        outcomes = family.to_input_scale(observed, outcomes)
        if (frequency := observed.frequency) is not None:
            # This has the mean and variance of the sum of a row's independent observations.
            mean = family.mean(parameters) * family.to_input_scale(observed, 1.0)
            outcomes = frequency * mean + np.sqrt(frequency) * (outcomes - mean)
        return outcomes.sum(1)

    totals = None
    # A user-defined family may have no variance.
    with suppress(RequestError):
        mean, variance, unit_count = sum_over_tiles(model, draws, sum_moments)
        (low, high), deviation = family.support.bounds, np.sqrt(variance * dispersion)
        margin = np.minimum(mean - low * unit_count, high * unit_count - mean)
        if np.median(margin / deviation) > _MIN_NORMAL_MARGIN:
            totals = np.random.default_rng(0).normal(mean, deviation)
    if totals is None:
        totals = sum_row_chunks(model, draws, draw_totals)
    return np.asarray(totals / model.row_counts.observation_count)
