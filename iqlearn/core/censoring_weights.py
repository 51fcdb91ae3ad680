"""Weights 1/K for censoring, where K is a row's chance of staying observed through its spell.

At each censoring time u of a stratum, some rows are censored and some stay beyond it; events
precede tied censorings. A row's odds of being censored then are λ·ρ, with ρ = exp(xᵀγ), so that

    λ = (the number censored) / Σρ, over those who stay;    1/K = Π (1 + λ·ρ), over start ≤ u < end

Without terms x, K is Kaplan and Meier's. With them it is Cox's model, in the form that allows for
tied times (Breslow, Biometrika 68, 1981).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse, special

from iqlearn.common import Array
from iqlearn.core.distributions import chi_square
from iqlearn.core.equations import Derivative
from iqlearn.core.groups import indicators
from iqlearn.core.row_weights import RowWeight
from iqlearn.core.steps import Fit, Fits, Step

_ROUNDING = 1e-8
_LARGE_ODDS = 0.15
# Larger log odds would make a group's chance of staying no nearer to zero, and cost all precision.
_REACH = 6
# The precision of a prior with an SD of about 3. It keeps a group that is never censored finite.
_PRIOR = 0.1


@dataclass(frozen=True, eq=False)
class Spells:
    """Each row is observed from ``start`` to ``end``. One in no stratum (−1) is never at risk."""

    start: Array
    end: Array
    is_censored: Array
    strata: Array

    def __getitem__(self, rows: Array) -> "Spells":
        return Spells(self.start[rows], self.end[rows], self.is_censored[rows], self.strata[rows])

    def risk_sets(self, weights: Array) -> tuple[Array, Array]:
        """(times, B): the weight censored at each stratum's times, and that which stays beyond."""
        spans, exits = self._matrices
        staying = np.cumsum(spans @ weights.T, axis=0)
        return exits @ weights.T, np.where(staying > _ROUNDING, staying, 0)

    def summed(self, by_time: Array) -> Array:
        """(B, n): the sum of (times, B) values over the times that each row stays beyond."""
        return np.asarray(-(self._matrices[0].T @ (np.cumsum(by_time, axis=0) - by_time)).T)

    def odds(self, weights: Array, relative: Array | float = 1.0) -> Array:
        """(times, B): λ. It is 0 where nobody stays, as no row with a weight spans that time."""
        staying = self.risk_sets(weights * relative)[1]
        return np.asarray(self._matrices[1] @ weights.T / np.where(staying > 0, staying, np.inf))

    def residuals(self, weights: Array, relative: Array | float = 1.0) -> tuple[Array, Array]:
        """(B, n): each row's censoring less its odds so far, with mean zero; and those odds."""
        odds = self.odds(weights, relative)
        expected = relative * self.summed(odds)
        return (self._matrices[1].T @ (1.0 * (odds > 0))).T - expected, expected

    def log_rank_pvalue(self, groups: Array) -> float:
        """That these groups have the same hazard of censoring, within each stratum."""
        censored, staying = self.risk_sets(indicators(groups).T)
        number, size = censored.sum(axis=1), np.maximum((censored + staying).sum(axis=1), 1)
        shares = (censored + staying) / size[:, None]
        factor = number * (size - number) / np.maximum(size - 1, 1)
        covariance = np.diag(factor @ shares) - (shares.T * factor) @ shares
        if not covariance.max() > _ROUNDING:
            return 1.0
        statistic, df = chi_square(censored.sum(axis=0) - number @ shares, covariance)
        return float(special.chdtrc(df, statistic))

    @cached_property
    def _matrices(self) -> "tuple[sparse.csr_array[np.float64], sparse.csr_array[np.float64]]":
        """(times + 1, n): +1 where a row enters and −1 where it leaves; and 1 if it is censored."""
        rows = np.flatnonzero(self.strata >= 0)
        is_censored = self.is_censored[rows]
        times = np.unique(self.end[rows][is_censored])
        # Each stratum's times follow those of the one before.
        start, end = (
            self.strata[rows] * (len(times) + 1) + times.searchsorted(each[rows])
            for each in (self.start, self.end)
        )
        cells = np.unique(end[is_censored])

        def matrix(keys: Array, columns: Array) -> "sparse.csr_array[np.float64]":
            entries = np.ones(len(keys)), (cells.searchsorted(keys), columns)
            return sparse.csr_array(entries, shape=(len(cells) + 1, len(self.strata)))

        return matrix(start, rows) - matrix(end, rows), matrix(end[is_censored], rows[is_censored])


