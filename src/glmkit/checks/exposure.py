"""Checks of a rate model's exposure, including person-time that ends at the event.

When follow-up ends at the event, the Poisson likelihood is valid but the count is not Poisson
given the exposure. Only residuals that are counting-process martingales keep a mean of zero, so
no test may use the exposure as a covariate, or compare the counts with a Poisson distribution.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from glmkit.array_types import Array
from glmkit.checks.check_result import NEGLIGIBLE, NEGLIGIBLE_TEXT, NOTE, OK, PROBLEM, CheckResult
from glmkit.checks.effect_projection import EffectProjector
from glmkit.checks.model_structure import is_rate_model
from glmkit.checks.moments import (
    FittedBlock,
    MomentResiduals,
    ScoreTestKey,
    ScoreTestSpec,
    build_block_evaluator,
    compute_score_residuals,
)
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.checks.score_tests import ScoreTestResult, run_score_tests
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.uncertainty import TotalVariance
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.specification import ModelSpecification

# A smaller difference between the exposure's exponent and 1 is negligible.
MIN_EXPONENT_DIFFERENCE = 0.1
# A smaller standard deviation of the log hazard over follow-up is negligible.
MIN_LOG_HAZARD_DEVIATION = 0.15
# The z statistics below which events are taken to shorten the exposure: for a 0/1 outcome even if
# the hazard test rejects, and for aggregated counts.
BINARY_Z_THRESHOLD = -3.0
AGGREGATED_Z_THRESHOLD = -1.5
# With a smaller adjusted p-value, follow-up that ends at the event cannot explain the exponent.
MIN_FOLLOW_UP_P_VALUE = 0.001


class ExposureTotals(NamedTuple):
    """Sums over the rows, each counted with its frequency."""

    exposure: float
    event_count: float
    nonzero_row_count: float
    # Squared residuals and fitted variances, both divided by 1 + variance.
    squared_residuals: float
    variances: float


@dataclass(frozen=True, eq=False)
class ExposureChecker:
    """The tests of a model's exposure. There are none unless `is_rate_model` is true."""

    model: FittedModel
    design_variance: TotalVariance | None
    effects: EffectProjector | None = None

    @property
    def is_binary(self) -> bool:
        """Whether each row has at most one event, as a person or an episode does."""
        return self.model.family.outcome.maximum <= 1

    @property
    def test_count(self) -> int:
        return int("exposure" in self._tests)

    @property
    def min_p_value(self) -> float:
        """The p-value of the test that `check_exposure` reports."""
        if self.ends_at_event and self.is_binary:
            return self._tests["hazard"].p_value if "hazard" in self._tests else 1.0
        return self._adjusted_test.p_value if self.test_count else 1.0

    @cached_property
    def ends_at_event(self) -> bool:
        """Whether rows with events have less exposure than they would if it were fixed."""
        if (test := self._tests.get("exposure")) is None:
            return False
        if not self.is_binary:
            is_plausible = self._adjusted_test.p_value > MIN_FOLLOW_UP_P_VALUE
            return test.z < AGGREGATED_Z_THRESHOLD and is_plausible
        hazard = self._tests.get("hazard")
        return test.z < max(
            BINARY_Z_THRESHOLD, -abs(hazard.z if hazard else AGGREGATED_Z_THRESHOLD)
        )

    @property
    def dispersion_ratio(self) -> float:
        """A substitute for Pearson's ratio, which one early event makes arbitrarily large."""
        if self.is_binary:
            return 1.0
        df_correction = self.model.row_counts.observation_count / self.model.df_residual
        return self._totals.squared_residuals / self._totals.variances * df_correction

    def check_exposure(
        self, significance_level: float, recommendations: RecommendationBuilder
    ) -> Iterator[CheckResult]:
        """Check the hazard if follow-up ends at the event, and otherwise the exponent."""
        if self.ends_at_event and self.is_binary:
            if "hazard" in self._tests:
                yield self._check_hazard(significance_level)
        elif "exposure" in self._tests:
            yield self._check_exponent(significance_level, recommendations)

    def _check_hazard(self, significance_level: float) -> CheckResult:
        """Check for a trend in the event rate within each row's follow-up."""
        test = self._tests["hazard"]
        text = "The event rate is about constant within each row's follow-up."
        result = CheckResult(
            "constant hazard",
            OK,
            text,
            measure="score, 1 df",
            statistic=test.statistic,
            p_value=test.p_value,
        )
        if not test.p_value < significance_level:
            return result
        if np.sqrt(test.model_statistic / self._totals.event_count) < MIN_LOG_HAZARD_DEVIATION:
            return replace(result, verdict=NEGLIGIBLE, text=NEGLIGIBLE_TEXT)
        text = (
            f"The event rate {'increases' if test.score > 0 else 'decreases'} during follow-up, "
            "but the model assumes a constant rate. Split each row into shorter intervals of "
            "follow-up, and add the interval as a factor. "
        )
        if test.score > 0:
            text += (
                "If follow-up continues after the event, the risk is not proportional to the "
                'exposure: use the binomial family with link="cloglog" instead.'
            )
        else:
            text += "An omitted risk factor has the same effect."
        return replace(result, verdict=PROBLEM, text=text)

    def _check_exponent(
        self, significance_level: float, recommendations: RecommendationBuilder
    ) -> CheckResult:
        """Check that the coefficient of the log exposure is 1, as the offset assumes."""
        test, adjusted = self._tests["exposure"], self._adjusted_test
        # One scoring step from an exponent of 1.
        difference = (
            test.model_statistic * self.model.dispersion / test.score if test.score else 0.0
        )
        text = "The count is about proportional to the exposure."
        result = CheckResult(
            "exposure",
            OK,
            text,
            measure="exponent",
            statistic=1 + difference,
            p_value=adjusted.p_value,
        )
        if not test.p_value < significance_level:
            return result
        if abs(difference) < MIN_EXPONENT_DIFFERENCE:
            return replace(result, verdict=NEGLIGIBLE, text=NEGLIGIBLE_TEXT)
        text = (
            f"The count is proportional to the exposure to the power {1 + difference:.2g}, but the "
            "model fixes that exponent at 1."
        )
        if adjusted.p_value < significance_level:
            remedy = recommendations.format_free_offset()
            return replace(result, verdict=PROBLEM, text=text, remedy=remedy)
        text += (
            " That is expected if follow-up ends at the event. If it does not, add the logarithm "
            "of the exposure as a term."
        )
        return replace(result, verdict=NOTE, text=text)

    @cached_property
    def _adjusted_test(self) -> ScoreTestResult:
        """The exponent's test against every mean that follow-up ending at the event can give.

        That mean is about -1 for each row with an event if all follow-up ends in one, and tends
        to 0 as events become rare among the persons of a row.
        """
        test = self._tests["exposure"]
        if test.score >= 0 or self.is_binary:
            return test
        remaining_fraction = max(1 + self._totals.nonzero_row_count / test.score, 0.0)
        z = -abs(special.ndtri(test.p_value / 2)) if test.p_value > 1e-300 else test.z
        return replace(test, p_value=float(2 * special.ndtr(z * remaining_fraction)))

    @cached_property
    def _totals(self) -> ExposureTotals:
        evaluate_block = build_block_evaluator(self.model)
        specification = self.model.specification

        def sum_block(block: ModelBlock) -> Array:
            rows, y = evaluate_block(block), block.observed.y
            mean = rows.family.mean(rows.parameters)
            variance = rows.family.variance(rows.parameters) / block.observed.precision
            squares, variances = np.square(y - mean) / (1 + variance), variance / (1 + variance)
            columns = np.exp(_evaluate_offset(specification, rows)), y, y > 0, squares, variances
            return np.array([rows.weight_by_frequency(column).sum() for column in columns])

        return ExposureTotals(*self.model.likelihood.rows.sum(sum_block).tolist())

    @cached_property
    def _tests(self) -> dict[str, ScoreTestResult]:
        """Those of the tests "exposure" and "hazard" that apply."""
        model = self.model
        if not is_rate_model(model):
            return {}
        mean_exposure = self._totals.exposure / model.row_counts.observation_count
        dispersion, specification = model.dispersion, model.specification
        specs = [
            ScoreTestSpec(
                compute_columns=lambda rows: _evaluate_offset(specification, rows)[None],
                compute_residuals=lambda rows: compute_score_residuals(rows, [0], dispersion),
                column_ranges={ScoreTestKey("exposure"): range(1)},
                empirical_weight=None if self.is_binary else 1.0,
            )
        ]
        if self.is_binary and not (model.family.scalars or model.family.has_pearson_dispersion):
            specs.append(
                ScoreTestSpec(
                    compute_columns=lambda rows: np.ones((1, len(rows))),
                    compute_residuals=lambda rows: _compute_hazard_residuals(
                        rows, np.exp(_evaluate_offset(specification, rows)) / mean_exposure
                    ),
                    column_ranges={ScoreTestKey("hazard"): range(1)},
                    empirical_weight=None,
                )
            )
        tests = run_score_tests(model, specs, self.design_variance, self.effects)
        return {key.check: test for key, test in tests.items()}


