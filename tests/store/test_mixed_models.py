"""Saved mixed models: their results, what they disclose, and corrupt files."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from store.archives import iter_key_paths, pack_archive, replace_value, unpack_archive
from store.catalog import generate_grouped_rows

import glmkit as gk

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")

ROWS = generate_grouped_rows()
NEW_ROWS = ROWS[::23].assign(clinic=lambda rows: rows["clinic"].replace("clinic-00", "new"))
FITS = {
    "crossed": lambda: gk.glm("score ~ x + (x | clinic) + (1 | clinic:ward) + (1 | rater)", ROWS),
    "kenward_roger": lambda: gk.glm("score ~ 0 + x + (x || clinic)", ROWS, vcov="kenward_roger"),
    "clustered": lambda: gk.glm("score ~ x + (1 | clinic/ward)", ROWS, cluster="clinic"),
    "bootstrap": lambda: gk.glm("score ~ x + (1 | clinic)", ROWS).bootstrap(5, seed=1),
    "cluster_bootstrap": lambda: fit_model("clustered").bootstrap(5, seed=1),
    "transformed": lambda: gk.glm("log(count + 1) ~ x + I(2 * x) + (1 | clinic)", ROWS),
    "ordinal": lambda: gk.glm("grade ~ x + (1 | clinic)", ROWS, "ordinal", quadrature=3),
    "hurdle": lambda: gk.glm("count ~ x + (1 | clinic)", ROWS, "hurdle_poisson", quadrature=1),
}


@cache
def fit_model(name):
    return FITS[name]()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.glm"


def assert_tables_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.to_pandas(), expected.to_pandas(), rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize("option", [None, "with_groups", "with_data"])
@pytest.mark.parametrize("name", FITS)
def test_loaded_fit_has_same_results(name, option, path):
    fit = fit_model(name)
    fit.save(path, **{option: True} if option else {})
    loaded = gk.load(path)
    assert str(loaded) == str(fit)
    assert (loaded.model.estimator, loaded.aic) == (fit.model.estimator, fit.aic)
    scale = "outcome" if name == "transformed" else "response"
    requests = [
        lambda fit: fit.variance_components(),
        lambda fit: fit.margins(data=NEW_ROWS, scale=scale),
        lambda fit: fit.predict(NEW_ROWS, random_effects="zero"),
    ]
    if option:
        requests += [lambda fit: fit.random_effects(), lambda fit: fit.predict(NEW_ROWS)]
    if option == "with_data":
        requests += [lambda fit: fit.effects("x"), lambda fit: fit.predict()]
    for request in requests:
        assert_tables_equal(request(loaded), request(fit))


def test_pickled_fit_has_same_results():
    fit = fit_model("crossed")
    expected = fit.predict(NEW_ROWS)
    assert_tables_equal(pickle.loads(pickle.dumps(fit)).predict(NEW_ROWS), expected)


@pytest.mark.parametrize("name", ["crossed", "clustered", "cluster_bootstrap"])
def test_default_file_has_no_identifier_or_effect(name, path):
    fit = fit_model(name)
    mode = fit.model.mixed.conditional.modes[0]
    secrets = [b"clinic-", np.float64(7_654_321).tobytes(), mode.tobytes()]
    fit.save(path, with_groups=True)
    assert all(secret in path.read_bytes() for secret in secrets)
    gk.load(path).save(shared_path := path.with_name("shared.glm"))
    assert not any(secret in shared_path.read_bytes() for secret in [*secrets, b"7654321"])
    assert not any({15, 45} & {*array.shape} for array in unpack_archive(shared_path)[1].values())


def test_default_file_predicts_marginally_and_names_the_option(path):
    fit = fit_model("ordinal")
    fit.save(path)
    loaded = gk.load(path)
    assert_tables_equal(loaded.predict(NEW_ROWS), fit.predict(NEW_ROWS, random_effects="marginal"))
    for request in (
        loaded.random_effects,
        lambda: loaded.predict(NEW_ROWS, random_effects="conditional"),
        lambda: loaded.save(path, with_groups=True),
    ):
        with pytest.raises(gk.RequestError, match="with_groups"):
            request()


def remove_fill_entry(precision):
    """Remove an entry of a sparse column that the elimination of column 0 updates."""
    starts, rows = precision["starts"], precision["rows"]
    position = starts[rows[1] + 1] - 1 - list(rows[: starts[rows[1] + 1]][::-1]).index(rows[2])
    return {
        "starts": starts - (starts > position),
        "rows": np.delete(rows, position),
        "values": np.delete(precision["values"], position),
    }


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda x: {"rows": x["rows"] + 1}, "rows"),
        (lambda x: {"rows": x["rows"][[0, 2, 1, *range(3, len(x["rows"]))]]}, "rows"),
        (lambda x: {"starts": x["starts"][::-1]}, "starts"),
        (lambda x: {"values": x["values"][:-1]}, "values"),
        (lambda x: {"values": -x["values"]}, "positive definite"),
        (remove_fill_entry, "rows"),
    ],
)
def test_invalid_precision_raises(alter, reason, path):
    fit_model("crossed").save(path, with_groups=True)
    document, arrays = unpack_archive(path)
    entry = document["mixed"]["effects"]["precision"]
    names = {key: entry[key]["$array"] for key in ("starts", "rows", "values")}
    changes = alter({key: arrays[name] for key, name in names.items()})
    pack_archive(path, document, arrays | {names[key]: array for key, array in changes.items()})
    with pytest.raises(gk.DataError, match=f"corrupt.*{reason}"):
        gk.load(path)


def test_replaced_value_raises_glm_error_or_loads(path):
    fit_model("crossed").save(path, with_groups=True)
    original, arrays = unpack_archive(path)
    key_paths = [
        *iter_key_paths(original["mixed"], ["mixed"]),
        *iter_key_paths(original["model"]["groupings"], ["model", "groupings"]),
    ]
    replacements, error_count = [None, -1, 0, 10**9, "x", [], {"$array": "0.npy"}], 0
    for index, key_path in enumerate(key_paths):
        value = replacements[index % len(replacements)]
        pack_archive(path, replace_value(original, key_path, value), arrays)
        try:
            loaded = gk.load(path)
            loaded.random_effects(), loaded.predict(NEW_ROWS)
        except gk.GlmError:
            error_count += 1
    assert error_count > 0.7 * len(key_paths)
