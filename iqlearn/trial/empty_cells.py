"""Whether a treatment that never followed an earlier one was ruled out, or missed by chance."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy import special

from iqlearn.common import OVERWHELMING, SUGGESTIVE, Array, warn
from iqlearn.core.groups import is_constant_within, patterns
from iqlearn.trial.eligibility import Treatment

Cells = dict[tuple[str, Hashable], list[int]]


def never_after(
    treatment: Treatment, earlier: Sequence[Treatment], clusters: Array | None
) -> tuple[Cells, Cells]:
    """For each earlier label, the arms that are empty by design, and those that may be by chance.

    Arms with a declared condition are left to it.
    """
    tables = [_cross_table(each, treatment, clusters) for each in earlier]
    cell_count = sum(table.size for table in tables)
    by_design: Cells = {}
    by_chance: Cells = {}
    for each, counts in zip(earlier, tables, strict=True):
        is_empty = (counts == 0) & counts.any(axis=1, keepdims=True)
        is_empty[:, list(treatment.feasible)] = False
        if not is_empty.any():
            continue
        is_ruled_out = _ruled_out(counts, OVERWHELMING / cell_count)
        doubtful = is_empty & ~is_ruled_out & _ruled_out(counts, SUGGESTIVE / cell_count)
        if doubtful.any():
            first, second = np.argwhere(doubtful)[0]
            warn(
                f"{treatment.name!r} is never {treatment.labels[second]!r} after {each.name!r} is "
                f"{each.labels[first]!r}. Chance could just explain that, so it is taken as "
                "feasible, and may be recommended. If it was not offered, say so with feasible=."
            )
        for found, cells in (
            (by_design, is_empty & is_ruled_out),
            (by_chance, is_empty & ~is_ruled_out),
        ):
            for arm in np.flatnonzero(cells.any(axis=1)):
                found[each.name, each.labels[arm]] = np.flatnonzero(cells[arm]).tolist()
    return by_design, by_chance


def _cross_table(earlier: Treatment, later: Treatment, clusters: Array | None) -> Array:
    """Patients on each path; or clusters, if those were given the later treatment whole."""
    both = (earlier.arms >= 0) & (later.arms >= 0)
    paths = np.column_stack([earlier.arms[both], later.arms[both]])
    if clusters is not None:
        together = patterns(paths[:, 0], clusters[both])
        if is_constant_within(paths[:, 1], together):
            paths = paths[np.unique(together, return_index=True)[1]]
    shape = len(earlier.labels), len(later.labels)
    cells = paths[:, 0] * shape[1] + paths[:, 1]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def _ruled_out(counts: Array, level: float) -> Array:
    """The empty cells that chance cannot explain, alone or as part of an empty block."""
    from scipy.sparse.csgraph import connected_components

    # Earlier labels that share no later one, even indirectly, have separate menus.
    _, menu = connected_components(counts @ counts.T, directed=False)
    ruled_out = np.zeros(counts.shape, dtype=bool)
    for rows in (menu == each for each in np.unique(menu[counts.any(axis=1)])):
        own = counts[rows]
        offered = own.any(axis=0)
        by_row, by_column = own.sum(axis=1, keepdims=True), own.sum(axis=0)
        ruled_out[rows] = _no_overlap_probability(by_row, by_column, own.sum()) < level
        if _no_overlap_probability(own.sum(), counts.sum() - own.sum(), counts.sum()) < level:
            ruled_out[np.ix_(rows, ~offered)] = True
    return np.asarray(ruled_out & (counts == 0))


def _no_overlap_probability(one: Array, other: Array, total: Array) -> Array:
    """That random groups of these sizes share nobody: C(total − one, other) / C(total, other)."""
    rest = np.maximum(total - one - other, 0)
    log_numerator = special.gammaln(total - one + 1) + special.gammaln(total - other + 1)
    log_probability = log_numerator - special.gammaln(rest + 1) - special.gammaln(total + 1)
    return np.asarray(np.exp(np.minimum(log_probability, 0)))
