"""Prediction targets: the function of a row's parameters that is predicted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from glmkit.effects.loadings import LoadingSpecification
from glmkit.errors import Option, RequestError, validate_choice
from glmkit.families import Family
from glmkit.families.links import IDENTITY, LOG, LOGIT, Link
from glmkit.families.records import Parameters, ResponseFunction
from glmkit.formula.encoded_terms import collect_columns, list_variables
from glmkit.jets import Value
from glmkit.model.outcome_transform import OutcomeTransform, find_outcome_transform
from glmkit.model.specification import ModelSpecification

if TYPE_CHECKING:
    from glmkit.effects.group_designs import GroupEffects
    from glmkit.inference.smearing import SmearingBasis

SCALES = ("response", "outcome", "link", "rate")
_LINKS_BY_RANGE = {(0.0, np.inf): LOG, (0.0, 1.0): LOGIT}


@dataclass(frozen=True, eq=False, kw_only=True)
class PredictionTarget:
    """A model and the ``response`` function that is predicted from it.

    Attributes
    ----------
    part
        The value of ``part=``, on the response scale.
    checks_domain
        Whether a linear predictor outside its domain gives NaN. False on the link scale.
    is_observation_mean
        Whether the response is the mean of a new observation, as a prediction interval requires.
    transform
        The outcome's transformation, if the response is on that transformed scale.
    takes_precision
        Whether the response takes each row's precision weight (NaN if absent) as its last input.
    notes, undefined_reasons
        Notes for the result, and further reasons why a prediction can be NaN.
    nested_columns
        For each factor that is part of a nesting, the factors whose proportions depend on it.
    group_effects
        The effects that are added to the linear predictors of a conditional prediction.
    linked_response
        The link of a response that has no ``predictor_index``, if it can be computed directly.
    integral_tolerance
        The relative error of any integral over random effects in the response.
    """

    specification: ModelSpecification
    response: ResponseFunction
    part: str | None = None
    checks_domain: bool = True
    is_observation_mean: bool = False
    transform: OutcomeTransform | None = None
    takes_precision: bool = False
    notes: tuple[str, ...] = ()
    undefined_reasons: tuple[str, ...] = ()
    nested_columns: Mapping[str, frozenset[str]] = field(default_factory=dict)
    group_effects: GroupEffects | None = None
    linked_response: Callable[[Parameters], Sequence[Value]] | None = None
    integral_tolerance: float = 0.0

    def find_linked_response(self) -> Callable[[Parameters], Sequence[Value]] | None:
        """Return the function for the link of the response, if it needs no inverse link."""
        if (k := self.response.predictor_index) is None:
            return self.linked_response
        return lambda parameters: [parameters[k]]

    @property
    def takes_row_weights(self) -> bool:
        """Whether the response depends on each row's trials or precision weight."""
        return self.response.is_trial_dependent or self.takes_precision

    @property
    def takes_new_fractions(self) -> bool:
        """Whether the response takes `ConditionalDesign.new_fractions` as its last inputs."""
        is_integrated = isinstance(self.specification, LoadingSpecification)
        return is_integrated and self.group_effects is not None

    @property
    def outcome_count(self) -> int:
        """The number of predictions for each row."""
        return len(self.response.outcomes or (None,))


def get_range_link(low: float, high: float) -> Link:
    """Return the log link for (0, inf), the logit for (0, 1), and otherwise the identity."""
    return _LINKS_BY_RANGE.get((low, high), IDENTITY)


def build_prediction_target(
    specification: ModelSpecification, scale: str, part: str | None, outcome: Any
) -> PredictionTarget:
    """Build the target that ``scale=``, ``part=`` and ``outcome=`` select.

    For ``scale="outcome"`` this is the mean before retransformation: see `build_outcome_target`.
    """
    validate_choice("scale", scale, SCALES)
    target, family = _build_base_target(specification, scale, part, outcome), specification.family
    response = target.response
    # A probability, as of a zero in a two-part family, is unaffected by the outcome's scale.
    is_probability = outcome is not None or (
        (response.low, response.high) == (0, 1) and family.support.bounds != (0, 1)
    )
    if is_probability or (scale == "link" and family.link != IDENTITY):
        return target
    return replace(target, transform=find_outcome_transform(specification))


