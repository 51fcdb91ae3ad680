"""Reading the left side of a formula."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, count, quote
from iqlearn.formula.table import Table
from iqlearn.formula.terms import Variable
from iqlearn.formula.variable import LearnedVariable, complete


def read_left_side(
    table: Table, outcome: Variable, functions: Mapping[str, Any]
) -> tuple[Array, Array]:
    """Its values, and the rows where they are present. They are zero in the rest."""
    if outcome.is_survival:
        raise ValueError(f"{outcome.label} can only be the outcome of a trial's last formula.")
    values, present = read_numbers(table, outcome, functions)
    if np.ptp(values[present]) == 0:
        raise ValueError(
            f"the outcome {outcome.label!r} is the same in all {count(present.sum())}."
        )
    return values, present


def read_numbers(
    table: Table, outcome: Variable, functions: Mapping[str, Any]
) -> tuple[Array, Array]:
    """The same for a part of an outcome, which may be constant."""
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
    result = np.zeros(len(table))
    result[rows] = values.ravel()
    return result, present
