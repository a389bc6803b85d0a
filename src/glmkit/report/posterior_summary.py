"""The summary of a Bayesian fit, its draws by name, and its tables of diagnostics."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations

import numpy as np

from glmkit.array_types import AnyArray, Array
from glmkit.bayes.convergence import (
    compute_convergence_statistics,
    compute_ebfmi,
    compute_monte_carlo_error,
    find_slowest_variables,
)
from glmkit.bayes.predictive_moments import draw_predictive_means
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.errors import RequestError
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.labeled_estimates import build_label_column
from glmkit.inference.posterior import Posterior
from glmkit.inference.posterior_columns import compute_posterior_columns
from glmkit.inference.variance_components import ComponentEstimand, list_variance_components
from glmkit.inference.wald import IntervalScale
from glmkit.model.random_structure import CovarianceBlock
from glmkit.report.document import Document, KeyValueList
from glmkit.report.layout import FormattedColumn
from glmkit.report.summary import describe_model, name_model_class
from glmkit.report.table import Table

PRIOR_ONLY_NOTE = "These draws are from the prior only: they are not conditioned on the outcomes."
_SAMPLER_NAMES = {
    "independence": "independence Metropolis-Hastings",
    "hmc": "Hamiltonian Monte Carlo",
    "nuts": "NUTS",
    "prior": "independent sampling from the prior",
}
_SAMPLER_NOTES = {
    "proposals": "proposals is the number of proposals per retained draw.",
    "e_bfmi": "e_bfmi is the energy statistic, which should be above 0.3.",
}
_QUANTILES = (0.025, 0.1, 0.5, 0.9, 0.975)
# The rank-normalized statistics take a millisecond for each group effect, so more are screened.
_MAX_DIAGNOSED_EFFECTS = 200
_SUMMARY_COLUMNS = ("estimate", "std_error", "conf_low", "conf_high")

# Draws by name, each of shape (chains, draws).
type NamedDraws = dict[str, Array]


def collect_parameter_draws(model: FittedModel, posterior: Posterior) -> NamedDraws:
    """Return the draws of the coefficients, the variance components and the family's parameters."""
    specification, points = model.specification, posterior.points
    draws = {
        coefficient.name: points[:, coefficient.index]
        for coefficient in specification.coefficients
        if coefficient.index not in posterior.aliased_indices
    }
    other_draws = model.family.auxiliary(specification.parameter_layout.get_scalars(points))
    if model.family.has_pearson_dispersion:
        other_draws = other_draws | {"sigma": np.sqrt(posterior.dispersion)}
    for name, values in (collect_component_draws(model, posterior) | other_draws).items():
        if np.ndim(values):
            draws[f"({name})" if name in draws else name] = values
    return {name: values.reshape(posterior.chain_count, -1) for name, values in draws.items()}


def collect_component_draws(model: FittedModel, posterior: Posterior) -> NamedDraws:
    """Return the draws of the effects' standard deviations and correlations, as ``sd(x | g)``."""
    specification = model.specification
    if specification.random_structure is None:
        return {}
    components = list_variance_components(specification)
    samples = ComponentEstimand(specification, components).evaluate(posterior.points)
    return {
        _format_component_name(block, indices): values.reshape(posterior.chain_count, -1)
        for (_, _, block, indices), values in zip(components, samples.T, strict=True)
        if block is not None
    }


def _format_component_name(block: CovarianceBlock, effect_indices: tuple[int, ...]) -> str:
    """Name the standard deviation of one effect, or the correlation of two."""
    names = ", ".join(block.effects[index].name for index in effect_indices)
    return f"{'sd' if len(effect_indices) == 1 else 'cor'}({names} | {block.term.grouping.label})"


def collect_monitored_draws(model: FittedModel, posterior: Posterior) -> NamedDraws:
    """Return the draws of the quantities that are diagnosed beside the parameters.

    They are the slowest-mixing group effects, the log posterior and the predictive mean.
    """
    draws = {} if posterior.is_prior_only else _select_slowest_effects(model, posterior)
    subject = "prior" if posterior.is_prior_only else "posterior"
    draws[f"(log {subject})"] = posterior.traces["log_posterior"]
    if model.rows.is_available and not model.family.is_categorical:
        # A user-defined family may not implement ``random``.
        with suppress(RequestError):
            means = draw_predictive_means(model, ParameterDraws.from_posterior(model, posterior))
            draws["(predictive mean)"] = means.reshape(posterior.chain_count, -1)
    return draws


def _select_slowest_effects(model: FittedModel, posterior: Posterior) -> NamedDraws:
    """Select the group effects with the largest R-hat and the smallest bulk and tail ESS."""
    if (effects := posterior.group_effects) is None:
        return {}
    chains = effects.reshape(len(effects), posterior.chain_count, -1)
    candidates = find_slowest_variables(chains, _MAX_DIAGNOSED_EFFECTS)
    result = compute_convergence_statistics(np.moveaxis(chains[candidates], 0, -1))
    indices = candidates[[result.rhat.argmax(), result.ess_bulk.argmin(), result.ess_tail.argmin()]]
    conditional, draws = model.get_conditional_effects(), {}
    for factor, offset in zip(conditional.structure.factors, conditional.offsets, strict=True):
        for index in np.unique(
            indices[(indices >= offset) & (indices < offset + np.prod(factor.shape))]
        ):
            effect_index, level_index = divmod(index - offset, factor.shape[1])
            level = f"{factor.grouping.label} = {factor.grouping.format_levels()[level_index]}"
            draws[f"({factor.effects[effect_index].name} | {level})"] = chains[index]
    return draws


