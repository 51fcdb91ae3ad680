"""The variance of any linear combination of a debiased estimate."""

from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.estimators.debiasing import LinearEstimate
from iqlearn.inference import sandwich

COV_TYPES = ("max", *sandwich.COV_TYPES)


@dataclass(frozen=True)
class Variances:
    """The variance of aᵀθ is the largest ‖Fa‖² over the ``roots`` F. The last is the robust one."""

    roots: tuple[Array, ...]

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
        return Variances(tuple(np.vstack([root, error]) for root in self.roots))


def variances(estimate: LinearEstimate, cov_type: str) -> Variances:
    """Unequal noise defeats the classical variance, and few rows the robust; "max" takes both."""
    roots = []
    for kind in ("nonrobust", "HC2") if cov_type == "max" else (cov_type,):
        if kind == "nonrobust":
            noise = np.sqrt(np.sum(estimate.resid**2) / estimate.df_resid)
        else:
            noise = sandwich.inflate(estimate.resid, estimate.leverage, estimate.df_resid, kind)[
                :, None
            ]
        root = estimate.weights * noise
        if estimate.to_coef is not None:
            values, vectors = np.linalg.eigh(root.T @ root)
            root = (vectors * np.sqrt(np.maximum(values, 0))).T @ estimate.to_coef.T
        roots.append(root)
    return Variances(tuple(roots))
