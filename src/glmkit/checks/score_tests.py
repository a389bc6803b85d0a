"""Score tests of a fitted model, computed as sums over blocks and without a refit.

A test sums, over the rows, some columns times a residual whose mean is zero under the model. The
component that the estimated parameters absorb is projected out (Newey, 1985; Tauchen, 1985). The
projection is also valid away from the maximum, as at a posterior draw (Neyman's C(alpha), 1959).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.checks.effect_projection import EffectProjection, EffectProjector
from glmkit.checks.moments import FittedBlock, ScoreTestKey, ScoreTestSpec, build_block_evaluator
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.uncertainty import TotalVariance
from glmkit.inference.wald import compute_chi_squared_or_f_test
from glmkit.jets import Jet, Value
from glmkit.linalg.factorization import Factorization
from glmkit.linalg.rank import find_dependent_columns
from glmkit.linalg.symmetric import SymmetricMatrix, extract_submatrix
from glmkit.model.block import ModelBlock
from glmkit.model.likelihood import RowTerms, sum_row_terms
from glmkit.model.parameter_layout import ParameterLayout

# The totals of a spec's moments, their negated Jacobian, and their model-based covariance.
type _MomentSums = tuple[Array, Array, Array | None]

# A column is not tested if the model and earlier columns leave less than this fraction of it.
_COLLINEARITY_TOLERANCE = 1e-8
# Random effects can absorb nearly all of a testable column. Their subtraction leaves a rounding
# error that is proportional to the variance before it, which gets this weight in that test.
_EFFECT_ROUNDING_WEIGHT = 1e-4


@dataclass(frozen=True, kw_only=True)
class ScoreTestResult:
    """A chi-squared ``statistic`` on ``df`` degrees of freedom.

    Attributes
    ----------
    model_statistic
        The statistic under the model-based variance. It approximates the decrease in the scaled
        deviance from adding the columns.
    explained_statistic
        The variation that the fitted columns would explain, as a chi-squared statistic. It is
        ``model_statistic`` unless random effects absorb a part of the columns.
    score
        The total of the first moment condition, after the projection.
    robust
        The same test with an empirical weight of 1.
    """

    statistic: float
    df: int
    p_value: float
    model_statistic: float
    explained_statistic: float
    score: float
    robust: ScoreTestResult | None = None

    @property
    def z(self) -> float:
        """The signed square root of a statistic with one degree of freedom."""
        return float(np.sign(self.score) * np.sqrt(self.statistic))


type ScoreTestResults = dict[ScoreTestKey, ScoreTestResult]


def run_score_tests(
    model: FittedModel,
    specs: Sequence[ScoreTestSpec],
    design_variance: TotalVariance | None = None,
    effects: EffectProjector | None = None,
) -> ScoreTestResults:
    """Run the tests of all ``specs``, and return those that are testable.

    The rows are treated as independent unless ``design_variance`` is given. If ``model`` has drawn
    random effects in its offsets, ``effects`` adjusts the tests for them. That adds two passes to
    the usual one or two.
    """
    conditional = _sum_all_moments(model, specs)
    sums, effect_projection = conditional, None
    if effects is not None:
        effect_projection = effects.project_moments(specs)
        sums = conditional.subtract_effects(effect_projection, model.dispersion)
    projections = sums.compute_projections()
    is_empirical = [
        bool(design_variance) or spec.empirical_weight is not None or covariance is None
        for spec, (_, _, covariance) in zip(specs, sums.moments)
    ]
    empirical = _compute_empirical_covariances(
        model,
        dict(compress(zip(specs, projections), is_empirical)),
        design_variance,
        effects,
        None
        if effect_projection is None
        else list(compress(sums.iter_coefficients(effect_projection, projections), is_empirical)),
    )
    conditional_projections = projections if effects is None else conditional.compute_projections()
    results = {}
    for index, (spec, projection) in enumerate(zip(specs, projections)):
        totals = sums.moments[index][0]
        absorbed, model_based = sums.project_covariance(index, projection, model.dispersion)
        conditional_covariance = None
        if effects is not None:
            conditional_absorbed, conditional_covariance = conditional.project_covariance(
                index, conditional_projections[index], model.dispersion
            )
            absorbed = absorbed + _EFFECT_ROUNDING_WEIGHT * conditional_absorbed
        moments = _ProjectedMoments(
            totals=totals - projection @ sums.gradient,
            absorbed_variances=absorbed,
            covariances=[
                matrix for matrix in (model_based, empirical.get(spec)) if matrix is not None
            ],
            conditional_covariance=conditional_covariance,
            empirical_weight=1.0 if design_variance else spec.empirical_weight or 0.0,
        )
        column_count = max(columns.stop for columns in spec.column_ranges.values())
        indices = np.arange(len(totals)).reshape(-1, column_count)
        for key, columns in spec.column_ranges.items():
            if test := _test_moments(model, moments, indices[:, columns].ravel(), design_variance):
                results[key] = test
    return results


@dataclass(frozen=True, eq=False, kw_only=True)
class _ScoreSums:
    """Each spec's ``moments``, with the ``gradient`` and ``information`` of the parameters."""

    moments: list[_MomentSums]
    gradient: Array
    information: SymmetricMatrix

    @property
    def _moment_slices(self) -> list[slice]:
        """The position of each spec's moments, if they are concatenated."""
        bounds = accumulate((len(totals) for totals, _, _ in self.moments), initial=0)
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def compute_projections(self) -> list[Array]:
        """Compute the coefficients of each spec's regression on the parameters' scores."""
        solve = _build_solver(self.information)
        return [solve(jacobian) for _, jacobian, _ in self.moments]

    def project_covariance(
        self, spec_index: int, projection: Array, dispersion: float
    ) -> tuple[Array, Array | None]:
        """Return the variances that the parameters absorb, and any remaining covariance."""
        _, jacobian, covariance = self.moments[spec_index]
        absorbed = dispersion * (projection @ jacobian.T)
        return absorbed.diagonal(), None if covariance is None else covariance - absorbed

    def subtract_effects(self, effects: EffectProjection, dispersion: float) -> _ScoreSums:
        """Return the sums without the part that the random effects absorb."""
        scores, absorbed = slice(len(effects.totals) - len(self.gradient), None), effects.covariance
        moments = [
            (
                totals - effects.totals[rows],
                jacobian - absorbed[rows, scores],
                None if covariance is None else covariance - dispersion * absorbed[rows, rows],
            )
            for rows, (totals, jacobian, covariance) in zip(self._moment_slices, self.moments)
        ]
        return _ScoreSums(
            moments=moments,
            gradient=self.gradient - effects.totals[scores],
            information=np.asarray(self.information) - absorbed[scores, scores],
        )

    def iter_coefficients(
        self, effects: EffectProjection, projections: Sequence[Array]
    ) -> Iterator[Array]:
        """Yield each spec's coefficients of the effects' scores, given those of the parameters."""
        of_scores = effects.coefficients[:, len(effects.totals) - len(self.gradient) :]
        for columns, projection in zip(self._moment_slices, projections, strict=True):
            yield effects.coefficients[:, columns] - of_scores @ projection.T


