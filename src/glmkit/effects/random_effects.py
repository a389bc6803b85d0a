"""The targets of a mixed model: marginal over its random effects, conditional, or at zero."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

import numpy as np

from glmkit.array_types import Array
from glmkit.config import get_execution_options
from glmkit.data.columns import Frame
from glmkit.effects.group_designs import GroupEffects
from glmkit.effects.loadings import LoadingSpecification
from glmkit.effects.marginal_tables import interpolate_marginal_predictor
from glmkit.effects.normal_integration import (
    FULL_ACCURACY,
    MAX_QUADRATURE_DIMENSION,
    POSTERIOR_ACCURACY,
    SOBOL_POINT_COUNT,
    Accuracy,
    Covariances,
    compute_expectations,
)
from glmkit.effects.population import Population
from glmkit.effects.prediction_blocks import PredictionBlock
from glmkit.effects.softmax_integration import integrate_softmax
from glmkit.effects.targets import PredictionTarget, build_outcome_target
from glmkit.errors import Message, Option, RequestError
from glmkit.families.links import IDENTITY, LINKS, LOG, Link, SymmetricLink
from glmkit.families.multinomial import Multinomial
from glmkit.families.records import Parameters, ResponseFunction
from glmkit.families.two_part import TwoPartFamily
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.encoded_terms import list_groupings
from glmkit.formula.syntax import Name
from glmkit.jets import Value, get_partials, get_value, seed_jets
from glmkit.model.outcome_transform import OutcomeTransform
from glmkit.model.specification import ColumnType

_DESCRIPTIONS = {
    "marginal": "integrated over their distribution, for population averages",
    "conditional": "each group's own, with their uncertainty",
    "zero": "a group at the center of their distribution",
}
RANDOM_EFFECTS = tuple(_DESCRIPTIONS)

# The link of a marginal mean, from the mean and the variance of the linear predictor.
_MARGINAL_PREDICTORS: dict[Link, Callable[[Value, Value], Value]] = {
    LOG: lambda eta, variance: eta + _limit_exponent(variance / 2),
    LINKS["probit"]: lambda eta, variance: eta / np.sqrt(1 + variance),
    LINKS["sqrt"]: lambda eta, variance: np.sqrt(np.square(eta) + variance),
}
# A predictor this many standard deviations from a bound has a negligible probability beyond it.
_MIN_BOUND_DISTANCE = 8.0
# The exponential of this is about 1e108, whose square is finite after any usual linear predictor.
_MAX_EXPONENT = 250.0
# Above this logarithm of a mean count, a two-part family's mean is proportional to the count's.
_MAX_LOG_COUNT = 140.0
# The measured errors of `integrate_softmax`, by the number of linear predictors.
_SOFTMAX_ERRORS = {
    2: "0.0001 at standard deviations up to 5",
    3: "0.0001 at standard deviations of 1, and 0.001 at 3",
}
_ALTERNATIVES = Message(
    t"{Option('random_effects', 'conditional')} for fitted groups, or "
    t"{Option('random_effects', 'zero')}"
)


def _limit_exponent(exponent: Value) -> Value:
    """Continue ``exponent`` logarithmically above `_MAX_EXPONENT`, which preserves its order.

    One draw of a heavy-tailed standard deviation can make a lognormal mean overflow. A difference
    of two such means would be NaN, although the median and the interval of the draws exist.
    """
    if not np.any(is_large := get_value(exponent) > _MAX_EXPONENT):
        return exponent
    return np.where(is_large, _MAX_EXPONENT + np.log1p(exponent - _MAX_EXPONENT), exponent)


def describe_random_effects(choice: str) -> str:
    """Return the note that says which of `RANDOM_EFFECTS` a result uses."""
    return f"Random effects: {choice} ({_DESCRIPTIONS[choice]})."


def apply_random_effects(
    target: PredictionTarget,
    model: FittedModel,
    choice: str,
    transform: OutcomeTransform | None = None,
) -> PredictionTarget:
    """Convert a ``target`` of the fixed effects to the one that ``choice`` selects.

    With a ``transform``, the result is the mean of the untransformed outcome. The population of the
    result must have its specification.
    """
    target = _add_group_effects(target, model, choice)
    if transform is not None and not transform.is_affine:
        return _build_outcome_target(target, transform, choice)
    response = target.response
    is_linear = response.predictor_index is not None and response.link == IDENTITY
    if choice != "zero" and target.checks_domain and not is_linear:
        target = _build_integrated_target(target, model, choice)
    return target if transform is None else build_outcome_target(target, transform, None)


def build_moment_target(
    model: FittedModel, choice: str, compute: Callable[..., Sequence[Value]], output_count: int
) -> PredictionTarget:
    """Build the target whose ``output_count`` values ``compute`` gives from the `RowMoments`."""
    specification = LoadingSpecification.from_specification(model.specification, choice != "zero")
    response = ResponseFunction(
        "moments",
        lambda inputs: compute(specification.compute_moments(inputs, choice == "conditional")),
        outcomes=tuple(range(output_count)),
    )
    target = PredictionTarget(specification=specification, response=response, checks_domain=False)
    return _add_group_effects(target, model, choice)


def _add_group_effects(
    target: PredictionTarget, model: FittedModel, choice: str
) -> PredictionTarget:
    """Add the note on ``choice``, and for "conditional" the effects and the grouping columns."""
    target = replace(target, notes=(describe_random_effects(choice), *target.notes))
    if choice != "conditional":
        return target
    effects, specification = GroupEffects.from_model(model), target.specification
    types = dict.fromkeys(specification.grouping_columns, ColumnType())
    for factor in effects.structure.factors:
        for variable in factor.grouping.variables:
            if isinstance(variable.expression, Name):
                types[variable.expression.name] = ColumnType(levels=variable.levels)
    types = specification.column_types | types | specification.column_types
    return replace(
        target, specification=replace(specification, column_types=types), group_effects=effects
    )


def _build_integrated_target(
    target: PredictionTarget, model: FittedModel, choice: str
) -> PredictionTarget:
    """Build the target that integrates over the effects of the levels that are not known."""
    specification = LoadingSpecification.from_specification(target.specification)
    response, family = target.response, specification.family
    probe = seed_jets([*np.ones((len(family.predictors), 1)), *model.scalars], 1)
    outputs = response.compute([*probe, *[np.ones(1)] * response.is_trial_dependent])
    integrated = _IntegratedResponse(
        specification=specification,
        response=response,
        is_conditional=choice == "conditional",
        used_indices={k for output in outputs for k in get_partials(output)},
        accuracy=POSTERIOR_ACCURACY if model.estimator.is_bayesian else FULL_ACCURACY,
    )
    notes, reason = target.notes, "the integral over the random effects does not converge"
    if integrated.has_pole:
        reason = Message(
            t"the {family.link.name} link is infinite at a linear predictor of 0, so there is no "
            t"mean over normal random effects"
        )
        roots = (block.get_root(model.parameters) for block in specification.blocks)
        if choice == "marginal" and any(root.any() for root in roots):
            raise RequestError(
                t"There is no marginal mean: {reason}.\nUse {_ALTERNATIVES}, or "
                t"{Option('scale', 'link')}; or refit with {Option('link', 'log')}."
            )
        reason = Message(t"{reason} (use {_ALTERNATIVES})")
    elif family.domain.is_bounded:
        reason = Message(
            t"the random effects give invalid means a positive probability (use {_ALTERNATIVES})"
        )
    predictors = {x.predictor_index for block in specification.blocks for x in block.effects}
    if not isinstance(family, TwoPartFamily):
        count = len(predictors.intersection(integrated.used_indices))
        notes = (*notes, *_describe_accuracy(count, integrated.accuracy))
    return replace(
        target,
        integral_tolerance=0.0 if integrated.closed_form else integrated.accuracy.tolerance,
        specification=specification,
        response=replace(response, compute=integrated.compute, predictor_index=None),
        linked_response=None if response.predictor_index is None else integrated.compute_linked,
        notes=notes,
        undefined_reasons=(*target.undefined_reasons, reason),
    )


def _describe_accuracy(dimension: int, accuracy: Accuracy) -> tuple[str, ...]:
    """Return a note on an integral over ``dimension`` predictors, if its error can be visible."""
    subject = f"An integral over the effects of {dimension} linear predictors"
    if dimension > 1 and not accuracy.is_strict:
        default = "0.0004 at standard deviations of 1, and 0.004 at 3"
        errors = _SOFTMAX_ERRORS.get(dimension, default)
        return (f"{subject} gives each draw of a probability an error of up to about {errors}.",)
    note = (
        f"{subject} uses {SOBOL_POINT_COUNT:,} quasi-random points, so a probability has an "
        "error of about 0.0001 at standard deviations of 1, and up to 0.002 at 3."
    )
    return (note,) * (dimension > MAX_QUADRATURE_DIMENSION)


@dataclass(frozen=True, eq=False, kw_only=True)
class _IntegratedResponse:
    """The mean of a ``response``, which reads the row parameters ``used_indices``."""

    specification: LoadingSpecification
    response: ResponseFunction
    is_conditional: bool
    used_indices: Collection[int]
    accuracy: Accuracy

    @cached_property
    def has_pole(self) -> bool:
        """Whether the mean is infinite at a linear predictor of 0, as under an inverse link."""
        with np.errstate(all="ignore"):
            return bool(np.isinf(self.specification.family.link.mean(np.zeros(1))).all())

    @property
    def closed_form(self) -> Callable[[Value, Value], Value] | None:
        """The item of `_MARGINAL_PREDICTORS` for the response, if it has one."""
        is_inverse_link = self.response.predictor_index is not None
        return _MARGINAL_PREDICTORS.get(self.response.link) if is_inverse_link else None

    def _is_tabulated(self, inputs: Parameters) -> bool:
        """Whether a table of the marginal link applies, and enough draws and rows repay it."""
        if self.accuracy.is_strict or self.has_pole or self.specification.family.domain.is_bounded:
            return False
        size = np.size(get_value(inputs[self.response.predictor_index or 0]))
        return size >= get_execution_options().min_tabulated_integrals

    @property
    def _has_thresholds(self) -> bool:
        """Whether the response is linear in a symmetric link's means at each threshold."""
        family = self.specification.family
        is_ordinal = bool(family.scalars) and all(scalar.threshold for scalar in family.scalars)
        return is_ordinal and isinstance(family.link, SymmetricLink)

    def _integrate_thresholds(self, parameters: Parameters, variance: Value) -> Sequence[Value]:
        """Evaluate the response at the thresholds that give its marginal probabilities."""
        link, (eta, *thresholds) = self.specification.family.link, parameters
        compute = _MARGINAL_PREDICTORS.get(link, partial(interpolate_marginal_predictor, link))
        return self.response.compute([0.0, *(compute(x - eta, variance) for x in thresholds)])

    def _split_inputs(self, inputs: Parameters) -> tuple[list[Value], Covariances]:
        """Return the family's parameters and the covariances that affect the response."""
        parameters, covariances, _ = self.specification.compute_moments(inputs, self.is_conditional)
        return parameters, {
            pair: entry for pair, entry in covariances.items() if pair[0] in self.used_indices
        }

    def compute(self, inputs: Parameters) -> Sequence[Value]:
        """Compute the mean of each of the response's outputs."""
        is_tabulated = self._is_tabulated(inputs)
        if self.closed_form or (is_tabulated and self.response.predictor_index is not None):
            return [self.response.link.mean(self.compute_linked(inputs)[0])]
        parameters, covariances = self._split_inputs(inputs)

        def integrate() -> Sequence[Value]:
            has_closed_form = self.specification.family.link in _MARGINAL_PREDICTORS
            if (is_tabulated or has_closed_form) and self._has_thresholds:
                return self._integrate_thresholds(parameters, covariances[0, 0])
            return self._integrate(parameters, covariances)

        return _select_by_variance(
            covariances, integrate, partial(self.response.compute, parameters)
        )

    def compute_linked(self, inputs: Parameters) -> Sequence[Value]:
        """Compute the link of the mean, if the response is the inverse link of one predictor."""
        (parameters, covariances), k = self._split_inputs(inputs), self.response.predictor_index
        assert k is not None

        def integrate() -> list[Value]:
            mean, variance = parameters[k], covariances[k, k]
            if self.closed_form is not None:
                eta = self.closed_form(mean, variance)
                return [self.specification.family.domain.mask_outside(k, eta)]
            if self._is_tabulated(inputs):
                return [interpolate_marginal_predictor(self.response.link, mean, variance)]
            return [self.response.link.predictor(self._integrate(parameters, covariances)[0])]

        return _select_by_variance(covariances, integrate, lambda: [parameters[k]])

    def _integrate(self, parameters: Parameters, covariances: Covariances) -> Sequence[Value]:
        family, compute = self.specification.family, self.response.compute
        if self.has_pole:
            return [np.nan * output for output in compute(parameters)]
        if isinstance(family, Multinomial) and not self.accuracy.is_strict:
            levels = [family.reference, *(x.label for x in family.predictors)]
            probabilities = integrate_softmax(parameters, covariances)
            return [probabilities[levels.index(x)] for x in self.response.outcomes or ()]
        if isinstance(family, TwoPartFamily) and (0, 0) in covariances:
            return self._integrate_two_parts(family.zero_part_link, parameters, covariances)
        parameters = list(parameters)
        for bound in family.domain.bounds:
            k = bound.predictor_index
            deviation = np.sqrt(get_value(covariances.get((k, k), 0.0)))
            is_valid = bound.compute_margin(parameters) >= _MIN_BOUND_DISTANCE * deviation
            parameters[k] = parameters[k] + np.where(is_valid, 0.0, np.nan)
        return compute_expectations(
            lambda values: compute(family.domain.clip(values)),
            parameters,
            covariances,
            # The units of a bounded predictor are the outcome's.
            np.inf if family.domain.is_bounded else 1.0,
            self.accuracy,
        )

    def _integrate_two_parts(
        self, zero_link: Link, parameters: Parameters, covariances: Covariances
    ) -> list[Value]:
        """Integrate over the effects of a count part, and any independent ones of a zero part.

        Every response is linear in the zero part's probability, so each integral has one dimension.
        """
        if (1, 1) not in covariances:
            return self._integrate_count_part(parameters, covariances[0, 0])
        probability, complement = compute_expectations(
            lambda values: [zero_link.mean(values[0]), zero_link.compute_complement(values[0])],
            [parameters[1]],
            {(0, 0): covariances[1, 1]},
            accuracy=self.accuracy,
        )
        high, low = (
            self._integrate_count_part([parameters[0], limit, *parameters[2:]], covariances[0, 0])
            for limit in (zero_link.saturation_distance, -zero_link.saturation_distance)
        )
        return [probability * a + complement * b for a, b in zip(high, low, strict=True)]

    def _integrate_count_part(self, parameters: Parameters, variance: Value) -> list[Value]:
        """Integrate over the first predictor, which is the logarithm of a mean count.

        An unbounded response grows as that mean does, so its mass is far in the normal tail. It is
        divided by the mean, and integrated under the exponentially tilted distribution.
        """
        compute, covariances = self.response.compute, {(0, 0): variance}
        if np.isfinite(self.response.high):
            return compute_expectations(compute, parameters, covariances, accuracy=self.accuracy)

        def compute_ratios(values: Parameters) -> list[Value]:
            eta = np.minimum(values[0], _MAX_LOG_COUNT)
            return [output * np.exp(-eta) for output in compute([eta, *values[1:]])]

        tilted = [parameters[0] + variance, *parameters[1:]]
        ratios = compute_expectations(compute_ratios, tilted, covariances, accuracy=self.accuracy)
        mean = np.exp(_MARGINAL_PREDICTORS[LOG](parameters[0], variance))
        return [ratio * mean for ratio in ratios]


