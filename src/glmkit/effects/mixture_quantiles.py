"""Quantiles of mixtures of a family's distributions, for many rows at once."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from glmkit.array_types import Array, IntArray
from glmkit.effects.targets import get_range_link
from glmkit.families import Family
from glmkit.families.links import IDENTITY
from glmkit.families.records import ObservedRows
from glmkit.jets import Value, get_partials, seed_jets

_MAX_ITERATIONS = 200
# The tolerances of a continuous quantile: for its probit residual, and its relative bracket width.
_PROBIT_TOLERANCE, _BRACKET_TOLERANCE = 1e-4, 1e-13
# A secant step that leaves more than this fraction of the residual is followed by bisection.
_MAX_RESIDUAL_RATIO = 0.7


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictiveMixture:
    """A mixture distribution for each of ``rows``.

    ``nodes`` has the shape (parameters, components, rows). The parameters are the family's,
    followed by the logarithm of the dispersion. The components have equal ``weights`` by default.
    """

    family: Family
    rows: ObservedRows
    nodes: Array
    weights: Array | None = None

    def compute_quantile(
        self, probability: float, initial_values: Array | None = None
    ) -> tuple[Array, Array]:
        """Compute each row's quantile, and the range of its components' CDFs at that value."""
        parameters, dispersion = self._select_parameters(slice(None))
        first_component = [parameter[0] for parameter in parameters]
        mean, variance = self.family.mean(first_component), self.family.variance(first_component)
        deviation = np.sqrt(variance * dispersion[0] / self.rows.precision)
        if (resolution := self.family.count_outcomes_per_unit(self.rows)) is None:
            return self._find_continuous_quantile(probability, initial_values, mean, deviation)
        if initial_values is None:
            initial_values = mean + special.ndtri(probability) * deviation
        resolution = resolution * np.ones(len(mean))
        return self._find_discrete_quantile(probability, initial_values, resolution)

    def compute_probits(self, y: Array) -> Array:
        """Compute the normal scores of P(Y < y) and P(Y <= y), with shape (2, rows)."""
        probabilities = np.array([*map(self._average, self.compute_cdf(y, np.arange(len(y))))])
        return np.asarray(special.ndtri(np.clip(probabilities, 1e-12, 1 - 1e-12)))

    def _average(self, values: Array) -> Array:
        return np.asarray(values.mean(0) if self.weights is None else self.weights @ values)

    def _select_parameters(self, rows: IntArray | slice) -> tuple[list[Value], Array]:
        """Return the family's parameters, clipped to their domain, and the dispersion."""
        *parameters, log_dispersion = self.nodes[..., rows]
        return self.family.domain.clip(parameters), np.exp(log_dispersion)

    def compute_cdf(self, y: Array, rows: IntArray) -> tuple[Value, Value]:
        """Compute P(Y < y) and P(Y <= y), each with shape (components, rows)."""
        return self.family.cdf(replace(self.rows.take(rows), y=y), *self._select_parameters(rows))

    def _find_discrete_quantile(
        self, probability: float, initial_values: Array, resolution: Array
    ) -> tuple[Array, Array]:
        """Search the multiples of ``1 / resolution``, by doubling steps and then by bisection."""
        support = self.family.support
        low, high = support.low * resolution, np.minimum(support.high * resolution, 2.0**53)
        counts = np.clip(np.rint(initial_values * resolution), low, high)
        cdf_range, active = np.zeros(len(counts)), np.flatnonzero(~np.isnan(counts))
        for iteration in range(_MAX_ITERATIONS):
            if not len(active):
                break
            current = counts[active]
            cdf_below, cdf = self.compute_cdf(current / resolution[active], active)
            cdf_range[active] = np.maximum(
                _compute_cdf_range(cdf_below, probability), _compute_cdf_range(cdf, probability)
            )
            is_too_low = self._average(cdf) < probability
            is_too_high = self._average(cdf_below) >= probability
            low[active] = np.where(is_too_low, current + 1, low[active])
            high[active] = np.where(is_too_high, current - 1, high[active])
            midpoint, max_step = np.floor((low[active] + high[active]) / 2), 2.0**iteration
            candidate = np.clip(midpoint, current - max_step, current + max_step)
            is_active = (is_too_low | is_too_high) & (low[active] <= high[active])
            # The product propagates a CDF that is NaN.
            counts[active] = np.where(is_active, candidate, current + 0 * cdf[0])
            active = active[is_active]
        return counts / resolution, cdf_range

    def _find_continuous_quantile(
        self, probability: float, initial_values: Array | None, mean: Array, deviation: Array
    ) -> tuple[Array, Array]:
        """Apply a safeguarded secant method to the probit of the CDF, on the support's link scale.

        On those scales a distribution function is nearly linear.
        """
        support, probit = self.family.support, special.ndtri(probability)
        link, row_count = get_range_link(support.low, support.high), len(mean)
        result, cdf_range = np.full(row_count, np.nan), np.zeros(row_count)
        active = np.arange(row_count)
        if support.closed and np.isfinite(support.low):
            # The lower bound may have positive probability, as zero has in a Tweedie distribution.
            cdf = self.compute_cdf(np.full(row_count, support.low), active)[1]
            is_at_bound = self._average(cdf) >= probability
            result[is_at_bound], cdf_range = support.low, _compute_cdf_range(cdf, probability)
            active = active[~is_at_bound]
        center = link.predictor(mean[active])
        scale = deviation[active] / get_partials(link.mean(seed_jets([center], 1)[0]))[0]
        scale = scale if link is IDENTITY else np.sqrt(np.log1p(scale * scale))
        x = center + probit * scale
        if initial_values is not None:
            initial_x = link.predictor(initial_values[active])
            x = np.where(np.isfinite(initial_x), initial_x, x)
        state = np.array([x, scale, 2 * scale, x - np.inf, x + np.inf, x * np.nan, x * np.nan])
        for _ in range(_MAX_ITERATIONS):
            if not len(active):
                break
            x, scale, max_step, low, high, previous_x, previous_residual = state
            cdf = self.compute_cdf(link.mean(x), active)[1]
            residual = probit - special.ndtri(np.clip(self._average(cdf), 1e-300, 1 - 1e-16))
            low, high = np.where(residual > 0, x, low), np.where(residual < 0, x, high)
            secant = (x - previous_x) / (previous_residual - residual)
            fallback_scale = np.where(np.isnan(previous_x), scale, 4 * scale)
            scale = np.where((secant > 0) & (secant < np.inf), secant, fallback_scale)
            candidate = x + np.clip(residual * scale, -max_step, max_step)
            is_slow = np.abs(residual) > _MAX_RESIDUAL_RATIO * np.abs(previous_residual)
            should_bisect = (
                (np.isfinite(high - low) & is_slow) | (candidate < low) | (candidate > high)
            )
            candidate = np.where(should_bisect, (low + high) / 2, candidate)
            result[active], cdf_range[active] = link.mean(candidate), np.ptp(cdf, axis=0)
            is_active = np.abs(residual) > _PROBIT_TOLERANCE
            is_active &= high - low > _BRACKET_TOLERANCE * np.abs(x)
            state = np.array([candidate, scale, 2 * max_step, low, high, x, residual])[:, is_active]
            active = active[is_active]
        return result, cdf_range


def _compute_cdf_range(cdf: Array, probability: float) -> Array:
    """Compute the range of ``cdf`` over the components, or 0 if it cannot affect the result."""
    cdf_range = np.ptp(cdf, axis=0)
    return np.where(np.abs(cdf.mean(0) - probability) < cdf_range / 2, cdf_range, 0.0)
