"""The generative models of `calibration.py`.

Priors, outcomes and likelihoods are computed here with NumPy and SciPy, and not by glmkit, so the
calibration also detects a density that differs from the documented one. A ``values`` dict has the
parameters by name, each with the draws on its first axis.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from scipy import special, stats

# Each prior as glmkit reads it, and a function of a generator that draws from it.
PRIOR_SAMPLERS = {
    "normal(0, 0.6)": lambda generator: generator.normal(0, 0.6),
    "normal(0.3, 1)": lambda generator: generator.normal(0.3, 1),
    "normal(-0.8, 0.7)": lambda generator: generator.normal(-0.8, 0.7),
    "normal(0.5, 0.8)": lambda generator: generator.normal(0.5, 0.8),
    "normal(2.5, 0.5)": lambda generator: generator.normal(2.5, 0.5),
    "normal(0, 0.1)": lambda generator: generator.normal(0, 0.1),
    "student_t(3, 0, 1)": lambda generator: generator.standard_t(3),
    "student_t(3, 0, 2.5)": lambda generator: 2.5 * generator.standard_t(3),
    "exponential(1)": lambda generator: generator.exponential(1),
    "exponential(2)": lambda generator: generator.exponential(1 / 2),
    "gamma(2, 4)": lambda generator: generator.gamma(2, 1 / 4),
    "lognormal(-1, 0.5)": lambda generator: generator.lognormal(-1, 0.5),
}
SLOPE_PRIOR, INTERCEPT_PRIOR = "normal(0, 0.6)", "normal(0.3, 1)"
THRESHOLD_PRIORS = {"0|1": "normal(-0.8, 0.7)", "1|2": "normal(0.5, 0.8)"}
SIGMA_PRIOR, THETA_PRIOR = {"sigma": "exponential(2)"}, {"log(theta)": "normal(0.5, 0.8)"}
# For a key of priors= on the unconstrained scale, the name of the draws and the inverse transform.
TRANSFORMS = {
    "log(theta)": ("theta", np.exp),
    "log(phi)": ("phi", np.exp),
    "log(dispersion)": ("dispersion", np.exp),
    "logit(power)": ("power", lambda value: 1.01 + 0.98 * special.expit(value)),
    "sigma": ("sigma", abs),
}
LKJ_SHAPE = 2
# These priors give no count that is nearly as large.
MAX_COUNT = 10**15


@dataclass(frozen=True)
class Distribution:
    """A SciPy distribution with its ``arguments``. Freezing one takes a millisecond."""

    scipy_family: stats.rv_continuous | stats.rv_discrete
    arguments: tuple

    def draw(self, generator):
        return self.scipy_family.rvs(*self.arguments, random_state=generator)

    def compute_log_density(self, y):
        is_discrete = isinstance(self.scipy_family, stats.rv_discrete)
        function = self.scipy_family.logpmf if is_discrete else self.scipy_family.logpdf
        return function(y, *self.arguments)


@dataclass(frozen=True)
class Categorical:
    """Categories 0, 1, ..., whose ``probabilities`` have the shape (categories, draws, rows)."""

    probabilities: np.ndarray

    def draw(self, generator):
        uniforms = generator.random(self.probabilities.shape[1:])
        return (uniforms > self.probabilities.cumsum(0)[:-1]).sum(0)

    def compute_log_density(self, y):
        return np.log(np.choose(y.astype(int), self.probabilities))


@dataclass(frozen=True)
class ZeroInflated:
    counts: Distribution
    zero_probability: np.ndarray

    def draw(self, generator):
        is_structural = generator.random(self.zero_probability.shape) < self.zero_probability
        return np.where(is_structural, 0, self.counts.draw(generator))

    def compute_log_density(self, y):
        log_mass = np.log1p(-self.zero_probability) + self.counts.compute_log_density(y)
        return np.where(y > 0, log_mass, np.logaddexp(log_mass, np.log(self.zero_probability)))


@dataclass(frozen=True)
class Hurdle:
    counts: Distribution
    positive_probability: np.ndarray

    def draw(self, generator):
        shape, zero_mass = self.positive_probability.shape, self.counts.compute_log_density(0)
        tail_probabilities = -np.expm1(zero_mass) * generator.random(shape)
        positive = self.counts.scipy_family.isf(tail_probabilities, *self.counts.arguments)
        return np.where(generator.random(shape) < self.positive_probability, positive, 0)

    def compute_log_density(self, y):
        log_normalizer = np.log(-np.expm1(self.counts.compute_log_density(0)))
        truncated = self.counts.compute_log_density(y) - log_normalizer
        probability = self.positive_probability
        return np.where(y > 0, np.log(probability) + truncated, np.log1p(-probability))


@dataclass(frozen=True)
class CompoundPoisson:
    """A sum of gamma variates, whose number is Poisson: Tweedie's distribution."""

    rate: np.ndarray
    shape: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_moments(cls, mean, power, dispersion):
        rate = mean ** (2 - power) / (dispersion * (2 - power))
        return cls(rate, (2 - power) / (power - 1), dispersion * (power - 1) * mean ** (power - 1))

    def draw(self, generator):
        return generator.gamma(generator.poisson(self.rate) * self.shape, self.scale)

    def compute_log_density(self, y):
        counts = np.arange(1, 2 * self.rate.max() + 20)[:, None, None]
        ratio = np.where(y > 0, y, 1) / self.scale
        log_terms = counts * (np.log(self.rate) + self.shape * np.log(ratio))
        log_terms -= special.gammaln(counts + 1) + special.gammaln(counts * self.shape)
        log_series = special.logsumexp(log_terms, 0) - ratio - np.log(ratio * self.scale)
        return np.where(y > 0, log_series, 0) - self.rate


