"""The summary of a fit: its specification, row counts, warnings and statistics."""

import math
from collections.abc import Sequence

import numpy as np

from glmkit.bayes.convergence import compute_sorted_quantile
from glmkit.checks.residuals import compute_deviance_residuals, evaluate_rows
from glmkit.config import get_execution_options
from glmkit.errors import Message, format_degrees_of_freedom, format_list
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.null_model import fit_baseline_model, fit_null_model
from glmkit.fitting.statistics import (
    compute_deviance,
    compute_information_criterion,
    compute_log_likelihood,
)
from glmkit.inference.coefficients import build_auxiliary_estimates
from glmkit.inference.labeled_estimates import LabeledEstimates
from glmkit.inference.uncertainty import NonEstimabilityReasons, Uncertainty
from glmkit.inference.variance_components import build_variance_components
from glmkit.inference.wald import BOUND_COLUMNS, compute_chi_squared_or_f_test, format_df
from glmkit.model.arguments import ArgumentColumn
from glmkit.model.model_data import RowCounts
from glmkit.report.document import Document, KeyValueList
from glmkit.report.number_formats import format_number, format_p_value
from glmkit.report.table import Table


def format_fit_warnings(reasons: NonEstimabilityReasons) -> list[str]:
    """Return the warning message for each reason that an estimate or its error is missing."""
    templates = []
    if reasons.unidentified:
        templates.append(
            t"Some coefficients are aliased, and are NaN: {reasons.unidentified}. The others are "
            t"those of the fit without them; drop terms or merge levels to remove the aliasing."
        )
    if reasons.infinite_estimates:
        templates.append(
            t"The likelihood has no finite maximum: {reasons.infinite_estimates}. The other "
            t"estimates are those of the limiting fit."
        )
    if reasons.no_standard_errors:
        templates.append(t"There are no standard errors: {reasons.no_standard_errors}.")
    if reasons.unreplicated:
        templates.append(t"Some standard errors are NaN: {reasons.unreplicated}.")
    return [Message(template) for template in templates]


def describe_model(model: FittedModel, extra_items: Sequence[tuple[str, str]] = ()) -> KeyValueList:
    """List the formula, family, rows, weights and offsets of ``model``, then ``extra_items``."""
    specification, family = model.specification, model.family
    items = [
        ("Formula", specification.formula),
        ("Family", f"{family.name}, {family.link.name} link"),
    ]
    items += [*family.format_summary_items(), ("Rows", _format_row_counts(model.row_counts))]
    # A survey's design describes its own subpopulation.
    if specification.subset is not None and specification.weight_columns.sampling is None:
        input_count, excluded_count = model.row_counts.input_count, model.row_counts.excluded_count
        text = format_subset([specification.subset], input_count - excluded_count, input_count)
        items.append(("Subset", text))
    if level_counts := count_group_levels(model):
        texts = (f"{label} ({count:,} levels)" for label, count in level_counts.items())
        items.append(("Groups", ", ".join(texts)))
    for role, name in specification.weight_columns.to_dict().items():
        label = "Sampling weights" if role == "sampling" else role.capitalize()
        items.append((label, _format_column_source(name)))
    for name, part in zip(family.part_names, specification.parts, strict=True):
        if part.offsets:
            label = f"Offset ({name})" if len(family.part_names) > 1 else "Offset"
            items.append((label, " + ".join(offset.label for offset in part.offsets)))
    if (method := describe_method(model)) is not None:
        items.append(("Method", method))
    return KeyValueList([*items, *extra_items])


def name_model_class(model: FittedModel) -> str:
    """Return the standard name of the class of ``model``, in lower case."""
    if model.mixed is None:
        return "generalized linear model"
    return f"{'' if model.family.is_linear_normal else 'generalized '}linear mixed model"


def count_group_levels(model: FittedModel) -> dict[str, int]:
    """Return the level count of each grouping factor, by its label."""
    structure = model.specification.random_structure
    factors = () if structure is None else structure.factors
    return {factor.grouping.label: factor.grouping.level_count for factor in factors}


def describe_method(model: FittedModel) -> str | None:
    """Name the estimator, with a mixed model's integration method. None for the usual one."""
    if model.mixed is None or model.estimator.is_bayesian:
        return model.estimator.description
    if model.is_restricted:
        return "restricted maximum likelihood (REML)"
    if model.family.is_linear_normal:
        return "maximum likelihood (ML)"
    if model.mixed.node_count == 1:
        return "ML with the Laplace approximation"
    structure = model.specification.random_structure
    assert structure is not None
    suffix = " for each effect" if len(structure.factors[0].effects) > 1 else ""
    return f"ML with adaptive quadrature, {model.mixed.node_count} nodes{suffix}"


