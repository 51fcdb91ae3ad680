"""Outcomes and stage rewards."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from iqlearn.common import Array
from iqlearn.core.support import Support
from iqlearn.formula.terms import Variable


@dataclass(frozen=True)
class Outcome:
    """``values`` are zero where ``present`` is false."""

    variable: Variable
    values: Array
    present: Array

    @property
    def observed(self) -> Array:
        return np.asarray(self.values[self.present])

    @cached_property
    def support(self) -> Support:
        return Support.of(self.observed)

    def cut(self, y: float, *, is_below: bool) -> float:
        """Where a continuous model must cut, to leave outcomes equal to y below or else above.

        For a score with many ties that is midway between the values on either side.
        """
        values = np.unique(self.observed)
        above = values.searchsorted(y, side="right" if is_below else "left")
        if 2 * len(values) > self.present.sum() or above in (0, len(values)):
            return y
        return float(values[above - 1] + values[above]) / 2


def sole_support(rewards: Sequence[Outcome | None]) -> Support | None:
    """That of the outcome, if no other of these rewards is added to it."""
    *earlier, outcome = rewards
    return outcome.support if outcome and not any(earlier) else None


def binary_bounds(rewards: Sequence[Outcome | None]) -> Support | None:
    support = sole_support(rewards)
    return support if support and support.is_binary else None


def reward_values(reward: Outcome | None) -> Array | float:
    return reward.values if reward else 0.0


@dataclass(frozen=True)
class TotalOutcome:
    """The sum of the stages' rewards; NaN where one is missing."""

    label: str
    values: Array

    @classmethod
    def of(cls, rewards: Sequence[Outcome | None]) -> "TotalOutcome":
        given = [each for each in rewards if each]
        values = np.sum([np.where(each.present, each.values, np.nan) for each in given], axis=0)
        return cls(" + ".join(each.variable.label for each in given), values)

    @cached_property
    def support(self) -> Support:
        return Support.of(self.values[~np.isnan(self.values)])

    def differs_from(self, other: "TotalOutcome") -> bool:
        """For any patient who has both, by more than rounding."""
        return bool((np.abs(self.values - other.values) > 1e-9 * np.nanstd(self.values)).any())
