"""The two forms of uncertainty about a model's parameters: a covariance matrix, and draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from enum import StrEnum
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from glmkit.array_types import AnyArray, Array, IntArray
from glmkit.data.columns import Frame
from glmkit.execution.blocks import Blocks
from glmkit.execution.threads import map_in_order
from glmkit.fitting.estimability import (
    compute_null_direction,
    describe_aliasing,
    describe_divergence,
    find_infinite_parameters,
)
from glmkit.fitting.fitted_model import FittedModel
from glmkit.fitting.statistics import is_exact_fit
from glmkit.inference.corrections import CovarianceCorrections
from glmkit.inference.estimands import Estimand, Reweighting, RowBlock, RowEstimand
from glmkit.inference.grouping import Grouping
from glmkit.inference.joint_estimates import (
    DeltaMethodEstimates,
    DrawEstimates,
    EstimateSummary,
    JointEstimates,
    NullSpaceSensitivity,
    compute_sensitivity,
    summarize_wald,
    validate_result_size,
)
from glmkit.inference.row_estimates import (
    RowErrorCalculator,
    RowEstimates,
    apply_corrections,
    build_dense_jacobian,
    concatenate_in_row_order,
)
from glmkit.inference.wald import IntervalScale
from glmkit.linalg.factorization import Factorization
from glmkit.model.basis import WorkingBasis
from glmkit.model.block import ModelBlock

if TYPE_CHECKING:
    from glmkit.inference.survey_design import SurveyDesign

# Maps fitted rows to a number that is equal within a cluster or sampling unit, and differs between.
type UnitKeys = Callable[[Frame], AnyArray]

# The elements of an array of points by row estimates that is summarized at a time.
_DRAW_CHUNK_ELEMENTS = 500_000


class CovarianceType(StrEnum):
    """The estimator of a covariance. Except for surveys, the value is the ``vcov=`` argument."""

    MODEL = "model"
    HC0 = "HC0"
    HC1 = "HC1"
    HC2 = "HC2"
    HC3 = "HC3"
    CR2 = "CR2"
    KENWARD_ROGER = "kenward_roger"
    SURVEY_LINEARIZED = "linearized"
    SURVEY_REPLICATES = "replicates"


@dataclass(frozen=True, kw_only=True)
class TotalVariance:
    """The design-based covariance of totals over the fitted rows.

    Attributes
    ----------
    compute
        Takes a function that returns a block's values, with shape (totals, rows), and the number
        of totals. Returns their covariance matrix.
    df
        The design's degrees of freedom.
    is_uncentered
        Whether the squares of ``df + 1`` cluster totals are summed without subtracting their mean,
        so that no Wald statistic can exceed ``df``.
    """

    compute: Callable[[Callable[[ModelBlock], Array], int], Array]
    df: float
    is_uncentered: bool = False


@dataclass(frozen=True, kw_only=True)
class NonEstimabilityReasons:
    """The clauses that explain a missing estimate or standard error. None where none applies."""

    unidentified: str | None = None
    infinite_estimates: str | None = None
    no_standard_errors: str | None = None
    unreplicated: str | None = None
    negative_variance: str | None = None


class Uncertainty(ABC):
    """The estimate of the raw parameters, ``point``, with its uncertainty.

    A bootstrap has the covariance type and the survey attributes of its `base_covariance`.

    Attributes
    ----------
    is_model_based
        False if likelihood-ratio tests and profiles are invalid, as under robust standard errors.
    df
        The degrees of freedom before any Satterthwaite adjustment; infinite for z statistics.
    survey_design
        The strata and sampling units. None for replicate weights and for a fit without its rows.
    design_description, subpopulation
        The text that a summary prints about a survey.
    warning_messages
        The warnings that every result repeats.
    group_effects
        The effects of a multilevel posterior's groups in each draw, with shape (effects, points).
        None if they were not sampled with the parameters.
    """

    point: Array
    reasons: NonEstimabilityReasons
    is_model_based: bool = True
    df: float = np.inf
    covariance_type: CovarianceType = CovarianceType.MODEL
    cluster_columns: tuple[str, ...] = ()
    survey_design: SurveyDesign | None = None
    design_description: str | None = None
    subpopulation: str | None = None
    warning_messages: tuple[str, ...] = ()
    group_effects: Array | None = None

    @property
    def base_covariance(self) -> Covariance | None:
        """The covariance itself, or the one that a bootstrap replaces. None for a posterior."""
        return None

    @property
    def unit_columns(self) -> list[tuple[str, ...]]:
        """The columns that define each kind of cluster or sampling unit."""
        if self.cluster_columns:
            return [(name,) for name in self.cluster_columns]
        units = self.survey_design and self.survey_design.units
        return [units.column_names] if units else []

    def build_unit_keys(self, frames: Blocks[Frame]) -> list[UnitKeys]:
        """Build a function that labels the rows of ``frames``, for each of `unit_columns`."""
        return [Grouping.from_frames(names, frames).encode_rows for names in self.unit_columns]

    def build_total_variance(self, model: FittedModel) -> TotalVariance | None:
        """Build the variance estimator of totals. None without clusters or a survey design."""
        return None

    @abstractmethod
    def describe_source(self) -> str:
        """Return a sentence on the source of the standard errors."""

    def describe(self, has_wald_intervals: bool = True) -> str:
        """Return `describe_source`, followed by the reference distribution of any Wald tests."""
        return self.describe_source()

    @abstractmethod
    def select_parameters(self, indices: IntArray) -> JointEstimates:
        """Select parameters as they were fitted, that is, with the aliased columns excluded."""

    @abstractmethod
    def propagate(self, estimand: Estimand) -> JointEstimates:
        """Evaluate ``estimand`` with its joint uncertainty."""

    def propagate_rows(self, estimand: RowEstimand[Any], row_count: int) -> JointEstimates:
        """Wrap an estimand of ``row_count`` rows, whose joint uncertainty is computed lazily."""
        estimate_count = estimand.set_count * row_count * estimand.output_count
        return RowEstimates(
            uncertainty=self._optimize_for_count(estimate_count),
            estimand=estimand,
            estimate_count=estimate_count,
        )

    def _optimize_for_count(self, estimate_count: int) -> Uncertainty:
        """Return an equivalent uncertainty that is faster for ``estimate_count`` estimates."""
        return self

    @abstractmethod
    def summarize_rows[Block: RowBlock](
        self, estimand: RowEstimand[Block], scale: IntervalScale, level: float
    ) -> EstimateSummary:
        """Summarize ``estimand`` with at most one block's Jacobian or draws in memory."""

    @abstractmethod
    def materialize_rows[Block: RowBlock](
        self, estimand: RowEstimand[Block], estimate_count: int
    ) -> JointEstimates:
        """Compute the Jacobian or the draws of all the estimates of ``estimand``."""

    @property
    @abstractmethod
    def elements_per_estimate(self) -> int:
        """The size of one estimate's row of the Jacobian, or of its draws."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CovarianceMatrix:
    """The covariance matrix of the parameters in both bases. Each is computed on first use.

    In the working basis it is ``source``; or if that is the factorization of the information, its
    inverse times ``dispersion``.
    """

    basis: WorkingBasis
    source: Array | Factorization
    dispersion: float = 1.0

    @cached_property
    def working(self) -> Array:
        if not isinstance(self.source, Factorization):
            return self.source
        inverse = self.source.compute_inverse()
        return inverse if self.dispersion == 1 else inverse * self.dispersion

    @cached_property
    def raw(self) -> Array:
        return self.basis.expand_covariance(self.working)


@dataclass(frozen=True, eq=False, kw_only=True)
class Covariance(Uncertainty):
    """Uncertainty as a covariance matrix, which the delta method propagates.

    Attributes
    ----------
    source
        The estimator in words, such as "robust (HC3)". It is only printed.
    null_directions
        Steps of the raw parameters, as rows, that leave the likelihood constant. See
        `NullSpaceSensitivity`.
    infinite_parameters
        The limit of each raw parameter that has no finite estimate; NaN if its sign is unknown.
    corrections
        In the working basis.
    parameter_df
        The raw parameters' exact degrees of freedom, if ``corrections`` give only bounds.
    """

    point: Array
    matrices: CovarianceMatrix
    df: float
    source: str
    null_directions: Array
    infinite_parameters: dict[int, float]
    reasons: NonEstimabilityReasons
    corrections: CovarianceCorrections | None = None
    covariance_type: CovarianceType = CovarianceType.MODEL
    cluster_columns: tuple[str, ...] = ()
    survey_design: SurveyDesign | None = None
    design_description: str | None = None
    subpopulation: str | None = None
    parameter_df: Array | None = None

    @property
    def is_model_based(self) -> bool:  # type: ignore[override]
        return self.covariance_type in (CovarianceType.MODEL, CovarianceType.KENWARD_ROGER)

    @property
    def base_covariance(self) -> Covariance:
        return self

    @property
    def basis(self) -> WorkingBasis:
        return self.matrices.basis

    @property
    def matrix(self) -> Array:
        """The covariance of the working parameters."""
        return self.matrices.working

    @property
    def raw_matrix(self) -> Array:
        """The covariance of the raw parameters."""
        return self.matrices.raw

    @cached_property
    def raw_corrections(self) -> CovarianceCorrections | None:
        return self.corrections and self.corrections.map_parameters(self.basis.expand_parameters)

    @property
    def elements_per_estimate(self) -> int:
        return len(self.point)

    @property
    def has_alias(self) -> bool:
        """Whether the first of ``null_directions`` is in the null space of the design."""
        return bool(len(self.basis.aliased_indices))

    @property
    def has_cluster_parameters(self) -> bool:
        """Whether at least half of the clusters have parameters of their own, such as dummies."""
        unreplicated = None if self.corrections is None else self.corrections.unreplicated
        if not self.cluster_columns or unreplicated is None:
            return False
        return unreplicated.unit_count >= max(3, (self.df + 1) / 2)

    def with_matrix(self, matrix: Array) -> Self:
        """Return a copy whose covariance in the working basis is ``matrix``."""
        return replace(self, matrices=CovarianceMatrix(basis=self.basis, source=matrix))

    def describe_source(self) -> str:
        return f"Standard errors: {self.source}."

    def describe(self, has_wald_intervals: bool = True) -> str:
        distribution = "z" if np.isinf(self.df) else f"t on {self.df:,.10g} degrees of freedom"
        if self.corrections is not None and (method := self.corrections.df_method):
            qualifier = "lower bounds of the " * self.corrections.is_bound
            distribution = f"t on {qualifier}{method} degrees of freedom"
        subject = "Tests and intervals" if has_wald_intervals else "Wald tests"
        return f"{self.describe_source()} {subject} use {distribution}."

    def select_parameters(self, indices: IntArray) -> DeltaMethodEstimates:
        sensitivity = None
        if len(self.null_directions):
            changes = np.zeros((3, len(self.point)))
            changes[0, self.basis.aliased_indices] = 1.0
            for index, limit in self.infinite_parameters.items():
                changes[1:, index] = (1.0, -1.0) if np.isnan(limit) else np.sign(limit)
            sensitivity = NullSpaceSensitivity(changes=changes[:, indices], has_alias=True)
        jacobian: AnyArray
        if self.basis.is_orthogonalized:
            jacobian = self.basis.reduce_jacobian(np.eye(len(self.point))[indices])
            matrix, corrections = self.matrix, self.corrections
        else:
            jacobian, matrix, corrections = indices, self.raw_matrix, self.raw_corrections
        return DeltaMethodEstimates(
            value=self.point[indices],
            jacobian=jacobian,
            matrix=matrix,
            common_df=self.df,
            sensitivity=sensitivity,
            corrections=corrections,
            saved_df=None if self.parameter_df is None else self.parameter_df[indices],
        )

    def propagate(self, estimand: Estimand) -> DeltaMethodEstimates:
        validate_result_size(estimand.size, len(self.point), "The Jacobian of these estimates")
        value, jacobian = estimand.linearize(self.point)
        if not len(self.null_directions):
            return self.linearize(value, jacobian)
        displaced = estimand.evaluate(self.point + self.null_directions)
        recessions = slice(int(self.has_alias), None)
        if len(self.null_directions[recessions]) > 1:
            # Rows that flip between opposite limits could cancel, unless their weights differ.
            steps = np.vstack([0 * self.point, self.null_directions[recessions]])
            weighted = estimand.evaluate(self.point + steps, _compute_unequal_weights)
            changes = np.where(weighted[1:] == weighted[0], 0.0, weighted[1:] - weighted[0])
            displaced[recessions] = value + changes
        return self._add_sensitivity(self.linearize(value, jacobian), displaced)

    def linearize(self, value: Array, jacobian: Array) -> DeltaMethodEstimates:
        """Build estimates from their Jacobian in the raw parameters, with no estimability test."""
        return DeltaMethodEstimates(
            value=value,
            jacobian=self.basis.reduce_jacobian(jacobian),
            matrix=self.matrix,
            common_df=self.df,
            corrections=self.corrections,
        )

    def _add_sensitivity(
        self, estimates: DeltaMethodEstimates, displaced: Array
    ) -> DeltaMethodEstimates:
        value, error = estimates.value, estimates.compute_delta_errors()
        sensitivity = compute_sensitivity(
            value, error, displaced, self.has_alias, self.basis.is_orthogonalized
        )
        return replace(estimates, sensitivity=sensitivity)

    def _optimize_for_count(self, estimate_count: int) -> Covariance:
        if self.corrections is None:
            return self
        return replace(self, corrections=self.corrections.optimize_for_count(estimate_count))

    def build_row_errors(self) -> RowErrorCalculator:
        """Build the calculator of standard errors for row estimands."""
        matrix = self.matrix if self.basis.is_orthogonalized else self.raw_matrix
        return RowErrorCalculator(basis=self.basis, matrix=matrix)

    def summarize_rows[Block: RowBlock](
        self, estimand: RowEstimand[Block], scale: IntervalScale, level: float
    ) -> EstimateSummary:
        # The closure may be sent to workers, so it must not capture `self`.
        point, directions, common_df = self.point, self.null_directions, self.df
        has_alias, is_orthogonalized = self.has_alias, self.basis.is_orthogonalized
        corrections, compute_errors = self.raw_corrections, self.build_row_errors()

        def summarize_block(block: Block) -> EstimateSummary:
            value, jacobians = estimand.linearize(block, point)
            value, sensitivity, df = value.ravel(), None, None
            error = np.concatenate([compute_errors(jacobian, len(block)) for jacobian in jacobians])
            if len(directions):
                displaced = estimand.evaluate(block, point + directions)
                displaced = displaced.reshape(len(directions), -1)
                sensitivity = compute_sensitivity(
                    value, error, displaced, has_alias, is_orthogonalized
                )
            if corrections is not None:
                error, df = apply_corrections(corrections, jacobians, error, len(point))
            return summarize_wald(
                value, error, sensitivity, common_df if df is None else df, scale, level
            )

        summary = _concatenate_summaries(estimand, estimand.blocks.map(summarize_block))
        return replace(summary, has_df_bounds=corrections is not None and corrections.is_bound)

    def materialize_rows[Block: RowBlock](
        self, estimand: RowEstimand[Block], estimate_count: int
    ) -> DeltaMethodEstimates:
        point, directions = self.point, self.null_directions
        validate_result_size(estimate_count, len(point), "The Jacobian of these estimates")

        def stack_block(block: Block) -> Array:
            """Stack the values, the displaced values and the transposed Jacobian."""
            value, jacobians = estimand.linearize(block, point)
            dense = [build_dense_jacobian(blocks, len(block), len(point)) for blocks in jacobians]
            displaced = [estimand.evaluate(block, point + directions)] if len(directions) else []
            arrays = (value[None], *displaced, np.moveaxis(np.array(dense), -1, 0))
            return np.vstack([array.reshape(len(array), value.size) for array in arrays])

        stack = concatenate_in_row_order(estimand, list(estimand.blocks.map(stack_block)))
        value, displaced, transposed_jacobian = np.split(stack, [1, 1 + len(directions)])
        estimates = self.linearize(value[0], transposed_jacobian.T)
        return self._add_sensitivity(estimates, displaced) if len(directions) else estimates


def get_covariance_fields(covariance: Covariance, **changes: Any) -> dict[str, Any]:
    """Return the fields of `Covariance` with ``changes``, as keywords for a subclass."""
    return {field.name: getattr(covariance, field.name) for field in fields(Covariance)} | changes


def compute_model_covariance(model: FittedModel) -> Covariance:
    """Build the inverse information, times the dispersion if that is estimated."""
    solution, has_dispersion = model.solution, model.family.has_pearson_dispersion

    directions = solution.basis.expand_parameters(solution.recession_directions)
    if (null_direction := compute_null_direction(model)) is not None:
        directions = np.vstack([null_direction, directions])
    return Covariance(
        point=model.parameters,
        matrices=CovarianceMatrix(
            basis=solution.basis, source=solution.factorization, dispersion=model.dispersion
        ),
        df=model.df_residual if has_dispersion else np.inf,
        source="model-based",
        null_directions=directions,
        infinite_parameters=find_infinite_parameters(model),
        reasons=NonEstimabilityReasons(
            unidentified=describe_aliasing(model),
            infinite_estimates=describe_divergence(model),
            no_standard_errors=_explain_missing_errors(model),
        ),
    )


def _explain_missing_errors(model: FittedModel) -> str | None:
    if model.solution.is_on_boundary:
        return (
            f"the maximum is on the boundary of the parameter space under the "
            f"{model.family.link.name} link, where Wald standard errors are invalid"
        )
    if model.family.has_pearson_dispersion and model.df_residual <= 0:
        return "no residual degrees of freedom are left to estimate the dispersion"
    if is_exact_fit(model):
        return "the model fits every row exactly, so the residual variance is zero"
    return None


class Draws(Uncertainty):
    """Uncertainty as many ``points``, each a vector of raw parameters.

    Attributes
    ----------
    reweighting
        Each point's weights for the fitted rows, if the rows are resampled.
    dispersion
        The dispersion at each point, if it is sampled with the parameters.
    """

    points: Array
    reweighting: Reweighting | None = None
    dispersion: Array | None = None

    @abstractmethod
    def summarize(self, samples: Array, scale: IntervalScale, level: float) -> EstimateSummary:
        """Summarize estimates from their ``samples``, with shape (points, estimates)."""

    @abstractmethod
    def to_chains(self, samples: Array) -> Array:
        """Return the draws among ``samples``, with shape (chains, draws, estimates)."""

    @property
    def elements_per_estimate(self) -> int:
        return len(self.points)

    def append_point_indices(self) -> Draws:
        """Return a copy whose points end in their own index, which selects their group effects."""
        points = np.column_stack([self.points, np.arange(len(self.points))])
        return cast(Draws, replace(cast(Any, self), points=points))

    def select_parameters(self, indices: IntArray) -> DrawEstimates:
        return DrawEstimates(samples=self.points[:, indices], source=self)

    def propagate(self, estimand: Estimand) -> DrawEstimates:
        validate_result_size(len(self.points), estimand.size, "The draws of these estimates")
        return DrawEstimates(samples=estimand.evaluate(self.points, self.reweighting), source=self)

    def summarize_rows[Block: RowBlock](
        self, estimand: RowEstimand[Block], scale: IntervalScale, level: float
    ) -> EstimateSummary:
        points = self.points
        row_elements = len(points) * estimand.set_count * estimand.output_count
        step = max(1, _DRAW_CHUNK_ELEMENTS // row_elements)

        def summarize_block(block: Block) -> list[EstimateSummary]:
            def summarize_range(start: int) -> EstimateSummary:
                values = estimand.evaluate(block.take(slice(start, start + step)), points)
                return self.summarize(values.reshape(len(points), -1), scale, level)

            return list(map_in_order(summarize_range, range(0, len(block), step)))

        summaries = chain.from_iterable(estimand.blocks.map(summarize_block))
        return _concatenate_summaries(estimand, summaries)

    def materialize_rows[Block: RowBlock](
        self, estimand: RowEstimand[Block], estimate_count: int
    ) -> DrawEstimates:
        points = self.points
        validate_result_size(len(points), estimate_count, "The draws of these estimates")
        chunks = estimand.blocks.map(
            lambda block: estimand.evaluate(block, points).reshape(len(points), -1)
        )
        return DrawEstimates(samples=concatenate_in_row_order(estimand, list(chunks)), source=self)


def _compute_unequal_weights(frame: Frame, points: slice) -> Array:
    """Compute a `Reweighting` whose weights differ between rows, and are equal for all points."""
    return 1 + np.sin(np.square(frame.to_index_array(), dtype=float)) / 2


def _concatenate_summaries(
    estimand: RowEstimand[Any], summaries: Iterable[EstimateSummary]
) -> EstimateSummary:
    return EstimateSummary.from_chunks(list(summaries), partial(concatenate_in_row_order, estimand))
