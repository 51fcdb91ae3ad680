"""The arguments that IQ-learning and Q-learning share."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, TypeVar

import pandas as pd

from iqlearn.design.table import Table
from iqlearn.design.trial import Trial, read_trial

Formulas = TypeVar("Formulas")


@dataclass(frozen=True, eq=False)
class Learner(Generic[Formulas]):
    formula: Formulas
    data: pd.DataFrame = field(repr=False)
    _: KW_ONLY
    treatments: Sequence[str]
    maximize: bool = True
    missing: str = "drop"
    functions: Mapping[str, Any] | None = None
    cov_type: str = "HC2"

    def _read(self, *, keep_unused: bool = False) -> Trial:
        return read_trial(
            Table(self.data, keep_unused=keep_unused),
            [self.treatments] if isinstance(self.treatments, str) else list(self.treatments),
            maximize=self.maximize,
            missing=self.missing,
            functions=self.functions,
        )
