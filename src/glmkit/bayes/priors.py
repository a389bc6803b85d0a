"""Prior distributions: immutable records that can be formatted as text and parsed from it."""

import math
import re
from dataclasses import asdict, astuple, dataclass, fields
from numbers import Real
from typing import ClassVar

import numpy as np
from scipy import special

from glmkit.array_types import Array
from glmkit.errors import RequestError, format_suggestion
from glmkit.families import Family
from glmkit.jets import Value, apply_chain_rule, get_value


@dataclass(frozen=True)
class Prior:
    """The distribution of one parameter. On a positive parameter it is truncated at zero."""

    name: ClassVar[str]
    is_proper: ClassVar[bool] = True
    is_positive: ClassVar[bool] = False
    # Whether the tails are polynomial, so that a conflict with the data can create a second mode.
    is_heavy_tailed: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            minimum = -math.inf if field.name == "location" else 0
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            if not (is_number and minimum < value < math.inf):
                raise RequestError(
                    f"The {field.name} of a {self.name} prior is {value!r}. "
                    f"Give a finite number{' above 0' if minimum == 0 else ''}."
                )
            object.__setattr__(self, field.name, float(value))

    def __format__(self, format_spec: str) -> str:
        """Format the prior as `to_prior` parses it, in full precision by default."""
        numbers = ", ".join(
            format(value, format_spec).removesuffix(".0") for value in astuple(self)
        )
        return f"{self.name}({numbers})" if numbers else self.name

    def __str__(self) -> str:
        return format(self)

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        """Return the log density up to a constant. ``hyperparameters`` may be arrays."""
        raise NotImplementedError

    @classmethod
    def compute_smooth_kernel(cls, x: Value, *hyperparameters: Value) -> Value:
        """Return a twice differentiable approximation of `kernel`, for Newton's method."""
        return cls.kernel(x, *hyperparameters)

    def compute_log_constant(self) -> float:
        """Return the term that normalizes `kernel`."""
        raise NotImplementedError

    def compute_positive_mass(self) -> float:
        """Return the probability of a positive value, or 1 if the prior is improper."""
        return 1.0

    def compute_log_density(self, x: Array, is_truncated: bool = False) -> Array:
        """Return the normalized log density, of the part above zero if ``is_truncated``."""
        mass = self.compute_positive_mass() if is_truncated else 1.0
        constant = self.compute_log_constant() - math.log(mass)
        return np.asarray(self.kernel(x, *astuple(self)) + constant)

    def random(self, generator: np.random.Generator, count: int) -> Array:
        raise NotImplementedError

    def draw_positive(self, generator: np.random.Generator, count: int) -> Array:
        """Draw from the prior truncated at zero."""
        return self.random(generator, count)


class LocationScalePrior(Prior):
    """A prior that is symmetric about its ``location``."""

    location: float
    scale: float

    def _compute_standard_cdf(self, z: float) -> float:
        raise NotImplementedError

    def _compute_standard_quantiles(self, probabilities: Array) -> Array:
        raise NotImplementedError

    def compute_positive_mass(self) -> float:
        return self._compute_standard_cdf(self.location / self.scale)

    def draw_positive(self, generator: np.random.Generator, count: int) -> Array:
        # These are upper tail probabilities, which are accurate however little mass is positive.
        probabilities = (1 - generator.random(count)) * self.compute_positive_mass()
        return self.location - self.scale * self._compute_standard_quantiles(probabilities)


@dataclass(frozen=True)
class Normal(LocationScalePrior):
    """A normal prior with the mean ``location`` and the standard deviation ``scale``.

    Examples
    --------
    >>> print(gk.Normal(0, 2.5))
    normal(0, 2.5)
    """

    name = "normal"
    location: float = 0.0
    scale: float = 1.0

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        location, scale = hyperparameters
        z = (location - get_value(x)) / scale
        return apply_chain_rule(x, -0.5 * z * z, lambda: z / scale, lambda: -(scale**-2.0))

    def compute_log_constant(self) -> float:
        return -math.log(self.scale * math.sqrt(2 * math.pi))

    def _compute_standard_cdf(self, z: float) -> float:
        return float(special.ndtr(z))

    def _compute_standard_quantiles(self, probabilities: Array) -> Array:
        return special.ndtri(probabilities)

    def random(self, generator: np.random.Generator, count: int) -> Array:
        return generator.normal(self.location, self.scale, count)


