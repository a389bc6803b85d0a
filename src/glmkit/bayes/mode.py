"""The posterior's mode, and the tests of whether the posterior is proper."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.joint_likelihood import JointLogLikelihood
from glmkit.bayes.log_posterior import LogPosterior, iter_tiles
from glmkit.bayes.mode_search import ModeSearch, approximate_modes
from glmkit.bayes.prior_assignment import PriorArgument, PriorSet, assign_priors, find_wide_basis
from glmkit.bayes.prior_slots import ParameterPrior
from glmkit.bayes.proposal import StudentTComponent
from glmkit.data.columns import Frame
from glmkit.design.matrix import DesignMatrix
from glmkit.errors import ConvergenceError, DataError, Option, RequestError, format_list
from glmkit.execution.blocks import MemoryBlocks
from glmkit.families.records import ObservedRows
from glmkit.fitting.estimability import describe_divergence, find_infinite_parameters
from glmkit.fitting.estimator import Estimator, build_fitted_model
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.maximum_likelihood import MAXIMUM_LIKELIHOOD
from glmkit.fitting.problem import WorkingProblem
from glmkit.fitting.solution import Solution
from glmkit.fitting.statistics import compute_pearson_statistic, is_exact_fit
from glmkit.linalg.factorization import ExplicitInverse
from glmkit.model.basis import ColumnBasis, WorkingBasis
from glmkit.model.block import ModelBlock
from glmkit.model.model_data import ModelData
from glmkit.model.specification import ModelSpecification
from glmkit.optimize.newton import NewtonResult


@dataclass(frozen=True)
class PosteriorSampling(Estimator):
    """The label of a Bayesian model. Its refits need its draws' priors and options."""

    name = "posterior"
    function_name = "bayes_glm"
    is_bayesian = True

    def fit(self, model_data: ModelData) -> FittedModel:
        raise NotImplementedError("A posterior is sampled by fit_posterior.")


@dataclass(frozen=True, eq=False, kw_only=True)
class PosteriorMode:
    """The mode with the most mass, and the other modes.

    Attributes
    ----------
    model
        The fit at that mode.
    ml_model
        The maximum likelihood fit, if there is one.
    modes
        An approximation of each mode with appreciable mass, in decreasing order of mass.
    """

    log_posterior: LogPosterior
    model: FittedModel
    ml_model: FittedModel | None
    modes: tuple[StudentTComponent, ...]

    @property
    def position(self) -> Array:
        return self.modes[0].center

    @property
    def covariance_root(self) -> Array:
        """The R for which ``R @ R.T`` is the covariance of the Laplace approximation."""
        return self.modes[0].root


def find_mode(
    model_data: ModelData, priors: PriorArgument | PriorSet, should_validate_keys: bool = True
) -> PosteriorMode:
    """Find the modes under ``priors``, without any group-level terms.

    An improper posterior raises an error.
    """
    full_specification, tiled_data = model_data.specification, _build_tiled_data(model_data)
    specification = tiled_data.specification
    model_data = replace(model_data, specification=specification)
    observation_count = model_data.row_counts.observation_count
    basis, ml_model, ml_error = _fit_maximum_likelihood(tiled_data)
    if isinstance(priors, PriorSet):
        basis, prior_set = _match_basis(specification, basis, priors), priors
    else:
        rows = tiled_data.rows
        prior_set = assign_priors(full_specification, rows, priors, basis, should_validate_keys)
    if ml_model is not None and is_exact_fit(ml_model) and ml_model.df_residual > 0:
        raise DataError(
            "The model fits every row exactly, so the posterior is improper: its density is "
            "unbounded as sigma tends to 0.\nCheck that no predictor was computed from the outcome."
        )
    if basis.is_orthogonalized and any(p.is_sign_constraint for p in prior_set.parameter_priors):
        # A constraint on a coefficient needs that coefficient as a coordinate.
        basis = _remove_orthogonalization(basis)
    problem = WorkingProblem.from_basis(basis, tiled_data.rows)
    posterior = LogPosterior.from_likelihood(
        problem.likelihood,
        specification=specification,
        basis=basis,
        priors=prior_set,
        observation_count=observation_count,
    )
    _validate_parameter_count(posterior)
    limits = {} if ml_model is None else find_infinite_parameters(ml_model)
    unbounded = [entry for entry in prior_set.flat_priors if entry.index in limits]
    search = ModeSearch(posterior=posterior, problem=problem, is_possibly_improper=bool(unbounded))
    if not (maxima := search.find_maxima(None if ml_model is None else ml_model.solution)):
        if unbounded and ml_model is not None:
            raise _build_improper_error(unbounded, explain_unbounded_likelihood(ml_model))
        detail = "" if ml_error is None else t"\nBy maximum likelihood: {ml_error}"
        raise ConvergenceError(
            t"The posterior has no mode: the data and priors leave some parameter unbounded.\n"
            t"Use fewer terms, or more informative priors.{detail}"
        )
    maximum, modes = approximate_modes(maxima)
    if (
        ml_model is not None
        and ml_model.solution.basis is basis
        and not prior_set.covariance_priors
    ):
        posterior = _reduce_to_sufficient_statistics(posterior, ml_model)
    _validate_tail_decay(posterior, modes[0], search.parameter_scales)
    solution = _build_solution(posterior, problem, maximum, modes[0].root)
    model = build_fitted_model(model_data, solution, PosteriorSampling())
    return PosteriorMode(log_posterior=posterior, model=model, ml_model=ml_model, modes=modes)


