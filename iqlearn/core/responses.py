"""A regression's response, as a sum of what is observed and what other steps predict."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.equations import Derivative
from iqlearn.core.families import GAUSSIAN, Family
from iqlearn.core.regression_steps import RegressionStep
from iqlearn.core.steps import Fits, Step


@dataclass(frozen=True, eq=False)
class Part(ABC):
    """What one fitted step adds to a response."""

    step: RegressionStep

    @abstractmethod
    def value(self, fits: Fits) -> Array:
        """(B, n)."""

    def derivative(self, fits: Fits) -> Derivative | None:
        """Of one fit. Without it, whatever regresses this part is resampled."""
        return None


@dataclass(frozen=True, eq=False)
class Linear(Part):
    """μ(offset + matrix·β), with β the step's ``coefficients``, or all of them."""

    matrix: Array
    coefficients: slice | None = None
    offset: Array | None = None
    family: Family = GAUSSIAN

    def value(self, fits: Fits) -> Array:
        linear = fits[self.step].coef[:, self.coefficients or slice(None)] @ self.matrix.T
        return self.family.mean(linear if self.offset is None else linear + self.offset)

    def derivative(self, fits: Fits) -> Derivative:
        to_coef = self.step.sample.solver.to_coef[self.coefficients or slice(None)]
        return Derivative(self.step, self.matrix, to_coef, self.family.slope(self.value(fits)[0]))


@dataclass(frozen=True, eq=False)
class Response:
    """``observed``, plus each of the ``parts`` times its factor: a number, or one for each row."""

    observed: Array | float = 0.0
    parts: tuple[tuple[Part, Array | float], ...] = ()

    @classmethod
    def of(cls, part: Part) -> "Response":
        return cls(parts=((part, 1.0),))

    @property
    def inputs(self) -> Sequence[Step]:
        return list(dict.fromkeys(part.step for part, _ in self.parts))

    def __add__(self, other: "Response") -> "Response":
        return Response(self.observed + other.observed, self.parts + other.parts)

    def __sub__(self, other: "Response") -> "Response":
        return self + other.times(-1.0)

    def times(self, factor: Array | float) -> "Response":
        """A boolean factor keeps the response in those rows, and makes it zero in the rest."""
        parts = tuple((part, own * factor) for part, own in self.parts)
        return Response(self.observed * factor, parts)

    def value(self, fits: Fits) -> Array:
        """(B, n), or (1, n) if all of it is observed."""
        values = []
        for part, factor in self.parts:
            is_whole = np.ndim(factor) == 0 and factor == 1
            values.append(part.value(fits) if is_whole else part.value(fits) * factor)
        if isinstance(self.observed, np.ndarray):
            values.append(self.observed[None])
        return sum(values[1:], values[0])

    def derivatives(self, fits: Fits) -> list[Derivative] | None:
        found = []
        for part, factor in self.parts:
            if (derivative := part.derivative(fits)) is None:
                return None
            found.append(derivative.times(factor))
        return found
