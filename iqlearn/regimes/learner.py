"""The arguments that IQ-learning and Q-learning share."""

import copy
from collections.abc import Set
from dataclasses import dataclass, field, fields
from typing import Generic, TypeVar

import pandas as pd

from iqlearn.common import check_choice
from iqlearn.core.sandwich import COV_TYPES
from iqlearn.formula.table import Table
from iqlearn.trial.trial import Settings, Trial, read_trial

Formulas = TypeVar("Formulas")


@dataclass(frozen=True, eq=False)
class Learner(Settings, Generic[Formulas]):
    formula: Formulas
    data: pd.DataFrame = field(repr=False)

    @property
    def _names(self) -> tuple[str, ...]:
        if isinstance(self.treatments, Set):
            raise TypeError("treatments must be in the order of the stages, which a set has not.")
        return (self.treatments,) if isinstance(self.treatments, str) else tuple(self.treatments)

    def _read(self, last_formula: str, cov_type: str | None, *, keep_unused: bool = False) -> Trial:
        given = {each.name: getattr(self, each.name) for each in fields(Settings)}
        # Copies, so that changing an argument afterwards cannot change the fit.
        given |= {name: copy.deepcopy(given[name]) for name in ("eligible", "feasible")}
        given |= {"functions": dict(self.functions or {}), "treatments": self._names}
        given["cov_type"] = cov_type or self.cov_type
        settings = Settings(**given)
        check_choice("cov_type", settings.cov_type, COV_TYPES)
        if settings.cov_type == "nonrobust" and (self.weights or self.cluster):
            raise ValueError("cov_type='nonrobust' ignores weights and clusters. Leave it out.")
        return read_trial(Table(self.data, keep_unused=keep_unused), last_formula, settings)
