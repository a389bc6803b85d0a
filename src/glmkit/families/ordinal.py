"""Cumulative link models for ordered categories (McCullagh, 1980)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.data.columns import Level, format_level
from glmkit.errors import DataError, Option, RequestError, format_list, validate_choice
from glmkit.families import logit_kernel
from glmkit.families.advice import FamilyAdvice, Misfit
from glmkit.families.categorical import CategoricalFamily
from glmkit.families.links import IDENTITY
from glmkit.families.numerics import compose_derivatives, log1mexp, take_broadcast
from glmkit.families.parameters import DistributionParameter, DistributionRole
from glmkit.families.records import (
    ODDS_RATIO,
    BatchKernel,
    ObservedRows,
    OutcomeSummary,
    Parameters,
    Recession,
    ResponseFunction,
)
from glmkit.jets import NOT_COMPUTED, Jet, Value, apply_chain_rule, get_value, seed_jets


@dataclass(frozen=True)
class Ordinal(CategoricalFamily):
    """Ordered categories, with ``link(P(y <= j)) = threshold[j] - eta``.

    A positive coefficient shifts the outcome toward the higher categories.

    Examples
    --------
    >>> data = {"y": [1, 2, 1, 3, 2, 3], "x": [1, 2, 3, 4, 5, 6]}
    >>> list(gk.glm("y ~ x", data, "ordinal").coef)
    ['x', '1|2', '2|3']
    """

    name = "ordinal"
    links = ("logit", "probit", "cloglog", "cauchit")
    observation_part = "score"
    advice = FamilyAdvice(alternatives={Misfit.UNEQUAL_SLOPES: "multinomial"})

    def _declare_parameters(self) -> tuple[DistributionParameter, ...]:
        location = DistributionParameter(
            name="location",
            link=IDENTITY,
            part="mean",
            ratio_name=ODDS_RATIO if self.link.name == "logit" else None,
        )
        thresholds = (
            DistributionParameter(name=f"{a}|{b}", link=IDENTITY, role=DistributionRole.THRESHOLD)
            for a, b in pairwise(map(format_level, self.levels))
        )
        return (location, *thresholds)

    @property
    def has_local_maxima(self) -> bool:
        return self.link.name == "cauchit"

    def bind_outcome(self, outcome: OutcomeSummary, part_count: int, has_trials: bool) -> Self:
        family = super().bind_outcome(outcome, part_count, has_trials)
        if not outcome.is_ordered and any(isinstance(level, str) for level in family.levels):
            raise DataError(
                t"The categories of '{outcome.label}' ({format_list(family.levels)}) have no "
                t"order, and the ordinal family needs one.\nList them from lowest to highest in "
                t"{Option('order')}, make the column an ordered categorical, or use the "
                t"multinomial family."
            )
        return family

    def compute_initial_values(self, rows: ObservedRows) -> list[list[Value]]:
        proportions = np.array(self.outcome.level_counts) / sum(self.outcome.level_counts)
        cumulative = proportions.cumsum()
        thresholds = self.link.predictor(cumulative[:-1])
        latent_medians = self.link.predictor(cumulative - proportions / 2)
        eta = 1.3 * (latent_medians - proportions @ latent_medians)[rows.y.astype(np.intp)]
        return [[eta, *(1.1 * thresholds)], [0.0, *thresholds]]

    def kernel(self, y: Array, parameters: Parameters) -> Value:
        return compose_derivatives(
            lambda values, order: self.compute_derivatives(y, values, order), parameters
        )

    def compute_derivatives(self, y: Array, parameters: Parameters, order: int) -> Jet:
        eta, *thresholds = parameters
        # The first and last categories get a placeholder threshold, whose terms are masked.
        padded = np.broadcast_arrays(thresholds[0] - 1, *thresholds, thresholds[-1] + 1)
        table, indices = np.stack(padded, -1), np.asarray(y).astype(np.intp)
        bounds = [take_broadcast(table, indices + offset) - eta for offset in (0, 1)]
        low, high = seed_jets(bounds, order)
        jet = self._compute_log_interval_mass(low, high, indices > 0, indices < len(thresholds))
        if not order:
            return Jet(jet, {})
        indicators = [1.0 * (indices == k) for k in range(len(thresholds) + 1)]
        assign_to_thresholds = partial(_assign_to_thresholds, indicators)
        first = {0: -(jet.first[0] + jet.first[1])}
        first |= assign_to_thresholds(jet.first[0], jet.first[1])
        if order == 1:
            return Jet(jet.value, first)
        lower, mixed, upper = jet.second[0, 0], jet.second[0, 1], jet.second[1, 1]
        eta_lower, eta_upper = -(lower + mixed), -(upper + mixed)
        second = {(0, 0): -(eta_lower + eta_upper)}
        second |= {(0, k): term for k, term in assign_to_thresholds(eta_lower, eta_upper).items()}
        second |= {(k, k): term for k, term in assign_to_thresholds(lower, upper).items()}
        second |= {(k, k + 1): indicators[k] * mixed for k in range(1, len(thresholds))}
        if order == 2:
            return Jet(jet.value, first, second)
        terms = jet.third
        eta_eta_lower = terms[0, 0, 0] + 2 * terms[0, 0, 1] + terms[0, 1, 1]
        eta_eta_upper = terms[0, 0, 1] + 2 * terms[0, 1, 1] + terms[1, 1, 1]
        third = {(0, 0, 0): -(eta_eta_lower + eta_eta_upper)}
        for k, term in assign_to_thresholds(eta_eta_lower, eta_eta_upper).items():
            third[0, 0, k] = term
        for j, k in second:
            if j:
                third[0, j, k] = third[j, j, k] = third[j, k, k] = NOT_COMPUTED
        return Jet(jet.value, first, second, third)

    @property
    def compiled_batch_kernel(self) -> BatchKernel:
        if self.link.name != "logit":
            return self.batch_kernel
        return replace(
            self.batch_kernel, sum_rows=_sum_logit_rows, compute_scores=_compute_logit_scores
        )

    def _compute_log_interval_mass(
        self, lower: Value, upper: Value, has_lower: Value, has_upper: Value
    ) -> Value:
        # F(b) - F(a) = F(b) (1 - F(a)) (1 - odds(a) / odds(b)). Each factor is accurate in both
        # tails, where the difference cancels catastrophically.
        link = self.link
        log_survival, log_cdf = link.compute_log_complement(lower), link.compute_log_mean(upper)
        if link.name == "logit":
            log_odds_ratio = lower - upper
        else:
            lower_log_odds = link.compute_log_mean(lower) - log_survival
            log_odds_ratio = lower_log_odds - (log_cdf - link.compute_log_complement(upper))
        log_odds_ratio = log_odds_ratio - 1000.0 * ~(has_lower & has_upper)
        return log_survival * has_lower + log_cdf * has_upper + log1mexp(log_odds_ratio)

    def recessions(self, y: Array) -> list[Recession]:
        # Threshold k is the upper bound of category k - 1 and the lower bound of category k.
        return [
            Recession(y == category, {0: -sign, k: sign})
            for k in range(1, len(self.levels))
            for category, sign in ((k - 1, 1.0), (k, -1.0))
        ]

    def _compute_cumulative_probabilities(self, parameters: Parameters) -> list[Value]:
        return [self.link.mean(threshold - parameters[0]) for threshold in parameters[1:]]

    def compute_probabilities(self, parameters: Parameters) -> list[Value]:
        bounds = [threshold - parameters[0] for threshold in parameters[1:]]
        if self.link.name == "logit":
            cdf, survival = zip(*map(_compute_logistic_tails, bounds), strict=True)
            factors = [-np.expm1(low - high) for low, high in pairwise(parameters[1:])]
            interior = [cdf[k + 1] * (survival[k] * factor) for k, factor in enumerate(factors)]
        else:
            cdf = tuple(map(self.link.mean, bounds))
            survival = tuple(map(self.link.compute_complement, bounds))
            interior = [
                cdf[k + 1] * survival[k] - cdf[k] * survival[k + 1] for k in range(len(bounds) - 1)
            ]
        return [cdf[0], *interior, survival[-1]]

    @property
    def _has_numeric_levels(self) -> bool:
        return not any(isinstance(level, str | bool) for level in self.levels)

    @property
    def scores(self) -> Array:
        """The categories if they are numeric, and otherwise their ranks from 1."""
        ranks = range(1, len(self.levels) + 1)
        return np.array(self.levels if self._has_numeric_levels else ranks, float)

    def to_mean_scale(self, y: Array) -> Array:
        return self.scores[y.astype(np.intp)]

    def mean(self, parameters: Parameters) -> Value:
        cumulative = self._compute_cumulative_probabilities(parameters)
        pairs = zip(np.diff(self.scores).tolist(), cumulative, strict=True)
        return self.scores[-1] - sum(increment * probability for increment, probability in pairs)

    def variance(self, parameters: Parameters) -> Value:
        mean = self.mean(parameters)
        pairs = zip(self.scores, self.compute_probabilities(parameters), strict=True)
        return sum(probability * np.square(score - mean) for score, probability in pairs)

    def build_response(
        self, part: str | None, outcomes: Sequence[Level] | None
    ) -> ResponseFunction:
        label = self.outcome.label
        if part is None:
            return self.build_category_response(
                f"probability of each category of {label}",
                self.compute_probabilities,
                outcomes or self.levels,
            )
        validate_choice("part", part, ("cumulative", "score"), prefix="For the ordinal family, ")
        if part == "cumulative":
            return self.build_category_response(
                f"probability that {label} is at or below each category",
                lambda values: [*self._compute_cumulative_probabilities(values), 0 * values[0] + 1],
                outcomes or self.levels[:-1],
            )
        if outcomes is not None:
            raise RequestError(
                t"{Option('part', 'score')} averages over the categories, so omit "
                t"{Option('outcome')}."
            )
        description = f"expected score of {label}"
        if not self._has_numeric_levels:
            description += f" (its categories scored 1 to {len(self.levels)})"
        return ResponseFunction(
            description,
            lambda parameters: [self.mean(parameters)],
            low=self.scores.min(),
            high=self.scores.max(),
        )

    def format_summary_items(self) -> list[tuple[str, str]]:
        return [("Order", " < ".join(map(format_level, self.levels)))]


def _assign_to_thresholds(indicators: list[Array], lower: Value, upper: Value) -> dict[int, Value]:
    """Map derivatives in each row's two bounds to derivatives in the thresholds."""
    return {k: indicators[k] * lower + indicators[k - 1] * upper for k in range(1, len(indicators))}


