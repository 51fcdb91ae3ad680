"""Distribution functions of an outcome that is a modelled mean plus independent noise."""

from collections.abc import Callable

import numpy as np

from iqlearn.common import Array

_BINS = 4_096


class TabulatedCdf:
    """The weighted empirical distribution of (B, n) values, tabulated so that lookup is O(1)."""

    def __init__(self, values: Array, weights: Array) -> None:
        stack = len(weights)
        lowest, highest = values.min(axis=1), values.max(axis=1)
        self._density = _BINS / np.maximum(highest - lowest, 1e-300 * _BINS)
        self._lowest = lowest
        bins = np.minimum((values - lowest[:, None]) * self._density[:, None], _BINS - 1).astype(
            int
        )
        cells = (bins + _BINS * np.arange(stack)[:, None]).ravel()
        mass = np.bincount(cells, weights.ravel(), stack * _BINS).reshape(stack, _BINS)
        mass = mass / np.maximum(mass.sum(axis=1, keepdims=True), 1e-300)
        # A point within a bin counts half of it, which keeps the two tails alike.
        middle = np.cumsum(mass, axis=1) - mass / 2
        self._table = np.column_stack([np.zeros(stack), middle, np.ones(stack)]).ravel()

    def __call__(self, points: Array) -> Array:
        """For (B, ...) points, which it overwrites."""
        shape = (-1,) + (1,) * (points.ndim - 1)
        points -= self._lowest.reshape(shape)
        with np.errstate(over="ignore"):
            points *= self._density.reshape(shape)
        np.clip(points, -1, _BINS, out=points)
        points += 1 + (_BINS + 2) * np.arange(len(points)).reshape(shape)
        return self._table.take(points.astype(np.intp))


def solve_increasing(
    function: Callable[[Array], Array], level: float, low: Array, high: Array
) -> Array:
    """Where each of B increasing functions reaches ``level``, by the Illinois rule.

    SciPy's solvers take one function at a time in the versions that are supported.
    """
    width = high - low
    below, above = function(low) - level, function(high) - level
    for _ in range(30):
        if (below <= 0).all() and (above >= 0).all():
            break
        width = 2 * width
        low, high = np.where(below > 0, low - width, low), np.where(above < 0, high + width, high)
        below, above = function(low) - level, function(high) - level
    root, side, done = low, np.zeros(len(low)), np.zeros(len(low), dtype=bool)
    for _ in range(40):
        guess = low - below * (high - low) / np.maximum(above - below, 1e-300)
        root = np.where(done, root, guess)
        error = function(root) - level
        done |= (np.abs(error) < 2e-5) | (high - low < 1e-6 * width)
        if done.all():
            break
        is_low = error < 0
        shrink = np.where(np.sign(error) == side, 0.5, 1)
        below, above = (
            np.where(is_low, error, below * shrink),
            np.where(is_low, above * shrink, error),
        )
        low, high, side = np.where(is_low, root, low), np.where(is_low, high, root), np.sign(error)
    return np.asarray(root)
