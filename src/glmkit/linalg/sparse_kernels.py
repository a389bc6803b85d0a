"""Compiled loops over the lower triangle of a sparse symmetric matrix.

``starts`` and ``rows`` are those of a `SparsePattern`, and ``count`` is the number of its sparse
columns. ``tail`` is the dense matrix of the other columns, of which only the entries ``[j, i]``
with ``j <= i`` are used. No kernel checks its indices. Numba inlines inner functions, so a call
with a constant width of 1 has no loop over the vectors.
"""

import math

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.execution.compilation import compile_on_first_call

# With unsigned indices, Numba omits its test for negative ones.
_index = np.uint64


@compile_on_first_call
def eliminate_columns(
    starts: IntArray, rows: IntArray, count: int, values: Array, tail: Array
) -> None:
    """Replace the sparse columns by their Cholesky factor, and add the complement to ``tail``.

    A pivot that is not positive becomes NaN, as do the entries that depend on it.
    """
    for j in range(count):
        start, stop = starts[j], starts[j + 1]
        values[start] = math.sqrt(values[start]) if values[start] > 0 else np.nan
        scale = 1 / values[start]
        for a in range(start + 1, stop):
            values[a] *= scale
        for a in range(start + 1, stop):
            column, multiplier = rows[a], values[a]
            if column >= count:
                target = tail[column - count]
                for b in range(a, stop):
                    target[_index(rows[_index(b)] - count)] -= multiplier * values[_index(b)]
                continue
            position, end = starts[column], starts[column + 1]
            if rows[end - 1] - column == end - 1 - position:
                # A column without gaps needs no search.
                for b in range(a, stop):
                    index = _index(position - column + rows[_index(b)])
                    values[index] -= multiplier * values[_index(b)]
                continue
            for b in range(a, stop):
                # A binary search, which usually ends at once.
                high = end - 1
                while rows[position] < rows[b]:
                    middle = (position + high + 1) // 2
                    if rows[middle] <= rows[b]:
                        position = middle
                    else:
                        high = middle - 1
                values[position] -= multiplier * values[b]
                position += 1
    for j in range(count, len(starts) - 1):
        for a in range(starts[j], starts[j + 1]):
            tail[j - count, rows[a] - count] += values[a]


@compile_on_first_call
def differentiate_factor(
    starts: IntArray,
    rows: IntArray,
    count: int,
    factor: Array,
    x: Array,
    y: Array,
    v: Array,
    w: Array,
    out: Array,
) -> None:
    """Differentiate ``log det L + x' L y + v' L w`` in the entries of a matrix with no tail.

    This runs `eliminate_columns` backward (Smith, Differentiation of the Cholesky algorithm, 1995).
    """
    for j in range(count - 1, -1, -1):
        start, stop = starts[j], starts[j + 1]
        for a in range(start + 1, stop):
            out[_index(a)] = x[_index(rows[_index(a)])] * y[j] + v[_index(rows[_index(a)])] * w[j]
        scale = 1 / factor[start]
        diagonal = scale + x[j] * y[j] + v[j] * w[j]
        for a in range(start + 1, stop):
            column, multiplier, total = rows[a], factor[a], 0.0
            position, end = starts[column], starts[column + 1]
            if rows[end - 1] - column == end - 1 - position:
                for b in range(a, stop):
                    entry = out[_index(position - column + rows[_index(b)])]
                    total += entry * factor[_index(b)]
                    out[_index(b)] -= entry * multiplier
            else:
                for b in range(a, stop):
                    while rows[position] < rows[b]:
                        position += 1
                    total += out[position] * factor[b]
                    out[b] -= out[position] * multiplier
            out[a] = (out[a] - total) * scale
            diagonal -= out[a] * multiplier
        out[start] = diagonal * scale / 2


@compile_on_first_call
def invert_on_pattern(
    starts: IntArray, rows: IntArray, count: int, factor: Array, tail: Array, out: Array
) -> None:
    """Compute the inverse's entries on the pattern into zeros, given the inverse of the tail.

    This is the recurrence of Takahashi, Fagan and Chin (1973).
    """
    for j in range(count, len(starts) - 1):
        for a in range(starts[j], starts[j + 1]):
            out[a] = tail[j - count, rows[a] - count]
    for j in range(count - 1, -1, -1):
        start, stop = starts[j], starts[j + 1]
        for a in range(start + 1, stop):
            column, multiplier = rows[a], factor[a]
            if column >= count:
                source = tail[column - count]
                total = source[column - count] * multiplier
                for b in range(a + 1, stop):
                    entry = source[_index(rows[_index(b)] - count)]
                    total += entry * factor[_index(b)]
                    out[_index(b)] += entry * multiplier
            else:
                position, end = starts[column], starts[column + 1]
                total = out[position] * multiplier
                for b in range(a + 1, stop):
                    position += 1
                    # A binary search, which usually ends at once.
                    high = end - 1
                    while rows[position] < rows[b]:
                        middle = (position + high + 1) // 2
                        if rows[middle] <= rows[b]:
                            position = middle
                        else:
                            high = middle - 1
                    total += out[position] * factor[b]
                    out[b] += out[position] * multiplier
            out[a] += total
        scale = 1 / factor[start]
        total = scale
        for a in range(start + 1, stop):
            out[a] *= -scale
            total -= out[a] * factor[a]
        out[start] = total * scale


