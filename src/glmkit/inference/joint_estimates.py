"""Estimates with their joint uncertainty: a Jacobian and a covariance matrix, or draws."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from glmkit import config
from glmkit.array_types import AnyArray, Array, IntArray, Mask
from glmkit.errors import RequestError
from glmkit.inference.corrections import CovarianceCorrections
from glmkit.inference.wald import IntervalScale, JointDf, compute_wald_columns
from glmkit.jets import Value, get_partials, get_value, seed_jets
from glmkit.linalg.low_rank import Jacobian

# The numeric columns of a table of estimates, by name.
type EstimateColumns = dict[str, Array]


@dataclass(frozen=True, eq=False, kw_only=True)
class EstimateSummary:
    """The numeric columns of a table of estimates, and the rows that have no estimate.

    Attributes
    ----------
    common_df
        The degrees of freedom of every estimate, unless ``columns`` has ``df``.
    is_unidentified, is_at_limit
        Which estimates depend on an aliased parameter, and which on an infinite one.
    interval_name
        The type of the intervals, if they are not Wald intervals.
    has_df_bounds
        Whether `df` holds lower bounds.
    is_posterior
        Whether the columns summarize a posterior, which has no statistics or p-values.
    is_prior_only
        Whether the draws of that posterior are from the priors alone.
    """

    columns: EstimateColumns
    common_df: float = np.inf
    is_unidentified: Mask | None = None
    is_at_limit: Mask | None = None
    interval_name: str | None = None
    has_df_bounds: bool = False
    is_posterior: bool = False
    is_prior_only: bool = False

    @property
    def df(self) -> Array:
        """Each estimate's degrees of freedom: infinite for a z statistic."""
        if "df" in self.columns:
            return self.columns["df"]
        return np.broadcast_to(float(self.common_df), len(self.columns["estimate"]))

    @classmethod
    def from_chunks(
        cls, chunks: Sequence[EstimateSummary], concatenate: Callable[[list[AnyArray]], AnyArray]
    ) -> EstimateSummary:
        """Combine the summaries of consecutive chunks, whose arrays ``concatenate`` joins."""

        def concatenate_masks(masks: list[Mask | None]) -> Mask | None:
            present = [mask for mask in masks if mask is not None]
            return concatenate(present) if present else None

        first = chunks[0]
        return replace(
            first,
            columns={
                name: concatenate([chunk.columns[name] for chunk in chunks])
                for name in first.columns
            },
            is_unidentified=concatenate_masks([chunk.is_unidentified for chunk in chunks]),
            is_at_limit=concatenate_masks([chunk.is_at_limit for chunk in chunks]),
        )


class JointEstimates(ABC):
    """Estimates from which others can be derived, with their uncertainty."""

    # The degrees of freedom before any Satterthwaite adjustment; infinite for z and chi-squared
    # statistics. `EstimateSummary.df` has each estimate's own.
    common_df: float = np.inf

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def summarize(self, scale: IntervalScale, level: float) -> EstimateSummary:
        """Compute standard errors, tests and intervals at the confidence ``level``."""

    @abstractmethod
    def take(self, indices: IntArray) -> JointEstimates:
        """Select the estimates at ``indices``."""

    @abstractmethod
    def combine(self, function: Callable[..., Value], inputs: Sequence[IntArray]) -> JointEstimates:
        """Apply ``function`` elementwise. ``inputs[k]`` has the indices of its argument k."""

    @abstractmethod
    def combine_linearly(self, matrix: Array) -> JointEstimates:
        """Compute the linear combinations in the rows of ``matrix``."""

    @abstractmethod
    def concatenate(self, others: Sequence[Any]) -> JointEstimates:
        """Append ``others``, which have this class and derive from the same uncertainty."""

    @abstractmethod
    def compute_covariance(self) -> Array:
        """Compute the covariance matrix, with NaN for an estimate that has no standard error."""

    def compute_joint_df(self, rank: int) -> JointDf:
        """Compute the degrees of freedom of a joint test of ``rank`` independent estimates."""
        return JointDf(denominator=self.common_df)

    def to_draws(self) -> Array:
        """Return the draws, with shape (chains, draws, estimates)."""
        raise RequestError(
            "These estimates have a covariance, not draws. Use .vcov, or get draws from "
            "gk.bayes_glm or fit.bootstrap."
        )


