"""Designs in which each row follows from the last outcomes: bandits, and an autoregression."""

import math
import string
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from iqlearn.common import Array, Seed, check_share


def epsilon_greedy(
    means: Sequence[float],
    *,
    n: int = 1000,
    sd: ArrayLike = 1.0,
    epsilon: float = 0.1,
    rng: Seed = 0,
) -> pd.DataFrame:
    """A bandit that pulls the arm with the best mean so far, or with chance ``epsilon`` any arm.

    Parameters
    ----------
    means : list of float
        Of the arms ``"A"``, ``"B"``, …. Each is pulled once at the start.
    n : int
        The number of pulls.
    sd : float or list of float
        Of the normal noise, for all arms or for each.
    epsilon : float
    rng : int or Generator

    Returns
    -------
    DataFrame
        ``arm`` and ``y``, in the order of collection.

    Examples
    --------
    >>> epsilon_greedy((0, 1), n=50).arm.mode().item()
    'B'
    """
    rng = np.random.default_rng(rng)
    check_share("epsilon", epsilon)
    explores, ranks = rng.random(n) < epsilon, rng.random((n, len(means)))
    return _bandit(
        means, n, sd, rng, lambda t, sums, pulls: ranks[t] if explores[t] else sums / pulls
    )


def ucb(
    means: Sequence[float], *, n: int = 1000, sd: ArrayLike = 1.0, rng: Seed = 0
) -> pd.DataFrame:
    """A bandit that pulls the arm with the largest mean + √(2 log t / pulls).

    Parameters
    ----------
    means, n, sd, rng
        As in :func:`epsilon_greedy`.

    Returns
    -------
    DataFrame
        ``arm`` and ``y``, in the order of collection.

    References
    ----------
    Auer, Cesa-Bianchi and Fischer (2002). Finite-time analysis of the multiarmed bandit problem.
    *Machine Learning* 47.

    Examples
    --------
    >>> ucb((0, 1), n=200).arm.mode().item()
    'B'
    """

    def bound(t: int, sums: Array, pulls: Array) -> Array:
        return np.asarray(sums / pulls + np.sqrt(2 * math.log(t + 1) / pulls))

    return _bandit(means, n, sd, np.random.default_rng(rng), bound)


def thompson(
    means: Sequence[float], *, n: int = 1000, sd: ArrayLike = 1.0, rng: Seed = 0
) -> pd.DataFrame:
    """A bandit that pulls by Thompson sampling, with N(0, 1) priors and unit noise assumed.

    Parameters
    ----------
    means, n, sd, rng
        As in :func:`epsilon_greedy`.

    Returns
    -------
    DataFrame
        ``arm`` and ``y``, in the order of collection.

    References
    ----------
    Thompson (1933). On the likelihood that one unknown probability exceeds another in view of the
    evidence of two samples. *Biometrika* 25.

    Examples
    --------
    >>> thompson((0, 1), n=200).arm.mode().item()
    'B'
    """
    rng = np.random.default_rng(rng)
    normal = rng.normal(size=(n, len(means)))

    def posterior_draw(t: int, sums: Array, pulls: Array) -> Array:
        return np.asarray(sums / (pulls + 1) + normal[t] / np.sqrt(pulls + 1))

    return _bandit(means, n, sd, rng, posterior_draw)


def _bandit(
    means: Sequence[float],
    n: int,
    sd: ArrayLike,
    rng: np.random.Generator,
    criterion: Callable[[int, Array, Array], Array],
) -> pd.DataFrame:
    if not 2 <= len(means) <= min(n, 26):
        raise ValueError("A bandit needs 2 to 26 arms, and at least one pull for each.")
    outcomes = np.asarray(means) + np.asarray(sd) * rng.normal(size=(n, len(means)))
    sums, pulls = np.zeros((2, len(means)))
    arms = np.empty(n, dtype=int)
    for t in range(n):
        arms[t] = arm = t if t < len(means) else criterion(t, sums, pulls).argmax()
        sums[arm] += outcomes[t, arm]
        pulls[arm] += 1
    labels = np.array(list(string.ascii_uppercase))
    return pd.DataFrame({"arm": labels[arms], "y": outcomes[np.arange(n), arms]})


def autoregression(rho: float, *, n: int = 200, rng: Seed = 0) -> pd.DataFrame:
    """The series y = rho·lag + N(0, 1), started at 0.

    Parameters
    ----------
    rho : float
    n : int
        The length of the series.
    rng : int or Generator

    Returns
    -------
    DataFrame
        ``lag``, the previous value, and ``y``.

    Examples
    --------
    >>> autoregression(1.0).shape
    (200, 2)
    """
    series = np.append(0.0, np.random.default_rng(rng).normal(size=n))
    for t in range(n):
        series[t + 1] += rho * series[t]
    return pd.DataFrame({"lag": series[:-1], "y": series[1:]})
