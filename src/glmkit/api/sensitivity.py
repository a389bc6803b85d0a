"""The table of a posterior's sensitivity to its priors and its likelihood."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from glmkit.api.arguments import to_name_list
from glmkit.api.estimates import Estimates
from glmkit.array_types import AnyArray, Array
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.bayes.prior_density import compute_log_priors
from glmkit.bayes.psis import compute_max_pareto_k
from glmkit.bayes.sensitivity import PowerScaling, sum_log_likelihoods
from glmkit.errors import Option, RequestError, format_suggestion, warn
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.joint_estimates import DrawEstimates
from glmkit.inference.labeled_estimates import build_label_column
from glmkit.inference.posterior import Posterior
from glmkit.report.posterior_summary import collect_parameter_draws
from glmkit.report.table import Table

_CONFLICT, _STRONG_PRIOR = "prior-data conflict", "strong prior / weak likelihood"
_ADVICE_BY_DIAGNOSIS = {
    _CONFLICT: "Under a prior-data conflict, both the priors and the data determine the result, "
    "and they may disagree.",
    _STRONG_PRIOR: "Under a strong prior or a weak likelihood, the priors determine the result.",
}


def build_sensitivity_table(
    model: FittedModel,
    posterior: Posterior,
    estimates: Estimates | None,
    prior_names: str | Sequence[str] | None,
    threshold: float,
) -> Table:
    """Tabulate the sensitivities of ``estimates``, or of the parameters if that is None."""
    posterior.validate_conditioned("sensitivity()")
    if isinstance(threshold, bool) or not (isinstance(threshold, Real) and 0 < threshold < np.inf):
        raise RequestError(t"{Option('threshold', threshold)} must be a finite number above 0.")
    labels, draws = _collect_draws(model, posterior, estimates)
    log_densities = {
        "prior": _sum_log_priors(model, posterior, prior_names),
        "likelihood": sum_log_likelihoods(model, ParameterDraws.from_posterior(model, posterior)),
    }
    scalings = {name: PowerScaling.from_log_densities(x) for name, x in log_densities.items()}
    columns = {name: scaling.compute_sensitivities(draws) for name, scaling in scalings.items()}
    diagnoses = [
        _diagnose_sensitivities(prior, likelihood, threshold)
        for prior, likelihood in zip(*columns.values(), strict=True)
    ]
    definition = (
        "prior and likelihood are the rates at which each marginal posterior changes as that "
        f"factor is raised to a power. From {threshold:g}, a rate counts as sensitive."
    )
    notes = [definition]
    if model.mixed is not None:
        notes.append("The distribution of the group effects is not scaled.")
    notes += [advice for name, advice in _ADVICE_BY_DIAGNOSIS.items() if name in diagnoses]
    if None in diagnoses:
        notes.append("A quantity that is constant, or undefined in some draw, has no sensitivity.")
    max_pareto_k = compute_max_pareto_k(len(draws))
    for name, scaling in scalings.items():
        if scaling.pareto_k > max_pareto_k:
            notes.append(
                f"Pareto k is {scaling.pareto_k:.2g} for the {name}, and should be below "
                f"{max_pareto_k:.2g}, so that column is unreliable. Fit with more draws, or "
                "compare fits under other priors."
            )
            warn(notes[-1])
    result: dict[str, AnyArray] = columns | {"diagnosis": build_label_column(diagnoses)}
    labels = {f"by_{name}" if name in result else name: values for name, values in labels.items()}
    return Table(labels | result, title="Sensitivity to power scaling", notes=notes)


def _diagnose_sensitivities(prior: float, likelihood: float, threshold: float) -> str | None:
    if np.isnan(prior + likelihood):
        return None
    if prior < threshold:
        return "ok"
    return _CONFLICT if likelihood >= threshold else _STRONG_PRIOR


def _collect_draws(
    model: FittedModel, posterior: Posterior, estimates: Estimates | None
) -> tuple[dict[str, AnyArray], Array]:
    """Return the label columns of the quantities, and their draws as (draws, quantities)."""
    if estimates is None:
        draws = collect_parameter_draws(model, posterior)
        labels = {"term": build_label_column(list(draws))}
        return labels, np.column_stack([values.ravel() for values in draws.values()])
    if not (isinstance(estimates, Estimates) and _has_same_draws(estimates, posterior)):
        raise RequestError(
            "sensitivity() takes estimates of this fit, and was given "
            f"{'those of another' if isinstance(estimates, Estimates) else repr(estimates)[:60]}.\n"
            "Write, for example, post.sensitivity(post.effects())."
        )
    return estimates.quantities.labels, estimates.draws.reshape(len(posterior.points), -1)


def _has_same_draws(estimates: Estimates, posterior: Posterior) -> bool:
    """Test whether each draw of ``estimates`` was computed from that draw of ``posterior``."""
    first = estimates.quantities.joint_estimates.take(np.arange(min(len(estimates), 1)))
    source = first.source if isinstance(first, DrawEstimates) else None
    # With aliased columns, the source wraps the posterior.
    source = getattr(source, "posterior", source)
    # The points cannot be compared, because conditional estimates append an index to them.
    return isinstance(source, Posterior) and np.array_equal(
        source.traces["log_posterior"], posterior.traces["log_posterior"]
    )


def _sum_log_priors(
    model: FittedModel, posterior: Posterior, prior_names: str | Sequence[str] | None
) -> Array:
    densities = compute_log_priors(
        model.specification, posterior.priors, posterior.points, posterior.dispersion
    )
    names = dict.fromkeys(to_name_list("priors", prior_names) or densities)
    for name in names:
        if name not in densities:
            raise RequestError(
                t"{Option('priors')} has {name!r}, which is not a term in the table of priors. "
                t"{format_suggestion(name, densities)}"
            )
    return np.asarray(np.sum([densities[name] for name in names], 0))
