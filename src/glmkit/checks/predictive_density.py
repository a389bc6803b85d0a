"""Predictive means and densities of single rows, integrated over the effects of new groups."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.predictive_moments import compute_row_moments
from glmkit.bayes.predictive_quadrature import (
    EffectDimension,
    EffectIntegrand,
    Segments,
    compute_log_sum,
    integrate_draws,
    mask_undefined_values,
)
from glmkit.bayes.predictive_rows import EncodedRows, ParameterDraws, iter_loadings
from glmkit.effects.normal_integration import (
    POSTERIOR_ACCURACY,
    Covariances,
    compute_expectations,
    factor_covariances,
)
from glmkit.effects.prediction_blocks import encode_known_levels
from glmkit.errors import Option, RequestError
from glmkit.execution.threads import map_in_order
from glmkit.families import Family
from glmkit.families.records import ObservedRows, Parameters
from glmkit.jets import Value
from glmkit.mixed.quadrature import build_product_rule
from glmkit.model.block import ModelBlock
from glmkit.model.specification import ModelSpecification

# The nodes in each dimension, by the number of dimensions. More dimensions use Laplace's method.
_NODE_COUNTS = {1: 31, 2: 13, 3: 7, 4: 5, 5: 3, 6: 3}
# The same for a mean. More dimensions use this many random nodes, which differ between the draws.
_MEAN_NODE_COUNTS, _RANDOM_NODE_COUNT = {1: 41, 2: 9, 3: 5}, 128
# The limits of `ParameterDraws.thin` for a block. Rows of new groups need integrals in each draw.
_MAX_ELEMENTS, _MIN_DRAWS = 4_000_000, 1000
_MAX_INTEGRATED_ELEMENTS, _MIN_INTEGRATED_DRAWS = 200_000, 250
_INTEGRATED_BATCH_ELEMENTS = 30_000
_LOG_DENSITY_TOLERANCE = 0.005


def _build_row_integrand(
    family: Family,
    rows: ObservedRows,
    parameters: Parameters,
    covariances: Covariances,
    dispersion: Value,
) -> EffectIntegrand:
    """Build the density of one observation of each row, whose predictors have ``covariances``."""
    segments = Segments(np.arange(len(rows.y)), len(rows.y))
    loadings: dict[int, dict[int, Array]] = {}
    for (k, axis), values in factor_covariances(covariances).items():
        loadings.setdefault(axis, {})[k] = values
    zeros = np.zeros(np.shape(parameters[0]))
    return EffectIntegrand(
        family=family,
        observed=replace(rows, frequency=None),
        parameters=parameters,
        dispersion=dispersion,
        sets=segments,
        dimensions=[
            EffectDimension(segments=segments, loadings=values, initial_values=zeros)
            for values in loadings.values()
        ],
    )


def compute_log_densities(
    family: Family,
    rows: ObservedRows,
    parameters: Parameters,
    covariances: Array,
    dispersion: float,
) -> Array:
    """Compute each row's log density, if its linear predictors are normal about ``parameters``.

    ``covariances`` has shape (predictors, predictors, rows).
    """
    indices = [k for k in range(len(covariances)) if covariances[k, k].any()]
    entries = {pair: covariances[pair] for pair in combinations_with_replacement(indices, 2)}
    integrand = _build_row_integrand(family, rows, parameters, entries, dispersion)
    return next(integrand.integrate([_NODE_COUNTS.get(len(indices), 1)]))


def _compute_predictor_covariances(rows: EncodedRows, points: Array) -> Covariances:
    """Compute the covariances that new effects give the linear predictors, as (draws, rows)."""
    structure, covariances = rows.specification.random_structure, dict[tuple[int, int], Value]()
    assert structure is not None
    for factor, covariates in zip(structure.factors, rows.covariates, strict=True):
        for loadings in iter_loadings(factor, factor.build_root(points), covariates):
            for j, k in combinations_with_replacement(sorted(loadings), 2):
                covariances[j, k] = covariances.get((j, k), 0.0) + loadings[j] * loadings[k]
    return covariances


def compute_marginal_moments(rows: EncodedRows, draws: ParameterDraws) -> tuple[Array, Array]:
    """Return `compute_row_moments` for rows of new groups. ``draws`` have no group effects."""
    family = rows.specification.family
    if family.domain.is_bounded:
        raise RequestError(
            t"Under the {family.link.name} link, normal random effects can give an invalid mean, "
            t"so a new group's outcome has no variance.\nUse {Option('random_effects', 'zero')} "
            t"or {Option('random_effects', 'conditional')}."
        )
    covariances = _compute_predictor_covariances(rows, draws.points)
    if family.is_linear_normal:
        mean, variance = compute_row_moments(rows, draws)
        return mean, variance + covariances[0, 0]

    def compute_powers(parameters: Parameters) -> list[Value]:
        mean = family.mean(parameters)
        return [mean, np.square(mean), family.variance(parameters) + 0 * mean]

    mean, square, variance = compute_expectations(
        compute_powers, rows.compute_parameters(draws), covariances, accuracy=POSTERIOR_ACCURACY
    )
    dispersion = draws.dispersion[:, None] / rows.block.observed.precision
    return mean, square - np.square(mean) + variance * dispersion


class RowPredictions(NamedTuple):
    """The predictions for some rows.

    Attributes
    ----------
    parameters
        Typical row parameters, with the effects of the known groups.
    means
        The predictive means, or the probabilities of the categories, as (outcomes, rows).
    log_densities
        The log predictive density of one observation of each row.
    """

    parameters: list[Value]
    means: Array
    log_densities: Array


@dataclass(frozen=True, eq=False)
class PosteriorPredictor:
    """The posterior predictive distribution of rows, whose groups can be new or not given."""

    specification: ModelSpecification
    draws: ParameterDraws

    def predict(self, block: ModelBlock) -> RowPredictions:
        """Average the means and the densities of the rows over the draws."""
        specification, family = self.specification, self.specification.family
        levels, covariates, columns = [], [], block.frame.columns
        if structure := specification.random_structure:
            levels = [
                encode_known_levels(x.grouping, columns, len(block)) for x in structure.factors
            ]
            covariates = structure.evaluate_covariates(columns, len(block))
        rows = EncodedRows(
            specification=specification, block=block, levels=levels, covariates=covariates
        )
        rows, inverse = rows.aggregate_duplicates()
        is_new = np.any([np.zeros(len(rows), bool), *(x < 0 for x in rows.levels)], 0)
        known, new = np.flatnonzero(~is_new), np.flatnonzero(is_new)
        draws = self.draws.thin(len(known), _MAX_ELEMENTS, _MIN_DRAWS)
        thinned = self.draws.thin(len(new), _MAX_INTEGRATED_ELEMENTS, _MIN_INTEGRATED_DRAWS)
        size = max(1, _INTEGRATED_BATCH_ELEMENTS // len(thinned))
        batches = [rows.take(new[start : start + size]) for start in range(0, len(new), size)]
        chunks = list(
            rows.take(known).map_chunks(draws, partial(self._predict_known_levels, draws))
        )
        chunks += map_in_order(partial(self._predict_new_levels, thinned), batches)
        values = np.hstack(chunks)[:, np.argsort(np.concatenate([known, new]))[inverse]]
        count = len(family.predictors)
        scalars = specification.parameter_layout.get_scalars(self.draws.points.mean(0))
        return RowPredictions([*values[:count], *scalars], values[count:-1], values[-1])

    def _compute_means(self, parameters: Parameters) -> tuple[Array, Value]:
        """Return the means as (outcomes, draws, rows), and whether each is valid or else zero."""
        family = self.specification.family
        if family.is_categorical:
            means = np.array(family.build_response(None, None).compute(parameters))
        else:
            means = np.array([family.mean(parameters)])
        is_valid = mask_undefined_values(family, parameters, np.zeros(())) == 0
        return np.where(is_valid, means, 0.0) if family.domain.is_bounded else means, is_valid

    def _integrate_means(self, parameters: Parameters, covariances: Covariances) -> Array:
        """Average the valid means over normal changes of the predictors, in each draw."""
        factor = factor_covariances(covariances)
        dimension = 1 + max(axis for _, axis in factor)
        if dimension in _MEAN_NODE_COUNTS:
            nodes, log_weights = build_product_rule(_MEAN_NODE_COUNTS[dimension], dimension)
            weights = np.exp(log_weights - np.square(nodes).sum(1) / 2)
        else:
            shape = _RANDOM_NODE_COUNT, dimension, len(parameters[0]), 1
            nodes, weights = np.random.default_rng(0).normal(size=shape), np.ones(shape[0])
        total: Value = 0.0
        total_weight: Value = 0.0
        for node, weight in zip(nodes, weights, strict=True):
            shifted = list(parameters)
            for (k, axis), values in factor.items():
                shifted[k] = shifted[k] + values * node[axis]
            means, is_valid = self._compute_means(shifted)
            total, total_weight = total + weight * means, total_weight + weight * is_valid
        return np.asarray(total / total_weight)

    def _stack_averages(self, parameters: Parameters, means: Array, log_densities: Array) -> Array:
        """Stack the mean predictors, the ``means`` and the log of the mean density."""
        predictors = [x.mean(0) for x in parameters[: len(self.specification.family.predictors)]]
        log_means = compute_log_sum(log_densities) - np.log(len(log_densities))
        return np.vstack([*predictors, means, log_means])

    def _predict_known_levels(
        self, draws: ParameterDraws, chunk: ModelBlock, parameters: list[Value]
    ) -> Array:
        family = self.specification.family
        values = family.log_density(chunk.observed, parameters, draws.dispersion[:, None])
        values = mask_undefined_values(family, parameters, values)
        # A draw in which a new row has no valid mean gives its outcome no probability.
        means, is_valid = self._compute_means(parameters)
        totals = means.sum(1) / np.broadcast_to(is_valid, values.shape).sum(0)
        return self._stack_averages(parameters, totals, values)

    def _predict_new_levels(self, draws: ParameterDraws, rows: EncodedRows) -> Array:
        family, pairs = self.specification.family, list(zip(rows.covariates, rows.levels))
        new = replace(rows, covariates=[x * (levels < 0) for x, levels in pairs])
        known = replace(rows, covariates=[x * (levels >= 0) for x, levels in pairs])
        covariances = _compute_predictor_covariances(new, draws.points)
        parameters = known.compute_parameters(draws)

        def build_integrand(indices: slice) -> EffectIntegrand:
            return _build_row_integrand(
                family,
                rows.block.observed,
                [values[indices] for values in parameters],
                {pair: values[indices] for pair, values in covariances.items()},
                draws.dispersion[indices, None],
            )

        values = integrate_draws(build_integrand, len(draws), _LOG_DENSITY_TOLERANCE)[0]
        if family.is_linear_normal:
            means = parameters[0].mean(0)
        elif family.is_categorical or np.isfinite(family.support.bounds).all():
            means = np.mean(self._integrate_means(parameters, covariances), 1)
        else:
            # Under a log link, a new group's mean has the factor exp(sd² / 2), whose posterior
            # mean is infinite with the usual priors.
            means = np.median(self._integrate_means(parameters, covariances), 1)
        return self._stack_averages(parameters, means, values)
