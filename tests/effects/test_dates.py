"""Dates are day counts in a model, and dates in its labels, conditions and plots."""

import json
from datetime import date, datetime

import numpy as np
import pandas as pd
import pytest

import glmkit as gk

from support import assert_same, load_reference_data

ROWS = load_reference_data().assign(
    day=lambda rows: pd.Timestamp("2020-01-01") + pd.to_timedelta(5 * rows.index, "D"),
    wave=lambda rows: pd.to_datetime(np.where(rows.treated, "2021-06-01", "2021-03-01")),
)
ROWS["number"] = (ROWS.day - pd.Timestamp("1970-01-01")).dt.days
DAYS = [date(2020, 3, 1), date(2021, 3, 1)]


@pytest.fixture(scope="module")
def fit():
    return gk.glm("event ~ day + x", ROWS, "binomial", keep="wave")


def test_date_grid_has_date_labels(fit):
    actual = fit.margins({"day": ["2020-03-01", np.datetime64("2021-03-01")]})
    expected = gk.glm("event ~ number + x", ROWS, "binomial").margins({"number": [18322, 18687]})
    assert_same(actual, expected)
    assert actual["day"].tolist() == DAYS
    assert "2020-03-01  " in str(actual)
    assert actual.to_csv().splitlines()[1].startswith("2020-03-01,")
    assert json.loads(actual.to_json())[0]["day"] == "2020-03-01"
    assert actual.to_pandas().day.dt.year.tolist() == [2020, 2021]
    assert actual.to_polars()["day"].to_list() == DAYS
    assert actual.contrast(reference=pd.Timestamp(DAYS[1]))["contrast"].tolist() == [
        "2020-03-01 - 2021-03-01"
    ]


def test_duration_has_numeric_labels():
    fit = gk.glm("event ~ wait", ROWS.assign(wait=ROWS.day - ROWS.day.min()), "binomial")
    assert fit.margins({"wait": pd.Timedelta(weeks=2)})["wait"].tolist() == [14]


def test_labels_retain_time_of_day(fit):
    times = [datetime(2020, 3, 1, 8, 30), datetime(2020, 3, 2)]
    assert fit.margins({"day": times})["day"].tolist() == times


def test_changes_groups_and_levels_have_date_labels(fit):
    waves = [date(2021, 3, 1), date(2021, 6, 1)]
    assert fit.effects("day", change=DAYS)["contrast"].tolist() == ["2021-03-01 - 2020-03-01"]
    assert fit.margins(by="wave")["wave"].tolist() == waves
    new_rows = ROWS.rename(columns={"wave": "visit"})
    assert fit.margins(by="visit", data=new_rows)["visit"].tolist() == waves
    factor_fit = gk.glm("event ~ factor(wave) + x", ROWS, "binomial")
    assert factor_fit.effects("wave")["contrast"].tolist() == ["2021-06-01 - 2021-03-01"]
    assert factor_fit.margins({"wave": "2021-06-01"})["wave"].tolist() == waves[1:]


def test_saved_model_retains_date_columns(fit, tmp_path):
    fit.save(tmp_path / "model.glmkit")
    actual = gk.load(tmp_path / "model.glmkit").margins({"day": DAYS}, data=ROWS)
    assert actual["day"].tolist() == DAYS


@pytest.mark.parametrize(
    "draw",
    [
        lambda fit: fit.plot("day", by="wave"),
        lambda fit: fit.margins("day").plot(),
        lambda fit: fit.plot("residuals", x="day"),
        lambda fit: fit.plot("binned", x="day"),
        lambda fit: fit.dose("day", [0.5, 0.55]).plot(),
        lambda fit: gk.explore(ROWS[["day", "event"]], "event").plot(columns="day"),
    ],
)
def test_date_axis_has_date_ticks(fit, draw):
    figure = draw(fit)
    figure.draw_without_rendering()
    assert "2021" in [tick.get_text() for tick in figure.axes[0].get_xticklabels()]


@pytest.mark.usefixtures("no_figure_layout")
def test_report_formats_dates(fit, tmp_path):
    fit.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "dates from 2020-01-01 to " in page
    assert "Per 100 days of day" in page


def test_conditions_and_steps_accept_dates_and_durations(fit):
    assert_same(fit.margins(where="day >= '2021-03-01'"), fit.margins(where="day >= 18687"))
    assert_same(fit.margins(by="'2021-03-01' < wave"), fit.margins(by="wave"))
    assert_same(fit.effects("day", change=pd.Timedelta(weeks=4)), fit.effects("day", change=28))


def test_condition_accepts_date_list(fit):
    first = fit.margins(where="wave == 18687")
    assert_same(fit.margins(where="wave %in% c('2021-03-01', '2022-01-01')"), first)
    assert_same(fit.margins(where="!((wave) %in% c('2021-06-01'))"), first)


def test_comparison_with_invalid_date_raises(fit):
    with pytest.raises(gk.RequestError, match="'wave' holds dates, and '2021-6-1' is not one"):
        fit.margins(where="wave != '2021-6-1'")


def test_text_column_of_dates_is_compared_as_text(fit):
    text_rows = ROWS.assign(wave=ROWS.wave.dt.strftime("%Y-%m-%d"))
    actual = fit.margins(data=text_rows, where="wave != '2021-06-01'")
    assert_same(actual, fit.margins(data=ROWS[ROWS.wave < "2021-06-01"]))
    as_text = gk.glm("event ~ wave + x", text_rows, "binomial")
    at = {"wave": "2021-06-01"}
    assert_same(*(as_text.margins(at, data=rows, by="wave") for rows in (ROWS, text_rows)))


def test_dose_prints_as_date_and_its_contrast_as_days(fit):
    actual = fit.dose("day", [0.4, 0.5])
    for name in ("estimate", "conf_low", "conf_high"):
        assert f"{pd.Timestamp(actual[name][0], unit='D').date()}" in str(actual)
    assert f"{np.diff(actual['estimate'])[0]:.1f}" in str(actual.contrast())


def test_date_estimate_prints_no_p_value(fit):
    actual = fit.dose("day", [0.4, 0.5])
    assert "p_value" not in str(actual)
    assert "p_value" in str(actual.contrast())


def test_date_intervals_have_date_labels(fit):
    groups = fit.margins(by="cut(wave, c(18262, 18687.5, Inf))")
    assert groups[groups.columns[0]].tolist() == ["(2020-01-01, 2021-03-01]", "(2021-03-01, inf]"]
    factor_fit = gk.glm(
        "event ~ cut(day, c(18262, 18686.5, 19723), right = FALSE)", ROWS, "binomial"
    )
    assert factor_fit.effects()["contrast"].tolist() == [
        "([2021-03-01, 2024-01-01)) - ([2020-01-01, 2021-03-01))"
    ]
    labeled = fit.margins(by="cut(day, 2, labels = c('early', 'late'))")
    assert labeled[labeled.columns[0]].tolist() == ["early", "late"]
