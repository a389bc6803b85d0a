"""Saved multilevel posteriors and prior draws: their results, disclosure and corruption."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
from store.archives import (
    assert_resaving_is_idempotent,
    iter_key_paths,
    pack_archive,
    replace_value,
    unpack_archive,
)
from store.catalog import generate_grouped_rows

import glmkit as gk

from support import mark_slow_except

pytestmark = pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")

ROWS = generate_grouped_rows()
NEW_ROWS = ROWS[::23].assign(clinic=lambda rows: rows["clinic"].replace("clinic-00", "new"))
PRIORS = {
    "sd(x | clinic)": gk.Gamma(2, 1 / 3),
    "sd(rater)": gk.LogNormal(-1 / 7, 1),
    "cor": gk.LKJ(4 / 3),
}
FITS = {
    "crossed": ("score ~ x + (x | clinic) + (1 | rater)", "gaussian", {"priors": PRIORS}),
    "logistic": ("event ~ x + (1 | clinic)", "binomial", {"sampler": "hmc"}),
    "transformed": ("log(count + 1) ~ x + I(2 * x) + (1 | clinic)", "gaussian", {}),
    "prior": ("score ~ x + (I(x + 50) | clinic)", "gaussian", {"prior_only": True}),
    "single_level_prior": ("score ~ x", "gaussian", {"prior_only": True}),
    "single_level_hmc": ("event ~ x", "binomial", {"sampler": "hmc", "target_accept": 0.9}),
    "ordinal": ("grade ~ x + (1 | clinic/ward)", "ordinal", {}),
    "hurdle": ("count ~ x + (1 | clinic)", "hurdle_negbin", {}),
    "nuts": ("count ~ x + (x || clinic)", "poisson", {"sampler": "nuts"}),
}
QUICK_NAMES = list(FITS)[:6]


@cache
def fit_model(name):
    formula, family, options = FITS[name]
    return gk.bayes_glm(formula, ROWS, family, chains=2, draws=26, warmup=20, seed=1, **options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.glm"


def assert_identical(actual, expected):
    assert actual.to_csv() == expected.to_csv()
    assert actual.to_text() == expected.to_text()


@pytest.mark.parametrize("option", [None, "with_groups", "with_data"])
@pytest.mark.parametrize("name", mark_slow_except(FITS, QUICK_NAMES))
def test_loaded_fit_has_same_results(name, option, path):
    fit, options = fit_model(name), {option: True} if option else {}
    fit.save(path, **options)
    loaded = gk.load(path)
    assert loaded.sampler == fit.sampler
    assert loaded.model.estimator == fit.model.estimator
    assert vars(loaded.uncertainty.options) == vars(fit.uncertainty.options)
    assert loaded.uncertainty.priors.entries == fit.uncertainty.priors.entries
    np.testing.assert_equal(loaded.draws, fit.draws)
    scale = "outcome" if name == "transformed" else "response"
    requests = [
        lambda fit: fit.coefficients(),
        lambda fit: fit.priors,
        lambda fit: fit.sampler_diagnostics(),
        lambda fit: fit.margins(data=NEW_ROWS, scale=scale),
    ]
    if fit.model.mixed is not None:
        requests += [
            lambda fit: fit.variance_components(),
            lambda fit: fit.predict(NEW_ROWS, random_effects="zero"),
        ]
        if option:
            requests += [lambda fit: fit.random_effects(), lambda fit: fit.predict(NEW_ROWS)]
    if option == "with_data":
        assert str(loaded) == str(fit)
        np.testing.assert_equal(loaded.simulate(2, seed=1), fit.simulate(2, seed=1))
        np.testing.assert_equal(loaded.prior_predictive(2, 1), fit.prior_predictive(2, 1))
        requests += [lambda fit: fit.effects("x"), lambda fit: fit.predict()]
    else:
        assert fit.formula in str(loaded)
    for request in requests:
        assert_identical(request(loaded), request(fit))
    assert_resaving_is_idempotent(loaded, path, **options)


def test_loaded_fit_refits_with_the_same_priors_and_options(path):
    fit = fit_model("crossed")
    fit.save(path, with_data=True)
    actual, expected = (source.loo(by="rater", refit=1) for source in (gk.load(path), fit))
    assert actual.refitted.any()
    np.testing.assert_allclose(actual.pointwise, expected.pointwise, 1e-9)
    assert_identical(gk.load(path).sensitivity(), fit.sensitivity())


@pytest.mark.parametrize("duplicate", [lambda fit: pickle.loads(pickle.dumps(fit)), copy.deepcopy])
@pytest.mark.parametrize("name", ["crossed", "prior"])
def test_copy_has_same_results(name, duplicate):
    fit = fit_model(name)
    assert_identical(duplicate(fit).predict(NEW_ROWS), fit.predict(NEW_ROWS))
    assert str(duplicate(fit)) == str(fit)


@pytest.mark.parametrize("name", ["crossed", "logistic", "transformed", "prior"])
def test_default_file_has_no_identifier_or_effect(name, path):
    fit = fit_model(name)
    # This fills the caches.
    str(fit), fit.diagnostics()
    effects, modes = fit.uncertainty.group_effects, fit.model.mixed.conditional.modes
    fit.save(path, with_groups=True)
    assert b"clinic-" in path.read_bytes()
    assert effects.tobytes() in path.read_bytes()
    for source in (fit, gk.load(path)):
        source.save(shared_path := path.with_name("shared.glm"))
        content, arrays = shared_path.read_bytes(), unpack_archive(shared_path)[1].values()
        assert not any(label in content for label in (b"clinic-", b"7654321"))
        secrets = np.r_[effects.ravel(), effects.mean(1), modes, 7_654_321]
        assert not any(np.isin(array, secrets).any() for array in arrays)
        assert not any({15, len(effects), len(ROWS)} & {*array.shape} for array in arrays)


def test_default_file_predicts_marginally_and_names_the_option(path):
    fit = fit_model("logistic")
    fit.save(path)
    loaded = gk.load(path)
    expected = fit.predict(NEW_ROWS, random_effects="marginal")
    assert loaded.predict(NEW_ROWS).to_csv() == expected.to_csv()
    for request in (
        loaded.random_effects,
        lambda: loaded.predict(NEW_ROWS, random_effects="conditional"),
        lambda: loaded.save(path, with_groups=True),
    ):
        with pytest.raises(gk.RequestError, match="with_groups"):
            request()


@pytest.mark.parametrize("option", [None, "with_groups"])
@pytest.mark.parametrize(
    "method",
    ["loo", "r_squared", "fitted", "residuals", "simulate", "prior_predictive", "check", "effects"],
)
def test_method_that_needs_rows_names_the_option(method, option, path):
    fit_model("logistic").save(path, **{option: True} if option else {})
    with pytest.raises(gk.RequestError, match="with_data" if option else "with_data|with_groups"):
        getattr(gk.load(path), method)()


@pytest.mark.parametrize(
    ("key_path", "value", "reason"),
    [
        (["group_effects"], None, "group_effects"),
        (["sampler"], "nuts", "by_draw"),
        (["options", "target_accept"], 1.5, "target_accept"),
        (["covariance_priors"], [], "covariance_priors"),
        (["covariance_priors", 0, "sd", 0, "prior"], "lkj(2)", "prior"),
        (["covariance_priors", 0, "sd", 1, "parameter"], 0, "sd"),
        (["covariance_priors", 0, "correlation"], None, "correlation"),
        (["covariance_priors", 0, "correlation", "prior"], "normal(0, 1)", "prior"),
    ],
)
def test_invalid_value_is_named(key_path, value, reason, path):
    fit_model("crossed").save(path, with_groups=True)
    document, arrays = unpack_archive(path)
    pack_archive(path, replace_value(document, ["posterior", *key_path], value), arrays)
    with pytest.raises(gk.DataError, match=f"corrupt.*{reason}"):
        gk.load(path)


@pytest.mark.parametrize("alter", [lambda x: x[1:], lambda x: x[:, 1:], lambda x: x * np.nan])
def test_invalid_group_effects_raise(alter, path):
    fit_model("crossed").save(path, with_groups=True)
    document, arrays = unpack_archive(path)
    name = document["posterior"]["group_effects"]["$array"]
    pack_archive(path, document, arrays | {name: alter(arrays[name])})
    with pytest.raises(gk.DataError, match=r"corrupt.*group_effects"):
        gk.load(path)


@pytest.mark.parametrize("step", mark_slow_except([5, 1], [5]))
def test_replaced_value_raises_glm_error_or_loads(step, path):
    fit_model("crossed").save(path, with_groups=True)
    document, arrays = unpack_archive(path)
    key_paths = list(iter_key_paths(document["posterior"], ["posterior"]))[::step]
    replacements, error_count = [None, -1, 0, 10**9, "x", [], {"$array": "0.npy"}], 0
    for index, key_path in enumerate(key_paths):
        value = replacements[index % len(replacements)]
        pack_archive(path, replace_value(document, key_path, value), arrays)
        try:
            loaded = gk.load(path)
            str(loaded), loaded.predict(NEW_ROWS)
        except gk.GlmError:
            error_count += 1
    assert error_count > 0.7 * len(key_paths)
