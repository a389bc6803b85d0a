"""Hypotheses about the rows of a result: single, joint, and equivalence tests."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from glmkit.array_types import Array
from glmkit.data.columns import Factor
from glmkit.errors import (
    FormulaError,
    Option,
    RequestError,
    format_degrees_of_freedom,
    format_list,
    warn,
)
from glmkit.formula.evaluation import evaluate_expression
from glmkit.formula.grammar import parse_expression
from glmkit.formula.name_resolution import resolve_names
from glmkit.formula.syntax import Call, Name, Node, deparse, list_column_names
from glmkit.inference.contrasts import derive_estimates, format_weight_rows, to_weight_matrix
from glmkit.inference.joint_estimates import (
    DeltaMethodEstimates,
    JointEstimates,
    validate_result_size,
)
from glmkit.inference.labeled_estimates import (
    LabeledEstimates,
    TitleParts,
    build_label_column,
    format_label,
)
from glmkit.inference.wald import (
    BOUND_COLUMNS,
    IntervalScale,
    JointDf,
    compute_upper_tail,
    format_df,
)
from glmkit.jets import Value
from glmkit.linalg.factorization import Factorization

# Above this many predictions, only the rows that a hypothesis mentions are given names.
_MAX_NAMED_ROWS = 1_000
# The items of `IntervalScale.alternatives`, by the operator of a hypothesis.
_ALTERNATIVES = {"==": 0.0, ">": 1.0, ">=": 1.0, "<": -1.0, "<=": -1.0}


def evaluate_hypotheses(
    estimates: LabeledEstimates, statements: Sequence[Any], null: Any
) -> LabeledEstimates:
    """Estimate each statement's left side minus its right side, which is zero under the null.

    A statement is an equation or an inequality as text, or a matrix of weights. Without any, each
    row of ``estimates`` is tested against ``null``.
    """
    if len(statements) == 1 and isinstance(statements[0], list | tuple) and is_text(statements):
        statements = statements[0]
    if not statements:
        return _set_null_values(estimates, null)
    texts = [statement for statement in statements if isinstance(statement, str)]
    source, names, chunks, signs = estimates.to_natural_scale(), [], [], []
    symbols = _build_row_symbols(estimates, " ".join(texts)) if texts else {}
    for statement in statements:
        if isinstance(statement, str):
            difference, operator = _parse_hypothesis(statement, symbols)
            if null is not None and operator is not None:
                raise RequestError(
                    t"The hypothesis '{statement}' has its own right side, so omit "
                    t"{Option('null')}."
                )
            names.append(statement)
            signs.append(_ALTERNATIVES[operator or "=="])
            chunks.append(_evaluate_difference(source, statement, difference, symbols))
        else:
            matrix = to_weight_matrix(statement, len(estimates))
            names += format_weight_rows(estimates, matrix)
            signs += [0.0] * len(matrix)
            chunks.append(source.combine_linearly(matrix))
    differences = chunks[0].concatenate(chunks[1:])
    if null is not None:
        nulls = _to_null_values(null, len(differences))
        differences = differences.combine(lambda value: value - nulls, [np.arange(len(nulls))])
        names = [
            f"{name} = {format_label(value)}" for name, value in zip(names, nulls, strict=True)
        ]
    labels, title = {"term": build_label_column(names)}, TitleParts(subject="Hypotheses")
    scale = IntervalScale(alternatives=np.array(signs) if any(signs) else None)
    result = derive_estimates(estimates, differences, labels, title, scale)
    result = replace(result, unit="left side minus right side", is_hypothesis=True)
    notes = [*result.notes, "Each estimate is the left side minus the right side."]
    if (
        len(differences) > 1
        and not scale.is_one_sided
        and isinstance(differences, DeltaMethodEstimates)
        and np.isfinite(differences.compute_covariance()).all()
    ):
        notes.append(compute_joint_test(result)[1])
    return replace(result, notes=tuple(notes))


def is_text(statements: Any) -> bool:
    """Test whether ``statements`` has only hypotheses in text, and at least one."""
    if len(statements) == 1 and isinstance(statements[0], list | tuple):
        statements = statements[0]
    return bool(statements) and all(isinstance(item, str) for item in statements)


def _set_null_values(estimates: LabeledEstimates, null: Any) -> LabeledEstimates:
    """Test each row against ``null``, on the scale of its interval."""
    if np.ndim(null):
        # Row estimates are summarized block by block, but after `take` in the order of `null`.
        estimates = estimates.take(np.arange(len(estimates)))
    nulls = _to_null_values(estimates.scale.null if null is None else null, len(estimates))
    scale = replace(
        estimates.scale, null=nulls if np.ndim(null) else float(nulls[0]), alternatives=None
    )
    distinct = dict.fromkeys(np.ravel(scale.null).tolist())
    note = f"The rows are tested against {format_list(map(format_label, distinct))}."
    bounds = {name: column for name, column in estimates.overrides.items() if name in BOUND_COLUMNS}
    return replace(
        estimates,
        scale=scale,
        notes=(*estimates.notes, note),
        overrides=bounds,
        override_note=estimates.override_note if bounds else None,
    )


def _to_null_values(null: Any, hypothesis_count: int) -> Array:
    try:
        nulls = np.broadcast_to(np.asarray(null, float), hypothesis_count)
    except TypeError, ValueError:
        nulls = np.array([np.nan])
    if not np.isfinite(nulls).all():
        raise RequestError(
            t"{Option('null')} takes one number, or one for each of the {hypothesis_count} "
            t"hypotheses."
        )
    return nulls


def _build_row_symbols(estimates: LabeledEstimates, text: str) -> dict[str, int]:
    """Map each name that a hypothesis may use to its row: b1, b2, ..., and any unique label."""
    if "row" in estimates.labels and len(estimates) > _MAX_NAMED_ROWS:
        # Both names of a data row contain its number, so `text` determines the rows to name.
        numbers = [1, *map(int, re.findall(r"[0-9]{1,15}", text))]
        mentioned = np.flatnonzero(np.isin(estimates.labels["row"], numbers))
        named = dict(zip(estimates.format_row_names(mentioned), mentioned.tolist(), strict=True))
        return {f"b{k}": k - 1 for k in numbers if 0 < k <= len(estimates)} | named
    columns = {name: list(map(format_label, values)) for name, values in estimates.labels.items()}
    spellings = list(columns.values())
    for name in ("part", "outcome", "contrast"):
        if name in columns and "term" in columns:
            template = "{term} {label}" if name == "contrast" else "{label}:{term}"
            pairs = zip(columns[name], columns["term"], strict=True)
            spellings.append([template.format(label=label, term=term) for label, term in pairs])
    spellings.append([":".join(reversed(term.split(":"))) for term in columns.get("term", [])])
    rows_by_symbol: dict[str, set[int]] = {}
    for spelling in [*spellings, estimates.format_row_names(range(len(estimates)))]:
        for row, symbol in enumerate(spelling):
            rows_by_symbol.setdefault(symbol, set()).add(row)
    numbered = {f"b{row + 1}": row for row in range(len(estimates))}
    named = {symbol: min(rows) for symbol, rows in rows_by_symbol.items() if len(rows) == 1}
    return named | {symbol: row for symbol, row in numbered.items() if symbol not in named}


def _parse_hypothesis(text: str, symbols: Mapping[str, int]) -> tuple[Node, str | None]:
    """Return the left side minus the right side, and the operator between them if there is one."""
    quoted = _quote_names(text, symbols)
    node = _resolve_row_names(parse_expression(quoted), symbols)
    node = resolve_names(node, quoted, symbols, name_kind="estimate")
    if isinstance(node, Call) and node.function in _ALTERNATIVES:
        return Call("+", (node.arguments[0], Call("-", node.arguments[1:]))), node.function
    return node, None


def _evaluate_difference(
    source: JointEstimates, text: str, node: Node, symbols: Mapping[str, int]
) -> JointEstimates:
    """Estimate ``node``, the result of `_parse_hypothesis` for ``text``."""
    names = list_column_names(node)
    if not names:
        raise FormulaError(
            f"The hypothesis '{text}' names no estimate. Use one of: {format_list(symbols)}."
        )

    def compute_difference(*values: Value) -> Value:
        result = evaluate_expression(node, dict(zip(names, values, strict=True)))
        if isinstance(result, Factor):
            raise FormulaError(
                f"The hypothesis '{text}' must be one equation or inequality, such as 'a = 2 * b' "
                "or 'a > 0'.\nGive several as separate arguments. For a range of values, use "
                "equivalence(), or rope() for a posterior."
            )
        return result

    return source.combine(compute_difference, [np.array([symbols[name]]) for name in names])


def _resolve_row_names(node: Node, symbols: Mapping[str, int]) -> Node:
    """Replace a call such as ``log(x)`` by a name, if a row has that name."""
    if not isinstance(node, Call):
        return node
    if deparse(node) in symbols:
        return Name(deparse(node), node.position)
    arguments = tuple(_resolve_row_names(argument, symbols) for argument in node.arguments)
    return replace(node, arguments=arguments)


def _quote_names(text: str, symbols: Mapping[str, int]) -> str:
    """Put backticks around the names in ``text`` that need them, such as ``region[NE]:x``."""
    segments = text.split("`")
    names = [name for name in symbols if ("[" in name or ":" in name) and name in text]
    for name in sorted(names, key=len, reverse=True):
        segments = "`".join(
            segment if k % 2 else segment.replace(name, f"`{name}`")
            for k, segment in enumerate(segments)
        ).split("`")
    return "`".join(segments)


def to_test_scale(estimates: LabeledEstimates) -> tuple[JointEstimates, Value]:
    """Return the estimates and their null values, on the scale on which they are tested."""
    scale = estimates.scale
    if not scale.is_tested_on_link_scale:
        return estimates.to_natural_scale(), scale.null
    return estimates.to_link_scale(), scale.link.predictor(np.asarray(scale.null, float))


def _compute_estimates_and_errors(
    estimates: JointEstimates, test_name: str, advice: str = "the intervals, or .draws"
) -> tuple[Array, Array]:
    """Compute the estimates and standard errors. A posterior, which has no tests, is an error."""
    summary = estimates.summarize(IntervalScale(), 0.5)
    if summary.is_posterior:
        raise RequestError(f"A posterior has no {test_name}. Use {advice}.")
    return summary.columns["estimate"], summary.columns["std_error"]


def compute_wald_statistic(value: Array, covariance: Array) -> tuple[float, int]:
    """Compute the Wald statistic of ``value == 0``, and the rank of ``covariance``."""
    if not (np.isfinite(value).all() and np.isfinite(covariance).all()):
        return np.nan, len(value)
    errors = np.sqrt(covariance.diagonal())
    if not (is_random := errors > 0).all():
        value, errors = value[is_random], errors[is_random]
        covariance = covariance[is_random][:, is_random]
    z, correlation = value / errors, covariance / (errors[:, None] * errors)
    if len(z) == 1:
        return float(z[0] ** 2), 1
    factorization = Factorization.from_matrix(correlation) if len(z) else None
    if factorization is not None and factorization.relative_pivots.min() > 1e-6:
        return float(z @ factorization.solve(z)), len(z)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    is_positive = eigenvalues > 1e-12 * len(eigenvalues)
    if not is_positive.any():
        return np.nan, 0
    projected = z @ eigenvectors[:, is_positive]
    return float(np.sum(projected**2 / eigenvalues[is_positive])), int(is_positive.sum())


def _is_contradictory(value: Array, error: Array, covariance: Array) -> bool:
    """Test whether dependent hypotheses disagree: ``value`` is not in the covariance's range."""
    is_random = error > 0
    z = value[is_random] / error[is_random]
    correlation = (covariance / np.outer(error, error))[np.ix_(is_random, is_random)]
    residuals = z - correlation @ np.linalg.lstsq(correlation, z, rcond=1e-10)[0]
    return bool(np.abs(residuals).max() > 1e-4 * (1 + np.abs(z).max()))


