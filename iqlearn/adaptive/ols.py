"""Online debiasing of least squares. The estimate is Gᵀy, and G gives its variance."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from iqlearn.adaptive.decorrelation import batch_weights, row_weights
from iqlearn.common import Array
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.sklearn_steps import seeded_clone


@dataclass(frozen=True)
class LinearEstimate:
    """``coef`` has the error ``to_coef @ weights.T @ noise``; the rest describes that noise."""

    coef: Array
    weights: Array
    to_coef: Array | None
    resid: Array
    leverage: Array
    df_resid: int


@dataclass(frozen=True)
class Decorrelated:
    """``leftover`` is B, in the orthonormal basis: the share of an initial error that remains."""

    naive: LinearEstimate
    debiased: LinearEstimate
    leftover: Array


def debias_least_squares(
    design: Array, solver: LeastSquares, y: Array, ends: Array | None, c: float, nu: float | None
) -> Decorrelated:
    basis, (n, p) = solver.basis, design.shape
    coef = solver.solve(np.ones((1, n)), y)[0]
    resid, leverage = y - solver.fitted(coef)[0], solver.leverage
    rows = basis if nu is None else design
    is_by_row = ends is None or len(ends) == n
    weights = (
        row_weights(rows, c, nu) if is_by_row else batch_weights(rows, np.asarray(ends), c, nu)
    )
    if nu is not None:
        weights = weights @ solver.to_basis.T
    leftover = np.eye(p) - weights.T @ basis
    debiased = coef[0] + solver.to_coef @ (resid @ weights)
    weights += basis @ leftover.T
    return Decorrelated(
        LinearEstimate(coef[0], basis, solver.to_coef, resid, leverage, n - p),
        LinearEstimate(debiased, weights, solver.to_coef, resid, leverage, n - p),
        leftover,
    )


def fit_base(
    base: Any, design: Array, solver: LeastSquares, y: Array, has_intercept: bool
) -> Array:
    """The coefficients of a scikit-learn estimator, read from its predictions."""
    model = seeded_clone(base)
    settings = model.get_params()
    intercepts = [name for name in settings if name.endswith("fit_intercept")]
    if not has_intercept:
        model.set_params(**dict.fromkeys(intercepts, False))
    fits_its_own = has_intercept and design.shape[1] > 1 and any(settings[n] for n in intercepts)
    columns = design[:, 1:] if fits_its_own else design
    predictions = np.ravel(model.fit(columns, y).predict(columns))
    coef = solver.solve(np.ones((1, len(y))), predictions)[0]
    if np.abs(predictions - solver.fitted(coef)[0]).max() > 1e-6 * np.abs(y).max():
        raise ValueError(f"base={base!r} is not linear in the terms of the formula.")
    return np.asarray(coef[0])