def _sum_all_moments(model: FittedModel, specs: Sequence[ScoreTestSpec]) -> _ScoreSums:
    family, likelihood, layout = model.family, model.likelihood, model.likelihood.parameter_layout

    def compute_terms(block: ModelBlock, parameters: list[Value]) -> RowTerms:
        rows = FittedBlock(family, block, parameters)
        block_sums = [_sum_moments(spec, rows, layout) for spec in specs]
        jet = Jet(None, rows.scores, rows.information)
        return RowTerms(block_sums, jet, block.observed.frequency)

    sums = sum_row_terms(likelihood.rows, layout, model.solution.point, compute_terms)
    assert sums is not None
    moments, gradient, cross_products = sums
    information = layout.assemble_symmetric(likelihood.structures, cross_products)
    return _ScoreSums(moments=moments, gradient=gradient, information=information)


def _sum_moments(spec: ScoreTestSpec, rows: FittedBlock, layout: ParameterLayout) -> _MomentSums:
    """Sum a block's moment conditions, which are ordered by residual and then by column."""
    columns, residuals = spec.compute_columns(rows), spec.compute_residuals(rows)
    weight = rows.weight_by_frequency
    totals = np.concatenate([columns @ weight(values) for values in residuals.values])
    shape = len(residuals.values), len(columns)
    jacobian = np.zeros((*shape, layout.parameter_count))
    for index, derivatives in enumerate(residuals.negative_derivatives):
        products = {k: columns * weight(derivative) for k, derivative in derivatives.items()}
        jacobian[index] = layout.compute_gradient(rows.block.designs, products, None)
    if residuals.covariances is None:
        return totals, jacobian.reshape(len(totals), -1), None
    covariance = np.zeros((*shape, *shape))
    for (j, k), values in residuals.covariances.items():
        covariance[j, :, k] = covariance[k, :, j] = (columns * weight(values)) @ columns.T
    return totals, jacobian.reshape(len(totals), -1), covariance.reshape(len(totals), -1)


def _build_solver(information: SymmetricMatrix) -> Callable[[Array], Array]:
    """Build a function that multiplies row vectors by the inverse of ``information``.

    It omits the directions that have no information because of separation.
    """
    indices = np.flatnonzero(~find_dependent_columns(information, 1e-12, 1e-250)[0])
    factorization = Factorization.from_matrix(extract_submatrix(information, indices))

    def solve(vectors: Array) -> Array:
        solution = np.zeros_like(vectors)
        solution[:, indices] = (
            np.nan if factorization is None else factorization.solve(vectors[:, indices].T).T
        )
        return solution

    return solve


