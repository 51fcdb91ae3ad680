"""Each stage's weights for censoring (Goldberg and Kosorok, Annals of Statistics 40, 2012).

A patient's spell in a stage runs from its treatment to the next decision, the event or the horizon.
By default, each path of treatments has its own baseline hazard and slopes on the history so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_DOWN, Context
from typing import cast

import numpy as np

from iqlearn.common import Array
from iqlearn.core.censoring_weights import CensoringStep, CensoringWeight, Spells
from iqlearn.core.groups import crossed, indicators, patterns
from iqlearn.core.kaplan_meier import KaplanMeier
from iqlearn.core.least_squares import basis_beyond
from iqlearn.core.row_weights import Refitted
from iqlearn.core.steps import Fits
from iqlearn.trial.eligibility import Treatment
from iqlearn.trial.follow_up import FollowUp

# Follow-up is too thin if so few are left that each must stand for over this share of an arm.
_FEWEST, _LARGEST_SHARE = 5, 0.1
# It is too if the weights fall short of a group's size by this share. A horizon that is offered in
# its place must do better.
_SHORTFALL, _SAFE_SHORTFALL = 0.05, 0.01
# The prior SD of all that the paths' own slopes add to the log hazard. They are many, and would
# overfit a small trial under the prior of the shared slopes.
_PATH_SD = 0.5


@dataclass(frozen=True)
class Censoring:
    """By stage: the ``starts`` (stages, n) of those due its treatment, else +∞; spells and weights.

    ``paths`` number each stage's paths of treatments, which are the strata of its spells unless
    those are pooled. A stage ``is_adjusted`` if its model has terms.
    """

    starts: Array
    paths: Sequence[Array]
    spells: Sequence[Spells]
    weights: Sequence[Refitted]
    is_adjusted: Sequence[bool]

    def with_terms(self, stage: int, columns: Array, base_weights: Array) -> "Censoring":
        """With Cox's model on these (n, k) columns for one stage, in place of the default."""
        spells, weights, is_adjusted = self.spells[stage - 1], [*self.weights], [*self.is_adjusted]
        weights[stage - 1] = _fitted(spells, self.paths[stage - 1], columns, base_weights)
        if _shortfall(spells, weights[stage - 1], base_weights) > _SHORTFALL:
            raise ValueError(
                "some kind of patient could not be followed to the horizon, so no weights can "
                "represent them. Choose an earlier horizon."
            )
        is_adjusted[stage - 1] = bool(columns.size)
        return replace(self, weights=weights, is_adjusted=is_adjusted)


def model_censoring(
    follow_up: FollowUp,
    starts: Array,
    treatments: Sequence[Treatment],
    covariates: Sequence[Array],
    weights: Array,
) -> Censoring:
    """``covariates`` holds each stage's (n, k) history, which may have no columns."""
    arms = np.array([np.where(weights > 0, treatment.arms, -1) for treatment in treatments])
    horizon, allowed = follow_up.horizon, _SHORTFALL
    while horizon:
        if (limit := _thin_from(follow_up, starts, arms, horizon)) >= horizon:
            censoring = _model(follow_up, starts, arms, covariates, weights, horizon)
            pairs = zip(censoring.spells, censoring.weights, strict=True)
            if not (thin := [s for s, weight in pairs if _shortfall(s, weight, weights) > allowed]):
                break
            limit = np.quantile(thin[0].end[thin[0].is_censored], 0.8, method="lower").item()
            allowed = _SAFE_SHORTFALL
        horizon = _rounded_down(limit)
    if horizon < follow_up.horizon:
        advice = f"A horizon of {horizon:g} would do." if horizon else "No horizon would do."
        raise ValueError(
            f"Follow-up is too thin for a horizon of {follow_up.horizon:g}: in some arm, stage or "
            f"kind of patient, too few are left to stand for those who were censored. {advice}"
        )
    return censoring


def has_terms(weight: Refitted) -> bool:
    """Whether a stage's weight is from Cox's model."""
    return cast(CensoringWeight, weight.weight).step.terms is not None


def _shortfall(spells: Spells, weight: Refitted, base_weights: Array) -> float:
    """Under Cox's model, the share of a stage's patients whom the weights do not represent.

    Overfitting alone can cost a patient for each coefficient, so those are not counted.
    """
    rows, terms = spells.strata >= 0, cast(CensoringWeight, weight.weight).step.terms
    if terms is None:
        return 0.0
    mean_weight = np.average(weight.fitted[rows], weights=base_weights[rows])
    return float(1 - mean_weight - terms.shape[1] / rows.sum())


