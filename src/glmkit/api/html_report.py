"""The content of a fit's HTML report."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from glmkit import __version__
from glmkit.api.estimates import Estimates
from glmkit.api.plot_kinds import plot_fit
from glmkit.array_types import Array
from glmkit.bayes.convergence import MAX_RHAT, MIN_ESS
from glmkit.data.columns import format_level
from glmkit.effects.changes import ChangeResolver
from glmkit.effects.grid import ValueResolver, list_predictor_columns
from glmkit.effects.population import Population
from glmkit.errors import GlmError, GlmWarning, RequestError, format_list
from glmkit.execution.threads import limit_blas_threads
from glmkit.families.records import ODDS_RATIO, multiply_weights
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.coefficients import has_ratio_link
from glmkit.inference.posterior import Posterior
from glmkit.inference.variance_components import build_variance_components, list_variance_components
from glmkit.io.output import write_atomically
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights
from glmkit.plots.checks import build_check_panels
from glmkit.plots.context import PlotContext
from glmkit.plots.estimates import plot_estimates
from glmkit.plots.predictions import MAX_VARIABLES
from glmkit.plots.random_effects import list_varying_effects
from glmkit.report.document import Document, KeyValueList
from glmkit.report.number_formats import format_number
from glmkit.report.page import EmbeddedFigure, PageSection, render_page
from glmkit.report.posterior_summary import PRIOR_ONLY_NOTE
from glmkit.report.sentences import describe_effect, describe_variance_component
from glmkit.report.suffixes import validate_text_suffix
from glmkit.report.summary import format_fit_warnings, list_accuracy_notes, name_model_class
from glmkit.report.table import Table

if TYPE_CHECKING:
    from glmkit.api.base import FitBase
    from glmkit.api.bayes_fit import BayesFit
# The report does not interpret the individual levels of a factor that has more than this.
_MAX_LISTED_LEVELS = 20
_MAX_FOREST_ROWS = 60
# With a categorical outcome, each effect has a row for every category.
_MAX_CATEGORICAL_FOREST_ROWS = 12
_MAX_COLORED_LEVELS = 7
_GROUP_SENTENCES = {
    "marginal": "The predictions are averaged over the distribution of the random effects, so they "
    "describe the population of groups and not any one group.",
    "zero": "The predictions are for a group whose random effects are 0, because under this link "
    "they have no mean over the population of groups.",
}
_INTERVAL_COLUMNS = ("estimate", "conf_low", "conf_high")


def write_report(fit: FitBase, path: str | os.PathLike[str], title: str | None) -> None:
    """Implement `FitBase.report`."""
    validate_text_suffix(path, ".html")
    with write_atomically(path) as file, warnings.catch_warnings(), limit_blas_threads():
        # The page includes the fit's warnings, and the browser supplies any missing glyphs.
        warnings.simplefilter("ignore", GlmWarning)
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        file.write(_ReportBuilder(fit).render_page(title).encode())


@dataclass(frozen=True, eq=False)
class _ReportBuilder:
    """The builder of a report. Each ``add_`` method fills one section."""

    fit: FitBase

    @property
    def model(self) -> FittedModel:
        return self.fit.model

    @property
    def is_bayesian(self) -> bool:
        return isinstance(self.fit.uncertainty, Posterior)

    @property
    def is_prior_only(self) -> bool:
        return isinstance(posterior := self.fit.uncertainty, Posterior) and posterior.is_prior_only

    @property
    def interval_name(self) -> str:
        kind = "prior" if self.is_prior_only else "credible" if self.is_bayesian else "confidence"
        return f"95% {kind} interval"

    @cached_property
    def variables(self) -> list[str]:
        return list_predictor_columns(self.model.specification)

    @cached_property
    def values(self) -> ValueResolver:
        return ValueResolver(Population.from_model(self.model), self.fit._date_columns)

    @cached_property
    def large_factors(self) -> dict[str, int]:
        """The level count of each factor that has too many levels to list."""
        column_types = self.model.specification.column_types
        counts = {name: len(column_types[name].levels or ()) for name in self.variables}
        return {name: count for name, count in counts.items() if count > _MAX_LISTED_LEVELS}

    @cached_property
    def random_effects(self) -> str | None:
        """The choice for predictions: "zero" if they have no mean over a mixed model's groups."""
        if self.model.mixed is None:
            return None
        try:
            self.fit.margins(others="means")
        except RequestError:
            return "zero"
        return "marginal"

    @cached_property
    def summary(self) -> Document:
        return self.fit.summary()

    def render_page(self, title: str | None) -> str:
        """Return the HTML. A section that raises a `GlmError` shows its message instead."""
        fit, family = self.fit, self.model.family
        coefficients = fit.coefficients(has_ratio_link(self.model.specification))
        builders: dict[str, Callable[[PageSection], None]] = {"Data and model": self.add_data}
        has_rows = self.model.rows.is_available
        if has_rows and self.variables and not self.is_prior_only:
            builders |= {"Effects": self.add_effects, "Predictions": self.add_predictions}
        builders[coefficients.title] = lambda section: self.add_coefficients(section, coefficients)
        if self.model.mixed is not None:
            builders["Variation between groups"] = self.add_groups
        if has_rows and not self.is_prior_only:
            builders["Checks"] = self.add_checks
        if has_rows and self.is_bayesian:
            subject = "Prior" if self.is_prior_only else "Posterior"
            builders[f"{subject} predictive checks"] = self.add_predictive_checks
        if self.is_bayesian:
            builders["Priors and sampling"] = self.add_sampling
        builders["Details"] = self.add_details
        sections = [PageSection(heading) for heading in builders]
        for section, build in zip(sections, builders.values()):
            try:
                build(section)
            except GlmError as error:
                section.paragraphs.append(f"Not shown: {' '.join(str(error).splitlines())}")
        uncertainty = fit.uncertainty
        messages = [*format_fit_warnings(uncertainty.reasons), *uncertainty.warning_messages]
        messages = [PRIOR_ONLY_NOTE] * self.is_prior_only + messages
        messages += list_accuracy_notes(self.model)
        failed_checks = [
            result.check
            for section in sections
            for result in section.findings
            if result.verdict == "problem"
        ]
        if failed_checks:
            messages.append(
                f"The checks found problems ({format_list(dict.fromkeys(failed_checks), 12)}). "
                "Read them before relying on the estimates or their intervals."
            )
        if not has_rows:
            messages.append(
                "This model was saved without its rows, so it has no effects or checks here."
            )
        introduction = (
            f"{'A Bayesian' if self.is_bayesian else 'A'} {name_model_class(self.model)} of the "
            f"{family.build_response(None, None).description}, "
            f"{'not fitted to the outcomes of its' if self.is_prior_only else 'fitted to'} "
            f"{fit.n:,} observations."
        )
        heading = f"A model of {family.outcome.label}" if title is None else str(title)
        return render_page(
            heading, introduction, messages, sections, f"Made with glmkit {__version__}."
        )

    def add_data(self, section: PageSection) -> None:
        section.tables.append(cast("KeyValueList", self.summary.sections[0]))
        section.paragraphs += self.fit.notes
        if self.model.rows.is_available:
            outcome, names = self.model.family.outcome, self.variables
            columns = {
                "variable": [f"{outcome.label} (outcome)", *names],
                "values": [_describe_outcome(self.model), *map(self._describe_variable, names)],
            }
            weighting = self.values.population.weighting
            notes = (
                [f"Means, SDs and percentages are weighted by {weighting}."] if weighting else []
            )
            section.tables.append(Table(columns, title="Variables", notes=notes))

    def _describe_variable(self, name: str) -> str:
        column_type = self.model.specification.column_types[name]
        if levels := column_type.levels:
            return f"{len(levels):,} categories: {format_list(map(format_level, levels))}"
        sample = self.values.build_sample(name)
        bounds = sample.summary.minimum, sample.summary.maximum
        if name in self.values.dates:
            first, last = (self.values.format_value(name, bound) for bound in bounds)
            return f"dates from {first} to {last}"
        if column_type.is_binary:
            return f"0 or 1 ({sample.compute_mean():.1%} are 1)"
        mean = format_number(sample.compute_mean())
        deviation = format_number(self.values.compute_standard_deviation(name))
        return f"mean {mean}, SD {deviation}, {_format_range(*bounds)}"

    def add_effects(self, section: PageSection) -> None:
        section.paragraphs.append(
            "Each sentence compares the model's predictions with one variable changed and the "
            "others as observed, averaged over the data. These are associations: the model alone "
            "cannot show what causes what."
        )
        if self.random_effects is not None:
            section.paragraphs.append(_GROUP_SENTENCES[self.random_effects])
        section.paragraphs += [
            f"The model also adjusts for the {count:,} categories of {name}, too many to list here."
            for name, count in self.large_factors.items()
        ]
        if not (names := [name for name in self.variables if name not in self.large_factors]):
            return
        effects = self.fit.effects(names, random_effects=self.random_effects)
        changes = ChangeResolver(self.values, "difference").resolve_changes(names, None, False, ())
        values = np.column_stack([effects[name] for name in _INTERVAL_COLUMNS])
        for change, rows in zip(changes, np.split(values, len(changes))):
            deviation = (
                self.values.compute_standard_deviation(change.term) if change.is_slope else math.nan
            )
            unit = "day" if change.term in self.values.dates else "unit"
            section.sentences.append(
                describe_effect(
                    self.model.family, change, rows, deviation, unit, self.interval_name
                )
            )
        section.collapsed_tables["Table of the effects"] = _select_main_columns(effects)
        max_rows = _MAX_CATEGORICAL_FOREST_ROWS if "outcome" in effects else _MAX_FOREST_ROWS
        if len(changes) <= max_rows:
            section.figures.append(_plot_forest(effects))

    def add_predictions(self, section: PageSection) -> None:
        specification, family = self.model.specification, self.model.family
        names = [name for name in self.variables if name not in self.large_factors]
        response = family.build_response(None, None).description
        section.paragraphs.append(f"The predicted {response} along each variable, with the data.")
        if self.random_effects is not None:
            section.paragraphs.append(_GROUP_SENTENCES[self.random_effects])
        if len(names) > MAX_VARIABLES:
            section.paragraphs.append(
                f"These are the first {MAX_VARIABLES} of {len(names)} variables."
            )
        term_columns = [
            {name for variable in term.variables for name in variable.columns}
            for part in specification.parts
            for term in part.terms
        ]
        level_counts = {name: len(specification.column_types[name].levels or ()) for name in names}
        plotted_pairs = set()
        # Numeric variables come first, so that an interaction with a factor gets a curve per level.
        for name in sorted(names[:MAX_VARIABLES], key=lambda name: level_counts[name] > 0):
            interacting_names = (
                other
                for other in names
                if other != name
                and level_counts[other] <= _MAX_COLORED_LEVELS
                and any({other, name} <= columns for columns in term_columns)
            )
            by = None if family.is_categorical else next(interacting_names, None)
            if (pair := frozenset([name, by])) in plotted_pairs:
                continue
            plotted_pairs.add(pair)
            caption = f"The predicted {response} against {name}{f', by {by}' if by else ''}"
            caption += ", with intervals and the data."
            options = {"x": name, "by": by, "random_effects": self.random_effects}
            section.figures.append(self._embed_plot(None, caption, **options))

    def _embed_plot(self, kind: str | None, caption: str, **options: object) -> EmbeddedFigure:
        figure = plot_fit(self.fit, PlotContext(is_interactive=False), kind, options)
        return EmbeddedFigure.from_figure(figure, caption)

    def add_coefficients(self, section: PageSection, table: Estimates) -> None:
        specification = self.model.specification
        if table.quantities.scale.is_ratio:
            section.paragraphs.append(
                f"Each {table.quantities.unit} is for one more unit of its term, or for a category "
                "against its reference, with the other terms fixed. 1 means no difference."
                + " An odds ratio is not a ratio of probabilities."
                * (ODDS_RATIO in table.quantities.part_units.values())
            )
            if len(specification.parts) > 1:
                section.paragraphs[-1] += "".join(
                    f' The "{predictor.label}" part has {predictor.ratio_name}s.'
                    for predictor in self.model.family.predictors
                )
        if self.model.mixed is not None:
            section.paragraphs.append(
                "These compare rows within a group, or in groups with the same effects."
                + " They can differ from a comparison of population averages."
                * (not self.model.family.is_linear_normal)
            )
        terms = [term for part in specification.parts for term in part.terms]
        has_factors = any(variable.levels for variable in specification.variables)
        if terms and terms[0].variables and has_factors:
            section.paragraphs.append(
                "The model has no intercept, so the first factor has no reference: each of its "
                "categories has a baseline of its own, which is not a comparison."
            )
        if any(len(term.variables) > 1 for term in terms):
            section.paragraphs.append(
                "A term that is also in an interaction has the other variables at zero or "
                "at their reference categories."
            )
        large_terms = {term.label for term in terms if len(term.names) >= _MAX_LISTED_LEVELS}
        is_listed = np.array(
            [coefficient.term not in large_terms for coefficient in specification.coefficients],
            bool,
        )
        if large_terms:
            section.paragraphs.append(
                f"The many coefficients of {format_list(sorted(large_terms))} are under Details."
            )
        if is_listed.any():
            table = table if is_listed.all() else table.take(is_listed)
            section.tables.append(_select_main_columns(table))
            if len(set(table["term"].tolist())) <= _MAX_FOREST_ROWS:
                section.figures.append(_plot_forest(table))

    def add_groups(self, section: PageSection) -> None:
        model, link = self.model, self.model.family.link.name
        table = Estimates(build_variance_components(model, self.fit.uncertainty))
        section.paragraphs.append(
            "Each group deviates from the coefficients by its own random effects. In the model, "
            "about 95% of the groups lie within two standard deviations."
        )
        section.paragraphs += table.quantities.notes
        scale = "" if link == "identity" else " on the scale of the linear predictor"
        values = np.column_stack([table[name] for name in _INTERVAL_COLUMNS])
        for component, row in zip(list_variance_components(model.specification), values):
            section.sentences.append(
                describe_variance_component(component, row, scale, self.interval_name)
            )
        columns = {name: table[name] for name in ("group", "term", *_INTERVAL_COLUMNS)}
        notes = table.notes[len(table.quantities.notes) :]
        section.tables.append(Table(columns, title=table.title, notes=notes))
        if not self.is_prior_only:
            caption = "Each group's random effects with their intervals, in sorted order."
            section.figures.append(self._embed_plot("random_effects", caption))

    def add_checks(self, section: PageSection) -> None:
        checks = self.fit.check()
        section.paragraphs += [f"{checks.title}.", *checks.notes]
        section.findings = sorted(checks.findings, key=lambda result: result.verdict != "problem")
        for title, draw in build_check_panels(self.model, self.fit.uncertainty, checks.problems):
            context = PlotContext(is_interactive=False, date_columns=self.values.dates)
            figure = context.draw_panels([(title, draw)])
            ax = figure.axes[0]
            text = f"{title}: {ax.get_ylabel()} against {ax.get_xlabel()}. {figure.get_supxlabel()}"
            caption = " ".join(text.replace(r"\$", "$").split())
            section.figures.append(EmbeddedFigure.from_figure(figure, caption))
        if self.model.mixed is not None and (self.is_bayesian or list_varying_effects(self.model)):
            caption = "Normal Q-Q plots of the groups' random effects."
            section.figures.append(self._embed_plot("random_effects_qq", caption))

    def add_predictive_checks(self, section: PageSection) -> None:
        section.paragraphs.append(
            "Data sets simulated from the priors should cover every plausible outcome, and few "
            "impossible ones."
            if self.is_prior_only
            else "Data sets simulated from the model should resemble the observed one."
        )
        caption = "The outcome's distribution, in the data and in simulations."
        section.figures.append(self._embed_plot("predictive", caption))
        structure, family = self.model.specification.random_structure, self.model.family
        if structure is None or len(family.outcome.levels or ()) > _MAX_COLORED_LEVELS:
            return
        for factor in structure.factors:
            caption = (
                f"The outcome's mean by {factor.grouping.label}, in the data and in simulations."
            )
            by = [variable.label for variable in factor.grouping.variables]
            # With their own effects, the groups' means would agree almost by construction.
            options = {"by": by, "statistic": "mean", "random_effects": "marginal"}
            section.figures.append(self._embed_plot("predictive", caption, **options))

    def add_sampling(self, section: PageSection) -> None:
        fit = cast("BayesFit", self.fit)
        if len(priors := fit.priors) <= _MAX_FOREST_ROWS:
            section.tables.append(priors)
        else:
            section.collapsed_tables["Table of the priors"] = priors
        if self.is_prior_only:
            return
        section.paragraphs.append(
            f"Chains that have converged overlap and have no trend. Each R-hat should be below "
            f"{MAX_RHAT}, and each effective sample size above {MIN_ESS}."
        )
        section.figures.append(self._embed_plot("trace", "Each parameter's draws, chain by chain."))
        section.collapsed_tables["Diagnostics of each parameter"] = fit.diagnostics()

    def add_details(self, section: PageSection) -> None:
        section.collapsed_tables["Full summary of the fit"] = self.summary
        if self.model.rows.is_available and not self.is_prior_only:
            section.collapsed_tables["Goodness of fit"] = self.fit.goodness_of_fit()


