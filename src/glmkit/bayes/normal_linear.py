"""The posterior of sigma in a normal linear model, with the coefficients integrated out.

Under normal or flat priors the coefficients are normal given sigma. One basis diagonalizes both
the data's information and the priors' precision, so a density costs one operation a coefficient.
"""

from dataclasses import dataclass

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.chains import WhitenedTarget
from glmkit.bayes.mode import PosteriorMode
from glmkit.bayes.prior_penalty import PriorPenalty
from glmkit.bayes.priors import Flat, Normal
from glmkit.jets import Value, seed_jets
from glmkit.optimize.objective import ObjectiveEvaluation

# The data's smaller share of a direction's precision is rounding error.
_MIN_DATA_FRACTION = 1e-11
# So is a residual sum of squares below this fraction of that at the mode.
_MIN_RESIDUAL_FRACTION = 1e-9
# The nodes of log(sigma) about the joint mode, in its standard deviations there.
_NODES = np.sinh(np.linspace(-7.0, 7.0, 701))


def can_integrate_coefficients(mode: PosteriorMode) -> bool:
    """Test whether `SigmaPosterior` applies."""
    posterior = mode.log_posterior
    priors = [entry.prior for entry in posterior.priors.parameter_priors[:-1]]
    is_conjugate = all(type(prior) in (Normal, Flat) for prior in priors)
    return posterior.basis.family.is_linear_normal and is_conjugate and len(mode.modes) == 1


@dataclass(frozen=True, eq=False, kw_only=True)
class SigmaPosterior:
    """The `LogDensity` of log(sigma). Arrays have a value for each column of ``directions``.

    Attributes
    ----------
    origin, directions
        The joint mode, and steps of the coefficients whose precision there is the identity.
    fractions, scores, prior_scores
        The data's part of that precision, and the gradients of the likelihood and of the priors.
    residual_squares
        The least sum of squares, over the dispersion at ``origin``.
    """

    origin: Array
    directions: Array
    fractions: Array
    scores: Array
    prior_scores: Array
    residual_squares: float
    observation_count: float
    sigma_prior: PriorPenalty

    @classmethod
    def from_mode(cls, mode: PosteriorMode) -> SigmaPosterior:
        posterior, origin = mode.log_posterior, mode.position
        data, dispersion = posterior.likelihood(origin[:-1], 2), np.exp(2 * origin[-1])
        zero = ObjectiveEvaluation(0.0, np.zeros(len(origin)), np.zeros((len(origin),) * 2))
        prior = posterior.prior_penalty.add_to(zero, origin, 2)
        information = np.asarray(data.negative_hessian) / dispersion
        precision = information + np.asarray(prior.negative_hessian)[:-1, :-1]
        norms = np.sqrt(precision.diagonal())
        whitening = np.linalg.inv(np.linalg.cholesky(precision / norms / norms[:, None])) / norms
        fractions, vectors = np.linalg.eigh(whitening @ information @ whitening.T)
        directions, is_informed = whitening.T @ vectors, fractions > _MIN_DATA_FRACTION
        scores, squares = is_informed * (data.gradient @ directions), -2 * data.value / dispersion
        scores /= dispersion
        residual = squares - (np.square(scores) / fractions)[is_informed].sum()
        return cls(
            origin=origin,
            directions=directions,
            fractions=is_informed * np.minimum(fractions, 1.0),
            scores=scores,
            prior_scores=prior.gradient[:-1] @ directions,
            residual_squares=residual * (residual > _MIN_RESIDUAL_FRACTION * squares),
            observation_count=posterior.observation_count,
            sigma_prior=PriorPenalty.from_priors(posterior.priors.parameter_priors[-1:], np.eye(1)),
        )

    @property
    def row_count(self) -> int:
        return len(self.fractions)

    def _compute_terms(self, positions: Value) -> Value:
        """Return the log-likelihood as one term for each direction."""
        fractions, scores, prior_scores = self.fractions, self.scores, self.prior_scores
        ratios = np.exp((self.origin[-1] - positions) * 2)
        precisions = ratios * fractions + (1 - fractions)
        conflicts = scores * (2 * prior_scores - scores * (1 - fractions) / (fractions + 1e-300))
        terms = (ratios * conflicts + np.square(prior_scores)) / precisions - np.log(precisions)
        shared = ratios * self.residual_squares + positions * (2 * self.observation_count)
        return (terms - shared / len(fractions)) / 2

    def compute_values(self, positions: Array) -> Array:
        values = self._compute_terms(positions).sum(1)
        self.sigma_prior.add_to_batch(positions, values)
        return np.where(np.isfinite(values), values, -np.inf)

    def compute_gradients(self, positions: Array) -> Array:
        return self.compute_values_and_gradients(positions)[1]

    def compute_values_and_gradients(self, positions: Array) -> tuple[Array, Array]:
        terms = self._compute_terms(*seed_jets([positions], 1))
        values, gradients = terms.value.sum(1), terms.first[0].sum(1, keepdims=True)
        self.sigma_prior.add_to_batch(positions, values, gradients)
        return values, gradients

    def build_target(self, scale: float, generator: np.random.Generator) -> WhitenedTarget:
        """Whiten the density by its moments. ``scale`` is about its standard deviation."""
        nodes = self.origin[-1] + scale * _NODES
        values = self.compute_values(nodes[:, None])
        masses = np.exp(values - values.max()) * np.gradient(nodes)
        mean = np.average(nodes, weights=masses)
        variance = np.average(
            np.square(nodes - mean) + np.gradient(nodes) ** 2 / 12, weights=masses
        )
        root = np.array([[variance**0.5]])
        return WhitenedTarget(density=self, center=np.array([mean]), root=root, generator=generator)

    def draw_points(self, positions: Array, generator: np.random.Generator) -> tuple[Array, Array]:
        """Draw the coefficients given each position. Also return their conditional log density."""
        ratios = np.exp(2 * (self.origin[-1] - positions))
        deviations = (ratios * self.fractions + (1 - self.fractions)) ** -0.5
        normals = generator.standard_normal(deviations.shape)
        steps = ((ratios * self.scores + self.prior_scores) * deviations + normals) * deviations
        points = np.hstack([self.origin[:-1] + steps @ self.directions.T, positions])
        return points, np.vecdot(normals, normals) / -2 - np.log(deviations).sum(1)
