"""The interface between a likelihood and the rest of the library."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import ClassVar, Self

import numpy as np

from glmkit.array_types import Array
from glmkit.data.columns import Column, Factor, Level, format_level
from glmkit.errors import (
    DataError,
    Message,
    Option,
    RequestError,
    format_list,
    format_suggestion,
    validate_choice,
)
from glmkit.families.advice import FamilyAdvice
from glmkit.families.links import LINKS, LOGIT, Link
from glmkit.families.parameters import (
    DistributionParameter,
    DistributionRole,
    DistributionStructure,
    PredictorDomain,
    declare_mean,
    derive_structure,
)
from glmkit.families.records import (
    ODDS_RATIO,
    BatchKernel,
    InitializationProblem,
    InvalidOutcomes,
    ObservedRows,
    OutcomeSummary,
    Parameters,
    PredictorSpec,
    Recession,
    ResponseFunction,
    Scalar,
    Support,
)
from glmkit.jets import Jet, Value, seed_jets


@dataclass(frozen=True)
class Family:
    """The log-likelihood of one row, as a function of linear predictors and scalars.

    A subclass needs ``name``, ``links`` and `kernel`. The kernel is NumPy arithmetic, which is
    differentiated automatically. The defaults describe one linear predictor, for the mean. The
    argument ``parameters`` of each method has the linear predictors and then the `scalars`.

    Attributes
    ----------
    name
        The name that summaries and saved models use.
    links
        The names of the supported links, the default first.
    support
        The valid outcomes.
    """

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]] = ("identity",)
    support: ClassVar[Support] = Support()

    # Whether a numeric outcome is treated as categories.
    is_categorical: ClassVar[bool] = False
    # Whether the outcome may be successes out of several trials.
    is_trial_based: ClassVar[bool] = False
    is_ordered: ClassVar[bool] = True
    # Whether the square root of the dispersion is the standard deviation of every outcome.
    has_residual_sd: ClassVar[bool] = False
    # False for a quasi family, which has only a mean and a variance.
    has_likelihood: ClassVar[bool] = True
    # In a mixture, the linear predictor whose increase makes one outcome certain.
    mixing_predictor_index: ClassVar[int | None] = None
    # The part= that predicts on the scale of one observation, if the default does not.
    observation_part: ClassVar[str | None] = None
    # The name of the exponentiated coefficients, for each link under which they are ratios.
    ratio_names: ClassVar[Mapping[str, str]] = {"log": "mean ratio", "logit": ODDS_RATIO}
    _batch_element_count: ClassVar[int] = 65_536

    link: Link = field(default=None, kw_only=True)  # type: ignore[assignment]
    outcome: OutcomeSummary = field(default=OutcomeSummary(""), kw_only=True, repr=False)

    def __init_subclass__(cls) -> None:
        """Replace the closed forms that a custom likelihood inherits by the general methods."""
        members = vars(cls)
        if cls.__module__.startswith("glmkit.") or not members.keys() & {"kernel", "mean"}:
            return
        general_members = (
            Family.compute_derivatives,
            Family.compute_total_and_derivatives,
            Family.compute_information_hessian,
            Family.compute_deviance,
            Family.batch_kernel,
            Family.compiled_batch_kernel,
            Family.is_information_observed,
            Family.is_saturated_log_likelihood_zero,
            Family.is_linear_normal,
        )
        for name, member in vars(Family).items():
            if member in general_members and name not in members:
                setattr(cls, name, member)

    def __post_init__(self) -> None:
        link: object = self.link
        if not isinstance(link, Link):
            name = self.links[0] if link is None else link
            if not (isinstance(name, str) and name in LINKS and LINKS[name].name in self.links):
                validate_choice("link", name, self.links, prefix=f"For the {self.name} family, ")
            object.__setattr__(self, "link", LINKS[str(name)])

    # The distribution's parameters. A family declares them once, and the rest is derived.

    def _declare_parameters(self) -> tuple[DistributionParameter, ...]:
        return (self._declare_mean(),)

    def _declare_mean(self) -> DistributionParameter:
        return declare_mean(self.link, self.support.bounds, self.ratio_names.get(self.link.name))

    @cached_property
    def _structure(self) -> DistributionStructure:
        return derive_structure(self._declare_parameters())

    @property
    def part_names(self) -> tuple[str, ...]:
        """The names of the formula's right-hand sides. An omitted one repeats the first."""
        return self._structure.part_names

    @property
    def predictors(self) -> tuple[PredictorSpec, ...]:
        """The linear predictors: one for each parameter that a part of the formula models."""
        return self._structure.predictors

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        """The estimated parameters that are common to all rows, on an unconstrained scale."""
        return self._structure.scalars

    @property
    def has_pearson_dispersion(self) -> bool:
        """Whether the variance has a factor that is estimated from Pearson's statistic."""
        return self._structure.has_pearson_dispersion

    @property
    def threshold_indices(self) -> tuple[int, ...]:
        """The indices in ``parameters`` of the scalars that replace the intercept."""
        if not (scalars := self.scalars):
            return ()
        indexed = enumerate(scalars, len(self.predictors))
        return tuple([index for index, scalar in indexed if scalar.threshold])

    @cached_property
    def domain(self) -> PredictorDomain:
        """The valid values of the linear predictors."""
        return PredictorDomain.from_intervals(*[predictor.domain for predictor in self.predictors])

    def _compute_parameter(self, name: str, parameters: Parameters) -> Value:
        """Return the named parameter, whatever its formula. A Pearson dispersion is 1."""
        parameter = self._structure.parameters_by_name[name]
        if (index := self._structure.indices.get(name)) is not None:
            return parameter.link.mean(parameters[index])
        return 1.0 if parameter.fixed_value is None else parameter.fixed_value

    def _compute_linked_parameter(self, name: str, parameters: Parameters) -> Value:
        """Return `_compute_parameter` on the scale of the parameter's link."""
        if (index := self._structure.indices.get(name)) is not None:
            return parameters[index]
        link = self._structure.parameters_by_name[name].link
        return link.predictor(self._compute_parameter(name, parameters))

    def auxiliary(self, scalars: Parameters) -> dict[str, Value]:
        """Return the values that a summary reports beside the coefficients, such as theta."""
        parameters = [*[0.0] * len(self.predictors), *scalars]
        return {
            parameter.name: self._compute_parameter(parameter.name, parameters)
            for parameter in self._structure.parameters
            if parameter.role is DistributionRole.AUXILIARY
            and not (parameter.part or parameter.is_pearson)
        }

    def convert_dispersion(self, dispersion: Value) -> dict[str, Value]:
        """Return the conventional form of a Pearson dispersion that a mixed model estimates."""
        return (
            {"residual_sd": dispersion**0.5} if self.has_residual_sd else {"dispersion": dispersion}
        )

    def fix_scalars(self, scalars: Parameters) -> Family:
        """Return the family in which deviances are compared, such as this one at a fixed theta."""
        return self

    @property
    def has_null_deviance(self) -> bool:
        """Whether the null model's deviance is on the same scale as this model's."""
        return not any(
            parameter.part and parameter.role is DistributionRole.AUXILIARY
            for parameter in self._structure.parameters
        )

    def build_limiting_family(self) -> Family | None:
        """Return the family that this one tends to as one scalar reaches its boundary."""
        return None

    # The outcome

    def bind_outcome(self, outcome: OutcomeSummary, part_count: int, has_trials: bool) -> Self:
        """Return this family for an ``outcome``, in a formula with ``part_count`` parts.

        An outcome that the family cannot model raises a `DataError`.
        """
        if (levels := outcome.levels) is not None and not self.is_categorical:
            if not (set(levels) <= {False, True} and isinstance(levels[0], bool)):
                raise DataError(
                    f"The outcome '{outcome.label}' has categories ({format_list(levels, 5)}), "
                    f"but the {self.name} family needs {self.support.description}.\nUse the "
                    "binomial family for two categories, and ordinal or multinomial for more."
                )
            mean = outcome.level_counts[-1] / sum(outcome.level_counts) * bool(levels[-1])
            outcome = OutcomeSummary(
                outcome.label,
                minimum=0,
                maximum=1,
                mean=mean,
                variance=0.25,
                zero_fraction=1 - mean,
            )
        return replace(self, outcome=outcome)

    def build_observed_rows(
        self, y: Column, trials: Array | None, weights: Array | None, frequency: Array | None
    ) -> ObservedRows:
        """Encode a block's outcome for the likelihood, without validating its values."""
        if isinstance(y, Factor):
            codes = y.recode(self.outcome.levels or (False, True)).codes
            y = np.where(codes < 0, np.nan, codes.astype(np.float64))
        return ObservedRows(y, trials=trials, precision_weights=weights, frequency=frequency)

    def find_invalid_outcomes(self, rows: ObservedRows) -> InvalidOutcomes | None:
        """Return the outcomes that are outside the support, or None if there are none."""
        mask = self.support.is_outside(rows.y)
        if not np.count_nonzero(mask):
            return None
        reason = f"the {self.name} family needs {self.support.description}."
        if self.support.remedy:
            reason = Message(t"{reason}\n{self.support.remedy}")
        return InvalidOutcomes(values=rows.y, mask=mask, reason=reason)

    def to_input_scale(self, rows: ObservedRows, y: Value) -> Value:
        """Convert ``y`` from the encoding of ``rows.y`` to the scale of the user's outcome."""
        return y

    def to_mean_scale(self, y: Array) -> Array:
        """Convert ``y`` from the encoding of ``rows.y`` to the scale of `mean`."""
        return y

    def count_outcomes_per_unit(self, rows: ObservedRows) -> Value:
        """Return the number of possible outcomes per unit of ``rows.y``; None if continuous."""
        return 1.0 if self.support.whole else None

    # The likelihood

    def kernel(self, y: Array, parameters: Parameters) -> Value:
        """Return each row's log-likelihood at unit weight and dispersion, up to terms in y only."""
        raise self.build_unsupported_error("log-likelihood", "kernel")

    def bind_rows(self, rows: ObservedRows) -> Family:
        """Return the family whose `kernel` and derivatives apply to ``rows``.

        It differs from this one only if a precision weight is not just a factor of the kernel.
        """
        return self

    def compute_derivatives(self, y: Array, parameters: Parameters, order: int) -> Jet:
        """Return `kernel` with its derivatives in the parameters, up to ``order`` 1, 2 or 3.

        A third derivative is computed if at least two of its indices are linear predictors, which
        is what the gradient of the Laplace approximation needs. The others may be NaN.
        """
        jet: Jet = self.kernel(y, seed_jets(parameters, order))
        return jet

    def compute_total_and_derivatives(
        self, y: Array, parameters: Parameters, order: int, weight: Array | None
    ) -> tuple[float, Jet]:
        """Return the weighted sum of `kernel`, and its derivatives as a jet of undefined value."""
        jet = self.compute_derivatives(y, parameters, order)
        if order == 3 and jet.third is None:
            # A subclass has closed forms only to the second order.
            jet = Family.compute_derivatives(self, y, parameters, order)
        terms = np.asarray(jet.value if weight is None else jet.value * weight)
        return (np.add.reduce(terms, None) if terms.ndim else terms[()] * len(y)), jet

    @property
    def batch_kernel(self) -> BatchKernel:
        """The sum of `kernel` over rows, for many parameter vectors at once."""
        return BatchKernel(
            sum_rows=self._sum_kernel,
            compute_scores=lambda y, parameters: self.compute_derivatives(y, parameters, 1).first,
            max_element_count=self._batch_element_count,
        )

    @property
    def compiled_batch_kernel(self) -> BatchKernel:
        """`batch_kernel`, or a faster one for a computation that repays the import of Numba."""
        return self.batch_kernel

    def _sum_kernel(self, y: Array, parameters: Parameters, weight: Array | None) -> Array:
        terms = self.kernel(y, parameters)
        return np.asarray(terms.sum(1) if weight is None else np.dot(terms, weight))

    @property
    def is_information_observed(self) -> bool:
        """Whether standard errors use the observed information, and not the expected."""
        return True

    def compute_information_hessian(
        self, y: Array, parameters: Parameters
    ) -> dict[tuple[int, int], Value]:
        """Return the second derivatives, observed or expected, that standard errors use."""
        return self.compute_derivatives(y, parameters, 2).second or {}

    def log_density(self, rows: ObservedRows, parameters: Parameters, dispersion: Value) -> Value:
        """Return each row's full log-likelihood, with its weights and trials but not frequency."""
        return rows.precision * self.kernel(rows.y, parameters)

    def to_likelihood_rows(self, rows: ObservedRows) -> ObservedRows:
        """Return ``rows`` with the weights that the reported log-likelihood uses."""
        return rows

    def unit_deviance(self, y: Array, parameters: Parameters) -> Value:
        """Return each row's deviance at unit weight."""
        # The saturated model has a mean of y, or the nearest mean that the link allows.
        saturated = np.nan_to_num(self.link.predictor(y), nan=np.nan, posinf=35.0, neginf=-35.0)
        return 2 * (self.kernel(y, [saturated, *parameters[1:]]) - self.kernel(y, parameters))

    def compute_deviance(self, rows: ObservedRows, parameters: Parameters) -> float:
        """Return the weighted sum of `unit_deviance` over a block of fitted rows."""
        deviances, weight = self.unit_deviance(rows.y, parameters), rows.kernel_weight
        return float((deviances if weight is None else deviances * weight).sum())

    @property
    def is_saturated_log_likelihood_zero(self) -> bool:
        """Whether the log-likelihood equals minus half the deviance."""
        return False

    # Maximization

    @property
    def has_local_maxima(self) -> bool:
        """Whether the likelihood can be multimodal, so that every initial point must be tried."""
        return False

    def is_concave_at(self, scalars: Parameters) -> bool:
        """Test whether the log-likelihood is concave in the coefficients at these ``scalars``."""
        return not self.has_local_maxima

    @property
    def saturation_distance(self) -> float:
        """The change in a parameter beyond which the likelihood equals its limit."""
        return self.link.saturation_distance

    def compute_initial_values(self, rows: ObservedRows) -> list[list[Value]]:
        """Return candidates for each row's parameters, the most promising first.

        The values of a linear predictor are regressed on its terms, and those of a scalar averaged.
        """
        mean = self.outcome.mean
        scalars = [0.0] * len(self.scalars)
        return [[self.link.predictor(value), *scalars] for value in ((rows.y + mean) / 2, mean)]

    def iter_initial_points(self, problem: InitializationProblem) -> Iterator[Array]:
        """Yield parameter vectors from which to maximize, the most promising first."""
        # Most fits need only the first, so the candidates are counted after it.
        yield problem.regress_candidate(0)
        yield from map(problem.regress_candidate, range(1, problem.candidate_count))

    def recessions(self, y: Array) -> list[Recession]:
        """Return the conditions that define separation; none if it cannot occur."""
        return []

    # The distribution

    def mean(self, parameters: Parameters) -> Value:
        """Return each row's expected outcome."""
        return self.link.mean(parameters[0])

    def variance(self, parameters: Parameters) -> Value:
        """Return each row's variance at unit weight and dispersion."""
        raise self.build_unsupported_error("variance", "variance")

    def cdf(
        self, rows: ObservedRows, parameters: Parameters, dispersion: Value
    ) -> tuple[Value, Value]:
        """Return ``P(Y < rows.y)`` and ``P(Y <= rows.y)``."""
        raise self.build_unsupported_error("distribution function", "cdf")

    def random(
        self,
        generator: np.random.Generator,
        rows: ObservedRows,
        parameters: Parameters,
        dispersion: Value,
    ) -> Value:
        """Draw new outcomes for ``rows``, encoded as ``rows.y`` is."""
        raise self.build_unsupported_error("random variate generator", "random")

    @property
    def is_linear_normal(self) -> bool:
        """Whether this is the normal linear model, whose prediction errors are exactly t."""
        return False

    def compute_residual_signs(self, y: Array, parameters: Parameters) -> Value:
        """Return values with the sign of ``y`` minus its mean."""
        return y - self.mean(parameters)

    def compute_pearson_residuals(self, y: Array, parameters: Parameters) -> Value:
        """Return each row's Pearson residual at unit weight."""
        residuals = y - self.mean(parameters)
        # A separated row has zero residual and zero variance.
        is_zero = np.square(residuals) == 0
        return np.where(is_zero, 0.0, residuals / np.sqrt(self.variance(parameters)))

    def compute_squared_pearson_residuals(self, y: Array, parameters: Parameters) -> Value:
        """Return each row's contribution to Pearson's chi-squared at unit weight."""
        return np.square(self.compute_pearson_residuals(y, parameters))

    # The targets of predictions

    def build_response(
        self, part: str | None, outcomes: Sequence[Level] | None
    ) -> ResponseFunction:
        """Return the quantity that ``part=`` and ``outcome=`` select; by default, the mean."""
        if part is not None:
            validate_choice("part", part, self.part_names, prefix=f"For the {self.name} family, ")
        if outcomes is not None:
            return self._build_count_response(outcomes)
        for parameter in self._structure.parameters if part else ():
            if parameter.part == part and parameter.role is DistributionRole.AUXILIARY:
                return self._build_auxiliary_response(parameter)
        low, high = self.support.bounds
        return ResponseFunction(
            f"mean of {self.outcome.label}",
            lambda parameters: [self.mean(parameters)],
            link=self.link,
            low=low,
            high=high,
            predictor_index=0 if type(self).mean is Family.mean else None,
        )

    def _build_auxiliary_response(self, parameter: DistributionParameter) -> ResponseFunction:
        return ResponseFunction(
            f"{parameter.part} of {self.outcome.label}",
            lambda parameters: [self._compute_parameter(parameter.name, parameters)],
            link=parameter.link,
            low=0.0,
            predictor_index=self._structure.indices[parameter.name],
        )

    def _build_count_response(self, outcomes: Sequence[Level]) -> ResponseFunction:
        """Return the probability of each count in ``outcomes``, if the support is integers."""
        support = self.support
        if not (support.whole and self.has_likelihood):
            feature = Message(t"probabilities of single outcomes; omit {Option('outcome')}")
            raise self.build_unsupported_error(feature)
        counts = to_counts(outcomes, support.description, support.low, support.high)
        rows = [ObservedRows(np.array([float(count)])) for count in counts]
        return ResponseFunction(
            f"probability of each count of {self.outcome.label}",
            lambda parameters: [np.exp(self.log_density(row, parameters, 1.0)) for row in rows],
            outcomes=counts,
            link=LOGIT,
            low=0.0,
            high=1.0,
        )

    # Messages

    @property
    def advice(self) -> FamilyAdvice:
        """The recommendations for a failed fit or check."""
        return FamilyAdvice()

    def format_summary_items(self) -> list[tuple[str, str]]:
        """Return the labels and values that describe the outcome in a summary."""
        return []

    def build_unsupported_error(self, feature: str, method: str | None = None) -> RequestError:
        """Return the error for a missing ``feature``, which defining ``method`` would add."""
        if self.has_likelihood:
            remedy = f" Define the method {method}() in its class." if method else ""
            return RequestError(t"The {self.name} family has no {feature}.{remedy}")
        return RequestError(
            t"The {self.name} family defines only a mean and a variance, so it has no {feature}.\n"
            t"Use a family with a distribution, such as negbin for counts or beta for proportions."
        )


