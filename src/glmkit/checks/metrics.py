"""Metrics of predictive accuracy: errors, discrimination and calibration."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce

import numpy as np
from scipy import special

from glmkit.array_types import AnyArray, Array, IntArray, Mask
from glmkit.checks.residuals import compute_fitted_values
from glmkit.data.columns import Level
from glmkit.execution.blocks import add_results
from glmkit.families import Family
from glmkit.families.records import Parameters
from glmkit.inference.uncertainty import UnitKeys
from glmkit.model.block import ModelBlock
from glmkit.model.columns import get_numeric_column
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.specification import ModelSpecification

# Predictions of rows with equal predictors can differ by this relative error, and are still tied.
_TIE_TOLERANCE = 1e-13


def has_exposure(specification: ModelSpecification) -> bool:
    """Test whether the offset multiplies a rate or a hazard, however it was written."""
    family = specification.family
    is_multiplicative = family.link.name in ("log", "cloglog") and not family.is_categorical
    return is_multiplicative and bool(specification.parts[0].offsets)


def is_scored_as_rate(specification: ModelSpecification) -> bool:
    """Test whether outcomes are divided by their exposure. A probability is not."""
    family = specification.family
    return has_exposure(specification) and family.link.name == "log" and not family.is_trial_based


def format_scale_suffix(specification: ModelSpecification) -> str:
    """Return the suffix of an outcome's description that names the scale of its calibration."""
    return " per unit of exposure" if is_scored_as_rate(specification) else ""


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoredRows:
    """The outcomes ``y`` of some rows, with a model's predictions.

    Attributes
    ----------
    predicted
        The means, or a categorical outcome's probabilities with shape (rows, categories).
    frequencies
        The number of observations that each row represents.
    weights
        The product of all of a row's weights and trials.
    exposure
        The divisor that converts an outcome to a rate, or 1.
    rates
        The predictions at an exposure of 1, by which calibration ranks the rows.
    unit_labels
        A column of labels for each kind of cluster or sampling unit.
    """

    y: Array
    predicted: Array
    frequencies: Array
    weights: Array
    exposure: Array
    rates: Array
    unit_labels: Array

    @classmethod
    def from_block(
        cls,
        specification: ModelSpecification,
        block: ModelBlock,
        predict: Callable[[ModelBlock], Parameters],
        unit_keys: Sequence[UnitKeys],
    ) -> ScoredRows:
        """Score a block with the parameters that ``predict`` returns for ``specification``."""
        family, observed, row_count = specification.family, block.observed, len(block)

        def compute_means(block: ModelBlock) -> Array:
            means: Array = compute_fitted_values(family, observed, predict(block))
            return means if family.is_categorical else apply_weights(means, None, row_count)

        predicted = rates = compute_means(block)
        exposure = np.broadcast_to(1.0, row_count)
        if has_exposure(specification):
            rates = compute_means(replace(block, offsets=(None,) * len(block.offsets)))
        if is_scored_as_rate(specification) and (offset := block.offsets[0]) is not None:
            exposure = np.exp(offset)
        frequencies = get_numeric_column(block.frame, specification.weight_columns.frequency)
        labels = np.array([label_units(block.frame) for label_units in unit_keys], float)
        return cls(
            y=observed.y,
            predicted=predicted,
            frequencies=apply_weights(1.0, frequencies, row_count),
            weights=apply_weights(1.0, observed.kernel_weight, row_count),
            exposure=exposure,
            rates=rates,
            unit_labels=labels.reshape(len(unit_keys), row_count).T,
        )

    def to_rates(self) -> ScoredRows:
        """Return the outcomes and means per unit of exposure, weighted by the exposure."""
        if (self.exposure == 1).all():
            return self
        return replace(
            self,
            y=self.y / self.exposure,
            predicted=self.predicted / self.exposure,
            weights=self.weights * self.exposure,
            exposure=np.ones_like(self.exposure),
        )

    @classmethod
    def concatenate(cls, chunks: Sequence[ScoredRows]) -> ScoredRows:
        return cls(
            **{
                field.name: np.concatenate([getattr(chunk, field.name) for chunk in chunks])
                for field in fields(cls)
            }
        )

    def take(self, mask: Mask) -> ScoredRows:
        return ScoredRows(**{field.name: getattr(self, field.name)[mask] for field in fields(self)})


