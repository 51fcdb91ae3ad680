"""A trial's data, with the choices that hold for every regression on them."""

import copy
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, check_choice, count, naming, quote, warn
from iqlearn.core.bootstrap import Units
from iqlearn.core.families import FAMILIES, POISSON
from iqlearn.core.groups import patterns
from iqlearn.core.row_weights import Refitted
from iqlearn.formula.column import check_identifiers
from iqlearn.formula.rows import present_rows
from iqlearn.formula.table import Table
from iqlearn.formula.terms import Formula, bare, parse_formula, split_sides
from iqlearn.trial.censoring import Censoring, model_censoring
from iqlearn.trial.eligibility import History, Treatment
from iqlearn.trial.follow_up import FollowUp, read_follow_up
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.outcome_types import read_outcome, survival_outcome
from iqlearn.trial.treatments import read_first_treatment, read_later_treatment

MOST_IMPUTATIONS = 200


@dataclass(frozen=True, kw_only=True, eq=False)
class TrialOptions:
    """What the user says of a trial's design, whatever analysis follows."""

    treatments: Sequence[str]
    maximize: bool = True
    eligible: Mapping[str, str] | None = None
    feasible: Mapping[str, Mapping[Hashable, str]] | None = None
    missing: str = "drop"
    weights: str | None = None
    cluster: str | None = None
    functions: Mapping[str, Any] | None = None
    family: str | None = None
    horizon: float | None = None
    stage_times: Mapping[str, str | float] | None = None
    propensity: Any = None
    dropout_model: Any = None
    imputations: int = 20

    def __post_init__(self) -> None:
        if isinstance(self.treatments, Set):
            raise TypeError("treatments must be in the order of the stages, which a set has not.")
        if not np.iterable(self.treatments):
            raise TypeError(f"treatments must name each stage's column, not {self.treatments!r}.")
        check_choice("maximize", self.maximize, (True, False))
        check_choice("missing", self.missing, ("drop", "raise", "impute"))
        if self.imputations not in range(2, MOST_IMPUTATIONS + 1):
            raise ValueError(
                f"imputations must be a whole number from 2 to {MOST_IMPUTATIONS}, not "
                f"{self.imputations!r}."
            )
        if self.imputations != TrialOptions.imputations and self.missing != "impute":
            raise ValueError("imputations= is for missing='impute'.")
        check_choice("family", self.family, (*FAMILIES, None))
        horizon = 1 if self.horizon is None else self.horizon
        if isinstance(horizon, bool) or not isinstance(horizon, Real) or not 0 < horizon < np.inf:
            raise ValueError(f"horizon must be a positive time, not {horizon!r}.")


def is_formula(propensity: object) -> bool:
    return isinstance(propensity, str) and "~" in propensity


def has_propensity_formula(options: TrialOptions) -> bool:
    given = options.propensity
    return any(map(is_formula, given.values() if isinstance(given, Mapping) else [given]))


def treatment_names(options: TrialOptions) -> tuple[str, ...]:
    names = options.treatments
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True)
class Trial:
    """``weights`` have mean 1, and ``needs`` marks the rows that any regression may use.

    ``dropout`` has each stage's weight for staying observed, if it has a model of its own.
    """

    table: Table
    options: TrialOptions
    outcome: Outcome
    treatments: tuple[Treatment, ...]
    histories: tuple[History, ...]
    weights: Array | None
    clusters: Array | None
    needs: Mapping[str, Array]
    censoring: Censoring | None = None
    dropout: Sequence[Refitted | None] | None = None
    warned: set[str] = field(default_factory=set)

    @property
    def direction(self) -> int:
        """+1 when larger outcomes are better, and −1 when smaller ones are."""
        return 1 if self.options.maximize else -1

    @property
    def functions(self) -> Mapping[str, Any]:
        return self.options.functions or {}

    @property
    def missing(self) -> str:
        return self.options.missing

    @property
    def base_weights(self) -> Array:
        return np.ones(len(self.table)) if self.weights is None else self.weights

    def staying_weight(self, stage: int) -> Refitted | None:
        """For censoring or dropout after the stage's treatment; zero for those then lost."""
        weights = self.censoring.weights if self.censoring else self.dropout
        return weights[stage - 1] if weights else None

    def parse(self, text: str) -> Formula:
        formula = _parse(text, self.table, self.options)
        if self.outcome.family == POISSON and formula.outcome == self.outcome.variable:
            # They are the outcome's exposure.
            formula = replace(formula, offsets=())
        # Several regressions may read one formula.
        for message in formula.warnings:
            if message not in self.warned:
                self.warned.add(message)
                warn(message)
        return formula

    def by_treatment(self, option: str, given: Any) -> dict[str, Any]:
        """An option's dict, keyed by the treatments' names."""
        return _by_treatment(option, given, self.options.treatments, self.table)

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

    def has_patients_of(self, other: "Trial") -> bool:
        """Whether both hold the same rows in the same order, whatever their labels."""
        pairs = zip(_groupings(self), _groupings(other), strict=True)
        has_index = self.table.frame.index.equals(other.table.frame.index)
        return has_index and all(np.array_equal(*pair) for pair in pairs)

    def units(self, rows: Array) -> Units:
        """The patients or clusters of these rows, numbered in the order given."""
        return Units.of(rows, len(self.table), self.clusters, self.weights)


def _groupings(trial: Trial) -> list[Array]:
    clusters = np.zeros(len(trial.table)) if trial.clusters is None else trial.clusters
    first_arms = trial.treatments[0].arms
    return [pd.factorize(first_arms)[0], pd.factorize(clusters)[0], trial.base_weights]


