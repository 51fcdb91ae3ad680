"""An order of patients that follows from their values alone.

The same seed then draws the same patients, however the frame is sorted.
"""

from collections.abc import Sequence

import numpy as np

from iqlearn.common import Array
from iqlearn.core.bootstrap import Units
from iqlearn.formula.column import Column
from iqlearn.trial.stage_design import StageDesign
from iqlearn.trial.trial import Trial


def resampling_units(designs: Sequence[StageDesign], in_play: Array | None = None) -> Units:
    """By default, the rows in play are those that some design uses."""
    trial = designs[0].trial
    if in_play is None:
        in_play = np.logical_or.reduce([design.sample.used for design in designs])
    if trial.censoring or trial.dropout or trial.recorded:
        # The weights of those who are used depend on the others too.
        in_play = in_play | ((trial.treatment(1).arms >= 0) & (trial.base_weights > 0))
    covariates = {
        (design.stage, name): design.history.table[name]
        for design in designs
        for name in design.formula.columns
        if name not in trial.options.treatments
    }
    return trial.units(by_values(list(covariates.values()), trial, np.flatnonzero(in_play)))


def by_values(covariates: Sequence[Column], trial: Trial, rows: Array) -> Array:
    """The outcome's size comes first and the treatments last, so signs and labels matter least."""
    keys = [np.abs(trial.outcome.values), *map(_sortable, covariates)]
    keys += [treatment.arms for treatment in trial.treatments]
    keys += [trial.outcome.values, trial.base_weights]
    if follow_up := trial.outcome.follow_up:
        keys += [follow_up.time, follow_up.has_event]
    if trial.clusters is not None:
        keys.append(trial.clusters)
    # Sorting by every key is slow, and only the ties of the first need it.
    rows = rows[np.argsort(keys[0][rows])]
    equals_next = np.diff(keys[0][rows]) == 0
    is_tied = np.append(equals_next, False) | np.append(False, equals_next)
    tied = np.sort(rows[is_tied])
    rows[is_tied] = tied[np.lexsort([key[tied] for key in reversed(keys)])]
    return rows


def _sortable(column: Column) -> Array:
    return np.asarray(column.values.codes if column.kind == "label" else column.values)
