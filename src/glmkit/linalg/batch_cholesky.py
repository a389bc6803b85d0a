"""The Cholesky factors of many matrices with one sparse pattern, and their derivatives."""

from dataclasses import dataclass

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.linalg import sparse_kernels
from glmkit.linalg.sparse_cholesky import SparsePattern

_NO_TAIL = np.empty((0, 0))


class RepeatedPattern:
    """A ``pattern`` without a tail, repeated along a diagonal so that one call serves a batch."""

    def __init__(self, pattern: SparsePattern) -> None:
        assert pattern.sparse_count == pattern.size
        self.pattern, self._arrays = pattern, (pattern.starts, pattern.rows)

    def get_arrays(self, batch_size: int) -> tuple[IntArray, IntArray, int]:
        """Return the starts, the rows and the column count of ``batch_size`` copies."""
        pattern, (starts, rows) = self.pattern, self._arrays
        if (count := batch_size * pattern.size) >= len(starts):
            copies = np.arange(batch_size)[:, None]
            rows = (pattern.rows + pattern.size * copies).ravel()
            starts = np.append(pattern.starts[:-1] + len(pattern.rows) * copies, len(rows))
            self._arrays = starts, rows
        return starts[: count + 1], rows, count


@dataclass(frozen=True, eq=False, slots=True)
class BatchCholesky:
    """``A = L L'`` for each row of ``factors``, which is NaN if ``A`` is not positive definite.

    Vectors have the shape (batch, size), and are contiguous.
    """

    pattern: SparsePattern
    factors: Array
    _arguments: tuple[IntArray, IntArray, int, Array]

    @classmethod
    def from_values(cls, pattern: RepeatedPattern, values: Array) -> BatchCholesky:
        """Factorize the matrices in place. ``values`` has the shape (batch, entries)."""
        arguments = *pattern.get_arrays(len(values)), values.reshape(-1)
        sparse_kernels.eliminate_columns(*arguments, _NO_TAIL)
        return cls(pattern.pattern, values, arguments)

    def compute_log_determinants(self) -> Array:
        """Return the logarithm of each determinant of ``L``."""
        return np.asarray(np.log(self.factors.take(self.pattern.starts[:-1], 1)).sum(1))

    def solve_lower(self, vectors: Array) -> Array:
        """Overwrite and return ``vectors`` with ``L^-1`` times them."""
        sparse_kernels.substitute_forward(*self._arguments, vectors.reshape(-1, 1))
        return vectors

    def solve_upper(self, vectors: Array) -> Array:
        """Overwrite and return ``vectors`` with ``L'^-1`` times them."""
        sparse_kernels.substitute_backward(*self._arguments, vectors.reshape(-1, 1))
        return vectors

    def differentiate(self, first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
        """Differentiate ``log det L + x' L y + v' L w`` in the entries of ``A``.

        ``first`` is (x, y) and ``second`` is (v, w). The result has the shape of ``factors``.
        """
        x, y, v, w = [vector.reshape(-1) for vector in (*first, *second)]
        gradients = np.empty(self.factors.shape)
        sparse_kernels.differentiate_factor(*self._arguments, x, y, v, w, gradients.reshape(-1))
        return gradients
