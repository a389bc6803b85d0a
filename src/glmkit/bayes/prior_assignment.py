"""The prior of each parameter: the user's, or a weakly informative one on the scale of the data.

The defaults follow Gelman, Hill and Vehtari, Regression and Other Stories, 2020, section 9.5.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.covariance_priors import CovariancePrior, iter_covariance_slots
from glmkit.bayes.flat_sd_priors import validate_flat_sd_priors
from glmkit.bayes.prior_scales import (
    DEFAULT_SCALE,
    OutcomeScales,
    compute_column_moments,
    compute_outcome_scales,
    compute_prior_multipliers,
)
from glmkit.bayes.prior_slots import ParameterPrior, PriorSlot, disambiguate_key
from glmkit.bayes.priors import LKJ, Exponential, Normal, Prior, StudentT, to_prior
from glmkit.errors import DataError, Option, RequestError, format_list, format_suggestion
from glmkit.execution.blocks import Blocks
from glmkit.fitting.problem import build_column_bases
from glmkit.model.basis import WorkingBasis
from glmkit.model.block import ModelBlock
from glmkit.model.model_data import ModelData
from glmkit.model.specification import ModelSpecification

# The value of priors=: one prior for all the slopes, priors by key, or None for the defaults.
type PriorArgument = Prior | str | Mapping[str, Prior | str] | None

_TERM_BY_COVARIANCE_KEY = {"sd": "(1 | g)", "cor": "(1 + x | g)"}


@dataclass(frozen=True, eq=False)
class PriorSet:
    """The priors of a model.

    Attributes
    ----------
    parameter_priors, column_means
        For the model without its group-level terms, the prior of each sampled parameter, and the
        mean of each raw parameter's column.
    covariance_priors
        One for each block of correlated random effects.
    """

    parameter_priors: tuple[ParameterPrior, ...]
    column_means: Array
    covariance_priors: tuple[CovariancePrior, ...] = ()

    @property
    def entries(self) -> list[ParameterPrior]:
        """All the priors. Their names are unique."""
        blocks = (entry for prior in self.covariance_priors for entry in prior.entries)
        return [*self.parameter_priors, *blocks]

    @property
    def flat_priors(self) -> list[ParameterPrior]:
        """The improper priors among ``parameter_priors``."""
        return [entry for entry in self.parameter_priors if not entry.prior.is_proper]

    def compute_centering_shifts(self, specification: ModelSpecification, points: Array) -> Array:
        """Return the shifts of raw ``points`` to intercepts and thresholds at the column means."""
        layout, shifts = specification.parameter_layout, np.zeros_like(points)
        predictor_slices = layout.slices[: len(layout.part_indices)]
        by_intercept = {s.start: s for s in predictor_slices if s.stop > s.start}
        for entry in self.parameter_priors:
            if entry.is_centered:
                # A threshold is subtracted from the first linear predictor.
                columns = by_intercept.get(entry.index, predictor_slices[0])
                slopes = slice(columns.start + 1, columns.stop)
                shift = points[..., slopes] @ self.column_means[slopes]
                shifts[..., entry.index] = shift if entry.index in by_intercept else -shift
        return shifts


def find_wide_basis(model_data: ModelData) -> WorkingBasis | None:
    """Return the basis of all the columns if they outnumber the observations, and otherwise None.

    The priors then identify the model, and excluding the last columns would be arbitrary.
    """
    column_bases = build_column_bases(model_data.specification)
    column_count = max(len(basis.retained_indices) for basis in column_bases)
    if column_count <= model_data.row_counts.observation_count:
        return None
    return WorkingBasis(model_data.specification.family, tuple(column_bases))


def assign_priors(
    specification: ModelSpecification,
    rows: Blocks[ModelBlock],
    argument: PriorArgument,
    basis: WorkingBasis,
    should_validate_keys: bool,
    *,
    is_prior_only: bool = False,
) -> PriorSet:
    """Assign a prior to each parameter that ``basis`` retains, from the ``argument`` priors=.

    With ``should_validate_keys``, a key that matches no parameter raises a `RequestError`.
    ``is_prior_only`` omits the tests of whether a posterior would be proper.
    """
    structure = specification.random_structure
    fixed = specification if structure is None else specification.drop_group_terms()
    means, deviations = compute_column_moments(fixed, rows)
    deviations /= compute_prior_multipliers(fixed, basis, rows, deviations)
    scales = compute_outcome_scales(fixed.family, rows)
    slots = list(_iter_coefficient_slots(fixed, deviations, scales))
    coefficient_keys = {key for slot in slots for key in slot.targets}
    slots += _iter_scalar_slots(fixed, scales, coefficient_keys)
    blocks = []
    if structure is not None:
        blocks = list(iter_covariance_slots(structure, rows, scales, coefficient_keys))
    all_slots = [*slots, *(slot for block in blocks for slot in block.slots)]
    valid_keys = dict.fromkeys(key for slot in all_slots for key in slot.targets)
    user_priors = _parse_prior_argument(argument, valid_keys, should_validate_keys)
    entries = [slot.resolve(user_priors) for slot in slots]
    aliased = set(basis.aliased_indices.tolist())
    priors = PriorSet(
        tuple(entry for entry in entries if entry.index not in aliased),
        means,
        tuple(block.resolve(user_priors) for block in blocks),
    )
    if not priors.entries:
        raise RequestError("The model has no parameters to sample. Add a term.")
    if scales.is_arbitrary:
        _validate_constant_outcome(fixed.family.outcome.label, priors, is_prior_only)
    if structure is not None and not is_prior_only:
        validate_flat_sd_priors(
            specification, rows, scales, priors.flat_priors, priors.covariance_priors
        )
    return priors


def _validate_constant_outcome(label: str, priors: PriorSet, is_prior_only: bool) -> None:
    """Raise an error, unless the outcome is a placeholder in a fit that does not use it."""
    subject = f"The outcome '{label}' is the same in every row, so it has no variance"
    if not is_prior_only:
        raise DataError(
            f"{subject} to model.\nCheck the column, and any filter that was applied to the data."
        )
    if names := [x.name for x in priors.entries if x.is_default and not isinstance(x.prior, LKJ)]:
        raise DataError(
            t"{subject} by which to scale the default priors.\nGive {Option('priors')} for "
            t"{format_list(names)}."
        )


def _parse_prior_argument(
    argument: PriorArgument, valid_keys: Collection[str], should_validate_keys: bool
) -> dict[str, Prior]:
    """Return the priors by key. A key matches one of ``valid_keys`` whatever its spaces."""
    if argument is None:
        return {}
    if not isinstance(argument, Mapping):
        prior = to_prior(argument)
        if isinstance(prior, LKJ):
            raise RequestError(
                t"A prior without a key is for the slopes, and {prior} is for correlations.\n"
                t"Give it in {Option('priors')} with the key 'cor'."
            )
        # By convention, "flat priors" include those of the intercepts.
        return dict.fromkeys(["slopes"] if prior.is_proper else ["slopes", "Intercept"], prior)
    priors: dict[str, Prior] = {}
    for key, value in argument.items():
        if key not in valid_keys and should_validate_keys:
            key = _match_key(key, valid_keys)
        if key in priors:
            raise RequestError(t"{Option('priors')} has two keys for {key}. Remove one.")
        priors[key] = to_prior(value)
    return priors


def _match_key(key: object, valid_keys: Collection[str]) -> str:
    """Return the valid key that differs from ``key`` only in its spaces, or raise an error."""
    matches = [name for name in valid_keys if name.replace(" ", "") == str(key).replace(" ", "")]
    if len(matches) == 1:
        return matches[0]
    advice = format_suggestion(key, valid_keys)
    if (kind := str(key).partition("(")[0]) in _TERM_BY_COVARIANCE_KEY and kind not in valid_keys:
        advice = f"It needs a group-level term such as {_TERM_BY_COVARIANCE_KEY[kind]}."
    raise RequestError(
        t"{Option('priors')} has the key {key!r}, which is not a term or parameter of this model. "
        t"{advice}"
    )


def _iter_coefficient_slots(
    specification: ModelSpecification, deviations: Array, outcome_scales: OutcomeScales
) -> Iterator[PriorSlot]:
    """Yield a slot for each coefficient, scaled by its column's entry in ``deviations``."""
    part_indices = specification.parameter_layout.part_indices
    for label in specification.coefficients:
        if label.predictor is None:
            continue
        scales = outcome_scales if label.predictor == 0 else OutcomeScales()
        first_term = specification.parts[part_indices[label.predictor]].terms[0]
        has_intercept = not first_term.variables
        if is_intercept := has_intercept and label.term == first_term.label:
            prior = Normal(scales.location, DEFAULT_SCALE * scales.unit)
        else:
            # With no intercept, the slopes determine the outcome's level as well as its spread.
            unit = scales.unit if has_intercept else np.hypot(scales.unit, scales.location)
            prior = Normal(0, DEFAULT_SCALE * unit / (deviations[label.index] or 1.0))
        default = ParameterPrior(
            name=label.name, index=label.index, prior=prior, is_centered=is_intercept
        )
        qualified_term = label.name.removesuffix(label.column) + label.term
        group = "Intercept" if is_intercept else "slopes"
        keys = [label.name, qualified_term, label.column, label.term, group]
        yield PriorSlot(default=default, targets=dict.fromkeys(keys, default))


