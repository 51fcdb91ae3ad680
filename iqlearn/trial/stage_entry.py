"""With a time to an event: who lived to be due a later treatment, before the horizon."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from iqlearn.common import Array, count
from iqlearn.formula.table import Table
from iqlearn.trial.eligibility import Condition, Treatment
from iqlearn.trial.follow_up import FollowUp

# A handful of patients can line up by chance.
_NO_ACCIDENT = 5


def read_entry(
    name: str,
    table: Table,
    earlier: Sequence[Treatment],
    follow_up: FollowUp,
    declared: Condition | None,
    functions: Mapping[str, Any],
) -> tuple[Condition | None, Array]:
    """The condition that also tells new patients' eligibility, and the rows that are eligible."""
    stage = len(earlier) + 1
    column, due_at = follow_up.column(stage), follow_up.decision_times(table, stage)
    enrolled = earlier[0].arms >= 0
    is_in, is_out = declared.evaluate(table) if declared else (enrolled, ~enrolled)
    is_timed, time = enrolled & ~is_out & ~np.isnan(due_at), follow_up.time
    codes = np.where(enrolled & ~is_out, table[name].labels.codes, -1)
    given = np.unique(codes[codes >= 0])
    # One label that nobody had in their lifetime only marks those who were never treated.
    fillers = np.setdiff1d(given, codes[is_timed & (due_at < time)])
    is_treated = np.isin(codes, np.setdiff1d(given, fillers) if len(fillers) == 1 else given)
    ends_then = is_timed & ~is_treated & (due_at == time)
    is_due = is_timed & (due_at <= time) & ~(ends_then & follow_up.has_event)
    is_due &= due_at < follow_up.horizon
    faults = {
        f"{name!r} is given after the event or censoring": is_treated & (due_at > time),
        f"{name!r} is given without a time in {column!r}": is_treated & ~is_timed,
        f"{column!r} is negative": is_timed & (due_at < 0),
        "eligibility cannot be told": is_due & ~is_in,
    }
    for before, treatment in enumerate(earlier[1:], start=2):
        is_early = due_at < follow_up.decision_times(table, before)
        faults[f"{name!r} comes before {treatment.name!r}"] = (
            is_timed & is_early & (treatment.arms >= 0)
        )
    for fault, rows in faults.items():
        if rows.any():
            raise ValueError(f"{fault} in {count(rows.sum())}. Correct those rows.")
    if is_treated.any() and not is_due.any():
        raise ValueError(
            f"nobody had {name!r} before the horizon of {follow_up.horizon:g}. Choose a later one, "
            "or analyse the earlier stages alone."
        )
    if column is None:
        return declared, is_due
    if declared:
        _check_declared(name, declared, (is_in & enrolled, is_out & enrolled), due_at, follow_up)
    else:
        _check_no_filler(name, column, due_at, enrolled & ~is_treated, enrolled, follow_up)
    shown = f"{column} < {follow_up.horizon:g}"
    text = f"!is.na(`{column}`) & `{column}` < {float(follow_up.horizon)!r}"
    if declared:
        shown, text = f"({declared.text}) & {shown}", f"({declared.expression}) & {text}"
    return Condition(text, table, functions, shown=shown), is_due


def _check_no_filler(
    name: str,
    column: Hashable,
    due_at: Array,
    untreated: Array,
    enrolled: Array,
    follow_up: FollowUp,
) -> None:
    """A time that only fills a blank would make a patient due a treatment, or a decliner."""
    is_always_alive = (due_at <= follow_up.time)[enrolled].all()
    fillers = {
        "zero": untreated & (due_at == 0),
        "the end of follow-up": is_always_alive & (due_at == follow_up.time) & follow_up.has_event,
    }
    for filler, rows in fillers.items():
        if rows.sum() >= _NO_ACCIDENT:
            raise ValueError(
                f"{column!r} is {filler} in {count(rows.sum())}, as if {name!r} was never due. "
                "Leave it blank for those patients, or say who was due it with eligible=."
            )


def _check_declared(
    name: str, declared: Condition, sides: tuple[Array, Array], due_at: Array, follow_up: FollowUp
) -> None:
    """Patients who leave when a treatment is due are not like others who are censored then."""
    (is_in, is_out), has_time = sides, ~np.isnan(due_at)
    if untimed := np.count_nonzero(is_in & ~has_time & ~follow_up.has_event & ~follow_up.is_known):
        raise ValueError(
            f"{declared.text!r} holds in {count(untimed)} that are censored and have no time for "
            f"{name!r}. If they were due it, give that time. If they left before then, make the "
            "condition false or missing."
        )
    left_then = (due_at == follow_up.time) & ~follow_up.is_known
    if np.sum(is_out & left_then) >= max(_NO_ACCIDENT, np.sum(is_out & has_time) / 2):
        raise ValueError(
            f"{declared.text!r} leaves out {count(np.sum(is_out & left_then), 'patient')} who were "
            f"censored when {name!r} was due, as if they had declined it. Make eligible= say who "
            "was due it, whether or not they had it; those who had it then stand for them."
        )
