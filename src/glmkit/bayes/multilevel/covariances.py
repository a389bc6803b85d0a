"""The unconstrained coordinates of the effects' covariances, and their prior density.

A covariance is ``diag(sd) @ correlation @ diag(sd)``. Its coordinates are each log(sd), and the
inverse hyperbolic tangents of the canonical partial correlations, which are independent under an
LKJ prior (Lewandowski, Kurowicka and Joe, 2009). All blocks form one block-diagonal matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from glmkit.array_types import Array, IntArray
from glmkit.bayes.covariance_priors import CovariancePrior
from glmkit.bayes.prior_penalty import PriorPenalty
from glmkit.bayes.prior_slots import ParameterPrior
from glmkit.bayes.priors import LKJ
from glmkit.mixed.problem import MixedProblem


class CovarianceState(NamedTuple):
    """The matrices at a batch of coordinates, each of shape (batch, size, size).

    ``roots`` are in the working columns, and the others in the columns that have the priors. The
    others are None if there are no correlations. ``partials`` has the partial correlations, and
    ``slopes`` the derivative of each entry of ``cholesky`` in its own coordinate.
    """

    roots: Array
    cholesky: Array | None = None
    partials: Array | None = None
    slopes: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class CovarianceCoordinates:
    """The map from coordinates, of shape (batch, count), to the roots of the covariances.

    The matrices have a row for each effect of each factor, and a last row of the identity matrix.

    Attributes
    ----------
    factor_starts, block_slices
        The first row of each factor, and the rows of each covariance block.
    pair_rows, pair_columns, shapes
        Each partial correlation's entry, and the shape of its symmetric beta prior.
    centering, basis
        The matrices from the effects that have the priors to the raw and the working effects.
    """

    names: tuple[str, ...]
    factor_starts: tuple[int, ...]
    block_slices: tuple[slice, ...]
    pair_rows: IntArray
    pair_columns: IntArray
    shapes: Array
    centering: Array
    basis: Array
    sd_penalty: PriorPenalty

    @classmethod
    def from_problem(
        cls, problem: MixedProblem, priors: Sequence[CovariancePrior]
    ) -> CovarianceCoordinates:
        structure = problem.structure
        *starts, count = accumulate((factor.shape[0] for factor in structure.factors), initial=0)
        centering, basis = np.eye(count + 1), np.eye(count + 1)
        slices, shapes, correlation_names = [], [], []
        pairs, sd_priors = list[tuple[int, int]](), dict[int, ParameterPrior]()
        for block, prior in zip(structure.blocks, priors, strict=True):
            effects = block.effect_slice
            start = starts[block.factor_index] + effects.start
            slices.append(rows := slice(start, start + block.size))
            centering[rows, rows] = prior.centering
            whitening = problem.whitening[block.factor_index][effects, effects]
            basis[rows, rows] = np.linalg.solve(whitening, prior.centering)
            sd_priors |= dict(enumerate(prior.sd_priors, start))
            if (entry := prior.correlation_prior) is not None:
                assert isinstance(entry.prior, LKJ)
                entry_rows, entry_columns = np.tril_indices(block.size, -1)
                pairs += zip(start + entry_rows, start + entry_columns, strict=True)
                shapes += entry.prior.compute_shapes(block.size)[entry_columns].tolist()
                correlation_names += [entry.name] * len(entry_rows)
        entries = [sd_priors[index] for index in range(count)]
        pair_rows, pair_columns = np.array(pairs, np.intp).reshape(-1, 2).T
        return cls(
            names=(*(entry.name for entry in entries), *correlation_names),
            factor_starts=tuple(starts),
            block_slices=tuple(slices),
            pair_rows=pair_rows,
            pair_columns=pair_columns,
            shapes=np.array(shapes),
            centering=centering,
            basis=basis,
            sd_penalty=PriorPenalty.from_priors(entries, np.eye(len(entries) + len(pairs), count)),
        )

    @property
    def count(self) -> int:
        return len(self.names)

    @property
    def effect_count(self) -> int:
        """The number of standard deviations, which precede the correlations."""
        return len(self.basis) - 1

    def build_uncorrelated(self, scale: float) -> Array:
        """Return the coordinates at which each effect adds about ``scale`` to a predictor's sd."""
        log_sds = np.log(scale / np.linalg.norm(self.basis, axis=0)[:-1])
        return np.concatenate([log_sds, np.zeros(len(self.shapes))])

    def compute_state(self, coordinates: Array) -> CovarianceState:
        count = self.effect_count
        sds = np.empty((len(coordinates), count + 1))
        sds[:, :count], sds[:, count] = np.exp(coordinates[:, :count]), 1.0
        if not len(self.shapes):
            return CovarianceState(self.basis * sds[:, None])
        angles = np.zeros((len(coordinates), count + 1, count + 1))
        angles[:, self.pair_rows, self.pair_columns] = coordinates[:, count:]
        partials, cosines = np.tanh(angles), 1 / np.cosh(angles)
        # What the earlier columns leave of each row's length, times that of the entry's own.
        remainders = sds[..., None] * cosines.cumprod(2)
        cholesky = remainders / cosines * (partials + self._identity)
        return CovarianceState(self.basis @ cholesky, cholesky, partials, remainders * cosines)

    @cached_property
    def _identity(self) -> Array:
        return np.eye(len(self.basis))

    def pull_back(self, state: CovarianceState, root_gradients: Array, out: Array) -> None:
        """Convert derivatives in the entries of ``state.roots`` to those in the coordinates."""
        (roots, cholesky, partials, slopes), count = state, self.effect_count
        if cholesky is None or partials is None or slopes is None:
            out[:] = np.vecdot(root_gradients.mT, roots.mT)[:, :count]
            return
        gradients = self.basis.T @ root_gradients
        sums = (gradients * cholesky).cumsum(2)
        changes = gradients * slopes - partials * (sums[..., -1:] - sums)
        out[:, :count] = sums[:, :count, -1]
        out[:, count:] = changes[:, self.pair_rows, self.pair_columns]

    def add_log_prior(self, coordinates: Array, values: Array, gradients: Array | None) -> None:
        """Add the log prior density, with its Jacobian, to ``values`` and any ``gradients``."""
        self.sd_penalty.add_to_batch(coordinates, values, gradients)
        if len(self.shapes):
            angles = coordinates[:, self.effect_count :]
            values -= 2 * np.log(np.cosh(angles)).dot(self.shapes)
            if gradients is not None:
                gradients[:, self.effect_count :] -= 2 * self.shapes * np.tanh(angles)

    def to_raw_parameters(self, coordinates: Array) -> Array:
        """Return the entries of each block's root in the raw columns, column by column."""
        roots = replace(self, basis=self.centering).compute_state(coordinates).roots
        entries = (roots[:, rows, rows].mT.reshape(len(roots), -1) for rows in self.block_slices)
        return np.hstack(list(entries))
