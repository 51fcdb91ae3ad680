"""IQ-learning's stage-1 prediction: the main effect, and the gain from the best second treatment.

    Q₁(h, a) = L(h, a) ± E|μ(h, a) + σ(h, a)·e|

with + when larger outcomes are better; with more second treatments, the best of their μ + σ·e.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.regression_steps import Predictor
from iqlearn.evaluation.q_functions import Terms
from iqlearn.regimes.iq import densities
from iqlearn.regimes.iq.densities import Points
from iqlearn.regimes.iq.mixture import MixturePredictor
from iqlearn.regimes.iq.roles import INELIGIBLE, MAIN
from iqlearn.regimes.iq.variance import LocationScale


@dataclass(frozen=True)
class InteractivePredictor:
    """For each first arm with a choice: its second ``arms``, and the ``points`` that stand for e.

    One contrast stands for a pair of treatments, as the other's is its negative. It needs no points
    if it is normal.
    """

    main: Predictor
    contrasts: Mapping[int, LocationScale]
    arms: Mapping[int, tuple[int, ...]]
    points: Mapping[int, Points | None]
    direction: int
    mixture: MixturePredictor | None

    def q_values(self, terms: Terms) -> Array:
        values = self.main.predict(terms[MAIN])
        for first, gain in self.gains(terms).items():
            values[first] += self.direction * gain
        if self.mixture is None:
            return values
        return self.mixture.mix(values, self.mixture.ineligible.predict(terms[INELIGIBLE]), terms)

    def gains(self, terms: Terms) -> dict[int, Array]:
        """(B, k) for each first arm with a choice. They are positive, whichever way is better."""
        modelled = {arm: contrast.predict(terms) for arm, contrast in self.contrasts.items()}
        gains = {}
        for first, arms in self.arms.items():
            means, scales = ([modelled[arm][part][first] for arm in arms] for part in (0, 1))
            points = self.points[first]
            if points is None:
                gains[first] = densities.normal_mean_abs(means[0], scales[0])
            elif len(arms) == 1:
                resid, weights = points.values[0], points.weights
                gains[first] = densities.empirical_mean_abs(means[0], scales[0], resid, weights)
            else:
                signed = self.direction * np.array(means), self.direction * np.array(scales)
                gains[first] = densities.mean_of_largest(*signed, points.values, points.weights)
        return gains
