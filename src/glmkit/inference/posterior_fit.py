"""The posterior of a model, with or without group-level terms."""

import numpy as np

from glmkit import config
from glmkit.bayes.mode import find_mode
from glmkit.bayes.prior_assignment import PriorArgument, PriorSet
from glmkit.bayes.sampling import SamplerOptions, sample_posterior
from glmkit.bayes.warning_messages import format_posterior_warnings
from glmkit.fitting.estimability import compute_null_direction, describe_aliasing
from glmkit.fitting.fitted_model import FittedModel
from glmkit.inference.posterior import Posterior
from glmkit.inference.prior_fit import validate_draw_count
from glmkit.inference.uncertainty import NonEstimabilityReasons
from glmkit.model.model_data import ModelData


def fit_posterior(
    model_data: ModelData,
    priors: PriorArgument | PriorSet,
    options: SamplerOptions,
    should_validate_keys: bool = True,
) -> tuple[FittedModel, Posterior]:
    """Sample a posterior. ``priors`` is the argument priors=, or the priors of an earlier fit."""
    specification, warning = model_data.specification, None
    structure, draw_count = specification.random_structure, options.chain_count * options.draw_count
    validate_draw_count(specification, draw_count)
    mode = find_mode(model_data, priors, should_validate_keys)
    model, fixed = mode.model, mode.log_posterior
    if structure is None:
        result = sample_posterior(mode, options)
        points = result.chains.points.reshape(draw_count, -1)
        # The one further coordinate, if there is one, is log(sigma).
        log_dispersion = 2 * points[:, len(model.parameters) :].sum(1)
    else:
        # A single-level posterior never imports the engine, which would slow its start.
        from glmkit.bayes.multilevel.sampling import (
            describe_unidentified_covariances,
            sample_multilevel_posterior,
            summarize_draws,
        )
        from glmkit.mixed.problem import MixedProblem

        problem = MixedProblem.from_likelihood(
            structure, fixed.basis, fixed.likelihood, config.MAX_SAMPLED_CROSSED_EFFECTS
        )
        warning = describe_unidentified_covariances(problem, fixed.priors)
        result = sample_multilevel_posterior(problem, mode, options)
        points = result.chains.points.reshape(draw_count, -1)
        root_start = structure.blocks[0].parameter_slice.start
        log_dispersion = points[:, len(model.parameters) : root_start].sum(1)
        assert result.group_effects is not None
        model = summarize_draws(model_data, problem, points, result.group_effects)
    return model, Posterior(
        point=model.parameters,
        points=np.ascontiguousarray(points[:, : len(model.parameters)]),
        dispersion=np.exp(log_dispersion),
        group_effects=result.group_effects,
        chain_count=options.chain_count,
        sampler=result.chains.sampler,
        options=options,
        statistics=result.chains.statistics,
        traces={"log_posterior": result.chains.log_density, **result.chains.traces},
        priors=fixed.priors,
        aliased_indices=fixed.basis.aliased_indices,
        null_direction=compute_null_direction(model),
        reasons=NonEstimabilityReasons(unidentified=describe_aliasing(model)),
        warning_messages=tuple(filter(None, [warning, *format_posterior_warnings(mode, result)])),
    )
