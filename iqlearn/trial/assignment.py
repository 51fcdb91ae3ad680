"""Each patient's chance of each treatment: known, recorded in a column, counted or modelled."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from iqlearn.common import Array, count, naming, quote
from iqlearn.core.families import BINOMIAL
from iqlearn.core.groups import patterns
from iqlearn.core.least_squares import LeastSquares
from iqlearn.formula.labels import key
from iqlearn.formula.terms import Variable, split_sides
from iqlearn.trial.calibration import check_propensities
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.stage_design import design_regression
from iqlearn.trial.trial import Trial


def read_propensities(trial: Trial, given: Any, rewards: Sequence[Outcome | None]) -> list[Array]:
    """For each stage (n, J) chances, missing where they are unknown or do not apply."""
    names = [each.name for each in trial.treatments]
    if not isinstance(given, Mapping):
        if isinstance(given, str) and sum(bool(each.labels) for each in trial.treatments) > 1:
            raise ValueError(
                f"propensity must say which treatment {given!r} is for: {{{names[0]!r}: ...}}."
            )
        given = dict.fromkeys(names, given)
    given = trial.by_treatment("propensity", given)
    chances = []
    for stage, name in enumerate(names, start=1):
        with naming(f"Propensity of {name!r}"):
            later = [each.variable for each in rewards[stage - 1 :] if each]
            chances.append(_read_stage(trial, stage, given.get(name), later))
    return chances


def describe_propensity(given: Any) -> str:
    if isinstance(given, Mapping) and not all(isinstance(each, Real) for each in given.values()):
        return "; ".join(f"{name}: {describe_propensity(each)}" for name, each in given.items())
    return "the observed shares" if given is None else str(given)


def _read_stage(trial: Trial, stage: int, given: Any, later_rewards: Sequence[Variable]) -> Array:
    treatment, history = trial.treatment(stage), trial.histories[stage - 1]
    options = history.eligible[:, None] & np.ones(len(treatment.labels), dtype=bool)
    options &= True if history.feasible is None else history.feasible
    treated = np.flatnonzero((treatment.arms >= 0) & options.any(axis=1) & (trial.base_weights > 0))
    if not len(treated):
        return np.zeros(options.shape)
    if given is None:
        chances = _observed_shares(trial, stage, options, treated)
    elif isinstance(given, Real):
        chances = _equal(float(given), options)
    elif isinstance(given, Mapping):
        chances = _by_label(given, treatment.labels, options)
    elif isinstance(given, str) and "~" in given:
        chances = _modelled(trial, stage, given, options, later_rewards)
    elif isinstance(given, str):
        if history.table[given].kind != "number":
            raise ValueError(f"{given!r} must hold the probability of the treatment received.")
        chances = _recorded(history.table[given].values, treatment.arms, options, treated)
    else:
        raise TypeError(
            f"A propensity is a number, a dict, a formula or a column name, not {given!r}."
        )
    chances = np.where(options.sum(axis=1, keepdims=True) == 1, options, chances)
    received = chances[treated, treatment.arms[treated]]
    if bad := np.count_nonzero((received <= 0) | (received > 1)):
        raise ValueError(
            f"it is zero, or no probability, for the treatment that {count(bad, 'patient')} "
            "received."
        )
    if given is not None and not (isinstance(given, str) and "~" in given):
        check_propensities(trial, treatment, given, chances, options, treated)
    return chances


def _recorded(received: Array, arms: Array, options: Array, treated: Array) -> Array:
    """The other treatments' are known only if there is one other, or nothing is left for them."""
    is_implied = (options.sum(axis=1) == 2) | (received == 1)
    chances = np.full(options.shape, np.nan)
    chances[treated] = (np.where(is_implied, 1 - received, np.nan)[:, None] * options)[treated]
    chances[treated, arms[treated]] = received[treated]
    return chances