@dataclass(frozen=True, eq=False)
class CensoringStep(Step):
    """Its coefficients are the (B, n) weights, which are zero for the censored.

    ``terms`` have mean 0 and SD 1.
    """

    spells: Spells
    terms: Array | None = None

    def fit(self, fits: Fits) -> Fit:
        relative = self.relative_odds(fits.weights)
        odds = self.spells.odds(fits.weights, relative)
        if self.terms is None:
            log_weights = self.spells.summed(np.log1p(odds))
        else:
            log_weights = self._log_product(odds, np.asarray(relative))
        # Nobody stands for more than the whole trial.
        weights = np.exp(np.minimum(log_weights, np.log(fits.weights.sum(axis=1, keepdims=True))))
        return Fit.regular(weights * ~self.spells.is_censored)

    def residuals(self, weights: Array) -> Array:
        return self.spells.residuals(weights, self.relative_odds(weights))[0]

    def _log_product(self, odds: Array, relative: Array) -> Array:
        """Σ log(1 + λ·ρ). The many small terms count as equal ones with the same two moments."""
        is_large = odds.max(axis=1) > _LARGE_ODDS
        small = odds * ~is_large[:, None]
        total, squares = (np.maximum(self.spells.summed(small**k), 1e-100) for k in (1, 2))
        typical = np.minimum(squares / total, _LARGE_ODDS)
        log_product = total / typical * np.log1p(typical * relative)
        for time in np.flatnonzero(is_large):
            spans_it = self.spells.summed(1.0 * (np.arange(len(odds)) == time)[:, None])[0] > 0.5
            log_product[:, spans_it] += np.log1p(odds[time, :, None] * relative[:, spans_it])
        return np.asarray(log_product)

    def relative_odds(self, weights: Array) -> Array | float:
        """ρ, at the root of Σw·x·(residual).

        Each step takes the information to be the covariance of x under the weights w·(odds so far).
        That is not centred within each time, so it is too large, and the steps never overshoot.
        """
        if (terms := self.terms) is None:
            return 1.0
        size = terms.shape[1]
        coef, active = np.zeros((len(weights), size)), np.arange(len(weights))
        for _ in range(30):
            own = weights[active]
            relative = np.exp(np.clip(coef[active] @ terms.T, -_REACH, _REACH))
            resid, expected = self.spells.residuals(own, relative)
            expected = own * expected
            sums, total = expected @ terms, np.maximum(expected.sum(axis=1), _ROUNDING)
            information = np.stack([expected @ (terms * each[:, None]) for each in terms.T], axis=1)
            information -= sums[:, :, None] * sums[:, None] / total[:, None, None]
            scores = (own * resid) @ terms - _PRIOR * coef[active]
            step = np.linalg.solve(information + _PRIOR * np.eye(size), scores[..., None])[..., 0]
            change = np.abs(step).max(axis=1)
            coef[active] += step / np.maximum(change, 1)[:, None]
            if not len(active := active[change > 1e-3]):
                break
        return np.asarray(np.exp(np.clip(coef @ terms.T, -_REACH, _REACH)))


@dataclass(frozen=True, eq=False)
class CensoringWeight(RowWeight):
    """Its derivatives are left out, so the sandwich takes it as known."""

    step: CensoringStep

    def value(self, fits: Fits) -> Array:
        return fits[self.step].coef

    def log_derivatives(self, fits: Fits) -> list[Derivative]:
        return []
