"""Adaptive Gauss-Hermite quadrature over the effects of each level of a single factor.

A level's nodes are ``u = mode + R z``, where ``R R'`` is its conditional covariance and ``z`` are
the nodes of a product rule for the standard normal (Pinheiro and Bates, 1995).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special

from glmkit.array_types import Array
from glmkit.config import get_execution_options
from glmkit.jets import Jet
from glmkit.mixed import kernels
from glmkit.mixed.modes import ModeState, RowModel
from glmkit.mixed.problem import MixedProblem
from glmkit.mixed.rows import MixedBlock

# The nodes times the rows that are evaluated at a time, so that their arrays stay in the cache.
_TILE_ELEMENTS = 60_000
# NumPy broadcasts slowly along a shorter last axis.
_MIN_TILE_ROWS = 1_000


@lru_cache(maxsize=32)
def build_product_rule(node_count: int, dimension: int) -> tuple[Array, Array]:
    """Return nodes of shape (nodes, dimension), and the logs of their weights over the density."""
    nodes, weights = special.roots_hermitenorm(node_count)
    log_weights = np.log(weights / weights.sum()) + np.square(nodes) / 2
    indices = np.indices((node_count,) * dimension).reshape(dimension, -1).T
    return nodes[indices], log_weights[indices].sum(1)


class Expectations(NamedTuple):
    """A quadrature's value and its partial derivatives, with the modes and precision constant.

    Attributes
    ----------
    level_values
        The log of each level's integral, without the log-determinant and the kernel's constants.
    kernel
        The posterior mean of the kernel's sum over the dispersion.
    fixed_gradient, root_gradient, mode_gradient
        The derivatives in the fixed parameters, in all entries of the root, and in the modes.
    precision_gradient
        The block values of the derivative in the precision.
    """

    level_values: Array
    kernel: float
    fixed_gradient: Array
    root_gradient: Array
    mode_gradient: Array
    precision_gradient: Array


class _Tile(NamedTuple):
    """The kernel's jet at some nodes and some rows of a block."""

    nodes: slice
    rows: slice
    jet: Jet


