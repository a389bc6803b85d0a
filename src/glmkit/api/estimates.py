"""The result type of coefficients, predictions, effects and tests, and plots of such results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from glmkit.api.arguments import to_name_list
from glmkit.array_types import AnyArray, Array, Mask
from glmkit.errors import RequestError, format_list, validate_flag, warn
from glmkit.execution.threads import limit_blas_threads
from glmkit.families.links import IDENTITY
from glmkit.formula.date_values import format_days
from glmkit.inference import contrasts
from glmkit.inference.hypothesis_tests import hypotheses, multiplicity
from glmkit.inference.joint_estimates import EstimateSummary
from glmkit.inference.labeled_estimates import (
    DeferredText,
    LabeledEstimates,
    build_label_column,
    format_label,
)
from glmkit.inference.wald import IntervalScale, validate_confidence_level
from glmkit.io.provenance import Provenance, record_provenance
from glmkit.report.layout import FormattedColumn, FormattedTable
from glmkit.report.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The columns that are printed as dates if the quantity is a date.
_LOCATION_COLUMNS = ("estimate", "conf_low", "conf_high")
_TEST_COLUMNS = ("statistic", "p_value", "prob_direction")
_MAX_NAMED_ROWS = 4
_DF_DECIMALS = 2


class Estimates(Table):
    """A table of estimates with their joint uncertainty, from which others can be derived.

    Its columns are labels, then ``estimate``, ``std_error``, ``statistic``, ``p_value``,
    ``conf_low`` and ``conf_high``. Where degrees of freedom differ by row, ``df`` has them.

    Examples
    --------
    >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
    >>> effects = fit.effects()
    >>> effects["term"].tolist()
    ['age', 'ideology']
    >>> effects.vcov.shape
    (2, 2)
    """

    def __init__(self, quantities: LabeledEstimates, level: float = 0.95) -> None:
        self.quantities, self.level = quantities, validate_confidence_level(level)
        with limit_blas_threads():
            summary = quantities.summarize(self.level)
        self._is_prior_only = summary.is_prior_only
        messages = _explain_missing_values(quantities, summary)
        if quantities.undefined_reason is not None:
            for message in messages:
                warn(message)
        interval_note = quantities.override_note or _describe_intervals(
            quantities, summary, self.level
        )
        interval_note += _describe_hypotheses(quantities.scale, summary)
        if summary.has_df_bounds:
            interval_note += " For so many rows and clusters, df is a lower bound."
        # For a table that prints these estimates without their intervals.
        self._notes_without_intervals = (*quantities.notes, quantities.uncertainty_note, *messages)
        super().__init__(
            quantities.labels | summary.columns,
            title=quantities.title,
            notes=[*quantities.notes, f"{quantities.uncertainty_note} {interval_note}", *messages],
        )

    def _format_table(self, is_abridged: bool) -> FormattedTable:
        table = super()._format_table(is_abridged)
        # Uninformative tests remain available as columns, but are not printed.
        if self.quantities.scale.is_date:
            # The null value of zero is 1970-01-01, which is not a meaningful hypothesis.
            hidden_names = list(_TEST_COLUMNS)
            table = replace(table, notes=(*table.notes, "Standard errors are in days."))
        elif "prob_direction" in self or np.isnan(self.quantities.scale.null).all():
            hidden_names = [
                name for name in _TEST_COLUMNS if name in self and np.isnan(self[name]).all()
            ]
            if self.quantities.scale.is_one_sided or self.quantities.scale.region:
                hidden_names.append("prob_direction")
        else:
            return table
        return replace(
            table, columns=[column for column in table.columns if column.name not in hidden_names]
        )

    def _format_rows(self, name: str, rows: AnyArray | slice) -> FormattedColumn:
        if name == "df":
            # Further digits would only show the rounding error of equal values.
            return Table({name: self[name][rows].round(_DF_DECIMALS)})._format_rows(
                name, slice(None)
            )
        if not self.quantities.scale.is_date or name not in _LOCATION_COLUMNS:
            return super()._format_rows(name, rows)
        days = np.column_stack([self[column][rows] for column in _LOCATION_COLUMNS])
        return FormattedColumn(
            name,
            [format_days(row)[_LOCATION_COLUMNS.index(name)] for row in days],
            is_numeric=True,
        )

    @cached_property
    def vcov(self) -> Array:
        """The joint covariance of the estimates."""
        with limit_blas_threads():
            return self.quantities.to_natural_scale().compute_covariance()

    @cached_property
    def draws(self) -> Array:
        """The draws of a Bayesian or bootstrapped fit's estimates: (chains, draws, rows)."""
        with limit_blas_threads():
            return self.quantities.to_natural_scale().to_draws()

    def _derive_estimates(
        self, quantities: LabeledEstimates, adjust: str | None, level: float | None
    ) -> Estimates:
        level = self.level if level is None else validate_confidence_level(level)
        with limit_blas_threads():
            adjusted = multiplicity.adjust_for_multiplicity(quantities, adjust, level)
        return Estimates(adjusted, level)

    def contrast(
        self,
        method: str | ArrayLike | dict[str, ArrayLike] = "pairwise",
        *,
        within: str | Sequence[str] | None = None,
        reference: Any = None,
        compare: str = "difference",
        adjust: str | None = None,
        level: float | None = None,
    ) -> Estimates:
        """Compare the rows with each other.

        Parameters
        ----------
        method
            "pairwise", "reference" or "sequential"; or a matrix with a row of weights for each
            contrast; or a dict of such rows by name.
        within
            Labels that the two rows of a pair must share. The same term, contrast and outcome are
            always shared, provided that another label distinguishes the rows.
        reference
            The label of the row to compare with, if not the first.
        compare
            "difference", "ratio" or "odds_ratio".
        adjust
            An adjustment for multiple comparisons, as for `adjust`.

        Examples
        --------
        Does ideology matter more to the old than to the young?

        >>> fit = gk.glm("vote ~ age * ideology", gk.example("election"), "binomial")
        >>> fit.effects("ideology", at={"age": [30, 70]}).contrast()["contrast"].tolist()
        ['70 - 30']
        """
        with limit_blas_threads():
            if isinstance(method, str):
                shared_labels = to_name_list("within", within)
                result = contrasts.compute_paired_contrasts(
                    self.quantities, method, shared_labels, reference, compare
                )
            elif within is not None or reference is not None or compare != "difference":
                raise RequestError(
                    "Weights define the contrast, so omit within=, reference= and compare=."
                )
            else:
                result = contrasts.compute_weighted_contrasts(self.quantities, method)
        return self._derive_estimates(result, adjust, level)

    def test(
        self,
        *statements: str | ArrayLike,
        null: ArrayLike | None = None,
        adjust: str | None = None,
        level: float | None = None,
    ) -> Estimates:
        """Test hypotheses about the rows, which are named by their labels or b1, b2, ...

        Each is an equation or an inequality in the formula language, linear or not, or a matrix
        with a row of weights for each hypothesis. With none, each row is tested against ``null``.

        An inequality such as ``"b1 > b2"`` has a one-sided ``p_value``, which is small if the data
        support it. For a posterior it has its ``probability``, and the odds of that as
        ``evidence_ratio``.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> fit.effects().test("ideology = 100 * age")["term"].tolist()
        ['ideology = 100 * age']
        >>> bool(fit.effects().test("ideology > 0.1")["p_value"][0] < 0.5)
        True
        """
        with limit_blas_threads():
            result = hypotheses.evaluate_hypotheses(self.quantities, statements, null)
        return self._derive_estimates(result, adjust, level)

    def adjust(self, method: str, level: float | None = None) -> Estimates:
        """Adjust for multiple comparisons, over all rows of the table.

        "bonferroni" and "tukey" (single-step, from the estimates' own correlations) adjust the
        intervals too. "holm" and "bh" (Benjamini-Hochberg) adjust only the p-values.
        """
        return self._derive_estimates(self.quantities, method, level)

    def joint(self) -> Table:
        """Test all rows' hypotheses jointly, by a Wald chi-squared or F test."""
        with limit_blas_threads():
            columns, note = hypotheses.compute_joint_test(self.quantities)
        return Table(columns, title="Joint Wald test", notes=[note])

    def equivalence(
        self, low: float, high: float | None = None, level: float | None = None
    ) -> Estimates:
        """Test that each estimate lies between two bounds, by two one-sided tests.

        A single bound is a symmetric margin. A small ``p_value`` shows equivalence. The
        intervals are the matching ones: 90% for the default level of 0.95.
        """
        level = self.level if level is None else validate_confidence_level(level)
        with limit_blas_threads():
            return Estimates(
                hypotheses.compute_equivalence_test(self.quantities, low, high, level), level
            )

    def rope(self, low: float, high: float | None = None, level: float | None = None) -> Estimates:
        """Compute the posterior probability of a region of practical equivalence (ROPE).

        The bounds are in the units of ``estimate``. A single one is a margin around 0, or for
        ratios a factor around 1: 1.25 means 0.8 to 1.25. The result has the further columns
        ``prob_below``, ``prob_inside`` and ``prob_above``, which are fractions of all the draws.

        Examples
        --------
        >>> post = gk.bayes_glm("vote ~ age + ideology", gk.example("election"), "binomial", seed=1)
        >>> post.effects().rope(0.01)["prob_inside"].round(2)
        array([1., 0.])
        """
        if "prob_direction" not in self:
            raise RequestError(
                "rope() needs a posterior, from gk.bayes_glm. For these estimates, use "
                "equivalence() with the same bounds."
            )
        scale = self.quantities.scale
        scale = replace(scale, region=hypotheses.resolve_region(scale, low, high))
        return self._derive_estimates(replace(self.quantities, scale=scale), None, level)

    def plot(self, *others: Estimates, **options: Any) -> "Figure":
        """Plot these estimates with any ``others``. The options are those of `glmkit.plot`.

        Examples
        --------
        >>> fit = gk.glm("vote ~ age + ideology", gk.example("election"), "binomial")
        >>> fit.coefficients(exponentiate=True).plot().axes[0].get_xscale()
        'log'
        """
        return plot(self, *others, **options)

    def take(self, rows: ArrayLike) -> Estimates:
        """Select rows by index or by a boolean mask, with their joint uncertainty."""
        with limit_blas_threads():
            return Estimates(
                self.quantities.take(contrasts.to_row_indices(rows, len(self))), self.level
            )


