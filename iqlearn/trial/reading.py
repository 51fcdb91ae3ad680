"""Reading a frame and the user's options into a trial."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from iqlearn.common import Array, count, naming, quote
from iqlearn.core.families import POISSON
from iqlearn.formula.column import check_identifiers
from iqlearn.formula.encoder import term_columns
from iqlearn.formula.rows import present_rows
from iqlearn.formula.table import Table
from iqlearn.formula.terms import Variable, bare, split_sides
from iqlearn.formula.variable import complete
from iqlearn.reporting.display_names import read_labels
from iqlearn.trial.assignment import logged_propensities
from iqlearn.trial.censoring import model_censoring
from iqlearn.trial.enrolment import Enrolment
from iqlearn.trial.follow_up import FollowUp, read_follow_up
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.outcome_types import read_outcome, survival_outcome
from iqlearn.trial.treatments import read_first_treatment, read_later_treatment
from iqlearn.trial.trial import Trial, TrialOptions, keyed_by_treatment, parse_in, treatment_names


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
        labels=read_labels(given.labels),
        order=table.spelling(given.order),
        drift=given.drift,
    )
    if len(set(names)) < len(names):
        raise ValueError(f"treatments names one column twice: {quote(names)}.")
    eligible = keyed_by_treatment("eligible", options.eligible or {}, names, table)
    feasible = keyed_by_treatment("feasible", options.feasible or {}, names, table)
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
    if options.order is not None:
        propensities = logged_propensities(trial, options.propensity)
        return replace(
            trial, enrolment=Enrolment.read(table, options.order, enrolled, propensities)
        )
    return _with_censoring(trial, outcome.follow_up, formulas) if outcome.follow_up else trial


def _read_outcome(table: Table, formulas: Sequence[str], options: TrialOptions) -> Outcome:
    formula, functions = parse_in(formulas[-1], table, options), options.functions or {}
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
    times = keyed_by_treatment("stage_times", options.stage_times or {}, names, table)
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
            formula = parse_in(text, table, trial.options)
            known = [name for name in formula.columns if name not in trial.options.treatments]
            history |= {name: view[name].as_numbers() for name in known}
            for variable in formula.variables:
                if not variable.is_column and set(variable.columns) <= set(known):
                    history[variable] = _as_numbers(variable, view, is_due, trial)
        covariates.append(np.hstack([np.empty((len(table), 0)), *history.values()]))
    censoring = model_censoring(
        follow_up, np.array(starts), trial.treatments, covariates, trial.base_weights
    )
    outcome = replace(trial.outcome, values=trial.outcome.values * present, present=present)
    if np.ptp(outcome.observed) == 0:
        raise ValueError(f"{outcome.label} is the same for all. Choose another horizon.")
    return replace(trial, outcome=outcome, censoring=censoring)


def _as_numbers(variable: Variable, table: Table, among: Array, trial: Trial) -> Array:
    """(n, k): a term such as a square or a spline, zero where it is unknown."""
    rows = among & complete([variable], table, trial.functions)
    if variable.is_offset or not rows.any():
        return np.empty((len(table), 0))
    return term_columns((variable,), table, rows, trial.functions)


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
