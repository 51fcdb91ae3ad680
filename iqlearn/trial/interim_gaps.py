"""Filling the gaps in a later stage's covariates, so that the earlier stages keep those patients.

Each takes the missing values of a donor: the nearest complete patient with the same treatments, by
the models' other columns, the outcome and the weight. A number is then moved by the difference
between their linear predictions (Abadie and Imbens, JBES 29, 2011), to the nearest value that was
observed. The stage's own regression still uses only complete rows.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.core.groups import patterns
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.weighted import nearest
from iqlearn.formula.column import Column
from iqlearn.formula.table import StageTable
from iqlearn.formula.variable import available
from iqlearn.trial.patient_order import by_values
from iqlearn.trial.stage_design import StageDesign, encode_features

# A label cannot be moved to follow its prediction, so that counts this many times in the distance.
_EMPHASIS = 5


def fill_gaps(design: StageDesign, earlier_columns: Iterable[Hashable]) -> StageDesign:
    """For those who had the stage's treatment or, with a time to an event, were due it.

    ``earlier_columns`` help to predict the gaps.
    """
    features, history, trial = design.sample.features.observed(), design.history, design.trial
    is_lacking = history.can_choose & ~features.covered
    is_lacking &= (design.sample.arms >= 0) | (trial.censoring is not None)
    if not is_lacking.any():
        return design
    names = list(dict.fromkeys(design.encoder.columns))
    has = available(design.formula.variables, history.table, trial.functions)
    gaps = {name: is_lacking & ~has[name] for name in names if name not in trial.options.treatments}
    gaps = {name: rows for name, rows in gaps.items() if rows.any()}
    if not gaps:
        return design
    columns = {name: history.table[name] for name in dict.fromkeys([*names, *earlier_columns])}
    sources = _sources(design, columns, gaps, features.covered & (design.sample.arms >= 0))
    columns |= {name: _taken(columns[name], source) for name, source in sources.items()}
    table = StageTable(history.table, history.eligible, columns, None)
    complete = encode_features(design.encoder, replace(history, table=table), design.treatment)
    filled = complete.covered & ~features.covered
    in_contrast = {name for term in design.encoder.terms(1) for v in term for name in v.columns}
    tailors = np.any([rows & (name in in_contrast) for name, rows in gaps.items()], axis=0)
    complete = replace(
        complete, first_arms=features.first_arms, filled=filled, filled_contrast=filled & tailors
    )
    return replace(design, sample=replace(design.sample, features=complete), sources=sources)


def _sources(
    design: StageDesign,
    columns: Mapping[Hashable, Column],
    gaps: Mapping[Hashable, Array],
    is_complete: Array,
) -> dict[Hashable, Array]:
    """For each column with ``gaps``, the row whose value each row takes: its own, if it has one."""
    trial, sources = design.trial, {name: np.arange(len(is_complete)) for name in gaps}
    # In this order, neither the rows' nor the labels' order can change a tie's donor.
    ordered = by_values(list(columns.values()), trial, np.flatnonzero(design.history.eligible))
    ordered = np.random.default_rng(0).permutation(ordered)
    lacking = ordered[np.any(list(gaps.values()), axis=0)[ordered]]
    complete = ordered[is_complete[ordered]]
    # Who kept their outcome may depend on the missing values, so it is part of the path.
    keys = [trial.outcome.present, *(each.arms for each in trial.treatments[: design.stage])]
    paths, group = [patterns(*keys), keys[0]], patterns(*keys, *gaps.values())
    numbers = {name: column.as_numbers() for name, column in columns.items()}
    for takers in (lacking[group[lacking] == each] for each in np.unique(group[lacking])):
        missing = [name for name, rows in gaps.items() if rows[takers[0]]]
        known = [values for name, values in numbers.items() if name not in missing]
        # A pool of donors needs two rows a term, or else a wider one serves.
        least = 2 * (3 + sum(values.shape[1] - 1 for values in known))
        known.append(trial.base_weights[:, None])
        # Under ifelse, a row can be complete without the column.
        holders = complete[np.all([columns[name].present[complete] for name in missing], axis=0)]
        if not len(holders):
            continue
        is_treated = keys[-1][takers[0]] >= 0
        alike = paths if is_treated else [patterns(*keys[1:-1])]
        pools = [holders[path[holders] == path[takers[0]]] for path in alike]
        givers = next((pool for pool in pools if len(pool) >= least), holders)
        if givers is pools[0] and is_treated:
            known.append(trial.outcome.values[:, None])
        rows, size = np.concatenate([givers, takers]), len(givers)
        points = _standardised(np.hstack([values[rows] for values in known]))
        terms = np.column_stack([np.ones(len(rows)), points])
        wanted = _standardised(np.hstack([numbers[name][givers] for name in missing]))
        donors = _match(np.hstack([points, _EMPHASIS * _predicted(wanted, terms)]), size)
        for name in missing:
            sources[name][takers] = givers[donors]
            if columns[name].kind == "number":
                values = columns[name].values
                trend = _predicted(values[givers], terms)
                moved = values[givers[donors]] + trend[size:] - trend[donors]
                sources[name][takers] = holders[nearest(values[holders], moved)]
    return sources


def _standardised(columns: Array) -> Array:
    """Those that vary, with mean 0 and SD 1."""
    columns = columns[:, np.ptp(columns, axis=0) > 0]
    return np.asarray((columns - columns.mean(axis=0)) / columns.std(axis=0))


def _predicted(wanted: Array, terms: Array) -> Array:
    """For all rows of ``terms``, from the first ones, which have the ``wanted`` values."""
    solver = LeastSquares(terms[: len(wanted)], np.ones(len(wanted), dtype=bool))
    return np.asarray(terms @ (solver.to_coef @ (solver.basis.T @ wanted)))


def _match(points: Array, givers: int) -> Array:
    """Among the first ``givers`` points, a near one for each of the rest.

    Those who would share the nearest take its neighbours in turn, so that no donor stands for many.
    """
    from scipy.spatial import KDTree

    # The last coordinate settles ties.
    points = np.column_stack([points, 1e-6 * np.random.default_rng(0).uniform(size=len(points))])
    # An exact search among very many donors is slow, and gains nothing.
    tree, slack = KDTree(points[:givers]), 0 if givers < 5_000 else 2
    donors = np.asarray(tree.query(points[givers:], eps=slack)[1])
    crowds = pd.Series(donors).groupby(donors)
    sizes, turns = crowds.transform("size").to_numpy(), crowds.cumcount().to_numpy()
    for size in np.unique(sizes[sizes > 1]):
        shared, crowd = np.unique(donors[sizes == size], return_inverse=True)
        neighbours = np.asarray(
            tree.query(points[shared], range(1, min(size, givers) + 1), slack)[1]
        )
        donors[sizes == size] = neighbours[crowd, turns[sizes == size] % givers]
    return donors


def filled_numbers(design: StageDesign) -> Array:
    """(n, k): the columns that have gaps, as numbers."""
    return np.hstack([design.history.table[name].as_numbers() for name in design.sources])


def _taken(column: Column, source: Array) -> Column:
    exact = None if column.exact is None else column.exact.take(source)
    return replace(column, values=column.values.take(source), exact=exact)
