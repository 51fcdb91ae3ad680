"""Tests of the working models that stay valid when the response is itself estimated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core import sandwich
from iqlearn.core.association import association_pvalue, chi_square, cluster_sums, indicators
from iqlearn.core.bootstrap import Units, resample
from iqlearn.core.least_squares import LeastSquares, weighted_sd
from iqlearn.core.steps import Best, Fits, LinearStep, Step, training_terms
from iqlearn.regimes.estimands import Target
from iqlearn.regimes.iq.q_function import InteractiveQFunction, VarianceStep, main_effect
from iqlearn.trial.eligibility import patterns

_REPS = 400
# The shape of the residuals is judged by the mean sine and cosine at this frequency. Unlike
# skewness and kurtosis they are bounded, so a few hundred patients estimate them well.
_FREQUENCY = 1.5


@dataclass(frozen=True)
class Test:
    """A χ² statistic. ``worst`` is the position of the part that departs most."""

    statistic: float
    pvalue: float
    worst: int = 0


def omitted_terms(step: LinearStep, fits: Fits, added: Array, rows: Array) -> Test | None:
    """The robust score test that the residuals are unrelated to ``added``, known in ``rows``.

    Its variance carries the error of the later stages. ``None`` if the model has the terms already.
    """
    sample, solver = step.sample, step.sample.solver
    rows = rows & sample.used
    beyond = _beyond(step, added, rows)
    positions = np.flatnonzero(beyond.kept)
    # The statistic cannot exceed the number of clusters, so few of them can show nothing.
    is_blind = sandwich.degrees_of_freedom(step) < 2 * len(positions) + 4
    if not len(positions) or is_blind or 2 * (solver.rank + beyond.rank) > rows.sum():
        return None
    new = beyond.basis
    moments = (sandwich.residuals(step, fits) * solver.weights) @ new
    scores = sandwich.Scores([step], fits, "HC0")
    mixing = scores.moment(step, new)
    covariance = mixing.T @ scores.meat() @ mixing
    # Each added term on its own, beyond the model's, is this combination of the moments.
    alone = beyond.to_basis[:, positions].T
    ratios = (alone @ moments) ** 2 / np.maximum(sandwich.quadratic_form(alone, covariance), 1e-300)
    statistic, df = chi_square(moments, covariance)
    return (
        Test(statistic, float(special.chdtrc(df, statistic)), int(positions[ratios.argmax()]))
        if df
        else None
    )


def _beyond(step: Step, added: Array, rows: Array) -> LeastSquares:
    """The residuals of ``added`` on the step's own terms, within ``rows``."""
    solver = step.sample.solver
    weights = solver.weights if isinstance(solver.weights, np.ndarray) else None
    if not np.array_equal(rows, step.sample.used):
        solver = LeastSquares(solver.basis.copy(), rows, weights)
    weighted = added if weights is None else added * weights[:, None]
    resid = added - ((weighted.T @ solver.basis) @ solver.basis.T).T
    resid[~rows] = 0
    # What is left of a column that the terms span is rounding error.
    resid[:, np.linalg.norm(resid, axis=0) <= 1e-9 * np.linalg.norm(added, axis=0)] = 0
    return LeastSquares(resid, rows, weights)


def omitted_terms_in_few_clusters(
    step: LinearStep, fits: Fits, added: Array, rows: Array
) -> Test | None:
    """Wald's form of that test, whose statistic is not bounded by the number of clusters G.

    The variance comes from the residuals with the k terms added, and T²·(G − k − 1) / (G·k) is
    referred to F(k, G − k − 1). If that leaves no degrees of freedom, patients are the units.
    """
    solver, weights, resid = step.sample.solver, fits.weights[0], sandwich.residuals(step, fits)
    joint = LeastSquares(np.hstack([solver.basis, added]), rows, weights)
    new = joint.basis[rows, joint.kept[: solver.rank].sum() :]
    if not new.size or 2 * joint.rank > rows.sum():
        return None
    remaining = resid - joint.fitted(joint.solve(fits.weights, resid)[0])[0]
    scores = (weights * remaining)[rows, None] * new
    by_cluster = cluster_sums(scores, np.asarray(step.sample.clusters)[rows])
    if len(by_cluster) > new.shape[1] + 2:
        scores = by_cluster
    statistic, df = chi_square((weights * resid)[rows] @ new, scores.T @ scores)
    freedom = len(scores) - df - 1
    ratio = statistic * freedom / (len(scores) * max(df, 1))
    return Test(statistic, float(special.fdtrc(df, freedom, ratio))) if df else None


def spread_and_shape(
    step: VarianceStep, target: Target, units: Units, terms: Array
) -> list[Test | None]:
    """Of the standardised residuals: spread against ``terms``, normality, and equality of arms.

    The residuals come from three fits, so the moments' covariance is taken from resamples.
    """
    used, arms = step.sample.used, step.sample.arms
    own = step.sample.solver.basis
    basis = LeastSquares(np.hstack([own, terms]), used).basis[:, own.shape[1] :]
    members = [used & (arms == arm) for arm in np.unique(arms[used])]

    def spread(resid: Array, weights: Array) -> Array:
        size = np.abs(resid)
        return np.asarray(
            (weights * (size - _mean(size, weights)[:, None]))
            @ basis
            / weights.sum(axis=1)[:, None]
        )

    def shape(resid: Array, weights: Array) -> Array:
        centred = _FREQUENCY * (resid - _mean(resid, weights)[:, None])
        waves = np.sin(centred), np.cos(centred) - np.exp(-(_FREQUENCY**2) / 2)
        return np.column_stack([_mean(each, weights) for each in waves])

    def between_arms(resid: Array, weights: Array) -> Array:
        first, *others = (shape(resid[:, each], weights[:, each]) for each in members)
        return np.hstack([np.empty((len(resid), 0)), *(each - first for each in others)])

    return _calibrate([spread, shape, between_arms], step, target, units)


