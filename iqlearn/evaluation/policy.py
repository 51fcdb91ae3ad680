"""A regime as an arm for each stage and row: fixed, or learned and then cross-fitted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from iqlearn.common import Array, NotEstimableError, count
from iqlearn.core.bootstrap import Units, refit_rescued
from iqlearn.core.groups import patterns
from iqlearn.core.steps import Fits, Step
from iqlearn.evaluation.q_functions import QFunction
from iqlearn.evaluation.setting import Evaluation
from iqlearn.trial.trial import Trial

FOLDS = 5


class OutcomeModel(Protocol):
    """Each stage's Q-function, when the later stages follow a policy."""

    def means(self) -> Sequence[QFunction | None]: ...

    def probabilities(self, y: float, direction: int) -> Sequence[QFunction | None]:
        """Of an outcome above y or, with ``direction`` −1, below it."""


class Learned(Protocol):
    """A regime that can be learned again from any row weights."""

    @property
    def steps(self) -> Sequence[Step]: ...

    @property
    def fits(self) -> Fits: ...

    @property
    def model(self) -> OutcomeModel: ...

    def recommend(self, fits: Fits, rows: Array) -> Array:
        """(stages, rows): the arms that one fit gives these training rows."""


@dataclass(frozen=True, eq=False)
class Policy:
    """Each of the ``folds`` is some rows, and the fits that score them.

    Without an ``outcome_model`` every Q-value is zero. A cross-fitted policy keeps its
    ``in_sample`` form.
    """

    arms: Sequence[Array]
    folds: Sequence[tuple[Array, Fits]]
    outcome_model: OutcomeModel | None = None
    in_sample: "Policy | None" = None


def complete_arms(evaluation: Evaluation, arms: Sequence[Array]) -> list[Array]:
    """Off its own path, a rule may give nothing or the impossible.

    Those patients still inform the outcome models, so they keep their own treatment.
    """
    evaluation.check_positivity(arms)
    completed = []
    for wanted, course, features in zip(arms, evaluation.courses, evaluation.features, strict=True):
        is_open = features is not None and features.options[np.arange(len(wanted)), wanted]
        completed.append(np.where((wanted >= 0) & is_open, wanted, course.arms))
    return completed


def fixed_policy(arms: Sequence[Array], fits: Fits, model: OutcomeModel | None = None) -> Policy:
    """One that was not learned from these data. ``fits`` are under the trial's own weights."""
    return Policy(arms, [(np.ones(len(arms[0]), dtype=bool), fits.branch())], model)


def learned_policy(evaluation: Evaluation, regime: Learned, folds: int | None, seed: int) -> Policy:
    """With ``folds``, each is scored by a regime and Q-functions learned without it."""
    units, everyone = evaluation.units, np.ones(len(evaluation.patients), dtype=bool)

    def policy(parts: Sequence[tuple[Array, Fits]], in_sample: Policy | None) -> Policy:
        arms = np.full((len(evaluation.courses), len(everyone)), -1)
        for rows, fits in parts:
            arms[:, rows] = regime.recommend(fits, rows)
        evaluation.check_positivity(list(arms))
        return Policy(list(arms), parts, regime.model, in_sample)

    in_sample = policy([(everyone, regime.fits.branch())], None)
    if folds is None:
        return in_sample
    fold, parts = _assign_folds(evaluation.trial, units, folds, seed), []
    for held_out in range(folds):
        is_training = (fold != held_out) & (fold >= 0)
        fits, _ = refit_rescued(regime.steps, units, is_training[None].astype(float))
        parts.append((fold[units.unit] == held_out, fits))
    return policy(parts, in_sample)


def _assign_folds(trial: Trial, units: Units, folds: int, seed: int) -> Array:
    """Each unit's fold, dealt in turn within each path of treatments.

    scikit-learn's StratifiedGroupKFold would depend on the order of the rows, and on the labels.
    """
    _check_folds(trial, units, folds)
    arms = [treatment.arms for treatment in trial.treatments]
    # A cluster spans the later treatments, so only the first can stratify it.
    strata = patterns(*(arms if trial.clusters is None else arms[:1]))
    stratum = np.zeros(units.size + 1, dtype=int)
    stratum[units.unit[units.rows]] = strata[units.rows]
    shuffled = np.random.default_rng(seed).permutation(units.size)
    # Strata are ranked by their first patient, so that their labels do not matter.
    _, first, inverse = np.unique(stratum[shuffled], return_index=True, return_inverse=True)
    fold = np.full(units.size + 1, -1)
    fold[shuffled[np.argsort(first[inverse], kind="stable")]] = np.arange(units.size) % folds
    return fold


def _check_folds(trial: Trial, units: Units, folds: int) -> None:
    if not isinstance(folds, int) or not 2 <= folds <= len(units):
        raise NotEstimableError(
            f"folds must be a whole number from 2 to {len(units):,}, not {folds!r}."
        )
    noun = "patient" if trial.clusters is None else "cluster"
    for treatment in trial.treatments:
        for arm, label in enumerate(treatment.labels):
            size = len(np.unique(units.unit[units.in_play & (treatment.arms == arm)]))
            if size < folds:
                raise NotEstimableError(
                    f"Only {count(size, noun)} had {treatment.name!r} = {label!r}: too few for "
                    f"{folds} folds. Pass fewer folds=, or cross_fit=False, which is optimistic."
                )
