"""Intervals for a target, by the sandwich or by resampling."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal

import numpy as np

from iqlearn.common import Array, Seed, check_alpha, check_choice, check_reps, fixed_seed
from iqlearn.core.bootstrap import Units, refit_rescued, resample
from iqlearn.core.distributions import t_critical
from iqlearn.regimes import wald as delta
from iqlearn.regimes.aci import AdaptiveBounds
from iqlearn.regimes.estimands import Target
from iqlearn.regimes.nonregular import no_effect_share, resample_size

METHODS = ("m_out_of_n", "wald", "percentile", "basic", "aci")
XI = 0.05
# Draws are held for this many numbers at a time; further patients repeat the same resamples.
_DRAW_CELLS = 2 * 10**7
_XI_GRID = (0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)
_DOUBLE_REPS = 200
_TUNING_CASES = 25


@dataclass(frozen=True)
class Options:
    alpha: float
    method: str
    reps: int = 1000
    rng: Seed = 0
    xi: float | Literal["auto"] = XI

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        check_choice("method", self.method, METHODS)
        if self.xi != "auto" and not (isinstance(self.xi, Real) and 0 <= float(self.xi) <= 1):
            raise ValueError(f"xi must be 'auto' or a number from 0 to 1, not {self.xi!r}.")
        if self.xi != Options.xi and self.method != "m_out_of_n":
            raise ValueError(f"xi= is for method='m_out_of_n', but the method is {self.method!r}.")
        check_reps(self.reps)
        if self.method != "wald" and self.reps * self.alpha < 1:
            raise ValueError(
                f"reps={self.reps} is too few for alpha={self.alpha:g}: the limits would lie "
                f"beyond every resample. Use at least {np.ceil(50 / self.alpha):,.0f}."
            )


@dataclass(frozen=True)
class Intervals:
    """Arrays of (cases, quantities), and ``details`` of how they were made."""

    estimate: Array
    lower: Array
    upper: Array
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def arrays(self) -> tuple[Array, Array, Array]:
        return self.estimate, self.lower, self.upper


class Resampled:
    """A target's errors θ* − θ in each resample, and what follows from them."""

    def __init__(
        self, target: Target, units: Units, options: Options, plan: dict[str, Any]
    ) -> None:
        self.estimate = target.estimate()
        self._options, self._df = options, target.degrees_of_freedom
        statistic: Callable[..., Array] = target.evaluate
        if options.method == "aci":
            statistic = AdaptiveBounds(target)
        rng = np.random.default_rng(options.rng)
        draws = resample(target, statistic, units, plan["m"], options.reps, rng)
        self.errors = draws.values
        self.errors -= self.estimate
        self.details = {**plan, "singular": draws.singular}
        self._is_symmetric = options.method == "m_out_of_n" and not target.maxima

    def intervals(self, alpha: float) -> Intervals:
        errors, method = self.errors, self._options.method
        if self._is_symmetric:
            high = _quantile(np.abs(errors), 1 - alpha)
            low = -high
        elif method == "wald":
            high = t_critical(self._df, alpha) * errors.std(axis=0, ddof=1)
            low = -high
        elif method == "aci":
            low, high = _quantile(errors[:, 0], alpha / 2), _quantile(errors[:, 1], 1 - alpha / 2)
        else:
            low, high = _quantile(errors, [alpha / 2, 1 - alpha / 2])
        if method == "percentile":
            low, high = -high, -low
        return Intervals(self.estimate, self.estimate - high, self.estimate - low, self.details)

    def pvalues(self) -> Array:
        """The least alpha at which the m-out-of-n interval leaves out zero."""
        if self._is_symmetric:
            beyond = 1 + np.sum(np.abs(self.errors) >= np.abs(self.estimate), axis=0)
        else:
            above = np.sum(self.errors >= self.estimate, axis=0)
            beyond = 2 * (1 + np.minimum(above, np.sum(self.errors <= self.estimate, axis=0)))
        return np.asarray(np.minimum(beyond / (len(self.errors) + 1), 1))

    @property
    def least_pvalue(self) -> float:
        return (1 if self._is_symmetric else 2) / (len(self.errors) + 1)

    def covariance(self) -> Array:
        """Of the flattened estimate, scaled from resamples of m to the n of the data."""
        errors = self.errors.reshape(len(self.errors), -1)
        return np.asarray(np.atleast_2d(np.cov(errors.T)) * self.details["m"] / self.details["n"])


