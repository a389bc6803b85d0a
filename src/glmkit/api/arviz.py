"""The conversion of a Bayesian fit to the tree of data sets that ArviZ reads."""

import math
from collections.abc import Container, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray

from glmkit import config
from glmkit.array_types import AnyArray, Array
from glmkit.bayes.predictive_rows import ParameterDraws, compute_log_likelihoods
from glmkit.bayes.prior_density import compute_log_priors
from glmkit.checks.simulation import generate_entropy, simulate_at_draws
from glmkit.data.columns import format_level
from glmkit.errors import (
    Message,
    Option,
    RequestError,
    format_list,
    validate_count,
    validate_flag,
    warn,
)
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.posterior import Posterior
from glmkit.inference.prior_fit import draw_prior_sample
from glmkit.model.block import ModelBlock
from glmkit.report.posterior_summary import collect_parameter_draws

_SAMPLE_DIMENSIONS = ("chain", "draw")
_MAX_PRIOR_DRAWS = 1000
# The arguments that can omit each optional group. True requires it if the others permit it.
_ARGUMENTS_BY_GROUP = {
    "prior": ("prior",),
    "log_likelihood": ("log_likelihood",),
    "posterior_predictive": ("predictive",),
    "prior_predictive": ("prior", "predictive"),
}


def convert_to_arviz(
    model: FittedModel,
    posterior: Posterior,
    *,
    log_likelihood: bool | None,
    predictive: bool | None,
    prior: bool | None,
    thin: int,
    seed: int | None,
) -> xarray.DataTree:
    """Build the tree of `BayesFit.to_arviz`, whose arguments these are."""
    flags = {"log_likelihood": log_likelihood, "predictive": predictive, "prior": prior}
    for argument, flag in flags.items():
        validate_flag(argument, flag is None or flag)
    if log_likelihood:
        posterior.validate_conditioned("A log-likelihood group")
    sample = _thin_draws(posterior, validate_count("thin", thin))
    converter = _GroupConverter(model, sample, generate_entropy(seed))
    is_required_by_group = _select_groups(flags, posterior.is_prior_only)
    reasons = _find_oversized_groups(converter, is_required_by_group, thin)
    datasets = converter.build_constant_groups()
    for group, is_required in is_required_by_group.items():
        try:
            if group not in reasons:
                datasets[group] = converter.build_optional_group(group)
        except RequestError as error:
            # A prior can be flat, a model can lack its rows, and a family can lack a generator.
            if is_required:
                raise
            reasons[group] = str(error)
    tree = xarray.DataTree.from_dict(datasets)
    tree.attrs.update({f"omitted_{group}": reason for group, reason in reasons.items()})
    return tree


def _select_groups(flags: dict[str, bool | None], is_prior_only: bool) -> dict[str, bool]:
    """Map each optional group that no flag omits to whether a flag requires it."""
    groups = {}
    for group, arguments in _ARGUMENTS_BY_GROUP.items():
        values = [flags[argument] for argument in arguments]
        is_possible = "prior" in arguments or not is_prior_only
        if is_possible and all(value is None or value for value in values):
            groups[group] = bool(values[-1] if is_prior_only else all(values))
    return groups


def _find_oversized_groups(
    converter: _GroupConverter, is_required_by_group: dict[str, bool], thin: int
) -> dict[str, str]:
    """Return the reason to omit each group of draws by observations that exceeds the limit.

    The limit applies to their total. If the required groups exceed it, this raises an error.
    """
    model, limit = converter.model, config.MAX_RESULT_ELEMENTS
    observation_count = math.ceil(model.row_counts.observation_count)
    sizes = {
        group: observation_count * converter.count_draws(group)
        for group in is_required_by_group
        if group != "prior" and model.rows.is_available
    }
    if sum(sizes.values()) <= limit:
        return {}
    required_sizes = {group: size for group, size in sizes.items() if is_required_by_group[group]}
    is_error = sum(required_sizes.values()) > limit
    counted_sizes = required_sizes if is_error else sizes
    max_draw_count = limit // (
        observation_count * len(counted_sizes) * converter.sample.chain_count
    )
    remedy = t"Fit the model to fewer observations."
    if max_draw_count:
        draw_count = thin * len(converter.sample.points) // converter.sample.chain_count
        remedy = t"Use fewer draws, with {Option('thin', math.ceil(draw_count / max_draw_count))}."
    reason = (
        t"The groups of draws by rows would have {sum(counted_sizes.values()):,} elements for "
        t"{observation_count:,} observations; the limit is {limit:,}.\n{remedy}"
    )
    if is_error:
        raise RequestError(reason)
    omitted_groups = [group for group in sizes if group not in required_sizes]
    message = Message(t"The tree omits {format_list(omitted_groups)}. ", reason)
    warn(message)
    return dict.fromkeys(omitted_groups, str(message))


