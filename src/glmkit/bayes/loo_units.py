"""The likelihood of held-out units, which are observations or groups, in each draw.

An effect that only the held-out rows inform has a much wider distribution without them, so
importance weights that condition on it have a heavy tail. Such effects are integrated out (Merkle,
Furr and Rabe-Hesketh, 2019). The weights remain exact whichever effects are conditioned on.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray, Mask
from glmkit.bayes.predictive_quadrature import (
    EffectDimension,
    EffectIntegrand,
    Segments,
    integrate_draws,
)
from glmkit.bayes.predictive_rows import EncodedRows, ParameterDraws, iter_loadings
from glmkit.execution.blocks import MemoryBlocks
from glmkit.execution.threads import map_in_order
from glmkit.fitting.fitted_model import FittedModel
from glmkit.model.block import ModelBlock
from glmkit.model.model_data import ModelData
from glmkit.model.parameter_layout import apply_weights

# A batch of sets has about this many rows, and its log-likelihoods in all draws are in memory.
_BATCH_ROWS = 512


@dataclass(frozen=True, eq=False, kw_only=True)
class RowSets:
    """Sets of rows, of which some observations are held out. Each array has a value for each entry.

    Attributes
    ----------
    set_indices, row_indices
        The entry's set, numbered consecutively from 0, and its row. A row can be in several sets.
    frequency, held_out_frequency
        The observations of that row that are in the set, and those of them that are held out.
    """

    set_indices: IntArray
    row_indices: IntArray
    frequency: Array
    held_out_frequency: Array

    @property
    def set_count(self) -> int:
        return int(self.set_indices.max()) + 1


class _Tier(NamedTuple):
    """Each entry's segment for one factor, and whether its level's effects are integrated out."""

    factor_index: int
    labels: IntArray
    is_integrated: Mask

    def take(self, indices: IntArray) -> _Tier:
        return _Tier(self.factor_index, self.labels[indices], self.is_integrated[indices])


@dataclass(frozen=True, eq=False, kw_only=True)
class LooUnits:
    """The fitted rows in memory, divided into the units that are held out one at a time.

    Attributes
    ----------
    blocks, rows, distinct_indices
        The fitted rows, the distinct ones, and the index in ``rows`` of each fitted row.
    group_indices
        The group of each of ``rows``. If it is None, a unit is one observation of one of them.
    """

    model: FittedModel
    blocks: list[ModelBlock]
    rows: EncodedRows
    distinct_indices: IntArray
    group_indices: IntArray | None

    @classmethod
    def from_model(cls, model: FittedModel, group_indices: IntArray | None) -> LooUnits:
        """Collect the rows. ``group_indices`` numbers each fitted row's group consecutively."""
        specification = model.specification
        model.rows.validate_memory("Leave-one-out", 2 * len(specification.column_types) + 8)
        blocks = list(model.rows.map(lambda block: block))
        rows = EncodedRows.concatenate([EncodedRows.from_block(specification, x) for x in blocks])
        rows, indices = rows.aggregate_duplicates(
            *([] if group_indices is None else [group_indices])
        )
        if group_indices is not None:
            group_indices = group_indices[np.unique(indices, return_index=True)[1]]
        return cls(
            model=model,
            blocks=blocks,
            rows=rows,
            distinct_indices=indices,
            group_indices=group_indices,
        )

    @cached_property
    def _frequency(self) -> Array:
        return apply_weights(1.0, self.rows.block.observed.frequency, len(self.rows))

    @cached_property
    def _level_frequencies(self) -> list[Array]:
        """For each factor, the number of observations in each row's level."""
        return [np.bincount(levels, self._frequency)[levels] for levels in self.rows.levels]

    def find_single_observations(self) -> IntArray:
        """Find the rows that are the only observation of some level."""
        return np.flatnonzero(np.any([x == 1 for x in self._level_frequencies], 0))

    def build_sets(self, unit_indices: IntArray) -> RowSets:
        """Build a set for each of ``unit_indices``, all of which is held out."""
        if self.group_indices is None:
            sets, rows = np.arange(len(unit_indices)), unit_indices
            frequency = np.ones(len(rows))
        else:
            sets, rows = _list_members(self.group_indices, unit_indices)
            frequency = self._frequency[rows]
        return RowSets(
            set_indices=sets, row_indices=rows, frequency=frequency, held_out_frequency=frequency
        )

    def iter_enclosing_sets(
        self, unit_indices: IntArray, max_added_rows: int
    ) -> Iterator[tuple[IntArray, RowSets]]:
        """Yield those of ``unit_indices`` that lie within a larger level, with its rows as a set.

        A unit takes the smallest such level, if that has at most ``max_added_rows`` other rows.
        """
        units = self.build_sets(unit_indices)
        segments, candidates = Segments.from_labels(units.set_indices), []
        first_rows = units.row_indices[segments.starts]
        for levels, frequency in zip(self.rows.levels, self._level_frequencies, strict=True):
            is_different = levels[units.row_indices] != segments.repeat(levels[first_rows])
            is_enclosing = segments.sum(1.0 * is_different) == 0
            is_enclosing &= frequency[first_rows] > segments.sum(units.frequency)
            is_enclosing &= (
                np.bincount(levels)[levels[first_rows]] <= segments.sizes + max_added_rows
            )
            candidates.append(np.where(is_enclosing, frequency[first_rows], np.inf))
        choices = np.where(np.isfinite(candidates).any(0), np.argmin(candidates, 0), -1)
        for index, levels in enumerate(self.rows.levels):
            if not len(selected := unit_indices[choices == index]):
                continue
            sets, rows = _list_members(levels, levels[first_rows[choices == index]])
            frequency = self._frequency[rows]
            if self.group_indices is None:
                held_out = 1.0 * (rows == selected[sets])
            else:
                held_out = frequency * (self.group_indices[rows] == selected[sets])
            yield (
                selected,
                RowSets(
                    set_indices=sets,
                    row_indices=rows,
                    frequency=frequency,
                    held_out_frequency=held_out,
                ),
            )

    def has_integrated_effects(self, sets: RowSets) -> bool:
        """Test whether some level has all its observations in one of ``sets``."""
        return any(tier.is_integrated.any() for tier in self._find_tiers(sets))

    def map_log_likelihoods(
        self,
        sets: RowSets,
        draws: ParameterDraws,
        function: Callable[[Array, Array], Array],
        *,
        weight: float = 1.0,
        is_posterior: bool = True,
    ) -> Array:
        """Apply ``function`` to batches of ``sets``, and join its results along the last axis.

        Its arguments are the log-likelihoods of the held-out observations given the others of their
        set, as (draws, sets), and each set's quadrature error. ``is_posterior`` means that the
        draws are given those observations, so that their effects are good initial values.
        ``weight`` multiplies the frequencies.
        """
        tiers, structure = self._find_tiers(sets), self.model.specification.random_structure
        patterns = np.zeros(sets.set_count, np.int64)
        for tier in tiers:
            patterns = 2 * patterns + (np.bincount(sets.set_indices, tier.is_integrated) > 0)
        labels = [sets.set_indices, *(tier.labels for tier in tiers)]
        order = np.lexsort([*labels[::-1], patterns[sets.set_indices]])
        starts = Segments.from_labels(sets.set_indices[order]).starts
        set_order = sets.set_indices[order[starts]]
        # The sets of a batch have the same factors to integrate over.
        is_first = (np.diff(patterns[set_order]) != 0) | (np.diff(starts // _BATCH_ROWS) != 0)
        factors = () if structure is None else structure.factors
        roots = [factor.build_root(draws.points) for factor in factors]
        inverse_roots = [np.linalg.pinv(root) if is_posterior else 0 * root for root in roots]
        # Errors of one sign add up over the sets, whereas the standard error grows as a root.
        tolerance = min(0.01, 0.2 / math.sqrt(sets.set_count))

        def integrate_entries(entries: IntArray, frequency: Array) -> tuple[Array, Array]:
            batch = _Batch.from_entries(
                self.rows.take(sets.row_indices[entries]),
                weight * frequency[entries],
                sets.set_indices[entries],
                [tier.take(entries) for tier in tiers],
            )
            build_integrand = partial(batch.build_integrand, draws, roots, inverse_roots)
            return integrate_draws(build_integrand, len(draws), tolerance)

        retained_frequency = sets.frequency - sets.held_out_frequency

        def evaluate_batch(entries: IntArray) -> Array:
            values, errors = integrate_entries(entries, sets.frequency)
            # Either every set has retained observations, or none has.
            if len(retained := entries[retained_frequency[entries] > 0]):
                retained_values, retained_errors = integrate_entries(retained, retained_frequency)
                values, errors = values - retained_values, errors + retained_errors
            return function(values, errors)

        results = map_in_order(evaluate_batch, np.split(order, starts[1:][is_first]))
        return np.concatenate(list(results), -1)[..., np.argsort(set_order)]

    def _find_tiers(self, sets: RowSets) -> list[_Tier]:
        """Subdivide the sets by one factor after another, from the coarsest to the finest.

        A level is integrated over if all its observations are in one segment of the previous tier.
        """
        level_indices = [levels[sets.row_indices] for levels in self.rows.levels]
        pair_counts = [_label_pairs(sets.set_indices, levels).max() for levels in level_indices]
        tiers, labels = [], sets.set_indices
        for index in np.argsort(pair_counts, kind="stable").tolist():
            pairs = _label_pairs(labels, level_indices[index])
            totals = np.bincount(pairs, sets.frequency)[pairs]
            is_integrated = totals == self._level_frequencies[index][sets.row_indices]
            labels = _label_pairs(labels, np.where(is_integrated, level_indices[index] + 1, 0))
            tiers.append(_Tier(index, labels, is_integrated))
        return tiers

    def build_model_data(self, unit_index: int, weight: float) -> ModelData:
        """Return the rows with the frequency of one unit multiplied by ``weight``, in [0, 1)."""
        sets = self.build_sets(np.array([unit_index]))
        is_held_out = np.isin(self.distinct_indices, sets.row_indices)
        if self.group_indices is None:
            is_held_out[np.argmax(is_held_out) + 1 :] = False
        blocks, stop, observation_count = [], 0, 0.0
        for block in self.blocks:
            frequency = apply_weights(1.0, block.observed.frequency, len(block))
            held_out = is_held_out[stop : (stop := stop + len(block))] * (1 - weight)
            frequency = frequency - held_out * (1 if self.group_indices is None else frequency)
            observation_count += frequency.sum()
            if frequency.any():
                observed = replace(block.observed, frequency=frequency)
                blocks.append(replace(block, observed=observed).take(np.flatnonzero(frequency)))
        row_counts = replace(
            self.model.row_counts,
            used_count=sum(map(len, blocks)),
            observation_count=observation_count,
        )
        return ModelData(
            specification=self.model.specification, row_counts=row_counts, rows=MemoryBlocks(blocks)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Batch:
    """The entries of some sets, in the order of their segments.

    ``rows`` has zero covariates for the effects that are integrated out. ``tiers`` has, for each of
    their factors, its index, its segments and the other covariates.
    """

    rows: EncodedRows
    sets: Segments
    tiers: list[tuple[int, Segments, Array]]

    @classmethod
    def from_entries(
        cls, rows: EncodedRows, frequency: Array, set_indices: IntArray, tiers: list[_Tier]
    ) -> _Batch:
        covariates, integrated = list(rows.covariates), []
        for index, labels, is_integrated in tiers:
            if is_integrated.any():
                segments = Segments.from_labels(labels)
                integrated.append((index, segments, covariates[index] * is_integrated))
                covariates[index] = covariates[index] * ~is_integrated
        block = replace(rows.block, observed=replace(rows.block.observed, frequency=frequency))
        return cls(
            rows=replace(rows, block=block, covariates=covariates),
            sets=Segments.from_labels(set_indices),
            tiers=integrated,
        )

    def build_integrand(
        self, draws: ParameterDraws, roots: list[Array], inverse_roots: list[Array], indices: slice
    ) -> EffectIntegrand:
        """Build the integrand of the draws at ``indices``. It starts at their own effects."""
        draws, specification, dimensions = draws.take(indices), self.rows.specification, []
        for index, segments, covariates in self.tiers:
            assert specification.random_structure is not None
            factor, root = specification.random_structure.factors[index], roots[index][indices]
            effects = draws.group_effects[index][:, self.rows.levels[index][segments.starts]]
            initial_values = np.einsum("sme,els->msl", inverse_roots[index][indices], effects)
            dimensions += [
                EffectDimension(segments=segments, loadings=loadings, initial_values=values)
                for loadings, values in zip(iter_loadings(factor, root, covariates), initial_values)
            ]
        return EffectIntegrand(
            family=specification.family,
            observed=self.rows.block.observed,
            parameters=self.rows.compute_parameters(draws),
            dispersion=draws.dispersion[:, None],
            sets=self.sets,
            dimensions=dimensions,
        )


def _label_pairs(first: IntArray, second: IntArray) -> IntArray:
    """Number the distinct pairs of non-negative labels consecutively, in lexicographic order."""
    keys = first.astype(np.int64) * (int(second.max()) + 1) + second
    return np.asarray(np.unique(keys, return_inverse=True)[1])


def _list_members(labels: IntArray, selected: IntArray) -> tuple[IntArray, IntArray]:
    """List the items that have each ``selected`` label, as indices in it and in ``labels``."""
    order, counts = np.argsort(labels, kind="stable"), np.bincount(labels)
    sizes = counts[selected]
    shifts = counts.cumsum()[selected] - sizes.cumsum()
    return np.arange(len(selected)).repeat(sizes), order[
        np.arange(sizes.sum()) + shifts.repeat(sizes)
    ]
