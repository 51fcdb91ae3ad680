"""Weights for a fixed design whose probabilities differ from patient to patient.

Whatever set them, such as a stratum, confounds the treatment unless the models have it. So stage
j's regressions are weighted by Πₖ 1/pₖ over k ≤ j, each relative to its mean given the
treatments in that stage's model (Robins, Hernán and Brumback, Epidemiology 11, 2000). Equal
probabilities then give no weights.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from iqlearn.common import Array, count, naming
from iqlearn.core.groups import patterns, relative_to_mean
from iqlearn.trial.assignment import declared_assignments
from iqlearn.trial.propensity_models import Assignment
from iqlearn.trial.trial import Trial, has_propensity_formula


def with_allocation_weights(trial: Trial, formulas: Sequence[str]) -> Trial:
    """Doubly robust rules have weights of their own, and so have adaptive trials."""
    if trial.enrolment or has_propensity_formula(trial.options):
        return trial
    factors = np.ones((len(trial.treatments), len(trial.table)))
    for stage, assignment in enumerate(declared_assignments(trial, []), start=1):
        if assignment:
            factors[stage - 1] = _stabilised(trial, stage, assignment, formulas[stage - 1])
    if np.allclose(factors, 1):
        return trial
    return replace(trial, allocation=np.cumprod(factors, axis=0))


def _stabilised(trial: Trial, stage: int, assignment: Assignment, formula: str) -> Array:
    """(n,), and 1 for those who did not have the stage's treatment."""
    treatment, feasible = trial.treatment(stage), trial.histories[stage - 1].feasible
    is_treated = (treatment.arms >= 0) & (trial.base_weights > 0)
    is_treated &= trial.histories[stage - 1].can_choose
    inverse = 1 / assignment.of_arms(treatment.arms)[is_treated]
    with naming(f"Stage-{stage} model"):
        adjusted_for = trial.parse(formula).columns
    arms = [each.arms for each in trial.treatments[: stage - 1] if each.name in adjusted_for]
    arms.append(treatment.arms)
    paths = patterns(*arms) if feasible is None else patterns(*arms, feasible)
    relative = relative_to_mean(inverse, paths[is_treated])
    factors, is_missing = np.ones(len(is_treated)), np.isnan(relative)
    if not np.allclose(relative[~is_missing], 1):
        if gaps := int(is_missing.sum()):
            raise ValueError(
                f"The propensity of {treatment.name!r} is missing in {count(gaps)}. It differs "
                "between patients, so the regressions need it. Fill it in."
            )
        factors[is_treated] = relative
    return factors
