"""The warm-up that the Hamiltonian samplers share: initial points, the step size and the metric."""

import math
from dataclasses import dataclass, replace

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.chains import WhitenedTarget

# A larger increase of the energy is a divergence.
DIVERGENCE_THRESHOLD = 1000.0
# The fractions of the warm-up that each end in an update of the metric, and the final fraction.
METRIC_WINDOWS, STEP_SIZE_WINDOW = (0.25, 0.4), 0.35
# The parameters gamma, t0 and kappa of dual averaging.
_SHRINKAGE, _ITERATION_OFFSET, _DECAY_EXPONENT = 0.1, 10, 0.75
# The weight of the current metric in its update, as a number of draws.
_PRIOR_DRAW_COUNT = 5
# A larger whitened gradient is that of a chain far from the posterior, and informs no metric.
_MAX_GRADIENT = 1e6
# A window's draws would hardly change a larger dense metric, whose decomposition is slow.
_MAX_ADAPTED_DIMENSION = 1500


@dataclass(frozen=True, kw_only=True)
class DualAveraging:
    """The state of the step size adaptation (Hoffman and Gelman, 2014, section 3.2)."""

    target_accept: float
    shrinkage_target: float
    iteration: int = 0
    mean_error: float = 0.0
    log_step_size: float = 0.0
    mean_log_step_size: float = 0.0

    @classmethod
    def from_step_size(cls, step_size: float, target_accept: float) -> DualAveraging:
        return cls(target_accept=target_accept, shrinkage_target=math.log(2 * step_size))

    def update(self, acceptance_rate: float) -> DualAveraging:
        iteration = self.iteration + 1
        innovation = self.target_accept - acceptance_rate - self.mean_error
        mean_error = self.mean_error + innovation / (iteration + _ITERATION_OFFSET)
        log_step_size = self.shrinkage_target - mean_error * math.sqrt(iteration) / _SHRINKAGE
        increment = (log_step_size - self.mean_log_step_size) * iteration**-_DECAY_EXPONENT
        return replace(
            self,
            iteration=iteration,
            mean_error=mean_error,
            log_step_size=log_step_size,
            mean_log_step_size=self.mean_log_step_size + increment,
        )


def adapt_metric(target: WhitenedTarget, points: Array, gradients: Array) -> WhitenedTarget:
    """Whiten ``target`` again, from chains of ``points`` and the ``gradients`` there.

    The new covariance is the geometric mean of the points' covariance and the inverse of the
    gradients'. For a normal posterior that is exact, however few the draws (Seyboldt, Carlson and
    Carpenter, Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence), and so is
    the new center, in which the gradients are control variates.
    """
    start, count = points.shape[1] // 4, len(target.scales)
    points, gradients = (x[:, start:].reshape(-1, target.dimension) for x in (points, gradients))
    mean, mean_gradient = points.mean(0), gradients.mean(0)
    if not np.abs(gradients).max(initial=0.0) < _MAX_GRADIENT:
        return target
    points, gradients = points - mean, gradients - mean_gradient

    def sum_squares(rows: Array) -> Array:
        return np.asarray(np.square(rows[:, :count]).sum(0) + _PRIOR_DRAW_COUNT)

    def compute_scatter_matrix(rows: Array) -> Array:
        dense = rows[:, count:]
        return np.asarray(dense.T @ dense + _PRIOR_DRAW_COUNT * np.eye(dense.shape[1]))

    scales = (sum_squares(points) / sum_squares(gradients)) ** 0.25
    if len(target.root) > _MAX_ADAPTED_DIMENSION:
        center = target.to_positions(
            mean + mean_gradient * np.append(scales**2, np.ones(len(target.root)))
        )
        return replace(target, center=center, scales=target.scales * scales)
    lower = np.linalg.cholesky(compute_scatter_matrix(gradients))
    values, vectors = np.linalg.eigh(lower.T @ compute_scatter_matrix(points) @ lower)
    root = np.linalg.solve(lower.T, vectors * np.maximum(values, 1e-12) ** 0.25)
    shift = np.concatenate(
        [scales**2 * mean_gradient[:count], root @ (mean_gradient[count:] @ root)]
    )
    center = target.to_positions(mean + shift)
    return replace(target, center=center, scales=target.scales * scales, root=target.root @ root)


def draw_initial_points(target: WhitenedTarget, chain_count: int) -> Array:
    """Draw overdispersed initial points, so that R-hat can detect chains that do not mix."""
    points = target.generator.standard_normal((chain_count, target.dimension))
    points[:, len(target.scales) :] *= 1.5
    center_value = target.compute_values(np.zeros((1, target.dimension)))
    min_value = center_value - 20 - 5 * len(target.root) - len(target.scales)
    for _ in range(60):
        if not (is_improbable := target.compute_values(points) < min_value).any():
            break
        points[is_improbable] /= 2
    return points