def format_subset(conditions: Sequence[str], selected_count: int, row_count: int) -> str:
    """Describe the rows that meet all ``conditions``."""
    text = " and ".join(map(_format_column_source, conditions))
    return f"{text} ({selected_count:,} of {row_count:,} rows)"


def _format_column_source(name: str) -> str:
    return "an array" if isinstance(name, ArgumentColumn) else name


def _describe_survey_design(uncertainty: Uncertainty) -> list[tuple[str, str]]:
    items = [
        ("Design", uncertainty.design_description),
        ("Subpopulation", uncertainty.subpopulation),
    ]
    return [(label, text) for label, text in items if text is not None]


def _format_row_counts(counts: RowCounts) -> str:
    text = f"{counts.used_count:,} used"
    if counts.observation_count != counts.used_count:
        text += f", representing {counts.observation_count:,.0f}"
    if counts.incomplete_count:
        missing_by_column = format_list(
            (f"{name} {count:,}" for name, count in counts.missing_counts.items()), 5
        )
        text += f"; {counts.incomplete_count:,} dropped for missing values ({missing_by_column})"
    if counts.zero_weight_count:
        text += f"; {counts.zero_weight_count:,} dropped for zero weight"
    return text


def list_accuracy_notes(model: FittedModel) -> list[str]:
    """Return the warning of a mixed model whose integration is inaccurate, or an empty list."""
    message = None if model.mixed is None else model.mixed.describe_inaccuracy()
    return [] if message is None else [message]


def summarize_fit(
    model: FittedModel,
    uncertainty: Uncertainty,
    coefficients: Table,
    statistics: list[tuple[str, str]],
    notes: Sequence[str],
) -> Document:
    """Assemble the summary document of a fit by likelihood."""
    sections: list[str | Table | KeyValueList] = [
        describe_model(model, _describe_survey_design(uncertainty)),
        coefficients,
    ]
    if model.mixed is not None:
        sections.append(_tabulate_parameters(build_variance_components(model, uncertainty)))
        notes = [*list_accuracy_notes(model), *notes]
    if (auxiliary := build_auxiliary_estimates(model.specification, uncertainty)) is not None:
        sections.append(_tabulate_parameters(auxiliary))
    title = name_model_class(model).capitalize()
    return Document(title, [*sections, KeyValueList(statistics), *notes])


def _tabulate_parameters(estimates: LabeledEstimates) -> Table:
    """Tabulate parameters that have no meaningful null value, and therefore no tests."""
    columns = estimates.summarize(0.95).columns
    names = ("estimate", "std_error", *BOUND_COLUMNS)
    printed_columns = {name: columns[name] for name in names}
    return Table(estimates.labels | printed_columns, title=estimates.title, notes=estimates.notes)


def format_fit_statistics(model: FittedModel, uncertainty: Uncertainty) -> list[tuple[str, str]]:
    """Return (label, text) pairs: deviances, the overall test, dispersion and likelihood.

    A mixed model has only the likelihood, which requires no pass over its rows.
    """
    if model.mixed is not None:
        return _format_likelihood(model)
    return [
        *_format_deviances(model, uncertainty),
        *_format_likelihood(model),
        *_format_residuals(model),
        ("Iterations", str(model.solution.iteration_count)),
    ]


def _format_statistic(value: float) -> str:
    return f"{value:,.2f}" if 100 <= abs(value) < 1e12 else format_number(value, 5)


def _format_deviances(model: FittedModel, uncertainty: Uncertainty) -> list[tuple[str, str]]:
    def format_with_df(value: float, df: float) -> str:
        return f"{_format_statistic(value)} on {format_degrees_of_freedom(f'{df:,.0f}')}"

    family, null, baseline = model.family, fit_null_model(model), fit_baseline_model(model)
    deviance = compute_deviance(model)
    items = [("Deviance", format_with_df(deviance, model.df_residual))]
    if np.isfinite(null.deviance):
        suffix = "" if null.has_intercept else " (with no intercept)"
        items.append(("Null deviance", format_with_df(null.deviance, null.df_residual) + suffix))
    baseline_name = (
        "the intercept-only model" if baseline.has_intercept else "the model with no terms"
    )
    if baseline.deviance > 0 and baseline.df_residual > model.df_residual:
        unexplained_fraction = deviance / baseline.deviance
        text = f"{1 - unexplained_fraction:.2%}, against {baseline_name}"
        items.append(("Deviance explained", text))
        if family.is_linear_normal and model.df_residual > 0:
            adjusted = 1 - unexplained_fraction * baseline.df_residual / model.df_residual
            items.append(("R-squared", f"{1 - unexplained_fraction:.4f}, adjusted {adjusted:.4f}"))
        items.append(("Overall test", _format_overall_test(model, uncertainty)))
    source = " (Pearson's estimate)" if family.has_pearson_dispersion else " (fixed)"
    return [*items, ("Dispersion", format_number(model.dispersion, 5) + source)]


