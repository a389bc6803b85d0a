"""Binary outcomes, and successes out of several trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Self

import numpy as np
from scipy import special

from glmkit.array_types import Array
from glmkit.data.columns import Column, Level, format_level
from glmkit.errors import DataError, Message, Option, format_list
from glmkit.families import logit_kernel
from glmkit.families.advice import FamilyAdvice, Misfit
from glmkit.families.base import find_level_index, to_counts
from glmkit.families.exponential import ExponentialFamily
from glmkit.families.links import LOGIT, SymmetricLink
from glmkit.families.parameters import DistributionParameter
from glmkit.families.records import (
    ODDS_RATIO,
    BatchKernel,
    InvalidOutcomes,
    ObservedRows,
    OutcomeSummary,
    Parameters,
    Recession,
    ResponseFunction,
    Support,
)
from glmkit.jets import Jet, Value, seed_jets

# A sum of logarithms is computed as logarithms of products with this many factors.
_FACTORS_PER_LOG = 16


@dataclass(frozen=True)
class QuasiBinomial(ExponentialFamily):
    """Proportions whose variance is proportional to the binomial's."""

    name = "quasibinomial"
    links = ("logit", "probit", "cloglog", "cauchit", "log", "identity")
    nonconcave_links = ("cauchit",)
    canonical_link = "logit"
    ratio_names = MappingProxyType(
        {"logit": ODDS_RATIO, "log": "risk ratio", "cloglog": "hazard ratio"}
    )
    support = Support(
        low=0.0,
        high=1.0,
        description="0 and 1, or proportions between them",
        remedy=Message(
            t"Define the event by a comparison, as in (y == 2) ~ x. For counts of successes, "
            t"write cbind(successes, failures) ~ x or give {Option('trials')}."
        ),
    )
    is_trial_based = True
    has_likelihood = False

    # Whether the user's outcome is the number of successes, and not their proportion.
    has_success_counts: bool = field(default=False, kw_only=True, repr=False)

    @property
    def is_binary(self) -> bool:
        """Whether every fitted outcome is 0 or 1."""
        return self.outcome.is_integer and not self.has_success_counts

    @property
    def event(self) -> str:
        """The label of the event whose probability is modeled."""
        outcome = self.outcome
        if outcome.levels is not None:
            return f"{outcome.label} = {format_level(outcome.levels[1])}"
        return f"{outcome.label} = 1" if self.is_binary else outcome.label

    def bind_outcome(self, outcome: OutcomeSummary, part_count: int, has_trials: bool) -> Self:
        if outcome.levels is None:
            has_counts = has_trials and outcome.maximum > 1
            return replace(self, outcome=outcome, has_success_counts=has_counts)
        levels = outcome.levels
        if all(isinstance(level, bool) for level in levels):
            levels = (False, True)
        if len(levels) != 2:
            raise DataError(
                f"The outcome '{outcome.label}' has {len(levels)} "
                f"{'category' if len(levels) == 1 else 'categories'} ({format_list(levels, 5)}), "
                f"but the {self.name} family needs two.\nDefine the event by a comparison, as in "
                f'({outcome.label} == "{format_level(levels[-1])}") ~ x, or use the ordinal or '
                "multinomial family."
            )
        return replace(self, outcome=replace(outcome, levels=levels, minimum=0.0, maximum=1.0))

    def build_observed_rows(
        self, y: Column, trials: Array | None, weights: Array | None, frequency: Array | None
    ) -> ObservedRows:
        if trials is None:
            # As in R, the weights of a proportion are its trials.
            return super().build_observed_rows(y, weights, None, frequency)
        rows = super().build_observed_rows(y, trials, weights, frequency)
        return replace(rows, y=rows.y / trials) if self.has_success_counts else rows

    def to_input_scale(self, rows: ObservedRows, y: Value) -> Value:
        return np.rint(y * rows.trials) if self.has_success_counts else y

    def find_invalid_outcomes(self, rows: ObservedRows) -> InvalidOutcomes | None:
        if self.has_success_counts and rows.trials is not None:
            mask = (rows.y > 1) | (rows.y < 0)
            if mask.any():
                reason = "successes must be between 0 and the trials."
                return InvalidOutcomes(values=rows.y * rows.trials, mask=mask, reason=reason)
        return super().find_invalid_outcomes(rows)

    def compute_initial_values(self, rows: ObservedRows) -> list[list[Value]]:
        if rows.trials is None and self.outcome.is_integer:
            # For a logit, the regression of these values is the first Newton step.
            counts = self.outcome.level_counts
            mean = counts[1] / sum(counts) if len(counts) == 2 else self.outcome.mean
            mean = mean if 0 < mean < 1 else 0.5
            means = np.array([0.12, mean, 0.88, 0.5])
            low, middle, high, neutral = self.link.predictor(means).tolist()
            # Without the cap, the step for rare events overshoots a level where they are common.
            slope = (high - low) / max(4 * mean * (1 - mean), 0.3)
            return [[middle + slope * (rows.y - mean)], [neutral]]
        shrinkage = 0.76 if rows.trials is None else rows.trials / (rows.trials + 0.32)
        return [[self.link.predictor(0.5 + shrinkage * (rows.y - 0.5))], [self.link.predictor(0.5)]]

    def kernel(self, y: Array, parameters: Parameters) -> Value:
        eta, link = parameters[0], self.link
        if link.name == "logit":
            return link.compute_log_mean(eta) - (1 - y) * eta
        if isinstance(link, SymmetricLink) and not np.any(y * (1 - y)):
            return link.compute_log_mean((2 * y - 1) * eta)
        return y * link.compute_log_mean(eta) + (1 - y) * link.compute_log_complement(eta)

    @property
    def batch_kernel(self) -> BatchKernel:
        if self.link.name != "logit":
            return super().batch_kernel
        # The logit works in place on one array, so a larger batch fits in the cache.
        max_element_count = 4 * self._batch_element_count
        return replace(
            super().batch_kernel,
            sum_rows=self._sum_logit_kernel,
            max_element_count=max_element_count,
        )

    @property
    def compiled_batch_kernel(self) -> BatchKernel:
        if self.link.name != "logit":
            return self.batch_kernel
        return BatchKernel(
            sum_rows=logit_kernel.sum_rows,
            compute_scores=logit_kernel.compute_scores,
            max_element_count=4 * self._batch_element_count,
        )

    def _sum_logit_kernel(self, y: Array, parameters: Parameters, weight: Array | None) -> Array:
        eta = parameters[0]
        # Below this limit, a product of the terms 1 + exp(eta) does not overflow.
        if not eta.max() < 700 / _FACTORS_PER_LOG:
            return self._sum_kernel(y, parameters, weight)
        totals: Array = np.dot(eta, y if weight is None else y * weight)
        odds = np.exp(eta, out=eta)
        if weight is not None:
            totals -= np.dot(np.log1p(odds, out=odds), weight)
            return totals
        odds += 1
        totals -= _sum_logs(odds)
        return totals

    def compute_derivatives(self, y: Array, parameters: Parameters, order: int) -> Jet:
        if self.link.name != "logit":
            return super().compute_derivatives(y, parameters, order)
        jet, odds = _compute_logit_derivatives(y, parameters[0], order)
        jet.value -= np.log1p(odds, out=odds)
        return jet

    def compute_total_and_derivatives(
        self, y: Array, parameters: Parameters, order: int, weight: Array | None
    ) -> tuple[float, Jet]:
        if self.link.name != "logit" or weight is not None:
            return super().compute_total_and_derivatives(y, parameters, order, weight)
        jet, odds = _compute_logit_derivatives(y, parameters[0], order)
        if len(y) < 1_000:
            jet.value -= np.log1p(odds, out=odds)
            return np.add.reduce(jet.value, None), jet
        linear_total = jet.value.sum()
        total = linear_total - _sum_logs(odds + 1)
        # Adding 1 rounds each row by 1e-16, which is too much for a nearly perfect fit.
        return (total if total < -5e-3 * len(y) else linear_total - np.log1p(odds).sum()), jet

    def compute_information_hessian(
        self, y: Array, parameters: Parameters
    ) -> dict[tuple[int, int], Value]:
        (eta,), link = seed_jets(parameters, 1), self.link
        log_mean, log_complement = link.compute_log_mean(eta), link.compute_log_complement(eta)
        return {(0, 0): log_mean.first[0] * log_complement.first[0]}

    def unit_deviance(self, y: Array, parameters: Parameters) -> Value:
        eta = parameters[0]
        if self.link.name == "logit":
            # The large terms cancel exactly before the small one is added, which preserves it.
            loss = np.maximum(eta, 0.0) - y * eta
            loss += np.log1p(np.exp(-np.abs(eta)))
        else:
            loss = -self.kernel(y, parameters)
        # Held-out rows can be proportions even if the fitted rows are binary.
        if np.count_nonzero((y > 0) & (y < 1)):
            loss += special.xlogy(y, y) + special.xlog1py(1 - y, -y)
        return 2 * loss

    def compute_deviance(self, rows: ObservedRows, parameters: Parameters) -> float:
        is_unweighted_logit = self.link.name == "logit" and rows.kernel_weight is None
        if is_unweighted_logit and self.is_binary and np.size(parameters[0]) >= 2_000:
            # This saves more time in logarithms than the derivatives cost.
            return -2 * float(self.compute_total_and_derivatives(rows.y, parameters, 1, None)[0])
        return super().compute_deviance(rows, parameters)

    def compute_residual_signs(self, y: Array, parameters: Parameters) -> Value:
        return y - 0.5 if self.is_binary else super().compute_residual_signs(y, parameters)

    def compute_pearson_residuals(self, y: Array, parameters: Parameters) -> Value:
        if self.link.name != "logit":
            return super().compute_pearson_residuals(y, parameters)
        # The clip keeps this finite and nonzero. Its square overflows or underflows before that.
        root_odds = np.exp(np.clip(0.5 * parameters[0], -700.0, 700.0))
        return y / root_odds - (1 - y) * root_odds

    def recessions(self, y: Array) -> list[Recession]:
        is_unbounded_below, is_unbounded_above = np.isinf(self.predictors[0].domain)
        can_decrease, can_increase = (y == 0) & is_unbounded_below, (y == 1) & is_unbounded_above
        return [
            Recession(can_decrease, {0: -1.0}),
            Recession(can_increase, {0: 1.0}),
            Recession(~(can_decrease | can_increase), {0: 1.0}, fixed=True),
        ]

    def variance(self, parameters: Parameters) -> Value:
        eta = parameters[0]
        if self.link.name == "logit" and not isinstance(eta, Jet):
            odds = np.exp(-np.abs(eta))
            return odds / np.square(1 + odds)
        return np.exp(self.link.compute_log_mean(eta) + self.link.compute_log_complement(eta))

    def build_response(
        self, part: str | None, outcomes: Sequence[Level] | None
    ) -> ResponseFunction:
        response = super().build_response(part, outcomes)
        if outcomes:
            return response
        return replace(response, description=f"probability of {self.event}")

    def format_summary_items(self) -> list[tuple[str, str]]:
        return [("Event", self.event)]


