"""What a mixed model has besides its solution. A file has each group's effects only on request."""

from typing import Any

import numpy as np

from glmkit import config
from glmkit.fitting.estimator import Estimator
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.mixed_solution import ConditionalEffects, MixedSolution
from glmkit.linalg.sparse_cholesky import SparseCholesky, SparsePattern
from glmkit.model.basis import WorkingBasis
from glmkit.model.mixed_basis import MixedBasis
from glmkit.model.random_structure import RandomStructure
from glmkit.store.json_reader import JsonObjectReader, validate_file


def encode_mixed(model: FittedModel, with_groups: bool) -> dict[str, Any]:
    """Encode a mixed model. ``with_groups`` raises an error if it was loaded without them."""
    mixed, basis, estimator = model.mixed, model.solution.basis, model.estimator
    assert mixed is not None
    assert isinstance(basis, MixedBasis)
    return {
        **({} if estimator.is_bayesian else _encode_estimator(estimator)),
        "node_count": mixed.node_count,
        "quadrature_error": mixed.quadrature_error,
        "log_likelihood": mixed.log_likelihood,
        "ranks": mixed.ranks,
        "variance_map": basis.variance_map,
        "parameter_scales": model.solution.parameter_scales,
        "information_derivatives": mixed.information_derivatives,
        "effects": _encode_effects(model.get_conditional_effects()) if with_groups else None,
    }


def _encode_estimator(estimator: Estimator) -> dict[str, Any]:
    # Single-level models never import the engine, which would slow their loading.
    from glmkit.mixed.estimator import MixedLikelihood

    assert isinstance(estimator, MixedLikelihood)
    return {"is_restricted": estimator.is_restricted, "requested_node_count": estimator.node_count}


def _encode_effects(effects: ConditionalEffects) -> dict[str, Any]:
    pattern = effects.precision.pattern
    return {
        "offsets": effects.offsets,
        "modes": effects.modes,
        "mode_jacobian": effects.mode_jacobian,
        "precision": {
            "starts": pattern.starts,
            "rows": pattern.rows,
            "sparse_count": pattern.sparse_count,
            "values": effects.precision.values,
        },
    }


def read_mixed_estimator(record: JsonObjectReader) -> Estimator:
    from glmkit.mixed.estimator import MixedLikelihood

    key = "requested_node_count"
    return MixedLikelihood(
        is_restricted=record.read_value("is_restricted", bool),
        node_count=record.read_count(key) if record.has_key(key) else None,
    )


def read_mixed_basis(
    record: JsonObjectReader, structure: RandomStructure, fixed_basis: WorkingBasis
) -> MixedBasis:
    family, sizes = fixed_basis.family, [block.size for block in structure.blocks]
    variance_map = record.read_floats(
        "variance_map",
        family.has_pearson_dispersion + sum(size**2 for size in sizes),
        family.has_pearson_dispersion + sum(size * (size + 1) // 2 for size in sizes),
    )
    record.validate_key(np.isfinite(variance_map).all(), "variance_map")
    return MixedBasis(family, fixed_basis.parts, variance_map)


def read_mixed_solution(
    record: JsonObjectReader, structure: RandomStructure, basis: WorkingBasis, estimator: Estimator
) -> MixedSolution:
    assert isinstance(basis, MixedBasis)
    ranks = record.read_list("ranks", int)
    record.validate_key(len(ranks) == len(structure.blocks), "ranks")
    pairs = zip(ranks, structure.blocks, strict=True)
    record.validate_key(all(0 <= rank <= block.size for rank, block in pairs), "ranks")
    count, variance_count = basis.working_layout.parameter_count, basis.variance_map.shape[1]
    derivatives, fixed_count = None, count - variance_count
    if basis.family.is_linear_normal and not estimator.is_bayesian:
        shape = variance_count, fixed_count, fixed_count
        derivatives = record.read_floats("information_derivatives", *shape)
    node_count = record.read_count("node_count", config.MAX_NODE_COUNT + 1)
    is_bounded = node_count ** len(structure.factors[0].effects) <= config.MAX_PRODUCT_NODE_COUNT
    is_single = len(structure.factors) == 1
    record.validate_key(node_count == 1 or (node_count and is_single and is_bounded), "node_count")
    has_effects, conditional = record.has_key("effects"), None
    has_levels = {factor.grouping.has_levels for factor in structure.factors}
    record.validate_key(has_levels == {has_effects}, "effects")
    if has_effects:
        conditional = _read_effects(record.read_object("effects"), structure, count)
    return MixedSolution(
        log_likelihood=record.read_number("log_likelihood"),
        node_count=node_count,
        ranks=ranks,
        conditional=conditional,
        information_derivatives=derivatives,
        quadrature_error=record.read_optional("quadrature_error", float),
    )


def _read_effects(
    record: JsonObjectReader, structure: RandomStructure, parameter_count: int
) -> ConditionalEffects:
    sizes = [factor.shape[0] * factor.shape[1] for factor in structure.factors]
    offsets, size = record.read_list("offsets", int), 0
    record.validate_key(len(offsets) == len(sizes), "offsets")
    for offset, factor_size in sorted(zip(offsets, sizes, strict=True)):
        record.validate_key(offset == size, "offsets")
        size += factor_size
    modes = record.read_floats("modes", size)
    record.validate_key(np.isfinite(modes).all(), "modes")
    mode_jacobian = record.read_floats("mode_jacobian", size, parameter_count)
    entry = record.read_object("precision")
    pattern = _read_pattern(entry, size, max(sizes))
    precision = SparseCholesky.from_values(pattern, entry.read_floats("values", len(pattern.rows)))
    validate_file(precision is not None, "the precision of its effects is not positive definite")
    assert precision is not None
    return ConditionalEffects(
        structure=structure,
        offsets=offsets,
        modes=modes,
        precision=precision,
        mode_jacobian=mode_jacobian,
    )


def _read_pattern(record: JsonObjectReader, size: int, max_factor_size: int) -> SparsePattern:
    """Read a pattern, with every property on which the kernels rely without any check."""
    rows = record.read_indices("rows", size).astype(np.int64, copy=False)
    starts = record.read_indices("starts", len(rows) + 1, size + 1).astype(np.int64, copy=False)
    lengths = np.diff(starts)
    record.validate_key(starts[0] == 0 and starts[-1] == len(rows) and lengths.min() > 0, "starts")
    columns = np.repeat(np.arange(size), lengths)
    has_diagonal = np.array_equal(rows[starts[:-1]], np.arange(size))
    record.validate_key(has_diagonal and (np.diff(columns * size + rows) > 0).all(), "rows")
    # The other columns are factorized as a dense matrix.
    count = record.read_count("sparse_count", size + 1)
    is_bounded = count >= max(max_factor_size, size - config.MAX_CROSSED_EFFECTS)
    record.validate_key(is_bounded, "sparse_count")
    pattern = SparsePattern(starts=starts, rows=rows, sparse_count=count)
    # There is no fill if the first row below each diagonal, the parent, has the column's later rows
    # (Rose, Tarjan and Lueker, 1976).
    parents = rows[starts[:-1] + (lengths > 1)].take(columns)
    is_inherited = (rows > parents) & (parents < count)
    is_present = pattern.locate_entries(parents[is_inherited], rows[is_inherited])[1]
    record.validate_key(is_present.all(), "rows")
    return pattern