@dataclass(frozen=True)
class StudentT(LocationScalePrior):
    """A Student t prior. Fewer degrees of freedom ``df`` give heavier tails.

    Examples
    --------
    >>> print(gk.StudentT(3, 0, 2.5))
    student_t(3, 0, 2.5)
    """

    name = "student_t"
    is_heavy_tailed = True
    df: float
    location: float = 0.0
    scale: float = 1.0

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        df, location, scale = hyperparameters
        difference, power, width = get_value(x) - location, -1.0 - df, df * scale * scale
        square = difference * difference
        return apply_chain_rule(
            x,
            0.5 * power * np.log1p(square / width),
            lambda: power * difference / (width + square),
            lambda: power * (width - square) / np.square(width + square),
        )

    def compute_log_constant(self) -> float:
        return -math.log(self.scale * math.sqrt(self.df)) - float(special.betaln(self.df / 2, 0.5))

    def _compute_standard_cdf(self, z: float) -> float:
        return float(special.stdtr(self.df, z))

    def _compute_standard_quantiles(self, probabilities: Array) -> Array:
        return special.stdtrit(self.df, probabilities)

    def random(self, generator: np.random.Generator, count: int) -> Array:
        return self.location + self.scale * generator.standard_t(self.df, count)


@dataclass(frozen=True)
class Cauchy(LocationScalePrior):
    """A Cauchy prior: half of it lies within ``scale`` of ``location``, and it has no mean.

    Examples
    --------
    >>> print(gk.Cauchy(0, 2.5))
    cauchy(0, 2.5)
    """

    name = "cauchy"
    is_heavy_tailed = True
    location: float = 0.0
    scale: float = 1.0

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        return StudentT.kernel(x, 1.0, *hyperparameters)

    def compute_log_constant(self) -> float:
        return -math.log(self.scale * math.pi)

    def _compute_standard_cdf(self, z: float) -> float:
        return math.atan2(1, -z) / math.pi

    def _compute_standard_quantiles(self, probabilities: Array) -> Array:
        return -1 / np.tan(np.pi * probabilities)

    def random(self, generator: np.random.Generator, count: int) -> Array:
        return self.location + self.scale * generator.standard_cauchy(count)


@dataclass(frozen=True)
class Laplace(LocationScalePrior):
    """A double exponential prior, which corresponds to the lasso penalty.

    Examples
    --------
    >>> print(gk.Laplace(scale=0.5))
    laplace(0, 0.5)
    """

    name = "laplace"
    location: float = 0.0
    scale: float = 1.0

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        location, scale = hyperparameters
        return -np.abs((x - location) / scale)

    @classmethod
    def compute_smooth_kernel(cls, x: Value, *hyperparameters: Value) -> Value:
        location, scale = hyperparameters
        return -np.sqrt(1 + np.square((x - location) / scale))

    def compute_log_constant(self) -> float:
        return -math.log(2 * self.scale)

    def _compute_standard_cdf(self, z: float) -> float:
        return math.exp(z) / 2 if z < 0 else 1 - math.exp(-z) / 2

    def _compute_standard_quantiles(self, probabilities: Array) -> Array:
        tails = np.minimum(probabilities, 1 - probabilities)
        return np.copysign(np.log(2 * tails), probabilities - 0.5)

    def random(self, generator: np.random.Generator, count: int) -> Array:
        return generator.laplace(self.location, self.scale, count)


class _HalfPrior(Prior):
    """The positive half of a symmetric prior about zero. The last field is the scale."""

    is_positive = True
    _symmetric_class: ClassVar[type[LocationScalePrior]]

    @classmethod
    def kernel(cls, x: Value, *hyperparameters: Value) -> Value:
        return cls._symmetric_class.kernel(x, *hyperparameters[:-1], 0.0, hyperparameters[-1])

    def _to_symmetric_prior(self) -> Prior:
        return self._symmetric_class(**asdict(self))

    def compute_log_constant(self) -> float:
        return self._to_symmetric_prior().compute_log_constant() + math.log(2)

    def random(self, generator: np.random.Generator, count: int) -> Array:
        return np.abs(self._to_symmetric_prior().random(generator, count))