def explain_unbounded_likelihood(ml_model: FittedModel) -> str:
    """Explain why a maximum likelihood fit has no finite maximum."""
    limits = find_infinite_parameters(ml_model)
    if any(label.index in limits for label in ml_model.specification.coefficients):
        return "there is separation (some outcomes are predicted perfectly)"
    return describe_divergence(ml_model) or ""


def _build_tiled_data(model_data: ModelData) -> ModelData:
    """Return the single-level model of the distinct rows, in memory and in a sampler's tiles."""
    specification, structure = model_data.specification, model_data.specification.random_structure
    rows = model_data.rows.flat_map(partial(iter_tiles, structure=structure))
    if rows.external_row_count:
        # A sampler makes thousands of passes.
        rows.validate_memory("A posterior", len(specification.column_types) + 1)
        rows = MemoryBlocks(list(rows.map(lambda block: block)))
    if structure is not None:
        specification = specification.drop_group_terms()
    return ModelData(specification=specification, row_counts=model_data.row_counts, rows=rows)


def _match_basis(
    specification: ModelSpecification, basis: WorkingBasis, priors: PriorSet
) -> WorkingBasis:
    """Return a basis of the parameters that have ``priors``, whichever these rows identify."""
    layout = specification.parameter_layout
    indices = np.array([entry.index for entry in priors.parameter_priors])
    if not np.isin(basis.aliased_indices, indices).any():
        return basis
    parts = list(basis.parts)
    for part_index, columns in dict(zip(layout.part_indices, layout.slices, strict=False)).items():
        part = parts[part_index]
        is_aliased = ~np.isin(columns.start + part.aliased_indices, indices)
        aliased_indices, count = part.aliased_indices[is_aliased], columns.stop - columns.start
        parts[part_index] = replace(
            ColumnBasis.from_structure(
                part.raw_structure, np.delete(np.arange(count), aliased_indices)
            ),
            aliased_indices=aliased_indices,
            null_vectors=part.null_vectors[is_aliased],
        )
    return WorkingBasis(basis.family, tuple(parts))


def _fit_maximum_likelihood(
    model_data: ModelData,
) -> tuple[WorkingBasis, FittedModel | None, ConvergenceError | None]:
    """Return a working basis, and the maximum likelihood fit or its error if one was tried."""
    if (basis := find_wide_basis(model_data)) is not None:
        return basis, None, None
    try:
        model = MAXIMUM_LIKELIHOOD.fit(model_data)
    except ConvergenceError as error:
        return WorkingProblem.from_model_data(model_data).basis, None, error
    return model.solution.basis, model, None


def _remove_orthogonalization(basis: WorkingBasis) -> WorkingBasis:
    parts = (
        replace(
            part, replaced_indices=part.replaced_indices[:0], combinations=part.combinations[:0]
        )
        for part in basis.parts
    )
    return WorkingBasis(basis.family, tuple(parts))


