"""Long NumPyro runs of multilevel models, under priors that rstanarm cannot express.

It needs benchmarks/requirements.txt. With names, it reruns only those cases.

    python posterior_numpyro.py [CASE ...]
"""

import json
import sys
import zlib
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.scipy.special import gammaln
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

numpyro.enable_x64()

PROBABILITIES = (0.025, 0.5, 0.975)
MAX_REPORTED_LEVELS = 6
# Each prior as glmkit reads it, and as NumPyro does.
POSITIVE_PRIORS = {
    "student_t(3, 0, 2.5)": distributions.FoldedDistribution(distributions.StudentT(3, 0, 2.5)),
    "exponential(1)": distributions.Exponential(1),
    "normal(0, 1)": distributions.HalfNormal(1),
    "lognormal(-1, 1)": distributions.LogNormal(-1, 1),
    "gamma(2, 0.5)": distributions.Gamma(2, 0.5),
}
SCALAR_PRIORS = {
    "gaussian": ("sigma", "exponential(1)"),
    "gamma": ("sigma", "exponential(1)"),
    "negbin": ("theta", "gamma(2, 0.5)"),
}
TRUE_SCALARS = {"sigma": 0.6, "theta": 3.0, "thresholds": np.array([-1.0, 0.3, 1.5])}
TRUE_CORRELATION = 0.5


@dataclass(frozen=True)
class GroupTerm:
    """Row i has level ``i // run_length % level_count``. The data are simulated with ``sds``."""

    factor: str
    level_count: int
    run_length: int
    sds: tuple[float, ...]

    @property
    def columns(self):
        return ("Intercept", "x", "z")[: len(self.sds)]


@dataclass(frozen=True)
class Case:
    family: str
    row_count: int
    terms: tuple[GroupTerm, ...]
    sd_prior: str = "student_t(3, 0, 2.5)"
    lkj_shape: float = 1
    draw_count: int | None = None


CASES = {
    "gaussian_five_groups": Case("gaussian", 20, (GroupTerm("g", 5, 4, (0.7,)),)),
    "gaussian_small_sd": Case("gaussian", 60, (GroupTerm("g", 12, 5, (0,)),)),
    "gaussian_crossed": Case(
        "gaussian", 48, (GroupTerm("g", 8, 6, (0.6,)), GroupTerm("h", 6, 1, (0.3,)))
    ),
    "gaussian_three_effects": Case(
        "gaussian", 60, (GroupTerm("g", 10, 6, (0.7, 0.4, 0.5)),), "exponential(1)", 2
    ),
    "binomial_pairs": Case("binomial", 80, (GroupTerm("g", 40, 2, (2,)),)),
    "binomial_two_effects": Case("binomial", 80, (GroupTerm("g", 10, 8, (1, 0.7)),)),
    "poisson_three_effects": Case(
        "poisson", 60, (GroupTerm("g", 10, 6, (0.5, 0.3, 0.4)),), "normal(0, 1)"
    ),
    "negbin_nested": Case(
        "negbin", 54, (GroupTerm("g", 6, 9, (0.6,)), GroupTerm("h", 18, 3, (0.4,))), draw_count=2000
    ),
    "gamma_two_effects": Case(
        "gamma", 48, (GroupTerm("g", 8, 6, (0.5, 0.3)),), "lognormal(-1, 1)", 2
    ),
    "ordinal_five_groups": Case("ordinal", 50, (GroupTerm("g", 5, 10, (1,)),)),
}


class NegativeBinomial(distributions.NegativeBinomial2):
    """NumPyro's distribution, with its density in terms of gammaln instead of betaln."""

    def log_prob(self, value):
        theta, rate = self.concentration, self.rate
        log_coefficient = gammaln(value + theta) - gammaln(theta) - gammaln(value + 1)
        return log_coefficient + theta * jnp.log(rate) - (theta + value) * jnp.log1p(rate)


def build_outcome_distribution(family, eta, scalars):
    match family:
        case "gaussian":
            return distributions.Normal(eta, scalars["sigma"])
        case "binomial":
            return distributions.Bernoulli(logits=eta)
        case "poisson":
            return distributions.Poisson(jnp.exp(eta))
        case "negbin":
            return NegativeBinomial(jnp.exp(eta), scalars["theta"])
        case "gamma":
            shape = scalars["sigma"] ** -2
            return distributions.Gamma(shape, shape * jnp.exp(-eta))
        case "ordinal":
            return distributions.OrderedLogistic(eta, scalars["thresholds"])


def sum_group_effects(term, effects, data):
    """Return each row's part of the linear predictor, for ``effects`` as (effects, levels)."""
    columns = [data.get(column, np.ones(len(data["x"]))) for column in term.columns]
    return (effects[:, data[term.factor]] * np.array(columns)).sum(0)


def simulate_data(case, seed):
    generator, count = np.random.default_rng(seed), case.row_count
    data = {"x": generator.normal(1, 1, count), "z": generator.normal(-0.5, 1, count)}
    data = {name: column.round(2) for name, column in data.items()}
    eta = 0.5 * data["x"] - 0.3 * data["z"] - 0.3
    for term in case.terms:
        data[term.factor] = np.arange(count) // term.run_length % term.level_count
        correlation = TRUE_CORRELATION + (1 - TRUE_CORRELATION) * np.eye(len(term.sds))
        root = np.diag(term.sds) @ np.linalg.cholesky(correlation)
        effects = root @ generator.standard_normal((len(root), term.level_count))
        eta += sum_group_effects(term, effects, data)
    outcomes = build_outcome_distribution(case.family, eta, TRUE_SCALARS)
    return data | {"y": np.asarray(outcomes.sample(jax.random.key(seed))).round(3)}