def _describe_intervals(estimates: LabeledEstimates, summary: EstimateSummary, level: float) -> str:
    link, text = estimates.scale.link, f"{100 * level:g}% {summary.interval_name or 'intervals'}"
    if summary.interval_name or link == IDENTITY:
        return f"{text}."
    text += f", built on the {link.name} scale."
    if estimates.scale.is_ratio and (summary.columns["estimate"] < 0).any():
        text += " A negative ratio has no logarithm, and its interval is symmetric."
    return text


def _describe_hypotheses(scale: IntervalScale, summary: EstimateSummary) -> str:
    """Return the sentences on one-sided hypotheses and on a region, each after a space."""
    text = ""
    if scale.is_one_sided and summary.is_posterior:
        text = " An inequality has its posterior probability, and the evidence ratio is its odds."
        if np.isinf(summary.columns["evidence_ratio"]).any():
            text += " An infinite ratio means that the inequality holds in every draw."
    elif scale.is_one_sided:
        text = (
            " The p-value of an inequality is one-sided, and a small one supports it. The "
            "intervals are two-sided."
        )
    if scale.region is not None:
        low, high = scale.region
        text += f" The region of practical equivalence is {low:.4g} to {high:.4g}."
    return text


def _explain_missing_values(estimates: LabeledEstimates, summary: EstimateSummary) -> list[str]:
    """Return messages on the rows without an estimate, a standard error or an interval."""
    values, errors = summary.columns["estimate"], summary.columns["std_error"]
    reasons, lacks_interval = estimates.reasons, np.isnan(summary.columns["conf_low"])
    if np.isfinite(values.sum() + errors.sum()) and not (
        reasons.no_standard_errors or lacks_interval.any()
    ):
        return []
    robust_reason = "; or ".join(filter(None, (reasons.unreplicated, reasons.negative_variance)))
    # Each row gets the first reason that applies to it.
    cases: list[tuple[Mask | None, str, str | DeferredText | None]] = [
        (summary.is_unidentified, "estimate", reasons.unidentified),
        (summary.is_at_limit, "finite estimate with a standard error", reasons.infinite_estimates),
        (~np.isfinite(values), "estimate", estimates.undefined_reason),
        (~(errors > 0), "standard error", reasons.no_standard_errors),
        (np.isnan(errors), "standard error", robust_reason),
        (lacks_interval, "interval", estimates.undefined_reason),
    ]
    is_explained = estimates.is_incomplete
    if is_explained is None:
        is_explained = np.zeros(len(values), bool)
    messages = []
    for mask, quantity, reason in cases:
        if mask is None or not reason or not len(rows := np.flatnonzero(mask & ~is_explained)):
            continue
        names = estimates.format_row_names(rows[:_MAX_NAMED_ROWS])
        listed = format_list(f"({name})" if ", " in name else name for name in names)
        if len(rows) > _MAX_NAMED_ROWS:
            listed += f" and {len(rows) - _MAX_NAMED_ROWS:,} more"
        messages.append(f"No {quantity} exists for {listed}: {reason}.")
        is_explained = is_explained | mask
    return messages


