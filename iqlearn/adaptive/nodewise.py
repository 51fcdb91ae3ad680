"""Debiasing directions for the LASSO, for many coefficients at once."""

import numpy as np
from scipy import linalg

from iqlearn.common import Array

# Any predictable direction gives a valid score, so they need only be close to the optimum.
_TOLERANCE = 0.02
_MOST_ITERATIONS = 200
_RELAXATION = 1.7


class Nodewise:
    """For each coordinate a, minimise ½mᵀCm + μ‖m₋ₐ‖₁ with mₐ = 1.

    C is the unit-diagonal Gram matrix of the k reference rows, and μ = 0.5·√(log p / k). ADMM suits
    this: every coordinate shares one inverse, so an iteration is one or two matrix products.

    The penalty leaves in m a part of any factor that many columns share, and with it the bias of
    each of them that the refit omits. So those factors are then projected out.
    """

    def __init__(self, reference: Array, *, centre: bool) -> None:
        k, p = reference.shape
        self._mean = reference.mean(axis=0) if centre else np.zeros(p)
        rows = reference - self._mean
        scale = np.sqrt(np.mean(rows**2, axis=0))
        varies = (np.ptp(reference, axis=0) if centre else scale) > 0
        self._inverse_scale = np.divide(1, scale, out=np.zeros(p), where=varies)
        self._rows = rows * (self._inverse_scale / np.sqrt(k))
        self._penalty = 0.5 * np.sqrt(np.log(p) / k)
        self._common = _common_factors(self._rows)
        self._step = max(1.0, np.sqrt(p / k))
        # (C + ρI)⁻¹ρ, whole or, when rows are few, as I − FᵀF.
        self._is_low_rank = 2 * k < p
        if self._is_low_rank:
            root = np.linalg.cholesky(self._rows @ self._rows.T + self._step * np.eye(k))
            self._factor = np.linalg.solve(root, self._rows)
        else:
            self._factor = np.linalg.inv(self._rows.T @ self._rows / self._step + np.eye(p))

    def scores(self, rows: Array, coordinates: Array) -> Array:
        """(rows, coordinates). A column that is constant in the reference rows scores zero."""
        directions = self.directions(coordinates)
        directions -= directions @ self._common @ self._common.T
        own = np.sum((directions @ self._rows.T) * self._rows[:, coordinates].T, axis=1)
        size = self._inverse_scale[coordinates] / np.where(own > 0, own, np.inf)
        return np.asarray(((rows - self._mean) * self._inverse_scale) @ directions.T * size)

    def directions(self, coordinates: Array) -> Array:
        """(coordinates, p). Each stops on its own, so it does not depend on which others run."""
        threshold = self._penalty / self._step
        found = np.zeros((len(coordinates), self._rows.shape[1]))
        active = np.arange(len(coordinates))
        # The iterate is the sum of a sparse direction and its scaled dual, which is clipped.
        state, dual = found.copy(), found.copy()
        for iteration in range(_MOST_ITERATIONS):
            np.clip(state, -threshold, threshold, out=dual)
            own = np.arange(len(active)), coordinates[active]
            dual[own] = state[own] - 1
            sparse = state - dual
            change = self._shrink(sparse - dual) - sparse
            done = np.maximum(change.max(axis=1), -change.min(axis=1)) <= _TOLERANCE * threshold
            done |= iteration == _MOST_ITERATIONS - 1
            change *= _RELAXATION
            state += change
            if done.any():
                found[active[done]] = sparse[done]
                active, state, dual = active[~done], state[~done], dual[~done]
            if not len(active):
                break
        return found

    def _shrink(self, values: Array) -> Array:
        if self._is_low_rank:
            return np.asarray(values - (values @ self._factor.T) @ self._factor)
        return np.asarray(values @ self._factor)


def _common_factors(rows: Array) -> Array:
    """(p, factors): the eigenvectors of C whose eigenvalues are over twice the most of pure noise.

    For k rows of p independent columns, that is Marchenko and Pastur's edge (1 + √(p/k))².
    """
    k, p = rows.shape
    above = 2 * (1 + np.sqrt(p / k)) ** 2, np.inf
    if p <= k:
        return np.asarray(linalg.eigh(rows.T @ rows, subset_by_value=above)[1])
    values, vectors = linalg.eigh(rows @ rows.T, subset_by_value=above)
    return np.asarray(rows.T @ vectors / np.sqrt(values))
