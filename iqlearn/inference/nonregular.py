"""How many patients have no clear effect at a later stage, and the resample size that follows.

The best of two Q-values has a kink where they are equal. The plain bootstrap fails there, and
resamples smaller than the data repair it.
"""

import math
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.estimators.iq_learning import VarianceFit, VarianceStep
from iqlearn.estimators.q_learning import BestValueStep
from iqlearn.estimators.steps import Fit, Step
from iqlearn.inference import sandwich

# χ² cut-offs with one degree of freedom: the published 0.1% for Q-learning, and 5% for IQ-learning.
_Q_PRETEST = 10.83
_IQ_PRETEST = 3.84


@dataclass(frozen=True)
class Pretest:
    """Tests each patient's later effects, for refits of ``step``, against the data's variances."""

    step: Step
    fit: Fit
    cov_type: str

    def share(self, fit: Fit | None = None) -> float:
        """The share of patients with no clear effect, at the later stage where it is largest."""
        fit = fit or self.fit
        if isinstance(self.step, VarianceStep):
            return self._iq_share(fit)
        if not isinstance(self.step, BestValueStep):
            return 0.0
        assert self.fit.source is not None
        assert fit.source is not None
        later = self.step.source
        values = self.step.direction * later.sample.features.predict(fit.source.coef)[:, 0]
        *_, second, best = np.argsort(values, axis=0)
        gap = np.diff(np.take_along_axis(values, np.stack([second, best]), axis=0), axis=0)[0]
        variance = gap_variance(later, self.fit.source, self.cov_type, best, second)
        share = _share(gap**2, _Q_PRETEST * variance, fit.weights[0] * later.sample.used)
        return max(share, Pretest(later, self.fit.source, self.cov_type).share(fit.source))

    def resample_size(self, n: int, share: float, xi: float) -> int:
        """Chakraborty, Laber and Zhao's m. IQ-learning first gives up a row for each contrast term.

        That widens its intervals in small trials, much as degrees of freedom do.
        """
        step = self.step
        if not isinstance(step, BestValueStep) and step.source is not None:
            while step.source is not None:
                step = step.source
            n -= step.sample.features.size - step.sample.features.main.shape[1]
        return math.ceil(math.pow(n, (1 + xi * (1 - share)) / (1 + xi)) - 1e-9)

    def _iq_share(self, fit: Fit) -> float:
        """IQ-learning averages over the contrast, so what must be clear is its mean square."""
        step, mean = self.step, fit.source
        assert isinstance(step, VarianceStep)
        assert isinstance(fit, VarianceFit)
        assert mean is not None
        assert self.fit.source is not None
        assert self.fit.source.source is not None
        assert step.source.source is not None
        centre = step.source.sample.solver.fitted(mean.coef)[0]
        spread = np.exp(step.sample.solver.fitted(fit.coef)[0]) * ~fit.exact[0]
        variance = gap_variance(step.source.source, self.fit.source.source, self.cov_type, 1, 0) / 4
        return _share(centre**2 + spread, _IQ_PRETEST * variance, fit.weights[0] * step.sample.used)


def gap_variance(
    step: Step, fit: Fit, cov_type: str, one: Array | int, other: Array | int
) -> Array:
    """For each row, the variance of the fitted difference between two of its Q-values."""
    features = step.sample.features
    gradient = (features.matrix(one) - features.matrix(other)) @ step.sample.solver.to_coef
    return sandwich.quadratic_form(gradient, sandwich.covariance(step, fit, cov_type))


def _share(square: Array, bound: Array, weights: Array) -> float:
    # A difference that the model fixes at zero is known, and has no kink.
    return float(np.average((square <= bound) & (bound > 0), weights=weights))
