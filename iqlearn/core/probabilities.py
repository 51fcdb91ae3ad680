"""The probability of each row's category as a step, and its inverse as a row weight.

Both steps fit log(pⱼ/p₀) = xᵀθⱼ by maximum likelihood, so they share their equations:

    ∂log p/∂θⱼ = x·(1{category = j} − pⱼ),    information Iⱼₖ = Σ w·x·xᵀ·pⱼ·(1{j = k} − pₖ)
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.equations import Derivative, Equations, Scores
from iqlearn.core.families import BINOMIAL, RIDGE, damping
from iqlearn.core.groups import membership
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.row_weights import RowWeight
from iqlearn.core.steps import Fit, Fits, Step


@dataclass(frozen=True, eq=False)
class ProbabilityStep(Step):
    """``is_category`` (J, n) is false in unused rows."""

    is_category: Array

    @property
    @abstractmethod
    def design(self) -> Array: ...

    @abstractmethod
    def probabilities(self, fits: Fits) -> Array:
        """(B, J, n)."""

    @property
    def used(self) -> Array:
        return np.asarray(self.is_category.any(axis=0))

    def weights(self, fits: Fits) -> Array:
        return np.asarray(fits.weights * self.used)

    def log_derivative(self, fits: Fits) -> Derivative:
        """Of each row's probability of its own category."""
        errors = np.where(self.used, self.is_category - self.probabilities(fits)[0], 0)
        matrix = np.hstack([self.design * error[:, None] for error in errors[1:]])
        return Derivative(self, matrix, np.eye(matrix.shape[1]))

    def equations(self, fits: Fits) -> Equations:
        weights, matrix = self.weights(fits), self.log_derivative(fits).matrix
        information = _information(self.design, np.nan_to_num(self.probabilities(fits)), weights)
        return Equations([Scores(matrix, np.ones(len(matrix)), weights[0])], -information[0])


@dataclass(frozen=True, eq=False)
class LogitStep(ProbabilityStep):
    """A logistic or multinomial regression on ``terms``, whose coefficients are in the basis."""

    terms: Array
    solver: LeastSquares

    @property
    def design(self) -> Array:
        return np.asarray(self.terms @ self.solver.to_coef)

    def fit(self, fits: Fits) -> Fit:
        """Newton's method, from equal probabilities."""
        weights, basis = self.weights(fits), self.solver.basis
        if len(self.is_category) == 2:
            # The same equations, by a routine that takes a third of the time.
            found = BINOMIAL.uncorrected().solve(
                self.solver, weights, 1.0 * self.is_category[1:], None
            )
            return Fit(
                self.is_category, (found.coef @ self.solver.to_basis.T)[:, None], found.singular
            )
        coef = np.zeros((len(weights), len(self.is_category) - 1, self.solver.rank))
        singular = self.solver.solve(weights, np.zeros(len(basis)))[1]
        active = np.flatnonzero(~singular)
        for _ in range(100):
            if not len(active):
                break
            log_odds, counts = coef[active] @ basis.T, weights[active]
            fitted = _softmax(log_odds)
            errors = (self.is_category - fitted)[:, 1:] - RIDGE * log_odds
            scores = ((counts[:, None] * errors) @ basis).reshape(len(active), -1, 1)
            step = np.linalg.solve(_information(basis, fitted, counts), scores)
            step = step.reshape(len(active), -1, self.solver.rank)
            change = np.abs(step @ basis.T).max(axis=(1, 2))
            coef[active] += step * damping(change, np.abs(log_odds).max(axis=(1, 2)))[:, None, None]
            active = active[change > 1e-6]
        return Fit(self.is_category, coef, singular)

    def probabilities(self, fits: Fits) -> Array:
        return _softmax(fits[self].coef @ self.design.T)


@dataclass(frozen=True, eq=False)
class SharesStep(ProbabilityStep):
    """The saturated model: each category's share within ``strata``, missing in an empty one."""

    strata: Array

    @property
    def design(self) -> Array:
        return np.asarray(self.strata[:, None] == np.unique(self.strata[self.used]), dtype=float)

    def fit(self, fits: Fits) -> Fit:
        weights, members = self.weights(fits), membership(self.strata)
        totals = np.stack([(members @ (weights * rows).T).T for rows in self.is_category], axis=1)
        sizes = totals.sum(axis=1, keepdims=True)
        return Fit.regular(totals / np.where(sizes > 0, sizes, np.nan))

    def probabilities(self, fits: Fits) -> Array:
        return np.asarray(fits[self].coef[..., self.strata])


@dataclass(frozen=True, eq=False)
class InverseProbability(RowWeight):
    """1/p of each row's own category, and 1 in the rows that the step does not use."""

    step: ProbabilityStep

    @property
    def inputs(self) -> Sequence[Step]:
        return (self.step,)

    def value(self, fits: Fits) -> Array:
        own = np.where(self.step.is_category, self.step.probabilities(fits), 0).sum(axis=1)
        # p may also vanish in a row that a resample left out, where the weight does not matter.
        return np.asarray(1 / np.where(own > 1e-100, own, 1))

    def log_derivatives(self, fits: Fits) -> list[Derivative]:
        return [self.step.log_derivative(fits).times(-1.0)]


def _softmax(log_odds: Array) -> Array:
    odds = np.ones((len(log_odds), log_odds.shape[1] + 1, log_odds.shape[2]))
    np.exp(np.minimum(log_odds, 300), out=odds[:, 1:])
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def _information(design: Array, probabilities: Array, weights: Array) -> Array:
    """(B, (J − 1)·p, (J − 1)·p), with the ridge that keeps a category that is never seen finite."""

    def block(j: int, k: int) -> Array:
        p_j, p_k = probabilities[:, j], probabilities[:, k]
        curvature = p_j * (1 - p_j) + RIDGE if j == k else -p_j * p_k
        return np.asarray((design.T * (weights * curvature)[:, None]) @ design)

    others = range(1, probabilities.shape[1])
    return np.block([[block(j, k) for k in others] for j in others])
