"""Sandwich covariances that carry the uncertainty of every later stage.

Everything is in the coordinates of a step's orthonormal basis, where the bread is the identity
and badly scaled covariates cost no accuracy.
"""

import numpy as np

from iqlearn.common import Array
from iqlearn.estimators.steps import CarriedStep, Fit, Step

COV_TYPES = ("HC2", "HC3", "HC1", "HC0", "nonrobust")


def residuals(step: Step, fit: Fit) -> Array:
    """(n,) residuals of a single fit, zero outside the rows in use."""
    fitted = step.sample.solver.fitted(fit.coef)
    return np.asarray((fit.response[0] - fitted[0]) * step.sample.used)


def residual_df(step: Step) -> int:
    return int(step.sample.used.sum()) - step.sample.features.size


def influence(step: Step, fit: Fit, cov_type: str) -> Array:
    """(n, p): each row's contribution to the estimation error, through every stage."""
    basis = step.sample.solver.basis
    values = basis * adjust(residuals(step, fit), step, cov_type)[:, None]
    if isinstance(step, CarriedStep):
        assert fit.source is not None
        later = step.source.sample
        gradient = step.response_gradient(later.features, fit.source.coef)
        transfer = (basis.T @ gradient) @ later.solver.to_coef
        values += influence(step.source, fit.source, cov_type) @ transfer.T
    return np.asarray(values)


def covariance(step: Step, fit: Fit, cov_type: str) -> Array:
    """(p, p). Only an observed response has a classical covariance; the others then use HC2."""
    if cov_type == "nonrobust" and step.source is None:
        variance = np.sum(residuals(step, fit) ** 2) / residual_df(step)
        return np.asarray(variance * np.eye(step.sample.features.size))
    values = influence(step, fit, cov_type)
    return np.asarray(values.T @ values)


def adjust(resid: Array, step: Step, cov_type: str) -> Array:
    """Inflate residuals for the part of the noise that the fit has absorbed."""
    if cov_type == "HC0":
        return resid
    if cov_type == "HC1":
        return np.asarray(resid * np.sqrt(step.sample.used.sum() / residual_df(step)))
    room = 1 - step.sample.solver.leverage
    # A row that is fitted exactly says nothing of its own noise, so it borrows the pooled SD.
    alone = room < 1e-9
    room[alone] = 1
    adjusted = resid / (room if cov_type == "HC3" else np.sqrt(room))
    adjusted[alone] = np.sqrt(np.sum(resid**2) / residual_df(step))
    return np.asarray(adjusted)
