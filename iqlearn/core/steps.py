"""Regressions whose responses are computed from the fits of others.

Weights are (B, n): one row is a fit, and other rows are resamples, folds or sampling weights.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.families import fit_logistic
from iqlearn.core.features import Features, Sample

# For some steps: rows, and (B, rows) noise to add to their responses.
Noise = Mapping["Step", tuple[Array, Array]]
Terms = Mapping["Step", Features]


@dataclass(frozen=True)
class Fit:
    """B fits of one step. The coefficients of a ``singular`` one mean nothing."""

    response: Array
    coef: Array
    singular: Array
    models: Sequence[Any] = field(default=(), kw_only=True)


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
        known = {step: fit for each in (self, *others) for step, fit in each.known.items()}
        return Fits(self.weights, self.noise, known)

    def singular(self, steps: Iterable["Step"]) -> Array:
        """Which of the B fits failed, in these steps or any that they depend on."""
        return np.asarray(np.logical_or.reduce([self[step].singular for step in closure(steps)]))


@dataclass(frozen=True, eq=False)
class Step(ABC):
    sample: Sample
    is_batched: ClassVar[bool] = True

    @property
    def inputs(self) -> Sequence["Step"]:
        return ()

    @abstractmethod
    def fit(self, fits: Fits) -> Fit: ...

    def fitted(self, fits: Fits) -> Array:
        """(B, n) fitted values, zero outside the rows in use."""
        fitted, offset = self.sample.solver.fitted(fits[self].coef), self.sample.features.offset
        return fitted if offset is None else fitted + offset * self.sample.used

    def predict(self, fits: Fits, features: Features) -> Array:
        """(J, B, k): the prediction under each treatment."""
        return features.predict(fits[self].coef)

    def as_treated(self, fits: Fits) -> Array:
        """(B, n): the prediction for each training row under the treatment received."""
        predictions, arms = self.predict(fits, self.sample.features), self.sample.arms
        return np.asarray(predictions[arms, :, np.arange(len(arms))].T)


def is_batched(steps: Iterable[Step]) -> bool:
    """Whether resampling these is a few matrix products, and not a loop of refits."""
    return all(step.is_batched for step in closure(steps))


def closure(steps: Iterable[Step]) -> list[Step]:
    """The steps and all that they depend on, inputs first."""
    return list(dict.fromkeys(each for step in steps for each in (*closure(step.inputs), step)))


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """What one fitted step adds to a response."""

    step: Step

    @abstractmethod
    def value(self, fits: Fits) -> Array: ...

    @abstractmethod
    def gradient(self, fits: Fits) -> tuple[Array, slice]:
        """For one fit, the derivatives in a slice of the step's coefficients."""


@dataclass(frozen=True, eq=False)
class Linear(Part):
    matrix: Array
    coefficients: slice | None = None

    def value(self, fits: Fits) -> Array:
        return np.asarray(fits[self.step].coef[:, self.coefficients or slice(None)] @ self.matrix.T)

    def gradient(self, fits: Fits) -> tuple[Array, slice]:
        return self.matrix, self.coefficients or slice(None)


@dataclass(frozen=True, eq=False)
class Best(Part):
    """The best Q-value among each patient's feasible treatments."""

    direction: int

    def merits(self, fits: Fits) -> Array:
        """(J, B, n) Q-values, signed so that larger is better; −∞ where infeasible."""
        features = self.step.sample.features
        merits = self.direction * self.step.predict(fits, features)
        if features.feasible is not None:
            np.copyto(merits, -np.inf, where=(features.covered & ~features.feasible.T)[:, None])
        return np.asarray(merits)

    def value(self, fits: Fits) -> Array:
        return np.asarray(self.direction * self.merits(fits).max(axis=0))

    def gradient(self, fits: Fits) -> tuple[Array, slice]:
        return self.step.sample.features.matrix(self.merits(fits)[:, 0].argmax(axis=0)), slice(None)


