"""The Cholesky factorization of a sparse matrix whose last columns are factorized densely."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import lapack

from glmkit.array_types import Array, IntArray, Mask
from glmkit.execution.threads import allow_blas_threads
from glmkit.linalg import sparse_kernels

# From this size, a dense factorization repays the cost of waking the BLAS threads.
_MIN_THREADED_SIZE = 400


@dataclass(frozen=True, eq=False, kw_only=True)
class SparsePattern:
    """The entries of a symmetric matrix's lower triangle, in compressed sparse columns.

    Every diagonal entry is present, and first in its column. Eliminating the first
    ``sparse_count`` columns must create no entry in those columns. The others are the *tail*.
    """

    starts: IntArray
    rows: IntArray
    sparse_count: int

    @classmethod
    def from_keys(cls, keys: IntArray, size: int, sparse_count: int) -> SparsePattern:
        """Build the pattern of the sorted distinct ``keys``, each ``column * size + row``."""
        starts = np.searchsorted(keys, size * np.arange(size + 1))
        return cls(starts=starts, rows=keys % size, sparse_count=sparse_count)

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def _keys(self) -> IntArray:
        return np.repeat(np.arange(self.size) * self.size, np.diff(self.starts)) + self.rows

    def locate_entries(self, left: IntArray, right: IntArray) -> tuple[IntArray, Mask]:
        """Return the positions of the entries ``[left, right]``, and which of them are present."""
        keys = np.minimum(left, right).astype(np.int64) * self.size + np.maximum(left, right)
        positions = np.searchsorted(self._keys, keys)
        return positions, self._keys[positions] == keys

    def multiply(self, values: Array, vectors: Array) -> Array:
        """Multiply the matrix of ``values`` by ``vectors``, of shape (size,) or (size, count)."""
        columns = np.ascontiguousarray(vectors).reshape(self.size, -1)
        product = np.zeros(columns.shape)
        sparse_kernels.add_product(self.starts, self.rows, values, columns, product)
        return product.reshape(vectors.shape)


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseCholesky:
    """``A = L L'``, for the matrix ``A`` that has ``values`` on a ``pattern``.

    ``factor`` has the sparse columns of ``L`` on the same pattern, and ``tail`` its dense ones.
    """

    pattern: SparsePattern
    values: Array
    factor: Array
    tail: Array
    log_determinant: float

    @classmethod
    def from_values(cls, pattern: SparsePattern, values: Array) -> SparseCholesky | None:
        """Factorize the matrix. Return None if it is not finite and positive definite."""
        count, factor = pattern.sparse_count, values.copy()
        tail = np.zeros((pattern.size - count,) * 2)
        sparse_kernels.eliminate_columns(pattern.starts, pattern.rows, count, factor, tail)
        log_pivots = float(np.log(factor[pattern.starts[:count]]).sum())
        if len(tail) and math.isfinite(log_pivots):
            with allow_blas_threads(len(tail) >= _MIN_THREADED_SIZE):
                tail, status = lapack.dpotrf(tail.T, lower=True, clean=False, overwrite_a=True)
            log_pivots += math.nan if status else float(np.log(tail.diagonal()).sum())
        if not math.isfinite(log_pivots):
            return None
        return cls(
            pattern=pattern, values=values, factor=factor, tail=tail, log_determinant=2 * log_pivots
        )

    @property
    def _arrays(self) -> tuple[IntArray, IntArray, int, Array]:
        return self.pattern.starts, self.pattern.rows, self.pattern.sparse_count, self.factor

    def compute_pivots(self) -> Array:
        """Return the diagonal of ``L``."""
        sparse_pivots = self.factor[self.pattern.starts[: self.pattern.sparse_count]]
        return np.concatenate([sparse_pivots, self.tail.diagonal()])

    def solve(self, right_side: Array) -> Array:
        """Compute ``A^-1 @ right_side``, for a shape of (size,) or (size, count)."""
        solution = np.array(right_side, order="C")
        columns, count = solution.reshape(len(solution), -1), self.pattern.sparse_count
        sparse_kernels.substitute_forward(*self._arrays, columns)
        if len(self.tail) and columns.size:
            columns[count:] = lapack.dpotrs(self.tail, columns[count:], lower=True)[0]
        sparse_kernels.substitute_backward(*self._arrays, columns)
        return solution

    def solve_upper(self, right_side: Array) -> Array:
        """Compute ``L'^-1 @ right_side``, which maps standard normal columns to ``N(0, A^-1)``."""
        solution = np.array(right_side, order="C")
        columns, count = solution.reshape(len(solution), -1), self.pattern.sparse_count
        if len(self.tail) and columns.size:
            columns[count:] = lapack.dtrtrs(self.tail, columns[count:], lower=True, trans=1)[0]
        sparse_kernels.substitute_backward(*self._arrays, columns)
        return solution

    def _invert_tail(self) -> Array:
        if not len(self.tail):
            return self.tail
        with allow_blas_threads(len(self.tail) >= _MIN_THREADED_SIZE):
            inverse: Array = lapack.dpotri(self.tail, lower=True)[0].T
        return inverse

    @cached_property
    def _tail_inverse(self) -> Array:
        return self._invert_tail()

    @cached_property
    def inverse_values(self) -> Array:
        """The entries of ``A^-1`` on the pattern."""
        inverse = np.zeros(len(self.values))
        # The dense inverse is not retained, because every evaluation of a fit computes one.
        sparse_kernels.invert_on_pattern(*self._arrays, self._invert_tail(), inverse)
        return inverse

    def compute_inverse_entries(self, left: IntArray, right: IntArray) -> Array:
        """Return the entries ``[left, right]`` of ``A^-1``, which must be on the pattern."""
        return self.inverse_values[self.pattern.locate_entries(left, right)[0]]

    def compute_quadratic_forms(self, indices: IntArray, values: Array) -> Array:
        """Compute ``v' A^-1 v`` for sparse vectors ``v``, on the pattern or not.

        Each column of ``indices`` and ``values``, of shape (entries, vectors), is one vector.
        """
        forms, is_complete = np.zeros(indices.shape[1]), np.ones(indices.shape[1], bool)
        for a, b in combinations_with_replacement(range(len(indices)), 2):
            positions, is_present = self.pattern.locate_entries(indices[a], indices[b])
            products = values[a] * values[b] * (1 + (a != b))
            forms += products * self.inverse_values[positions]
            is_complete &= is_present | (products == 0)
        if len(others := np.flatnonzero(~is_complete)):
            out = np.empty(len(others))
            sparse_kernels.sum_inverse_forms(
                *self._arrays,
                self._tail_inverse,
                np.ascontiguousarray(indices.T[others], np.int64),
                np.ascontiguousarray(values.T[others]),
                out,
            )
            forms[others] = out
        return forms
