"""E|μ + σe|: the expected gain from choosing the better second treatment."""

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.numerics.least_squares import row_dot

# Up to this many points, plain sums are quicker than sorting the residuals.
_FEW_POINTS = 30


def normal_mean_abs(mean: Array, scale: Array) -> Array:
    """E|mean + scale·Z| for a standard normal Z."""
    ratio = ratio_to_scale(mean, scale)
    density = np.exp(-0.5 * np.minimum(np.abs(ratio), 40) ** 2) / np.sqrt(2 * np.pi)
    return np.asarray(mean * special.erf(ratio / np.sqrt(2)) + 2 * scale * density)


def empirical_mean_abs(mean: Array, scale: Array, resid: Array, weights: Array) -> Array:
    """The weighted average of |mean + scale·e| over the residuals e.

    ``mean`` and ``scale`` are (B, k); ``resid`` and ``weights`` are (B, n).
    """
    mass = weights @ np.ones((weights.shape[1], 1))
    total_distance = _by_summing if mean.shape[1] <= _FEW_POINTS else _by_sorting
    return np.asarray(
        total_distance(mean, scale, resid, weights) / np.where(mass > 0, mass, np.nan)
    )


def _by_summing(mean: Array, scale: Array, resid: Array, weights: Array) -> Array:
    totals = np.empty_like(mean)
    distance = np.empty_like(resid)
    for column, shift in enumerate(np.where(scale > 0, ratio_to_scale(mean, scale), 0).T):
        np.abs(np.add(resid, shift[:, None], out=distance), out=distance)
        totals[:, column] = row_dot(weights, distance)
    return np.where(
        scale > 0, scale * totals, np.abs(mean) * (weights @ np.ones((resid.shape[1], 1)))
    )


def _by_sorting(mean: Array, scale: Array, resid: Array, weights: Array) -> Array:
    """Σ w·|e − t| is piecewise linear in t, with a knot at each residual: one search a point."""
    order = np.argsort(resid, axis=1)
    knots = np.take_along_axis(resid, order, axis=1)
    weights = np.take_along_axis(weights, order, axis=1)
    mass, below = np.cumsum(weights, axis=1), np.cumsum(weights * knots, axis=1)
    heights = knots * (2 * mass - mass[:, -1:]) + below[:, -1:] - 2 * below
    # Beyond the last residual the sum is linear, which also covers a scale of zero.
    points = np.clip(-ratio_to_scale(mean, scale), knots[:, :1], knots[:, -1:])
    totals = np.empty_like(points)
    # Searching in order keeps a long row of knots in the processor's cache.
    for row, columns in enumerate(np.argsort(points, axis=1)):
        totals[row, columns] = np.interp(points[row, columns], knots[row], heights[row])
    return np.asarray(scale * totals + mass[:, -1:] * np.abs(mean + scale * points))


def ratio_to_scale(mean: Array, scale: Array) -> Array:
    """mean / scale, infinite where there is no spread."""
    return np.asarray(np.divide(mean, scale, out=np.copysign(np.inf, mean), where=scale > 0))
