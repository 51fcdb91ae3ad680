"""Sandwich covariances that carry the uncertainty of every later stage.

Everything is in the coordinates of a step's orthonormal basis, where the bread is the identity
and badly scaled covariates cost no accuracy.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from iqlearn.common import Array
from iqlearn.estimators.iq_learning import VarianceFit, VarianceStep
from iqlearn.estimators.steps import CarriedStep, Fit, Step, chains

COV_TYPES = ("HC2", "HC3", "HC1", "HC0", "nonrobust")
_PIECE = 4_096
Summed = Callable[[Array, Array], Array]


def residuals(step: Step, fit: Fit) -> Array:
    """(n,) residuals of a single fit, zero outside the rows in use."""
    fitted = step.sample.solver.fitted(fit.coef)
    return np.asarray((fit.response[0] - fitted[0]) * step.sample.used)


def residual_df(step: Step) -> int:
    return int(step.sample.used.sum()) - step.sample.features.size


class Scores:
    """The stacked estimating equations of some steps, and of every step that they depend on.

    Row i's contribution to the error of a step is its scores times ``mixing(step)``. Each block of
    scores is a matrix times a residual, so that nothing the size of the data is copied.
    """

    def __init__(self, steps: Sequence[Step], fits: Sequence[Fit], cov_type: str) -> None:
        self._blocks: list[tuple[Array, Array]] = []
        self._mixing: dict[Step, Array] = {}
        self._cov_type = cov_type
        self.size = len(steps[0].sample.used)
        for step, fit in chains(steps, fits).items():
            self._add(step, fit)

    def mixing(self, step: Step) -> Array:
        """(scores, p)."""
        known = self._mixing[step]
        width = sum(matrix.shape[1] for matrix, _ in self._blocks)
        return np.pad(known, ((0, width - len(known)), (0, 0)))

    def pieces(self) -> Iterator[tuple[slice, Array]]:
        """The scores, a cache-sized run of rows at a time."""
        for start in range(0, self.size, _PIECE):
            rows = slice(start, start + _PIECE)
            yield rows, np.vstack([matrix[rows].T * each[rows] for matrix, each in self._blocks]).T

    def meat(self) -> Array:
        return np.asarray(sum(piece.T @ piece for _, piece in self.pieces()))

    def through_residuals(self, step: VarianceStep, fit: Fit, summed: Summed) -> Array:
        """(scores, k): the error of k weighted sums of standardised residuals, at fixed σ.

        ``summed(matrix, factor)`` applies those weights to the rows of ``factor * matrix``.
        """
        mean = step.source
        assert isinstance(mean, CarriedStep)
        assert isinstance(fit, VarianceFit)
        assert fit.source is not None
        precision = np.exp(step.sample.solver.fitted(-fit.coef / 2)[0])
        precision *= step.sample.used & ~fit.exact[0]
        of_response = self._of_response(mean, fit.source, lambda matrix: summed(matrix, precision))
        return np.asarray(
            of_response - self.mixing(mean) @ summed(mean.sample.solver.basis, precision).T
        )

    def _add(self, step: Step, fit: Fit) -> None:
        basis = step.sample.solver.basis
        mixing = self._add_block(basis, adjust(residuals(step, fit), step, self._cov_type))
        if isinstance(step, CarriedStep):
            mixing += self._of_response(step, fit, lambda matrix: basis.T @ matrix)
        elif isinstance(step, VarianceStep):
            mixing = self._of_variance(step, fit, mixing)
        self._mixing[step] = mixing

    def _add_block(self, matrix: Array, resid: Array) -> Array:
        before = sum(each.shape[1] for each, _ in self._blocks)
        self._blocks.append((matrix, resid))
        return np.eye(before + matrix.shape[1])[:, before:]

    def _of_response(self, step: CarriedStep, fit: Fit, summed: Callable[[Array], Array]) -> Array:
        assert fit.source is not None
        later = step.source.sample
        gradient, coefficients = step.response_gradient(later.features, fit.source.coef)
        slopes = summed(gradient) @ later.solver.to_coef[coefficients]
        return np.asarray(self.mixing(step.source) @ slopes.T)

    def _of_variance(self, step: VarianceStep, fit: Fit, own: Array) -> Array:
        assert isinstance(fit, VarianceFit)
        used, basis, resid = step.sample.used, step.sample.solver.basis, fit.standardized[0]
        size = used.sum()
        centred = (resid - resid.sum() / size) * used / (size - 1)
        spread = self._add_block(used[:, None], (size - 1) * centred**2 - 1 / (size - 1))
        # The derivative of log e² is 2/e, whose sample mean is unstable, so it is smoothed.
        smoothed = 2 * resid / (resid**2 + size**-0.4)
        mixing = np.pad(own, ((0, 1), (0, 0))) + self.through_residuals(
            step, fit, lambda matrix, factor: (basis.T * (smoothed * factor)) @ matrix
        )
        # The intercept then moves so as to keep the variance of the standardised residuals at 1.
        shift = spread - mixing @ ((centred * resid) @ basis)[:, None]
        shift += self.through_residuals(
            step, fit, lambda matrix, factor: (2 * centred * factor)[None] @ matrix
        )
        return np.asarray((mixing + shift * basis.sum(axis=0)) * ~fit.exact[0])


def quadratic_form(gradient: Array, covariance: Array) -> Array:
    """The variance of each linear combination along the last axis of ``gradient``."""
    return np.asarray(np.maximum(np.einsum("...p,...p->...", gradient @ covariance, gradient), 0))


def covariance(step: Step, fit: Fit, cov_type: str) -> Array:
    """(p, p). Only an observed response has a classical covariance; the others then use HC2."""
    if cov_type == "nonrobust" and step.source is None:
        variance = np.sum(residuals(step, fit) ** 2) / residual_df(step)
        return np.asarray(variance * np.eye(step.sample.features.size))
    scores = Scores([step], [fit], cov_type)
    return np.asarray(scores.mixing(step).T @ scores.meat() @ scores.mixing(step))


def adjust(resid: Array, step: Step, cov_type: str) -> Array:
    used = step.sample.used
    adjusted = np.zeros(len(used))
    adjusted[used] = inflate(
        resid[used], step.sample.solver.leverage[used], residual_df(step), cov_type
    )
    return adjusted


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
