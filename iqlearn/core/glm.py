"""A generalised linear model as a step. With row weights w and its own weights ω, it solves

    Σᵢ wᵢ·ωᵢ·xᵢ·(yᵢ − μ(offsetᵢ + xᵢᵀβ)) = 0

where y and ω may both come from the fits of other steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.equations import Derivative, Equations, Scores, summed_derivatives
from iqlearn.core.families import GAUSSIAN, RIDGE, Family
from iqlearn.core.features import Features
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.responses import Linear, Response
from iqlearn.core.row_weights import RowWeight
from iqlearn.core.small_samples import PooledNoise
from iqlearn.core.steps import Fit, Fits, LinearPredictor, RegressionStep, Step
from iqlearn.core.support import Support

# From this leverage up, a row is in a cell of one or two.
_FRAGILE_LEVERAGE = 0.499


@dataclass(frozen=True, eq=False)
class GLMStep(RegressionStep):
    """``support`` is that of the observed outcome in its response, if it is known."""

    response: Response
    family: Family = GAUSSIAN
    weight: RowWeight | None = None
    support: Support | None = None

    @property
    def inputs(self) -> Sequence[Step]:
        return [*self.response.inputs, *(self.weight.inputs if self.weight else ())]

    def fit(self, fits: Fits) -> Fit:
        response = self.response.value(fits)
        if self in fits.noise:
            rows, noise = fits.noise[self]
            response = np.broadcast_to(response, fits.weights.shape).copy()
            response[:, rows] += noise
        weights = fits.weights * self.weight.value(fits) if self.weight else fits.weights
        solver, offset = self.sample.solver, self.sample.features.offset
        return Fit(response, *self.family.solve(solver, weights, response, offset))

    def predictor(self, fits: Fits) -> LinearPredictor:
        return LinearPredictor(fits[self].coef, self.family)

    def fitted(self, fits: Fits) -> Array:
        linear, offset = self.sample.solver.fitted(fits[self].coef), self.sample.features.offset
        if offset is None and self.family == GAUSSIAN:
            return linear
        mean = self.family.mean(linear if offset is None else linear + offset)
        return np.asarray(mean * self.sample.used)

    def prediction(self, arms: Array) -> Response:
        """Its prediction for every row, under the treatments ``arms``."""
        features = self.sample.features
        return Response.of(Linear(self, features.matrix(arms), None, features.offset, self.family))

    def residual(self) -> Response:
        """Zero outside the rows in use."""
        return (self.response - self.prediction(self.sample.arms)).times(self.sample.used)

    def gradient(self, fits: Fits, features: Features, arms: Array | int) -> Array:
        matrix = features.matrix(arms)
        if self.family == GAUSSIAN:
            return matrix
        prediction = Linear(self, matrix, None, features.offset, self.family).value(fits)[0]
        return np.asarray((matrix.T * self.family.slope(prediction)).T)

    def residual_derivatives(self, fits: Fits) -> list[Derivative] | None:
        of_response, solver = self.response.derivatives(fits), self.sample.solver
        if of_response is None:
            return None
        slope = self.family.slope(self.fitted(fits)[0])
        return [*of_response, Derivative(self, solver.basis, np.eye(solver.rank), -slope)]

    def equations(self, fits: Fits) -> Equations | None:
        """ψ = w·ω·z·r, for z a basis of the terms that is orthonormal under w·ω."""
        of_response = self.response.derivatives(fits)
        of_log_weight = self.weight.log_derivatives(fits) if self.weight else []
        if of_response is None or of_log_weight is None:
            return None
        solver, resid = self.sample.solver, self.residuals(fits)
        if self.weight:
            weights = solver.weights * self.weight.value(fits)[0]
            solver = LeastSquares(solver.basis, solver.used & (weights > 0), weights)
        if self.family == GAUSSIAN and not self.weight:
            information = np.eye(solver.rank)
        else:
            curvature = self.family.slope(self.fitted(fits)[0])
            curvature = curvature if self.family == GAUSSIAN else curvature + RIDGE
            information = (solver.basis.T * (solver.weights * curvature)) @ self.sample.solver.basis
        # ∂ψ = w·ω·z·(∂y + r·∂log ω)
        changes = [*of_response, *(derivative.times(resid) for derivative in of_log_weight)]
        inputs = summed_derivatives(solver.basis, (each.times(solver.weights) for each in changes))
        scores = Scores(solver.basis, resid, solver.weights, solver)
        return Equations([scores], -information, inputs)

    def pooled_noise(self, fits: Fits) -> PooledNoise | None:
        if self.inputs or self.weight or self.family != GAUSSIAN:
            return None
        return self._noise_in(self.used, fits)

    def absorbed_noise(self, fits: Fits) -> Array | None:
        """Resampling cannot show the noise of a cell of one or two, nor of one with no events.

        The first gets the pooled SD times its leverage. In the second, a mean μ near the end of
        the range allows a variance of at most (μ − low)·(high − μ), which is made up to the pooled.
        """
        if self.family != GAUSSIAN:
            return None
        leverage = self.sample.solver.leverage
        sd = np.where(leverage > _FRAGILE_LEVERAGE, leverage, 0)
        if sd.any():
            sd *= np.sqrt(self._noise_in(self.used, fits).variance)
        is_observed = self.used & (fits[self].response[0] == self.response.observed)
        if self.support and self.support.spacing and is_observed.any():
            mean = self.support.clip(self.fitted(fits)[0])
            most = (mean - self.support.low) * (self.support.high - mean)
            shortfall = np.maximum(self._noise_in(is_observed, fits).variance - most, 0)
            # A patient's copies share one draw, which doubles its variance in a resample.
            sd = np.maximum(sd, np.sqrt(shortfall / 2) * is_observed)
        return sd if sd.any() else None

    def _noise_in(self, rows: Array, fits: Fits) -> PooledNoise:
        resid, leverage = self.residuals(fits)[rows], self.sample.solver.leverage[rows]
        spacing = self.support.spacing if self.support else 0.0
        return PooledNoise.of(resid, fits.weights[0, rows], leverage, spacing)
