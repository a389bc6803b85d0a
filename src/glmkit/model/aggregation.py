"""Aggregation of duplicate rows into one row with a frequency."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from glmkit.array_types import AnyArray, IntArray
from glmkit.config import get_execution_options
from glmkit.data.columns import Frame, find_distinct_rows
from glmkit.execution.blocks import Blocks, MemoryBlocks
from glmkit.model.block import ModelBlock

# With a larger fraction of distinct rows, aggregation costs more than it saves.
_MAX_DISTINCT_FRACTION = 0.9


def aggregate_duplicate_rows(
    block: ModelBlock, extra_columns: Sequence[AnyArray] = ()
) -> tuple[ModelBlock, IntArray]:
    """Merge the rows that have the same likelihood. Also return each row's index in the result.

    Those rows also have the same ``extra_columns``, such as their groups.
    """
    observed, design = block.observed, block.designs[0]
    # One generic projection of the rows gives a cheap lower bound on the distinct count.
    projection = design.matvec(np.sqrt(np.arange(2.0, 2 + len(design.structure.column_slots))))
    if len(np.unique(projection)) > _MAX_DISTINCT_FRACTION * len(block):
        return block, np.arange(len(block))
    keys = [observed.y, observed.trials, observed.precision_weights, *block.offsets]
    columns = [column for design in block.designs for column in (*design.dense, *design.codes)]
    columns += extra_columns
    keys += [1.0 * column for column in columns if (column != column[0]).any()]
    first_rows, inverse = find_distinct_rows([key for key in keys if key is not None], len(block))
    if len(first_rows) == len(block):
        return block, np.arange(len(block))
    distinct = block.take(first_rows)
    frequency = np.bincount(inverse, observed.frequency).astype(float)
    return replace(distinct, observed=replace(distinct.observed, frequency=frequency)), inverse


def aggregate_blocks(
    rows: Blocks[ModelBlock], row_count: int
) -> tuple[Blocks[ModelBlock], Blocks[ModelBlock] | None, int]:
    """Aggregate the ``row_count`` rows of a narrow design, if the distinct ones fit in memory.

    Returns
    -------
    The rows, subsample and subsample stride of a `ModelData`. If too many rows are distinct, the
    rows are unchanged, and the aggregated first blocks are the subsample.
    """

    def aggregate_block(block: ModelBlock) -> tuple[ModelBlock, int]:
        without_columns = replace(block, frame=Frame({}, block.frame.row_indices))
        return aggregate_duplicate_rows(without_columns)[0], len(block)

    blocks, distinct_count, read_count = [], 0, 0
    for block, input_count in rows.map(aggregate_block):
        blocks.append(block)
        distinct_count, read_count = distinct_count + len(block), read_count + input_count
        if distinct_count > get_execution_options().max_aggregated_rows:
            return rows, MemoryBlocks(blocks), round(row_count / read_count)
    return MemoryBlocks(blocks), None, 1
