"""The rate at which each check reports a problem, in true and misspecified mixed models.

    python -P validation/mixed_checks.py GROUP [--only TEXT] [--runs N] [--bayes]

GROUP is true or faults. Every data set is seeded by its scenario's name and number. With --bayes,
the fits are posteriors, and a scenario's clusters are a column in keep=.
"""

import argparse
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import special

import glmkit as gk

FIXED = "y ~ x + z + w"
INTERCEPT = f"{FIXED} + (1 | g)"
SLOPE = f"{FIXED} + (1 + x | g)"


@dataclass(frozen=True)
class Scenario:
    """A data-generating process, and the model that is fitted to it.

    Attributes
    ----------
    shape
        The number of groups, and the rows in each.
    add_terms
        Maps a generator and the columns to further terms of the true linear predictor.
    distribution
        The key in `OUTCOMES` of the true distribution, if that is not ``family``.
    targets
        The checks that must detect the misspecification.
    """

    name: str
    family: str
    shape: tuple[int, int] = (50, 8)
    formula: str = INTERCEPT
    group_sd: float = 0.7
    add_terms: Callable = lambda rng, data: 0.0
    distribution: str | None = None
    targets: tuple[str, ...] = ()
    options: dict = field(default_factory=dict)


def draw_negbin(rng, eta, theta):
    return rng.poisson(np.exp(1 + eta) * rng.gamma(theta, 1 / theta, len(eta)))


def draw_beta(rng, eta, precision):
    return rng.beta(precision * special.expit(eta), precision * special.expit(-eta))


def inflate_zeros(rng, counts, probability):
    return counts * (rng.random(len(counts)) > probability)


OUTCOMES = {
    "gaussian": lambda rng, eta, data: rng.normal(eta),
    "binomial": lambda rng, eta, data: rng.binomial(1, special.expit(eta)),
    "trials": lambda rng, eta, data: rng.binomial(data["trials"], special.expit(eta)),
    "poisson": lambda rng, eta, data: rng.poisson(np.exp(1 + eta)),
    "sparse": lambda rng, eta, data: rng.poisson(np.exp(eta - 1.5)),
    "negbin": lambda rng, eta, data: draw_negbin(rng, eta, 5.0),
    "gamma": lambda rng, eta, data: rng.gamma(4.0, np.exp(eta) / 4),
    "beta": lambda rng, eta, data: draw_beta(rng, eta, 20.0).clip(1e-12, 1 - 1e-12),
    "ordinal": lambda rng, eta, data: np.digitize(rng.logistic(eta), [-1.0, 0.0, 1.5]),
    "zero_inflated_poisson": lambda rng, eta, data: inflate_zeros(
        rng, rng.poisson(np.exp(1 + eta)), 0.15
    ),
    "inflated negbin": lambda rng, eta, data: inflate_zeros(rng, draw_negbin(rng, eta, 5.0), 0.15),
    "beta-binomial": lambda rng, eta, data: rng.binomial(data["trials"], draw_beta(rng, eta, 10.0)),
    "unequal": lambda rng, eta, data: rng.normal(eta, np.exp(0.25 * data["x"])),
}


def draw_by_level(rng, levels, sd):
    return rng.normal(0, sd, levels.max() + 1)[levels]


def add_slope(sd):
    return lambda rng, data: draw_by_level(rng, data["g"], sd) * data["x"]


def add_factor(name):
    return lambda rng, data: draw_by_level(rng, data[name], 0.5)


def add_curvature(coefficient, name="x"):
    return lambda rng, data: coefficient * data[name] ** 2


def add_skewed_effects(rng, data):
    return (rng.exponential(size=data["g"].max() + 1) - 1)[data["g"]]


def add_group_means(rng, data):
    return (np.bincount(data["g"], data["x"]) / np.bincount(data["g"]))[data["g"]]


