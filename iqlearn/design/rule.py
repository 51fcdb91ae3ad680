"""A regime that the user writes down."""

from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, check_choice, quote
from iqlearn.design.table import as_categorical, recode
from iqlearn.design.trial import Trial

# The label of a stage at which nobody on the regime's path is randomised.
NOBODY = "(none)"


def read_rule(trial: Trial, regime: Any) -> list[Array]:
    """Arms from a label or a function of the data for each stage; −1 where it gives none."""
    treatments, frame = trial.treatments, trial.table.frame
    if isinstance(regime, dict):
        check_choice("The keys of a regime", set(regime), [{each.name for each in treatments}])
        regime = [regime[each.name] for each in treatments]
    regime = list(regime) if isinstance(regime, list | tuple) else [regime]
    if len(regime) != len(treatments):
        names = quote(each.name for each in treatments)
        raise ValueError(f"A regime needs a label or a function for each of {names}.")
    rule = []
    for treatment, given in zip(treatments, regime, strict=True):
        labels = given(frame.copy()) if callable(given) else given
        if isinstance(labels, pd.Series) and not labels.index.equals(frame.index):
            labels = labels.reindex(frame.index)
        if np.ndim(labels) == 0:
            if not pd.isna(labels) and labels != NOBODY and treatment.labels:
                check_choice(f"The regime's {treatment.name}", labels, treatment.labels)
            labels = [labels] * len(frame)
        if np.shape(labels) != (len(frame),):
            raise ValueError(f"The rule for {treatment.name!r} must give one label for each row.")
        rule.append(recode(as_categorical(labels), treatment.labels))
    return rule


def name_rule(regime: Any) -> str:
    parts = list(regime.values()) if isinstance(regime, dict) else regime
    parts = parts if isinstance(parts, list | tuple) else [parts]
    return ", ".join("a rule" if callable(each) else str(each) for each in parts)
