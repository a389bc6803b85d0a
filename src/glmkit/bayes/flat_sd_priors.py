"""The test of whether the data bound a group-level standard deviation that has a flat prior.

As the standard deviation grows, each level whose rows bound its effect on both sides divides the
marginal likelihood by it, and each coefficient with a flat prior can cancel one such level. That is
why three groups are needed with a flat intercept (Gelman, Bayesian Analysis 1, 515, 2006).
"""

from functools import partial

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.covariance_priors import CovariancePrior
from glmkit.bayes.prior_scales import OutcomeScales
from glmkit.bayes.prior_slots import ParameterPrior
from glmkit.errors import RequestError
from glmkit.execution.blocks import Blocks
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.specification import ModelSpecification

# In units of a linear predictor, this reaches any asymptote and does not overflow an exponential.
_TAIL_DISTANCE = 30.0


def validate_flat_sd_priors(
    specification: ModelSpecification,
    rows: Blocks[ModelBlock],
    scales: OutcomeScales,
    flat_priors: list[ParameterPrior],
    covariance_priors: tuple[CovariancePrior, ...],
) -> None:
    """Raise an error unless enough levels bound each standard deviation with a flat prior.

    ``flat_priors`` are those of the single-level parameters. The required number of levels is
    sufficient, and can be more than is necessary if a flat prior's column varies within groups.
    """
    structure = specification.random_structure
    assert structure is not None
    flat_sds = [
        (entry, block.factor_index, block.effect_slice.start + entry.index)
        for block, prior in zip(structure.blocks, covariance_priors, strict=True)
        for entry in prior.sd_priors
        if not entry.prior.is_proper
    ]
    required_count = 1 + len(flat_sds) + sum(not entry.is_log_scale for entry in flat_priors)
    for entry, factor_index, effect_index in flat_sds:
        changes = rows.sum(
            partial(_sum_tail_changes, specification, scales, factor_index, effect_index)
        )
        # A likelihood that at most halves when the distance doubles is not integrable.
        count = np.count_nonzero(~(changes > -np.log(2) - 1e-3).any(0))
        if count < required_count:
            raise RequestError(
                f"The posterior may be improper, so it cannot be sampled: the prior of "
                f"{entry.name} is flat, and the data bound the effects of {count:,} of its "
                f"{changes.shape[1]:,} levels, where {required_count:,} are needed.\nGive a proper "
                "prior such as exponential(1), or use the default."
            )


def _sum_tail_changes(
    specification: ModelSpecification,
    scales: OutcomeScales,
    factor_index: int,
    effect_index: int,
    block: ModelBlock,
) -> Array:
    """Sum the change in each level's log-likelihood as an extreme effect doubles.

    The result has shape (2, levels), for a negative and a positive effect. It is NaN or -inf where
    the effect gives an invalid mean.
    """
    family, structure, columns = (
        specification.family,
        specification.random_structure,
        block.frame.columns,
    )
    assert structure is not None
    factor, observed = structure.factors[factor_index], block.observed
    index = factor.effects[effect_index].predictor_index
    signs = np.sign(structure.evaluate_covariates(columns, len(block))[factor_index][effect_index])
    distances = _TAIL_DISTANCE * (scales.unit if index == 0 else 1.0) * np.array([-1, 1, -2, 2])
    parameters = family.compute_initial_values(observed)[-1]
    eta = family.domain.mask_outside(index, parameters[index] + np.outer(distances, signs))
    parameters[index] = eta
    with np.errstate(all="ignore"):
        values = np.where(
            np.isnan(eta), np.nan, family.log_density(observed, parameters, scales.sigma**2)
        )
        changes = apply_weights(values[2:] - values[:2], observed.frequency, len(block))
    levels = factor.grouping.encode_rows(columns)
    return np.array([np.bincount(levels, row, factor.shape[1]) for row in changes])