def _thin_draws(posterior: Posterior, step: int) -> Posterior:
    """Retain every ``step``-th draw of each chain."""
    if step == 1:
        return posterior
    indices = np.arange(len(posterior.points)).reshape(posterior.chain_count, -1)[:, ::step].ravel()
    effects = posterior.group_effects
    return replace(
        posterior,
        points=posterior.points[indices],
        dispersion=posterior.dispersion[indices],
        group_effects=None if effects is None else effects[:, indices],
        traces={name: trace[:, ::step] for name, trace in posterior.traces.items()},
    )


@dataclass(frozen=True, eq=False)
class _GroupConverter:
    """Builds the data set of each group of the tree from the draws in ``sample``."""

    model: FittedModel
    sample: Posterior
    entropy: int

    def count_draws(self, group: str) -> int:
        count = len(self.sample.points)
        is_drawn = group.startswith("prior") and not self.sample.is_prior_only
        return min(count, _MAX_PRIOR_DRAWS) if is_drawn else count

    @cached_property
    def _prior_sample(self) -> Posterior:
        if self.sample.is_prior_only:
            return self.sample
        return draw_prior_sample(self.model, self.sample, self.count_draws("prior"), self.entropy)

    @cached_property
    def _expanded_model(self) -> FittedModel:
        """The model with a row for each observation."""
        model = self.model
        if model.specification.weight_columns.frequency is None:
            return model
        row_counts = replace(model.row_counts, used_count=int(model.row_counts.observation_count))
        return replace(model, rows=model.rows.transform(_repeat_rows), row_counts=row_counts)

    def build_constant_groups(self) -> dict[str, xarray.Dataset]:
        """Build the groups that no argument selects."""
        model, sample, groups = self.model, self.sample, {}
        if not sample.is_prior_only:
            traces = {
                "lp" if name == "log_posterior" else name: trace
                for name, trace in sample.traces.items()
            }
            densities = compute_log_priors(
                model.specification, sample.priors, sample.points, sample.dispersion
            )
            groups["posterior"] = _build_parameter_dataset(model, sample)
            groups["sample_stats"] = _build_scalar_dataset(traces, sample)
            groups["log_prior"] = _build_scalar_dataset(densities, sample)
        if model.rows.is_available and (
            model.row_counts.observation_count <= config.MAX_RESULT_ELEMENTS
        ):
            groups |= _build_data_groups(self._expanded_model)
        return groups

    def build_optional_group(self, group: str) -> xarray.Dataset:
        sample = self._prior_sample if group.startswith("prior") else self.sample
        if group == "prior":
            return _build_parameter_dataset(self.model, sample)
        draws = ParameterDraws.from_posterior(self.model, sample)
        if group == "log_likelihood":
            values: AnyArray = compute_log_likelihoods(self.model, draws)
        else:
            # The prior and posterior predictive groups have different streams.
            entropy = self.entropy + (group == "prior_predictive")
            outcomes = simulate_at_draws(self._expanded_model, draws, entropy)
            values = _convert_outcomes(self.model, outcomes).T
        chains = values.reshape(sample.chain_count, -1, values.shape[1])
        coordinates = _build_sample_coordinates(sample) | {"row": np.arange(values.shape[1])}
        return xarray.Dataset({"y": (tuple(coordinates), chains)}, coordinates)


def _repeat_rows(block: ModelBlock) -> ModelBlock:
    assert block.observed.frequency is not None
    block = block.take(np.arange(len(block)).repeat(block.observed.frequency.astype(np.intp)))
    return replace(block, observed=replace(block.observed, frequency=None))


