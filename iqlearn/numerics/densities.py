"""E|μ + σe|: the expected gain from choosing the better second treatment."""

import numpy as np
from scipy import special

from iqlearn.common import Array


def normal_mean_abs(mean: Array, scale: Array) -> Array:
    """E|mean + scale·Z| for a standard normal Z."""
    ratio = _ratio(mean, scale)
    density = np.exp(-0.5 * np.minimum(np.abs(ratio), 40) ** 2) / np.sqrt(2 * np.pi)
    return np.asarray(mean * special.erf(ratio / np.sqrt(2)) + 2 * scale * density)


def empirical_mean_abs(mean: Array, scale: Array, resid: Array, weights: Array) -> Array:
    """The weighted average of |mean + scale·e| over the residuals e.

    ``mean`` and ``scale`` are (B, k); ``resid`` and ``weights`` are (B, n). The average of
    |e − t| is piecewise linear in t, with a knot at each residual, so each point costs one search.
    """
    mass = weights.sum(axis=1, keepdims=True)
    order = np.argsort(resid, axis=1)
    knots = np.take_along_axis(resid, order, axis=1)
    shares = np.take_along_axis(weights, order, axis=1) / np.where(mass > 0, mass, np.nan)
    below = np.cumsum(shares * knots, axis=1)
    heights = knots * (2 * np.cumsum(shares, axis=1) - 1) + below[:, -1:] - 2 * below
    inside = np.clip(-_ratio(mean, scale), knots[:, :1], knots[:, -1:])
    average = np.empty_like(inside)
    # Searching in order keeps a long row of knots in the processor's cache.
    for row, points in enumerate(np.argsort(inside, axis=1)):
        average[row, points] = np.interp(inside[row, points], knots[row], heights[row])
    return np.asarray(scale * average + np.abs(mean + scale * inside))


def _ratio(mean: Array, scale: Array) -> Array:
    """mean / scale, infinite where there is no spread."""
    return np.asarray(np.divide(mean, scale, out=np.copysign(np.inf, mean), where=scale > 0))
