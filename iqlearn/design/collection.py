"""Adaptively collected data: one regression, with its rows in the order of collection."""

import re
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import patsy

from iqlearn.common import Array, IQLearnWarning, check_choice, count, quote
from iqlearn.design.encoder import Encoder
from iqlearn.design.formula import Formula, parse_formula, variables_of
from iqlearn.design.outcome import read_outcome
from iqlearn.design.rows import present_rows, settle_rows
from iqlearn.design.table import Table

_TIMES = {"datetime64", "datetime", "date", "timedelta64", "timedelta", "period"}


@dataclass(frozen=True)
class Collection:
    """``rows`` are the positions in the frame of the rows used, in order of collection.

    ``ends`` holds the number of rows collected by the end of each batch, if batches are declared.
    """

    table: Table
    formula: Formula
    encoder: Encoder
    rows: Array
    ends: Array | None
    left_out: Mapping[str, int]
    outcome: Array

    @property
    def names(self) -> list[str]:
        return self.encoder.names[0]

    @property
    def has_intercept(self) -> bool:
        """If so, it is the first column."""
        return () in self.formula.terms

    def matrix(self) -> Array:
        """The design of the rows used. It is built afresh, so that a result need not hold it."""
        (matrix,), _ = self.encoder.encode(self.table)
        is_whole = np.array_equal(self.rows, np.arange(len(matrix)))
        return matrix if is_whole else matrix[self.rows]

    def encode(self, new: pd.DataFrame | None) -> tuple[Array, Array]:
        """The design of new patients or of every training row, and which rows have every term."""
        table = self.table if new is None else Table(new, like=self.table)
        (matrix,), covered = self.encoder.encode(table)
        return matrix, covered


def read_collection(
    text: str,
    data: pd.DataFrame,
    *,
    order: str | None = None,
    batch: str | None = None,
    missing: str = "drop",
    functions: Mapping[str, Any] | None = None,
) -> Collection:
    check_choice("missing", missing, ("drop", "raise"))
    table, functions = Table(data), dict(functions or {})
    bookkeeping = [name for name in (order, batch) if name is not None]
    if not all(isinstance(name, Hashable) for name in bookkeeping):
        raise TypeError("order and batch must each be the name of one column.")
    formula = parse_formula(text, table.frame.columns, functions, not_in_dot=bookkeeping)
    table.keep([*formula.mentioned, *bookkeeping])
    if formula.outcome is None:
        raise ValueError(f"the formula needs the outcome on its left, as in 'y ~ x': {text!r}")
    variables = variables_of(formula.terms)
    if {name for each in variables for name in each.columns}.issuperset(formula.outcome.columns):
        raise ValueError(f"the outcome {formula.outcome.label!r} stands on both sides.")
    if not formula.terms:
        raise ValueError("the formula has no terms.")
    outcome = read_outcome(table, formula.outcome, functions)
    needs = present_rows([formula.outcome, *variables], table, functions, missing)
    used, left_out = settle_rows(table, needs)
    encoder = Encoder([sorted(formula.terms, key=bool)], table, used, functions, {})
    rows = np.flatnonzero(used)
    if order is not None:
        rows = rows[_ranking(table, order, rows)]
    ends = None if batch is None else _batch_ends(table, batch, rows, is_ordered=order is not None)
    return Collection(table, formula, encoder, rows, ends, left_out, outcome.values[rows])


def linear_combinations(hypothesis: Any, names: list[str]) -> tuple[Array, Array]:
    """The rows of R and the constants q of Rθ = q, from text, a dict of weights or an array."""
    if isinstance(hypothesis, Mapping | pd.Series):
        weights = dict(hypothesis)
        if unknown := [name for name in weights if name not in names]:
            raise ValueError(f"{quote(unknown)} is not among the coefficients: {quote(names)}.")
        hypothesis = [weights.get(name, 0.0) for name in names]
    try:
        constraint = patsy.DesignInfo(names).linear_constraint(hypothesis)
    except (patsy.PatsyError, ValueError) as error:
        reason = getattr(error, "message", error)
        raise ValueError(
            f"The combination cannot be read ({reason}). It may use {quote(names)}."
        ) from None
    return constraint.coefs, constraint.constants.ravel()


def _recorded(table: Table, name: str, rows: Array, role: str) -> "pd.Series[Any]":
    values = table.series(name).iloc[rows]
    if gaps := values.isna().sum():
        raise ValueError(
            f"the {role} column {name!r} is missing in {count(gaps)}. The correction depends on "
            "when each row was collected, so fill them in or remove those rows."
        )
    return values


def _ranking(table: Table, name: str, rows: Array) -> Array:
    values = _recorded(table, name, rows, "order")
    if pd.api.types.infer_dtype(values) not in _TIMES and table[name].kind != "number":
        raise ValueError(
            f"the order column {name!r} holds labels such as {quote(values.unique()[:2])}, which "
            "do not sort by time. Convert it with pd.to_datetime(..., format=...), or to numbers."
        )
    return np.asarray(values.array.argsort(kind="stable"))


def _batch_ends(table: Table, name: str, rows: Array, *, is_ordered: bool) -> Array:
    values = _recorded(table, name, rows, "batch")
    # Reading the column refuses labels that differ only in case or spaces.
    if table[name].kind == "label" and values.astype(str).str.strip().isin(["", "."]).any():
        raise ValueError(f"the batch column {name!r} has blank cells. Fill them in.")
    codes, labels = pd.factorize(values)
    steps = np.diff(codes)
    if (steps < 0).any():
        position = int(np.argmax(steps < 0))
        earlier, later = (labels.tolist()[codes[position + shift]] for shift in (1, 0))
        fix = "Check the order column" if is_ordered else "Sort the rows by time, or pass order="
        raise ValueError(
            f"the batches in {name!r} interleave: {earlier!r} resumes after {later!r} has begun. "
            f"Each batch must be collected whole before the next. {fix}."
        )
    if not _counts_up(labels):
        warnings.warn(
            f"The batches in {name!r} are taken in this order: {quote(labels.tolist())}. If they "
            "were collected in another, sort the frame or check order=.",
            IQLearnWarning,
            stacklevel=2,
        )
    return np.append(np.flatnonzero(steps) + 1, len(rows))


def _counts_up(labels: "pd.Index[Any]") -> bool:
    """False for dated or numbered batches out of order, as in a frame sorted as text."""
    if labels.inferred_type in _TIMES or getattr(labels, "ordered", False):
        return labels.is_monotonic_increasing
    matches = [re.fullmatch(r"(\D*)(\d+)(?:\.0)?", str(label)) for label in labels]
    parts = [match.groups() for match in matches if match]
    numbers = [int(number) for _, number in parts]
    is_numbered = len(parts) == len(labels) and len({stem for stem, _ in parts}) == 1
    return not is_numbered or numbers == sorted(numbers)
