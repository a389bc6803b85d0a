"""The set-up of a mixed model: its pattern, its working basis and its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from glmkit import config
from glmkit.array_types import Array, IntArray
from glmkit.errors import DataError, FormulaError, format_list
from glmkit.execution.blocks import Blocks
from glmkit.families import Family
from glmkit.linalg.sparse_cholesky import SparseCholesky
from glmkit.mixed.pattern import (
    EffectPattern,
    encode_pairs,
    multiply_small_matrix,
    select_eliminated_factors,
)
from glmkit.mixed.roots import RootParameterization
from glmkit.mixed.rows import EffectDesign, MixedBlock, MixedRows, locate_pairs
from glmkit.model.basis import WorkingBasis
from glmkit.model.block import ModelBlock
from glmkit.model.likelihood import LogLikelihood
from glmkit.model.mixed_basis import MixedBasis
from glmkit.model.random_structure import CovarianceBlock, RandomStructure

# A column whose residual on the earlier ones is relatively smaller than this is collinear.
_COLLINEARITY_TOLERANCE = 1e-10


class _EncodedBlock(NamedTuple):
    rows: ModelBlock
    levels: list[IntArray]
    covariates: list[Array]


class _GroupSummary(NamedTuple):
    """The rows' counts, their distinct pairs of levels, and each block's triangular QR factor."""

    row_count: int
    observation_count: float
    keys: dict[tuple[int, int], IntArray]
    triangles: list[Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedProblem:
    """Everything that a marginal likelihood needs.

    ``likelihood`` is that of the fixed effects alone. ``whitening`` maps each factor's working
    effects, whose columns are orthonormal within a covariance block, to the raw ones.
    """

    fixed_basis: WorkingBasis
    likelihood: LogLikelihood
    design: EffectDesign
    parameterization: RootParameterization
    whitening: Sequence[Array]
    rows: MixedRows
    row_count: int
    observation_count: float

    @classmethod
    def from_likelihood(
        cls,
        structure: RandomStructure,
        basis: WorkingBasis,
        likelihood: LogLikelihood,
        max_crossed_count: int | None = None,
    ) -> MixedProblem:
        """Set up the effects of ``structure`` for the rows of ``likelihood``, in its ``basis``."""
        _validate_effect_counts(structure, basis)
        encoded = likelihood.rows.transform(partial(_encode_block, structure))
        summary = encoded.reduce(partial(_summarize_block, structure), _merge_summaries)
        shapes = [factor.shape for factor in structure.factors]
        eliminated = select_eliminated_factors(shapes, summary.keys)
        _validate_crossed_count(
            structure, eliminated, max_crossed_count or config.MAX_CROSSED_EFFECTS
        )
        pattern = EffectPattern.from_pairs(shapes, summary.keys, eliminated)
        whitening = [np.zeros((effect_count, effect_count)) for effect_count, _ in shapes]
        for block, triangle in zip(structure.blocks, summary.triangles, strict=True):
            effects = block.effect_slice
            matrix = _build_whitening(block, triangle, summary.observation_count)
            whitening[block.factor_index][effects, effects] = matrix
        blocks: Blocks[MixedBlock] = encoded.transform(partial(_whiten_block, pattern, whitening))
        return cls(
            fixed_basis=basis,
            likelihood=likelihood,
            design=EffectDesign(structure, pattern),
            parameterization=RootParameterization.from_structure(structure),
            whitening=whitening,
            rows=MixedRows.from_blocks(blocks, pattern.value_count + pattern.size),
            row_count=summary.row_count,
            observation_count=summary.observation_count,
        )

    @property
    def structure(self) -> RandomStructure:
        return self.design.structure

    @property
    def pattern(self) -> EffectPattern:
        return self.design.pattern

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @cached_property
    def fixed_count(self) -> int:
        """The number of working parameters before the variance parameters."""
        return self.likelihood.parameter_layout.parameter_count

    @cached_property
    def root_start(self) -> int:
        """The index of the first parameter of a root, after any log(dispersion)."""
        return self.fixed_count + self.family.has_pearson_dispersion

    def get_dispersion(self, point: Array) -> float:
        """Return the dispersion at the working parameters ``point``; 1 if the family has none."""
        return float(np.exp(point[self.fixed_count])) if self.root_start > self.fixed_count else 1.0

    @cached_property
    def basis(self) -> MixedBasis:
        roots = self.parameterization
        count = self.root_start - self.fixed_count
        rows = [np.eye(count, count + roots.size)]
        for block in self.structure.blocks:
            raw = self.whitening[block.factor_index] @ roots.units[block.factor_index]
            entries = raw[:, block.effect_slice, block.effect_slice].T.reshape(-1, roots.size)
            rows.append(np.hstack([np.zeros((len(entries), count)), entries]))
        return MixedBasis(self.family, self.fixed_basis.parts, np.vstack(rows))

    @cached_property
    def cross_product_shapes(self) -> list[tuple[int, int]]:
        """For each row parameter, the shape (effects, slots) of its sums for ``Z' W X``."""
        layout, structures = self.likelihood.parameter_layout, self.likelihood.structures
        widths = [
            structures[k].coded_slot_count + structures[k].dense_width for k in layout.part_indices
        ]
        widths += [1] * (len(layout.slices) - len(widths))
        return [(self.pattern.size, width) for width in widths]

    def assemble_cross_products(self, products: Sequence[Array]) -> Array:
        """Convert sums in the `cross_product_shapes` to the shape (effects, fixed parameters)."""
        layout = self.likelihood.parameter_layout
        structures = [self.likelihood.structures[part] for part in layout.part_indices]
        slots = [slice(None) if x.is_identity else x.column_slots for x in structures]
        slots += [slice(x.stop - x.start) for x in layout.slices[len(structures) :]]
        return np.concatenate([x[:, k] for x, k in zip(products, slots, strict=True)], 1)

    def apply_derivatives(self, derivatives: Sequence[Array], vector: Array) -> Array:
        """Multiply ``vector`` by each parameter's matrices, giving (effects, root parameters).

        ``derivatives`` has the shapes of `RootParameterization.units`.
        """
        result = np.empty((self.pattern.size, self.parameterization.size))
        sources, targets = self.pattern.split_vectors(vector), self.pattern.split_vectors(result)
        for matrices, source, target in zip(derivatives, sources, targets, strict=True):
            out = target.reshape(*source.shape, -1)
            np.matmul(source.T, matrices.transpose(1, 2, 0), out=out)
        return result

    def differentiate_scores(
        self, roots: Sequence[Array], information: Array, scores: Array, modes: Array
    ) -> Array:
        """Differentiate the joint log density's gradient in ``u`` by each root parameter.

        ``information`` has the sparse values of ``Z' W Z``, and ``scores`` is ``Z'`` times the
        rows' scores, both at ``modes``. The result has shape (effects, root parameters).
        """
        units, pattern = self.parameterization.units, self.pattern
        changes = pattern.sparse.multiply(information, self.apply_derivatives(units, modes))
        return self.apply_derivatives(units, scores) - pattern.multiply_levels(roots, changes)

    def compute_average_information(
        self, roots: Sequence[Array], information: Array, precision: SparseCholesky, scores: Array
    ) -> tuple[Array, Array]:
        """Compute the average information of the root parameters (Gilmour et al., 1995).

        The arguments are those of `differentiate_scores`, and ``precision`` is the factorization at
        ``roots``. Also return each covariance's derivative times ``scores``.
        """
        pattern = self.pattern
        derivatives = self.parameterization.differentiate_covariances(roots)
        variates = self.apply_derivatives(derivatives, scores)
        weighted = pattern.sparse.multiply(information, variates)
        spherical = pattern.multiply_levels(roots, weighted)
        return (
            variates.T.dot(weighted) - spherical.T.dot(precision.solve(spherical))
        ) / 2, variates

    def rescale_roots(self, parameters: Array, modes: Array, precision: SparseCholesky) -> Array:
        """Update diagonal roots by one step of Fellner and Schall's fixed-point iteration.

        It finds the magnitude of each standard deviation from any distance, as Newton's does not.
        """
        pattern, scales = self.pattern, []
        variances = precision.inverse_values[pattern.sparse.starts[:-1]]
        pairs = zip(pattern.split_vectors(modes), pattern.split_vectors(variances), strict=True)
        for effects, conditional_variances in pairs:
            df = np.maximum((1 - conditional_variances).sum(1), 1e-8)
            scales.append(np.diag(np.sqrt(np.square(effects).sum(1) / df).clip(0.2, 1e6)))
        return parameters * self.parameterization.reduce_gradients(scales)


