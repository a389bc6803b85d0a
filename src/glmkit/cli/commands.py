"""The commands. Their docstrings are the help text."""

# The option groups are frozen, so one default instance can serve every call.
# ruff: noqa: B008

from collections.abc import Iterable
from typing import Annotated

from cyclopts import App, Parameter

import glmkit as gk
from glmkit.cli.fit_options import (
    AnyFit,
    FitOptions,
    ModelOptions,
    PosteriorCheckOptions,
    validate_posterior,
)
from glmkit.cli.imports import suspend_garbage_collection
from glmkit.cli.inputs import CommandInputs
from glmkit.cli.messages import rename_options
from glmkit.cli.options import (
    AveragingOptions,
    ContrastOptions,
    Count,
    EffectOptions,
    FileOptions,
    FormulaArgument,
    KeywordArguments,
    Level,
    OutputOptions,
    PredictionOptions,
    SourceArgument,
    Text,
    TextList,
    define_flag,
)
from glmkit.cli.output import (
    get_output_format,
    is_machine_readable,
    validate_output_paths,
    write_document,
    write_tables,
)
from glmkit.cli.values import parse_list, parse_region
from glmkit.datasets import example_path
from glmkit.errors import Option, RequestError
from glmkit.io.reader import open_table
from glmkit.report.document import Document
from glmkit.report.table import Table

app = App(
    name="glmkit",
    help="Fit, check and interpret generalized linear models.",
    version=gk.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=(), json_list=False, json_dict=False),
    result_action="return_none",
    suppress_keyboard_interrupt=False,
)