def _observed_shares(trial: Trial, stage: int, options: Array, treated: Array) -> Array:
    """Within each pattern of earlier treatments and feasible ones."""
    stratum = patterns(*(each.arms for each in trial.treatments[: stage - 1]), options)
    totals = np.zeros((stratum.max() + 1, options.shape[1]))
    cells = stratum[treated], trial.treatment(stage).arms[treated]
    np.add.at(totals, cells, trial.base_weights[treated])
    sizes = totals.sum(axis=1, keepdims=True)
    return np.asarray((totals / np.where(sizes > 0, sizes, np.nan))[stratum])


def _equal(chance: float, options: Array) -> Array:
    sizes = options.sum(axis=1, keepdims=True)
    if len(
        others := np.unique(
            sizes[(sizes > 1) & (np.abs(chance - 1 / np.maximum(sizes, 1)) > 0.005)]
        )
    ):
        raise ValueError(
            f"a bare number means equal allocation, but {chance:g} is not that among {others[0]} "
            "treatments. Give the probability of each label, as a dict."
        )
    return np.asarray(options / np.maximum(sizes, 1))


def _by_label(
    given: Mapping[Hashable, float], labels: tuple[Hashable, ...], options: Array
) -> Array:
    given = {key(label): each for label, each in given.items()}
    labels = tuple(map(key, labels))
    if not set(labels) <= set(given):
        raise ValueError(f"it needs a probability for each of {quote(labels)}, not {quote(given)}.")
    chances = options * np.array([given[label] for label in labels], dtype=float)
    totals = chances.sum(axis=1, keepdims=True)
    # They may sum to 1 over all labels, or over each patient's feasible ones.
    sums_to_one = np.allclose(totals[options.sum(axis=1) > 1], 1, atol=0.011)
    if not sums_to_one and not np.isclose(sum(given[label] for label in labels), 1, atol=0.011):
        raise ValueError(f"the probabilities must sum to 1: {dict(given)}.")
    return np.asarray(chances / np.where(totals > 0, totals, 1))


def _modelled(
    trial: Trial, stage: int, formula: str, options: Array, later_rewards: Sequence[Variable]
) -> Array:
    """A logistic or multinomial regression within each pattern of feasible treatments.

    It is unweighted, as it describes how the sampled patients were treated.
    """
    name, (left, right) = trial.treatment(stage).name, split_sides(formula)
    if left and trial.table.spelling(left.strip("`")) != name:
        raise ValueError(f"{formula!r} is a model of {left!r}. Start it with '~'.")
    design = design_regression(
        "its model", trial, stage, f"~ {right}", is_q=False, later_rewards=later_rewards
    )
    sample, pattern = design.sample, patterns(options)
    if sample.features.contrast.size:
        raise ValueError(f"{name!r} cannot predict itself. Leave it out of {formula!r}.")
    chances = np.full(options.shape, np.nan)
    for each in np.unique(pattern[sample.used]):
        members = sample.features.covered & (pattern == each)
        rows = members & sample.used
        arms = np.unique(sample.arms[rows])
        solver = LeastSquares(sample.features.main.copy(), rows)
        terms = sample.features.main[members]
        chances[members] = 0
        if len(arms) == 1:
            fitted = np.ones((len(terms), 1))
        elif len(arms) == 2:
            coef, _ = BINOMIAL.solve(solver, 1.0 * rows[None], (sample.arms == arms[1])[None], None)
            fitted = special.expit(np.outer(terms @ coef[0], [-1, 1]))
        else:
            fitted = _multinomial(solver, sample.arms[rows], rows, terms)
        chances[np.ix_(members, arms)] = fitted
    return chances


def _multinomial(solver: LeastSquares, arms: Array, rows: Array, terms: Array) -> Array:
    from statsmodels.discrete.discrete_model import MNLogit

    scale = np.sqrt(rows.sum())
    # Unlike Newton's method, BFGS survives a group that never had some treatment.
    options = {"gtol": 1e-9, "maxiter": 500, "skip_hessian": True, "warn_convergence": False}
    with np.errstate(all="ignore"):
        fit = MNLogit(arms, solver.basis[rows] * scale).fit(method="bfgs", disp=False, **options)
    log_odds = np.insert(terms @ solver.to_coef @ fit.params * scale, 0, 0, axis=1)
    return np.asarray(special.softmax(log_odds, axis=1))
