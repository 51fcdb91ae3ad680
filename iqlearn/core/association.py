"""A robust score test that two sets of columns are unrelated, given a third."""

import numpy as np
from scipy import sparse, special

from iqlearn.common import Array
from iqlearn.core.least_squares import LeastSquares


def indicators(groups: Array) -> Array:
    """(n, G): a column of 0 and 1 for each distinct value."""
    return np.asarray(groups[:, None] == np.unique(groups), dtype=float)


def crossed(columns: Array, groups: Array) -> Array:
    """A copy of the columns for each group, zero outside it."""
    return np.hstack([columns * each[:, None] for each in indicators(groups).T])


def membership(clusters: Array) -> "sparse.csr_array[np.float64]":
    """The matrix that sums rows by cluster."""
    return sparse.csr_array((np.ones(len(clusters)), (clusters, np.arange(len(clusters)))))


def cluster_sums(values: Array, clusters: Array) -> Array:
    """(clusters, k), for those that have a row."""
    numbers = np.unique(clusters, return_inverse=True)[1]
    return np.asarray(membership(numbers) @ values)


def chi_square(moments: Array, covariance: Array) -> tuple[float, int]:
    """mᵀV⁻m, and the rank of V."""
    values, vectors = np.linalg.eigh(covariance)
    kept = values > 1e-10 * values.max()
    return float(np.sum((moments @ vectors[:, kept]) ** 2 / values[kept])), int(kept.sum())


def association_pvalue(
    left: Array, right: Array, given: Array, weights: Array, clusters: Array | None = None
) -> float:
    """For (n, a), (n, b) and (n, c) columns, and (n,) weights.

    With u and v the residuals of ``left`` and ``right`` on ``given`` and a constant, each row
    scores s = w·u⊗v, summed within any clusters, and the statistic is (Σs)ᵀ(Σssᵀ)⁻(Σs).
    """
    controls = np.column_stack([np.ones(len(weights)), given])
    u, v = (_beyond(each, controls, weights) for each in (left, right))
    scores = (weights[:, None, None] * u[:, :, None] * v[:, None, :]).reshape(len(weights), -1)
    if not scores.size:
        return 1.0
    if clusters is not None:
        scores = cluster_sums(scores, clusters)
    statistic, df = chi_square(scores.sum(axis=0), scores.T @ scores)
    return float(special.chdtrc(df, statistic)) if df else 1.0


def _beyond(columns: Array, controls: Array, weights: Array) -> Array:
    """An orthonormal basis for what ``columns`` add to ``controls``."""
    joint = LeastSquares(np.hstack([controls, columns]), weights > 0, weights)
    return joint.basis[:, joint.kept[: controls.shape[1]].sum() :]
