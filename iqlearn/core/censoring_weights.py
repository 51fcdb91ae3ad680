"""Weights 1/K for censoring, where K is a row's chance of staying observed through its spell.

At each censoring time u of a stratum, c rows are censored and r rows stay beyond it, so that events
precede tied censorings. Without terms, K is Kaplan and Meier's:

    K = Π (1 − c / (c + r)),    over start ≤ u < end

With terms x it is exp(−exp(xᵀγ)·Σ h), from Cox's model with Breslow's hazard h.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse, special

from iqlearn.common import Array
from iqlearn.core.distributions import chi_square
from iqlearn.core.equations import Derivative
from iqlearn.core.groups import indicators
from iqlearn.core.row_weights import KnownWeight, RowWeight, WeightProduct
from iqlearn.core.steps import Fit, Fits, Step

_ROUNDING = 1e-8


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

    def summed(self, by_time: Array, *, with_exit: bool = False) -> Array:
        """(B, n): the sum over the times that each row stays beyond, or is censored at too."""
        spans, exits = self._matrices
        total = -(spans.T @ (np.cumsum(by_time, axis=0) - by_time))
        return np.asarray((total + exits.T @ by_time if with_exit else total).T)

    def hazard(self, weights: Array, relative: Array | None = None) -> Array:
        """(times, B): Breslow's estimate, for a relative hazard of 1."""
        censored, staying = self.risk_sets(weights if relative is None else weights * relative)
        number = censored if relative is None else self._matrices[1] @ weights.T
        return np.asarray(number / np.maximum(censored + staying, _ROUNDING))

    def martingale_residuals(self, weights: Array, relative: Array | None = None) -> Array:
        """(B, n): each row's censoring, less what was to be expected while it was at risk."""
        expected = self.summed(self.hazard(weights, relative), with_exit=True)
        return np.asarray(self.is_censored - expected * (1 if relative is None else relative))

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
        relative = self.relative_hazards(fits.weights)
        hazard = self.spells.hazard(fits.weights, relative)
        if relative is None:
            # A time that nobody stays beyond is in the spell of no row that has a weight.
            increments = -np.log1p(-np.where(hazard < 1 - _ROUNDING, hazard, 0))
            log_weights = self.spells.summed(increments)
        else:
            log_weights = relative * self.spells.summed(hazard)
        # Nobody stands for more than the whole trial.
        weights = np.exp(np.minimum(log_weights, np.log(fits.weights.sum(axis=1, keepdims=True))))
        return Fit.regular(weights * ~self.spells.is_censored)

    def martingale_residuals(self, weights: Array) -> Array:
        return self.spells.martingale_residuals(weights, self.relative_hazards(weights))

    def relative_hazards(self, weights: Array) -> Array | None:
        """Cox's score is Σw·x·M, for the martingale residuals M.

        Each step takes the information to be Σw·x·xᵀ·(expected censorings). That leaves out the
        centring within risk sets, so it is too large, and the steps approach the root from below.
        """
        if (terms := self.terms) is None:
            return None
        coef = np.zeros((len(weights), terms.shape[1]))
        for _ in range(200):
            relative = np.exp(np.clip(coef @ terms.T, -30, 30))
            resid = self.spells.martingale_residuals(weights, relative)
            expected = weights * (self.spells.is_censored - resid)
            total = np.maximum(expected.sum(axis=1, keepdims=True), _ROUNDING)
            sums = expected @ terms
            information = np.stack([(terms.T * row) @ terms for row in expected])
            information -= sums[:, :, None] * (sums / total)[:, None]
            # A prior with an SD of about 3 keeps a group that is never censored finite.
            scores = (weights * resid) @ terms - 0.1 * coef
            step = np.linalg.solve(information + 0.1 * np.eye(len(coef.T)), scores[..., None])
            coef += step[..., 0] / np.maximum(np.abs(step).max(axis=1), 1)
            if np.abs(step).max() < 1e-5:
                break
        return np.asarray(np.exp(np.clip(coef @ terms.T, -30, 30)))


@dataclass(frozen=True, eq=False)
class CensoringWeight(RowWeight):
    """Every resample refits it. The sandwich takes it as known, which errs on the wide side.

    ``fitted`` is its value in the data.
    """

    step: CensoringStep
    fitted: Array

    @classmethod
    def of(cls, step: CensoringStep, weights: Array) -> "CensoringWeight":
        return cls(step, Fits(weights[None])[step].coef[0])

    def value(self, fits: Fits) -> Array:
        return fits[self.step].coef

    def log_derivatives(self, fits: Fits) -> list[Derivative]:
        return []

    def on_coreset(self, rows: Array, fits: Fits) -> RowWeight:
        """It varies as its refits to those rows do, about its value in the whole trial."""
        terms = None if self.step.terms is None else self.step.terms[rows]
        own = self.of(
            replace(self.step, spells=self.step.spells[rows], terms=terms), fits.weights[0]
        )
        return WeightProduct([own, KnownWeight(self.fitted[rows] / np.maximum(own.fitted, 1))])