def _convert_outcomes(model: FittedModel, outcomes: Array) -> AnyArray:
    """Convert discrete ``outcomes`` to integers, by which ArviZ selects its plots and its PIT."""
    family = model.family
    is_discrete = family.support.whole or family.is_categorical or family.is_trial_based
    # A count from a wide prior can exceed the range of integers, and a proportion is not one.
    if is_discrete and np.abs(outcomes).max() < 2.0**63:
        integers = outcomes.astype(np.int64)
        return integers if np.array_equal(integers, outcomes) else outcomes
    return outcomes


def _build_data_groups(model: FittedModel) -> dict[str, xarray.Dataset]:
    """Build the outcome of each row, and its index in the data and level of each factor."""
    family, structure = model.family, model.specification.random_structure
    groupings = [] if structure is None else [factor.grouping for factor in structure.factors]

    def collect_columns(block: ModelBlock) -> list[AnyArray]:
        outcomes = family.to_input_scale(block.observed, block.observed.y)
        levels = [grouping.encode_rows(block.frame.columns) for grouping in groupings]
        return [outcomes, block.frame.to_index_array(), *levels]

    outcomes, row_indices, *levels = map(np.concatenate, zip(*model.rows.map(collect_columns)))
    columns = {"row_index": row_indices}
    for grouping, indices in zip(groupings, levels, strict=True):
        name = _make_unique_name(grouping.label, {"row", *columns})
        columns[name] = np.array(grouping.format_levels(), object)[indices]
    attributes: dict[str, Any] = {"outcome": family.outcome.label}
    if family.outcome.levels is not None:
        attributes["categories"] = [format_level(level) for level in family.outcome.levels]
    coordinates = {"row": np.arange(len(outcomes))}
    return {
        "observed_data": xarray.Dataset(
            {"y": ("row", _convert_outcomes(model, outcomes), attributes)}, coordinates
        ),
        "constant_data": xarray.Dataset(
            {name: ("row", values) for name, values in columns.items()}, coordinates
        ),
    }


def _make_unique_name(label: str, used_names: Container[Hashable]) -> str:
    # A tree reserves the slash for paths.
    name = label.replace("/", "÷")
    while name in used_names:
        name += "_"
    return name


def _build_sample_coordinates(sample: Posterior) -> dict[str, AnyArray]:
    shape = sample.chain_count, len(sample.points) // sample.chain_count
    return dict(zip(_SAMPLE_DIMENSIONS, map(np.arange, shape), strict=True))


def _build_scalar_dataset(draws: dict[str, Array], sample: Posterior) -> xarray.Dataset:
    """Build a variable for each entry of ``draws``. Only a name that is invalid is changed."""
    used_names, variables = {*_SAMPLE_DIMENSIONS, *draws}, {}
    for label, values in draws.items():
        is_valid = label not in _SAMPLE_DIMENSIONS and "/" not in label
        used_names.add(name := label if is_valid else _make_unique_name(label, used_names))
        variables[name] = _SAMPLE_DIMENSIONS, values.reshape(sample.chain_count, -1).copy()
    return xarray.Dataset(variables, _build_sample_coordinates(sample))


def _build_parameter_dataset(model: FittedModel, sample: Posterior) -> xarray.Dataset:
    """Build the parameters, and each group-level effect with a dimension for its levels."""
    dataset = _build_scalar_dataset(collect_parameter_draws(model, sample), sample)
    if (structure := model.specification.random_structure) is None or sample.group_effects is None:
        return dataset
    group_effects = ParameterDraws.from_posterior(model, sample).group_effects
    for factor, effects in zip(structure.factors, group_effects, strict=True):
        # ArviZ adds dimensions with names, such as group and sample, that a factor can have.
        dimension = _make_unique_name(f"{factor.grouping.label}_level", dataset.variables)
        dataset.coords[dimension] = np.array(factor.grouping.format_levels(), object)
        for effect, values in zip(factor.effects, effects, strict=True):
            name = _make_unique_name(f"{effect.name} | {factor.grouping.label}", dataset.variables)
            chains = values.T.copy().reshape(sample.chain_count, -1, len(values))
            dataset[name] = (*_SAMPLE_DIMENSIONS, dimension), chains
    return dataset
