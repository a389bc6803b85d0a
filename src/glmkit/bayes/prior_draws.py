"""Independent draws of all the parameters and group effects from their priors."""

from dataclasses import replace
from functools import partial

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.bayes.covariance_priors import CovariancePrior
from glmkit.bayes.predictive_rows import EncodedRows, ParameterDraws
from glmkit.bayes.prior_assignment import PriorSet
from glmkit.bayes.prior_slots import ParameterPrior
from glmkit.bayes.priors import LKJ
from glmkit.errors import RequestError, format_list
from glmkit.execution.blocks import Blocks
from glmkit.model.block import ModelBlock
from glmkit.model.random_structure import RandomFactor, RandomStructure
from glmkit.model.specification import ModelSpecification

# Rejection sampling stops above this many candidates for each accepted draw. The count of accepted
# draws is increased by the second constant, so that a few unlucky batches do not stop it.
_MAX_CANDIDATES_PER_DRAW, _ACCEPTED_COUNT_MARGIN = 2000, 50
_MIN_REJECTION_BATCH = 500
# This many rows reject most draws that have an invalid mean in some row.
_SCREENING_ROW_COUNT = 32
# Draws of a prior such as gamma(0.001, 0.001) underflow. The square of this is still positive.
_MIN_POSITIVE_DRAW = 1e-150


def draw_from_priors(
    specification: ModelSpecification,
    rows: Blocks[ModelBlock],
    priors: PriorSet,
    count: int,
    generator: np.random.Generator,
) -> ParameterDraws:
    """Make ``count`` draws from ``priors``. The outcomes in ``rows`` are not read.

    A draw with unordered thresholds, or with an invalid mean in any row, is rejected, as it is in
    the posterior. A flat prior, or the rejection of almost every draw, raises a `RequestError`.
    """
    if flat_names := [entry.name for entry in priors.entries if not entry.prior.is_proper]:
        raise RequestError(
            f"The prior of {format_list(flat_names)} is flat, so it cannot be sampled.\n"
            "Fit the model with proper priors."
        )
    head = None
    if specification.family.domain.is_bounded:
        block = next(rows.map(lambda block: block.take(slice(_SCREENING_ROW_COUNT))))
        head = EncodedRows.from_block(specification, block)
    batches, accepted_count, candidate_count = list[ParameterDraws](), 0, 0
    while accepted_count < count:
        if candidate_count > _MAX_CANDIDATES_PER_DRAW * (accepted_count + _ACCEPTED_COUNT_MARGIN):
            raise RequestError(
                "Almost every draw from the priors has unordered thresholds, or a mean outside the "
                "range of the link.\nGive more informative priors, or use the logit link for a "
                "probability and the log link for another positive mean."
            )
        size = max(count, _MIN_REJECTION_BATCH) if batches else count
        draws = _draw_parameters(specification, priors, size, generator)
        if head is not None:
            draws = _complete_valid_draws(rows, head, draws, generator)
        elif (structure := specification.random_structure) is not None:
            effects = draw_group_effects(structure, draws.points, generator)
            draws = replace(draws, group_effects=effects)
        batches.append(draws.take(slice(count - accepted_count)))
        accepted_count, candidate_count = accepted_count + len(batches[-1]), candidate_count + size
    return ParameterDraws.concatenate(batches)


def draw_group_effects(
    structure: RandomStructure, points: Array, generator: np.random.Generator
) -> tuple[Array, ...]:
    """Draw each factor's effects, as (effects, levels, draws), given the raw ``points``."""
    return tuple(
        _draw_factor_effects(factor, factor.shape[1], points, generator)
        for factor in structure.factors
    )


def _draw_factor_effects(
    factor: RandomFactor, level_count: int, points: Array, generator: np.random.Generator
) -> Array:
    normals = generator.standard_normal((len(points), factor.shape[0], level_count))
    return np.moveaxis(factor.build_root(points) @ normals, 0, -1)


def _draw_values(entry: ParameterPrior, count: int, generator: np.random.Generator) -> Array:
    """Draw the quantity that has the prior ``entry``."""
    if not entry.is_log_scale:
        return entry.prior.random(generator, count)
    return np.maximum(entry.prior.draw_positive(generator, count), _MIN_POSITIVE_DRAW)


