"""Multilevel posteriors, as effective draws of the worst slope or standard deviation.

Each run goes from a data frame to four chains of 1,000 draws, with its warm-up. Compilation is not
timed. Slopes have normal priors and standard deviations exponential ones; with a slope, rstanarm's
covariance prior is its own. The peers are timed in both parameterizations where they have both.
"""

import os
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from harness import Case, Estimates, Implementation, RImplementation
from suites.bayes import build_importer
from suites.mixed import NUMBERS, generate_frame, read_lme4_data

PEER_WARMUP = 400


@dataclass(frozen=True)
class Model:
    """Numeric ``columns``, and an intercept and any ``slope`` for each of ``groups``."""

    family: str
    columns: tuple[str, ...]
    groups: tuple[str, ...]
    slope: str | None = None

    @property
    def effects(self):
        return ["Intercept", self.slope] if self.slope else ["Intercept"]

    @property
    def formula(self):
        terms = [f"({self.slope or 1} | {group})" for group in self.groups]
        return "y ~ " + " + ".join([*self.columns, *terms])

    @property
    def names(self):
        sds = [f"sd({effect} | {group})" for group in self.groups for effect in self.effects]
        return [*self.columns, *sds]


def read_verbagg():
    expression = "cbind(y = 1 * (data$r2 == 'Y'), data[c('id', 'item')], "
    expression += "model.matrix(~ Anger + Gender + btype + situ, data)[, -1])"
    return read_lme4_data("VerbAgg", ["id", "item"], expression)


def summarize_draws(model, draws):
    """``draws`` has an array of chain by draw for each of the model's names."""
    from arviz_stats.base import array_stats

    draws = np.array(draws, float)
    return Estimates(
        model.names, draws.mean((1, 2)), draws.std((1, 2)), array_stats.ess(draws).min()
    )


def run_glmkit(model, frame):
    import glmkit as gk

    priors = {"slopes": "normal(0, 2.5)", "sd": "exponential(1)"}
    draws = gk.bayes_glm(model.formula, frame, model.family, priors=priors, seed=1).draws
    return partial(summarize_draws, model, [draws[name] for name in model.names])


def run_bambi(model, is_centered, frame):
    import bambi as bmb

    normal = bmb.Prior("Normal", mu=0, sigma=2.5)
    effects = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("Exponential", lam=1))
    priors = {"common": normal, "Intercept": normal, "group_specific": effects}
    specification = bmb.Model(
        model.formula, frame, family="bernoulli", priors=priors, noncentered=not is_centered
    )
    posterior = specification.fit(
        inference_method="nutpie",
        chains=4,
        cores=os.cpu_count(),
        tune=PEER_WARMUP,
        progressbar=False,
        random_seed=1,
    ).posterior
    names = [*model.columns, *(f"1|{group}_sigma" for group in model.groups)]
    return partial(summarize_draws, model, [posterior[name] for name in names])


def build_numpyro_sampler(model, is_centered, frame):
    """Four parallel chains as one JAX function, since `MCMC.run` would compile in every run."""
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
    import jax
    from numpyro import distributions, sample
    from numpyro.infer import MCMC, NUTS

    x, y, size = (
        frame[list(model.columns)].to_numpy(float),
        frame["y"].to_numpy(),
        len(model.effects),
    )
    covariates = frame.assign(Intercept=1.0)[model.effects].to_numpy(float)

    def sample_effects(group):
        root = jax.numpy.diag(sample(f"sd_{group}", distributions.Exponential().expand([size])))
        if size > 1:
            root = root @ sample(f"cor_{group}", distributions.LKJCholesky(size))
        count = len(frame[group].cat.categories)
        if is_centered:
            return sample(group, distributions.MultivariateNormal(scale_tril=root).expand([count]))
        return sample(group, distributions.Normal().expand([count, size])) @ root.T

    def define_model():
        eta = (x - x.mean(0)) @ sample("slopes", distributions.Normal(0, 2.5).expand(x.shape[1:]))
        eta += sample("intercept", distributions.Normal(0, 2.5))
        for group in model.groups:
            codes = frame[group].cat.codes.to_numpy(int)
            eta += (sample_effects(group)[codes] * covariates).sum(1)
        if model.family == "gaussian":
            sample(
                "y", distributions.Normal(eta, sample("sigma", distributions.Exponential())), obs=y
            )
        else:
            sample("y", distributions.BernoulliLogits(eta), obs=y)

    def sample_chain(key):
        sampler = MCMC(
            NUTS(define_model), num_warmup=PEER_WARMUP, num_samples=1000, progress_bar=False
        )
        sampler.run(key)
        draws = sampler.get_samples()
        return jax.numpy.hstack([draws["slopes"], *(draws[f"sd_{name}"] for name in model.groups)])

    return partial(jax.pmap(sample_chain), jax.random.split(jax.random.PRNGKey(1), 4))


