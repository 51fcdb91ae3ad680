"""Weighted least squares for a stack of weight vectors."""

import functools

import numpy as np

from iqlearn.common import Array

# A column is redundant when less than this share of its length lies outside the earlier ones.
_COLLINEAR = 1e-10
# Gram matrices are near the identity, so both of these are free of units.
_JITTER = 1e-13
_SINGULAR = 1e7
_CHUNK_CELLS = 2**18


class LeastSquares:
    """A design, orthonormalised once so that any reweighting is well conditioned.

    Attributes
    ----------
    basis : (n, r) array
        Columns that span the design and are orthonormal under ``weights``; zero in unused rows.
    to_coef : (p, r) array
        Maps coordinates in the basis to coefficients: ``basis = design @ to_coef``.
    to_basis : (r, p) array
        The reverse.
    aliased : dict
        For each column that is a combination of earlier ones, those. Its coefficient is zero.
    """

    def __init__(self, design: Array, used: Array, weights: Array | None = None) -> None:
        """Zeroes the unused rows of ``design`` in place, which spares a copy."""
        design[~used] = 0
        self.weights: Array | float = 1.0 if weights is None else weights
        triangle = _triangle(design if weights is None else design * np.sqrt(weights)[:, None])
        self.aliased = _aliased(triangle)
        self.kept = ~np.isin(np.arange(design.shape[1]), list(self.aliased))
        rotation, square = np.linalg.qr(triangle[:, self.kept])
        self.to_basis: Array = rotation.T @ triangle
        self.to_coef = np.zeros(self.to_basis.T.shape)
        self.to_coef[self.kept] = np.linalg.inv(square)
        self.basis: Array = (self.to_coef.T @ design.T).T

    @property
    def rank(self) -> int:
        return int(self.basis.shape[1])

    @functools.cached_property
    def leverage(self) -> Array:
        return np.asarray(np.einsum("ij,ij->i", self.basis, self.basis) * self.weights)

    def can_predict(self, design: Array) -> Array:
        """Which rows lie in the span of those fitted, so that the aliased columns do not matter."""
        aliased = ~self.kept
        implied = design @ self.to_coef @ self.to_basis[:, aliased]
        size = np.abs(self.to_basis[:, aliased]).max(axis=0, initial=0) / np.sqrt(len(self.basis))
        error = np.abs(design[:, aliased] - implied)
        return np.asarray(np.all(error <= 1e-6 * (size + np.abs(implied)), axis=1))

    def fitted(self, coef: Array) -> Array:
        """(B, n) fitted values, zero outside the rows in use."""
        return np.asarray((coef @ self.to_basis.T) @ self.basis.T)

    def solve(self, weights: Array, response: Array) -> tuple[Array, Array]:
        """Coefficients (B, p) for weights (B, n), and which of the B fits are singular.

        The coefficients of a singular fit are finite but mean nothing.
        """
        coef, singular = self.solve_sums(weights, ((weights * response) @ self.basis)[:, None])
        return coef[:, 0], singular

    def solve_sums(self, weights: Array, sums: Array) -> tuple[Array, Array]:
        """The same for G responses a fit, given their weighted sums over the basis: (B, G, p)."""
        stack, responses, size = sums.shape
        # A generic extra right-hand side blows up exactly when the matrix is singular, which
        # tests the rank for the price of one more back-substitution.
        sides = np.empty((stack, size, responses + 1))
        sides[..., :-1] = sums.transpose(0, 2, 1)
        sides[..., -1] = np.cos(np.arange(1, size + 1))
        gram = self._gram(weights)
        gram += _JITTER * np.eye(size)
        solution = np.linalg.solve(gram, sides)
        singular = np.abs(solution[..., -1]) @ np.ones(size) > _SINGULAR
        coef = solution[..., :-1].transpose(0, 2, 1).reshape(-1, size) @ self.to_coef.T
        return coef.reshape(stack, responses, -1), singular

    def _gram(self, weights: Array) -> Array:
        rows, size = self.basis.shape
        if len(weights) == 1 and (weights == 1).all():
            return np.asarray(self.basis.T @ self.basis)[None]
        if len(weights) < size:
            return np.stack([(self.basis.T * row) @ self.basis for row in weights])
        step = max(1, _CHUNK_CELLS // size**2)
        if rows <= step:
            packed = weights @ self._all_products
        else:
            chunks = (slice(start, start + step) for start in range(0, rows, step))
            packed = functools.reduce(np.add, (weights[:, c] @ self._products(c) for c in chunks))
        return np.take(packed, _pairs(size)[2], axis=1)

    def _products(self, rows: slice) -> Array:
        left, right, _ = _pairs(self.basis.shape[1])
        columns = self.basis[rows].T
        return np.asarray(columns[left] * columns[right]).T

    @functools.cached_property
    def _all_products(self) -> Array:
        return self._products(slice(None))


@functools.cache
def _pairs(size: int) -> tuple[Array, Array, Array]:
    """The distinct pairs of columns, and which pair each cell of a Gram matrix is."""
    left, right = np.triu_indices(size)
    position = np.empty((size, size), dtype=int)
    position[left, right] = position[right, left] = np.arange(len(left))
    return left, right, position


def _triangle(design: Array) -> Array:
    """R of the QR decomposition, from blocks of rows that fit in the processor's cache."""
    step = max(2048, 8 * design.shape[1])
    blocks = [np.linalg.qr(design[at : at + step], mode="r") for at in range(0, len(design), step)]
    return np.asarray(np.linalg.qr(np.vstack(blocks), mode="r"))


def _aliased(triangle: Array) -> dict[int, list[int]]:
    scale = np.abs(triangle).max(axis=0)
    triangle = triangle / np.where(scale > 0, scale, 1)
    lengths = np.linalg.norm(triangle, axis=0)
    triangle = np.pad(triangle, ((0, len(scale) - len(triangle)), (0, 0)))
    columns, found = np.arange(len(scale)), {}
    # Past one redundant column the diagonal says nothing, so they are removed one at a time.
    while len(
        redundant := np.flatnonzero(np.abs(np.diag(triangle)) <= _COLLINEAR * lengths[columns])
    ):
        first = redundant[0]
        multiples = np.linalg.solve(triangle[:first, :first], triangle[:first, first])
        involved = np.abs(multiples) * lengths[columns[:first]] > 1e-6 * lengths[columns[first]]
        found[int(columns[first])] = columns[:first][involved].tolist()
        columns = np.delete(columns, first)
        triangle = _triangle(np.delete(triangle, first, axis=1))
    return found


def weighted_sd(values: Array, weights: Array, total: Array) -> Array:
    """Row-wise standard deviation, with weights as counts that sum to ``total``; divisor n − 1."""
    spread = (
        np.einsum("bn,bn,bn->b", weights, values, values) - row_dot(weights, values) ** 2 / total
    )
    return np.asarray(np.sqrt(np.maximum(spread, 0) / np.maximum(total - 1, 1)))


def row_dot(left: Array, right: Array) -> Array:
    """The dot product of each pair of rows. On short rows this beats ``einsum`` and ``sum``."""
    return np.asarray((left[:, None] @ right[..., None])[:, 0, 0])


def weighted_quantile(values: Array, weights: Array, levels: Array | float) -> Array:
    """The least value at which the weighted distribution function reaches each level."""
    order = np.flatnonzero(weights)[np.argsort(values[weights != 0])]
    reached = np.cumsum(weights[order]) / weights.sum()
    return np.asarray(values[order][np.minimum(reached.searchsorted(levels), len(order) - 1)])