def to_counts(
    outcomes: Sequence[object], description: str, low: float = 0.0, high: float = np.inf
) -> tuple[int, ...]:
    """Convert the values of ``outcome=`` to integers, which must be from ``low`` to ``high``."""
    values = [float(value) if isinstance(value, Real) else np.nan for value in outcomes]
    if not values or not all(value.is_integer() and low <= value <= high for value in values):
        raise RequestError(
            t"{Option('outcome')} is {list(outcomes)!r}, but this family has {description}.\n"
            t"Give one or more of those, such as {Option('outcome', 0)}."
        )
    return tuple(map(int, values))


def find_level_index(argument: str, value: Level, levels: Sequence[Level]) -> int:
    """Return the index of the category ``value``, which may also be given by its label."""
    labels = [format_level(level) for level in levels]
    if np.ndim(value) == 0 and value in levels:
        return levels.index(value)
    if isinstance(value, str | Real) and str(value) in labels:
        return labels.index(str(value))
    raise RequestError(
        t"{Option(argument, value)} is not a category of the outcome. "
        t"{format_suggestion(value, labels)}"
    )


def to_positive_option(name: str, value: object) -> float | None:
    """Convert the option ``name`` to a positive, finite float. None means that it is estimated."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise RequestError(
            f"{name} is {value!r}. Give a finite number above 0, or omit it to estimate it."
        )
    return float(value)
