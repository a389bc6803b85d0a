"""The rate at which each check reports a problem, in true models and in misspecified ones.

    python validation/checks.py GROUP [--only TEXT] [--runs N] [--bayes]

GROUP is true, faults, true-designs, faulty-designs, trivial or priors.
Every data set is seeded by its scenario's name and number, so the rates can be reproduced.
"""

import argparse
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy import special

import glmkit as gk

FORMULA = "y ~ x + z + g"


@dataclass(frozen=True)
class Scenario:
    """A data-generating process, and the model that is fitted to it.

    ``draw_outcome`` takes a random generator, the true linear predictor and the columns, which it
    may modify. ``targets`` are the checks that must detect the misspecification.
    """

    name: str
    family: str
    draw_outcome: Callable
    sizes: tuple[int, ...] = (50, 500)
    targets: tuple[str, ...] = ()
    options: dict = field(default_factory=dict)
    formula: str = FORMULA
    is_bayesian: bool = False


def draw_predictors(rng, row_count):
    """Draw a normal, a skewed and a categorical predictor, trials, clusters and weights."""
    x, z, g = rng.normal(size=row_count), rng.exponential(size=row_count), np.arange(row_count) % 3
    cluster = np.arange(row_count) % max(row_count // 20, 2)
    data = {"x": x, "z": z, "g": np.array(["a", "b", "c"])[g], "cluster": cluster}
    data |= {
        "trials": rng.integers(2, 15, row_count),
        "w": np.exp(0.7 * rng.normal(size=row_count)),
    }
    return data, 0.5 * x - 0.3 * (z - 1) + 0.3 * (g - 1)


def draw_binary(rng, probability):
    return 1 * (rng.random(len(probability)) < probability)


def draw_negbin(rng, mean, theta):
    return rng.poisson(mean * rng.gamma(theta, 1 / theta, len(mean)))


def inflate_zeros(rng, counts, zero_probability=0.3):
    return counts * (rng.random(len(counts)) > zero_probability)


def draw_zero_truncated(draw):
    counts = draw()
    while not counts.all():
        counts = np.where(counts > 0, counts, draw())
    return counts


def draw_ordinal(rng, eta, thresholds=(-1.2, 0.0, 1.2)):
    return ((eta + rng.logistic(size=len(eta)))[:, None] > np.array(thresholds)).sum(1)


def draw_multinomial(rng, eta):
    return (np.outer(eta, [0, 1, -0.7]) + rng.gumbel(size=(len(eta), 3))).argmax(1)


def draw_beta(rng, mean, precision):
    return rng.beta(mean * precision, (1 - mean) * precision).clip(1e-9, 1 - 1e-9)


def draw_tweedie(rng, mean):
    return rng.gamma(rng.poisson(np.sqrt(mean)), np.sqrt(mean))


def draw_clustered_counts(rng, eta, data):
    """Draw counts with a correct marginal mean, whose x and error are constant in a cluster."""
    cluster_effects = rng.normal(size=(2, data["cluster"].max() + 1))[:, data["cluster"]]
    eta = eta + 0.5 * (cluster_effects[0] - data["x"])
    data["x"] = cluster_effects[0]
    return rng.poisson(np.exp(1 + eta + 0.5 * cluster_effects[1]))


def draw_with_outlier(rng, eta, data):
    y = eta + rng.normal(size=len(eta))
    data["x"][0] = 30.0
    return y


def draw_with_collinearity(rng, eta, data):
    data["z"] = data["x"] + 0.2 * rng.normal(size=len(eta))
    return data["x"] + rng.normal(size=len(eta))


expit, exp, LOG = special.expit, np.exp, {"link": "log"}
TRIALS = "cbind(y, trials - y) ~ x + z + g"
SURVEY = {"survey": gk.Survey(weights="w")}

TRUE = [
    Scenario("gaussian", "gaussian", lambda rng, eta, data: rng.normal(eta)),
    Scenario("binomial 0/1", "binomial", lambda rng, eta, data: draw_binary(rng, expit(1.5 * eta))),
    Scenario(
        "binomial cloglog",
        "binomial",
        lambda rng, eta, data: draw_binary(rng, -np.expm1(-exp(2 * eta))),
        (2000,),
        options={"link": "cloglog"},
    ),
    Scenario(
        "binomial rare",
        "binomial",
        lambda rng, eta, data: draw_binary(rng, expit(eta - 4)),
        (2000,),
    ),
    Scenario(
        "binomial trials",
        "binomial",
        lambda rng, eta, data: rng.binomial(data["trials"], expit(eta)),
        formula=TRIALS,
    ),
    Scenario("poisson", "poisson", lambda rng, eta, data: rng.poisson(exp(1 + eta))),
    Scenario("poisson sparse", "poisson", lambda rng, eta, data: rng.poisson(exp(eta - 2)), (500,)),
    Scenario(
        "quasipoisson",
        "quasipoisson",
        lambda rng, eta, data: draw_negbin(rng, exp(1 + eta), exp(1 + eta) / 2),
    ),
    Scenario("gamma", "gamma", lambda rng, eta, data: rng.gamma(2, exp(eta) / 2), options=LOG),
    Scenario(
        "inverse_gaussian",
        "inverse_gaussian",
        lambda rng, eta, data: rng.wald(exp(eta), 5),
        options=LOG,
    ),
    Scenario("negbin", "negbin", lambda rng, eta, data: draw_negbin(rng, exp(1 + eta), 1.5)),
    Scenario(
        "zero_inflated_poisson",
        "zero_inflated_poisson",
        lambda rng, eta, data: inflate_zeros(rng, rng.poisson(exp(1.5 + eta))),
        (200, 1000),
    ),
    Scenario(
        "zero_inflated_negbin",
        "zero_inflated_negbin",
        lambda rng, eta, data: inflate_zeros(rng, draw_negbin(rng, exp(2 + eta), 3)),
        (500,),
    ),
    Scenario(
        "hurdle_poisson",
        "hurdle_poisson",
        lambda rng, eta, data: inflate_zeros(
            rng, draw_zero_truncated(lambda: rng.poisson(exp(1.5 + eta / 2)))
        ),
        (200, 1000),
    ),
    Scenario(
        "hurdle_negbin",
        "hurdle_negbin",
        lambda rng, eta, data: inflate_zeros(
            rng, draw_zero_truncated(lambda: draw_negbin(rng, exp(2 + eta / 2), 2))
        ),
        (500,),
    ),
    Scenario("ordinal", "ordinal", lambda rng, eta, data: draw_ordinal(rng, eta)),
    Scenario(
        "multinomial", "multinomial", lambda rng, eta, data: draw_multinomial(rng, eta), (100, 500)
    ),
    Scenario("beta", "beta", lambda rng, eta, data: draw_beta(rng, expit(eta), 10)),
    Scenario("tweedie", "tweedie", lambda rng, eta, data: draw_tweedie(rng, exp(eta)), (500,)),
    Scenario(
        "clustered poisson",
        "poisson",
        draw_clustered_counts,
        (1000,),
        options={"cluster": "cluster"},
    ),
    Scenario(
        "survey binomial",
        "binomial",
        lambda rng, eta, data: draw_binary(rng, expit(eta)),
        (1000,),
        options=SURVEY,
    ),
]

SIZES = (100, 500)
FAULTS = [
    Scenario(
        "poisson of negbin, theta 5",
        "poisson",
        lambda rng, eta, data: draw_negbin(rng, exp(1 + eta), 5),
        SIZES,
        ("overdispersion",),
    ),
    Scenario(
        "binomial of beta-binomial",
        "binomial",
        lambda rng, eta, data: rng.binomial(data["trials"], draw_beta(rng, expit(eta), 10)),
        SIZES,
        ("overdispersion",),
        formula=TRIALS,
    ),
    Scenario(
        "poisson of half the variance",
        "poisson",
        lambda rng, eta, data: rng.binomial(np.rint(2 * exp(2 + eta)).astype(int), 0.5),
        SIZES,
        ("underdispersion",),
    ),
    Scenario(
        "poisson with 15% more zeros",
        "poisson",
        lambda rng, eta, data: inflate_zeros(rng, rng.poisson(exp(1 + eta)), 0.15),
        SIZES,
        ("excess zeros",),
    ),
    Scenario(
        "negbin with 15% more zeros",
        "negbin",
        lambda rng, eta, data: inflate_zeros(rng, draw_negbin(rng, exp(2 + eta), 3), 0.15),
        SIZES,
        ("excess zeros",),
    ),
    Scenario(
        "zero_inflated_poisson of negbin",
        "zero_inflated_poisson",
        lambda rng, eta, data: inflate_zeros(rng, draw_negbin(rng, exp(1.5 + eta), 3)),
        SIZES,
        ("overdispersion",),
    ),
    Scenario(
        "gaussian of gamma",
        "gaussian",
        lambda rng, eta, data: rng.gamma(5, (4 + eta).clip(0.1) ** 2 / 5),
        SIZES,
        ("unequal variance",),
    ),
    Scenario(
        "gaussian, one group's sd doubled",
        "gaussian",
        lambda rng, eta, data: rng.normal(eta, 1 + (data["g"] == "b")),
        SIZES,
        ("unequal variance",),
    ),
    Scenario(
        "gaussian missing 0.3 x^2",
        "gaussian",
        lambda rng, eta, data: rng.normal(eta + 0.3 * data["x"] ** 2),
        SIZES,
        ("curvature",),
    ),
    Scenario(
        "logit missing 0.4 x^2",
        "binomial",
        lambda rng, eta, data: draw_binary(rng, expit(eta + 0.4 * data["x"] ** 2 - 0.4)),
        SIZES,
        ("curvature",),
    ),
    Scenario(
        "gaussian identity of log",
        "gaussian",
        lambda rng, eta, data: rng.normal(exp(eta), 0.5),
        SIZES,
        ("link",),
    ),
    Scenario(
        "logit of cloglog",
        "binomial",
        lambda rng, eta, data: draw_binary(rng, -np.expm1(-exp(2 * eta))),
        (500, 5000),
        ("link",),
    ),
    Scenario(
        "logit with a floor and a ceiling",
        "binomial",
        lambda rng, eta, data: draw_binary(rng, 0.15 + 0.7 * expit(8 * eta)),
        (500, 5000),
        ("lack of fit",),
    ),
    Scenario(
        "ordinal, slopes 0.1, 0.5, 0.9",
        "ordinal",
        lambda rng, eta, data: draw_ordinal(
            rng, eta, np.array([-1.2, 0, 1.2]) - np.outer(data["x"], [-0.4, 0, 0.4])
        ),
        SIZES,
        ("proportional odds",),
    ),
    Scenario(
        "x and z correlated 0.98", "gaussian", draw_with_collinearity, SIZES, ("collinearity",)
    ),
    Scenario("one x mistyped as 30", "gaussian", draw_with_outlier, SIZES, ("influential rows",)),
]


def draw_panel_predictor(rng, eta, data, period_count):
    """Add units whose effects correlate with x, and return the predictor with those effects."""
    unit, period = np.divmod(np.arange(len(eta)), period_count)
    level, effect = rng.normal(size=(2, unit.max() + 1))[:, unit]
    data |= {"unit": unit, "period": period, "x": data["x"] + level}
    return eta + 0.5 * level + 0.4 * (level + effect) + 0.05 * period


def draw_panel(draw_outcome, period_count=6):
    return lambda rng, eta, data: draw_outcome(
        rng, draw_panel_predictor(rng, eta, data, period_count), data
    )


def draw_slow_treatment(rng, eta, data):
    """Draw a panel in which the unit effects absorb 98% of the variance of x."""
    unit, period = np.divmod(np.arange(len(eta)), 6)
    level, effect = rng.normal(size=(2, unit.max() + 1))[:, unit]
    eta = eta - 0.5 * data["x"]
    data |= {"unit": unit, "period": period, "x": level + 0.12 * data["x"]}
    return rng.normal(eta + 0.5 * data["x"] + effect)


def draw_cluster_effects(rng, data, deviation):
    return rng.normal(0, deviation, data["cluster"].max() + 1)[data["cluster"]]


def draw_person_time(rng, eta, data, rate=0.15, shape=1.0):
    """Draw Weibull event times, censored uniformly between 2 and 8."""
    event_time = (rng.exponential(size=len(eta)) / exp(eta)) ** (1 / shape) / rate
    censoring_time = rng.uniform(2, 8, len(eta))
    data["time"] = np.minimum(event_time, censoring_time)
    return 1 * (event_time < censoring_time)


def draw_episodes(rng, eta, data):
    """Split follow-up at each integer time, under a hazard that rises from one to the next."""
    hazards = 0.08 * np.outer(exp(eta), 1.3 ** np.arange(5))
    event_times = rng.exponential(1 / hazards)
    has_event = event_times < 1
    person, interval = np.nonzero(np.cumsum(has_event, 1) - has_event == 0)
    data |= {name: values[person] for name, values in data.items()}
    data |= {"interval": interval, "time": np.minimum(event_times[person, interval], 1)}
    return 1 * has_event[person, interval]


def draw_rate_table(rng, eta, data, rate=0.15, max_person_count=10):
    """Sum the events and follow-up, of at most 5, of a random number of persons in each row."""
    row = np.repeat(np.arange(len(eta)), rng.integers(1, max_person_count + 1, len(eta)))
    event_time = rng.exponential(1 / (rate * exp(eta[row])))
    data["time"] = np.bincount(row, np.minimum(event_time, 5))
    return np.bincount(row, event_time < 5)


def draw_fixed_exposure(rng, eta, data, rate=1.0, exponent=1.0):
    data["time"] = rng.uniform(0.2, 5, len(eta))
    return rng.poisson(rate * data["time"] ** exponent * exp(eta))


def draw_matched_sets(rng, eta, data, set_size=2):
    """Choose one case in each set, with the probabilities of a conditional logit."""
    data["set"] = np.arange(len(eta)) // set_size
    utility = (eta + rng.gumbel(size=len(eta))).reshape(-1, set_size)
    return 1 * (utility == utility.max(1, keepdims=True)).ravel()


def draw_frequency_table(rng, eta, data):
    """Tabulate 20 binary outcomes for each row by rounded predictors and outcome."""
    index = np.repeat(np.arange(len(eta)), 20)
    x, z, g = np.rint(2 * data["x"][index]) / 2, np.rint(data["z"][index]), index % 3
    y = draw_binary(rng, expit(0.5 * x - 0.3 * z + 0.3 * g))
    (x, z, g, y), counts = np.unique([x, z, g, y], axis=1, return_counts=True)
    data.clear()
    data |= {"x": x, "z": z, "g": np.array(["a", "b", "c"])[g.astype(int)], "w": counts}
    return y


def draw_sampling_weights(draw_outcome):
    def draw(rng, eta, data):
        data["w"] = np.ceil(1000 * data["w"])
        return draw_outcome(rng, eta)

    return draw


def draw_redundant_predictors(rng, eta, data):
    data |= {f"v{index}": rng.normal(size=len(eta)) for index in range(12)}
    return draw_binary(rng, expit(eta - 2))


PANEL = {"formula": "y ~ x + z + factor(unit) + factor(period)", "sizes": (300,)}
CLUSTERED = {"options": {"cluster": "cluster"}, "sizes": (240, 500)}
PERSON_TIME = {"options": {"exposure": "time"}, "sizes": (800,)}
RATE_TABLE = PERSON_TIME | {"sizes": (200,)}
EPISODES = PERSON_TIME | {"formula": f"{FORMULA} + factor(interval)"}
MATCHED = {"formula": f"{FORMULA} + factor(set)", "sizes": (300,)}
WEIGHTED = {"options": {"weights": "w"}, "sizes": (500,)}
BY_UNIT = {"cluster": "unit"}

TRUE_DESIGNS = [
    Scenario(
        "panel gaussian", "gaussian", draw_panel(lambda rng, eta, data: rng.normal(eta)), **PANEL
    ),
    Scenario(
        "panel gaussian, slow x, clustered",
        "gaussian",
        draw_slow_treatment,
        options=BY_UNIT,
        **PANEL,
    ),
    Scenario(
        "panel poisson",
        "poisson",
        draw_panel(lambda rng, eta, data: rng.poisson(exp(1 + eta))),
        **PANEL,
    ),
    Scenario(
        "panel poisson, sparse",
        "poisson",
        draw_panel(lambda rng, eta, data: rng.poisson(exp(eta - 0.5))),
        **PANEL,
    ),
    Scenario(
        "panel logit, 30 periods",
        "binomial",
        draw_panel(lambda rng, eta, data: draw_binary(rng, expit(eta - 0.7)), 30),
        (900,),
        formula=f"{FORMULA} + period + factor(unit)",
    ),
    Scenario(
        "clustered gaussian",
        "gaussian",
        lambda rng, eta, data: rng.normal(eta + draw_cluster_effects(rng, data, 1.0)),
        **CLUSTERED,
    ),
    Scenario(
        "clustered counts, effects of sd 1.3",
        "poisson",
        lambda rng, eta, data: rng.poisson(exp(1 + eta + draw_cluster_effects(rng, data, 1.3))),
        **CLUSTERED,
    ),
    Scenario(
        "clustered probit",
        "binomial",
        lambda rng, eta, data: draw_binary(
            rng, special.ndtr(eta + draw_cluster_effects(rng, data, 0.7))
        ),
        (500,),
        options={"cluster": "cluster", "link": "probit"},
    ),
    Scenario("person-time", "poisson", draw_person_time, **PERSON_TIME | {"sizes": (100, 800)}),
    Scenario(
        "person-time, rare events",
        "poisson",
        partial(draw_person_time, rate=0.01),
        **PERSON_TIME | {"sizes": (2000,)},
    ),
    Scenario(
        "person-time, little censoring",
        "poisson",
        partial(draw_person_time, rate=2.0),
        **PERSON_TIME,
    ),
    Scenario("person-time episodes", "poisson", draw_episodes, **EPISODES),
    Scenario(
        "person-time table, to 3 a row",
        "poisson",
        partial(draw_rate_table, max_person_count=3),
        **PERSON_TIME,
    ),
    Scenario("person-time table, to 10 a row", "poisson", draw_rate_table, **RATE_TABLE),
    Scenario(
        "person-time table, little censoring",
        "poisson",
        partial(draw_rate_table, rate=1.0),
        **RATE_TABLE,
    ),
    Scenario(
        "person-time table, to 200 a row",
        "poisson",
        partial(draw_rate_table, max_person_count=200),
        **RATE_TABLE,
    ),
    Scenario("fixed exposure", "poisson", draw_fixed_exposure, **RATE_TABLE),
    Scenario(
        "fixed exposure, rare events",
        "poisson",
        partial(draw_fixed_exposure, rate=0.008),
        **PERSON_TIME | {"sizes": (2000,)},
    ),
    Scenario("matched pairs as poisson", "poisson", draw_matched_sets, **MATCHED),
    Scenario(
        "matched sets of 5 as poisson", "poisson", partial(draw_matched_sets, set_size=5), **MATCHED
    ),
    Scenario("frequency table as weights", "binomial", draw_frequency_table, **WEIGHTED),
]

OVERDISPERSION, CURVATURE = {"targets": ("overdispersion",)}, {"targets": ("curvature",)}
HAZARD, INCIDENTAL = {"targets": ("constant hazard",)}, {"targets": ("incidental parameters",)}
FAULTY_DESIGNS = [
    Scenario(
        "panel gaussian missing 0.15 x^2",
        "gaussian",
        draw_panel(lambda rng, eta, data: rng.normal(eta + 0.15 * data["x"] ** 2)),
        options=BY_UNIT,
        **PANEL | CURVATURE,
    ),
    Scenario(
        "panel poisson of negbin, theta 5",
        "poisson",
        draw_panel(lambda rng, eta, data: draw_negbin(rng, exp(1 + eta), 5)),
        **PANEL | OVERDISPERSION,
    ),
    Scenario(
        "panel logit, 6 periods",
        "binomial",
        draw_panel(lambda rng, eta, data: draw_binary(rng, expit(eta))),
        **PANEL | INCIDENTAL,
    ),
    Scenario(
        "clustered counts, effects of sd 1.3",
        "poisson",
        lambda rng, eta, data: rng.poisson(exp(1 + eta + draw_cluster_effects(rng, data, 1.3))),
        **CLUSTERED | OVERDISPERSION,
    ),
    Scenario(
        "clustered gaussian missing 0.3 x^2",
        "gaussian",
        lambda rng, eta, data: rng.normal(
            eta + 0.3 * data["x"] ** 2 + draw_cluster_effects(rng, data, 1.0)
        ),
        **CLUSTERED | CURVATURE,
    ),
    Scenario(
        "person-time missing 0.3 x^2",
        "poisson",
        lambda rng, eta, data: draw_person_time(rng, eta + 0.3 * data["x"] ** 2, data),
        **PERSON_TIME | CURVATURE,
    ),
    Scenario(
        "person-time of Weibull, shape 1.5",
        "poisson",
        partial(draw_person_time, shape=1.5),
        **PERSON_TIME | HAZARD,
    ),
    Scenario(
        "person-time of Weibull, shape 0.7",
        "poisson",
        partial(draw_person_time, shape=0.7),
        **PERSON_TIME | HAZARD,
    ),
    Scenario(
        "person-time episodes missing 0.3 x^2",
        "poisson",
        lambda rng, eta, data: draw_episodes(rng, eta + 0.3 * data["x"] ** 2, data),
        **EPISODES | CURVATURE,
    ),
    Scenario(
        "person-time table, row effects of sd 0.6",
        "poisson",
        lambda rng, eta, data: draw_rate_table(
            rng, rng.normal(eta, 0.6), data, max_person_count=20
        ),
        **RATE_TABLE | OVERDISPERSION,
    ),
    Scenario(
        "fixed exposure, exponent 0.5",
        "poisson",
        partial(draw_fixed_exposure, rate=5.0, exponent=0.5),
        **RATE_TABLE,
        targets=("exposure",),
    ),
    Scenario(
        "fixed exposure, exponent 0.5, large counts",
        "poisson",
        partial(draw_fixed_exposure, rate=20.0, exponent=0.5),
        **RATE_TABLE,
        targets=("exposure",),
    ),
    Scenario("matched pairs as logit", "binomial", draw_matched_sets, **MATCHED | INCIDENTAL),
    Scenario(
        "matched sets of 5 as logit",
        "binomial",
        partial(draw_matched_sets, set_size=5),
        **MATCHED | INCIDENTAL,
    ),
    Scenario(
        "matched sets of 5 as poisson, missing 0.5 x^2",
        "poisson",
        lambda rng, eta, data: draw_matched_sets(rng, eta + 0.5 * data["x"] ** 2, data, 5),
        **MATCHED | CURVATURE | {"sizes": (600,)},
    ),
    Scenario(
        "sampling weights as trials",
        "binomial",
        draw_sampling_weights(lambda rng, eta: draw_binary(rng, expit(eta))),
        **WEIGHTED,
        targets=("weights",),
    ),
    Scenario(
        "sampling weights as ordinal counts",
        "ordinal",
        draw_sampling_weights(draw_ordinal),
        **WEIGHTED,
        targets=("weights",),
    ),
    Scenario(
        "logit with 16 slopes",
        "binomial",
        draw_redundant_predictors,
        (200,),
        ("sample size",),
        formula=" + ".join([FORMULA, *(f"v{index}" for index in range(12))]),
    ),
]

MILLION = (1_000_000,)
TRIVIAL = [
    Scenario(
        "logit of probit",
        "binomial",
        lambda rng, eta, data: draw_binary(rng, special.ndtr(eta)),
        MILLION,
    ),
    Scenario(
        "logit missing 0.02 x^2",
        "binomial",
        lambda rng, eta, data: draw_binary(rng, expit(eta + 0.02 * data["x"] ** 2)),
        MILLION,
    ),
    Scenario(
        "poisson of negbin, theta 100",
        "poisson",
        lambda rng, eta, data: draw_negbin(rng, exp(1 + eta), 100),
        MILLION,
    ),
    Scenario(
        "gaussian, sd changing by 3%",
        "gaussian",
        lambda rng, eta, data: rng.normal(eta, exp(0.03 * data["x"])),
        MILLION,
    ),
    Scenario(
        "ordinal, slopes 0.48 to 0.52",
        "ordinal",
        lambda rng, eta, data: draw_ordinal(
            rng, eta, np.array([-1.2, 0, 1.2]) - np.outer(data["x"], [-0.02, 0, 0.02])
        ),
        MILLION,
    ),
]

# Default priors alone are not checked, so one weak prior enables the check.
WEAK_PRIORS = {"priors": {"x": gk.Normal(0, 2.5)}}
CONFLICTING_PRIORS = {"priors": {"x": gk.Normal(-1, 0.05)}}
PRIORS = [
    replace(
        scenario,
        name=f"{scenario.name}, {name} priors",
        sizes=scenario.sizes[:1],
        targets=("priors",),
        options=scenario.options | priors,
        is_bayesian=True,
    )
    for name, priors in {"default": {}, "mild": WEAK_PRIORS, "wrong": CONFLICTING_PRIORS}.items()
    for scenario in TRUE
    if not scenario.name.startswith(("quasi", "clustered", "survey"))
]

# These checks describe the data, as separation does, and involve no significance test.
DESCRIPTIVE_CHECKS = (
    "finite estimates",
    "aliasing",
    "collinearity",
    "influential rows",
    "sample size",
)


def has_posterior(scenario):
    is_dependent = scenario.options.keys() & {"cluster", "survey", "vcov"}
    return not (scenario.family.startswith("quasi") or is_dependent)


def run_checks(scenario, row_count, run_index):
    rng = np.random.default_rng([zlib.crc32(scenario.name.encode()), row_count, run_index])
    data, eta = draw_predictors(rng, row_count)
    data["y"] = scenario.draw_outcome(rng, eta, data)
    fit_function = gk.glm
    if scenario.is_bayesian:
        fit_function = partial(gk.bayes_glm, seed=run_index, chains=2, draws=200)
    fit = fit_function(scenario.formula, data, scenario.family, **scenario.options)
    # The chains are too short to pass the check of the sampler.
    return [result for result in fit.check().findings if result.check != "sampler"]


def print_rates(scenario, row_count, run_count):
    problem_counts, negligible_counts, fit_count = Counter(), Counter(), 0
    for run_index in range(run_count):
        try:
            results = run_checks(scenario, row_count, run_index)
        except gk.ConvergenceError:
            continue
        fit_count += 1
        problems, allowed, negligible = (
            {result.check for result in results if result.verdict == verdict}
            for verdict in ("problem", "allowed for", "negligible")
        )
        problem_counts.update(problems)
        problem_counts["any"] += bool(problems)
        problem_counts["any test"] += bool(problems - set(DESCRIPTIVE_CHECKS))
        problem_counts["target"] += bool((problems | allowed) & set(scenario.targets))
        negligible_counts.update(negligible)
    names = ["target"] if scenario.targets else ["any", "any test"]
    totals = ("any", "any test", "target")
    names += [name for name, _ in problem_counts.most_common() if name not in totals]
    rates = ", ".join(f"{name} {problem_counts[name] / fit_count:.1%}" for name in names)
    if negligible_counts and row_count in MILLION:
        rates += f"; negligible: {', '.join(negligible_counts)}"
    print(f"{scenario.name}, {row_count:,} rows, {fit_count} fits: {rates}", flush=True)


def main():
    groups = {
        "true": TRUE,
        "faults": FAULTS,
        "true-designs": TRUE_DESIGNS,
        "faulty-designs": FAULTY_DESIGNS,
        "trivial": TRIVIAL,
        "priors": PRIORS,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("group", choices=groups)
    parser.add_argument("--only", default="", help="scenarios that start with one of these, as a,b")
    parser.add_argument("--runs", type=int, help="data sets for each scenario and size")
    parser.add_argument("--bayes", action="store_true", help="check posteriors")
    arguments = parser.parse_args()
    default_runs = {"true": 1000, "true-designs": 1000, "trivial": 3}
    run_count = arguments.runs or default_runs.get(arguments.group, 200)
    warnings.simplefilter("ignore", gk.GlmWarning)
    for scenario in groups[arguments.group]:
        if scenario.name.startswith(tuple(arguments.only.split(","))):
            is_bayesian = scenario.is_bayesian or arguments.bayes
            if is_bayesian and not has_posterior(scenario):
                continue
            for row_count in scenario.sizes:
                print_rates(replace(scenario, is_bayesian=is_bayesian), row_count, run_count)


if __name__ == "__main__":
    main()
