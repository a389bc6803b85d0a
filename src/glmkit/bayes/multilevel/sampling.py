"""Draws from a multilevel posterior, and the fitted model that summarizes them."""

from dataclasses import replace
from functools import partial

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.chains import ChainDraws, WhitenedTarget
from glmkit.bayes.convergence import compute_convergence_statistics, find_slowest_variables
from glmkit.bayes.mode import PosteriorMode, PosteriorSampling
from glmkit.bayes.multilevel.approximation import build_whitened_target
from glmkit.bayes.multilevel.covariances import CovarianceCoordinates
from glmkit.bayes.multilevel.density import MultilevelModel, MultilevelPosterior
from glmkit.bayes.multilevel.quadratic import QuadraticKernel
from glmkit.bayes.prior_assignment import PriorSet
from glmkit.bayes.sampling import SamplerOptions, SamplingResult, run_samplers
from glmkit.bayes.symmetrization import remove_symmetrization
from glmkit.bayes.tail_mass import find_unexplored_coordinates
from glmkit.errors import DataError, Message
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.mixed_solution import ConditionalEffects, MixedSolution
from glmkit.fitting.solution import Solution
from glmkit.linalg.factorization import ExplicitInverse
from glmkit.mixed.identifiability import (
    validate_generalized_identifiability,
    validate_identifiability,
)
from glmkit.mixed.problem import MixedProblem
from glmkit.model.model_data import ModelData

# The elements of the coefficients that are converted to the raw columns at a time.
_CHUNK_ELEMENTS = 1_000_000


def sample_multilevel_posterior(
    problem: MixedProblem, mode: PosteriorMode, options: SamplerOptions
) -> SamplingResult:
    """Draw from the posterior of ``problem``. ``mode`` is that without the group-level terms."""
    fixed = mode.log_posterior
    covariances = CovarianceCoordinates.from_problem(problem, fixed.priors.covariance_priors)
    model = MultilevelModel(problem=problem, fixed=fixed, covariances=covariances)
    scales = np.ones(fixed.parameter_count)
    scales[: problem.fixed_count] = mode.model.solution.parameter_scales
    generator = np.random.default_rng(options.entropy)
    density, target = build_whitened_target(model, mode.position, scales, generator)
    return run_samplers(target, options, partial(_build_result, density, target))


def describe_unidentified_covariances(problem: MixedProblem, priors: PriorSet) -> Message | None:
    """Return a warning if only the priors determine some variance parameter."""
    # In a meta-analysis, the user's prior states a known sigma.
    if problem.family.has_pearson_dispersion and not priors.parameter_priors[-1].is_default:
        return None
    try:
        if problem.family.is_linear_normal:
            origin = np.zeros((1, problem.pattern.size + problem.fixed_count))
            information = QuadraticKernel.from_draws(problem, origin).information
            validate_identifiability(problem, information, problem.observation_count)
        else:
            validate_generalized_identifiability(problem)
    except DataError as error:
        return Message(
            t"Some standard deviations are set by the priors, not by the data, so compare the "
            t"results under other priors. By maximum likelihood: {error}"
        )
    return None


