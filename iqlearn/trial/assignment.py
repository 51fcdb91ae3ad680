"""Each patient's propensity for each treatment: known, logged in a column, counted or modelled."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from iqlearn.common import Array, count, naming, quote
from iqlearn.core.groups import patterns
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.probabilities import InverseProbability, LogitStep, SharesStep
from iqlearn.core.row_weights import KnownWeight, RowWeight, WeightProduct
from iqlearn.core.steps import Fits
from iqlearn.formula.labels import key
from iqlearn.formula.terms import Variable, split_sides
from iqlearn.trial.calibration import check_propensities
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.stage_design import design_regression
from iqlearn.trial.trial import Trial


@dataclass(frozen=True)
class Assignment:
    """One stage's (n, J) ``propensities`` in the data, missing where unknown or not applicable.

    ``weight`` is one over that of the treatment received, as a function of any step that fits it.
    """

    propensities: Array
    weight: RowWeight


def read_assignments(
    trial: Trial, given: Any, rewards: Sequence[Outcome | None], fits: Fits
) -> list[Assignment]:
    names = trial.options.treatments
    if not isinstance(given, Mapping):
        if isinstance(given, str) and sum(bool(each.labels) for each in trial.treatments) > 1:
            raise ValueError(
                f"propensity must say which treatment {given!r} is for: {{{names[0]!r}: ...}}."
            )
        given = dict.fromkeys(names, given)
    given, assignments = trial.by_treatment("propensity", given), []
    for stage, name in enumerate(names, start=1):
        with naming(f"Propensity of {name!r}"):
            later = [reward.variable for reward in rewards[stage - 1 :] if reward]
            assignments.append(_read_stage(trial, stage, given.get(name), later, fits))
    return assignments


def describe_propensity(given: Any) -> str:
    if isinstance(given, Mapping) and not all(isinstance(each, Real) for each in given.values()):
        return "; ".join(f"{name}: {describe_propensity(each)}" for name, each in given.items())
    return "the observed shares" if given is None else str(given)


def _read_stage(
    trial: Trial, stage: int, given: Any, later_rewards: Sequence[Variable], fits: Fits
) -> Assignment:
    treatment, history = trial.treatment(stage), trial.histories[stage - 1]
    options = history.eligible[:, None] & np.ones(len(treatment.labels), dtype=bool)
    if history.feasible is not None:
        options &= history.feasible
    is_treated = (treatment.arms >= 0) & options.any(axis=1) & (trial.base_weights > 0)
    treated, has_one_option = np.flatnonzero(is_treated), options.sum(axis=1, keepdims=True) == 1
    if not len(treated):
        return Assignment(np.zeros(options.shape), WeightProduct([]))
    if given is None or (isinstance(given, str) and "~" in given):
        if given is None:
            estimated = _observed_shares(trial, stage, options, is_treated, fits)
        else:
            estimated = _modelled(trial, stage, given, options, later_rewards, fits)
        propensities = np.where(has_one_option, options, estimated.propensities)
        return Assignment(propensities, estimated.weight)

    if isinstance(given, Real):
        propensities = _equal(float(given), options)
    elif isinstance(given, Mapping):
        propensities = _by_label(given, treatment.labels, options)
    elif isinstance(given, str):
        if history.table[given].kind != "number":
            raise ValueError(f"{given!r} must hold the probability of the treatment received.")
        propensities = _recorded(history.table[given].values, treatment.arms, options, treated)
    else:
        raise TypeError(
            f"A propensity is a number, a dict, a formula or a column name, not {given!r}."
        )
    propensities, received = np.where(has_one_option, options, propensities), np.ones(len(options))
    received[treated] = propensities[treated, treatment.arms[treated]]
    if bad := np.count_nonzero((received <= 0) | (received > 1)):
        raise ValueError(
            f"it is zero, or no probability, for the treatment that {count(bad, 'patient')} "
            "received."
        )
    check_propensities(trial, treatment, given, propensities, options, treated)
    return Assignment(propensities, KnownWeight(1 / np.nan_to_num(received, nan=1)))


def _recorded(received: Array, arms: Array, options: Array, treated: Array) -> Array:
    """The other treatments' are known only if there is one other, or nothing is left for them."""
    is_implied = (options.sum(axis=1) == 2) | (received == 1)
    propensities = np.full(options.shape, np.nan)
    propensities[treated] = (np.where(is_implied, 1 - received, np.nan)[:, None] * options)[treated]
    propensities[treated, arms[treated]] = received[treated]
    return propensities


def _observed_shares(
    trial: Trial, stage: int, options: Array, is_treated: Array, fits: Fits
) -> Assignment:
    """Within each pattern of earlier treatments and feasible ones."""
    strata = patterns(*(earlier.arms for earlier in trial.treatments[: stage - 1]), options)
    received = trial.treatment(stage).arms == np.arange(options.shape[1])[:, None]
    step = SharesStep(received & is_treated, 1.0, strata)
    return Assignment(step.probabilities(fits)[0].T, InverseProbability(step))


def _equal(probability: float, options: Array) -> Array:
    sizes = options.sum(axis=1, keepdims=True)
    for size in np.unique(sizes[sizes > 1]):
        if abs(probability - 1 / size) > 0.005:
            raise ValueError(
                f"a bare number means equal allocation, but {probability:g} is not that among "
                f"{size} treatments. Give the probability of each label, as a dict."
            )
    return np.asarray(options / np.maximum(sizes, 1))


def _by_label(
    given: Mapping[Hashable, float], labels: tuple[Hashable, ...], options: Array
) -> Array:
    given = {key(label): each for label, each in given.items()}
    labels = tuple(map(key, labels))
    if not set(labels) <= set(given):
        raise ValueError(f"it needs a probability for each of {quote(labels)}, not {quote(given)}.")
    propensities = options * np.array([given[label] for label in labels], dtype=float)
    totals = propensities.sum(axis=1, keepdims=True)
    # They may sum to 1 over all labels, or over each patient's feasible ones.
    sums_to_one = np.allclose(totals[options.sum(axis=1) > 1], 1, atol=0.011)
    if not sums_to_one and not np.isclose(sum(given[label] for label in labels), 1, atol=0.011):
        raise ValueError(f"the probabilities must sum to 1: {dict(given)}.")
    return np.asarray(propensities / np.where(totals > 0, totals, 1))


def _modelled(
    trial: Trial,
    stage: int,
    formula: str,
    options: Array,
    later_rewards: Sequence[Variable],
    fits: Fits,
) -> Assignment:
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
    propensities, weights = np.full(options.shape, np.nan), []
    unweighting = 1 / np.where(sample.used, trial.base_weights, 1)
    for each in np.unique(pattern[sample.used]):
        members, terms = sample.features.covered & (pattern == each), sample.features.main
        rows = members & sample.used
        arms = np.unique(sample.arms[rows])
        propensities[members] = np.isin(np.arange(options.shape[1]), arms)
        if len(arms) > 1:
            received = (sample.arms == arms[:, None]) & rows
            step = LogitStep(received, unweighting, terms, LeastSquares(terms, rows))
            propensities[np.ix_(members, arms)] = step.probabilities(fits)[0].T[members]
            weights.append(InverseProbability(step))
    return Assignment(propensities, WeightProduct(weights))
