"""The records and protocols that a family exchanges with the rest of the library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from glmkit.array_types import Array, IntArray, Mask
from glmkit.data.columns import Level, RowSelection
from glmkit.families.links import IDENTITY, Link
from glmkit.jets import Value

ODDS_RATIO = "odds ratio"

# The linear predictors, then the scalars. They broadcast against each other and the rows: one
# parameter vector gives the shapes (rows,) and (), and a batch (draws, rows) and (draws, 1).
type Parameters = Sequence[Value]


def multiply_weights(*factors: Array | None) -> Array | None:
    """Return the elementwise product of weights, where None represents all ones."""
    result = None
    for factor in factors:
        if factor is not None:
            result = factor if result is None else result * factor
    return result


@dataclass(frozen=True, eq=False)
class ObservedRows:
    """The outcomes and weights of a block of rows. A weight of None is all ones.

    Attributes
    ----------
    y
        The outcome: a value, a proportion of ``trials``, or the index of a category.
    frequency
        The number of units that each row represents: its frequency times its sampling weight.
    """

    y: Array
    _: KW_ONLY
    trials: Array | None = None
    precision_weights: Array | None = None
    frequency: Array | None = None

    @classmethod
    def concatenate(cls, blocks: Sequence[ObservedRows]) -> ObservedRows:
        """Join ``blocks`` that have the same kinds of weight."""

        def join_weights(arrays: list[Array | None]) -> Array | None:
            present = [array for array in arrays if array is not None]
            return np.concatenate(present) if present else None

        return cls(
            np.concatenate([block.y for block in blocks]),
            trials=join_weights([block.trials for block in blocks]),
            precision_weights=join_weights([block.precision_weights for block in blocks]),
            frequency=join_weights([block.frequency for block in blocks]),
        )

    @cached_property
    def kernel_weight(self) -> Array | None:
        """The product of the trials and both weights, which multiplies the family's kernel."""
        return multiply_weights(self.trials, self.precision_weights, self.frequency)

    @property
    def precision(self) -> Value:
        """The divisor of each row's variance: its trials times its precision weight."""
        weights = multiply_weights(self.trials, self.precision_weights)
        return 1.0 if weights is None else weights

    def take(self, rows: RowSelection) -> ObservedRows:
        trials, weights, frequency = self.trials, self.precision_weights, self.frequency
        return ObservedRows(
            self.y[rows],
            trials=None if trials is None else trials[rows],
            precision_weights=None if weights is None else weights[rows],
            frequency=None if frequency is None else frequency[rows],
        )


@dataclass(frozen=True)
class OutcomeSummary:
    """Summary statistics of the outcome over all the fitted rows.

    A categorical outcome has ``levels`` (in the user's order if ``is_declared``, ranked if
    ``is_ordered``) and ``level_counts``. A numeric one has the other statistics.
    ``has_fractional_weights`` marks non-integer ``weights=`` that the likelihood would count as
    observations.
    """

    label: str
    _: KW_ONLY
    levels: tuple[Level, ...] | None = None
    level_counts: tuple[float, ...] = ()
    is_declared: bool = False
    is_ordered: bool = False
    minimum: float = np.nan
    maximum: float = np.nan
    mean: float = np.nan
    variance: float = np.nan
    zero_fraction: float = np.nan
    is_integer: bool = True
    has_fractional_weights: bool = False


@dataclass(frozen=True)
class Support:
    """The valid values of an outcome.

    Attributes
    ----------
    low, high
        The bounds, which are included if ``closed``.
    whole
        Whether only integers are valid.
    description, remedy
        The valid values and the next step, for the error message about an invalid outcome.
    """

    low: float = -np.inf
    high: float = np.inf
    closed: bool = True
    whole: bool = False
    description: str = "numbers"
    remedy: str = ""

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    def is_outside(self, y: Array) -> Mask:
        """Test each element of ``y``. NaN is outside."""
        if self.closed:
            is_inside = (y >= self.low) & (y <= self.high)
        else:
            is_inside = (y > self.low) & (y < self.high)
        return ~(is_inside & (y == np.rint(y))) if self.whole else ~is_inside


@dataclass(frozen=True, eq=False, kw_only=True)
class InvalidOutcomes:
    """The ``values`` of a block as the user gave them, a ``mask`` of the invalid ones, and why."""

    values: Array
    mask: Mask
    reason: str


