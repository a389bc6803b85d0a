"""A posterior: its draws, its priors, and the sampler's options and statistics."""

from typing import Any

import numpy as np

from glmkit.array_types import AnyArray, Array
from glmkit.bayes.sampling import SAMPLERS, SamplerOptions
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import NonEstimabilityReasons
from glmkit.store.json_reader import JsonObjectReader
from glmkit.store.priors import encode_prior_set, read_prior_set

# The traces that the draws of each sampler have.
_TRACES_BY_SAMPLER = {
    "prior": {"log_posterior"},
    "independence": {"log_posterior"},
    "hmc": {"log_posterior", "energy", "diverging"},
    "nuts": {"log_posterior", "energy", "diverging", "tree_depth"},
}


def encode_posterior(posterior: Posterior, with_groups: bool) -> dict[str, Any]:
    """Encode a posterior, with the draws of any group effects only if ``with_groups``."""
    effects = posterior.group_effects if with_groups else None
    return {
        "draws": posterior.to_chains(posterior.points),
        "dispersion": posterior.dispersion.reshape(posterior.chain_count, -1),
        "group_effects": effects,
        "sampler": posterior.sampler,
        "options": posterior.options and _encode_options(posterior.options),
        "by_chain": _encode_named_arrays(posterior.statistics),
        "by_draw": _encode_named_arrays(posterior.traces),
        **encode_prior_set(posterior.priors),
        "alias_probe": posterior.null_direction,
        "cautions": posterior.warning_messages,
    }


def _encode_options(options: SamplerOptions) -> dict[str, Any]:
    return {
        "sampler": options.sampler,
        "warmup": options.warmup_count,
        "target_accept": options.target_accept,
        "entropy": options.entropy,
        "progress": options.should_show_progress,
    }


def _encode_named_arrays(arrays: dict[str, AnyArray]) -> list[dict[str, Any]]:
    return [{"name": name, "values": values} for name, values in arrays.items()]


def read_posterior(
    record: JsonObjectReader, model: FittedModel, reasons: NonEstimabilityReasons
) -> Posterior:
    parameter_count = len(model.parameters)
    points = record.read_floats("draws", None, None, parameter_count)
    chain_count, draw_count, _ = points.shape
    record.validate_key(chain_count > 0 and draw_count > 1, "draws")
    sampler = record.read_value("sampler", str)
    record.validate_key(sampler in _TRACES_BY_SAMPLER, "sampler")
    traces = _read_named_arrays(record.read_objects("by_draw"), chain_count, draw_count)
    record.validate_key(_TRACES_BY_SAMPLER[sampler] <= traces.keys(), "by_draw")
    options = None
    if record.has_key("options"):
        options = _read_options(record.read_object("options"), chain_count, draw_count)
    return Posterior(
        point=model.parameters,
        points=points.reshape(chain_count * draw_count, parameter_count),
        dispersion=record.read_floats("dispersion", chain_count, draw_count).ravel(),
        group_effects=_read_group_effects(record, model, chain_count * draw_count),
        chain_count=chain_count,
        sampler=sampler,
        options=options,
        statistics=_read_named_arrays(record.read_objects("by_chain"), chain_count),
        traces=traces,
        priors=read_prior_set(record, model.specification),
        aliased_indices=model.solution.basis.aliased_indices,
        null_direction=record.read_floats("alias_probe", parameter_count)
        if record.has_key("alias_probe")
        else None,
        reasons=reasons,
        warning_messages=record.read_list("cautions", str),
    )


def _read_group_effects(
    record: JsonObjectReader, model: FittedModel, draw_count: int
) -> Array | None:
    """Read the draws of the effects, which a file has if and only if it has the groups."""
    conditional = None if model.mixed is None else model.mixed.conditional
    if conditional is None:
        record.validate_key(not record.has_key("group_effects"), "group_effects")
        return None
    effects = record.read_floats("group_effects", len(conditional.modes), draw_count)
    record.validate_key(not np.isnan(effects).any(), "group_effects")
    return effects


def _read_options(record: JsonObjectReader, chain_count: int, draw_count: int) -> SamplerOptions:
    record.validate_key(record.read_value("sampler", str) in SAMPLERS, "sampler")
    record.validate_key(record.read_count("warmup"), "warmup")
    record.validate_key(0 < record.read_number("target_accept") < 1, "target_accept")
    return SamplerOptions(
        sampler=record.read_value("sampler", str),
        chain_count=chain_count,
        draw_count=draw_count,
        warmup_count=record.read_count("warmup"),
        target_accept=record.read_number("target_accept"),
        entropy=record.read_count("entropy", 2**64),
        should_show_progress=record.read_value("progress", bool),
    )


def _read_named_arrays(records: list[JsonObjectReader], *shape: int) -> dict[str, AnyArray]:
    return {
        record.read_value("name", str): record.read_array("values", "fib", shape)
        for record in records
    }
