"""Mixed models, from a data frame to standard errors.

The real data sets are read from the R package lme4, so their cases need R with that package. Every
library gets its factors as categorical columns. The answers compared are the fixed coefficients.
"""

import io
import subprocess
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from harness import Case, Estimates, Implementation, RImplementation

NUMBERS = [f"x{k}" for k in range(1, 6)]
FIXED = "y ~ " + " + ".join(NUMBERS)
ROWS_PER_GROUP, GROUPS_PER_OUTER_GROUP = 20, 25


@dataclass(frozen=True)
class Model:
    fixed: str
    random: str
    family: str
    groups: tuple[str, ...]

    @property
    def formula(self):
        return f"{self.fixed} + {self.random}"


def generate_frame(family, rows=100_000, rows_per_group=ROWS_PER_GROUP):
    """Simulate a slope for gaussian, an intercept for binomial, and nested groups for poisson."""
    generator = np.random.default_rng(1)
    x, group_count = generator.normal(size=(rows, len(NUMBERS))), rows // rows_per_group
    groups = generator.integers(group_count, size=rows)
    outer_groups = groups // GROUPS_PER_OUTER_GROUP
    first, second = generator.normal(size=(2, group_count))
    eta = x @ [0.5, -0.3, 0.2, 0.1, 0.0]
    if family == "gaussian":
        slopes = 0.15 * first + 0.48 * second
        y = generator.normal(1 + eta + first[groups] + slopes[groups] * x[:, 0])
    elif family == "binomial":
        y = 1 * (generator.logistic(size=rows) < eta - 0.5 + first[groups])
    else:
        y = generator.poisson(np.exp(0.3 + eta + 0.5 * first[outer_groups] + 0.3 * second[groups]))
    labels = {"g": np.char.mod("g%06d", groups), "a": np.char.mod("a%06d", outer_groups)}
    factors = {name: pd.Categorical(values) for name, values in labels.items()}
    return pd.DataFrame(x, columns=NUMBERS).assign(y=y, **factors)


def read_lme4_data(name, factors, expression="data"):
    code = f"data <- lme4::{name}; write.csv({expression}, row.names = FALSE)"
    text = subprocess.check_output(["Rscript", "-e", code], text=True)
    frame = pd.read_csv(io.StringIO(text), dtype=dict.fromkeys(factors, str))
    return frame.astype(dict.fromkeys(factors, "category"))


def index_estimates(estimates, errors):
    """Name the coefficients by position, since every library orders them as R does."""
    return Estimates([f"b{index}" for index in range(len(estimates))], estimates, errors)


def run_glmkit(model, quadrature, frame):
    import glmkit as gk

    table = gk.glm(model.formula, frame, model.family, quadrature=quadrature).coefficients()
    return index_estimates(table["estimate"], table["std_error"])


def run_glmm(model, frame):
    import glmm

    fit = glmm.fit(frame, model.formula, model.family, satterthwaite=False, anova_test="Wald")
    return index_estimates(fit.beta, fit.se)


def prepare_gpboost(model, frame):
    """GPBoost has no formulas, so it gets its arrays outside the timing."""
    codes = np.column_stack([frame[name].cat.codes for name in model.groups])
    return frame["y"].to_numpy(float), np.column_stack([np.ones(len(frame)), frame[NUMBERS]]), codes


def run_gpboost(model, arrays):
    import gpboost

    y, x, codes = arrays
    likelihood = {"binomial": "bernoulli_logit"}.get(model.family, model.family)
    # With several factors, its default method gives no standard errors here, and its default
    # tolerance stops two standard errors short of the maximum.
    is_nested = len(model.groups) > 1
    options = {"matrix_inversion_method": "cholesky"} if is_nested else {}
    fit = gpboost.GPModel(group_data=codes, likelihood=likelihood, **options)
    fit.fit(y=y, X=x, params={"delta_rel_conv": 1e-8} if is_nested else None)
    return index_estimates(*np.asarray(fit.get_coef(std_err=True)))


def build_lme4_job(model, frame):
    call = f"lmer({model.formula}, data)"
    if model.family != "gaussian":
        call = f"glmer({model.formula}, data, {model.family})"
    code = f"""
        fit <- {call}
        errors <- sqrt(diag(as.matrix(vcov(fit))))
        names <- paste0("b", seq_along(errors) - 1)
        list(names = names, estimates = fixef(fit), std_errors = errors)
    """
    return frame, code


