"""The interface of an estimation method, through which every fit and refit goes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from glmkit.array_types import Array
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.maximization import MaximizationResult
from glmkit.fitting.refinement import compute_raw_parameters
from glmkit.fitting.solution import Solution
from glmkit.fitting.statistics import compute_dispersion, compute_pearson_statistic
from glmkit.linalg.factorization import Factorization
from glmkit.model.likelihood import LogLikelihood
from glmkit.model.model_data import ModelData
from glmkit.optimize.newton import NewtonOptions, NewtonResult, maximize_objective
from glmkit.optimize.objective import Objective
from glmkit.optimize.penalty import Penalty, add_penalties

# The decrement to which a penalized refit converges.
REFIT_DECREMENT = 1e-14
# A run that starts near its maximum and keeps leaving the domain is better restarted elsewhere.
MAX_WARM_INFEASIBLE_STEPS = 2


@dataclass(frozen=True)
class Estimator(ABC):
    """A method that maximizes the log-likelihood plus some penalties.

    A subclass is a frozen dataclass whose fields are its options, so equal estimators are the same
    method. It implements `fit`, and `build_penalties` if its models can be refitted.

    Attributes
    ----------
    name
        The identifier in ``method=`` and in saved files.
    description
        The summary's name for the method, or None if the summary does not state it.
    function_name
        The public function that fits by this method.
    is_penalized
        Whether the estimates maximize something other than the likelihood.
    is_bayesian
        Whether the model has a posterior, of which its estimates are only a center.
    reduces_bias
        Whether the penalty removes the first-order bias of maximum likelihood.
    requires_full_rank
        Whether dependent columns leave a refit unidentified. Under a ridge they do not.
    """

    name: ClassVar[str]
    description: ClassVar[str | None] = None
    function_name: ClassVar[str] = "glm"
    is_penalized: ClassVar[bool] = True
    is_bayesian: ClassVar[bool] = False
    reduces_bias: ClassVar[bool] = False
    requires_full_rank: ClassVar[bool] = True

    @property
    def arguments(self) -> Mapping[str, str | int]:
        """The keyword arguments of ``function_name`` that select this estimator."""
        return {}

    @abstractmethod
    def fit(self, model_data: ModelData) -> FittedModel:
        """Estimate a model. Raise `ConvergenceError` if no maximum is found."""

    def build_penalties(self, likelihood: LogLikelihood) -> Sequence[Penalty]:
        """Return the terms that are added to ``likelihood``, in its working parameters."""
        raise NotImplementedError(f"A model with estimator {self.name!r} cannot be refitted.")

    def build_objective(self, likelihood: LogLikelihood) -> Objective:
        """Return the function that this estimator maximizes."""
        return add_penalties(likelihood, *self.build_penalties(likelihood))

    def maximize_locally(
        self,
        objective: Objective,
        initial_point: Array,
        parameter_scales: Array,
        decrement_tolerance: float,
        *,
        initial_factorization: Factorization | None = None,
        dispersion: float = 1.0,
    ) -> NewtonResult:
        """Maximize this estimator's ``objective``, or a restriction of it, without any recovery.

        The run stops once its decrement is below ``decrement_tolerance``. The other parameters are
        those of `maximize_objective`.
        """
        options = NewtonOptions(
            early_stop_decrement=decrement_tolerance, max_infeasible_steps=MAX_WARM_INFEASIBLE_STEPS
        )
        return maximize_objective(
            objective,
            initial_point,
            parameter_scales,
            options,
            initial_factorization=initial_factorization,
            dispersion=dispersion,
        )

    def refit(
        self, model: FittedModel, likelihood: LogLikelihood, initial_point: Array | None = None
    ) -> MaximizationResult:
        """Estimate ``model`` again from the ``likelihood`` of other rows or weights.

        ``likelihood`` is in the model's working basis, and ``initial_point`` defaults to its
        estimates. A failure is reported in the result's status.
        """
        point = model.solution.point if initial_point is None else initial_point
        newton_result = self.maximize_locally(
            self.build_objective(likelihood),
            point,
            model.solution.parameter_scales,
            REFIT_DECREMENT,
        )
        return MaximizationResult.from_newton_result(newton_result)


def build_fitted_model(
    model_data: ModelData,
    solution: Solution,
    estimator: Estimator,
    likelihood: LogLikelihood | None = None,
) -> FittedModel:
    """Return the model with this ``solution``, and compute its raw parameters and dispersion.

    ``likelihood`` is that of ``model_data`` in the solution's basis, if it has been built.
    """
    # A single-level estimator would silently set the random effects to zero.
    assert model_data.specification.random_structure is None
    if estimator.is_penalized:
        parameters = solution.basis.expand_parameters(solution.point)
    else:
        row_count = model_data.row_counts.used_count
        parameters = compute_raw_parameters(solution, model_data.rows, row_count)
    model = FittedModel(
        specification=model_data.specification,
        row_counts=model_data.row_counts,
        rows=model_data.rows,
        solution=solution,
        estimator=estimator,
        parameters=parameters,
        dispersion=1.0,
    )
    model.cache.likelihood = likelihood
    if not model.family.has_pearson_dispersion:
        return model
    result = replace(model, dispersion=compute_dispersion(model))
    result.cache.likelihood = model.likelihood
    result.cache.pearson_statistic = compute_pearson_statistic(model)
    return result