@compile_on_first_call
def substitute_forward(
    starts: IntArray, rows: IntArray, count: int, factor: Array, vectors: Array
) -> None:
    """Apply the inverse of the sparse columns of ``L`` to the columns of ``vectors``, in place."""
    entries = vectors.reshape(-1)

    def sweep_columns(width: np.uint64) -> None:
        for j in range(count):
            source, scale = _index(j) * width, 1 / factor[starts[j]]
            for k in range(width):
                entries[source + k] *= scale
            for a in range(starts[j] + 1, starts[j + 1]):
                target, multiplier = _index(rows[a]) * width, factor[a]
                for k in range(width):
                    entries[target + k] -= multiplier * entries[source + k]

    sweep_columns(_index(1)) if vectors.shape[1] == 1 else sweep_columns(_index(vectors.shape[1]))


@compile_on_first_call
def substitute_backward(
    starts: IntArray, rows: IntArray, count: int, factor: Array, vectors: Array
) -> None:
    """Apply the transpose of `substitute_forward`."""
    entries = vectors.reshape(-1)

    def sweep_columns(width: np.uint64) -> None:
        for j in range(count - 1, -1, -1):
            target, scale = _index(j) * width, 1 / factor[starts[j]]
            for a in range(starts[j] + 1, starts[j + 1]):
                source, multiplier = _index(rows[a]) * width, factor[a]
                for k in range(width):
                    entries[target + k] -= multiplier * entries[source + k]
            for k in range(width):
                entries[target + k] *= scale

    sweep_columns(_index(1)) if vectors.shape[1] == 1 else sweep_columns(_index(vectors.shape[1]))


@compile_on_first_call
def add_product(
    starts: IntArray, rows: IntArray, values: Array, vectors: Array, out: Array
) -> None:
    """Add the product of the symmetric matrix and the columns of ``vectors`` to ``out``."""
    entries, sums = vectors.reshape(-1), out.reshape(-1)

    def sweep_columns(width: np.uint64) -> None:
        for j in range(len(starts) - 1):
            column, diagonal = _index(j) * width, values[starts[j]]
            for k in range(width):
                sums[column + k] += diagonal * entries[column + k]
            for a in range(starts[j] + 1, starts[j + 1]):
                row, value = _index(rows[a]) * width, values[a]
                for k in range(width):
                    sums[row + k] += value * entries[column + k]
                    sums[column + k] += value * entries[row + k]

    sweep_columns(_index(1)) if vectors.shape[1] == 1 else sweep_columns(_index(vectors.shape[1]))


@compile_on_first_call
def sum_inverse_forms(
    starts: IntArray,
    rows: IntArray,
    count: int,
    factor: Array,
    tail: Array,
    indices: IntArray,
    values: Array,
    out: Array,
) -> None:
    """Compute ``v' A^-1 v`` for each sparse row of ``indices`` and ``values``.

    ``tail`` is the inverse of the complement. The forward substitution visits only the entries that
    it makes nonzero, which ``pending`` lists for the sparse columns and ``reached`` for the tail.
    """
    size = len(starts) - 1
    work, is_listed = np.zeros(size), np.zeros(size, np.bool_)
    pending, reached = np.empty(size, np.int64), np.empty(size, np.int64)
    lengths = np.zeros(2, np.int64)

    def add_entry(index: int, value: float) -> None:
        work[index] += value
        if not is_listed[index]:
            is_listed[index] = True
            if index < count:
                pending[lengths[0]] = index
                lengths[0] += 1
            else:
                reached[lengths[1]] = index
                lengths[1] += 1

    for i in range(len(indices)):
        total = 0.0
        for k in range(indices.shape[1]):
            add_entry(indices[i, k], values[i, k])
        while lengths[0]:
            position = 0
            for k in range(lengths[0]):
                if pending[k] < pending[position]:
                    position = k
            j = pending[position]
            lengths[0] -= 1
            pending[position] = pending[lengths[0]]
            solution = work[j] / factor[starts[j]]
            total += solution * solution
            work[j], is_listed[j] = 0.0, False
            for a in range(starts[j] + 1, starts[j + 1]):
                add_entry(rows[a], -factor[a] * solution)
        for left in reached[: lengths[1]]:
            for right in reached[: lengths[1]]:
                if left <= right:
                    product = work[left] * work[right] * tail[left - count, right - count]
                    total += product if left == right else 2 * product
        for index in reached[: lengths[1]]:
            work[index], is_listed[index] = 0.0, False
        out[i], lengths[1] = total, 0
