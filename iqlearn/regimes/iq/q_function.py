"""IQ-learning: model the stage-2 main effect and contrast first, and maximise last.

    Q1(h, a) = L(h, a) ± E|μ(h, a) + σ(h, a)·e|

with + when larger outcomes are better; with more second treatments, the largest μ + σ·e
(Laber, Linn and Stefanski, Biometrika 2014).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.features import Features
from iqlearn.core.least_squares import LeastSquares, row_dot, weighted_sd
from iqlearn.core.steps import (
    Fit,
    Fits,
    Linear,
    LinearStep,
    LogisticStep,
    QFunction,
    Response,
    Step,
    Terms,
)
from iqlearn.regimes.iq import densities
from iqlearn.regimes.iq.scipy_density import FamilyStep

DENSITIES = ("empirical", "normal", "kernel")
# A residual below this share of the contrast's size is rounding noise.
_ROUNDING = 1e-9
# Such a residual enters log r² as this many SDs: small, as 4% of normal ones are, but no outlier.
_ZERO_RESIDUAL = 0.05


def main_effect(stage2: LinearStep) -> Response:
    """m: the mean of a patient's feasible Q-values."""
    features = stage2.sample.features
    if _is_plain_pair(features):
        part = Linear(stage2, features.main, slice(features.main.shape[1]))
    else:
        part = Linear(stage2, features.coded(_mean_code(features)))
    return Response(stage2.offset) + Response.of(part)


def contrast(stage2: Step, arm: int) -> Response:
    """Δ: a treatment's Q-value less m. It is 0 where infeasible, which keeps the maximum."""
    features = stage2.sample.features
    split = features.main.shape[1]
    if _is_plain_pair(features) and arm == 1:
        return Response.of(Linear(stage2, features.contrast, slice(split, None)))
    codes = (features.coding[arm] - _mean_code(features)) * features.options[:, [arm]]
    return Response.of(Linear(stage2, features.coded(codes)[:, split:], slice(split, None)))


def _is_plain_pair(features: Features) -> bool:
    return len(features.coding) == 2 and features.feasible is None


def _mean_code(features: Features) -> Array:
    options = features.options
    return np.asarray(options @ features.coding / np.maximum(options.sum(axis=1, keepdims=True), 1))


@dataclass(frozen=True)
class VarianceFit(Fit):
    """``exact`` marks fits whose mean model has no residual, so that σ is 0 whatever ``coef``."""

    standardized: Array
    exact: Array
    unshifted: Array


@dataclass(frozen=True, eq=False)
class VarianceStep(Step):
    """log σ²: the regression of log r², shifted so that r / σ has standard deviation 1.

    The first column of the design must be the intercept, which takes the shift. In
    ``exact_arms`` the mean's terms leave no spread: σ is 0 there, and their rows are not used.
    """

    mean: Step
    of_contrast: bool
    exact_arms: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def inputs(self) -> Sequence[Step]:
        return (self.mean,)

    @cached_property
    def has_residual(self) -> Array:
        """The rows in use, and those of the exact arms, whose residuals count as zero."""
        is_exact = np.isin(self.sample.arms, self.exact_arms)
        return np.asarray(self.sample.used | (is_exact & self.mean.sample.used))

    def fit(self, fits: Fits) -> VarianceFit:
        weights, source = fits.weights, fits[self.mean]
        used = self.sample.used
        resid = self.mean.fitted(fits)
        np.subtract(source.response, resid, out=resid)
        resid[:, ~used] = 0
        total = np.maximum(weights @ used.astype(float), 1)
        size = np.sqrt(row_dot(source.response, source.response) / len(used))
        log_square = np.square(resid)
        spread = np.sqrt(row_dot(weights, log_square) / total)
        exact = spread <= _ROUNDING * size
        spread[exact] = 1
        zero = log_square <= np.where(exact, np.inf, (_ROUNDING * size) ** 2)[:, None]
        if zero.any():
            resid[zero] = 0
            np.copyto(log_square, (_ZERO_RESIDUAL * spread[:, None]) ** 2, where=zero)
        raw, unshifted = self._regress(weights, np.log(log_square, out=log_square))

        standardized = _bounded_exp(-0.5 * unshifted)
        standardized *= resid
        excess = weighted_sd(standardized, weights, total)
        excess[excess == 0] = 1
        standardized *= 1 / excess[:, None]
        shift = 2 * np.log(excess)
        raw.coef[:, 0] += shift
        log_square += shift[:, None]
        return VarianceFit(
            log_square, raw.coef, raw.singular, standardized, exact, unshifted, models=raw.models
        )

    def _regress(self, weights: Array, log_square: Array) -> tuple[Fit, Array]:
        """The fit before its shift, and its fitted values."""
        coef, singular = self.sample.solver.solve(weights, log_square)
        coef[singular] = 0
        return Fit(log_square, coef, singular), self.sample.solver.fitted(coef)

    def result(self, fits: Fits) -> VarianceFit:
        return cast(VarianceFit, fits[self])

    def scale(self, fits: Fits, features: Features) -> Array:
        """(J, B, k): σ under each first treatment."""
        log_scale = self.predict(fits, features) / 2
        scale = _bounded_exp(log_scale) * ~self.result(fits).exact[:, None]
        scale[list(self.exact_arms)] = 0
        return np.asarray(scale)