def run_numpyro(model, sampler):
    return partial(summarize_draws, model, np.asarray(sampler()).transpose(2, 0, 1))


def build_rstanarm_job(model, frame):
    def quote(names):
        return "c(" + ", ".join(f'"{name}"' for name in names) + ")"

    effects = ["(Intercept)", *model.effects[1:]]
    variances = [f"Sigma[{group}:{name},{name}]" for group in model.groups for name in effects]
    code = f"""
        fit <- stan_glmer({model.formula}, data, {model.family}, prior = normal(0, 2.5),
                          iter = {PEER_WARMUP + 1000}, warmup = {PEER_WARMUP}, adapt_delta = 0.8,
                          refresh = 0, seed = 1, cores = {os.cpu_count()})
        draws <- as.array(fit)[, , {quote([*model.columns, *variances])}]
        draws[, , {quote(variances)}] <- sqrt(draws[, , {quote(variances)}])
        list(names = {quote(model.names)}, estimates = apply(draws, 3, mean),
             std_errors = apply(draws, 3, sd), work = min(apply(draws, 3, rstan::ess_bulk)))
    """
    return frame, code


def build_case(name, description, data, model, speedup, peers):
    ours = Implementation("glmkit", partial(run_glmkit, model), build_importer("glmkit"))
    implementations = [
        RImplementation("rstanarm", partial(build_rstanarm_job, model), ["rstanarm"])
    ]
    for suffix, is_centered in (("", False), ("-centered", True)):
        prepare = partial(build_numpyro_sampler, model, is_centered)
        implementations += [
            Implementation(
                f"bambi{suffix}", partial(run_bambi, model, is_centered), build_importer("nutpie")
            ),
            Implementation(f"numpyro{suffix}", partial(run_numpyro, model), prepare),
        ]
    selected = [replace(x, slow=True) for x in implementations if x.name.startswith(peers)]
    return Case(name, description, data, [ours, *selected], speedup, tolerance=0.2)


LOGIT = Model("binomial", tuple(NUMBERS), ("g",))
VERBAGG_COLUMNS = "Anger", "GenderM", "btypescold", "btypeshout", "situself"

CASES = [
    build_case(
        "logit-large",
        "a logit: 10,000 rows, 500 groups",
        partial(generate_frame, "binomial", 10_000),
        LOGIT,
        20,
        "bambi",
    ),
    build_case(
        "logit-sparse",
        "a logit: 2,000 rows, 400 groups",
        partial(generate_frame, "binomial", 2_000, 5),
        LOGIT,
        10,
        "bambi",
    ),
    build_case(
        "slopes",
        "gaussian: 2,000 rows, 100 groups with a correlated slope",
        partial(generate_frame, "gaussian", 2_000),
        Model("gaussian", tuple(NUMBERS), ("g",), "x1"),
        2,
        ("numpyro", "rstanarm"),
    ),
    build_case(
        "verbagg",
        "VerbAgg: a logit of 7,584 rows, 316 people crossed with 24 items",
        read_verbagg,
        Model("binomial", VERBAGG_COLUMNS, ("id", "item")),
        2,
        ("numpyro", "rstanarm"),
    ),
]