@dataclass(frozen=True)
class Binomial(QuasiBinomial):
    """Binary outcomes, or successes out of several trials."""

    name = "binomial"
    has_likelihood = True
    advice = FamilyAdvice(
        alternatives={
            Misfit.OVERDISPERSION: "quasibinomial",
            Misfit.UNDERDISPERSION: "quasibinomial",
        },
        separation_remedy=Message(
            t"merge rare levels, or use {Option('method', 'firth')} or bayes_glm"
        ),
    )

    def _declare_parameters(self) -> tuple[DistributionParameter, ...]:
        return (self._declare_mean(),)

    def _move_fractional_trials(self, rows: ObservedRows) -> ObservedRows:
        """Return ``rows`` with fractional weights of a 0/1 outcome as weights of single trials."""
        if not (self.outcome.has_fractional_weights and self.is_binary):
            return rows
        return replace(rows, trials=None, precision_weights=rows.precision)

    def find_invalid_outcomes(self, rows: ObservedRows) -> InvalidOutcomes | None:
        rows = self._move_fractional_trials(rows)
        invalid = super().find_invalid_outcomes(rows)
        if invalid is not None or (self.outcome.is_integer and rows.trials is None):
            return invalid
        trials = 1.0 if rows.trials is None else rows.trials
        successes = rows.y * trials
        errors, tolerance = np.abs(successes - np.rint(successes)), 1e-8 * trials
        if self.has_success_counts:
            mask = (errors <= tolerance) & (np.abs(trials - np.rint(trials)) > tolerance)
            if mask.any():
                reason = (
                    f"that is out of {np.extract(mask, trials)[0]:g} trials, which is not an "
                    "integer.\nCorrect the value, or use the quasibinomial family."
                )
                return InvalidOutcomes(values=successes, mask=mask, reason=reason)
        else:
            # A proportion that was rounded to two decimals still identifies its count.
            tolerance = np.where(trials > 1, 0.0051 * trials, 0.0)
        if not (mask := errors > tolerance).any():
            return None
        reason = Message(
            t"that is not an integer number of successes.\nGive each proportion's denominator as "
            t"{Option('trials')}, or use the quasibinomial or beta family for proportions that "
            t"are not counts."
        )
        values = successes if self.has_success_counts else rows.y
        return InvalidOutcomes(values=values, mask=mask, reason=reason)

    def count_outcomes_per_unit(self, rows: ObservedRows) -> Value:
        return _round_counts(self._move_fractional_trials(rows))[0]

    def _build_count_response(self, outcomes: Sequence[Level]) -> ResponseFunction:
        if not self.is_binary:
            counts = to_counts(outcomes, "numbers of successes")
            return ResponseFunction(
                f"probability of each number of successes of {self.outcome.label}",
                lambda parameters: [self._compute_pmf(count, *parameters) for count in counts],
                outcomes=counts,
                link=LOGIT,
                low=0.0,
                high=1.0,
                is_trial_dependent=True,
            )
        levels = self.outcome.levels or (0, 1)
        indices = [find_level_index("outcome", outcome, levels) for outcome in outcomes]
        functions = (self.link.compute_complement, self.link.mean)
        return ResponseFunction(
            f"probability of each value of {self.outcome.label}",
            lambda parameters: [functions[index](parameters[0]) for index in indices],
            outcomes=tuple(levels[index] for index in indices),
            link=self.link if indices == [1] else LOGIT,
            low=0.0,
            high=1.0,
        )

    def _compute_pmf(self, successes: int, eta: Value, trials: Array) -> Value:
        trials = np.rint(trials)
        valid_trials = np.maximum(trials, successes)
        log_pmf = valid_trials * self.kernel(successes / valid_trials, [eta])
        log_pmf = log_pmf + _compute_log_binomial_coefficient(valid_trials, successes)
        return np.exp(log_pmf) * (trials >= successes)

    @property
    def is_saturated_log_likelihood_zero(self) -> bool:
        return self.is_binary

    def log_density(self, rows: ObservedRows, parameters: Parameters, dispersion: Value) -> Value:
        rows = self._move_fractional_trials(rows)
        if rows.trials is None and rows.precision_weights is None:
            return self.kernel(rows.y, parameters)
        trials, successes = _round_counts(rows)
        log_pmf = trials * self.kernel(successes / trials, parameters)
        log_pmf = log_pmf + _compute_log_binomial_coefficient(trials, successes)
        return log_pmf if rows.precision_weights is None else rows.precision_weights * log_pmf

    def cdf(
        self, rows: ObservedRows, parameters: Parameters, dispersion: Value
    ) -> tuple[Value, Value]:
        rows = self._move_fractional_trials(rows)
        trials, successes = _round_counts(rows)
        complement = np.exp(self.link.compute_log_complement(parameters[0]))

        def compute_lower_tail(count: Array) -> Value:
            interior = complement
            if rows.trials is not None:
                interior = special.betainc(trials - count, count + 1, complement)
            return np.where(count < 0, 0.0, np.where(count >= trials, 1.0, interior))

        return compute_lower_tail(successes - 1), compute_lower_tail(successes)

    def random(
        self,
        generator: np.random.Generator,
        rows: ObservedRows,
        parameters: Parameters,
        dispersion: Value,
    ) -> Value:
        mean, rows = self.mean(parameters), self._move_fractional_trials(rows)
        if rows.trials is None:
            return 1.0 * (generator.random(np.shape(mean)) < mean)
        trials = np.rint(rows.trials).astype(np.int64)
        return generator.binomial(trials, mean) / trials


