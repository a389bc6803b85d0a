"""The remedies for a Bayesian fit: calls of `bayes_glm` with the priors that still apply."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from glmkit.bayes.prior_assignment import PriorSet
from glmkit.bayes.priors import Prior
from glmkit.checks.call_formatting import (
    format_fit_call,
    format_string_literal,
    format_variable,
    list_fixed_variables,
    rewrite_formula,
)
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.families import FAMILIES
from glmkit.formula.encoded_terms import Term
from glmkit.model.specification import CoefficientLabel


@dataclass(frozen=True, eq=False, kw_only=True)
class PosteriorRecommendationBuilder(RecommendationBuilder):
    """A `RecommendationBuilder` for a posterior under ``priors``."""

    priors: PriorSet
    function_name: str = "bayes_glm"

    def _build_arguments(
        self, formula: str | None, family_name: str | None, link_name: str | None
    ) -> dict[str, str]:
        """Add the priors that were given, unless their parameters are gone or have other units."""
        family, priors = self.model.family, {}
        alternative = FAMILIES[family_name]() if family_name else family
        is_same_scale = family_name is None or (
            len(family.predictors) == len(alternative.predictors) == 1
            and family.link.name in alternative.links
        )
        if is_same_scale and link_name is None:
            priors = dict(self._iter_coefficient_priors(formula))
            priors |= self._iter_other_priors(includes_scalars=family_name is None)
        items = (f'{format_string_literal(key)}: "{prior}"' for key, prior in priors.items())
        return {**self.arguments, **({"priors": f"{{{', '.join(items)}}}"} if priors else {})}

    def _iter_coefficient_priors(self, formula: str | None) -> Iterator[tuple[str, Prior]]:
        """Yield the given priors of the terms that ``formula`` retains, under the fewest keys."""
        specification = self.model.specification
        entries = {entry.index: entry for entry in self.priors.parameter_priors}
        labels = [x for x in specification.coefficients if x.predictor is not None]
        labels = [label for label in labels if label.index in entries]

        def find_common_prior(selected: list[CoefficientLabel]) -> Prior | None:
            priors = {
                None if entries[x.index].is_default else entries[x.index].prior for x in selected
            }
            return priors.pop() if len(priors) == 1 else None

        slopes = [label for label in labels if not entries[label.index].is_centered]
        if len(slopes) > 1 and (prior := find_common_prior(slopes)):
            yield "slopes", prior
            labels = [label for label in labels if entries[label.index].is_centered]
        variables = list_fixed_variables(formula or specification.formula)
        labels_by_term: dict[str, list[CoefficientLabel]] = {}
        for label in labels:
            part_index = specification.parameter_layout.part_indices[label.predictor or 0]
            term = next(x for x in specification.parts[part_index].terms if x.label == label.term)
            retained = variables[min(part_index, len(variables) - 1)]
            if formula is None or retained.issuperset(map(format_variable, term.variables)):
                key = label.name.removesuffix(label.column) + label.term
                labels_by_term.setdefault(key, []).append(label)
        for key, term_labels in labels_by_term.items():
            if prior := find_common_prior(term_labels):
                yield key, prior
                continue
            term_entries = (entries[label.index] for label in term_labels)
            yield from ((x.name, x.prior) for x in term_entries if not x.is_default)

    def _iter_other_priors(self, *, includes_scalars: bool) -> Iterator[tuple[str, Prior]]:
        """Yield the given priors of the family's scalars and of the group-level terms."""
        coefficients = self.model.specification.coefficients
        indices = {label.index for label in coefficients if label.predictor is not None}
        entries = [x for x in self.priors.parameter_priors if x.index not in indices]
        entries = entries if includes_scalars else []
        for block in self.priors.covariance_priors:
            entries += filter(None, [*block.sd_priors, block.correlation_prior])
        return ((entry.name, entry.prior) for entry in entries if not entry.is_default)

    def format_robust_errors(self) -> str | None:
        """Format a likelihood fit with sandwich standard errors, which a posterior lacks."""
        if (arguments := self._find_robust_arguments()) is None:
            return None
        return format_fit_call(self.model.specification, "glm", arguments)

    def format_without_fixed_effects(self, fixed_effects: list[Term]) -> str:
        """Format a fit that has a random intercept in place of each of ``fixed_effects``."""
        specification = self.model.specification
        labels = {term.label for term in fixed_effects}
        parts = [
            replace(part, terms=tuple(term for term in part.terms if term.label not in labels))
            for part in specification.parts
        ]
        groups = (":".join(map(format_variable, term.variables)) for term in fixed_effects)
        formula = rewrite_formula(
            replace(specification, parts=tuple(parts)),
            format_variable,
            added_terms=[f"(1 | {group})" for group in groups],
        )
        return self.format_call(formula=formula)
