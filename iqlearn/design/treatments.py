"""Reading a stage's treatment, and refusing designs that were not declared."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, IQLearnWarning, count, quote
from iqlearn.design.history import (
    Condition,
    History,
    Treatment,
    eligibility,
    patterns,
    with_feasible_sets,
)
from iqlearn.design.table import Table

# By chance, a count expected to be this large is zero less than once in a thousand.
_NO_ACCIDENT = 7
# And this large, once in twenty. Ruling out a path that nobody took errs on the safe side.
_UNLIKELY = 3
_SCANNED_ROWS = 2_000


def read_treatment(
    name: str,
    table: Table,
    earlier: Sequence[Treatment],
    eligible: str | None,
    feasible: Mapping[Hashable, str],
    functions: Mapping[str, Any],
    has_outcome: Array,
) -> tuple[Treatment, History]:
    if not earlier and (eligible or feasible):
        raise ValueError(
            "eligible= and feasible= are for later stages. Analyse patients who had other first "
            "options separately."
        )
    rule = None if eligible is None else Condition(eligible, table, functions)
    history = eligibility(rule, earlier, table)
    treatment = replace(_read_labels(name, history), eligible=rule)
    if not earlier:
        return treatment, history
    _check_everyone_treated(treatment, history, has_outcome & (earlier[0].arms >= 0))
    if not treatment.labels:
        return treatment, history
    if unknown := [label for label in feasible if label not in treatment.labels]:
        raise ValueError(
            f"feasible= names {quote(unknown)}, but {name!r} has {quote(treatment.labels)}."
        )
    conditions = {
        treatment.labels.index(label): Condition(text, history.table, functions)
        for label, text in feasible.items()
    }
    treatment = replace(treatment, feasible=conditions)
    treatment = replace(treatment, never_after=_never_after(treatment, earlier))
    history = with_feasible_sets(history, treatment)
    if feasible:
        _check_feasible(treatment, history)
    elif rule is None:
        _check_no_placeholder(table, treatment, [each.name for each in earlier])
    return treatment, history


def _read_labels(name: str, history: History) -> Treatment:
    if not history.eligible.any():
        return Treatment(name, (), np.full(len(history.table), -1))
    column = history.table[name]
    levels = tuple(column.labels.categories.tolist())
    # Text such as "1" and "2" makes good labels; a "." among them does not.
    if column.doubt and pd.to_numeric(pd.Series(levels), errors="coerce").isna().any():
        raise ValueError(
            f"{column.doubt}. If those patients were not randomised, say who was with eligible=."
        )
    if len(levels) < 2:
        held = f"is {levels[0]!r} in all {count(column.present.sum())}" if levels else "is empty"
        raise ValueError(f"{name!r} {held}. A stage needs at least two treatments to compare.")
    if len(levels) > max(10, column.present.sum() / 2):
        raise ValueError(
            f"{name!r} has {len(levels):,} levels in {count(column.present.sum())}. Treatments "
            "must be a few labels; group a continuous dose first."
        )
    arms = column.labels.codes.astype(np.intp)
    if strays := [levels[arm] for arm in np.flatnonzero(np.bincount(arms[arms >= 0]) == 1)]:
        raise ValueError(
            f"only one patient has {name!r} equal to {quote(strays)}, which looks like a typing "
            "error. Correct it, or remove that row."
        )
    return Treatment(name, levels, arms)


def _check_everyone_treated(treatment: Treatment, history: History, finished: Array) -> None:
    if unknown := np.sum(finished & ~history.eligible & ~history.skipped):
        raise ValueError(
            f"eligibility cannot be told in {count(unknown)} that have an outcome, and dropping "
            "them could bias stage 1. Fill in the gaps, or set their outcome to NaN."
        )
    if untreated := np.sum(finished & history.eligible & (treatment.arms < 0)):
        fix = "Check the eligibility rule." if treatment.eligible else _declare(treatment)
        raise ValueError(
            f"{treatment.name!r} is missing in {count(untreated)} that have an outcome. If these "
            "patients were not randomised again, as responders often are not, dropping them would "
            f"bias stage 1. {fix} If their treatment was only not recorded, set their outcome to "
            "NaN."
        )


def _declare(treatment: Treatment) -> str:
    return f'Say who was randomised, as in eligible={{"{treatment.name}": "R == 0"}}.'


def _never_after(
    treatment: Treatment, earlier: Sequence[Treatment]
) -> dict[tuple[str, Hashable], list[int]]:
    """Options that differ by earlier treatment. The data say nothing of those never given."""
    found = {}
    for each in earlier:
        both = (each.arms >= 0) & (treatment.arms >= 0)
        shape = len(each.labels), len(treatment.labels)
        cells = each.arms[both] * shape[1] + treatment.arms[both]
        counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / max(counts.sum(), 1)
        never = (counts == 0) & (expected >= 1)
        never[:, list(treatment.feasible)] = False
        if expected[never].sum() >= _UNLIKELY:
            for arm in np.flatnonzero(never.any(axis=1)):
                found[each.name, each.labels[arm]] = np.flatnonzero(never[arm]).tolist()
    return found


def _check_feasible(treatment: Treatment, history: History) -> None:
    assert history.feasible is not None
    known = history.table.complete(treatment.condition_columns) | history.feasible.any(axis=1)
    rows = np.flatnonzero((treatment.arms >= 0) & known)
    arms, feasible = treatment.arms[rows], history.feasible[rows]
    if len(outside := arms[~feasible[np.arange(len(rows)), arms]]):
        labels = [treatment.labels[arm] for arm in np.unique(outside)]
        raise ValueError(
            f"{count(len(outside), 'patient')} received {quote(labels)} although feasible= rules "
            "it out for them. Correct the condition or the data."
        )
    pattern = patterns(feasible)
    for members in (pattern == each for each in np.unique(pattern)):
        options = np.flatnonzero(feasible[members][0])
        unused = [treatment.labels[arm] for arm in options if arm not in arms[members]]
        if unused and members.sum() >= _NO_ACCIDENT * len(options):
            raise ValueError(
                f"feasible= allows {quote(unused)} for a group of "
                f"{count(members.sum(), 'patient')}, none of whom received it. Give a condition "
                "for every label that is restricted."
            )


def _check_no_placeholder(table: Table, treatment: Treatment, earlier: Sequence[str]) -> None:
    """Look for a label that marks patients who were not randomised, by a two-level column."""
    treated = np.flatnonzero(treatment.arms >= 0)
    treated = treated[:: 1 + len(treated) // _SCANNED_ROWS]
    arms = treatment.arms[treated]
    exact, filled = {}, {}
    for name, series in table.frame.iloc[treated].items():
        if name in earlier or (
            series.dtype == object and not series.map(pd.api.types.is_hashable).all()
        ):
            continue
        codes, levels = pd.factorize(series)
        sides = [set(arms[codes == side]) for side in (0, 1)] if len(levels) == 2 else []
        if sides and min(map(len, sides)) > 1 and not sides[0] & sides[1] and len(arms) >= 20:
            raise ValueError(
                f"the options for {treatment.name!r} differ completely by {name!r}. Say who could "
                f"receive each label with feasible=, or drop {name!r} if it was derived from them."
            )
        for side in range(len(sides)):
            inside, outside = arms[codes == side], arms[codes == 1 - side]
            # A handful of patients can line up with some column by chance.
            if len(inside) < 5 or np.ptp(inside) > 0 or np.ptp(outside) == 0:
                continue
            if inside[0] not in outside:
                exact[inside[0]] = name, levels.tolist()[side]
            elif np.mean(outside == inside[0]) ** len(inside) < 1e-6:
                filled[inside[0]] = name, levels.tolist()[side]
    # Several marked labels are a set of dummy columns, made from the treatment.
    if len(exact) == 1:
        ((arm, (name, level)),) = exact.items()
        raise ValueError(
            f"{treatment.name!r} is {treatment.labels[arm]!r} exactly when {name!r} is {level!r}, "
            f"as if that label was not randomised. {_declare(treatment)} Or say who could receive "
            f"each label with feasible=. If {name!r} was only derived from the treatment, drop it."
        )
    for arm, (name, level) in filled.items() if not exact and not treatment.never_after else ():
        warnings.warn(
            f"{treatment.name!r} is always {treatment.labels[arm]!r} when {name!r} is {level!r}. "
            f"If those patients were not randomised, the fit is wrong. {_declare(treatment)}",
            IQLearnWarning,
            stacklevel=2,
        )