def _select_by_variance(
    covariances: Covariances,
    integrate: Callable[[], Sequence[Value]],
    evaluate: Callable[[], Sequence[Value]],
) -> Sequence[Value]:
    """Return the result of ``evaluate`` in the rows without variance, and else ``integrate``."""
    is_random = reduce(np.logical_or, (get_value(x) != 0 for x in covariances.values()), False)
    if not np.any(is_random):
        return evaluate()
    if np.all(is_random):
        return integrate()
    return [np.where(is_random, a, b) for a, b in zip(integrate(), evaluate(), strict=True)]


def _build_outcome_target(
    target: PredictionTarget, transform: OutcomeTransform, choice: str
) -> PredictionTarget:
    """Build the mean of the untransformed outcome, over normal residuals and unknown effects."""
    if not target.specification.family.is_linear_normal:
        raise RequestError(
            t"In a model with group-level terms, {Option('scale', 'outcome')} needs the gaussian "
            t"family with the identity link.\nFit {transform.argument_label} itself, or omit "
            t"{Option('scale')}."
        )
    specification = LoadingSpecification.from_specification(target.specification, choice != "zero")
    has_weights = specification.weight_columns.weights is not None

    def compute_mean(inputs: Parameters) -> list[Value]:
        moments = specification.compute_moments(inputs, choice == "conditional")
        eta, variance = moments.parameters[0], np.exp(moments.log_dispersion)
        if has_weights:
            variance = variance / np.nan_to_num(moments.parameters[-1], nan=1.0)
        variance = variance + moments.covariances.get((0, 0), 0.0)
        if transform.shifted_log is not None:
            slope = transform.shifted_log[0]
            return [transform.invert(eta + slope * _limit_exponent(variance / (2 * slope**2)))]
        return compute_expectations(
            lambda values: [transform.invert(values[0])], [eta], {(0, 0): variance}, np.inf
        )

    note = (
        f"Arithmetic means of {transform.argument_label}, retransformed from {transform.label} "
        "with the model's normal distribution of the residuals."
    )
    if has_weights:
        note += " A row without a precision weight has a weight of 1."
    inverted = build_outcome_target(target, transform, None)
    return replace(
        inverted,
        specification=specification,
        response=replace(inverted.response, compute=compute_mean),
        takes_precision=has_weights,
        notes=(*target.notes, note),
        undefined_reasons=(f"the normal distribution exceeds the range of {transform.label}",),
    )


def describe_new_groups(population: Population, fixed_names: Collection[str]) -> tuple[str, ...]:
    """Return a note for each grouping whose level is unknown in some rows of ``population``.

    The rows are not counted for a grouping that reads one of ``fixed_names``.
    """
    groupings = list_groupings(population.specification.parts)
    counted = [x for x in groupings if not any(name in fixed_names for name in x.columns)]

    def count_rows(frame: Frame) -> Array:
        mixtures = (PredictionBlock(frame=frame).encode_groups(x, {}) for x in counted)
        return np.array([len(frame), *((mixture.levels < 0).sum() for mixture in mixtures)])

    row_count, *counts = population.frames.sum(count_rows).tolist()
    notes = [
        f"The result is marginal over the effects of {grouping.label} in {count:,} of "
        f"{row_count:,} row{'s' * (row_count > 1)}, whose level is "
        f"{'new, missing or not given' if grouping.has_levels else 'not in the saved model'}."
        for grouping, count in zip(counted, counts, strict=True)
        if count
    ]
    return (
        *notes,
        *(
            f"The result is marginal over the effects of {x.label} for a combination that the fit "
            "does not have."
            for x in groupings
            if x not in counted and len(x.columns) > 1
        ),
    )
