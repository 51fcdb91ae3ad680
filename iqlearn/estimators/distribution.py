"""IQ-learning for thresholds and quantiles: the whole distribution of the outcome.

If Y = Q2 + ε, with ε independent of the history and distribution function F, then

    P(Y ≤ y | h, a) = E F(y − m − |Δ|)

over the paired standardised residuals of m and Δ (after Linn, Laber and Stefanski, JASA 2017).
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from iqlearn.common import Array
from iqlearn.estimators.iq_learning import InteractiveQFunction, MixedQFunction, VarianceStep
from iqlearn.estimators.steps import Fit, Fits, Step, Terms, open_to
from iqlearn.numerics import densities
from iqlearn.numerics.distributions import TabulatedCdf, solve_increasing
from iqlearn.numerics.least_squares import weighted_quantile

_CHUNK_CELLS = 2**16


class Distribution(Protocol):
    @property
    def steps(self) -> Sequence[Step]: ...

    def cdf(self, fits: Fits, terms: Terms, y: Array) -> Array:
        """(J, B, k): the chance of an outcome up to y, which is (B,)."""


def _noise(step: Step, fits: Fits, rows: Array) -> TabulatedCdf:
    resid = fits[step].response - step.fitted(fits)
    return TabulatedCdf(resid[:, rows], fits.weights[:, rows])


@dataclass(frozen=True)
class ShiftedNoise:
    """A regression's prediction plus its residuals, pooled or else those of the same arm."""

    step: Step
    by_arm: bool = False

    @property
    def steps(self) -> Sequence[Step]:
        return (self.step,)

    def cdf(self, fits: Fits, terms: Terms, y: Array) -> Array:
        sample, values = self.step.sample, y[:, None] - self.step.predict(fits, terms[self.step])
        for arm, points in enumerate(values):
            own = sample.used & (sample.arms == arm)
            values[arm] = _noise(
                self.step, fits, own if self.by_arm and own.any() else sample.used
            )(points)
        return np.asarray(values)


@dataclass(frozen=True)
class _Donors:
    variances: Sequence[VarianceStep]
    rows: Array
    cells: Any


class PairedDistribution:
    """Among the eligible. Without ``gains``, ``spread`` models the whole stage-2 Q-value."""

    def __init__(
        self, stage2: Step, spread: VarianceStep, gains: InteractiveQFunction | None, fits: Fits
    ) -> None:
        self.stage2, self.spread, self.gains = stage2, spread, gains
        self._donors = {}
        for arm in range(len(spread.sample.features.coding)):
            choice = gains.choices.get(arm) if gains else None
            variances = [spread, *(choice.variances if choice else ())]
            used = np.logical_and.reduce([each.sample.used for each in variances])
            rows = np.flatnonzero(used & (spread.sample.arms == arm))
            resid = np.array([each.result(fits).standardized[0, rows] for each in variances])
            if len(rows):
                self._donors[arm] = _Donors(variances, rows, densities.compressor(resid))

    @property
    def steps(self) -> Sequence[Step]:
        return *(self.gains.steps if self.gains else [self.spread.mean]), self.spread

    def cdf(self, fits: Fits, terms: Terms, y: Array) -> Array:
        noise = _noise(self.stage2, fits, self.stage2.sample.used)
        variances = [step for step in self.steps if isinstance(step, VarianceStep)]
        centres = {step: step.mean.predict(fits, terms[step.mean]) for step in variances}
        scales = {step: step.scale(fits, terms[step]) for step in variances}
        values: Array = np.zeros_like(centres[self.spread])
        for arm, donors in self._donors.items():
            resid = np.array(
                [each.result(fits).standardized[:, donors.rows] for each in donors.variances]
            )
            weights = fits.weights[:, donors.rows]
            if self.gains and self.gains.density == "normal":
                resid = densities.normal_like(resid, weights)
                weights = np.ones(resid.shape[1:])
            else:
                resid, weights = densities.compress(donors.cells, resid, weights)
            shares = (weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300))[..., None]
            step = max(1, _CHUNK_CELLS // weights.size)
            for start in range(0, values.shape[2], step):
                some = slice(start, start + step)
                main, *contrasts = (
                    centres[each][arm, :, some, None]
                    + scales[each][arm, :, some, None] * e[:, None]
                    for each, e in zip(donors.variances, resid, strict=True)
                )
                main += self._best(contrasts)
                values[arm, :, some] = (
                    noise(np.subtract(y[:, None, None], main, out=main)) @ shares
                )[..., 0]
        return values

    def _best(self, contrasts: list[Array]) -> Array | float:
        if self.gains is None or not contrasts:
            return 0.0
        options = contrasts if len(contrasts) > 1 else [contrasts[0], -contrasts[0]]
        return functools.reduce(np.maximum if self.gains.direction > 0 else np.minimum, options)


@dataclass(frozen=True)
class MixedDistribution:
    eligible: Distribution
    mixture: MixedQFunction

    @property
    def steps(self) -> Sequence[Step]:
        return *self.eligible.steps, self.mixture.others, *filter(None, [self.mixture.chance])

    def cdf(self, fits: Fits, terms: Terms, y: Array) -> Array:
        others = ShiftedNoise(self.mixture.others, by_arm=True).cdf(fits, terms, y)
        gain = self.eligible.cdf(fits, terms, y) - others
        return np.asarray(others + self.mixture.shares(fits, terms, others.shape) * gain)


@dataclass(frozen=True, eq=False)
class QuantileStep(Step):
    """Its one coefficient is the best τ-quantile that a regime can reach."""

    distribution: Distribution
    tau: float
    direction: int
    start: tuple[float, float]

    @classmethod
    def of(
        cls, distribution: Distribution, tau: float, direction: int, outcomes: Array
    ) -> "QuantileStep":
        levels = np.array([tau / 2, (1 + tau) / 2])
        low, high = weighted_quantile(outcomes, np.ones(len(outcomes)), levels)
        start = low, max(high, low + outcomes.std())
        return cls(distribution.steps[0].sample, distribution, tau, direction, start)

    @property
    def inputs(self) -> Sequence[Step]:
        return self.distribution.steps

    def fit(self, fits: Fits) -> Fit:
        terms = {step: step.sample.features for step in self.distribution.steps}
        weights = fits.weights * (open_to(terms).any(axis=1) & (self.sample.arms >= 0))
        best = np.min if self.direction > 0 else np.max

        def cdf(y: Array) -> Array:
            chances = best(self.distribution.cdf(fits, terms, y), axis=0)
            return np.asarray(np.average(chances, axis=1, weights=weights))

        low, high = (np.full(len(weights), each) for each in self.start)
        root = solve_increasing(cdf, self.tau, low, high)
        return Fit(np.zeros((1, 0)), root[:, None], np.zeros(len(root), dtype=bool))


@dataclass(frozen=True)
class ChanceQFunction:
    """The chance of an outcome above the threshold or, with ``direction`` −1, below it."""

    distribution: Distribution
    threshold: float | QuantileStep
    direction: int

    @property
    def steps(self) -> Sequence[Step]:
        return self.distribution.steps

    def level(self, fits: Fits) -> Array:
        if isinstance(self.threshold, QuantileStep):
            return fits[self.threshold].coef[:, 0]
        return np.full(len(fits.weights), self.threshold)

    def q_values(self, fits: Fits, terms: Terms) -> Array:
        below = self.distribution.cdf(fits, terms, self.level(fits))
        return 1 - below if self.direction > 0 else below
