"""The adaptive confidence interval for two-stage Q-learning.

After Laber, Lizotte, Qian, Pelham and Murphy, Electronic Journal of Statistics 8 (2014). In each
resample, the part of the error that comes from patients with an uncertain best treatment is
replaced by its least and greatest values over plausible stage-2 contrasts.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from iqlearn.common import Array
from iqlearn.estimators.q_learning import BestValueStep
from iqlearn.estimators.steps import Fit
from iqlearn.inference import sandwich
from iqlearn.inference.nonregular import gap_variance
from iqlearn.inference.targets import Target

_HALF_WIDTH = 2.58
_SEARCH_PAIRS = 64


class AdaptiveBounds:
    """Maps resampled fits to (B, 2, cases, quantities): the lower and upper bounds."""

    def __init__(self, target: Target) -> None:
        step = target.q_function.steps[-1]
        if (
            not isinstance(step, BestValueStep)
            or step.source.source is not None
            or len(step.source.sample.features.coding) != 2
        ):
            raise ValueError(
                "method='aci' is for Q-learning's last stage but one, with two treatments at the "
                "last. Use the default, 'm_out_of_n'."
            )
        later, fit = step.source.sample, target.fits[0].source
        assert fit is not None
        self._target, self._step = target, step
        self._terms, self._start = later.features.contrast, later.features.main.shape[1]
        self._coef = fit.coef[0, self._start :]
        variance = gap_variance(step.source, fit, target.cov_type, 1, 0) / 4
        self._cutoff = np.log(np.log(later.used.sum())) * variance
        covariance = sandwich.covariance(step.source, fit, target.cov_type)
        errors = np.sqrt(sandwich.quadratic_form(later.solver.to_coef, covariance))[self._start :]
        self._candidates = self._coef + _HALF_WIDTH * errors * search_points(len(errors))

    def __call__(self, fits: Sequence[Fit]) -> Array:
        (fit,) = fits
        assert fit.source is not None
        solver = self._step.sample.solver
        coef = fit.source.coef[:, self._start :]
        error = (coef - self._coef) @ self._terms.T
        uncertain = fit.weights * ((coef @ self._terms.T) ** 2 <= self._cutoff)
        sums = []
        for candidate in self._candidates:
            contrast = self._terms @ candidate
            sums.append((uncertain * (np.abs(error + contrast) - np.abs(contrast))) @ solver.basis)
        shifts, _ = solver.solve_sums(fit.weights, np.stack(sums, axis=1))
        shifts = self._step.direction * (shifts - shifts[:, :1])
        lower = upper = self._target.evaluate(fits)
        for shift in shifts.transpose(1, 0, 2)[1:]:
            values = self._target.evaluate([replace(fit, coef=fit.coef + shift)])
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
