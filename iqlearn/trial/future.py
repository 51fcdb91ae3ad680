"""What is not yet known when a stage's treatment is chosen."""

from collections.abc import Hashable, Sequence

import numpy as np

from iqlearn.common import OVERWHELMING
from iqlearn.core.association import association_pvalue, crossed, indicators
from iqlearn.regimes.fitted import Stage

_IF_KNOWN = "If it was known by then, put it in that stage's formula"


def future_columns(stages: Sequence[Stage], number: int) -> dict[Hashable, str]:
    """Each such column that the fit knows of, with what it is.

    A column that a model or a condition has used by this stage is known, whatever else uses it.
    """
    trial, stage = stages[0].trial, stages[number - 1]
    known = {
        name
        for each in stages[:number]
        for design in each.designs
        for name in design.formula.columns
    }
    known |= {name for each in trial.treatments[:number] for name in each.condition_columns}
    known |= {each.name for each in trial.treatments[: number - 1]}
    known |= {
        name
        for each in stages[: number - 1]
        if each.reward
        for name in each.reward.variable.columns
    }

    future: dict[Hashable, str] = {}
    later = [
        name
        for each in stages[number:]
        for design in each.designs
        for name in design.formula.columns
    ]
    for name in dict.fromkeys(later):
        if name not in known and _follows_treatment(stage, name):
            future[name] = f"a later covariate that differs by this treatment. {_IF_KNOWN}"
    for treatment in trial.treatments[number:]:
        for name in treatment.condition_columns:
            future[name] = f"what decides the options for {treatment.name!r}. {_IF_KNOWN}"
    for reward in filter(None, (each.reward for each in stages[number - 1 :])):
        # A change score holds its baseline, which looks like the rest of it.
        columns = reward.variable.columns
        what = "an outcome" if len(columns) == 1 else f"part of an outcome. {_IF_KNOWN}"
        future |= dict.fromkeys(columns, what)
    future = {name: what for name, what in future.items() if name not in known}
    future |= {each.name: "a later treatment" for each in trial.treatments[number:]}
    return future | {trial.treatment(number).name: "the treatment itself"}


def _follows_treatment(stage: Stage, name: Hashable) -> bool:
    """Given the stage's terms, randomisation balances all that came before it."""
    if not stage.regressions or name in [each.name for each in stage.trial.treatments]:
        return False
    sample, column = stage.designs[0].sample, stage.trial.table[name]
    rows = sample.features.covered & (sample.arms >= 0) & column.present
    if rows.sum() <= sample.features.size or sample.features.feasible is not None:
        return False
    if column.kind == "label":
        values = (
            indicators(column.labels.codes[rows]) if not column.doubt else np.empty((rows.sum(), 0))
        )
    else:
        values = column.values[rows, None]
    features, weights = sample.features[rows], stage.trial.base_weights[rows]
    treated, clusters = crossed(features.contrast, sample.arms[rows]), sample.treated_together(rows)
    given = np.hstack([features.main, features.contrast])
    return association_pvalue(treated, values, given, weights, clusters) < OVERWHELMING
