"""Wald tests and intervals from estimates and their standard errors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from scipy import special

from glmkit.array_types import Array, IntArray
from glmkit.errors import Option, RequestError
from glmkit.families.links import IDENTITY, LOG, Link
from glmkit.jets import Value, get_partials, get_value, seed_jets

# For at least this many estimates with their own degrees of freedom, t quantiles are interpolated.
_MIN_INTERPOLATED_DF_COUNT = 2_000

# The columns of an interval's lower and upper bounds.
BOUND_COLUMNS = ("conf_low", "conf_high")


@dataclass(frozen=True, kw_only=True)
class IntervalScale:
    """The range of some estimates, and the scale of their tests and intervals.

    Attributes
    ----------
    link, low, high
        Intervals are symmetric on the scale of ``link``, and clipped to [``low``, ``high``].
    null
        The value under the null hypothesis: one for all estimates, or one for each.
    alternatives
        If any hypothesis is one-sided, each estimate's: 1 for above ``null``, -1 for below it, and
        0 for two-sided.
    region
        The bounds of a region of practical equivalence, whose posterior probability is requested.
    is_on_link_scale
        Whether the estimates are stored on the link scale, where a probability near 1 is accurate.
    is_date
        Whether the estimates are days since 1970-01-01.
    """

    link: Link = IDENTITY
    low: float = -np.inf
    high: float = np.inf
    null: Value = 0.0
    alternatives: Array | None = None
    region: tuple[float, float] | None = None
    is_on_link_scale: bool = False
    is_ratio: bool = False
    is_date: bool = False

    @property
    def is_tested_on_link_scale(self) -> bool:
        """Whether tests use the link scale. A test against zero uses the natural scale."""
        null = np.asarray(self.null, float)
        return bool(null.any() and np.isfinite(self.link.predictor(null)).all())

    def to_natural_scale(self, values: Value) -> Value:
        return self.link.mean(values) if self.is_on_link_scale else values

    def take(self, indices: IntArray) -> IntervalScale:
        """Return the scale of the estimates at ``indices``."""
        return replace(
            self,
            null=self.null[indices] if np.ndim(self.null) else self.null,
            alternatives=None if self.alternatives is None else self.alternatives[indices],
        )

    @property
    def is_one_sided(self) -> bool:
        """Whether any estimate has a one-sided hypothesis."""
        return self.alternatives is not None and bool(self.alternatives.any())


RATIO_SCALE = IntervalScale(link=LOG, low=0.0, high=np.inf, null=1.0, is_ratio=True)


def validate_confidence_level(level: object) -> float:
    """Return ``level`` as a float, or raise an error unless it is strictly between 0 and 1."""
    if isinstance(level, bool) or not isinstance(level, Real) or not 0 < float(level) < 1:
        raise RequestError(
            t"{Option('level', level)} is out of range. "
            t"Give a number between 0 and 1, such as 0.95."
        )
    return float(level)


def compute_upper_tail(statistic: Array, df: float | Array) -> Array:
    """Compute the upper tail probability of a t statistic; of z if ``df`` is infinite."""
    is_normal = np.isinf(df).all()
    return np.asarray(
        special.ndtr(-statistic) if is_normal else special.stdtr(df, -statistic), float
    )


def compute_critical_value(level: Value, df: float | Array) -> Value:
    """Compute the half-width of a two-sided interval at ``level``, in standard errors."""
    if np.isinf(df).all():
        return -special.ndtri((1 - level) / 2)
    if np.size(df) < _MIN_INTERPOLATED_DF_COUNT or np.ndim(level) or np.isnan(df).all():
        return -special.stdtrit(df, (1 - level) / 2)
    # The quantile's logarithm is so smooth in 1 / df that a polynomial gives 12 digits.
    low, high = 1 / np.nanmax(df), 1 / np.nanmin(df)
    logarithm = np.polynomial.Chebyshev.interpolate(
        lambda inverse: np.log(compute_critical_value(level, 1 / inverse)), 24, (low, high + 1e-6)
    )
    return np.exp(logarithm.trim(1e-13)(1 / df))


def format_df(df: float) -> str:
    """Format degrees of freedom as an integer if they are one, and otherwise to one decimal."""
    return f"{df:,.1f}".removesuffix(".0")


@dataclass(frozen=True, kw_only=True)
class JointDf:
    """The denominator degrees of freedom of a Wald F test, and a factor for its statistic."""

    denominator: float
    statistic_factor: float = 1.0

    @classmethod
    def from_wishart(cls, wishart_df: float, rank: int) -> JointDf:
        """Match Hotelling's T-squared for ``rank`` hypotheses; NaN if ``wishart_df`` is too low."""
        denominator = wishart_df - rank + 1
        denominator = denominator if denominator > 1e-6 else np.nan
        return cls(denominator=denominator, statistic_factor=denominator / wishart_df)

    def compute_test(self, statistic: Value, rank: int) -> tuple[Value, Value]:
        """Convert a Wald statistic to chi-squared or F, and compute its p-value."""
        return compute_chi_squared_or_f_test(
            statistic * self.statistic_factor, rank, self.denominator
        )


