"""The mean outcome under a policy d: augmented, weighted, or plugged in.

Working backwards from φ = 0, each stage at which a patient was randomised sets

    φ ← Q(d) + w·(reward + φ − Q(d)),    w = 1{A = d} / P(A, and still observed)

The mean of φ is the augmented estimate (Zhang, Tsiatis, Laber and Davidian, Biometrika 100, 2013).
The product of the w gives the plain weighted one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from iqlearn.common import Array, NotEstimableError
from iqlearn.core.steps import Fits, of_arms
from iqlearn.core.weighted import effective_size
from iqlearn.evaluation.influence import ValueEstimate
from iqlearn.evaluation.policy import Policy
from iqlearn.evaluation.q_functions import QFunction, take
from iqlearn.evaluation.setting import Evaluation
from iqlearn.trial.outcome import reward_values

NO_FOLLOWER = "No patient followed this regime to the end, so its value is unknown."


def estimate_mean(evaluation: Evaluation, policy: Policy) -> ValueEstimate:
    q_functions = policy.outcome_model.means() if policy.outcome_model else []
    rewards = [reward_values(reward) for reward in evaluation.rewards]
    estimate, outcome = _estimate(evaluation, policy, q_functions, rewards), rewards[-1]
    is_binary = np.isin(outcome, (0, 1)).all() and not any(evaluation.rewards[:-1])
    return replace(estimate, events=np.equal(outcome, 1)) if is_binary else estimate


def estimate_probability(
    evaluation: Evaluation, policy: Policy, events: Array, cut: float, direction: int
) -> ValueEstimate:
    """Of ``events``, which a model takes as outcomes above ``cut``; with direction −1, below."""
    model = policy.outcome_model
    q_functions = model.probabilities(cut, direction) if model else []
    rewards: list[Array | float] = [0.0] * (len(evaluation.rewards) - 1) + [events.astype(float)]
    return replace(_estimate(evaluation, policy, q_functions, rewards), events=events)


def estimate_cdf(evaluation: Evaluation, policy: Policy, y: float) -> ValueEstimate:
    outcome = evaluation.trial.outcome
    cut = outcome.cut(y, is_below=True)
    return estimate_probability(evaluation, policy, outcome.values <= y, cut, direction=-1)


def stage_weights(evaluation: Evaluation, policy: Policy) -> Array:
    """(stages, n): w, or 1 where a patient was not randomised."""
    follows = np.equal([course.arms for course in evaluation.courses], policy.arms)
    return np.where(evaluation.is_at_risk, evaluation.weights * follows, 1)


def final_weights(evaluation: Evaluation, weights: Array) -> Array:
    """The product of the stages' weights, for those who followed the policy to the end."""
    final = weights.prod(axis=0) * evaluation.patients
    if not final.any() and evaluation.method != "plugin":
        raise NotEstimableError(NO_FOLLOWER)
    return np.asarray(final)


def augmented_scores(weights: Array, q_values: Array, rewards: Sequence[Array | float]) -> Array:
    """(n,): φ, from each stage's w and Q(d). A stage whose w is 1 only adds its reward."""
    phi = np.zeros(weights.shape[1])
    for stage in reversed(range(len(rewards))):
        phi = q_values[stage] + weights[stage] * (rewards[stage] + phi - q_values[stage])
    return phi


def _estimate(
    evaluation: Evaluation,
    policy: Policy,
    q_functions: Sequence[QFunction | None],
    rewards: Sequence[Array | float],
) -> ValueEstimate:
    """Each fold is scored by a regime that the others chose, so the folds depend on one another.

    That matters only as far as the regime changes with the folds left out, which the difference
    from the in-sample influence values measures.
    """
    estimate = _score(evaluation, policy, q_functions, rewards)
    if policy.in_sample is None:
        return estimate
    sampling = estimate.influence[0]
    in_sample = _score(evaluation, policy.in_sample, q_functions, rewards).influence[0]
    return replace(estimate, influence=np.stack([sampling, sampling - in_sample]))


def _score(
    evaluation: Evaluation,
    policy: Policy,
    q_functions: Sequence[QFunction | None],
    rewards: Sequence[Array | float],
) -> ValueEstimate:
    patients, units = evaluation.patients, evaluation.units
    sampling_weights = evaluation.trial.base_weights * patients
    weights = stage_weights(evaluation, policy)
    final = final_weights(evaluation, weights)
    effective = effective_size(np.bincount(units.unit, sampling_weights * final))
    if evaluation.method == "ipw":
        total = np.sum(np.broadcast_arrays(*rewards), axis=0)
        return replace(_weighted_mean(total, sampling_weights * final, effective), weights=final)

    q_values = np.zeros(weights.shape)
    for rows, fits in policy.folds:
        for stage, q_function in enumerate(q_functions):
            if q_function is not None:
                q_values[stage, rows] = _q_of_arms(q_function, fits, policy.arms[stage], rows)[0]
    q_values[~evaluation.is_at_risk] = 0
    if evaluation.method == "plugin":
        if not q_functions or q_functions[0] is None:
            raise ValueError("The plug-in value needs an outcome model.")
        refit = partial(_plug_in, q_functions[0], policy.arms[0], patients)
        value = float(np.average(q_values[0], weights=sampling_weights))
        no_influence = np.zeros((2, len(patients)))
        return ValueEstimate(value, no_influence, len(units) - 1, ((1, refit),), final)

    # In sample, p coefficients absorb about p/n of the residuals' variance. It is capped at a half.
    coefficients = sum(features.size for features in evaluation.features if features)
    absorbed = 0 if policy.in_sample else min(coefficients / patients.sum(), 0.5)
    scores = augmented_scores(weights, q_values, rewards)
    return replace(_weighted_mean(scores, sampling_weights, effective, absorbed), weights=final)


def _weighted_mean(
    values: Array, weights: Array, effective: float, absorbed: float = 0
) -> ValueEstimate:
    """Row i's influence is wᵢ(vᵢ − v̄)/Σw. It is inflated by √(ν/(ν − 1)) for ν effective units."""
    mean = float(np.average(values, weights=weights))
    df = max(effective - 1, 1)
    inflation = np.sqrt((df + 1) / df / (1 - absorbed))
    influence = weights * (values - mean) / weights.sum() * inflation
    return ValueEstimate(mean, np.stack([influence, np.zeros_like(influence)]), df)


def _q_of_arms(q_function: QFunction, fits: Fits, arms: Array, rows: Array) -> Array:
    """(B, rows): each row's Q-value of its arm."""
    q_values = q_function.predictor(fits).q_values(take(q_function.training_terms, rows))
    return of_arms(q_values, arms[rows])


def _plug_in(q_function: QFunction, arms: Array, patients: Array, weights: Array) -> Array:
    q_values = _q_of_arms(q_function, Fits(weights), arms, patients)
    return np.asarray(np.average(q_values, axis=1, weights=weights[:, patients]))