def validate_result_size(row_count: int, column_count: int, subject: str) -> None:
    """Raise an error that starts with ``subject`` if an array of this shape is too large."""
    if row_count * column_count > config.MAX_RESULT_ELEMENTS:
        raise RequestError(
            f"{subject} would have shape ({row_count}, {column_count}), or "
            f"{row_count * column_count:,} elements; the limit is {config.MAX_RESULT_ELEMENTS:,}.\n"
            "Request fewer rows, groups or grid points at once."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class NullSpaceSensitivity:
    """How estimates change along directions in which the likelihood is constant.

    Attributes
    ----------
    changes
        Shape (directions, estimates). If ``has_alias``, the first direction is in the null space
        of the design. The others are recession directions, which lead to a maximum at infinity.
    is_saturated
        The estimates that have reached a limit, such as a probability of 0, and so have no
        standard error.
    """

    changes: Array
    has_alias: bool = False
    is_saturated: Mask | None = None

    def take(self, indices: IntArray) -> NullSpaceSensitivity:
        is_saturated = None if self.is_saturated is None else self.is_saturated[indices]
        return replace(self, changes=self.changes[:, indices], is_saturated=is_saturated)

    def drop_rounding_error(self, magnitudes: Array) -> NullSpaceSensitivity:
        """Set to zero the changes that are only rounding error in numbers of ``magnitudes``."""
        tolerance = np.full((len(self.changes), 1), 1e-6)
        tolerance[: self.has_alias] = 1e-9
        is_negligible = np.abs(self.changes) <= tolerance * magnitudes
        return replace(self, changes=np.where(is_negligible, 0.0, self.changes))

    def mask_estimates(self, value: Array, error: Array) -> tuple[Array, Array, Mask, Mask]:
        """Replace the estimates and standard errors that do not exist by NaN or infinity.

        Returns both, followed by the masks of the unidentified estimates and of those at a limit.
        """
        is_unidentified = (self.changes[: self.has_alias] != 0).any(0) & ~np.isnan(value)
        signs = np.sign(np.nan_to_num(self.changes[int(self.has_alias) :]))
        is_at_limit = signs.any(0) | (False if self.is_saturated is None else self.is_saturated)
        if len(signs):
            limit = np.where(np.ptp(signs, axis=0) == 0, np.copysign(np.inf, signs[0]), np.nan)
            value = np.where(signs.any(0), limit, value)
        value = np.where(is_unidentified, np.nan, value)
        error = np.where(is_unidentified | is_at_limit | ~np.isfinite(value), np.nan, error)
        return value, error, is_unidentified, is_at_limit & ~is_unidentified


def compute_sensitivity(
    value: Array, error: Array, displaced: Array, has_alias: bool, is_orthogonalized: bool = False
) -> NullSpaceSensitivity:
    """Compare estimates with their ``displaced`` values, one row for each null direction."""
    is_saturated = None
    if len(displaced) > has_alias:
        is_saturated = ~(error > 1e-18) | ~np.isfinite(value)
    changes = np.where(displaced == value, 0.0, displaced - value)
    if is_orthogonalized:
        # Among nearly aliased columns, cancellation in a long step perturbs every row.
        recession_changes = changes[int(has_alias) :]
        recession_changes[np.abs(recession_changes) < 3e-3 * error] = 0.0
    sensitivity = NullSpaceSensitivity(
        changes=changes, has_alias=has_alias, is_saturated=is_saturated
    )
    return sensitivity.drop_rounding_error(np.abs(value) + np.nan_to_num(error))


def summarize_wald(
    value: Array,
    error: Array,
    sensitivity: NullSpaceSensitivity | None,
    df: float | Array,
    scale: IntervalScale,
    level: float,
) -> EstimateSummary:
    """Compute Wald tests and intervals for the estimates that ``sensitivity`` does not mask."""
    is_unidentified = is_at_limit = None
    if sensitivity is not None:
        value, error, is_unidentified, is_at_limit = sensitivity.mask_estimates(value, error)
    return EstimateSummary(
        columns=compute_wald_columns(value, error, df, scale, level),
        common_df=np.nan if isinstance(df, np.ndarray) else df,
        is_unidentified=is_unidentified,
        is_at_limit=is_at_limit,
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaMethodEstimates(JointEstimates):
    """Estimates with their Jacobian in parameters whose covariance is ``matrix``.

    Attributes
    ----------
    jacobian
        Shape (estimates, parameters). For estimates that are parameters, their indices instead.
    saved_df
        Each estimate's exact degrees of freedom, where the ``corrections`` of a saved model give
        only bounds.
    """

    value: Array
    jacobian: AnyArray
    matrix: Array
    common_df: float = np.inf
    sensitivity: NullSpaceSensitivity | None = None
    corrections: CovarianceCorrections | None = None
    saved_df: Array | None = None

    def __len__(self) -> int:
        return len(self.value)

    def _build_dense_jacobian(self, rows: IntArray | slice = slice(None)) -> Array:
        """Build ``rows`` of the Jacobian as a dense matrix, which is a copy if they are indices."""
        selected = self.jacobian[rows]
        if selected.ndim == 2:
            return np.asarray(selected, float)
        jacobian = np.zeros((len(selected), len(self.matrix)))
        jacobian[np.arange(len(selected)), selected] = 1.0
        return jacobian

    def _build_jacobian(self) -> Jacobian:
        if self.jacobian.ndim == 2:
            return self.jacobian
        return build_selection_jacobian(self.jacobian, len(self.matrix))

    def compute_delta_errors(self) -> Array:
        """Compute the standard errors without the ``corrections``."""
        if self.jacobian.ndim == 1:
            return np.sqrt(self.matrix.diagonal()[self.jacobian])
        return compute_delta_errors(self.jacobian, self.matrix)

    def compute_standard_errors(self) -> Array:
        """Compute the standard errors, with NaN where the variance is unreplicated."""
        errors = self.compute_delta_errors()
        if self.corrections is None:
            return errors
        return self.corrections.mask_errors(errors, self._build_jacobian())

    def summarize(self, scale: IntervalScale, level: float) -> EstimateSummary:
        errors, df = self.compute_standard_errors(), self.saved_df
        if df is None and self.corrections is not None:
            df = self.corrections.compute_df(self._build_jacobian(), errors)
        return summarize_wald(
            self.value, errors, self.sensitivity, self.common_df if df is None else df, scale, level
        )

    def compute_joint_df(self, rank: int) -> JointDf:
        if self.corrections is None:
            return super().compute_joint_df(rank)
        return self.corrections.compute_joint_df(self._build_dense_jacobian(), rank, self.common_df)

    def compute_covariance(self) -> Array:
        validate_result_size(len(self), len(self), "The covariance of these estimates")
        if self.jacobian.ndim == 1:
            covariance = self.matrix.take(self.jacobian, 0).take(self.jacobian, 1)
        else:
            covariance = self.jacobian @ self.matrix @ self.jacobian.T
        value, error = self.value, self.compute_standard_errors()
        if self.sensitivity is not None:
            value, error = self.sensitivity.mask_estimates(value, error)[:2]
        is_undefined = np.isnan(value) | np.isnan(error)
        covariance[is_undefined], covariance[:, is_undefined] = np.nan, np.nan
        symmetric: Array = (covariance + covariance.T) / 2
        return symmetric

    def take(self, indices: IntArray) -> DeltaMethodEstimates:
        return replace(
            self,
            value=self.value[indices],
            jacobian=self.jacobian[indices],
            sensitivity=self.sensitivity and self.sensitivity.take(indices),
            saved_df=None if self.saved_df is None else self.saved_df[indices],
        )

    def _replace_estimates(
        self, value: Array, jacobian: Array, sensitivity: NullSpaceSensitivity | None
    ) -> DeltaMethodEstimates:
        return replace(self, value=value, jacobian=jacobian, sensitivity=sensitivity, saved_df=None)

    def combine(
        self, function: Callable[..., Value], inputs: Sequence[IntArray]
    ) -> DeltaMethodEstimates:
        estimate_count, parameter_count = len(inputs[0]), len(self.matrix)
        validate_result_size(estimate_count, parameter_count, "The Jacobian of these estimates")
        jet = function(*seed_jets([self.value[indices] for indices in inputs], 1))
        value = np.broadcast_to(get_value(jet), estimate_count).astype(float)
        jacobian, magnitudes = np.zeros((estimate_count, parameter_count)), np.abs(value)
        for k, derivative in get_partials(jet).items():
            input_jacobian = self._build_dense_jacobian(inputs[k])
            input_jacobian *= np.reshape(derivative, (-1, 1))
            jacobian += input_jacobian
            magnitudes = magnitudes + np.abs(derivative * self.value[inputs[k]])
        if (sensitivity := self.sensitivity) is None:
            return self._replace_estimates(value, jacobian, None)
        displaced = function(*((self.value + sensitivity.changes)[:, rows] for rows in inputs))
        is_saturated = None
        if sensitivity.is_saturated is not None:
            # A saturated input has no standard error, so neither has a function of it.
            masks = np.array([sensitivity.is_saturated[indices] for indices in inputs])
            is_saturated = masks.any(0)
            # A difference of zero between saturated inputs, such as a slope, is uninformative.
            value = np.where(masks.all(0) & (np.abs(value) < 1e-15), np.nan, value)
        sensitivity = replace(sensitivity, changes=displaced - value, is_saturated=is_saturated)
        return self._replace_estimates(value, jacobian, sensitivity.drop_rounding_error(magnitudes))

    def combine_linearly(self, matrix: Array) -> DeltaMethodEstimates:
        validate_result_size(len(matrix), len(self.matrix), "The Jacobian of these estimates")
        value = _multiply_finite(matrix, self.value[:, None])[:, 0]
        jacobian = _multiply_finite(matrix, self._build_dense_jacobian())
        if (sensitivity := self.sensitivity) is None:
            return self._replace_estimates(value, jacobian, None)
        is_saturated = sensitivity.is_saturated
        sensitivity = replace(
            sensitivity,
            changes=_multiply_finite(matrix, sensitivity.changes.T).T,
            is_saturated=None if is_saturated is None else (matrix != 0) @ is_saturated,
        )
        magnitudes = _multiply_finite(np.abs(matrix), np.abs(self.value)[:, None])[:, 0]
        return self._replace_estimates(value, jacobian, sensitivity.drop_rounding_error(magnitudes))

    def concatenate(self, others: Sequence[DeltaMethodEstimates]) -> DeltaMethodEstimates:
        chunks, sensitivity = [self, *others], self.sensitivity
        if sensitivity is not None:
            entries = [chunk.sensitivity for chunk in chunks if chunk.sensitivity is not None]
            masks = [entry.is_saturated for entry in entries if entry.is_saturated is not None]
            sensitivity = replace(
                sensitivity,
                changes=np.hstack([entry.changes for entry in entries]),
                is_saturated=np.concatenate(masks) if masks else None,
            )
        value = np.concatenate([chunk.value for chunk in chunks])
        jacobian = np.vstack([chunk._build_dense_jacobian() for chunk in chunks])
        return self._replace_estimates(value, jacobian, sensitivity)


def build_selection_jacobian(indices: IntArray, parameter_count: int) -> Jacobian:
    """Build the Jacobian of the parameters at ``indices``. A large one is sparse."""
    shape, rows = (len(indices), parameter_count), np.arange(len(indices))
    if len(indices) * parameter_count > 100_000:
        from scipy.sparse import csr_array

        return csr_array((np.ones(len(indices)), (rows, indices)), shape)
    jacobian = np.zeros(shape)
    jacobian[rows, indices] = 1.0
    return jacobian


def to_standard_errors(variances: Array, magnitudes: Array) -> Array:
    """Take the square roots of ``variances``, which are sums of terms of these ``magnitudes``.

    A variance that rounding makes slightly negative gives 0. One that is truly negative, as under
    two-way clustering, gives NaN.
    """
    return np.sqrt(np.where(variances < -1e-9 * magnitudes, np.nan, np.maximum(variances, 0.0)))


def compute_delta_errors(jacobian: Array, covariance: Array) -> Array:
    """Compute the square roots of the diagonal of ``jacobian @ covariance @ jacobian.T``."""
    compact: Jacobian = jacobian
    if jacobian.size > 200_000 and np.count_nonzero(jacobian) < jacobian.size / 40:
        from scipy.sparse import csr_array

        # Among thousands of levels, each estimate depends on only a few coefficients.
        rows, columns = np.divmod(np.flatnonzero(jacobian != 0), jacobian.shape[1])
        compact = csr_array((jacobian[rows, columns], (rows, columns)), jacobian.shape)
    variances = np.einsum("ij,ij->i", compact @ covariance, jacobian)
    return to_standard_errors(variances, (compact * compact) @ np.abs(covariance.diagonal()))


def _multiply_finite(weights: Array, values: Array) -> Array:
    """Compute ``weights @ values``, in which a non-finite value with zero weight is ignored."""
    is_invalid = ~np.isfinite(values)
    if not is_invalid.any():
        return weights @ values
    product = weights @ np.where(is_invalid, 0.0, values)
    return np.where((weights != 0) @ is_invalid, np.nan, product)


class DrawSummarizer(Protocol):
    """The members of `Draws` that interpret values at its points."""

    def summarize(self, samples: Array, scale: IntervalScale, level: float) -> EstimateSummary: ...

    def to_chains(self, samples: Array) -> Array: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class DrawEstimates(JointEstimates):
    """Estimates as their ``samples`` at the points of ``source``: shape (points, estimates)."""

    samples: Array
    source: DrawSummarizer

    def __len__(self) -> int:
        return int(self.samples.shape[1])

    def summarize(self, scale: IntervalScale, level: float) -> EstimateSummary:
        return self.source.summarize(self.samples, scale, level)

    def take(self, indices: IntArray) -> DrawEstimates:
        return replace(self, samples=self.samples[:, indices])

    def combine(self, function: Callable[..., Value], inputs: Sequence[IntArray]) -> DrawEstimates:
        validate_result_size(len(self.samples), len(inputs[0]), "The draws of these estimates")
        return replace(self, samples=function(*(self.samples[:, indices] for indices in inputs)))

    def combine_linearly(self, matrix: Array) -> DrawEstimates:
        validate_result_size(len(self.samples), len(matrix), "The draws of these estimates")
        return replace(self, samples=_multiply_finite(matrix, self.samples.T).T)

    def concatenate(self, others: Sequence[DrawEstimates]) -> DrawEstimates:
        return replace(self, samples=np.hstack([chunk.samples for chunk in (self, *others)]))

    def to_draws(self) -> Array:
        return self.source.to_chains(self.samples)

    def compute_covariance(self) -> Array:
        validate_result_size(len(self), len(self), "The covariance of these estimates")
        return np.atleast_2d(np.cov(self.to_draws().reshape(-1, len(self)), rowvar=False))