def _split_logit_rows(y: Array, parameters: Parameters) -> tuple[IntArray, Array, Array, Array]:
    """Return the categories, the lower and the upper bounds, and each category's width.

    Under the logit link, a row's likelihood is that of a failure at its lower bound and a success
    at its upper bound, times ``1 - exp(-width)``. The outer categories are infinitely wide.
    """
    (eta, *thresholds), indices = parameters, y.astype(np.intp)
    table, widths = np.hstack(thresholds), np.full((len(eta), len(thresholds) + 1), np.inf)
    widths[:, 1:-1] = np.diff(table)
    lower, upper = (table.take(x, 1, mode="clip") - eta for x in (indices - 1, indices))
    return indices, lower, upper, widths


def _sum_logit_rows(y: Array, parameters: Parameters, weight: Array | None) -> Array:
    indices, lower, upper, widths = _split_logit_rows(y, parameters)
    weights, count = np.ones(len(y)) if weight is None else weight, widths.shape[1]
    totals: Array = log1mexp(-widths) @ np.bincount(indices, weights, count)
    totals += logit_kernel.sum_rows(np.zeros(len(y)), [lower], weights * (indices > 0))
    totals += logit_kernel.sum_rows(np.ones(len(y)), [upper], weights * (indices < count - 1))
    return totals


