"""A regression in a chain, where each response is computed from the fit before it.

Weights are (B, n): one row is a fit, and other rows are resamples, folds or case weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from iqlearn.common import Array
from iqlearn.design.arrays import Features, Sample

# For some steps: rows, and (B, rows) noise to add to their responses.
Noise = Mapping["Step", tuple[Array, Array]]


@dataclass(frozen=True)
class Fit:
    """B fits of one step. ``singular`` marks those that failed, here or in an earlier step."""

    weights: Array
    response: Array
    coef: Array
    singular: Array
    source: "Fit | None"
    noise: Noise


@dataclass(frozen=True, eq=False)
class Step(ABC):
    sample: Sample
    source: "Step | None"

    @abstractmethod
    def fit(self, weights: Array, source: Fit | None) -> Fit:
        """Fit this step, given the fit of its source under the same weights."""

    def refit(self, weights: Array, noise: Noise | None = None) -> Fit:
        """Fit this step and every one that it depends on."""
        assert self.source is not None
        return self.fit(weights, self.source.refit(weights, noise))

    def _regress(self, weights: Array, response: Array, source: Fit | None, noise: Noise) -> Fit:
        if self in noise:
            response = np.broadcast_to(response, weights.shape).copy()
            response[:, noise[self][0]] += noise[self][1]
        coef, singular = self.sample.solver.solve(weights, response)
        if source is not None:
            singular = singular | source.singular
        return Fit(weights, response, coef, singular, source, noise)


@dataclass(frozen=True, eq=False)
class OutcomeStep(Step):
    """The last stage: least squares on the observed outcome."""

    outcome: Array

    def fit(self, weights: Array, source: Fit | None = None) -> Fit:
        return self.refit(weights)

    def refit(self, weights: Array, noise: Noise | None = None) -> Fit:
        return self._regress(weights, self.outcome[None], None, noise or {})


@dataclass(frozen=True, eq=False)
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
        return self._regress(weights, response, source, source.noise)


def chains(steps: Sequence[Step], fits: Sequence[Fit]) -> dict[Step, Fit]:
    """The fit of each step and of every step that it depends on, sources first."""
    found: dict[Step, Fit] = {}
    for step, fit in zip(steps, fits, strict=True):
        if step.source is not None and fit.source is not None:
            found |= chains([step.source], [fit.source])
        found[step] = fit
    return found


class QFunction(Protocol):
    """One stage's Q-function, and the regressions whose terms it needs of a patient."""

    @property
    def steps(self) -> Sequence[Step]: ...

    def refit(self, weights: Array, noise: Noise | None = None) -> Sequence[Fit]:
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

    def refit(self, weights: Array, noise: Noise | None = None) -> Sequence[Fit]:
        return (self.step.refit(weights, noise),)

    def q_values(self, fits: Sequence[Fit], features: Sequence[Features]) -> Array:
        return features[0].predict(fits[0].coef)
