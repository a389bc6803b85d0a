"""Each command's output equals the library's result for the same options."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from store.catalog import generate_rows

import glmkit as gk

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
LOGIT = "rows.csv 'event ~ x * g + z' --family binomial"


def fit_logit(**options):
    return gk.glm("event ~ x * g + z", "rows.csv", "binomial", **options)


def test_fit_prints_the_summary_and_effects(run_command):
    result = run_command(f"fit {LOGIT} --effects")
    assert (result.status, result.err) == (0, "")
    assert result.out == f"{fit_logit().summary().to_text()}\n{fit_logit().effects().to_text()}"


@pytest.mark.parametrize(
    ("formula", "line", "options"),
    [
        (
            "amount ~ x",
            "--family gamma --link log --weights time",
            {"family": "gamma", "link": "log", "weights": "time"},
        ),
        (
            "count ~ x",
            "--family 'negbin(theta=2)' --exposure time",
            {"family": "negbin(theta=2)", "exposure": "time"},
        ),
        ("amount ~ x", "--offset z --frequency repeats", {"offset": "z", "frequency": "repeats"}),
        (
            "successes ~ x",
            "--family binomial --trials trials",
            {"family": "binomial", "trials": "trials"},
        ),
        (
            "grade ~ x",
            "--family ordinal --order low,mid,high",
            {"family": "ordinal", "order": ["low", "mid", "high"]},
        ),
        (
            "k ~ x",
            "--family multinomial --order 20 --order 10,30",
            {"family": "multinomial", "order": [20, 10, 30]},
        ),
        (
            "event ~ x",
            "--family binomial --method firth",
            {"family": "binomial", "method": "firth"},
        ),
        ("amount ~ x", "--vcov HC3", {"vcov": "HC3"}),
        ("amount ~ x", "--cluster clinic,year", {"cluster": ["clinic", "year"]}),
        ("amount ~ x", "--cluster clinic", {"cluster": "clinic"}),
        (
            "amount ~ x",
            "--survey time --strata stratum --psu unit --subset 'k > 10' --df 7",
            {"survey": gk.Survey("time", "stratum", "unit", subset="k > 10", df=7)},
        ),
        (
            "amount ~ x",
            "--survey time --replicates replicate --replicate-scale 0.3 --no-combined --mse",
            {
                "survey": gk.Survey(
                    "time", replicates="replicate", scale=0.3, combined=False, mse=True
                )
            },
        ),
    ],
)
def test_model_options_match_library(run_command, formula, line, options):
    result = run_command(f"fit rows.csv '{formula}' {line} --format csv")
    assert result.out == gk.glm(formula, "rows.csv", **options).coefficients().to_csv(), result.err


@pytest.mark.parametrize(
    ("line", "compute_expected"),
    [
        ("fit --exponentiate --level 0.9", lambda f: f.coefficients(True, level=0.9)),
        (
            "fit --standardize --ci profile",
            lambda f: f.coefficients(standardize=True, ci="profile"),
        ),
        ("fit --bootstrap 30 --seed 4", lambda f: f.bootstrap(30, seed=4).coefficients()),
        ("predict --scale link", lambda f: f.predict("rows.csv", "link")),
        ("effects", lambda f: f.effects()),
        ("effects --variables x,z --change -0.5", lambda f: f.effects(["x", "z"], change=-0.5)),
        (
            "effects --variables x --change 2,4 --compare ratio",
            lambda f: f.effects("x", change=(2, 4), compare="ratio"),
        ),
        (
            "effects --change x=sd --change g=ç,a",
            lambda f: f.effects(change={"x": "sd", "g": ("ç", "a")}),
        ),
        ("effects --variables x,z --together", lambda f: f.effects(["x", "z"], together=True)),
        ("effects --variables z --no-average", lambda f: f.effects("z", average=False)),
        (
            "effects --variables x --by k --contrast pairwise --adjust holm",
            lambda f: f.effects("x", by="k").contrast(adjust="holm"),
        ),
        ("margins --at x=2,4.5 --at g", lambda f: f.margins({"x": [2, 4.5], "g": "levels"})),
        (
            "margins --at z=-1,quartiles --others means",
            lambda f: f.margins({"z": [-1, "quartiles"]}, others="means"),
        ),
        (
            "margins --by 'g, cut(year, 2)' --where 'k > 10'",
            lambda f: f.margins(by=["g", "cut(year, 2)"], where="k > 10"),
        ),
        ("margins --at g --test 'b1 = b2'", lambda f: f.margins("g").test("b1 = b2")),
        (
            "margins --data rows.csv --data-weights time",
            lambda f: f.margins(data="rows.csv", weights="time"),
        ),
        ("check", lambda f: f.check()),
    ],
)
def test_result_options_match_library(run_command, line, compute_expected):
    result = run_command(f"{line} {LOGIT} --format csv")
    assert result.out == compute_expected(fit_logit(keep=["k", "year"])).to_csv(), result.err


def test_part_and_outcome_options_match_library(run_command):
    fit = gk.glm("visits ~ x | z", "rows.csv", "hurdle_poisson")
    command = "margins rows.csv 'visits ~ x | z' --family hurdle_poisson --format csv"
    assert run_command(f"{command} --part zero").out == fit.margins(part="zero").to_csv()
    assert run_command(f"{command} --outcome 0,1").out == fit.margins(outcome=[0, 1]).to_csv()


def test_bayesian_fit_matches_library(run_command):
    priors = {"x": "normal(0, 0.1)", "Intercept": "student_t(3, 0, 5)"}
    posterior = gk.bayes_glm("amount ~ x", "rows.csv", priors=priors, chains=2, draws=200, seed=3)
    line = "rows.csv 'amount ~ x' --bayes --chains 2 --draws 200 --seed 3"
    line += " --priors 'x=normal(0, 0.1)' --priors 'Intercept=student_t(3, 0, 5)'"
    assert run_command(f"fit {line} --save post.glm").out == posterior.summary().to_text()
    assert (
        run_command("effects post.glm rows.csv --format csv").out
        == posterior.effects(data="rows.csv").to_csv()
    )


def test_machine_readable_output_concatenates_tables(run_command):
    line, fit = f"fit {LOGIT} --effects --anova --statistics", fit_logit()
    table = run_command(f"{line} --format csv").read_table()
    assert table["table"].unique().tolist() == ["coefficients", "anova", "effects", "statistics"]
    estimates = table.groupby("table")["estimate"].apply(list)
    assert estimates["coefficients"] == pytest.approx(list(fit.coef.values()), 1e-14)
    assert estimates["effects"] == pytest.approx(fit.effects()["estimate"], 1e-14)
    records = json.loads(run_command(f"{line} --format json").out)
    assert len(records) == len(table)
    statistics = {row["term"]: row["estimate"] for row in records if row["table"] == "statistics"}
    assert (statistics["n"], statistics["aic"]) == (119, fit.aic)


@pytest.mark.parametrize("output_format", ["markdown", "latex", "json"])
def test_output_format_matches_library(run_command, output_format):
    assert (
        run_command(f"effects {LOGIT} --format {output_format}").out.strip()
        == getattr(fit_logit().effects(), f"to_{output_format}")().strip()
    )


def test_output_suffix_selects_format(run_command):
    assert run_command(f"effects {LOGIT} -o effects.csv").out == ""
    assert Path("effects.csv").read_text(encoding="utf-8") == fit_logit().effects().to_csv()


def test_warnings_go_to_standard_error(run_command):
    result = run_command("fit rows.csv 'amount ~ x + I(2 * x)' --format json")
    assert [row["estimate"] is None for row in json.loads(result.out)] == [False, False, True]
    assert re.fullmatch(r"Warning: Some coefficients are aliased.*\n", result.err)


def test_warning_names_flag(run_command):
    assert "--method='firth'" in run_command("fit rows.csv 'x > 3 ~ x' --family binomial").err


def test_predict_preserves_rows_and_carried_columns(run_command):
    Path("new.csv").write_text(
        "id,big,day,x,g,z,estimate\n"
        "007,9007199254740993,2024-02-29,2,b,0,1.50\n"
        "=1+1,,,3,a,,2\n"
        "009,5,2023-01-01,4,a,1,\n"
    )
    lines = run_command(f"predict {LOGIT} --data new.csv --carry all --format csv").out.splitlines()
    assert lines[0].startswith("id,big,day,x,g,z,estimate_input,row,estimate,")
    assert lines[1].startswith("007,9007199254740993,2024-02-29,2,b,0,1.50,")
    assert lines[2].startswith("'=1+1,,,3,a,,2")
    table = run_command(f"predict {LOGIT} --data new.csv --carry g,x --format csv").read_table()
    assert table["x"].tolist() == [2, 3, 4]
    np.testing.assert_allclose(
        table["estimate"].to_numpy(), fit_logit().predict("new.csv")["estimate"]
    )
    assert table["estimate"].isna().tolist() == [False, True, False]
    records = json.loads(
        run_command(f"predict {LOGIT} --data new.csv --carry big,day --format json").out
    )
    assert [row["big"] for row in records] == [9007199254740993, None, 5]
    assert [row["day"] for row in records] == ["2024-02-29", None, "2023-01-01"]


def test_predict_repeats_a_carried_value_for_each_category(run_command):
    table = run_command(
        "predict rows.csv 'grade ~ z' --family multinomial --carry x --format csv"
    ).read_table()
    assert table["x"].tolist() == generate_rows()["x"].repeat(3).tolist()


def test_saved_model_replaces_data_and_formula(run_command):
    run_command(f"fit {LOGIT} --save without_data.glm")
    run_command(f"fit {LOGIT} --save with_data --with-data --keep k")
    for command in ("fit", "effects --by k", "margins --at g", "check"):
        assert (
            run_command(f"{command} with_data").out == run_command(f"{command} {LOGIT}").out != ""
        )
    expected = run_command(f"predict {LOGIT} --carry k").out
    assert run_command("predict without_data.glm rows.csv --carry k").out == expected
    assert run_command("predict without_data.glm --data rows.csv --carry k").out == expected
    assert re.search(
        r"Give --data .* with --with-data\.", run_command("effects without_data.glm").err
    )


def test_reading_options_apply_to_every_file(run_command):
    Path("custom.data").write_text("made up\ny|x|other\n1,5|1|1\n2,5|2|?\n-9|3|3\n4,5|5|4\n7|6|5\n")
    options = "--file-format csv --separator '|' --decimal , --skip 1 --missing -9"
    result = run_command(f"predict custom.data 'y ~ x' --data custom.data {options} --format csv")
    expected = np.polyval(np.polyfit([1, 2, 5, 6], [1.5, 2.5, 4.5, 7], 1), [1, 2, 3, 5, 6])
    np.testing.assert_allclose(result.read_table()["estimate"], expected)
    assert result.err == ""


def test_check_adds_requested_tables(run_command):
    fit = fit_logit(keep="clinic")
    parts = [
        fit.check(),
        fit.goodness_of_fit(),
        fit.vif(),
        fit.validate(folds=3, groups="clinic", seed=1),
    ]
    line = f"check {LOGIT} --goodness-of-fit --vif --folds 3 --groups clinic --seed 1"
    assert run_command(line).out == "\n".join(part.to_text() for part in parts)
    assert run_command(f"{line} --format csv").read_table()["table"].nunique() == 4


def test_explore_matches_library(run_command):
    expected = gk.explore("rows.csv", "count", ["x", "g"])
    assert run_command("explore rows.csv count --columns x,g").out == expected.to_text()
    assert (
        run_command("explore rows.csv --outcome count --columns x,g --format csv").out
        == expected.to_csv()
    )


@pytest.mark.usefixtures("no_figure_rendering")
def test_report_option_writes_html(run_command):
    assert run_command(f"fit {LOGIT} --report report.html").status == 0
    assert "event ~ x * g + z" in Path("report.html").read_text(encoding="utf-8")


def test_demo_prints_effects(run_command):
    result = run_command("demo")
    assert (result.status, result.err) == (0, "")
    assert "Average marginal effects: probability of vote = Dole" in result.out


@pytest.mark.parametrize(
    "command", ["", "fit", "predict", "effects", "margins", "check", "explore"]
)
def test_help_prints_usage(run_command, command):
    result = run_command(f"{command} --help")
    assert result.status == 0
    assert f"Usage: glmkit {command}" in result.out


def test_parquet_suffix_writes_predictions(run_command):
    assert run_command(f"predict {LOGIT} --output predicted.parquet").status == 0
    written = pd.read_parquet("predicted.parquet")["estimate"]
    assert written.equals(fit_logit().predict("rows.csv").to_pandas()["estimate"])


@pytest.mark.parametrize(
    "command",
    [
        f"fit {LOGIT} --effects --anova --statistics",
        f"predict {LOGIT} --carry all",
        f"margins {LOGIT} --at g --at x=0,1",
        f"check {LOGIT} --vif --goodness-of-fit",
        "explore rows.csv event",
    ],
)
def test_parquet_output_equals_csv_output(run_command, command):
    assert run_command(f"{command} --output result.parquet").status == 0
    written = pd.read_parquet("result.parquet")
    expected = run_command(f"{command} --format csv").read_table()
    assert list(written) == list(expected)
    for name in expected.select_dtypes("float"):
        np.testing.assert_allclose(written[name].astype(float), expected[name], 1e-12, 1e-15)


def test_saved_model_with_text_dates_predicts_for_file(run_command):
    days = pd.DataFrame({"day": ["2020-06-01", "2020-07-01"] * 2, "y": [1, 5, 3, 9]})
    days.to_csv("days.csv", index=False)
    assert run_command("fit days.csv 'y ~ day' --text day --save days.glm").status == 0
    actual = run_command("predict days.glm days.csv --format csv").read_table()
    assert actual["estimate"].tolist() == pytest.approx([2, 7, 2, 7])
