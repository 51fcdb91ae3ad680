"""Logistic regression for a stack of weight vectors."""

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.least_squares import LeastSquares

# A penalty on the squared log odds. It is too small to move an ordinary fit, and where a group is
# all of one kind it stops the log odds near ±18, in place of infinity.
RIDGE = 1e-9
_LARGEST_STEP = 10


def fit_logistic(solver: LeastSquares, weights: Array, events: Array) -> tuple[Array, Array]:
    """Coefficients (B, p) by Newton's method, and which fits are singular."""
    coef, singular = solver.solve(weights, 4 * events - 2.0)
    coef[singular] = 0
    active = np.flatnonzero(~singular)
    for _ in range(100):
        if not len(active):
            break
        log_odds, counts = solver.fitted(coef[active]), weights[active]
        chance = special.expit(log_odds)
        scores = (counts * (events - chance - RIDGE * log_odds)) @ solver.basis
        step = solver.solve_sums(counts * (chance * (1 - chance) + RIDGE), scores[:, None])[0][:, 0]
        change = np.abs(solver.fitted(step)).max(axis=1)
        allowed = _LARGEST_STEP + np.abs(log_odds).max(axis=1) / 2
        coef[active] += step * (allowed / np.maximum(change, allowed))[:, None]
        # Convergence is quadratic, so a step this small leaves an error of about its square.
        active = active[change > 1e-5]
    return coef, singular
