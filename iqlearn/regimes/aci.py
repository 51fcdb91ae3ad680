"""The adaptive confidence interval for two-stage Q-learning.

After Laber, Lizotte, Qian, Pelham and Murphy, Electronic Journal of Statistics 8 (2014). In each
resample, the part of the error that comes from patients with an uncertain best treatment is
replaced by its least and greatest values over plausible stage-2 contrasts.
"""

import itertools
from dataclasses import replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core import sandwich
from iqlearn.core.steps import Fits
from iqlearn.regimes.estimands import Target
from iqlearn.regimes.nonregular import gap_variance

_HALF_WIDTH = 2.58
_SEARCH_PAIRS = 64


class AdaptiveBounds:
    """Maps resampled fits to (B, 2, cases, quantities): the lower and upper bounds."""

    def __init__(self, target: Target) -> None:
        if len(target.maxima) != 1 or len(target.maxima[0].step.sample.features.coding) != 2:
            raise ValueError(
                "method='aci' is for Q-learning's last stage but one, with two treatments at the "
                "last. Use the default, 'm_out_of_n'."
            )
        self._target, (self._best,) = target, target.maxima
        step = self._best.step
        features, to_coef = step.sample.features, step.sample.solver.to_coef
        self._terms = features.contrast * features.options.all(axis=1, keepdims=True)
        self._start = features.main.shape[1]
        self._coef = target.fits[step].coef[0, self._start :]
        self._cutoff = np.log(np.log(step.sample.used.sum())) * gap_variance(target, step, 1, 0) / 4
        covariance = sandwich.covariance(step, target.fits, target.cov_type)
        errors = np.sqrt(sandwich.quadratic_form(to_coef, covariance))[self._start :]
        self._candidates = self._coef + _HALF_WIDTH * errors * search_points(len(errors))

    def __call__(self, fits: Fits) -> Array:
        step = self._target.step
        solver, fit = step.sample.solver, fits[step]
        coef = fits[self._best.step].coef[:, self._start :]
        error = (coef - self._coef) @ self._terms.T
        uncertain = fits.weights * ((coef @ self._terms.T) ** 2 <= self._cutoff)
        sums = []
        for candidate in self._candidates:
            contrast = self._terms @ candidate
            sums.append((uncertain * (np.abs(error + contrast) - np.abs(contrast))) @ solver.basis)
        shifts, _ = solver.solve_sums(fits.weights, np.stack(sums, axis=1))
        shifts = self._best.direction * (shifts - shifts[:, :1])
        lower = upper = self._target.evaluate(fits)
        for shift in shifts.transpose(1, 0, 2)[1:]:
            shifted = Fits(fits.weights, known={step: replace(fit, coef=fit.coef + shift)})
            values = self._target.evaluate(shifted)
            lower, upper = np.minimum(lower, values), np.maximum(upper, values)
        return np.stack([lower, upper], axis=1)


def search_points(dimension: int) -> Array:
    """The centre of the cube [−1, 1]^d, then a fixed number of points that fill it evenly.

    A full grid would cost 10^d. Corners are added while they are few.
    """
    from scipy.stats import qmc

    spread = 2 * qmc.Sobol(dimension, scramble=False).random(_SEARCH_PAIRS) - 1
    corners = list(itertools.product((-1, 1), repeat=dimension)) if dimension <= 6 else spread
    return np.vstack(
        [np.zeros(dimension), np.unique(np.vstack([spread, -spread, corners]), axis=0)]
    )
