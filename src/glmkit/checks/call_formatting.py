"""Source text of a model's formula, and of the call that fits it, with modifications."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from itertools import cycle

from glmkit.families import FAMILIES, Family, Link
from glmkit.families.links import LINKS
from glmkit.formula.encoded_terms import Part, Variable
from glmkit.formula.expansion import abbreviate_label
from glmkit.formula.functions import canonicalize_function
from glmkit.formula.grammar import parse_formula
from glmkit.formula.group_syntax import is_bar
from glmkit.formula.syntax import SUBTRACTION, Call, Name, Node, deparse
from glmkit.model.arguments import ArgumentColumn
from glmkit.model.specification import ModelSpecification

# Returns a variable's text in a formula, or None to omit the terms that contain it.
type VariableFormatter = Callable[[Variable], str | None]

_TERM_OPERATORS = frozenset({"(", "+", "-", SUBTRACTION, "*", ":", "/", "^", "%in%", "|", "||"})


def format_name(column: str) -> str:
    """Format a column's name as in a formula, with backticks if it needs them."""
    return deparse(Name(column))


def format_variable(variable: Variable) -> str:
    """Format a variable as in a formula, without its learned state."""
    is_column = variable.columns == (variable.label,)
    return format_name(variable.label) if is_column else variable.label


def is_in_formula(offset: Variable) -> bool:
    """Test whether an offset was written in the formula, and not given as an argument."""
    node = offset.expression
    return isinstance(node, Call) and canonicalize_function(node.function) == "offset"


def format_right_side(part: Part, formatter: VariableFormatter = format_variable) -> str:
    """Format the expanded terms, the offsets and the unchanged group-level terms of ``part``."""
    terms = []
    for term in part.terms:
        variables = [formatter(variable) for variable in term.variables]
        if variables and None not in variables:
            terms.append(":".join(dict.fromkeys(filter(None, variables))))
    terms += [offset.label for offset in part.offsets if is_in_formula(offset)]
    terms += [term.label for term in part.group_terms]
    has_intercept = bool(part.terms) and not part.terms[0].variables
    return " + ".join(dict.fromkeys(terms if has_intercept else ["0", *terms])) or "1"


def format_formula(
    specification: ModelSpecification, right_sides: Iterable[str], outcome: str | None = None
) -> str:
    """Format a formula from ``right_sides`` and ``outcome``, by default the model's.

    ``right_sides`` name variables by their labels, so the options of each factor are restored.
    """
    original = parse_formula(specification.formula)
    restored_sides = []
    for right_side, part in zip(right_sides, cycle(original.parts)):
        variables = _list_variables(part)
        sources = {abbreviate_label(variable): variable for variable in variables}
        # A variable that was written as its label is not an abbreviation of another.
        sources |= {deparse(variable): variable for variable in variables}
        (node,) = parse_formula(f"y ~ {right_side}").parts
        restored = _substitute_variables(node, sources)
        restored_sides.append(right_side if restored == node else deparse(restored))
    return f"{outcome or deparse(original.outcome)} ~ {' | '.join(restored_sides)}"


def _list_variables(node: Node) -> list[Node]:
    if isinstance(node, Call) and node.function in _TERM_OPERATORS:
        return [variable for operand in node.arguments for variable in _list_variables(operand)]
    return [node]


def list_fixed_variables(formula: str) -> list[set[str]]:
    """Return the labels of each part's variables, except those only in its group-level terms."""

    def iter_variables(node: Node) -> Iterator[Node]:
        if not (isinstance(node, Call) and node.function in _TERM_OPERATORS):
            yield node
        elif not is_bar(node):
            for operand in node.arguments:
                yield from iter_variables(operand)

    return [
        {
            label
            for node in iter_variables(part)
            for label in (deparse(node), abbreviate_label(node))
        }
        for part in parse_formula(formula).parts
    ]


