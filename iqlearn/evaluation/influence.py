"""An estimate of a value, with its error as each row's influence on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array, steps_of
from iqlearn.core.bootstrap import Units
from iqlearn.core.error_models import Covariance

_REFITS = 400


@dataclass(frozen=True)
class ValueEstimate:
    """The rows of ``influence`` (2, n) are separate errors: sampling, and unstable folds.

    Attributes
    ----------
    refits
        Errors that have no influence values: a factor, and a function of a stack of row weights.
    weights
        Each row's inverse-probability weight. A difference has none.
    events
        For a probability, who had the event.
    limits
        For a quantile, maps a margin to limits among the observed outcomes.
    """

    value: float
    influence: Array
    df: float
    refits: tuple[tuple[float, Callable[[Array], Array]], ...] = ()
    weights: Array | None = None
    events: Array | None = None
    limits: Callable[[float], Array] | None = None

    def transformed(self, value: float, slope: float) -> "ValueEstimate":
        """A smooth function of this estimate, with that value and slope."""
        refits = tuple((slope * factor, refit) for factor, refit in self.refits)
        return ValueEstimate(value, slope * self.influence, self.df, refits, self.weights)

    def __sub__(self, other: "ValueEstimate") -> "ValueEstimate":
        refits = (*self.refits, *((-factor, refit) for factor, refit in other.refits))
        influence = self.influence - other.influence
        return ValueEstimate(self.value - other.value, influence, min(self.df, other.df), refits)


def joint_error(
    estimates: Sequence[ValueEstimate], units: Units, rng: np.random.Generator
) -> Covariance:
    """F·Fᵀ, where each estimate's row of F holds its influence values, summed within units."""
    sources = [source for estimate in estimates for source in estimate.influence]
    by_unit = np.array([np.bincount(units.unit, source, units.size + 1) for source in sources])
    sampling, instability = by_unit[0::2], by_unit[1::2]
    if any(estimate.refits for estimate in estimates):
        draws = _refitted_errors(estimates, sampling, units, rng)
        sampling = (draws - draws.mean(axis=1, keepdims=True)) / np.sqrt(_REFITS - 1)
    factor = np.hstack([sampling, instability])
    return Covariance.of(factor @ factor.T, min(estimate.df for estimate in estimates))


def _refitted_errors(
    estimates: Sequence[ValueEstimate], influence: Array, units: Units, rng: np.random.Generator
) -> Array:
    """(estimates, refits), under Rubin's Bayesian bootstrap, whose weights keep every level."""
    draws = []
    block = max(1, 2**20 // len(units.unit))
    for start in steps_of(range(0, _REFITS, block), "Refitting"):
        counts = rng.exponential(size=(min(block, _REFITS - start), units.size + 1))
        errors, weights = influence @ counts.T, units.weights(counts)
        for row, estimate in zip(errors, estimates, strict=True):
            for factor, refit in estimate.refits:
                row += factor * refit(weights)
        draws.append(errors)
    return np.hstack(draws)