def _build_result(
    density: MultilevelPosterior, target: WhitenedTarget, draws: ChainDraws
) -> SamplingResult:
    """Map ``draws`` to the raw parameters and the effects, and compute their diagnostics."""
    model, shape = density.model, draws.log_density.shape
    problem, fixed, pattern = model.problem, model.fixed, model.problem.pattern
    sampled = draws.points.reshape(-1, density.dimension)
    positions, log_jacobians = remove_symmetrization(target.density, sampled)
    log_density = (draws.log_density.ravel() - log_jacobians).reshape(shape)
    effects, step = np.empty((pattern.size, len(positions))), 1 + _CHUNK_ELEMENTS // pattern.size
    points = np.empty((len(positions), fixed.parameter_count))
    for start in range(0, len(positions), step):
        chunk = slice(start, start + step)
        coefficients = density.to_coefficients(positions[chunk], target.generator)
        working_effects = np.ascontiguousarray(coefficients[:, : pattern.size].T)
        effects[:, chunk] = pattern.multiply_levels(problem.whitening, working_effects)
        points[chunk] = coefficients[:, pattern.size :]
    points, coordinates = fixed.expand_points(points), positions[:, density.fixed_slice.stop :]
    entries = fixed.priors.parameter_priors
    names = [*(entry.name for entry in entries), *model.covariances.names]
    monitored = [points[:, [entry.index for entry in entries]], coordinates]
    for factor, values in zip(
        problem.structure.factors, pattern.split_vectors(effects), strict=True
    ):
        chains = values.reshape(-1, *shape)
        names.append(f"the effects of {factor.grouping.label}")
        monitored.append(chains[find_slowest_variables(chains, 1)].reshape(-1, 1))
    convergence = compute_convergence_statistics(np.hstack(monitored).reshape(*shape, -1))
    unexplored = []
    # With effects, the line through the mean is atypical, and only independent proposals need it.
    if draws.sampler == "independence" or not density.fixed_slice.start:
        coordinate_names = ["the groups' effects"] * density.fixed_slice.start
        coordinate_names += [*fixed.coordinate_names, *model.covariances.names]
        indices = find_unexplored_coordinates(target, sampled, convergence.min_ess)
        unexplored = [coordinate_names[index] for index in indices]
    # A mixed model's parameter is the logarithm of sigma squared.
    points[:, points.shape[1] - problem.family.has_pearson_dispersion :] *= 2
    points = np.hstack([points, model.covariances.to_raw_parameters(coordinates)])
    return SamplingResult(
        chains=replace(draws, points=points.reshape(*shape, -1), log_density=log_density),
        names=tuple(names),
        convergence=convergence,
        unexplored_names=tuple(dict.fromkeys(unexplored)),
        group_effects=effects,
    )


def summarize_draws(
    model_data: ModelData,
    problem: MixedProblem,
    points: Array,
    effects: Array,
) -> FittedModel:
    """Return the mixed model at the means of the raw ``points`` and of the ``effects``' draws.

    It gives a posterior the layout of a mixed model. Its covariances are those of the draws for the
    fixed parameters, and of the prior for the effects.
    """
    structure, pattern, basis = problem.structure, problem.pattern, problem.basis
    start, raw_start = problem.root_start, structure.blocks[0].parameter_slice.start
    expansion = basis.expand_parameters(np.eye(start + problem.parameterization.size))
    reduction = np.linalg.lstsq(expansion[:start, :raw_start].T, np.eye(raw_start), rcond=0)[0]
    working, roots = points[:, :raw_start] @ reduction.T, []
    for block in structure.blocks:
        whitening = problem.whitening[block.factor_index][block.effect_slice, block.effect_slice]
        roots.append(
            np.linalg.solve(
                whitening, block.get_root(points).swapaxes(0, 1).reshape(block.size, -1)
            )
            / len(points) ** 0.5
        )
    point = np.concatenate([working.mean(0), problem.parameterization.from_roots(roots)])
    parameters, dispersion = basis.expand_parameters(point), problem.get_dispersion(point)
    covariance = np.zeros((len(point), len(point)))
    covariance[:start, :start] = np.cov(working.T)
    inverse_roots = [np.linalg.pinv(factor.build_root(parameters)) for factor in structure.factors]
    precision = pattern.factorize(np.zeros(pattern.value_count), problem.whitening)
    assert precision is not None
    conditional = ConditionalEffects(
        structure=structure,
        offsets=pattern.offsets,
        modes=pattern.multiply_levels(inverse_roots, effects.mean(1)),
        precision=precision,
        mode_jacobian=np.zeros((pattern.size, len(point))),
    )
    solution = Solution(
        basis=basis,
        point=point,
        factorization=ExplicitInverse(covariance / dispersion),
        parameter_scales=np.ones(len(point)),
        iteration_count=0,
    )
    ranks = tuple(block.size for block in structure.blocks)
    return FittedModel(
        specification=model_data.specification,
        row_counts=model_data.row_counts,
        rows=model_data.rows,
        solution=solution,
        estimator=PosteriorSampling(),
        parameters=parameters,
        dispersion=dispersion,
        mixed=MixedSolution(
            log_likelihood=np.nan, node_count=1, ranks=ranks, conditional=conditional
        ),
    )
