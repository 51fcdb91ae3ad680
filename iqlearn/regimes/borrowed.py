"""Another fit's regime as a rule, for some stages or all.

One that was learned from other patients is a rule like any other. Otherwise it is cross-fitted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, quote
from iqlearn.core.steps import Fits, Step
from iqlearn.evaluation.policy import OutcomeModel
from iqlearn.formula.labels import as_categorical, recode
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.stage import Stage
from iqlearn.trial.trial import Trial


def stage_for(other: FittedRegime, treatment: str) -> Stage:
    names = other.trial.options.treatments
    if treatment not in names:
        raise ValueError(f"That fit has rules for {quote(names)}, but none for {treatment!r}.")
    return other.stages[names.index(treatment)]


def is_learned_from(other: FittedRegime, trial: Trial) -> bool:
    """Two trials that are sorted by arm can share all but their columns' values."""
    theirs = other.trial
    columns = filter(
        trial.table.has, [*theirs.outcome.variable.columns, *theirs.options.treatments]
    )
    return theirs.has_patients_of(trial) and all(
        np.array_equal(
            theirs.table.series(name).factorize()[0], trial.table.series(name).factorize()[0]
        )
        for name in columns
    )


def as_rule(other: FittedRegime, trial: Trial, treatment: str) -> Any:
    """For patients that it was not learned from."""
    _check_are_new(other, trial)
    return stage_for(other, treatment).recommend


def arms_under(other: FittedRegime, trial: Trial, stage: int, fits: Fits, rows: Array) -> Array:
    """(B, rows): the arms that fits of its steps give its own patients, in this trial's codes."""
    treatment = trial.treatment(stage)
    theirs = stage_for(other, treatment.name)
    if not theirs.components:
        return np.full((len(fits.weights), rows.sum()), -1)
    own = recode(as_categorical(theirs.rule.labels), treatment.labels)
    return np.append(own, -1)[theirs.recommended_under(fits, rows)]


@dataclass(frozen=True)
class PartlyLearned:
    """The ``arms`` (stages, n), of which some stages' are ``learned`` by fits to these patients."""

    trial: Trial
    arms: Array
    learned: Mapping[int, FittedRegime]
    fits: Fits
    model: OutcomeModel
    is_unknown: Array

    @property
    def steps(self) -> Sequence[Step]:
        of_rules = (step for other in self.learned.values() for step in other.steps)
        return [*of_rules, *(step for each in self.model.means() if each for step in each.steps)]

    def recommend(self, fits: Fits, rows: Array) -> Array:
        arms = np.repeat(self.arms[:, None, rows], len(fits.weights), axis=1)
        for stage, other in self.learned.items():
            chosen = arms_under(other, self.trial, stage, fits, rows)
            arms[stage - 1] = np.where(chosen >= 0, chosen, arms[stage - 1])
        return arms


def _check_are_new(other: FittedRegime, trial: Trial) -> None:
    columns = [name for design in other.designs[0] for name in design.formula.columns]
    columns = list(dict.fromkeys([*columns, *other.trial.outcome.variable.columns]))
    if not all(map(trial.table.has, columns)):
        return
    old, new = (
        pd.MultiIndex.from_arrays([np.asarray(table[name].values, str) for name in columns])
        for table in (other.trial.table, trial.table)
    )
    old, new = old[other.trial.outcome.present], new[trial.outcome.present]
    # A new patient matches an old one by chance about as often as old ones match one another.
    by_chance = (old.duplicated(keep=False).sum() + 1) / len(old) * len(new)
    if (shared := new.isin(old)).sum() > 3 * by_chance + 3:
        raise ValueError(
            f"That regime was learned from {shared.sum():,} of these patients, so its value would "
            "be too high. Leave them out; or fit both to one frame, and it will be cross-fitted."
        )