@dataclass(frozen=True)
class HalfNormal(_HalfPrior):
    """The positive half of ``Normal(0, scale)``. It constrains a slope to be positive.

    Examples
    --------
    >>> print(gk.HalfNormal(2))
    half_normal(2)
    """

    name = "half_normal"
    _symmetric_class = Normal
    scale: float = 1.0


@dataclass(frozen=True)
class HalfStudentT(_HalfPrior):
    """The positive half of ``StudentT(df, 0, scale)``. It constrains a slope to be positive.

    Examples
    --------
    >>> print(gk.HalfStudentT(3, 2.5))
    half_student_t(3, 2.5)
    """

    name = "half_student_t"
    _symmetric_class = StudentT
    df: float
    scale: float = 1.0


@dataclass(frozen=True)
class HalfCauchy(_HalfPrior):
    """The positive half of ``Cauchy(0, scale)``. It constrains a slope to be positive.

    Examples
    --------
    >>> print(gk.HalfCauchy(5))
    half_cauchy(5)
    """

    name = "half_cauchy"
    _symmetric_class = Cauchy
    scale: float = 1.0


@dataclass(frozen=True)
class Exponential(Prior):
    """An exponential prior with the mean ``1 / rate``. It constrains a slope to be positive.

    Examples
    --------
    >>> print(gk.Exponential(2))
    exponential(2)
    """

    name = "exponential"
    is_positive = True
    rate: float = 1.0

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        return x * -hyperparameters[0]

    def compute_log_constant(self) -> float:
        return math.log(self.rate)

    def random(self, generator: np.random.Generator, count: int) -> Array:
        return generator.exponential(1 / self.rate, count)


@dataclass(frozen=True)
class Gamma(Prior):
    """A gamma prior with the mean ``shape / rate``. It constrains a slope to be positive.

    The gamma distribution of an outcome is ``family="gamma"``, or `glmkit.families.Gamma`.

    Examples
    --------
    >>> print(gk.Gamma(2, 0.1))
    gamma(2, 0.1)
    """

    name = "gamma"
    is_positive = True
    shape: float
    rate: float = 1.0

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        shape, rate = hyperparameters
        value, power = get_value(x), shape - 1
        return apply_chain_rule(
            x,
            power * np.log(value) - rate * value,
            lambda: power / value - rate,
            lambda: -power / value / value,
        )

    def compute_log_constant(self) -> float:
        return self.shape * math.log(self.rate) - math.lgamma(self.shape)

    def random(self, generator: np.random.Generator, count: int) -> Array:
        return generator.gamma(self.shape, 1 / self.rate, count)


@dataclass(frozen=True)
class LogNormal(Prior):
    """The prior of a positive parameter whose logarithm is ``Normal(location, scale)``.

    Examples
    --------
    >>> print(gk.LogNormal(0, 0.5))
    lognormal(0, 0.5)
    """

    name = "lognormal"
    is_positive = True
    location: float = 0.0
    scale: float = 1.0

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        log_x = np.log(x)
        return Normal.kernel(log_x, *hyperparameters) - log_x

    def compute_log_constant(self) -> float:
        return Normal(self.location, self.scale).compute_log_constant()

    def random(self, generator: np.random.Generator, count: int) -> Array:
        return generator.lognormal(self.location, self.scale, count)