def _encode_block(structure: RandomStructure, block: ModelBlock) -> _EncodedBlock:
    columns = block.frame.columns
    levels = [np.ascontiguousarray(x, np.int32) for x in structure.encode_levels(columns)]
    # The kernels do not check their indices.
    if any(indices.min() < 0 for indices in levels):
        raise DataError("The fitted rows have a group that the model does not. Fit it again.")
    return _EncodedBlock(block, levels, structure.evaluate_covariates(columns, len(block)))


def _whiten_block(
    pattern: EffectPattern, whitening: Sequence[Array], block: _EncodedBlock
) -> MixedBlock:
    pairs = zip(whitening, block.covariates, strict=True)
    return MixedBlock(
        rows=block.rows,
        covariates=[multiply_small_matrix(matrix.T, x, np.empty(x.shape)) for matrix, x in pairs],
        pair_indices=locate_pairs(pattern, block.levels),
    )


def _count_columns(block: CovarianceBlock) -> int:
    """Count the columns of a block, which each of its predictors repeats."""
    return block.size // len({effect.predictor_index for effect in block.effects})


def _compute_triangle(matrix: Array) -> Array:
    """Return the square factor ``R`` of the QR decomposition of ``matrix``."""
    triangle = np.zeros((matrix.shape[1],) * 2)
    for index, row in enumerate(lapack.dgeqrf(matrix)[0][: len(triangle)]):
        triangle[index, index:] = row[index:]
    return triangle


