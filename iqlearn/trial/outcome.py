"""Outcomes and stage rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, count, quote
from iqlearn.formula.table import Table
from iqlearn.formula.terms import Variable
from iqlearn.formula.variable import LearnedVariable, complete


@dataclass(frozen=True)
class Outcome:
    """``values`` are zero where ``present`` is false."""

    variable: Variable
    values: Array
    present: Array

    def cut(self, y: float, *, is_below: bool) -> float:
        """Where a continuous model must cut, to leave outcomes equal to y below or else above.

        For a score with many ties that is midway between the values on either side.
        """
        values = np.unique(self.values[self.present])
        above = values.searchsorted(y, side="right" if is_below else "left")
        if 2 * len(values) > self.present.sum() or above in (0, len(values)):
            return y
        return float(values[above - 1] + values[above]) / 2


@dataclass(frozen=True)
class TotalOutcome:
    """The sum of the stages' rewards; NaN where one is missing."""

    label: str
    values: Array

    @classmethod
    def of(cls, rewards: Sequence[Outcome | None]) -> "TotalOutcome":
        given = [each for each in rewards if each]
        values = np.sum([np.where(each.present, each.values, np.nan) for each in given], axis=0)
        return cls(" + ".join(each.variable.label for each in given), values)

    def differs_from(self, other: "TotalOutcome") -> bool:
        """For any patient who has both, by more than rounding."""
        return bool((np.abs(self.values - other.values) > 1e-9 * np.nanstd(self.values)).any())


def read_outcome(table: Table, outcome: Variable, functions: Mapping[str, Any]) -> Outcome:
    present = complete([outcome], table, functions)
    rows = np.flatnonzero(present)
    if not len(rows):
        raise ValueError(f"the outcome {outcome.label!r} is missing in all {count(len(table))}.")
    if outcome.is_offset:
        raise ValueError(f"{outcome.label} belongs on the right of the formula.")
    learned = LearnedVariable(outcome, table, rows, functions)
    values = learned.checked(learned.evaluate(table, rows))
    if isinstance(values, pd.Categorical) and values.categories.inferred_type != "boolean":
        raise ValueError(
            f"the outcome {outcome.label!r} holds labels, such as {quote(values.categories)}. "
            f"It must be a number, or a comparison such as I({outcome.label} == ...)."
        )
    values = np.asarray(values, dtype=float)
    if values.size != len(rows):
        raise ValueError(f"the outcome {outcome.label!r} must be a single column.")
    if np.ptp(values) == 0:
        raise ValueError(f"the outcome {outcome.label!r} is the same in all {count(len(rows))}.")
    result = np.zeros(len(table))
    result[rows] = values.ravel()
    return Outcome(outcome, result, present)