@dataclass(frozen=True, eq=False)
class Response:
    """An observed ``offset``, plus parts that each count in some rows or (``None``) in all."""

    offset: Array | float = 0.0
    parts: tuple[tuple[Part, Array | None], ...] = ()

    @classmethod
    def of(cls, part: Part) -> "Response":
        return cls(parts=((part, None),))

    @property
    def inputs(self) -> Sequence[Step]:
        return list(dict.fromkeys(part.step for part, _ in self.parts))

    def __add__(self, other: "Response") -> "Response":
        return Response(self.offset + other.offset, self.parts + other.parts)

    def only(self, rows: Array) -> "Response":
        parts = tuple((part, rows if own is None else own & rows) for part, own in self.parts)
        return Response(self.offset * rows, parts)

    def value(self, fits: Fits) -> Array:
        """(B, n), or (1, n) if all of it is observed."""
        values = [
            part.value(fits) if rows is None else part.value(fits) * rows
            for part, rows in self.parts
        ]
        if isinstance(self.offset, np.ndarray):
            values.append(self.offset[None])
        return sum(values[1:], values[0])


@dataclass(frozen=True, eq=False)
class LinearStep(Step):
    """Least squares."""

    response: Response

    @property
    def inputs(self) -> Sequence[Step]:
        return self.response.inputs

    def fit(self, fits: Fits) -> Fit:
        response = self.response.value(fits)
        if self in fits.noise:
            rows, noise = fits.noise[self]
            response = np.broadcast_to(response, fits.weights.shape).copy()
            response[:, rows] += noise
        offset = self.sample.features.offset
        explained = response if offset is None else response - offset
        return Fit(response, *self.sample.solver.solve(fits.weights, explained))

    @property
    def offset(self) -> Array | float:
        offset = self.sample.features.offset
        return 0.0 if offset is None else offset

    def prediction(self, arms: Array) -> Response:
        """Its prediction for every row, under the treatments ``arms``."""
        return Response(self.offset) + Response.of(Linear(self, self.sample.features.matrix(arms)))

    def residual(self) -> Response:
        """Zero outside the rows in use."""
        less_fitted = Linear(self, -self.sample.features.matrix(self.sample.arms))
        resid = self.response + Response(-self.offset) + Response.of(less_fitted)
        return resid.only(self.sample.used)

    def carried_residual(self, earlier: Sequence[Sample]) -> Response:
        """The residual, which holds the effects of any ``earlier`` terms that this step omits.

        A patient who has a prediction but no response would dilute those effects with a zero, and
        so takes the regression of the residuals on this step's main terms and the earlier ones.
        """
        sample, features = self.sample, self.sample.features
        lost = features.covered & ~sample.used
        if not lost.any():
            return self.residual()
        history = np.hstack([features.main, *(each.as_treated() for each in earlier)])
        terms = replace(features, main=history, contrast=history[:, :0], offset=None)
        expected = LinearStep(sample.on(terms, sample.used), self.residual())
        return self.residual() + expected.prediction(sample.arms).only(lost)


@dataclass(frozen=True, eq=False)
class LogisticStep(Step):
    """Logistic regression. Its fitted values and predictions are probabilities."""

    events: Array

    def fit(self, fits: Fits) -> Fit:
        return Fit(
            1.0 * self.events[None], *fit_logistic(self.sample.solver, fits.weights, self.events)
        )

    def fitted(self, fits: Fits) -> Array:
        return np.asarray(special.expit(super().fitted(fits)) * self.sample.used)

    def predict(self, fits: Fits, features: Features) -> Array:
        return np.asarray(special.expit(super().predict(fits, features)))


class QFunction(Protocol):
    """One stage's Q-function, and the regressions whose terms it needs of a patient."""

    @property
    def steps(self) -> Sequence[Step]: ...

    def q_values(self, fits: Fits, terms: Terms) -> Array:
        """(J, B, k): the Q-value of each treatment, under each fit, for k patients."""


@dataclass(frozen=True)
class LinearQFunction:
    """A Q-function that is one regression."""

    step: Step

    @property
    def steps(self) -> Sequence[Step]:
        return (self.step,)

    def q_values(self, fits: Fits, terms: Terms) -> Array:
        return self.step.predict(fits, terms[self.step])


def training_terms(q_function: QFunction) -> Terms:
    return {step: step.sample.features for step in q_function.steps}


def open_to(terms: Terms) -> Array:
    """(k, J): the treatments for which each patient has a Q-value."""
    return np.asarray(np.logical_and.reduce([each.options.T for each in terms.values()]).T)