def build_poisson(eta):
    return Distribution(stats.poisson, (np.exp(eta),))


def build_negbin(eta, theta):
    return Distribution(stats.nbinom, (theta, special.expit(np.log(theta) - eta)))


def build_ordinal(eta, **thresholds):
    cumulative = [special.expit(threshold - eta) for threshold in thresholds.values()]
    return Categorical(np.diff(cumulative, axis=0, prepend=0, append=1))


@dataclass(frozen=True)
class OutcomeModel:
    """A family, whose ``build_distribution`` takes the linear predictors and the scalars by name.

    ``prefixes`` has the prefix of each predictor's coefficients. An outcome is used only if
    ``is_usable`` accepts it; a rule that depends on the outcome alone keeps the ranks uniform.
    """

    build_distribution: Callable
    scalar_priors: dict[str, str] = field(default_factory=dict)
    prefixes: tuple[str, ...] = ("",)
    link: str | None = None
    is_usable: Callable = lambda y: np.ptp(y) > 0 and y.max() < MAX_COUNT


def has_all_categories(y):
    return len(set(y)) == 3


def build_two_part_model(mixture_type, build_counts, scalar_priors):
    return OutcomeModel(
        lambda eta, zero_eta, **scalars: mixture_type(
            build_counts(eta, **scalars), special.expit(zero_eta)
        ),
        scalar_priors,
        prefixes=("count:", "zero:"),
        is_usable=lambda y: y.min() == 0 < y.max() < MAX_COUNT,
    )


OUTCOME_MODELS = {
    "gaussian": OutcomeModel(
        lambda eta, sigma: Distribution(stats.norm, (eta, sigma)), SIGMA_PRIOR
    ),
    "binomial": OutcomeModel(lambda eta: Distribution(stats.bernoulli, (special.expit(eta),))),
    "poisson": OutcomeModel(build_poisson),
    # Under an inverse link, most draws from these priors would give some row a negative mean.
    "gamma": OutcomeModel(
        lambda eta, sigma: Distribution(stats.gamma, (sigma**-2, 0, np.exp(eta) * sigma**2)),
        SIGMA_PRIOR,
        link="log",
        is_usable=lambda y: y.min() > 0,
    ),
    "inverse_gaussian": OutcomeModel(
        lambda eta, sigma: Distribution(stats.invgauss, (np.exp(eta) * sigma**2, 0, sigma**-2)),
        SIGMA_PRIOR,
        link="log",
    ),
    "negbin": OutcomeModel(build_negbin, THETA_PRIOR),
    "tweedie": OutcomeModel(
        lambda eta, power, dispersion: CompoundPoisson.from_moments(np.exp(eta), power, dispersion),
        dict.fromkeys(["logit(power)", "log(dispersion)"], "normal(0.5, 0.8)"),
    ),
    "beta": OutcomeModel(
        lambda eta, phi: Distribution(
            stats.beta, (phi * special.expit(eta), phi * special.expit(-eta))
        ),
        {"log(phi)": "normal(2.5, 0.5)"},
        is_usable=lambda y: y.min() > 0 and y.max() < 1,
    ),
    "zero_inflated_poisson": build_two_part_model(ZeroInflated, build_poisson, {}),
    "zero_inflated_negbin": build_two_part_model(ZeroInflated, build_negbin, THETA_PRIOR),
    "hurdle_poisson": build_two_part_model(Hurdle, build_poisson, {}),
    "hurdle_negbin": build_two_part_model(Hurdle, build_negbin, THETA_PRIOR),
    "ordinal": OutcomeModel(build_ordinal, THRESHOLD_PRIORS, is_usable=has_all_categories),
    "multinomial": OutcomeModel(
        lambda *etas: Categorical(special.softmax([0 * etas[0], *etas], 0)),
        prefixes=("1:", "2:"),
        is_usable=has_all_categories,
    ),
}


