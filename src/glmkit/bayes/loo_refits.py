"""The predictive density of one held-out unit, from a refit without it.

That density is the ratio of the normalizing constants of the posteriors with and without the unit.
Bridge sampling (Meng and Wong, 1996) estimates it from the draws of both. For an outlier, this is
far more accurate than the mean of its likelihood over the draws of the refit alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from glmkit.array_types import Array
from glmkit.bayes.loo_units import LooUnits
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.model.model_data import ModelData

# The error of a unit's log density, from Monte Carlo or from quadrature, that is acceptable.
MAX_LOG_DENSITY_ERROR = 0.2
# A unit has at most 2 ** this refits.
_MAX_BISECTION_DEPTH = 3

# Samples the posterior of some rows, given a key for the random stream. The second result is
# whether the sampler converged.
type RefitFunction = Callable[[ModelData, tuple[int, ...]], tuple[ParameterDraws, bool]]


class _TemperedSample(NamedTuple):
    """The draws of the posterior in which a unit's frequency is multiplied by ``weight``."""

    weight: float
    draws: ParameterDraws
    has_converged: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class UnitRefitter:
    """The ``draws`` of the full posterior, with their effective sample size per draw."""

    units: LooUnits
    draws: ParameterDraws
    efficiency: float
    refit: RefitFunction

    def compute_log_density(self, unit_index: int) -> tuple[float, float]:
        """Return a unit's log predictive density, and its estimated error.

        If the two posteriors hardly overlap, further refits with fractions of the unit connect
        them. The error is infinite if a sampler did not converge.
        """
        units, sets = self.units, self.units.build_sets(np.array([unit_index]))

        def refit_unit(weight: float, key: int) -> _TemperedSample:
            data = units.build_model_data(unit_index, weight)
            return _TemperedSample(weight, *self.refit(data, (unit_index, key)))

        def compute_log_likelihoods(sample: _TemperedSample, weight: float) -> tuple[Array, float]:
            if not weight:
                return np.zeros(len(sample.draws)), 0.0
            result = units.map_log_likelihoods(
                sets,
                sample.draws,
                lambda values, errors: np.append(values, errors)[:, None],
                weight=weight,
                is_posterior=sample.weight > 0,
            )[:, 0]
            return result[:-1], result[-1] if sample.has_converged else math.inf

        def bridge_samples(
            low: _TemperedSample, high: _TemperedSample, key: int
        ) -> tuple[float, float]:
            log_ratios, max_error = [], 0.0
            for sample in (low, high):
                values, errors = zip(
                    *(compute_log_likelihoods(sample, x.weight) for x in (low, high))
                )
                log_ratios.append(values[1] - values[0])
                max_error = max(max_error, *errors)
            value, variance = estimate_log_ratio(*log_ratios)
            error = math.sqrt(variance / self.efficiency)
            if error <= MAX_LOG_DENSITY_ERROR / 2 or key >= 2**_MAX_BISECTION_DEPTH:
                return value, max(error, max_error)
            step = (high.weight - low.weight) * _find_split_fraction(*log_ratios)
            middle = refit_unit(low.weight + step, key)
            left = bridge_samples(low, middle, 2 * key)
            right = bridge_samples(middle, high, 2 * key + 1)
            return left[0] + right[0], math.hypot(left[1], right[1])

        return bridge_samples(refit_unit(0.0, 0), _TemperedSample(1.0, self.draws, True), 1)


def _find_split_fraction(low: Array, high: Array) -> float:
    """Find the weight, as a fraction of an interval, whose posterior overlaps both bounds' equally.

    ``low`` and ``high`` are the log ratios in their draws. The reciprocal of their spread is taken
    to be linear in the weight.
    """
    low_spread, high_spread = (
        np.sqrt(np.ptp(np.quantile(np.fmax(x, -1e100), [0.25, 0.75]))) for x in (low, high)
    )
    return float(
        np.clip(np.nan_to_num(high_spread / (low_spread + high_spread), nan=0.5), 1e-3, 0.5)
    )


def estimate_log_ratio(first: Array, second: Array) -> tuple[float, float]:
    """Estimate the log ratio of the normalizing constants of two densities, and its variance.

    ``first`` and ``second`` have the log of the second unnormalized density over the first, in
    equally many independent draws of each.
    """
    values = np.concatenate([first, second])
    finite_values = values[np.isfinite(values)]
    low, high = finite_values.min() - 20, finite_values.max() + 20
    while high - low > 1e-9 * (1 + abs(high)):
        middle = (low + high) / 2
        # The optimal bridge has equal sums, whose logarithms keep their accuracy without overlap.
        difference = np.logaddexp.reduce(special.log_expit(first - middle))
        difference -= np.logaddexp.reduce(special.log_expit(middle - second))
        low, high = (middle, high) if difference > 0 else (low, middle)
    overlap = (special.expit(values - low) * special.expit(low - values)).sum()
    return float(low), float(max(1 / overlap - 2 / len(first), 0.0))
