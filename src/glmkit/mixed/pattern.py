"""The sparsity of ``Z' W Z``, where ``Z`` is the design of all the random effects.

The factor with the most effects is eliminated first, and then each factor in which the previous one
is nested. That creates no new entries in their columns. The other factors are crossed with those,
and their Schur complement is factorized densely (Bates, Alday and Kokandakar, 2025, Mixed-model
log-likelihood evaluation via a blocked Cholesky factorization).

A matrix with this sparsity is stored as *block values*: for each `PairBlock` an array of shape
(left effects, right effects, pairs of levels), flattened and concatenated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.linalg.sparse_cholesky import SparseCholesky, SparsePattern
from glmkit.model.random_structure import locate_effects

# For two factors, the sorted distinct values of `encode_pairs`.
type PairKeys = Mapping[tuple[int, int], IntArray]


def encode_pairs(left_levels: IntArray, right_levels: IntArray, right_count: int) -> IntArray:
    """Return one integer for each pair of levels, of which the right factor has ``right_count``."""
    return left_levels.astype(np.int64) * right_count + right_levels


def multiply_small_matrix(matrix: Array, columns: Array, out: Array) -> Array:
    """Compute ``matrix @ columns`` into ``out``. BLAS is slow for a matrix of one element."""
    product: Array = (
        np.multiply(matrix, columns, out) if len(matrix) == 1 else matrix.dot(columns, out)
    )
    return product


class PairBlock(NamedTuple):
    """The entries between the effects of two factors, or within the levels of one.

    ``keys`` is None if the left factor's level determines the pair, and is then its index.
    ``levels`` has the left and the right level of each pair.
    """

    left: int
    right: int
    shape: tuple[int, int, int]
    value_slice: slice
    keys: IntArray | None
    levels: tuple[IntArray, IntArray]

    def get_values(self, values: Array) -> Array:
        """Return a view of this block's part of the block ``values``."""
        return values[self.value_slice].reshape(self.shape)


