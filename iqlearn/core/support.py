"""The values that an outcome takes."""

from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array


@dataclass(frozen=True)
class Support:
    """An outcome is coarse, as events, counts and scores are, if most of its values are tied.

    ``spacing`` is then the least gap between two of them, and otherwise zero.
    """

    low: float
    high: float
    spacing: float = 0.0

    @classmethod
    def of(cls, observed: Array) -> "Support":
        values = np.unique(observed)
        is_coarse = 1 < len(values) <= max(len(observed) / 2, 2)
        return cls(values[0], values[-1], np.diff(values).min() if is_coarse else 0.0)

    @property
    def is_binary(self) -> bool:
        return self.spacing == self.high - self.low

    def clip(self, values: Array | float) -> Array:
        return np.asarray(np.clip(values, self.low, self.high))

    def confine(self, estimate: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
        """An estimate that is moved into range takes its margins along, and so keeps a width."""
        inside = self.clip(estimate)
        shift = inside - estimate
        return inside, self.clip(lower + shift), self.clip(upper + shift)

    def __sub__(self, other: "Support") -> "Support":
        """That of a difference."""
        return Support(self.low - other.high, self.high - other.low)


PROBABILITY = Support(0.0, 1.0, 1.0)
UNBOUNDED = Support(-np.inf, np.inf)