@runtime_checkable
class SupportsCoefficients(Protocol):
    """A fit, which stands for its coefficients where estimates are accepted."""

    _provenance: Provenance

    def coefficients(self, exponentiate: bool = False, *, level: float = 0.95) -> Estimates: ...


type Result = SupportsCoefficients | Estimates


def name_results(
    function_name: str,
    arguments: Sequence[Any],
    names: Sequence[str] | None,
    accepts_estimates: bool = True,
) -> dict[str, Result]:
    """Return the fits or estimates in ``arguments`` by name, and record their provenance.

    ``arguments`` has the results themselves, or one list or dict of them.
    """
    results = arguments
    if len(arguments) == 1 and isinstance(mapping := arguments[0], Mapping):
        names, results = list(mapping) if names is None else names, list(mapping.values())
    elif len(arguments) == 1 and isinstance(arguments[0], list | tuple):
        results = arguments[0]
    types = (Estimates, SupportsCoefficients) if accepts_estimates else SupportsCoefficients
    invalid_types = [type(result).__name__ for result in results if not isinstance(result, types)]
    if invalid_types or not results:
        expected = "fits or estimates" if accepts_estimates else "fits"
        actual = f"a {invalid_types[0]}" if invalid_types else "none"
        raise RequestError(
            f"{function_name}() takes {expected}, such as gk.glm returns, but was given {actual}."
        )
    if names is None:
        names = [f"({number})" for number in range(1, len(results) + 1)]
    labels = [str(name) for name in names] if np.ndim(names) == 1 else []
    if not len(set(labels)) == len(labels) == len(results):
        raise RequestError(f"names= needs a list of {len(results)} different names, one for each.")
    named_results: dict[str, Result] = dict(zip(labels, results, strict=True))
    for result in named_results.values():
        record_provenance(result._provenance)
    return named_results


