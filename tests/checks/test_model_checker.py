"""The statistics, verdicts and remedies of `check()`."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import special

import glmkit as gk
from glmkit.families import FAMILIES

from support import assert_close, force_code_path, load_reference, load_reference_data

REFERENCE, ROWS = load_reference("checks"), load_reference_data("checks")


def simulate_predictors(row_count=1500, seed=0):
    generator = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"x": generator.normal(size=row_count), "z": generator.normal(size=row_count)}
    )
    data["g"] = generator.choice(["a", "b", "c"], row_count)
    return (
        generator,
        data,
        (0.6 * data["x"] - 0.4 * data["z"] + 0.3 * (data["g"] == "b")).to_numpy(),
    )


def run_check(fit, check):
    return next(finding for finding in fit.check().findings if finding.check == check)


def find_problems(fit):
    return {finding.check for finding in fit.check().problems}


def run_remedy(fit, check, data, **variables):
    """Evaluate the remedy of ``check`` as a user would, and return the new fit."""
    return eval(run_check(fit, check).remedy, {"gk": gk, "data": data, "fit": fit, **variables})  # noqa: S307


@pytest.mark.parametrize(
    ("name", "formula", "family", "link"),
    [
        ("logit", "event ~ x * g + z", "binomial", None),
        ("probit", "cbind(successes, trials - successes) ~ x + z + g", "binomial", "probit"),
    ],
)
def test_link_statistic_equals_rao_score_test(name, formula, family, link):
    statistic = run_check(gk.glm(formula, ROWS, family, link), "link").statistic
    assert statistic == pytest.approx(REFERENCE["link"][name], rel=1e-5)


def test_linear_model_curvature_equals_f_test():
    assert run_check(gk.glm("amount ~ x", ROWS), "curvature").p_value == pytest.approx(
        REFERENCE["curvature_p"]
    )


def test_proportional_odds_statistic_equals_score_test():
    statistic = run_check(gk.glm("rank ~ x", ROWS, "ordinal"), "proportional odds").statistic
    assert statistic == pytest.approx(REFERENCE["proportional_odds"], rel=1e-4)


def test_zeros_and_dispersion_agree_with_dharma():
    fit = gk.glm("count ~ poly(x, 2) + z + g", ROWS, "poisson", exposure="time")
    statistics = dict(zip(fit.check()["measure"], fit.check()["statistic"], strict=True))
    assert statistics["observed / expected"] == pytest.approx(
        REFERENCE["dharma"]["zeros"], rel=0.01
    )
    assert statistics["Pearson's ratio"] == pytest.approx(REFERENCE["dharma"]["dispersion"])


def test_zeros_statistic_equals_van_den_broek_test():
    fit = gk.glm("count ~ 1", ROWS, "poisson")
    row_count, mean = len(ROWS), ROWS["count"].mean()
    probability = np.exp(-mean)
    variance = row_count * probability * (1 - probability) - row_count * mean * probability**2
    statistic = ((ROWS["count"] == 0).sum() - row_count * probability) ** 2 / variance
    (zeros,) = (finding for finding in fit.check().findings if "zeros" in finding.check)
    assert zeros.p_value == pytest.approx(special.chdtrc(1, statistic))


def simulate_true_model(family):
    """Return data for which ``y ~ x + z + g`` in ``family`` is a true model, and its link."""
    generator, data, eta = simulate_predictors(600, seed=3)
    family_instance = FAMILIES[family]()
    link = "log" if "gamma" in family or "inverse" in family else None
    counts = generator.poisson(np.exp(2 + eta) * generator.gamma(4, 0.25, len(eta)))
    initial_y = {
        "gaussian": eta + generator.normal(size=len(eta)),
        "beta": special.expit(eta + 0.5 * generator.normal(size=len(eta))),
    }.get(family, counts * (generator.random(len(eta)) < 0.7))
    if family_instance.is_trial_based or family_instance.is_categorical:
        initial_y = np.digitize(
            eta + generator.logistic(size=len(eta)), [0, 1][: 1 + family_instance.is_categorical]
        )
    elif link:
        initial_y = np.exp(eta) * generator.gamma(8, 1 / 8, len(eta))
    fit = gk.glm("y ~ x + z + g", data.assign(y=initial_y), family.removeprefix("quasi"), link)
    return data.assign(y=fit.simulate(seed=1)[:, 0]), link


@pytest.mark.parametrize("family", FAMILIES)
def test_true_model_passes_and_frequency_equals_repeated_rows(family):
    data, link = simulate_true_model(family)
    fit = gk.glm("y ~ x + z + g", data, family, link)
    assert fit.check(level=0.999).passed
    assert len(fit.influence()) == len(data)
    assert 0 < fit.goodness_of_fit()["deviance_explained"] < 1
    validated = fit.validate(folds=3, seed=1)
    assert validated.training["deviance"] == pytest.approx(fit.deviance / len(data))
    assert validated.training["deviance"] < validated.held_out["deviance"]
    assert validated.held_out["deviance"] < validated.null["deviance"]

    frequencies = 1 + np.arange(len(data)) % 2
    weighted = gk.glm("y ~ x + z + g", data, family, link, frequency=frequencies).check()
    with force_code_path("coded blocks"):
        repeated = gk.glm(
            "y ~ x + z + g", data.loc[data.index.repeat(frequencies)], family, link
        ).check()
    assert weighted["check"].tolist() == repeated["check"].tolist()
    assert_close(weighted["statistic"], repeated["statistic"], 1e-4)
    assert_close(weighted["p_value"], repeated["p_value"], 1e-4)


def test_overdispersion_remedy_is_negbin_with_same_exposure():
    generator, data, eta = simulate_predictors()
    data["t"] = generator.uniform(1, 3, len(data))
    data["y"] = generator.poisson(data["t"] * np.exp(eta) * generator.gamma(1, 1, len(data)))
    fit = gk.glm("y ~ x + z + g", data, "poisson", exposure="t")
    assert find_problems(fit) == {"overdispersion", "excess zeros"}
    call = 'gk.glm("y ~ x + z + g", data, family="negbin", exposure="t")'
    assert {finding.remedy for finding in fit.check().problems} == {call}
    assert run_remedy(fit, "overdispersion", data).check().passed
    assert run_check(fit.with_vcov("HC0"), "overdispersion").verdict == "allowed for"


def test_negbin_excess_zeros_remedy_is_zero_inflation():
    generator, data, eta = simulate_predictors()
    counts = generator.poisson(np.exp(2 + eta) * generator.gamma(4, 0.25, len(data)))
    data["y"] = counts * (generator.random(len(data)) < 0.8)
    fit = gk.glm("y ~ x + z + g", data, "negbin")
    assert {finding.remedy for finding in fit.check().problems} == {
        run_check(fit, "excess zeros").remedy
    }
    corrected = run_remedy(fit, "excess zeros", data)
    assert (corrected.family, corrected.check().passed) == ("zero_inflated_negbin", True)


def test_curvature_remedy_quotes_column_name():
    generator, data, eta = simulate_predictors()
    data["y"] = generator.random(len(data)) < special.expit(eta + 0.5 * data["z"] ** 2)
    data = data.rename(columns={"z": 'odd "name"'})
    fit = gk.glm("y ~ .", data, "binomial")
    assert run_check(fit, "curvature").term == 'odd "name"'
    assert run_remedy(fit, "curvature", data).check().passed


def test_link_remedy_is_true_link():
    generator, data, eta = simulate_predictors(6000)
    data["y"] = generator.random(len(data)) < -np.expm1(-np.exp(1.5 * eta))
    corrected = run_remedy(gk.glm("y ~ x + z + g", data, "binomial"), "link", data)
    assert (corrected.link, run_check(corrected, "link").verdict) == ("cloglog", "ok")


def test_unequal_variance_is_detected_along_mean_and_factor():
    generator, data, eta = simulate_predictors()
    data["y"] = np.exp(eta) * generator.gamma(6, 1 / 6, len(data))
    corrected = run_remedy(gk.glm("y ~ x + z + g", data, link="log"), "unequal variance", data)
    assert (corrected.family, corrected.link, corrected.check().passed) == ("gamma", "log", True)
    data["y"] = generator.normal(eta, 1 + (data["g"] == "c"))
    fit = gk.glm("y ~ x + z + g", data)
    assert (find_problems(fit), run_check(fit, "unequal variance").term) == (
        {"unequal variance"},
        "g",
    )
    assert run_remedy(fit, "unequal variance", data).check().passed


def test_unequal_slopes_remedy_is_multinomial():
    generator, data, eta = simulate_predictors()
    thresholds = np.array([-1.5, 0, 1.5]) + np.outer(data["g"] == "c", [0.8, 0, -0.8])
    data["y"] = ((eta + generator.logistic(size=len(data)))[:, None] > thresholds).sum(1)
    fit = gk.glm("y ~ x + z + g", data, "ordinal")
    assert run_check(fit, "proportional odds").term == "g"
    assert run_remedy(fit, "proportional odds", data).family == "multinomial"


def test_collinearity_ignores_powers_and_interactions():
    generator, data, eta = simulate_predictors(300)
    data["y"], data["year"] = generator.normal(eta), 2000 + data["x"]
    assert run_check(gk.glm("y ~ year * g + I(year^2) + z", data), "collinearity").statistic < 1.2
    data["collinear"] = data["x"] + 0.1 * generator.normal(size=len(data))
    fit = gk.glm("y ~ x + z + g + collinear", data)
    assert find_problems(fit) == {"collinearity"}
    assert run_remedy(fit, "collinearity", data).check().passed


@pytest.mark.parametrize("column", ["x", "y"])
def test_outlier_is_reported_as_influential(column):
    generator, data, eta = simulate_predictors(300)
    data["y"] = generator.normal(eta)
    data.loc[16, column] = 40
    fit = gk.glm("y ~ x + z + g", data)
    assert run_check(fit, "influential rows").term == "row 17"
    assert run_remedy(fit, "influential rows", data).check().passed


def test_small_significant_misfit_is_negligible():
    generator, data, eta = simulate_predictors(500)
    probability = special.expit(eta + 0.02 * data["x"] ** 2)
    events = generator.binomial(4000, probability)
    table = pd.concat([data.assign(y=1, n=events), data.assign(y=0, n=4000 - events)])
    fit = gk.glm("y ~ x + z + g", table, "binomial", frequency="n")
    assert run_check(fit, "curvature").p_value < 1e-10
    assert (run_check(fit, "curvature").verdict, fit.check().passed) == ("negligible", True)


@pytest.mark.parametrize("design", ["cluster", "survey", "replicates", "bootstrap"])
def test_dependent_rows_cause_no_false_positive(design):
    generator, data, eta = simulate_predictors(60)
    data["y"] = generator.random(len(data)) < special.expit(eta)
    data = data.loc[data.index.repeat(20)].rename_axis("unit").reset_index().assign(w=1.0)
    fit = gk.glm("y ~ x + z", data, "binomial", keep="unit")
    assert {"curvature", "lack of fit"} <= find_problems(fit)
    jackknife = (data["unit"].to_numpy()[:, None] != np.arange(60)) * 60 / 59
    options = {
        "survey": {"survey": gk.Survey("w", psu="unit")},
        "replicates": {"survey": gk.Survey("w", replicates=jackknife, method="JK1")},
    }.get(design, {"cluster": "unit"})
    fit = gk.glm("y ~ x + z", data, "binomial", **options)
    fit = fit.bootstrap(20, seed=1) if design == "bootstrap" else fit
    assert fit.check().passed
    assert "pearson_p_value" not in fit.goodness_of_fit().values


def test_separation_and_aliasing_are_findings_with_remedies():
    data = ROWS.assign(flag=(ROWS["event"] == 1) & (ROWS["x"] > 2.5), collinear=ROWS["x"] * 2)
    with pytest.warns(gk.GlmWarning):
        fit = gk.glm("event ~ x + collinear + flag", data, "binomial")
    assert {"finite estimates", "aliasing"} <= find_problems(fit)
    with warnings.catch_warnings(action="ignore"):
        assert "finite estimates" not in find_problems(run_remedy(fit, "finite estimates", data))
        assert "aliasing" not in find_problems(run_remedy(fit, "aliasing", data))


def test_separated_rows_do_not_affect_other_checks():
    generator, data, eta = simulate_predictors(600)
    data["y"] = generator.poisson(np.exp(1 + eta) * generator.gamma(2, 0.5, 600)) * (
        data["g"] != "a"
    )
    with pytest.warns(gk.GlmWarning):
        full_fit = gk.glm("y ~ x + z + g", data, "negbin")
    subset_fit = gk.glm("y ~ x + z + g", data[data["g"] != "a"], "negbin")
    for check in ("dispersion", "unequal variance", "lack of fit"):
        assert run_check(full_fit, check).statistic == pytest.approx(
            run_check(subset_fit, check).statistic, 0.01
        )


def test_weighted_binary_outcome_is_not_overdispersed():
    data = simulate_true_model("binomial")[0].assign(x=lambda rows: rows["x"].round())
    cells = data.groupby(["x", "g", "y"]).size().reset_index(name="n")
    weighted = gk.glm("y ~ x + g", cells, "binomial", weights="n")
    assert weighted.check().passed
    expected = run_check(gk.glm("y ~ x + g", data, "binomial"), "link").statistic
    assert run_check(weighted, "link").statistic == pytest.approx(expected)


def test_exact_fit_is_not_tested():
    with pytest.warns(gk.GlmWarning):
        fit = gk.glm("y ~ x", ROWS.assign(y=2 * ROWS["x"]))
    assert fit.check()["verdict"].tolist() == ["not tested"]


def test_posterior_has_sampler_check():
    data = simulate_true_model("binomial")[0]
    posterior = gk.bayes_glm("y ~ x + z + g", data, "binomial", seed=1)
    assert run_check(posterior, "sampler").verdict == "ok"
    ml_finding = run_check(gk.glm("y ~ x + z + g", data, "binomial"), "curvature")
    assert run_check(posterior, "curvature").statistic == pytest.approx(ml_finding.statistic, 0.1)
    with pytest.warns(gk.GlmWarning):
        short_posterior = gk.bayes_glm("y ~ x", data, "binomial", draws=20, seed=1)
    assert "draws=1000" in run_check(short_posterior, "sampler").remedy


def test_results_pickle_and_escape_names():
    data = ROWS.rename(columns={"x": "<b>"})
    fit = gk.glm("count ~ `<b>`", data, "poisson")
    for result in (fit.check(), fit.goodness_of_fit(), fit.validate(seed=1), gk.explore(data)):
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
        assert "<b>" not in result.to_html()


def test_absences_have_overdispersion_and_excess_zeros(case_data):
    formula = (
        "absences ~ age + studytime + failures + famrel + freetime + goout + Dalc + Walc + health"
        " + G3 + sex + address + famsize + Pstatus + schoolsup + famsup + paid + activities"
        " + internet + romantic + higher"
    )
    fit = gk.glm(formula, case_data / "student-mat.csv", "poisson")
    assert run_check(fit, "overdispersion").statistic == pytest.approx(8.343457, rel=1e-5)
    for check in ("overdispersion", "excess zeros"):
        assert 'family="negbin"' in run_check(fit, check).remedy


def test_long_remedy_prints_on_one_line():
    generator, data, eta = simulate_predictors()
    name = "a column whose name is long enough to carry the formula past the end of a line"
    data = data.rename(columns={"x": name}).assign(
        y=generator.negative_binomial(1, 1 / (1 + np.exp(eta)))
    )
    text = str(gk.glm(f"y ~ `{name}` + z + g", data, "poisson").check())
    line = next(line for line in text.splitlines() if line.startswith("Try:"))
    assert eval(line.removeprefix("Try:"), {"gk": gk, "data": data}).theta > 0  # noqa: S307
    assert (
        "once the overdispersion"
        in run_check(gk.glm("y ~ z", data, "poisson"), "influential rows").text
    )


def test_conflicting_prior_is_reported():
    generator, data, eta = simulate_predictors(200)
    data["y"] = eta + generator.normal(size=200)
    fit = gk.bayes_glm("y ~ x + z + g", data, priors={"x": gk.Normal(0, 0.02)}, seed=1)
    assert fit.check().problems[0].check == "priors"
    assert "priors" not in find_problems(run_remedy(fit, "priors", data))
    consistent_fit = gk.bayes_glm("y ~ x + z + g", data, priors={"x": gk.Normal(0, 0.5)}, seed=1)
    assert "priors" not in find_problems(consistent_fit)


def test_posterior_unequal_variance_remedy_is_robust_errors():
    generator, data, eta = simulate_predictors(400)
    data["y"] = eta + generator.normal(size=400) * np.where(data["g"] == "c", 3, 1)
    robust = run_remedy(gk.bayes_glm("y ~ x + z + g", data, seed=1), "unequal variance", data)
    assert run_check(robust, "unequal variance").verdict == "allowed for"


@pytest.mark.filterwarnings("ignore::glmkit.GlmWarning")
def test_conflicting_prior_is_reported_for_nonconcave_likelihood():
    generator = np.random.default_rng(0)
    x, z = generator.normal(size=(2, 60))
    data = {"x": x, "z": z, "y": generator.wald(np.exp(0.5 * x), 5)}
    priors = {"x": gk.Normal(-1, 0.05)}
    fit = gk.bayes_glm(
        "y ~ x + z", data, "inverse_gaussian", "log", priors=priors, draws=50, seed=1
    )
    assert "priors" in find_problems(fit)