def _build_solution(
    posterior: LogPosterior, problem: WorkingProblem, maximum: NewtonResult, root: Array
) -> Solution:
    """Return the Laplace approximation at ``maximum`` in the working parameters."""
    count, transform = len(problem.parameter_scales), posterior.transform
    point = transform.to_points(maximum.point)
    # The delta method, by differences along the columns of the covariance root.
    point_root = (transform.to_points(maximum.point + 1e-6 * root.T) - point)[:, :count] / 1e-6
    dispersion = np.exp(2 * point[count:].sum())
    return Solution(
        basis=posterior.basis,
        point=point[:count],
        factorization=ExplicitInverse(point_root.T @ point_root / dispersion),
        parameter_scales=problem.parameter_scales,
        iteration_count=maximum.iteration_count,
    )


def _reduce_to_sufficient_statistics(
    posterior: LogPosterior, ml_model: FittedModel
) -> LogPosterior:
    """Return an equivalent posterior with fewer rows, if the model is linear and normal.

    The rows then matter only through their count and their residual sum of squares, which is its
    minimum plus a quadratic form. One row for each coefficient reproduces that form.
    """
    likelihood, solution = posterior.likelihood, ml_model.solution
    size, row_count = len(solution.point), min(posterior.row_count, posterior.observation_count)
    # The new rows are dense, so a factor with thousands of levels is cheaper as codes.
    if not likelihood.family.is_linear_normal or size * max(size / 30, 4) > row_count:
        return posterior
    root, df = solution.factorization.lower_factor.T, posterior.observation_count - size
    design = DesignMatrix.from_array(np.vstack([root, np.zeros(size)]))
    y = np.append(root @ solution.point, np.sqrt(compute_pearson_statistic(ml_model) / df))
    block = ModelBlock(
        frame=Frame({}, range(size + 1)),
        observed=ObservedRows(y, frequency=np.append(np.ones(size), df)),
        designs=(design,),
        offsets=(None,),
    )
    likelihood = replace(likelihood, structures=(design.structure,), rows=MemoryBlocks([block]))
    return replace(posterior, joint_likelihood=JointLogLikelihood(likelihood))


def _build_improper_error(flat_priors: list[ParameterPrior], reason: str) -> RequestError:
    names = format_list(entry.name for entry in flat_priors)
    return RequestError(
        t"The posterior is improper, so it cannot be sampled: the prior of {names} is flat, and "
        t"{reason}.\nGive a proper prior such as normal(0, 2.5), or omit {Option('priors')}."
    )


def _validate_parameter_count(posterior: LogPosterior) -> None:
    """Require at least one parameter, and enough observations for those with flat priors."""
    if not (posterior.parameter_count or posterior.priors.covariance_priors):
        raise RequestError("The model has no parameters to sample. Add a term.")
    flat_priors = posterior.priors.flat_priors
    sigma_index = posterior.basis.raw_layout.parameter_count
    has_flat_sigma = any(entry.index == sigma_index for entry in flat_priors)
    if len(flat_priors) + has_flat_sigma > posterior.observation_count:
        raise _build_improper_error(flat_priors, "there are too few rows to identify them")


def _validate_tail_decay(
    posterior: LogPosterior, mode: StudentTComponent, parameter_scales: Array
) -> None:
    """Reject a flat prior along which the likelihood tends to a positive limit, however small.

    It does so as theta tends to infinity, or the probability of a structural zero to 0.
    """
    entries, later_thresholds = posterior.priors.parameter_priors, posterior.basis.shift_indices[2:]
    indices = [
        index
        for index, entry in enumerate(entries)
        if not entry.prior.is_proper and entry.index not in later_thresholds
    ]
    if not indices:
        return
    # Each direction changes the argument of one prior, or all the thresholds together.
    directions = np.linalg.inv(posterior.prior_matrix)[indices]
    directions[:, posterior.transform.increment_indices] = 0.0
    # The distance suffices to reach any asymptote, and is too small to overflow an exponential.
    whitened_lengths = np.linalg.norm(np.linalg.solve(mode.root, directions.T), axis=0)
    predictor_lengths = np.abs(directions * parameter_scales).max(1)
    directions *= np.maximum(50 / whitened_lengths, 30 / predictor_lengths)[:, None]
    is_improper = np.zeros(len(indices), bool)
    for sign in (-1, 1):
        inner, outer = (
            posterior.compute_values(mode.center + multiple * sign * directions)
            for multiple in (1, 2)
        )
        # A density that at most halves when the distance doubles is not integrable.
        is_improper |= outer - inner > -np.log(2) - 1e-3
    if is_improper.any():
        raise _build_improper_error(
            [entries[indices[k]] for k in np.flatnonzero(is_improper)],
            "the likelihood tends to a positive limit instead of zero",
        )
