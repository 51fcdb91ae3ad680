"""Weighted least squares for a stack of weight vectors."""

import numpy as np

from iqlearn.common import Array

# A column is redundant when less than this share of its length lies outside the earlier ones.
_COLLINEAR = 1e-10
# Gram matrices are near the identity, so both of these are free of units.
_JITTER = 1e-13
_SINGULAR = 1e7
_CHUNK_CELLS = 2**20


class CollinearError(ValueError):
    """Column ``column`` is a linear combination of the earlier columns ``partners``."""

    def __init__(self, column: int, partners: list[int]) -> None:
        super().__init__(column, partners)
        self.column = column
        self.partners = partners


class LeastSquares:
    """A design, orthonormalised once so that any reweighting is well conditioned.

    Attributes
    ----------
    basis : (n, p) array
        Orthonormal columns that span the design; zero outside the rows in use.
    to_coef : (p, p) array
        Maps coordinates in the basis to coefficients: ``basis = design @ to_coef``.
    """

    def __init__(self, design: Array, used: Array) -> None:
        """Zeroes the unused rows of ``design`` in place, which spares a copy."""
        design[~used] = 0
        self._to_basis = _triangle(design)
        scale = np.abs(self._to_basis).max(axis=0)
        scale[scale == 0] = 1
        _check_rank(self._to_basis / scale)
        self.to_coef: Array = np.linalg.inv(self._to_basis)
        self.basis: Array = (self.to_coef.T @ design.T).T

    @property
    def leverage(self) -> Array:
        return np.asarray(np.einsum("ij,ij->i", self.basis, self.basis))

    def fitted(self, coef: Array) -> Array:
        """(B, n) fitted values, zero outside the rows in use."""
        return np.asarray((coef @ self._to_basis.T) @ self.basis.T)

    def solve(self, weights: Array, response: Array) -> tuple[Array, Array]:
        """Coefficients (B, p) for weights (B, n), and which of the B fits are singular.

        The coefficients of a singular fit are finite but mean nothing.
        """
        size = self.basis.shape[1]
        # A generic second right-hand side blows up exactly when the matrix is singular, which
        # tests the rank for the price of one more back-substitution.
        sides = np.empty((len(weights), size, 2))
        sides[..., 0] = (weights * response) @ self.basis
        sides[..., 1] = np.cos(np.arange(1, size + 1))
        solution = np.linalg.solve(self._gram(weights) + _JITTER * np.eye(size), sides)
        singular = np.abs(solution[..., 1]).max(axis=1) > _SINGULAR
        return solution[..., 0] @ self.to_coef.T, singular

    def _gram(self, weights: Array) -> Array:
        rows, size = self.basis.shape
        if len(weights) == 1 and (weights == 1).all():
            return np.asarray(self.basis.T @ self.basis)[None]
        if len(weights) < size:
            return np.stack([(self.basis.T * row) @ self.basis for row in weights])
        left, right = np.triu_indices(size)
        packed = np.zeros((len(weights), len(left)))
        step = max(1, _CHUNK_CELLS // len(left))
        for start in range(0, rows, step):
            columns = self.basis[start : start + step].T
            packed += weights[:, start : start + step] @ (columns[left] * columns[right]).T
        position = np.empty((size, size), dtype=int)
        position[left, right] = position[right, left] = np.arange(len(left))
        return packed[:, position]


def _triangle(design: Array) -> Array:
    """R of the QR decomposition, from blocks of rows that fit in the processor's cache."""
    step = max(2048, 8 * design.shape[1])
    blocks = [np.linalg.qr(design[at : at + step], mode="r") for at in range(0, len(design), step)]
    return np.asarray(np.linalg.qr(np.vstack(blocks), mode="r"))


def _check_rank(triangle: Array) -> None:
    lengths = np.linalg.norm(triangle, axis=0)
    redundant = np.flatnonzero(np.abs(np.diag(triangle)) <= _COLLINEAR * lengths)
    if len(redundant):
        column = int(redundant[0])
        multiples = np.linalg.solve(triangle[:column, :column], triangle[:column, column])
        involved = np.abs(multiples) * lengths[:column] > 1e-6 * lengths[column]
        raise CollinearError(column, np.flatnonzero(involved).tolist())


def weighted_sd(values: Array, weights: Array) -> Array:
    """Row-wise standard deviation, with weights as counts and divisor (total − 1)."""
    total = weights.sum(axis=1)
    weighted = weights * values
    squares = np.einsum("bn,bn->b", weighted, values)
    spread = squares - weighted.sum(axis=1) ** 2 / np.maximum(total, 1)
    return np.asarray(np.sqrt(np.maximum(spread, 0) / np.maximum(total - 1, 1)))
