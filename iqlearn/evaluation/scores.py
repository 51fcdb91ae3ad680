"""The mean outcome under a regime, by weighting the patients who followed it.

Working backwards from φ = 0, each stage at which a patient was randomised sets

    φ ← Q(d) + w·(reward + φ − Q(d)),    w = 1{A = d} / P(A, and still observed)

The mean of φ is the augmented estimate. The product of the w gives the plain weighted one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from iqlearn.common import Array, NotEstimableError, steps_of
from iqlearn.core.bootstrap import Units
from iqlearn.core.families import fit_logistic
from iqlearn.core.features import Features
from iqlearn.core.least_squares import LeastSquares
from iqlearn.trial.trial import Trial

_PLUGIN_REPS = 400


@dataclass(frozen=True)
class Course:
    """One stage as the weights see it.

    ``ready`` rows were eligible and have the stage's terms. ``factor`` is one over the chance of
    the treatment received and of staying observed, or zero for a patient who was then lost.
    """

    arms: Array
    reward: Array | float
    ready: Array
    factor: Array


def trace_courses(
    trial: Trial,
    features: Sequence[Features | None],
    rewards: Sequence[tuple[Array | float, Array | bool]],
    chances: Sequence[Array],
) -> list[Course]:
    """``rewards`` holds each stage's values, and which are present."""
    size, weights = len(trial.table), trial.base_weights
    courses: list[Course] = []
    observed = np.ones(size, dtype=bool)
    for stage in reversed(range(len(features))):
        terms, history, arms = features[stage], trial.histories[stage], trial.treatments[stage].arms
        reward, has_reward = rewards[stage]
        observed = observed & has_reward
        ready, factor = np.zeros(size, dtype=bool), np.zeros(size)
        if terms is not None:
            ready = terms.covered & (weights > 0) & ((arms >= 0) | (stage > 0))
            treated = ready & (arms >= 0)
            received = chances[stage][np.flatnonzero(treated), arms[treated]]
            if gaps := np.count_nonzero(np.isnan(received)):
                name = trial.treatments[stage].name
                raise NotEstimableError(
                    f"The propensity of {name!r} is missing for {gaps:,} patients."
                )
            covariates = np.hstack([np.ones((size, 1)), terms.main, terms.contrast])
            # Dropout may depend on any model's terms, so those of the earlier stages come too.
            earlier = [
                each.matrix(treatment.arms)
                for each, treatment in zip(features[:stage], trial.treatments, strict=False)
                if each is not None
            ]
            factor = _stay([[covariates, *earlier], [covariates]], ready, treated, weights)
            by_arm = replace(terms, main=covariates, contrast=covariates)
            arms_alone = replace(terms, main=covariates[:, :1], contrast=covariates[:, :1])
            known = observed.copy()
            for members in (treated & each for each in (*trial.later_groups(stage + 1), treated)):
                if (members & ~known).any() and (members & known).any():
                    own = [[each.matrix(arms)] for each in (by_arm, terms, arms_alone)]
                    models = [[*own[0], *earlier], [*own[1], *earlier], *own[1:]]
                    factor[members] *= _stay(models, members, known, weights)[members]
                    known |= members
            if stranded := np.count_nonzero(treated & ~known):
                raise NotEstimableError(
                    f"All {stranded:,} patients of stage {stage + 1} were lost."
                )
            factor[treated] /= received
        courses.insert(0, Course(arms, reward, ready, factor))
        observed = ready | (history.skipped & observed)
    return courses


def _stay(models: Sequence[Sequence[Array]], among: Array, stays: Array, weights: Array) -> Array:
    """One over the chance of staying observed, for the rows ``among`` that did; else zero.

    It takes the richest of the designs in ``models`` that the losses can support, or a constant.
    """
    stays, lost = among & stays, np.count_nonzero(among & ~stays)
    for blocks in models if lost else ():
        solver = LeastSquares(np.column_stack([np.ones(len(among)), *blocks]), among, weights)
        if min(lost, stays.sum()) >= 2 * solver.rank:
            coef, _ = fit_logistic(solver, weights[None], stays)
            return np.asarray(stays / special.expit(solver.fitted(coef)[0]))
    return np.asarray(stays / np.average(stays[among], weights=weights[among]))


