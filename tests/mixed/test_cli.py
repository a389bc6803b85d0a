"""Mixed models on the command line agree with the library."""

import numpy as np
import pytest
from cli.conftest import run_command as run_command
from store.catalog import generate_grouped_rows

import glmkit as gk

ROWS = generate_grouped_rows()
LINEAR, LOGISTIC = "score ~ x + (1 | clinic)", "event ~ x + (1 | clinic)"


@pytest.fixture(autouse=True)
def _write_rows(run_command):
    ROWS.to_csv("grouped.csv", index=False)


def test_fit_adds_group_tables(run_command):
    flags = "--variance-components --icc --random-effects --statistics --level 0.9 --format csv"
    table = run_command(f"fit grouped.csv '{LINEAR}' --vcov kenward_roger {flags}").read_table()
    fit = gk.glm(LINEAR, ROWS, vcov="kenward_roger")
    for name in ("coefficients", "variance_components", "icc", "random_effects"):
        actual = table.loc[table["table"] == name, "conf_low"]
        np.testing.assert_allclose(actual, getattr(fit, name)(level=0.9)["conf_low"])


def test_summary_has_requested_variance_components_once(run_command):
    text = run_command(f"fit grouped.csv '{LINEAR}' --variance-components --ci profile").out
    assert text.count("Variance components") == 1
    assert str(gk.glm(LINEAR, ROWS).variance_components("profile")) in text


@pytest.mark.parametrize(("command", "choice"), [("predict", "zero"), ("effects", "conditional")])
def test_estimator_and_random_effects_options(run_command, command, choice):
    flags = f"--family binomial --quadrature 2 --random-effects {choice} --format csv"
    table = run_command(f"{command} grouped.csv '{LOGISTIC}' {flags}").read_table()
    fit = gk.glm(LOGISTIC, ROWS, "binomial", quadrature=2)
    expected = getattr(fit, command)(random_effects=choice)
    np.testing.assert_allclose(table["estimate"], expected["estimate"])


def test_saved_groups_match_codes_with_leading_zeros(run_command):
    rows = ROWS.assign(clinic=ROWS["clinic"].str[-2:].replace("01", "2"))
    rows.to_csv("codes.csv", index=False)
    rows[12:24].to_csv("new.csv", index=False)
    result = run_command(f"fit codes.csv '{LINEAR}' --method ml --save m.glm --with-groups")
    assert "15 levels" in result.out
    table = run_command("predict m.glm new.csv --format csv").read_table()
    expected = gk.glm(LINEAR, rows, method="ml").predict(rows[12:24])
    np.testing.assert_allclose(table["estimate"], expected["estimate"])


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (f"'{LINEAR}' --with-groups", "--with-groups"),
        ("'score ~ x' --icc", "--icc"),
        ("'score ~ x' --quadrature 5", "--quadrature"),
        (f"'{LINEAR}' --bayes --quadrature 5", "--quadrature"),
    ],
)
def test_inapplicable_flag_is_named(run_command, arguments, flag):
    result = run_command(f"fit grouped.csv {arguments}")
    assert result.status == 1
    assert flag in result.err
