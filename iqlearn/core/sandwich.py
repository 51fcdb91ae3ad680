"""Sandwich covariances that carry the uncertainty of every later stage.

Everything is in the coordinates of a step's orthonormal basis, where the bread is the identity
and badly scaled covariates cost no accuracy.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import sparse

from iqlearn.common import Array
from iqlearn.core.association import membership
from iqlearn.core.families import RIDGE
from iqlearn.core.steps import Fits, LinearStep, LogisticStep, Step, closure
from iqlearn.regimes.iq.q_function import VarianceStep

COV_TYPES = ("HC2", "HC3", "HC1", "HC0", "nonrobust")
_PIECE = 4_096
# Applies some weights to the rows of a matrix, after multiplying them by a factor.
Summed = Callable[[Array, Array | float], Array]


def residuals(step: Step, fits: Fits) -> Array:
    """(n,) residuals of a single fit, zero outside the rows in use."""
    return np.asarray((fits[step].response[0] - step.fitted(fits)[0]) * step.sample.used)


def residual_df(step: Step) -> int:
    return int(step.sample.used.sum()) - step.sample.solver.rank


def degrees_of_freedom(step: Step) -> int:
    """For t quantiles. Clusters are the independent units."""
    clusters, used = step.sample.clusters, step.sample.used
    if clusters is None:
        return residual_df(step)
    return max(1, min(residual_df(step), len(np.unique(clusters[used])) - 1))


class Scores:
    """The stacked estimating equations of some steps, and of every step that they depend on.

    A row's or cluster's contribution to the error of a step is its scores times ``mixing(step)``.
    Each block of scores is a matrix times a residual, so nothing the size of the data is copied.
    """

    def __init__(self, steps: Sequence[Step], fits: Fits, cov_type: str) -> None:
        self._blocks: list[tuple[Array, Array]] = []
        self._mixing: dict[Step, Array] = {}
        self._fits, self._cov_type, self._clusters = fits, cov_type, steps[0].sample.clusters
        for step in closure(steps):
            self._mixing[step] = self._add(step)

    def mixing(self, step: Step) -> Array:
        """(scores, p)."""
        return self._padded(self._mixing[step])

    def pieces(self) -> Iterator[tuple[slice, Array]]:
        """The scores, a cache-sized run of rows or clusters at a time."""
        for start in range(0, len(self._blocks[0][0]), _PIECE):
            rows = slice(start, start + _PIECE)
            yield rows, np.vstack([matrix[rows].T * each[rows] for matrix, each in self._blocks]).T

    def meat(self) -> Array:
        return np.asarray(sum(piece.T @ piece for _, piece in self.pieces()))

    def moment(self, step: LinearStep, terms: Array) -> Array:
        """(scores, k): the error of the residuals' weighted sums over ``terms``. It adds scores."""
        solver = step.sample.solver
        own = self._add_block(terms, residuals(step, self._fits) * solver.weights)
        through = self._of_response(
            step, lambda matrix, factor: (terms.T * (solver.weights * factor)) @ matrix
        )
        return np.asarray(
            own + through - self.mixing(step) @ ((solver.basis.T * solver.weights) @ terms)
        )

    def through_residuals(self, step: VarianceStep, summed: Summed) -> Array:
        """(scores, k): the error of k weighted sums of standardised residuals, at fixed σ."""
        mean = step.mean
        assert isinstance(mean, LinearStep)
        precision = np.exp(-step.fitted(self._fits)[0] / 2)
        precision *= step.sample.used & ~step.result(self._fits).exact[0]
        of_response = self._of_response(
            mean, lambda matrix, factor: summed(matrix, precision * factor)
        )
        return np.asarray(
            of_response - self.mixing(mean) @ summed(mean.sample.solver.basis, precision).T
        )

    def _add(self, step: Step) -> Array:
        solver = step.sample.solver
        basis, weights = solver.basis, solver.weights
        mixing = self._add_residuals(step)
        if isinstance(step, LogisticStep):
            chance = step.fitted(self._fits)[0]
            curvature = weights * (chance * (1 - chance) + RIDGE)
            return np.asarray(mixing @ np.linalg.inv((basis.T * curvature) @ basis))
        if isinstance(step, VarianceStep):
            return self._of_variance(step, mixing)
        assert isinstance(step, LinearStep)

        def summed(matrix: Array, factor: Array | float) -> Array:
            scale = weights * factor
            return np.asarray((basis.T * scale if np.ndim(scale) else basis.T) @ matrix)

        return np.asarray(mixing + self._of_response(step, summed))

    def _add_residuals(self, step: Step) -> Array:
        solver, used, resid = step.sample.solver, step.sample.used, residuals(step, self._fits)
        if self._clusters is None:
            resid[used] = inflate(
                resid[used], solver.leverage[used], residual_df(step), self._cov_type
            )
        return self._add_block(solver.basis, resid * solver.weights, step)

    def _add_block(self, matrix: Array, resid: Array, step: Step | None = None) -> Array:
        if self._clusters is not None:
            members = membership(self._clusters)
            matrix, resid = members @ (matrix * resid[:, None]), np.ones(members.shape[0])
            if step is not None:
                matrix = _inflate_clusters(matrix, members, step, self._cov_type)
        self._blocks.append((matrix, resid))
        return np.eye(self._width)[:, -matrix.shape[1] :]

    @property
    def _width(self) -> int:
        return sum(matrix.shape[1] for matrix, _ in self._blocks)

    def _padded(self, mixing: Array) -> Array:
        return np.pad(mixing, ((0, self._width - len(mixing)), (0, 0)))

    def _of_response(self, step: LinearStep, summed: Summed) -> Array | float:
        total: Array | float = 0.0
        for part, rows in step.response.parts:
            gradient, coefficients = part.gradient(self._fits)
            to_coef = part.step.sample.solver.to_coef[coefficients]
            slopes = summed(gradient, 1.0 if rows is None else rows) @ to_coef
            total = total + self.mixing(part.step) @ slopes.T
        return total

    def _of_variance(self, step: VarianceStep, own: Array) -> Array:
        fit, solver = step.result(self._fits), step.sample.solver
        basis, resid, weights = solver.basis, fit.standardized[0], solver.weights * step.sample.used
        size = weights.sum()
        centred = resid - weights @ resid / size
        spread = self._add_block(weights[:, None], (centred**2 - 1) / (size - 1))
        # The derivative of log e² is 2/e, whose sample mean is unstable, so it is smoothed.
        smoothed = 2 * weights * resid / (resid**2 + size**-0.4)
        mixing = self._padded(own) + self.through_residuals(
            step, lambda matrix, factor: (basis.T * (smoothed * factor)) @ matrix
        )
        # The intercept then moves so as to keep the variance of the standardised residuals at 1.
        slopes = weights * centred / (size - 1)
        shift = spread - mixing @ ((slopes * resid) @ basis)[:, None]
        shift += self.through_residuals(
            step, lambda matrix, factor: (2 * slopes * factor)[None] @ matrix
        )
        return np.asarray((mixing + shift * (weights @ basis)) * ~fit.exact[0])


