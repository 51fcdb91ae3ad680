"""How many patients have no clear effect at a later stage, and the resample size that follows.

The best of two Q-values has a kink where they are equal. The plain bootstrap fails there, and
resamples smaller than the data repair it.
"""

import math

import numpy as np

from iqlearn.common import Array
from iqlearn.core import sandwich
from iqlearn.core.steps import Best, Fits, Step, closure
from iqlearn.regimes.estimands import Target
from iqlearn.regimes.iq.q_function import VarianceStep

# χ² cut-offs with one degree of freedom: the published 0.1% for Q-learning, and 5% for IQ-learning.
_Q_PRETEST = 10.83
_IQ_PRETEST = 3.84


def no_effect_share(target: Target, fits: Fits) -> float:
    """The share of patients with no clear effect, at the later stage where it is largest.

    Effects are those of ``fits``, and their variances those of the data.
    """
    steps = closure(target.q_function.steps)
    # The variance of a main effect, which thresholds and quantiles model, has no kink.
    variances = [step for step in steps if isinstance(step, VarianceStep) and step.of_contrast]
    if len(variances) > 1:
        return _share_tied(Best(steps[0], target.direction), _IQ_PRETEST, target, fits)
    if variances and len(steps[0].sample.features.coding) == 2:
        return _share_without_spread(variances[0], steps[0], target, fits)
    return max((_share_tied(best, _Q_PRETEST, target, fits) for best in target.maxima), default=0.0)


def resample_size(target: Target, n: int, share: float, xi: float) -> int:
    """Chakraborty, Laber and Zhao's m, from n patients or clusters.

    Some of n is first given up, which widens intervals in small trials much as degrees of freedom
    do: in IQ-learning one for each contrast term, and of clusters one for each term of the target.
    """
    steps = closure(target.q_function.steps)
    spent = 0
    if not target.maxima and len(steps) > 1:
        spent = steps[0].sample.features.size - steps[0].sample.features.main.shape[1]
    if target.step.sample.clusters is not None:
        spent = 2 + target.step.sample.solver.rank
    return math.ceil(math.pow(max(n - spent, n / 2), (1 + xi * (1 - share)) / (1 + xi)) - 1e-9)


def gap_variance(target: Target, step: Step, one: Array | int, other: Array | int) -> Array:
    """For each row, the variance of the fitted difference between two of its Q-values."""
    features = step.sample.features
    gradient = (features.matrix(one) - features.matrix(other)) @ step.sample.solver.to_coef
    return sandwich.quadratic_form(
        gradient, sandwich.covariance(step, target.fits, target.cov_type)
    )


def _share_tied(best: Best, cutoff: float, target: Target, fits: Fits) -> float:
    merits = best.merits(fits)[:, 0]
    top = np.argsort(merits, axis=0)[-2:]
    gap = np.diff(np.take_along_axis(merits, top, axis=0), axis=0)[0]
    bound = cutoff * gap_variance(target, best.step, *top)
    return _share(gap**2, bound, fits.weights[0] * best.step.sample.used)


def _share_without_spread(step: VarianceStep, stage2: Step, target: Target, fits: Fits) -> float:
    """IQ-learning averages over the contrast, so what must be clear is its mean square."""
    spread = np.exp(step.fitted(fits)[0]) * (step.sample.used & ~step.result(fits).exact[0])
    bound = _IQ_PRETEST * gap_variance(target, stage2, 1, 0) / 4
    return _share(
        step.mean.fitted(fits)[0] ** 2 + spread, bound, fits.weights[0] * step.has_residual
    )


def _share(square: Array, bound: Array, weights: Array) -> float:
    # A difference that the model fixes at zero is known, and has no kink.
    return float(np.average((square <= bound) & (bound > 0), weights=weights))
