"""From a data frame to four chains of 1,000 draws, as effective draws of the worst coefficient.

Every implementation has the same priors on slopes and its own warm-up. Compilation is not timed,
except in the cases named "first", which time the first fit after the library is imported. The
answers are posterior means and standard deviations, so they agree to Monte Carlo error.
"""

import os
from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd

import workloads
from harness import Case, Estimates, Implementation, RImplementation


def generate_income():
    """Like the 1992 vote: a logit of one predictor with five values."""
    generator = np.random.default_rng(5)
    x = generator.integers(1, 6, 1_179)
    y = generator.binomial(1, 1 / (1 + np.exp(1.4 - 0.33 * x)))
    return workloads.Workload(pd.DataFrame({"y": y, "x1": x}), "binomial", ["x1"], [])


def generate_health():
    """Like self-rated health: five ordered categories, two indicators and age in years."""
    generator, rows = np.random.default_rng(6), 10_335
    columns = {
        "x1": generator.binomial(1, 0.52, rows),
        "x2": generator.binomial(1, 0.1, rows),
        "x3": generator.integers(20, 75, rows),
    }
    latent = np.array([-0.12, -0.88, -0.041]) @ list(columns.values()) + generator.logistic(
        size=rows
    )
    y = np.searchsorted([-4.9, -3.4, -2.0, -0.75], latent)
    return workloads.Workload(pd.DataFrame({"y": y, **columns}), "ordinal", list(columns), [])


def generate_numeric(rows, count):
    """A logit of independent normal predictors."""
    generator, names = np.random.default_rng(7), [f"x{k + 1}" for k in range(count)]
    frame = pd.DataFrame(generator.normal(size=(rows, count)), columns=names)
    eta = frame @ generator.normal(scale=0.7 / np.sqrt(count), size=count) - 0.3
    frame["y"] = generator.binomial(1, 1 / (1 + np.exp(-eta)))
    return workloads.Workload(frame, "binomial", names, [])


def generate_skewed():
    """Nineteen rows that one predictor almost separates."""
    x = np.linspace(-3, 3, 19)
    y = np.array([0] * 8 + [1, 0, 0] + [1] * 8)
    return workloads.Workload(pd.DataFrame({"y": y, "x1": x}), "binomial", ["x1"], [])


def summarize_draws(workload, draws):
    """``draws`` has each slope by name, as chain by draw. ArviZ computes every library's ESS."""
    from arviz_stats.base import array_stats

    slopes = np.array([draws[name] for name in workload.numeric_columns], float)
    min_ess = array_stats.ess(slopes).min()
    return Estimates(workload.numeric_columns, slopes.mean((1, 2)), slopes.std((1, 2)), min_ess)


def build_importer(*modules):
    def prepare(workload):
        for name in modules:
            import_module(name)
        return workload

    return prepare


def fit_glmkit(workload, **options):
    import glmkit as gk

    return gk.bayes_glm(
        workload.formula, workload.frame, workload.family, priors="normal(0, 2.5)", **options
    )


def run_glmkit(workload, **options):
    return partial(summarize_draws, workload, fit_glmkit(workload, seed=1, **options).draws)


def run_bambi(workload):
    import bambi as bmb
    from pymc.distributions.transforms import ordered

    normal = bmb.Prior("Normal", mu=0, sigma=2.5)
    frame, family, priors = workload.frame, "bernoulli", {"common": normal, "Intercept": normal}
    if workload.family == "ordinal":
        frame = frame.assign(y=pd.Categorical(frame["y"], ordered=True))
        # Its default for the thresholds is narrow enough to move the slopes.
        vague = bmb.Prior("Normal", mu=np.linspace(-2, 2, 4), sigma=10, transform=ordered)
        family, priors = "cumulative", {"common": normal, "threshold": vague}
    model = bmb.Model(workload.formula, frame, family=family, priors=priors)
    # By default, PyMC uses half of the cores.
    posterior = model.fit(
        inference_method="nutpie", chains=4, cores=os.cpu_count(), progressbar=False
    ).posterior
    return partial(summarize_draws, workload, posterior)