def exact_arms(mean: Step, fits: Fits) -> tuple[int, ...]:
    """The arms in which a regression's terms determine its response, unless they do in all.

    Each is fitted alone, as slopes shared with another arm would leave it small residuals.
    """
    sample, response = mean.sample, fits[mean].response[0]
    tolerance = _ROUNDING * np.sqrt(np.mean(response**2))

    def is_exact(rows: Array) -> bool:
        solver = LeastSquares(sample.solver.basis[rows], np.ones(len(rows), dtype=bool))
        fitted = solver.basis @ (response[rows] @ solver.basis)
        return len(rows) > solver.rank and bool(np.abs(response[rows] - fitted).max() <= tolerance)

    arms = {
        arm: np.flatnonzero(sample.used & (sample.arms == arm))
        for arm in range(len(sample.features.coding))
    }
    arms = {arm: rows for arm, rows in arms.items() if len(rows)}
    # A few rows are enough to show that most arms are not exact.
    few = 20 * sample.features.size
    exact = tuple(arm for arm, rows in arms.items() if is_exact(rows[:few]) and is_exact(rows))
    return exact if len(exact) < len(arms) else ()


def _bounded_exp(workspace: Array) -> Array:
    # A resample can extrapolate wildly to rows that it gives no weight; 0 × inf would spoil it.
    return np.asarray(np.exp(np.minimum(workspace, 300, out=workspace), out=workspace))


@dataclass(frozen=True)
class Choice:
    """The second treatments between which one first arm chooses, and who shows their spread.

    ``cells`` compresses the residuals of ``rows``, when there are many and no sorted sum serves.
    """

    variances: Sequence[VarianceStep]
    rows: Array
    cells: Any = None

    @classmethod
    def among(
        cls, variances: Sequence[VarianceStep], arm: int, fits: Fits, is_smoothed: bool
    ) -> "Choice":
        rows = np.flatnonzero(variances[0].has_residual & (variances[0].sample.arms == arm))
        resid = np.array([step.result(fits).standardized[0, rows] for step in variances])
        return cls(
            variances,
            rows,
            densities.compressor(resid) if len(variances) > 1 or is_smoothed else None,
        )


