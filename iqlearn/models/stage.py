"""One fitted stage: from a frame of patients to arrays of Q-values and their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.design.arrays import Features
from iqlearn.design.regression import Regression
from iqlearn.estimators.steps import QFunction
from iqlearn.inference.intervals import Intervals, Options, confidence_intervals
from iqlearn.inference.resampling import Units, resampling_units
from iqlearn.inference.targets import QTarget
from iqlearn.models.regression import RegressionResults


@dataclass(frozen=True)
class Stage:
    """A Q-function, with the fitted regression behind each of its steps."""

    q_function: QFunction
    regressions: Sequence[RegressionResults]

    @property
    def designs(self) -> list[Regression]:
        return [each._design for each in self.regressions]

    @property
    def labels(self) -> "pd.Index[Any]":
        treatment = self.designs[0].treatment
        return pd.Index(treatment.labels, name=treatment.name)

    @property
    def against_first(self) -> Array:
        """The contrasts of each treatment with the first."""
        arms = np.eye(len(self.labels))
        return np.asarray(arms[1:] - arms[0])

    @property
    def default_method(self) -> str:
        return "wald" if self.q_function.steps[0].source is None else "m_out_of_n"

    @cached_property
    def units(self) -> Units:
        return resampling_units([each._design for last in self.regressions for each in last._chain])

    def target(self, new: pd.DataFrame | None, contrasts: Array) -> tuple[QTarget, Array]:
        """The target for the patients who have every term, and which those are."""
        table = None if new is None else self.designs[0].trial.new_table(new)
        features: Sequence[Features] = [design.features(table) for design in self.designs]
        covered = np.logical_and.reduce([each.covered for each in features])
        if not covered.all():
            features = [each[covered] for each in features]
        fits, cov_type = [each._fit for each in self.regressions], self.regressions[0].cov_type
        return QTarget(self.q_function, fits, cov_type, features, contrasts), covered

    def q_values(self, new: pd.DataFrame | None) -> Array:
        """(k, J), missing for patients who lack a term."""
        target, covered = self.target(new, np.eye(len(self.labels)))
        return _with_gaps(target.estimate(), covered)

    def intervals(self, new: pd.DataFrame | None, contrasts: Array, options: Options) -> Intervals:
        target, covered = self.target(new, contrasts)
        found = confidence_intervals(target, lambda: self.units, options)
        estimate, lower, upper = (_with_gaps(each, covered) for each in found.arrays)
        return Intervals(estimate, lower, upper, found.details)


def _with_gaps(values: Array, covered: Array) -> Array:
    if covered.all():
        return values
    spread = np.full((len(covered), values.shape[1]), np.nan)
    spread[covered] = values
    return spread
