"""Group-level terms: their expansion, their levels, and the lookup of new rows."""

import gc
import pickle
import re
import weakref

import numpy as np
import pandas as pd
import pytest

import glmkit as gk
from glmkit.api.arguments import RowArguments
from glmkit.api.model_request import read_model_request
from glmkit.data.columns import Factor
from glmkit.data.key_index import KeyIndex
from glmkit.families import resolve_family
from glmkit.formula.encoding import encode_parts
from glmkit.formula.expansion import expand_formula
from glmkit.formula.grammar import parse_formula
from glmkit.formula.grouping import find_distinct_combinations
from glmkit.io.reader import open_table
from glmkit.io.tables import to_column

INDEX = np.arange(24)
ROWS = {
    "y": INDEX % 5,
    "x": np.sin(INDEX),
    "z": np.cos(INDEX),
    "f": np.array(["u", "v", "w"])[INDEX % 3],
    "a": np.array(["b", "A", "c"])[INDEX // 8],
    "b": np.array([10, 2])[INDEX // 4 % 2],
    "c": INDEX % 2 == 0,
}


def build_model_data(right_side, rows=ROWS, family="poisson"):
    names = "weights", "frequency", "trials", "offset", "exposure", "order", "subset"
    arguments, options = RowArguments(open_table(rows)), dict.fromkeys(names) | {"keep": ()}
    request = read_model_request(
        f"y ~ {right_side}", arguments, resolve_family(family, None), **options
    )
    return request.build_model_data()


def build_parts(right_side, rows=ROWS, family="poisson"):
    return build_model_data(right_side, rows, family).specification.parts


def build_grouping(values, expression="g"):
    (part,) = build_parts(f"(1 | {expression})", {"y": np.arange(len(values)), "g": values})
    return part.group_terms[0].grouping


def encode_values(grouping, values):
    return grouping.encode_rows({"g": to_column(values, "g")}).tolist()


@pytest.mark.parametrize(
    ("right_side", "expected"),
    [
        ("(1 | a)", {"a": ["Intercept"]}),
        ("((x | a))", {"a": ["Intercept", "x"]}),
        ("(x - 1 | a)", {"a": ["x"]}),
        ("(0 + f | a)", {"a": ["f[u]", "f[v]", "f[w]"]}),
        ("(x * z | a)", {"a": ["Intercept", "x", "z", "x:z"]}),
        ("(0 + poly(x, 2) | a)", {"a": ["poly(x, 2)[1]", "poly(x, 2)[2]"]}),
        ("(0 + x | a/b/c)", {"a": ["x"], "a:b": ["x"], "a:b:c": ["x"]}),
        ("(0 + x | a/(b/c))", {"a": ["x"], "a:b": ["x"], "a:b:c": ["x"]}),
        ("(0 + x | b:a) + (0 + z | factor(b))", {"b:a": ["x"], "factor(b)": ["z"]}),
        ("(0 + x | z > 0)", {"z > 0": ["x"]}),
    ],
)
def test_term_expands_to_groups_and_columns(right_side, expected):
    (part,) = build_parts(right_side)
    assert {term.grouping.label: term.column_names for term in part.group_terms} == expected
    assert [term.label for term in part.terms] == ["Intercept"]


def test_double_bar_is_uncorrelated_in_term_and_logical_or_elsewhere():
    (part,) = build_parts("I(c || x > 0) + (f || a) + (1 | b)")
    assert part.terms[1].label == "I(c | x > 0)"
    assert [term.is_correlated for term in part.group_terms] == [False, True]
    assert part.group_terms[0].label == "(f || a)"


def test_dot_and_column_types_exclude_groups():
    specification = build_model_data(". - z + (z | a:b)").specification
    assert [term.label for term in specification.parts[0].terms] == ["Intercept", "x", "f", "c"]
    assert list(specification.column_types) == ["x", "f", "c", "z"]
    assert specification.grouping_columns == ("a", "b")


def test_equal_groupings_share_one_instance():
    right_side = "(1 | a:b) + (0 + x | factor(b):a) | (1 | interaction(b, a))"
    parts = build_parts(right_side, family="hurdle_poisson")
    assert [len(part.group_terms) for part in parts] == [2, 1]
    assert len({term.grouping for part in parts for term in part.group_terms}) == 1
    first, second = build_parts("x + (1 | a)", family="hurdle_poisson")
    assert first.group_terms == second.group_terms


@pytest.mark.parametrize(
    ("right_side", "term", "problem"),
    [
        ("x * (1 | a)", "(1 | a)", "interaction"),
        ("(x + (1 || a))^2", "(1 || a)", "interaction"),
        ("((1 | b) | a)", "(1 | b)", "another term"),
        ("x - (1 | a)", "(1 | a)", "subtracted"),
        ("log((1 + x | a))", "(1 + x | a)", "inside a function"),
        ("diag(x | a)", "(x | a)", "covariance structure"),
        ("(offset(x) | a)", "(offset(x) | a)", "offset"),
        ("(0 | a)", "(0 | a)", "no effect"),
        ("(1 | a/b) + (1 | b:a)", "(1 | b:a)", "repeats the intercept"),
        ("(1 | a) + (x | a)", "(x | a)", "(0 + x | g)"),
        ("(x:z | a) + (0 + z:x | a)", "(0 + z:x | a)", "repeats z:x"),
        ("(1 | a | b)", "(1 | a | b)", "more than one"),
        ("(1 | 1)", "(1 | 1)", "cannot have 1"),
        ("(1 | .)", "(1 | .)", "cannot have ."),
        ("(1 | y)", "(1 | y)", "outcome"),
        ("(a | x)", "(a | x)", "continuous"),
        ("(1 | poly(x, 2))", "(1 | poly(x, 2))", "continuous"),
        ("(1 | mean(x))", "(1 | mean(x))", "same in every row"),
        ("(1 | x > 5)", "(1 | x > 5)", "only one level"),
        ("x + 1 | a", "(1 | g)", "parentheses"),
        ("(log(x) | a)", "log(x)", "row 1"),
    ],
)
def test_invalid_term_raises(right_side, term, problem):
    with pytest.raises(gk.GlmError, match=re.escape(term)) as error:
        build_model_data(right_side)
    assert problem in str(error.value)


def test_survey_fit_raises():
    with pytest.raises(gk.RequestError, match=r"survey .* \(1 \| a\)"):
        gk.glm("y ~ (1 | a)", ROWS, survey=gk.Survey(psu="b"))


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (["b", "A", "c"], ["A", "b", "c"]),
        (["10", "007", "7"], ["007", "10", "7"]),
        ([10, -2, 2.5], ["-2", "2.5", "10"]),
        ([True, False], ["False", "True"]),
        ([10**15 + 2, 10**15 + 1], ["1000000000000001", "1000000000000002"]),
        ([10**18 + 2, 10**18 + 1], ["1000000000000000001", "1000000000000000002"]),
        (pd.Categorical(["low", "high"], ["low", "unused", "high"]), ["low", "high"]),
        (pd.to_datetime(["2021-03-01", "2020-01-31"]), ["2020-01-31", "2021-03-01"]),
        (pd.date_range("2020-01-01", periods=2, tz="Asia/Tokyo"), ["2020-01-01", "2020-01-02"]),
    ],
)
def test_levels_are_ordered_and_labeled(values, labels):
    assert build_grouping(values).format_levels() == labels


