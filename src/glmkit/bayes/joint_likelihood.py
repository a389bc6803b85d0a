"""The log-likelihood of many points in one pass, with a Pearson dispersion as a parameter."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from glmkit.array_types import Array
from glmkit.families.records import BatchKernel, ObservedRows
from glmkit.jets import Value, seed_jets
from glmkit.model.block import ModelBlock
from glmkit.model.likelihood import LogLikelihood, RowTerms, sum_row_terms
from glmkit.model.parameter_layout import ParameterLayout, apply_weights
from glmkit.optimize.objective import ObjectiveEvaluation


@dataclass(frozen=True, eq=False)
class JointLogLikelihood:
    """A log-likelihood as a function of a point, in which a Pearson dispersion is a parameter.

    With ``is_compiled``, it uses the family's `compiled_batch_kernel`.
    """

    likelihood: LogLikelihood
    is_compiled: bool = False

    @cached_property
    def layout(self) -> ParameterLayout:
        layout, family = self.likelihood.parameter_layout, self.likelihood.family
        return layout.append_scalar("log(sigma)") if family.has_pearson_dispersion else layout

    def __call__(self, point: Array, order: int) -> ObjectiveEvaluation:
        compute_terms = partial(self._compute_row_terms, order)
        result = sum_row_terms(self.likelihood.rows, self.layout, point, compute_terms)
        assert result is not None
        value, gradient, sums = result
        if order == 1 or not np.isfinite(value):
            return ObjectiveEvaluation(float(value), gradient)
        hessian = self.layout.assemble_dense(self.likelihood.structures, sums)
        return ObjectiveEvaluation(float(value), gradient, -hessian)

    def compute_values(self, points: Array) -> Array:
        """Return the log-likelihood at each row of ``points``, or -inf outside the domain."""
        layout = self.layout

        def sum_block(block: ModelBlock) -> Array:
            totals = np.empty(len(points))
            kernel = self._get_kernel(block.observed)
            batch_size = max(1, kernel.max_element_count // len(block))
            for start in range(0, len(points), batch_size):
                batch = slice(start, start + batch_size)
                parameters = layout.compute_row_parameters(
                    block.designs, block.offsets, points[batch]
                )
                totals[batch] = self.sum_values(block, parameters)
            return totals

        return self.likelihood.rows.sum(sum_block)

    def _get_kernel(self, observed: ObservedRows) -> BatchKernel:
        family = self.likelihood.family.bind_rows(observed)
        return family.compiled_batch_kernel if self.is_compiled else family.batch_kernel

    def sum_values(self, block: ModelBlock, parameters: list[Value]) -> Array:
        """Return a block's log-likelihood at a batch of row ``parameters``, which it overwrites."""
        family, observed = self.likelihood.family, block.observed
        indicators = self._compute_log_indicator(parameters)
        if family.has_pearson_dispersion:
            terms = self._compute_log_densities(observed, parameters)
            totals = np.dot(terms, apply_weights(1.0, observed.frequency, len(block)))
        else:
            totals = self._get_kernel(observed).sum_rows(
                observed.y, parameters, observed.kernel_weight
            )
        return np.asarray(totals + indicators)

    def compute_scores(
        self, block: ModelBlock, parameters: list[Value], needs_values: bool
    ) -> tuple[Array, dict[int, Array]]:
        """Return `sum_values`, or zeros without ``needs_values``, and the weighted row scores."""
        family, observed = self.likelihood.family, block.observed
        shape = parameters[0].shape
        if needs_values or family.has_pearson_dispersion:
            totals, jet, weight = self._compute_row_terms(1, block, parameters)
            scores: Mapping[int, Value] = jet.first
        else:
            totals, weight = np.zeros(shape[0]), observed.kernel_weight
            scores = self._get_kernel(observed).compute_scores(observed.y, parameters)
        weighted = {index: apply_weights(x, weight, shape[1]) for index, x in scores.items()}
        return totals, {
            k: x if x.shape == shape else x * np.ones(shape) for k, x in weighted.items()
        }

    def compute_derivatives(self, points: Array, needs_values: bool) -> tuple[Array, Array]:
        """Return the totals of `compute_scores`, and the gradients in the shape of ``points``."""
        layout = self.layout

        def sum_block(block: ModelBlock) -> tuple[Array, Array]:
            parameters = layout.compute_row_parameters(block.designs, block.offsets, points)
            values, scores = self.compute_scores(block, parameters, needs_values)
            return values, layout.compute_gradient(block.designs, scores, None)

        return self.likelihood.rows.sum(sum_block)

    def _compute_row_terms(
        self, order: int, block: ModelBlock, parameters: list[Value]
    ) -> RowTerms:
        family, observed = self.likelihood.family, block.observed
        if family.has_pearson_dispersion:
            jet = self._compute_log_densities(observed, seed_jets(parameters, order))
            weight = observed.frequency
        else:
            jet = family.bind_rows(observed).compute_derivatives(observed.y, parameters, order)
            weight = observed.kernel_weight
        total = apply_weights(jet.value, weight, len(block)).sum(-1)
        return RowTerms(total + self._compute_log_indicator(parameters), jet, weight)

    def _compute_log_densities(self, observed: ObservedRows, parameters: list[Value]) -> Value:
        """Return each row's log density, for ``parameters`` that end in log(sigma)."""
        dispersion = np.exp(2 * parameters[-1])
        return self.likelihood.family.log_density(observed, parameters[:-1], dispersion)

    def _compute_log_indicator(self, parameters: list[Value]) -> Value:
        """Return 0 for each point that is in the family's domain, and -inf for the others."""
        domain = self.likelihood.family.domain
        return np.where(domain.contains(parameters), 0.0, -np.inf) if domain.is_bounded else 0.0
