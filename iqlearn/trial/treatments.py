"""Reading a stage's treatment, and refusing designs that were not declared."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import OVERWHELMING, Array, count, quote
from iqlearn.core.groups import patterns
from iqlearn.formula.column import is_nested, without_arrow_dictionary
from iqlearn.formula.labels import position
from iqlearn.formula.table import Table
from iqlearn.formula.terms import Variable
from iqlearn.trial.eligibility import Condition, History, Treatment, eligibility, with_feasible_sets
from iqlearn.trial.empty_cells import never_after
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.stage_entry import read_entry

# By chance, a count expected to be this large is zero less than once in a thousand.
_NO_ACCIDENT = 7
_SCANNED_ROWS = 2_000


def read_first_treatment(name: str, table: Table) -> tuple[Treatment, History]:
    history = eligibility(None, (), table)
    return _read_labels(name, history), history


def read_later_treatment(
    name: str,
    table: Table,
    earlier: Sequence[Treatment],
    *,
    eligible: str | None,
    feasible: Mapping[Hashable, str],
    functions: Mapping[str, Any],
    outcome: Outcome,
    clusters: Array | None,
    later_treatments: Collection[Hashable],
) -> tuple[Treatment, History]:
    if not isinstance(feasible, Mapping):
        raise TypeError(f"feasible= needs a dict from labels to conditions, not {feasible!r}.")
    rule = None if eligible is None else Condition(eligible, table, functions)
    _check_known(rule, name, outcome.variable, later_treatments)
    is_due = None
    if outcome.follow_up:
        rule, is_due = read_entry(name, table, earlier, outcome.follow_up, rule, functions)
    history = eligibility(rule, earlier, table, is_due=is_due)
    treatment = replace(_read_labels(name, history, declared=feasible), eligible=rule)
    if not outcome.follow_up:
        _check_everyone_treated(treatment, history, outcome.present & (earlier[0].arms >= 0))
        if rule is not None:
            _check_no_refusers(table, treatment, history, outcome.present)
    if not treatment.labels:
        if rule is not None:
            _check_nobody_treated(name, table, rule)
        return treatment, history
    if unknown := [label for label in feasible if position(label, treatment.labels) < 0]:
        raise ValueError(
            f"feasible= names {quote(unknown)}, but {name!r} has {quote(treatment.labels)}."
        )
    conditions = {
        position(label, treatment.labels): Condition(text, history.table, functions)
        for label, text in feasible.items()
    }
    for condition in conditions.values():
        _check_known(condition, name, outcome.variable, [name, *later_treatments])
    treatment = replace(treatment, feasible=conditions)
    by_design, by_chance = never_after(treatment, earlier, clusters)
    treatment = replace(treatment, never_after=by_design, unseen_after=by_chance)
    history = with_feasible_sets(history, treatment)
    if feasible:
        _check_feasible(treatment, history)
    elif eligible is None:
        ignored = [*(each.name for each in earlier), *outcome.variable.columns, *later_treatments]
        _check_no_placeholder(table, treatment, ignored)
    return treatment, history


def _check_known(
    condition: Condition | None, name: str, outcome: Variable, treatments: Collection[Hashable]
) -> None:
    if condition is None:
        return
    future = [each for each in treatments if each in condition.columns]
    if outcome.is_determined_by(condition.columns):
        future += outcome.columns
    if future:
        raise ValueError(
            f"{condition.text!r} uses {quote(future)}, which is not known when {name!r} is chosen."
        )


def _read_labels(name: str, history: History, declared: Collection[Hashable] = ()) -> Treatment:
    if not history.eligible.any():
        return Treatment(name, (), arms=np.full(len(history.table), -1))
    column = history.table[name]
    levels = tuple(column.labels.categories.tolist())
    if column.kind == "number" and not set(column.missing_codes) <= set(declared):
        raise ValueError(
            f"{column.doubt}. If those patients were not randomised, say who was with eligible=. "
            "If it is a real treatment, make the column a Categorical."
        )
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
    return Treatment(name, levels, arms=arms)


def _check_nobody_treated(name: str, table: Table, rule: Condition) -> None:
    """One label may be a filler, but several are a randomisation that the rule would discard."""
    if not table.has(name):
        return
    column = table[name]
    if len(column.labels.categories) > 1:
        raise ValueError(
            f"eligible= says {rule.text!r}, which is true of nobody, but "
            f"{count(column.present.sum(), 'patient')} have {name!r} equal to "
            f"{quote(column.labels.categories)}. Check how {quote(rule.columns)} is coded."
        )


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
    return f'Say who was due it, as in eligible={{"{treatment.name}": "R == 0"}}.'


def _check_no_refusers(
    table: Table, treatment: Treatment, history: History, finished: Array
) -> None:
    """Look for a mark that all the eligible share with some others, none of whom has an outcome.

    Those were probably due the treatment. Other ineligible patients cannot stand for them.
    """
    lost, kept = history.skipped & ~finished, history.skipped & finished
    if lost.sum() < _NO_ACCIDENT or not kept.any() or not history.eligible.any():
        return
    for name, series in table.frame.items():
        if is_nested(series):
            continue
        codes, levels = pd.factorize(without_arrow_dictionary(series))
        own = np.unique(codes[history.eligible])
        is_marked = codes == own[0] if len(own) == 1 else codes >= 0
        size = np.sum(is_marked & lost)
        chance_all_lost = (lost.sum() / history.skipped.sum()) ** size
        is_chance = chance_all_lost > OVERWHELMING / len(table.frame.columns)
        if own[0] >= 0 and not (is_marked & kept).any() and size >= _NO_ACCIDENT and not is_chance:
            mark = f"{name!r} equal to {levels.tolist()[own[0]]!r}" if len(own) == 1 else repr(name)
            raise ValueError(
                f"{count(size, 'patient')} who are not eligible have {mark}, as all the eligible "
                f"do, and none has an outcome. If they were due {treatment.name!r} but left, they "
                "are dropouts: make eligible= say who was due it, whether or not they had it. If "
                f"they were not, drop {name!r}."
            )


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


def _check_no_placeholder(table: Table, treatment: Treatment, ignored: Sequence[Hashable]) -> None:
    """Look for a label that marks patients who were not randomised, by a two-level column."""
    treated = np.flatnonzero(treatment.arms >= 0)
    treated = treated[:: 1 + len(treated) // _SCANNED_ROWS]
    arms = treatment.arms[treated]
    exact, filled = {}, {}
    for name, series in table.frame.iloc[treated].items():
        if name in ignored or is_nested(series):
            continue
        codes, levels = pd.factorize(without_arrow_dictionary(series))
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
    if filled and not exact and not treatment.never_after:
        arm, (name, level) = next(iter(filled.items()))
        raise ValueError(
            f"{treatment.name!r} is always {treatment.labels[arm]!r} when {name!r} is {level!r}, "
            f"as if those patients were not randomised. {_declare(treatment)} If {name!r} is only "
            "a consequence of the treatment, drop it."
        )
