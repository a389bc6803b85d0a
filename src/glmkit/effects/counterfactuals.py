"""Counterfactual values of columns, and the partition of a design that they induce.

No counterfactual model matrix is built. Terms that read no changed column use a block's existing
design. Terms that read only fixed columns are one row, shared by all rows of the block. Only the
remaining terms are rebuilt.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.data.columns import Column, Level
from glmkit.design.builder import DesignBuilder
from glmkit.design.matrix import DesignMatrix
from glmkit.effects.prediction_blocks import build_column, mask_infinite
from glmkit.effects.targets import PredictionTarget
from glmkit.formula.encoded_terms import collect_columns, list_variables

# A builder for some terms of a part, and the indices of their columns in the part.
type TermSubset = tuple[DesignBuilder, IntArray]
# The variable of differentiation: a column's name, a linear predictor's index, or None for the
# prediction itself.
type SlopeVariable = str | int | None


@dataclass(frozen=True, kw_only=True)
class Counterfactual:
    """Columns set to ``values``, and columns incremented by ``steps``, each sorted by name."""

    values: tuple[tuple[str, Level], ...] = ()
    steps: tuple[tuple[str, float], ...] = ()

    @classmethod
    def from_mappings(
        cls, values: Mapping[str, Any], steps: Mapping[str, float] | None = None
    ) -> Counterfactual:
        """Build a counterfactual. The step of a column in ``values`` is added to its value."""
        fixed_values, relative_steps = dict(values), {}
        for name, step in (steps or {}).items():
            if name in fixed_values:
                fixed_values[name] = values[name] + step
            else:
                relative_steps[name] = step
        return cls(
            values=tuple(sorted(fixed_values.items())), steps=tuple(sorted(relative_steps.items()))
        )


@dataclass(frozen=True, kw_only=True)
class PredictionSpec:
    """A prediction under a ``counterfactual``, or its derivative with respect to ``slope``.

    ``log_response`` and ``log_variable`` take the logarithm of the response and of the variable.
    """

    counterfactual: Counterfactual = Counterfactual()
    slope: SlopeVariable = None
    log_response: bool = False
    log_variable: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class ColumnPartition:
    """A part's design columns, divided into unchanged, fixed and rebuilt ones.

    ``fixed_design`` has shape (counterfactuals, fixed columns). It and ``rebuilt_terms`` are None
    if they would have no column.
    """

    unchanged_indices: IntArray
    fixed_indices: IntArray
    fixed_design: DesignMatrix | None = None
    rebuilt_terms: TermSubset | None = None


class ConstantGradient(NamedTuple):
    """The derivatives of a row parameter that are equal in all rows.

    ``values`` has shape (counterfactuals, ``parameter_indices``).
    """

    parameter_indices: IntArray
    values: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class CounterfactualGroup:
    """Counterfactuals that change the same columns, and are evaluated together.

    Attributes
    ----------
    slopes
        Each variable of differentiation, and whether its logarithm is taken.
    spec_indices
        The index of each `PredictionSpec`, with shape (slopes, counterfactuals).
    shift_overrides
        Values that replace the fixed columns' contribution: see `replace_shifts`.
    """

    target: PredictionTarget
    counterfactuals: list[Counterfactual]
    log_response: bool
    slopes: list[tuple[SlopeVariable, bool]]
    spec_indices: IntArray
    shift_overrides: Array | None = None
    _dependent_terms: dict[tuple[int, str], TermSubset] = field(default_factory=dict)

    @cached_property
    def fixed_columns(self) -> dict[str, Column]:
        """The columns that are set to values, with one row for each counterfactual."""
        types, names = self.target.specification.column_types, dict(self.counterfactuals[0].values)
        return {
            name: build_column(types[name], [x.values[index][1] for x in self.counterfactuals])
            for index, name in enumerate(names)
        }

    @cached_property
    def changed_names(self) -> set[str]:
        """The columns that are set or incremented, and the factors in a nesting with them."""
        nested = (self.target.nested_columns.get(name, ()) for name in self.fixed_columns)
        return {*self.fixed_columns, *dict(self.counterfactuals[0].steps)}.union(*nested)

    @cached_property
    def partitions(self) -> list[ColumnPartition]:
        """The partition of each part's design."""
        return [*map(self._partition_columns, self.target.specification.design_builders)]

    def _partition_columns(self, builder: DesignBuilder) -> ColumnPartition:
        column_count, term_indices = len(builder.column_names), builder.term_indices_by_column
        changed_terms = sorted({k for x in self.changed_names for k in term_indices.get(x, [])})
        if not changed_terms:
            return ColumnPartition(
                unchanged_indices=np.arange(column_count), fixed_indices=np.arange(0)
            )
        fixed_terms = [
            k
            for k in changed_terms
            if collect_columns(builder.terms[k].variables) <= self.fixed_columns.keys()
        ]
        fixed_builder, fixed_indices = builder.select_terms(fixed_terms)
        rebuilt_terms = [k for k in changed_terms if k not in fixed_terms]
        rebuilt_builder, rebuilt_indices = builder.select_terms(rebuilt_terms)
        is_unchanged = np.ones(column_count, bool)
        is_unchanged[fixed_indices] = is_unchanged[rebuilt_indices] = False
        fixed_design = None
        if len(fixed_indices):
            row_count = len(self.counterfactuals)
            fixed_design = mask_infinite(fixed_builder.build(self.fixed_columns, row_count))
        return ColumnPartition(
            unchanged_indices=is_unchanged.nonzero()[0],
            fixed_indices=fixed_indices,
            fixed_design=fixed_design,
            rebuilt_terms=(rebuilt_builder, rebuilt_indices) if len(rebuilt_indices) else None,
        )

    @cached_property
    def constant_gradients(self) -> dict[int, ConstantGradient]:
        """The gradients from the fixed columns and of the scalars, by row parameter index."""
        layout = self.target.specification.parameter_layout
        designs = (partition.fixed_design for partition in self.partitions)
        matrices = [None if design is None else design.to_array() for design in designs]
        gradients = {}
        for k, parameter_slice in enumerate(layout.slices):
            if k >= len(layout.part_indices):
                ones = np.ones((len(self.counterfactuals), 1))
                gradients[k] = ConstantGradient(np.array([parameter_slice.start]), ones)
            elif (matrix := matrices[part := layout.part_indices[k]]) is not None:
                indices = parameter_slice.start + self.partitions[part].fixed_indices
                gradients[k] = ConstantGradient(indices, matrix)
        return gradients

    @cached_property
    def sloped_indices(self) -> set[int]:
        """The linear predictors whose derivative in some variable of ``slopes`` may not be zero."""
        specification, effects = self.target.specification, self.target.group_effects
        names = {slope for slope, _ in self.slopes if isinstance(slope, str)}
        indices = {slope for slope, _ in self.slopes if isinstance(slope, int)}
        has_group_slope = effects is not None and not names.isdisjoint(effects.covariate_columns)
        for k, part in enumerate(specification.parameter_layout.part_indices):
            columns = collect_columns(list_variables([specification.parts[part]]))
            if has_group_slope or not names.isdisjoint(columns):
                indices.add(k)
        return indices

    def compute_shifts(self, points: Array) -> dict[int, Array]:
        """Compute the fixed columns' contribution to each linear predictor that has one.

        ``points`` has shape (points, parameters), and each result (counterfactuals, points).
        """
        layout, shifts = self.target.specification.parameter_layout, {}
        for k, part in enumerate(layout.part_indices):
            partition = self.partitions[part]
            if partition.fixed_design is not None:
                coefficients = points[:, layout.slices[k]][:, partition.fixed_indices]
                shifts[k] = partition.fixed_design.matvec(coefficients).T
        if self.shift_overrides is None:
            return shifts
        return dict.fromkeys(shifts, self.shift_overrides[:, None])

    @property
    def has_shared_rows(self) -> bool:
        """Whether the counterfactuals differ only by constants in the linear predictors."""
        specification, changed_names = self.target.specification, self.changed_names
        return (
            all(partition.rebuilt_terms is None for partition in self.partitions)
            and not any(collect_columns(x.offsets) & changed_names for x in specification.parts)
            and not any(slope in changed_names for slope, _ in self.slopes)
            and not self.target.takes_row_weights
            and not self.changes_effect_design
        )

    @property
    def is_shift(self) -> bool:
        """Whether the counterfactuals differ only by a constant in one linear predictor."""
        parts = self.target.specification.parameter_layout.part_indices
        shifted_count = sum(self.partitions[part].fixed_design is not None for part in parts)
        return shifted_count == 1 and self.has_shared_rows

    @property
    def changes_effect_design(self) -> bool:
        """Whether a changed column is a grouping or a covariate of the target's group effects."""
        effects = self.target.group_effects
        return effects is not None and not effects.columns.isdisjoint(self.changed_names)

    def replace_shifts(self, shifts: Array) -> CounterfactualGroup:
        """Return a group with one counterfactual for each of ``shifts``, if this one `is_shift`.

        Its specs are numbered from 0, with the slopes varying fastest.
        """
        return replace(
            self,
            counterfactuals=self.counterfactuals[:1] * len(shifts),
            spec_indices=np.arange(len(shifts) * len(self.slopes)).reshape(len(shifts), -1).T,
            shift_overrides=shifts,
        )

    def select_dependent_terms(self, part: int, name: str) -> TermSubset:
        """Select the terms of a part that read the column ``name``."""
        if (part, name) not in self._dependent_terms:
            builder = self.target.specification.design_builders[part]
            term_indices = builder.term_indices_by_column.get(name, [])
            self._dependent_terms[part, name] = builder.select_terms(term_indices)
        return self._dependent_terms[part, name]


