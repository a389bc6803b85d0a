"""Predictions and slopes of one block under a group of counterfactuals, with their derivatives.

Values broadcast to the shape (counterfactuals, points, rows), where a point is a parameter vector.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.data.columns import Column
from glmkit.design.matrix import DesignMatrix
from glmkit.effects.counterfactuals import CounterfactualGroup, SlopeVariable, TermSubset
from glmkit.effects.prediction_blocks import PredictionBlock
from glmkit.formula.encoded_terms import collect_columns
from glmkit.jets import (
    Jet,
    Value,
    compute_directional_derivative,
    get_partials,
    get_value,
    seed_jets,
)
from glmkit.model.columns import to_numeric

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from glmkit.effects.group_designs import ConditionalDesign

# Counterfactuals are batched up to this many predictions, which fit in the CPU cache.
_MAX_BATCH_ELEMENTS = 70_000


class DesignSlice(NamedTuple):
    """Some ``columns`` of a part: one design for all counterfactuals, or a list with one each."""

    columns: IntArray
    designs: DesignMatrix | list[DesignMatrix]

    def matvec(self, coefficients: Array) -> Array:
        """Compute ``X b`` for a part's ``coefficients``, which have shape (points, columns)."""
        selected = coefficients[:, self.columns]
        if isinstance(self.designs, DesignMatrix):
            return self.designs.matvec(selected)[None]
        return np.array([design.matvec(selected) for design in self.designs])


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class JacobianContribution:
    """One term of the chain rule: ``derivative`` times the rows of ``design_slices``.

    With ``includes_constants``, the derivative is with respect to the row parameter
    ``parameter_index``, and also multiplies the group's `constant_gradients`. Otherwise it is with
    respect to that parameter's slope.
    """

    parameter_index: int
    derivative: Value
    design_slices: Sequence[DesignSlice]
    includes_constants: bool


