"""Prediction intervals: quantiles of a new observation, mixed over the parameters' uncertainty.

The parameters here are the model's, followed by the logarithm of the dispersion.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import combinations_with_replacement

import numpy as np
from scipy import special

from glmkit.array_types import Array, IntArray
from glmkit.design.matrix import DesignMatrix
from glmkit.effects.mixture_quantiles import PredictiveMixture
from glmkit.effects.prediction_blocks import PredictionBlock
from glmkit.effects.query import PredictionQuery
from glmkit.effects.targets import PredictionTarget
from glmkit.errors import Option, RequestError
from glmkit.families import Family
from glmkit.families.records import ObservedRows
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.estimands import JacobianBlock
from glmkit.inference.labeled_estimates import LabeledEstimates
from glmkit.inference.row_estimates import RowErrorCalculator
from glmkit.inference.uncertainty import Covariance, Draws, Uncertainty
from glmkit.inference.wald import compute_critical_value
from glmkit.model.outcome_transform import OutcomeTransform
from glmkit.model.specification import ModelSpecification

# The number of components of a refined mixture: for a covariance, and at most for draws.
_NODE_COUNT, MAX_DRAW_COUNT = 512, 4000
# The size limit of an array of shape (components, rows).
_MAX_BATCH_ELEMENTS = 400_000
_PIVOT_TOLERANCE = 1e-12


def add_prediction_intervals(
    predictions: LabeledEstimates,
    query: PredictionQuery,
    model: FittedModel,
    level: float,
    compute_mixed_bounds: Callable[[], Array] | None = None,
) -> LabeledEstimates:
    """Replace the confidence intervals of per-row ``predictions`` by prediction intervals.

    For a mixed model, ``compute_mixed_bounds`` gives them, with shape (2, rows).
    """
    specification, uncertainty = model.specification, query.uncertainty
    blocks = query.population.blocks
    _validate_target(query.target)
    columns = predictions.summarize(level).columns
    precisions = blocks.map(
        lambda block: block.compute_row_weights(specification, {}).precision * np.ones(len(block))
    )
    precision = np.concatenate(list(precisions))
    if compute_mixed_bounds is not None:
        bounds = compute_mixed_bounds()
    elif specification.family.is_linear_normal and isinstance(uncertainty, Covariance):
        variance = np.square(columns["std_error"]) + model.dispersion / precision
        margin = compute_critical_value(level, uncertainty.df) * np.sqrt(variance)
        bounds = np.array([columns["estimate"] - margin, columns["estimate"] + margin])
    else:
        distribution = _ParameterDistribution.from_uncertainty(uncertainty, model)
        compute_bounds = partial(distribution.compute_bounds, tail_probability=(1 - level) / 2)
        bounds = np.hstack(list(blocks.map(compute_bounds)))
    bounds = np.where(np.isfinite(columns["estimate"] + columns["std_error"]), bounds, np.nan)
    note = (
        f"{100 * level:.6g}% prediction intervals for a new observation, which allow for the "
        "uncertainty of the estimates. The standard errors are those of the mean."
    )
    if specification.has_trials:
        note += " The intervals are for the proportion of successes among each row's trials."
    elif specification.weight_columns.weights:
        note += " New data without the column of weights have weights of 1."
    is_incomplete = np.isnan(precision)
    if predictions.is_incomplete is not None:
        is_incomplete = is_incomplete | predictions.is_incomplete
    return replace(
        predictions,
        overrides=predictions.overrides | {"conf_low": bounds[0], "conf_high": bounds[1]},
        override_note=note,
        is_incomplete=is_incomplete,
    )


def retransform_interval(
    predictions: LabeledEstimates, transformed: LabeledEstimates, transform: OutcomeTransform
) -> LabeledEstimates:
    """Give ``predictions`` in the outcome's units the prediction intervals of ``transformed``.

    Quantiles commute with a monotone function, so the bounds need no correction.
    """
    names = ("conf_low", "conf_high")
    bounds = transform.invert_bounds(np.array([transformed.overrides[name] for name in names]))
    return replace(
        predictions,
        overrides=dict(zip(names, bounds, strict=True)),
        override_note=transformed.override_note,
        is_incomplete=transformed.is_incomplete,
    )


def _validate_target(target: PredictionTarget) -> None:
    """Raise an error unless the target is the mean of an outcome that has quantiles."""
    family = target.specification.family
    if not family.has_likelihood:
        raise family.build_unsupported_error("prediction intervals")
    if not family.is_ordered:
        raise RequestError(
            t"The {family.name} categories have no order, so they have no interval.\n"
            t"Omit {Option('interval')} to predict each category's probability."
        )
    if not target.is_observation_mean:
        part = family.observation_part
        advice = t"Give {Option('part', part)}, and omit" if part else t"Omit {Option('part')},"
        raise RequestError(
            t"A prediction interval is for one new value of the outcome, not the "
            t"{target.response.description}.\n{advice} {Option('scale')} and {Option('outcome')}."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _ParameterDistribution:
    """The distribution of the parameters: their ``mean``, and any ``draws``.

    ``compute_covariances`` gives the covariance of each row's parameters in a block, with shape
    (row parameters, row parameters, rows).
    """

    specification: ModelSpecification
    mean: Array
    compute_covariances: Callable[[PredictionBlock], Array]
    draws: Array | None = None

    @classmethod
    def from_uncertainty(
        cls, uncertainty: Uncertainty, model: FittedModel
    ) -> _ParameterDistribution:
        """Use the draws of ``uncertainty``, or else a normal distribution with its covariance."""
        specification = model.specification
        if isinstance(uncertainty, Draws):
            dispersion = (
                model.dispersion if uncertainty.dispersion is None else uncertainty.dispersion
            )
            log_dispersions = np.log(dispersion) * np.ones(len(uncertainty.points))
            draws = np.column_stack([uncertainty.points, log_dispersions])
            mean = draws.mean(0)
            root = np.asarray(np.linalg.qr((draws - mean) / np.sqrt(len(draws)), mode="r"))
            return cls(
                specification=specification,
                mean=mean,
                compute_covariances=partial(_compute_draw_covariances, specification, root),
                draws=draws[:: -(-len(draws) // MAX_DRAW_COUNT)],
            )
        assert isinstance(uncertainty, Covariance)
        mean, variance = np.append(uncertainty.point, np.log(model.dispersion)), 0.0
        if model.family.has_pearson_dispersion and model.df_residual > 0:
            # The moments of log(dispersion), if dispersion = estimate * df / chi-squared(df).
            half_df = model.df_residual / 2
            mean[-1] += np.log(half_df) - special.psi(half_df)
            variance = special.zeta(2, half_df)
        calculator = uncertainty.build_row_errors()
        compute = partial(_compute_delta_covariances, specification, calculator, variance)
        return cls(specification=specification, mean=mean, compute_covariances=compute)

    def compute_bounds(self, block: PredictionBlock, tail_probability: float) -> Array:
        """Compute each row's prediction interval, with shape (2, rows)."""
        specification, draws = self.specification, self.draws
        distribution = RowDistribution(
            center=_compute_row_parameters(specification, block, self.mean[None]),
            covariances=self._compute_covariances_in_batches(block),
        )
        if draws is not None:
            distribution = replace(
                distribution,
                node_count=len(draws),
                build_nodes=lambda rows: _compute_row_parameters(
                    specification, block.take(rows), draws
                ),
            )
        rows = block.compute_row_weights(specification, {})
        return distribution.compute_bounds(specification.family, rows, tail_probability)

    def _compute_covariances_in_batches(self, block: PredictionBlock) -> Array:
        row_parameter_count = len(self.specification.parameter_layout.slices) + 1
        size = max(1, 4 * _MAX_BATCH_ELEMENTS // (row_parameter_count * len(self.mean)))
        batches = (block.take(slice(start, start + size)) for start in range(0, len(block), size))
        return np.dstack([*map(self.compute_covariances, batches)])


@dataclass(frozen=True, eq=False, kw_only=True)
class RowDistribution:
    """The distribution of each row's parameters, which end in the logarithm of the dispersion.

    Attributes
    ----------
    center, covariances
        Its moments, with shapes (parameters, 1, rows) and (parameters, parameters, rows).
    build_nodes
        A function that draws ``node_count`` values for some rows. By default they are normal.
    """

    center: Array
    covariances: Array
    node_count: int = _NODE_COUNT
    build_nodes: Callable[[IntArray], Array] | None = None

    def compute_bounds(self, family: Family, rows: ObservedRows, tail_probability: float) -> Array:
        """Compute the prediction interval of each of ``rows``, with shape (2, rows)."""
        center, covariances = self.center, self.covariances
        bounds = np.full((2, center.shape[-1]), np.nan)
        is_finite = np.isfinite(center.sum((0, 1)) + covariances.sum((0, 1)) + rows.precision)
        if not len(indices := np.flatnonzero(is_finite)):
            return bounds
        axes = compute_cholesky_factors(covariances[..., indices])
        plug_in = PredictiveMixture(
            family=family, rows=rows.take(indices), nodes=center[..., indices]
        )
        probabilities = tail_probability, 1 - tail_probability
        for bound, probability in zip(bounds, probabilities, strict=True):
            bound[indices] = self._compute_quantiles(plug_in, indices, axes, probability)
        return to_outcome_bounds(family, bounds)

    def _compute_quantiles(
        self, plug_in: PredictiveMixture, indices: IntArray, axes: Array, probability: float
    ) -> Array:
        """Compute a quantile for the rows ``indices``, which have ``plug_in`` at their center."""
        # Two sigma points on each axis reproduce the covariance, which suffices wherever the
        # uncertainty of the parameters is small relative to the outcome's variance.
        offsets = np.sqrt(axes.shape[1]) * axes
        coarse = replace(plug_in, nodes=plug_in.nodes + np.concatenate([offsets, -offsets], 1))
        initial_values = plug_in.compute_quantile(probability)[0]
        quantiles, cdf_range = coarse.compute_quantile(probability, initial_values)
        is_inaccurate = cdf_range > min(probability, 1 - probability)
        for batch in iter_batches(np.flatnonzero(is_inaccurate), self.node_count):
            nodes = self._draw_nodes(indices[batch], axes[..., batch])
            refined = replace(plug_in, rows=plug_in.rows.take(batch), nodes=nodes)
            quantiles[batch] = refined.compute_quantile(probability, quantiles[batch])[0]
        return quantiles

    def _draw_nodes(self, rows: IntArray, axes: Array) -> Array:
        """Draw the parameters of ``rows``, with shape (parameters, nodes, rows)."""
        if self.build_nodes is not None:
            return self.build_nodes(rows)
        normals = build_normal_nodes(axes.shape[1], self.node_count)
        nodes: Array = self.center[..., rows] + np.einsum("kar,ma->kmr", axes, normals)
        return nodes


def to_outcome_bounds(family: Family, quantiles: Array) -> Array:
    """Convert ``quantiles`` of the encoded outcome, of shape (2, rows), to sorted bounds."""
    values = family.to_mean_scale(np.nan_to_num(quantiles))
    return np.sort(np.where(np.isnan(quantiles), np.nan, values), axis=0)


def iter_batches(rows: IntArray, node_count: int) -> Iterator[IntArray]:
    """Split ``rows`` so that an array of shape (``node_count``, rows) has a bounded size."""
    size = max(1, _MAX_BATCH_ELEMENTS // node_count)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _compute_row_parameters(
    specification: ModelSpecification,
    block: PredictionBlock,
    points: Array,
    include_offsets: bool = True,
) -> Array:
    """Compute the row parameters at ``points``, with shape (row parameters, points, rows)."""
    layout, offsets = specification.parameter_layout, block.offsets if include_offsets else None
    values = layout.compute_row_parameters(block.designs, offsets, points[:, :-1])
    return np.array(np.broadcast_arrays(*values, points[:, -1:]))


def _compute_draw_covariances(
    specification: ModelSpecification, root: Array, block: PredictionBlock
) -> Array:
    """Compute the rows' covariances from that of the parameters, which is ``root.T @ root``."""
    row_roots = _compute_row_parameters(specification, block, root, include_offsets=False)
    return np.asarray(np.einsum("jmr,kmr->jkr", row_roots, row_roots))


def _compute_delta_covariances(
    specification: ModelSpecification,
    calculator: RowErrorCalculator,
    log_dispersion_variance: float,
    block: PredictionBlock,
) -> Array:
    """Compute the rows' covariances, with the dispersion independent of the other parameters."""
    layout = specification.parameter_layout
    designs: list[DesignMatrix | Array] = [block.designs[part] for part in layout.part_indices]
    designs += [np.ones(1)] * len(specification.family.scalars)
    jacobians = [
        JacobianBlock(
            parameter_indices=np.arange(parameter_slice.start, parameter_slice.stop),
            design=design,
            weight=1.0,
        )
        for parameter_slice, design in zip(layout.slices, designs, strict=True)
    ]
    covariances = np.zeros((len(jacobians) + 1, len(jacobians) + 1, len(block)))
    for j, k in combinations_with_replacement(range(len(jacobians)), 2):
        covariance = calculator.compute_covariance(jacobians[j], jacobians[k], len(block))
        covariances[j, k] = covariances[k, j] = covariance
    covariances[-1, -1] = log_dispersion_variance
    return covariances


def compute_cholesky_factors(covariances: Array) -> Array:
    """Compute each row's Cholesky factor, with shape (row parameters, axes, rows).

    A parameter without variance has no axis. An axis is zero where its pivot is not positive, as
    rounding or two-way clustering can cause.
    """
    remainder, axes = covariances.copy(), []
    for k in range(len(remainder)):
        if k == 0 or covariances[k, k].any():
            is_positive = remainder[k, k] > _PIVOT_TOLERANCE * np.abs(covariances[k, k])
            axes.append(np.where(is_positive, remainder[k] / np.sqrt(remainder[k, k]), 0.0))
            remainder -= axes[-1] * axes[-1][:, None]
    return np.stack(axes, 1)


@cache
def build_normal_nodes(dimension: int, count: int) -> Array:
    """Build quasi-random points with the mean and covariance of a standard normal distribution.

    Each coordinate has the same quantiles, ordered by the fractional parts of the multiples of an
    irrational number. The result has shape (nodes, dimension).
    """
    steps = np.sqrt([2.0, 3.0, 5.0, 7.0, *np.random.default_rng(0).uniform(1, 99, dimension)])
    fractions = np.outer(np.arange(count), [1 / count, *steps[: dimension - 1]]) % 1
    points = special.ndtri((fractions.argsort(0).argsort(0) + 0.5) / count)
    factor = np.linalg.cholesky(points.T @ points / count)
    return np.asarray(np.linalg.solve(factor, points.T).T)