def group_counterfactuals(
    target: PredictionTarget, specs: Sequence[PredictionSpec]
) -> list[CounterfactualGroup]:
    """Group ``specs`` by the columns that they change, their slopes and their logarithms."""
    slope_indices: dict[tuple[Counterfactual, bool], dict[tuple[SlopeVariable, bool], int]] = {}
    for index, spec in enumerate(specs):
        indices = slope_indices.setdefault((spec.counterfactual, spec.log_response), {})
        indices[spec.slope, spec.log_variable] = index
    groups: dict[
        tuple[object, bool, tuple[tuple[SlopeVariable, bool], ...]],
        list[tuple[Counterfactual, list[int]]],
    ] = {}
    for (counterfactual, log_response), indices in slope_indices.items():
        names = tuple(dict(counterfactual.values)), tuple(dict(counterfactual.steps))
        members = groups.setdefault((names, log_response, tuple(indices)), [])
        members.append((counterfactual, list(indices.values())))
    return [
        CounterfactualGroup(
            target=target,
            counterfactuals=[counterfactual for counterfactual, _ in members],
            log_response=log_response,
            slopes=list(slopes),
            spec_indices=np.array([spec_indices for _, spec_indices in members]).T,
        )
        for (_, log_response, slopes), members in groups.items()
    ]