@dataclass(frozen=True)
class GroupTerm:
    """Correlated effects of ``columns``, in each of the predictors ``predictor_indices``.

    Row i has the level ``i // run_length % level_count`` of ``factor``.
    """

    factor: str
    level_count: int
    run_length: int
    columns: tuple[str, ...] = ("1",)
    predictor_indices: tuple[int, ...] = (0,)

    @property
    def effects(self):
        return [(index, column) for index in self.predictor_indices for column in self.columns]


@dataclass(frozen=True)
class Case:
    """A model of ``row_count`` rows, in which every standard deviation has ``sd_prior``."""

    family: str
    row_count: int = 30
    group_terms: tuple[GroupTerm, ...] = ()
    sd_prior: str | None = None

    @property
    def outcome_model(self):
        return OUTCOME_MODELS[self.family]

    @property
    def formula(self):
        parts = [["x", "treated"], ["x"]][: 1 + ("zero:" in self.outcome_model.prefixes)]
        for term in self.group_terms:
            parts[term.predictor_indices[0]].append(f"({' + '.join(term.columns)} | {term.factor})")
        return "y ~ " + " | ".join(map(" + ".join, parts))

    @property
    def priors(self):
        priors = {"slopes": SLOPE_PRIOR, "Intercept": INTERCEPT_PRIOR}
        if self.group_terms:
            priors["sd"] = self.sd_prior
        if any(len(term.effects) > 1 for term in self.group_terms):
            priors["cor"] = f"lkj({LKJ_SHAPE})"
        return priors | self.outcome_model.scalar_priors

    @property
    def scalar_names(self):
        keys = self.outcome_model.scalar_priors
        return [TRANSFORMS[key][0] if key in TRANSFORMS else key for key in keys]

    def draw_predictors(self, generator):
        """Draw the columns. None is centered, so a prior at the wrong origin is detected."""
        indices = np.arange(self.row_count)
        data = {
            "x": generator.normal(1, 1, self.row_count),
            "z": generator.normal(-0.3, 0.5, self.row_count),
            "treated": 1.0 * generator.permutation(indices % 5 == 0),
        }
        for term in self.group_terms:
            data[term.factor] = indices // term.run_length % term.level_count
        return data

    def draw_parameters(self, generator, data):
        """Draw ``values`` with one draw from the priors. Thresholds may be unordered."""
        values = {}
        for prefix in self.outcome_model.prefixes:
            columns = ["x"] if prefix == "zero:" else ["x", "treated"]
            slopes = {column: PRIOR_SAMPLERS[SLOPE_PRIOR](generator) for column in columns}
            values |= {prefix + column: slope for column, slope in slopes.items()}
            shift = sum(slope * data[column].mean() for column, slope in slopes.items())
            if self.family != "ordinal":
                values[prefix + "Intercept"] = PRIOR_SAMPLERS[INTERCEPT_PRIOR](generator) - shift
        for key, prior in self.outcome_model.scalar_priors.items():
            name, transform = TRANSFORMS.get(key, (key, lambda threshold: threshold + shift))
            values[name] = transform(PRIOR_SAMPLERS[prior](generator))
        for term in self.group_terms:
            size = len(term.effects)
            sds = np.abs([PRIOR_SAMPLERS[self.sd_prior](generator) for _ in range(size)])
            # The correlation matrix of a Wishart variate with these degrees of freedom is LKJ.
            normals = generator.standard_normal((size, 2 * LKJ_SHAPE + size - 1))
            rows = sds[:, None] * normals / np.linalg.norm(normals, axis=1, keepdims=True)
            values[f"covariance({term.factor})"] = rows @ rows.T
            spherical = generator.standard_normal((rows.shape[1], term.level_count))
            values[f"effects({term.factor})"] = rows @ spherical
        return {name: np.array([value]) for name, value in values.items()}

    def compute_predictors(self, values, data):
        """Compute each linear predictor, with shape (draws, rows)."""
        columns = data | dict.fromkeys(["1", "Intercept"], np.ones(self.row_count))
        predictors = [
            sum(
                np.outer(values[prefix + name], column)
                for name, column in columns.items()
                if prefix + name in values
            )
            for prefix in self.outcome_model.prefixes
        ]
        for term in self.group_terms:
            effects = values[f"effects({term.factor})"][..., data[term.factor]]
            for effect_index, (predictor_index, column) in enumerate(term.effects):
                predictors[predictor_index] += effects[:, effect_index] * columns[column]
        return predictors

    def build_distribution(self, values, data):
        scalars = {name: values[name][:, None] for name in self.scalar_names}
        predictors = self.compute_predictors(values, data)
        return self.outcome_model.build_distribution(*predictors, **scalars)

    def simulate(self, generator):
        """Return the data, the true ``values``, and the number of unusable outcomes before them."""
        data, unusable_count = self.draw_predictors(generator), 0
        while True:
            values = self.draw_parameters(generator, data)
            if self.family == "ordinal" and values["0|1"] >= values["1|2"]:
                continue
            y = self.build_distribution(values, data).draw(generator).ravel().astype(float)
            if self.outcome_model.is_usable(y):
                return data | {"y": y}, values, unusable_count
            unusable_count += 1

    def compute_test_quantities(self, values, data):
        """Compute the quantities whose ranks are tested, each with shape (draws,)."""
        quantities = {name: value for name, value in values.items() if value.ndim == 1}
        log_densities = self.build_distribution(values, data).compute_log_density(data["y"])
        quantities["log_likelihood"] = log_densities.sum(1)
        for term in self.group_terms:
            factor, indices = term.factor, range(len(term.effects))
            covariance, effects = values[f"covariance({factor})"], values[f"effects({factor})"]
            sds = np.sqrt(covariance.diagonal(0, 1, 2))
            for i in indices:
                quantities[f"sd({factor}, {i})"] = sds[:, i]
                quantities[f"effect({factor}, {i})"] = effects[:, i, 0]
            for i, j in combinations(indices, 2):
                quantities[f"cor({factor}, {i}, {j})"] = covariance[:, i, j] / sds[:, i] / sds[:, j]
            # This detects effects that are inconsistent with the covariance of the same draw.
            products = effects * np.linalg.solve(covariance, effects)
            quantities[f"mahalanobis({factor})"] = products.sum((1, 2))
        return quantities


