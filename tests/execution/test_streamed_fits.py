"""Every result of a streamed fit equals that of the fit in memory."""

import pickle

import numpy as np
import pandas as pd
import pytest

import glmkit as gk
from glmkit.execution import streams
from glmkit.families import FAMILIES

from support import assert_posteriors_agree, mark_slow_except

pytestmark = pytest.mark.usefixtures("streaming")

FORMULA = "event ~ x * g + z + t"
OUTCOMES = {
    "event": "binomial quasibinomial",
    "amount": "gaussian gamma inverse_gaussian",
    "cost": "tweedie",
    "proportion": "beta",
    "grade": "ordinal multinomial",
}


def fit_streamed_and_in_memory(directory, rows):
    fits = [
        gk.glm(FORMULA, data, "binomial", keep=["unit", "stratum"]) for data in (directory, rows)
    ]
    assert fits[0].model.rows.is_streamed
    return fits


@pytest.fixture
def fits(directory, rows):
    return fit_streamed_and_in_memory(directory, rows)


@pytest.fixture(scope="module")
def shared_fits(directory, rows):
    """The same as `fits`, for tests that do not depend on what the fits have cached."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLMKIT_STREAM", "always")
        return fit_streamed_and_in_memory(directory, rows)


@pytest.fixture
def passes(monkeypatch):
    """Record the columns that every complete pass reads."""
    column_names, original = [], streams.StreamedBlocks.map

    def map_and_record(blocks, function):
        yield from original(blocks, function)
        column_names.append(blocks.names)

    monkeypatch.setattr(streams.StreamedBlocks, "map", map_and_record)
    return column_names


# Each of the other families has the passes of one of these.
QUICK_FAMILIES = [
    *("gaussian", "binomial", "quasipoisson", "gamma", "negbin", "tweedie", "beta"),
    *("zero_inflated_poisson", "hurdle_poisson", "ordinal", "multinomial"),
]


@pytest.mark.parametrize("family", mark_slow_except(FAMILIES, QUICK_FAMILIES))
def test_family_matches_memory(family, directory, rows, assert_equal):
    outcome = next((k for k, names in OUTCOMES.items() if family in names.split()), "count")
    link = "log" if outcome == "amount" else None
    actual, expected = (
        gk.glm(f"{outcome} ~ x + g", data, family, link) for data in (directory, rows)
    )
    assert_equal(actual, expected)
    assert_equal(actual.effects(), expected.effects())
    assert_equal(*(np.array([fit.null_deviance, fit.loglik]) for fit in (actual, expected)))


METHODS = {
    "groups": lambda fit: fit.effects("x", by="g", change="iqr", where="z > 1.5"),
    "balanced": lambda fit: fit.margins("g", others="balanced"),
    "predict": lambda fit: fit.predict(),
    "anova": lambda fit: fit.anova(),
    "robust": lambda fit: fit.with_vcov("HC3").effects("x", unconditional=True),
    "clusters": lambda fit: fit.with_vcov(cluster=["unit", np.arange(1200) // 30]),
    "bootstrap": lambda fit: fit.bootstrap(200, seed=1),
    "residuals": lambda fit: fit.residuals("pearson"),
    "quantile residuals": lambda fit: fit.residuals("quantile", seed=1),
    "influence": lambda fit: fit.influence(),
    "goodness": lambda fit: fit.goodness_of_fit(),
    "folds": lambda fit: fit.validate(folds=2, seed=1),
    "pickle": lambda fit: pickle.loads(pickle.dumps(fit)).effects(),
}


@pytest.mark.parametrize("method", METHODS)
def test_method_matches_memory(method, shared_fits, assert_equal):
    assert_equal(*map(METHODS[method], shared_fits))


def test_summary_and_checks_match_memory(fits):
    assert repr(fits[0]) == repr(fits[1])
    assert repr(fits[0].check()) == repr(fits[1].check())


def test_new_data_are_streamed(fits, directory, rows, assert_equal):
    fit = fits[1]
    assert_equal(fit.margins("g", data=directory), fit.margins("g", data=rows))
    assert_equal(fit.validate(directory), fit.validate(rows))


def test_validation_retains_only_a_sample(fits, directory, rows, set_options):
    set_options(max_validation_rows=600)
    actual, expected = fits[1].validate(directory), fits[1].validate(rows)
    assert len(actual.scored.y) == pytest.approx(len(expected.scored.y) / 2, rel=0.05)
    assert "even sample" in repr(actual)
    assert actual.held_out["auc"] == pytest.approx(expected.held_out["auc"], abs=0.05)
    assert actual.held_out | {"auc": 0} == pytest.approx(expected.held_out | {"auc": 0}, rel=1e-9)


def test_survey_matches_memory(directory, rows, assert_equal):
    survey = gk.Survey(weights="w", strata="stratum", psu="unit", subset="x > -1")
    fits = [gk.glm(FORMULA, data, "binomial", survey=survey) for data in (directory, rows)]
    assert_equal(*(fit.effects() for fit in fits))


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_multilevel_posterior_matches_memory(directory, rows, passes):
    fits = [
        gk.bayes_glm("amount ~ x + (1 | unit)", data, draws=250, seed=1)
        for data in (directory, rows)
    ]
    # The sampler has its rows in memory.
    assert len(passes) < 15
    assert fits[0].priors.to_text() == fits[1].priors.to_text()
    for compute in (gk.BayesFit.predict, gk.BayesFit.random_effects):
        assert_posteriors_agree(*map(compute, fits), draw_count=1000)


def test_posterior_above_available_memory_raises(directory, monkeypatch):
    monkeypatch.setattr(streams.StreamedBlocks, "external_row_count", 10**13)
    with pytest.raises(gk.RequestError, match="A posterior"):
        gk.bayes_glm("amount ~ x + (1 | unit)", directory)


def test_formula_state_uses_all_files(directory, rows, assert_equal):
    formula = (
        "amount ~ ns(x, 3) + poly(z, 2) + scale(w) + factor(stratum) + relevel(g, 'c') "
        "+ I(grade > 'low') + interaction(flag, t)"
    )
    options = {"weights": rows["w"].to_numpy(), "frequency": "repeats", "offset": 0.5}
    assert_equal(*(gk.glm(formula, data, "gamma", "log", **options) for data in (directory, rows)))


def test_rows_without_a_level_are_excluded(directory, rows, assert_equal):
    with pytest.warns(gk.GlmWarning, match="no level"):
        fits = [gk.glm("amount ~ cut(x, c(-1, 0, 1)) + g", data) for data in (directory, rows)]
    assert_equal(*fits)


def test_array_argument_is_copied(directory, rows):
    offset = rows["w"].to_numpy(copy=True)
    fit = gk.glm("count ~ x", directory, "poisson", offset=offset)
    before = fit.fitted()
    offset[:] = 0
    assert (fit.fitted() == before).all()


def test_error_row_number_spans_files(rows, tmp_path):
    rows[:700].to_parquet(tmp_path / "a.parquet")
    rows[700:].assign(w=np.where(np.arange(500) == 10, -1, 1)).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(gk.DataError, match="row 711"):
        gk.glm("amount ~ t", tmp_path, weights="w")


def test_fit_pass_count_is_bounded(directory, rows, passes, monkeypatch, set_options, assert_equal):
    set_options(min_subsample_start_rows=0)
    with monkeypatch.context() as patch:
        patch.setattr(gk.Fit, "_cache_statistics", lambda fit: None)
        fit = gk.glm("event ~ x + w + t + flag", directory, "binomial")
    assert [len(names) for names in passes].count(5) <= 2 + fit.model.solution.iteration_count <= 8
    passes.clear()
    # The null model, the deviance and the residual quartiles take one pass each.
    fit._cache_statistics()
    assert len(passes) == 3
    str(fit)
    assert len(passes) == 3
    assert_equal(fit, gk.glm("event ~ x + w + t + flag", rows, "binomial"))
    passes.clear()
    fit.effects()
    assert len(passes) == 1


def test_null_model_with_many_distinct_outcomes_matches_memory(directory, rows, set_options):
    set_options(max_aggregated_rows=100)
    actual, expected = (
        gk.glm("amount ~ x", data, "gamma").null_deviance for data in (directory, rows)
    )
    assert actual == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("change", ["rewrite", "delete"])
def test_changed_file_raises(change, rows, tmp_path):
    for name in "ab":
        rows.to_parquet(tmp_path / f"{name}.parquet")
    fit = gk.glm("amount ~ x", tmp_path)
    rows[::-1].to_parquet(tmp_path / "b.parquet")
    if change == "delete":
        (tmp_path / "b.parquet").unlink()
    with pytest.raises(gk.DataError, match=r"b\.parquet' has changed or been deleted"):
        fit.effects()
    assert len(fit.predict({"x": [1.0]})) == 1


def test_saved_fit_includes_streamed_rows(fits, tmp_path, assert_equal):
    fits[0].save(tmp_path / "fit.glm", with_data=True)
    assert_equal(gk.load(tmp_path / "fit.glm").effects(), fits[1].effects())


GATHERING_METHODS = {
    "fitted": lambda fit, path: fit.fitted(),
    "quantile residuals": lambda fit, path: fit.residuals("quantile"),
    "influence": lambda fit, path: fit.influence(),
    "predict": lambda fit, path: fit.predict(),
    "effects": lambda fit, path: fit.effects("x", average=False),
    "bootstrap": lambda fit, path: fit.bootstrap(200),
    "save": lambda fit, path: fit.save(path / "fit.glm", with_data=True),
}


@pytest.mark.parametrize("method", GATHERING_METHODS)
def test_result_above_available_memory_raises_before_any_pass(
    method, fits, passes, set_options, tmp_path
):
    set_options(max_unchecked_bytes=0, available_memory_bytes=1000)
    passes.clear()
    with pytest.raises(gk.RequestError, match=r"1,200 rows would need about .* GB of memory"):
        GATHERING_METHODS[method](fits[0], tmp_path)
    assert not passes


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predictions_are_written_to_a_file(suffix, directory, rows, tmp_path):
    fit, path = gk.glm("grade ~ w + g", directory, "ordinal"), tmp_path / f"out.{suffix}"
    expected = fit.predict(rows).to_pandas()
    for data in (directory, None):
        assert fit.predict(data, to=path) is None
        pd.testing.assert_frame_equal(gk.read(path), expected, check_dtype=False, rtol=1e-12)


def test_failed_prediction_preserves_the_output_file(directory, rows, tmp_path):
    fit, path = gk.glm("amount ~ g", rows[rows["g"] != "a"]), tmp_path / "out.csv"
    path.write_text("earlier")
    with pytest.raises(gk.DataError, match="'a'"):
        fit.predict(directory, to=path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    with pytest.raises(gk.RequestError, match="would overwrite an input"):
        fit.predict(directory, to=directory / "part-8.parquet")
    with pytest.raises(gk.RequestError, match=r"\.parquet or \.csv"):
        fit.predict(directory, to="out.xlsx")


def test_progress_appears_only_in_a_terminal(fits, monkeypatch, set_options, capsys):
    set_options(progress_delay_seconds=0)
    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (False, True):
        monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
        fits[0].fitted()
        output = capsys.readouterr()
        assert not output.out
        assert ("Reading 1,200 rows" in output.err) == is_terminal
