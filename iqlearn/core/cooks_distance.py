"""Cook's distance (Technometrics 19, 1977). statsmodels' own would refit, and takes no weights."""

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.score_tests import Test


def cooks_distance(solver: LeastSquares, resid: Array) -> Array:
    """(n,): w·r²·h / (p·s²·(1 − h)²), and zero for a row that is fitted exactly."""
    squares = solver.weights * resid**2
    unabsorbed = np.where(solver.leverage < 1 - 1e-9, 1 - solver.leverage, np.inf)
    variance = max(squares.sum() / solver.df_resid, 1e-300)
    return np.asarray(squares * solver.leverage / (solver.rank * variance * unabsorbed**2))


def largest_influence(solver: LeastSquares, resid: Array) -> Test:
    """The probability that normal noise on this design gives some row so large a distance."""
    distances, df = cooks_distance(solver, resid), solver.df_resid
    is_free = solver.used & (solver.leverage > 0) & (solver.leverage < 1 - 1e-9)
    leverage = solver.leverage[is_free]
    weights = np.broadcast_to(solver.weights, len(is_free))[is_free]
    # A squared standardised residual over its degrees of freedom is Beta(½, (df − 1)/2).
    distance_per_unit = leverage * df * weights / (weights.mean() * solver.rank * (1 - leverage))
    needed = np.minimum(distances.max() / distance_per_unit, 1)
    below = special.betainc(0.5, max(df - 1, 1) / 2, needed)
    return Test(float(distances.max()), float(1 - np.prod(below)), int(distances.argmax()))
