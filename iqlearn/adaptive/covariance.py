"""The variance of any linear combination of a debiased estimate."""

from dataclasses import dataclass, replace

import numpy as np

from iqlearn.adaptive.ols import LinearEstimate
from iqlearn.common import Array
from iqlearn.core import sandwich

COV_TYPES = ("max", *sandwich.COV_TYPES)
_PIECE = 4_096
# A row with less leverage than this on every combination cannot make the rows that matter few.
_LIGHT = 1e-3


@dataclass(frozen=True)
class _Support:
    """``heavy`` holds the rows of G that may carry much of an estimate; ``whole`` is a
    root of GᵀG."""

    heavy: Array
    whole: Array

    @classmethod
    def of(cls, estimate: LinearEstimate) -> "_Support":
        weights, to_coef = estimate.weights, estimate.to_coef
        if to_coef is None:
            return cls(weights, weights)
        leverage = sandwich.quadratic_form(weights, np.linalg.inv(weights.T @ weights))
        return cls(weights[leverage > _LIGHT] @ to_coef.T, _root(weights, to_coef))

    def rows(self, combinations: Array | None) -> Array:
        """The number of equal weights that each combination's are worth."""
        heavy, whole = self.heavy, self.whole
        if combinations is not None:
            heavy, whole = heavy @ combinations.T, whole @ combinations.T
        size = np.linalg.norm(whole, axis=0)
        fourth_powers = np.sum((heavy / np.where(size > 0, size, 1)) ** 4, axis=0)
        return np.asarray(1 / np.maximum(fourth_powers, 1e-9))


@dataclass(frozen=True)
class Variances:
    """The variance of aᵀθ is the largest ‖Fa‖² over the ``roots`` F. The last is the robust one.

    ``supports`` are the weights from which the degrees of freedom follow, if they can be few.
    """

    roots: tuple[Array, ...]
    supports: tuple[_Support, ...] = ()

    def degrees_of_freedom(self, most: int, combinations: Array | None = None) -> Array | int:
        """Few, when a handful of rows carry the estimate: their noise may differ from the rest's.

        With ν such rows in effect it is about Satterthwaite's ν − 1, and it grows quickly past 10.
        """
        if not self.supports:
            return most
        if combinations is not None and len(combinations) > _PIECE:
            pieces = np.array_split(combinations, len(combinations) // _PIECE + 1)
            return np.hstack([self.degrees_of_freedom(most, each) for each in pieces])
        rows = np.exp(np.mean([np.log(each.rows(combinations)) for each in self.supports], axis=0))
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


def variances(
    estimate: LinearEstimate, cov_type: str, naive: LinearEstimate | None = None
) -> Variances:
    """Unequal noise defeats the classical variance, and few rows the robust; "max" takes both.

    The ``naive`` weights show how many rows of a kind there are, which the debiased can understate.
    """
    weights, to_coef = estimate.weights, estimate.to_coef
    classical = _root(weights, to_coef) * np.sqrt(np.sum(estimate.resid**2) / estimate.df_resid)
    if cov_type == "nonrobust":
        return Variances((classical,))
    noise = sandwich.inflate(estimate.resid, estimate.leverage, estimate.df_resid, cov_type)
    robust = _root(weights * noise[:, None], to_coef)
    if cov_type != "max":
        return Variances((robust,))
    return Variances((classical, robust), tuple(map(_Support.of, filter(None, [estimate, naive]))))


def _root(rows: Array, to_coef: Array | None) -> Array:
    if to_coef is None:
        return rows
    values, vectors = np.linalg.eigh(rows.T @ rows)
    return np.asarray((vectors * np.sqrt(np.maximum(values, 0))).T @ to_coef.T)
