"""Group-level terms whose covariance the data cannot determine."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from glmkit.array_types import Array
from glmkit.errors import DataError, Option, format_list
from glmkit.linalg.factorization import DenseCholesky
from glmkit.mixed import kernels
from glmkit.mixed.problem import MixedProblem
from glmkit.mixed.rows import EffectDesign, MixedBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.random_structure import CovarianceBlock

# A smaller relative eigenvalue of a Gram matrix is rounding error.
_RANK_TOLERANCE = 1e-11
# A parameter with a smaller entry in a unit null vector is not part of the dependence.
_NULL_ENTRY_TOLERANCE = 1e-4


def validate_identifiability(problem: MixedProblem, information: Array, count: float) -> None:
    """Raise an error if the variance parameters of a normal linear model are not identified.

    ``information`` has the block values of ``Z' W Z``, and ``count`` is the observation count.
    """
    _validate_replication(problem)
    _validate_covariance_rank(problem, information, count)
    _validate_not_fixed(problem)


def validate_generalized_identifiability(problem: MixedProblem) -> None:
    """Raise an error if the variance parameters of any other model are not identified."""
    family, pattern = problem.family, problem.pattern
    _validate_replication(problem)
    is_discrete = family.is_categorical or family.is_trial_based
    shapes: list[tuple[int, ...]] = [
        (pattern.value_count,),
        *[(3, count) for _, count in pattern.shapes if is_discrete],
    ]
    totals, (information, *moments) = problem.rows.accumulate(
        shapes, partial(_add_unweighted_block, problem.design)
    )
    count, trial_count, fraction_count = totals
    # A single trial has a latent residual of unknown scale, as a normal outcome has an actual one.
    has_residual = is_discrete and trial_count == count
    _validate_covariance_rank(problem, information, count if has_residual else None)
    _validate_not_fixed(problem)
    for factor, (sizes, sums, squares) in zip(problem.structure.factors, moments, strict=False):
        terms = [block.term for block in factor.blocks if not block.term.terms[0].variables]
        if terms and not fraction_count and np.array_equal(sizes * squares, sums * sums):
            raise DataError(
                t"The data cannot identify {terms[0].label}: the outcome is the same in all rows "
                t"of each level of {factor.grouping.label}, so its variance is infinite.\nModel "
                t"one row for each level, or remove the term and give "
                t"{Option('cluster', factor.grouping.label)}."
            )


def _validate_replication(problem: MixedProblem) -> None:
    """Reject an intercept for each row of a normal outcome.

    Only weights or the curvature of a link could tell it from the residual, and very poorly.
    """
    for block in problem.structure.blocks if problem.family.has_residual_sd else ():
        has_intercept = not block.term.terms[0].variables
        if has_intercept and block.term.grouping.level_count == problem.observation_count:
            raise _build_rank_error(problem, [block], involves_residual=True)


def _add_unweighted_block(
    design: EffectDesign, block: MixedBlock, information: Array, *moments: Array
) -> tuple[float, float, int]:
    """Add ``Z' Z`` and each level's power sums of the outcome.

    Return the counts of the observations, of their trials, and of the fractional outcomes.
    """
    observed = block.rows.observed
    weights, y = apply_weights(1.0, observed.frequency, len(block)), observed.y
    predictors = {predictor for runs in design.runs for predictor, _ in runs}
    design.add_cross_product(block, {(k, k): weights for k in predictors}, information)
    if not moments:
        return weights.sum(), 0.0, 0
    ones = np.ones(len(block))
    powers = np.array([ones, y, y * y])
    for levels, out in zip(block.pair_indices, moments, strict=False):
        kernels.scatter_products(levels, ones[None], powers, out[None])
    trials = weights if observed.trials is None else weights * observed.trials
    return weights.sum(), trials.sum(), int(np.count_nonzero(y != np.rint(y)))


def _validate_covariance_rank(
    problem: MixedProblem, information: Array, count: float | None
) -> None:
    """Test that no two sets of covariances give the linear predictors the same distribution.

    Their covariance is linear in the parameters' matrices ``Z E Z'``, and in the identity if there
    is a residual for each of ``count`` rows. This tests the rank of their Gram matrix.
    """
    roots, pattern = problem.parameterization, problem.pattern
    gram = np.zeros((roots.size + (count is not None),) * 2)
    # Effects in different predictors have no common entries, whatever their levels.
    for index in range(roots.size):
        units = [unit[index] for unit in roots.units]
        gradients = pattern.differentiate_transform(information, information, units)
        gram[index, : roots.size] = roots.reduce_gradients(gradients) / 2
    if count is not None:
        sums = [
            block.get_values(information).sum(2) for block in pattern.blocks[: len(roots.units)]
        ]
        gram[-1, :-1] = gram[:-1, -1] = roots.reduce_gradients(sums)
        gram[-1, -1] = count * len(
            {predictor for runs in problem.design.runs for predictor, _ in runs}
        )
    norms = np.sqrt(np.maximum(gram.diagonal(), _RANK_TOLERANCE * gram.max()))
    values, vectors = np.linalg.eigh(gram / norms / norms[:, None])
    if values[0] > _RANK_TOLERANCE:
        return
    is_involved = np.abs(vectors[:, 0]) > _NULL_ENTRY_TOLERANCE
    pairs = zip(problem.structure.blocks, roots.block_slices, strict=True)
    blocks = [block for block, indices in pairs if is_involved[indices].any()]
    raise _build_rank_error(problem, blocks, count is not None and bool(is_involved[-1]))


def _build_rank_error(
    problem: MixedProblem, blocks: Sequence[CovarianceBlock], involves_residual: bool
) -> DataError:
    terms = list(dict.fromkeys(block.term for block in blocks))
    subject = f"The data cannot identify {format_list([term.label for term in terms])}"
    grouping = terms[-1].grouping
    if involves_residual and grouping.level_count == problem.row_count:
        return DataError(
            f"{subject}: {grouping.label} has a level for each row, so its variance cannot be "
            "separated from the residual's.\nRemove the term, or check the grouping column."
        )
    if involves_residual:
        return DataError(
            f"{subject}: the levels of {grouping.label} have too few rows to separate their "
            "effects from the residual.\nRemove a slope or a term."
        )
    if len(terms) > 1:
        return DataError(
            f"{subject}: these terms have the same effects in the same groups, so only the sum of "
            "their variances is determined.\nRemove one of them."
        )
    return DataError(
        f"{subject}: its columns vary too little within the levels of {grouping.label} to "
        "determine all its variances and correlations.\nRemove the columns that are constant "
        "within a level, or write || to omit the correlations."
    )


def _validate_not_fixed(problem: MixedProblem) -> None:
    """Test that no effect is a combination of the fixed columns in every level."""
    layout, pattern = problem.likelihood.parameter_layout, problem.pattern
    for block in problem.structure.blocks:
        predictor, factor = block.effects[0].predictor_index, block.factor_index
        structure = problem.likelihood.structures[part := layout.part_indices[predictor]]
        effect_count, level_count = pattern.shapes[factor]
        if level_count > (width := len(structure.column_slots)):
            continue
        slot_count = structure.coded_slot_count + structure.dense_width
        gram_sums, (information, products) = problem.rows.accumulate(
            [pattern.value_count, (pattern.size, slot_count)],
            partial(_add_projection_block, problem.design, predictor, part),
        )
        if (gram := DenseCholesky.from_array(structure.assemble_dense(gram_sums))) is None:
            continue
        columns = pattern.split_vectors(products[:, structure.column_slots].copy("C"))[factor]
        whitened = gram.solve_lower(columns.reshape(-1, width).T).T.reshape(effect_count, -1)
        total = pattern.blocks[factor].get_values(information).sum(2)
        start, size = block.effect_slice.start, sum(x[3] == predictor for x in block.effects)
        effects = slice(start, start + size)
        residual = (total - whitened.dot(whitened.T))[effects, effects]
        if np.linalg.eigvalsh(residual)[0] < 1e-8 * total[start, start]:
            raise DataError(
                f"The data cannot identify {block.term.label}: the fixed terms already have a "
                f"coefficient for each level of {block.term.grouping.label}.\nRemove that fixed "
                "term, or the group-level term."
            )


def _add_projection_block(
    design: EffectDesign,
    predictor: int,
    part: int,
    block: MixedBlock,
    information: Array,
    products: Array,
) -> Array | dict[tuple[int, int], Array]:
    """Add ``Z' Z`` and ``Z' X`` of one predictor, and return the sums of ``X' X``."""
    ones, matrix = np.ones(len(block)), block.rows.designs[part]
    design.add_cross_product(block, {(predictor, predictor): ones}, information)
    design.add_design_product(block, matrix, {predictor: ones}, products)
    return matrix.compute_cross_product(ones)
