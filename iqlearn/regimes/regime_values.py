"""A fitted regime as the evaluation of values needs it: designs, policies and outcome models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from iqlearn.common import Array, check_alpha, count, steps_of
from iqlearn.core.bootstrap import Units
from iqlearn.evaluation.cross_fitting import FOLDS, cross_fitted_policy, in_sample_policy
from iqlearn.evaluation.embedded import EmbeddedRegimes, compare_embedded
from iqlearn.evaluation.influence import pool_values
from iqlearn.evaluation.policy import Policy, complete_arms, fixed_policy
from iqlearn.evaluation.sensitivity import (
    Sensitivity,
    ShiftGrid,
    Shifts,
    lost_parts,
    shifted_difference,
)
from iqlearn.evaluation.setting import Evaluation
from iqlearn.evaluation.user_rule import by_stage, name_rule, read_rule
from iqlearn.evaluation.valuation import as_value, pooled_value
from iqlearn.evaluation.value import Value
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.trial.dropout import DropoutModel, with_dropout_model


def evaluation_of(
    fit: FittedRegime,
    method: str | None,
    propensity: Any,
    units: Units | None = None,
    *,
    labels_alone: bool = False,
    dropout_model: DropoutModel = None,
) -> Evaluation:
    """The learner's propensities and dropout model serve, unless others are given."""
    trial = with_dropout_model(fit.trial, dropout_model, fit.rewards)
    propensity = trial.options.propensity if propensity is None else propensity
    arguments = trial, fit.designs, fit.rewards, method, propensity, fit.target, units
    return Evaluation(*arguments, labels_alone=labels_alone)


def evaluations_of(fit: FittedRegime, *arguments: Any, **options: Any) -> list[Evaluation]:
    """One for each imputation."""
    evaluations = [evaluation_of(each, *arguments, **options) for each in fit.imputed]
    if fit.members:
        evaluations[0].notes.append(f"Pooled over {len(fit.members)} imputations")
    return evaluations


@dataclass(frozen=True)
class CrossFitting:
    """How the learned regime is valued, as the user gave it."""

    cross_fit: bool = True
    folds: int = FOLDS
    splits: int | None = None


def policy_of(
    fit: FittedRegime, evaluation: Evaluation, regime: Any, options: CrossFitting, seed: int
) -> Policy:
    """For a regime as the user gives it; ``None`` is the learned one."""
    if regime is None and options.cross_fit:
        if evaluation.method == "plugin":
            raise ValueError(
                "The plug-in value of a learned regime is too high, even when cross-fitted, as it "
                "takes the best of noisy Q-values. Use the default method; or pass "
                "cross_fit=False for the models' own optimistic figure."
            )
        return cross_fitted_policy(evaluation, fit, options.folds, options.splits, seed)
    if options != CrossFitting(options.cross_fit):
        raise ValueError("folds= and splits= are only for the learned regime, when cross-fitted.")
    if regime is None:
        return in_sample_policy(evaluation, fit)
    sources = [designs[0].sources if designs else {} for designs in fit.designs]
    return _following(fit, evaluation, *read_rule(fit.trial, regime, evaluation.future, sources))


def policies_of(
    fit: FittedRegime,
    evaluations: Sequence[Evaluation],
    regime: Any,
    options: CrossFitting,
    seed: int,
) -> list[tuple[Evaluation, Policy]]:
    pairs = steps_of(list(zip(fit.imputed, evaluations, strict=True)), "Valuing")
    return [(each, policy_of(own, each, regime, options, seed)) for own, each in pairs]


def regime_value(
    fit: FittedRegime,
    evaluations: Sequence[Evaluation],
    regime: Any,
    options: CrossFitting,
    seed: int,
) -> Value:
    policies = policies_of(fit, evaluations, regime, options, seed)
    notes = []
    if regime is None:
        splits = count(len(policies[0][1].arms), "split")
        cross_fitted = f"Cross-fitted in {options.folds} folds, over {splits}"
        notes = [cross_fitted if options.cross_fit else "Not cross-fitted: optimistic"]
    return as_value(evaluations[0], pooled_value(policies), _name(fit, regime), seed, notes)


def embedded_values(
    fit: FittedRegime,
    evaluations: Sequence[Evaluation],
    by: Mapping[str, str],
    alpha: float,
    seed: int,
) -> EmbeddedRegimes:
    pairs = zip(fit.imputed, evaluations, strict=True)
    return compare_embedded(
        [(each, partial(_following, own, each)) for own, each in pairs], by, alpha, seed
    )


def sensitivity_of(
    fit: FittedRegime,
    evaluations: Sequence[Evaluation],
    shifts: Shifts,
    regimes: Sequence[Any],
    alpha: float,
    seed: int,
) -> Sensitivity:
    check_alpha(alpha)
    if fit.trial.censoring or fit.target:
        raise ValueError("Shifts are for a mean, not for a time to an event or a target.")
    if not isinstance(regimes, list | tuple) or len(regimes) != 2:
        raise ValueError("compare= takes two regimes, each as value() does.")
    first = evaluations[0]
    grid = ShiftGrid.of(shifts, first.cohort.outcome)
    arms, values, parts = grid.rows(fit.trial), [], []
    for regime in regimes:
        policies = policies_of(fit, evaluations, regime, CrossFitting(), seed)
        values.append(pooled_value(policies))
        found = (lost_parts(*each, arms) for each in policies)
        parts.append(list(map(pool_values, zip(*found, strict=True))))
    table, tipping_point = shifted_difference(
        values[0] - values[1], parts, grid, first, alpha, seed
    )
    name = " - ".join(f"({_name(fit, regime)})" for regime in regimes)
    is_lost = first.patients & np.isnan(first.cohort.outcome.values)
    reach = (
        f"Shifted: {np.sum(is_lost & arms.any(axis=0)):,} of the {is_lost.sum():,} who were lost"
    )
    return Sensitivity(table, tipping_point, name, alpha, [*first.notes, reach])


def _name(fit: FittedRegime, regime: Any) -> str:
    return f"the {fit.method} regime" if regime is None else name_rule(by_stage(fit.trial, regime))


def _following(
    fit: FittedRegime,
    evaluation: Evaluation,
    arms: Sequence[Array],
    is_unknown: Array | bool = False,
) -> Policy:
    arms = complete_arms(evaluation, arms)
    return fixed_policy(arms, fit.fits, fit.model.following(arms), is_unknown)
