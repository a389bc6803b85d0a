"""The priors of a Bayesian fit. Each distribution is saved as the text that priors= takes."""

from typing import Any

import numpy as np

from glmkit.bayes.covariance_priors import CovariancePrior
from glmkit.bayes.prior_assignment import PriorSet
from glmkit.bayes.prior_slots import ParameterPrior
from glmkit.bayes.priors import LKJ, to_prior
from glmkit.model.specification import ModelSpecification
from glmkit.store.json_reader import JsonObjectReader


def encode_prior_set(priors: PriorSet) -> dict[str, Any]:
    return {
        "priors": [_encode_prior(entry) for entry in priors.parameter_priors],
        "column_means": priors.column_means,
        "covariance_priors": [
            {
                "sd": [_encode_prior(entry) for entry in prior.sd_priors],
                "correlation": prior.correlation_prior and _encode_prior(prior.correlation_prior),
                "centering": prior.centering,
            }
            for prior in priors.covariance_priors
        ],
    }


def _encode_prior(parameter_prior: ParameterPrior) -> dict[str, Any]:
    return {
        "name": parameter_prior.name,
        "parameter": parameter_prior.index,
        "prior": str(parameter_prior.prior),
        "is_default": parameter_prior.is_default,
        "is_centred": parameter_prior.is_centered,
        "is_logged": parameter_prior.is_log_scale,
    }


def read_prior_set(record: JsonObjectReader, specification: ModelSpecification) -> PriorSet:
    """Read the priors of the object ``posterior``, which must match ``specification``."""
    structure = specification.random_structure
    blocks = () if structure is None else structure.blocks
    column_count = specification.drop_group_terms().parameter_layout.parameter_count
    parameter_count = column_count + specification.family.has_pearson_dispersion
    entries = record.read_optional_objects("covariance_priors")
    record.validate_key(len(entries) == len(blocks), "covariance_priors")
    return PriorSet(
        tuple(_read_prior(entry, parameter_count) for entry in record.read_objects("priors")),
        record.read_floats("column_means", column_count),
        tuple(_read_covariance_prior(entry, block.size) for entry, block in zip(entries, blocks)),
    )


def _read_covariance_prior(record: JsonObjectReader, size: int) -> CovariancePrior:
    sd_priors = tuple(_read_prior(entry, size) for entry in record.read_objects("sd"))
    record.validate_key([entry.index for entry in sd_priors] == list(range(size)), "sd")
    record.validate_key(all(entry.is_log_scale for entry in sd_priors), "sd")
    correlation_prior = None
    if size > 1:
        correlation_prior = _read_prior(record.read_object("correlation"), 1, is_correlation=True)
    centering = record.read_floats("centering", size, size)
    is_invertible = np.isfinite(centering).all() and np.linalg.slogdet(centering).sign
    record.validate_key(is_invertible, "centering")
    return CovariancePrior(
        sd_priors=sd_priors, correlation_prior=correlation_prior, centering=centering
    )


def _read_prior(
    record: JsonObjectReader, parameter_count: int, is_correlation: bool = False
) -> ParameterPrior:
    prior = to_prior(record.read_value("prior", str))
    record.validate_key(isinstance(prior, LKJ) == is_correlation, "prior")
    return ParameterPrior(
        name=record.read_value("name", str),
        index=record.read_count("parameter", parameter_count),
        prior=prior,
        is_default=record.read_value("is_default", bool),
        is_centered=record.read_value("is_centred", bool),
        is_log_scale=record.read_value("is_logged", bool),
    )