def confidence_intervals(target: Target, units: Callable[[], Units], options: Options) -> Intervals:
    if options.method == "wald" and delta.can_linearise(target):
        return wald_intervals(target, options.alpha)
    options, plan = plan_resampling(target, units(), options)
    per_case = options.reps * target.shape[1] * (2 if options.method == "aci" else 1)
    pieces = [
        Resampled(piece, units(), options, plan).intervals(options.alpha)
        for piece in target.split(max(1, _DRAW_CELLS // per_case))
    ]
    estimate, lower, upper = np.concatenate([each.arrays for each in pieces], axis=1)
    return Intervals(estimate, lower, upper, pieces[0].details)


def wald_intervals(target: Target, alpha: float) -> Intervals:
    estimate = target.estimate()
    margin = t_critical(target.degrees_of_freedom, alpha) * delta.standard_errors(target)
    return Intervals(estimate, estimate - margin, estimate + margin, {"method": "wald"})


def plan_resampling(
    target: Target, units: Units, options: Options
) -> tuple[Options, dict[str, Any]]:
    """The resample size with its reasons, and the options with a seed that can be used again."""
    options = replace(options, rng=fixed_seed(options.rng))
    n = len(units)
    share = no_effect_share(target, target.fits)
    plan = {
        "method": options.method,
        "reps": options.reps,
        "n": n,
        "m": n,
        "no_effect_share": share,
    }
    if options.method == "m_out_of_n":
        xi = _tune_xi(target, units, options) if options.xi == "auto" else options.xi
        plan |= {"xi": xi, "m": resample_size(target, n, share, xi)}
    return options, plan


def bands(target: Target, units: Units, options: Options) -> tuple[Intervals, Intervals]:
    """Pointwise intervals, and a band that covers the whole target at once."""
    if options.method == "wald":
        pointwise = wald_intervals(target, options.alpha)
        rng, covariance = np.random.default_rng(options.rng), delta.step_covariance(target)
        draws = rng.multivariate_normal(np.zeros(len(covariance)), covariance, 10 * options.reps)
        errors = np.moveaxis(delta.linear_gradient(target) @ draws.T, -1, 0)
    else:
        resampled = Resampled(target, units, *plan_resampling(target, units, options))
        pointwise, errors = resampled.intervals(options.alpha), resampled.errors
    # Stretch the pointwise intervals until the largest scaled error fits as often as one does.
    scale = _quantile(np.abs(errors), 1 - options.alpha)
    largest = (np.abs(errors) / np.where(scale > 0, scale, np.inf)).max(axis=(1, 2))
    stretch = max(_quantile(largest, 1 - options.alpha), 1)
    middle, margin = (
        (pointwise.upper + pointwise.lower) / 2,
        (pointwise.upper - pointwise.lower) / 2,
    )
    return pointwise, replace(
        pointwise, lower=middle - stretch * margin, upper=middle + stretch * margin
    )


def _tune_xi(target: Target, units: Units, options: Options) -> float:
    """The double bootstrap: the least ξ whose intervals from resamples cover the estimate."""
    target = next(target.split(_TUNING_CASES))
    truth, rng = target.estimate(), np.random.default_rng(options.rng).spawn(1)[0]
    outer = []
    for _ in range(_DOUBLE_REPS):
        counts = units.counts(1, len(units), rng)
        fits, _ = refit_rescued(target.q_function.steps, units, counts)
        outer.append(
            (replace(target, fits=fits), units.within(counts[0]), no_effect_share(target, fits))
        )
    reps = max(_DOUBLE_REPS, math.ceil(2 / options.alpha))
    for xi in _XI_GRID:
        covered = []
        for inner, inner_units, share in outer:
            plan = {"m": resample_size(target, len(units), share, xi)}
            resampled = Resampled(inner, inner_units, replace(options, reps=reps, rng=rng), plan)
            limits = resampled.intervals(options.alpha)
            covered.append((limits.lower <= truth) & (truth <= limits.upper))
        if np.mean(covered) >= 1 - options.alpha:
            break
    return xi


def _quantile(values: Array, level: float | list[float]) -> Any:
    # The (B + 1)·level-th smallest of B draws, which is what a new draw falls below that often.
    return np.quantile(values, level, axis=0, method="weibull")
