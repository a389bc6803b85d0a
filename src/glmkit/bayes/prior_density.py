"""The quantity for which each prior is stated, and its log density, in a set of draws."""

from collections.abc import Iterator

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.prior_assignment import PriorSet
from glmkit.bayes.prior_slots import ParameterPrior
from glmkit.model.specification import ModelSpecification


def iter_prior_quantities(
    specification: ModelSpecification, priors: PriorSet, points: Array, dispersion: Array
) -> Iterator[tuple[ParameterPrior, Array]]:
    """Yield each prior with the value of its quantity at the raw ``points``.

    That is, for example, a centered intercept, or sigma and not its logarithm. It has shape
    (draws,), except that a correlation matrix is a root of shape (draws, effects, effects).
    """
    fixed = np.column_stack([points[:, : len(priors.column_means)], np.log(dispersion) / 2])
    fixed += priors.compute_centering_shifts(specification, fixed)
    for entry in priors.parameter_priors:
        values = fixed[:, entry.index]
        yield entry, np.exp(values) if entry.is_log_scale else values
    structure = specification.random_structure
    blocks = () if structure is None else structure.blocks
    for block, prior in zip(blocks, priors.covariance_priors, strict=True):
        roots = np.linalg.inv(prior.centering) @ block.get_root(points)
        sds = np.linalg.norm(roots, axis=2)
        yield from zip(prior.sd_priors, sds.T, strict=True)
        if prior.correlation_prior is not None:
            yield prior.correlation_prior, roots / sds[:, :, None]


def compute_log_priors(
    specification: ModelSpecification, priors: PriorSet, points: Array, dispersion: Array
) -> dict[str, Array]:
    """Compute the log density of each of `iter_prior_quantities` by name, with shape (draws,).

    It is normalized, except for constraints between parameters, and is 0 for a flat prior. The
    distribution of the group effects is not one of these priors.
    """
    return {
        entry.name: entry.prior.compute_log_density(values, is_truncated=entry.is_log_scale)
        for entry, values in iter_prior_quantities(specification, priors, points, dispersion)
    }
