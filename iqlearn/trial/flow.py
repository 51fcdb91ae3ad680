"""How many patients took each path through the trial."""

from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import SUGGESTIVE, count
from iqlearn.formula.encoder import NOT_RANDOMISED
from iqlearn.trial.trial import Trial


def describe_follow_up(trial: Trial) -> list[str]:
    """Of a time to an event: the events, the censored, and those who missed a treatment."""
    follow_up = trial.outcome.follow_up
    if follow_up is None or trial.censoring is None:
        return []
    spells = [weight.step.spells for weight in trial.censoring.weights]
    events = np.sum(follow_up.ends_early & trial.outcome.present & (spells[0].strata >= 0))
    censored = sum(each.is_censored.sum() for each in spells)
    lines = [f"Up to {follow_up.horizon:g}: {count(events, 'event')}, and {censored:,} censored"]
    if causes := " and ".join(trial.censoring.depends_on):
        lines.append(
            f"Censoring depends on {causes} (p < {SUGGESTIVE:g}), and is weighted for that"
        )
    for treatment, history in zip(trial.treatments[1:], trial.histories[1:], strict=True):
        if missed := np.sum(history.eligible & (treatment.arms < 0)):
            lines.append(
                f"{count(missed, 'patient')} did not have {treatment.name} when it was due; the "
                f"{np.sum(treatment.arms >= 0):,} who did stand for them from then on"
            )
    return lines


def flow_table(trial: Trial) -> pd.DataFrame:
    rows = trial.table.occupied
    arms: list[Any] = []
    levels: list[Any] = []
    for treatment, history in zip(trial.treatments, trial.histories, strict=True):
        size = len(treatment.labels)
        codes = np.select([treatment.arms >= 0, history.skipped], [treatment.arms, size], size + 1)
        skipped = "(not eligible)" if NOT_RANDOMISED in treatment.labels else NOT_RANDOMISED
        arms.append(codes[rows])
        levels.append(pd.Index([*treatment.labels, skipped, "(unknown)"], dtype=object))
    paths, path = np.unique(np.column_stack(arms), axis=0, return_inverse=True)
    patients = np.bincount(path.ravel())
    names = [each.name for each in trial.treatments]
    index = pd.MultiIndex(levels=levels, codes=list(paths.T), names=names).remove_unused_levels()
    finished = np.bincount(path.ravel(), trial.outcome.present[rows]).astype(int)
    counts = {"patients": patients, "with outcome": finished, "lost": patients - finished}
    return pd.DataFrame(counts, index)
