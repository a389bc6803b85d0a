"""The groups of options that the commands share. Those of a fit are in fit_options.py.

A field has the name of the library's parameter, and None selects the library's default. The groups
have no ``__eq__`` or ``__repr__``, whose generation would lengthen every command's start-up.
"""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from glmkit.cli.values import (
    parse_assignments,
    parse_list,
    parse_scalar,
    parse_value_or_assignments,
)
from glmkit.report.suffixes import validate_text_suffix

type KeywordArguments = dict[str, Any]


def define_flag(help: str, *names: str, **settings: Any) -> Parameter:
    """Define a flag. ``names`` replace the field's name; ``settings`` go to `Parameter`."""
    return Parameter(names or None, help=help, **settings)


def define_group(title: str, sort_key: int) -> Parameter:
    """Define a dataclass's fields as flags, under ``title`` in the help."""
    return Parameter(name="*", group=Group(title, sort_key=sort_key))


Text = str | None
TextList = list[str] | None
Count = int | None
Number = float | None
Switch = bool | None
SourceArgument = Annotated[str, define_flag("A data file, directory or glob; or a saved model.")]
FormulaArgument = Annotated[
    Text,
    define_flag("For a data file, a formula such as 'y ~ x * g'. For a saved model, a data file."),
]
Level = Annotated[float, define_flag("The confidence level of the intervals.")]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class OptionGroup:
    """Flags that become keyword arguments of one library call."""

    def to_arguments(self) -> KeywordArguments:
        """Return the options that were given, as the library's keyword arguments."""
        return {
            name: parse_list(value) if isinstance(value, list) else value
            for name, value in asdict(self).items()
            if value is not None
        }


def parse_scalar_list(texts: list[str]) -> list[str | float]:
    return [parse_scalar(item) for item in parse_list(texts)]


@define_group("Reading files", 10)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FileOptions(OptionGroup):
    """The options of `read`."""

    format: Annotated[Text, define_flag("The format, as a file suffix.", "--file-format")] = None
    separator: Annotated[Text, define_flag("The field separator, such as ';' or tab.")] = None
    decimal: Annotated[Text, define_flag("The decimal mark, '.' or ','.")] = None
    encoding: Annotated[Text, define_flag("The text encoding, such as cp1250.")] = None
    skip: Annotated[Count, define_flag("The number of lines above the header.")] = None
    header: Annotated[
        Switch, define_flag("Whether there is a header row.", negative="--no-header")
    ] = None
    footer: Annotated[Count, define_flag("The number of rows below the data.")] = None
    missing: Annotated[
        TextList, define_flag("The codes of missing values.", allow_leading_hyphen=True)
    ] = None
    text: Annotated[TextList, define_flag("Columns to read as text.")] = None
    dates: Annotated[Text, define_flag("The order of dates: day-first or month-first.")] = None
    sheet: Annotated[Text, define_flag("A sheet's name, or its number from 1.")] = None
    object: Annotated[Text, define_flag("A data frame in an R workspace.")] = None
    value_labels: Annotated[
        Switch, define_flag("Whether labels replace codes.", negative="--no-value-labels")
    ] = None
    catalog: Annotated[Text, define_flag("A SAS file of value labels.")] = None

    def to_arguments(self) -> KeywordArguments:
        sheet = {"sheet": parse_scalar(self.sheet)} if self.sheet else {}
        return super().to_arguments() | sheet


@define_group("Prediction", 3)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PredictionOptions(OptionGroup):
    """The options that `predict`, `margins` and `effects` have in common."""

    data: Annotated[Text, define_flag("A file of new rows, instead of the fitted rows.")] = None
    scale: Annotated[Text, define_flag("response (the default), outcome, link or rate.")] = None
    part: Annotated[Text, define_flag("One part of a two-part family: count, zero.")] = None
    outcome: Annotated[
        TextList, define_flag("Categories or counts whose probabilities to predict.")
    ] = None
    random_effects: Annotated[
        Text, define_flag("A mixed model's random effects: marginal, conditional or zero.")
    ] = None
    level: Level = 0.95

    def to_arguments(self) -> KeywordArguments:
        outcome = {"outcome": parse_scalar_list(self.outcome)} if self.outcome else {}
        return super().to_arguments() | outcome


@define_group("Averaging", 2)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AveragingOptions(OptionGroup):
    """The options that select and group the rows of `margins` and `effects`."""

    at: Annotated[TextList, define_flag("Values to set: age=30,50 or age=quartiles or region.")] = (
        None
    )
    by: Annotated[TextList, define_flag("Columns or expressions that group the rows.")] = None
    where: Annotated[Text, define_flag("A condition on the rows: 'treated == 1'.")] = None
    others: Annotated[
        Text, define_flag("Other variables: observed (the default), means or balanced.")
    ] = None
    weights: Annotated[Text, define_flag("The weight column of --data.", "--data-weights")] = None
    unconditional: Annotated[
        Switch,
        define_flag(
            "Whether to include the rows' sampling variance.", negative="--no-unconditional"
        ),
    ] = None

    def to_arguments(self) -> KeywordArguments:
        return super().to_arguments() | ({"at": parse_assignments(self.at)} if self.at else {})


@define_group("Effects", 1)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EffectOptions(OptionGroup):
    """The options of `effects` alone."""

    variables: Annotated[TextList, define_flag("The columns to change; by default, all.")] = None
    change: Annotated[
        TextList,
        define_flag(
            "A step, sd, iqr, range, pairwise, or from,to. For one variable: age=10.",
            allow_leading_hyphen=True,
        ),
    ] = None
    compare: Annotated[
        Text, define_flag("The measure: difference (the default), ratio, odds_ratio, eyex...")
    ] = None
    average: Annotated[
        Switch, define_flag("Whether to average over the rows.", negative="--no-average")
    ] = None
    together: Annotated[Switch, define_flag("Change all the variables at once.")] = None

    def to_arguments(self) -> KeywordArguments:
        change = {"change": parse_value_or_assignments(self.change)} if self.change else {}
        return super().to_arguments() | change


@define_group("Contrasts and tests", 4)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ContrastOptions:
    """The methods to apply to the resulting estimates, in this order."""

    contrast: Annotated[Text, define_flag("Compare rows: pairwise, reference or sequential.")] = (
        None
    )
    test: Annotated[
        TextList, define_flag("A hypothesis about the rows, such as 'b1 = b2' or 'b1 > 0.5'.")
    ] = None
    rope: Annotated[
        Text,
        define_flag(
            "A posterior's region of practical equivalence: a margin, or low,high.",
            allow_leading_hyphen=True,
        ),
    ] = None
    adjust: Annotated[Text, define_flag("Adjust p-values: bonferroni, holm, bh or tukey.")] = None


@define_group("Output", 5)
@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class OutputOptions:
    """The format and destination of the results."""

    format: Annotated[
        Literal["table", "csv", "json", "markdown", "latex"] | None,
        define_flag("By default a table, or the format of the suffix of --output."),
    ] = None
    output: Annotated[Text, define_flag("A file, instead of standard output.", alias="-o")] = None

    def __post_init__(self) -> None:
        if self.format is not None and self.output is not None:
            validate_text_suffix(self.output, "a text suffix, or omit --format")