def _round_counts(rows: ObservedRows) -> tuple[Value, Array]:
    """Return the trials and the successes, each rounded to an integer."""
    trials = 1.0 if rows.trials is None else np.maximum(np.rint(rows.trials), 1.0)
    return trials, np.rint(rows.y * trials)


def _compute_log_binomial_coefficient(trials: Value, successes: Value) -> Value:
    return -np.log1p(trials) - special.betaln(successes + 1, trials - successes + 1)


def _compute_logit_derivatives(y: Array, eta: Array, order: int) -> tuple[Jet, Array]:
    """Return the kernel's jet, whose value omits the term ``-log(1 + odds)``, and those odds.

    They are the odds of the less likely outcome, whose probability has full relative precision.
    """
    odds = np.copysign(eta, -1.0)
    np.exp(odds, out=odds)
    denominator = odds + 1.0
    probability = odds / denominator
    likelier_outcome = np.copysign(0.5, eta)
    likelier_outcome += 0.5
    score = y - likelier_outcome
    value = score * eta
    # The mean differs from the likelier outcome by the probability of the other.
    score += np.copysign(probability, eta, out=likelier_outcome)
    if order == 1:
        return Jet(value, {0: score}), odds
    probability /= denominator
    third = None
    if order == 3:
        third = {(0, 0, 0): probability * np.copysign((1.0 - odds) / denominator, eta)}
    return Jet(value, {0: score}, {(0, 0): np.negative(probability, out=probability)}, third), odds


def _sum_logs(terms: Array) -> Value:
    """Sum logarithms along the last axis, as logarithms of products, which are as accurate."""
    split_index = terms.shape[-1] - terms.shape[-1] % _FACTORS_PER_LOG
    products = terms[..., :split_index].reshape(*terms.shape[:-1], _FACTORS_PER_LOG, -1).prod(-2)
    return np.log(products).sum(-1) + np.log(terms[..., split_index:].prod(-1))