def read_trial(table: Table, formulas: Sequence[str], given: TrialOptions) -> Trial:
    """``formulas`` holds the main one of each stage, or of the last stages."""
    names, functions = tuple(map(table.spelling, treatment_names(given))), given.functions or {}
    # Copies, so that changing an argument afterwards cannot change the fit.
    options = TrialOptions(
        treatments=names,
        maximize=given.maximize,
        eligible=copy.deepcopy(given.eligible),
        feasible=copy.deepcopy(given.feasible),
        missing=given.missing,
        weights=table.spelling(given.weights),
        cluster=table.spelling(given.cluster),
        functions=dict(functions),
        family=given.family,
        horizon=given.horizon,
        stage_times=copy.deepcopy(given.stage_times),
        propensity=copy.deepcopy(given.propensity),
        dropout_model=copy.deepcopy(given.dropout_model),
        imputations=given.imputations,
    )
    if len(set(names)) < len(names):
        raise ValueError(f"treatments names one column twice: {quote(names)}.")
    eligible = _by_treatment("eligible", options.eligible or {}, names, table)
    feasible = _by_treatment("feasible", options.feasible or {}, names, table)
    with naming(f"Stage-{len(names)} model"):
        outcome = _read_outcome(table, formulas, options)
    if eligible.get(names[0]) or feasible.get(names[0]):
        raise ValueError(
            "eligible= and feasible= are for later stages. Analyse patients who had other first "
            "options separately."
        )
    with naming("Stage-1 treatment"):
        first, history = read_first_treatment(names[0], table)
    enrolled = (first.arms >= 0) | outcome.present
    if outcome.follow_up and (gaps := np.sum(enrolled & ~outcome.follow_up.is_recorded)):
        raise ValueError(
            f"{outcome.variable.label} is missing in {count(gaps)}, and dropping them could bias "
            "the result. Censor each at the last time that they were known to have had no event."
        )
    weights = None if options.weights is None else _read_weights(table, options.weights, enrolled)
    clusters = None if options.cluster is None else _read_clusters(table, options.cluster, enrolled)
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
                outcome=outcome,
                clusters=clusters,
                later_treatments=names[stage:],
            )
        treatments.append(treatment)
        histories.append(history)
    needs = {} if weights is None else {"weight of zero": weights > 0}
    trial = Trial(
        table, options, outcome, tuple(treatments), tuple(histories), weights, clusters, needs
    )
    return _with_censoring(trial, outcome.follow_up, formulas) if outcome.follow_up else trial


def _read_outcome(table: Table, formulas: Sequence[str], options: TrialOptions) -> Outcome:
    formula, functions = _parse(formulas[-1], table, options), options.functions or {}
    variable, names = formula.outcome, options.treatments
    if variable is None:
        raise ValueError(f"the formula needs the outcome on its left: 'y {formulas[-1]}'.")
    if not variable.is_survival:
        if options.horizon is not None or options.stage_times is not None:
            raise ValueError("horizon= and stage_times= are for an outcome Surv(time, event).")
        has_rewards = any(split_sides(text)[0] for text in formulas[:-1])
        outcome = read_outcome(table, formula, functions, options.family, has_rewards=has_rewards)
        exposures = formula.offsets if outcome.family == POISSON else ()
        present_rows([variable, *exposures], table, functions, options.missing)
        return outcome
    times = _by_treatment("stage_times", options.stage_times or {}, names, table)
    by_stage = {stage: times[name] for stage, name in enumerate(names[1:], 2) if name in times}
    follow_up = read_follow_up(table, variable, functions, options.horizon, by_stage)
    if set(times) != set(names[1:]):
        raise ValueError(
            f"with Surv(), stage_times= gives the time of each treatment after the first, as in "
            f'{{"{names[-1]}": "time2"}}. Here that is {quote(names[1:]) or "none"}.'
        )
    return survival_outcome(variable, follow_up, options.family)


def _with_censoring(trial: Trial, follow_up: FollowUp, formulas: Sequence[str]) -> Trial:
    """Those who were due a treatment and did not have it are lost then, whatever followed."""
    table, present = trial.table, trial.outcome.present.copy()
    starts, covariates = [], []
    history: dict[Hashable, Array] = {}
    for stage, text in enumerate(formulas, start=1):
        is_due, view = trial.histories[stage - 1].eligible, trial.histories[stage - 1].table
        starts.append(np.where(is_due, follow_up.decision_times(table, stage), np.inf))
        present &= ~is_due | (trial.treatment(stage).arms >= 0)
        with naming(f"Stage-{stage} model"):
            columns = _parse(text, table, trial.options).columns
            known = [name for name in columns if name not in trial.options.treatments]
            history |= {name: view[name].as_numbers() for name in known}
        covariates.append(np.hstack([np.empty((len(table), 0)), *history.values()]))
    censoring = model_censoring(
        follow_up, np.array(starts), trial.treatments, covariates, trial.base_weights
    )
    outcome = replace(trial.outcome, values=trial.outcome.values * present, present=present)
    if np.ptp(outcome.observed) == 0:
        raise ValueError(f"{outcome.label} is the same for all. Choose another horizon.")
    return replace(trial, outcome=outcome, censoring=censoring)


def _by_treatment(option: str, given: Any, names: Sequence[str], table: Table) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not set(map(table.spelling, given)) <= set(names):
        raise ValueError(f"{option} must be a dict with keys among {quote(names)}, not {given!r}.")
    return {table.spelling(name): each for name, each in given.items()}


def _parse(text: str, table: Table, options: TrialOptions) -> Formula:
    columns, bookkeeping = table.frame.columns, (options.weights, options.cluster)
    formula = parse_formula(text, columns, options.functions or {}, not_in_dot=bookkeeping)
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
