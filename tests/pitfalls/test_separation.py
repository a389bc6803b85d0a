"""Separation in small random models, against a single linear program over all rows."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import null_space
from scipy.optimize import linprog

import glmkit as gk

from support import CODE_PATHS, assert_same, force_code_path, mark_slow_except

FORMULAS = ["x", "x + z", "g + x", "g * h", "g * x + z", "g * z + h", "poly(x, 2) + h"]
MODELS = [
    *(("binomial", link) for link in ("logit", "probit", "cloglog", "cauchit", "log")),
    ("poisson", "log"),
    ("quasipoisson", "log"),
    ("ordinal", "logit"),
    ("multinomial", None),
]
# These reach every formula and code path, and at least five separated fits of each model. The first
# nine suffice for the models that have the logit's recession directions.
QUICK_SEEDS = (0, 1, 2, 3, 4, 5, 8, 11, 12, 16, 18, 19, 20, 23, 24, 27)


def make_data(seed, family):
    generator = np.random.default_rng(seed)
    row_count = generator.choice([12, 20, 40, 100])
    x, z = generator.normal(size=row_count), generator.integers(0, 4, row_count)
    g = generator.permutation(
        np.r_[0:4, generator.choice(4, row_count - 4, p=[0.1, 0.4, 0.4, 0.1])]
    )
    eta = (
        generator.choice([0, 1, 5, 20]) * x
        + generator.normal() * (z - 1.5)
        + 2 * generator.normal(size=4)[g]
    )
    latent = eta + generator.logistic(size=row_count)
    if family == "binomial":
        y = 1 * (latent > 0)
    elif family.endswith("poisson"):
        y = generator.poisson(np.exp(np.clip(eta, -9, 3) - 1))
    else:
        y = np.searchsorted(np.quantile(latent, [0.4, 0.7]), latent)
    x = x * 10.0 ** generator.integers(-3, 4)
    h = np.array(["u", "v"])[np.arange(row_count) % 2]
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": np.array(list("abcd"))[g], "h": h})


def build_recession_constraints(family, link, matrix, y):
    """Return the inequality (>= 0) and equality constraints on a recession direction."""
    if family == "ordinal":
        thresholds, slopes = np.eye(2), matrix[:, 1:]
        below = np.c_[-slopes[y < 2], thresholds[y[y < 2]]]
        return np.vstack([below, np.c_[slopes[y > 0], -thresholds[y[y > 0] - 1]]]), below[:0]
    if family == "multinomial":
        indicators = np.eye(3)[:, 1:]
        rows = np.array(
            [
                np.kron(indicators[k] - indicators[j], x)
                for x, k in zip(matrix, y)
                for j in range(3)
                if j != k
            ]
        )
        return rows, rows[:0]
    if link == "log":
        return -matrix[y == 0], matrix[y > 0]
    return matrix * (2 * y - 1)[:, None], matrix[:0]


def find_infinite_coefficients(inequalities, equalities):
    inequality_count, column_count = inequalities.shape
    solution = linprog(
        np.r_[np.zeros(column_count), -np.ones(inequality_count)],
        A_ub=np.c_[-inequalities, np.eye(inequality_count)],
        b_ub=np.zeros(inequality_count),
        A_eq=np.c_[equalities, np.zeros((len(equalities), inequality_count))],
        b_eq=np.zeros(len(equalities)),
        bounds=[(None, None)] * column_count + [(0, 1)] * inequality_count,
    )
    informative = np.vstack(
        [np.zeros(column_count), equalities, inequalities[solution.x[column_count:] < 0.5]]
    )
    return np.abs(null_space(informative, 1e-10)).max(1, initial=0) > 1e-8


@pytest.mark.parametrize(("family", "link"), MODELS)
@pytest.mark.parametrize("scope", mark_slow_except(["quick", "all"], ["quick"]))
def test_exactly_the_separated_coefficients_are_not_finite(family, link, scope):
    quick_seeds = QUICK_SEEDS[:9] if link in ("probit", "cloglog", "cauchit", None) else QUICK_SEEDS
    seeds, separated_count = quick_seeds if scope == "quick" else range(35), 0
    for seed in seeds:
        rows = make_data(seed, family)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", gk.GlmWarning)
            with force_code_path(CODE_PATHS[seed % 4]):
                fit = gk.glm(f"y ~ {FORMULAS[seed % 7]}", rows, family, link)
        if len(fit.model.solution.basis.aliased_indices):
            continue
        matrix = np.vstack([block.designs[0].to_array() for block in fit.model.rows.blocks])
        matrix /= np.abs(matrix).max(0)
        expected = find_infinite_coefficients(
            *build_recession_constraints(family, link, matrix, rows.y.to_numpy())
        )
        assert (~np.isfinite(list(fit.coef.values()))).tolist() == expected.tolist(), seed
        assert any("separation" in str(warning.message) for warning in caught) == expected.any(), (
            seed
        )
        assert np.isfinite(fit.deviance)
        separated_count += expected.any()
    assert 5 <= separated_count <= len(seeds) * 6 / 7


@pytest.mark.parametrize("family", ["binomial", "poisson", "negbin"])
@pytest.mark.parametrize("reference", ["a", "c"])
def test_finite_estimates_match_fit_without_separated_rows(family, reference):
    generator = np.random.default_rng(1)
    rows = pd.DataFrame({"g": list("abc") * 100, "x": generator.normal(size=300)})
    counts = generator.negative_binomial(1, 1 / (1 + np.exp(rows.x))) * (rows.g != "c")
    rows["y"] = counts > 0 if family == "binomial" else counts
    with pytest.warns(gk.GlmWarning, match="separation"):
        fit = gk.glm(f"y ~ relevel(g, '{reference}') + x", rows, family)
    reduced = gk.glm("y ~ g + x", rows[rows.g != "c"], family)
    assert_same(fit.effects("x", where="g != 'c'"), reduced.effects("x"), 1e-7)
    assert_same(fit.effects("g", change=("a", "b"), where="g != 'c'"), reduced.effects("g"), 1e-7)


def test_one_overlapping_row_among_many_is_not_separation():
    x = np.linspace(-1, 1, 20_001)
    y = 1 * (x > 0)
    y[10_003] = 0
    fit = gk.glm("y ~ x", {"x": x, "y": y}, "binomial")
    assert np.isfinite(fit.coefficients()["std_error"]).all()
    assert abs(x @ (y - fit.fitted())) < 1e-12


def test_regular_fit_solves_no_linear_program(monkeypatch):
    monkeypatch.delattr("glmkit.fitting.maximization.iter_recession_directions")
    assert gk.glm("vote ~ party + age * ideology", gk.example("election"), "binomial").n == 944


@pytest.mark.parametrize("extreme_value", [1e6, 1e10, 1e12])
def test_one_extreme_value_is_not_separation(pitfall, extreme_value):
    rows = pitfall("03a").astype(float)
    fit = gk.glm("y ~ x", rows.replace({"x": {400: extreme_value}}), "binomial")
    assert list(fit.coef.values()) == pytest.approx([-3.851636887, 0.5925595211])
