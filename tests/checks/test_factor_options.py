"""Refits keep the options of a factor, which its label omits."""

import warnings

import numpy as np
import pandas as pd
import pytest

import glmkit as gk

MERGED = 'factor(k, labels = c("a", "a", "b", "b"))'


@pytest.fixture
def data():
    generator = np.random.default_rng(0)
    x, k = generator.normal(size=200), np.arange(200) % 4
    return pd.DataFrame({"x": x, "k": k, "y": x**2 + k + generator.normal(size=200)})


def test_cross_validation_keeps_merged_levels(data):
    expected = gk.glm("y ~ x * I(k > 1)", data).validate(seed=1).held_out["deviance"]
    actual = gk.glm(f"y ~ x * {MERGED}", data).validate(seed=1).held_out["deviance"]
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("term", [MERGED, 'factor(k, ref = "2")', "C(k, sum)"])
def test_remedy_keeps_factor_options(data, term):
    problems = gk.glm(f"y ~ x + {term}", data).check().problems
    assert term in next(problem.remedy for problem in problems if problem.check == "curvature")


@pytest.mark.parametrize("term", [MERGED, 'factor(k, ref = "0")', "C(k, sum)"])
def test_cross_validation_accepts_fold_without_level(data, term):
    data["k"] = np.where(data.index == 0, 0, np.maximum(data["k"], 1))
    fit = gk.glm(f"y ~ x + {term}", data)
    with warnings.catch_warnings(action="ignore", category=gk.GlmWarning):
        scored_count = fit.validate(seed=1).held_out["n"]
    assert scored_count == (200 if term == MERGED else 199)
