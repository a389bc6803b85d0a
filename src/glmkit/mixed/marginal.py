"""The marginal log-likelihood of any family, by Laplace's method or adaptive quadrature.

The gradient is exact. It includes the dependence of the modes and of their precision on the
parameters, which needs the kernel's third derivatives.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array
from glmkit.jets import Value, get_partials, get_value, seed_jets
from glmkit.mixed import kernels
from glmkit.mixed.modes import ModeState, RowModel, find_modes
from glmkit.mixed.problem import MixedProblem
from glmkit.mixed.quadrature import integrate_levels
from glmkit.mixed.rows import MixedBlock
from glmkit.model.parameter_layout import HessianSums, apply_weights
from glmkit.optimize.objective import ObjectiveEvaluation

# The tolerances of the modes. A finite difference of the gradient needs the first.
MODE_TOLERANCE, COARSE_MODE_TOLERANCE = 1e-11, 1e-2
# While the modes change by more than the first, an inexact search allows this fraction of that.
MIN_INEXACT_DISTANCE, INEXACT_FRACTION = 1e-4, 0.003
# Where a density that is not log-concave makes the precision singular, Laplace's approximation is
# infinite. It is treated as undefined below this pivot, which is otherwise at least 1.
MIN_LAPLACE_PIVOT = 0.2


class MarginalState(NamedTuple):
    """The modes at ``point``, and their derivatives of shape (effects, parameters)."""

    point: Array
    modes: ModeState
    mode_jacobian: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class _GradientPass:
    """The sums of one pass at the modes, all at a dispersion of 1.

    Attributes
    ----------
    multipliers
        The block values of the objective's derivative in ``Z' W Z``.
    includes_scores
        Whether the gradient includes the kernel's own scores, as it does without quadrature.
    dispersion
        That of the full log density, or None if it is not needed.
    """

    model: RowModel
    multipliers: Array
    includes_scores: bool
    includes_hessian: bool
    dispersion: float | None

    def add_block(
        self, block: MixedBlock, effect_gradient: Array, *cross_products: Array
    ) -> tuple[Array, HessianSums, Array]:
        """Add the derivatives of ``trace(multipliers @ Z' W Z)`` in the coefficients.

        ``cross_products`` get the derivatives of ``Z' s`` in the slots of each row parameter.
        Return the gradient and the Hessian's sums in the fixed parameters, and the log density with
        its derivative in log(dispersion).
        """
        model, designs, observed = self.model, block.rows.designs, block.rows.observed
        design, layout, weight = model.design, model.layout, observed.kernel_weight
        derivatives, count = model.differentiate_kernel(block, 3), len(layout.part_indices)
        assert derivatives is not None
        parameters, _, jet = derivatives
        second, third, changes = jet.second or {}, jet.third or {}, dict[int, Value]()
        for pair, forms in design.compute_row_forms(block, self.multipliers).items():
            for index in range(len(parameters)):
                a, b, c = sorted((*pair, index))
                if (a, b, c) in third:
                    changes[index] = changes.get(index, 0.0) - forms * third[a, b, c]
        weighted = {k: block.apply_weights(x) for k, x in changes.items() if k < count}
        design.add_rmatvec(block, weighted, effect_gradient)
        for index, scores in jet.first.items() if self.includes_scores else ():
            changes[index] = changes[index] + scores if index in changes else scores
        weights = {pair: block.apply_weights(x) for pair, x in second.items() if pair[0] < count}
        design.add_parameter_products(block, layout, weights, cross_products)
        sums = (
            layout.compute_cross_products(designs, second, weight) if self.includes_hessian else {}
        )
        densities = np.zeros(2)
        if self.dispersion is not None:
            (log_ratio,) = seed_jets([0.0], model.family.has_pearson_dispersion)
            values = model.family.log_density(
                observed, parameters, self.dispersion * np.exp(log_ratio)
            )
            for index, terms in enumerate([get_value(values), *get_partials(values).values()]):
                densities[index] = apply_weights(terms, observed.frequency, len(block)).sum()
        return layout.compute_gradient(designs, changes, weight), sums, densities


class MarginalLikelihood:
    """The marginal log-likelihood with all its constants, as an `Objective` of all parameters.

    An evaluation of order 2 has an approximate Hessian, and only coarsely converged modes. Each
    search for the modes starts from a linear extrapolation of the last, so an instance is not
    thread-safe. ``unit`` is a large change of a linear predictor. Setting ``is_inexact`` makes any
    evaluation after a long step less accurate; repeating it then gives full accuracy. The objective
    is undefined where an entry of a root exceeds ``max_root``.
    """

    def __init__(self, problem: MixedProblem, node_count: int, unit: float) -> None:
        self.problem, self.node_count, self.unit = problem, node_count, unit
        self.state: MarginalState | None = None
        self.initial_modes: Array | None = None
        self.is_inexact, self.max_root = False, math.inf
        self._constant: float | None = None
        self._latest: tuple[tuple[bytes, int], ObjectiveEvaluation] | None = None

    def find_modes(
        self, point: Array, tolerance: float | None = MODE_TOLERANCE
    ) -> ModeState | None:
        """Find the modes at ``point``. Return None if the joint density has no interior maximum.

        A ``tolerance`` of None is in proportion to the change of the modes, unless that is small.
        """
        candidates = [(np.zeros(self.problem.pattern.size), math.inf)]
        if (state := self.state) is not None:
            modes = state.modes.modes + state.modes.step
            change = state.mode_jacobian.dot(point - state.point)
            candidates[:0] = (modes + change, float(np.abs(change).max())), (modes, math.inf)
        elif self.initial_modes is not None:
            candidates.insert(0, (self.initial_modes, math.inf))
        if tolerance is None:
            distance = candidates[0][1]
            is_far = self.is_inexact and MIN_INEXACT_DISTANCE < distance < math.inf
            tolerance = (
                min(COARSE_MODE_TOLERANCE, INEXACT_FRACTION * distance)
                if is_far
                else MODE_TOLERANCE
            )
        results = (
            find_modes(self.problem, point, modes, self.unit, tolerance, distance)
            for modes, distance in candidates
        )
        return next(filter(None, results), None)

    def __call__(self, point: Array, order: int) -> ObjectiveEvaluation:
        key = point.tobytes(), self.node_count
        if order == 1 and self._latest is not None and self._latest[0] == key:
            return self._latest[1]
        state, self._latest = None, None
        if np.abs(point[self.problem.root_start :]).max() <= self.max_root:
            state = self.find_modes(point, COARSE_MODE_TOLERANCE if order == 2 else None)
        if state is None or self._is_nearly_singular(state):
            return ObjectiveEvaluation.from_undefined(point, is_infeasible=True)
        if (evaluation := self._differentiate(point, state, order)) is None:
            return ObjectiveEvaluation.from_undefined(point)
        if order == 1 and np.abs(state.step).max() < MODE_TOLERANCE:
            self._latest = key, evaluation
        return evaluation

    def _is_nearly_singular(self, state: ModeState) -> bool:
        is_possible = self.node_count == 1 and self.problem.family.has_local_maxima
        return is_possible and bool(state.precision.compute_pivots().min() < MIN_LAPLACE_PIVOT)

    def _differentiate(
        self, point: Array, state: ModeState, order: int
    ) -> ObjectiveEvaluation | None:
        problem, pattern, roots = self.problem, self.problem.pattern, state.roots
        modes, sums, precision, dispersion = (
            state.modes,
            state.sums,
            state.precision,
            state.dispersion,
        )
        residual = pattern.multiply_levels(roots, sums.scores) - modes
        # The derivative of the objective in the precision.
        multipliers = pattern.to_blocks(precision.inverse_values) * -0.5
        if self.node_count == 1:
            kernel, fixed_gradient, mode_gradient = sums.kernel, np.zeros(1), residual
            value = kernel - modes.dot(modes) / 2
            root_gradients = pattern.sum_outer_products(sums.scores, modes)
        else:
            means = integrate_levels(problem, state, self.node_count)
            kernel, fixed_gradient, mode_gradient = means.kernel, means[2], means.mode_gradient
            value, root_gradients = means.level_values.sum(), [means.root_gradient]
            multipliers += means.precision_gradient
        coefficient_multipliers = pattern.transform_values(multipliers, roots)
        (gradient, hessian_sums, densities), effect_gradient, cross = self._run_pass(
            state, coefficient_multipliers, order
        )
        has_dispersion = problem.family.has_pearson_dispersion
        if has_dispersion or self._constant is None:
            self._constant = densities[0] - sums.kernel
        mode_gradient = mode_gradient + pattern.multiply_levels(roots, effect_gradient)
        # The last term corrects for the step that the search for the modes did not take.
        value += self._constant - precision.log_determinant / 2
        value += (mode_gradient - residual * (0.5 * (self.node_count == 1))).dot(state.step)
        terms = zip(
            root_gradients,
            pattern.sum_outer_products(effect_gradient, modes),
            pattern.differentiate_transform(sums.information, multipliers, roots),
            strict=True,
        )
        root_gradients = [a + b + c for a, b, c in terms]
        gradients = [fixed_gradient + gradient / dispersion]
        information = pattern.to_sparse(sums.information)
        columns = [pattern.multiply_levels(roots, cross)]
        if has_dispersion:
            trace = self._compute_trace(coefficient_multipliers, sums.information)
            gradients.append(np.array([densities[1] + sums.kernel - kernel - trace]))
            columns.append(-(residual + modes)[:, None])
        gradients.append(problem.parameterization.reduce_gradients(root_gradients))
        columns.append(problem.differentiate_scores(roots, information, sums.scores, modes))
        cross = np.concatenate(columns, 1)
        jacobian = precision.solve(cross)
        evaluation = ObjectiveEvaluation(
            float(value), np.concatenate(gradients) + mode_gradient.dot(jacobian)
        )
        if not math.isfinite(value + evaluation.gradient.sum()):
            return None
        self.state = MarginalState(point.copy(), state, jacobian)
        if order == 2:
            count, start = problem.fixed_count, problem.root_start
            likelihood, matrix = problem.likelihood, np.zeros((len(point),) * 2)
            hessian = likelihood.parameter_layout.assemble_dense(
                likelihood.structures, hessian_sums
            )
            matrix[:count, :count] = -hessian / dispersion - cross[:, :count].T.dot(
                jacobian[:, :count]
            )
            matrix[count:start, count:start] = max(problem.row_count - len(modes), len(modes)) / 2
            matrix[start:, start:] = problem.compute_average_information(
                roots, information, precision, sums.scores
            )[0] - problem.parameterization.compute_curvature(roots, root_gradients)
            evaluation.negative_hessian = matrix
        return evaluation

    def _compute_trace(self, left: Array, right: Array) -> float:
        """Compute the trace of the product of two matrices, from their block values."""
        diagonal = slice(
            self.problem.pattern.blocks[len(self.problem.whitening) - 1].value_slice.stop
        )
        return float(2 * left.dot(right) - left[diagonal].dot(right[diagonal]))

    def _run_pass(
        self, state: ModeState, multipliers: Array, order: int
    ) -> tuple[tuple[Array, HessianSums, Array], Array, Array]:
        """Return the totals of a `_GradientPass`, its effect gradient, and its cross products.

        The last two are divided by the dispersion, and the last has a column for each parameter.
        """
        problem, size = self.problem, self.problem.pattern.size
        needs_density = problem.family.has_pearson_dispersion or self._constant is None
        gradient_pass = _GradientPass(
            model=state.row_model,
            multipliers=multipliers,
            includes_scores=self.node_count == 1,
            includes_hessian=order == 2,
            dispersion=state.dispersion if needs_density else None,
        )
        totals, (effect_gradient, *products) = problem.rows.accumulate(
            [size, *problem.cross_product_shapes], gradient_pass.add_block
        )
        cross = problem.assemble_cross_products(products)
        cross /= state.dispersion
        return totals, effect_gradient / state.dispersion, cross

    def compute_level_values(self, point: Array) -> list[Array] | None:
        """Divide the objective among the levels of each factor, or return None if it is undefined.

        The sum over a cluster in which every factor is nested is that cluster's log-likelihood.
        """
        if (state := self.find_modes(point)) is None:
            return None
        problem, pattern = self.problem, self.problem.pattern
        add_block = partial(_add_level_densities, state.row_model, state.dispersion)
        densities, kernel_sums = problem.rows.accumulate([(2, pattern.shapes[0][1])], add_block)[1][
            0
        ]
        terms = -np.log(state.precision.compute_pivots())
        if self.node_count == 1:
            terms -= np.square(state.modes) / 2
        else:
            densities += (
                integrate_levels(problem, state, self.node_count).level_values - kernel_sums
            )
        values = [factor_terms.sum(0) for factor_terms in pattern.split_vectors(terms)]
        return [values[0] + densities, *values[1:]]


def _add_level_densities(model: RowModel, dispersion: float, block: MixedBlock, out: Array) -> None:
    """Add the log density, and the kernel over the dispersion, by level of the first factor."""
    observed, parameters = block.rows.observed, model.compute_parameters(block)
    densities = model.family.log_density(observed, parameters, dispersion)
    kernel = model.family.bind_rows(observed).kernel(observed.y, parameters) / dispersion
    terms = [apply_weights(densities, observed.frequency, len(block)), block.apply_weights(kernel)]
    kernels.scatter_products(
        block.pair_indices[0], np.ones((1, len(block))), np.array(terms), out[None]
    )
