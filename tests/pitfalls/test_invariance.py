"""Effects are invariant to the representation of the data and to the execution path."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import reject
from hypothesis import strategies as st

import glmkit as gk

from support import CODE_PATHS, assert_same, force_code_path, parametrize_examples

parametrize_models = partial(parametrize_examples, quick_count=16, full_count=60)
OUTCOMES = {
    "gaussian": "amount",
    "gamma": "amount",
    "binomial": "event",
    "poisson": "count",
    "negbin": "count",
    "hurdle_poisson": "count",
    "ordinal": "grade",
    "multinomial": "grade",
}
TERMS = ["x + g", "x * g + z", "x + I(x^2) + g", "poly(x, 3) + g * z", "ns(x, 3) + g"]


@st.composite
def draw_model(draw, families=tuple(OUTCOMES)):
    generator = np.random.default_rng(draw(st.integers(0, 10_000)))
    row_count = draw(st.integers(150, 400))
    # Multiples of 1/8, so that shifting the column causes no rounding.
    x, z = generator.integers(-16, 17, row_count) / 8, generator.integers(0, 2, row_count)
    g = generator.integers(0, 3, row_count)
    eta = 0.4 * x + 0.3 * z + 0.2 * g
    data = pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": np.array(["a", "b", "c"])[g],
            "amount": generator.gamma(4, np.exp(eta / 2)),
            "event": 1 * (eta + generator.logistic(size=row_count) > 0),
            "count": generator.negative_binomial(1, 1 / (1 + 2 * np.exp(eta))),
            "grade": np.searchsorted([-0.5, 1], eta + generator.logistic(size=row_count)),
        }
    )
    family = draw(st.sampled_from(families))
    return f"{OUTCOMES[family]} ~ {draw(st.sampled_from(TERMS))}", data, family


def compute_effects(formula, data, family, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            fit = gk.glm(formula, data, family, **options)
            return fit.effects({"x": "slope", "g": ("a", "c")})
        except gk.GlmWarning:
            reject()


@parametrize_models(draw_model(), st.integers(0, 99))
def test_effects_are_invariant_to_row_order(model, seed):
    formula, data, family = model
    assert_same(
        compute_effects(formula, data.sample(frac=1, random_state=seed), family),
        compute_effects(*model),
        1e-7,
    )


@parametrize_models(draw_model(), st.integers(-30, 30), st.sampled_from([0, 50, 2000, -30_000]))
def test_effects_are_equivariant_to_units_and_origin(model, power, origin):
    formula, data, family = model
    unit = 2.0**power
    transformed = compute_effects(formula, data.assign(x=(data.x + origin) * unit), family)
    factor = np.where(transformed["term"] == "x", unit, 1)
    assert_same(
        {k: transformed[k] * factor for k in ("estimate", "std_error")},
        compute_effects(*model),
        1e-6,
    )


@parametrize_models(draw_model(), st.permutations("abc"))
def test_effects_are_invariant_to_reference_level(model, order):
    formula, data, family = model
    recoded = data.assign(g=pd.Categorical(data.g, list(order)))
    assert_same(compute_effects(formula, recoded, family), compute_effects(*model), 1e-7)


@parametrize_models(draw_model(families=("binomial",)))
def test_effects_are_invariant_to_binomial_grouping(model):
    formula, data, family = model
    # The knots of a spline are quantiles of the rows, which grouping changes.
    formula = formula.replace("ns(x, 3)", "bs(x, knots = 0)")
    grouped = data.groupby(["x", "z", "g"], as_index=False).event.agg(event="sum", n="count")
    expected = compute_effects(formula, data, family)
    count_formula = formula.replace("event", "cbind(event, n - event)")
    assert_same(compute_effects(count_formula, grouped, family), expected, 1e-7)
    proportions = grouped.assign(event=grouped.event / grouped.n)
    assert_same(compute_effects(formula, proportions, family, weights="n"), expected, 1e-7)


@parametrize_models(
    draw_model(), st.sampled_from([pl.from_pandas, pa.table, lambda data: data.to_dict("list")])
)
def test_effects_are_invariant_to_frame_library(model, convert):
    formula, data, family = model
    assert_same(compute_effects(formula, convert(data), family), compute_effects(*model), 0)


@parametrize_models(draw_model(), st.sampled_from(CODE_PATHS[1:]))
def test_effects_are_invariant_to_block_size_and_coding(model, path):
    with force_code_path(path):
        actual = compute_effects(*model)
    assert_same(actual, compute_effects(*model), 1e-7)


@parametrize_models(draw_model(), st.sampled_from(CODE_PATHS[2:]))
def test_effects_are_invariant_to_thread_count(model, path):
    results = []
    for thread_count in ("1", "5"):
        with force_code_path(path), pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLMKIT_THREADS", thread_count)
            results.append(compute_effects(*model))
    assert_same(*results, 0)