def _inflate_clusters(
    sums: Array, members: "sparse.csr_array[np.float64]", step: Step, cov_type: str
) -> Array:
    """For clusters, HC2 becomes Bell and McCaffrey's correction, and HC3 the jackknife."""
    solver, size = step.sample.solver, len(np.unique(members.tocsc().indices[step.sample.used]))
    if cov_type in ("HC0", "HC1"):
        factor = size / (size - 1) * (step.sample.used.sum() - 1) / residual_df(step)
        return np.asarray(sums * np.sqrt(factor if cov_type == "HC1" else 1))
    weighted = (solver.basis.T * solver.weights).T
    grams = np.stack([members @ (weighted * column[:, None]) for column in solver.basis.T], axis=1)
    room, vectors = np.linalg.eigh(np.eye(solver.rank) - grams)
    factors = np.maximum(room, 1e-9) ** (-1 if cov_type == "HC3" else -0.5) * (room > 1e-9)
    return np.asarray(
        np.einsum("gij,gj->gi", vectors, factors * np.einsum("gij,gi->gj", vectors, sums))
    )


def quadratic_form(gradient: Array, covariance: Array) -> Array:
    """The variance of each linear combination along the last axis of ``gradient``."""
    return np.asarray(np.maximum(np.einsum("...p,...p->...", gradient @ covariance, gradient), 0))


def covariance(step: Step, fits: Fits, cov_type: str) -> Array:
    """(p, p). Only an observed response has a classical covariance; the others then use HC2."""
    if cov_type == "nonrobust" and isinstance(step, LinearStep) and not step.inputs:
        return np.asarray(pooled_sd(step, fits) ** 2 * np.eye(step.sample.solver.rank))
    scores = Scores([step], fits, cov_type)
    return np.asarray(scores.mixing(step).T @ scores.meat() @ scores.mixing(step))


def pooled_sd(step: Step, fits: Fits) -> float:
    return float(np.sqrt(np.sum(residuals(step, fits) ** 2) / residual_df(step)))


def inflate(resid: Array, leverage: Array, df_resid: int, cov_type: str) -> Array:
    """Inflate residuals for the part of the noise that the fit has absorbed."""
    if cov_type in ("HC0", "HC1"):
        return np.asarray(resid * np.sqrt(len(resid) / df_resid if cov_type == "HC1" else 1))
    room = 1 - leverage
    # A row that is fitted exactly says nothing of its own noise, so it borrows the pooled SD.
    alone = room < 1e-9
    room[alone] = 1
    adjusted = resid / (room if cov_type == "HC3" else np.sqrt(room))
    adjusted[alone] = np.sqrt(np.sum(resid**2) / df_resid)
    return np.asarray(adjusted)
