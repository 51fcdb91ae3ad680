"""What a report must not show, because it describes a group small enough to point to a patient."""

from collections.abc import Hashable

import numpy as np

from iqlearn.core.groups import patterns
from iqlearn.core.least_squares import LeastSquares
from iqlearn.regimes.covariates import FEW_VALUES, levels_of
from iqlearn.regimes.stage import Stage
from iqlearn.trial.stage_design import StageDesign

LEAST_PATIENTS = 10


def small_group_names(design: StageDesign) -> list[str]:
    """The coefficients that could not be estimated without some small group.

    That is a rare level's own, or if it is the reference level, all that are measured from it.
    """
    sample, rows = design.sample, np.flatnonzero(design.sample.used)
    main, contrast = design.encoder.groupings(design.history.table, sample.used, FEW_VALUES)
    groupings = [*main, *([*each, sample.arms[rows]] for each in contrast)]
    is_nonzero = (sample.as_treated() != 0) & sample.used[:, None]
    is_small = is_nonzero[:, is_nonzero.sum(axis=0) < LEAST_PATIENTS].any(axis=1)
    for columns in filter(None, groupings):
        group = patterns(*columns)
        is_small[rows] |= np.bincount(group)[group] < LEAST_PATIENTS
    if not is_small.any():
        return []
    rest = LeastSquares(sample.as_treated(), sample.used & ~is_small)
    lost: set[int] = set()
    for column, partners in rest.aliased.items():
        if partners != sample.solver.aliased.get(column) or not partners:
            lost |= {column, *partners}
    return [design.names[each] for each in sorted(lost)]


def has_small_level(stage: Stage, name: Hashable) -> bool:
    """Whether a plot against this column would give a small group a place of its own."""
    labels = levels_of(stage.designs[0].history.table, name, is_factor=stage.is_factor(name))
    if labels is None:
        return False
    sizes = np.bincount(labels.codes[(stage.recommended() >= 0) & (labels.codes >= 0)])
    return bool(((sizes > 0) & (sizes < LEAST_PATIENTS)).any())
