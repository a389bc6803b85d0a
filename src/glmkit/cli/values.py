"""Parsing of an option's text into the values that the library takes."""

import re
from collections.abc import Iterable, Sequence

from glmkit.errors import Option, RequestError, format_list

type ParsedValue = str | float | list[str | float]

_TOKEN = re.compile(r""""[^"]*"|`[^`]*`|.""", re.DOTALL)
_QUOTED = re.compile(r""""[^"]*"|`[^`]*`""")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def _split_top_level(text: str, separator: str) -> list[str]:
    """Split ``text`` at each ``separator`` that is outside brackets and quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in "([") - (token in ")]")
        if token == separator and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _strip_quotes(text: str) -> str:
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def parse_list(texts: Iterable[str]) -> list[str]:
    """Parse a list that was given with commas, by repeating its flag, or both.

    Examples
    --------
    >>> parse_list(['sex, cut(age, 3)', '"Paris, Texas"'])
    ['sex', 'cut(age, 3)', 'Paris, Texas']
    """
    return [_strip_quotes(part) for text in texts for part in _split_top_level(text, ",")]


def parse_scalar(text: str) -> str | float:
    """Convert ``text`` to a number if it is one. A code with a leading zero, as 007, stays text."""
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _NUMBER.fullmatch(text) and not re.match("0[0-9]", text) else text


def parse_assignments(texts: Iterable[str]) -> dict[str, ParsedValue]:
    """Parse texts of the form ``name=values``. A name alone has the value "grid".

    Examples
    --------
    >>> parse_assignments(["age=30,50", "region", "income=median"])
    {'age': [30, 50], 'region': 'grid', 'income': 'median'}
    """
    assignments: dict[str, ParsedValue] = {}
    for text in texts:
        name, *value_parts = _split_top_level(text, "=")
        if (name := _strip_quotes(name)) in assignments:
            raise RequestError(f"'{name}' is given twice. List its values once: {name}=1,2.")
        assignments[name] = _parse_values("=".join(value_parts)) if value_parts else "grid"
    return assignments


def parse_value_or_assignments(texts: Sequence[str]) -> ParsedValue | dict[str, ParsedValue]:
    """Parse either one value for all variables, or an assignment for each variable.

    Examples
    --------
    >>> parse_value_or_assignments(["30,60"])
    [30, 60]
    >>> parse_value_or_assignments(["age=10", "region=pairwise"])
    {'age': 10, 'region': 'pairwise'}
    """
    if all(len(_split_top_level(text, "=")) > 1 for text in texts):
        return parse_assignments(texts)
    if len(texts) > 1:
        raise RequestError(
            f"Give one of {format_list(map(repr, texts))} for all variables, or name each "
            "variable, as in age=10."
        )
    return _parse_values(texts[0])


def parse_priors(texts: Iterable[str]) -> str | dict[str, str]:
    """Parse a list of ``name=prior``. A prior without a name is that of the slopes.

    Examples
    --------
    >>> parse_priors(["normal(0, 1), sd(x | g)=gamma(2, rate=1)", "cor=lkj(2)"])
    {'slopes': 'normal(0, 1)', 'sd(x | g)': 'gamma(2, rate=1)', 'cor': 'lkj(2)'}
    """
    items = [_split_top_level(part, "=") for text in texts for part in _split_top_level(text, ",")]
    if len(items) == len(items[0]) == 1:
        # Alone, "flat" covers the intercept too.
        return _strip_quotes(items[0][0])
    priors: dict[str, str] = {}
    for *name_parts, prior in items:
        name = _strip_quotes("=".join(name_parts)) if name_parts else "slopes"
        if name in priors:
            raise RequestError(
                t"{Option('priors')} has two priors for '{name}'. Give each one its own name, as "
                t"in 'age=normal(0, 1)'."
            )
        priors[name] = _strip_quotes(prior)
    return priors


def parse_region(text: str) -> list[float]:
    """Parse the margin or the two bounds of ``--rope``."""
    values = [parse_scalar(item) for item in parse_list([text])]
    bounds = [value for value in values if not isinstance(value, str)]
    if not len(bounds) == len(values) <= 2:
        raise RequestError(
            t"{Option('rope', text)} must be a margin, as in 0.1, or two bounds, as in -0.1,0.2."
        )
    return bounds


def _parse_values(text: str) -> ParsedValue:
    values = [parse_scalar(item) for item in parse_list([text])]
    return values[0] if len(values) == 1 else values