@dataclass(frozen=True)
class LKJ(Prior):
    """A prior of a correlation matrix, with the density ``det(matrix) ** (eta - 1)``.

    See Lewandowski, Kurowicka and Joe, 2009. An ``eta`` of 1 is uniform, and a larger one favors
    weak correlations.

    Examples
    --------
    >>> print(gk.LKJ(2))
    lkj(2)
    """

    name = "lkj"
    eta: float = 1.0

    def compute_shapes(self, size: int) -> Array:
        """Return the shape of each column's partial correlations, which are symmetric betas."""
        return self.eta + (size - 2 - np.arange(size - 1)) / 2

    def compute_log_density(self, x: Array, is_truncated: bool = False) -> Array:
        """Return the log density of correlation matrices with the roots ``x`` (..., size, size)."""
        size = x.shape[-1]
        log_integral = special.betaln(self.compute_shapes(size), 0.5) @ np.arange(size - 1, 0, -1)
        # A draw under a small eta can be singular to machine precision.
        log_determinants = 2 * np.maximum(np.linalg.slogdet(x)[1], math.log(np.finfo(float).tiny))
        return np.asarray((self.eta - 1) * log_determinants - log_integral)

    def draw_roots(self, generator: np.random.Generator, count: int, size: int) -> Array:
        """Draw Cholesky factors of correlation matrices, with shape (count, size, size)."""
        roots, remainders = np.zeros((count, size, size)), np.ones((count, size))
        for column, shape in enumerate(self.compute_shapes(size)):
            fractions = generator.beta(shape, shape, (count, size - column - 1))
            roots[:, column + 1 :, column] = (2 * fractions - 1) * remainders[:, column + 1 :]
            remainders[:, column + 1 :] *= 2 * np.sqrt(fractions * (1 - fractions))
        return roots + remainders[:, :, None] * np.eye(size)


@dataclass(frozen=True)
class Flat(Prior):
    """An improper uniform prior. The posterior is proper only if the data bound the parameter.

    Examples
    --------
    >>> print(gk.Flat())
    flat
    """

    name = "flat"
    is_proper = False

    @staticmethod
    def kernel(x: Value, *hyperparameters: Value) -> Value:
        return x * 0.0

    def compute_log_constant(self) -> float:
        return 0.0


PRIORS: dict[str, type[Prior]] = {
    prior_class.name: prior_class
    for prior_class in (
        *(Normal, StudentT, Cauchy, Laplace, HalfNormal, HalfStudentT, HalfCauchy),
        *(Exponential, Gamma, LogNormal, LKJ, Flat),
    )
}
# Names are compared without case and separators. The others are those of Stan and the literature.
_PRIOR_BY_SPELLING: dict[str, type[Prior]] = {
    **{name.replace("_", ""): prior for name, prior in PRIORS.items()},
    "t": StudentT,
    "halft": HalfStudentT,
    "doubleexponential": Laplace,
    "lkjcorr": LKJ,
    "lkjcorrcholesky": LKJ,
}


def to_prior(value: object) -> Prior:
    """Return ``value`` if it is a prior, or parse text such as "normal(0, 1)" or "flat"."""
    if isinstance(value, Prior):
        return value
    call = isinstance(value, str) and re.fullmatch(r"([\w-]+)\s*(?:\((.*)\))?", value.strip())
    if not call:
        is_family = isinstance(value, Family) or (
            isinstance(value, type) and issubclass(value, Family)
        )
        raise RequestError(
            f"{value!r:.60} is {'a family, ' * is_family}not a prior. Give one such as "
            'gk.Normal(0, 1), gk.Gamma(2, 1), "normal(0, 1)" or "flat".'
        )
    if (spelling := re.sub("[_-]", "", call[1].lower())) not in _PRIOR_BY_SPELLING:
        raise RequestError(
            f"There is no prior named '{call[1]}'. {format_suggestion(call[1], PRIORS)}"
        )
    prior_class: type[Prior] = _PRIOR_BY_SPELLING[spelling]
    names = [field.name for field in fields(prior_class)]
    try:
        numbers = [float(token) for token in call[2].split(",")] if call[2] else []
        # A half prior is often written with its location of 0, as in half_t(3, 0, 2.5).
        if issubclass(prior_class, _HalfPrior) and numbers[len(names) - 1 : -1] == [0]:
            del numbers[-2]
        return prior_class(*numbers)
    except RequestError:
        raise
    except TypeError, ValueError:
        raise RequestError(
            f"The prior '{value}' cannot be parsed. Write {prior_class.name}({', '.join(names)}), "
            "with numbers."
        ) from None