def _evaluate_offset(specification: ModelSpecification, rows: FittedBlock) -> Array:
    """Evaluate the log exposure. The block's own offset can also contain random effects."""
    offset = specification.evaluate_offsets(rows.block.frame.columns)[0]
    return apply_weights(offset, None, len(rows))


def _compute_hazard_residuals(rows: FittedBlock, duration: Array) -> MomentResiduals:
    """Return the score for adding ``f(t) = 1 - exp(-t)`` to the log hazard.

    ``t`` is the time since the row's follow-up began and ends at ``duration``, both in units of the
    mean exposure. The score is ``f`` at the event, minus the integral of ``f`` times the hazard;
    its variance is that integral for ``f ** 2``. Since ``f`` is bounded, neither very short nor
    very long follow-up dominates the test.
    """
    observed = rows.block.observed
    expected_events = rows.family.mean(rows.parameters) * observed.precision
    mean_f = 1 - special.exprel(-duration)
    mean_squared_f = np.maximum(2 * mean_f - 1 + special.exprel(-2 * duration), 0.0)
    score = -np.expm1(-duration) * observed.y * observed.precision - expected_events * mean_f
    return MomentResiduals(
        values=[score],
        negative_derivatives=[{0: expected_events * mean_f}],
        covariances={(0, 0): expected_events * mean_squared_f},
    )
