"""The statistics of the columns and of the outcome that scale the default priors.

In ``year + I(year^2)`` or ``treatment * year``, a moderate curvature or interaction needs large
coefficients that nearly cancel. A prior scaled by each column's standard deviation would shrink
them to zero, so the result would depend on the origin of ``year``. Such priors are widened.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from glmkit.array_types import Array, Mask
from glmkit.design.matrix import DesignMatrix
from glmkit.execution.blocks import Blocks
from glmkit.families import Family
from glmkit.families.records import ObservedRows
from glmkit.formula.encoded_terms import Part
from glmkit.jets import get_partials, seed_jets
from glmkit.linalg.factorization import Factorization
from glmkit.model.basis import WorkingBasis
from glmkit.model.block import ModelBlock
from glmkit.model.orthogonalization import compute_gram_matrix
from glmkit.model.parameter_layout import apply_weights
from glmkit.model.specification import ModelSpecification

# The scale of a default prior, in units of the linear predictor per unit of a column.
DEFAULT_SCALE = 2.5
# Up to this variance inflation factor, the default priors are not widened.
MAX_UNADJUSTED_VIF = 100.0
# Under these links a coefficient has the units of a power of the outcome.
_POWER_LINKS = ("identity", "inverse", "sqrt", "1/mu^2")


@dataclass(frozen=True, kw_only=True)
class OutcomeScales:
    """The magnitudes that the outcome implies for the parameters.

    Attributes
    ----------
    location, unit
        The typical value and the spread of the first linear predictor.
    sigma
        Its value in a model with no predictors.
    scalars
        An approximate value of each scalar, if the scalars have units.
    is_arbitrary
        Whether the outcome has units and is constant, so that it implies no magnitudes.
    """

    location: float = 0.0
    unit: float = 1.0
    sigma: float = 1.0
    scalars: tuple[float, ...] = ()
    is_arbitrary: bool = False


def compute_outcome_scales(family: Family, rows: Blocks[ModelBlock]) -> OutcomeScales:
    """Compute the scales on the link scale."""
    link, support = family.link, family.support
    has_units = np.isinf(support.high) and not (support.whole or family.is_categorical)
    if link.name not in _POWER_LINKS and not has_units:
        # The probit's unit is rstanarm's, so that the two libraries give the same posterior.
        return OutcomeScales(unit=4 / np.sqrt(2 * np.pi) if link.name == "probit" else 1.0)

    def sum_values(block: ModelBlock) -> Array:
        observed, offset = block.observed, block.offsets[0]
        values = (1.0, 0.0 if offset is None else offset, observed.y)
        terms = [apply_weights(value, observed.frequency, len(block)) for value in values]
        return np.asarray(np.sum(terms, axis=1))

    def sum_squares(block: ModelBlock) -> Array:
        observed = block.observed
        squares = apply_weights(np.square(observed.y - mean), observed.frequency, len(block))
        return np.asarray(np.sum([squares, squares * observed.precision], axis=1))

    count, offset_total, outcome_total = rows.sum(sum_values)
    mean = outcome_total / count
    variance, weighted_variance = rows.sum(sum_squares) / max(count - 1, 1)
    if has_units and not variance > 1e-28 * mean**2:
        return OutcomeScales(is_arbitrary=True)
    # Constant counts still have a scale.
    variance = variance or max(mean, 1.0)
    # The mean of measurements may be outside the range of the inverse link.
    typical_mean = mean if link.name == "identity" else max(mean, np.sqrt(variance) / 10)
    (eta,) = seed_jets([link.predictor(typical_mean)], 1)
    unit = sigma = 1.0
    if link.name in _POWER_LINKS:
        unit = np.sqrt(variance) / abs(get_partials(link.mean(eta))[0])
    if family.has_pearson_dispersion:
        unit_variance = family.variance([eta.value, *[0.0] * len(family.scalars)])
        sigma = np.sqrt(weighted_variance / unit_variance)
    candidate = family.compute_initial_values(ObservedRows(np.array([typical_mean])))[-1]
    scalars = tuple(float(np.mean(value)) for value in candidate[len(family.predictors) :])
    return OutcomeScales(
        location=eta.value - offset_total / count,
        unit=unit,
        sigma=float(sigma),
        scalars=scalars if has_units else (),
    )


def compute_column_moments(
    specification: ModelSpecification, rows: Blocks[ModelBlock]
) -> tuple[Array, Array]:
    """Return the frequency-weighted mean and standard deviation of each raw parameter's column."""
    layout = specification.parameter_layout
    # Sums about the first row avoid cancellation in a column such as a timestamp.
    origins = next(rows.map(lambda block: [design.dense[:, :1] for design in block.designs]))

    def sum_block(block: ModelBlock) -> tuple[float, list[Array]]:
        counts = apply_weights(1.0, block.observed.frequency, len(block))
        pairs = zip(block.designs, origins, strict=True)
        return counts.sum(), [_sum_powers(design, origin, counts) for design, origin in pairs]

    count, totals = rows.sum(sum_block)
    means, deviations = np.zeros((2, layout.parameter_count))
    for part, columns in zip(layout.part_indices, layout.slices, strict=False):
        structure = specification.design_builders[part].structure
        first_moments, second_moments = totals[part] / count
        slot_origins = np.append(np.zeros(structure.coded_slot_count), origins[part])
        means[columns] = first_moments + slot_origins[structure.column_slots]
        variances = np.maximum(second_moments - first_moments**2, 0) * count / max(count - 1, 1)
        deviations[columns] = np.sqrt(variances)
    return means, deviations