def _describe_slowest_effects(posterior: Posterior) -> list[str]:
    if posterior.group_effects is None or posterior.is_prior_only:
        return []
    count = len(posterior.group_effects)
    subject = f"the {_MAX_DIAGNOSED_EFFECTS} most autocorrelated of " * (
        count > _MAX_DIAGNOSED_EFFECTS
    )
    note = (
        f"Of {subject}the {count:,} group effects, those with the largest R-hat and the smallest "
        "effective sample sizes are listed."
    )
    return [note]


class _DrawSummaryTable(Table):
    """A table that prints each row to the third significant digit of its entry of ``scales``."""

    def __init__(
        self, columns: Mapping[str, AnyArray], scales: Array, title: str, notes: Sequence[str]
    ) -> None:
        super().__init__(columns, title=title, notes=notes)
        self._scales = scales

    def _format_rows(self, name: str, rows: AnyArray | slice) -> FormattedColumn:
        column = super()._format_rows(name, rows)
        has_units = name.startswith(("mean", "sd", "q", "mcse", *_SUMMARY_COLUMNS))
        for k, (value, scale) in enumerate(zip(self[name][rows], self._scales[rows], strict=True)):
            if name == "rhat" and np.isfinite(value):
                column.texts[k] = f"{value:.3f}"
            elif has_units and 1e-5 < scale < 1e7 and abs(value) < 1e15:
                decimals = 2 + (name == "mcse") - int(np.floor(np.log10(scale)))
                column.texts[k] = f"{value:z.{max(decimals, 0)}f}"
        return column


def build_diagnostics_table(
    posterior: Posterior, draws_by_name: NamedDraws, by_chain: bool
) -> Table:
    """Tabulate the moments, quantiles and convergence statistics of each quantity."""
    draws = np.stack(list(draws_by_name.values()), -1)
    labels = {"term": build_label_column(list(draws_by_name))}
    if by_chain:
        chains = np.arange(1, len(draws) + 1)
        labels = {
            "term": np.repeat(labels["term"], len(draws)),
            "chain": np.tile(chains, len(draws_by_name)),
        }
        draws = draws.transpose(1, 2, 0).reshape(1, draws.shape[1], -1)
    statistics = compute_convergence_statistics(draws)
    quantiles = np.quantile(draws, _QUANTILES, axis=(0, 1))
    columns = {"mean": draws.mean((0, 1)), "sd": draws.std((0, 1), ddof=1)}
    columns |= {f"q{100 * q:g}": values for q, values in zip(_QUANTILES, quantiles, strict=True)}
    columns |= {
        "mcse": compute_monte_carlo_error(draws),
        "ess_bulk": statistics.ess_bulk.round(),
        "ess_tail": statistics.ess_tail.round(),
        "rhat": statistics.rhat,
    }
    subject = "prior" if posterior.is_prior_only else "posterior"
    note = (
        "mcse is the Monte Carlo error of the mean, ess the effective sample size, and rhat the "
        f"rank-normalized split R-hat. The log {subject} is unnormalized."
    )
    notes = [note, *_describe_slowest_effects(posterior)]
    title = f"{subject.capitalize()} and its diagnostics"
    scales = np.minimum(columns["sd"], quantiles[-1] - quantiles[0])
    return _DrawSummaryTable(labels | columns, scales, title, notes)


def build_sampler_table(posterior: Posterior) -> Table:
    """Tabulate the sampler statistics of each chain."""
    columns: dict[str, AnyArray] = {"chain": np.arange(1, posterior.chain_count + 1)}
    columns |= posterior.statistics
    traces = posterior.traces
    if "diverging" in traces:
        columns["divergences"] = traces["diverging"].sum(1)
    if "tree_depth" in traces:
        columns["tree_depth"] = traces["tree_depth"].mean(1)
    if "energy" in traces:
        columns["e_bfmi"] = compute_ebfmi(traces["energy"])
    notes = [note for name, note in _SAMPLER_NOTES.items() if name in columns]
    if posterior.is_prior_only:
        notes.append("The draws are independent, so there is no convergence to diagnose.")
    return Table(columns, title=f"Sampler: {_SAMPLER_NAMES[posterior.sampler]}", notes=notes)


