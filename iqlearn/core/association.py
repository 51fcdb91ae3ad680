"""A robust score test that two sets of columns are unrelated, given a third."""

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.distributions import chi_square
from iqlearn.core.groups import cluster_sums
from iqlearn.core.least_squares import basis_beyond
from iqlearn.core.score_tests import Test


def association_test(
    left: Array, right: Array, given: Array, weights: Array, clusters: Array | None = None
) -> Test:
    """For (n, a), (n, b) and (n, c) columns, and (n,) weights.

    With u and v the residuals of ``left`` and ``right`` on ``given`` and a constant, each row
    scores s = w·u⊗v, summed within any clusters, and the statistic is (Σs)ᵀ(Σssᵀ)⁻(Σs).
    """
    controls = np.column_stack([np.ones(len(weights)), given])
    u, v = (basis_beyond(each, controls, weights > 0, weights) for each in (left, right))
    scores = (weights[:, None, None] * u[:, :, None] * v[:, None, :]).reshape(len(weights), -1)
    if not scores.size:
        return Test(0.0, 1.0)
    if clusters is not None:
        scores = cluster_sums(scores, clusters)
    statistic, df = chi_square(scores.sum(axis=0), scores.T @ scores)
    return Test(statistic, float(special.chdtrc(df, statistic)) if df else 1.0)