def _compute_empirical_covariances(
    model: FittedModel,
    projections: dict[ScoreTestSpec, Array],
    design_variance: TotalVariance | None,
    effects: EffectProjector | None,
    effect_coefficients: list[Array] | None,
) -> dict[ScoreTestSpec, Array]:
    """Estimate the covariance of each spec's projected totals from the rows or the design.

    With ``effects``, each spec has ``effect_coefficients`` of shape (effects, moments).
    """
    if not projections:
        return {}
    layout, evaluate_block = model.likelihood.parameter_layout, build_block_evaluator(model)
    specs, projection = list(projections), np.vstack(list(projections.values()))
    compute_effect_terms, prior_covariance = None, np.zeros(())
    if effects is not None and effect_coefficients:
        stacked = np.hstack(effect_coefficients)
        compute_effect_terms = effects.build_row_terms(
            stacked, includes_prior=bool(design_variance)
        )
        prior_covariance = model.dispersion**2 * (stacked.T @ stacked)

    def compute_row_moments(block: ModelBlock) -> Array:
        rows, products = evaluate_block(block), []
        for spec in specs:
            columns = spec.compute_columns(rows)
            products += [columns * values for values in spec.compute_residuals(rows).values]
        moments = np.vstack(products)
        coefficients = layout.compute_row_parameters(block.designs, None, projection)
        for index, coefficient in enumerate(coefficients):
            moments -= coefficient * rows.scores[index]
        return moments if compute_effect_terms is None else moments - compute_effect_terms(rows)

    def sum_outer_products(block: ModelBlock) -> Array:
        moments, frequency = compute_row_moments(block), block.observed.frequency
        return (moments if frequency is None else moments * frequency) @ moments.T

    if design_variance:
        covariance = design_variance.compute(compute_row_moments, len(projection))
    else:
        df_correction = model.row_counts.observation_count / np.float64(model.df_residual)
        covariance = (
            model.likelihood.rows.sum(sum_outer_products) * df_correction + prior_covariance
        )
    bounds = pairwise(accumulate(map(len, projections.values()), initial=0))
    return {
        spec: covariance[start:stop, start:stop]
        for spec, (start, stop) in zip(specs, bounds, strict=True)
    }


@dataclass(frozen=True, eq=False, kw_only=True)
class _ProjectedMoments:
    """A spec's totals after the projection, with their model-based and empirical covariances.

    ``covariances`` has those of the two that are available, in that order. In a mixed model,
    ``conditional_covariance`` is the model-based one for known effects.
    """

    totals: Array
    absorbed_variances: Array
    covariances: list[Array]
    conditional_covariance: Array | None
    empirical_weight: float

    def select_independent(self, indices: IntArray) -> IntArray:
        """Select the moments that are linearly independent; none if a covariance is not finite."""
        submatrix = np.ix_(indices, indices)
        if not all(np.isfinite(covariance[submatrix]).all() for covariance in self.covariances):
            return indices[:0]
        for covariance in self.covariances:
            min_variances = _COLLINEARITY_TOLERANCE * np.abs(self.absorbed_variances[indices])
            is_dependent = find_dependent_columns(
                covariance[np.ix_(indices, indices)], _COLLINEARITY_TOLERANCE, min_variances
            )[0]
            indices = indices[~is_dependent]
        return indices


def _test_moments(
    model: FittedModel,
    moments: _ProjectedMoments,
    indices: IntArray,
    design_variance: TotalVariance | None,
) -> ScoreTestResult | None:
    """Test the moments ``indices`` jointly. Return None if no degree of freedom remains."""
    indices = moments.select_independent(indices)
    rank, totals = len(indices), moments.totals[indices]
    design_df = design_variance.df if design_variance else np.inf
    if not 0 < rank < min(model.df_residual, design_df):
        return None
    statistics = [
        float(totals @ np.linalg.solve(covariance[np.ix_(indices, indices)], totals))
        for covariance in moments.covariances
    ]
    model_statistic, empirical_statistic = statistics[0], statistics[-1]
    explained_statistic = model_statistic
    if moments.conditional_covariance is not None:
        submatrix = np.ix_(indices, indices)
        step = np.linalg.solve(moments.covariances[0][submatrix], totals)
        explained_statistic = float(step @ moments.conditional_covariance[submatrix] @ step)

    def compute_result(weight: float) -> ScoreTestResult:
        statistic = model_statistic
        if empirical_statistic < model_statistic:
            statistic = 1 / ((1 - weight) / model_statistic + weight / empirical_statistic)
        scaled_statistic, denominator_df = statistic, design_df
        if model.family.has_pearson_dispersion and np.isinf(design_df):
            # The F test of a linear model, whose dispersion is estimated with the added columns.
            denominator_df = model.df_residual - rank
            scaled_statistic *= denominator_df / max(model.df_residual - statistic, 1e-12)
        elif design_variance and design_variance.is_uncentered:
            # Hotelling's F, from the statistic under an uncentered covariance.
            denominator_df = design_df + 1 - rank
            scaled_statistic *= denominator_df / max(design_df - statistic, 1e-12)
        return ScoreTestResult(
            statistic=statistic,
            df=rank,
            p_value=float(compute_chi_squared_or_f_test(scaled_statistic, rank, denominator_df)[1]),
            model_statistic=model_statistic,
            explained_statistic=explained_statistic,
            score=float(totals[0]),
        )

    return replace(compute_result(moments.empirical_weight), robust=compute_result(1.0))
