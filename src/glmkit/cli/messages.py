"""Errors and warnings formatted for the command line, where a parameter is a flag."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from glmkit.errors import (
    Excerpt,
    GlmError,
    Message,
    MessagePart,
    Option,
    Usage,
    escape_message,
    escape_text,
)

# Listed here because the parser takes a tenth of a second to enumerate them. A test compares both.
_FLAG_NAMES = (
    "adjust anova at average bayes bootstrap by carry catalog chains change ci cluster columns "
    "combined compare contrast data data-weights dates decimal df diagnostics draws effects "
    "encoding exponentiate exposure family file-format folds footer format fpc frequency "
    "goodness-of-fit groups header icc interval keep level link lonely loo max-refits method "
    "missing mse no-average no-combined no-header no-refit no-unconditional no-value-labels object "
    "offset order others outcome output part prior-only priors psu quadrature random-effects refit "
    "replicate-method replicate-scale replicates report rho rope sampler save scale seed "
    "sensitivity separator sheet skip standardize statistics strata subset survey target-accept "
    "test text together trials unconditional unseen value-labels variables variance-components "
    "vcov vif warmup weights where with-data with-groups"
)
FLAGS = frozenset(f"--{name}" for name in _FLAG_NAMES.split())


@contextmanager
def rename_options(**flag_names: str) -> Iterator[None]:
    """Rename the options in a `GlmError`, for parameters whose own names are other flags."""
    try:
        yield
    except GlmError as error:
        parts = (
            replace(part, name=flag_names.get(part.name, part.name))
            if isinstance(part, Option)
            else part
            for part in error.message.parts
        )
        error.message = Message(*parts)
        raise


def format_error(error: Exception | str) -> str:
    """Format an error in at most two lines. With an excerpt, the text follows the caret.

    Examples
    --------
    >>> print(format_error(Message("There is no column 'z'.", Excerpt("y ~ z", 4))))
    Error: y ~ z
               ^ There is no column 'z'.
    """
    match parts := Message(error).parts:
        case (*text_parts, Excerpt(line, column)):
            text = " ".join(_format_parts(text_parts).splitlines())
            return f"Error: {escape_text(line)}\n       {' ' * column}^ {text}"
    first_line, *other_lines = _format_parts(parts).splitlines() or [""]
    return f"Error: {first_line}\n{' '.join(other_lines)}".rstrip()


def format_warning(warning: Warning | str) -> str:
    """Format a warning.

    Examples
    --------
    >>> format_warning(Message(t"Give {Option('link', 'log')} or {Option('keep', ['a', 'b'])}."))
    "Warning: Give --link='log' or --keep='a','b'."
    """
    return f"Warning: {_format_parts(Message(warning).parts)}"


def _format_parts(parts: Iterable[MessagePart]) -> str:
    def format_part(part: MessagePart) -> str:
        if isinstance(part, Option):
            return _format_option(part)
        return part.command_line if isinstance(part, Usage) else str(part)

    return escape_message("".join(map(format_part, parts)))


def _format_option(option: Option) -> str:
    """Format an option as its flag, or as in Python if no command has that flag."""
    # The library's format= is that of the input file. --format is that of the output.
    name = "file-format" if option.name == "format" else option.name.replace("_", "-")
    if f"--{name}" not in FLAGS:
        return str(option)
    if option.value is ... or option.value is True:
        return f"--{name}"
    if option.value is False and f"--no-{name}" in FLAGS:
        return f"--no-{name}"
    if isinstance(option.value, list | tuple):
        return f"--{name}={','.join(map(repr, option.value or ['']))}"
    return f"--{name}={option.value!r}"
