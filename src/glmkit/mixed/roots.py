"""The working parameters of the effects' covariances: the entries of symmetric square roots.

A covariance is ``root @ root``, so every real vector is feasible and a singular covariance is an
ordinary stationary point. Unlike a Cholesky factor, the symmetric root needs no pivoting when a
leading variance vanishes, and does not depend on the order of the effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import lapack

from glmkit.array_types import Array
from glmkit.model.random_structure import RandomStructure


def _decompose_root(root: Array) -> tuple[Array, Array]:
    # For a small matrix, NumPy's wrapper takes several times as long as LAPACK.
    values, vectors, _ = lapack.dsyev(root)
    return values, vectors


@dataclass(frozen=True, eq=False, kw_only=True)
class RootParameterization:
    """The linear map from the parameters to each factor's block-diagonal root.

    Attributes
    ----------
    units
        For each factor, the derivatives of its root, of shape (parameters, effects, effects).
    block_slices
        The parameters of each covariance block: its upper triangle, row by row.
    """

    structure: RandomStructure
    units: tuple[Array, ...]
    block_slices: tuple[slice, ...]

    @classmethod
    def from_structure(cls, structure: RandomStructure) -> RootParameterization:
        count = sum([block.size * (block.size + 1) // 2 for block in structure.blocks])
        units = [np.zeros((count, f.shape[0], f.shape[0])) for f in structure.factors]
        block_slices, index = [], 0
        for block in structure.blocks:
            start, unit, effects = index, units[block.factor_index], block.effect_slice
            for row, column in combinations_with_replacement(range(effects.start, effects.stop), 2):
                unit[index, row, column] = unit[index, column, row] = 1.0
                index += 1
            block_slices.append(slice(start, index))
        return cls(structure=structure, units=tuple(units), block_slices=tuple(block_slices))

    @property
    def size(self) -> int:
        return len(self.units[0])

    def build_roots(self, parameters: Array) -> list[Array]:
        """Build each factor's root."""
        return [parameters.dot(u.reshape(len(u), -1)).reshape(u.shape[1:]) for u in self.units]

    def reduce_gradients(self, gradients: Sequence[Array]) -> Array:
        """Map derivatives in all entries of each factor's root to those in the parameters."""
        pairs = zip(self.units, gradients, strict=True)
        terms = [unit.reshape(len(unit), -1).dot(gradient.ravel()) for unit, gradient in pairs]
        total: Array = sum(terms[1:], terms[0])
        return total

    @property
    def identity(self) -> Array:
        """The parameters at which every root is the identity matrix."""
        return self.reduce_gradients([np.eye(len(unit[0])) for unit in self.units])

    def differentiate_covariances(self, roots: Sequence[Array]) -> list[Array]:
        """Return the derivatives of each factor's covariance, in the shape of ``units``."""
        products = [unit @ root for unit, root in zip(self.units, roots, strict=True)]
        return [product + product.swapaxes(1, 2) for product in products]

    def compute_curvature(self, roots: Sequence[Array], gradients: Sequence[Array]) -> Array:
        """Compute the part of a Hessian that is due to the squaring of the roots.

        ``gradients`` are the derivatives in all entries of each root. They are twice the derivative
        in the covariance times the root, which this solves for by least squares.
        """
        curvature = np.zeros((self.size, self.size))
        for unit, root, gradient in zip(self.units, roots, gradients, strict=True):
            values, vectors = _decompose_root(root)
            products = vectors.T.dot(gradient).dot(vectors) * values
            squares = values * values + 1e-30
            solution = vectors.dot((products + products.T) / (squares[:, None] + squares))
            left = (solution.dot(vectors.T) @ unit).reshape(len(unit), -1)
            curvature += left.dot(unit.reshape(len(unit), -1).T)
        return curvature

    def decompose_blocks(self, parameters: Array) -> list[tuple[Array, Array]]:
        """Return the eigenvalues of each block's root, and its eigenvectors as columns."""
        roots = self.build_roots(parameters)
        return [
            _decompose_root(roots[block.factor_index][block.effect_slice, block.effect_slice])
            for block in self.structure.blocks
        ]

    def embed_block(self, block_index: int, root: Array) -> Array:
        """Return the parameters at which one block has ``root``, and all others are zero."""
        parameters = np.zeros(self.size)
        upper = [value for row, values in enumerate(root.tolist()) for value in values[row:]]
        parameters[self.block_slices[block_index]] = upper
        return parameters

    def from_roots(self, roots: Sequence[Array]) -> Array:
        """Return the parameters at which each block's covariance is ``root @ root.T``."""
        parameters = np.zeros(self.size)
        for index, root in enumerate(roots):
            vectors, values, _ = np.linalg.svd(root, full_matrices=False)
            parameters += self.embed_block(index, (vectors * values) @ vectors.T)
        return parameters

    def reflect_eigenvalues(self, parameters: Array) -> Array:
        """Return roots whose eigenvalues are the absolute ones.

        The map to covariances is singular where two eigenvalues of opposite sign cancel.
        """
        result = parameters
        for index, (values, vectors) in enumerate(self.decompose_blocks(parameters)):
            if values[0] < 0:
                change = (vectors * (np.abs(values) - values)) @ vectors.T
                result = result + self.embed_block(index, change)
        return result