def _mean(values: Array, weights: Array) -> Array:
    return np.asarray(
        np.einsum("bn,bn->b", values, weights) / np.maximum(weights.sum(axis=1), 1e-300)
    )


def _evened(step: VarianceStep, fits: Fits) -> Array:
    """The standardised residuals, less the trend in spread that the variance terms leave.

    A regression of log r² is noisy, and resamples overstate that noise. This takes it out.
    """
    resid, solver = step.result(fits).standardized, step.sample.solver
    size = solver.fitted(solver.solve(fits.weights, np.abs(resid))[0])
    resid = resid / np.maximum(size, 0.2)
    sd = weighted_sd(resid, fits.weights, fits.weights @ (1.0 * step.sample.used))
    return np.asarray(resid / np.maximum(sd, 1e-300)[:, None])


def _calibrate(
    moments: Sequence[Callable[[Array, Array], Array]],
    step: VarianceStep,
    target: Target,
    units: Units,
) -> list[Test | None]:
    def each_moment(fits: Fits) -> list[Array]:
        resid, weights = _evened(step, fits), fits.weights * step.sample.used
        return [each(resid, weights) for each in moments]

    observed = [each[0] for each in each_moment(target.fits)]
    rng = np.random.default_rng(0)
    draws = resample(
        target, lambda fits: np.hstack(each_moment(fits)), units, len(units), _REPS, rng
    ).values
    tests: list[Test | None] = []
    freedom = min(_REPS - 1, target.degrees_of_freedom)
    for values, spread in zip(
        observed, np.split(draws, np.cumsum([len(e) for e in observed])[:-1], axis=1), strict=True
    ):
        if not 0 < len(values) < freedom:
            tests.append(None)
            continue
        statistic, df = chi_square(values, np.atleast_2d(np.cov(spread.T)))
        # Hotelling's law, as the covariance is itself estimated.
        ratio = statistic * (freedom - df + 1) / (max(df, 1) * freedom)
        tests.append(
            Test(statistic, float(special.fdtrc(df, freedom - df + 1, ratio))) if df else None
        )
    return tests


def gain_calibration(q_function: InteractiveQFunction, fits: Fits) -> Test | None:
    """Whether the expected gain from the best second treatment matches patients' fitted gains.

    It is for feasible sets that vary within a first arm, whose contrasts are a mixture. The
    statistic is the root mean square of the misfit; one within the sampling error is not tested.
    """
    stage2, main = q_function.stage2, q_function.main.sample
    terms = training_terms(q_function)
    rows = np.logical_and.reduce([main.used, *(each.covered for each in terms.values())])
    arms, weights = main.arms[rows], fits.weights[0, rows]
    sets = stage2.sample.features.options[rows]
    if len(np.unique(patterns(arms, sets))) == len(np.unique(arms)):
        return None
    direction = q_function.direction
    gains = (Best(stage2, direction).value(fits) - main_effect(stage2).value(fits))[0, rows]
    patients = {step: each[rows] for step, each in terms.items()}
    nothing = np.zeros((len(main.features.coding), 1, rows.sum()))
    expected = q_function.add_gains(nothing, fits, patients)[arms, 0, np.arange(rows.sum())]
    predictors = np.column_stack([main.solver.basis[rows], expected])
    solver = LeastSquares(predictors.copy(), weights > 0, weights)
    misfit = solver.fitted(solver.solve(weights[None], gains - expected)[0])[0]
    size = float(np.sqrt(np.average(misfit**2, weights=weights)))
    if size <= sandwich.pooled_sd(stage2, fits) * np.sqrt(solver.rank / rows.sum()):
        return None
    errors = (gains - expected)[:, None]
    return Test(size, association_pvalue(errors, predictors, indicators(arms), weights))


def cooks_distance(step: Step, fits: Fits) -> Array:
    """(n,), and zero for a row that is fitted exactly."""
    solver = step.sample.solver
    squares = solver.weights * sandwich.residuals(step, fits) ** 2
    room = np.where(solver.leverage < 1 - 1e-9, 1 - solver.leverage, np.inf)
    variance = max(squares.sum() / sandwich.residual_df(step), 1e-300)
    return np.asarray(squares * solver.leverage / (solver.rank * variance * room**2))


def largest_influence(step: Step, fits: Fits) -> Test:
    """The chance that normal noise on this design gives some row so large a Cook's distance."""
    distances, solver, df = (
        cooks_distance(step, fits),
        step.sample.solver,
        sandwich.residual_df(step),
    )
    is_free = step.sample.used & (solver.leverage > 0) & (solver.leverage < 1 - 1e-9)
    leverage = solver.leverage[is_free]
    weights = np.broadcast_to(solver.weights, len(is_free))[is_free]
    # A squared standardised residual over its degrees of freedom is Beta(½, (df − 1)/2).
    needed = (
        distances.max() * solver.rank * (1 - leverage) / (leverage * df * weights / weights.mean())
    )
    below = special.betainc(0.5, max(df - 1, 1) / 2, np.minimum(needed, 1))
    return Test(float(distances.max()), float(1 - np.prod(below)), int(distances.argmax()))
