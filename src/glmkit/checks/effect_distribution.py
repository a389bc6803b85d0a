"""Checks of the distribution of a mixed model's effects, on one draw given the outcomes.

Under a true model, the drawn effects are an independent normal sample however small the groups are.
The tests therefore need no correction for shrinkage, which only reduces their power.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from glmkit.array_types import Array, IntArray
from glmkit.checks.check_result import OK, PROBLEM, CheckResult, assign_verdict, attribute_to_cause
from glmkit.checks.effect_draws import EffectDraw
from glmkit.checks.group_recommendations import format_without_levels
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.errors import format_list
from glmkit.formula.grouping import GroupingFactor

# The effects of a factor with fewer levels are not tested.
MIN_LEVEL_COUNT = 8
# A departure from normality is negligible above this squared correlation in the Q-Q plot.
MIN_NORMAL_CORRELATION = 0.99
# An outlier is negligible if it contributes a smaller fraction of the effects' variance.
MIN_VARIANCE_FRACTION = 0.02

# Royston's approximation of the p-value holds up to this sample size.
_MAX_SAMPLE_SIZE = 5000
_MAX_OUTLIER_COUNT = 6


@dataclass(frozen=True, eq=False, kw_only=True)
class _EffectSample:
    """The drawn ``values`` of one effect in every level of ``grouping``."""

    term: str
    grouping: GroupingFactor
    values: Array


def _compute_normal_correlation(values: Array) -> float:
    """Compute Shapiro and Francia's W': the squared correlation with Blom's normal scores."""
    scores = special.ndtri((np.arange(len(values)) + 0.625) / (len(values) + 0.25))
    return float(np.corrcoef(np.sort(values), scores)[0, 1] ** 2)


def compute_normality_p_value(values: Array) -> float:
    """Compute the p-value of Shapiro and Francia's test, by Royston's (1993) approximation."""
    sample = values[:: -(-len(values) // _MAX_SAMPLE_SIZE)]
    log_size = np.log(len(sample))
    mean = -1.2725 + 1.0521 * (np.log(log_size) - log_size)
    deviation = 1.0308 - 0.26758 * (np.log(log_size) + 2 / log_size)
    return float(special.ndtr((mean - np.log1p(-_compute_normal_correlation(sample))) / deviation))


def _studentize_extremes(values: Array) -> tuple[IntArray, Array, Array]:
    """Return the indices of the most extreme values, their t statistics and their p-values.

    Each value is compared with the mean and the variance of the others (Grubbs, 1950). The p-values
    have Bonferroni's adjustment for all the values.
    """
    count, deviations = len(values), values - values.mean()
    indices = np.argsort(-np.abs(deviations))[:_MAX_OUTLIER_COUNT]
    squares = np.square(deviations[indices]) * count / (count - 1)
    statistics = np.sqrt(squares * (count - 2) / (deviations @ deviations - squares))
    return indices, statistics, 2 * count * special.stdtr(count - 2, -statistics)


@dataclass(frozen=True, eq=False)
class EffectDistributionChecker:
    """The tests of normality and of outlying groups, for each effect that has a variance."""

    draw: EffectDraw
    recommendations: RecommendationBuilder

    @cached_property
    def _samples(self) -> list[_EffectSample]:
        factors = self.draw.model.get_conditional_effects().structure.factors
        return [
            _EffectSample(
                term=f"{effect.name} by {factor.grouping.label}",
                grouping=factor.grouping,
                values=values,
            )
            for factor, coefficients in zip(factors, self.draw.coefficients, strict=True)
            for effect, values in zip(factor.effects, coefficients, strict=True)
            if len(values) >= MIN_LEVEL_COUNT and values.any()
        ]

    @property
    def test_count(self) -> int:
        return 2 * bool(self._samples)

    @property
    def min_p_value(self) -> float:
        """The smaller p-value of the two checks."""
        # At a significance level of 0, no check builds a remedy.
        p_values = (result.p_value for result in self.check_effects(0.0))
        return min((p_value for p_value in p_values if p_value is not None), default=1.0)

    def check_effects(self, significance_level: float) -> Iterator[CheckResult]:
        """Run both checks. Outliers are the cause if the other effects are normal."""
        if not self._samples:
            return
        normality = self._check_normality(significance_level)
        outliers, other_values = self._check_outliers(significance_level)
        if normality.verdict == outliers.verdict == PROBLEM and normality.term == outliers.term:
            is_testable = len(other_values) >= MIN_LEVEL_COUNT
            if is_testable and compute_normality_p_value(other_values) < significance_level:
                outliers = replace(attribute_to_cause(outliers, normality), remedy=None)
            else:
                normality = attribute_to_cause(normality, outliers)
        yield from (normality, outliers)

    def _check_normality(self, significance_level: float) -> CheckResult:
        p_values = {sample: compute_normality_p_value(sample.values) for sample in self._samples}
        sample = min(p_values, key=p_values.__getitem__)
        correlation = _compute_normal_correlation(sample.values)
        passed = CheckResult(
            "effect distribution",
            OK,
            "The random effects are consistent with a normal distribution.",
            measure="Shapiro-Francia W",
            statistic=correlation,
            p_value=min(p_values[sample] * len(p_values), 1.0),
            term=sample.term,
        )
        is_large = correlation < MIN_NORMAL_CORRELATION
        result = assign_verdict(passed, significance_level, is_large=is_large)
        if result.verdict != PROBLEM:
            return result
        text = (
            f"The effects of {sample.term} are not normal. The coefficients are usually "
            "insensitive to that, but the predictions for groups, population averages and the "
            "intervals of variances are not. An omitted predictor that is constant within the "
            "groups is a common cause."
        )
        return replace(result, text=text)

    def _check_outliers(self, significance_level: float) -> tuple[CheckResult, Array]:
        """Return the result, and the values of its effect without the outliers."""
        tests = {sample: _studentize_extremes(sample.values) for sample in self._samples}
        sample = min(tests, key=lambda sample: tests[sample][2][0])
        indices, statistics, p_values = tests[sample]
        p_values = np.minimum(p_values * len(tests), 1.0)
        passed = CheckResult(
            "outlying groups",
            OK,
            "No group's effect is an outlier.",
            measure="largest |t|",
            statistic=float(statistics[0]),
            p_value=float(p_values[0]),
            term=sample.term,
        )
        is_large = np.square(statistics) > MIN_VARIANCE_FRACTION * len(sample.values)
        result = assign_verdict(passed, significance_level, is_large=bool(is_large[0]))
        levels = indices[is_large & (p_values < significance_level)]
        if result.verdict == PROBLEM:
            labels = sample.grouping.format_levels()
            text = (
                f"The effect of {sample.term} is an outlier in {'level' + 's' * (len(levels) > 1)} "
                f"{format_list(labels[level] for level in levels)}, which inflates its variance. "
                "Check the data there for errors, or add a predictor that explains the difference."
            )
            remedy = format_without_levels(self.recommendations, sample.grouping, levels)
            result = replace(result, text=text, remedy=remedy)
        return result, np.delete(sample.values, levels)