def _describe_sampler(posterior: Posterior) -> list[tuple[str, str]]:
    """Return (label, text) pairs on the draws, with the sampler's statistics over all chains."""
    draws_per_chain, table = (
        len(posterior.points) // posterior.chain_count,
        build_sampler_table(posterior),
    )
    items = [
        (
            "Draws",
            f"{posterior.chain_count} × {draws_per_chain:,} by {_SAMPLER_NAMES[posterior.sampler]}",
        )
    ]
    texts = [f"acceptance {table['acceptance'].mean():.2f}"] if "acceptance" in table else []
    if "divergences" in table:
        count = int(table["divergences"].sum())
        texts.append(f"{count:,} divergence{'s' * (count != 1)}")
    if "e_bfmi" in table:
        texts.append(f"smallest E-BFMI {table['e_bfmi'].min():.2f}")
    return [*items, ("Sampler", ", ".join(texts))] if texts else items


def summarize_posterior(
    model: FittedModel,
    posterior: Posterior,
    coefficients: Table,
    priors: Table,
    monitored_draws: NamedDraws,
    notes: Sequence[str],
    level: float,
) -> Document:
    """Assemble the summary, in which each parameter has one row with its diagnostics and prior."""
    draws, is_prior = collect_parameter_draws(model, posterior), posterior.is_prior_only
    has_mixed_sources = len(set(priors["source"])) > 1
    component_draws = collect_component_draws(model, posterior)
    prior_texts = {
        term: prior + " *" * (has_mixed_sources and source == "given")
        for term, prior, source in zip(
            priors["term"], priors["prior"], priors["source"], strict=True
        )
    }
    prior_texts = _expand_correlation_priors(model, posterior, prior_texts)

    def tabulate(
        title: str, names: Sequence[str], columns: dict[str, AnyArray], table_notes: Sequence[str]
    ) -> Table:
        if not is_prior:
            columns = columns | _compute_diagnostic_columns(names, draws | monitored_draws)
        if any(name in prior_texts for name in names):
            columns["prior"] = build_label_column([prior_texts.get(name) for name in names])
        scales = (columns["conf_high"] - columns["conf_low"]) / 4
        return _DrawSummaryTable(columns, scales, title, table_notes)

    names = [coefficient.name for coefficient in model.specification.coefficients]
    label_names = coefficients.columns[: coefficients.columns.index("estimate")]
    columns = {name: coefficients[name] for name in (*label_names, *_SUMMARY_COLUMNS)}
    if "per_unit" in coefficients:
        columns["per_unit"] = coefficients["per_unit"]
    tables = [tabulate(coefficients.title, names, columns, coefficients.notes)]
    other_draws = {k: v for k, v in draws.items() if k not in {*names, *component_draws}}
    for title, selected, table_notes in (
        ("Variance components", component_draws, []),
        ("Other parameters", other_draws, []),
        ("Diagnostics", monitored_draws, _describe_slowest_effects(posterior)),
    ):
        if selected:
            tables.append(
                tabulate(title, list(selected), _summarize_draws(selected, level), table_notes)
            )
    source = "given" if priors["source"].tolist()[:1] == ["given"] else "the defaults"
    sentences = [
        "Priors marked * are given, and the others are the defaults."
        if has_mixed_sources
        else f"Priors are {source}.",
        *(f"The prior of {k} is {text}." for k, text in prior_texts.items() if k not in draws),
    ]
    sentences += priors.notes
    if not is_prior:
        sentences.append("ess is the smaller of the bulk and tail effective sample sizes.")
    description = describe_model(model, _describe_sampler(posterior))
    sections: list[str | Table | KeyValueList] = [description, *[PRIOR_ONLY_NOTE] * is_prior]
    title = f"Bayesian {name_model_class(model)}{': prior only' * is_prior}"
    return Document(title, [*sections, *tables, " ".join(sentences), *notes])


def _expand_correlation_priors(
    model: FittedModel, posterior: Posterior, prior_texts: dict[str, str]
) -> dict[str, str]:
    """Replace the entry of each correlation matrix by one for each of its correlations."""
    if (structure := model.specification.random_structure) is None:
        return prior_texts
    expanded = dict(prior_texts)
    for block, prior in zip(structure.blocks, posterior.priors.covariance_priors, strict=True):
        if prior.correlation_prior is not None:
            text = expanded.pop(prior.correlation_prior.name)
            pairs = combinations(range(block.size), 2)
            expanded |= {_format_component_name(block, pair): text for pair in pairs}
    return expanded


def _summarize_draws(draws: NamedDraws, level: float) -> dict[str, AnyArray]:
    """Compute the medians, standard deviations and credible intervals, as labeled columns."""
    samples = np.column_stack([values.ravel() for values in draws.values()])
    columns = compute_posterior_columns(samples, IntervalScale(), level)
    return {"term": build_label_column(list(draws))} | {k: columns[k] for k in _SUMMARY_COLUMNS}


def _compute_diagnostic_columns(names: Sequence[str], draws: NamedDraws) -> dict[str, AnyArray]:
    """Compute the ESS and R-hat of ``names``. They are NaN for one that has no ``draws``."""
    values = np.full((2, len(names)), np.nan)
    if indices := [index for index, name in enumerate(names) if name in draws]:
        result = compute_convergence_statistics(np.stack([draws[names[k]] for k in indices], -1))
        values[:, indices] = np.minimum(result.ess_bulk, result.ess_tail).round(), result.rhat
    return {"ess": values[0], "rhat": values[1]}
