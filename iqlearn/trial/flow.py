"""How many patients took each path through the trial."""

from typing import Any

import numpy as np
import pandas as pd

from iqlearn.formula.encoder import NOT_RANDOMISED
from iqlearn.trial.trial import Trial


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
