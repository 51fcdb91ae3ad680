"""A trial's data and treatments, and the checks that concern the whole trial."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, check_choice, count, naming, quote
from iqlearn.design.formula import Formula, Variable, parse_formula
from iqlearn.design.table import Table
from iqlearn.design.variable import LearnedVariable, complete


@dataclass(frozen=True)
class Treatment:
    """One stage's treatment. ``arms`` holds each row's position in ``labels``, or −1."""

    name: str
    labels: tuple[Hashable, ...]
    arms: Array

    @property
    def coding(self) -> Array:
        """−1 and +1 for two levels; otherwise an indicator for each level but the first."""
        size = len(self.labels)
        return np.array([[-1.0], [1.0]]) if size == 2 else np.eye(size)[:, 1:]

    @property
    def code_names(self) -> list[str]:
        if len(self.labels) == 2:
            return [self.name]
        return [f"{self.name}[T.{label}]" for label in self.labels[1:]]


@dataclass(frozen=True)
class Trial:
    """The data, with the choices that hold for every regression on them.

    ``direction`` is +1 when larger outcomes are better, and −1 when smaller ones are.
    """

    table: Table
    treatments: tuple[Treatment, ...]
    direction: int
    missing: str
    functions: Mapping[str, Any]

    def parse(self, text: str) -> Formula:
        formula = parse_formula(text, self.table.frame.columns, self.functions)
        self.table.keep(formula.mentioned)
        return formula

    def treatment(self, stage: int) -> Treatment:
        check_choice("stage", stage, range(1, len(self.treatments) + 1))
        return self.treatments[stage - 1]

    def new_table(self, new: pd.DataFrame) -> Table:
        return Table(new, like=self.table)


def read_trial(
    table: Table,
    treatments: Sequence[str],
    *,
    maximize: bool,
    missing: str,
    functions: Mapping[str, Any] | None,
) -> Trial:
    check_choice("maximize", maximize, (True, False))
    check_choice("missing", missing, ("drop", "raise"))
    if len(set(treatments)) < len(treatments):
        raise ValueError(f"treatments names one column twice: {quote(treatments)}.")
    read = []
    for stage, name in enumerate(treatments, start=1):
        with naming(f"Stage-{stage} treatment"):
            read.append(_read_treatment(table, name))
            if stage > 1:
                _check_no_placeholder(table, read[-1])
    return Trial(table, tuple(read), 1 if maximize else -1, missing, dict(functions or {}))


def read_outcome(table: Table, outcome: Variable, functions: Mapping[str, Any]) -> Array:
    """The outcome as floats, with NaN for gaps."""
    rows = np.flatnonzero(complete([outcome], table, functions))
    if not len(rows):
        raise ValueError(f"the outcome {outcome.label!r} is missing in all {count(len(table))}.")
    for name in outcome.columns if outcome.code is None else ():
        if doubt := table[name].doubt:
            raise ValueError(f"{doubt}.")
    values = LearnedVariable(outcome, table, rows, functions).evaluate(table, rows)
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
    result = np.full(len(table), np.nan)
    result[rows] = values.ravel()
    return result


def check_everyone_treated(trial: Trial, has_outcome: Array) -> None:
    """Refuse patients who reached the end without a later treatment."""
    started = has_outcome & (trial.treatments[0].arms >= 0)
    for treatment in trial.treatments[1:]:
        if skipped := (started & (treatment.arms < 0)).sum():
            raise ValueError(
                f"{treatment.name!r} is missing in {count(skipped)} that have an outcome. If these "
                "patients were not randomised again, as responders often are not, dropping them "
                f"would bias stage 1. {_NEEDS_ELIGIBLE} If their treatment was only not recorded, "
                "set their outcome to NaN."
            )


_NEEDS_ELIGIBLE = (
    "Such a design must declare who was eligible for each randomisation, and this version has no "
    "`eligible` option."
)


def _read_treatment(table: Table, name: str) -> Treatment:
    column = table[name]
    labels = column.labels
    levels = tuple(labels.categories.tolist())
    # Text such as "1" and "2" makes good labels; a "." among them does not.
    if column.doubt and pd.to_numeric(pd.Series(levels), errors="coerce").isna().any():
        raise ValueError(f"{column.doubt}. If these are all treatments, name each in words.")
    if len(levels) < 2:
        held = f"is {levels[0]!r} in all {count(column.present.sum())}" if levels else "is empty"
        raise ValueError(f"{name!r} {held}. A stage needs at least two treatments to compare.")
    if len(levels) > max(10, column.present.sum() / 2):
        raise ValueError(
            f"{name!r} has {len(levels):,} levels in {count(column.present.sum())}. Treatments "
            "must be a few labels; group a continuous dose first."
        )
    return Treatment(name, levels, labels.codes.astype(np.intp))


def _check_no_placeholder(table: Table, treatment: Treatment) -> None:
    """Refuse a third label that only marks patients who were not randomised."""
    if len(treatment.labels) < 3:
        return
    treated = treatment.arms >= 0
    arms = treatment.arms[treated]
    marked = {}
    for name, series in table.frame.loc[treated].items():
        if series.dtype == object and not series.map(pd.api.types.is_hashable).all():
            continue
        codes, levels = pd.factorize(series)
        for side in (0, 1) if len(levels) == 2 else ():
            inside, outside = np.unique(arms[codes == side]), arms[codes == 1 - side]
            # A handful of patients can line up with some column by chance.
            if len(inside) == 1 and inside[0] not in outside and (codes == side).sum() >= 5:
                marked[inside[0]] = name, levels.tolist()[side]
    # Several marked labels are a set of dummy columns, made from the treatment.
    if len(marked) == 1:
        ((arm, (name, level)),) = marked.items()
        raise ValueError(
            f"{treatment.name!r} is {treatment.labels[arm]!r} exactly when {name!r} is {level!r} "
            f"({count(np.sum(arms == arm))}), as if that label was not randomised. "
            f"{_NEEDS_ELIGIBLE} If {name!r} was only derived from {treatment.name!r}, drop it."
        )
