"""Draws from the priors alone, in the form of a posterior."""

from dataclasses import replace

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.mode import PosteriorSampling
from glmkit.bayes.predictive_rows import ParameterDraws
from glmkit.bayes.prior_assignment import PriorArgument, PriorSet, assign_priors, find_wide_basis
from glmkit.bayes.prior_density import compute_log_priors
from glmkit.bayes.prior_draws import draw_from_priors
from glmkit.bayes.sampling import SamplerOptions
from glmkit.fitting.estimability import compute_null_direction, describe_aliasing
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.problem import WorkingProblem
from glmkit.fitting.solution import Solution
from glmkit.inference.joint_estimates import validate_result_size
from glmkit.inference.posterior import Posterior
from glmkit.inference.uncertainty import NonEstimabilityReasons
from glmkit.linalg.factorization import ExplicitInverse
from glmkit.model.model_data import ModelData
from glmkit.model.specification import ModelSpecification


def fit_priors(
    model_data: ModelData, priors: PriorArgument, options: SamplerOptions
) -> tuple[FittedModel, Posterior]:
    """Return what `fit_posterior` does, without the likelihood.

    The outcomes determine only the scales of the default priors.
    """
    specification, rows = model_data.specification, model_data.rows
    count = options.chain_count * options.draw_count
    validate_draw_count(specification, count)
    fixed_data = replace(model_data, specification=specification.drop_group_terms())
    basis = find_wide_basis(fixed_data) or WorkingProblem.from_model_data(fixed_data).basis
    prior_set = assign_priors(specification, rows, priors, basis, True, is_prior_only=True)
    generator = np.random.default_rng(options.entropy)
    draws = draw_from_priors(specification, rows, prior_set, count, generator)
    problem, effects = WorkingProblem.from_basis(basis, rows), None
    if (structure := specification.random_structure) is None:
        model = _summarize_single_level_draws(model_data, problem, draws)
    else:
        # A single-level model never imports the engine, which would slow its start.
        from glmkit.bayes.multilevel.sampling import summarize_draws
        from glmkit.mixed.problem import MixedProblem

        mixed_problem = MixedProblem.from_likelihood(structure, basis, problem.likelihood)
        effects = _concatenate_effects(draws, mixed_problem.pattern.offsets)
        model = summarize_draws(model_data, mixed_problem, draws.points, effects)
    sample = _build_sample(model, prior_set, draws, effects, options.chain_count)
    return model, replace(
        sample,
        options=options,
        null_direction=compute_null_direction(model),
        reasons=NonEstimabilityReasons(unidentified=describe_aliasing(model)),
    )


def draw_prior_sample(
    model: FittedModel, posterior: Posterior, count: int, entropy: int
) -> Posterior:
    """Return one chain of ``count`` new draws from the priors of ``posterior``.

    It has group effects if the model has its groups.
    """
    specification, priors = model.specification, posterior.priors
    validate_draw_count(specification, count)
    # This stream differs from that of a fit with the same seed, and from those of simulations.
    generator = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(1,)))
    draws, effects = draw_from_priors(specification, model.rows, priors, count, generator), None
    if model.mixed is not None and model.mixed.conditional is not None:
        effects = _concatenate_effects(draws, model.mixed.conditional.offsets)
    sample = _build_sample(model, priors, draws, effects, 1)
    return replace(sample, null_direction=posterior.null_direction, reasons=posterior.reasons)


def validate_draw_count(specification: ModelSpecification, count: int) -> None:
    """Raise an error if ``count`` draws of the parameters or of the effects exceed the limit."""
    validate_result_size(count, specification.parameter_layout.parameter_count, "The draws")
    if (structure := specification.random_structure) is not None:
        effect_count = sum(factor.shape[0] * factor.shape[1] for factor in structure.factors)
        validate_result_size(count, effect_count, "The draws of the groups' effects")


def _concatenate_effects(draws: ParameterDraws, offsets: tuple[int, ...]) -> Array:
    """Return the effects as (effects, draws), with each factor's from its entry of ``offsets``."""
    factors = [draws.group_effects[index] for index in np.argsort(offsets)]
    return np.ascontiguousarray(np.vstack([x.reshape(-1, len(draws)) for x in factors]))


def _build_sample(
    model: FittedModel,
    priors: PriorSet,
    draws: ParameterDraws,
    effects: Array | None,
    chain_count: int,
) -> Posterior:
    # A draw can be so extreme that its density underflows.
    with np.errstate(all="ignore"):
        densities = compute_log_priors(model.specification, priors, draws.points, draws.dispersion)
    return Posterior(
        point=model.parameters,
        points=draws.points,
        dispersion=draws.dispersion,
        group_effects=effects,
        chain_count=chain_count,
        sampler="prior",
        statistics={},
        traces={"log_posterior": np.sum(list(densities.values()), 0).reshape(chain_count, -1)},
        priors=priors,
        aliased_indices=model.solution.basis.aliased_indices,
        null_direction=None,
        reasons=NonEstimabilityReasons(),
        warning_messages=(),
    )


def _summarize_single_level_draws(
    model_data: ModelData, problem: WorkingProblem, draws: ParameterDraws
) -> FittedModel:
    """Return the model at the medians of ``draws``, with their covariance."""
    basis, dispersion = problem.basis, float(np.median(draws.dispersion))
    expansion = basis.expand_parameters(np.eye(len(problem.parameter_scales)))
    parameters = np.median(draws.points, 0)
    working = np.linalg.lstsq(expansion.T, np.vstack([parameters, draws.points]).T, rcond=0)[0]
    solution = Solution(
        basis=basis,
        point=working[:, 0],
        factorization=ExplicitInverse(np.atleast_2d(np.cov(working[:, 1:])) / dispersion),
        parameter_scales=problem.parameter_scales,
        iteration_count=0,
    )
    return FittedModel(
        specification=model_data.specification,
        row_counts=model_data.row_counts,
        rows=model_data.rows,
        solution=solution,
        estimator=PosteriorSampling(),
        parameters=parameters,
        dispersion=dispersion,
    )
