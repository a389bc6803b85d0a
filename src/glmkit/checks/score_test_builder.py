"""The columns and residuals of each score test of the mean and the variance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array
from glmkit.checks.metrics import compute_weighted_quantiles
from glmkit.checks.model_structure import (
    find_numeric_variables,
    has_single_row_parameter,
    is_rate_model,
    is_single_trial,
)
from glmkit.checks.moments import (
    ColumnFunction,
    FittedBlock,
    MomentResiduals,
    ResidualFunction,
    ScoreTestKey,
    ScoreTestSpec,
    build_block_evaluator,
    compute_score_residuals,
)
from glmkit.checks.posterior_models import ModelAtDraw
from glmkit.design.builder import DesignBuilder
from glmkit.families.records import ObservedRows
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.statistics import compute_pearson_statistic
from glmkit.formula.encoded_terms import Term, Variable
from glmkit.formula.evaluation import evaluate_numeric_columns
from glmkit.inference.leverage import EXACT_FIT_TOLERANCE, HatMatrix
from glmkit.jets import Value, compute_directional_derivative, get_partials, seed_jets
from glmkit.model.block import ModelBlock

# Knots and bin edges need not be exact, so they are computed from about this many rows.
_SAMPLE_ROW_COUNT = 10_000
# A term with more columns has no test of its own.
_MAX_TERM_WIDTH = 12
# The test of unequal variance clips its standardized columns at this value, to limit leverage.
_MAX_STANDARDIZED_VALUE = 2.5
# Above this mean leverage, as with fixed effects, the expected zeros are corrected for bias.
_MAX_UNCORRECTED_LEVERAGE = 0.05
# A draw from a small sample's posterior can make one discrete outcome very improbable. Under the
# model-based variance alone, that row would decide a test of the mean.
_EMPIRICAL_WEIGHT_AT_DRAW = 0.25


class ColumnGroup(NamedTuple):
    """The columns of one test."""

    compute: ColumnFunction
    column_count: int


@dataclass(frozen=True, eq=False)
class ScoreTestBuilder:
    """A builder of a model's `ScoreTestSpec` records, from a sample of its rows.

    The functions in a spec are sent to cluster workers, so they must not capture ``self``. With
    ``has_random_offsets``, the offsets of ``model`` contain a draw of a mixed model's effects.
    """

    model: FittedModel
    has_random_offsets: bool = False

    @cached_property
    def informative_count(self) -> float:
        """The number of observations, minus those that are fitted exactly under separation."""
        model, evaluate_block = self.model, build_block_evaluator(self.model)
        if not len(model.solution.recession_directions):
            return model.row_counts.observation_count
        return float(
            model.likelihood.rows.sum(
                lambda block: _compute_informative_frequencies(evaluate_block(block)).sum()
            )
        )

    @property
    def informative_df(self) -> float:
        """The residual degrees of freedom, without separated rows and their parameters."""
        model = self.model
        separated_count = model.row_counts.observation_count - self.informative_count
        infinite_count = len(model.solution.recession_directions)
        return max(model.df_residual - separated_count + infinite_count, 1.0)

    @property
    def explained_chi_squared(self) -> float:
        """The approximate chi-squared statistic of all slopes of the first linear predictor."""
        information = self._mean_information / self.model.dispersion
        observation_count = self.model.row_counts.observation_count
        return float(information * observation_count * self._predictor_moments[1] ** 2)

    @cached_property
    def squared_residual_variance(self) -> float:
        """The variance of a squared Pearson residual, divided by the square of its mean."""
        squares = self._evaluate_on_sample(lambda rows: rows.squared_pearson) / self._mean_square
        frequencies = self._sample_frequencies
        return float(np.square(squares - 1) @ frequencies / frequencies.sum())

    # Tests of the mean

    def build_mean_spec(
        self, part_index: int, extra_groups: Mapping[ScoreTestKey, ColumnGroup]
    ) -> ScoreTestSpec | None:
        """Build a part's "curvature" tests and, for the first part, "link" and "lack of fit".

        ``extra_groups`` are further columns that the part may omit.
        """
        model, part_names = self.model, self.model.family.part_names
        predictor_indices = [
            index
            for index, predictor in enumerate(model.family.predictors)
            if predictor.part_index == part_index
        ]
        groups = {}
        if part_index == 0 and self._predictor_moments[1]:
            # The linear predictor of one category among several does not summarize the fit.
            if len(predictor_indices) == 1:
                groups[ScoreTestKey("link")] = self._build_squared_predictor()
            groups[ScoreTestKey("lack of fit")] = self._build_bin_indicators()
        for variable in find_numeric_variables(model, part_index):
            term = variable.label + (f" ({part_names[part_index]})" if len(part_names) > 1 else "")
            key = ScoreTestKey("curvature", term=term, variable=variable, part_index=part_index)
            groups[key] = self._build_linear_spline(variable)
        is_variance_known = (
            is_single_trial(model) and not model.specification.weight_columns.weights
        )
        empirical_weight = None if is_variance_known else 0.0
        if isinstance(model, ModelAtDraw) and not model.family.has_pearson_dispersion:
            empirical_weight = _EMPIRICAL_WEIGHT_AT_DRAW
        compute_scores = self._build_score_function(predictor_indices)
        return _build_spec(groups | dict(extra_groups), compute_scores, empirical_weight)

    def build_unequal_slopes_spec(self) -> ScoreTestSpec | None:
        """Build the tests of whether a term's slope differs between the thresholds."""
        threshold_indices = self.model.family.threshold_indices
        if len(threshold_indices) < 2:
            return None
        groups = self._build_term_columns("unequal slopes", np.inf)
        return _build_spec(groups, self._build_score_function(threshold_indices[1:]), None)

    def _build_score_function(self, indices: Sequence[int]) -> ResidualFunction:
        dispersion = self.model.dispersion
        return lambda rows: compute_score_residuals(rows, indices, dispersion)

    def _build_squared_predictor(self) -> ColumnGroup:
        """Build the column of Pregibon's (1980) test of the link."""
        (mean, deviation), get_predictor = self._predictor_moments, self._linear_predictor
        return ColumnGroup(lambda rows: np.square((get_predictor(rows) - mean) / deviation), 1)

    def _build_bin_indicators(self) -> ColumnGroup:
        """Build indicators of Hosmer and Lemeshow's groups, for Tsiatis's (1980) score test."""
        effective_count = self.model.row_counts.observation_count
        if is_single_trial(self.model) or is_rate_model(self.model):
            effective_count = min(effective_count, 6 * effective_count * self._mean_information)
        bin_count = int(np.clip(effective_count // 15, 3, 10))
        get_predictor = self._linear_predictor
        values = self._evaluate_on_sample(get_predictor)
        edges = np.unique(self._compute_quantiles(values, np.arange(1, bin_count) / bin_count))
        # Rows with equal predictors can differ by rounding error, and must share a bin.
        edges = edges[:, None] + 1e-9 * self._predictor_moments[1]
        return ColumnGroup(
            lambda rows: (get_predictor(rows) > edges).astype(np.float64), len(edges)
        )

    def _build_linear_spline(self, variable: Variable) -> ColumnGroup:
        """Build a linear spline, in which extreme values have less leverage than in a cubic."""

        def evaluate_variable(rows: FittedBlock) -> Array:
            values: Array = evaluate_numeric_columns(variable, rows.block.frame.columns)[0]
            return values

        sample = self._evaluate_on_sample(evaluate_variable)
        interior = sample[(sample > sample.min()) & (sample < sample.max())]
        if not len(interior):
            return ColumnGroup(evaluate_variable, 0)
        probabilities = [0.5] if self.model.row_counts.observation_count < 50 else [0.3, 0.7]
        quantiles = self._compute_quantiles(sample, probabilities)
        knots = np.unique(np.clip(quantiles, interior.min(), interior.max()))[:, None]
        return ColumnGroup(lambda rows: np.abs(evaluate_variable(rows) - knots), len(knots))

    def _build_term_columns(self, check: str, bound: float) -> dict[ScoreTestKey, ColumnGroup]:
        """Build each term's standardized columns, clipped at plus and minus ``bound``."""

        def build_group(term: Term) -> ColumnGroup:
            builder = DesignBuilder((term,), uses_codes=False)
            return self._standardize_columns(
                lambda rows: builder.build(rows.block.frame.columns, len(rows)).to_array().T, bound
            )

        return {
            ScoreTestKey(check, term=term.label): build_group(term)
            for term in self.model.specification.parts[0].terms
            if term.variables and len(term.names) <= _MAX_TERM_WIDTH
        }

    def _standardize_columns(self, compute: ColumnFunction, bound: float) -> ColumnGroup:
        """Standardize columns, clip them at plus and minus ``bound``, and center them again."""
        sample = np.atleast_2d(self._evaluate_on_sample(compute))
        fractions = self._sample_frequencies / self._sample_frequencies.sum()
        mean = (sample @ fractions)[:, None]
        deviation = np.sqrt(np.square(sample - mean) @ fractions)[:, None]
        deviation[deviation <= 1e-10 * np.abs(mean)] = np.inf
        shift = np.clip((sample - mean) / deviation, -bound, bound) @ fractions[:, None]
        return ColumnGroup(
            lambda rows: np.clip((compute(rows) - mean) / deviation, -bound, bound) - shift,
            len(sample),
        )

    # Tests of the variance

    def build_unequal_variance_spec(self) -> ScoreTestSpec | None:
        """Build Koenker's (1981) tests along the fitted mean, each term and the weights.

        The key of the test along the fitted mean has no term.
        """
        model, family = self.model, self.model.family
        check, bound = "unequal variance", _MAX_STANDARDIZED_VALUE
        groups = self._build_term_columns(check, bound)
        if self._predictor_moments[1]:
            get_predictor = self._linear_predictor
            extremes = self._compute_quantiles(self._evaluate_on_sample(get_predictor), [0, 1])
            first_mean, last_mean = family.link.mean(extremes)
            sign = -1.0 if last_mean < first_mean else 1.0
            along_mean = self._standardize_columns(lambda rows: sign * get_predictor(rows), bound)
            # With one slope, the test along its term is the test along the mean.
            term_groups = groups if len(model.solution.point) > 2 else {}
            groups = {ScoreTestKey(check): along_mean} | term_groups
        if model.specification.weight_columns.weights and not family.is_trial_based:
            key = ScoreTestKey(check, term="the weights", is_precision_weights=True)
            groups[key] = self._standardize_columns(
                lambda rows: np.log(rows.block.observed.precision), bound
            )
        mean_square, square_variance = self._mean_square, self.squared_residual_variance
        # Under the model-based variance alone, one row can decide the test, especially if the
        # outcome is skewed.
        empirical_weight = 0.6 if np.isfinite(family.support.low) else 0.15
        return _build_spec(
            groups,
            lambda rows: _compute_variance_residuals(rows, mean_square, square_variance),
            empirical_weight,
        )

    def build_dispersion_spec(self) -> ScoreTestSpec:
        """Build Dean and Lawless's (1989) test, in Farrington's (1996) form for any variance."""
        mean_leverage = self._mean_leverage
        return ScoreTestSpec(
            compute_columns=_compute_dispersion_weights,
            compute_residuals=lambda rows: _compute_dispersion_residuals(rows, mean_leverage),
            column_ranges={ScoreTestKey("dispersion"): range(1)},
            empirical_weight=None,
        )

    def build_zeros_spec(self) -> ScoreTestSpec:
        """Build the test of the observed minus the expected number of zeros."""
        family, hat_matrix = self.model.family, None
        if has_single_row_parameter(family) and self._mean_leverage > _MAX_UNCORRECTED_LEVERAGE:
            hat_matrix = HatMatrix.from_model(self.model)
        return ScoreTestSpec(
            compute_columns=lambda rows: np.ones((1, len(rows))),
            compute_residuals=lambda rows: _compute_zero_residuals(rows, hat_matrix),
            column_ranges={ScoreTestKey("zeros"): range(1)},
            empirical_weight=1.0 if family.scalars else None,
        )

    @property
    def _mean_leverage(self) -> float:
        return 1 - self.informative_df / max(self.informative_count, 1.0)

    @property
    def _mean_square(self) -> float:
        return compute_pearson_statistic(self.model) / self.informative_count

    # Statistics of the sample

    @cached_property
    def _sample(self) -> list[FittedBlock]:
        stride = self.model.row_counts.used_count // _SAMPLE_ROW_COUNT
        evaluate_block = build_block_evaluator(self.model)

        def sample_block(block: ModelBlock) -> FittedBlock:
            if stride < 2:
                return evaluate_block(block)
            # Sampled at random, since the order of rows is often periodic.
            generator = np.random.default_rng(int(block.frame.row_indices[0]))
            indices = generator.integers(len(block), size=1 + len(block) // stride)
            return evaluate_block(block.take(indices))

        return list(self.model.likelihood.rows.map(sample_block))

    def _evaluate_on_sample(self, compute: ColumnFunction) -> Array:
        return np.concatenate([compute(rows) for rows in self._sample], axis=-1)

    @cached_property
    def _sample_frequencies(self) -> Array:
        return self._evaluate_on_sample(_compute_informative_frequencies)

    @cached_property
    def _sample_information(self) -> Array:
        """Each sampled row's information about the first linear predictor."""
        return self._evaluate_on_sample(
            lambda rows: np.abs(rows.weight_by_frequency(rows.get_information(0, 0)))
        )

    @property
    def _mean_information(self) -> float:
        return float(self._sample_information.sum() / self._sample_frequencies.sum())

    def _compute_quantiles(self, values: Array, probabilities: Sequence[float] | Array) -> Array:
        """Compute quantiles that discount uninformative rows, where a test would be invalid."""
        max_weights = self._mean_information * self._sample_frequencies
        weights = np.minimum(self._sample_information, max_weights)
        return compute_weighted_quantiles(values, weights, probabilities)

    @property
    def _linear_predictor(self) -> ColumnFunction:
        """The first linear predictor, without offsets that can depend on the outcome."""
        if self.has_random_offsets:
            coefficients = self.model.solution.point[
                self.model.likelihood.parameter_layout.slices[0]
            ]
            return lambda rows: rows.block.designs[0].matvec(coefficients)
        if is_rate_model(self.model):
            return lambda rows: rows.parameters[0] - rows.block.offsets[0]
        return lambda rows: rows.parameters[0]

    @cached_property
    def _predictor_moments(self) -> tuple[float, float]:
        """The first linear predictor's mean and standard deviation, weighted by information."""
        values, weights = self._evaluate_on_sample(self._linear_predictor), self._sample_information
        mean = values @ weights / weights.sum()
        deviation = np.sqrt(np.square(values - mean) @ weights / weights.sum())
        return float(mean), float(deviation) if deviation > 1e-10 * abs(mean) else 0.0


def _build_spec(
    groups: dict[ScoreTestKey, ColumnGroup],
    compute_residuals: ResidualFunction,
    empirical_weight: float | None,
) -> ScoreTestSpec | None:
    """Stack the columns of ``groups`` into one spec. Return None if there are no columns."""
    groups = {key: group for key, group in groups.items() if group.column_count}
    if not groups:
        return None
    bounds = list(accumulate((group.column_count for group in groups.values()), initial=0))
    ranges = [range(start, stop) for start, stop in pairwise(bounds)]

    def compute_columns(rows: FittedBlock) -> Array:
        columns = np.empty((bounds[-1], len(rows)))
        for indices, group in zip(ranges, groups.values(), strict=True):
            columns[indices.start : indices.stop] = group.compute(rows)
        return columns

    return ScoreTestSpec(
        compute_columns=compute_columns,
        compute_residuals=compute_residuals,
        column_ranges=dict(zip(groups, ranges, strict=True)),
        empirical_weight=empirical_weight,
    )


def _compute_informative_frequencies(rows: FittedBlock) -> Array:
    return rows.weight_by_frequency(rows.informative_indicator)


def _divide_or_zero(numerator: Value, denominator: Value) -> Value:
    """Divide, with a result of zero for a separated row, whose variance is zero."""
    return np.where(denominator > 1e-150, numerator / denominator, 0.0)


def _compute_variance_residuals(
    rows: FittedBlock, mean_square: float, square_variance: float
) -> MomentResiduals:
    """Compute the squared Pearson residuals over ``mean_square``, minus 1."""
    variance = rows.family.variance(seed_jets(rows.parameters, 1))
    log_derivatives = {
        index: _divide_or_zero(derivative, variance.value)
        for index, derivative in get_partials(variance).items()
    }
    return MomentResiduals(
        values=[(rows.squared_pearson / mean_square - 1) * rows.informative_indicator],
        negative_derivatives=[log_derivatives or {0: 0.0}],
        covariances={(0, 0): square_variance * rows.informative_indicator},
    )


def _compute_dispersion_weights(rows: FittedBlock) -> Array:
    # Without these weights, a count of 2 at a mean near zero would dominate all the other rows.
    variance = rows.family.variance(rows.parameters) * rows.block.observed.precision
    weights: Array = (variance / (1 + variance))[None]
    return weights


def _compute_dispersion_residuals(rows: FittedBlock, mean_leverage: float) -> MomentResiduals:
    """Compute ``r ** 2 - (1 - mean_leverage) - V'(mean) / V(mean) * (y - mean)``.

    ``r`` is the Pearson residual, and ``V`` the variance function. The leverage term matters with
    fixed effects. The last term removes the correlation with ``y`` that skewness causes.
    """
    family, observed = rows.family, rows.block.observed
    is_exponential = has_single_row_parameter(family)
    jets = seed_jets(rows.parameters, 2 if is_exponential else 1)
    mean, variance = family.mean(jets), family.variance(jets)
    derivative = _divide_or_zero(variance.first[0], np.abs(mean.first[0])) * np.sign(mean.first[0])
    log_derivative = _divide_or_zero(derivative, variance.value)
    values = rows.squared_pearson - (1 - mean_leverage) - log_derivative * (observed.y - mean.value)
    if not is_exponential:
        derivatives = {
            index: _divide_or_zero(variance.first.get(index, 0.0), variance.value)
            - log_derivative * mean.first.get(index, 0.0)
            for index in range(len(jets))
        }
        return MomentResiduals(
            values=[values], negative_derivatives=[derivatives], covariances=None
        )
    direction = {0: 1.0}
    derivative_jet = compute_directional_derivative(variance, direction)
    derivative_jet = derivative_jet / compute_directional_derivative(mean, direction)
    second_derivative = np.where(
        variance.value > 1e-100, get_partials(derivative_jet).get(0, 0.0) / mean.first[0], 0.0
    )
    return MomentResiduals(
        values=[values],
        negative_derivatives=[{0: 0.0}],
        covariances={(0, 0): np.maximum(2 + second_derivative / observed.precision, 0)},
    )


def compute_zero_probability(rows: FittedBlock) -> Array:
    zeros = ObservedRows(np.zeros(len(rows)), trials=rows.block.observed.trials)
    probability: Array = np.exp(rows.family.log_density(zeros, rows.parameters, 1.0))
    return probability


def _compute_zero_residuals(rows: FittedBlock, hat_matrix: HatMatrix | None) -> MomentResiduals:
    """Compute the indicator of a zero minus its probability, corrected by ``hat_matrix``."""
    probability, observed = compute_zero_probability(rows), rows.block.observed
    family = rows.family.bind_rows(observed)
    scores = family.compute_derivatives(np.zeros(len(rows)), rows.parameters, 1).first
    expected = probability
    if hat_matrix is not None:
        # The fitted probability is biased upwards. Given a Poisson group's total, the probability
        # of a zero is (1 - leverage) ** total, and the total is mean / leverage.
        leverage = hat_matrix(rows.block).compute_hat_values()
        leverage = np.clip(leverage, EXACT_FIT_TOLERANCE, 1 - EXACT_FIT_TOLERANCE)
        expected = probability ** (-np.log1p(-leverage) / leverage)
    return MomentResiduals(
        values=[(observed.y == 0) - expected],
        negative_derivatives=[
            {index: probability * observed.precision * score for index, score in scores.items()}
        ],
        covariances={(0, 0): probability * (1 - probability)},
    )