SINGLE_LEVEL_CASES = {family: Case(family) for family in OUTCOME_MODELS}

FIVE_GROUPS, PAIRS = (GroupTerm("g", 5, 6),), (GroupTerm("g", 20, 2),)
CROSSED = (GroupTerm("g", 8, 5), GroupTerm("h", 5, 1))
NESTED = (GroupTerm("g", 5, 9), GroupTerm("h", 15, 3))
TWO_EFFECTS = (GroupTerm("g", 8, 6, ("1", "x")),)
THREE_EFFECTS = (GroupTerm("g", 8, 6, ("1", "x", "z")),)
BOTH_PARTS = (GroupTerm("g", 8, 5), GroupTerm("h", 5, 1, predictor_indices=(1,)))
BOTH_CATEGORIES = (GroupTerm("g", 5, 8, predictor_indices=(0, 1)),)
MULTILEVEL_CASES = {
    "gaussian/five_groups": Case("gaussian", 30, FIVE_GROUPS, "student_t(3, 0, 2.5)"),
    "gaussian/crossed": Case("gaussian", 40, CROSSED, "exponential(1)"),
    "gaussian/three_effects": Case("gaussian", 48, THREE_EFFECTS, "exponential(1)"),
    "binomial/pairs": Case("binomial", 40, PAIRS, "student_t(3, 0, 2.5)"),
    "binomial/crossed": Case("binomial", 40, CROSSED, "student_t(3, 0, 1)"),
    "binomial/three_effects": Case("binomial", 48, THREE_EFFECTS, "exponential(1)"),
    "poisson/small_sd": Case("poisson", 30, FIVE_GROUPS, "normal(0, 0.1)"),
    "poisson/two_effects": Case("poisson", 48, TWO_EFFECTS, "exponential(2)"),
    "gamma/nested": Case("gamma", 45, NESTED, "exponential(2)"),
    "inverse_gaussian/five_groups": Case("inverse_gaussian", 30, FIVE_GROUPS, "gamma(2, 4)"),
    "negbin/nested": Case("negbin", 45, NESTED, "exponential(2)"),
    "tweedie/five_groups": Case("tweedie", 30, FIVE_GROUPS, "exponential(2)"),
    "beta/pairs": Case("beta", 40, PAIRS, "lognormal(-1, 0.5)"),
    "zero_inflated_poisson/both_parts": Case(
        "zero_inflated_poisson", 40, BOTH_PARTS, "exponential(2)"
    ),
    "zero_inflated_negbin/five_groups": Case(
        "zero_inflated_negbin", 30, FIVE_GROUPS, "exponential(2)"
    ),
    "hurdle_poisson/both_parts": Case("hurdle_poisson", 40, BOTH_PARTS, "exponential(2)"),
    "hurdle_negbin/five_groups": Case("hurdle_negbin", 30, FIVE_GROUPS, "exponential(2)"),
    "ordinal/two_effects": Case("ordinal", 48, TWO_EFFECTS, "exponential(1)"),
    "multinomial/five_groups": Case("multinomial", 40, BOTH_CATEGORIES, "exponential(1)"),
}