def collect_estimates(
    results: Mapping[str, Result], exponentiate: bool, level: float = 0.95
) -> dict[str, Estimates]:
    """Return each result's estimates, labeled so that equal labels mean the same quantity.

    The zero parts of a hurdle and a zero-inflated model have opposite signs, and the coefficients
    of a multinomial outcome depend on the reference. Such labels get their definitions appended.
    """
    validate_flag("exponentiate", exponentiate)
    tables = {
        name: _to_estimates(name, result, exponentiate, level) for name, result in results.items()
    }
    definitions: dict[str, set[str]] = {}
    for table in tables.values():
        for predictor in table.quantities.predictors:
            if predictor.definition is not None:
                definitions.setdefault(predictor.label_column, set()).add(predictor.definition)
    ambiguous_columns = {column for column, texts in definitions.items() if len(texts) > 1}
    return {name: _append_definitions(table, ambiguous_columns) for name, table in tables.items()}


def _to_estimates(name: str, result: Result, exponentiate: bool, level: float) -> Estimates:
    if not isinstance(result, Estimates):
        return result.coefficients(exponentiate, level=level)
    if exponentiate and not result.quantities.scale.is_ratio:
        raise RequestError(
            f"exponentiate=True applies to fits, and '{name}' is a table of estimates.\nGive "
            'coefficients(exponentiate=True) or effects(compare="ratio") instead.'
        )
    return result


