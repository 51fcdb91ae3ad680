"""Rows that fall into groups: strata, arms and clusters."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from iqlearn.common import Array


def patterns(*columns: Array) -> Array:
    """A number for each distinct row of some integer or boolean columns, in sorted order."""
    numbers = np.zeros(len(columns[0]), dtype=np.intp)
    for column in np.column_stack(columns).T:
        codes, levels = pd.factorize(column, sort=True)
        numbers = pd.factorize(numbers * len(levels) + codes, sort=True)[0]
    return numbers


def distinct_patients(values: Sequence[Array]) -> tuple[Array, Array]:
    """Of (..., k) arrays: one patient for each set of values, and each patient's place among those.

    With discrete covariates most patients repeat another, so a costly average is found once.
    """
    stacked = np.vstack([each.reshape(math.prod(each.shape[:-1]), -1) for each in values])
    if stacked.shape[1] <= len(stacked):
        return np.arange(stacked.shape[1]), np.arange(stacked.shape[1])
    _, first, place = np.unique(stacked, axis=1, return_index=True, return_inverse=True)
    return first, place.ravel()


def is_constant_within(values: Array, groups: Array) -> bool:
    return len(np.unique(patterns(groups, values))) == len(np.unique(groups))


def relative_to_mean(values: Array, groups: Array) -> Array:
    """Each value over its group's mean. Missing ones stay missing, and are not in the mean."""
    return np.asarray(values / pd.Series(values).groupby(groups).transform("mean"))


def indicators(groups: Array) -> Array:
    """(n, G): a column of 0 and 1 for each distinct value."""
    return np.asarray(groups[:, None] == np.unique(groups), dtype=float)


def crossed(columns: Array, groups: Array) -> Array:
    """A copy of the columns for each group, zero outside it."""
    return np.hstack([columns * is_member[:, None] for is_member in indicators(groups).T])


def membership(clusters: Array) -> "sparse.csr_array[np.float64]":
    """The matrix that sums rows by cluster."""
    return sparse.csr_array((np.ones(len(clusters)), (clusters, np.arange(len(clusters)))))


def cluster_sums(values: Array, clusters: Array) -> Array:
    """(clusters, k), for those that have a row."""
    numbers = np.unique(clusters, return_inverse=True)[1]
    return np.asarray(membership(numbers) @ values)
