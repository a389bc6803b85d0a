"""The approximation that defines a multilevel posterior's coordinates, and their whitening.

The rows' weights are first those of the effects' modes, and then their means over a pilot run.
"""

from dataclasses import dataclass, replace

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.bayes.chains import WhitenedTarget
from glmkit.bayes.hmc import run_pilot
from glmkit.bayes.multilevel.density import MultilevelModel, MultilevelPosterior
from glmkit.bayes.multilevel.quadratic import QuadraticKernel
from glmkit.bayes.symmetrization import symmetrize_target
from glmkit.errors import ConvergenceError, DataError, Option, format_list
from glmkit.mixed.generalized_fit import compute_predictor_unit
from glmkit.mixed.modes import find_modes
from glmkit.optimize.convergence import QuasiNewtonOptions
from glmkit.optimize.objective import ObjectiveEvaluation
from glmkit.optimize.quasi_newton import maximize_quasi_newton

_INITIAL_SCALE = 0.7
_MAX_ROUNDS = 12
# The rounds end once the center moves by less than this many standard deviations.
_CENTER_TOLERANCE = 1.0
# The modes are precise, so that residuals that vanish are seen to.
_MODE_TOLERANCE = 1e-8
_SEARCH_OPTIONS = QuasiNewtonOptions(
    max_iterations=30, decrement_tolerance=1e-2, flat_decrement=0.0, should_verify=False
)
_DIFFERENCE_STEP = 1e-5
# The largest standard deviation that whitening assumes, in units of the coordinates' scales.
_MAX_SCALED_SD = 10.0
# A fixed coefficient is mapped with the effects if, over the plausible covariances, its variance
# changes by more than this ratio. Otherwise it would form a funnel with them.
_MAX_VARIANCE_RATIO = 2.0
_MAX_MAPPED_COEFFICIENTS = 24
_PILOT_DRAW_COUNT = 24
# A residual standard deviation below this fraction of the single-level model's is vanishing.
_MIN_SIGMA_RATIO = 1e-6


@dataclass(frozen=True, eq=False)
class _TrailingObjective:
    """A ``density`` as an `Objective` of its last coordinates, with the others at zero."""

    density: MultilevelPosterior
    scales: Array

    def __call__(self, point: Array, order: int) -> ObjectiveEvaluation:
        count, steps = len(point), _DIFFERENCE_STEP / self.scales
        positions = np.zeros((1 + count * (order == 2), self.density.dimension))
        positions[:, -count:] = point
        if order == 2:
            positions[1:, -count:] += np.diag(steps)
        values, gradients = self.density.compute_values_and_gradients(positions)
        gradients = gradients[:, -count:]
        if not np.isfinite(values[0] + gradients[0].sum()):
            return ObjectiveEvaluation.from_undefined(point, is_infeasible=True)
        if order == 1:
            return ObjectiveEvaluation(float(values[0]), gradients[0])
        matrix = np.nan_to_num((gradients[0] - gradients[1:]) / steps[:, None], posinf=0, neginf=0)
        return ObjectiveEvaluation(float(values[0]), gradients[0], (matrix + matrix.T) / 2)

    def compute_root(self, point: Array) -> Array:
        """Return a root of the covariance that the curvature at ``point`` implies."""
        if (matrix := self(point, 2).negative_hessian) is None:
            raise _build_infeasible_error()
        matrix = np.asarray(matrix)
        norms = np.maximum(np.sqrt(np.abs(matrix.diagonal())), self.scales / _MAX_SCALED_SD)
        values, vectors = np.linalg.eigh(matrix / norms / norms[:, None])
        min_values = np.square(self.scales / _MAX_SCALED_SD / norms) @ np.square(vectors)
        return np.asarray(
            vectors / np.sqrt(np.maximum(np.abs(values), min_values)) / norms[:, None]
        )


