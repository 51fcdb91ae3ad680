"""IQ-learning: model the stage-2 main effect and contrast first, and maximise last.

    Q1(h, a) = L(h, a) ± E|μ(h, a) + σ(h, a)·e|

with + when larger outcomes are better (Laber, Linn and Stefanski, Biometrika 2014).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.design.arrays import Features
from iqlearn.estimators.steps import CarriedStep, Fit, Noise, Step
from iqlearn.numerics.densities import empirical_mean_abs, normal_mean_abs
from iqlearn.numerics.least_squares import row_dot, weighted_sd

DENSITIES = ("empirical", "normal")
# A residual below this share of the contrast's size is rounding noise.
_ROUNDING = 1e-9
# Such a residual enters log r² as this many SDs: small, as 4% of normal ones are, but no outlier.
_ZERO_RESIDUAL = 0.05


@dataclass(frozen=True, eq=False)
class MainEffectStep(CarriedStep):
    """L: the regression of the stage-2 main effect."""

    def response(self, later: Features, coef: Array) -> Array:
        return later.main_effect(coef)

    def response_gradient(self, later: Features, coef: Array) -> tuple[Array, slice]:
        return later.main, slice(later.main.shape[1])


@dataclass(frozen=True, eq=False)
class ContrastMeanStep(CarriedStep):
    """μ: the regression of the stage-2 contrast."""

    def response(self, later: Features, coef: Array) -> Array:
        return np.asarray(later.contrasts(coef)[0])

    def response_gradient(self, later: Features, coef: Array) -> tuple[Array, slice]:
        return later.contrast, slice(later.main.shape[1], None)


@dataclass(frozen=True)
class VarianceFit(Fit):
    """``exact`` marks fits whose contrast has no residual, so that σ is 0 whatever ``coef``."""

    standardized: Array
    exact: Array


@dataclass(frozen=True, eq=False)
class VarianceStep(Step):
    """log σ²: the regression of log r², shifted so that r / σ has standard deviation 1.

    The first column of the design must be the intercept, which takes the shift.
    """

    source: Step

    def fit(self, weights: Array, source: Fit | None) -> VarianceFit:
        assert source is not None
        used = self.sample.used
        resid = self.source.sample.solver.fitted(source.coef)
        np.subtract(source.response, resid, out=resid)
        resid[:, ~used] = 0
        total = np.maximum(weights @ used.astype(float), 1)
        size = np.sqrt(row_dot(source.response, source.response) / len(used))
        spread = weighted_sd(resid, weights, total)
        exact = spread <= _ROUNDING * size
        spread[exact] = 1
        log_square = np.square(resid)
        zero = log_square <= np.where(exact, np.inf, (_ROUNDING * size) ** 2)[:, None]
        if zero.any():
            resid[zero] = 0
            np.copyto(log_square, (_ZERO_RESIDUAL * spread[:, None]) ** 2, where=zero)
        raw = self._regress(weights, np.log(log_square, out=log_square), source, {})
        raw.coef[raw.singular] = 0

        standardized = _bounded_exp(self.sample.solver.fitted(-raw.coef / 2))
        standardized *= resid
        excess = weighted_sd(standardized, weights, total)
        excess[excess == 0] = 1
        standardized *= 1 / excess[:, None]
        shift = 2 * np.log(excess)
        raw.coef[:, 0] += shift
        log_square += shift[:, None]
        return VarianceFit(
            weights, log_square, raw.coef, raw.singular, source, {}, standardized, exact
        )

    def scale(self, fit: VarianceFit, features: Features) -> Array:
        """(J, B, k): σ under each first treatment."""
        return np.asarray(_bounded_exp(features.predict(fit.coef / 2)) * ~fit.exact[:, None])


def _bounded_exp(workspace: Array) -> Array:
    # A resample can extrapolate wildly to rows that it gives no weight; 0 × inf would spoil it.
    return np.asarray(np.exp(np.minimum(workspace, 300, out=workspace), out=workspace))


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

    def refit(self, weights: Array, noise: Noise | None = None) -> Sequence[Fit]:
        stage2 = self.main.source.refit(weights, noise)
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
        resid, weights = (
            each.take(rows, axis=1) for each in (variance.standardized, variance.weights)
        )
        return empirical_mean_abs(centre, scale, resid, weights)
