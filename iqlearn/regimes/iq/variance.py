"""The variance of a regression's residuals r, as a step.

log σ² = xᵀγ is the regression of log r², shifted by c so that e = r/σ has standard deviation 1:

    Σ w·x·(log r² + c − xᵀγ) = 0,    Σ w·(e − ē)² / (n − 1) = 1
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from iqlearn.common import Array
from iqlearn.core.equations import Derivative, Equations, Scores, summed_derivatives
from iqlearn.core.features import Features
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.regression_steps import LinearPredictor, Predictor, RegressionStep
from iqlearn.core.responses import Response
from iqlearn.core.sklearn_steps import Regressor
from iqlearn.core.steps import Fit, Fits, Step
from iqlearn.core.weighted import row_dot, weighted_sd
from iqlearn.evaluation.q_functions import Key, Terms

# A residual below this share of the response's size is rounding noise.
_ROUNDING = 1e-9
# Such a residual enters log r² as this many SDs: small, as 4% of normal ones are, but no outlier.
_ZERO_RESIDUAL = 0.05


@dataclass(frozen=True)
class VarianceFit(Fit):
    """``is_exact`` marks fits whose mean has no residual, so that σ is 0 whatever ``coef``."""

    standardized: Array
    is_exact: Array
    unshifted: Array


@dataclass(frozen=True)
class Scale:
    """Predicts σ."""

    log_variance: Predictor
    is_exact: Array
    exact_arms: tuple[int, ...]

    def predict(self, features: Features) -> Array:
        scale = _bounded_exp(self.log_variance.predict(features), 0.5)
        scale[:, self.is_exact] = scale[list(self.exact_arms)] = 0
        return scale


@dataclass(frozen=True, eq=False)
class VarianceStep(RegressionStep):
    """The first column of the design must be the intercept, which takes the shift.

    In ``exact_arms`` the mean's terms leave no spread: σ is 0 there, and their rows are not used.
    The part of the mean's response that is ``left_out`` counts for nothing in the spread.
    """

    mean: RegressionStep
    exact_arms: tuple[int, ...] = field(default=(), kw_only=True)
    left_out: Response = field(default=Response(), kw_only=True)

    @property
    def inputs(self) -> Sequence[Step]:
        return (self.mean, *self.left_out.inputs)

    @cached_property
    def has_residual(self) -> Array:
        """The rows in use, and those of the exact arms, whose residuals count as zero."""
        is_exact = np.isin(self.sample.arms, self.exact_arms)
        return np.asarray(self.sample.used | (is_exact & self.mean.sample.used))

    def fit(self, fits: Fits) -> VarianceFit:
        # These (B, n) arrays are most of a resample's cost, so each is reused in place.
        weights, response, used = self.sample.weights(fits), fits[self.mean].response, self.used
        resid = self.mean.fitted(fits)
        np.subtract(response, resid, out=resid)
        if self.left_out.parts:
            resid -= self.left_out.value(fits)
        resid[:, ~used] = 0
        square, total = np.square(resid), np.maximum(weights @ used.astype(float), 1)
        sd = np.sqrt(row_dot(weights, square) / total)
        rounding = _ROUNDING * np.sqrt(row_dot(response, response) / len(used))
        is_exact = sd <= rounding
        sd[is_exact] = 1
        is_zero = square <= np.where(is_exact, np.inf, rounding**2)[:, None]
        if is_zero.any():
            resid[is_zero] = 0
            np.copyto(square, (_ZERO_RESIDUAL * sd[:, None]) ** 2, where=is_zero)
        log_square = np.log(square, out=square)
        raw, unshifted = self._regress(weights, log_square)

        standardized = _bounded_exp(unshifted, -0.5)
        standardized *= resid
        excess = weighted_sd(standardized, weights, total)
        excess[excess == 0] = 1
        standardized *= 1 / excess[:, None]
        shift = 2 * np.log(excess)
        raw.coef[:, 0] += shift
        log_square += shift[:, None]
        return VarianceFit(
            log_square, raw.coef, raw.singular, standardized, is_exact, unshifted, models=raw.models
        )

    def result(self, fits: Fits) -> VarianceFit:
        return cast(VarianceFit, fits[self])

    def fitted(self, fits: Fits) -> Array:
        return self.sample.solver.fitted(fits[self].coef)

    def predictor(self, fits: Fits) -> Predictor:
        return LinearPredictor(fits[self].coef)

    def scale(self, fits: Fits) -> Scale:
        return Scale(self.predictor(fits), self.result(fits).is_exact, self.exact_arms)

    def gradient(self, fits: Fits, features: Features, arms: Array | int) -> Array | None:
        return features.matrix(arms)

    def standardized_derivatives(self, fits: Fits) -> list[Derivative] | None:
        """Of e at fixed σ, which is ∂r/σ."""
        of_resid = self.mean.residual_derivatives(fits)
        if of_resid is None:
            return None
        of_resid += self.left_out.times(-1.0).derivatives(fits) or []
        has_spread = self.sample.used & ~self.result(fits).is_exact[0]
        precision = np.exp(-self.fitted(fits)[0] / 2) * has_spread
        return [derivative.times(precision) for derivative in of_resid]

    def equations(self, fits: Fits) -> Equations | None:
        """In γ and then c."""
        solver, fit = self.sample.solver, self.result(fits)
        of_standardized = self.standardized_derivatives(fits)
        if of_standardized is None:
            return None
        if fit.is_exact[0]:
            no_error = Scores(solver.basis, fit.standardized[0], 0.0)
            inputs = summed_derivatives(solver.basis, of_standardized)
            return Equations([no_error], -np.eye(solver.rank), inputs)
        weights, e = solver.weights * solver.used, fit.standardized[0]
        n = weights.sum()
        centred = e - weights @ e / n
        scores = [
            Scores(solver.basis, self.residuals(fits), weights, solver),
            Scores(np.ones((len(e), 1)), (centred**2 - 1) / (n - 1), weights),
        ]
        # Each equation's slope in e. That of log e² is 2/e, whose mean is unstable, so is smoothed.
        of_log_square = 2 * weights * e / (e**2 + n**-0.4)
        of_spread = 2 * weights * centred / (n - 1)
        slopes = np.column_stack([(solver.basis.T * of_log_square).T, of_spread])
        jacobian = np.zeros((solver.rank + 1, solver.rank + 1))
        jacobian[:-1, :-1] = -np.eye(solver.rank)
        jacobian[:-1, -1] = weights @ solver.basis
        # ∂e/∂γ = −e·x/2
        jacobian[-1, :-1] = -(of_spread * e / 2) @ solver.basis
        return Equations(scores, jacobian, summed_derivatives(slopes, of_standardized))

    def _regress(self, weights: Array, log_square: Array) -> tuple[Fit, Array]:
        """The fit before its shift, and its fitted values."""
        coef, singular = self.sample.solver.solve(weights, log_square)
        coef[singular] = 0
        return Fit(log_square, coef, singular), self.sample.solver.fitted(coef)


@dataclass(frozen=True, eq=False)
class RegressorVarianceStep(VarianceStep):
    """A scikit-learn regressor for log r². Its one coefficient is the shift."""

    regressor: Regressor
    is_batched = False

    def fitted(self, fits: Fits) -> Array:
        fit = self.result(fits)
        return np.asarray((fit.unshifted + fit.coef) * self.sample.used)

    def predictor(self, fits: Fits) -> Predictor:
        return self.regressor.predictor(fits[self])

    def gradient(self, fits: Fits, features: Features, arms: Array | int) -> None:
        return None

    def equations(self, fits: Fits) -> None:
        return None

    def _regress(self, weights: Array, log_square: Array) -> tuple[Fit, Array]:
        fit = self.regressor.train(weights, log_square)
        return fit, self.regressor.held_out(weights, log_square)


@dataclass(frozen=True)
class LocationScale:
    """Predicts the μ and σ of a quantity μ + σ·e, each from the terms under its key."""

    mean: Predictor
    scale: Scale
    mean_key: Key
    variance_key: Key
    has_offset: bool

    def predict(self, terms: Terms) -> tuple[Array, Array]:
        features = terms[self.mean_key]
        features = features if self.has_offset else replace(features, offset=None)
        return self.mean.predict(features), self.scale.predict(terms[self.variance_key])


@dataclass(frozen=True)
class Quantity:
    """Something of stage 2, whose mean and variance stage 1 models."""

    variance: VarianceStep
    mean_key: Key
    variance_key: Key
    has_offset: bool = True

    def standardized(self, fits: Fits, rows: Array) -> Array:
        return self.variance.result(fits).standardized.compress(rows, axis=1)

    def predictor(self, fits: Fits) -> LocationScale:
        mean, scale = self.variance.mean.predictor(fits), self.variance.scale(fits)
        return LocationScale(mean, scale, self.mean_key, self.variance_key, self.has_offset)


def exact_arms(mean: RegressionStep, fits: Fits) -> tuple[int, ...]:
    """The arms in which a regression's terms determine its response, unless they do in all.

    Each is fitted alone, as slopes shared with another arm would leave it small residuals.
    """
    sample, response = mean.sample, fits[mean].response[0]
    tolerance = _ROUNDING * np.sqrt(np.mean(response**2))

    def is_exact(rows: Array) -> bool:
        solver = LeastSquares(sample.solver.basis[rows], np.ones(len(rows), dtype=bool))
        fitted = solver.basis @ (response[rows] @ solver.basis)
        return len(rows) > solver.rank and bool(np.abs(response[rows] - fitted).max() <= tolerance)

    seen = np.flatnonzero(np.bincount(sample.arms[sample.used])).tolist()
    arms = {arm: np.flatnonzero(sample.used & (sample.arms == arm)) for arm in seen}
    # A few rows are enough to show that most arms are not exact.
    few = 20 * sample.features.size
    exact = tuple(arm for arm, rows in arms.items() if is_exact(rows[:few]) and is_exact(rows))
    return exact if len(exact) < len(arms) else ()


def _bounded_exp(values: Array, factor: float) -> Array:
    """exp(factor·values). A resample can extrapolate wildly to rows that it gives no weight."""
    exponent = factor * values
    return np.asarray(np.exp(np.minimum(exponent, 300, out=exponent), out=exponent))
