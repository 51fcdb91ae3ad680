"""Tests of a working model that stay valid when its response is itself estimated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.bootstrap import Units, resample
from iqlearn.core.coreset import draw_coreset
from iqlearn.core.distributions import chi_square, hotelling, quadratic_form
from iqlearn.core.equations import Equations, Scores, summed_derivatives
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.regression_steps import RegressionStep
from iqlearn.core.rubin import spread_of
from iqlearn.core.sandwich import Sandwich, stack_equations
from iqlearn.core.steps import Fits

_REPS = 400

# A dataclass that holds its steps, so that a coreset can take its rows.
Moments = Callable[[Fits], Sequence[Array]]


@dataclass(frozen=True)
class Test:
    """A χ² statistic. ``worst`` is the position of the part that departs most."""

    statistic: float
    pvalue: float
    worst: int = 0


def omitted_terms(step: RegressionStep, fits: Fits, added: Array, rows: Array) -> Test | None:
    """The robust score test that the residuals r are unrelated to ``added``, known in ``rows``.

    With z what those columns add to the model's, the moments M = Σw·z·r are one more estimating
    equation, so their variance carries the error of every step behind r. ``None`` if the model has
    the terms already, or they cannot be tested.
    """
    sample, solver = step.sample, step.sample.solver
    rows = rows & sample.used
    beyond = _beyond(solver, added, rows)
    # The statistic cannot exceed the number of clusters, so few of them can show nothing.
    is_blind = sample.degrees_of_freedom < 2 * beyond.rank + 4
    if not beyond.rank or is_blind or 2 * (solver.rank + beyond.rank) > rows.sum():
        return None
    stacked, derivatives = stack_equations([step], fits), step.residual_derivatives(fits)
    if stacked is None or derivatives is None:
        return None
    resid, new = step.residuals(fits), beyond.basis
    inputs = summed_derivatives(new, (each.times(solver.weights) for each in derivatives))
    scores = Scores(new, resid, solver.weights)
    stacked["moments"] = Equations([scores], -np.eye(beyond.rank), inputs)
    covariance = Sandwich(stacked, sample.clusters, "HC0").covariance("moments")
    moments = (resid * solver.weights) @ new
    statistic, df = chi_square(moments, covariance)
    if not df:
        return None
    # Each added term on its own, beyond the model's, is this combination of the moments.
    positions = np.flatnonzero(beyond.kept)
    alone = beyond.to_basis[:, positions].T
    ratios = (alone @ moments) ** 2 / np.maximum(quadratic_form(alone, covariance), 1e-300)
    return Test(statistic, float(special.chdtrc(df, statistic)), int(positions[ratios.argmax()]))


def pooled_test(tests: Sequence[Test]) -> Test:
    """One test from those of several imputations, with their mean statistic.

    Each p-value becomes a normal deviate z, whose variance is 1. Rubin's rules then refer the mean
    z to the variance 1 + (1 + 1/M)·B.
    """
    if len(tests) == 1:
        return tests[0]
    deviates = -special.ndtri(np.clip([test.pvalue for test in tests], 1e-300, 1 - 1e-12))
    pooled = deviates.mean() / np.sqrt(1 + np.sum(spread_of(deviates) ** 2))
    return Test(float(np.mean([test.statistic for test in tests])), float(special.ndtr(-pooled)))


def centred_squares(columns: Array, rows: Array) -> Array:
    """Terms to add against curvature. A column of two values has no curve, and gets zeros."""
    values = columns if rows.all() else np.asfortranarray(columns[rows])
    is_curved = ((values > values.min(axis=0)) & (values < values.max(axis=0))).any(axis=0)
    # Centring keeps large numbers from swamping the curve.
    return np.where(is_curved, (columns - values.mean(axis=0)) ** 2, 0)


def _beyond(solver: LeastSquares, added: Array, rows: Array) -> LeastSquares:
    """The residuals of ``added`` on a regression's own terms, within ``rows``."""
    if not np.array_equal(rows, solver.used):
        solver = solver.with_design(solver.basis, rows)
    weighted = added.T * solver.weights if np.ndim(solver.weights) else added.T
    resid = added - ((weighted @ solver.basis) @ solver.basis.T).T
    resid[~rows] = 0
    # What is left of a column that the terms span is rounding error.
    resid[:, np.linalg.norm(resid, axis=0) <= 1e-9 * np.linalg.norm(added, axis=0)] = 0
    return solver.with_design(resid, rows)


def resampled_moment_tests(
    moments: Moments,
    step: RegressionStep,
    fits: Fits,
    units: Units,
    seed: int,
) -> list[Test | None]:
    """That each set of (B, k) moments is zero, by Hotelling's T² with a resampled covariance."""

    observed, rng = [values[0] for values in moments(fits)], np.random.default_rng(seed)
    ends, size = np.cumsum([len(values) for values in observed]), len(units)
    freedom = min(_REPS - 1, step.sample.degrees_of_freedom)
    if coreset := draw_coreset([step], fits, units, rng):
        step, moments = coreset.restrict((step, moments))
        fits = coreset.fits
        units = coreset.units

    def side_by_side(refits: Fits) -> Array:
        return np.hstack(moments(refits))

    draws = resample([step], fits, side_by_side, units, m=size, reps=_REPS, rng=rng).values

    def test(values: Array, resampled: Array) -> Test | None:
        if not 0 < len(values) < freedom:
            return None
        statistic, rank = chi_square(values, np.atleast_2d(np.cov(resampled.T)))
        if not rank:
            return None
        ratio, df = hotelling(statistic, rank, freedom)
        return Test(statistic, float(special.fdtrc(rank, df, ratio)))

    return list(map(test, observed, np.split(draws, ends[:-1], axis=1)))