def _format_likelihood(model: FittedModel) -> list[tuple[str, str]]:
    if model.specification.weight_columns.sampling is not None:
        return [("AIC, BIC", "none: rows with sampling weights have no likelihood")]
    if np.isnan(compute_log_likelihood(model)):
        return [("AIC, BIC", "none: this fit has no likelihood")]
    if model.estimator.is_penalized:
        return [("AIC, BIC", "none: these estimates do not maximize the likelihood")]
    (name, value), *criteria = compute_likelihood_statistics(model).items()
    text = ", ".join(_format_statistic(criterion) for _, criterion in criteria)
    if model.is_restricted:
        text += " (comparable only with the same fixed terms)"
    return [(name, _format_statistic(value)), (f"{criteria[0][0]}, BIC", text)]


def compute_likelihood_statistics(model: FittedModel) -> dict[str, float]:
    """Compute the log-likelihood, AIC and BIC, by their labels, which mark those of REML."""
    prefix = "REML " if model.is_restricted else ""
    bic_penalty = math.log(model.row_counts.observation_count)
    return {
        f"{prefix}log-likelihood" if prefix else "Log-likelihood": compute_log_likelihood(model),
        f"{prefix}AIC": compute_information_criterion(model, 2.0),
        f"{prefix}BIC": compute_information_criterion(model, bic_penalty),
    }


def _format_residuals(model: FittedModel) -> list[tuple[str, str]]:
    max_rows = get_execution_options().max_gathered_rows
    if not model.rows.is_available or model.rows.external_row_count > max_rows:
        return []
    sorted_residuals = np.sort(evaluate_rows(model, compute_deviance_residuals))[None]
    quartiles = np.concatenate(
        [compute_sorted_quantile(sorted_residuals, quarter / 4) for quarter in range(5)]
    )
    names = ("min", "q1", "median", "q3", "max")
    texts = (
        f"{name} {format_number(value)}"
        for name, value in zip(names, quartiles.tolist(), strict=True)
    )
    return [("Deviance residuals", ", ".join(texts))]


def _format_overall_test(model: FittedModel, uncertainty: Uncertainty) -> str:
    """Describe the test of all terms against the baseline model, or why there is none."""
    if uncertainty.is_model_based and not model.estimator.is_penalized:
        return _format_deviance_test(model)
    if not model.rows.is_available and (
        model.estimator.is_penalized or not fit_null_model(model).has_intercept
    ):
        return "none: it requires the rows, which this fit does not store"
    from glmkit.inference.hypothesis_tests.anova import compute_overall_test
    from glmkit.inference.hypothesis_tests.constraints import ConstraintTester

    tester = ConstraintTester.from_fit(model, uncertainty)
    rank, denominator_df, statistic, p_value = compute_overall_test(tester)
    if np.isnan(statistic):
        return f"none: {tester.explain_missing_statistic()}"
    return _format_test(tester.statistic_name, statistic, rank, denominator_df, p_value)


def _format_test(
    name: str, statistic: float, rank: float, denominator_df: float, p_value: float
) -> str:
    df = [f"{rank:,.0f}", *([format_df(denominator_df)] if np.isfinite(denominator_df) else [])]
    return (
        f"{name} {format_number(statistic, 6)} on {format_degrees_of_freedom(*df)}, "
        f"p {format_p_value(p_value)}"
    )


def _format_deviance_test(model: FittedModel) -> str:
    baseline = fit_baseline_model(model)
    rank = baseline.df_residual - model.df_residual
    if model.family.has_pearson_dispersion:
        name, denominator_df = "F", model.df_residual
        reduction = float(np.divide(baseline.deviance - compute_deviance(model), model.dispersion))
    else:
        name, denominator_df = "likelihood ratio", np.inf
        reduction = max(2 * (compute_log_likelihood(model) - baseline.log_likelihood), 0.0)
    statistic, p_value = compute_chi_squared_or_f_test(reduction, rank, denominator_df)
    return _format_test(name, statistic, rank, denominator_df, p_value)
