import pickle
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from store.archives import assert_resaving_is_idempotent
from store.catalog import FITS, fit_catalog_model, generate_rows

import glmkit as gk
from glmkit.families import FAMILIES, Poisson
from glmkit.formula import functions
from glmkit.store.expressions import _CROSSED_LEVELS, _PRODUCT_BASIS, _SAVED_NAMES

from support import force_code_path

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.glm"


def save_and_load(original, path, **options):
    original.save(path, **options)
    return gk.load(path)


def assert_identical(actual, expected):
    if "bootstrap" in expected.to_text():
        # Without rows the replicates are in another order, so their sums round differently.
        pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas(), rtol=1e-10, atol=0)
    else:
        assert actual.to_csv() == expected.to_csv()
    assert actual.to_text() == expected.to_text()


def list_rowless_summary_lines(fit):
    """Return the summary without the lines that need rows."""
    if isinstance(fit, gk.BayesFit):
        diagnostics = fit.diagnostics().to_csv().splitlines()
        lines = [line for line in diagnostics if "predictive" not in line]
        return [lines, str(fit.priors), str(fit.sampler_diagnostics())]
    needs_rows = ("Deviance residuals", *["Overall test"] * (fit.model.estimator.reduces_bias))
    *sections, statistics = fit.summary().sections
    return [*map(str, sections), *(pair for pair in statistics.pairs if pair[0] not in needs_rows)]


@pytest.mark.parametrize("name", FITS)
def test_rowless_round_trip_preserves_results(name, path):
    original, new_data = fit_catalog_model(name), generate_rows().head(30)
    loaded = save_and_load(original, path)
    assert_resaving_is_idempotent(loaded, path)
    assert type(loaded) is type(original)
    assert list_rowless_summary_lines(loaded) == list_rowless_summary_lines(original)
    np.testing.assert_equal(loaded.coef, original.coef)
    np.testing.assert_allclose(loaded.vcov, original.vcov, 1e-12 * ("bootstrap" in name))
    assert_identical(loaded.coefficients(level=0.8), original.coefficients(level=0.8))
    assert_identical(loaded.test("b1 = b2"), original.test("b1 = b2"))
    assert_identical(loaded.predict(new_data), original.predict(new_data))
    for compute in (
        lambda f: f.margins({"x": [2, 4]}, data=new_data),
        lambda f: f.effects("x", data=new_data),
    ):
        assert_identical(compute(loaded), compute(original))


@pytest.mark.parametrize("name", FITS)
def test_round_trip_with_rows_preserves_results(name, path):
    original = fit_catalog_model(name)
    loaded = save_and_load(original, path, with_data=True)
    assert_resaving_is_idempotent(loaded, path, with_data=True)
    assert str(loaded) == str(original)
    assert_identical(loaded.predict(), original.predict())
    assert_identical(loaded.effects(), original.effects())
    if not isinstance(original, gk.BayesFit):
        assert_identical(*(f.margins(unconditional=True) for f in (loaded, original)))
    np.testing.assert_equal(loaded.fitted(), original.fitted())


def test_catalog_covers_every_family():
    assert {fit_catalog_model(name).family for name in FITS} == set(FAMILIES)


def test_every_stateful_function_has_saved_name():
    assert functions.BOUND_FUNCTIONS.keys() == {*_SAVED_NAMES, _CROSSED_LEVELS, _PRODUCT_BASIS}


def test_file_is_independent_of_design_structure(path):
    with force_code_path("coded blocks"):
        original = FITS["gaussian"](generate_rows())
        original.save(path, with_data=True)
        assert_identical(gk.load(path).effects(), original.effects())
    loaded = gk.load(path)
    assert not loaded.model.specification.uses_codes
    np.testing.assert_allclose(loaded.effects()["std_error"], original.effects()["std_error"], 1e-9)