@dataclass(frozen=True, kw_only=True)
class LossSums:
    """Sums over scored rows, from which `compute_metrics` computes all metrics except the AUC.

    Attributes
    ----------
    losses
        The weighted sum of each loss that applies to the family, by name.
    weight, observation_count
        The sums of the rows' ``weights`` and ``frequencies``.
    frequency
        The sum of the frequencies times the sampling weights, which divides ``deviance``.
    mean, centered_sum_of_squares, minimum, maximum
        Statistics of the outcome.
    log_density
        The sum of the log predictive densities, where a mixed or Bayesian model is validated.
    """

    losses: dict[str, float]
    deviance: float
    weight: float
    observation_count: float
    frequency: float
    mean: float
    centered_sum_of_squares: float
    minimum: float
    maximum: float
    log_density: float | None = None

    @classmethod
    def from_scored_rows(
        cls, scored: ScoredRows, family: Family, *, deviance: float, frequency: float
    ) -> LossSums:
        """Sum the losses of ``scored``, whose total ``deviance`` and ``frequency`` are given."""
        y, predicted, weights = scored.y, scored.predicted, scored.weights
        if predicted.ndim == 2:
            observed_probability = predicted[np.arange(len(y)), y.astype(np.intp)]
            losses = {
                "brier": np.square(predicted).sum(1) - 2 * observed_probability + 1,
                "accuracy": predicted.argmax(1) == y,
            }
        else:
            errors = np.abs(y - predicted)
            losses = {"squared_error": np.square(errors), "absolute_error": errors}
        if family.is_trial_based:
            # These two terms convert the losses of a proportion to those of its single trials.
            variance = y * (1 - y)
            losses["entropy"] = (
                -_compute_x_log_x(y) - _compute_x_log_x(1 - y) if variance.any() else variance
            )
            losses["brier"] = losses["squared_error"] + variance
        weight = weights.sum()
        mean = float(weights @ y / weight)
        return cls(
            losses={name: weights @ values for name, values in losses.items()},
            deviance=deviance,
            weight=weight,
            observation_count=scored.frequencies.sum(),
            frequency=frequency,
            mean=mean,
            centered_sum_of_squares=float(weights @ np.square(y - mean)),
            minimum=y.min(),
            maximum=y.max(),
        )

    def __add__(self, other: LossSums) -> LossSums:
        weight, difference = self.weight + other.weight, other.mean - self.mean
        fraction = other.weight / weight
        within = self.centered_sum_of_squares + other.centered_sum_of_squares
        return LossSums(
            losses=add_results(self.losses, other.losses),
            deviance=self.deviance + other.deviance,
            weight=weight,
            observation_count=self.observation_count + other.observation_count,
            frequency=self.frequency + other.frequency,
            mean=self.mean + difference * fraction,
            centered_sum_of_squares=within + difference**2 * fraction * self.weight,
            minimum=min(self.minimum, other.minimum),
            maximum=max(self.maximum, other.maximum),
            log_density=add_results(self.log_density, other.log_density),
        )


def _compute_x_log_x(x: Array) -> Array:
    return x * np.log(np.where(x > 0, x, 1.0))


def compute_metrics(
    block_sums: Sequence[LossSums], rows: Sequence[ScoredRows], family: Family
) -> dict[str, float]:
    """Compute the metrics that apply to ``family``, by name. Only the AUC needs ``rows``."""
    sums = reduce(operator.add, block_sums)
    means = {name: total / sums.weight for name, total in sums.losses.items()}
    metrics = {"deviance": sums.deviance / sums.frequency}
    if sums.log_density is not None:
        metrics["log_density"] = sums.log_density / sums.frequency
    log_loss = sums.deviance / sums.weight / 2
    if family.is_categorical:
        metrics |= {"log_loss": log_loss, "brier": means["brier"], "accuracy": means["accuracy"]}
    else:
        if family.is_trial_based:
            log_loss += means["entropy"]
            metrics |= {"log_loss": log_loss, "brier": means["brier"], "auc": _compute_auc(rows)}
        rmse, mae = np.sqrt(means["squared_error"]), means["absolute_error"]
        metrics |= {"rmse": rmse, "mae": mae}
        if not family.is_trial_based:
            scale = sums.mean if sums.mean > 0 else np.nan
            metrics |= {"rmse_over_mean": rmse / scale, "mae_over_mean": mae / scale}
        is_constant = not sums.minimum < sums.maximum
        variance = np.nan if is_constant else sums.centered_sum_of_squares / sums.weight
        r_squared = 1 - means["squared_error"] / variance
        metrics["r_squared"] = 0.0 if abs(r_squared) < 1e-12 else r_squared
    observation_count = round(sums.observation_count)
    return {"n": observation_count} | {name: float(value) for name, value in metrics.items()}


