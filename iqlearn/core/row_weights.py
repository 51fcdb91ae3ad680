"""Weights of a step's own. Their inputs are steps, so every resample and fold can refit them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core.equations import Derivative
from iqlearn.core.steps import Fits, Step


class RowWeight(ABC):
    @property
    def inputs(self) -> Sequence[Step]:
        return ()

    @abstractmethod
    def value(self, fits: Fits) -> Array:
        """(B, n), or (1, n) if it is known."""

    def log_derivatives(self, fits: Fits) -> list[Derivative] | None:
        """Of one fit's log weights. Without them, whatever uses the weights is resampled."""
        return None


@dataclass(frozen=True, eq=False)
class KnownWeight(RowWeight):
    values: Array

    def value(self, fits: Fits) -> Array:
        return self.values[None]

    def log_derivatives(self, fits: Fits) -> list[Derivative]:
        return []


@dataclass(frozen=True, eq=False)
class WeightProduct(RowWeight):
    factors: Sequence[RowWeight]

    @property
    def inputs(self) -> Sequence[Step]:
        return [step for factor in self.factors for step in factor.inputs]

    def value(self, fits: Fits) -> Array:
        product = np.ones((1, fits.weights.shape[1]))
        for factor in self.factors:
            product = product * factor.value(fits)
        return product

    def log_derivatives(self, fits: Fits) -> list[Derivative] | None:
        found = []
        for factor in self.factors:
            if (derivatives := factor.log_derivatives(fits)) is None:
                return None
            found += derivatives
        return found


@dataclass(frozen=True, eq=False)
class Refitted(RowWeight):
    """A ``weight`` that resamples refit, but that the sandwich takes as known.

    That errs on the wide side, and leaves a regression its small-sample rule. ``fitted`` is its
    value in the data.
    """

    weight: RowWeight
    fitted: Array

    @classmethod
    def of(cls, weight: RowWeight, base_weights: Array) -> "Refitted":
        return cls(weight, weight.value(Fits(base_weights[None]))[0])

    def value(self, fits: Fits) -> Array:
        return self.weight.value(fits)

    def log_derivatives(self, fits: Fits) -> list[Derivative]:
        return []

    def anchored(self, fits: Fits) -> "Refitted":
        """Rescaled to be ``fitted`` under these fits, to a few rows that stand for all."""
        own = self.weight.value(fits)[0]
        ratio = KnownWeight(self.fitted / np.where(own > 0, own, 1))
        return replace(self, weight=WeightProduct([self.weight, ratio]))
