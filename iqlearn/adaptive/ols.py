"""Online debiasing of least squares. The estimate is Gᵀy, and G gives its variance."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from iqlearn.adaptive.decorrelation import batch_weights, row_weights
from iqlearn.common import Array
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.sandwich import PIECE
from iqlearn.core.sklearn_steps import seeded_clone

DEFAULT_C = 2.0


@dataclass(frozen=True)
class LinearEstimate:
    """``coef`` has the error ``to_coef @ weights.T @ noise``; the rest describes that noise.

    Its classical variance is the ``dispersion`` or, without one, the residuals'.
    """

    coef: Array
    weights: Array
    to_coef: Array | None
    resid: Array
    leverage: Array
    df_resid: int
    dispersion: float | None = None


@dataclass(frozen=True)
class Decorrelated:
    """``bias_matrix`` is B = I − WᵀX: it maps the error of the first estimate to what remains.

    That error is in the orthonormal basis, and what remains is in the coefficients.
    """

    naive: LinearEstimate
    debiased: LinearEstimate
    bias_matrix: Array

    @property
    def unrepaired_share(self) -> Array:
        whole = np.linalg.norm(np.asarray(self.naive.to_coef), axis=1)
        return np.asarray(np.linalg.norm(self.bias_matrix, axis=1) / whole)


def debias_least_squares(
    design: Array,
    solver: LeastSquares,
    y: Array,
    ends: Array | None,
    c: float,
    nu: float | None,
    trend_terms: int,
) -> Decorrelated:
    """θᵈ = θ̂ + Wᵀ(y − Xθ̂) = Gᵀy. In an orthonormal basis X, G = W + X·Bᵀ.

    W is zero for the last ``trend_terms`` columns. Time was not chosen adaptively, and predictable
    weights would have to extrapolate it, which doubles the width of a mean's interval.
    """
    basis, (n, p) = solver.basis, design.shape
    coef = solver.coefficients(y)
    resid, leverage = y - solver.fitted(coef), solver.leverage
    rows = (basis if nu is None else design)[:, : p - trend_terms]
    if ends is None or len(ends) == n:
        weights = row_weights(rows, c, nu)
    else:
        weights = batch_weights(rows, ends, c, nu)
    if trend_terms:
        weights = np.pad(weights, ((0, 0), (0, trend_terms)))
    if nu is not None:
        weights = weights @ solver.to_basis.T
    bias_matrix = np.eye(p) - weights.T @ basis
    debiased = coef + solver.to_coef @ (resid @ weights)
    for start in range(0, n, PIECE):
        weights[start : start + PIECE] += (bias_matrix @ basis[start : start + PIECE].T).T
    return Decorrelated(
        LinearEstimate(coef, basis, solver.to_coef, resid, leverage, n - p),
        LinearEstimate(debiased, weights, solver.to_coef, resid, leverage, n - p),
        solver.to_coef @ bias_matrix,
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
    coef = solver.coefficients(predictions)
    if np.abs(predictions - solver.fitted(coef)).max() > 1e-6 * np.abs(y).max():
        raise ValueError(f"base={base!r} is not linear in the terms of the formula.")
    return coef
