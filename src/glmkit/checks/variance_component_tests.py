"""Score tests for an omitted random effect, without a refit (Lin, 1997).

If a column's coefficient varies between groups, the products of column and score are correlated
within each group. The statistic sums their cross products over pairs of different observations. It
has no squares, so overdispersion and unequal variance leave its mean at zero.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from glmkit.array_types import Array, IntArray
from glmkit.checks.effect_design import IndexedSums, accumulate_sums, sum_by_index
from glmkit.checks.moments import build_block_evaluator
from glmkit.data.columns import Frame
from glmkit.fitting.fitted_model import FittedModel
from glmkit.model.block import ModelBlock

# The sums of a group: the products, their squares and fourth powers, and their variances under the
# model with the squares of those.
_SUM_COUNT = 5


@dataclass(frozen=True, kw_only=True)
class VarianceComponentTest:
    """The test of one column.

    Attributes
    ----------
    variance_ratio
        The variance of the groups' total scores, over that for independent rows.
    model_statistic
        The squared z statistic under the model-based variance.
    """

    p_value: float
    variance_ratio: float
    model_statistic: float

    @property
    def sort_key(self) -> tuple[float, float]:
        """The order of tests: by p-value, and by statistic if that underflows to zero."""
        return self.p_value, -self.model_statistic


def run_variance_component_tests(
    model: FittedModel,
    encode_groups: Callable[[Frame], IntArray],
    group_count: int,
    compute_columns: Callable[[Frame], Array],
    predictor_index: int,
) -> list[VarianceComponentTest | None]:
    """Test each column in one linear predictor of a single-level ``model``, in one pass.

    ``compute_columns`` returns an array of shape (columns, rows). A result is None if no group has
    two informative observations.
    """
    evaluate_block, dispersion = build_block_evaluator(model), model.dispersion

    def sum_block(block: ModelBlock) -> IndexedSums:
        rows, columns = evaluate_block(block), compute_columns(block.frame)
        products = columns * rows.scores[predictor_index]
        information = np.maximum(rows.get_information(predictor_index, predictor_index), 0.0)
        squares, variances = np.square(products), np.square(columns) * (dispersion * information)
        terms = np.vstack([products, squares, np.square(squares), variances, np.square(variances)])
        return sum_by_index(
            encode_groups(block.frame), rows.weight_by_frequency(terms), group_count
        )

    sums = accumulate_sums(model.likelihood.rows, group_count, sum_block)
    with np.errstate(all="ignore"):
        return list(map(_test_sums, sums.reshape(group_count, _SUM_COUNT, -1).T))


def _test_sums(sums: Array) -> VarianceComponentTest | None:
    """Test one column from its ``sums``, which have shape (5, groups)."""
    totals, squares, fourth_powers, variances, squared_variances = sums
    # With equal weights, the largest groups would decide the test.
    weights = 1 / (variances + variances.mean())
    statistic = weights @ (np.square(totals) - squares)
    group_variances = np.square(weights) * np.maximum(np.square(variances) - squared_variances, 0)
    model_variance = 2 * group_variances.sum()
    if not model_variance > 1e-10:
        return None
    empirical_variance = 2 * np.square(weights) @ (np.square(squares) - fourth_powers)
    z = statistic / np.sqrt(model_variance)
    # The chi-squared distribution that has the statistic's skewness (Pearson, 1959).
    df = group_variances.sum() ** 3 / np.sum(group_variances**1.5) ** 2
    p_value = special.chdtrc(df, max(df + z * np.sqrt(2 * df), 0.0))
    # The empirical variance protects against a misspecified variance and against a few large terms.
    # It increases with the statistic, which removes the skewness.
    if empirical_variance > model_variance:
        p_value = max(p_value, special.ndtr(-statistic / np.sqrt(empirical_variance)))
    return VarianceComponentTest(
        p_value=float(p_value),
        variance_ratio=float(1 + statistic / (weights @ squares)),
        model_statistic=float(max(statistic, 0.0) ** 2 / model_variance),
    )
