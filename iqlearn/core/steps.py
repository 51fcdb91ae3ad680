"""An estimator as a graph of steps, each a function of row weights and of its inputs' fits.

Weights are (B, n): one row is a fit, and other rows are resamples, folds or jackknives.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from iqlearn.common import Array
from iqlearn.core.equations import Derivative, Equations
from iqlearn.core.families import GAUSSIAN, Family
from iqlearn.core.features import Features, Sample
from iqlearn.core.small_samples import PooledNoise

# For some steps: rows, and (B, rows) noise to add to their responses.
Noise = Mapping["Step", tuple[Array, Array]]


@dataclass(frozen=True)
class Fit:
    """B fits of one step. The coefficients of a ``singular`` one mean nothing."""

    response: Array
    coef: Array
    singular: Array
    models: Sequence[Any] = field(default=(), kw_only=True)

    @classmethod
    def regular(cls, coef: Array) -> "Fit":
        """For a step that has no response, and cannot be singular."""
        return cls(np.zeros((1, 0)), coef, np.zeros(len(coef), dtype=bool))


class Fits:
    """Every step's fit under one stack of weights. Each is computed when first asked for."""

    def __init__(
        self, weights: Array, noise: Noise | None = None, known: Mapping["Step", Fit] | None = None
    ) -> None:
        self.weights = weights
        self.noise = noise or {}
        self.known = dict(known or {})

    def __getitem__(self, step: "Step") -> Fit:
        if step not in self.known:
            self.known[step] = step.fit(self)
        return self.known[step]

    def branch(self, *others: "Fits") -> "Fits":
        """A copy that also knows what ``others`` do, and to which steps can be added."""
        known = {step: fit for fits in (self, *others) for step, fit in fits.known.items()}
        return Fits(self.weights, self.noise, known)

    def singular(self, steps: Iterable["Step"]) -> Array:
        """Which of the B fits failed, in these steps or any that they depend on."""
        flags = [self[step].singular for step in topological_order(steps)]
        return np.asarray(np.logical_or.reduce(flags))


class Step(ABC):
    """Only ``fit`` is required. Whatever depends on a step without ``equations`` is resampled."""

    # Whether B fits are a few matrix products, and not a loop.
    is_batched: ClassVar[bool] = True

    @property
    def inputs(self) -> Sequence["Step"]:
        return ()

    @abstractmethod
    def fit(self, fits: Fits) -> Fit: ...

    def equations(self, fits: Fits) -> Equations | None:
        """At the fit to the data."""
        return None

    @property
    def used(self) -> Array | bool:
        """The rows that it reads itself. A resample must draw from all of them."""
        return False

    def absorbed_noise(self, fits: Fits) -> Array | None:
        """(n,): the SD of noise that resampling cannot show, and so adds to the response."""
        return None


def topological_order(steps: Iterable[Step]) -> list[Step]:
    """The steps and all that they depend on, inputs first."""
    ordered: dict[Step, None] = {}

    def visit(step: Step) -> None:
        if step not in ordered:
            for source in step.inputs:
                visit(source)
            ordered[step] = None

    for step in steps:
        visit(step)
    return list(ordered)


def is_batched(steps: Iterable[Step]) -> bool:
    return all(step.is_batched for step in topological_order(steps))


class Predictor(Protocol):
    """All that B fits of a regression need to predict. It holds no patient rows."""

    def predict(self, features: Features) -> Array:
        """(J, B, k): the prediction under each treatment."""


@dataclass(frozen=True)
class LinearPredictor:
    coef: Array
    family: Family = GAUSSIAN

    def predict(self, features: Features) -> Array:
        return self.family.mean(features.predict(self.coef))


@dataclass(frozen=True, eq=False)
class RegressionStep(Step):
    """A step that predicts from a patient's terms and treatment."""

    sample: Sample

    @property
    def used(self) -> Array:
        return self.sample.used

    @abstractmethod
    def predictor(self, fits: Fits) -> Predictor: ...

    @abstractmethod
    def fitted(self, fits: Fits) -> Array:
        """A new (B, n) array of fitted values, zero outside the rows in use."""

    def gradient(self, fits: Fits, features: Features, arms: Array | int) -> Array | None:
        """(k, p): the derivative of one fit's predictions in its coefficients, link included."""
        return None

    def residual_derivatives(self, fits: Fits) -> list[Derivative] | None:
        """Of one fit's residuals, in its own parameters and those of its inputs."""
        return None

    def pooled_noise(self, fits: Fits) -> PooledNoise | None:
        """If it is least squares on an observed response, whose error is then that noise alone."""
        return None

    def predict(self, fits: Fits, features: Features) -> Array:
        return self.predictor(fits).predict(features)

    def as_treated(self, fits: Fits) -> Array:
        """(B, n): the prediction for each training row under the treatment received."""
        return of_arms(self.predict(fits, self.sample.features), self.sample.arms)

    def residuals(self, fits: Fits) -> Array:
        """(n,), of one fit; zero outside the rows in use."""
        return np.asarray((fits[self].response[0] - self.fitted(fits)[0]) * self.sample.used)

    def pooled_sd(self, fits: Fits) -> float:
        return float(np.sqrt(np.sum(self.residuals(fits) ** 2) / self.sample.solver.df_resid))


def of_arms(values: Array, arms: Array) -> Array:
    """(B, k): from (J, B, k) values, that of each patient's arm."""
    return np.asarray(values[arms, :, np.arange(len(arms))].T)