def _model(
    follow_up: FollowUp,
    starts: Array,
    arms: Array,
    covariates: Sequence[Array],
    weights: Array,
    horizon: float,
) -> Censoring:
    by_path = _spells(follow_up, starts, arms, horizon)
    paths, by_stage = [each.strata for each in by_path], list(map(_pooled_if_needed, by_path))
    fitted = [
        _fitted(spells, own_paths, history, weights, slopes_by_path=True)
        for spells, own_paths, history in zip(by_stage, paths, covariates, strict=True)
    ]
    at_risk = (history[own >= 0] for history, own in zip(covariates, paths, strict=True))
    is_adjusted = [bool(np.any(history != history[:1])) for history in at_risk]
    return Censoring(starts, paths, by_stage, fitted, is_adjusted)


def _fitted(
    spells: Spells, paths: Array, columns: Array, weights: Array, *, slopes_by_path: bool = False
) -> Refitted:
    """The weights from Cox's model on what the paths and columns add to the strata."""
    rows = spells.strata >= 0
    if not spells.is_censored.any():
        return Refitted.of(CensoringWeight(CensoringStep(spells)), weights)
    strata, shared = indicators(spells.strata), np.hstack([indicators(paths), columns])
    terms = basis_beyond(shared, strata, rows)
    if slopes_by_path and terms.size:
        deviations = basis_beyond(crossed(columns, paths), np.hstack([strata, shared]), rows)
        prior_sd = _PATH_SD / np.sqrt(max(deviations.shape[1], 1))
        terms = np.hstack([terms, prior_sd * deviations])
    step = CensoringStep(spells, terms * np.sqrt(rows.sum()) if terms.size else None)
    return Refitted.of(CensoringWeight(step), weights)


def _spells(follow_up: FollowUp, starts: Array, arms: Array, horizon: float) -> list[Spells]:
    found = []
    for stage, start in enumerate(starts):
        next_start = starts[stage + 1 :].min(axis=0, initial=np.inf)
        end = np.minimum(np.minimum(next_start, follow_up.time), horizon)
        is_in = (arms[0] >= 0) & (arms[stage] >= 0) & (start < horizon)
        is_censored = is_in & ~follow_up.has_event & (end < np.minimum(next_start, horizon))
        strata = np.where(is_in, patterns(*arms[: stage + 1]), -1)
        found.append(Spells(np.minimum(start, end), end, is_censored, strata))
    return found


def _pooled_if_needed(spells: Spells) -> Spells:
    """If a path runs out of patients, all share a baseline hazard, and the paths become terms."""
    is_stranded = _stranded_from(spells) < np.inf
    return replace(spells, strata=np.minimum(spells.strata, 0)) if is_stranded else spells


def _stranded_from(spells: Spells) -> float:
    """The first time at which a stratum's last patient is censored, and much of it with them."""
    ones = np.ones((1, len(spells.end)))
    weights, first = Fits(ones)[CensoringStep(spells)].coef[0], np.inf
    for rows in (spells.strata == each for each in np.unique(spells.strata[spells.strata >= 0])):
        last = spells.end[rows].max()
        is_last_censored = spells.is_censored[rows & (spells.end == last)].any()
        if is_last_censored and weights[rows].mean() < 1 - _SHORTFALL:
            first = min(first, last)
    return first


def _thin_from(follow_up: FollowUp, starts: Array, arms: Array, horizon: float) -> float:
    by_stage = _spells(follow_up, starts, arms, horizon)
    first = min(_stranded_from(_pooled_if_needed(spells)) for spells in by_stage)
    is_censored = np.any([spells.is_censored for spells in by_stage], axis=0)
    for rows in (arms[0] == each for each in np.unique(arms[0][arms[0] >= 0])):
        time, ones = follow_up.time[rows], np.ones((1, rows.sum()))
        censored_at = time[is_censored[rows]]
        left = len(time) - np.sort(time).searchsorted(censored_at, side="right")
        curve = KaplanMeier(time, follow_up.has_event[rows], -np.inf * ones, ones)
        is_heavy = curve.survival(censored_at) > _LARGEST_SHARE * (left + 1)
        first = censored_at[(left == 0) | (is_heavy & (left < _FEWEST))].min(initial=first)
    return float(first)


def _rounded_down(time: float) -> float:
    """To three digits."""
    return float(Context(prec=3, rounding=ROUND_DOWN).create_decimal(repr(time)))