def _iter_scalar_slots(
    specification: ModelSpecification, scales: OutcomeScales, coefficient_keys: set[str]
) -> Iterator[PriorSlot]:
    """Yield the slots of the scalars and of sigma. A key that a term has is parenthesized."""
    family, layout = specification.family, specification.parameter_layout

    def disambiguate_name(entry: ParameterPrior) -> ParameterPrior:
        return replace(entry, name=disambiguate_key(entry.name, coefficient_keys))

    # Evaluating the hook at distinct values identifies the quantities that are exp(scalar).
    test_values = np.linspace(0.3, 0.7, len(family.scalars))
    auxiliary = family.auxiliary(list(test_values))
    for k, scalar in enumerate(family.scalars):
        index = layout.slices[len(family.predictors) + k].start
        if len(family.predictors) + k in family.threshold_indices:
            prior: Prior = StudentT(3, 0, DEFAULT_SCALE)
            default = ParameterPrior(name=scalar.name, index=index, prior=prior, is_centered=True)
            keys = [scalar.name, "thresholds", "Intercept"]
            yield PriorSlot(default=default, targets=dict.fromkeys(keys, default))
            continue
        prior = Normal(scales.scalars[k] if scales.scalars else 0, DEFAULT_SCALE)
        default = ParameterPrior(name=scalar.name, index=index, prior=prior)
        exponentials = [
            replace(default, name=name, is_log_scale=True)
            for name, value in auxiliary.items()
            if np.isclose(value, np.exp(test_values[k]))
        ]
        targets = map(disambiguate_name, [default, *exponentials])
        yield PriorSlot(default=default, targets={target.name: target for target in targets})
    if family.has_pearson_dispersion:
        prior, index = Exponential(1 / scales.sigma), layout.parameter_count
        default = disambiguate_name(
            ParameterPrior(name="sigma", index=index, prior=prior, is_log_scale=True)
        )
        yield PriorSlot(default=default, targets={default.name: default})