def _summarize_block(structure: RandomStructure, encoded: _EncodedBlock) -> _GroupSummary:
    levels, counts = encoded.levels, [factor.shape[1] for factor in structure.factors]
    keys = {
        (left, right): _sort_distinct(encode_pairs(levels[left], levels[right], counts[right]))
        for left, right in combinations(range(len(levels)), 2)
    }
    triangles, frequency = [], encoded.rows.observed.frequency
    for block in structure.blocks:
        covariates = encoded.covariates[block.factor_index][block.effect_slice]
        columns = covariates[: _count_columns(block)]
        triangles.append(
            _compute_triangle((columns if frequency is None else columns * frequency**0.5).T)
        )
    count = len(encoded.rows) if frequency is None else frequency.sum()
    return _GroupSummary(len(encoded.rows), count, keys, triangles)


def _sort_distinct(keys: IntArray, is_presorted: bool = False) -> IntArray:
    """Return the distinct ``keys`` in order, several times faster than ``np.unique`` does."""
    keys.sort(kind="stable" if is_presorted else None)
    distinct: IntArray = keys[np.concatenate([[True], keys[1:] != keys[:-1]])]
    return distinct


def _merge_summaries(left: _GroupSummary, right: _GroupSummary) -> _GroupSummary:
    keys = {
        pair: _sort_distinct(np.concatenate([keys, right.keys[pair]]), is_presorted=True)
        for pair, keys in left.keys.items()
    }
    pairs = zip(left.triangles, right.triangles, strict=True)
    triangles = [_compute_triangle(np.vstack(pair)) for pair in pairs]
    count = left.observation_count + right.observation_count
    return _GroupSummary(left.row_count + right.row_count, count, keys, triangles)


def _build_whitening(block: CovarianceBlock, triangle: Array, observation_count: float) -> Array:
    """Return the matrix that makes a block's columns orthogonal, with a mean square of 1."""
    if not np.isfinite(triangle).all():
        raise DataError(
            f"A column of {block.term.label} is infinite or undefined in some row.\n"
            "Correct the values, or change the term's transformation."
        )
    pivots, norms = triangle.diagonal(), np.hypot.reduce(triangle)
    if (is_collinear := np.abs(pivots) <= _COLLINEARITY_TOLERANCE * np.abs(norms)).any():
        name = block.effects[int(is_collinear.argmax())].name
        raise DataError(
            f"The data cannot identify {block.term.label}: its column {name} is constant, or a "
            "combination of its other columns.\nRemove that column from the term."
        )
    inverse = lapack.dtrtri(triangle * np.sign(pivots)[:, None])[0] * observation_count**0.5
    if block.size == len(inverse):
        return np.asarray(inverse)
    return np.kron(np.eye(block.size // len(inverse)), inverse)


def _validate_effect_counts(structure: RandomStructure, basis: WorkingBasis) -> None:
    """Raise an error if the arrays of effects by parameters would exceed their limit."""
    for factor in structure.factors:
        if len(factor.effects) > config.MAX_LEVEL_EFFECTS:
            label = max(factor.blocks, key=lambda block: len(block.term.column_names)).term.label
            raise FormulaError(
                f"{label} gives each level of {factor.grouping.label} {len(factor.effects):,} "
                f"effects, and the limit is {config.MAX_LEVEL_EFFECTS}.\nFor a factor f, write "
                "(1 | g) + (1 | g:f) instead of (f | g)."
            )
    effect_count = sum([factor.shape[0] * factor.shape[1] for factor in structure.factors])
    parameter_count = basis.working_layout.parameter_count
    parameter_count += sum([block.size * (block.size + 1) // 2 for block in structure.blocks])
    if effect_count * parameter_count > config.MAX_EFFECT_PARAMETER_PRODUCT:
        raise FormulaError(
            f"The model has {effect_count:,} random effects and {parameter_count:,} parameters. "
            f"The limit on their product is {config.MAX_EFFECT_PARAMETER_PRODUCT:,}.\nRemove "
            "terms, or make a factor with many levels a group-level term."
        )


def _validate_crossed_count(
    structure: RandomStructure, eliminated: Sequence[int], limit: int
) -> None:
    crossed = [factor for index, factor in enumerate(structure.factors) if index not in eliminated]
    if (count := sum([f.shape[0] * f.shape[1] for f in crossed])) > limit:
        labels = format_list([block.term.label for factor in crossed for block in factor.blocks])
        largest = structure.factors[eliminated[0]].grouping.label
        raise FormulaError(
            f"The terms that are crossed with {largest} have {count:,} effects, and the limit is "
            f"{limit:,}: {labels}.\nMerge levels, or remove a term or a slope."
        )