def select_eliminated_factors(shapes: Sequence[tuple[int, int]], keys: PairKeys) -> list[int]:
    """Return the factors whose columns stay sparse, given each factor's (effects, levels)."""

    def is_nested(inner: int, outer: int) -> bool:
        pairs = keys[min(inner, outer), max(inner, outer)]
        if len(pairs) > shapes[inner][1]:
            return False
        levels = pairs // shapes[outer][1] if inner < outer else pairs % shapes[inner][1]
        return len(np.unique(levels)) == len(pairs)

    remaining = sorted(range(len(shapes)), key=lambda f: -shapes[f][0] * shapes[f][1])
    chain = [remaining.pop(0)]
    while parents := [f for f in remaining if is_nested(chain[-1], f)]:
        chain.append(max(parents, key=lambda f: shapes[f][1]))
        remaining.remove(chain[-1])
    return chain


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectPattern:
    """The layout of vectors and matrices over all the effects.

    Attributes
    ----------
    shapes, offsets
        Each factor's (effects, levels), and the start of that array in a vector.
    blocks
        First the block within each factor, and then those between factors.
    sparse_sources, block_sources
        For each entry of ``sparse`` its index in the block values, and the reverse.
    """

    shapes: tuple[tuple[int, int], ...]
    offsets: tuple[int, ...]
    blocks: tuple[PairBlock, ...]
    sparse: SparsePattern
    sparse_sources: IntArray
    block_sources: IntArray

    @classmethod
    def from_pairs(
        cls, shapes: Sequence[tuple[int, int]], keys: PairKeys, eliminated: Sequence[int]
    ) -> EffectPattern:
        """Lay out the factors, given the result of `select_eliminated_factors`."""
        order = [*eliminated, *(f for f in range(len(shapes)) if f not in eliminated)]
        offsets, size = [0] * len(shapes), 0
        for factor in order:
            offsets[factor], size = size, size + shapes[factor][0] * shapes[factor][1]

        pairs = [(f, f, np.arange(n), np.arange(n)) for f, (_, n) in enumerate(shapes)]
        for (left, right), pair_keys in keys.items():
            left_levels, right_levels = np.divmod(pair_keys, shapes[right][1])
            if order.index(left) < order.index(right):
                pairs.append((left, right, left_levels, right_levels))
            else:
                by_right = np.argsort(right_levels, kind="stable")
                pairs.append((right, left, right_levels[by_right], left_levels[by_right]))
        blocks, entry_keys, stop = [], [], 0
        for left, right, left_levels, right_levels in pairs:
            rows = locate_effects(offsets[left], shapes[left], left_levels)
            columns = locate_effects(offsets[right], shapes[right], right_levels)
            block_keys = encode_pairs(
                np.minimum(rows[:, None], columns), np.maximum(rows[:, None], columns), size
            )
            entry_keys.append(block_keys.ravel())
            level_keys = None
            if left != right and not np.array_equal(left_levels, np.arange(shapes[left][1])):
                level_keys = encode_pairs(left_levels, right_levels, shapes[right][1])
            value_slice = slice(stop, stop := stop + block_keys.size)
            levels = left_levels, right_levels
            blocks.append(PairBlock(left, right, block_keys.shape, value_slice, level_keys, levels))
        distinct, sparse_sources, block_sources = np.unique(
            np.concatenate(entry_keys), return_index=True, return_inverse=True
        )
        sparse_count = sum(shapes[f][0] * shapes[f][1] for f in eliminated)
        sparse = SparsePattern.from_keys(distinct, size, sparse_count)
        return cls(
            shapes=tuple(shapes),
            offsets=tuple(offsets),
            blocks=tuple(blocks),
            sparse=sparse,
            sparse_sources=sparse_sources,
            block_sources=block_sources,
        )

    @cached_property
    def size(self) -> int:
        """The number of effects."""
        return self.sparse.size

    @property
    def value_count(self) -> int:
        """The length of the block values."""
        return len(self.block_sources)

    @cached_property
    def _factor_slices(self) -> list[tuple[slice, int]]:
        return [
            (slice(x, x + k * n), k) for x, (k, n) in zip(self.offsets, self.shapes, strict=True)
        ]

    def split_vectors(self, vectors: Array) -> list[Array]:
        """Return a view for each factor, of shape (its effects, levels * columns of vectors)."""
        return [vectors[indices].reshape(count, -1) for indices, count in self._factor_slices]

    def split_batch(self, vectors: Array) -> list[Array]:
        """Return a view for each factor, of shape (batch, effects, levels), of a batch of rows.

        A single vector is a batch of one. Elements after the effects are ignored.
        """
        rows = vectors.reshape(-1, vectors.shape[-1])
        return [rows[:, x].reshape(len(rows), count, -1) for x, count in self._factor_slices]

    def multiply_levels(self, matrices: Sequence[Array], vectors: Array) -> Array:
        """Multiply the effects of each level in ``vectors`` by its factor's matrix."""
        product = np.empty(vectors.shape)
        for matrix, (indices, count) in zip(matrices, self._factor_slices, strict=True):
            source, target = (
                vectors[indices].reshape(count, -1),
                product[indices].reshape(count, -1),
            )
            multiply_small_matrix(matrix, source, target)
        return product

    def sum_outer_products(self, left: Array, right: Array) -> list[Array]:
        """For each factor, sum ``left_j @ right_j.T`` over its levels ``j``."""
        pairs = zip(self.split_vectors(left), self.split_vectors(right), strict=True)
        # For so few rows, dot products are faster than a matrix product.
        return [np.vecdot(a[:, None], b) if a.shape[1] > 1_000 else a.dot(b.T) for a, b in pairs]

    def transform_values(self, values: Array, roots: Sequence[Array]) -> Array:
        """Compute the block values of ``R A R``, where ``R`` repeats the symmetric ``roots``."""
        result = np.empty(len(values))
        for left, right, (left_size, right_size, _), indices, *_ in self.blocks:
            size = left_size * right_size
            kronecker = (roots[left][:, None, :, None] * roots[right][:, None]).reshape(size, size)
            multiply_small_matrix(
                kronecker, values[indices].reshape(size, -1), result[indices].reshape(size, -1)
            )
        return result

    def differentiate_transform(
        self, values: Array, multipliers: Array, roots: Sequence[Array]
    ) -> list[Array]:
        """Differentiate ``trace(multipliers @ R' A R)`` in all entries of each root."""
        gradients = [np.zeros(root.shape) for root in roots]
        for left, right, (left_size, right_size, _), indices, *_ in self.blocks:
            size = left_size * right_size
            moments = (
                values[indices].reshape(size, -1).dot(multipliers[indices].reshape(size, -1).T)
            )
            # The axes are now those of the left root, and then those of the right root.
            moments = 2 * moments.reshape(left_size, right_size, left_size, -1).swapaxes(1, 2)
            moments = moments.reshape(left_size**2, -1)
            gradients[left] += moments.dot(roots[right].ravel()).reshape(left_size, -1)
            if left != right:
                gradients[right] += roots[left].ravel().dot(moments).reshape(right_size, -1)
        return gradients

    def to_sparse(self, values: Array) -> Array:
        """Convert block values to those of ``sparse``."""
        return values.take(self.sparse_sources)

    def to_blocks(self, sparse_values: Array) -> Array:
        """Convert the values of ``sparse`` to block values."""
        return sparse_values.take(self.block_sources)

    def factorize(
        self, values: Array, roots: Sequence[Array], ridge: float = 1.0
    ) -> SparseCholesky | None:
        """Factorize ``R A R + ridge * I``. Return None if it is not positive definite."""
        sparse_values = self.to_sparse(self.transform_values(values, roots))
        sparse_values[self.sparse.starts[:-1]] += ridge
        return SparseCholesky.from_values(self.sparse, sparse_values)
