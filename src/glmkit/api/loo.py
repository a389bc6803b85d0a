"""The arguments of `BayesFit.loo` converted to held-out units, and refits of a posterior."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from glmkit.api.validation_groups import attach_groups, resolve_grouping_factor
from glmkit.array_types import Array
from glmkit.bayes.convergence import compute_convergence_statistics
from glmkit.bayes.loo import LooProblem, compute_pointwise_loo
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.bayes.prior_assignment import PriorSet
from glmkit.bayes.priors import Prior
from glmkit.bayes.sampling import SamplerOptions
from glmkit.checks.folds import build_grouping
from glmkit.errors import GlmWarning, Option, RequestError, validate_count, warn
from glmkit.execution.progress import report_progress
from glmkit.execution.threads import limit_blas_threads
from glmkit.fitting.fitted_model import FittedModel
from glmkit.formula.grouping import GroupingFactor
from glmkit.inference.grouping import get_fitted_frames
from glmkit.inference.posterior import Posterior
from glmkit.inference.posterior_fit import fit_posterior
from glmkit.model.model_data import ModelData
from glmkit.report.loo import Loo, LooGroups
from glmkit.report.posterior_summary import collect_parameter_draws

DEFAULT_REFIT_COUNT = 20
# A refit with a larger R-hat for some parameter has not converged.
_MAX_RHAT = 1.05


def compute_loo(
    model: FittedModel,
    posterior: Posterior,
    groups: LooGroups | None,
    refit: bool | int,
    progress: bool,
) -> Loo:
    """Implement `BayesFit.loo`, for the ``groups`` that `find_loo_groups` returns."""
    posterior.validate_conditioned("loo()")
    if isinstance(refit, bool | np.bool_):
        max_refit_count = model.row_counts.used_count if refit else 0
    else:
        max_refit_count = validate_count("refit", refit, 0)

    def refit_draws(data: ModelData, key: tuple[int, ...]) -> tuple[ParameterDraws, bool]:
        with warnings.catch_warnings(action="ignore", category=GlmWarning):
            result = fit_posterior(data, posterior.priors, build_refit_options(posterior, key))
        return ParameterDraws.from_posterior(*result), has_converged(*result)

    with limit_blas_threads(), report_progress("Refitting", progress) as report_fraction:
        ess = compute_convergence_statistics(_stack_parameters(model, posterior)).ess_bulk
        problem = LooProblem(
            model=model,
            draws=ParameterDraws.from_posterior(model, posterior),
            efficiency=min(float(np.nanmedian(ess)) / len(posterior.points), 1.0),
            group_indices=None if groups is None else groups.indices,
        )
        pointwise = compute_pointwise_loo(problem, refit_draws, max_refit_count, report_fraction)
        result = Loo(pointwise, groups)
    if result.unreliable.any():
        warn(result.notes[0])
    return result


def find_loo_groups(model: FittedModel, by: Any) -> LooGroups | None:
    """Find the groups of the fitted rows that ``by=`` defines, if it is given."""
    if by is None:
        return None
    groups = resolve_grouping_factor(model, by)
    with limit_blas_threads():
        model.rows.validate_memory("The groups of the rows", 1)
        frames, column_name = attach_groups(model, get_fitted_frames(model), groups, "by")
        grouping = build_grouping([column_name], frames, "by")
        indices = np.concatenate(list(frames.map(grouping.encode_rows)))
    if len(grouping) < 2:
        raise RequestError(t"{Option('by')} has one group, so holding it out leaves no rows.")
    if isinstance(groups, GroupingFactor):
        level_labels = groups.format_levels()
        labels = [level_labels[int(index)] for index in grouping.levels[0]]
    else:
        labels = [*map(grouping.format_group, range(len(grouping)))]
    return LooGroups(name=by if isinstance(by, str) else "group", labels=labels, indices=indices)


def build_refit_options(posterior: Posterior, key: tuple[int, ...]) -> SamplerOptions:
    """Return the options of ``posterior``, with a random stream of its own for each ``key``."""
    # A file of format 1 has no options.
    options = posterior.options or SamplerOptions(
        sampler="auto",
        chain_count=posterior.chain_count,
        draw_count=len(posterior.points) // posterior.chain_count,
        warmup_count=300,
        target_accept=0.8,
        entropy=0,
        should_show_progress=False,
    )
    seed = np.random.SeedSequence(options.entropy, spawn_key=key)
    entropy = int(seed.generate_state(1, np.uint64)[0])
    return replace(options, entropy=entropy, should_show_progress=False)


def collect_user_priors(priors: PriorSet) -> dict[str, Prior]:
    """Return the priors that are not defaults, by the name of their parameter."""
    return {entry.name: entry.prior for entry in priors.entries if not entry.is_default}


def has_converged(model: FittedModel, posterior: Posterior) -> bool:
    """Test the R-hat of a refit, with an allowance for the noise of short chains."""
    draws = _stack_parameters(model, posterior)
    limit = max(_MAX_RHAT, 1 + 20 / draws.shape[1])
    return not (compute_convergence_statistics(draws).rhat > limit).any()


def _stack_parameters(model: FittedModel, posterior: Posterior) -> Array:
    return np.stack(list(collect_parameter_draws(model, posterior).values()), -1)