def compute_joint_test(estimates: LabeledEstimates) -> tuple[dict[str, list[float]], str]:
    """Compute the Wald test of all rows at once. Returns a table's columns and a sentence."""
    if estimates.is_equivalence_test:
        raise RequestError("All the rows are equivalent if each one is: take the largest p-value.")
    validate_result_size(len(estimates), len(estimates), "The covariance of these estimates")
    if np.isnan(estimates.scale.null).any():
        raise RequestError("These estimates have no null value. State the hypotheses with .test().")
    tested, null = to_test_scale(estimates)
    estimate, error = _compute_estimates_and_errors(tested, "joint test")
    if estimates.scale.is_one_sided:
        raise RequestError(
            "A joint Wald test is for equations, and these hypotheses include an inequality.\n"
            "To show that all the inequalities hold, take the largest p-value."
        )
    value, covariance = estimate - null, tested.compute_covariance()
    statistic, rank = compute_wald_statistic(value, covariance)
    is_redundant = 0 < rank < len(value) and np.isfinite(statistic)
    reason, df = "some rows have no estimate or no standard error", tested.common_df
    if estimates.is_hypothesis and is_redundant and _is_contradictory(value, error, covariance):
        statistic, reason = np.nan, "the hypotheses contradict each other"
    elif df <= rank < len(tested):
        statistic = np.nan
        reason = f"the clusters or sampling units allow at most {df:.0f} hypotheses at once"
    joint_df = tested.compute_joint_df(rank) if np.isfinite(statistic) else JointDf(denominator=df)
    if np.isnan(joint_df.denominator):
        reason = (
            f"the clusters or groups give too few degrees of freedom for {rank} hypotheses at once"
        )
    statistic, p_value = joint_df.compute_test(statistic, rank)
    columns: dict[str, list[float]] = {"statistic": [statistic], "df": [rank]}
    distribution, df_text = "chi-squared", format_degrees_of_freedom(rank)
    if not np.isinf(joint_df.denominator):
        columns["df_residual"] = [joint_df.denominator]
        distribution = "F"
        df_text = format_degrees_of_freedom(rank, format_df(joint_df.denominator))
    sentence = f"Joint test: {distribution} {statistic:.4g} on {df_text}, p = {p_value:.3g}."
    if np.isnan(statistic):
        warn(sentence := f"No joint test exists, since {reason}.")
    return columns | {"p_value": [p_value]}, sentence