def define_model(case, data):
    """Define the model with non-centered effects. A name with a leading underscore is not saved."""
    eta, shift, scalars = 0.0, 0.0, {}
    for column in ("x", "z"):
        slope = numpyro.sample(column, distributions.Normal(0, 1))
        eta += slope * (data[column] - data[column].mean())
        shift += slope * data[column].mean()
    if case.family == "ordinal":
        support = distributions.constraints.ordered_vector
        thresholds = numpyro.sample("_thresholds", distributions.ImproperUniform(support, (), (3,)))
        numpyro.factor("_threshold_prior", distributions.Normal(0, 2).log_prob(thresholds).sum())
        scalars["thresholds"] = thresholds
        for index in range(3):
            numpyro.deterministic(f"{index}|{index + 1}", thresholds[index] + shift)
    else:
        intercept = numpyro.sample("_centered_intercept", distributions.Normal(0, 2))
        numpyro.deterministic("Intercept", intercept - shift)
        eta += intercept
    if case.family in SCALAR_PRIORS:
        name, prior = SCALAR_PRIORS[case.family]
        scalars[name] = numpyro.sample(name, POSITIVE_PRIORS[prior])
    for term in case.terms:
        factor, columns, size = term.factor, term.columns, len(term.sds)
        sds = [
            numpyro.sample(f"sd({column} | {factor})", POSITIVE_PRIORS[case.sd_prior])
            for column in columns
        ]
        root = jnp.eye(1)
        if size > 1:
            root = numpyro.sample(
                f"_root_{factor}", distributions.LKJCholesky(size, case.lkj_shape)
            )
        for i, j in combinations(range(size), 2):
            numpyro.deterministic(f"cor({columns[i]}, {columns[j]} | {factor})", root[i] @ root[j])
        spherical_prior = distributions.Normal().expand((size, term.level_count))
        effects = jnp.diag(jnp.array(sds)) @ root @ numpyro.sample(f"_{factor}", spherical_prior)
        for index, column in enumerate(columns):
            for level in range(min(term.level_count, MAX_REPORTED_LEVELS)):
                numpyro.deterministic(
                    f"effect({column} | {factor})[{level}]", effects[index, level]
                )
        eta += sum_group_effects(term, effects, data)
    numpyro.sample("_y", build_outcome_distribution(case.family, eta, scalars), obs=data["y"])


def round_values(values):
    return np.vectorize(lambda value: float(f"{value:.5g}"))(values).tolist()


def summarize_draws(draws):
    """Summarize (chains, draws). Each statistic is tested through the mean of a function."""
    quantiles = np.quantile(draws, PROBABILITIES)
    functions = [draws, (draws - draws.mean()) ** 2, *(1.0 * (draws < q) for q in quantiles)]
    summary = {
        "mean": draws.mean(),
        "sd": draws.std(),
        "quantiles": quantiles,
        "function_sds": [values.std() for values in functions],
        "function_errors": [arviz.mcse(values, method="mean") for values in functions],
    }
    return {name: round_values(values) for name, values in summary.items()}


def sample_case(name):
    case, seed = CASES[name], zlib.crc32(name.encode())
    data = simulate_data(case, seed)
    has_correlations = any(len(term.sds) > 1 for term in case.terms)
    kernel = NUTS(lambda: define_model(case, data), target_accept_prob=0.99)
    mcmc = MCMC(
        kernel,
        num_warmup=1000,
        num_samples=case.draw_count or (3000 if has_correlations else 6000),
        num_chains=4,
        # This runs the chains one after another, with a single compilation.
        chain_method=lambda run_chain: lambda arguments: jax.lax.map(run_chain, arguments),
        progress_bar=False,
    )
    mcmc.run(jax.random.key(seed + 1))
    samples = mcmc.get_samples(group_by_chain=True)
    draws = {key: np.asarray(values) for key, values in samples.items() if key[0] != "_"}
    priors = {"slopes": "normal(0, 1)", "Intercept": "normal(0, 2)", "sd": case.sd_prior}
    if case.family in SCALAR_PRIORS:
        priors.update([SCALAR_PRIORS[case.family]])
    if has_correlations:
        priors["cor"] = f"lkj({case.lkj_shape})"
    terms = [f"({' + '.join(['1', *term.columns[1:]])} | {term.factor})" for term in case.terms]
    return {
        "formula": " + ".join(["y ~ x + z", *terms]),
        "family": case.family,
        "link": "log" if case.family == "gamma" else None,
        "priors": priors,
        "data": {key: column.tolist() for key, column in data.items()},
        "divergence_count": int(mcmc.get_extra_fields()["diverging"].sum()),
        "max_rhat": round_values(max(map(arviz.rhat, draws.values()))),
        "summaries": {key: summarize_draws(values) for key, values in draws.items()},
    }


if __name__ == "__main__":
    path = Path(__file__).with_suffix(".json")
    results = json.loads(path.read_text()) if path.exists() else {}
    for case_name in sys.argv[1:] or CASES:
        results[case_name] = sample_case(case_name)
        path.write_text(json.dumps(results, separators=(",", ":")) + "\n")
