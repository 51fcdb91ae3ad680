"""IQ-learning for thresholds and quantiles: the whole distribution of the outcome.

With Y = m + Δₐ + σₐ·e under the second treatment a, and Fₐ the distribution function of its e,

    P(Y ≤ y | h, a₁) = E Fₐ((y − m − Δₐ) / σₐ)

over the paired standardised residuals of m, Δ and log σ². Inside the expectation, a is the best
treatment for the target. If the noise is the same under all, that is the one with the best Δₐ
(Linn, Laber and Stefanski, JASA 2017).
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from iqlearn.common import Array
from iqlearn.core.least_squares import weighted_quantile
from iqlearn.core.roots import TabulatedCdf, solve_increasing
from iqlearn.core.steps import Fit, Fits, Linear, LinearStep, Response, Step, Terms, open_to
from iqlearn.regimes.iq import densities
from iqlearn.regimes.iq.noise import NoiseModel
from iqlearn.regimes.iq.q_function import InteractiveQFunction, MixedQFunction, VarianceStep
from iqlearn.trial.eligibility import patterns

_CHUNK_CELLS = 2**16


class Distribution(Protocol):
    @property
    def steps(self) -> Sequence[Step]: ...

    def cdf(self, fits: Fits, terms: Terms, y: Array, aim: Array | None) -> Array:
        """(J, B, k): the chance of an outcome up to y, which is (B,).

        A later treatment is chosen for the threshold ``aim`` or, without one, for the mean.
        """


@dataclass(frozen=True)
class ShiftedNoise:
    """A regression's prediction plus its noise."""

    noise: NoiseModel

    @property
    def steps(self) -> Sequence[Step]:
        return (self.noise.step,)

    def cdf(self, fits: Fits, terms: Terms, y: Array, aim: Array | None) -> Array:
        noise, features = self.noise, terms[self.noise.step]
        values = y[:, None] - noise.step.predict(fits, features)
        if noise.log_variance is not None:
            values /= noise.log_variance.scale(fits, noise.variance_terms(features))
        first_arms = np.asarray(
            features.first_arms if noise.by_first else np.zeros(values.shape[2])
        )
        for first in np.unique(first_arms):
            patients = first_arms == first
            for arm, points in enumerate(values):
                points[:, patients] = noise.distribution(fits, first, arm)(points[:, patients])
        return np.asarray(values)


@dataclass(frozen=True)
class _Option:
    """A second treatment, whose Q-value is m + sign·contrast."""

    arm: int
    contrast: VarianceStep | None = None
    sign: int = 1
    log_variance: VarianceStep | None = None


@dataclass(frozen=True)
class _Pool:
    """Patients with one first treatment and the same options, who lend their residuals."""

    first: int
    rows: Array
    options: Sequence[_Option]
    variances: Sequence[VarianceStep]
    cells: Any


