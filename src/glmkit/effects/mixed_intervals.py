"""Prediction intervals of a mixed model, for new observations in fitted groups and in new ones.

A new observation's linear predictors are normal. Their covariance is that of their estimates plus
that of the effects which are integrated out. A posterior instead gives a mixture over its draws.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np

from glmkit.array_types import Array
from glmkit.effects.conditional_uncertainty import (
    ConditionalCovariance,
    ConditionalEstimates,
    EffectDistribution,
    compute_effect_variances,
    iter_row_estimates,
)
from glmkit.effects.loadings import RowMoments
from glmkit.effects.mixed_quantiles import MixedRowDistribution
from glmkit.effects.posterior_quantiles import compute_posterior_bounds
from glmkit.effects.prediction_blocks import PredictionBlock
from glmkit.effects.prediction_intervals import MAX_DRAW_COUNT
from glmkit.effects.query import PredictionQuery
from glmkit.effects.random_effects import build_moment_target
from glmkit.effects.row_estimand import PerRowEstimand
from glmkit.execution.threads import map_in_order
from glmkit.families.records import ObservedRows
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.joint_estimates import DeltaMethodEstimates
from glmkit.inference.uncertainty import Covariance, Draws, Uncertainty, get_covariance_fields
from glmkit.inference.wald import IntervalScale, compute_critical_value
from glmkit.jets import Value

# The size limit of an array of shape (draws, outputs, rows).
_MAX_DRAW_ELEMENTS = 500_000


def compute_mixed_bounds(
    query: PredictionQuery, model: FittedModel, choice: str, level: float
) -> Array:
    """Compute the prediction interval of each row of ``query``, with shape (2, rows)."""
    family, uncertainty = model.family, query.uncertainty
    pairs = list(combinations_with_replacement(range(len(family.predictors)), 2))

    def list_moments(moments: RowMoments) -> list[Value]:
        covariances = (moments.covariances.get(pair, 0.0) for pair in pairs)
        return [*moments.parameters, moments.log_dispersion, *covariances]

    count = len(family.predictors) + len(family.scalars) + 1 + len(pairs)
    target = build_moment_target(model, choice, list_moments, count)
    target = replace(target, group_effects=query.target.group_effects)
    population = replace(
        query.population, specification=target.specification, has_modified_offsets=True
    )
    distribution = None
    if isinstance(uncertainty, ConditionalCovariance):
        distribution = uncertainty.distribution
        uncertainty = Covariance(**get_covariance_fields(uncertainty))
    calculator = _IntervalCalculator(
        estimand=PerRowEstimand(target=target, population=population.drop_source()),
        uncertainty=uncertainty,
        distribution=distribution,
        pairs=pairs,
        level=level,
    )
    return np.hstack(list(population.blocks.map(calculator.compute_bounds)))


@dataclass(frozen=True, eq=False, kw_only=True)
class _IntervalCalculator:
    """The intervals of a block, from an ``estimand`` of the moments of its rows.

    Those are the family's parameters, log(dispersion), and the covariance of the integrated effects
    for each of the ``pairs`` of linear predictors.
    """

    estimand: PerRowEstimand
    uncertainty: Uncertainty
    distribution: EffectDistribution | None
    pairs: list[tuple[int, int]]
    level: float

    def compute_bounds(self, block: PredictionBlock) -> Array:
        specification, uncertainty = self.estimand.target.specification, self.uncertainty
        family, rows = specification.family, block.compute_row_weights(specification, {})
        if isinstance(uncertainty, Draws):
            if uncertainty.base_covariance is None:
                points = uncertainty.points[:: -(-len(uncertainty.points) // MAX_DRAW_COUNT)]
                return np.hstack(self._map_samples(self._compute_posterior_bounds, points, block))
            points = uncertainty.to_chains(uncertainty.points)[0]
            moments = self._map_samples(self._compute_replicate_moments, points, block)
        else:
            assert isinstance(uncertainty, Covariance)
            chunks = iter_row_estimates(uncertainty, self.distribution, self.estimand, block)
            if family.is_linear_normal:
                return np.hstack(list(self._iter_normal_bounds(chunks, rows)))
            moments = [*map(self._compute_delta_moments, chunks)]
        values, covariances = (np.concatenate(x, -1) for x in zip(*moments, strict=True))
        distribution = self._build_distribution(values, covariances)
        return distribution.compute_bounds(family, rows, (1 - self.level) / 2)

    def _iter_normal_bounds(
        self, chunks: Iterator[DeltaMethodEstimates], rows: ObservedRows
    ) -> Iterator[Array]:
        """Yield t intervals, with Satterthwaite's df for the whole variance of the error."""
        precisions, start = rows.precision * np.ones(len(rows.y)), 0
        for chunk in chunks:
            mean, log_dispersion, group_variance = chunk.value.reshape(3, -1)
            gradients = chunk.jacobian.reshape(3, len(mean), -1)
            residual_variance = np.exp(log_dispersion) / precisions[start : start + len(mean)]
            variance, start = residual_variance + group_variance, start + len(mean)
            gradient = residual_variance[:, None] * gradients[1] + gradients[2]
            estimates, corrections = chunk.take(np.arange(len(mean))), chunk.corrections
            if corrections is None or corrections.mixed_df is None:
                df = estimates.summarize(IntervalScale(), self.level).df
            elif isinstance(estimates, ConditionalEstimates):
                df = np.asarray(estimates.compute_mixed_df(variance, gradient))
            else:
                df = corrections.mixed_df.compute_df(estimates.jacobian, variance, gradient)
            deviation = np.sqrt(np.square(estimates.compute_delta_errors()) + variance)
            margin = compute_critical_value(self.level, df) * deviation
            yield np.array([mean - margin, mean + margin])

    def _compute_delta_moments(self, estimates: DeltaMethodEstimates) -> tuple[Array, Array]:
        """Return the outputs, as (outputs, rows), and each row's covariance matrix of them."""
        values = estimates.value.reshape(self.estimand.output_count, -1)
        jacobians, row_count = estimates.jacobian.reshape(*values.shape, -1), values.shape[1]
        covariances = np.einsum("jrp,krp->jkr", jacobians @ estimates.matrix, jacobians)
        if isinstance(estimates, ConditionalEstimates):
            variances, matrix = (
                estimates.effect_variances.reshape(values.shape),
                estimates.effect_jacobian,
            )
            for j, k in self.pairs:
                if j == k:
                    covariances[j, j] += variances[j]
                    continue
                left, right = (matrix[i * row_count : (i + 1) * row_count] for i in (j, k))
                total = compute_effect_variances(estimates.precision, left + right)
                covariances[[j, k], [k, j]] += (total - variances[j] - variances[k]) / 2
        return values, covariances

    def _map_samples[Result](
        self,
        function: Callable[[PredictionBlock, Array], Result],
        points: Array,
        block: PredictionBlock,
    ) -> list[Result]:
        """Apply ``function`` to ranges of rows and their outputs, as (outputs, points, rows)."""
        step = max(1, _MAX_DRAW_ELEMENTS // (len(points) * self.estimand.output_count))

        def evaluate_range(start: int) -> Result:
            rows = block.take(slice(start, start + step))
            return function(rows, self.estimand.evaluate(rows, points)[:, 0].swapaxes(0, 1))

        return list(map_in_order(evaluate_range, range(0, len(block), step)))

    def _compute_posterior_bounds(self, block: PredictionBlock, samples: Array) -> Array:
        """Compute the quantiles of the posterior predictive distribution."""
        specification, count = self.estimand.target.specification, len(samples) - len(self.pairs)
        family, rows = specification.family, block.compute_row_weights(specification, {})
        covariances = np.empty((len(family.predictors),) * 2 + samples.shape[1:])
        for (j, k), entries in zip(self.pairs, samples[count:], strict=True):
            covariances[j, k] = covariances[k, j] = entries
        tail_probability = (1 - self.level) / 2
        return compute_posterior_bounds(
            family, rows, samples[:count], covariances, tail_probability
        )

    def _compute_replicate_moments(
        self, block: PredictionBlock, samples: Array
    ) -> tuple[Array, Array]:
        """Compute the result of `_compute_delta_moments` from a bootstrap's ``samples``."""
        centered = (samples - samples.mean(1, keepdims=True)) / np.sqrt(samples.shape[1])
        values = self.estimand.evaluate(block, self.uncertainty.point[None])[0, 0]
        return values, np.einsum("jmr,kmr->jkr", centered, centered)

    def _build_distribution(self, values: Array, covariances: Array) -> MixedRowDistribution:
        """Add the covariance of the integrated effects to that of the row parameters."""
        count = len(values) - len(self.pairs)
        total, scale_errors = covariances[:count, :count].copy(), np.zeros(values[:count].shape)
        for index, (j, k) in enumerate(self.pairs, count):
            total[j, k] = total[k, j] = total[j, k] + values[index]
            if j == k:
                errors = np.sqrt(np.maximum(covariances[index, index], 0.0)) / 2
                np.divide(errors, total[j, j], out=scale_errors[j], where=total[j, j] > 0)
        return MixedRowDistribution(
            center=values[:count, None], covariances=total, scale_errors=scale_errors
        )