TRIALS = {"trials": "trials"}
CROSSED = {"formula": f"{INTERCEPT} + (1 | item)", "add_terms": add_factor("item")}
NESTED = {"formula": f"{FIXED} + (1 | site/g)", "add_terms": add_factor("site")}
TRUE = [
    Scenario("gaussian", "gaussian"),
    Scenario("gaussian, pairs", "gaussian", (200, 2)),
    Scenario("gaussian, few groups", "gaussian", (10, 20)),
    Scenario("gaussian, no group variance", "gaussian", group_sd=0.0),
    Scenario("gaussian, random slope", "gaussian", formula=SLOPE, add_terms=add_slope(0.4)),
    Scenario("gaussian, nested", "gaussian", **NESTED),
    Scenario("gaussian, clustered errors", "gaussian", options={"cluster": "g"}),
    Scenario("binomial 0/1", "binomial"),
    Scenario("binomial 0/1, pairs, sd 3", "binomial", (500, 2), group_sd=3.0),
    Scenario("binomial 0/1, crossed", "binomial", **CROSSED),
    Scenario("binomial trials", "binomial", distribution="trials", options=TRIALS),
    Scenario("poisson", "poisson"),
    Scenario("poisson, sparse pairs", "poisson", (300, 2), distribution="sparse"),
    Scenario("negbin", "negbin"),
    Scenario("gamma", "gamma", options={"link": "log"}),
    Scenario("beta", "beta"),
    Scenario("ordinal", "ordinal"),
    Scenario("zero_inflated_poisson", "zero_inflated_poisson", formula=f"{INTERCEPT} | 1"),
    Scenario("single-level, independent clusters", "binomial", formula=FIXED, group_sd=0.0,
             options={"cluster": "g"}, targets=("random intercept",)),
]  # fmt: skip
MEAN = ("link", "lack of fit")
FAULTS = [
    Scenario("gaussian missing 0.2 x^2", "gaussian", add_terms=add_curvature(0.2),
             targets=("curvature",)),
    Scenario("gaussian missing 0.5 w^2", "gaussian", add_terms=add_curvature(0.5, "w"),
             targets=("curvature",)),
    Scenario("logit missing 0.5 x^2", "binomial", add_terms=add_curvature(0.5),
             targets=("curvature",)),
    Scenario("gaussian missing 0.5 x:z", "gaussian",
             add_terms=lambda rng, data: 0.5 * data["x"] * (data["z"] - 1), targets=MEAN),
    Scenario("poisson of negbin, theta 5", "poisson", distribution="negbin",
             targets=("overdispersion",)),
    Scenario("binomial of beta-binomial", "binomial", distribution="beta-binomial", options=TRIALS,
             targets=("overdispersion",)),
    Scenario("poisson with 15% more zeros", "poisson", distribution="zero_inflated_poisson",
             targets=("excess zeros",)),
    Scenario("negbin with 15% more zeros", "negbin", distribution="inflated negbin",
             targets=("excess zeros",)),
    Scenario("gaussian with sd exp(0.25 x)", "gaussian", distribution="unequal",
             targets=("unequal variance",)),
    Scenario("gaussian missing a slope of sd 0.4", "gaussian", add_terms=add_slope(0.4),
             targets=("random slope",)),
    Scenario("poisson missing a slope of sd 0.25", "poisson", add_terms=add_slope(0.25),
             targets=("random slope",)),
    Scenario("logit missing a slope of sd 1", "binomial", (100, 10), add_terms=add_slope(1.0),
             targets=("random slope",)),
    Scenario("gaussian, effects with the mean of x", "gaussian", add_terms=add_group_means,
             targets=("correlated effects",)),
    Scenario("logit, effects with the mean of x", "binomial", (100, 10), add_terms=add_group_means,
             targets=("correlated effects",)),
    Scenario("gaussian, exponential effects", "gaussian", (100, 10), group_sd=0.0,
             add_terms=add_skewed_effects, targets=("effect distribution",)),
    Scenario("poisson, exponential effects", "poisson", (100, 10), group_sd=0.0,
             add_terms=add_skewed_effects, targets=("effect distribution",)),
    Scenario("gaussian, one group 6 sd away", "gaussian",
             add_terms=lambda rng, data: 4.2 * (data["g"] == 0), targets=("outlying groups",)),
    Scenario("single-level logit, clustered", "binomial", formula=FIXED, group_sd=1.0,
             options={"cluster": "g"}, targets=("random intercept",)),
]  # fmt: skip
# Only a posterior tests the columns in keep=.
POSTERIOR_SCENARIOS = {
    "true": [Scenario("gaussian, other factors", "gaussian", options={"keep": ["site", "item"]})],
    "faults": [
        Scenario("gaussian missing a crossed factor", "gaussian", add_terms=add_factor("item"),
                 options={"keep": "item"}, targets=("random intercept",)),
        Scenario("gaussian missing an outer factor", "gaussian", (100, 4), group_sd=0.5,
                 add_terms=add_factor("site"), options={"keep": "site"},
                 targets=("random intercept",)),
    ],
}  # fmt: skip