def _compute_logit_scores(y: Array, parameters: Parameters) -> dict[int, Value]:
    indices, lower, upper, widths = _split_logit_rows(y, parameters)
    indicators = [1.0 * (indices == k) for k in range(widths.shape[1])]
    lower = logit_kernel.compute_scores(np.zeros(len(y)), [lower])[0] * (1 - indicators[0])
    upper = logit_kernel.compute_scores(np.ones(len(y)), [upper])[0] * (1 - indicators[-1])
    slopes = (1 / np.expm1(widths)).take(indices, 1)
    return {0: -(lower + upper)} | _assign_to_thresholds(indicators, lower - slopes, upper + slopes)


def _compute_logistic_tails(x: Value) -> tuple[Value, Value]:
    """Return the logistic distribution function and its complement, from one exponential."""
    odds = np.exp(get_value(x))
    cdf, survival = 1 / (1 + 1 / odds), 1 / (1 + odds)
    if not isinstance(x, Jet):
        return cdf, survival
    density = cdf * survival
    return (
        apply_chain_rule(
            x, cdf, density, lambda: density * (survival - cdf), lambda: density * (1 - 6 * density)
        ),
        apply_chain_rule(
            x,
            survival,
            -density,
            lambda: density * (cdf - survival),
            lambda: density * (6 * density - 1),
        ),
    )
