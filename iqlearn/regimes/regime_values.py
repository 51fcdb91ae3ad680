"""A fitted regime as the evaluation of values needs it: designs, policies and outcome models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from iqlearn.common import Array, count
from iqlearn.core.bootstrap import Units
from iqlearn.evaluation.cross_fitting import FOLDS, cross_fitted_policy, in_sample_policy
from iqlearn.evaluation.embedded import EmbeddedRegimes, compare_embedded
from iqlearn.evaluation.policy import Policy, complete_arms, fixed_policy
from iqlearn.evaluation.setting import Evaluation
from iqlearn.evaluation.user_rule import by_stage, name_rule, read_rule
from iqlearn.evaluation.valuation import as_value, estimate_value
from iqlearn.evaluation.value import Value
from iqlearn.regimes.fitted import FittedRegime


def evaluation_of(
    fit: FittedRegime,
    method: str | None,
    propensity: Any,
    units: Units | None = None,
    *,
    labels_alone: bool = False,
) -> Evaluation:
    arguments = fit.trial, fit.designs, fit.rewards, method, propensity, fit.target, units
    return Evaluation(*arguments, labels_alone=labels_alone)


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


def regime_value(
    fit: FittedRegime, evaluation: Evaluation, regime: Any, options: CrossFitting, seed: int
) -> Value:
    policy = policy_of(fit, evaluation, regime, options, seed)
    estimate = estimate_value(evaluation, policy)
    if regime is not None:
        return as_value(evaluation, estimate, name_rule(by_stage(fit.trial, regime)), seed)
    note = "Not cross-fitted: optimistic"
    if options.cross_fit:
        note = f"Cross-fitted in {options.folds} folds, over {count(len(policy.arms), 'split')}"
    return as_value(evaluation, estimate, f"the {fit.method} regime", seed, [note])


def embedded_values(
    fit: FittedRegime, evaluation: Evaluation, by: Mapping[str, str], alpha: float, seed: int
) -> EmbeddedRegimes:
    return compare_embedded(evaluation, partial(_following, fit, evaluation), by, alpha, seed)


def _following(
    fit: FittedRegime,
    evaluation: Evaluation,
    arms: Sequence[Array],
    is_unknown: Array | bool = False,
) -> Policy:
    arms = complete_arms(evaluation, arms)
    return fixed_policy(arms, fit.fits, fit.model.following(arms), is_unknown)
