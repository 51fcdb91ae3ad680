"""A regression in a chain, where each response is computed from the fit before it.

Weights are (B, n): one row is a fit, and other rows are resamples, folds or case weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from iqlearn.common import Array
from iqlearn.design.arrays import Features, Sample


@dataclass(frozen=True)
class Fit:
    """B fits of one step. ``singular`` marks those that failed, here or in an earlier step."""

    weights: Array
    response: Array
    coef: Array
    singular: Array
    source: "Fit | None"


@dataclass(frozen=True)
class Step(ABC):
    sample: Sample
    source: "Step | None"

    @abstractmethod
    def fit(self, weights: Array, source: Fit | None) -> Fit:
        """Fit this step, given the fit of its source under the same weights."""

    def refit(self, weights: Array) -> Fit:
        """Fit this step and every one that it depends on."""
        return self.fit(weights, self.source.refit(weights) if self.source else None)

    def _regress(self, weights: Array, response: Array, source: Fit | None) -> Fit:
        coef, singular = self.sample.solver.solve(weights, response)
        if source is not None:
            singular = singular | source.singular
        return Fit(weights, response, coef, singular, source)


@dataclass(frozen=True)
class OutcomeStep(Step):
    """The last stage: least squares on the observed outcome."""

    outcome: Array

    def fit(self, weights: Array, source: Fit | None = None) -> Fit:
        return self._regress(weights, self.outcome[None], None)


@dataclass(frozen=True)
class CarriedStep(Step):
    """A regression of something that the next stage's fit predicts."""

    source: Step

    @abstractmethod
    def response(self, later: Features, coef: Array) -> Array:
        """(B, n) responses, from the next stage's terms and coefficients."""

    @abstractmethod
    def response_gradient(self, later: Features, coef: Array) -> tuple[Array, slice]:
        """For one fit, the response's derivatives in a slice of the next stage's coefficients."""

    def fit(self, weights: Array, source: Fit | None) -> Fit:
        assert source is not None
        response = self.response(self.source.sample.features, source.coef)
        return self._regress(weights, response, source)


class QFunction(Protocol):
    """One stage's Q-function, and the regressions whose terms it needs of a patient."""

    @property
    def steps(self) -> Sequence[Step]: ...

    def refit(self, weights: Array) -> Sequence[Fit]:
        """One fit for each of ``steps``."""

    def q_values(self, fits: Sequence[Fit], features: Sequence[Features]) -> Array:
        """(J, B, k): the Q-value of each treatment, under each fit, for k patients."""


@dataclass(frozen=True)
class LinearQFunction:
    """A Q-function that is one regression."""

    step: Step

    @property
    def steps(self) -> Sequence[Step]:
        return (self.step,)

    def refit(self, weights: Array) -> Sequence[Fit]:
        return (self.step.refit(weights),)

    def q_values(self, fits: Sequence[Fit], features: Sequence[Features]) -> Array:
        return features[0].predict(fits[0].coef)
