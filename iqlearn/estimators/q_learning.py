"""Q-learning: regress the best Q-value of the next stage on this stage's terms."""

from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.design.arrays import Features
from iqlearn.estimators.steps import CarriedStep


@dataclass(frozen=True, eq=False)
class BestValueStep(CarriedStep):
    direction: int

    def response(self, later: Features, coef: Array) -> Array:
        best = np.max if self.direction > 0 else np.min
        return np.asarray(best(later.predict(coef), axis=0))

    def response_gradient(self, later: Features, coef: Array) -> tuple[Array, slice]:
        best = np.argmax(self.direction * later.predict(coef)[:, 0], axis=0)
        return later.matrix(best), slice(None)
