"""The checks of the outcome's variance: its dispersion, its zeros and whether it is constant."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from glmkit.checks.check_result import ALLOWED, NOTE, OK, PROBLEM, CheckResult, attribute_to_cause
from glmkit.checks.moments import ScoreTestKey, build_block_evaluator
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.checks.score_test_builder import compute_zero_probability
from glmkit.checks.score_test_suite import LARGE_DISPERSION_RATIO, ScoreTestSuite
from glmkit.families.advice import Misfit
from glmkit.model.block import ModelBlock

# The minimum effect sizes, below which a misfit is negligible at any p-value.
# A dispersion within this factor of 1 changes the standard errors by less than 5%.
MIN_DISPERSION_RATIO = 1.1
# The observed minus the expected zeros: as a fraction of all observations, and of the expected
# zeros or nonzeros, whichever are fewer.
MIN_ZERO_FRACTION = 0.005
MIN_RELATIVE_ZERO_DIFFERENCE = 0.05
# The coefficient of variation of the variance over the rows.
MIN_VARIANCE_VARIATION = 0.15


@dataclass(frozen=True, eq=False)
class VarianceChecker:
    """The verdicts and remedies of the tests of the variance in ``suite``."""

    suite: ScoreTestSuite
    recommendations: RecommendationBuilder

    def check_variance(self) -> Iterator[CheckResult]:
        """Check the dispersion, the zeros and unequal variance, which can cause one another."""
        dispersion, zeros = self.dispersion_result, self._check_zeros()
        unequal_variance = self._check_unequal_variance()
        if zeros and zeros.verdict == PROBLEM:
            if unequal_variance and unequal_variance.verdict == PROBLEM:
                unequal_variance = attribute_to_cause(unequal_variance, zeros)
            if dispersion and dispersion.verdict == PROBLEM:
                is_overdispersed = dispersion.check == Misfit.OVERDISPERSION
                if is_overdispersed == (zeros.check == Misfit.EXCESS_ZEROS):
                    zeros = attribute_to_cause(zeros, dispersion)
                else:
                    dispersion = attribute_to_cause(dispersion, zeros)
        return map(
            self._allow_for_robust_errors, filter(None, (dispersion, zeros, unequal_variance))
        )

    @cached_property
    def dispersion_result(self) -> CheckResult | None:
        """The check of Pearson's ratio, or None if the family has no test of the dispersion."""
        if (test := self.suite.get_test("dispersion")) is None:
            return None
        ratio, is_overdispersed = self.suite.pearson_dispersion, test.score > 0
        text = "The outcome's variance is consistent with the model."
        passed = CheckResult("dispersion", OK, text, measure="Pearson's ratio", statistic=ratio)
        is_large = (
            ratio > MIN_DISPERSION_RATIO if is_overdispersed else ratio < 1 / MIN_DISPERSION_RATIO
        )
        result = self.suite.assign_verdict(passed, test, is_large=is_large)
        if result.verdict == PROBLEM:
            text = f"The outcome's variance is {ratio:.3g} times the model's"
            if not self.suite.is_robust:
                text += f", so the standard errors are too {'small' if ratio > 1 else 'large'}"
            if is_overdispersed and (remedy := self.recommendations.format_frequency()):
                text += ". weights= divides the variance: if it counts rows, give it as frequency=."
                return replace(result, check="overdispersion", text=text, remedy=remedy)
            misfit = Misfit.OVERDISPERSION if is_overdispersed else Misfit.UNDERDISPERSION
            return self._report_distribution_misfit(replace(result, text=f"{text}."), misfit)
        if ratio > LARGE_DISPERSION_RATIO:
            text = (
                f"Pearson's ratio is {ratio:.3g}, but the test cannot establish overdispersion: "
                "the sample is too small, or only a few rows cause it."
            )
            return replace(result, verdict=NOTE, text=text)
        return result

    def _check_zeros(self) -> CheckResult | None:
        """Compare the observed and expected numbers of zeros, if the family has that test."""
        if (test := self.suite.get_test("zeros")) is None:
            return None
        evaluate_block = build_block_evaluator(self.suite.model)

        def count_zeros(block: ModelBlock) -> tuple[float, float]:
            rows = evaluate_block(block)
            return (
                rows.weight_by_frequency(block.observed.y == 0).sum(),
                rows.weight_by_frequency(compute_zero_probability(rows)).sum(),
            )

        observed, expected = self.suite.model.likelihood.rows.sum(count_zeros)
        observation_count = self.suite.model.row_counts.observation_count
        min_difference = max(
            MIN_ZERO_FRACTION * observation_count,
            MIN_RELATIVE_ZERO_DIFFERENCE * min(expected, observation_count - expected),
        )
        text = f"There are {observed:,.0f} zeros, and the model expects {expected:,.1f}."
        ratio = observed / np.float64(expected)
        passed = CheckResult("zeros", OK, text, measure="observed / expected", statistic=ratio)
        is_large = abs(observed - expected) > min_difference
        result = self.suite.assign_verdict(passed, test, is_large=is_large)
        if result.verdict != PROBLEM:
            return result
        misfit = Misfit.EXCESS_ZEROS if observed > expected else Misfit.FEW_ZEROS
        return self._report_distribution_misfit(result, misfit)

    def _report_distribution_misfit(self, problem: CheckResult, misfit: Misfit) -> CheckResult:
        """Name ``problem`` after ``misfit``, and add its remedy.

        Two misfits are only notes in a table of person-time, which has them under a true model.
        """
        problem = replace(problem, check=misfit.value)
        is_deficit = misfit in (Misfit.UNDERDISPERSION, Misfit.FEW_ZEROS)
        if is_deficit and self.suite.exposure_checker.ends_at_event:
            text = f"{problem.text} That is expected, and harmless, if follow-up ends at the event."
            return replace(problem, verdict=NOTE, text=text)
        remedy = self.recommendations.format_alternative_family(misfit)
        return replace(problem, remedy=remedy or self._robust_remedy)

    def _check_unequal_variance(self) -> CheckResult | None:
        """Check the squared Pearson residuals along the mean, each term and the weights."""
        suite, check = self.suite, "unequal variance"
        if not (tests := suite.tests_by_check.get(check)):
            return None
        key, test = next(iter(tests.items()))
        # A variance that depends on the mean depends on the terms too, and has the better remedy.
        along_mean = suite.get_test(check)
        if (
            along_mean
            and suite.is_significant(along_mean)
            and along_mean.model_statistic > test.model_statistic / 2
        ):
            key, test = ScoreTestKey(check), along_mean
        explained = test.model_statistic * suite.builder.squared_residual_variance
        variation = np.sqrt(explained / self.suite.model.row_counts.observation_count)
        passed = CheckResult(check, OK, "The variance of the Pearson residuals is about constant.")
        is_large = bool(variation > MIN_VARIANCE_VARIATION)
        result = self.suite.assign_verdict(passed, test, is_large=is_large)
        if result.verdict != PROBLEM:
            return result
        trend, remedy = f"depends on {key.term}", None
        if key.term is None:
            trend = f"{'increases' if test.score > 0 else 'decreases'} with the fitted mean"
            misfit = Misfit.STEEPER_VARIANCE if test.score > 0 else Misfit.FLATTER_VARIANCE
            remedy = self.recommendations.format_alternative_family(misfit)
        elif key.is_precision_weights:
            trend += ", as it does if they are sampling weights and not precisions"
            remedy = None if self.suite.is_robust else self.recommendations.format_survey("weights")
        consequence = "" if self.suite.is_robust else ", so the standard errors are biased"
        text = f"The variance of the Pearson residuals {trend}{consequence}."
        return replace(result, text=text, term=key.term, remedy=remedy or self._robust_remedy)

    @property
    def _robust_remedy(self) -> str | None:
        return None if self.suite.is_robust else self.recommendations.format_robust_errors()

    def _allow_for_robust_errors(self, result: CheckResult) -> CheckResult:
        """Downgrade a problem of the variance under robust errors, unless it biases the mean."""
        has_several_parts = len(self.suite.model.family.part_names) > 1
        if result.verdict != PROBLEM or not self.suite.is_robust or has_several_parts:
            return result
        text = f"{result.text} This fit's standard errors already allow for that."
        return replace(result, verdict=ALLOWED, text=text)
