"""Families of a generalised linear model, each with its canonical link and a batched fit."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.least_squares import LeastSquares

# A penalty on the squared log odds. It is too small to move an ordinary fit, and where a group is
# all of one kind it stops the log odds near ±18, in place of infinity.
RIDGE = 1e-9
_LARGEST_STEP = 10


class Family(ABC):
    @abstractmethod
    def mean(self, linear: Array) -> Array:
        """μ, from the linear predictor η."""

    @abstractmethod
    def slope(self, mean: Array) -> Array | float:
        """dμ/dη."""

    @abstractmethod
    def solve(
        self, solver: LeastSquares, weights: Array, response: Array, offset: Array | None
    ) -> tuple[Array, Array]:
        """Coefficients (B, p) that solve Σw·x·(y − μ) = 0, and which of the B fits are singular."""


@dataclass(frozen=True)
class Gaussian(Family):
    def mean(self, linear: Array) -> Array:
        return linear

    def slope(self, mean: Array) -> float:
        return 1.0

    def solve(
        self, solver: LeastSquares, weights: Array, response: Array, offset: Array | None
    ) -> tuple[Array, Array]:
        return solver.solve(weights, response if offset is None else response - offset)


@dataclass(frozen=True)
class Binomial(Family):
    def mean(self, linear: Array) -> Array:
        return np.asarray(special.expit(linear))

    def slope(self, mean: Array) -> Array:
        return np.asarray(mean * (1 - mean))

    def solve(
        self, solver: LeastSquares, weights: Array, response: Array, offset: Array | None
    ) -> tuple[Array, Array]:
        """Newton's method, from its first step away from log odds of zero."""
        coef, singular = GAUSSIAN.solve(solver, weights, 4 * response - 2.0, offset)
        coef[singular] = 0
        active = np.flatnonzero(~singular)
        for _ in range(100):
            if not len(active):
                break
            linear, counts = solver.fitted(coef[active]), weights[active]
            probability = self.mean(linear if offset is None else linear + offset)
            events = response if len(response) == 1 else response[active]
            scores = (counts * (events - probability - RIDGE * linear)) @ solver.basis
            curvature = counts * (self.slope(probability) + RIDGE)
            step = solver.solve_sums(curvature, scores[:, None])[0][:, 0]
            change = np.abs(solver.fitted(step)).max(axis=1)
            coef[active] += step * damping(change, np.abs(linear).max(axis=1))[:, None]
            # Convergence is quadratic, so a step this small leaves an error of about its square.
            active = active[change > 1e-5]
        return coef, singular


def damping(change: Array, log_odds: Array) -> Array:
    """The share of a Newton step to take, given the largest change and the largest log odds."""
    allowed = _LARGEST_STEP + log_odds / 2
    return np.asarray(allowed / np.maximum(change, allowed))


GAUSSIAN, BINOMIAL = Gaussian(), Binomial()