def build_numpyro_sampler(workload):
    """Four parallel chains as one JAX function, since `MCMC.run` would compile in every run."""
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
    import jax
    import numpyro
    from numpyro import distributions
    from numpyro.infer import MCMC, NUTS

    def model(x, y):
        eta = x @ numpyro.sample("slopes", distributions.Normal(0, 2.5).expand(x.shape[1:]))
        if workload.family == "ordinal":
            ordered = distributions.ImproperUniform(
                distributions.constraints.ordered_vector, (), (4,)
            )
            thresholds = numpyro.sample("thresholds", ordered)
            numpyro.factor("prior", distributions.StudentT(3, 0, 2.5).log_prob(thresholds).sum())
            numpyro.sample("y", distributions.OrderedLogistic(eta, thresholds), obs=y)
        else:
            eta += numpyro.sample("intercept", distributions.Normal(0, 2.5))
            numpyro.sample("y", distributions.BernoulliLogits(eta), obs=y)

    def chain(key, x, y):
        sampler = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, progress_bar=False)
        sampler.run(key, x, y)
        return sampler.get_samples()["slopes"]

    return workload, jax.pmap(chain, in_axes=(0, None, None))


def run_numpyro(work_and_sampler):
    import jax

    workload, sampler = work_and_sampler
    x = workload.frame[workload.numeric_columns].to_numpy(float)
    keys = jax.random.split(jax.random.PRNGKey(1), 4)
    slopes = sampler(keys, x - x.mean(0), workload.frame["y"].to_numpy())
    return partial(
        summarize_draws,
        workload,
        dict(zip(workload.numeric_columns, np.asarray(slopes).transpose(2, 0, 1))),
    )


def build_rstanarm_job(workload):
    code = f"""
        fit <- stan_glm({workload.formula}, binomial(), data, prior = normal(0, 2.5), refresh = 0,
                        cores = {os.cpu_count()})
        slopes <- as.array(fit)[, , -1, drop = FALSE]
        list(names = dimnames(slopes)[[3]], estimates = apply(slopes, 3, mean),
             std_errors = apply(slopes, 3, sd), workload = min(apply(slopes, 3, rstan::ess_bulk)))
    """
    return workload.frame, code


def compute_effects(fit):
    fit.effects()


def run_sampler(workload):
    fit_glmkit(workload)


OURS = Implementation("glmkit", run_glmkit, build_importer("glmkit.api.bayesian"))
BY_NUTS = replace(OURS, run=partial(run_glmkit, sampler="nuts"))
PEERS = [
    Implementation("bambi", run_bambi, build_importer("bambi", "nutpie")),
    Implementation("numpyro", run_numpyro, prepare=build_numpyro_sampler),
    # stan_polr cannot put normal priors on slopes, so rstanarm is omitted from the ordinal case.
    RImplementation("rstanarm", build_rstanarm_job, ["rstanarm"]),
]
SLOW_PEERS = [replace(peer, slow=True) for peer in PEERS]


build_case = partial(Case, tolerance=0.15)
build_first_run_case = partial(build_case, speedup=2, is_first_run=True)
generate_tall, generate_wide = (
    partial(generate_numeric, 20_000, 20),
    partial(generate_numeric, 1_000, 99),
)


CASES = [
    build_case(
        "income", "a logit: 1,179 rows, 2 coefficients", generate_income, [OURS, *PEERS], 20
    ),
    build_case(
        "tall", "a logit: 20,000 rows, 21 coefficients", generate_tall, [OURS, *SLOW_PEERS], 20
    ),
    build_case(
        "health", "ordinal: 10,335 rows, 7 parameters", generate_health, [OURS, *SLOW_PEERS[:2]], 20
    ),
    build_first_run_case(
        "skewed-first", "a logit: 19 rows, nearly separated", generate_skewed, [OURS, *PEERS]
    ),
    build_first_run_case(
        "skewed-nuts-first", "the same, with NUTS forced", generate_skewed, [BY_NUTS, *PEERS]
    ),
    build_first_run_case(
        "wide-first", "a logit: 1,000 rows, 100 coefficients", generate_wide, [OURS, *PEERS]
    ),
    build_first_run_case(
        "wide-nuts-first", "the same, with NUTS forced", generate_wide, [BY_NUTS, *PEERS]
    ),
    build_case(
        "health-effects",
        "all average effects of health over 4,000 draws, beside the time to sample it",
        generate_health,
        [
            Implementation("glmkit", compute_effects, prepare=fit_glmkit),
            Implementation("sampling", run_sampler),
        ],
        1,
    ),
]
