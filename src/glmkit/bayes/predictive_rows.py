"""Passes that evaluate the fitted rows at every draw, in chunks of bounded size."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.data.columns import Frame, RowSelection
from glmkit.design.matrix import DesignMatrix
from glmkit.execution.threads import map_in_order
from glmkit.families.records import ObservedRows
from glmkit.fitting.fitted_model import FittedModel
from glmkit.jets import Value
from glmkit.model.aggregation import aggregate_duplicate_rows
from glmkit.model.block import ModelBlock
from glmkit.model.random_structure import RandomFactor
from glmkit.model.specification import ModelSpecification

if TYPE_CHECKING:
    from glmkit.inference.posterior import Posterior

# The design of this many rows fits in the CPU cache.
_MAX_TILE_ROWS = 4096

# Maps a block and its row parameters, of shape (draws, rows), to a result.
type BlockFunction[Result] = Callable[[ModelBlock, list[Value]], Result]


@dataclass(frozen=True, eq=False)
class ParameterDraws:
    """Draws of everything that the distribution of a fitted row depends on.

    Attributes
    ----------
    points
        The raw parameters, with shape (draws, parameters).
    dispersion
        Its value in each draw.
    group_effects
        The effects ``b`` of each grouping factor, with shape (effects, levels, draws). If it is
        empty, every effect is zero.
    """

    points: Array
    dispersion: Array
    group_effects: tuple[Array, ...] = ()

    @classmethod
    def from_posterior(cls, model: FittedModel, posterior: Posterior) -> ParameterDraws:
        """Return views of the draws, or raise an error if the groups' effects were not saved."""
        if model.mixed is None:
            return cls(posterior.points, posterior.dispersion)
        if posterior.group_effects is None:
            # The draws serve a pass over the rows, so the first error is that the rows are absent.
            model.rows.sum(len)
        conditional, values = model.get_conditional_effects(), posterior.group_effects
        assert values is not None
        indices = range(len(conditional.structure.factors))
        effects = tuple(conditional.get_factor_values(values, index) for index in indices)
        return cls(posterior.points, posterior.dispersion, effects)

    @classmethod
    def concatenate(cls, batches: Sequence[ParameterDraws]) -> ParameterDraws:
        factors = zip(*(batch.group_effects for batch in batches), strict=True)
        return cls(
            np.vstack([batch.points for batch in batches]),
            np.concatenate([batch.dispersion for batch in batches]),
            tuple(np.concatenate(effects, -1) for effects in factors),
        )

    def __len__(self) -> int:
        return len(self.points)

    def take(self, indices: IntArray | slice) -> ParameterDraws:
        """Return the draws at ``indices``."""
        effects = tuple(values[..., indices] for values in self.group_effects)
        return ParameterDraws(self.points[indices], self.dispersion[indices], effects)

    def thin(self, row_count: int, max_element_count: int, min_draw_count: int) -> ParameterDraws:
        """Return evenly spaced draws, about ``max_element_count / row_count`` of them.

        There are at least ``min_draw_count``, or else all.
        """
        stride = min(len(self) * row_count // max_element_count, len(self) // min_draw_count)
        return self.take(slice(None, None, max(stride, 1)))


@dataclass(frozen=True, eq=False, kw_only=True)
class EncodedRows:
    """A block with its rows of Z, which are evaluated once for all its chunks.

    ``levels`` has each grouping factor's level indices, and ``covariates`` the values that multiply
    its effects, with shape (effects, rows). Both are empty in a single-level model.
    """

    specification: ModelSpecification
    block: ModelBlock
    levels: list[IntArray]
    covariates: list[Array]

    @classmethod
    def from_block(cls, specification: ModelSpecification, block: ModelBlock) -> EncodedRows:
        structure, columns = specification.random_structure, block.frame.columns
        if structure is None:
            return cls(specification=specification, block=block, levels=[], covariates=[])
        return cls(
            specification=specification,
            block=block,
            levels=structure.encode_levels(columns),
            covariates=structure.evaluate_covariates(columns, len(block)),
        )

    @classmethod
    def concatenate(cls, chunks: Sequence[EncodedRows]) -> EncodedRows:
        """Join ``chunks`` into one block, whose frame has no columns."""
        blocks, join = [chunk.block for chunk in chunks], partial(np.concatenate, axis=-1)
        block = ModelBlock(
            frame=Frame({}, join([block.frame.to_index_array() for block in blocks])),
            observed=ObservedRows.concatenate([block.observed for block in blocks]),
            designs=tuple(
                DesignMatrix(x[0].structure, join([y.dense for y in x]), join([y.codes for y in x]))
                for x in zip(*(block.designs for block in blocks))
            ),
            offsets=tuple(
                None if x[0] is None else join(x) for x in zip(*(block.offsets for block in blocks))
            ),
        )
        return cls(
            specification=chunks[0].specification,
            block=block,
            levels=list(map(join, zip(*(chunk.levels for chunk in chunks)))),
            covariates=list(map(join, zip(*(chunk.covariates for chunk in chunks)))),
        )

    def __len__(self) -> int:
        return len(self.block)

    def take(self, rows: RowSelection) -> EncodedRows:
        return EncodedRows(
            specification=self.specification,
            block=self.block.take(rows),
            levels=[levels[rows] for levels in self.levels],
            covariates=[covariates[:, rows] for covariates in self.covariates],
        )

    def aggregate_duplicates(self, *keys: IntArray) -> tuple[EncodedRows, IntArray]:
        """Apply `aggregate_duplicate_rows` within the groups, and within any further ``keys``."""
        block = self.block
        covariates = [values for matrix in self.covariates for values in matrix]
        distinct, inverse = aggregate_duplicate_rows(block, [*keys, *self.levels, *covariates])
        if distinct is block:
            return self, inverse
        row_indices = np.empty(len(distinct), np.intp)
        row_indices[inverse] = np.arange(len(block))
        return replace(self.take(row_indices), block=distinct), inverse

    def compute_parameters(self, draws: ParameterDraws) -> list[Value]:
        """Compute the row parameters at all the ``draws``, with shape (draws, rows)."""
        layout, block = self.specification.parameter_layout, self.block
        parameters = layout.compute_row_parameters(block.designs, block.offsets, draws.points)
        for index, effects in enumerate(draws.group_effects):
            assert self.specification.random_structure is not None
            for k, effect in enumerate(self.specification.random_structure.factors[index].effects):
                values = effects[k][self.levels[index]]
                values *= self.covariates[index][k][:, None]
                parameters[effect.predictor_index] += values.T
        return parameters

    def map_chunks[Result](
        self, draws: ParameterDraws, function: BlockFunction[Result]
    ) -> Iterator[Result]:
        """Apply ``function`` to consecutive chunks of the rows, each with all the ``draws``."""
        row_count = max(1, compute_chunk_size(self.specification) // len(draws))

        def evaluate_chunk(start: int) -> Result:
            chunk = self.take(slice(start, start + row_count))
            return function(chunk.block, chunk.compute_parameters(draws))

        return map_in_order(evaluate_chunk, range(0, len(self), row_count))


def iter_loadings(
    factor: RandomFactor, root: Array, covariates: Array
) -> Iterator[dict[int, Array]]:
    """Yield the multipliers of each of a factor's standard normal effects, by predictor index.

    They have shape (draws, rows). ``root`` has shape (draws, effects, effects).
    """
    for block in factor.blocks:
        indices = np.arange(block.effect_slice.start, block.effect_slice.stop)
        predictors = np.array([effect.predictor_index for effect in block.effects])
        rows = {int(k): indices[predictors == k] for k in np.unique(predictors)}
        for column in indices:
            yield {k: root[:, x, column].dot(covariates[x]) for k, x in rows.items()}


def compute_chunk_size(specification: ModelSpecification) -> int:
    """Return the number of draws times rows in a chunk."""
    return min(2 * specification.family.batch_kernel.max_element_count, 130_000)


def map_row_chunks[Result](
    model: FittedModel, draws: ParameterDraws, function: BlockFunction[Result]
) -> Iterator[Result]:
    """Apply ``function`` to consecutive chunks of all the fitted rows, with all the ``draws``."""
    specification = model.specification

    def evaluate_block(block: ModelBlock) -> list[Result]:
        return list(EncodedRows.from_block(specification, block).map_chunks(draws, function))

    return (result for results in model.rows.map(evaluate_block) for result in results)


def sum_row_chunks(
    model: FittedModel, draws: ParameterDraws, function: BlockFunction[Array]
) -> Array:
    """Sum ``function`` over the chunks of `map_row_chunks`, without retaining their results."""
    specification = model.specification

    def sum_block(block: ModelBlock) -> Array:
        return reduce(add, EncodedRows.from_block(specification, block).map_chunks(draws, function))

    return model.rows.sum(sum_block)


def compute_row_values(
    model: FittedModel, draws: ParameterDraws, function: BlockFunction[Array]
) -> Array:
    """Concatenate ``function``, whose last axis is the rows, over all the fitted rows.

    It is evaluated once for rows that have the same likelihood, so it must not be random, and must
    not read their frequencies.
    """
    specification = model.specification

    def evaluate_block(block: ModelBlock) -> Array:
        distinct, indices = EncodedRows.from_block(specification, block).aggregate_duplicates()
        return np.concatenate(list(distinct.map_chunks(draws, function)), -1)[..., indices]

    return np.concatenate(list(model.rows.map(evaluate_block)), -1)


def sum_over_tiles(
    model: FittedModel, draws: ParameterDraws, function: BlockFunction[Array]
) -> Array:
    """Apply `sum_over_encoded_tiles` to a ``function`` of a block and its row parameters."""
    return sum_over_encoded_tiles(
        model, draws, lambda tile, batch: function(tile.block, tile.compute_parameters(batch))
    )


def sum_over_encoded_tiles(
    model: FittedModel,
    draws: ParameterDraws,
    function: Callable[[EncodedRows, ParameterDraws], Array],
) -> Array:
    """Sum a frequency-weighted ``function``, whose last axis is the draws, over distinct rows.

    Each call of ``function`` has many rows and only some of the draws.
    """
    specification = model.specification
    chunk_size = compute_chunk_size(specification)

    def sum_tile(tile: EncodedRows) -> Array:
        size = max(1, chunk_size // len(tile))
        batches = (draws.take(slice(start, start + size)) for start in range(0, len(draws), size))
        return np.concatenate([function(tile, batch) for batch in batches], -1)

    def sum_block(block: ModelBlock) -> Array:
        rows = EncodedRows.from_block(specification, block).aggregate_duplicates()[0]
        count = 1 if len(rows) <= _MAX_TILE_ROWS else 2 * math.ceil(len(rows) / _MAX_TILE_ROWS / 2)
        size = math.ceil(len(rows) / count)
        tiles = [rows.take(slice(start, start + size)) for start in range(0, len(rows), size)]
        return reduce(add, map_in_order(sum_tile, tiles))

    return model.rows.sum(sum_block)


def compute_log_likelihoods(model: FittedModel, draws: ParameterDraws) -> Array:
    """Return the log-likelihoods as (draws, observations), repeating rows by their frequency."""
    family, dispersion = model.family, draws.dispersion[:, None]

    def evaluate_chunk(chunk: ModelBlock, parameters: list[Value]) -> Value:
        values = family.log_density(chunk.observed, parameters, dispersion)
        frequency = chunk.observed.frequency
        return values if frequency is None else np.repeat(values, frequency.astype(np.intp), -1)

    return np.hstack(list(map_row_chunks(model, draws, evaluate_chunk)))
