"""Compiled loops between rows and their levels. No kernel checks its indices."""

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.execution.compilation import compile_on_first_call

# With unsigned indices, Numba omits its test for negative ones.
_index = np.uint64


@compile_on_first_call
def scatter_products(indices: IntArray, left: Array, right: Array, out: Array) -> None:
    """Add ``left[k, i] * right[j, i]`` to ``out[k, j, indices[i]]``, for each ``k`` of a batch."""
    for k in range(len(left)):
        for j in range(len(right)):
            factors, values, sums = left[k], right[j], out[k, j]
            for i in range(len(indices)):
                sums[_index(indices[i])] += factors[i] * values[i]


@compile_on_first_call
def gather_products(indices: IntArray, table: Array, values: Array, out: Array) -> None:
    """Add the sum over ``j`` of ``table[k, j, indices[i]] * values[j, i]`` to ``out[k, i]``."""
    for k in range(len(table)):
        for j in range(len(values)):
            entries, factors, sums = table[k, j], values[j], out[k]
            for i in range(len(indices)):
                sums[i] += entries[_index(indices[i])] * factors[i]
