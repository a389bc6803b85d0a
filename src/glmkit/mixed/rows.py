"""The rows of a mixed model: products with the design ``Z`` of the effects, and passes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.design import kernels as design_kernels
from glmkit.design.matrix import DesignMatrix
from glmkit.execution.blocks import Blocks, MemoryBlocks, add_results
from glmkit.jets import Value
from glmkit.mixed import kernels
from glmkit.mixed.pattern import EffectPattern, encode_pairs
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import ParameterLayout, apply_weights
from glmkit.model.random_structure import RandomStructure

# Consecutive effects of one factor that enter one linear predictor: its index, and those effects.
type EffectRun = tuple[int, slice]
# Values for each row, by the index of a row parameter or by a sorted pair of them.
type RowValues = Mapping[int, Value]
type RowPairValues = Mapping[tuple[int, int], Value]


@dataclass(frozen=True, eq=False, kw_only=True)
class MixedBlock:
    """A block of rows, with its designs in the working basis.

    Attributes
    ----------
    covariates
        For each factor, the orthonormalized columns of its effects, of shape (effects, rows).
    pair_indices
        For each `PairBlock`, the index of each row's pair. The first are the factors' levels.
    cache
        What one pass leaves for the next. The reader removes it, and recomputes what is absent.
    """

    rows: ModelBlock
    covariates: Sequence[Array]
    pair_indices: Sequence[IntArray]
    cache: dict[object, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.pair_indices[0])

    def apply_weights(self, values: Value) -> Array:
        """Multiply each row's ``values`` by its weight in the kernel."""
        return apply_weights(values, self.rows.observed.kernel_weight, len(self))


def locate_pairs(pattern: EffectPattern, levels: Sequence[IntArray]) -> list[IntArray]:
    """Return `MixedBlock.pair_indices` for rows that have ``levels`` in each factor."""
    indices = []
    for left, right, _, _, keys, _ in pattern.blocks:
        if keys is None:
            indices.append(levels[left])
            continue
        row_keys = encode_pairs(levels[left], levels[right], pattern.shapes[right][1])
        indices.append(np.searchsorted(keys, row_keys).astype(np.int32))
    return indices


