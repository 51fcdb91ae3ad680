"""Summaries of weighted values."""

import numpy as np

from iqlearn.common import Array


def row_dot(left: Array, right: Array) -> Array:
    """The dot product of each pair of rows. On short rows this beats ``einsum`` and ``sum``."""
    return np.asarray((left[:, None] @ right[..., None])[:, 0, 0])


def weighted_sd(values: Array, weights: Array, total: Array) -> Array:
    """Row-wise standard deviation, with weights as counts that sum to ``total``; divisor n − 1."""
    squares = np.einsum("bn,bn,bn->b", weights, values, values)
    centred_squares = np.maximum(squares - row_dot(weights, values) ** 2 / total, 0)
    return np.asarray(np.sqrt(centred_squares / np.maximum(total - 1, 1)))


def weighted_quantile(values: Array, weights: Array, levels: Array | float) -> Array:
    """The least value at which the weighted distribution function reaches each level."""
    order = np.flatnonzero(weights)[np.argsort(values[weights != 0])]
    reached = np.cumsum(weights[order]) / weights.sum()
    return np.asarray(values[order][np.minimum(reached.searchsorted(levels), len(order) - 1)])


def effective_size(weights: Array) -> float:
    """Kish's (Σw)² / Σw²: the number of equal weights that these are worth."""
    return float(weights.sum() ** 2 / np.sum(weights**2)) if weights.any() else 0.0


def nearest(values: Array, targets: Array) -> Array:
    """The position of the value nearest to each target."""
    order = np.argsort(values, kind="stable")
    return np.asarray(order[((values[order][1:] + values[order][:-1]) / 2).searchsorted(targets)])
