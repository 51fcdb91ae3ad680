"""Designs that choose later rows from earlier outcomes. Rows come in the order of collection."""

import math
import string
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.adaptive.collection import read_collection
from iqlearn.adaptive.linear_results import DebiasedResults
from iqlearn.common import Array, Seed, check_choice
from iqlearn.formula.rows import prepare_solver
from iqlearn.simulate.study import Measures


class TopSampling:
    """A random batch from a population, then a batch from those with the top predicted outcomes.

    Parameters
    ----------
    formula : str
        The model, with a plain column as its outcome. Its fit to the whole population is the truth.
    population : DataFrame
    sizes : pair of int
    top : float
        The share of the remaining patients from whom the second batch is drawn; 1 is random.
    outcomes : {"resampled", "observed"}
        By default each run's outcomes are the true fit plus resampled residuals, so that the model
        is right. Observed ones add the model's misfit, which no debiasing removes.

    Attributes
    ----------
    params : Series
        The true coefficients.
    top_profile : Series
        The mean terms of the patients who are truly in the top 15%: weights for ``t_test``.

    Examples
    --------
    >>> import iqlearn as iq
    >>> design = TopSampling("sqrt_dose ~ age_decades + weight_kg", iq.load_dataset("dosing"))
    >>> design.sample().batch.value_counts().tolist()
    [250, 250]
    """

    def __init__(
        self,
        formula: str,
        population: pd.DataFrame,
        *,
        sizes: tuple[int, int] = (250, 250),
        top: float = 0.15,
        outcomes: str = "resampled",
    ) -> None:
        check_choice("outcomes", outcomes, ("resampled", "observed"))
        data = read_collection(formula, population, has_order=False)
        assert data.formula.outcome is not None
        if (
            not data.formula.outcome.is_column
            or data.formula.offsets
            or "batch" in data.formula.mentioned
        ):
            raise ValueError(
                "The outcome must be a plain column, and no term may be an offset or 'batch'."
            )
        _check_share("top", top)
        first, second = sizes
        if second > top * (len(data.rows) - first):
            raise ValueError(f"{len(data.rows):,} patients are too few for {sizes=} and {top=}.")
        self._population, self._outcome = (
            data.table.frame.iloc[data.rows],
            data.formula.outcome.columns[0],
        )
        self._sizes, self._top, self._resamples = sizes, top, outcomes == "resampled"
        self._design, everyone = data.matrix(), np.ones(len(data.rows), dtype=bool)
        solver = prepare_solver(self._design, everyone, data.names)
        coef = solver.solve(1.0 * everyone[None], data.outcome)[0][0]
        self._fitted = self._design @ coef
        self._observed, self._basis = data.outcome, solver.basis
        self.params = pd.Series(coef, data.names)
        is_top = self._fitted >= np.quantile(self._fitted, 0.85)
        self.top_profile = pd.Series(self._design[is_top].mean(axis=0), data.names)

    def sample(self, rng: Seed = 0) -> pd.DataFrame:
        """One run, with the column ``batch``. A run that misses a level is drawn again."""
        rng = np.random.default_rng(rng)
        for _ in range(100):
            y = self._observed
            if self._resamples:
                y = self._fitted + rng.choice(self._observed - self._fitted, len(y))
            first, rest = np.split(rng.permutation(len(y)), [self._sizes[0]])
            score = self._design[rest] @ _least_squares(self._design[first], y[first])
            best = rest[np.argsort(-score, kind="stable")[: math.ceil(self._top * len(rest))]]
            rows = np.append(first, rng.choice(best, self._sizes[1], replace=False))
            if np.linalg.matrix_rank(self._basis[rows], tol=1e-8) == len(self.params):
                sample = self._population.iloc[rows].assign(batch=np.repeat([1, 2], self._sizes))
                sample[self._outcome] = y[rows]
                return sample
        raise ValueError("100 samples in a row missed a rare level. Merge levels, or sample more.")


def _check_share(name: str, share: float) -> None:
    if not 0 <= share <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, not {share!r}.")


def _least_squares(design: Array, y: Array) -> Array:
    """The coefficients, of least norm if the design is singular."""
    return np.asarray(np.linalg.lstsq(design, y, rcond=None)[0])


@dataclass(frozen=True, eq=False)
class GaussianTopSampling:
    """Normal covariates ``x1``, ``x2``, … and y = xᵀθ + N(0, 1), collected in batches.

    Each later batch is conditioned on the ``top`` share of the score fitted to all earlier rows.
    ``score`` maps their design and outcomes to coefficients. Columns j and k have the correlation
    ``correlation`` to the power abs(j − k).

    Examples
    --------
    >>> GaussianTopSampling([0.5, 0.0], sizes=(20, 20)).sample().columns.tolist()
    ['x1', 'x2', 'y', 'batch']
    """

    theta: Sequence[float] | Array
    _: KW_ONLY
    sizes: Sequence[int] = (200, 200)
    top: float = 0.15
    correlation: float = 0.0
    score: Callable[[Array, Array], Array] = _least_squares

    def sample(self, rng: Seed = 0) -> pd.DataFrame:
        """One run, with the column ``batch``."""
        _check_share("top", self.top)
        rng, p = np.random.default_rng(rng), len(self.theta)
        lag = np.subtract.outer(np.arange(p), np.arange(p))
        # The Cholesky factor of that correlation matrix, in closed form.
        root = np.tril(float(self.correlation) ** np.abs(lag))
        root[:, 1:] *= np.sqrt(1 - self.correlation**2)
        design, y = np.empty((0, p)), np.empty(0)
        for size in self.sizes:
            normal = rng.normal(size=(size, p))
            direction = root.T @ self.score(design, y) if len(y) else np.zeros(p)
            if direction.any():
                direction /= np.linalg.norm(direction)
                tail = -special.ndtri(self.top * (1 - rng.random(size)))
                normal += np.outer(tail - normal @ direction, direction)
            rows = normal @ root.T
            design, y = (
                np.vstack([design, rows]),
                np.append(y, rows @ self.theta + rng.normal(size=size)),
            )
        frame = pd.DataFrame(design, columns=[f"x{j + 1}" for j in range(p)])
        return frame.assign(y=y, batch=np.repeat(np.arange(len(self.sizes)) + 1, self.sizes))


