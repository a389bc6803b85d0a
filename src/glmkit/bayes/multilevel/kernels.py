"""Compiled products of the covariances' roots with values of all the levels, for a batch.

A row of ``runs`` is (target, source, length, left, right). It adds ``length`` consecutive sources,
times the entries ``left`` and ``right`` of the flattened roots, to as many consecutive targets.
``sources`` has a row for each point of the batch, or one for all. No kernel checks its indices.
"""

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.execution.compilation import compile_on_first_call

# With unsigned indices, Numba omits its test for negative ones.
_index = np.uint64


@compile_on_first_call
def add_runs(runs: IntArray, roots: Array, sources: Array, out: Array) -> None:
    """Add the products of ``runs`` to the rows of ``out``."""
    for point in range(len(out)):
        values, sums = sources[point % len(sources)], out[point]
        for r in range(len(runs)):
            target, source = _index(runs[r, 0]), _index(runs[r, 1])
            multiplier = roots[point, runs[r, 3]] * roots[point, runs[r, 4]]
            for i in range(_index(runs[r, 2])):
                sums[target + i] += multiplier * values[source + i]


@compile_on_first_call
def differentiate_runs(
    runs: IntArray, roots: Array, sources: Array, gradients: Array, out: Array
) -> None:
    """Add derivatives in ``roots`` to ``out``, from ``gradients`` in the result of `add_runs`."""
    for point in range(len(out)):
        values, weights = sources[point % len(sources)], gradients[point]
        for r in range(len(runs)):
            target, source, total = _index(runs[r, 0]), _index(runs[r, 1]), 0.0
            for i in range(_index(runs[r, 2])):
                total += weights[target + i] * values[source + i]
            out[point, runs[r, 3]] += total * roots[point, runs[r, 4]]
            out[point, runs[r, 4]] += total * roots[point, runs[r, 3]]
