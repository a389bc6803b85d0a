"""The score tests that apply to a model: their selection, variances and multiplicity adjustment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from glmkit.checks.check_result import CheckResult, assign_verdict
from glmkit.checks.effect_projection import EffectProjector
from glmkit.checks.exposure import ExposureChecker
from glmkit.checks.model_structure import is_single_trial
from glmkit.checks.moments import ScoreTestKey, ScoreTestSpec
from glmkit.checks.score_test_builder import ColumnGroup, ScoreTestBuilder
from glmkit.checks.score_tests import ScoreTestResult, ScoreTestResults, run_score_tests
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.statistics import compute_pearson_statistic
from glmkit.inference.uncertainty import TotalVariance
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights

# A dispersion ratio above this is never reported as ok, and can outrank a misfit of the mean.
LARGE_DISPERSION_RATIO = 1.5
# Tests of the mean use the empirical variance if a test of the variance has a smaller p-value
# than this, or if the dispersion ratio is larger than this.
_VARIANCE_SIGNIFICANCE_LEVEL = 0.02
_MAX_MODEL_BASED_RATIO = 1.25
# An omitted term is negligible if it explains less than this fraction of the explained variation,
# or of the residual variation if that is smaller.
_MIN_EXPLAINED_FRACTION = 0.01

_MEAN_TESTS = ("curvature", "link", "lack of fit")
_VARIANCE_TESTS = ("dispersion", "zeros", "unequal variance")


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreTestSuite:
    """The score tests of one model, with a family-wise error rate of ``1 - level``.

    Attributes
    ----------
    design_variance
        The variance of totals, if the rows are clustered or sampled.
    is_robust
        Whether the fit's standard errors are robust to a misspecified variance.
    is_pseudo_poisson
        Whether a count likelihood is valid although the outcome does not have its distribution.
    effects
        The adjustment for random effects, if ``model`` has a draw of them in its offsets.
    extra_columns
        Further tests of the first part's mean.
    other_test_count
        The number of checks outside this suite that share its error rate.
    """

    model: FittedModel
    exposure_checker: ExposureChecker
    level: float
    design_variance: TotalVariance | None
    is_robust: bool
    is_pseudo_poisson: bool
    effects: EffectProjector | None
    extra_columns: Mapping[ScoreTestKey, ColumnGroup]
    other_test_count: int

    @cached_property
    def builder(self) -> ScoreTestBuilder:
        return ScoreTestBuilder(self.model, has_random_offsets=self.effects is not None)

    @cached_property
    def pearson_dispersion(self) -> float:
        """Pearson's estimate of the dispersion, or 1 if the mean determines the variance."""
        if is_single_trial(self.model):
            return 1.0
        if self.exposure_checker.ends_at_event and not self.model.family.has_pearson_dispersion:
            return self.exposure_checker.dispersion_ratio
        return compute_pearson_statistic(self.model) / self.builder.informative_df

    @cached_property
    def tests_by_check(self) -> dict[str, ScoreTestResults]:
        """Each check's tests by increasing p-value, adjusted for their number."""
        tests_by_check: dict[str, ScoreTestResults] = {}
        for key, test in self._run_tests().items():
            tests_by_check.setdefault(key.check, {})[key] = test
        variance_tests = {
            check: _adjust_p_values(tests_by_check.pop(check), should_use_robust=False)
            for check in _VARIANCE_TESTS
            if check in tests_by_check
        }
        should_use_robust = (
            self.is_robust
            or self.pearson_dispersion > _MAX_MODEL_BASED_RATIO * self.model.dispersion
            or any(
                test.p_value < _VARIANCE_SIGNIFICANCE_LEVEL
                for tests in variance_tests.values()
                for test in tests.values()
            )
        )
        return variance_tests | {
            check: _adjust_p_values(tests, should_use_robust=should_use_robust)
            for check, tests in tests_by_check.items()
        }

    def get_test(self, check: str) -> ScoreTestResult | None:
        """Return the test of ``check`` that has no term, if it was run."""
        return self.tests_by_check.get(check, {}).get(ScoreTestKey(check))

    @property
    def mean_tests(self) -> list[ScoreTestResult]:
        """The tests of curvature, the link and lack of fit."""
        return [
            test for check in _MEAN_TESTS for test in self.tests_by_check.get(check, {}).values()
        ]

    @property
    def significance_level(self) -> float:
        """The significance level of each check (Šidák, 1967)."""
        check_count = len(self.tests_by_check) + self.other_test_count
        return float(1 - self.level ** (1 / max(check_count, 1)))

    def is_significant(self, test: ScoreTestResult) -> bool:
        return test.p_value < self.significance_level

    def assign_verdict(
        self, passed: CheckResult, test: ScoreTestResult, *, is_large: bool
    ) -> CheckResult:
        """Give ``passed`` the verdict of ``test``. The caller adds a problem's text and remedy."""
        result = replace(passed, p_value=test.p_value)
        if result.statistic is None:
            result = replace(result, measure=f"score, {test.df} df", statistic=test.statistic)
        return assign_verdict(result, self.significance_level, is_large=is_large)

    def has_large_effect(self, test: ScoreTestResult) -> bool:
        """Test whether the columns of a test of the mean explain enough variation to matter."""
        dispersion_ratio = max(self.pearson_dispersion / self.model.dispersion, 1.0)
        residual = self.model.row_counts.observation_count * dispersion_ratio
        explained = self.builder.explained_chi_squared + test.explained_statistic
        return test.explained_statistic > _MIN_EXPLAINED_FRACTION * min(residual, explained)

    def _run_tests(self) -> ScoreTestResults:
        """Run all tests. They use the design-based variance, with one exception.

        Overdispersion inflates the design-based variance of its own test, which then has almost
        no power. So the tests of the distribution treat the rows as independent wherever a false
        positive would be "allowed for", or the dispersion is large.
        """
        model, builder, family = self.model, self.builder, self.model.family
        mean_specs = [
            builder.build_mean_spec(index, {} if index else self.extra_columns)
            for index in range(len(family.part_names))
        ]
        mean_specs.append(builder.build_unequal_slopes_spec())
        distribution_specs, variance_spec = [], None
        if not (is_single_trial(model) or self.is_pseudo_poisson):
            distribution_specs = self._build_distribution_specs()
            if family.has_pearson_dispersion or (family.scalars and len(family.predictors) == 1):
                variance_spec = builder.build_unequal_variance_spec()
        results = {}
        is_row_level = self.design_variance and (
            len(family.part_names) == 1 or self.pearson_dispersion > LARGE_DISPERSION_RATIO
        )
        if is_row_level and distribution_specs:
            results, distribution_specs = (
                _run_row_level_tests(model, distribution_specs, self.effects),
                [],
            )
        specs = list(filter(None, [*mean_specs, *distribution_specs, variance_spec]))
        return results | run_score_tests(model, specs, self.design_variance, self.effects)

    def _build_distribution_specs(self) -> list[ScoreTestSpec]:
        """Build the tests of the dispersion and the zeros, which need a discrete likelihood."""
        family, weight_columns = self.model.family, self.model.specification.weight_columns
        if not (family.has_likelihood and (family.support.whole or family.is_trial_based)):
            return []
        specs = [self.builder.build_dispersion_spec()]
        has_precision_weights = weight_columns.weights and not family.is_trial_based
        if not has_precision_weights and not family.support.is_outside(np.zeros(1))[0]:
            specs.append(self.builder.build_zeros_spec())
        return specs


