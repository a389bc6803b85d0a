"""The effects of the fitted groups, and the sparse design that adds them to linear predictors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array

from glmkit.array_types import Array, IntArray
from glmkit.data.columns import Column
from glmkit.fitting.fitted_model import FittedModel
from glmkit.jets import Value
from glmkit.model.random_structure import RandomStructure

if TYPE_CHECKING:
    from glmkit.effects.prediction_blocks import LevelMixture, PredictionBlock


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupEffects:
    """The effects ``b`` of all levels, ordered as `ConditionalEffects.modes` by its ``offsets``.

    ``draws`` has shape (effects, points), from a posterior or a bootstrap. A parameter vector with
    one more element, the index of a column of ``draws``, uses that column instead of the ``modes``.
    """

    structure: RandomStructure
    offsets: tuple[int, ...]
    modes: Array
    draws: Array | None = None

    @classmethod
    def from_model(cls, model: FittedModel) -> GroupEffects:
        """Return the conditional modes, or raise an error if the model was saved without them."""
        conditional = model.get_conditional_effects()
        modes = np.empty(len(conditional.modes))
        for index, values in enumerate(conditional.compute_coefficients(model.parameters)):
            conditional.get_factor_values(modes, index)[...] = values
        return cls(structure=conditional.structure, offsets=conditional.offsets, modes=modes)

    @cached_property
    def covariate_columns(self) -> frozenset[str]:
        """The data columns that the left sides of the terms read."""
        builders = self.structure.design_builders.values()
        return frozenset(name for builder in builders for name in builder.term_indices_by_column)

    @cached_property
    def columns(self) -> frozenset[str]:
        """The data columns on which an `ConditionalDesign` depends."""
        return self.covariate_columns.union(*(x.grouping.columns for x in self.structure.factors))

    def build_design(
        self, block: PredictionBlock, overrides: Mapping[str, Column], slope: str | None = None
    ) -> ConditionalDesign:
        """Build a block's design with ``overrides``, or its derivative in the column ``slope``."""
        matrices = {
            term: block.build_design(builder, overrides, slope).to_array().T
            for term, builder in self.structure.design_builders.items()
        }
        factors = self.structure.factors
        return ConditionalDesign(
            effects=self,
            mixtures=[block.encode_groups(factor.grouping, overrides) for factor in factors],
            covariates=[[matrices[x.term][x.column_index] for x in f.effects] for f in factors],
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalDesign:
    """A block's rows of the matrix Z: by factor, their levels and each effect's covariate."""

    effects: GroupEffects
    mixtures: list[LevelMixture]
    covariates: list[list[Array]]

    def __len__(self) -> int:
        return len(self.covariates[0][0])

    @cached_property
    def new_fractions(self) -> list[Array]:
        """For each factor, the weight of each row's levels that are new, missing or not given."""
        return [x.sum_rows((x.levels < 0).astype(float)) for x in self.mixtures]

    @cached_property
    def _terms(self) -> list[tuple[int, LevelMixture, int, Array]]:
        """Each effect's predictor index, its known levels, its first index, and its covariate."""
        terms, effects = [], self.effects
        for index, factor in enumerate(effects.structure.factors):
            mixture = self.mixtures[index].drop_new_levels()
            for k, effect in enumerate(factor.effects):
                start = effects.offsets[index] + k * factor.grouping.level_count
                terms.append((effect.predictor_index, mixture, start, self.covariates[index][k]))
        return terms

    @cached_property
    def _matrices(self) -> dict[int, tuple[IntArray, csr_array]]:
        """By predictor index, the indices of the effects that occur, and those columns of Z."""
        matrices = {}
        for k in dict.fromkeys(term[0] for term in self._terms):
            matrix = self.build_jacobian({k: 1.0})
            used, columns = np.unique(matrix.indices, return_inverse=True)
            matrices[k] = (
                used,
                csr_array((matrix.data, columns, matrix.indptr), (len(self), len(used))),
            )
        return matrices

    def matvec(self, points: Array, is_paired: bool = False) -> dict[int, Array]:
        """Compute ``Z b`` by predictor index, with a shape that broadcasts to (points, rows).

        With ``is_paired``, there is one point for each row, and the shape is (rows,).
        """
        draws, sums = self.effects.draws, dict[int, Array]()
        if points.shape[-1] == self.effects.structure.blocks[-1].parameter_slice.stop:
            draws = None
        if draws is not None and not is_paired:
            columns = points[:, -1].astype(np.intp)
            return {
                k: (matrix @ _select_draws(draws, used, columns)).T
                for k, (used, matrix) in self._matrices.items()
            }
        for k, mixture, start, covariate in self._terms:
            indices = start + mixture.levels
            if draws is None:
                values = self.effects.modes[indices]
            else:
                values = draws[indices, points[mixture.row_indices, -1].astype(np.intp)]
            sums[k] = sums.get(k, 0.0) + mixture.sum_rows(values) * covariate
        return sums

    def build_jacobian(self, derivatives: Mapping[int, Value], copy_count: int = 1) -> csr_array:
        """Build the Jacobian in ``b`` of ``copy_count`` copies of the rows, one below another.

        ``derivatives`` are by predictor index, and broadcast to the shape (copies, rows).
        """
        rows: list[IntArray] = [np.arange(0)]
        columns, values, row_count = rows.copy(), [np.empty(0)], len(self)
        for k, mixture, start, covariate in self._terms:
            if k in derivatives:
                products = np.broadcast_to(derivatives[k] * covariate, (copy_count, row_count))
                rows.append(np.add.outer(row_count * np.arange(copy_count), mixture.row_indices))
                columns.append(np.tile(start + mixture.levels, copy_count))
                values.append(products[:, mixture.row_indices] * mixture.weights)
        indices = np.concatenate(rows, None), np.concatenate(columns)
        shape = copy_count * row_count, len(self.effects.modes)
        return csr_array((np.concatenate(values, None), indices), shape)


def _select_draws(draws: Array, rows: IntArray, columns: IntArray) -> Array:
    """Return ``draws[np.ix_(rows, columns)]``, by a faster slice if the columns are consecutive."""
    if len(columns) and (np.diff(columns) == 1).all():
        return draws[rows, columns[0] : columns[-1] + 1]
    return np.asarray(draws[np.ix_(rows, columns)])