def _append_definitions(table: Estimates, columns: set[str]) -> Estimates:
    estimates = table.quantities
    predictors = [p for p in estimates.predictors if p.definition and p.label_column in columns]
    if not predictors:
        return table
    labels, part_units = dict(estimates.labels), dict(estimates.part_units)
    for predictor in predictors:
        column = predictor.label_column
        label = f"{format_label(predictor.label)} ({predictor.definition})"
        values = [label if value == predictor.label else value for value in labels[column]]
        labels[column] = build_label_column(values)
        if predictor.label in part_units:
            part_units[label] = part_units.pop(predictor.label)
    return Estimates(replace(estimates, labels=labels, part_units=part_units), table.level)


def plot(
    *results: Any,
    names: Sequence[str] | None = None,
    x: str | None = None,
    by: str | Sequence[str] | None = None,
    panel: str | Sequence[str] | None = None,
    intercept: bool = False,
    exponentiate: bool = False,
    ax: Any = None,
) -> "Figure":
    """Plot one or several tables of estimates, and return the matplotlib figure.

    Coefficients, effects and contrasts make a forest plot, with a log axis for ratios. Predictions
    are points with intervals over categories, and curves with bands over numbers.

    Parameters
    ----------
    results
        Estimates, or fits for their coefficients; or one list of them, or one dict by name.
    names
        Their names in the legend.
    x, by, panel
        The label columns to map to the axis, to colors and to panels, instead of the defaults.
        The label that holds ``names`` is "model".
    intercept
        Whether to draw intercepts and thresholds.
    exponentiate
        Draw a fit's coefficients as ratios. Estimates are not transformed.
    ax
        The axes to draw on, or a list with one for each panel.

    Examples
    --------
    >>> data = gk.example("election")
    >>> crude = gk.glm("vote ~ age", data, "binomial")
    >>> adjusted = gk.glm("vote ~ age + ideology", data, "binomial")
    >>> figure = gk.plot({"crude": crude, "adjusted": adjusted}, exponentiate=True)
    >>> figure.axes[0].get_xlabel()
    'Odds ratio (log scale)'
    """
    from glmkit.plots.context import PlotContext
    from glmkit.plots.estimates import plot_estimates

    tables = collect_estimates(name_results("plot", results, names), exponentiate)
    by_names, panel_names = to_name_list("by", by), to_name_list("panel", panel)
    with PlotContext(ax) as context:
        return plot_estimates(context, tables, x, by_names, panel_names, intercept)