def _sum_powers(design: DesignMatrix, origin: Array, counts: Array) -> Array:
    """Sum each column and its square, as (2, columns). Only dense columns are about ``origin``."""

    def sum_about(dense: Array) -> Array:
        return np.array([replace(design, dense=dense**power).rmatvec(counts) for power in (1, 2)])

    structure, sums = design.structure, sum_about(design.dense - origin)
    if not structure.coded_slot_count:
        return sums
    is_dense = structure.column_slots >= structure.coded_slot_count
    return np.where(is_dense, sums, sum_about(design.dense))


def compute_prior_multipliers(
    specification: ModelSpecification,
    basis: WorkingBasis,
    rows: Blocks[ModelBlock],
    deviations: Array,
) -> Array:
    """Return the factor that widens the default prior of each raw parameter.

    ``deviations`` are the columns' standard deviations. The factor rises from 1 to the square root
    of the variance inflation factor, which scales the prior by the residual standard deviation.
    """
    layout = specification.parameter_layout
    multipliers = np.ones(layout.parameter_count)
    for part, columns in zip(layout.part_indices, layout.slices, strict=False):
        is_structural = _find_structural_columns(specification.parts[part])
        if not is_structural.any():
            continue
        column_basis = basis.parts[part]
        factorization = Factorization.from_matrix(compute_gram_matrix(rows, part, column_basis))
        if factorization is None or not factorization.size:
            continue
        jacobian = column_basis.expand_parameters(np.eye(factorization.size)).T
        variances = factorization.compute_quadratic_forms(jacobian)
        total_weight = rows.sum(
            lambda block: apply_weights(1.0, block.observed.kernel_weight, len(block)).sum()
        )
        inflation = variances * total_weight * np.square(deviations[columns])
        widened = np.maximum(np.minimum(inflation / MAX_UNADJUSTED_VIF, np.sqrt(inflation)), 1.0)
        multipliers[columns] = np.where(is_structural, widened, 1.0)
    return multipliers


def _find_structural_columns(part: Part) -> Mask:
    """Mark the columns of the terms that reuse a numeric variable, and of their marginal terms."""
    data_columns = [{name for v in term.variables for name in v.columns} for term in part.terms]
    numeric_columns = [
        {name for v in term.variables if v.levels is None for name in v.columns}
        for term in part.terms
    ]
    use_counts: Counter[str] = Counter()
    for term, names in zip(part.terms, numeric_columns, strict=True):
        use_counts.update(dict.fromkeys(names, len(term.names)))
    reusing_terms = [
        names
        for names, numeric in zip(data_columns, numeric_columns, strict=True)
        if any(use_counts[name] > 1 for name in numeric)
    ]
    is_structural = [any(names <= other for other in reusing_terms) for names in data_columns]
    return np.repeat(np.array(is_structural, bool), [len(term.names) for term in part.terms])
