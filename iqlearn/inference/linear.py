"""The variance of any linear combination of a debiased estimate."""

from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.estimators.debiasing import LinearEstimate
from iqlearn.inference import sandwich

COV_TYPES = ("max", *sandwich.COV_TYPES)
_PIECE = 4_096
# A row with less leverage than this on every combination cannot make the rows that matter few.
_LIGHT = 1e-3


@dataclass(frozen=True)
class Variances:
    """The variance of aᵀθ is the largest ‖Fa‖² over the ``roots`` F. The last is the robust one.

    ``heavy`` holds the rows of G that may carry much of an estimate, and ``whole`` a root of GᵀG.
    """

    roots: tuple[Array, ...]
    heavy: Array | None = None
    whole: Array | None = None

    def degrees_of_freedom(self, most: int, combinations: Array | None = None) -> Array | int:
        """Few, when a handful of rows carry the estimate: their noise may differ from the rest's.

        With ν such rows in effect it is about Satterthwaite's ν − 1, and it grows quickly past 10.
        """
        if self.heavy is None or self.whole is None:
            return most
        if combinations is not None and len(combinations) > _PIECE:
            pieces = np.array_split(combinations, len(combinations) // _PIECE + 1)
            return np.hstack([self.degrees_of_freedom(most, each) for each in pieces])
        heavy, whole = (
            F if combinations is None else F @ combinations.T for F in (self.heavy, self.whole)
        )
        size = np.linalg.norm(whole, axis=0)
        rows = 1 / np.maximum(np.sum((heavy / np.where(size > 0, size, 1)) ** 4, axis=0), 1e-9)
        return np.asarray(np.clip((rows - 1) * (1 + (rows / 10) ** 2), 1, most))

    def standard_errors(self, combinations: Array | None = None) -> Array:
        """For each row of ``combinations``; by default, for each coefficient."""
        columns = self.roots if combinations is None else [F @ combinations.T for F in self.roots]
        return np.asarray(np.max([np.linalg.norm(each, axis=0) for each in columns], axis=0))

    def matrix(self) -> Array:
        """The last covariance, with its diagonal raised to the squared standard errors."""
        covariance = self.roots[-1].T @ self.roots[-1]
        np.fill_diagonal(covariance, self.standard_errors() ** 2)
        return np.asarray(covariance)

    def plus_error(self, error: Array) -> "Variances":
        return replace(self, roots=tuple(np.vstack([root, error]) for root in self.roots))


def variances(estimate: LinearEstimate, cov_type: str) -> Variances:
    """Unequal noise defeats the classical variance, and few rows the robust; "max" takes both."""
    weights, to_coef = estimate.weights, estimate.to_coef

    def root_of(rows: Array) -> Array:
        if to_coef is None:
            return rows
        values, vectors = np.linalg.eigh(rows.T @ rows)
        return np.asarray((vectors * np.sqrt(np.maximum(values, 0))).T @ to_coef.T)

    whole = root_of(weights)
    classical = whole * np.sqrt(np.sum(estimate.resid**2) / estimate.df_resid)
    if cov_type == "nonrobust":
        return Variances((classical,))
    noise = sandwich.inflate(estimate.resid, estimate.leverage, estimate.df_resid, cov_type)
    robust = root_of(weights * noise[:, None])
    if cov_type != "max":
        return Variances((robust,))
    if to_coef is None:
        return Variances((classical, robust), weights, whole)
    leverage = sandwich.quadratic_form(weights, np.linalg.inv(weights.T @ weights))
    return Variances((classical, robust), weights[leverage > _LIGHT] @ to_coef.T, whole)