@dataclass(frozen=True, eq=False)
class EffectDesign:
    """The operations of ``Z`` on one block. The methods named add accumulate into ``out``."""

    structure: RandomStructure
    pattern: EffectPattern

    @cached_property
    def runs(self) -> list[list[EffectRun]]:
        """The runs of each factor."""
        result = []
        for factor in self.structure.factors:
            runs, stop = [], 0
            for index, effects in groupby(effect.predictor_index for effect in factor.effects):
                runs.append((index, slice(stop, stop := stop + len(list(effects)))))
            result.append(runs)
        return result

    def _iter_runs(
        self, block: MixedBlock, tables: Sequence[Array]
    ) -> Iterator[tuple[int, IntArray, Array, Array]]:
        """Yield each run's predictor, levels, covariates, and rows of its factor's tables."""
        for factor, runs in enumerate(self.runs):
            levels, covariates = block.pair_indices[factor], block.covariates[factor]
            for predictor, effects in runs:
                yield predictor, levels, covariates[effects], tables[factor][..., effects, :]

    def compute_row_parameters(
        self, block: MixedBlock, layout: ParameterLayout, point: Array, coefficients: Array
    ) -> list[Value]:
        """Compute the row parameters at the fixed ``point`` and the effects ``coefficients``.

        Both can be batches, with a vector in each row.
        """
        parameters = layout.compute_row_parameters(block.rows.designs, block.rows.offsets, point)
        tables = self.pattern.split_batch(coefficients)
        for predictor, levels, covariates, table in self._iter_runs(block, tables):
            out = parameters[predictor].reshape(len(table), -1)
            kernels.gather_products(levels, table, covariates, out)
        return parameters

    def add_rmatvec(self, block: MixedBlock, values: RowValues, out: Array) -> None:
        """Add ``Z' v``, where ``values`` has the array ``v``, or a batch, of each predictor."""
        tables = self.pattern.split_batch(out)
        for predictor, levels, covariates, table in self._iter_runs(block, tables):
            if predictor in values:
                batch = values[predictor].reshape(len(table), -1)
                kernels.scatter_products(levels, batch, covariates, table)

    def _iter_entries(
        self, block: MixedBlock, values: Array
    ) -> Iterator[tuple[tuple[int, int], IntArray, Array, Array, Array, bool]]:
        """Yield, for each left effect and right run of each `PairBlock`, its part of ``values``.

        An item has the predictors, the pair indices, the left and right covariates, that part, and
        whether it also represents its transpose.
        """
        for pair, indices in zip(self.pattern.blocks, block.pair_indices, strict=True):
            table, right_covariates = pair.get_values(values), block.covariates[pair.right]
            for row, effect in enumerate(self.structure.factors[pair.left].effects):
                left, index = block.covariates[pair.left][row], effect.predictor_index
                for predictor, effects in self.runs[pair.right]:
                    key = min(index, predictor), max(index, predictor)
                    right, part = right_covariates[effects], table[row, effects]
                    yield key, indices, left, right, part, pair.left != pair.right

    def add_cross_product(self, block: MixedBlock, weights: RowPairValues, out: Array) -> None:
        """Add the block values of ``Z' W Z``, with an array of ``weights`` by predictors."""
        for key, indices, left, right, table, _ in self._iter_entries(block, out):
            if key in weights:
                kernels.scatter_products(indices, (weights[key] * left)[None], right, table[None])

    def compute_row_forms(self, block: MixedBlock, values: Array) -> dict[tuple[int, int], Array]:
        """Compute each row's ``Z M Z'`` for the block ``values`` of ``M``, by pairs of predictors.

        The value of two different predictors is the sum of both entries.
        """
        forms: dict[tuple[int, int], Array] = {}
        for key, indices, left, right, table, is_doubled in self._iter_entries(block, values):
            products = np.zeros(len(block))
            kernels.gather_products(indices, table[None], right, products[None])
            products *= 2 * left if is_doubled else left
            forms[key] = forms[key] + products if key in forms else products
        return forms

    def add_design_product(
        self, block: MixedBlock, design: DesignMatrix, weights: RowValues, out: Array
    ) -> None:
        """Add ``Z' W X`` as (effects, slots of ``design``), with ``weights`` for each predictor."""
        arrays = design.dense, design.codes, design.structure.coded_terms
        tables = self.pattern.split_vectors(out)
        for predictor, levels, covariates, table in self._iter_runs(block, tables):
            for covariate, sums in zip(covariates, table, strict=True):
                if predictor in weights:
                    vector, by_level = (
                        weights[predictor] * covariate,
                        sums.reshape(-1, out.shape[1]),
                    )
                    design_kernels.add_grouped_sums(*arrays, levels, vector, by_level)

    def add_parameter_products(
        self,
        block: MixedBlock,
        layout: ParameterLayout,
        weights: RowPairValues,
        out: Sequence[Array],
    ) -> None:
        """Add ``Z' W X`` for each row parameter, in `MixedProblem.cross_product_shapes`."""
        parts = layout.part_indices
        for index, sums in enumerate(out):
            keys = {k: (min(k, index), max(k, index)) for k in range(len(parts))}
            selected = {k: weights[pair] for k, pair in keys.items() if pair in weights}
            if index < len(parts):
                self.add_design_product(block, block.rows.designs[parts[index]], selected, sums)
            else:
                self.add_rmatvec(block, selected, sums[:, 0])


@dataclass(frozen=True, eq=False)
class MixedRows:
    """Blocks in partitions, each of which accumulates into one set of arrays over the effects."""

    partitions: Blocks[Sequence[MixedBlock]]

    @classmethod
    def from_blocks(cls, blocks: Blocks[MixedBlock], sum_size: int) -> MixedRows:
        """Partition ``blocks`` so that sums of ``sum_size`` cost no more than the rows in all."""
        if not isinstance(blocks, MemoryBlocks):
            return cls(blocks.transform(lambda block: (block,)))
        items = blocks.blocks
        count = min(len(items), max(2, sum(map(len, items)) // sum_size // 2 * 2))
        return cls(MemoryBlocks([items[start::count] for start in range(count)]))

    @property
    def is_in_memory(self) -> bool:
        """Whether every pass gets the same blocks, so that their caches are of use."""
        return isinstance(self.partitions, MemoryBlocks)

    def accumulate[Result](
        self, shapes: Sequence[int | tuple[int, ...]], add_block: Callable[..., Result]
    ) -> tuple[Result, list[Array]]:
        """Call ``add_block(block, *arrays)`` for all blocks, starting from zeros of ``shapes``.

        Return the sum of its results, and the arrays.
        """

        def sum_partition(blocks: Sequence[MixedBlock]) -> tuple[Result, list[Array]]:
            arrays = [np.zeros(shape) for shape in shapes]
            total = add_block(blocks[0], *arrays)
            for block in blocks[1:]:
                total = add_results(total, add_block(block, *arrays))
            return total, arrays

        return self.partitions.sum(sum_partition)
