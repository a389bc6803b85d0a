"""A fitted model: its estimates in their basis, and the statistics that depend on its rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from glmkit.bayes.mode import PosteriorSampling
from glmkit.design.matrix import DesignStructure
from glmkit.execution.blocks import Blocks, UnavailableBlocks
from glmkit.families import Family, Link
from glmkit.fitting.estimator import Estimator
from glmkit.fitting.fitted_model import FittedModel, NullModel
from glmkit.fitting.methods import ESTIMATORS
from glmkit.fitting.null_model import fit_baseline_model, fit_null_model
from glmkit.fitting.problem import WorkingProblem
from glmkit.fitting.solution import Solution
from glmkit.fitting.statistics import compute_deviance, compute_dispersion, compute_log_likelihood
from glmkit.linalg.factorization import ExplicitInverse
from glmkit.model.basis import ColumnBasis, WorkingBasis
from glmkit.model.block import ModelBlock
from glmkit.model.column_types import omit_unused_levels
from glmkit.model.model_data import RowCounts
from glmkit.model.specification import ModelSpecification
from glmkit.store.json_reader import JsonObjectReader
from glmkit.store.mixed import (
    encode_mixed,
    read_mixed_basis,
    read_mixed_estimator,
    read_mixed_solution,
)
from glmkit.store.rows import SAVED_WITHOUT_ROWS_MESSAGE, encode_rows, read_rows
from glmkit.store.specification import encode_specification, read_specification


def encode_model(model: FittedModel, with_data: bool, with_groups: bool) -> dict[str, Any]:
    row_counts, solution = model.row_counts, model.solution
    specification = model.specification if with_data else omit_unused_levels(model.specification)
    return {
        "model": encode_specification(specification, with_groups),
        "counts": {
            "given": row_counts.input_count,
            "used": row_counts.used_count,
            "observations": float(row_counts.observation_count),
            "zero_weight": row_counts.zero_weight_count,
            "outside_subset": row_counts.excluded_count,
            "missing": [
                {"name": name, "rows": rows} for name, rows in row_counts.missing_counts.items()
            ],
        },
        "estimates": {
            "method": model.estimator.name,
            "bases": [_encode_basis(part) for part in solution.basis.parts],
            "parameters": model.parameters,
            "point": solution.point,
            "inverse_information": solution.factorization.compute_inverse(),
            "escapes": solution.recession_directions.reshape(
                len(solution.recession_directions), len(solution.point)
            ),
            "is_on_boundary": solution.is_on_boundary,
            "iterations": solution.iteration_count,
            # Other models have it among their statistics.
            "dispersion": model.dispersion if model.estimator.is_bayesian else None,
        },
        "rows": encode_rows(model.rows) if with_data else None,
        "mixed": model.mixed and encode_mixed(model, with_groups),
        "statistics": None if model.estimator.is_bayesian else _encode_statistics(model),
    }


def _encode_basis(basis: ColumnBasis) -> dict[str, Any]:
    return {
        "kept": basis.retained_indices,
        "replaced": basis.replaced_indices,
        "replacements": basis.combinations,
        "aliased": basis.aliased_indices,
        "null_vectors": basis.null_vectors,
    }


def read_model(
    record: JsonObjectReader, family: Family | type[Family] | None, link: Link | None
) -> FittedModel:
    """Read the model of a document. See `read_family` for ``family`` and ``link``."""
    row_counts = _read_row_counts(record.read_object("counts"))
    specification = read_specification(
        record.read_object("model"), row_counts.used_count, family, link
    )
    rows: Blocks[ModelBlock] = UnavailableBlocks(SAVED_WITHOUT_ROWS_MESSAGE)
    if record.has_key("rows"):
        rows = read_rows(record.read_object("rows"), specification, row_counts)
    estimates = record.read_object("estimates")
    solution = _read_solution(record, specification, rows)
    parameters = estimates.read_floats("parameters", solution.basis.raw_layout.parameter_count)
    estimator, mixed = _read_estimator(record, specification), None
    if (structure := specification.random_structure) is not None:
        entry = record.read_object("mixed")
        mixed = read_mixed_solution(entry, structure, solution.basis, estimator)
    statistics = None if estimator.is_bayesian else record.read_object("statistics")
    dispersion = np.nan if specification.family.has_pearson_dispersion else 1.0
    if statistics is not None or estimates.has_key("dispersion"):
        dispersion = (statistics or estimates).read_number("dispersion")
    model = FittedModel(
        specification=specification,
        row_counts=row_counts,
        rows=rows,
        solution=solution,
        estimator=estimator,
        parameters=parameters,
        dispersion=dispersion,
        mixed=mixed,
    )
    if statistics is not None:
        _restore_statistics(statistics, model)
    elif np.isnan(model.dispersion) and mixed is None and rows.is_available:
        # A file of format 1 lacks the dispersion at the mode.
        model = replace(model, dispersion=compute_dispersion(model))
    return model


def _read_estimator(document: JsonObjectReader, specification: ModelSpecification) -> Estimator:
    estimates = document.read_object("estimates")
    if (method := estimates.read_value("method", str)) == "posterior":
        return PosteriorSampling()
    if specification.random_structure is None:
        estimates.validate_key(method in ESTIMATORS, "method")
        return ESTIMATORS[method]
    estimator = read_mixed_estimator(document.read_object("mixed"))
    estimates.validate_key(method == estimator.name, "method")
    return estimator


def _read_solution(
    document: JsonObjectReader, specification: ModelSpecification, rows: Blocks[ModelBlock]
) -> Solution:
    record = document.read_object("estimates")
    entries, builders = record.read_objects("bases"), specification.design_builders
    record.validate_key(len(entries) == len(builders), "bases")
    parts = tuple(
        _read_basis(entry, builder.structure) for entry, builder in zip(entries, builders)
    )
    basis = WorkingBasis(specification.family, parts)
    if (structure := specification.random_structure) is not None:
        mixed = document.read_object("mixed")
        basis = read_mixed_basis(mixed, structure, basis)
        scales = mixed.read_floats("parameter_scales", basis.working_layout.parameter_count)
    elif rows.is_available:
        scales = WorkingProblem.from_basis(basis, rows).parameter_scales
    else:
        scales = np.ones(basis.working_layout.parameter_count)
    size = basis.working_layout.parameter_count
    return Solution(
        basis=basis,
        point=record.read_floats("point", size),
        factorization=ExplicitInverse(record.read_floats("inverse_information", size, size)),
        parameter_scales=scales,
        iteration_count=record.read_count("iterations"),
        is_on_boundary=record.read_value("is_on_boundary", bool),
        recession_directions=record.read_floats("escapes", None, size),
    )


def _read_row_counts(record: JsonObjectReader) -> RowCounts:
    record.validate_key(0 < record.read_number("observations") < np.inf, "observations")
    has_subset = record.has_key("outside_subset")
    return RowCounts(
        input_count=record.read_count("given"),
        used_count=record.read_count("used"),
        observation_count=record.read_number("observations"),
        zero_weight_count=record.read_count("zero_weight"),
        missing_counts={
            entry.read_column_name("name"): entry.read_count("rows")
            for entry in record.read_objects("missing")
        },
        excluded_count=record.read_count("outside_subset") if has_subset else 0,
    )


def _read_basis(record: JsonObjectReader, structure: DesignStructure) -> ColumnBasis:
    size = len(structure.column_slots)
    retained, aliased = record.read_indices("kept", size), record.read_indices("aliased", size)
    replaced = record.read_indices("replaced", len(retained))
    record.validate_key(sorted([*retained, *aliased]) == list(range(size)), "kept")
    record.validate_key(len(set(replaced.tolist())) == len(replaced), "replaced")
    return ColumnBasis(
        raw_structure=structure,
        retained_indices=retained.astype(np.intp),
        replaced_indices=replaced.astype(np.intp),
        combinations=record.read_floats("replacements", len(replaced), size),
        aliased_indices=aliased.astype(np.intp),
        null_vectors=record.read_floats("null_vectors", len(aliased), size),
    )


def _encode_statistics(model: FittedModel) -> dict[str, Any]:
    return {
        "deviance": compute_deviance(model),
        "dispersion": model.dispersion,
        "log_likelihood": compute_log_likelihood(model),
        "null": _encode_null_model(fit_null_model(model)),
        "baseline": _encode_null_model(fit_baseline_model(model)),
    }


def _encode_null_model(null_model: NullModel) -> dict[str, Any]:
    return {
        "has_intercept": null_model.has_intercept,
        "deviance": null_model.deviance,
        "df_residual": null_model.df_residual,
        "log_likelihood": null_model.log_likelihood,
    }


def _restore_statistics(record: JsonObjectReader, model: FittedModel) -> None:
    """Fill the model's cache with the statistics that take rows to compute."""
    model.cache.deviance = record.read_number("deviance")
    model.cache.log_likelihood = record.read_number("log_likelihood")
    model.cache.null_model = _read_null_model(record.read_object("null"))
    model.cache.baseline_model = _read_null_model(record.read_object("baseline"))


def _read_null_model(record: JsonObjectReader) -> NullModel:
    return NullModel(
        has_intercept=record.read_value("has_intercept", bool),
        deviance=record.read_number("deviance"),
        df_residual=record.read_number("df_residual"),
        log_likelihood=record.read_number("log_likelihood"),
    )
