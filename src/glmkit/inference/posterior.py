"""Uncertainty as draws from a posterior."""

from dataclasses import dataclass, replace

import numpy as np

from glmkit.array_types import Array, IntArray, Mask
from glmkit.bayes.prior_assignment import PriorSet
from glmkit.bayes.sampling import SamplerOptions
from glmkit.errors import Option, RequestError
from glmkit.inference.estimands import Estimand, RowBlock, RowEstimand
from glmkit.inference.joint_estimates import DrawEstimates, EstimateSummary, compute_sensitivity
from glmkit.inference.posterior_columns import compute_posterior_columns
from glmkit.inference.uncertainty import Draws, NonEstimabilityReasons
from glmkit.inference.wald import IntervalScale


@dataclass(frozen=True, eq=False, kw_only=True)
class Posterior(Draws):
    """Draws of the raw parameters, concatenated by chain, with the sampler's diagnostics.

    Attributes
    ----------
    point
        A center of the draws, from which no result is reported.
    dispersion
        Its value in each draw: 1 in a family that has none.
    group_effects
        The draws of the groups' effects in the raw columns, with shape (effects, draws), in the
        order of `ConditionalEffects.modes`. None in a model that has none, or was saved without.
    options
        How the draws were made. None in a file of format 1.
    statistics, traces
        The sampler's diagnostics for each chain, and for each chain and draw.
    aliased_indices, null_direction
        The excluded parameters, and a step along them that changes no fitted row.
    warning_messages
        What the priors determined, and any failure of the sampler.
    """

    point: Array
    points: Array
    dispersion: Array
    group_effects: Array | None = None
    chain_count: int
    sampler: str
    options: SamplerOptions | None = None
    statistics: dict[str, Array]
    traces: dict[str, Array]
    priors: PriorSet
    aliased_indices: IntArray
    null_direction: Array | None
    reasons: NonEstimabilityReasons
    warning_messages: tuple[str, ...]

    @property
    def is_prior_only(self) -> bool:
        return self.sampler == "prior"

    def validate_conditioned(self, subject: str) -> None:
        """Raise an error if the draws are from the priors alone, which ``subject`` cannot use."""
        if self.is_prior_only:
            raise RequestError(
                t"{subject} needs a posterior, and this fit has only draws from its priors.\n"
                t"Fit it again without {Option('prior_only')}."
            )

    def describe_source(self) -> str:
        subject = "Prior" if self.is_prior_only else "Posterior"
        sentence = f"{subject} medians and standard deviations, from {len(self.points):,} draws."
        return " ".join([*self.warning_messages, sentence])

    def summarize(self, samples: Array, scale: IntervalScale, level: float) -> EstimateSummary:
        return EstimateSummary(
            columns=compute_posterior_columns(samples, scale, level),
            interval_name="equal-tailed credible intervals",
            is_posterior=True,
            is_prior_only=self.is_prior_only,
        )

    def to_chains(self, samples: Array) -> Array:
        return samples.reshape(self.chain_count, -1, samples.shape[1])

    def select_parameters(self, indices: IntArray) -> DrawEstimates:
        if self.null_direction is None:
            return super().select_parameters(indices)
        source = self._draws
        samples = source.points[:, indices]
        samples[-1] = samples[-2] + np.isin(indices, self.aliased_indices)
        return DrawEstimates(samples=samples, source=source)

    def propagate(self, estimand: Estimand) -> DrawEstimates:
        return Draws.propagate(self._draws, estimand)

    def summarize_rows[Block: RowBlock](
        self, estimand: RowEstimand[Block], scale: IntervalScale, level: float
    ) -> EstimateSummary:
        return Draws.summarize_rows(self._draws, estimand, scale, level)

    def materialize_rows[Block: RowBlock](
        self, estimand: RowEstimand[Block], estimate_count: int
    ) -> DrawEstimates:
        return Draws.materialize_rows(self._draws, estimand, estimate_count)

    @property
    def _draws(self) -> Draws:
        return self if self.null_direction is None else _AliasedPosterior(self)


class _AliasedPosterior(Draws):
    """A posterior's draws, followed by its mode before and after a step along aliased columns.

    Every estimand is also evaluated at those two points. One that differs between them has no
    estimate, since its value would only reflect which columns were excluded.
    """

    def __init__(self, posterior: Posterior) -> None:
        self.posterior, self.point, self.reasons = posterior, posterior.point, posterior.reasons
        assert posterior.null_direction is not None
        probes = np.array([self.point, self.point + posterior.null_direction])
        # If the points end in an index, both probes have the group effects of the first draw.
        padding = posterior.points.shape[1] - len(self.point)
        self.points = np.vstack([posterior.points, np.pad(probes, ((0, 0), (0, padding)))])

    def describe_source(self) -> str:
        return self.posterior.describe_source()

    def _find_unidentified(self, samples: Array) -> Mask:
        value, error = samples[-2], samples[:-2].std(0)
        sensitivity = compute_sensitivity(value, error, samples[-1:], has_alias=True)
        is_unidentified: Mask = (sensitivity.changes[0] != 0) & ~np.isnan(value)
        return is_unidentified

    def summarize(self, samples: Array, scale: IntervalScale, level: float) -> EstimateSummary:
        is_unidentified = self._find_unidentified(samples)
        draws = np.where(is_unidentified, np.nan, samples[:-2])
        return replace(
            self.posterior.summarize(draws, scale, level), is_unidentified=is_unidentified
        )

    def to_chains(self, samples: Array) -> Array:
        draws = np.where(self._find_unidentified(samples), np.nan, samples[:-2])
        return self.posterior.to_chains(draws)