def test_rows_with_missing_group_are_dropped_and_counted():
    rows = ROWS | {"a": np.where(INDEX < 8, None, ROWS["a"])}
    model_data = build_model_data("(1 | a)", rows)
    assert model_data.row_counts.missing_counts == {"a": 8}
    assert model_data.specification.parts[0].group_terms[0].grouping.format_levels() == ["A", "c"]
    with pytest.warns(gk.GlmWarning, match="no level"):
        model_data = build_model_data('(1 | factor(a, levels = c("c", "b")))')
    assert model_data.row_counts.used_count == 16


def test_nearly_equal_labels_warn():
    with pytest.warns(gk.GlmWarning, match="'north' and 'North'"):
        assert build_grouping(["north", "North", "south"]).level_count == 3


@pytest.mark.parametrize("expression", ["g", "factor(g)", "ordered(g)", "relevel(g, 1)"])
@pytest.mark.parametrize("fitted", [[1, 7], ["1", "7"]])
@pytest.mark.parametrize(
    "values", [[7, 1, 8, None], [7.0, 1.0, 1.5, np.nan], ["7", "1", "new", None]]
)
def test_new_values_match_by_value(expression, fitted, values):
    assert encode_values(build_grouping(fitted, expression), values) == [1, 0, -1, -1]


def test_number_that_matches_two_labels_raises():
    with pytest.raises(gk.DataError, match="'007' and '7'"):
        encode_values(build_grouping(["007", "7"]), [7])


@pytest.mark.parametrize("scale", [1, 0.25, 10**9])
def test_key_index_agrees_with_dict(scale):
    keys = np.random.default_rng(0).permutation(np.arange(-999.0, 2000, 3)) * scale
    extremes = [-0.0, np.nan, np.inf, -np.inf, 1e300, -1e300]
    values = np.array([*(np.arange(-1100, 2100, 0.5) * scale), *extremes])
    indices = {key: index for index, key in enumerate(keys)}
    assert KeyIndex(keys).find_indices(values).tolist() == [indices.get(x, -1) for x in values]


@pytest.mark.parametrize("level_count", [3, 2**31 - 1])
def test_distinct_combinations_agree_with_numpy(level_count):
    codes = np.random.default_rng(0).integers(level_count, size=(4, 50), dtype=np.int32)
    codes = np.tile(codes, 2)
    assert np.array_equal(find_distinct_combinations(codes), np.unique(codes, axis=1))


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_combinations_are_independent_of_chunks(harness, chunk_size):
    table = {name: values[:-2].tolist() for name, values in ROWS.items()}
    expanded = expand_formula(parse_formula("y ~ (1 | a:f:b)"), list(table))
    (part,) = encode_parts(expanded.parts, harness.build_frames(table, chunk_size), None, {})
    grouping = pickle.loads(pickle.dumps(part.group_terms[0].grouping))
    cells = sorted({*zip(table["a"], table["f"], table["b"])}, key=lambda x: (x[0].lower(), x))
    assert grouping.format_levels() == [f"{a}:{f}:{b}" for a, f, b in cells]
    new = {
        "a": ["c", "c", "new", "c", "A"],
        "f": ["u", "w", "u", "new", "u"],
        "b": [10, 9, 2, 2, 2],
    }
    codes = grouping.encode_rows(harness.build_columns(new))
    assert codes.tolist() == [cells.index(("c", "u", 10)), -1, -1, -1, 0]


def test_level_count_is_not_limited_to_coefficient_count():
    levels = tuple(map(str, range(20_000)))
    grouping = build_grouping(pd.Categorical(levels, levels))
    reversed_column = Factor(np.arange(20_000, dtype=np.int32), levels[::-1])
    assert np.array_equal(grouping.encode_rows({"g": reversed_column}), np.arange(20_000)[::-1])


def test_no_cache_retains_groups():
    reference = weakref.ref(build_parts("x + (1 | a)")[0].group_terms[0].grouping.variables[0])
    gc.collect(1)
    assert reference() is None