@dataclass(frozen=True)
class InteractiveQFunction:
    """The stage-1 Q-function of IQ-learning, among patients who are randomised again.

    ``choices`` leaves out first arms with no choice at stage 2. One contrast stands for a pair of
    treatments, as the other's is its negative. ``second_arms`` says whose each variance is.
    """

    stage2: LinearStep
    main: Step
    variances: Sequence[VarianceStep]
    second_arms: Sequence[int]
    choices: Mapping[int, Choice]
    density: str | FamilyStep
    direction: int

    @property
    def steps(self) -> Sequence[Step]:
        return self.main, *(step.mean for step in self.variances), *self.variances

    def q_values(self, fits: Fits, terms: Terms) -> Array:
        return self.add_gains(self.main.predict(fits, terms[self.main]), fits, terms)

    def add_gains(self, values: Array, fits: Fits, terms: Terms) -> Array:
        """Add to (J, B, k) values what choosing the best second treatment is expected to gain."""
        centres = {step: step.mean.predict(fits, terms[step.mean]) for step in self.variances}
        scales = {step: step.scale(fits, terms[step]) for step in self.variances}
        for arm, choice in self.choices.items():
            centre, scale = (
                [each[step][arm] for step in choice.variances] for each in (centres, scales)
            )
            values[arm] += self.direction * self._gain(fits, choice, centre, scale)
        return values

    def _gain(self, fits: Fits, choice: Choice, centre: list[Array], scale: list[Array]) -> Array:
        if len(centre) == 1 and self.density == "normal":
            return densities.normal_mean_abs(centre[0], scale[0])
        if isinstance(self.density, FamilyStep):
            return densities.empirical_mean_abs(centre[0], scale[0], *self.density.points(fits))
        if self.density == "kernel":
            nodes = densities.kernel_points(*self._kernel(fits, choice))
            return densities.empirical_mean_abs(centre[0], scale[0], *nodes)
        resid = [
            step.result(fits).standardized.take(choice.rows, axis=1) for step in choice.variances
        ]
        weights = fits.weights.take(choice.rows, axis=1)
        if len(centre) == 1:
            return densities.empirical_mean_abs(centre[0], scale[0], resid[0], weights)
        if self.density == "normal":
            points = densities.normal_like(np.array(resid), weights)
            weights = np.ones(points.shape[1:])
        else:
            points, weights = densities.compress(choice.cells, np.array(resid), weights)
        signed = self.direction * np.array(centre), self.direction * np.array(scale)
        return densities.mean_of_largest(*signed, points, weights)

    def _kernel(self, fits: Fits, choice: Choice) -> tuple[Array, Array, Array]:
        resid = choice.variances[0].result(fits).standardized[None, :, choice.rows]
        (resid,), weights = densities.compress(choice.cells, resid, fits.weights[:, choice.rows])
        return *densities.kernel(resid, weights, len(choice.rows)), weights

    def log_pdf(self, fits: Fits, arm: int, points: Array) -> Array:
        """Of one fit's standardised contrast. The empirical density is smoothed by the kernel."""
        if isinstance(self.density, FamilyStep):
            return np.asarray(self.density.distribution.logpdf(points, *fits[self.density].coef[0]))
        centres, bandwidth, weights = np.zeros((1, 1)), np.ones((1, 1)), np.ones((1, 1))
        if self.density != "normal":
            choice = Choice.among(self.variances, arm, fits, is_smoothed=True)
            centres, bandwidth, weights = self._kernel(fits, choice)
        width, shares = max(bandwidth.item(), 1e-300), weights / weights.sum()
        pieces = np.array_split(points, 1 + len(points) // 1_024)
        logs = [
            special.logsumexp(-0.5 * ((p[:, None] - centres) / width) ** 2, axis=1, b=shares)
            for p in pieces
        ]
        return np.asarray(np.concatenate(logs) - np.log(width * np.sqrt(2 * np.pi)))

    def log_density(self, fits: Fits, rows: Array) -> Array:
        """The log density of the contrast in ``rows``, under one fit; missing elsewhere."""
        (step,), scores = self.variances, np.full(len(rows), np.nan)
        log_scale = step.as_treated(fits)[0] / 2
        resid = (fits[step.mean].response[0] - step.mean.as_treated(fits)[0]) * np.exp(-log_scale)
        for arm in () if step.result(fits).exact[0] else self.choices:
            own = rows & step.sample.used & (step.sample.arms == arm)
            if own.any():
                scores[own] = self.log_pdf(fits, arm, resid[own]) - log_scale[own]
        return scores


@dataclass(frozen=True)
class MixedQFunction:
    """p·Q(eligible) + (1 − p)·Q(others), where p is the chance of being randomised again.

    ``certain`` holds p for the first arms where it is 0 or 1; ``chance`` models it in the rest.
    """

    eligible: QFunction
    others: LinearStep
    chance: LogisticStep | None
    certain: Mapping[int, float]

    @property
    def steps(self) -> Sequence[Step]:
        return *self.eligible.steps, self.others, *filter(None, [self.chance])

    def q_values(self, fits: Fits, terms: Terms) -> Array:
        others = self.others.predict(fits, terms[self.others])
        gain = self.eligible.q_values(fits, terms) - others
        return np.asarray(others + self.shares(fits, terms, others.shape) * gain)

    def shares(self, fits: Fits, terms: Terms, shape: tuple[int, ...]) -> Array:
        shares = self.chance.predict(fits, terms[self.chance]) if self.chance else np.empty(shape)
        for arm, share in self.certain.items():
            shares[arm] = share
        return shares


def among_eligible(q_function: QFunction | None) -> QFunction | None:
    return q_function.eligible if isinstance(q_function, MixedQFunction) else q_function
