"""Weights of a step's own. Their inputs are steps, so every resample and fold can refit them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core.steps import Fits, Step


class RowWeight(ABC):
    @property
    def inputs(self) -> Sequence[Step]:
        return ()

    @abstractmethod
    def value(self, fits: Fits) -> Array:
        """(B, n), or (1, n) if it is known."""

    def estimation_effect(self, fits: Fits, parts: Array) -> Array | float:
        """Each row's influence, through the fit of these weights, on the sums of (n, q) ``parts``.

        Each row's parts must be proportional to its weight. Known weights have no such influence.
        """
        return 0.0


@dataclass(frozen=True, eq=False)
class KnownWeight(RowWeight):
    values: Array

    def value(self, fits: Fits) -> Array:
        return self.values[None]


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

    def estimation_effect(self, fits: Fits, parts: Array) -> Array | float:
        return sum((factor.estimation_effect(fits, parts) for factor in self.factors), 0.0)


@dataclass(frozen=True, eq=False)
class Refitted(RowWeight):
    """A regression's ``weight``, with its ``fitted`` value in the data.

    Its steps are no inputs of the regression, whose response then still counts as observed.
    """

    weight: RowWeight
    fitted: Array

    @classmethod
    def of(cls, weight: RowWeight, base_weights: Array) -> "Refitted":
        return cls(weight, weight.value(Fits(base_weights[None]))[0])

    def value(self, fits: Fits) -> Array:
        return self.weight.value(fits)

    def estimation_effect(self, fits: Fits, parts: Array) -> Array | float:
        return self.weight.estimation_effect(fits, parts)

    def anchored(self, fits: Fits) -> "Refitted":
        """Rescaled to be ``fitted`` under these fits, to a few rows that stand for all."""
        own = self.weight.value(fits)[0]
        ratio = KnownWeight(self.fitted / np.where(own > 0, own, 1))
        return replace(self, weight=WeightProduct([self.weight, ratio]))
