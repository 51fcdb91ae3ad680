"""IQ-learning: model the stage-2 main effect and contrast first, and maximise last.

    Q1(h, a) = L(h, a) ± E|μ(h, a) + σ(h, a)·e|

with + when larger outcomes are better (Laber, Linn and Stefanski, Biometrika 2014).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.design.arrays import Features
from iqlearn.estimators.steps import CarriedStep, Fit, Step
from iqlearn.numerics.densities import empirical_mean_abs, normal_mean_abs
from iqlearn.numerics.least_squares import weighted_sd

DENSITIES = ("empirical", "normal")
# A residual below this share of the contrast's size is rounding noise.
_ROUNDING = 1e-9
# Such a residual enters log r² as this many SDs: small, as 4% of normal ones are, but no outlier.
_ZERO_RESIDUAL = 0.05


@dataclass(frozen=True)
class MainEffectStep(CarriedStep):
    """L: the regression of the stage-2 main effect."""

    def response(self, later: Features, coef: Array) -> Array:
        return later.main_effect(coef)

    def response_gradient(self, later: Features, coef: Array) -> Array:
        return np.hstack([later.main, np.zeros_like(later.contrast)])


@dataclass(frozen=True)
class ContrastMeanStep(CarriedStep):
    """μ: the regression of the stage-2 contrast."""

    def response(self, later: Features, coef: Array) -> Array:
        return np.asarray(later.contrasts(coef)[0])

    def response_gradient(self, later: Features, coef: Array) -> Array:
        return np.hstack([np.zeros_like(later.main), later.contrast])


@dataclass(frozen=True)
class VarianceFit(Fit):
    """``exact`` marks fits whose contrast has no residual, so that σ is 0 whatever ``coef``."""

    standardized: Array
    exact: Array


@dataclass(frozen=True)
class VarianceStep(Step):
    """log σ²: the regression of log r², shifted so that r / σ has standard deviation 1.

    The first column of the design must be the intercept, which takes the shift.
    """

    source: Step

    def fit(self, weights: Array, source: Fit | None) -> VarianceFit:
        assert source is not None
        used = self.sample.used
        counts = weights * used
        resid = (source.response - self.source.sample.solver.fitted(source.coef)) * used
        total = np.maximum(counts.sum(axis=1), 1)
        size = np.sqrt(np.einsum("bn,bn,bn->b", counts, source.response, source.response) / total)
        spread = weighted_sd(resid, counts)
        exact = spread <= _ROUNDING * size
        spread[exact] = 1
        zero = (np.abs(resid) <= _ROUNDING * size[:, None]) | exact[:, None]
        resid[zero] = 0
        log_square = 2 * np.log(np.where(zero, _ZERO_RESIDUAL * spread[:, None], np.abs(resid)))
        raw = self._regress(weights, log_square, source)
        raw.coef[raw.singular] = 0

        standardized = resid * _exp_half(-self.sample.solver.fitted(raw.coef))
        excess = weighted_sd(standardized, counts)
        excess[excess == 0] = 1
        standardized /= excess[:, None]
        shift = 2 * np.log(excess)
        raw.coef[:, 0] += shift
        log_square += shift[:, None]
        return VarianceFit(weights, log_square, raw.coef, raw.singular, source, standardized, exact)

    def scale(self, fit: VarianceFit, features: Features) -> Array:
        """(J, B, k): σ under each first treatment."""
        return np.asarray(_exp_half(features.predict(fit.coef)) * ~fit.exact[:, None])


def _exp_half(log_variance: Array) -> Array:
    # A resample can extrapolate wildly to rows that it gives no weight; 0 × inf would spoil it.
    return np.asarray(np.exp(np.minimum(log_variance / 2, 300)))


@dataclass(frozen=True)
class InteractiveQFunction:
    """The stage-1 Q-function of IQ-learning."""

    main: MainEffectStep
    variance: VarianceStep
    density: str
    direction: int

    @property
    def steps(self) -> Sequence[Step]:
        return self.main, self.variance.source, self.variance

    def refit(self, weights: Array) -> Sequence[Fit]:
        stage2 = self.main.source.refit(weights)
        mean = self.variance.source.fit(weights, stage2)
        return self.main.fit(weights, stage2), mean, self.variance.fit(weights, mean)

    def q_values(self, fits: Sequence[Fit], features: Sequence[Features]) -> Array:
        main, mean, variance = fits
        assert isinstance(variance, VarianceFit)
        centre = features[1].predict(mean.coef)
        scale = self.variance.scale(variance, features[2])
        gain = [self._gain(centre[arm], scale[arm], variance, arm) for arm in range(len(centre))]
        return np.asarray(features[0].predict(main.coef) + self.direction * np.stack(gain))

    def _gain(self, centre: Array, scale: Array, variance: VarianceFit, arm: int) -> Array:
        if self.density == "normal":
            return normal_mean_abs(centre, scale)
        sample = self.variance.sample
        rows = np.flatnonzero(sample.used & (sample.arms == arm))
        resid, weights = variance.standardized[:, rows], variance.weights[:, rows]
        return empirical_mean_abs(centre, scale, resid, weights)
