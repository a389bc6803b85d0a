"""The leverage of a mixed model's rows, at fixed variance parameters (lme4's ``hatvalues``).

The covariance of a row's parameters is the sum of two terms. The first is that of its effects given
the coefficients. The second is that of the coefficients, along the row of ``X - Z A``, where ``A``
has the coefficients of the penalized regression of ``X`` on ``Z``.
"""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import numpy as np

from glmkit.array_types import Array
from glmkit.checks.effect_design import BlockEffects, IndexedSums, SphericalDesign, accumulate_sums
from glmkit.checks.effect_projection import (
    compute_score_derivatives,
    factorize_precision,
    iter_row_slices,
    split_fitted_rows,
)
from glmkit.checks.posterior_models import ModelAtMean
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.leverage import BlockLeverage, RowInformation
from glmkit.linalg.sparse_cholesky import SparseCholesky
from glmkit.model.block import ModelBlock

# With its diagonal scaled to 1, a smaller eigenvalue of the information is zero, as by separation.
_EIGENVALUE_TOLERANCE = 1e-12


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedBlockLeverage(BlockLeverage):
    """A `BlockLeverage` with ``fixed_covariance``, the coefficients' term of ``covariance``."""

    fixed_covariance: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class _ResidualDesign:
    """The matrix ``X - Z A``, in which ``A`` is ``coefficients``."""

    row_information: RowInformation
    effect_design: SphericalDesign
    coefficients: Array

    def __call__(self, block: ModelBlock, effects: BlockEffects) -> dict[int, Array]:
        """Compute each row parameter's matrix, with shape (rows, parameters)."""
        layout, fitted = self.row_information.parameter_layout, effects.matmul(self.coefficients)
        return {
            index: layout.compute_jacobian(block.designs, {index: 1.0})
            - (fitted[index] if index < len(fitted) else 0.0)
            for index in self.row_information.row_parameter_indices
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedHatMatrix:
    """The counterpart of `HatMatrix`, for blocks of ``model.conditional_model.likelihood.rows``.

    ``inverse`` is the inverse of ``X' V^-1 X`` at unit dispersion, in the working basis.
    """

    row_information: RowInformation
    residual_design: _ResidualDesign
    precision: SparseCholesky
    dispersion: float
    inverse: Array

    @classmethod
    def from_model(cls, model: FittedModel) -> MixedHatMatrix:
        row_information = RowInformation.from_model(model.conditional_model)
        rows, design = split_fitted_rows(model.conditional_model), SphericalDesign.from_model(model)
        # A linear predictor can have random effects and no coefficient.
        indices = {x.predictor_index for factor in design.structure.factors for x in factor.effects}
        indices.update(row_information.row_parameter_indices)
        row_information = replace(row_information, row_parameter_indices=tuple(sorted(indices)))
        precision = factorize_precision(model, lambda block: row_information(block).information)

        def sum_derivatives(block: ModelBlock) -> IndexedSums:
            layout, weights = row_information.parameter_layout, row_information(block).information
            return design(block).rmatmul(compute_score_derivatives(layout, block, weights))

        sums = accumulate_sums(rows, precision.pattern.size, sum_derivatives)
        coefficients = precision.solve(sums) / model.dispersion
        residual_design = _ResidualDesign(
            row_information=row_information, effect_design=design, coefficients=coefficients
        )

        def sum_information(block: ModelBlock) -> Array:
            matrices = residual_design(block, design(block))
            total = np.zeros((coefficients.shape[1],) * 2)
            for (j, k), weights in row_information(block).information.items():
                product = (matrices[j].T * weights) @ matrices[k]
                total += product if j == k else product + product.T
            return total

        information = rows.sum(sum_information) + model.dispersion * (coefficients.T @ coefficients)
        if isinstance(model, ModelAtMean):
            information = model.add_prior_information(information)
        # Computed here, so that the threads do not each compute it.
        _ = precision.inverse_values
        return cls(
            row_information=row_information,
            residual_design=residual_design,
            precision=precision,
            dispersion=model.dispersion,
            inverse=invert_information(information),
        )

    def __call__(self, block: ModelBlock) -> MixedBlockLeverage:
        indices, derivatives = (
            self.row_information.row_parameter_indices,
            self.row_information(block),
        )
        effects = self.residual_design.effect_design(block)
        fixed, random = np.zeros((2, len(indices), len(indices), len(block)))
        pairs = list(combinations_with_replacement(enumerate(indices), 2))
        for rows in iter_row_slices(len(block), len(self.inverse)):
            chunk = BlockEffects(indices=effects.indices[:, rows], values=effects.values[..., rows])
            matrices = self.residual_design(block.take(rows), chunk)
            products = {index: matrix @ self.inverse for index, matrix in matrices.items()}
            for (a, j), (b, k) in pairs:
                fixed[a, b, rows] = np.einsum("ip,ip->i", products[j], matrices[k])
        for (a, j), (b, k) in pairs:
            fixed[b, a] = fixed[a, b]
            if k < len(effects.values):
                random[a, b] = random[b, a] = self._compute_effect_covariance(effects, j, k)
        return MixedBlockLeverage(
            parameters=derivatives.parameters,
            scores=derivatives.scores,
            row_parameter_indices=indices,
            information=derivatives.stack_information(indices, len(block)),
            covariance=fixed + random,
            fixed_covariance=fixed,
        )

    def _compute_effect_covariance(self, effects: BlockEffects, j: int, k: int) -> Array:
        """Compute each row's covariance of the predictors ``j`` and ``k``, at unit dispersion."""
        compute_forms, values = self.precision.compute_quadratic_forms, effects.values
        if j == k:
            return compute_forms(effects.indices, values[j]) / self.dispersion
        sums = compute_forms(effects.indices, values[j] + values[k])
        return (sums - compute_forms(effects.indices, values[j] - values[k])) / (
            4 * self.dispersion
        )

    def multiply_residual_design(self, block: ModelBlock, points: Array) -> dict[int, Array]:
        """Compute each row parameter's ``(X - Z A) @ points.T``, with shape (points, rows)."""
        matrices = self.residual_design(block, self.residual_design.effect_design(block))
        return {index: points @ matrix.T for index, matrix in matrices.items()}


def invert_information(information: Array) -> Array:
    """Compute a pseudoinverse that does not depend on the parameters' scales."""
    diagonal = information.diagonal()
    scales = 1 / np.sqrt(np.where(diagonal > 1e-200, diagonal, np.inf))
    scaling = np.outer(scales, scales)
    inverse = np.linalg.pinv(information * scaling, _EIGENVALUE_TOLERANCE, hermitian=True)
    return np.asarray(inverse * scaling)
