"""Checks of the number of observations for each parameter."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from glmkit.array_types import Array
from glmkit.checks.check_result import NOTE, PROBLEM, CheckResult, Verdict
from glmkit.checks.model_structure import (
    find_fixed_effects,
    get_coefficient_indices,
    has_count_outcome,
    has_single_row_parameter,
)
from glmkit.checks.moments import build_block_evaluator
from glmkit.checks.recommendations import RecommendationBuilder
from glmkit.errors import format_list
from glmkit.families.poisson import QuasiPoisson
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.encoded_terms import Term
from glmkit.formula.evaluation import evaluate_codes
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights

# Observations per slope: fewer than these are a problem, and fewer than RECOMMENDED_PER_SLOPE
# are a note.
MIN_PER_SLOPE = {"events": 4.0, "rows": 3.0}
RECOMMENDED_PER_SLOPE = 10.0
# Fixed-effect parameters per residual degree of freedom, which approximates the relative bias of
# a logit slope: it is 1 for matched pairs.
MAX_INCIDENTAL_BIAS = 0.1
NOTABLE_INCIDENTAL_BIAS = 0.05


@dataclass(frozen=True, eq=False)
class SampleSizeChecker:
    """The comparison of a model's number of parameters with the data that estimate them."""

    model: FittedModel
    recommendations: RecommendationBuilder

    @cached_property
    def fixed_effects(self) -> list[Term]:
        return find_fixed_effects(self.model)

    @cached_property
    def matched_set_term(self) -> Term | None:
        """The factor in each of whose levels a 0/1 outcome has at most one event, if any."""
        model, outcome = self.model, self.model.family.outcome
        is_binary = outcome.is_integer and outcome.minimum == 0 and outcome.maximum == 1
        if not is_binary or model.specification.has_trials:
            return None
        terms = (term for term in self.fixed_effects if len(term.variables) == 1)
        return next((term for term in terms if self._count_level_events(term).max() <= 1), None)

    @property
    def is_conditional_logit(self) -> bool:
        """Whether this is a Poisson fit whose slopes equal those of a conditional logit."""
        family = self.model.family
        is_poisson = isinstance(family, QuasiPoisson) and not family.scalars
        return is_poisson and family.link.name == "log" and self.matched_set_term is not None

    def _count_level_events(self, term: Term) -> Array:
        (variable,) = term.variables

        def count_events(block: ModelBlock) -> Array:
            events = apply_weights(block.observed.y, block.observed.kernel_weight, len(block))
            codes = evaluate_codes(variable, block.frame.columns)
            return np.bincount(codes, events, len(variable.levels or ())).astype(np.float64)

        return self.model.rows.sum(count_events)

    def check_incidental_parameters(self) -> Iterator[CheckResult]:
        """Report the bias from a parameter for each small group (Neyman and Scott, 1948)."""
        model, family = self.model, self.model.family
        # Least squares and Poisson slopes are consistent however small the groups are.
        has_bias = family.is_trial_based or not has_single_row_parameter(family)
        if not self.fixed_effects or not has_bias:
            return
        solution, evaluate_block = model.solution, build_block_evaluator(model)

        def count_trials(block: ModelBlock) -> float:
            rows, observed = evaluate_block(block), block.observed
            has_trials = family.is_trial_based or family.is_categorical
            precision = observed.precision if has_trials else 1.0
            return float(rows.weight_by_frequency(rows.informative_indicator * precision).sum())

        # A group whose outcomes are all equal is separated, and contributes to neither count.
        trial_count = model.likelihood.rows.sum(count_trials)
        indices = get_coefficient_indices(model, self.fixed_effects)
        indices -= set(solution.basis.aliased_indices.tolist())
        finite_count = len(indices) + 1 - len(solution.recession_directions)
        level_count = finite_count / len(family.predictors)
        relative_bias = level_count / max(trial_count - level_count, 1.0)
        if relative_bias <= NOTABLE_INCIDENTAL_BIAS:
            return
        labels = format_list(term.label for term in self.fixed_effects)
        group_size = trial_count / level_count
        text = f"There are only {group_size:.3g} observations for each parameter of {labels}. "
        verdict: Verdict
        if model.estimator.reduces_bias:
            verdict, remedy = NOTE, None
            text += "Firth's penalty removes the first-order bias that this causes."
        else:
            verdict = PROBLEM if relative_bias > MAX_INCIDENTAL_BIAS else NOTE
            explanation, remedy = self._explain_incidental_bias(relative_bias)
            text += explanation
        yield CheckResult(
            "incidental parameters",
            verdict,
            text,
            measure="observations per level",
            statistic=group_size,
            term=labels,
            remedy=remedy,
        )

    def _explain_incidental_bias(self, relative_bias: float) -> tuple[str, str | None]:
        """Return the consequence for this family, and the call that avoids it."""
        family = self.model.family
        is_matched = family.is_trial_based and family.link.name == "logit"
        is_matched = is_matched and self.matched_set_term is not None
        if self.model.estimator.is_bayesian and not is_matched:
            text = (
                "Under independent priors, that biases the other parameters, and adding groups "
                "does not reduce the bias. A random intercept estimates the levels' variance."
            )
            return text, self.recommendations.format_without_fixed_effects(self.fixed_effects)
        if not (family.is_trial_based or family.is_categorical):
            text = "The shape parameter is then biased, and the standard errors are too small."
            if family.support.low == 0 and np.isinf(family.support.high):
                text += " A Poisson fit with clustered standard errors has no such bias."
                return text, self.recommendations.format_clustered_poisson(self.fixed_effects)
            return text, None
        text = (
            f"That biases the other coefficients away from 0, by roughly {relative_bias:.0%}, "
            "and adding groups does not reduce the bias."
        )
        if is_matched:
            text += (
                " With one event in each set, a Poisson fit gives the log odds ratios and "
                "standard errors of conditional logistic regression."
            )
            return text, self.recommendations.format_conditional_logit()
        return text, None if family.is_categorical else self.recommendations.format_penalized_fit()

    def check_observations_per_slope(self) -> Iterator[CheckResult]:
        """Report too few rows, or too few events, for the slopes other than fixed effects."""
        model = self.model
        intercepts = [
            term for part in model.specification.parts for term in part.terms if not term.variables
        ]
        aliased = set(model.solution.basis.aliased_indices.tolist())
        nuisance = get_coefficient_indices(model, self.fixed_effects) - aliased
        excluded = nuisance | aliased | get_coefficient_indices(model, intercepts)
        slope_count = sum(
            coefficient.predictor is not None and coefficient.index not in excluded
            for coefficient in model.specification.coefficients
        )
        if not slope_count:
            return
        counts = self._count_observations(len(nuisance))
        unit = min(counts, key=lambda name: counts[name] / MIN_PER_SLOPE[name])
        ratio = counts[unit] / slope_count
        if ratio >= RECOMMENDED_PER_SLOPE:
            return
        is_penalized = model.estimator.is_penalized
        verdict: Verdict = PROBLEM if ratio < MIN_PER_SLOPE[unit] and not is_penalized else NOTE
        text = (
            f"There are {counts[unit]:,.0f} {unit} for {slope_count:,} slopes: {ratio:.2g} for "
            f"each, where {RECOMMENDED_PER_SLOPE:.0f} is the usual minimum. "
        )
        if is_penalized:
            text += "The estimates depend on the penalty or the priors."
        else:
            text += "Expect overfitting, and little power in the other checks."
        remedy = None
        if verdict == PROBLEM:
            text += " Use fewer terms, or shrink the estimates."
            remedy = (
                self.recommendations.format_penalized_fit()
                if unit == "events"
                else self.recommendations.format_posterior()
            )
        yield CheckResult(
            "sample size",
            verdict,
            text,
            measure=f"{unit} per slope",
            statistic=ratio,
            remedy=remedy,
        )

    def _count_observations(self, nuisance_count: int) -> dict[str, float]:
        """Count the "events" of a discrete outcome, and the "rows" if a variance is estimated.

        For categories, the events are the observations outside the most frequent category.
        """
        model, family = self.model, self.model.family
        category_count = len(family.outcome.levels or ()) if family.is_categorical else 0

        def count_outcomes(block: ModelBlock) -> Array:
            y = block.observed.y
            weight = apply_weights(1.0, block.observed.kernel_weight, len(block))
            if category_count:
                return np.bincount(y.astype(np.intp), weight, category_count).astype(np.float64)
            return np.array([weight @ y, weight @ (1 - y)])

        counts = {}
        has_categories = family.is_categorical or family.is_trial_based
        if family.has_pearson_dispersion or (family.scalars and not family.is_categorical):
            counts["rows"] = model.row_counts.observation_count - nuisance_count
        # A fractional outcome of a quasi family has arbitrary units, and so counts no events.
        is_discrete = has_categories and (family.has_likelihood or family.outcome.is_integer)
        if is_discrete or has_count_outcome(family):
            totals = model.rows.sum(count_outcomes)
            counts["events"] = float(totals.sum() - totals.max() if has_categories else totals[0])
        return counts or {"rows": model.row_counts.observation_count - nuisance_count}
