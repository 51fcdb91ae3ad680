"""Residuals of events and counts that can be read as those of least squares are."""

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.families import POISSON, Family
from iqlearn.core.glm import GLMStep
from iqlearn.core.steps import Fits


def comparable_residuals(step: GLMStep, fits: Fits) -> tuple[str, Array]:
    """Their name, and (n,) residuals. Those of an estimated or censored response are Pearson's.

    The others are standard normal if the model is right: each is a uniform draw within the step of
    the distribution function at its outcome (Dunn and Smyth, JCGS 5, 1996).
    """
    counts = fits[step].response[0] * step.exposure * step.used
    mean, whole = step.fitted(fits)[0] * step.exposure, np.rint(counts)
    if not np.allclose(counts, whole) or step.inputs or step.sample.weight:
        return "Pearson", step.pearson_residuals(fits)
    return "randomised quantile", randomised_residuals(step.family, counts, mean)


def randomised_residuals(family: Family, counts: Array, mean: Array) -> Array:
    whole = np.rint(counts)
    if family == POISSON:
        below, up_to = np.nan_to_num(special.pdtr([whole - 1, whole], mean))
    else:
        below, up_to = whole * (1 - mean), 1 - mean * (1 - whole)
    level = np.random.default_rng(0).uniform(below, np.maximum(below, up_to))
    return np.asarray(special.ndtri(np.clip(level, 1e-12, 1 - 1e-12)))