@dataclass(frozen=True, eq=False)
class _NodeEvaluator:
    """The rows at some ``nodes``. ``loadings`` has shape (effects, node dimensions, levels).

    With ``caches_scores``, `add_kernels` leaves its derivatives in each block for `add_scores`.
    """

    model: RowModel
    loadings: Array
    nodes: Array
    caches_scores: bool

    def iter_tiles(self, block: MixedBlock, order: int) -> Iterator[_Tile]:
        """Evaluate the kernel to ``order`` 0 or 1. It is NaN outside the family's domain."""
        centers, levels = self.model.compute_parameters(block), block.pair_indices[0]
        family, slopes = self.model.family, dict[int, Array]()
        count, domain = len(family.predictors), family.domain
        for predictor, effects in self.model.design.runs[0]:
            sums = slopes.setdefault(predictor, np.zeros((self.nodes.shape[1], len(block))))
            for dimension, out in enumerate(sums):
                table = np.ascontiguousarray(self.loadings[effects, dimension])
                kernels.gather_products(
                    levels, table[None], block.covariates[0][effects], out[None]
                )
        row_step = min(len(block), max(_MIN_TILE_ROWS, _TILE_ELEMENTS // len(self.nodes)))
        node_step = _TILE_ELEMENTS // row_step
        starts = product(range(0, len(block), row_step), range(0, len(self.nodes), node_step))
        for first_row, first_node in starts:
            rows, indices = (
                slice(first_row, first_row + row_step),
                slice(first_node, first_node + node_step),
            )
            parameters = [x[rows] for x in centers[:count]] + centers[count:]
            nodes, marker = self.nodes[indices], None
            for predictor, values in slopes.items():
                eta = nodes * values[:, rows] if len(values) == 1 else nodes.dot(values[:, rows])
                eta += parameters[predictor]
                parameters[predictor] = eta
                if domain.is_bounded:
                    marker = 0 * domain.mask_outside(predictor, eta) + (
                        0 if marker is None else marker
                    )
            observed = block.rows.observed.take(rows)
            row_family = family.bind_rows(observed)
            if order:
                jet = row_family.compute_derivatives(observed.y, parameters, 1)
            else:
                jet = Jet(row_family.kernel(observed.y, parameters), {})
            yield _Tile(
                indices, rows, jet if marker is None else Jet(jet.value + marker, jet.first)
            )

    def add_kernels(self, block: MixedBlock, out: Array) -> None:
        """Add each level's kernel to ``out``, of shape (nodes, levels)."""
        weights, levels, tiles = block.apply_weights(1.0), block.pair_indices[0], []
        for nodes, rows, jet in self.iter_tiles(block, int(self.caches_scores)):
            kernels.scatter_products(
                levels[rows], weights[None, rows], np.ascontiguousarray(jet.value), out[None, nodes]
            )
            tiles.append(_Tile(nodes, rows, Jet(None, jet.first)))
        if self.caches_scores:
            block.cache[self] = tiles

    def add_scores(self, probabilities: Array, block: MixedBlock, out: Array) -> Array:
        """Add the posterior means of ``Z' s`` times 1 and times each coordinate of the nodes.

        ``out`` has shape (1 + dimension, effects). Return the fixed parameters' mean gradient.
        """
        model, random_predictors = self.model, {k for k, _ in self.model.design.runs[0]}
        powers = np.vstack([np.ones(len(self.nodes)), self.nodes.T])
        moments: dict[int, Array] = {}
        for nodes, rows, jet in block.cache.pop(self, None) or self.iter_tiles(block, 1):
            weights = probabilities[nodes].take(block.pair_indices[0][rows], 1, mode="clip")
            for index, scores in jet.first.items():
                count, products = len(powers) if index in random_predictors else 1, weights * scores
                if not np.isfinite((means := powers[:count, nodes].dot(products)).sum()):
                    # A node at which the likelihood vanishes can have an infinite score.
                    means = powers[:count, nodes].dot(np.where(weights == 0, 0.0, products))
                if index not in moments:
                    moments[index] = np.zeros((count, len(block)))
                moments[index][:, rows] += means
        for power, sums in enumerate(out):
            values = {k: block.apply_weights(moments[k][power]) for k in random_predictors}
            model.design.add_rmatvec(block, values, sums)
        first = {index: values[0] for index, values in moments.items()}
        weight = block.rows.observed.kernel_weight
        return model.layout.compute_gradient(block.rows.designs, first, weight)


def integrate_levels(problem: MixedProblem, state: ModeState, node_count: int) -> Expectations:
    """Integrate each level's joint density with ``node_count`` nodes for each of its effects."""
    (root,), (size, level_count) = state.roots, problem.pattern.shapes[0]
    all_nodes, log_weights = build_product_rule(node_count, size)
    identity = np.repeat(np.eye(size), level_count, 0)
    # Each level's R, with the levels last as in all these arrays.
    scales = state.precision.solve_upper(identity).reshape(size, level_count, size).swapaxes(1, 2)
    scales = np.ascontiguousarray(scales)
    loadings = root.dot(scales.reshape(size, -1)).reshape(scales.shape)
    modes = state.modes.reshape(size, level_count)

    max_elements = get_execution_options().max_quadrature_elements
    is_cached = problem.rows.is_in_memory and len(all_nodes) * problem.row_count <= 2 * max_elements

    def evaluate_nodes(indices: slice) -> tuple[_NodeEvaluator, Array, Array]:
        """Return the evaluator, and the kernels and log integrands as (nodes, levels)."""
        evaluator = _NodeEvaluator(
            state.row_model, loadings, nodes := all_nodes[indices], is_cached
        )
        sums = problem.rows.accumulate([(len(nodes), level_count)], evaluator.add_kernels)[1][0]
        sums /= state.dispersion
        squares = sum(np.square(nodes.dot(scales[k]) + modes[k]) for k in range(size))
        log_terms = sums + (log_weights[indices, None] - squares / 2)
        is_zero = ~np.isfinite(log_terms)
        sums[is_zero], log_terms[is_zero] = 0.0, -np.inf
        return evaluator, sums, log_terms

    step = max(1, max_elements // level_count)
    batches = [slice(start, start + step) for start in range(0, len(all_nodes), step)]
    level_values = np.full(level_count, -np.inf)
    for indices in batches:
        latest = evaluate_nodes(indices)
        maxima = np.maximum(latest[2].max(0), -1e300)
        log_sums = maxima + np.log(np.exp(latest[2] - maxima).sum(0))
        level_values = np.logaddexp(level_values, log_sums)
    kernel, fixed_gradient = 0.0, np.zeros(problem.fixed_count)
    scores = np.zeros((1 + size, size * level_count))
    node_moments = np.zeros((size * (1 + size), level_count))
    for indices in reversed(batches):
        evaluator, sums, log_terms = latest if indices is batches[-1] else evaluate_nodes(indices)
        probabilities, nodes = np.exp(log_terms - level_values), evaluator.nodes
        kernel += float(np.vdot(probabilities, sums))
        products = (nodes[:, :, None] * nodes[:, None]).reshape(len(nodes), -1)
        node_moments += np.hstack([nodes, products]).T.dot(probabilities)
        add_scores = partial(evaluator.add_scores, probabilities)
        gradient, (batch_scores,) = problem.rows.accumulate([scores.shape], add_scores)
        fixed_gradient += gradient / state.dispersion
        scores += batch_scores / state.dispersion
    gradients = _differentiate_nodes(root, modes, scales, scores, node_moments)
    return Expectations(level_values, kernel, fixed_gradient, *gradients)


def _differentiate_nodes(
    root: Array, modes: Array, scales: Array, scores: Array, node_moments: Array
) -> tuple[Array, Array, Array]:
    """Return the last three fields of `Expectations`, from the posterior moments of the nodes."""
    size = len(root)
    mean_scores, node_scores = scores[0].reshape(size, -1), scores[1:].reshape(size, size, -1)
    node_means, node_squares = node_moments[:size], node_moments[size:].reshape(size, size, -1)
    root_gradient = mean_scores.dot(modes.T) + np.einsum("meg,fmg->ef", node_scores, scales)
    mode_gradient = root.dot(mean_scores) - modes - np.einsum("emg,mg->eg", scales, node_means)
    scale_gradient = np.einsum("ef,mfg->emg", root, node_scores) - modes[:, None] * node_means
    scale_gradient -= np.einsum("efg,fmg->emg", scales, node_squares)
    # The reverse derivative of a Cholesky factor (Murray, 2016), whose inverse transpose is R.
    lower = np.einsum("eag,ebg->abg", scale_gradient, scales)
    lower *= (np.tri(size) - np.eye(size) / 2)[:, :, None]
    half = np.einsum("ebg,fbg->efg", np.einsum("eag,abg->ebg", scales, lower), scales)
    return root_gradient, mode_gradient.ravel(), -(half + half.swapaxes(0, 1)).ravel() / 2