def run_checks(scenario, run_index, is_bayesian):
    """Check a fit in which x varies within and between groups, z within and w between."""
    rng = np.random.default_rng([zlib.crc32(scenario.name.encode()), run_index])
    g = np.repeat(np.arange(scenario.shape[0]), scenario.shape[1])
    x, w = rng.normal(0, 0.9, len(g)) + draw_by_level(rng, g, 0.45), draw_by_level(rng, g, 1.0)
    data = {"x": x, "z": rng.exponential(size=len(g)), "w": w, "g": g, "site": g // 4}
    data |= {"item": rng.integers(20, size=len(g)), "trials": rng.integers(2, 15, len(g))}
    eta = 0.5 * x - 0.3 * (data["z"] - 1) + 0.3 * w + draw_by_level(rng, g, scenario.group_sd)
    eta += scenario.add_terms(rng, data)
    data["y"] = OUTCOMES[scenario.distribution or scenario.family](rng, eta, data)
    if not is_bayesian:
        return gk.glm(scenario.formula, data, scenario.family, **scenario.options).check().findings
    options = {"keep" if name == "cluster" else name: x for name, x in scenario.options.items()}
    options |= {"seed": run_index, "chains": 2, "draws": 100, "warmup": 60}
    fit = gk.bayes_glm(scenario.formula, data, scenario.family, **options)
    # The chains are too short to pass the check of the sampler.
    return [result for result in fit.check().findings if result.check != "sampler"]


def print_rates(scenario, run_count, is_bayesian):
    counts = Counter()
    for run_index in range(run_count):
        findings = run_checks(scenario, run_index, is_bayesian)
        allowed = {x.check for x in findings if x.verdict == "allowed for"}
        problems = [x.check for x in findings if x.verdict == "problem"]
        counts.update(set(problems))
        counts["any"] += bool(problems)
        if scenario.targets:
            counts["target"] += bool((allowed | set(problems)) & set(scenario.targets))
            counts["target first"] += bool(problems) and problems[0] in scenario.targets
    rates = ", ".join(f"{name} {count / run_count:.1%}" for name, count in counts.most_common())
    groups, size = scenario.shape
    print(f"{scenario.name}, {groups} x {size}, {run_count} fits: {rates}", flush=True)


def main():
    groups = {"true": TRUE, "faults": FAULTS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("group", choices=groups)
    parser.add_argument("--only", default="", help="scenarios that start with one of these, as a;b")
    parser.add_argument("--runs", type=int, default=200, help="data sets for each scenario")
    parser.add_argument("--bayes", action="store_true", help="check posteriors")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", gk.GlmWarning)
    added = POSTERIOR_SCENARIOS[arguments.group] if arguments.bayes else []
    for scenario in [*groups[arguments.group], *added]:
        if scenario.name.startswith(tuple(arguments.only.split(";"))):
            print_rates(scenario, arguments.runs, arguments.bayes)


if __name__ == "__main__":
    main()