def _describe_outcome(model: FittedModel) -> str:
    """Summarize the outcome, with the weights that the averages of the predictors use."""
    levels = model.family.outcome.levels

    def compute_totals(block: ModelBlock) -> Array:
        rows = block.observed
        weights = apply_weights(1.0, multiply_weights(rows.frequency, rows.trials), len(block))
        if levels is None:
            return np.array([weights @ rows.y, weights.sum()])
        return np.bincount(rows.y.astype(np.intp), weights, len(levels)).astype(float)

    totals = model.rows.sum(compute_totals)
    if levels is None:
        bounds = np.array(list(model.rows.map(lambda b: (b.observed.y.min(), b.observed.y.max()))))
        label = "mean proportion" if model.specification.has_trials else "mean"
        value_range = _format_range(bounds.min(), bounds.max())
        return f"{label} {format_number(totals[0] / totals[1])}, {value_range}"
    fractions = zip(levels, totals / totals.sum(), strict=True)
    return format_list(
        (f"{format_level(level)} ({fraction:.1%})" for level, fraction in fractions), 12
    )


def _format_range(low: float, high: float) -> str:
    return f"from {format_number(low)} to {format_number(high)}"


def _select_main_columns(table: Estimates) -> Table:
    """Select the labels, estimate, interval and p-value, which fit on a narrow screen."""
    test_column = "prob_direction" if "prob_direction" in table else "p_value"
    names = [*table.quantities.labels, *_INTERVAL_COLUMNS, test_column]
    return Table({name: table[name] for name in names}, title=table.title, notes=table.notes)


def _plot_forest(table: Estimates) -> EmbeddedFigure:
    caption = f"{table.title}, as points with intervals. The table below has the numbers."
    return EmbeddedFigure.from_figure(
        plot_estimates(PlotContext(is_interactive=False), {"": table}), caption
    )
