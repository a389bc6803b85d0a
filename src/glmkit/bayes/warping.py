"""The Warp-U transformation, which maps a multimodal posterior to a unimodal density.

See Wang, Jones and Meng, Warp bridge sampling: the next generation, 2022. A mixture q with one
component for each mode splits the posterior p into the terms p q_k / q. An affine map moves each
term onto the main mode, and the warped density is their sum. A draw from it is mapped back through
a term chosen in proportion to its value there. The result has exactly the distribution p, however
poorly q approximates it, so both samplers visit the modes by their mass without crossing between.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.chains import LogDensity
from glmkit.bayes.proposal import StudentTComponent


@dataclass(frozen=True, eq=False)
class WarpedDensity:
    """A ``posterior`` whose ``modes`` are superimposed on the first of them."""

    posterior: LogDensity
    modes: Sequence[StudentTComponent]

    @property
    def row_count(self) -> int:
        """The number of rows that one evaluation processes."""
        return self.posterior.row_count * len(self.modes)

    @cached_property
    def _matrices(self) -> Array:
        """For each mode, the linear map of a row vector's deviation from the first mode."""
        inverse = np.linalg.inv(self.modes[0].root)
        return np.array([(mode.root @ inverse).T for mode in self.modes])

    @cached_property
    def _log_jacobians(self) -> Array:
        log_determinants = np.array([np.log(mode.root.diagonal()).sum() for mode in self.modes])
        return np.asarray(log_determinants - log_determinants[0])

    def _map_to_modes(self, positions: Array) -> Array:
        """Return the image of each position at each mode, as (modes * positions, parameters)."""
        centers = np.array([mode.center for mode in self.modes])
        images = centers[:, None] + (positions - centers[0]) @ self._matrices
        return np.asarray(images.reshape(-1, positions.shape[1]))

    def _compute_log_responsibilities(self, images: Array) -> Array:
        """Return log(q_j / q) at the images, with shape (modes j, modes, positions)."""
        log_densities = np.array([mode.log_density(images) for mode in self.modes])
        log_densities -= np.logaddexp.reduce(log_densities)
        return log_densities.reshape(len(self.modes), len(self.modes), -1)

    def _compute_log_terms(self, values: Array, log_responsibilities: Array) -> Array:
        """Return the log of each term from the posterior's ``values``, as (modes, positions)."""
        terms = values.reshape(len(self.modes), -1) + log_responsibilities.diagonal().T
        return np.where(np.isfinite(terms), terms + self._log_jacobians[:, None], -np.inf)

    def compute_values(self, positions: Array) -> Array:
        """Return the log density at each row of ``positions``, up to a constant."""
        images = self._map_to_modes(positions)
        log_responsibilities = self._compute_log_responsibilities(images)
        terms = self._compute_log_terms(self.posterior.compute_values(images), log_responsibilities)
        return np.asarray(np.logaddexp.reduce(terms))

    def compute_gradients(self, positions: Array) -> Array:
        return self.compute_values_and_gradients(positions)[1]

    def compute_values_and_gradients(self, positions: Array) -> tuple[Array, Array]:
        """Return the log density and its gradient at each row of ``positions``."""
        images, mode_count = self._map_to_modes(positions), len(self.modes)
        values, gradients = self.posterior.compute_values_and_gradients(images)
        log_responsibilities = self._compute_log_responsibilities(images)
        terms = self._compute_log_terms(values, log_responsibilities)
        totals = np.logaddexp.reduce(terms)
        # The gradient of log(q_k / q) is the sum over j of (1[j = k] - q_j / q) grad log q_j.
        factors = np.eye(mode_count)[:, :, None] - np.exp(log_responsibilities)
        for mode, factor in zip(self.modes, factors, strict=True):
            gradients += factor.reshape(-1, 1) * mode.compute_gradients(images)
        gradients = gradients.reshape(mode_count, len(positions), -1) @ self._matrices.mT
        weights = np.exp(terms - totals)[..., None]
        return totals, np.where(weights > 0, weights * gradients, 0.0).sum(0)

    def unwarp(self, positions: Array, generator: np.random.Generator) -> tuple[Array, Array]:
        """Map draws from this density to draws from the posterior, with their log densities."""
        images = self._map_to_modes(positions)
        values = self.posterior.compute_values(images)
        terms = self._compute_log_terms(values, self._compute_log_responsibilities(images))
        mode_indices = (terms + generator.gumbel(size=terms.shape)).argmax(0)
        indices = mode_indices * len(positions) + np.arange(len(positions))
        return images[indices], values[indices]
