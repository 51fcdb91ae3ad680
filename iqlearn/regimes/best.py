"""The best Q-value of a later stage, as part of an earlier stage's response."""

from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.equations import Derivative
from iqlearn.core.families import GAUSSIAN
from iqlearn.core.responses import Part
from iqlearn.core.steps import Fits


@dataclass(frozen=True, eq=False)
class Best(Part):
    """Of each patient's feasible treatments: the largest or, with ``direction`` −1, the least."""

    direction: int

    def signed_q_values(self, fits: Fits) -> Array:
        """(J, B, n), such that larger is better; −∞ where infeasible."""
        features = self.step.sample.features
        signed = self.direction * self.step.predict(fits, features)
        if features.feasible is not None:
            np.copyto(signed, -np.inf, where=(features.covered & ~features.feasible.T)[:, None])
        return np.asarray(signed)

    def value(self, fits: Fits) -> Array:
        best = self.direction * self.signed_q_values(fits).max(axis=0)
        # A row that lacks a term has η = 0, and must add nothing.
        is_zero = self.step.link == GAUSSIAN
        return np.asarray(best if is_zero else best * self.step.sample.features.covered)

    def derivative(self, fits: Fits) -> Derivative | None:
        """That of the best treatment's Q-value. It fails at a tie, which is the non-regularity."""
        sample, best_arms = self.step.sample, self.signed_q_values(fits)[:, 0].argmax(axis=0)
        gradient = self.step.gradient(fits, sample.features, best_arms)
        return None if gradient is None else Derivative(self.step, gradient, sample.solver.to_coef)