def epsilon_greedy(
    means: Sequence[float], *, n: int = 1000, sd: Any = 1.0, epsilon: float = 0.1, rng: Seed = 0
) -> pd.DataFrame:
    """A bandit that pulls the arm with the best mean so far, or with chance ``epsilon`` any arm.

    Arms are ``"A"``, ``"B"``, …, each pulled once at the start. ``sd`` is the standard deviation
    of the normal noise, for all arms or for each. The columns are ``arm`` and ``y``.

    Examples
    --------
    >>> epsilon_greedy((0, 1), n=50).arm.mode().item()
    'B'
    """
    rng = np.random.default_rng(rng)
    _check_share("epsilon", epsilon)
    explores, ranks = rng.random(n) < epsilon, rng.random((n, len(means)))
    return _bandit(
        means, n, sd, rng, lambda t, sums, pulls: ranks[t] if explores[t] else sums / pulls
    )


def ucb(means: Sequence[float], *, n: int = 1000, sd: Any = 1.0, rng: Seed = 0) -> pd.DataFrame:
    """A bandit that pulls the arm with the largest mean + √(2 log t / pulls).

    Examples
    --------
    >>> ucb((0, 1), n=50).columns.tolist()  # as in epsilon_greedy
    ['arm', 'y']
    """

    def bound(t: int, sums: Array, pulls: Array) -> Array:
        return np.asarray(sums / pulls + np.sqrt(2 * math.log(t + 1) / pulls))

    return _bandit(means, n, sd, np.random.default_rng(rng), bound)


def thompson(
    means: Sequence[float], *, n: int = 1000, sd: Any = 1.0, rng: Seed = 0
) -> pd.DataFrame:
    """A bandit that pulls by Thompson sampling, with N(0, 1) priors and unit noise assumed.

    Examples
    --------
    >>> thompson((0, 1), n=50).columns.tolist()  # as in epsilon_greedy
    ['arm', 'y']
    """
    rng = np.random.default_rng(rng)
    normal = rng.normal(size=(n, len(means)))

    def posterior_draw(t: int, sums: Array, pulls: Array) -> Array:
        return np.asarray(sums / (pulls + 1) + normal[t] / np.sqrt(pulls + 1))

    return _bandit(means, n, sd, rng, posterior_draw)


def _bandit(
    means: Sequence[float],
    n: int,
    sd: Any,
    rng: np.random.Generator,
    merit: Callable[[int, Array, Array], Array],
) -> pd.DataFrame:
    if not 2 <= len(means) <= min(n, 26):
        raise ValueError("A bandit needs 2 to 26 arms, and at least one pull for each.")
    outcomes = np.asarray(means) + np.asarray(sd) * rng.normal(size=(n, len(means)))
    sums, pulls = np.zeros((2, len(means)))
    arms = np.empty(n, dtype=int)
    for t in range(n):
        arms[t] = arm = t if t < len(means) else merit(t, sums, pulls).argmax()
        sums[arm] += outcomes[t, arm]
        pulls[arm] += 1
    labels = np.array(list(string.ascii_uppercase))
    return pd.DataFrame({"arm": labels[arms], "y": outcomes[np.arange(n), arms]})


def autoregression(rho: float, *, n: int = 200, rng: Seed = 0) -> pd.DataFrame:
    """The series y = rho·lag + N(0, 1), started at 0, where ``lag`` is the previous y.

    Examples
    --------
    >>> autoregression(1.0).shape
    (200, 2)
    """
    series = np.append(0.0, np.random.default_rng(rng).normal(size=n))
    for t in range(n):
        series[t + 1] += rho * series[t]
    return pd.DataFrame({"lag": series[:-1], "y": series[1:]})


def measure_debiasing(
    fit: DebiasedResults, target: Any, truth: float, alpha: float = 0.05
) -> Measures:
    """One run's measures for :func:`monte_carlo`, before and after debiasing.

    ``target`` is one combination, as ``t_test`` takes it. The metrics are its error (whose mean is
    the ``bias``), that error over its standard error (``z``), ``coverage`` and ``width``.

    Examples
    --------
    >>> import iqlearn as iq
    >>> fit = iq.DebiasedOLS("y ~ 0 + lag", autoregression(1.0)).fit()
    >>> list(measure_debiasing(fit, "lag", 1.0))
    ['naive', 'debiased']
    """
    measures = {}
    for name, results in (("naive", fit.naive), ("debiased", fit)):
        test = results.t_test(target)
        error, ((lower, upper),) = test.effect.item() - truth, test.conf_int(alpha)
        measures[name] = {"bias": error}
        if np.isfinite(lower):
            covers = lower <= truth <= upper
            measures[name] |= {
                "z": error / test.sd.item(),
                "coverage": covers,
                "width": upper - lower,
            }
    return measures