def build_whitened_target(
    model: MultilevelModel, position: Array, fixed_scales: Array, generator: np.random.Generator
) -> tuple[MultilevelPosterior, WhitenedTarget]:
    """Approximate the posterior, from a ``position`` of the single-level posterior.

    ``fixed_scales`` has the typical change of a linear predictor for each of its coordinates.
    """
    problem = model.problem
    point = model.fixed.transform.to_points(position)
    unit = compute_predictor_unit(problem, _to_mixed_point(model, point, None))
    fixed_scales = fixed_scales.copy()
    fixed_scales[problem.likelihood.parameter_layout.slices[0]] /= unit
    fixed_scales[model.fixed.transform.log_indices] = 1.0
    scales = np.concatenate([fixed_scales, np.ones(model.covariances.count)])
    start = np.concatenate([position, model.covariances.build_uncorrelated(_INITIAL_SCALE * unit)])
    kernel, center, root = _find_center(model, start, scales, unit)
    indices = _select_mapped_coefficients(model, kernel, center, root)
    density = MultilevelPosterior(model, kernel, indices)
    center[indices], scales[indices] = 0.0, 1.0
    outer_count = density.fixed_slice.start - density.inner_count
    center = np.concatenate([np.zeros(outer_count), center])
    objective = _TrailingObjective(density, np.concatenate([np.ones(outer_count), scales]))
    target = WhitenedTarget(
        density=density,
        center=np.concatenate([np.zeros(density.inner_count), center]),
        scales=np.ones(density.inner_count),
        root=objective.compute_root(center),
        generator=generator,
        has_boundary=problem.family.domain.is_bounded,
    )
    if not density.is_integrated:
        density, target = _refine_kernel(density, target)
    first = density.fixed_slice.stop
    return density, symmetrize_target(target, slice(first, first + model.covariances.effect_count))


def _refine_kernel(
    density: MultilevelPosterior, target: WhitenedTarget
) -> tuple[MultilevelPosterior, WhitenedTarget]:
    """Replace the rows' weights at the modes by their means over a pilot run."""
    (target, positions), model, indices = run_pilot(target), density.model, density.mapped_indices
    selected = positions[np.linspace(0, len(positions) - 1, _PILOT_DRAW_COUNT).astype(np.intp)]
    kernel = QuadraticKernel.from_draws(model.problem, density.to_coefficients(selected, None))
    refined, center = MultilevelPosterior(model, kernel, indices), target.center.copy()
    center[: density.fixed_slice.start] = center[density.fixed_slice][indices] = 0.0
    if not np.isfinite(refined.compute_values(center[None])[0]):
        return density, target
    scales = np.ones(len(target.scales))
    return refined, replace(target, density=refined, center=center, scales=scales)


def _to_mixed_point(model: MultilevelModel, point: Array, coordinates: Array | None) -> Array:
    """Convert a single-level point and any covariance coordinates to a `MixedProblem`'s point."""
    problem = model.problem
    result = np.zeros(problem.root_start + problem.parameterization.size)
    result[: len(point)] = point
    result[problem.fixed_count : problem.root_start] *= 2
    if coordinates is not None:
        roots = model.covariances.compute_state(coordinates[None]).roots[0]
        blocks = [roots[rows, rows] for rows in model.covariances.block_slices]
        result[problem.root_start :] = problem.parameterization.from_roots(blocks)
    return result