def test_saved_rows_support_new_inference(path):
    original = gk.glm("count ~ x + g", generate_rows(), "poisson", keep="clinic")
    loaded = save_and_load(original, path, with_data=True)
    for compute in (
        lambda f: f.with_vcov(cluster="clinic").coefficients(),
        lambda f: f.bootstrap(20, seed=1).coefficients(),
        lambda f: f.anova(),
        lambda f: f.coefficients(ci="profile"),
    ):
        assert compute(loaded).to_text() == compute(original).to_text()


@pytest.mark.parametrize(
    "compute",
    [
        lambda f, path: f.effects(),
        lambda f, path: f.margins(by="g"),
        lambda f, path: f.predict(),
        lambda f, path: f.residuals(),
        lambda f, path: f.simulate(),
        lambda f, path: f.with_vcov("HC1"),
        lambda f, path: f.bootstrap(20),
        lambda f, path: f.influence(),
        lambda f, path: f.check(),
        lambda f, path: f.validate(folds=2),
        lambda f, path: f.save(path, with_data=True),
    ],
)
@pytest.mark.parametrize("name", ["poisson", "clustered", "bootstrap"])
def test_method_that_needs_rows_raises_without_them(compute, name, path):
    loaded = save_and_load(fit_catalog_model(name), path)
    with pytest.raises(gk.RequestError, match="with_data=True"):
        compute(loaded, path)


@pytest.mark.parametrize("name", ["survey", "replicates"])
def test_cross_validation_of_rowless_survey_raises(name, path):
    with pytest.raises(gk.RequestError, match="with_data=True"):
        save_and_load(fit_catalog_model(name), path).validate(folds=2)


@pytest.mark.parametrize("name", FITS)
def test_default_save_has_no_row_values(name, path):
    fit_catalog_model(name).save(path)
    content, table = path.read_bytes(), generate_rows()
    assert b"clinic-" not in content
    # A multiple of 0.005 can also be a sampler's acceptance rate.
    distinctive_values = [value for value in table["time"].to_numpy() if round(1000 * value) % 5]
    assert len(distinctive_values) > len(table) / 2
    assert not any(value.tobytes() in content for value in distinctive_values)
    with zipfile.ZipFile(path) as archive:
        shapes = [np.load(archive.open(item)).shape for item in archive.namelist()[1:]]
    assert not {fit_catalog_model(name).model.row_counts.used_count, len(table)} & {
        size for item in shapes for size in item
    }


def test_default_save_hides_bootstrap_seed_and_order(path):
    original = fit_catalog_model("bootstrap")
    actual, expected = (
        f.coefficients().draws[0] for f in (save_and_load(original, path), original)
    )
    assert b"seed" not in path.read_bytes()
    assert (actual == expected).all(1).mean() < 0.2
    np.testing.assert_equal(np.sort(actual, 0), np.sort(expected, 0))


def test_bca_bootstrap_requires_with_data(path):
    original = fit_catalog_model("binomial").bootstrap(50, seed=1, interval="bca")
    with pytest.raises(gk.RequestError, match="each row's influence"):
        original.save(path)
    assert_identical(save_and_load(original, path, with_data=True).effects(), original.effects())


def test_default_save_omits_notes_that_quote_data(tmp_path, path):
    lines = [f"2024-01-{day:02},{day % 7}" for day in range(1, 20)]
    (tmp_path / "rows.csv").write_text("\n".join(["day,y", *lines, "", "Source: secret"]))
    original = gk.glm("y ~ day", tmp_path / "rows.csv")
    assert "secret" in str(original)
    assert "'day' is counted in days" in str(save_and_load(original, path))
    assert b"secret" not in path.read_bytes()


def test_level_types_are_preserved(path):
    levels = [2**70, 1.5, 7, "NaN", "$array", '"\\\ud800']
    data = {"g": pd.Categorical(levels * 3, pd.Index(levels, object)), "y": np.arange(18.0) ** 2}
    original = gk.glm("y ~ g", data)
    actual = save_and_load(original, path).model.specification.column_types["g"].levels
    assert list(map(repr, actual)) == list(
        map(repr, original.model.specification.column_types["g"].levels)
    )