def _run_row_level_tests(
    model: FittedModel, specs: Sequence[ScoreTestSpec], effects: EffectProjector | None
) -> ScoreTestResults:
    """Run score tests as for independent rows, with Kish's correction for unequal weights."""
    results = run_score_tests(model, specs, None, effects)
    weight_columns = model.specification.weight_columns
    if (column := weight_columns.sampling) is None:
        return results

    def sum_squared_weights(block: ModelBlock) -> float:
        weights = np.asarray(block.frame[column]) / weight_columns.mean_sampling_weight
        return float(apply_weights(weights, block.observed.frequency, len(block)).sum())

    design_effect = model.rows.sum(sum_squared_weights) / model.row_counts.observation_count

    def correct_test(test: ScoreTestResult) -> ScoreTestResult:
        statistic = test.statistic / design_effect
        return replace(test, statistic=statistic, p_value=float(special.chdtrc(test.df, statistic)))

    return {key: correct_test(test) for key, test in results.items()}


def _adjust_p_values(tests: ScoreTestResults, *, should_use_robust: bool) -> ScoreTestResults:
    """Apply Bonferroni's adjustment, and sort by increasing p-value."""
    if should_use_robust:
        tests = {key: test.robust or test for key, test in tests.items()}
    # The statistic orders p-values that underflow to zero.
    items = sorted(tests.items(), key=lambda item: (item[1].p_value, -item[1].statistic))
    return {key: replace(test, p_value=min(1.0, test.p_value * len(tests))) for key, test in items}