def _draw_parameters(
    specification: ModelSpecification, priors: PriorSet, count: int, generator: np.random.Generator
) -> ParameterDraws:
    """Make ``count`` draws without group effects, and return those with ordered thresholds."""
    family, layout = specification.family, specification.parameter_layout
    thresholds = [layout.slices[index].start for index in family.threshold_indices]
    # The last column is log(sigma), which is 0 without a Pearson dispersion.
    fixed = np.zeros((count, len(priors.column_means) + 1))
    for entry in priors.parameter_priors:
        values = _draw_values(entry, count, generator)
        fixed[:, entry.index] = np.log(values) if entry.is_log_scale else values
    if len({entry.prior for entry in priors.parameter_priors if entry.index in thresholds}) == 1:
        fixed[:, thresholds] = np.sort(fixed[:, thresholds])
    fixed -= priors.compute_centering_shifts(specification, fixed)
    log_dispersion = 2 * fixed[:, -1:]
    columns = [fixed[:, :-1]]
    if specification.random_structure is not None and family.has_pearson_dispersion:
        columns.append(log_dispersion)
    roots = [_draw_roots(prior, count, generator) for prior in priors.covariance_priors]
    points = np.hstack([*columns, *(root.mT.reshape(count, -1) for root in roots)])
    is_valid = np.isfinite(points).all(1) & (np.diff(points[:, thresholds]) > 0).all(1)
    return ParameterDraws(points[is_valid], np.exp(log_dispersion[is_valid, 0]))


def _draw_roots(prior: CovariancePrior, count: int, generator: np.random.Generator) -> Array:
    """Draw roots of a block's covariance, with shape (count, effects, effects)."""
    sds = np.column_stack([_draw_values(entry, count, generator) for entry in prior.sd_priors])
    if prior.correlation_prior is None:
        return sds[:, :, None]
    lkj = prior.correlation_prior.prior
    assert isinstance(lkj, LKJ)
    roots: Array = prior.centering @ (
        sds[:, :, None] * lkj.draw_roots(generator, count, len(prior.sd_priors))
    )
    return roots


def _complete_valid_draws(
    rows: Blocks[ModelBlock],
    head: EncodedRows,
    draws: ParameterDraws,
    generator: np.random.Generator,
) -> ParameterDraws:
    """Add group effects to ``draws``, and return those that have a valid mean in all ``rows``.

    The effects of the levels that are not in ``head``, the first rows, are drawn only for the draws
    that are valid there.
    """
    specification, structure = head.specification, head.specification.random_structure
    factors = () if structure is None else structure.factors
    levels = [np.unique_inverse(indices) for indices in head.levels]
    head_effects = tuple(
        _draw_factor_effects(factor, len(distinct.values), draws.points, generator)
        for factor, distinct in zip(factors, levels, strict=True)
    )
    draws = replace(draws, group_effects=head_effects)
    head = replace(head, levels=[distinct.inverse_indices for distinct in levels])
    is_valid = specification.family.domain.contains(head.compute_parameters(draws))
    draws = draws.take(np.flatnonzero(is_valid))
    if structure is not None:
        effects = draw_group_effects(structure, draws.points, generator)
        for values, distinct, known in zip(effects, levels, draws.group_effects, strict=True):
            values[:, distinct.values] = known
        draws = replace(draws, group_effects=effects)
    flags = rows.sum(partial(_flag_invalid_means, specification, draws))
    return draws.take(np.flatnonzero(flags == 0))


def _flag_invalid_means(
    specification: ModelSpecification, draws: ParameterDraws, block: ModelBlock
) -> IntArray:
    """Return 1 for each draw that has an invalid mean in ``block``, and 0 for the others."""
    rows, domain = EncodedRows.from_block(specification, block), specification.family.domain
    flags, start = np.zeros(len(draws), np.intp), 0
    # Each stage has more rows than the one before, and skips the draws that it rejected.
    while start < len(rows) and len(indices := np.flatnonzero(flags == 0)):
        stage = rows.take(slice(start, start := 8 * start + 8 * _SCREENING_ROW_COUNT))
        for is_valid in stage.map_chunks(draws.take(indices), lambda _, x: domain.contains(x)):
            flags[indices] |= np.logical_not(is_valid)
    return flags