def pseudo_outcomes(
    courses: Sequence[Course], rule: Sequence[Array], q_values: Sequence[Array | float]
) -> tuple[Array, Array]:
    """φ and the final weight, given each stage's arms under the regime and their Q-values."""
    phi, total = np.zeros(len(rule[0])), np.ones(len(rule[0]))
    for course, arms, value in reversed(list(zip(courses, rule, q_values, strict=True))):
        weight, rest = course.factor * (course.arms == arms), course.reward + phi
        phi = np.where(course.ready, value + weight * (rest - value), rest)
        total = np.where(course.ready, weight * total, total)
    return phi * courses[0].ready, total * courses[0].ready


@dataclass(frozen=True)
class Estimate:
    """A value, and how it errs.

    The rows of ``influence`` (k, n) are separate sources of error. ``refits`` map stacks of row
    weights to further errors, which have no influence values and must be resampled.
    """

    value: float
    influence: Array
    df: float
    refits: tuple[tuple[float, Callable[[Array], Array]], ...] = ()

    def rescaled(self, value: float, slope: float) -> "Estimate":
        """A smooth function of this estimate, with that value and slope."""
        refits = tuple((slope * factor, refit) for factor, refit in self.refits)
        return Estimate(value, slope * self.influence, self.df, refits)

    def __sub__(self, other: "Estimate") -> "Estimate":
        refits = (*self.refits, *((-sign, refit) for sign, refit in other.refits))
        return Estimate(
            self.value - other.value,
            self.influence - other.influence,
            min(self.df, other.df),
            refits,
        )


def weighted_mean(values: Array, weights: Array, effective: float, spent: float = 0) -> Estimate:
    """``effective`` units carry the estimate, and a share ``spent`` of noise was fitted away."""
    mean = float(np.average(values, weights=weights))
    df = max(effective - 1, 1)
    influence = weights * (values - mean) / weights.sum() * np.sqrt((df + 1) / df / (1 - spent))
    return Estimate(mean, np.stack([influence, np.zeros_like(influence)]), df)


def with_instability(cross_fitted: Estimate, in_sample: Estimate) -> Estimate:
    """Allow for the folds' dependence: each is scored by a regime that the others chose.

    That matters only as far as the regime changes with the folds left out, which the difference
    from the in-sample influence values measures.
    """
    own = cross_fitted.influence[0]
    return replace(cross_fitted, influence=np.stack([own, own - in_sample.influence[0]]))


def effective_size(weights: Array, units: Units) -> float:
    """Kish's effective number of patients or clusters."""
    totals = np.bincount(units.unit, weights)
    return float(totals.sum() ** 2 / np.sum(totals**2))


def error_roots(estimates: Sequence[Estimate], units: Units, rng: np.random.Generator) -> Array:
    """A row for each estimate, such that the products of rows are their covariances."""
    size = units.size + 1
    by_unit = np.array(
        [[np.bincount(units.unit, row, size) for row in e.influence] for e in estimates]
    )
    if not any(each.refits for each in estimates):
        return by_unit.reshape(len(estimates), -1)
    draws = []
    block = max(1, 2**20 // len(units.unit))
    for start in steps_of(range(0, _PLUGIN_REPS, block), "Refitting"):
        # Positive weights keep every level, and have the variance of resampled counts.
        counts = rng.exponential(size=(min(block, _PLUGIN_REPS - start), size))
        weights = units.weights(counts)
        refitted = [
            sum((sign * refit(weights) for sign, refit in each.refits), np.zeros(len(counts)))
            for each in estimates
        ]
        draws.append(by_unit[:, 0] @ counts.T + np.array(refitted))
    errors = np.hstack(draws)
    errors = (errors - errors.mean(axis=1, keepdims=True)) / np.sqrt(_PLUGIN_REPS - 1)
    return np.hstack([errors, by_unit[:, 1]])


def assign_folds(units: Units, strata: Array, folds: int, rng: np.random.Generator) -> Array:
    """Each unit's fold, dealt in turn within each stratum of the rows."""
    stratum = np.zeros(units.size + 1, dtype=int)
    stratum[units.unit[units.rows]] = strata[units.rows]
    shuffled = rng.permutation(units.size)
    # Strata are ranked by their first patient, so that their labels do not matter.
    _, first, inverse = np.unique(stratum[shuffled], return_index=True, return_inverse=True)
    fold = np.full(units.size + 1, -1)
    fold[shuffled[np.argsort(first[inverse], kind="stable")]] = np.arange(units.size) % folds
    return fold
