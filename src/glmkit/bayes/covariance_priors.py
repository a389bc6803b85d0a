"""The priors of the group-level standard deviations and correlations."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.prior_scales import DEFAULT_SCALE, OutcomeScales
from glmkit.bayes.prior_slots import ParameterPrior, PriorSlot, disambiguate_key
from glmkit.bayes.priors import LKJ, HalfStudentT, Prior
from glmkit.execution.blocks import Blocks
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.random_structure import CovarianceBlock, RandomStructure

# If a slope's column is this many standard deviations from 0, the intercept at 0 is an
# extrapolation whose correlation with the slope is nearly 1 or -1, which an LKJ prior penalizes.
MAX_UNCENTERED_DISTANCE = 3.0
_DEFAULT_DF = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class CovariancePrior:
    """The prior of one `CovarianceBlock`.

    Attributes
    ----------
    sd_priors
        One for each effect. An ``index`` is that of the effect in the block.
    correlation_prior
        None in a block of one effect.
    centering
        The matrix from the effects that have these priors to those of the raw columns. It is the
        identity unless the priors are for the intercept with the other columns at their means.
    """

    sd_priors: tuple[ParameterPrior, ...]
    correlation_prior: ParameterPrior | None
    centering: Array

    @property
    def entries(self) -> tuple[ParameterPrior, ...]:
        """The priors of the standard deviations, then any of the correlations."""
        return (*self.sd_priors, *filter(None, [self.correlation_prior]))


@dataclass(frozen=True, eq=False, kw_only=True)
class CovarianceSlots:
    """The slots of a block's standard deviations, followed by that of any correlations."""

    slots: list[PriorSlot]
    centering: Array

    def resolve(self, user_priors: dict[str, Prior]) -> CovariancePrior:
        """Assign the priors. A prior that is given for an intercept's sd is never centered."""
        entries, centering = [slot.resolve(user_priors) for slot in self.slots], self.centering
        size = len(centering)
        if any(entry.is_centered and not entry.is_default for entry in entries[:size]):
            entries = [replace(entry, is_centered=False) for entry in entries]
            centering = np.eye(size)
        return CovariancePrior(
            sd_priors=tuple(entries[:size]),
            correlation_prior=entries[-1] if size > 1 else None,
            centering=centering,
        )


def iter_covariance_slots(
    structure: RandomStructure,
    rows: Blocks[ModelBlock],
    scales: OutcomeScales,
    coefficient_keys: Container[str],
) -> Iterator[CovarianceSlots]:
    """Yield the slots of each block, with defaults on the scales of the outcome and the columns."""
    means, deviations = _compute_covariate_moments(structure, rows)
    for block in structure.blocks:
        index, effects = block.factor_index, block.effect_slice
        group, names = block.term.grouping.label, [effect.name for effect in block.effects]
        defaults, centering = _build_sd_defaults(
            block, means[index][effects], deviations[index][effects], scales
        )
        keys = [[default.name, f"sd({group})", "sd"] for default in defaults]
        if block.size > 1:
            keys.append([f"cor({', '.join(names)} | {group})", f"cor({group})", "cor"])
            # The short name is ambiguous if the factor has another block with correlations.
            is_unique = sum(other.size > 1 for other in structure.factors[index].blocks) == 1
            is_centered = any(default.is_centered for default in defaults)
            name = keys[-1][is_unique]
            defaults.append(
                ParameterPrior(name=name, index=0, prior=LKJ(1), is_centered=is_centered)
            )
        slots = [
            PriorSlot(
                default=default,
                targets={disambiguate_key(key, coefficient_keys): default for key in default_keys},
            )
            for default, default_keys in zip(defaults, keys, strict=True)
        ]
        yield CovarianceSlots(slots=slots, centering=centering)


def _compute_covariate_moments(
    structure: RandomStructure, rows: Blocks[ModelBlock]
) -> tuple[list[Array], list[Array]]:
    """Return, for each factor, the mean and the standard deviation of each effect's column."""

    def sum_powers(block: ModelBlock, origins: list[Array], power: int) -> list[Array]:
        counts = apply_weights(1.0, block.observed.frequency, len(block))
        covariates = structure.evaluate_covariates(block.frame.columns, len(block))
        pairs = zip(covariates, origins, strict=True)
        return [(values - origin[:, None]) ** power @ counts for values, origin in pairs]

    zeros = [np.zeros(1)] * len(structure.factors)
    count = rows.sum(lambda block: sum_powers(block, zeros, 0))[0][0]
    means = [total / count for total in rows.sum(lambda block: sum_powers(block, zeros, 1))]
    squares = rows.sum(lambda block: sum_powers(block, means, 2))
    return means, [np.sqrt(total / count) for total in squares]


def _build_sd_defaults(
    block: CovarianceBlock, means: Array, deviations: Array, scales: OutcomeScales
) -> tuple[list[ParameterPrior], Array]:
    """Return the default prior of each standard deviation, and `CovariancePrior.centering`."""
    group, centering = block.term.grouping.label, np.eye(block.size)
    predictors = np.array([effect.predictor_index for effect in block.effects])
    is_first = np.array([effect.column_index == 0 for effect in block.effects])
    is_intercept = is_first & (not block.term.terms[0].variables)
    is_distant = (np.abs(means) > MAX_UNCENTERED_DISTANCE * deviations) & ~is_intercept
    if is_centered := bool(is_intercept.any() and is_distant.any()):
        is_shift = (predictors[:, None] == predictors) & is_intercept[:, None] & ~is_intercept
        centering -= is_shift * means
    # With no intercept to absorb its mean, a column's magnitude matters instead of its spread.
    sizes = np.where(is_intercept.any() & ~is_intercept, deviations, np.hypot(means, deviations))
    default_scales = DEFAULT_SCALE * np.where(predictors == 0, scales.unit, 1.0)
    defaults = [
        ParameterPrior(
            name=f"sd({effect.name} | {group})",
            index=index,
            prior=HalfStudentT(_DEFAULT_DF, default_scales[index] / (sizes[index] or 1.0)),
            is_centered=is_centered and bool(is_intercept[index]),
            is_log_scale=True,
        )
        for index, effect in enumerate(block.effects)
    ]
    return defaults, centering
