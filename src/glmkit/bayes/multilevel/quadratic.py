"""A quadratic approximation of the log-likelihood, with the rows' weights held fixed.

A vector of *coefficients* has the effects of all levels in the working columns, followed by a point
of the single-level posterior: the working parameters, and any log(sigma).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from glmkit.array_types import Array
from glmkit.linalg.sparse_cholesky import SparsePattern
from glmkit.mixed.modes import RowModel
from glmkit.mixed.problem import MixedProblem
from glmkit.mixed.rows import MixedBlock
from glmkit.model.parameter_layout import HessianSums, apply_weights


@dataclass(frozen=True, eq=False, kw_only=True)
class QuadraticKernel:
    """The family's kernel as ``value + scores @ d - d @ A @ d / 2``, at ``origin + d``.

    It does not depend on sigma. In a normal linear model it is exact.

    Attributes
    ----------
    information, sparse_information
        The part of ``A`` between the effects, as block values and on the sparse ``pattern``.
    border
        The rows of ``A`` for the other coefficients.
    """

    origin: Array
    value: float
    scores: Array
    pattern: SparsePattern
    information: Array
    sparse_information: Array
    border: Array

    @classmethod
    def from_draws(cls, problem: MixedProblem, coefficients: Array) -> QuadraticKernel:
        """Average the kernel's derivatives over the rows of ``coefficients``, in one pass.

        Over draws from a posterior, that fits its mean and variance better than its mode does.
        """
        pattern, likelihood = problem.pattern, problem.likelihood
        size, count = pattern.size, problem.fixed_count
        models = [RowModel.from_problem(problem, x[size:], x[:size]) for x in coefficients]
        shapes = [(size,), (pattern.value_count,), *problem.cross_product_shapes]
        (value, gradient, sums), (effect_scores, information, *products) = problem.rows.accumulate(
            shapes, partial(_add_block, models)
        )
        scores = np.zeros(coefficients.shape[1])
        scores[:size], scores[size : size + count] = effect_scores, gradient
        border = np.zeros((len(scores) - size, len(scores)))
        border[:count, :size] = problem.assemble_cross_products(products).T
        matrix = likelihood.parameter_layout.assemble_dense(likelihood.structures, sums)
        border[:count, size : size + count] = matrix
        return cls(
            origin=coefficients.mean(0),
            value=value,
            scores=scores,
            pattern=pattern.sparse,
            information=information,
            sparse_information=pattern.to_sparse(information),
            border=border,
        )

    def multiply(self, deviations: Array) -> Array:
        """Multiply each row of ``deviations`` by ``A``."""
        size = self.pattern.size
        effects, products = deviations[:, :size], deviations[:, size:] @ self.border
        products[:, :size] += self.pattern.multiply(self.sparse_information, effects.T).T
        products[:, size:] += effects @ self.border[:, :size].T
        return products


def _add_block(
    models: Sequence[RowModel],
    block: MixedBlock,
    scores: Array,
    information: Array,
    *cross_products: Array,
) -> tuple[float, Array, HessianSums]:
    """Add the effects' sums, and return the kernel with its sums in the other parameters."""
    design, layout, designs = models[0].design, models[0].layout, block.rows.designs
    total, first, second = 0.0, dict[int, Array](), dict[tuple[int, int], Array]()
    row_weights = block.apply_weights(1 / len(models))
    for model in models:
        derivatives = model.differentiate_kernel(block, 2)
        assert derivatives is not None
        total += derivatives.total / len(models)
        for index, values in derivatives.jet.first.items():
            first[index] = first.get(index, 0.0) + apply_weights(values, row_weights, len(block))
        for pair, values in (derivatives.jet.second or {}).items():
            second[pair] = second.get(pair, 0.0) - apply_weights(values, row_weights, len(block))
    second |= _clip_eigenvalues(second, len(layout.part_indices), len(block))
    design.add_rmatvec(block, first, scores)
    design.add_cross_product(block, second, information)
    design.add_parameter_products(block, layout, second, cross_products)
    gradient = layout.compute_gradient(designs, first, None)
    return total, gradient, layout.compute_cross_products(designs, second, None)


def _clip_eigenvalues(
    weights: dict[tuple[int, int], Array], predictor_count: int, row_count: int
) -> dict[tuple[int, int], Array]:
    """Make each row's matrix of ``weights`` between the linear predictors semidefinite."""
    pairs = [pair for pair in weights if pair[1] < predictor_count]
    if all(j == k for j, k in pairs):
        return {pair: np.maximum(weights[pair], 0.0) for pair in pairs}
    matrices = np.zeros((row_count, predictor_count, predictor_count))
    for j, k in pairs:
        matrices[:, k, j] = weights[j, k]
    values, vectors = np.linalg.eigh(matrices)
    matrices = (vectors * np.maximum(values, 0.0)[:, None]) @ vectors.mT
    entries = np.ascontiguousarray(matrices.transpose(1, 2, 0))
    return {(j, k): entries[j, k] for k in range(predictor_count) for j in range(k + 1)}