@dataclass(frozen=True, kw_only=True)
class PredictorSpec:
    """A linear predictor.

    Attributes
    ----------
    part_index
        The part of the formula that has its terms.
    label, label_column
        Its label among several predictors, and the result column for it: "part" or "outcome".
    ratio_name
        The name of its exponentiated coefficients, if they are ratios.
    domain
        The open interval of its valid values.
    definition
        Text that distinguishes predictors with the same label that model different events.
    """

    part_index: int = 0
    label: Level | None = None
    label_column: str = "part"
    ratio_name: str | None = None
    domain: tuple[float, float] = (-np.inf, np.inf)
    definition: str | None = None


@dataclass(frozen=True)
class Scalar:
    """A parameter that is common to all rows, on the unconstrained scale on which it is estimated.

    Attributes
    ----------
    coefficient
        Whether it is listed with the coefficients.
    spends_df
        Whether it reduces the residual degrees of freedom.
    threshold
        Whether it replaces the first predictor's intercept: adding a constant to that predictor
        and to all the thresholds leaves the likelihood unchanged.
    """

    name: str
    coefficient: bool = False
    spends_df: bool = True
    threshold: bool = False


@dataclass(frozen=True)
class ResponseFunction:
    """The quantity that a prediction or an effect estimates, such as the mean.

    Attributes
    ----------
    compute
        Maps the parameters to one value for each of ``outcomes``, or to one if that is None.
    link
        The scale on which intervals are symmetric.
    low, high
        The bounds of the values.
    predictor_index
        Set if the value is ``link.mean`` of that linear predictor.
    is_trial_dependent
        Whether ``compute`` takes each row's trials after the parameters.
    """

    description: str
    compute: Callable[[Parameters], Sequence[Value]]
    _: KW_ONLY
    outcomes: tuple[Level, ...] | None = None
    link: Link = IDENTITY
    low: float = -np.inf
    high: float = np.inf
    predictor_index: int | None = None
    is_trial_dependent: bool = False


@dataclass(frozen=True, eq=False)
class Recession:
    """A condition under which a change of the parameters never lowers the likelihood of ``rows``.

    The change in ``sum(combination[k] * parameters[k])`` must be zero if ``fixed``, and otherwise
    non-negative. A direction that satisfies all of a family's conditions, one of them strictly, is
    a direction of recession: the data are separated, and there is no finite maximum.
    """

    rows: Mask
    combination: dict[int, float]
    fixed: bool = False


@dataclass(frozen=True, kw_only=True)
class BatchKernel:
    """The evaluation of a family's kernel at many parameter vectors at once.

    Attributes
    ----------
    sum_rows
        Maps ``y``, parameters of shape (draws, rows) and the kernel weights to the weighted sums,
        with shape (draws,). It may overwrite the parameters.
    compute_scores
        Maps ``y`` and such parameters, which it may overwrite, to each row's first derivatives.
    max_element_count
        The largest number of draws times rows for which its arrays fit in the CPU cache.
    """

    sum_rows: Callable[[Array, Parameters, Array | None], Array]
    compute_scores: Callable[[Array, Parameters], Mapping[int, Value]]
    max_element_count: int


class InitializationProblem(Protocol):
    """The operations of a model that a family needs in order to propose initial points.

    A *point* is a vector of all the model's parameters.
    """

    @property
    def row_count(self) -> int: ...

    @property
    def candidate_count(self) -> int:
        """The number of candidates that `Family.compute_initial_values` returns."""

    def regress_candidate(self, candidate_index: int, /) -> Array:
        """Return the point that fits one candidate's values by weighted least squares."""

    def get_parameter_slice(self, predictor_index: int, /) -> slice:
        """Return the position of a linear predictor's coefficients in a point."""

    def compute_unit_coefficients(self, predictor_index: int, /) -> Array:
        """Return the coefficients that make a linear predictor 1, by least squares."""

    def scale_directions(self, predictor_index: int, normals: Array, /) -> Array:
        """Map (coefficients, k) normal variates to k directions, isotropic in the predictor."""

    def maximize(self, start: Array, free_indices: IntArray, /) -> tuple[Array, float]:
        """Return an approximate maximum over ``free_indices``, and its log-likelihood."""

    def compute_predictors(self, predictor_index: int, coefficients: Array, /) -> Array:
        """Return a linear predictor without offsets for k coefficient vectors, as (k, rows)."""

    def map_rows(
        self, function: Callable[[ObservedRows, Parameters], Array], point: Array, /
    ) -> Array:
        """Apply ``function`` to each block and its parameters, and concatenate the results."""
