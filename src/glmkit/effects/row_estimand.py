"""Predictions and slopes for each row of a population, and differences or ratios of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.design.matrix import DesignMatrix
from glmkit.effects.block_evaluation import BlockPredictor, PredictionValues
from glmkit.effects.counterfactuals import (
    CounterfactualGroup,
    PredictionSpec,
    group_counterfactuals,
)
from glmkit.effects.population import Population
from glmkit.effects.prediction_blocks import PredictionBlock
from glmkit.effects.targets import PredictionTarget
from glmkit.execution.blocks import Blocks
from glmkit.inference.estimands import JacobianBlock
from glmkit.jets import Value, get_partials, get_value, seed_jets

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False, kw_only=True)
class PerRowEstimand:
    """A `RowEstimand` of predictions or slopes, by default the prediction at the observed values.

    Each item of ``spec_indices`` is one set of results: a spec, or two that ``compare`` combines.
    """

    target: PredictionTarget
    population: Population
    specs: Sequence[PredictionSpec] = (PredictionSpec(),)
    spec_indices: Sequence[tuple[int, ...]] = ((0,),)
    compare: Callable[[Value, Value], Value] = np.subtract

    @property
    def set_count(self) -> int:
        return len(self.spec_indices)

    @property
    def output_count(self) -> int:
        return self.target.outcome_count

    @property
    def blocks(self) -> Blocks[PredictionBlock]:
        return self.population.blocks

    @cached_property
    def _counterfactual_groups(self) -> list[CounterfactualGroup]:
        return group_counterfactuals(self.target, self.specs)

    @cached_property
    def _positions(self) -> IntArray:
        return self.population.build_row_index().positions

    def select(self, set_indices: IntArray, row_indices: IntArray) -> PerRowEstimand:
        """Return the estimand of some sets and some rows."""
        selected = [self.spec_indices[k] for k in set_indices]
        used_indices = sorted({k for indices in selected for k in indices})
        new_index = {k: index for index, k in enumerate(used_indices)}
        positions = np.sort(self._positions[row_indices])
        return replace(
            self,
            population=replace(self.population, positions=positions, totals_cache={}),
            specs=[self.specs[k] for k in used_indices],
            spec_indices=[tuple(new_index[k] for k in indices) for indices in selected],
        )

    def evaluate(self, block: PredictionBlock, points: Array) -> Array:
        """Compute a block's results, with shape (points, sets, outcomes, rows)."""
        values = self._evaluate_specs(block, points, 0)[0]
        results = [
            values[indices[0]] if len(indices) == 1 else self.compare(*values[list(indices)])
            for indices in self.spec_indices
        ]
        return np.moveaxis(np.array(results), 2, 0)

    def linearize(
        self, block: PredictionBlock, point: Array
    ) -> tuple[Array, list[list[JacobianBlock]]]:
        """Compute a block's results at ``point``, and the Jacobian of each set and outcome."""
        return self.linearize_with_effects(block, point)[:2]

    def linearize_with_effects(
        self, block: PredictionBlock, point: Array
    ) -> tuple[Array, list[list[JacobianBlock]], list[csr_array]]:
        """Extend `linearize` by each Jacobian in the target's group effects, if it has any."""
        values, spec_jacobians, spec_effect_jacobians = self._evaluate_specs(block, point[None], 1)
        results = np.empty((self.set_count, self.output_count, len(block)))
        jacobians, effect_jacobians = [], []
        for result, indices in zip(results, self.spec_indices, strict=True):
            for outcome in range(self.output_count):
                jets = seed_jets([values[index, outcome, 0] for index in indices], 1)
                jet = jets[0] if len(jets) == 1 else self.compare(*jets)
                result[outcome] = get_value(jet)
                scaled, effect_terms = [], []
                for k, derivative in get_partials(jet).items():
                    jacobian = spec_jacobians[indices[k], outcome]
                    mask = 1.0 if len(indices) == 1 else _mask_zero_gradients(jacobian)
                    scaled += [replace(x, weight=x.weight * derivative * mask) for x in jacobian]
                    if (matrix := spec_effect_jacobians.get((indices[k], outcome))) is not None:
                        if len(indices) > 1:
                            matrix = matrix.multiply(np.reshape(derivative, (-1, 1))).tocsr()
                        effect_terms.append(matrix)
                jacobians.append(_merge_jacobian_blocks(scaled))
                effect_jacobians += [sum(effect_terms[1:], effect_terms[0])] if effect_terms else []
        return results, jacobians, effect_jacobians

    def _evaluate_specs(
        self, block: PredictionBlock, points: Array, order: int
    ) -> tuple[Array, dict[tuple[int, int], list[JacobianBlock]], dict[tuple[int, int], csr_array]]:
        """Compute values of shape (specs, outcomes, points, rows).

        For ``order`` 1, also return the Jacobians by spec index and outcome index: those in the
        parameters, and those in any group effects.
        """
        result = np.empty((len(self.specs), self.output_count, len(points), len(block)))
        jacobians, effect_jacobians = {}, {}
        for group in self._counterfactual_groups:
            for values in BlockPredictor(group, block).iter_values(points, order):
                outcome = values.outcome_index
                result[values.spec_indices, outcome] = values.value
                for k, spec_index in enumerate(values.spec_indices.tolist() if order else ()):
                    jacobians[spec_index, outcome] = _build_jacobian_blocks(group, values, k)
                if values.effect_contributions:
                    matrix, indices = values.build_effect_jacobian(len(block)), values.spec_indices
                    for k, spec_index in enumerate(indices.tolist()):
                        rows = slice(k * len(block), (k + 1) * len(block))
                        selected = matrix if len(indices) == 1 else matrix[rows]
                        effect_jacobians[spec_index, outcome] = selected
        return result, jacobians, effect_jacobians