@app.command(name="fit", sort_key=1)
def run_fit(
    source: SourceArgument,
    formula: FormulaArgument = None,
    /,
    *,
    effects: Annotated[bool, define_flag("Add the average marginal effects.")] = False,
    anova: Annotated[bool, define_flag("Add a test of each term.")] = False,
    test: Annotated[
        TextList, define_flag("Add a test of the coefficients, such as 'x = z' or 'x > 0.5'.")
    ] = None,
    rope: Annotated[
        Text,
        define_flag(
            "Add a posterior's region of practical equivalence: a margin, low,high or auto.",
            allow_leading_hyphen=True,
        ),
    ] = None,
    diagnostics: Annotated[
        bool, define_flag("Add a posterior's quantiles, Monte Carlo errors and R-hats.")
    ] = False,
    variance_components: Annotated[
        bool, define_flag("Add a mixed model's standard deviations and correlations.")
    ] = False,
    random_effects: Annotated[bool, define_flag("Add the effects of each group.")] = False,
    icc: Annotated[bool, define_flag("Add the intraclass correlations.")] = False,
    statistics: Annotated[bool, define_flag("Add n, deviance, AIC... to CSV or JSON.")] = False,
    exponentiate: Annotated[bool, define_flag("Show odds, rate or geometric mean ratios.")] = False,
    standardize: Annotated[bool, define_flag("Show coefficients per standard deviation.")] = False,
    ci: Annotated[Text, define_flag("The intervals: wald (the default) or profile.")] = None,
    level: Level = 0.95,
    save: Annotated[Text, define_flag("Save the model to this file.")] = None,
    with_data: Annotated[bool, define_flag("Include the fitted rows in the saved model.")] = False,
    with_groups: Annotated[
        bool, define_flag("Include the groups and their effects in the saved model.")
    ] = False,
    report: Annotated[Text, define_flag("Write a report to this HTML file.")] = None,
    fit_options: FitOptions = FitOptions(),
    file_options: FileOptions = FileOptions(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Fit a model and print its summary."""
    inputs = CommandInputs(source, formula, fit_options, file_options)
    inputs.validate_outputs(output=output_options.output, save=save, report=report)
    if (with_data or with_groups) and save is None:
        option = Option("with_data" if with_data else "with_groups")
        raise RequestError(t"{option} applies to the saved model, so give --save too.")
    if inputs.new_data_path is not None and not effects:
        raise RequestError(f"'{formula}' is used only for average effects. Add --effects.")
    bounds = [] if rope is None or rope == "auto" else parse_region(rope)
    fit = inputs.fit_or_load()
    # Saved first, so that an error in a later option does not waste a long fit.
    if save is not None:
        fit.save(save, with_data=with_data, with_groups=with_groups)
    if ci is not None and not isinstance(fit, gk.Fit):
        raise RequestError("--ci does not apply to a Bayesian fit, which has credible intervals.")
    coefficients = fit.coefficients(
        exponentiate, standardize, "wald" if ci is None else ci, level=level
    )
    _validate_mixed_flags(
        fit, variance_components=variance_components, icc=icc, random_effects=random_effects
    )
    summary_tables: dict[str, Table] = {"coefficients": coefficients}
    if variance_components:
        method = "profile" if ci == "profile" else "wald"
        summary_tables["variance_components"] = fit.variance_components(method, level=level)
    extra_tables: dict[str, Table] = {"icc": fit.icc(level=level)} if icc else {}
    if random_effects:
        extra_tables["random_effects"] = fit.random_effects(level=level)
    if anova:
        extra_tables["anova"] = fit.anova()
    if test:
        extra_tables["test"] = fit.test(*test, level=level)
    if rope is not None:
        extra_tables["rope"] = validate_posterior(fit, "rope").rope(*bounds, level=level)
    if diagnostics:
        extra_tables["diagnostics"] = validate_posterior(fit, "diagnostics").diagnostics()
    if effects:
        extra_tables["effects"] = fit.effects(level=level, **inputs.open_new_data())
    if report is not None:
        fit.report(report)
    if is_machine_readable(output_options):
        extra_tables |= {"statistics": _build_statistics_table(fit)} if statistics else {}
        write_tables(output_options, summary_tables | extra_tables)
    else:
        if isinstance(fit, gk.Fit):
            summary = _build_summary(fit, summary_tables.values())
        else:
            summary = fit._summarize_with(coefficients)
        write_document(output_options, [summary, *extra_tables.values()])


def _validate_mixed_flags(fit: AnyFit, **is_requested: bool) -> None:
    """Raise an error if a single-level ``fit`` has a flag that needs a mixed model."""
    names = [name for name, value in is_requested.items() if value]
    if names and fit.model.mixed is None:
        raise RequestError(
            t"{Option(names[0])} needs a mixed model. Add a group-level term to the formula, as in "
            t"'y ~ x + (1 | g)'."
        )


def _build_statistics_table(fit: AnyFit) -> Table:
    """Build the table of ``--statistics``. A Bayesian fit has no deviance or likelihood."""
    if isinstance(fit, gk.Fit):
        values = {
            "n": fit.n,
            "df_residual": fit.df_residual,
            "deviance": fit.deviance,
            "null_deviance": fit.null_deviance,
            "dispersion": fit.dispersion,
            "loglik": fit.loglik,
            "aic": fit.aic,
            "bic": fit.bic,
        }
    else:
        values = {"n": fit.n, "dispersion": fit.dispersion}
    values |= fit.auxiliary
    return Table({"term": list(values), "estimate": list(values.values())})


def _build_summary(fit: gk.Fit, tables: Iterable[Table]) -> Document:
    """Build the fit's summary, with ``tables`` as its first tables."""
    summary = fit.summary()
    sections = list(summary.sections)
    indices = [index for index, section in enumerate(sections) if isinstance(section, Table)]
    for index, table in zip(indices, tables):
        sections[index] = table
    return Document(summary.title, sections)


@app.command(name="predict", sort_key=2)
def run_predict(
    source: SourceArgument,
    formula: FormulaArgument = None,
    /,
    *,
    interval: Annotated[
        str, define_flag("confidence, or prediction for a new outcome.")
    ] = "confidence",
    unseen: Annotated[str, define_flag("For a level not in the fit: error, or nan.")] = "error",
    carry: Annotated[TextList, define_flag("Input columns to copy to the output, or all.")] = None,
    prediction_options: PredictionOptions = PredictionOptions(),
    fit_options: FitOptions = FitOptions(),
    file_options: FileOptions = FileOptions(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Predict for each row of a file, in its order."""
    inputs = CommandInputs(
        source, formula, fit_options, file_options, data_path=prediction_options.data
    )
    inputs.validate_outputs(output=output_options.output)
    path = inputs.new_data_path or (None if inputs.is_saved_model else source)
    if carry and path is None:
        raise RequestError("--carry copies columns from a data file, so give --data too.")
    output_format, carried_columns = get_output_format(output_options), {}
    if path and carry:
        as_text = output_format not in ("json", "parquet")
        carried_columns = inputs.read_carried_columns(path, parse_list(carry), as_text=as_text)
    arguments = prediction_options.to_arguments()
    arguments |= {"data": path and inputs.open_table(path), "interval": interval, "unseen": unseen}
    if not carry and output_format == "parquet":
        # This writes block by block, so the rows need not fit in memory.
        inputs.fit_or_load().predict(to=output_options.output, **arguments)
        return
    table = inputs.fit_or_load().predict(**arguments)
    if carried_columns:
        columns = {
            _make_unique_name(name, table.columns, list(carried_columns)): values[table["row"] - 1]
            for name, values in carried_columns.items()
        }
        columns |= {name: table[name] for name in table.columns}
        table = Table(columns, title=table.title, notes=table.notes)
    write_tables(output_options, {"predictions": table})


def _make_unique_name(name: str, result_names: list[str], carried_names: list[str]) -> str:
    """Append "_input" to a carried column's ``name`` until no other column has that name."""
    unique_name = name
    while unique_name in result_names or (unique_name != name and unique_name in carried_names):
        unique_name += "_input"
    return unique_name


@app.command(name="effects", sort_key=3)
def run_effects(
    source: SourceArgument,
    formula: FormulaArgument = None,
    /,
    *,
    effect_options: EffectOptions = EffectOptions(),
    averaging_options: AveragingOptions = AveragingOptions(),
    prediction_options: PredictionOptions = PredictionOptions(),
    contrast_options: ContrastOptions = ContrastOptions(),
    fit_options: FitOptions = FitOptions(),
    file_options: FileOptions = FileOptions(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Marginal effects: how the prediction changes with each variable."""
    inputs = CommandInputs(
        source, formula, fit_options, file_options, data_path=prediction_options.data
    )
    inputs.validate_outputs(output=output_options.output)
    fit, arguments = _prepare_averaging(inputs, averaging_options, prediction_options)
    with rename_options(weights="data_weights"):
        estimates = fit.effects(**effect_options.to_arguments(), **arguments)
    write_tables(output_options, {"effects": _apply_contrasts(fit, estimates, contrast_options)})


@app.command(name="margins", sort_key=4)
def run_margins(
    source: SourceArgument,
    formula: FormulaArgument = None,
    /,
    *,
    averaging_options: AveragingOptions = AveragingOptions(),
    prediction_options: PredictionOptions = PredictionOptions(),
    contrast_options: ContrastOptions = ContrastOptions(),
    fit_options: FitOptions = FitOptions(),
    file_options: FileOptions = FileOptions(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Adjusted predictions: the average prediction with some variables set."""
    inputs = CommandInputs(
        source, formula, fit_options, file_options, data_path=prediction_options.data
    )
    inputs.validate_outputs(output=output_options.output)
    fit, arguments = _prepare_averaging(inputs, averaging_options, prediction_options)
    with rename_options(weights="data_weights"):
        estimates = fit.margins(**arguments)
    write_tables(output_options, {"margins": _apply_contrasts(fit, estimates, contrast_options)})


def _prepare_averaging(
    inputs: CommandInputs, averaging: AveragingOptions, prediction: PredictionOptions
) -> tuple[AnyFit, KeywordArguments]:
    """Return the fit, and the arguments that its ``margins`` and ``effects`` have in common."""
    arguments = averaging.to_arguments() | prediction.to_arguments() | inputs.open_new_data()
    expressions = [*arguments.get("by", ()), *([averaging.where] if averaging.where else [])]
    return inputs.fit_or_load(() if "data" in arguments else expressions), arguments


def _apply_contrasts(
    fit: AnyFit, estimates: gk.Estimates, options: ContrastOptions
) -> gk.Estimates:
    if options.contrast is not None:
        with rename_options(method="contrast"):
            estimates = estimates.contrast(options.contrast)
    if options.test:
        estimates = estimates.test(*options.test)
    if options.rope is not None:
        validate_posterior(fit, "rope")
        low, *high = parse_region(options.rope)
        estimates = estimates.rope(low, high[0] if high else None)
    return estimates if options.adjust is None else estimates.adjust(options.adjust)


@app.command(name="check", sort_key=5)
def run_check(
    source: SourceArgument,
    formula: FormulaArgument = None,
    /,
    *,
    goodness_of_fit: Annotated[bool, define_flag("Add tests of fit and R-squared.")] = False,
    vif: Annotated[bool, define_flag("Add the variance inflation factors.")] = False,
    data: Annotated[Text, define_flag("Add a validation on this file's rows.")] = None,
    folds: Annotated[Count, define_flag("Add a cross-validation with this many folds.")] = None,
    groups: Annotated[Text, define_flag("A column whose groups each stay in one fold.")] = None,
    level: Annotated[
        float, define_flag("The probability that a true model passes every check.")
    ] = 0.95,
    posterior_options: PosteriorCheckOptions = PosteriorCheckOptions(),
    fit_options: FitOptions = FitOptions(),
    file_options: FileOptions = FileOptions(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Test a model's assumptions, and recommend a remedy for each problem."""
    inputs = CommandInputs(source, formula, fit_options, file_options, data_path=data)
    inputs.validate_outputs(output=output_options.output)
    loo_arguments = posterior_options.build_loo_arguments()
    fit = inputs.fit_or_load([name for name in (groups, posterior_options.by) if name])
    new_data = inputs.open_new_data()
    tables: dict[str, Table] = {"check": fit.check(level)}
    if loo_arguments is not None:
        tables["loo"] = validate_posterior(fit, "loo").loo(**loo_arguments)
    if posterior_options.sensitivity:
        tables["sensitivity"] = validate_posterior(fit, "sensitivity").sensitivity()
    if goodness_of_fit:
        tables["goodness_of_fit"] = fit.goodness_of_fit()
    if vif:
        tables["vif"] = fit.vif()
    if new_data or folds is not None or groups is not None:
        tables["validate"] = fit.validate(
            **new_data, folds=folds, groups=groups, seed=fit_options.seed
        )
    write_tables(output_options, tables)


@app.command(name="explore", sort_key=6)
def run_explore(
    data: Annotated[str, define_flag("A data file.")],
    /,
    outcome: Annotated[Text, define_flag("The column to correlate the others with.")] = None,
    *,
    columns: Annotated[TextList, define_flag("The columns to describe; by default, all.")] = None,
    file_options: FileOptions = FileOptions(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Summarize a file's columns, and their correlations with an outcome."""
    validate_output_paths([data], file_options, output=output_options.output)
    table = open_table(data, **file_options.to_arguments())
    with suspend_garbage_collection():
        from glmkit.api.exploration import explore
    exploration = explore(table, outcome, columns and parse_list(columns))
    write_tables(output_options, {"explore": exploration})


@app.command(name="demo", sort_key=9)
def run_demo() -> None:
    """Run a short analysis of the 1996 American election."""
    formula = "vote ~ ideology + age + education + income"
    print("Who voted for Dole in 1996? 944 voters from the American National Election Study.\n")
    print(f'$ glmkit fit election.csv "{formula}" --family binomial --effects\n')
    fit_options = FitOptions(model=ModelOptions(family="binomial"))
    run_fit(str(example_path("election")), formula, effects=True, fit_options=fit_options)
