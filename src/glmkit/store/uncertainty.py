"""The uncertainty of a model's parameters: a covariance, a bootstrap or a posterior."""

from typing import Any

from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.posterior import Posterior
from glmkit.inference.resampling.bootstrap import Bootstrap
from glmkit.inference.uncertainty import Covariance, NonEstimabilityReasons, Uncertainty
from glmkit.store.bootstrap import encode_bootstrap, read_bootstrap
from glmkit.store.covariance import encode_covariance, read_covariance
from glmkit.store.json_reader import JsonObjectReader
from glmkit.store.posterior import encode_posterior, read_posterior


def encode_uncertainty(
    uncertainty: Uncertainty, model: FittedModel, with_data: bool, with_groups: bool
) -> dict[str, Any]:
    content: dict[str, Any] = {}
    source = uncertainty
    if isinstance(uncertainty, Bootstrap):
        content["bootstrap"] = encode_bootstrap(uncertainty, model, with_data, with_groups)
        source = uncertainty.covariance
    if isinstance(source, Posterior):
        content["posterior"] = encode_posterior(source, with_groups)
    else:
        assert isinstance(source, Covariance)
        content["covariance"] = encode_covariance(source, with_data)
    reasons = {
        "unidentified": source.reasons.unidentified,
        "at_limit": source.reasons.infinite_estimates,
        "no_errors": source.reasons.no_standard_errors,
        "unreplicated": source.reasons.unreplicated,
        "negative_variance": source.reasons.negative_variance,
    }
    return content | {"causes": reasons}


def read_uncertainty(record: JsonObjectReader, model: FittedModel) -> Uncertainty:
    entry = record.read_object("causes")
    reasons = NonEstimabilityReasons(
        unidentified=entry.read_optional("unidentified", str),
        infinite_estimates=entry.read_optional("at_limit", str),
        no_standard_errors=entry.read_optional("no_errors", str),
        unreplicated=entry.read_optional("unreplicated", str),
        negative_variance=entry.read_optional("negative_variance", str),
    )
    if model.estimator.is_bayesian:
        return read_posterior(record.read_object("posterior"), model, reasons)
    covariance = read_covariance(record.read_object("covariance"), model, reasons)
    if record.has_key("bootstrap"):
        return read_bootstrap(record.read_object("bootstrap"), model, covariance)
    return covariance
