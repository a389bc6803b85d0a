"""The projection of moment conditions on the scores of a mixed model's effects.

The score of the spherical effects is ``g = Z's - dispersion * u``, for the rows' scores ``s``. It
has mean zero given the outcomes. So a moment ``T`` at drawn effects keeps its mean of zero when
``a'g`` is subtracted, for any ``a`` that is computed from the outcomes alone. With the regression
coefficients at the modes, that removes the part of ``T`` which the effects absorb, and most of the
noise of the draw. In a normal linear model, a test of the mean becomes exactly that of generalized
least squares.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from glmkit.array_types import Array
from glmkit.checks.effect_design import IndexedSums, SphericalDesign, accumulate_sums, sum_by_index
from glmkit.checks.effect_draws import EffectDraw
from glmkit.checks.moments import FittedBlock, ScoreTestSpec, build_block_evaluator
from glmkit.execution.blocks import Blocks
from glmkit.fitting.fitted_model import FittedModel
from glmkit.linalg.sparse_cholesky import SparseCholesky
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import ParameterLayout, apply_weights

# A dense design has at most this many elements at a time.
_MAX_CHUNK_ELEMENTS = 2_000_000

# Each row's weighted information, for pairs j <= k of row parameters.
type PairwiseInformation = Mapping[tuple[int, int], Array]


def iter_row_slices(row_count: int, column_count: int) -> Iterator[slice]:
    """Divide rows into slices for which a dense array of ``column_count`` columns is small."""
    step = max(_MAX_CHUNK_ELEMENTS // max(column_count, 1), 1)
    return (slice(start, start + step) for start in range(0, row_count, step))


def split_fitted_rows(model: FittedModel) -> Blocks[ModelBlock]:
    """Return ``model.likelihood.rows`` in blocks whose dense designs are small."""
    width = len(model.solution.point)

    def split_block(block: ModelBlock) -> list[ModelBlock]:
        slices = list(iter_row_slices(len(block), width))
        return [block] if len(slices) == 1 else list(map(block.take, slices))

    return model.likelihood.rows.flat_map_lazily(split_block)


def factorize_precision(
    model: FittedModel, compute_information: Callable[[ModelBlock], PairwiseInformation]
) -> SparseCholesky:
    """Factorize ``I + Z'WZ / dispersion`` for an expected information ``W`` at the modes.

    The model's own precision has the observed information. It is returned if the two are equal,
    except for a posterior, whose precision is that of other parameters.
    """
    family, precision = model.family, model.get_conditional_effects().precision
    if family.is_information_observed and not (
        family.is_categorical or model.estimator.is_bayesian
    ):
        return precision
    design, pattern = SphericalDesign.from_model(model), precision.pattern

    def factorize(is_diagonal: bool) -> SparseCholesky | None:
        def sum_block(block: ModelBlock) -> IndexedSums:
            weights = compute_information(block)
            if is_diagonal:
                weights = {(j, k): np.fmax(w, 0.0) for (j, k), w in weights.items() if j == k}
            left, right, terms = design(block).list_cross_products(weights)
            return sum_by_index(pattern.locate_entries(left, right)[0], [terms], len(pattern.rows))

        rows = model.conditional_model.likelihood.rows
        values = accumulate_sums(rows, len(pattern.rows), sum_block)[:, 0] / model.dispersion
        values[pattern.starts[:-1]] += 1
        return SparseCholesky.from_values(pattern, values)

    # Away from a mode, an observed information can be indefinite. Its positive diagonal is not.
    return factorize(False) or factorize(True) or precision


def compute_score_derivatives(
    layout: ParameterLayout, block: ModelBlock, information: PairwiseInformation
) -> list[Array]:
    """Compute minus the derivatives of the parameters' scores in each linear predictor.

    Each result is that predictor's ``W X``, with shape (rows, parameters).
    """
    return [
        layout.compute_jacobian(
            block.designs,
            {j + k - index: w for (j, k), w in information.items() if index in (j, k)},
        )
        for index in range(len(layout.part_indices))
    ]


def _weight_information(rows: FittedBlock) -> PairwiseInformation:
    return {pair: rows.weight_by_frequency(values) for pair, values in rows.information.items()}


def _compute_derivatives(
    specs: Sequence[ScoreTestSpec], layout: ParameterLayout, rows: FittedBlock
) -> list[Array]:
    """Extend `compute_score_derivatives` by the moments of ``specs``, which come first."""
    chunks: list[list[Array]] = [[] for _ in layout.part_indices]
    for spec in specs:
        columns = spec.compute_columns(rows)
        for derivatives in spec.compute_residuals(rows).negative_derivatives:
            for index, chunk in enumerate(chunks):
                chunk.append((columns * rows.weight_by_frequency(derivatives.get(index, 0.0))).T)
    scores = compute_score_derivatives(layout, rows.block, _weight_information(rows))
    return [np.hstack([*chunk, last]) for chunk, last in zip(chunks, scores, strict=True)]


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectProjection:
    """The part of some moments, followed by the parameters' scores, that the effects absorb.

    Attributes
    ----------
    coefficients
        The vectors ``a``, with shape (effects, moments).
    totals
        ``a'g``, which is subtracted from the moments' totals.
    covariance
        The decrease of the moments' covariance, divided by the dispersion.
    """

    coefficients: Array
    totals: Array
    covariance: Array


@dataclass(frozen=True, eq=False)
class EffectProjector:
    """The operations that adjust the score tests of ``draw.conditional_model`` for the effects."""

    draw: EffectDraw

    @cached_property
    def design(self) -> SphericalDesign:
        return SphericalDesign.from_model(self.draw.model)

    @cached_property
    def _precision(self) -> SparseCholesky:
        evaluate_block = build_block_evaluator(self.draw.model.conditional_model)
        return factorize_precision(
            self.draw.model, lambda block: _weight_information(evaluate_block(block))
        )

    def project_moments(self, specs: Sequence[ScoreTestSpec]) -> EffectProjection:
        """Project the moments of ``specs``, in one pass at the modes and one at the draw."""
        at_modes, at_draw = self.draw.model.conditional_model, self.draw.conditional_model
        design, values, dispersion = self.design, self.draw.values, at_draw.dispersion
        layout, evaluate_block = at_draw.likelihood.parameter_layout, build_block_evaluator(at_draw)

        def sum_derivatives(block: ModelBlock) -> IndexedSums:
            return design(block).rmatmul(_compute_derivatives(specs, layout, evaluate_block(block)))

        coefficients = self._precision.solve(
            accumulate_sums(split_fitted_rows(at_modes), len(values), sum_derivatives)
        )
        coefficients /= dispersion

        def sum_products(block: ModelBlock) -> tuple[Array, Array]:
            rows, fitted = evaluate_block(block), design(block).matmul(coefficients)
            totals, products = np.zeros(coefficients.shape[1]), 0.0 * np.eye(coefficients.shape[1])
            for j, derivatives in enumerate(_compute_derivatives(specs, layout, rows)):
                for k, columns in enumerate(fitted):
                    weights = rows.weight_by_frequency(rows.get_information(j, k))
                    derivatives -= 0.5 * weights[:, None] * columns
                totals += rows.weight_by_frequency(rows.scores[j]) @ fitted[j]
                products += fitted[j].T @ derivatives
            return totals, products

        totals, products = split_fitted_rows(at_draw).sum(sum_products)
        return EffectProjection(
            coefficients=coefficients,
            totals=totals - dispersion * (values @ coefficients),
            covariance=products + products.T - dispersion * (coefficients.T @ coefficients),
        )

    def build_row_terms(
        self, coefficients: Array, *, includes_prior: bool
    ) -> Callable[[FittedBlock], Array]:
        """Build a function that computes each row's term of ``a'g``, as (moments, rows).

        With ``includes_prior``, the observations of a level share its ``dispersion * u`` equally,
        so that the total of a cluster is complete.
        """
        design, model, size = self.design, self.draw.conditional_model, len(coefficients)

        def count_observations(block: ModelBlock) -> IndexedSums:
            indices = design(block).indices
            counts = apply_weights(1.0, block.observed.frequency, len(block))
            return sum_by_index(indices.ravel(), [np.tile(counts, len(indices))], size)

        prior_terms = None
        if includes_prior:
            counts = accumulate_sums(model.rows, size, count_observations)
            prior_terms = coefficients * (model.dispersion * self.draw.values[:, None] / counts)

        def compute_terms(rows: FittedBlock) -> Array:
            effects, terms = design(rows.block), np.zeros((coefficients.shape[1], len(rows)))
            for index, fitted in enumerate(effects.matmul(coefficients)):
                terms += fitted.T * rows.scores[index]
            if prior_terms is not None:
                terms -= prior_terms[effects.indices].sum(0).T
            return terms

        return compute_terms