def _substitute_variables(node: Node, sources: Mapping[str, Node]) -> Node:
    if not isinstance(node, Call):
        return node
    if node.function not in _TERM_OPERATORS:
        return sources.get(deparse(node), node)
    operands = (_substitute_variables(operand, sources) for operand in node.arguments)
    return replace(node, arguments=tuple(operands))


def rewrite_formula(
    specification: ModelSpecification,
    formatter: VariableFormatter,
    part_index: int | None = None,
    *,
    added_terms: Iterable[str] = (),
) -> str:
    """Format the formula with ``formatter`` applied to the part ``part_index``, or to all parts.

    ``added_terms`` are appended to the first part.
    """
    right_sides = [
        format_right_side(part, formatter if part_index in (None, index) else format_variable)
        for index, part in enumerate(specification.parts)
    ]
    right_sides[0] = " + ".join(dict.fromkeys([right_sides[0], *added_terms]))
    return format_formula(specification, right_sides)


def format_string_literal(text: str) -> str:
    """Format ``text`` as a Python literal, in double quotes unless it contains one."""
    literal = repr(text)
    return literal if '"' in text else f'"{literal[1:-1]}"'


def format_column_argument(column: str) -> str:
    """Format a column's name as a literal, or as a Python variable if it was given as an array."""
    if isinstance(column, ArgumentColumn):
        return column.label.replace(" ", "_")
    return format_string_literal(column)


def format_keyword_arguments(arguments: Mapping[str, str]) -> str:
    """Format ``arguments``, whose values are Python code, as in a call."""
    return ", ".join(f"{name}={code}" for name, code in arguments.items())


def _format_family(family: Family) -> str:
    """Format a family as its name or its constructor; a user-defined one as a Python variable."""
    family_type = FAMILIES.get(family.name)
    if family_type is not type(family):
        return "family"
    default, options = family_type(), {}
    for field in fields(family):
        value = getattr(family, field.name)
        if field.repr and field.name != "link" and value != getattr(default, field.name):
            is_link = isinstance(value, Link)
            options[field.name] = format_string_literal(value.name) if is_link else repr(value)
    if not options:
        return format_string_literal(family.name)
    return f"gk.families.{family_type.__name__}({format_keyword_arguments(options)})"


def format_fit_call(
    specification: ModelSpecification,
    function_name: str,
    extra_arguments: Mapping[str, str],
    *,
    formula: str | None = None,
    data: str = "data",
    family_name: str | None = None,
    link_name: str | None = None,
) -> str:
    """Format the call of ``function_name`` that fits the model.

    ``formula``, ``family_name`` and ``link_name`` replace the model's. ``data`` and the values of
    ``extra_arguments`` are Python code.
    """
    family, outcome = specification.family, specification.family.outcome
    links = FAMILIES[family_name].links if family_name else family.links
    if link_name is None:
        link_name = family.link.name if not family_name or family.link.name in links else links[0]
    arguments = {
        "family": format_string_literal(family_name) if family_name else _format_family(family)
    }
    if link_name != links[0]:
        arguments["link"] = format_string_literal(link_name) if link_name in LINKS else "link"
    for name, column in specification.weight_columns.to_dict().items():
        if name != "sampling":
            arguments[name] = format_column_argument(column)
    for offset in specification.parts[0].offsets:
        if not is_in_formula(offset):
            name = "exposure" if isinstance(offset.expression, Call) else "offset"
            arguments[name] = format_column_argument(offset.columns[0])
    if specification.subset:
        arguments["subset"] = format_column_argument(specification.subset)
    if outcome.levels and outcome.is_declared and isinstance(outcome.levels[0], str):
        levels = (format_string_literal(str(level)) for level in outcome.levels)
        arguments["order"] = f"[{', '.join(levels)}]"
    formula_literal = format_string_literal(formula or specification.formula)
    keywords = format_keyword_arguments({**arguments, **extra_arguments})
    return f"gk.{function_name}({formula_literal}, {data}, {keywords})"
