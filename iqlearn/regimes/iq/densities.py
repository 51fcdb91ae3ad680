"""The expected gain from choosing the best second treatment: E|μ + σe| when there are two."""

import functools

import numpy as np
from scipy import sparse, special

from iqlearn.common import Array
from iqlearn.core.distributions import normal_pdf
from iqlearn.core.least_squares import row_dot

# Up to this many points, plain sums are quicker than sorting the residuals.
_FEW_POINTS = 30
_CHUNK_CELLS = 2**16
_HALVINGS = 10


def normal_mean_abs(mean: Array, scale: Array) -> Array:
    """E|mean + scale·Z| for a standard normal Z."""
    ratio = ratio_to_scale(mean, scale)
    return np.asarray(mean * special.erf(ratio / np.sqrt(2)) + 2 * scale * normal_pdf(ratio))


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


def mean_of_largest(mean: Array, scale: Array, resid: Array, weights: Array) -> Array:
    """The weighted average of maxⱼ(meanⱼ + scaleⱼ·eⱼ) over the residual vectors e.

    ``mean`` and ``scale`` are (J, B, k), ``resid`` is (J, B, n) and ``weights`` is (B, n).
    """
    totals = np.empty(mean.shape[1:])
    step = max(1, _CHUNK_CELLS // weights.size)
    for start in range(0, mean.shape[2], step):
        some = slice(start, start + step)
        options = (
            m[:, some, None] + s[:, some, None] * e[:, None]
            for m, s, e in zip(mean, scale, resid, strict=True)
        )
        totals[:, some] = (functools.reduce(np.maximum, options) @ weights[..., None])[..., 0]
    mass = weights.sum(axis=1, keepdims=True)
    return np.asarray(totals / np.where(mass > 0, mass, np.nan))


def normal_like(resid: Array, weights: Array) -> Array:
    """(J, B, 512) fixed points of a standard normal with the correlations of ``resid``."""
    from scipy.stats import qmc

    half = special.ndtri(qmc.Sobol(len(resid), scramble=False).random(256) + 0.5 / 256)
    points = np.linalg.solve(np.linalg.cholesky(half.T @ half / 256), np.vstack([half, -half]).T)
    products = np.einsum("ibn,jbn,bn->bij", resid, resid, weights)
    sizes = np.sqrt(np.einsum("bjj->bj", products))
    sizes[sizes == 0] = 1
    values, vectors = np.linalg.eigh(products / sizes[:, None] / sizes[..., None])
    roots = (vectors * np.sqrt(np.maximum(values, 0))[:, None]) @ vectors.transpose(0, 2, 1)
    return np.asarray((roots @ points).transpose(1, 0, 2))


def compressor(resid: Array) -> "sparse.csr_array[np.float64] | None":
    """Groups many residual vectors (J, n) into about a thousand compact cells; few need none.

    Each cell is halved at the mean of its widest coordinate, so row order plays no part.
    """
    size = resid.shape[1]
    if size <= 2 * 2**_HALVINGS:
        return None
    cell = np.zeros(size, dtype=int)
    for _ in range(_HALVINGS):
        members = np.maximum(np.bincount(cell), 1)
        centred = np.array([each - (np.bincount(cell, each) / members)[cell] for each in resid])
        widest = np.argmax([np.bincount(cell, each**2) for each in centred], axis=0)
        cell = 2 * cell + (centred[widest[cell], np.arange(size)] > 1e-9)
    return sparse.csr_array(
        (np.ones(size), (np.unique(cell, return_inverse=True)[1], np.arange(size)))
    )


def compress(
    cells: "sparse.csr_array[np.float64] | None", resid: Array, weights: Array
) -> tuple[Array, Array]:
    """Each cell's weighted mean (J, B, cells) and its weight (B, cells)."""
    if cells is None:
        return resid, weights
    mass = (cells @ weights.T).T
    sums = np.stack([(cells @ (weights * each).T).T for each in resid])
    return sums / np.where(mass > 0, mass, 1), mass


def kernel(resid: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Centres (B, n) and bandwidths (B, 1) of a normal kernel estimate from ``size`` residuals.

    The bandwidth is the normal reference rule's. Both shrink so as to keep the mean and variance.
    """
    shares = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    mean = row_dot(shares, resid)[:, None]
    sd = np.sqrt(row_dot(shares, (resid - mean) ** 2))[:, None]
    relative = 1.06 * size**-0.2
    shrink = 1 / np.sqrt(1 + relative**2)
    return mean + shrink * (resid - mean), shrink * relative * sd


def kernel_points(centres: Array, bandwidth: Array, weights: Array) -> tuple[Array, Array]:
    """Weighted points that stand for a kernel estimate: Gauss–Hermite nodes about each centre."""
    nodes, shares = np.polynomial.hermite_e.hermegauss(9)
    points = centres[..., None] + bandwidth[..., None] * nodes
    return points.reshape(len(centres), -1), (weights[..., None] * shares).reshape(len(centres), -1)