def build_case(name, description, model, data, speedup, peers, quadrature=1, tolerance=0.02):
    """``peers`` maps each peer's name to whether it is slow."""
    implementations = {
        "glmm": partial(Implementation, "glmm", partial(run_glmm, model)),
        # It stops earlier than the others.
        "gpboost": partial(
            Implementation,
            "gpboost",
            partial(run_gpboost, model),
            partial(prepare_gpboost, model),
            tolerance=0.5,
        ),
        "lme4": partial(RImplementation, "lme4", partial(build_lme4_job, model), ["lme4"]),
    }
    ours = Implementation("glmkit", partial(run_glmkit, model, quadrature))
    others = [implementations[peer](slow=is_slow) for peer, is_slow in peers.items()]
    return Case(name, description, data, [ours, *others], speedup, tolerance)


SLOPE = Model(FIXED, "(1 + x1 | g)", "gaussian", ("g",))
LOGIT = Model(FIXED, "(1 | g)", "binomial", ("g",))
NESTED = Model(FIXED, "(1 | a/g)", "poisson", ("a", "g"))
INSTEVAL = Model("y ~ service", "(1 | s) + (1 | d) + (1 | dept)", "gaussian", ("s", "d", "dept"))
VERBAGG = Model(
    "y ~ Anger + Gender + btype + situ", "(1 | id) + (1 | item)", "binomial", ("id", "item")
)
SLEEPSTUDY = Model("Reaction ~ Days", "(1 + Days | Subject)", "gaussian", ("Subject",))
CBPP = Model("cbind(incidence, failures) ~ period", "(1 | herd)", "binomial", ("herd",))

read_verbagg = partial(
    read_lme4_data,
    "VerbAgg",
    ["Gender", "btype", "situ", "id", "item"],
    'transform(data, y = as.integer(r2 == "Y"))',
)
read_sleepstudy = partial(read_lme4_data, "sleepstudy", ["Subject"])
read_cbpp = partial(
    read_lme4_data, "cbpp", ["herd", "period"], "transform(data, failures = size - incidence)"
)

CASES = [
    build_case(
        "slope",
        "100,000 rows, (1 + x | g) with 5,000 groups, REML",
        SLOPE,
        partial(generate_frame, "gaussian"),
        2,
        {"glmm": False, "lme4": True},
    ),
    build_case(
        "logit",
        "100,000 rows, (1 | g) with 5,000 groups, Laplace",
        LOGIT,
        partial(generate_frame, "binomial"),
        4,
        {"glmm": False, "gpboost": False},
    ),
    build_case(
        "logit_quadrature",
        "The same by our default quadrature, beside the peers' Laplace",
        LOGIT,
        partial(generate_frame, "binomial"),
        1,
        {"glmm": False, "gpboost": False},
        quadrature=None,
        tolerance=0.2,
    ),
    build_case(
        "poisson_nested",
        "100,000 rows, 5,000 groups in 200, Laplace",
        NESTED,
        partial(generate_frame, "poisson"),
        20,
        {"gpboost": False, "glmm": True},
    ),
    build_case(
        "insteval",
        "InstEval: 73,421 rows, crossed factors of 2,972, 1,128 and 14 levels, REML",
        INSTEVAL,
        partial(read_lme4_data, "InstEval", ["s", "d", "dept"]),
        3,
        {"glmm": False, "lme4": True},
    ),
    build_case(
        "verbagg",
        "VerbAgg: 7,584 rows, crossed factors of 316 and 24 levels, logit",
        VERBAGG,
        read_verbagg,
        3,
        {"glmm": False, "lme4": True},
    ),
    build_case("sleepstudy", "180 rows, a slope", SLEEPSTUDY, read_sleepstudy, 10, {"lme4": False}),
    build_case("cbpp", "56 rows, binomial counts, Laplace", CBPP, read_cbpp, 10, {"lme4": False}),
    build_case(
        "sleepstudy_glmm", "The same beside glmm", SLEEPSTUDY, read_sleepstudy, 2, {"glmm": False}
    ),
    build_case("cbpp_glmm", "The same beside glmm", CBPP, read_cbpp, 2, {"glmm": False}),
    *[
        build_case(
            f"{name}_million",
            f"The case {name} at 1,000,000 rows and 50,000 groups",
            model,
            partial(generate_frame, model.family, 1_000_000),
            2,
            {"glmm": True},
        )
        for name, model in {"slope": SLOPE, "logit": LOGIT, "poisson_nested": NESTED}.items()
    ],
]
