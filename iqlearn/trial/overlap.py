"""Overlap weights, which make Q-learning doubly robust (Wallace and Moodie, Biometrics 71, 2015).

A patient who had treatment a weighs (1/πₐ) / Σₖ(1/πₖ), over their options k (Li and Li, Annals of
Applied Statistics 13, 2019). With two options that is the propensity of the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.probabilities import ProbabilityStep
from iqlearn.core.row_weights import KnownWeight, RowWeight, WeightProduct
from iqlearn.core.steps import Fits, Step
from iqlearn.trial.propensity_models import Assignment
from iqlearn.trial.trial import Trial

# Patients without a choice say nothing of an effect. This keeps their own Q-values estimable.
_NO_CHOICE = 1e-6


@dataclass(frozen=True, eq=False)
class OverlapWeight(RowWeight):
    """It is 1 in the rows that the step does not use."""

    step: ProbabilityStep

    @property
    def inputs(self) -> Sequence[Step]:
        return (self.step,)

    def value(self, fits: Fits) -> Array:
        inverse = 1 / np.maximum(self.step.probabilities(fits), 1e-100)
        own = np.sum(inverse * self.step.is_category, axis=1)
        return np.where(self.step.used, own / inverse.sum(axis=1), 1)

    def estimation_effect(self, fits: Fits, parts: Array) -> Array:
        inverse = 1 / np.maximum(self.step.probabilities(fits)[0], 1e-100)
        slopes = inverse / inverse.sum(axis=0) - self.step.is_category
        return self.step.estimation_effect(fits, slopes, parts)


def overlap_weights(propensities: Array, arms: Array) -> Array:
    """(n,), from (n, J) propensities. Where the others' are not known, it is 1/πₐ."""
    inverse = 1 / np.where(propensities > 0, propensities, np.inf)
    total = np.where(np.isnan(propensities).any(axis=1), 1, inverse.sum(axis=1))
    own = inverse[np.arange(len(arms)), arms] * (arms >= 0)
    return np.asarray(own / np.where(total > 0, total, 1))


def overlap_weight(trial: Trial, stage: int, assignment: Assignment) -> RowWeight:
    """Zero for a patient whose propensity is missing."""
    history, arms = trial.histories[stage - 1], trial.treatment(stage).arms
    weights = overlap_weights(assignment.propensities, arms)
    has_choice = np.ones(len(arms), dtype=bool)
    if history.feasible is not None:
        has_choice = history.feasible.sum(axis=1) > 1
        if (np.unique(history.feasible[has_choice], axis=0).sum(axis=0) > 1).any():
            raise ValueError(
                f"Doubly robust rules have no derivation for feasible sets of "
                f"{trial.treatment(stage).name!r} that partly overlap. Give each set its own "
                "labels, or pass the propensity formulas to value() alone."
            )
    steps = [step for step in assignment.weight.inputs if isinstance(step, ProbabilityStep)]
    known = np.where(has_choice, weights > 0 if steps else weights, _NO_CHOICE)
    return WeightProduct([KnownWeight(known), *map(OverlapWeight, steps)])
