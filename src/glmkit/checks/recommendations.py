"""The remedy of each problem, formatted as a call with the model's own formula."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import numpy as np

from glmkit import config
from glmkit.checks.call_formatting import (
    format_column_argument,
    format_fit_call,
    format_formula,
    format_keyword_arguments,
    format_right_side,
    format_string_literal,
    format_variable,
    is_in_formula,
    rewrite_formula,
)
from glmkit.checks.group_structure import find_outermost_groupings
from glmkit.checks.model_structure import (
    find_fixed_effects,
    find_numeric_variables,
    has_single_row_parameter,
)
from glmkit.errors import ConvergenceError, GlmError
from glmkit.families import FAMILIES, Link
from glmkit.families.advice import Misfit
from glmkit.families.links import LINKS
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.maximum_likelihood import MAXIMUM_LIKELIHOOD
from glmkit.fitting.statistics import compute_log_likelihood
from glmkit.formula.encoded_terms import GroupTerm, Term, Variable
from glmkit.formula.grammar import parse_formula
from glmkit.formula.group_syntax import find_group_terms
from glmkit.formula.statistics import NumericSample
from glmkit.formula.syntax import Name, deparse
from glmkit.inference.grouping import get_fitted_frames
from glmkit.inference.uncertainty import CovarianceType, Uncertainty
from glmkit.model.arguments import ArgumentColumn
from glmkit.model.model_data import ModelData

# The arguments that can hold sampling weights by mistake.
type WeightArgument = Literal["weights", "frequency"]

# A variable with fewer distinct values becomes a factor, and not a spline of 3 degrees of freedom.
_MIN_SPLINE_VALUE_COUNT = 7
# Other links are fitted to at most this many rows.
_MAX_LINK_SEARCH_ROWS = 20_000
# A subsample would have smaller groups, so a mixed model is refitted to all its rows, up to these.
_MAX_MIXED_LINK_SEARCH_ROWS = 100_000
# The arguments that only a normal linear mixed model takes.
_RESTRICTED_ARGUMENTS = {("method", '"reml"'), ("vcov", '"kenward_roger"')}
# The limits on the columns that interactions add: in all, and per residual degree of freedom.
_MAX_INTERACTION_COLUMNS = 500
_MIN_DF_PER_INTERACTION_COLUMN = 5


@dataclass(frozen=True, eq=False)
class RecommendationBuilder:
    """A formatter of calls that modify a model's fit. A method returns None if none applies.

    Attributes
    ----------
    function_name
        The public function to call.
    arguments
        Python code for each argument that the model's specification does not determine.
    cluster_columns
        The columns in ``arguments["cluster"]``.
    """

    model: FittedModel
    _: KW_ONLY
    function_name: str = "glm"
    arguments: Mapping[str, str] = field(default_factory=dict)
    cluster_columns: tuple[str, ...] = ()

    @classmethod
    def from_fit(cls, model: FittedModel, uncertainty: Uncertainty) -> RecommendationBuilder:
        """Create a builder whose calls reproduce the estimator and the uncertainty of a fit."""
        arguments = {
            name: format_string_literal(value) if isinstance(value, str) else str(value)
            for name, value in model.estimator.arguments.items()
        }
        cluster_columns = uncertainty.cluster_columns
        if model.specification.weight_columns.sampling:
            arguments["survey"], cluster_columns = "survey", ()
        elif cluster_columns:
            columns = ", ".join(map(format_column_argument, cluster_columns))
            arguments["cluster"] = columns if len(cluster_columns) == 1 else f"[{columns}]"
        elif uncertainty.covariance_type is not CovarianceType.MODEL:
            arguments["vcov"] = format_string_literal(uncertainty.covariance_type.value)
        return cls(
            model,
            function_name=model.estimator.function_name,
            arguments=arguments,
            cluster_columns=cluster_columns,
        )

    def format_call(
        self,
        *,
        formula: str | None = None,
        data: str = "data",
        family_name: str | None = None,
        link_name: str | None = None,
    ) -> str:
        """Format the model's call with these changes. See `format_fit_call`."""
        return format_fit_call(
            self.model.specification,
            self.function_name,
            self._build_arguments(formula, family_name, link_name),
            formula=formula,
            data=data,
            family_name=family_name,
            link_name=link_name,
        )

    def _build_arguments(
        self, formula: str | None, family_name: str | None, link_name: str | None
    ) -> dict[str, str]:
        """Return those of ``arguments`` that apply to the model with these changes."""
        is_other_model = family_name is not None or link_name is not None
        return dict((self._drop_restricted_arguments() if is_other_model else self).arguments)

    def _drop_arguments(self, *names: str) -> RecommendationBuilder:
        arguments = {name: code for name, code in self.arguments.items() if name not in names}
        return replace(self, arguments=arguments)

    def _drop_restricted_arguments(self) -> RecommendationBuilder:
        items = _RESTRICTED_ARGUMENTS.intersection(self.arguments.items())
        return self._drop_arguments(*(name for name, _ in items))

    def limit_quadrature(self, added_effect_count: int) -> RecommendationBuilder:
        """Return a builder without ``quadrature=`` if more effects would make it invalid."""
        structure, node_count = self.model.specification.random_structure, self._node_count
        if structure is None or node_count == 1:
            return self
        effect_count = len(structure.factors[0].effects) + added_effect_count
        is_valid = node_count**effect_count <= config.MAX_PRODUCT_NODE_COUNT
        return (
            self if is_valid and len(structure.factors) == 1 else self._drop_arguments("quadrature")
        )

    @property
    def _node_count(self) -> int:
        return int(self.model.estimator.arguments.get("quadrature", 1))

    # Changes of the family or the link

    def format_alternative_family(self, misfit: Misfit) -> str | None:
        """Format a fit of the family that corrects ``misfit``, if it supports the outcome."""
        family, structure = self.model.family, self.model.specification.random_structure
        name = family.advice.alternatives.get(misfit)
        if name is None or name not in FAMILIES:
            return None
        alternative, outcome = FAMILIES[name](), family.outcome
        is_numeric = not (alternative.is_categorical or alternative.is_trial_based)
        if is_numeric and (
            alternative.support.is_outside(np.array([outcome.minimum, outcome.maximum])).any()
            or (alternative.support.whole and not outcome.is_integer)
        ):
            return None
        if not alternative.has_likelihood and (structure or self.model.estimator.is_bayesian):
            return self._format_row_effects() if misfit is Misfit.OVERDISPERSION else None
        if structure is None:
            return self.format_call(family_name=name)
        # Each further linear predictor repeats the group-level terms.
        added_count = len(outcome.levels or ()) - 2 if family.is_categorical else 0
        added_count += len(alternative.part_names) - len(family.part_names)
        builder = self.limit_quadrature(added_count * len(structure.factors[0].effects))
        return builder.format_call(family_name=name)

    def _format_row_effects(self) -> str:
        """Format a fit with a random intercept for each row, which models overdispersion."""
        name = self.create_column_name("row")
        builder = self if self._node_count == 1 else self._drop_arguments("quadrature")
        return builder.format_with_terms([f"(1 | {name})"], new_columns={name: "range(len(data))"})

    def format_best_link(self, min_improvement: float) -> str | None:
        """Format a fit with the best link, if its chi-squared exceeds ``min_improvement``."""
        model, specification, family = self.model, self.model.specification, self.model.family
        # With an outcome of zero or less, a constrained link converges slowly, to a boundary.
        names = family.links if family.outcome.minimum > 0 else self.unconstrained_links
        # Under another link, an offset would have another meaning.
        if specification.parts[0].offsets or not names:
            return None
        if model.mixed is not None:
            # Normal effects are unbounded, so no other link gives every new group a valid mean.
            return self._format_best_mixed_link(self.unconstrained_links, min_improvement)
        stride = -(-model.row_counts.used_count // _MAX_LINK_SEARCH_ROWS)
        rows = model.rows.transform(lambda block: block.take(slice(None, None, stride)))

        def maximize_likelihood(link: Link) -> float:
            modified = replace(specification, family=replace(family, link=link))
            try:
                fit = MAXIMUM_LIKELIHOOD.fit(
                    ModelData(specification=modified, row_counts=model.row_counts, rows=rows)
                )
            except ConvergenceError:
                return -np.inf
            solution = fit.solution
            return -np.inf if solution.is_on_boundary else fit.likelihood(solution.point, 1).value

        maxima = {name: maximize_likelihood(LINKS[name]) for name in names}
        best_name = max(maxima, key=maxima.__getitem__)
        increase = maxima[best_name] - maximize_likelihood(family.link)
        improvement = 2 * stride * increase / model.dispersion
        return self.format_call(link_name=best_name) if improvement > min_improvement else None

    def _format_best_mixed_link(self, names: Sequence[str], min_improvement: float) -> str | None:
        from glmkit.mixed.estimator import MixedLikelihood

        model, specification = self.model, self.model.specification
        # Only the identity link has negative means.
        is_signed = model.family.outcome.minimum < 0
        if is_signed or model.row_counts.used_count > _MAX_MIXED_LINK_SEARCH_ROWS:
            return None

        def maximize_likelihood(link: Link) -> float:
            modified = replace(specification, family=replace(model.family, link=link))
            data = ModelData(specification=modified, row_counts=model.row_counts, rows=model.rows)
            try:
                return compute_log_likelihood(MixedLikelihood(node_count=1).fit(data))
            except GlmError:
                return -np.inf

        current = maximize_likelihood(model.family.link)
        others = [name for name in names if name != model.family.link.name]
        improvements = {name: 2 * (maximize_likelihood(LINKS[name]) - current) for name in others}
        best_name = max(improvements, key=improvements.__getitem__, default=None)
        if best_name is None or not improvements[best_name] > max(min_improvement, 0.0):
            return None
        return self.limit_quadrature(0).format_call(link_name=best_name)

    @property
    def unconstrained_links(self) -> list[str]:
        """The family's links under which every linear predictor has a valid mean."""
        family = self.model.family
        return [
            name
            for name in family.links
            if np.isinf(LINKS[name].compute_domain(*family.support.bounds)).all()
            and np.isfinite(LINKS[name].mean(np.zeros(1))).all()
        ]

    def format_unconstrained_link(self) -> str | None:
        """Format a fit with a link whose maximum cannot lie on a boundary."""
        names = self.unconstrained_links
        return self.format_call(link_name=names[0]) if names else None

    def format_conditional_logit(self) -> str:
        """Format the Poisson fit that equals a conditional logit with one event in each set."""
        specification, family = self.model.specification, self.model.family
        outcome = deparse(parse_formula(specification.formula).outcome)
        event = (family.outcome.levels or (1,))[-1]
        if not isinstance(event, bool) and event != 1:
            literal = format_string_literal(event) if isinstance(event, str) else event
            outcome = f"({outcome} == {literal})"
        right_side = format_right_side(specification.parts[0])
        formula = format_formula(specification, [right_side], outcome)
        family = replace(family, outcome=replace(family.outcome, levels=None))
        return format_fit_call(
            replace(specification, family=family), "glm", {}, formula=formula, family_name="poisson"
        )

    def format_clustered_poisson(self, fixed_effects: list[Term]) -> str:
        """Format a Poisson fit of the first part, clustered by the largest of ``fixed_effects``."""
        specification = self.model.specification
        formula = format_formula(specification, [format_right_side(specification.parts[0])])
        name = "poisson" if self.model.family.outcome.is_integer else "quasipoisson"
        return self._cluster_by(fixed_effects).format_call(formula=formula, family_name=name)

    # Changes of the estimator, the covariance or the weights

    def format_robust_errors(self) -> str | None:
        """Format a fit with sandwich standard errors."""
        if (arguments := self._find_robust_arguments()) is None:
            return None
        return f"fit.with_vcov({arguments.get('vcov') or format_keyword_arguments(arguments)})"

    def _find_robust_arguments(self) -> dict[str, str] | None:
        """Choose a sandwich. A mixed model's needs a column within which its groups are nested."""
        if self.model.mixed is None:
            return {"vcov": '"HC3"'}
        grouping, *crossed = find_outermost_groupings(self.model)
        variable, *others = grouping.variables
        if crossed or others or not isinstance(variable.expression, Name):
            return None
        return {"cluster": format_string_literal(variable.expression.name)}

    def format_penalized_fit(self) -> str | None:
        """Format a fit whose estimates are finite under separation: Firth's, or a posterior."""
        posterior = self.format_posterior()
        if posterior and self.model.mixed is None and has_single_row_parameter(self.model.family):
            return format_fit_call(self.model.specification, "glm", {"method": '"firth"'})
        return posterior

    def format_posterior(self) -> str | None:
        """Format a Bayesian fit under the default priors, if the model has a likelihood."""
        specification = self.model.specification
        if specification.weight_columns.sampling or not specification.family.has_likelihood:
            return None
        return format_fit_call(specification, "bayes_glm", {})

    def format_survey(self, argument: WeightArgument) -> str | None:
        """Format a fit that takes the column of ``argument`` as sampling weights."""
        specification = self.model.specification
        if self.model.mixed is not None:
            return None
        columns = specification.weight_columns
        design = {"weights": format_column_argument(columns.to_dict()[argument])}
        match self.cluster_columns:
            case [column] if not isinstance(column, ArgumentColumn):
                design["psu"] = format_column_argument(column)
        if argument == "weights":
            columns = replace(columns, weights=None)
        else:
            columns = replace(columns, frequency=None)
        arguments = {"survey": f"gk.Survey({format_keyword_arguments(design)})"}
        return format_fit_call(replace(specification, weight_columns=columns), "glm", arguments)

    def format_frequency(self) -> str | None:
        """Format a fit that takes a count outcome's integer ``weights=`` as ``frequency=``."""
        specification, rows = self.model.specification, self.model.rows
        columns = specification.weight_columns
        if columns.weights is None or columns.frequency or not self.model.family.support.whole:
            return None
        if rows.sum(lambda block: np.count_nonzero(np.mod(block.observed.precision, 1))):
            return None
        columns = replace(columns, weights=None, frequency=columns.weights)
        specification = replace(specification, weight_columns=columns)
        return replace(self, model=replace(self.model, specification=specification)).format_call()

    def _cluster_by(self, terms: list[Term]) -> RecommendationBuilder:
        """Return a builder of ML fits with the fit's design, or clusters of the largest factor."""
        arguments = {
            name: code for name, code in self.arguments.items() if name in ("cluster", "survey")
        }
        if not arguments:
            variables = (variable for term in terms for variable in term.variables)
            factor = max(variables, key=lambda variable: len(variable.levels or ()))
            arguments["cluster"] = format_column_argument(factor.columns[0])
        return RecommendationBuilder(self.model, arguments=arguments)

    # Changes of the formula or the rows

    def create_column_name(self, name: str) -> str:
        """Create an identifier from ``name`` that differs from the model's columns."""
        name = "".join(x if x.isascii() and x.isalnum() else "_" for x in name)
        columns = next(self.model.rows.map(lambda block: set(block.frame.columns)))
        while name in columns:
            name += "_"
        return name

    def format_with_terms(
        self,
        added_terms: Sequence[str],
        *,
        removed_terms: Sequence[GroupTerm] = (),
        new_columns: Mapping[str, str] | None = None,
        is_in_all_parts: bool = False,
        family_name: str | None = None,
        link_name: str | None = None,
    ) -> str:
        """Format a fit whose first part has ``added_terms`` in place of ``removed_terms``.

        ``new_columns`` has the code of each column that is added to the data. With
        ``is_in_all_parts``, the change applies to each part that has one of ``removed_terms``.
        """
        specification, right_sides = self.model.specification, []
        for index, part in enumerate(specification.parts):
            retained = tuple(term for term in part.group_terms if term not in removed_terms)
            if retained != part.group_terms if is_in_all_parts else index == 0:
                terms = [format_right_side(replace(part, group_terms=retained)), *added_terms]
                right_sides.append(" + ".join(dict.fromkeys(terms)))
            else:
                right_sides.append(format_right_side(part))
        formula, builder = format_formula(specification, right_sides), self
        if not any(map(find_group_terms, parse_formula(formula).parts)):
            builder = self._drop_restricted_arguments()._drop_arguments("method", "quadrature")
        data = f"data.assign({format_keyword_arguments(new_columns)})" if new_columns else "data"
        return builder.format_call(
            formula=formula, data=data, family_name=family_name, link_name=link_name
        )

    def format_with_splines(self, variables: list[Variable], part_index: int) -> str:
        """Format a fit in which a spline replaces every numeric form of each of ``variables``."""
        splines = {
            variable.columns: self._format_spline(variable, part_index) for variable in variables
        }

        def substitute_spline(variable: Variable) -> str:
            if variable.levels is None and variable.columns in splines:
                return splines[variable.columns]
            return format_variable(variable)

        formula = rewrite_formula(self.model.specification, substitute_spline, part_index)
        return self.format_call(formula=formula)

    def _format_spline(self, variable: Variable, part_index: int) -> str:
        """Format a spline with two more degrees of freedom than the variable has, or a factor."""
        column_counts = {
            other.label: len(other.suffixes)
            for term in self.model.specification.parts[part_index].terms
            for other in term.variables
            if other.columns == variable.columns and other.levels is None
        }
        df = sum(column_counts.values()) + 2
        min_value_count = _MIN_SPLINE_VALUE_COUNT + df - 3
        sample = NumericSample(variable.expression, get_fitted_frames(self.model), None)
        if sample.count_distinct(min_value_count) < min_value_count:
            return f"factor({format_variable(variable)})"
        return f"ns({format_variable(variable)}, df = {df})"

    def format_larger_model(self) -> str | None:
        """Format a fit with all two-way interactions if they are few, or otherwise with splines."""
        specification, fixed_effects = self.model.specification, find_fixed_effects(self.model)
        first_part, *other_parts = specification.parts
        main_effects = [
            term
            for term in first_part.terms
            if len(term.variables) == 1 and term not in fixed_effects
        ]
        widths = np.array([len(term.names) for term in main_effects])
        added_column_count = (widths.sum() ** 2 - widths @ widths) / 2
        max_column_count = min(
            self.model.df_residual / _MIN_DF_PER_INTERACTION_COLUMN, _MAX_INTERACTION_COLUMNS
        )
        interaction_count = sum(len(term.variables) == 2 for term in first_part.terms)
        pair_count = len(main_effects) * (len(main_effects) - 1) / 2
        if interaction_count < pair_count and added_column_count < max_column_count:
            terms = " + ".join(format_variable(term.variables[0]) for term in main_effects)
            right_sides = [f"{format_right_side(first_part)} + ({terms})^2"]
            right_sides += map(format_right_side, other_parts)
            return self.format_call(formula=format_formula(specification, right_sides))
        variables = find_numeric_variables(self.model, 0)
        return self.format_with_splines(variables, 0) if variables else None

    def format_free_offset(self) -> str | None:
        """Format a fit that also has each offset as a term, unless one was given as an array."""
        first_part, *other_parts = self.model.specification.parts
        columns = (column for offset in first_part.offsets for column in offset.columns)
        if any(isinstance(column, ArgumentColumn) for column in columns):
            return None
        terms = [
            f"I({offset.label.partition('(')[2]}" if is_in_formula(offset) else offset.label
            for offset in first_part.offsets
        ]
        right_sides = [" + ".join([format_right_side(first_part), *terms])]
        right_sides += map(format_right_side, other_parts)
        return self.format_call(formula=format_formula(self.model.specification, right_sides))

    def format_without_fixed_effects(self, fixed_effects: list[Term]) -> str:
        """Format a fit without ``fixed_effects``, clustered by the largest of them."""
        labels = {variable.label for term in fixed_effects for variable in term.variables}
        formula = self._remove_variables(labels)
        return self._cluster_by(fixed_effects).format_call(formula=formula)

    def format_without_aliased(self) -> str | None:
        """Format a fit without the variables that have no estimable coefficient."""
        specification, aliased = self.model.specification, self.model.solution.basis.aliased_indices
        estimable_terms = {
            coefficient.term
            for coefficient in specification.coefficients
            if coefficient.index not in aliased
        }
        labels = {variable.label for variable in specification.variables} - {
            variable.label
            for part in specification.parts
            for term in part.terms
            if term.label in estimable_terms
            for variable in term.variables
        }
        return self.format_call(formula=self._remove_variables(labels)) if labels else None

    def format_without_columns(self, columns: tuple[str, ...]) -> str:
        """Format a fit without the variables that read exactly ``columns``."""
        variables = self.model.specification.variables
        labels = {variable.label for variable in variables if variable.columns == columns}
        return self.format_call(formula=self._remove_variables(labels))

    def _remove_variables(self, labels: set[str]) -> str:
        """Format the formula without the terms that contain a variable in ``labels``."""
        return rewrite_formula(
            self.model.specification,
            lambda variable: None if variable.label in labels else format_variable(variable),
        )

    def format_without_rows(self, row_indices: list[int]) -> str:
        return self.format_call(data=f"data.drop(data.index[{row_indices}])")
