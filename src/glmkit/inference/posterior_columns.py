"""The numeric columns of a table of posterior estimates."""

import numpy as np

from glmkit.array_types import Array, Mask
from glmkit.bayes.convergence import compute_sorted_quantile
from glmkit.inference.wald import IntervalScale


def compute_posterior_columns(
    samples: Array, scale: IntervalScale, level: float
) -> dict[str, Array]:
    """Compute medians, standard deviations, equal-tailed intervals and posterior probabilities.

    The probabilities are those of the direction, and of any alternatives or region of ``scale``.
    """
    sorted_draws = np.array(scale.to_natural_scale(samples).T, order="C")
    sorted_draws.sort(1)
    is_missing, draw_count = np.isnan(sorted_draws[:, -1]), sorted_draws.shape[1]

    def compute_probability(is_true: Mask) -> Array:
        return np.where(is_missing, np.nan, np.count_nonzero(is_true, axis=1) / draw_count)

    null = np.reshape(scale.null, (-1, 1))
    above, below = map(compute_probability, (sorted_draws > null, sorted_draws < null))
    # The direction is uninformative if the null value is a bound of the range, as for a
    # probability.
    has_direction = (scale.low < scale.null) & (scale.null < scale.high) & (above + below > 0)
    columns = {
        "estimate": compute_sorted_quantile(sorted_draws, 0.5),
        "std_error": sorted_draws.std(1, ddof=1),
        "statistic": np.full(len(sorted_draws), np.nan),
        "p_value": np.full(len(sorted_draws), np.nan),
        "conf_low": compute_sorted_quantile(sorted_draws, (1 - level) / 2),
        "conf_high": compute_sorted_quantile(sorted_draws, (1 + level) / 2),
        "prob_direction": np.where(has_direction, np.maximum(above, below), np.nan),
    }
    if (signs := scale.alternatives) is not None:
        probability = np.select([signs > 0, signs < 0], [above, below], np.nan)
        with np.errstate(divide="ignore"):
            odds = probability / (1 - probability)
        columns |= {"probability": probability, "evidence_ratio": odds}
    if scale.region is not None:
        is_below, is_above = sorted_draws < scale.region[0], sorted_draws > scale.region[1]
        masks = {"below": is_below, "inside": ~(is_below | is_above), "above": is_above}
        columns |= {f"prob_{name}": compute_probability(mask) for name, mask in masks.items()}
    return columns