class EffectContribution(NamedTuple):
    """One term of the chain rule in the group effects: ``derivatives`` by predictor, times Z.

    The ``design`` has a block's rows once for all counterfactuals, or once for each.
    """

    derivatives: dict[int, Value]
    design: ConditionalDesign

    def build_jacobian(self, count: int, row_count: int) -> csr_array:
        """Build the Jacobian at one point, as (``count`` counterfactuals * rows, effects)."""
        derivatives = {
            k: np.broadcast_to(x, (count, 1, row_count)).reshape(-1, len(self.design))
            for k, x in self.derivatives.items()
        }
        return self.design.build_jacobian(derivatives, count * row_count // len(self.design))


@dataclass(frozen=True, eq=False, kw_only=True, slots=True)
class PredictionValues:
    """One outcome of the specs ``spec_indices``, which differ only in their counterfactual."""

    spec_indices: IntArray
    counterfactual_slice: slice
    outcome_index: int
    value: Value
    contributions: list[JacobianContribution]
    effect_contributions: list[EffectContribution]

    def build_effect_jacobian(self, row_count: int) -> csr_array:
        """Build the Jacobian in the group effects, as (counterfactuals * rows, effects)."""
        count = len(self.spec_indices)
        first, *others = (x.build_jacobian(count, row_count) for x in self.effect_contributions)
        return sum(others, first)


class Direction(NamedTuple):
    """The derivatives of the linear predictors with respect to one variable.

    Attributes
    ----------
    steps, design_slices
        The derivative of each linear predictor and of its design, by predictor index.
    multiplier
        The variable's values if its logarithm is taken, and otherwise 1. ``steps`` include it.
    effect_design
        The derivative of the design of any group effects, unless that is zero.
    """

    steps: dict[int, Value]
    design_slices: dict[int, list[DesignSlice]]
    multiplier: Value = 1.0
    effect_design: ConditionalDesign | None = None


class BlockPredictor:
    """A ``block`` with the designs that no counterfactual of ``group`` changes.

    ``shared_design`` is that of any group effects, or None if the counterfactuals change it.
    """

    def __init__(self, group: CounterfactualGroup, block: PredictionBlock) -> None:
        self.group, self.block, self.unchanged_slices = group, block, list[DesignSlice]()
        for design, partition in zip(block.designs, group.partitions, strict=True):
            columns = partition.unchanged_indices
            if group.changed_names:
                structure = design.structure.select_columns(columns)
                design = DesignMatrix(structure, design.dense, design.codes)
            self.unchanged_slices.append(DesignSlice(columns, design))
        effects = None if group.changes_effect_design else group.target.group_effects
        self.shared_design = None if effects is None else effects.build_design(block, {})

    def compute_unchanged_predictor(self, k: int, points: Array) -> Array:
        """Compute linear predictor ``k`` from the terms and offsets that read no changed column."""
        specification = self.group.target.specification
        layout = specification.parameter_layout
        part = layout.part_indices[k]
        eta = self.unchanged_slices[part].matvec(points[:, layout.slices[k]])
        variables, offset = specification.parts[part].offsets, self.block.offsets[part]
        if offset is not None and collect_columns(variables).isdisjoint(self.group.changed_names):
            eta += offset
        return eta

    def iter_values(
        self, points: Array, order: int, counterfactuals: slice = slice(None)
    ) -> Iterator[PredictionValues]:
        """Yield the values at ``points``, and their Jacobian contributions if ``order`` is 1."""
        group, block = self.group, self.block
        count = len(group.target.specification.parameter_layout.part_indices)
        unchanged = [self.compute_unchanged_predictor(k, points) for k in range(count)]
        shifts = group.compute_shifts(points)
        entry_count = len(block) if group.target.group_effects is None else block.level_entry_count
        batch_size = max(1, _MAX_BATCH_ELEMENTS // (len(points) * entry_count))
        first, stop, _ = counterfactuals.indices(len(group.counterfactuals))
        for start in range(first, stop, batch_size):
            batch = slice(start, min(start + batch_size, stop))
            evaluator = BlockEvaluator(predictor=self, points=points, batch=batch)
            predictors = [
                evaluator.complete_predictor(k, x + shifts[k][batch, :, None] if k in shifts else x)
                for k, x in enumerate(unchanged)
            ]
            yield from evaluator.iter_values(predictors, order)


class BlockEvaluator:
    """The evaluation of one block at ``points``, under a ``batch`` of a group's counterfactuals."""

    def __init__(self, *, predictor: BlockPredictor, points: Array, batch: slice) -> None:
        self.predictor, self.points, self.batch = predictor, points, batch
        self.group, self.block = predictor.group, predictor.block
        self._rebuilt_slices = [self._rebuild_terms(x.rebuilt_terms) for x in self.group.partitions]
        self._effect_design = predictor.shared_design or self._build_effect_design(None)
        self._effect_offsets = self._compute_effect_offsets(self._effect_design)

    @cached_property
    def overrides(self) -> list[dict[str, Column]]:
        """The changed columns under each counterfactual."""
        group, frame = self.group, self.block.frame
        return [
            {name: column[k : k + 1] for name, column in group.fixed_columns.items()}
            | {
                name: to_numeric(frame[name], name) + step
                for name, step in group.counterfactuals[k].steps
            }
            for k in range(len(group.counterfactuals))[self.batch]
        ]

    def complete_predictor(self, k: int, partial_predictor: Array) -> Array:
        """Add the rebuilt terms, the rebuilt offsets and the group effects to predictor ``k``."""
        layout = self.group.target.specification.parameter_layout
        part, coefficients = layout.part_indices[k], self.points[:, layout.slices[k]]
        addends = [x.matvec(coefficients) for x in self._rebuilt_slices[part]]
        addends += self._rebuild_offsets(part, self.group.changed_names)
        addends += [self._effect_offsets[k]] if k in self._effect_offsets else []
        return sum(addends, partial_predictor)

    def iter_values(self, predictors: list[Array], order: int) -> Iterator[PredictionValues]:
        """Yield the values of each slope and outcome, from the linear ``predictors``."""
        group, specification = self.group, self.group.target.specification
        outputs, effect_design = self.compute_responses(predictors, order), self._effect_design
        design_slices = [
            [self.predictor.unchanged_slices[part], *self._rebuilt_slices[part]]
            for part in specification.parameter_layout.part_indices
        ]
        design_slices += [[]] * (len(specification.parameter_layout.slices) - len(design_slices))
        for (slope, log_variable), indices in zip(group.slopes, group.spec_indices, strict=True):
            direction, slope_slices, multiplier, slope_design = self.compute_direction(
                slope, log_variable
            )
            for outcome_index, output in enumerate(outputs):
                result = output
                if slope is not None:
                    is_jet = isinstance(output, Jet)
                    result = compute_directional_derivative(output, direction) if is_jet else 0.0
                contributions, effect_contributions = [], []
                if order:
                    contributions += [
                        JacobianContribution(
                            parameter_index=k,
                            derivative=derivative,
                            design_slices=design_slices[k],
                            includes_constants=True,
                        )
                        for k, derivative in get_partials(result).items()
                    ]
                    output_partials = get_partials(output)
                    contributions += [
                        JacobianContribution(
                            parameter_index=k,
                            derivative=output_partials[k] * multiplier,
                            design_slices=slices,
                            includes_constants=False,
                        )
                        for k, slices in slope_slices.items()
                        if k in output_partials
                    ]
                    if effect_design is not None:
                        partials = get_partials(result)
                        effect_contributions.append(EffectContribution(partials, effect_design))
                    if slope_design is not None:
                        partials = {k: x * multiplier for k, x in output_partials.items()}
                        effect_contributions.append(EffectContribution(partials, slope_design))
                yield PredictionValues(
                    spec_indices=indices[self.batch],
                    counterfactual_slice=self.batch,
                    outcome_index=outcome_index,
                    value=get_value(result),
                    contributions=contributions,
                    effect_contributions=effect_contributions,
                )

    def _build_effect_design(self, slope: str | None) -> ConditionalDesign | None:
        """Build the design of any group effects, or its derivative unless that is zero."""
        group, block, effects = self.group, self.block, self.group.target.group_effects
        if effects is None or (slope is not None and slope not in effects.covariate_columns):
            return None
        if not group.changes_effect_design:
            return effects.build_design(block, {}, slope)
        indices = np.arange(len(group.counterfactuals))[self.batch]
        if len(indices) == 1:
            return effects.build_design(block, self.overrides[0], slope)
        block = block.take(np.tile(np.arange(len(block)), len(indices)))
        overrides = {k: x[indices.repeat(len(self.block))] for k, x in group.fixed_columns.items()}
        for position, (name, _) in enumerate(group.counterfactuals[0].steps):
            steps = [x.steps[position][1] for x in group.counterfactuals[self.batch]]
            overrides[name] = to_numeric(block.frame[name], name) + np.repeat(
                steps, len(self.block)
            )
        return effects.build_design(block, overrides, slope)

    def _compute_effect_offsets(self, design: ConditionalDesign | None) -> dict[int, Array]:
        """Compute ``Z b`` for each linear predictor that has group effects."""
        if design is None:
            return {}
        shape = -1, len(design) // len(self.block), len(self.block)
        return {k: x.reshape(shape).swapaxes(0, 1) for k, x in design.matvec(self.points).items()}

    def compute_responses(self, predictors: list[Array], order: int) -> Sequence[Value]:
        """Compute each outcome's response, as a jet in the row parameters where one is needed."""
        group, points, target = self.group, self.points, self.group.target
        layout, domain = target.specification.parameter_layout, target.specification.family.domain
        effect_design = self._effect_design
        parameters = [
            domain.mask_outside(k, eta) if target.checks_domain else eta
            for k, eta in enumerate(predictors)
        ]
        parameters += layout.get_scalars(points)
        has_slopes = any(slope is not None for slope, _ in group.slopes)
        # A slope without its Jacobian needs only the derivatives in the predictors that it changes.
        inputs = [
            jet if order or k in group.sloped_indices else parameters[k]
            for k, jet in enumerate(seed_jets(parameters, order + has_slopes))
        ]
        if target.takes_row_weights:
            inputs += self._compute_weight_inputs()
        if effect_design is not None and target.takes_new_fractions:
            inputs += [x.reshape(-1, 1, len(self.block)) for x in effect_design.new_fractions]
        outputs = target.response.compute(inputs)
        return [np.log(output) for output in outputs] if group.log_response else outputs

    def _compute_weight_inputs(self) -> list[Value]:
        """Compute the trials and the precision weights, as far as the response takes them."""
        target, inputs = self.group.target, list[Value]()
        rows = [self.block.compute_row_weights(target.specification, x) for x in self.overrides]
        if target.response.is_trial_dependent:
            inputs.append(np.array([[row.trials] for row in rows]))
        if target.takes_precision:
            name = target.specification.weight_columns.weights
            has_weights = name in self.block.frame.columns or name in self.group.fixed_columns
            inputs.append(
                np.array([[x.precision_weights] for x in rows]) if has_weights else np.nan
            )
        return inputs

    def _rebuild_terms(
        self, terms: TermSubset | None, slope: str | None = None
    ) -> list[DesignSlice]:
        """Build the design of ``terms``, or its derivative with respect to the column ``slope``."""
        if terms is None or not len(terms[1]):
            return []
        builder, columns = terms
        if self.group.changed_names.isdisjoint(builder.term_indices_by_column):
            return [DesignSlice(columns, self.block.build_design(builder, {}, slope))]
        designs = [self.block.build_design(builder, x, slope) for x in self.overrides]
        return [DesignSlice(columns, designs)]

    def _rebuild_offsets(self, part: int, names: set[str], slope: str | None = None) -> list[Array]:
        """Compute a part's offset or its derivative, if it reads one of the columns ``names``."""
        specification = self.group.target.specification
        if collect_columns(specification.parts[part].offsets).isdisjoint(names):
            return []
        offsets = (self.block.compute_offsets(specification, x, slope) for x in self.overrides)
        return [np.array([[by_part[part]] for by_part in offsets])]

    def compute_direction(
        self, slope: SlopeVariable, log_variable: bool, predictor_count: int | None = None
    ) -> Direction:
        """Differentiate the first ``predictor_count`` predictors, or all, in ``slope``."""
        if not isinstance(slope, str):
            return Direction({} if slope is None else {slope: 1.0}, {})
        layout = self.group.target.specification.parameter_layout
        part_indices = layout.part_indices[:predictor_count]
        multiplier: Value = 1.0
        if log_variable:
            columns = self.block.frame.columns
            values = np.array([[to_numeric((columns | x)[slope], slope)] for x in self.overrides])
            # Where the column is missing, its slope is zero or the prediction is missing too.
            multiplier = np.where(np.isnan(values), 0.0, values)
        slices_by_part = {
            part: self._rebuild_terms(self.group.select_dependent_terms(part, slope), slope)
            for part in set(part_indices)
        }
        effect_design = self._build_effect_design(slope)
        effect_offsets = self._compute_effect_offsets(effect_design)
        steps, design_slices = {}, {}
        for k, part in enumerate(part_indices):
            if slices := slices_by_part[part]:
                design_slices[k] = slices
            addends = [x.matvec(self.points[:, layout.slices[k]]) for x in slices]
            addends += self._rebuild_offsets(part, {slope}, slope)
            addends += [effect_offsets[k]] if k in effect_offsets else []
            if addends:
                steps[k] = sum(addends[1:], addends[0]) * multiplier
        return Direction(steps, design_slices, multiplier, effect_design)
