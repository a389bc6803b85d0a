"""The test of a Bayesian model for a random intercept of a column that it holds but omits."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from glmkit.array_types import Array, IntArray
from glmkit.checks import group_recommendations
from glmkit.checks.check_result import OK, PROBLEM, CheckResult, assign_verdict
from glmkit.checks.effect_draws import EffectDraw
from glmkit.checks.group_checks import MIN_LEVEL_COUNT, MIN_VARIANCE_RATIO, add_omitted_effect
from glmkit.checks.group_structure import find_parent_levels
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.checks.score_test_suite import ScoreTestSuite
from glmkit.checks.variance_component_tests import (
    VarianceComponentTest,
    run_variance_component_tests,
)
from glmkit.data.columns import Factor
from glmkit.errors import DataError
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.syntax import Name, iter_nodes
from glmkit.inference.grouping import Grouping, get_fitted_frames
from glmkit.model.arguments import ArgumentColumn


def find_omitted_groupings(model: FittedModel) -> dict[str, Grouping]:
    """Find the columns from ``keep=`` that could be grouping factors, by name.

    They are categorical or integers, have no missing value, and have repeated levels.
    """
    specification, frames = model.specification, get_fitted_frames(model)
    nodes = (node for outcome in specification.outcomes for node in iter_nodes(outcome))
    used_names = {
        *(node.name for node in nodes if isinstance(node, Name)),
        *specification.column_types,
        *specification.grouping_columns,
        *specification.weight_columns.to_dict().values(),
        specification.subset,
    }
    is_discrete = frames.reduce(
        lambda frame: {
            name: isinstance(column, Factor) or bool((column == np.rint(column)).all())
            for name, column in frame.columns.items()
            if name not in used_names and not isinstance(name, ArgumentColumn)
        },
        lambda left, right: {name: left[name] and right[name] for name in left},
    )
    groupings = {}
    for name in filter(is_discrete.__getitem__, is_discrete):
        with suppress(DataError):
            grouping = Grouping.from_frames([name], frames)
            if MIN_LEVEL_COUNT <= len(grouping) < model.row_counts.used_count:
                groupings[name] = grouping
    return groupings


@dataclass(frozen=True, eq=False, kw_only=True)
class OmittedInterceptChecker:
    """The tests of ``groupings`` in a single-level ``model``, which has any ``draw`` as offsets."""

    model: FittedModel
    draw: EffectDraw | None
    groupings: dict[str, Grouping]
    recommendations: RecommendationBuilder

    @cached_property
    def _tests(self) -> list[tuple[VarianceComponentTest, str]]:
        """Each test with its column, by increasing p-value, adjusted for their number."""
        tests = []
        for name, grouping in self.groupings.items():
            results = self._test_nested_effects(grouping) or run_variance_component_tests(
                self.model,
                grouping.encode_rows,
                len(grouping),
                lambda frame: np.ones((1, len(frame))),
                0,
            )
            tests += [(test, name) for test in results if test]
        tests.sort(key=lambda item: item[0].sort_key)
        return [(replace(x, p_value=min(x.p_value * len(tests), 1.0)), name) for x, name in tests]

    def _test_nested_effects(self, grouping: Grouping) -> list[VarianceComponentTest | None]:
        """Test the drawn intercepts of each factor that is nested in ``grouping``.

        They absorb its effects, so that the rows' scores would not show those.
        """
        if self.draw is None:
            return []
        model, tests = self.draw.model, []
        factors = model.get_conditional_effects().structure.factors
        for factor, coefficients in zip(factors, self.draw.coefficients, strict=True):
            if factor.effects[0].term.terms[0].variables:
                continue
            parents = find_parent_levels(model, factor.grouping, grouping.encode_rows)
            if parents is not None:
                tests.append(_test_equal_means(coefficients[0], parents))
        return tests

    @property
    def test_count(self) -> int:
        return int(bool(self._tests))

    @property
    def min_p_value(self) -> float:
        return self._tests[0][0].p_value if self._tests else 1.0

    def add_intercept_check(
        self, results: list[CheckResult], suite: ScoreTestSuite
    ) -> list[CheckResult]:
        """Return ``results`` with the check of the most significant column, if there is one."""
        if not self._tests:
            return results
        result = self._check_intercept(suite.significance_level)
        return add_omitted_effect(results, result, self._tests[0][0].model_statistic, suite)

    def _check_intercept(self, significance_level: float) -> CheckResult:
        test, name = self._tests[0]
        passed = CheckResult(
            "random intercept",
            OK,
            "No column in keep= needs a random intercept.",
            measure="variance ratio",
            statistic=test.variance_ratio,
            p_value=test.p_value,
            term=name,
        )
        is_large = test.variance_ratio > MIN_VARIANCE_RATIO
        result = assign_verdict(passed, significance_level, is_large=is_large)
        if result.verdict != PROBLEM:
            return result
        text = (
            f"Rows with the same {name} are correlated, and the model has no term for it. The "
            f"intervals of the terms that vary between the levels of {name} are too narrow."
        )
        remedy = group_recommendations.format_random_intercepts(self.recommendations, [name])
        return replace(result, text=text, remedy=remedy)


def _test_equal_means(values: Array, groups: IntArray) -> VarianceComponentTest | None:
    """Run the F test of a one-way analysis of variance. None if every group has one value."""
    counts, deviations = np.bincount(groups), values - values.mean()
    between_df, within_df = len(counts) - 1, len(values) - len(counts)
    if not within_df:
        return None
    between = np.square(np.bincount(groups, deviations)) @ (1 / counts)
    ratio = float(between / between_df / ((deviations @ deviations - between) / within_df))
    return VarianceComponentTest(
        p_value=float(special.fdtrc(between_df, within_df, ratio)),
        variance_ratio=ratio,
        model_statistic=max(ratio - 1, 0.0) ** 2 * between_df / 2,
    )
