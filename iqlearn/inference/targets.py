"""What an interval is for: a regression's coefficients, or contrasts of patients' Q-values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.design.arrays import Features
from iqlearn.estimators.steps import Fit, LinearQFunction, QFunction, Step
from iqlearn.inference.sandwich import residual_df


@dataclass(frozen=True)
class Target:
    """The coefficients of a regression, as one case with a quantity for each.

    ``fits`` are the fits on the data, one for each step of ``q_function``.
    """

    q_function: QFunction
    fits: Sequence[Fit]
    cov_type: str

    @classmethod
    def coefficients(cls, step: Step, fit: Fit, cov_type: str) -> "Target":
        return cls(LinearQFunction(step), (fit,), cov_type)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of cases, and of quantities for each."""
        return 1, self.fits[0].coef.shape[1]

    @property
    def degrees_of_freedom(self) -> int:
        return min(residual_df(step) for step in self.q_function.steps)

    def evaluate(self, fits: Sequence[Fit]) -> Array:
        """(B, cases, quantities) under B fits."""
        return fits[0].coef[:, None]

    def estimate(self) -> Array:
        return np.asarray(self.evaluate(self.fits)[0])

    def split(self, cases: int) -> Iterator["Target"]:
        """The same target in pieces of at most so many cases."""
        yield self


@dataclass(frozen=True)
class QTarget(Target):
    """For each patient, the combinations ``contrasts`` (quantities, J) of the Q-values."""

    features: Sequence[Features]
    contrasts: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.features[0].covered), len(self.contrasts)

    def evaluate(self, fits: Sequence[Fit]) -> Array:
        values = self.q_function.q_values(fits, self.features)
        return np.moveaxis(np.tensordot(self.contrasts, values, axes=1), 0, -1)

    def split(self, cases: int) -> Iterator[Target]:
        for start in range(0, max(self.shape[0], 1), cases):
            yield replace(self, features=[each[start : start + cases] for each in self.features])
