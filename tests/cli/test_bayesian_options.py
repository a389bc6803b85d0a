"""The options of Bayesian fits give the results of the library."""

from functools import cache

import numpy as np
import pytest
from store.catalog import generate_grouped_rows

import glmkit as gk
from glmkit.cli.values import parse_priors

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")

ROWS = generate_grouped_rows()
FORMULA = "score ~ x + (x | clinic)"
PRIORS = {"slopes": "normal(0, 2)", "sd(x | clinic)": "gamma(2, 4)", "cor(clinic)": "lkj(2)"}
MODEL = (
    f"grouped.csv '{FORMULA}' --bayes --chains 2 --draws 200 --seed 1 --priors 'normal(0, 2)' "
    "--priors 'sd(x | clinic) = gamma(2, 4), cor(clinic)=lkj(2)'"
)


@cache
def fit_posterior(**options):
    return gk.bayes_glm(FORMULA, ROWS, priors=PRIORS, chains=2, draws=200, seed=1, **options)


@pytest.fixture(autouse=True)
def _write_inputs(run_command):
    ROWS.to_csv("grouped.csv", index=False)
    fit_posterior().save("post.glm", with_data=True)


def assert_tables_match(result, expected_tables):
    actual = result.read_table()
    for name, expected in expected_tables.items():
        rows = actual[actual["table"] == name]
        numeric = expected.to_pandas().select_dtypes(float)
        assert numeric.size
        for column in numeric:
            assert rows[column].tolist() == pytest.approx(expected[column], nan_ok=True), name


def test_fit_with_named_priors_adds_posterior_tables(run_command):
    flags = "--variance-components --random-effects --diagnostics --test 'x > 0.5' --rope -0.1,0.6"
    fit, result = fit_posterior(), run_command(f"fit {MODEL} {flags} --level 0.9 --format csv")
    expected = {
        "coefficients": fit.coefficients(level=0.9),
        "variance_components": fit.variance_components(level=0.9),
        "random_effects": fit.random_effects(level=0.9),
        "diagnostics": fit.diagnostics(),
        "test": fit.test("x > 0.5", level=0.9),
        "rope": fit.rope(-0.1, 0.6, level=0.9),
    }
    assert_tables_match(result, expected)


def test_summary_has_requested_level_and_tables(run_command):
    fit = fit_posterior()
    assert run_command("fit post.glm").out == fit.summary().to_text()
    text = run_command("fit post.glm --variance-components --level 0.5 --rope auto").out
    assert fit.rope(level=0.5).to_text() in text
    assert text.count("Variance components") == 1
    printed = next(line for line in text.splitlines() if line.startswith("sd(x | clinic)"))
    expected = np.quantile(fit.draws["sd(x | clinic)"], [0.25, 0.75])
    assert list(map(float, printed.split()[5:7])) == pytest.approx(expected, abs=0.001)
    assert printed.endswith("gamma(2, 4) *")


def test_prior_only_fit_matches_library(run_command):
    expected = fit_posterior(prior_only=True).margins({"x": [0, 1]})
    assert run_command(f"margins {MODEL} --prior-only --at x=0,1").out == expected.to_text()


@pytest.mark.parametrize(
    ("command", "choice"),
    [("predict", "marginal"), ("effects", "conditional"), ("margins", "zero")],
)
def test_random_effects_option(run_command, command, choice):
    expected = getattr(fit_posterior(), command)(random_effects=choice)
    assert run_command(f"{command} post.glm --random-effects {choice}").out == expected.to_text()


def test_effects_take_an_inequality_and_a_region(run_command):
    effects = fit_posterior().effects()
    assert run_command("effects post.glm --test 'x > 0.5'").out == effects.test("x > 0.5").to_text()
    assert run_command("effects post.glm --rope 0.5").out == effects.rope(0.5).to_text()


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--no-refit", {"refit": False}),
        ("--by clinic --max-refits 0", {"by": "clinic", "refit": 0}),
    ],
)
def test_check_adds_loo_and_sensitivity(run_command, flags, options):
    fit = fit_posterior()
    result = run_command(f"check post.glm --loo {flags} --sensitivity --format csv")
    assert_tables_match(result, {"loo": fit.loo(**options), "sensitivity": fit.sensitivity()})


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["flat"], "flat"),
        (["student_t(3, 0, scale=2)"], "student_t(3, 0, scale=2)"),
        (["1|2=normal(0, 1),g[a,b]=flat"], {"1|2": "normal(0, 1)", "g[a,b]": "flat"}),
        (['"a,b=c"=flat', "I(x == 1)=flat"], {"a,b=c": "flat", "I(x == 1)": "flat"}),
    ],
)
def test_priors_are_parsed(texts, expected):
    assert parse_priors(texts) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit rows.csv 'amount ~ x' --prior-only", "--prior-only applies only to a Bayesian"),
        ("fit rows.csv 'amount ~ x' --rope 1", "--rope needs a model that is fitted with --bayes"),
        ("effects rows.csv 'amount ~ x' --rope 1", "--rope needs"),
        ("check rows.csv 'amount ~ x' --loo", "--loo needs"),
        ("fit post.glm --rope 1,2,3", "--rope='1,2,3'"),
        ("check post.glm --by clinic", "--by applies to --loo"),
        ("check post.glm --loo --refit --max-refits 2", "only one of"),
        (f"fit {MODEL} --priors flat", "two priors for 'slopes'"),
        (f"fit {MODEL} --priors 'sd(clinik)=flat'", "sd(clinic)"),
    ],
)
def test_invalid_option_is_named(run_command, line, message):
    result = run_command(line)
    assert (result.status, result.out) == (1, "")
    assert message in result.err
