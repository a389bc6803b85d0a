"""`check()` of a posterior: its verdicts, and remedies that run."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import glmkit as gk

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")

OPTIONS = {"seed": 1, "chains": 2, "draws": 60, "warmup": 40}


def simulate_groups():
    generator = np.random.default_rng(0)
    groups = np.arange(320) // 8
    x, z = generator.normal(size=(2, len(groups)))
    data = pd.DataFrame({"g": groups, "site": groups // 4, "x": x, "z": z})
    data["item"] = generator.integers(16, size=len(x))
    data["eta"] = 0.5 * x + generator.normal(0, 0.7, 40)[groups]
    data["y"] = generator.normal(data["eta"])
    return generator, data


def fit_briefly(*arguments, **options):
    return gk.bayes_glm(*arguments, **options | OPTIONS)


def find_problems(fit):
    """Return the problems by name, except that of the short chains."""
    return {result.check: result for result in fit.check().problems if result.check != "sampler"}


def run_remedy(result, data):
    """Evaluate a remedy with short chains. It can use no name but ``gk`` and ``data``."""
    assert result.remedy.startswith("gk.bayes_glm(")
    return eval(f"{result.remedy[:-1]}, **options)", {"gk": gk, "data": data, "options": OPTIONS})  # noqa: S307


def test_true_multilevel_model_passes_and_plots():
    data = simulate_groups()[1]
    fit = gk.bayes_glm("y ~ x + z + (1 | g)", data, keep=["site", "item"], seed=1, draws=300)
    findings = fit.check()
    verdicts = dict(zip(findings["check"], findings["verdict"], strict=True))
    assert findings.passed
    assert {"sampler", "random slope", "random intercept", "effect distribution"} <= set(verdicts)
    # R-hat covers at least the parameters of the summary.
    table = fit.diagnostics()
    rhat = max(table["rhat"][np.isin(table["term"], ["x", "sigma", "sd(Intercept | g)"])])
    assert findings["statistic"][findings["check"] == "sampler"] >= rhat - 1e-12
    assert len(findings.plot().axes) == 4


def test_linear_test_of_the_mean_is_that_of_generalized_least_squares():
    data = simulate_groups()[1]
    data["y"] += 0.25 * data["x"] ** 2
    formula = "y ~ x + z + (1 | g)"
    expected = find_problems(gk.glm(formula, data))["curvature"]
    priors = {"x": gk.Normal(0, 2), "z": gk.Normal(0, 3), "sd": gk.Exponential(1)}
    result = find_problems(fit_briefly(formula, data, priors=priors))["curvature"]
    # The variance components are a draw, with a relative standard deviation of about 0.08.
    assert result.statistic == pytest.approx(expected.statistic, rel=0.2)
    assert 'priors={"z": "normal(0, 3)", "sd(Intercept | g)": "exponential(1)"}' in result.remedy
    assert not find_problems(run_remedy(result, data))


def test_omitted_slope_is_detected():
    generator, data = simulate_groups()
    data["y"] += generator.normal(0, 0.8, 40)[data["g"]] * data["z"]
    result = find_problems(fit_briefly("y ~ x + z + (1 | g)", data))["random slope"]
    assert result.term == "z by g"
    assert result.remedy == 'gk.bayes_glm("y ~ x + z + (1 + z | g)", data, family="gaussian")'


@pytest.mark.parametrize(
    ("formula", "name"), [("y ~ x", "g"), ("y ~ x + (1 | g)", "item"), ("y ~ x + (1 | g)", "site")]
)
def test_omitted_intercept_of_a_retained_column_is_detected(formula, name):
    generator, data = simulate_groups()
    data["y"] += generator.normal(0, 1.5, 40)[data[name]]
    result = find_problems(fit_briefly(formula, data, keep=[name, "z"]))["random intercept"]
    assert result.term == name
    assert f'"{formula} + (1 | {name})"' in result.remedy


def test_overdispersion_and_zeros_are_detected_with_group_effects():
    generator, data = simulate_groups()
    data["y"] = generator.poisson(np.exp(1.5 + data["eta"])) * (generator.random(len(data)) > 0.2)
    problems = find_problems(fit_briefly("y ~ x + (1 | g)", data, "poisson"))
    assert {"overdispersion", "excess zeros"} <= set(problems)
    assert 'bayes_glm("y ~ x + (1 | g)", data, family="negbin")' in problems["excess zeros"].remedy


@pytest.mark.slow
def test_overdispersed_trials_remedy_has_row_effects():
    generator, data = simulate_groups()
    data = data.assign(y=generator.binomial(20, special.expit(data["y"])), n=20)[::4]
    result = find_problems(fit_briefly("y ~ x", data, "binomial", trials="n"))["overdispersion"]
    assert "overdispersion" not in find_problems(run_remedy(result, data))


@pytest.mark.slow
def test_fixed_effects_of_small_groups_become_random_intercepts():
    generator, data = simulate_groups()
    data["y"] = generator.binomial(1, special.expit(data["eta"]))
    fit = fit_briefly("y ~ x + factor(g)", data, "binomial", priors={"x": gk.Normal(0, 1)})
    assert find_problems(fit)["incidental parameters"].remedy == (
        'gk.bayes_glm("y ~ x + (1 | factor(g))", data, family="binomial", '
        'priors={"x": "normal(0, 1)"})'
    )


@pytest.mark.parametrize(
    ("priors", "term"),
    [({"x": gk.Normal(0, 0.03)}, "x"), ({"sd": gk.Gamma(50, 500)}, "sd(Intercept | g)")],
)
def test_conflicting_prior_is_detected_in_a_multilevel_model(priors, term):
    data = simulate_groups()[1]
    data["y"] += 3 * (data["eta"] - 0.5 * data["x"])
    data["y"] += 20 * (term != "x") * (data["g"] % 2)
    result = find_problems(fit_briefly("y ~ x + (1 | g)", data, priors=priors))["priors"]
    assert result.term == term
    assert "priors" not in result.remedy


def test_small_level_count_is_a_note():
    data = simulate_groups()[1][:32]
    findings = {x.check: x for x in fit_briefly("y ~ x + (1 | g)", data).check().findings}
    assert findings["few groups"].verdict == "note"
    assert "singular fit" not in findings


def test_multilevel_unequal_variance_gets_clustered_errors():
    generator, data = simulate_groups()
    data["y"] = generator.normal(data["eta"], np.exp(0.5 * data["z"]))
    result = find_problems(fit_briefly("y ~ x + z + (1 | g)", data))["unequal variance"]
    assert result.remedy == 'gk.glm("y ~ x + z + (1 | g)", data, family="gaussian", cluster="g")'