class PairedDistribution:
    """Among the eligible, when second treatments are chosen from ``gains`` or else by ``rule``.

    ``spread`` models m or, under a rule, the whole stage-2 Q-value.
    """

    def __init__(
        self,
        noise: NoiseModel,
        spread: VarianceStep,
        fits: Fits,
        *,
        gains: InteractiveQFunction | None = None,
        rule: Array | None = None,
    ) -> None:
        self._noise, self._spread, self._gains = noise, spread, gains
        self._direction = gains.direction if gains else 1
        features = noise.step.sample.features
        arms = range(len(features.coding))
        self._log_variances: dict[int, VarianceStep] = {}
        if noise.log_variance is not None:
            terms = noise.log_variance.sample.features
            mean_sample = spread.mean.sample
            sample = mean_sample.on(replace(mean_sample.features, offset=None), mean_sample.used)
            rows = spread.sample.on(spread.sample.features, spread.has_residual)
            for arm in arms:
                mean = LinearStep(
                    sample, Response.of(Linear(noise.log_variance, terms.matrix(arm)))
                )
                self._log_variances[arm] = VarianceStep(rows, mean, False)
        is_open = features.options if rule is None else rule[:, None] == arms
        self._pools = [
            pool
            for first in range(len(spread.sample.features.coding))
            for pool in self._pools_after(first, is_open, fits)
        ]

    @property
    def steps(self) -> Sequence[Step]:
        return *(self._gains.steps if self._gains else [self._spread.mean]), self._spread

    def cdf(self, fits: Fits, terms: Terms, y: Array, aim: Array | None) -> Array:
        terms = dict(terms)
        for step in self._log_variances.values():
            terms[step] = terms[self._spread]
            terms[step.mean] = replace(terms[self._spread.mean], offset=None)
        variances = dict.fromkeys(step for pool in self._pools for step in pool.variances)
        centres = {step: step.mean.predict(fits, terms[step.mean]) for step in variances}
        scales = {step: step.scale(fits, terms[step]) for step in variances}
        totals: Array = np.zeros_like(centres[self._spread])
        masses = np.zeros((*totals.shape[:2], 1))
        for pool in self._pools:
            first, (resid, weights) = pool.first, self._residuals(pool, fits)
            masses[first, :, 0] += weights.sum(axis=1)
            options = pool.options[:1] if self._noise.favours_no_arm else pool.options
            noise = [self._noise.distribution(fits, first, each.arm) for each in options]
            length = max(1, _CHUNK_CELLS // weights.size)
            for start in range(0, totals.shape[2], length):
                some = slice(start, start + length)
                draws = {
                    step: centres[step][first, :, some, None]
                    + scales[step][first, :, some, None] * e[:, None]
                    for step, e in zip(pool.variances, resid, strict=True)
                }
                below = self._chance_below(pool.options, noise, draws, y, aim)
                totals[first, :, some] += (below @ weights[..., None])[..., 0]
        return np.asarray(totals / np.maximum(masses, 1e-300))

    def _chance_below(
        self,
        options: Sequence[_Option],
        noise: Sequence[TabulatedCdf],
        draws: Mapping[VarianceStep, Array],
        y: Array,
        aim: Array | None,
    ) -> Array:
        """(B, patients, donors), from draws of each modelled quantity of that shape."""
        main = draws[self._spread]
        best = np.maximum if self._direction > 0 else np.minimum
        contrasts = [e.sign * draws[e.contrast] if e.contrast else np.zeros(1) for e in options]
        if self._noise.favours_no_arm:
            main += functools.reduce(best, contrasts)
            return noise[0](np.subtract(y[:, None, None], main, out=main))

        def chances(level: Array) -> Iterator[Array]:
            for option, contrast, distribution in zip(options, contrasts, noise, strict=True):
                needed = level[:, None, None] - main - contrast
                if option.log_variance is not None:
                    needed *= np.exp(-np.clip(draws[option.log_variance], -600, 600) / 2)
                yield distribution(needed)

        if aim is not None and np.array_equal(aim, y):
            # Where larger is better, the best option has the least chance of falling below.
            safest = np.minimum if self._direction > 0 else np.maximum
            return np.asarray(functools.reduce(safest, chances(y)))
        if aim is None:
            merits = [np.broadcast_to(each, main.shape) for each in contrasts]
        else:
            merits = [-each for each in chances(aim)]
        chosen = np.argmax(self._direction * np.array(merits), axis=0)
        return np.asarray(np.take_along_axis(np.array(list(chances(y))), chosen[None], axis=0)[0])

    def _pools_after(self, first: int, is_open: Array, fits: Fits) -> Iterator[_Pool]:
        choice = self._gains.choices.get(first) if self._gains else None
        modelled = [self._spread, *(choice.variances if choice else ())]
        members = np.logical_and.reduce([each.has_residual for each in modelled])
        rows = np.flatnonzero(members & (self._spread.sample.arms == first))
        # An infeasible treatment has a contrast of 0, which wins only if its noise can favour it.
        group = np.zeros(len(rows)) if self._noise.favours_no_arm else patterns(is_open[rows])
        for own in (rows[group == each] for each in np.unique(group)):
            arms = np.flatnonzero(is_open[own].any(axis=0)).tolist()
            options = [self._option(arm, choice is not None and len(arms) > 1) for arm in arms]
            needed = [step for each in options for step in (each.contrast, each.log_variance)]
            variances = list(dict.fromkeys([self._spread, *filter(None, needed)]))
            resid = np.array([each.result(fits).standardized[0, own] for each in variances])
            yield _Pool(first, own, options, variances, densities.compressor(resid))

    def _option(self, arm: int, has_contrast: bool) -> _Option:
        option = _Option(arm, log_variance=self._log_variances.get(arm))
        if self._gains is None or not has_contrast:
            return option
        if len(self._gains.variances) == 1:
            return replace(option, contrast=self._gains.variances[0], sign=1 if arm else -1)
        return replace(option, contrast=self._gains.variances[self._gains.second_arms.index(arm)])

    def _residuals(self, pool: _Pool, fits: Fits) -> tuple[Array, Array]:
        """(quantities, B, donors) standardised residuals, and (B, donors) weights."""
        resid = np.array([each.result(fits).standardized[:, pool.rows] for each in pool.variances])
        weights = fits.weights[:, pool.rows]
        is_whole_arm = sum(each.first == pool.first for each in self._pools) == 1
        if self._gains and self._gains.density == "normal" and is_whole_arm:
            resid = densities.normal_like(resid, weights)
            return resid, np.ones(resid.shape[1:])
        return densities.compress(pool.cells, resid, weights)


@dataclass(frozen=True)
class MixedDistribution:
    eligible: Distribution
    others: Distribution
    mixture: MixedQFunction

    @property
    def steps(self) -> Sequence[Step]:
        return *self.eligible.steps, self.mixture.others, *filter(None, [self.mixture.chance])

    def cdf(self, fits: Fits, terms: Terms, y: Array, aim: Array | None) -> Array:
        others = self.others.cdf(fits, terms, y, aim)
        gain = self.eligible.cdf(fits, terms, y, aim) - others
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
            chances = best(self.distribution.cdf(fits, terms, y, aim=y), axis=0)
            return np.asarray(np.average(chances, axis=1, weights=weights))

        low, high = (np.full(len(weights), each) for each in self.start)
        root = solve_increasing(cdf, self.tau, low, high)
        return Fit(np.zeros((1, 0)), root[:, None], np.zeros(len(root), dtype=bool))


@dataclass(frozen=True)
class ChanceQFunction:
    """The chance of an outcome above the threshold or, with ``direction`` −1, below it.

    Later treatments are chosen for the threshold ``aim`` or, without one, for the mean.
    """

    distribution: Distribution
    threshold: float | QuantileStep
    direction: int
    aim: float | QuantileStep | None

    @property
    def steps(self) -> Sequence[Step]:
        return self.distribution.steps

    def level(self, fits: Fits) -> Array:
        return _level(self.threshold, fits)

    def q_values(self, fits: Fits, terms: Terms) -> Array:
        aim = None if self.aim is None else _level(self.aim, fits)
        below = self.distribution.cdf(fits, terms, self.level(fits), aim)
        return 1 - below if self.direction > 0 else below


def _level(threshold: float | QuantileStep, fits: Fits) -> Array:
    if isinstance(threshold, QuantileStep):
        return fits[threshold].coef[:, 0]
    return np.full(len(fits.weights), threshold)
