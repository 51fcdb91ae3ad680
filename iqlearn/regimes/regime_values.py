"""A fitted regime as the evaluation of values needs it: designs, policies and outcome models."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from iqlearn.common import Array
from iqlearn.core.bootstrap import Units
from iqlearn.evaluation.embedded import EmbeddedRegimes, compare_embedded
from iqlearn.evaluation.policy import FOLDS, Policy, complete_arms, fixed_policy, learned_policy
from iqlearn.evaluation.setting import Evaluation
from iqlearn.evaluation.user_rule import by_stage, name_rule, read_rule
from iqlearn.evaluation.valuation import as_value, estimate_value
from iqlearn.evaluation.value import Value
from iqlearn.regimes.fitted import FittedRegime


def evaluation_of(
    fit: FittedRegime, method: str, propensity: Any, units: Units | None = None
) -> Evaluation:
    return Evaluation(fit.trial, fit.designs, fit.rewards, method, propensity, fit.target, units)


def policy_of(
    fit: FittedRegime, evaluation: Evaluation, regime: Any, cross_fit: bool, folds: int, seed: int
) -> Policy:
    """For a regime as the user gives it; ``None`` is the learned one."""
    if folds != FOLDS and not (regime is None and cross_fit):
        raise ValueError("folds= is only for the learned regime, when it is cross-fitted.")
    if regime is None:
        return learned_policy(evaluation, fit, folds if cross_fit else None, seed)
    return _following(fit, evaluation, read_rule(fit.trial, regime, evaluation.future))


def regime_value(
    fit: FittedRegime,
    evaluation: Evaluation,
    seed: int,
    regime: Any = None,
    cross_fit: bool = True,
    folds: int = FOLDS,
) -> Value:
    policy = policy_of(fit, evaluation, regime, cross_fit, folds, seed)
    estimate = estimate_value(evaluation, policy)
    if regime is not None:
        return as_value(evaluation, estimate, name_rule(by_stage(fit.trial, regime)), seed)
    note = f"Cross-fitted in {folds} folds" if cross_fit else "Not cross-fitted: optimistic"
    return as_value(evaluation, estimate, f"the {fit.method} regime", seed, [note])


def embedded_values(
    fit: FittedRegime, evaluation: Evaluation, by: Mapping[str, str], alpha: float, seed: int
) -> EmbeddedRegimes:
    return compare_embedded(evaluation, partial(_following, fit, evaluation), by, alpha, seed)


def _following(fit: FittedRegime, evaluation: Evaluation, arms: Sequence[Array]) -> Policy:
    arms = complete_arms(evaluation, arms)
    return fixed_policy(arms, fit.fits, fit.model.following(arms))