def _compute_auc(chunks: Sequence[ScoredRows]) -> float:
    """Compute the probability that an event outranks a non-event, with a tie counted as half."""
    scores = np.concatenate([chunk.predicted for chunk in chunks])
    y = np.concatenate([chunk.y for chunk in chunks])
    weights = np.concatenate([chunk.weights for chunk in chunks])
    if scores.min() == scores.max():
        return 0.5 if y.any() and (y < 1).any() else np.nan
    if scores.min() >= 0 and (weights == weights[0]).all() and ((y == 0) | (y == 1)).all():
        # Non-negative floats sort like their bits. The outcome is packed into one more bit, since
        # sort is several times faster than argsort.
        keys = scores.view(np.uint64) << 1 | (y == 1)
        keys.sort()
        scores, y = (keys >> 1).view(np.float64), (keys & 1).astype(np.float64)
    else:
        order = np.argsort(scores)
        scores, y, weights = scores[order], y[order], weights[order]
    events, non_events = weights * y, weights * (1 - y)
    is_distinct = np.diff(scores) > _TIE_TOLERANCE * np.abs(scores[1:])
    if not is_distinct.all():
        starts = np.flatnonzero(np.append(True, is_distinct))
        events, non_events = np.add.reduceat(events, starts), np.add.reduceat(non_events, starts)
    concordant = events @ (np.cumsum(non_events) - non_events / 2)
    return float(concordant / (events.sum() * non_events.sum()))


def compute_weighted_quantiles(
    values: Array, weights: Array, probabilities: Sequence[float] | Array
) -> Array:
    """Compute the smallest values whose cumulative fraction of weight reaches ``probabilities``."""
    if (weights == weights[:1]).all():
        # sort is several times faster than argsort.
        sorted_values, cumulative = np.sort(values), np.cumsum(weights)
    else:
        order = np.argsort(values)
        sorted_values, cumulative = values[order], np.cumsum(weights[order])
    # The margin makes a weight equivalent to repeated rows despite rounding error.
    indices = np.searchsorted(cumulative, np.multiply(probabilities, cumulative[-1] * (1 - 1e-9)))
    quantiles: Array = sorted_values.take(indices, mode="clip")
    return quantiles


def compute_calibration(
    scored: ScoredRows, family: Family, bin_count: int
) -> dict[str, AnyArray | list[Level]]:
    """Compute the mean outcome, its 95% interval and the mean prediction in bins of equal weight.

    The bins divide the range of ``scored.rates``, so a row's exposure does not affect its bin. A
    categorical outcome has bins for each category.
    """
    if scored.predicted.ndim == 1:
        return {**_compute_bin_statistics(scored.to_rates(), bin_count, family)}
    tables = []
    for index, probabilities in enumerate(scored.predicted.T):
        indicator = 1.0 * (scored.y == index)
        binary = replace(scored, y=indicator, predicted=probabilities, rates=probabilities)
        tables.append(_compute_bin_statistics(binary, bin_count, family))
    levels = family.outcome.levels or ()
    labels = [level for level, table in zip(levels, tables, strict=True) for _ in table["bin"]]
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    return {"outcome": labels, **columns}


