"""All checks of a fitted model, with the verdict and remedy of each."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from glmkit.checks.check_result import (
    MEAN_CHECKS,
    OK,
    PROBLEM,
    UNTESTED,
    VARIANCE_CHECKS,
    CheckResult,
    append_cause_text,
    attribute_to_cause,
    sort_by_importance,
)
from glmkit.checks.effect_distribution import EffectDistributionChecker
from glmkit.checks.effect_draws import draw_conditional_effects
from glmkit.checks.effect_projection import EffectProjector
from glmkit.checks.estimate_checks import (
    check_collinearity,
    check_estimability,
    check_influential_rows,
)
from glmkit.checks.exposure import ExposureChecker
from glmkit.checks.group_checks import (
    GroupTermChecker,
    check_level_counts,
    check_random_intercepts,
    check_singularity,
)
from glmkit.checks.model_structure import is_single_trial
from glmkit.checks.moments import ScoreTestKey
from glmkit.checks.omitted_intercepts import OmittedInterceptChecker, find_omitted_groupings
from glmkit.checks.posterior_checks import check_sampler
from glmkit.checks.posterior_models import (
    build_central_model,
    build_joint_draw,
    build_model_at_draw,
)
from glmkit.checks.posterior_recommendations import PosteriorRecommendationBuilder
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.checks.sample_size import SampleSizeChecker
from glmkit.checks.sampling_weights import check_weights
from glmkit.checks.score_test_suite import LARGE_DISPERSION_RATIO, ScoreTestSuite
from glmkit.checks.score_tests import ScoreTestResults
from glmkit.checks.variance_checks import VarianceChecker
from glmkit.errors import format_list
from glmkit.families.advice import Misfit
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.statistics import compute_deviance, is_exact_fit
from glmkit.inference.grouping import Grouping
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import TotalVariance, Uncertainty

# Another link is recommended if it explains this fraction of the largest misfit of the mean.
_MIN_LINK_FRACTION = 0.6
# Problems that invalidate the score tests and Cook's distances.
_ROOT_CAUSES = ("weights", "priors", "incidental parameters")
_SYMPTOMS = (*MEAN_CHECKS, *VARIANCE_CHECKS, "influential rows")
# The draw of a mixed model's effects has a fixed seed, so that a check can be reproduced.
_DRAW_ENTROPY = 0
# The number of a posterior's draws at which the tests run. It is odd, so that one is the median.
_TESTED_DRAW_COUNT = 5


class _Checker(Protocol):
    """Checks whose significance level is that of a `ScoreTestSuite`."""

    @property
    def test_count(self) -> int: ...

    @property
    def min_p_value(self) -> float: ...


def check_model(
    model: FittedModel, uncertainty: Uncertainty, level: float
) -> tuple[list[CheckResult], list[str]]:
    """Run every check that applies, with a family-wise error rate of ``1 - level``.

    Returns
    -------
    The results by decreasing importance, and notes on the tests.
    """
    if isinstance(uncertainty, Posterior):
        checker = _select_median_checker(model, uncertainty, level)
    else:
        draw = None if model.mixed is None else draw_conditional_effects(model, _DRAW_ENTROPY)
        row_model = model if draw is None else draw.conditional_model
        checker = ModelChecker(
            model=row_model,
            fitted_model=model,
            effects=None if draw is None else EffectProjector(draw),
            uncertainty=uncertainty,
            level=level,
            recommendations=RecommendationBuilder.from_fit(model, uncertainty),
            design_variance=uncertainty.build_total_variance(row_model),
        )
    return checker.run_checks(), checker.format_notes()


def _select_median_checker(model: FittedModel, posterior: Posterior, level: float) -> ModelChecker:
    """Run the tests at several draws, and select the one whose smallest p-value is the median.

    The tests are calibrated at each draw. A problem is then reported if most draws have one, which
    is less sensitive to the choice of the draws.
    """
    central_model, groupings = build_central_model(model, posterior), find_omitted_groupings(model)
    recommendations = PosteriorRecommendationBuilder(central_model, priors=posterior.priors)

    def build_checker(draw_index: int) -> ModelChecker:
        draw = None if model.mixed is None else build_joint_draw(model, posterior, draw_index)
        return ModelChecker(
            model=draw.conditional_model
            if draw
            else build_model_at_draw(model, posterior, draw_index),
            fitted_model=central_model,
            effects=None if draw is None else EffectProjector(draw),
            uncertainty=posterior,
            level=level,
            recommendations=recommendations,
            design_variance=None,
            omitted_groupings=groupings,
        )

    fractions = (np.arange(_TESTED_DRAW_COUNT) + 0.5) / _TESTED_DRAW_COUNT
    checkers = map(build_checker, (fractions * len(posterior.points)).astype(int).tolist())
    return sorted(checkers, key=lambda checker: checker.min_p_value)[_TESTED_DRAW_COUNT // 2]


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelChecker:
    """The state that the checks of one model share. See `check_model`.

    Attributes
    ----------
    model
        The single-level model that is tested. That of a mixed model has the draw of ``effects`` as
        offsets, and that of a posterior has one draw of the parameters.
    fitted_model
        The model at its estimates, or at its posterior means.
    omitted_groupings
        The columns that are tested for a random intercept.
    """

    model: FittedModel
    fitted_model: FittedModel
    effects: EffectProjector | None
    uncertainty: Uncertainty
    level: float
    recommendations: RecommendationBuilder
    design_variance: TotalVariance | None
    omitted_groupings: dict[str, Grouping] = field(default_factory=dict)

    @property
    def min_p_value(self) -> float:
        """The smallest p-value of the checks that share the error rate."""
        if not self._is_testable:
            return 1.0
        p_values = [
            x.p_value for tests in self._suite.tests_by_check.values() for x in tests.values()
        ]
        return min([1.0, *p_values, *(checker.min_p_value for checker in self._other_checkers)])

    def run_checks(self) -> list[CheckResult]:
        """Run the checks, attribute each likely symptom to its cause, and sort the results."""
        results = list(self._iter_results())
        if self._is_testable:
            results = self._add_group_checks(results)
        problems = [result for result in results if result.verdict == PROBLEM]
        if cause := next((result for result in problems if result.check in _ROOT_CAUSES), None):
            results = [
                attribute_to_cause(result, cause)
                if result.verdict == PROBLEM and result.check in _SYMPTOMS
                else result
                for result in results
            ]
        return sort_by_importance(
            map(append_cause_text, results), is_variance_first=self._is_variance_first
        )

    def format_notes(self) -> list[str]:
        if not self._has_tests:
            return []
        rule = (
            f"Each check is significant below p = {self._suite.significance_level:.2g}, so that a "
            f"true model passes all of them with probability {100 * self.level:g}%. A check of "
            "several terms shows the most significant, with a Bonferroni-adjusted p-value."
        )
        notes = [rule]
        if self.design_variance:
            notes.append("The tests of the mean allow for the clusters or the design.")
        if isinstance(self.uncertainty, Posterior):
            notes.append(
                f"The tests ran at {_TESTED_DRAW_COUNT} posterior draws, each with any group "
                "effects. These are the results of the draw with the median evidence of misfit."
            )
        elif self.effects:
            notes.append(
                "The tests allow for the random effects. They use one draw of the effects given "
                "the outcomes, with a fixed seed."
            )
        return notes

    @property
    def _described_model(self) -> FittedModel:
        """The single-level model for the checks that assume estimated, not drawn, parameters."""
        is_posterior = isinstance(self.uncertainty, Posterior)
        return self.fitted_model.conditional_model if is_posterior else self.model

    def _iter_results(self) -> Iterator[CheckResult]:
        """Yield the result of each check that applies, before attribution and sorting."""
        uncertainty, recommendations = self.uncertainty, self.recommendations
        if isinstance(uncertainty, Posterior):
            # Imported here because it imports scipy.optimize.
            from glmkit.checks.prior_checks import check_priors

            yield from check_sampler(uncertainty, self.fitted_model, recommendations)
            yield from check_priors(uncertainty, self.fitted_model, self.level)
        yield from check_estimability(self.fitted_model, uncertainty.reasons, recommendations)
        yield from check_level_counts(self.fitted_model, recommendations)
        yield from check_singularity(self.fitted_model, recommendations)
        is_dependent = self.design_variance is not None
        yield from check_weights(
            self._described_model,
            recommendations,
            is_robust=self._is_robust,
            is_dependent=is_dependent,
        )
        yield from self._sample_size_checker.check_incidental_parameters()
        yield from self._sample_size_checker.check_observations_per_slope()
        if not self._is_testable:
            text = "The model fits its rows exactly or almost exactly, so it cannot be tested."
            yield CheckResult("lack of fit", UNTESTED, text)
            yield from check_collinearity(self.fitted_model, recommendations)
            return
        yield from self._variance_checker.check_variance()
        if reason := self._pseudo_poisson_reason:
            yield CheckResult("dispersion", UNTESTED, f"{reason}, so the counts are not Poisson.")
        yield from self._exposure_checker.check_exposure(
            self._suite.significance_level, recommendations
        )
        yield from self._check_mean()
        yield from check_collinearity(self.fitted_model, recommendations)
        yield from self._check_influence()

    @property
    def _is_robust(self) -> bool:
        """Whether the standard errors are robust to a misspecified variance."""
        return self.uncertainty.base_covariance is not None and not self.uncertainty.is_model_based

    @property
    def _is_testable(self) -> bool:
        model = self._described_model
        is_separated = len(model.solution.recession_directions) and compute_deviance(model) < 1e-6
        return model.df_residual >= 2 and not is_exact_fit(model) and not is_separated

    @property
    def _has_tests(self) -> bool:
        return self._is_testable and bool(
            self._suite.tests_by_check or self._suite.other_test_count
        )

    @property
    def _is_variance_first(self) -> bool:
        """Whether there is large overdispersion, of which no test of the mean explains half."""
        if not self._has_tests or self._suite.pearson_dispersion < LARGE_DISPERSION_RATIO:
            return False
        excess = (self._suite.pearson_dispersion - 1) * self.model.df_residual
        statistics = (test.model_statistic for test in self._suite.mean_tests)
        return max(statistics, default=0.0) < excess / 2

    @cached_property
    def _exposure_checker(self) -> ExposureChecker:
        return ExposureChecker(self.model, self.design_variance, self.effects)

    @cached_property
    def _sample_size_checker(self) -> SampleSizeChecker:
        return SampleSizeChecker(self._described_model, self.recommendations)

    @property
    def _pseudo_poisson_reason(self) -> str | None:
        """Why a count likelihood is valid although the outcome lacks its distribution, if it is."""
        if self.model.family.has_pearson_dispersion:
            return None
        if self._sample_size_checker.is_conditional_logit:
            return "Each matched set has one event, as in conditional logistic regression"
        if self._exposure_checker.ends_at_event and self._exposure_checker.is_binary:
            return "Follow-up ends at the event"
        return None

    @property
    def _other_checkers(self) -> list[_Checker]:
        """The checkers outside the suite that share its error rate."""
        checkers = self._term_checker, self._distribution_checker, self._intercept_checker
        return [self._exposure_checker, *(checker for checker in checkers if checker)]

    @cached_property
    def _suite(self) -> ScoreTestSuite:
        return ScoreTestSuite(
            effects=self.effects,
            extra_columns=self._term_checker.build_mean_columns() if self._term_checker else {},
            other_test_count=sum(checker.test_count for checker in self._other_checkers),
            model=self.model,
            exposure_checker=self._exposure_checker,
            level=self.level,
            design_variance=self.design_variance,
            is_robust=self._is_robust,
            is_pseudo_poisson=self._pseudo_poisson_reason is not None,
        )

    @cached_property
    def _variance_checker(self) -> VarianceChecker:
        return VarianceChecker(self._suite, self.recommendations)

    def _check_influence(self) -> Iterator[CheckResult]:
        model = self.model
        if is_single_trial(model) and model.specification.weight_columns.weights:
            text = "weights= counts observations. To assess their influence, give it as frequency=."
            yield CheckResult("influential rows", UNTESTED, text)
        elif self._sample_size_checker.is_conditional_logit:
            text = "A row's Cook's distance would measure its influence on its own matched set."
            yield CheckResult("influential rows", UNTESTED, text)
        else:
            result = self._variance_checker.dispersion_result
            is_overdispersed = result is not None and result.check == Misfit.OVERDISPERSION
            ratio = self._suite.pearson_dispersion if is_overdispersed else 1.0
            yield from check_influential_rows(self.fitted_model, ratio, self.recommendations)

    # Checks of the groups

    @cached_property
    def _term_checker(self) -> GroupTermChecker | None:
        return GroupTermChecker(self.effects.draw, self.recommendations) if self.effects else None

    @cached_property
    def _distribution_checker(self) -> EffectDistributionChecker | None:
        if self.effects is None:
            return None
        return EffectDistributionChecker(self.effects.draw, self.recommendations)

    @cached_property
    def _intercept_checker(self) -> OmittedInterceptChecker:
        return OmittedInterceptChecker(
            model=self.model,
            draw=self.effects.draw if self.effects else None,
            groupings=self.omitted_groupings,
            recommendations=self.recommendations,
        )

    def _add_group_checks(self, results: list[CheckResult]) -> list[CheckResult]:
        """Return ``results`` with the checks of the random effects, or of a fit's clusters."""
        suite, level = self._suite, self._suite.significance_level
        results = self._intercept_checker.add_intercept_check(results, suite)
        if self._term_checker is None or self._distribution_checker is None:
            return [*results, *check_random_intercepts(self.model, level, self.recommendations)]
        results = self._term_checker.add_slope_check(results, suite)
        if tests := suite.tests_by_check.get("correlated effects"):
            text = "The random effects are not correlated with the predictors' group means."
            passed = CheckResult("correlated effects", OK, text)
            results.append(
                self._term_checker.explain_correlation(*self._check_terms(passed, tests))
            )
        return [*results, *self._distribution_checker.check_effects(level)]

    # Checks of the mean

    def _check_mean(self) -> Iterator[CheckResult]:
        if curvature := self._check_curvature():
            yield curvature
        for result in self._check_linear_predictor():
            if curvature and result.verdict == curvature.verdict == PROBLEM:
                yield result if self._link_remedy else attribute_to_cause(result, curvature)
            else:
                yield result
        yield from self._check_parallel_slopes()
        if self._suite.get_test("lack of fit") is None:
            text = "The model already fits the mean of each group of rows with similar predictions"
            text += ", or there are too few clusters for the test." if self.design_variance else "."
            yield CheckResult("lack of fit", UNTESTED, text)

    def _check_terms(
        self, passed: CheckResult, tests: ScoreTestResults
    ) -> tuple[CheckResult, list[ScoreTestKey]]:
        """Return the result of the most significant term, and the keys of those that fail."""
        suite = self._suite
        failed_keys = [
            key
            for key, test in tests.items()
            if suite.is_significant(test) and suite.has_large_effect(test)
        ]
        key = next(iter(failed_keys or tests))
        passed = replace(passed, term=key.term)
        return self._suite.assign_verdict(
            passed, tests[key], is_large=bool(failed_keys)
        ), failed_keys

    def _check_curvature(self) -> CheckResult | None:
        """Check each numeric predictor for an omitted nonlinear effect."""
        if not (tests := self._suite.tests_by_check.get("curvature")):
            return None
        passed = CheckResult("curvature", OK, "No numeric predictor needs a nonlinear term.")
        result, failed_keys = self._check_terms(passed, tests)
        if not failed_keys:
            return result
        part_index = failed_keys[0].part_index
        variables = [
            key.variable for key in failed_keys if key.variable and key.part_index == part_index
        ]
        terms = format_list((key.term for key in failed_keys), 6)
        remedy = self.recommendations.format_with_splines(variables, part_index)
        return replace(
            result, text=f"The model omits a nonlinear effect of {terms}.", remedy=remedy
        )

    def _check_linear_predictor(self) -> Iterator[CheckResult]:
        """Check the outcome against the linear predictor as a whole."""
        link = self.model.family.link.name
        texts = {
            "link": (
                f"There is no evidence against the {link} link.",
                f"The residuals have a trend: the {link} link is wrong, or a term is omitted.",
            ),
            "lack of fit": (
                "Observed and predicted means agree in groups of rows with similar predictions.",
                "Observed and predicted means differ in groups of rows with similar predictions.",
            ),
        }
        for check, (passed_text, failed_text) in texts.items():
            if (test := self._suite.get_test(check)) is None:
                continue
            passed = CheckResult(check, OK, passed_text)
            result = self._suite.assign_verdict(
                passed, test, is_large=self._suite.has_large_effect(test)
            )
            if result.verdict == PROBLEM:
                remedy = self._link_remedy or self.recommendations.format_larger_model()
                result = replace(result, text=failed_text, remedy=remedy)
            yield result

    @cached_property
    def _link_remedy(self) -> str | None:
        """A fit with another link, if that explains most of the largest misfit of the mean."""
        misfit = max(test.model_statistic - test.df for test in self._suite.mean_tests)
        return self.recommendations.format_best_link(_MIN_LINK_FRACTION * misfit)

    def _check_parallel_slopes(self) -> Iterator[CheckResult]:
        if not (tests := self._suite.tests_by_check.get("unequal slopes")):
            return
        is_logit = self.model.family.predictors[0].ratio_name is not None
        check = "proportional odds" if is_logit else "parallel slopes"
        passed = CheckResult(check, OK, "Each term's slope is about equal at all thresholds.")
        result, failed_keys = self._check_terms(passed, tests)
        if failed_keys:
            terms = format_list((key.term for key in failed_keys), 5)
            remedy = self.recommendations.format_alternative_family(Misfit.UNEQUAL_SLOPES)
            text = f"The slope differs between the thresholds for {terms}."
            result = replace(result, text=text, remedy=remedy)
        yield result
