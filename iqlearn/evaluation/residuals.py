"""The outcome's noise, about a regression on the terms of the last stage that a patient reached."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.features import Features
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.small_samples import PooledNoise
from iqlearn.trial.courses import Course


@dataclass(frozen=True)
class Residuals:
    """One of the ``solvers`` for each stage at which some patients' treatment ended."""

    solvers: Sequence[LeastSquares]
    weights: Array

    @classmethod
    def of(
        cls,
        features: Sequence[Features | None],
        courses: Sequence[Course],
        finished: Array,
        weights: Array,
    ) -> "Residuals":
        solvers = []
        for terms, course in zip(features[::-1], courses[::-1], strict=True):
            if terms is not None and (rows := finished & course.is_at_risk).any():
                solvers.append(LeastSquares(terms.matrix(course.arms), rows, weights))
                finished = finished & ~rows
        return cls(solvers, weights)

    def pooled(self, outcome: Array, spacing: float) -> PooledNoise:
        rows = np.any([solver.used for solver in self.solvers], axis=0)
        resid = outcome - sum(solver.project(outcome) for solver in self.solvers)
        leverage = np.sum([solver.leverage for solver in self.solvers], axis=0)
        return PooledNoise.of(resid[rows], self.weights[rows], leverage[rows], spacing)

    def project(self, k: Array) -> Array:
        """The weights on the outcomes, when ``k`` weights their fitted values instead."""
        return np.asarray(
            self.weights * sum(each.basis @ (k @ each.basis) for each in self.solvers)
        )