def _build_jacobian_blocks(
    group: CounterfactualGroup, values: PredictionValues, index: int
) -> list[JacobianBlock]:
    """Build the Jacobian of the counterfactual at ``index`` in ``values``."""
    slices, jacobian = group.target.specification.parameter_layout.slices, []
    for contribution in values.contributions:
        k, derivative = contribution.parameter_index, contribution.derivative
        is_shared = np.ndim(derivative) < 3
        weight = (
            np.ravel(derivative) if is_shared else derivative[min(index, len(derivative) - 1), 0]
        )
        for columns, designs in contribution.design_slices:
            if len(columns):
                design = designs if isinstance(designs, DesignMatrix) else designs[index]
                jacobian.append(
                    JacobianBlock(
                        parameter_indices=slices[k].start + columns, design=design, weight=weight
                    )
                )
        if contribution.includes_constants and k in group.constant_gradients:
            parameter_indices, constants = group.constant_gradients[k]
            row = constants[values.counterfactual_slice][index]
            jacobian.append(
                JacobianBlock(parameter_indices=parameter_indices, design=row, weight=weight)
            )
    return jacobian


def _mask_zero_gradients(jacobian: list[JacobianBlock]) -> Value:
    """Return NaN in the rows with a zero gradient, and 1 in the others.

    Such a prediction is at a limit of its range, so a comparison with it has no standard error.
    """
    if all(np.all(block.weight) for block in jacobian[:1]):
        return 1.0
    return np.where(sum(np.abs(block.weight) for block in jacobian) > 0, 1.0, np.nan)


def _merge_jacobian_blocks(blocks: Iterable[JacobianBlock]) -> list[JacobianBlock]:
    """Add the blocks that share a design, so that a difference cancels before it is squared."""
    merged: dict[tuple[bytes, bytes | int], JacobianBlock] = {}
    for block in blocks:
        design_key = (
            block.design.tobytes() if isinstance(block.design, np.ndarray) else id(block.design)
        )
        key = block.parameter_indices.tobytes(), design_key
        if key in merged:
            block = replace(block, weight=block.weight + merged[key].weight)
        merged[key] = block
    return list(merged.values())
