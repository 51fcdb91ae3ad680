"""What an interval is for: a regression's coefficients, or contrasts of patients' Q-values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core.sandwich import degrees_of_freedom
from iqlearn.core.steps import Best, Fits, LinearStep, QFunction, Step, Terms, closure


@dataclass(frozen=True)
class Target:
    """The coefficients of one regression, as one case with a quantity for each.

    ``fits`` are the fits on the data, and ``direction`` is +1 if larger outcomes are better.
    """

    q_function: QFunction
    fits: Fits
    cov_type: str
    direction: int

    @property
    def step(self) -> Step:
        return self.q_function.steps[0]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of cases, and of quantities for each."""
        return 1, self.step.sample.features.size

    @property
    def degrees_of_freedom(self) -> int:
        return min(degrees_of_freedom(step) for step in self.q_function.steps)

    @property
    def maxima(self) -> list[Best]:
        """The maxima that Q-learning takes on the way to this target."""
        steps = [step for step in closure(self.q_function.steps) if isinstance(step, LinearStep)]
        parts = dict.fromkeys(part for step in steps for part, _ in step.response.parts)
        return [part for part in parts if isinstance(part, Best)]

    def evaluate(self, fits: Fits) -> Array:
        """(B, cases, quantities) under B fits."""
        return fits[self.step].coef[:, None]

    def estimate(self) -> Array:
        return np.asarray(self.evaluate(self.fits)[0])

    def split(self, cases: int) -> Iterator["Target"]:
        """The same target in pieces of at most so many cases."""
        yield self


@dataclass(frozen=True)
class QTarget(Target):
    """For each patient, the combinations ``contrasts`` (quantities, J) of the Q-values."""

    terms: Terms
    contrasts: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.terms[self.step].covered), len(self.contrasts)

    def evaluate(self, fits: Fits) -> Array:
        values = self.q_function.q_values(fits, self.terms)
        return np.moveaxis(np.tensordot(self.contrasts, values, axes=1), 0, -1)

    def split(self, cases: int) -> Iterator[Target]:
        for start in range(0, max(self.shape[0], 1), cases):
            terms = {step: each[start : start + cases] for step, each in self.terms.items()}
            yield replace(self, terms=terms)
