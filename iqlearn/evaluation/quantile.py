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

from iqlearn.common import Array, NotEstimableError
from iqlearn.core.roots import solve_increasing
from iqlearn.core.weighted import effective_size, weighted_quantile
from iqlearn.evaluation.aipw import NO_FOLLOWER, estimate_cdf, final_weights, stage_weights
from iqlearn.evaluation.influence import ValueEstimate
from iqlearn.evaluation.policy import Policy
from iqlearn.evaluation.setting import Evaluation


def estimate_quantile(evaluation: Evaluation, policy: Policy, tau: float) -> ValueEstimate:
    outcome = evaluation.trial.outcome.values
    weights = final_weights(evaluation, stage_weights(evaluation, policy))
    weights = weights * evaluation.trial.base_weights
    if not weights.any():
        raise NotEstimableError(NO_FOLLOWER)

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
        return at_guess.transformed(root, -sparsity)
    level = tau - at_guess.value + np.average(outcome <= guess, weights=weights)
    limits = partial(_observed_limits, outcome, weights, level, sparsity)
    return replace(at_guess.transformed(quantile(level), -sparsity), limits=limits)


def _first_guess(outcome: Array, weights: Array, tau: float) -> float:
    """The middle of the flat stretch of G whose height is nearest to τ."""
    values, position = np.unique(outcome[weights > 0], return_inverse=True)
    heights = np.cumsum(np.bincount(position, weights[weights > 0])) / weights.sum()
    nearest = np.abs(heights[: max(len(values) - 1, 1)] - tau).argmin()
    return float(values[nearest : nearest + 2].mean())


def _observed_limits(
    outcome: Array, weights: Array, level: float, sparsity: float, margin: float
) -> Array:
    """G⁻¹(level ± margin/s)."""
    reach = margin / sparsity if sparsity else 0
    return weighted_quantile(outcome, weights, np.array([level - reach, level + reach]))
