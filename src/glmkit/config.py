"""Limits on the size of a request, and the thresholds that choose between code paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

# A request above one of these limits raises an error before anything large is allocated.
MAX_FORMULA_LENGTH = 200_000
MAX_FORMULA_DEPTH = 50
MAX_COEFFICIENTS = 10_000
# The random effects of one level, and those of all the factors that are crossed with the largest.
MAX_LEVEL_EFFECTS = 40
MAX_CROSSED_EFFECTS = 25_000
# A sampler multiplies those effects by a dense matrix in every step.
MAX_SAMPLED_CROSSED_EFFECTS = 5_000
# The random effects times the parameters of a mixed model.
MAX_EFFECT_PARAMETER_PRODUCT = 200_000_000
# The quadrature nodes for one effect, and for all the effects of a level.
MAX_NODE_COUNT, MAX_PRODUCT_NODE_COUNT = 320, 200_000
MAX_GRID_POINTS = 100_000
# The elements of a covariance, a Jacobian or a set of draws in one result: 800 MB.
MAX_RESULT_ELEMENTS = 100_000_000


@dataclass(frozen=True, kw_only=True, slots=True)
class ExecutionOptions:
    """The sizes and cost thresholds that choose between code paths.

    The defaults suit real data. Tests override them to reach the paths for large data with few
    rows. An element is one 64-bit float, and a cost is a count of multiplications.
    """

    # --- Memory and execution ---
    # The memory that the process may still allocate. None queries the operating system.
    available_memory_bytes: int | None = None
    # Data up to this size are loaded without checking the available memory.
    max_unchecked_bytes: int = 16_000_000
    # The rows in one chunk of a stream. A wide table has fewer.
    max_chunk_rows: int = 131_072
    # With fewer rows, submitting a column to a thread costs more than converting it.
    min_threaded_conversion_rows: int = 50_000
    # Dask workers combine partial sums in groups of this size, so that the client receives few.
    dask_fan_in: int = 16
    # A progress bar appears only after this delay.
    progress_delay_seconds: float = 2.0

    # --- Files ---
    # A delimited file up to this size is one chunk, and is parsed without importing Arrow.
    csv_single_chunk_bytes: int = 300_000
    # The approximate size of a larger file's first and last chunks, which are parsed in Python.
    csv_end_chunk_bytes: int = 32_000
    # The approximate size of its other chunks.
    csv_chunk_bytes: int = 1 << 22
    # From this size, pandas saves more time on a Stata file than its import takes.
    min_pandas_stata_bytes: int = 5_000_000
    # The cells of a Stata file that pandas reads at a time.
    stata_chunk_elements: int = 4_000_000

    # --- Formulas, designs and fits ---
    # Quantiles of more rows are computed in passes, or omitted, instead of gathering the rows.
    max_gathered_rows: int = 4_000_000
    # A fixed maximum for the rows in one block. None derives it from the design's structure.
    block_rows: int | None = None
    # Up to both of these (rows * columns, and rows * columns^2), expanding factors to dense
    # columns takes less time than loading Numba.
    max_dense_design_elements: float = 4_000_000
    max_dense_design_cost: float = 250_000_000
    # Eliminating a factor's levels is faster than a dense factorization only if the matrix has
    # more columns than the first, of which the levels are at least the second as a fraction.
    max_dense_matrix_columns: float = 100
    min_eliminated_fraction: float = 1 / 3
    # From this many rows, a fit to a subsample gives initial values that repay their cost.
    min_subsample_start_rows: int = 60_000
    # The distinct rows that are kept in memory after duplicate rows are aggregated.
    max_aggregated_rows: int = 1_000_000
    # The quadrature nodes times the levels in one pass. More nodes take more passes.
    max_quadrature_elements: int = 8_000_000
    # A sampler maps crossed factors jointly if that costs less than the first plus the second for
    # each row.
    min_conditional_cost: float = 15_000
    conditional_row_cost: float = 3

    # --- Covariances and degrees of freedom ---
    # The elements of the clusters' score totals in one pass. More clusters take more passes.
    max_cluster_total_elements: int = 16_000_000
    # The same for the clusters' cross products, which CR2 needs.
    max_cluster_product_elements: int = 32_000_000
    # CR2 costs clusters * parameters^3 without elimination. Above the first, levels nested in the
    # clusters are eliminated; above the second, those of any large factor are.
    nested_elimination_cost: float = 3e7
    crossed_elimination_cost: float = 3e8
    # CR2 decomposes every cluster while clusters * (dimension^2 + 25) is at most this.
    max_exact_cr2_cost: float = 200_000
    # CR2 raises an error if decomposed clusters * dimension^3 exceeds this.
    max_cr2_cost: float = 2e11
    # Satterthwaite degrees of freedom: below the first cost no faster form is worth building, and
    # above the second a bound replaces the exact values of row-level results.
    negligible_df_cost: float = 2e7
    max_exact_df_cost: float = 1e10
    # The whitened dimension of a quartic form, whose matrix then takes 5 MB.
    max_quartic_dimension: int = 40

    # --- Resampling, predictions and validation ---
    # Replicates are fitted in batches if the pairwise products of all rows' columns fit in this.
    max_batched_refit_elements: int = 8_000_000
    # The sampling units that one random stream resamples. It determines a seed's replicates, which
    # a saved model regenerates, so another value changes results.
    resampling_tile_units: int = 16_384
    # The elements of a Jacobian or of draws in one batch of row-level results.
    max_row_batch_elements: int = 2_000_000
    # With fewer grid points (three times the 24 Chebyshev nodes), interpolation saves little.
    min_interpolation_points: int = 72
    # Below this many predictions in a single-level model's average over draws, evaluating them all
    # takes less time than loading Numba to interpolate them.
    min_interpolated_predictions: float = 20_000_000
    # From this many in one batch, a posterior's marginal means are interpolated in a table.
    min_tabulated_integrals: int = 12_000
    # Validation keeps about this many of the rows that are streamed or on a cluster.
    max_validation_rows: int = 2_000_000


_DEFAULT_OPTIONS = ExecutionOptions()
_OPTIONS = ContextVar("execution_options", default=_DEFAULT_OPTIONS)


def get_execution_options() -> ExecutionOptions:
    """Return the options of the current context. Call this at the point of use, not on import."""
    return _OPTIONS.get()


@contextmanager
def override_execution_options(**changes: Any) -> Iterator[None]:
    """Replace fields of `ExecutionOptions` within a ``with`` block.

    The changes apply to the calling thread, and to the tasks that it submits to glmkit's thread
    pool or to Dask workers. Other threads are unaffected.

    Examples
    --------
    >>> with override_execution_options(block_rows=64):
    ...     get_execution_options().block_rows
    64
    """
    token = _OPTIONS.set(replace(_OPTIONS.get(), **changes))
    try:
        yield
    finally:
        _OPTIONS.reset(token)
