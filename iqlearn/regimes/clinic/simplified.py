"""The regime that follows each stage's tree, as a record that can be cross-fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from iqlearn.common import Array, fields_of
from iqlearn.core.steps import Fits
from iqlearn.regimes.clinic.growing import Grower
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.stage import Stage


@dataclass(frozen=True, eq=False)
class TreeStage(Stage):
    """A stage that follows a tree, and grows it again from each fold's fits."""

    grower: Grower = field(kw_only=True)

    def recommend(self, new: pd.DataFrame) -> "pd.Series[Any]":
        return self.grower.tree.recommend(new)

    def recommended_under(self, fits: Fits, rows: Array) -> Array:
        return self._own_grower.arms_under(fits)[:, rows]

    @cached_property
    def _own_grower(self) -> Grower:
        return replace(self.grower, stages=[self])


def simplified(fit: FittedRegime, growers: Sequence[Grower]) -> FittedRegime:
    stages = tuple(
        TreeStage(**fields_of(stage, Stage), grower=grower)
        for stage, grower in zip(fit.stages, growers, strict=True)
    )
    members = [simplified(each, growers) for each in fit.members]
    return replace(fit, method="simple", stages=stages, members=members)
