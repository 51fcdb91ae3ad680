"""A quantile of the outcome under a policy, by inverting its distribution function.

Let F be the chosen method's estimate of that function, and G the plain weighted one. Near the
quantile F − G hardly changes, so it is found at one first guess y₀, and

    q = G⁻¹(τ − F(y₀) + G(y₀)),    q̂ − q ≈ −s·(F̂(y₀) − F(y₀))

Too high an F gives too low a quantile, hence the sign. The sparsity s = dq/dτ is the slope of G⁻¹
across τ ± two standard errors, as in Woodruff (JASA 47, 1952).
"""

from dataclasses import replace
from functools import partial

import numpy as np

from iqlearn.common import Array, NotFollowedError
from iqlearn.core.roots import solve_increasing
from iqlearn.core.support import Support
from iqlearn.core.weighted import effective_size, weighted_quantile
from iqlearn.evaluation.aipw import NO_FOLLOWER, estimate_cdf, final_weights
from iqlearn.evaluation.influence import ValueEstimate
from iqlearn.evaluation.policy import Policy
from iqlearn.evaluation.setting import Evaluation


def estimate_quantile(evaluation: Evaluation, policy: Policy, tau: float) -> ValueEstimate:
    outcome, support = evaluation.trial.outcome.values, evaluation.trial.outcome.support
    weights = final_weights(evaluation, policy) * evaluation.trial.base_weights
    if not weights.any():
        raise NotFollowedError(NO_FOLLOWER)

    def quantile(level: float) -> float:
        return float(weighted_quantile(outcome, weights, level))

    bandwidth = 2 * np.sqrt(tau * (1 - tau) / effective_size(weights))
    # Among tied outcomes, the slope must span at least one step.
    while bandwidth < 1 and quantile(tau - bandwidth) == quantile(tau + bandwidth):
        bandwidth *= 1.5
    low, high = max(tau - bandwidth, 0), min(tau + bandwidth, 1)
    sparsity = (quantile(high) - quantile(low)) / (high - low)

    guess = _first_guess(outcome, weights, tau)
    at_guess = estimate_cdf(evaluation, policy, guess)
    if evaluation.method == "plugin":
        # The model's distribution function is continuous, so it is inverted exactly.
        def cdf(y: Array) -> Array:
            return np.array([estimate_cdf(evaluation, policy, y.item()).value])

        start, end = quantile(low), quantile(high) + 1e-9 * np.ptp(outcome)
        root = solve_increasing(cdf, tau, np.array([start]), np.array([end])).item()
        return at_guess.transformed(root, -sparsity, support)
    level = tau - at_guess.value + np.average(outcome <= guess, weights=weights)
    limits = partial(_observed_limits, outcome, weights, support, level, sparsity)
    return replace(at_guess.transformed(quantile(level), -sparsity, support), limits=limits)


def _first_guess(outcome: Array, weights: Array, tau: float) -> float:
    """The middle of the flat stretch of G whose height is nearest to τ."""
    values, position = np.unique(outcome[weights > 0], return_inverse=True)
    heights = np.cumsum(np.bincount(position, weights[weights > 0])) / weights.sum()
    nearest = np.abs(heights[: max(len(values) - 1, 1)] - tau).argmin()
    return float(values[nearest : nearest + 2].mean())


def _observed_limits(
    outcome: Array, weights: Array, support: Support, level: float, sparsity: float, margin: float
) -> Array:
    """G⁻¹(level ± margin/s). Past 0 or 1 the followers set no limit, so it is the trial's."""
    reach = margin / sparsity if sparsity else 0
    low, high = weighted_quantile(outcome, weights, np.array([level - reach, level + reach]))
    return np.array(
        [low if level > reach else support.low, high if level + reach < 1 else support.high]
    )
