"""Checks of the group-level terms: those that a model has, and those that it omits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from glmkit.array_types import IntArray, Mask
from glmkit.checks import group_recommendations
from glmkit.checks.check_result import (
    ALLOWED,
    MEAN_CHECKS,
    NOTE,
    OK,
    PROBLEM,
    VARIANCE_CHECKS,
    CheckResult,
    assign_verdict,
    attribute_to_cause,
    sort_by_importance,
)
from glmkit.checks.effect_draws import EffectDraw
from glmkit.checks.group_structure import GroupMeans, PredictorColumns
from glmkit.checks.moments import ScoreTestKey
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.checks.score_test_builder import ColumnGroup
from glmkit.checks.score_test_suite import ScoreTestSuite
from glmkit.checks.variance_component_tests import (
    VarianceComponentTest,
    run_variance_component_tests,
)
from glmkit.data.columns import Frame
from glmkit.errors import format_list
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.encoded_terms import Variable, list_groupings
from glmkit.formula.grouping import GroupingFactor
from glmkit.inference.grouping import Grouping, format_column_name, get_fitted_frames

# A factor with fewer levels than these is a problem, and a note.
MIN_LEVEL_COUNT = 5
RECOMMENDED_LEVEL_COUNT = 10
# Below this variance ratio, an omitted random effect changes a standard error by less than 5%.
MIN_VARIANCE_RATIO = 1.1


def check_level_counts(
    model: FittedModel, recommendations: RecommendationBuilder
) -> Iterator[CheckResult]:
    """Report each grouping factor that has too few levels for the estimation of a variance."""
    for grouping in list_groupings(model.specification.parts):
        if (count := grouping.level_count) >= RECOMMENDED_LEVEL_COUNT:
            continue
        text = (
            f"{grouping.label} has only {count} levels, so the variance of its effects is "
            "imprecise. So are the standard errors of the terms that vary between its levels."
        )
        result = CheckResult(
            "few groups", NOTE, text, measure="levels", statistic=count, term=grouping.label
        )
        if model.estimator.is_bayesian:
            text = (
                f"{grouping.label} has only {count} levels, so the posterior of its standard "
                "deviation depends on the prior. So do the intervals of the terms that vary "
                "between its levels, and the predictions for new levels."
            )
            result = replace(result, text=text)
        elif count < MIN_LEVEL_COUNT:
            text += " As a factor it needs no variance, but it absorbs those terms."
            remedy = group_recommendations.format_as_fixed_effects(recommendations, grouping)
            result = replace(result, verdict=PROBLEM, text=text, remedy=remedy)
        yield result


def check_singularity(
    model: FittedModel, recommendations: RecommendationBuilder
) -> Iterator[CheckResult]:
    """Report each term whose covariance matrix is singular."""
    structure = model.specification.random_structure
    if model.mixed is None or structure is None or model.estimator.is_bayesian:
        return
    ranks = dict(zip(structure.blocks, model.mixed.ranks, strict=True))
    for term in dict.fromkeys(block.term for block, rank in ranks.items() if rank < block.size):
        blocks = [block for block in ranks if block.term is term]
        rank, size = sum(map(ranks.__getitem__, blocks)), sum(block.size for block in blocks)
        finding = f"The covariance matrix of {term.label} has rank {rank} of {size}"
        if size == 1:
            finding = f"The variance of {term.label} is estimated as 0"
        text = (
            f"{finding}. That is a valid maximum on the boundary, and common with few or small "
            "groups. The data do not establish the term's full variation, but do not rule it out."
        )
        remedy = group_recommendations.format_simpler_term(recommendations, term, rank)
        yield CheckResult(
            "singular fit",
            NOTE,
            text,
            measure="rank",
            statistic=rank,
            term=term.label,
            remedy=remedy,
        )


def check_random_intercepts(
    model: FittedModel, significance_level: float, recommendations: RecommendationBuilder
) -> Iterator[CheckResult]:
    """Report the clusters of a single-level model, if the rows within them are correlated."""
    if model.specification.weight_columns.sampling:
        return
    names, tests = recommendations.cluster_columns, {}
    for name in names:
        clusters = Grouping.from_frames([name], get_fitted_frames(model))
        (test,) = run_variance_component_tests(
            model, clusters.encode_rows, len(clusters), lambda frame: np.ones((1, len(frame))), 0
        )
        is_large = test is not None and test.variance_ratio > MIN_VARIANCE_RATIO
        if test and is_large and test.p_value * len(names) < significance_level:
            tests[name] = test
    if not tests:
        return
    remedy = group_recommendations.format_random_intercepts(recommendations, list(tests))
    if remedy is None:
        return
    test = min(tests.values(), key=lambda test: test.sort_key)
    labels = format_list(map(format_column_name, tests))
    text = (
        f"Rows with the same {labels} are correlated. This fit's standard errors already allow for "
        "that. A random intercept models the correlation, which can give more precise estimates "
        "and a prediction for each group."
    )
    if model.family.link.name != "identity":
        text += " Its coefficients are conditional on the group, and not population averages."
    if not model.family.has_likelihood:
        text += f" It needs a family with a likelihood, which {model.family.name} is not."
    yield CheckResult(
        "random intercept",
        ALLOWED,
        text,
        measure="variance ratio",
        statistic=test.variance_ratio,
        p_value=test.p_value * len(names),
        term=labels,
        remedy=remedy,
    )


def add_omitted_effect(
    results: list[CheckResult], omitted: CheckResult, statistic: float, suite: ScoreTestSuite
) -> list[CheckResult]:
    """Return ``results`` with the check of an ``omitted`` random effect.

    That omission and a misfit of the rows resemble each other. The one with the larger chi-squared
    ``statistic`` is taken as the cause.
    """
    if omitted.verdict != PROBLEM:
        return [*results, omitted]
    misfits = [
        result
        for result in results
        if result.verdict == PROBLEM and result.check in MEAN_CHECKS + VARIANCE_CHECKS
    ]
    tests = (test for tests in suite.tests_by_check.values() for test in tests.values())
    if misfits and any(test.model_statistic > statistic for test in tests):
        cause = sort_by_importance(misfits, is_variance_first=False)[0]
        return [*results, attribute_to_cause(omitted, cause)]
    misfits += [x for x in results if (x.check, x.verdict) == ("influential rows", PROBLEM)]
    return [*(attribute_to_cause(x, omitted) if x in misfits else x for x in results), omitted]


@dataclass(frozen=True, eq=False)
class GroupTermChecker:
    """The tests of each predictor of the first part against each grouping factor of that part."""

    draw: EffectDraw
    recommendations: RecommendationBuilder

    @cached_property
    def _group_means(self) -> list[GroupMeans]:
        model = self.draw.model
        columns = PredictorColumns.from_model(model)
        groupings = list_groupings(model.specification.parts[:1]) if columns.variables else []
        return [GroupMeans.from_model(model, grouping, columns) for grouping in groupings]

    def build_mean_columns(self) -> dict[ScoreTestKey, ColumnGroup]:
        """Build the columns of Mundlak's (1978) tests: each predictor's mean in each group."""
        groups = {}
        for means in self._group_means:
            variables, is_tested = means.columns.column_variables, means.varies_between
            for variable in means.columns.variables:
                is_selected = np.array([other is variable for other in variables])
                if (means.varies_within & is_selected).any() and (is_tested & is_selected).any():
                    key = ScoreTestKey(
                        "correlated effects",
                        term=f"{variable.label} by {means.grouping.label}",
                        variable=variable,
                        grouping=means.grouping,
                    )
                    groups[key] = _build_mean_column_group(means, is_tested & is_selected)
        return groups

    @cached_property
    def _slope_tests(self) -> list[tuple[VarianceComponentTest, GroupingFactor, Variable]]:
        """The test of each column that could have a random slope, by increasing p-value."""
        model, tests = self.draw.conditional_model, []
        predictors = [k for k, spec in enumerate(model.family.predictors) if spec.part_index == 0]
        for means in self._group_means:
            grouping, variables = means.grouping, means.columns.column_variables
            is_tested = means.varies_within & [self._can_add_slope(grouping, x) for x in variables]
            tested_variables = [variables[index] for index in np.flatnonzero(is_tested)]
            for index in predictors if tested_variables else ():
                results = run_variance_component_tests(
                    model,
                    _build_level_encoder(grouping),
                    grouping.level_count,
                    means.build_deviations(is_tested),
                    index,
                )
                tests += [(test, grouping, x) for test, x in zip(results, tested_variables) if test]
        return sorted(tests, key=lambda item: item[0].sort_key)

    def _can_add_slope(self, grouping: GroupingFactor, variable: Variable) -> bool:
        """Test whether the slope is absent, and the groups have more rows than effects with it."""
        model = self.draw.model
        terms = [x for x in model.specification.parts[0].group_terms if x.grouping is grouping]
        slopes = (other for term in terms for effect in term.terms for other in effect.variables)
        if any(other.columns == variable.columns for other in slopes):
            return False
        effect_count = sum(len(term.column_names) for term in terms)
        effect_count += len(variable.levels) - 1 if variable.levels else 1
        return model.row_counts.observation_count > effect_count * grouping.level_count

    @property
    def test_count(self) -> int:
        return int(bool(self._slope_tests))

    @property
    def min_p_value(self) -> float:
        """The smallest p-value of the slopes, adjusted for their number."""
        tests = self._slope_tests
        return min(tests[0][0].p_value * len(tests), 1.0) if tests else 1.0

    def explain_correlation(
        self, result: CheckResult, failed_keys: list[ScoreTestKey]
    ) -> CheckResult:
        """Add the text and the remedy to the ``result`` of the tests of `build_mean_columns`."""
        if not failed_keys:
            return result
        variable, grouping = failed_keys[0].variable, failed_keys[0].grouping
        assert variable is not None
        assert grouping is not None
        text = (
            f"The effects of {grouping.label} are correlated with the group means of "
            f"{variable.label}, so its coefficient mixes two different slopes: that within the "
            "groups and that between them. Add the group means as a predictor to separate them."
        )
        remedy = group_recommendations.format_with_group_means(
            self.recommendations, grouping, variable
        )
        return replace(result, text=text, remedy=remedy)

    def add_slope_check(
        self, results: list[CheckResult], suite: ScoreTestSuite
    ) -> list[CheckResult]:
        """Return ``results`` with the check for an omitted random slope, if there can be one."""
        if not self._slope_tests:
            return results
        slope = self._check_slopes(suite.significance_level)
        return add_omitted_effect(results, slope, self._slope_tests[0][0].model_statistic, suite)

    def _check_slopes(self, significance_level: float) -> CheckResult:
        test, grouping, variable = self._slope_tests[0]
        passed = CheckResult(
            "random slope",
            OK,
            "No other predictor's slope varies between the groups.",
            measure="variance ratio",
            statistic=test.variance_ratio,
            p_value=self.min_p_value,
            term=f"{variable.label} by {grouping.label}",
        )
        is_large = test.variance_ratio > MIN_VARIANCE_RATIO
        result = assign_verdict(passed, significance_level, is_large=is_large)
        if result.verdict != PROBLEM:
            return result
        text = f"The slope of {variable.label} varies between the levels of {grouping.label}"
        if not self.recommendations.cluster_columns:
            text += ", so its standard error is too small"
        remedy = group_recommendations.format_with_slope(self.recommendations, grouping, variable)
        return replace(result, text=f"{text}.", remedy=remedy)


def _build_level_encoder(grouping: GroupingFactor) -> Callable[[Frame], IntArray]:
    return lambda frame: grouping.encode_rows(frame.columns)


def _build_mean_column_group(means: GroupMeans, is_selected: Mask) -> ColumnGroup:
    values, grouping = means.means[:, is_selected], means.grouping
    values = values - values.mean(0)
    return ColumnGroup(
        lambda rows: values[grouping.encode_rows(rows.block.frame.columns)].T, values.shape[1]
    )