def compute_chi_squared_or_f_test(statistic: Value, rank: Value, df: float) -> tuple[Value, Value]:
    """Convert a Wald statistic to F if ``df`` is finite, and compute its p-value."""
    if np.isinf(df):
        return statistic, special.chdtrc(rank, statistic)
    ratio = np.divide(statistic, rank)
    return ratio, special.fdtrc(rank, df, ratio)


def _apply_delta_method(
    function: Callable[[Value], Value], value: Array, error: Array
) -> tuple[Array, Array]:
    """Return ``function`` of each ``value``, and its standard error."""
    jet = function(seed_jets([value], 1)[0])
    return get_value(jet), np.abs(get_partials(jet)[0]) * error


def compute_wald_columns(
    value: Array, error: Array, df: float | Array, scale: IntervalScale, level: float
) -> dict[str, Array]:
    """Compute the six numeric columns of a table of estimates, and ``df`` if that is an array."""
    link, critical_value = scale.link, compute_critical_value(level, df)
    if link == IDENTITY:
        statistic = (value - scale.null) / error
        low, high = value - critical_value * error, value + critical_value * error
    else:
        if scale.is_on_link_scale:
            link_value, link_error = value, error
            value, error = _apply_delta_method(link.mean, value, error)
        else:
            link_value = link.predictor(value)
            link_error = error / _apply_delta_method(link.mean, link_value, np.ones_like(error))[1]
        statistic = (value - scale.null) / error
        if scale.is_tested_on_link_scale:
            null = link.predictor(np.asarray(scale.null, float))
            statistic = np.copysign((link_value - null) / link_error, statistic)
        domain, half_width = link.compute_domain(scale.low, scale.high), critical_value * link_error
        bounds = [
            link.mean(bound.clip(*domain))
            for bound in (link_value - half_width, link_value + half_width)
        ]
        low, high = np.minimum(*bounds), np.maximum(*bounds)
    is_inside = (scale.low <= low) & (low <= value) & (value <= high) & (high <= scale.high)
    if not (is_inside & (error > 0)).all():
        value, error, statistic, low, high = _correct_irregular_rows(
            value, error, statistic, low, high, scale, critical_value
        )
    p_value = 2 * compute_upper_tail(np.abs(statistic), df)
    if (signs := scale.alternatives) is not None:
        p_value = np.where(signs == 0, p_value, compute_upper_tail(signs * statistic, df))
    return {
        "estimate": value,
        "std_error": error,
        "statistic": statistic,
        **({"df": np.where(np.isnan(error), np.nan, df)} if np.ndim(df) else {}),
        "p_value": p_value,
        "conf_low": low,
        "conf_high": high,
    }


def _correct_irregular_rows(
    value: Array,
    error: Array,
    statistic: Array,
    low: Array,
    high: Array,
    scale: IntervalScale,
    critical_value: Value,
) -> tuple[Array, Array, Array, Array, Array]:
    """Correct the columns in the rows that are out of range or have no standard error."""
    if scale.link != IDENTITY:
        # Under an inverse link, an interval that contains 0 maps to two unbounded intervals.
        is_split = (value < low - 1e-9 * np.abs(low)) | (value > high + 1e-9 * np.abs(high))
        low, high = np.where(is_split, -np.inf, low), np.where(is_split, np.inf, high)
    # A negative ratio has no logarithm, so its interval is on the natural scale.
    is_untransformed = np.isfinite(value) & (
        (value < scale.low - 1e-9) | (error == 0) & np.isnan(low)
    )
    error = np.where(np.isnan(value), np.nan, error)
    clipped = np.clip([value, low, high], scale.low, scale.high)
    if is_untransformed.any():
        untransformed = [value, value - critical_value * error, value + critical_value * error]
        clipped = np.where(is_untransformed, untransformed, clipped)
        statistic = np.where(is_untransformed, (value - scale.null) / error, statistic)
    # A quantity that the model fixes, such as a contrast of a level with itself, has no test.
    statistic = np.where(error > 0, statistic, np.nan)
    return clipped[0], error, statistic, clipped[1], clipped[2]
