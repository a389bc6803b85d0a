"""The log prior density of many points, with the priors of one class evaluated together."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from glmkit.array_types import Array
from glmkit.bayes.prior_slots import ParameterPrior
from glmkit.bayes.priors import Prior
from glmkit.jets import Value, get_value, seed_jets
from glmkit.model.parameter_layout import apply_weights
from glmkit.optimize.objective import ObjectiveEvaluation
from glmkit.optimize.penalty import Penalty

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

# Most priors depend on one parameter. Above this many, a sparse product is faster.
_MAX_DENSE_PRIORS = 150


@dataclass(frozen=True, eq=False, kw_only=True)
class _PriorGroup:
    """Priors of one class, which are evaluated together.

    ``matrix`` maps a point to their arguments. Each hyperparameter has a value for each prior.
    """

    prior_class: type[Prior]
    is_log_scale: bool
    matrix: Array | csc_array
    hyperparameters: tuple[Array, ...]

    @cached_property
    def _transposed(self) -> Array | csr_array:
        # As a right operand, a sparse matrix would be transposed in every product.
        return self.matrix.T

    def compute_terms(self, points: Array, order: int, is_smooth: bool = False) -> Value:
        """Return each log density, with derivatives in its argument up to ``order``."""
        (x,) = seed_jets([self._transposed.dot(points.T).T], order)
        kernel = self.prior_class.compute_smooth_kernel if is_smooth else self.prior_class.kernel
        if self.is_log_scale:
            return kernel(np.exp(x), *self.hyperparameters) + x
        return kernel(x, *self.hyperparameters)

    def compute_gradients(self, terms: Value) -> Array:
        """Return the gradient of the sum of ``terms`` with respect to the points."""
        derivatives = apply_weights(terms.first[0], None, self.matrix.shape[1])
        gradients: Array = self.matrix.dot(derivatives.T).T
        return gradients


@dataclass(frozen=True, eq=False)
class PriorPenalty(Penalty):
    """The log prior density of a point, up to a constant.

    `add_to` uses each prior's smooth kernel, for Newton's method. The batch methods are exact.
    """

    groups: tuple[_PriorGroup, ...]

    @classmethod
    def from_priors(cls, priors: Sequence[ParameterPrior], matrix: Array) -> PriorPenalty:
        """Build the penalty, given the ``matrix`` that maps a point to the priors' arguments."""
        indices_by_type: dict[tuple[type[Prior], bool], list[int]] = {}
        for index, entry in enumerate(priors):
            indices_by_type.setdefault((type(entry.prior), entry.is_log_scale), []).append(index)
        columns: Array | csc_array = matrix
        if len(matrix) > _MAX_DENSE_PRIORS and np.count_nonzero(matrix) < matrix.size / 20:
            from scipy import sparse

            columns = sparse.csc_array(matrix)
        groups = (
            _PriorGroup(
                prior_class=prior_class,
                is_log_scale=is_log_scale,
                matrix=columns[:, indices],
                hyperparameters=tuple(
                    np.array([astuple(priors[k].prior) for k in indices]).T.copy()
                ),
            )
            for (prior_class, is_log_scale), indices in indices_by_type.items()
        )
        return cls(tuple(groups))

    def add_to(
        self, evaluation: ObjectiveEvaluation, point: Array, order: int
    ) -> ObjectiveEvaluation:
        for group in self.groups:
            terms, matrix = group.compute_terms(point, order, is_smooth=True), group.matrix
            negative_hessian = None
            if order == 2:
                product = (matrix * -terms.second.get((0, 0), 0.0)) @ matrix.T
                negative_hessian = product if isinstance(product, np.ndarray) else product.toarray()
            gradient = group.compute_gradients(terms)
            evaluation = evaluation.add(terms.value.sum(), gradient, negative_hessian)
        return evaluation

    def add_to_batch(self, points: Array, values: Array, gradients: Array | None = None) -> None:
        """Add the log density at each row of ``points`` to ``values``, and any ``gradients``."""
        for group in self.groups:
            terms = group.compute_terms(points, gradients is not None)
            values += np.add.reduce(get_value(terms), -1)
            if gradients is not None:
                gradients += group.compute_gradients(terms)