def _compute_bin_statistics(
    scored: ScoredRows, bin_count: int, family: Family
) -> dict[str, AnyArray]:
    """Compute the columns of `compute_calibration` for one predicted mean or probability."""
    y, predicted, rates, weights = scored.y, scored.predicted, scored.rates, scored.weights
    probabilities = np.arange(1, bin_count + 1) / bin_count
    edges = np.unique(compute_weighted_quantiles(rates, weights, probabilities))[:-1]
    bins = np.searchsorted(edges + _TIE_TOLERANCE * np.abs(edges), rates)
    # Renumber the bins without the empty ones.
    bins = (np.cumsum(np.bincount(bins) > 0) - 1)[bins]
    bin_weights, counts = np.bincount(bins, weights), np.bincount(bins, scored.frequencies)
    mean_predicted = np.bincount(bins, weights * predicted) / bin_weights
    mean_observed = np.bincount(bins, weights * y) / bin_weights
    errors = y - predicted - (mean_observed - mean_predicted)[bins]
    squares = np.bincount(bins, np.square(weights * errors) / scored.frequencies)
    min_rates, max_rates = np.full(len(counts), np.inf), np.full(len(counts), -np.inf)
    np.minimum.at(min_rates, bins, rates)
    np.maximum.at(max_rates, bins, rates)
    variance = squares * counts / np.where(counts > 1, counts - 1, np.nan) / np.square(bin_weights)
    is_proportion = family.is_categorical or family.is_trial_based
    # A bin whose outcomes are all equal gives no estimate of their variance.
    deviations = np.bincount(bins, np.abs(y - mean_observed[bins]))
    has_variation = deviations > 1e-12 * np.abs(mean_observed)

    def compute_interval(variance: Array, df: Array | float) -> Array:
        quantile = special.stdtrit(df, 0.975)
        if is_proportion:
            trials = np.maximum(bin_weights, counts).astype(np.float64)
            return _compute_wilson_interval(mean_observed, variance, trials, quantile)
        half_width = np.where(has_variation, quantile * np.sqrt(variance), np.nan)
        bounds = np.array([mean_observed - half_width, mean_observed + half_width])
        return np.asarray(np.clip(bounds, *family.support.bounds))

    intervals = [
        compute_interval(*compute_clustered_variance(errors, weights, bins, units))
        for units in scored.unit_labels.T
    ] or [compute_interval(variance, np.inf if is_proportion else counts - 1.0)]
    return {
        "bin": np.arange(1, len(counts) + 1),
        "n": np.rint(counts).astype(np.int64),
        "low": min_rates,
        "high": max_rates,
        "predicted": mean_predicted,
        "observed": mean_observed,
        "conf_low": np.min(intervals, 0)[0],
        "conf_high": np.max(intervals, 0)[1],
    }


def compute_clustered_variance(
    errors: Array, weights: Array, bins: IntArray, units: Array
) -> tuple[Array, Array]:
    """Return the CR2 variance of each bin's weighted mean, and its Satterthwaite df.

    These are the formulas of Bell and McCaffrey (2002) for an intercept alone. ``errors`` has mean
    zero in each of ``bins``. A bin with only one of ``units`` has NaN for both.
    """
    bin_count = int(bins.max()) + 1
    unit_codes = np.unique(units, return_inverse=True)[1]
    cells, cell_codes = np.unique(unit_codes * bin_count + bins, return_inverse=True)
    cell_bins = cells % bin_count
    fractions = weights / np.bincount(bins, weights)[bins]
    leverage = np.bincount(cell_codes, fractions)
    complement = np.where(np.bincount(cell_bins)[cell_bins] > 1, 1 - leverage, np.nan)
    scores = np.bincount(cell_codes, fractions * errors)
    variance = np.bincount(cell_bins, np.square(scores) / complement)
    products = np.square(leverage) / complement
    squared_norm = np.square(np.bincount(cell_bins, products))
    squared_norm += np.bincount(cell_bins, np.square(leverage) - np.square(products))
    return variance, 1 / squared_norm


def _compute_wilson_interval(
    proportion: Array, variance: Array, trials: Array, quantile: Array | float
) -> Array:
    """Compute Wilson's bounds for ``trials``, or for fewer if ``variance`` implies fewer."""
    unit_variance = proportion * (1 - proportion)
    size = np.where(unit_variance > 1e-12, np.fmin(unit_variance / variance, trials), trials)
    shrinkage = quantile**2 / size
    half_width = np.sqrt(shrinkage * unit_variance + shrinkage**2 / 4)
    bounds: Array = proportion + shrinkage / 2 + np.array([-half_width, half_width])
    return np.clip(bounds / (1 + shrinkage), 0, 1)
