"""The sensitivity of a posterior to raising its prior or its likelihood to a power.

See Kallioinen, Paananen, Bürkner and Vehtari, Detecting and diagnosing prior and likelihood
sensitivity with power-scaling, Statistics and Computing 34, 57, 2024.
"""

from dataclasses import dataclass

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.predictive_rows import ParameterDraws, sum_over_tiles, sum_row_chunks
from glmkit.bayes.psis import smooth_log_weights
from glmkit.fitting.fitted_model import FittedModel
from glmkit.jets import Value
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights

# The sensitivity from which the authors consider a quantity sensitive.
SENSITIVITY_THRESHOLD = 0.05
# The powers of the central difference, which are symmetric on the log scale.
POWERS = np.array([1 / 1.01, 1.01])
# The number of draws times quantities for which the temporary arrays fit in the CPU cache.
_CHUNK_ELEMENTS = 32_000


def sum_log_likelihoods(model: FittedModel, draws: ParameterDraws) -> Array:
    """Return the log-likelihood of each of ``draws`` given its group effects, up to a constant."""
    family, dispersion = model.family, draws.dispersion[:, None]

    def sum_kernels(tile: ModelBlock, parameters: list[Value]) -> Array:
        observed = tile.observed
        kernel = family.bind_rows(observed).batch_kernel
        return kernel.sum_rows(observed.y, parameters, observed.kernel_weight)

    def sum_log_densities(chunk: ModelBlock, parameters: list[Value]) -> Array:
        values = family.log_density(chunk.observed, parameters, dispersion)
        return np.asarray(values @ apply_weights(1.0, chunk.observed.frequency, len(chunk)))

    if family.has_pearson_dispersion:
        return sum_row_chunks(model, draws, sum_log_densities)
    # The kernel is several times as fast, but has no dispersion.
    return sum_over_tiles(model, draws, sum_kernels)


@dataclass(frozen=True, eq=False)
class PowerScaling:
    """The importance ``weights`` of the draws under each of `POWERS`, with shape (2, draws).

    ``pareto_k`` is the larger of their tail indices, or NaN if the weights are constant.
    """

    weights: Array
    pareto_k: float

    @classmethod
    def from_log_densities(cls, log_densities: Array) -> PowerScaling:
        """Scale the factor of the posterior that has these ``log_densities`` in the draws."""
        log_ratios = np.outer(POWERS - 1, log_densities - log_densities.max())
        log_weights, pareto_k = smooth_log_weights(log_ratios, 1.0)
        return cls(np.exp(log_weights), float(np.fmax(*pareto_k)))

    def compute_sensitivities(self, draws: Array) -> Array:
        """Differentiate each marginal's distance from its unscaled form by log2 of the power.

        ``draws`` has shape (draws, quantities). A constant or non-finite quantity gives NaN.
        """
        distances, step = np.empty(draws.shape[1]), max(1, _CHUNK_ELEMENTS // len(draws))
        for start in range(0, len(distances), step):
            chunk = np.ascontiguousarray(draws[:, start : start + step].T)
            order = chunk.argsort(1)
            with np.errstate(invalid="ignore"):
                widths = np.diff(np.take_along_axis(chunk, order, 1))
                pair = [_compute_distances(widths, weights[order]) for weights in self.weights]
            distances[start : start + step] = np.mean(pair, 0)
        return distances / float(np.log2(POWERS[1]))


def _compute_distances(widths: Array, weights: Array) -> Array:
    """Compute the cumulative Jensen-Shannon distance between weighted and unweighted draws.

    Each row has one quantity's ``weights`` in the order of its sorted draws, and the ``widths``
    between those draws. The distance depends on the quantity's sign, so this is the larger of two.
    """
    count = weights.shape[1]
    probabilities = np.arange(1, count) / count
    half_shifts = (weights - 1 / count).cumsum(1)[:, :-1] / 2
    distances = []
    for means in (probabilities + half_shifts, probabilities[::-1] - half_shifts):
        # The two distribution functions are means * (1 ± ratios). This form avoids cancellation.
        ratios = np.minimum(np.abs(half_shifts / means), 1 - 1e-16)
        divergences = (1 + ratios) * np.log1p(ratios) + (1 - ratios) * np.log1p(-ratios)
        areas = widths * means
        distances.append(np.vecdot(areas, divergences) / (2 * np.log(2) * areas.sum(1)))
    return np.asarray(np.sqrt(np.maximum(np.maximum(*distances), 0.0)))
