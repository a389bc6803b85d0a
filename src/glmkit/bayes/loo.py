"""Leave-one-out cross-validation of a posterior, by observation or by group.

Each unit takes the first of these estimates that is reliable: Pareto-smoothed importance sampling
(Vehtari, Gelman and Gabry, 2017) with the effects of its own levels integrated out; the same with
those of the smallest level that contains it too; a refit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from glmkit.array_types import Array, IntArray, Mask
from glmkit.bayes.loo_refits import MAX_LOG_DENSITY_ERROR, RefitFunction, UnitRefitter
from glmkit.bayes.loo_units import LooUnits, RowSets
from glmkit.bayes.predictive_rows import ParameterDraws, compute_row_values
from glmkit.bayes.psis import compute_max_pareto_k, compute_psis_loo
from glmkit.errors import GlmError
from glmkit.fitting.fitted_model import FittedModel
from glmkit.jets import Value
from glmkit.model.block import ModelBlock
from glmkit.model.parameter_layout import apply_weights

# Above this Pareto k, the weights have no variance, and their biases add up over many units.
_MAX_CONDITIONAL_PARETO_K = 0.5
# The other rows of a level that is integrated over for the sake of one unit.
_MAX_ADDED_ROWS = 200
# Above this many draws times rows, quadrature uses evenly spaced draws, at least this many.
_MAX_INTEGRATED_ELEMENTS, _MIN_INTEGRATED_DRAWS = 4_000_000, 1000


@dataclass(frozen=True, eq=False, kw_only=True)
class PointwiseLoo:
    """The statistics of each group, or of each fitted row with its ``frequency`` observations.

    Attributes
    ----------
    elpd, in_sample_log_density
        The log predictive density of one unit, with it excluded and included.
    pareto_k, max_pareto_k
        The tail index of the importance weights, and the largest that gives a reliable estimate.
    is_integrated, is_refitted
        Whether the weights have some effects integrated out, and whether ``elpd`` is from a refit.
    is_inaccurate
        Whether the quadrature or the refit did not converge.
    refit_errors
        The distinct messages of the refits that raised an error.
    """

    elpd: Array
    in_sample_log_density: Array
    pareto_k: Array
    max_pareto_k: float
    frequency: Array
    is_integrated: Mask
    is_refitted: Mask
    is_inaccurate: Mask
    refit_errors: tuple[str, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class LooProblem:
    """A posterior's ``draws``, and their effective sample size per draw.

    ``group_indices`` numbers each fitted row's group consecutively, or is None for observations.
    """

    model: FittedModel
    draws: ParameterDraws
    efficiency: float
    group_indices: IntArray | None = None

    @cached_property
    def units(self) -> LooUnits:
        return LooUnits.from_model(self.model, self.group_indices)


class _LooEstimates:
    """The current estimates for the distinct units of a ``problem``, which each method improves."""

    def __init__(self, problem: LooProblem, statistics: Array) -> None:
        self.problem, self.draw_count = problem, len(problem.draws)
        self.elpd, self.in_sample, self.pareto_k = statistics
        self.is_integrated, self.is_refitted = np.zeros((2, len(self.elpd)), bool)
        self.errors, self.refit_errors = np.zeros(len(self.elpd)), list[str]()

    def estimate_sets(
        self, unit_indices: IntArray, sets: RowSets, is_optional: bool = False
    ) -> Array:
        """Estimate ``unit_indices`` from ``sets``, and return their in-sample log densities.

        With ``is_optional``, a unit whose quadrature does not converge keeps its earlier estimate.
        """
        problem, units, draws = self.problem, self.problem.units, self.problem.draws
        if is_integrated := units.has_integrated_effects(sets):
            draws = draws.thin(
                len(sets.row_indices), _MAX_INTEGRATED_ELEMENTS, _MIN_INTEGRATED_DRAWS
            )
        efficiency = min(problem.efficiency * len(problem.draws) / len(draws), 1.0)

        def estimate_batch(values: Array, errors: Array) -> Array:
            return np.vstack([compute_psis_loo(np.ascontiguousarray(values.T), efficiency), errors])

        elpd, in_sample, pareto_k, errors = units.map_log_likelihoods(sets, draws, estimate_batch)
        is_used = (errors <= MAX_LOG_DENSITY_ERROR) | (not is_optional)
        if len(indices := unit_indices[is_used]):
            self.elpd[indices], self.pareto_k[indices] = elpd[is_used], pareto_k[is_used]
            self.errors[indices], self.is_integrated[indices] = errors[is_used], is_integrated
            self.draw_count = min(self.draw_count, len(draws))
        return np.asarray(in_sample)

    def integrate_enclosing_levels(self) -> None:
        if len(indices := np.flatnonzero(self.pareto_k > _MAX_CONDITIONAL_PARETO_K)):
            for selected, sets in self.problem.units.iter_enclosing_sets(indices, _MAX_ADDED_ROWS):
                self.estimate_sets(selected, sets, is_optional=True)

    def refit_units(
        self, refit: RefitFunction, max_count: int, report_fraction: Callable[[float], None]
    ) -> None:
        """Refit at most ``max_count`` of the unreliable units, those with the highest k first."""
        problem = self.problem
        indices = np.flatnonzero(self.pareto_k > compute_max_pareto_k(self.draw_count))
        indices = indices[np.argsort(-self.pareto_k[indices], kind="stable")][:max_count]
        for position, index in enumerate(indices.tolist()):
            report_fraction(position / len(indices))
            refitter = UnitRefitter(
                units=problem.units, draws=problem.draws, efficiency=problem.efficiency, refit=refit
            )
            try:
                self.elpd[index], self.errors[index] = refitter.compute_log_density(index)
                self.is_refitted[index] = True
            except GlmError as error:
                self.refit_errors.append(str(error).splitlines()[0])


def compute_pointwise_loo(
    problem: LooProblem,
    refit: RefitFunction,
    max_refit_count: int,
    report_fraction: Callable[[float], None],
) -> PointwiseLoo:
    """Estimate each unit's log predictive density, with at most ``max_refit_count`` refitted."""
    indices: IntArray | slice = slice(None)
    if problem.group_indices is not None:
        groups = np.arange(problem.group_indices.max() + 1)
        estimates = _LooEstimates(problem, np.empty((3, len(groups))))
        estimates.in_sample = estimates.estimate_sets(groups, problem.units.build_sets(groups))
        frequency, needs_units = np.ones(len(groups)), True
    else:
        statistics, frequency = _compute_conditional_statistics(problem)
        has_high_k = (statistics[2] > compute_max_pareto_k(len(problem.draws))).any()
        # Otherwise the rows need not be in memory.
        if needs_units := problem.model.mixed is not None or bool(has_high_k and max_refit_count):
            indices = problem.units.distinct_indices
            statistics = statistics[:, np.unique(indices, return_index=True)[1]]
        estimates = _LooEstimates(problem, statistics)
        if needs_units and len(rows := problem.units.find_single_observations()):
            estimates.estimate_sets(rows, problem.units.build_sets(rows))
    if problem.model.mixed is not None:
        estimates.integrate_enclosing_levels()
    estimates.refit_units(refit, max_refit_count, report_fraction)
    return PointwiseLoo(
        elpd=estimates.elpd[indices],
        in_sample_log_density=estimates.in_sample[indices],
        pareto_k=estimates.pareto_k[indices],
        max_pareto_k=compute_max_pareto_k(estimates.draw_count),
        frequency=frequency,
        is_integrated=estimates.is_integrated[indices],
        is_refitted=estimates.is_refitted[indices],
        is_inaccurate=~(estimates.errors[indices] <= MAX_LOG_DENSITY_ERROR),
        refit_errors=tuple(dict.fromkeys(estimates.refit_errors)),
    )


def _compute_conditional_statistics(problem: LooProblem) -> tuple[Array, Array]:
    """Return `compute_psis_loo` for the fitted rows given all effects, and their frequencies."""
    model, efficiency = problem.model, problem.efficiency
    family, dispersion = model.family, problem.draws.dispersion[:, None]

    def evaluate_chunk(chunk: ModelBlock, parameters: list[Value]) -> Array:
        values = family.log_density(chunk.observed, parameters, dispersion)
        return compute_psis_loo(np.ascontiguousarray(values.T), efficiency)

    statistics = compute_row_values(model, problem.draws, evaluate_chunk)
    frequencies = model.rows.map(lambda x: apply_weights(1.0, x.observed.frequency, len(x)))
    return statistics, np.concatenate(list(frequencies))
