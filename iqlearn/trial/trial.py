"""A trial's data, with the choices that hold for every regression on them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, check_choice, count, naming, quote, warn
from iqlearn.formula.column import check_identifiers
from iqlearn.formula.rows import present_rows
from iqlearn.formula.table import Table
from iqlearn.formula.terms import Formula, bare, parse_formula
from iqlearn.trial.eligibility import History, Treatment, eligibility, patterns, with_feasible_sets
from iqlearn.trial.outcome import Outcome, read_outcome
from iqlearn.trial.treatments import read_first_treatment, read_later_treatment


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """The options of both learners, as the user gave them."""

    treatments: Sequence[str]
    maximize: bool = True
    eligible: Mapping[str, str] | None = None
    feasible: Mapping[str, Mapping[Hashable, str]] | None = None
    missing: str = "drop"
    weights: str | None = None
    cluster: str | None = None
    pseudo_outcome: str = "auto"
    functions: Mapping[str, Any] | None = None
    cov_type: str = "HC2"
    n_jobs: int | None = None


@dataclass(frozen=True)
class Trial:
    """``weights`` have mean 1, and ``needs`` marks the rows that any regression may use."""

    table: Table
    settings: Settings
    outcome: Outcome
    treatments: tuple[Treatment, ...]
    histories: tuple[History, ...]
    weights: Array | None
    clusters: Array | None
    needs: Mapping[str, Array]
    warned: set[str] = field(default_factory=set)

    @property
    def direction(self) -> int:
        """+1 when larger outcomes are better, and −1 when smaller ones are."""
        return 1 if self.settings.maximize else -1

    @property
    def functions(self) -> Mapping[str, Any]:
        return self.settings.functions or {}

    @property
    def missing(self) -> str:
        return self.settings.missing

    @property
    def base_weights(self) -> Array:
        return np.ones(len(self.table)) if self.weights is None else self.weights

    def parse(self, text: str) -> Formula:
        formula = _parse(text, self.table, self.settings)
        # Several regressions may read one formula.
        for message in formula.warnings:
            if message not in self.warned:
                self.warned.add(message)
                warn(message)
        return formula

    def by_treatment(self, option: str, given: Any) -> dict[str, Any]:
        """An option's dict, keyed by the treatments' names."""
        return _by_treatment(option, given, self.settings.treatments, self.table)

    def treatment(self, stage: int) -> Treatment:
        check_choice("stage", stage, range(1, len(self.treatments) + 1))
        return self.treatments[stage - 1]

    def later_groups(self, stage: int) -> list[Array]:
        """The groups that patients fall into after a stage, each subgroup before its whole.

        Groups differ in their eligibility or feasible sets, and so in their outcomes and dropout.
        A patient who is lost belongs to every group that is known of them.
        """
        if stage == len(self.treatments):
            return []
        history = self.histories[stage]
        groups = []
        if self.treatments[stage].feasible and history.feasible is not None:
            pattern, known = patterns(history.feasible), history.can_choose
            groups = [known & (pattern == each) for each in np.unique(pattern[known])]
        if history.skipped.any():
            deeper = [history.skipped & each for each in self.later_groups(stage + 1)]
            groups += [history.eligible, *deeper, history.skipped]
        return [each for each in groups if each.any()]

    def history_of(self, new: pd.DataFrame, stage: int) -> History:
        """New patients as a stage sees them."""
        treatment, like = self.treatment(stage), self.histories[stage - 1].table
        with naming(f"Who can receive {treatment.name!r}"):
            table = Table(new, like=self.table)
            history = eligibility(treatment.eligible, self.treatments[: stage - 1], table, like)
            return with_feasible_sets(history, treatment)


def read_trial(table: Table, last_formula: str, settings: Settings) -> Trial:
    names = tuple(map(table.spelling, settings.treatments))
    columns = {
        option: table.spelling(getattr(settings, option)) for option in ("weights", "cluster")
    }
    settings, functions = replace(settings, treatments=names, **columns), settings.functions or {}
    check_choice("maximize", settings.maximize, (True, False))
    check_choice("missing", settings.missing, ("drop", "raise"))
    check_choice("pseudo_outcome", settings.pseudo_outcome, ("auto", "fitted", "regret"))
    if len(set(names)) < len(names):
        raise ValueError(f"treatments names one column twice: {quote(names)}.")
    eligible = _by_treatment("eligible", settings.eligible or {}, names, table)
    feasible = _by_treatment("feasible", settings.feasible or {}, names, table)
    with naming(f"Stage-{len(names)} model"):
        variable = _parse(last_formula, table, settings).outcome
        if variable is None:
            raise ValueError(f"the formula needs the outcome on its left: 'y {last_formula}'.")
        outcome = read_outcome(table, variable, functions)
        present_rows([variable], table, functions, settings.missing)

    if eligible.get(names[0]) or feasible.get(names[0]):
        raise ValueError(
            "eligible= and feasible= are for later stages. Analyse patients who had other first "
            "options separately."
        )
    with naming("Stage-1 treatment"):
        first, history = read_first_treatment(names[0], table)
    enrolled = (first.arms >= 0) | outcome.present
    weights = None if settings.weights is None else _read_weights(table, settings.weights, enrolled)
    clusters = (
        None if settings.cluster is None else _read_clusters(table, settings.cluster, enrolled)
    )
    treatments, histories = [first], [history]
    for stage, name in enumerate(names[1:], start=2):
        with naming(f"Stage-{stage} treatment"):
            treatment, history = read_later_treatment(
                name,
                table,
                treatments,
                eligible=eligible.get(name),
                feasible=feasible.get(name) or {},
                functions=functions,
                has_outcome=outcome.present,
                clusters=clusters,
                outcome_columns=outcome.variable.columns,
                later_treatments=names[stage:],
            )
        treatments.append(treatment)
        histories.append(history)
    needs = {} if weights is None else {"weight of zero": weights > 0}
    return Trial(
        table, settings, outcome, tuple(treatments), tuple(histories), weights, clusters, needs
    )


def _by_treatment(option: str, given: Any, names: Sequence[str], table: Table) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not set(map(table.spelling, given)) <= set(names):
        raise ValueError(f"{option} must be a dict with keys among {quote(names)}, not {given!r}.")
    return {table.spelling(name): each for name, each in given.items()}


def _parse(text: str, table: Table, settings: Settings) -> Formula:
    columns, bookkeeping = table.frame.columns, (settings.weights, settings.cluster)
    formula = parse_formula(text, columns, settings.functions or {}, not_in_dot=bookkeeping)
    table.keep(formula.mentioned)
    return formula


def _check_recorded(table: Table, option: str, name: str, enrolled: Array) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{option} must be the name of a column, not {type(name).__name__}.")
    with naming(option):
        if gaps := np.sum(enrolled & ~table.complete(bare(name).columns)):
            raise ValueError(
                f"{name!r} is missing in {count(gaps)}. Fill them in, or remove those rows."
            )


def _read_weights(table: Table, name: str, enrolled: Array) -> Array:
    _check_recorded(table, "weights", name, enrolled)
    if table[name].kind == "label" or table[name].doubt:
        raise ValueError(f"weights: {table[name].doubt or f'{name!r} must hold numbers'}.")
    weights = np.where(enrolled, table[name].values, 0)
    if (weights < 0).any() or not weights.any():
        bad = count(np.sum(enrolled & (weights <= 0)))
        raise ValueError(f"weights: {name!r} must be positive, but is not in {bad}.")
    return np.asarray(weights / weights[weights > 0].mean())


def _read_clusters(table: Table, name: str, enrolled: Array) -> Array:
    _check_recorded(table, "cluster", name, enrolled)
    check_identifiers("cluster", name, table.series(name))
    labels = table[name].labels
    if labels.categories.isin(["", "."]).any():
        raise ValueError(f"cluster: {name!r} has blank cells. Fill them in, or remove those rows.")
    if len(np.unique(labels.codes[enrolled])) < 5:
        raise ValueError(
            f"cluster: {name!r} has under five levels. Put it in the formulas as a term."
        )
    return np.asarray(np.maximum(labels.codes, 0), dtype=np.intp)
