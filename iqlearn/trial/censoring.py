"""Each stage's weights for censoring (Goldberg and Kosorok, Annals of Statistics 40, 2012).

A patient's spell in a stage runs from its treatment to the next decision, the event or the horizon.
Censoring is modelled within each path of treatments, and on the models' columns if they predict it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from decimal import ROUND_DOWN, Context

import numpy as np

from iqlearn.common import SUGGESTIVE, Array
from iqlearn.core.association import association_pvalue
from iqlearn.core.censoring_weights import CensoringStep, CensoringWeight, Spells
from iqlearn.core.groups import crossed, indicators, patterns
from iqlearn.core.kaplan_meier import KaplanMeier
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.steps import Fits
from iqlearn.trial.eligibility import Treatment
from iqlearn.trial.follow_up import FollowUp

# Follow-up is too thin when the patients who are left must each stand for more than this share of
# their group, and they are fewer than this.
_LARGEST_SHARE, _FEWEST = 0.05, 5


@dataclass(frozen=True)
class Censoring:
    """By stage: the ``starts`` (stages, n) of those due its treatment, else +∞; and its weights.

    ``depends_on`` is what the data show censoring to depend on, besides the first treatment.
    """

    starts: Array
    weights: Sequence[CensoringWeight]
    depends_on: Sequence[str]


def model_censoring(
    follow_up: FollowUp,
    starts: Array,
    treatments: Sequence[Treatment],
    covariates: Sequence[Array],
    weights: Array,
) -> Censoring:
    """``covariates`` holds each stage's (n, k) history."""
    arms = np.array([np.where(weights > 0, treatment.arms, -1) for treatment in treatments])
    horizon = follow_up.horizon
    while (limit := _thin_from(follow_up, starts, arms, horizon)) < horizon:
        horizon = _rounded_down(limit)
    if horizon < follow_up.horizon:
        advice = f"A horizon of {horizon:g} would do." if horizon else "No horizon would do."
        raise ValueError(
            f"Follow-up is too thin for a horizon of {follow_up.horizon:g}: in some arm or stage, "
            f"too few patients are left to stand for those who were censored. {advice}"
        )
    by_path = _spells(follow_up, starts, arms, horizon)
    causes, fitted = ["the later treatments"] if _differs_by_path(by_path, arms[0]) else [], []
    for stage, spells in enumerate(map(_pooled_if_needed, by_path), start=1):
        terms = _predictors(spells, covariates[stage - 1], weights)
        if terms is not None:
            causes.append(f"the stage-{stage} covariates")
        fitted.append(CensoringWeight.of(CensoringStep(spells, terms), weights))
    return Censoring(starts, fitted, causes)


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
    """A small path can run out of patients. It borrows from the others, if they are alike."""
    if _stranded_from(spells) == np.inf:
        return spells
    pooled = replace(spells, strata=np.minimum(spells.strata, 0))
    return pooled if pooled.log_rank_pvalue(spells.strata) >= SUGGESTIVE else spells


def _stranded_from(spells: Spells) -> float:
    """The first time at which a stratum's last patient is censored, and much of it with them."""
    ones = np.ones((1, len(spells.end)))
    weights, first = Fits(ones)[CensoringStep(spells)].coef[0], np.inf
    for rows in (spells.strata == each for each in np.unique(spells.strata[spells.strata >= 0])):
        last = spells.end[rows].max()
        is_last_censored = spells.is_censored[rows & (spells.end == last)].any()
        if is_last_censored and weights[rows].mean() < 1 - _LARGEST_SHARE:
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


def _differs_by_path(by_stage: Sequence[Spells], first_arms: Array) -> bool:
    """The log-rank test between stages and their paths, within each first treatment."""
    start, end, is_censored, strata = (
        np.concatenate([getattr(spells, each.name) for spells in by_stage])
        for each in fields(Spells)
    )
    stages, first_arms = (
        np.indices((len(by_stage), len(first_arms)))[0],
        np.resize(first_arms, len(end)),
    )
    whole = Spells(start, end, is_censored, first_arms)[strata >= 0]
    return whole.log_rank_pvalue(patterns(stages.ravel(), strata)[strata >= 0]) < SUGGESTIVE


def _predictors(spells: Spells, covariates: Array, weights: Array) -> Array | None:
    """The covariates, or else each stratum's own copy too, as far as they predict censoring."""
    rows = spells.strata >= 0
    if not spells.is_censored.any():
        return None
    strata, terms = indicators(spells.strata[rows]), None
    given = strata
    for columns in (covariates[rows], crossed(covariates[rows], spells.strata[rows])):
        resid = CensoringStep(spells, terms).martingale_residuals(weights[None])[0, rows, None]
        if association_pvalue(resid, columns, given, weights[rows]) < SUGGESTIVE:
            basis = LeastSquares(np.hstack([strata, columns]), rows[rows]).basis
            terms = np.zeros((len(rows), basis.shape[1] - strata.shape[1]))
            terms[rows] = basis[:, strata.shape[1] :] * np.sqrt(rows.sum())
            given = np.hstack([strata, columns])
    return terms