def _find_center(
    model: MultilevelModel, center: Array, scales: Array, unit: float
) -> tuple[QuadraticKernel, Array, Array]:
    """Alternate between the effects' modes and the maximum of the approximate marginal density.

    Return the kernel, and the center and the covariance root of the last coordinates.
    """
    problem, count = model.problem, model.fixed.parameter_count
    pattern, no_indices = problem.pattern, np.empty(0, np.intp)
    initial_point = point = model.fixed.transform.to_points(center[:count])
    modes, effects, result = np.zeros(pattern.size), np.zeros(pattern.size), None
    for _ in range(_MAX_ROUNDS):
        mixed_point = _to_mixed_point(model, point, center[count:])
        starts = (modes, np.zeros(pattern.size))
        states = (find_modes(problem, mixed_point, x, unit, _MODE_TOLERANCE) for x in starts)
        if (state := next(filter(None, states), None)) is not None:
            modes = state.modes
            effects = pattern.multiply_levels(state.roots, modes)
        kernel = QuadraticKernel.from_draws(problem, np.concatenate([effects, point])[None])
        objective = _TrailingObjective(MultilevelPosterior(model, kernel, no_indices), scales)
        maximum = maximize_quasi_newton(objective, center, scales, _SEARCH_OPTIONS)
        if not np.isfinite(maximum.value):
            if result is not None:
                break
            # Smaller effects can keep every mean in the range of the link.
            center[count : count + model.covariances.effect_count] -= 1.0
            continue
        # The last step of a search is not evaluated, and can leave the domain.
        previous, center = center, maximum.point - maximum.step * maximum.is_converged
        result = kernel, center, objective
        position = np.concatenate([np.zeros(objective.density.fixed_slice.start), center])
        (coefficients,) = objective.density.to_coefficients(position[None], None)
        effects, point = coefficients[: pattern.size], coefficients[pattern.size :]
        _validate_residuals(model, initial_point, point)
        step = center - previous
        if abs(step @ np.asarray(maximum.negative_hessian) @ step) < _CENTER_TOLERANCE**2:
            break
    if result is None:
        raise _build_infeasible_error()
    kernel, center, objective = result
    return kernel, center, objective.compute_root(center)


def _validate_residuals(model: MultilevelModel, initial_point: Array, point: Array) -> None:
    problem = model.problem
    if (point - initial_point)[problem.fixed_count :].sum() < np.log(_MIN_SIGMA_RATIO):
        labels = dict.fromkeys(block.term.label for block in problem.structure.blocks)
        raise DataError(
            f"The fixed terms and {format_list(labels)} fit every row, to at least six digits, so "
            "sigma cannot be told from 0, where the posterior is improper.\nIf the outcome is "
            "constant within each group, model one row for each group. Otherwise remove terms."
        )


def _build_infeasible_error() -> ConvergenceError:
    return ConvergenceError(
        t"No group effects were found that keep every mean in the range of the link.\nUse the "
        t"logit {Option('link')} for a probability, or the log link for another positive mean."
    )


def _select_mapped_coefficients(
    model: MultilevelModel, kernel: QuadraticKernel, center: Array, root: Array
) -> IntArray:
    """Return the fixed coefficients whose marginal or conditional variances depend on the sds."""
    problem, count = model.problem, model.fixed.parameter_count
    pattern, layout = problem.pattern, problem.likelihood.parameter_layout
    indices = np.arange(layout.slices[len(layout.part_indices) - 1].stop)
    indices = np.setdiff1d(indices, model.fixed.transform.log_indices)
    border, point = model.add_prior(kernel).border[indices], kernel.origin[pattern.size :]
    changes = np.minimum(2 * np.linalg.norm(root[count:], axis=1), 3.0)
    changes[model.covariances.effect_count :] = 0.0
    variances = []
    for sign in (-1, 1) if len(indices) else ():
        mixed_point = _to_mixed_point(model, point, center[count:] + sign * changes)
        relative = mixed_point[problem.root_start :] / problem.get_dispersion(mixed_point) ** 0.5
        roots = problem.parameterization.build_roots(relative)
        if (precision := pattern.factorize(kernel.information, roots)) is None:
            return indices[:0]
        cross = pattern.multiply_levels(roots, np.ascontiguousarray(border[:, : pattern.size].T))
        matrix = border[:, pattern.size + indices] - cross.T @ precision.solve(cross)
        norms = np.sqrt(np.abs(matrix.diagonal())) + 1e-300
        inverse = np.linalg.inv(matrix / norms / norms[:, None] + 1e-12 * np.eye(len(norms)))
        variances.append(np.array([np.ones(len(norms)), inverse.diagonal()]) / norms**2)
    if not variances:
        return indices
    ratios = np.nan_to_num(variances[1] / variances[0]).max(0)
    selected = np.argsort(-ratios)[:_MAX_MAPPED_COEFFICIENTS]
    return np.sort(indices[selected[ratios[selected] > _MAX_VARIANCE_RATIO]])