def test_array_exposure_round_trips(path):
    original = gk.glm(
        "count ~ x", generate_rows(), "poisson", exposure=generate_rows()["time"].to_numpy()
    )
    new_data = {"data": {"x": [1.0, 2.0]}, "exposure": [3.0, 4.0]}
    assert_identical(
        save_and_load(original, path).predict(**new_data), original.predict(**new_data)
    )


def test_loaded_array_argument_is_named_in_errors(path):
    original = gk.glm(
        "count ~ x", generate_rows(), "poisson", exposure=generate_rows()["time"].to_numpy()
    )
    with pytest.raises(gk.DataError, match="exposure="):
        save_and_load(original, path).predict({"x": [1.0]})


def test_dates_and_covariance_type_are_independent_of_saved_text(path):
    days = pd.date_range("2020-01-01", periods=20, tz="Asia/Tokyo")
    original = gk.glm("y ~ day", pd.DataFrame({"day": days, "y": np.arange(20) % 3}), vcov="HC1")
    reworded = replace(original, notes=(), uncertainty=replace(original.uncertainty, source=""))
    loaded = save_and_load(reworded, path, with_data=True)
    assert loaded.uncertainty.covariance_type == "HC1"
    assert loaded.margins({"day": ["2020-01-10"]})["day"].tolist() == [days[9]]


def test_model_without_coefficients_round_trips(path):
    original = gk.glm("count ~ 0 + offset(log(time))", generate_rows(), "poisson")
    assert_identical(
        save_and_load(original, path).predict(generate_rows()), original.predict(generate_rows())
    )


def test_loaded_model_is_picklable(path):
    loaded = save_and_load(fit_catalog_model("negbin"), path)
    assert str(pickle.loads(pickle.dumps(loaded))) == str(loaded)


class Power(gk.Link):
    name = "power"

    def __init__(self, power):
        self.power = power

    def predictor(self, mean):
        return mean**self.power

    def mean(self, eta):
        return eta ** (1 / self.power)


def test_custom_link_is_required_on_load(path):
    original = gk.glm("count ~ x", generate_rows(), "poisson", Power(0.25))
    original.save(path)
    with pytest.raises(gk.RequestError, match=r"link 'power' is your own(.|\n)*link=\.\.\."):
        gk.load(path)
    with pytest.raises(gk.RequestError, match="has other means"):
        gk.load(path, link=Power(0.5))
    assert_identical(
        gk.load(path, link=Power(0.25)).predict(generate_rows()), original.predict(generate_rows())
    )


def test_custom_family_is_distinguished_from_base_class(path):
    class Doubled(Poisson):
        def mean(self, parameters):
            return 2 * super().mean(parameters)

    original = gk.glm("count ~ x", generate_rows(), Doubled())
    original.save(path)
    for other in (None, "poisson", Poisson()):
        with pytest.raises(gk.RequestError, match="family 'poisson' is your own"):
            gk.load(path, family=other)
    assert_identical(
        gk.load(path, family=Doubled).predict(generate_rows()), original.predict(generate_rows())
    )


def test_load_with_other_family_or_link_raises(path):
    fit_catalog_model("poisson").save(path)
    with pytest.raises(gk.RequestError, match="Omit family="):
        gk.load(path, family="negbin")
    with pytest.raises(gk.RequestError, match="Omit link="):
        gk.load(path, link=Power(0.5))


def test_custom_function_must_be_registered_on_load(path):
    def register_function():
        gk.register_function("levelling", lambda x: x / (x + 1))

    def unregister_function():
        functions.REGISTERED_FUNCTIONS.remove("levelling")
        del functions.ROW_WISE_FUNCTIONS["levelling"]
        functions.clear_formula_caches()

    register_function()
    original = gk.glm("amount ~ levelling(x)", generate_rows())
    original.save(path)
    unregister_function()
    with pytest.raises(gk.RequestError, match=r"gk.register_function\('levelling'"):
        gk.load(path)
    register_function()
    assert_identical(
        gk.load(path).effects(data=generate_rows()), original.effects(data=generate_rows())
    )
    unregister_function()