def resolve_region(scale: IntervalScale, low: Any, high: Any) -> tuple[float, float]:
    """Convert the user's bounds of a region of equivalence to a valid pair.

    Without ``high``, ``low`` is both bounds, or a margin around 0 (around 1 for ratios).
    """
    if high is None and isinstance(low, tuple | list) and len(low) == 2:
        low, high = low
    elif high is None and isinstance(low, Real) and float(low) > 0:
        margin = float(low)
        low, high = sorted((margin, 1 / margin)) if scale.is_ratio else (-margin, margin)
    is_numeric = all(isinstance(bound, Real) and not math.isnan(bound) for bound in (low, high))
    if not is_numeric or low >= high or (scale.is_ratio and low < 0):
        example = "1.1, or 0.8 and 1.25" if scale.is_ratio else "0.1, or -0.1 and 0.2"
        raise RequestError(
            f"The region of equivalence is undefined for low={low!r} and high={high!r}.\n"
            f"Give a margin above 0, or a lower bound and a higher one, such as {example}."
        )
    return float(low), float(high)


def compute_equivalence_test(
    estimates: LabeledEstimates, low: Any, high: Any, level: float
) -> LabeledEstimates:
    """Run two one-sided tests (Schuirmann, 1987) that each row is within `resolve_region`."""
    scale = replace(estimates.scale, alternatives=None)
    low, high = resolve_region(scale, low, high)
    if level <= 0.5:
        raise RequestError(
            t"An equivalence test is undefined for {Option('level', level)}. Give one above 0.5."
        )
    # The tests are made on the scale of the intervals, so that the two agree.
    bounds = np.clip([low, high], scale.low, scale.high).astype(float)
    lower, upper = np.sort(scale.link.predictor(bounds))
    value, error = _compute_estimates_and_errors(
        estimates.to_link_scale(), "equivalence test", "rope(), with the same bounds"
    )
    statistic = np.minimum(value - lower, upper - value) / np.where(error > 0, error, np.nan)
    summary = estimates.joint_estimates.summarize(scale, 2 * level - 1)
    overrides = {"statistic": statistic, "p_value": compute_upper_tail(statistic, summary.df)}
    return replace(
        estimates,
        scale=scale,
        overrides=overrides | {name: summary.columns[name] for name in BOUND_COLUMNS},
        override_note=f"A small p-value shows that the value lies between {low:.6g} and {high:.6g} "
        f"(two one-sided tests). {100 * (2 * level - 1):g}% intervals, which match those tests.",
    )