def _build_base_target(
    specification: ModelSpecification, scale: str, part: str | None, outcome: Any
) -> PredictionTarget:
    """Build the target without its ``transform``. ``scale`` is one of `SCALES`."""
    family = specification.family
    if scale == "link":
        if outcome is not None:
            raise RequestError(
                t"{Option('outcome')} selects probabilities, which have no link scale. "
                t"Omit {Option('scale', 'link')}."
            )
        response = _build_linear_response(family, part)
        return PredictionTarget(specification=specification, response=response, checks_domain=False)
    is_single = isinstance(outcome, str) or not np.iterable(outcome)
    outcomes = None if outcome is None else [outcome] if is_single else list(outcome)
    response = family.build_response(part, outcomes)
    if scale == "rate":
        description = f"{response.description} per unit of exposure"
        return PredictionTarget(
            specification=_remove_exposure(specification),
            response=replace(response, description=description),
        )
    return PredictionTarget(
        specification=specification,
        response=response,
        part=part,
        is_observation_mean=outcome is None and part in (family.observation_part, "mean"),
    )


def _build_linear_response(family: Family, part: str | None) -> ResponseFunction:
    """Return the linear predictors of one ``part`` of the formula; by default, of the first."""
    names, predictors = family.part_names, family.predictors
    if part is not None:
        prefix = f"On the link scale of the {family.name} family, "
        validate_choice("part", part, names, prefix=prefix)
    part_index = 0 if part is None else names.index(part)
    selected = {k: spec for k, spec in enumerate(predictors) if spec.part_index == part_index}
    labels = [spec.label for spec in selected.values() if spec.label_column == "outcome"]
    return ResponseFunction(
        f"linear predictor of {family.outcome.label}",
        lambda parameters: [parameters[k] for k in selected],
        outcomes=tuple(label for label in labels if label is not None) or None,
    )


def _remove_exposure(specification: ModelSpecification) -> ModelSpecification:
    """Return the specification without its exposure or, if it has none, without its offsets."""
    first_part, *other_parts = specification.parts
    if not first_part.offsets or specification.family.link.name not in ("log", "cloglog"):
        raise RequestError(
            t"{Option('scale', 'rate')} requires a model with a log link and an exposure or offset."
            t"\nFit with {Option('exposure')}, or use {Option('scale', 'response')}."
        )
    # An offset beside an exposure is a known effect, and is retained.
    exposures = specification.find_argument_offsets("exposure") or first_part.offsets
    offsets = tuple(offset for offset in first_part.offsets if offset not in exposures)
    parts = (replace(first_part, offsets=offsets), *other_parts)
    names = collect_columns(list_variables(parts))
    column_types = {k: v for k, v in specification.column_types.items() if k in names}
    return replace(specification, parts=parts, column_types=column_types)


def build_outcome_target(
    target: PredictionTarget, transform: OutcomeTransform, basis: SmearingBasis | None
) -> PredictionTarget:
    """Convert a mean on the transformed scale to the mean of the untransformed outcome.

    ``basis`` is None for an affine transformation, whose inverse commutes with the mean.
    """
    response = target.response
    low, high = transform.invert_bounds(np.array([response.low, response.high])).tolist()
    family = target.specification.family
    relabeled = replace(family, outcome=replace(family.outcome, label=transform.argument_label))
    inverted = replace(
        response,
        description=relabeled.build_response(target.part, None).description,
        link=get_range_link(low, high),
        low=low,
        high=high,
        predictor_index=None,
        compute=lambda inputs: [*map(transform.invert, response.compute(inputs))],
    )
    if basis is None:
        return replace(
            target,
            response=inverted,
            part=None,
            is_observation_mean=False,
            transform=None,
            linked_response=None,
        )
    note = (
        f"Arithmetic means of {transform.argument_label}, retransformed from {transform.label} by "
        "Duan's smearing estimate, which assumes that all rows have one distribution of Pearson "
        "residuals. Standard errors include the estimation of that distribution."
    )
    has_weights = target.specification.weight_columns.weights is not None
    if has_weights:
        note += " A row without a precision weight has the average variance of the fitted rows."
    return PredictionTarget(
        specification=basis.extended_specification,
        response=replace(inverted, compute=basis.compute_mean),
        takes_precision=has_weights,
        notes=(note,),
        undefined_reasons=(
            f"the prediction plus some residual is outside the range of {transform.label}",
        ),
    )


def build_log_target(target: PredictionTarget, log_slope: float) -> PredictionTarget:
    """Convert a mean of ``log_slope * log(y) + b`` to that of ``log(y)``, up to a constant."""
    response = target.response
    rescaled = replace(
        response, compute=lambda inputs: [mean / log_slope for mean in response.compute(inputs)]
    )
    return replace(target, response=rescaled)
