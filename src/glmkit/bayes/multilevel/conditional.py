"""The map from standard normal variates to coefficients, given the covariances of the effects.

Under a `QuadraticKernel`, the spherical effects ``u``, of which ``b = root @ u``, are normal given
the other parameters. With their precision ``H = L L'`` and their gradient ``r`` at zero, the map is
``u = L'^-1 (L^-1 r + z)``. It is the non-centered parameterization where the data are weak, and the
centered one where they are strong. Some fixed coefficients can be mapped with the effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.bayes.multilevel import kernels
from glmkit.bayes.multilevel.covariances import CovarianceCoordinates
from glmkit.bayes.multilevel.quadratic import QuadraticKernel
from glmkit.linalg.batch_cholesky import BatchCholesky, RepeatedPattern
from glmkit.linalg.sparse_cholesky import SparsePattern
from glmkit.mixed.pattern import EffectPattern


class ConditionalState(NamedTuple):
    """The intermediate results of the map, with a row for each point of a batch.

    ``variates`` is ``u``, ``means`` is ``L^-1 r``, and ``products`` has the kernel's part of ``H``.
    """

    variates: Array
    means: Array
    scores: Array
    products: Array
    cholesky: BatchCholesky


class _Column(NamedTuple):
    """One effect of all the levels of a factor, or one fixed coefficient.

    ``start`` is its first index in the variates. ``loadings`` has, for each working column that it
    enters, that column's index in the factor, its first coefficient, and its entry of the roots.
    """

    start: int
    length: int
    loadings: list[tuple[int, int, int]]


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalMap:
    """The map for the effects of some factors, followed by some fixed coefficients.

    Arguments named ``roots`` are flattened, and ``precisions`` are reciprocals of the dispersion.

    Attributes
    ----------
    effect_count
        The number of variates that are effects, and so have a standard normal prior.
    expansion, reduction
        The runs that compute ``root @ u``, and its transpose.
    matrix_runs, sources
        The runs that compute the products in ``H``, and the values of ``A`` that they read.
    entry_indices, product_indices
        Each product's entry of ``pattern``, and the reverse. The last product is always zero.
    """

    effect_count: int
    expansion: IntArray
    reduction: IntArray
    matrix_runs: IntArray
    sources: Array
    pattern: RepeatedPattern
    entry_indices: IntArray
    product_indices: IntArray
    identity: Array

    @property
    def size(self) -> int:
        return self.pattern.pattern.size

    def apply(
        self, roots: Array, precisions: Array | None, scores: Array, normals: Array, out: Array
    ) -> ConditionalState:
        """Add the coefficients of ``normals`` to ``out``.

        ``scores`` is the log density's gradient in the coefficients where the variates are zero.
        """
        products = np.zeros((len(roots), len(self.entry_indices)))
        kernels.add_runs(self.matrix_runs, roots, self.sources, products)
        if precisions is not None:
            products *= precisions
        values = products.take(self.product_indices, 1)
        values += self.identity
        cholesky, means = BatchCholesky.from_values(self.pattern, values), np.zeros(normals.shape)
        kernels.add_runs(self.reduction, roots, scores, means)
        variates = cholesky.solve_upper(np.add(cholesky.solve_lower(means), normals, order="C"))
        kernels.add_runs(self.expansion, roots, variates, out)
        return ConditionalState(variates, means, scores, products, cholesky)

    def compute_log_density(self, state: ConditionalState) -> Array:
        """Return the log prior density of the effects, plus the log Jacobian of the map."""
        effects = state.variates[:, : self.effect_count]
        values: Array = np.vecdot(effects, effects) / -2 - state.cholesky.compute_log_determinants()
        return values

    def pull_back(
        self,
        state: ConditionalState,
        roots: Array,
        precisions: Array | None,
        gradients: Array,
        root_gradients: Array,
        sigma_gradients: Array,
    ) -> tuple[Array, Array]:
        """Differentiate `compute_log_density` plus a function with ``gradients`` in ``out``.

        Return the derivatives in ``normals`` and in ``scores``. Add those in the roots and in
        log(sigma), of which the scores are a multiple of ``precisions``, to the last arguments.
        """
        variates, means, scores, products, cholesky = state
        normal_gradients = -variates
        normal_gradients[:, self.effect_count :] = 0.0
        kernels.add_runs(self.reduction, roots, gradients, normal_gradients)
        kernels.differentiate_runs(self.expansion, roots, variates, gradients, root_gradients)
        solutions = cholesky.solve_upper(cholesky.solve_lower(normal_gradients).copy())
        score_gradients = np.zeros(gradients.shape)
        kernels.add_runs(self.expansion, roots, solutions, score_gradients)
        kernels.differentiate_runs(self.reduction, roots, scores, solutions, root_gradients)
        entries = cholesky.differentiate((variates, normal_gradients), (solutions, means))
        decreases = entries.take(self.entry_indices, 1)
        if precisions is not None:
            sigma_gradients += 2 * np.vecdot(decreases, products)
            sigma_gradients -= 2 * np.vecdot(score_gradients, scores)
        decreases *= -1.0 if precisions is None else -precisions
        kernels.differentiate_runs(self.matrix_runs, roots, self.sources, decreases, root_gradients)
        return normal_gradients, score_gradients


def build_conditional_map(
    pattern: EffectPattern,
    covariances: CovarianceCoordinates,
    kernel: QuadraticKernel,
    factor_indices: Sequence[int],
    fixed_indices: IntArray,
    is_coupled: bool,
) -> ConditionalMap:
    """Build the map of some factors, in their order of elimination, and some fixed coefficients.

    Unless ``is_coupled``, the map treats the levels of all the factors as independent.
    """
    columns_by_factor, effect_count = _list_effect_columns(pattern, covariances, factor_indices)
    unit = covariances.basis.size - 1
    fixed_columns = [
        _Column(effect_count + k, 1, [(index, pattern.size + index, unit)])
        for k, index in enumerate(fixed_indices.tolist())
    ]
    columns = [*(x for factor in columns_by_factor.values() for x in factor), *fixed_columns]
    expansion = np.array(
        [(target, x.start, x.length, root, unit) for x in columns for _, target, root in x.loadings]
    )
    builder = _MatrixBuilder()
    for block in pattern.blocks:
        is_included = block.left in columns_by_factor and block.right in columns_by_factor
        if not is_included or not (is_coupled or block.left == block.right):
            continue
        _, right_count, pair_count = block.shape
        left_levels, right_levels = block.levels
        for left, right in product(columns_by_factor[block.left], columns_by_factor[block.right]):
            if left.start <= right.start:
                terms = [
                    (block.value_slice.start + (a * right_count + b) * pair_count, i, j)
                    for (a, _, i), (b, _, j) in product(left.loadings, right.loadings)
                ]
                builder.add_entries(left.start + left_levels, right.start + right_levels, terms)
    for k, fixed in enumerate(fixed_columns):
        row_start = len(kernel.information) + k * kernel.border.shape[1]
        for column in columns[: len(columns) - len(fixed_columns) + k + 1]:
            terms = [(row_start + index, root, unit) for _, index, root in column.loadings]
            builder.add_entries(column.start + np.arange(column.length), fixed.start, terms)
    size = effect_count + len(fixed_columns)
    sparse_count = min(pattern.sparse.sparse_count, effect_count) if is_coupled else size
    sparse, entry_indices = builder.build_pattern(size, sparse_count)
    product_indices = np.full(len(sparse.rows), len(entry_indices))
    product_indices[entry_indices] = np.arange(len(entry_indices))
    identity = np.zeros(len(sparse.rows))
    identity[sparse.starts[:effect_count]] = 1.0
    return ConditionalMap(
        effect_count=effect_count,
        expansion=expansion,
        reduction=np.ascontiguousarray(expansion[:, [1, 0, 2, 3, 4]]),
        matrix_runs=np.array(builder.runs),
        sources=np.concatenate([kernel.information, kernel.border[fixed_indices].ravel()])[None],
        pattern=RepeatedPattern(sparse),
        entry_indices=np.append(entry_indices, 0),
        product_indices=product_indices,
        identity=identity,
    )


def _list_effect_columns(
    pattern: EffectPattern, covariances: CovarianceCoordinates, factor_indices: Sequence[int]
) -> tuple[dict[int, list[_Column]], int]:
    """Return each factor's columns, and their total length."""
    columns: dict[int, list[_Column]] = {}
    start, order = 0, len(covariances.basis)
    for factor in factor_indices:
        (effect_count, length), first = pattern.shapes[factor], covariances.factor_starts[factor]
        columns[factor] = []
        for effect in range(first, first + effect_count):
            (rows,) = (x for x in covariances.block_slices if x.start <= effect < x.stop)
            loadings = [
                (k, pattern.offsets[factor] + k * length, (first + k) * order + effect)
                for k in range(rows.start - first, rows.stop - first)
            ]
            columns[factor].append(_Column(start, length, loadings))
            start += length
    return columns, start


class _MatrixBuilder:
    """The entries of ``H`` in the order of their products, and the runs that compute those."""

    def __init__(self) -> None:
        self.entries: list[IntArray] = []
        self.runs: list[tuple[int, ...]] = []
        self.product_count = 0

    def add_entries(
        self, columns: IntArray, rows: IntArray | int, terms: Sequence[tuple[int, int, int]]
    ) -> None:
        """Add entries that are sums of ``terms``: a first source, and two entries of the roots."""
        self.entries.append(np.array(np.broadcast_arrays(columns, rows), np.int64))
        self.runs += [(self.product_count, source, len(columns), *x) for source, *x in terms]
        self.product_count += len(columns)

    def build_pattern(self, size: int, sparse_count: int) -> tuple[SparsePattern, IntArray]:
        """Return a pattern that is dense after ``sparse_count`` columns, and each entry's index."""
        fill = sparse_count + np.array(np.triu_indices(size - sparse_count))
        columns, rows = np.hstack([*self.entries, fill])
        keys, indices = np.unique(columns * size + rows, return_inverse=True)
        return SparsePattern.from_keys(keys, size, size), indices[: self.product_count]
