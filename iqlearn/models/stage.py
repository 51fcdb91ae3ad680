"""One fitted stage: from a frame of patients to arrays of Q-values and their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.design.arrays import Features
from iqlearn.design.encoder import Encoder
from iqlearn.design.outcome import Outcome
from iqlearn.design.regression import Regression
from iqlearn.design.trial import Trial
from iqlearn.estimators.steps import Fits, QFunction, Terms, open_to, training_terms
from iqlearn.inference.intervals import Intervals, Options, confidence_intervals
from iqlearn.inference.resampling import Units, resampling_units
from iqlearn.inference.targets import QTarget
from iqlearn.models.regression import RegressionResults


@dataclass(frozen=True)
class Stage:
    """A Q-function, with the fitted regression behind each of its steps.

    A stage at which nobody was eligible has neither.
    """

    trial: Trial
    number: int
    reward: Outcome | None
    q_function: QFunction | None = None
    regressions: Sequence[RegressionResults] = ()

    @property
    def designs(self) -> list[Regression]:
        return [each._design for each in self.regressions]

    @property
    def labels(self) -> "pd.Index[Any]":
        treatment = self.trial.treatment(self.number)
        return pd.Index(treatment.labels, name=treatment.name)

    @property
    def default_method(self) -> str:
        return "m_out_of_n" if any(step.inputs for step in self.fitted().steps) else "wald"

    @cached_property
    def fits(self) -> Fits:
        first, *others = (each._fits for each in self.regressions)
        return first.branch(*others)

    @cached_property
    def units(self) -> Units:
        return resampling_units([each._design for last in self.regressions for each in last._chain])

    @property
    def shared_features(self) -> Features | None:
        """The training terms of the stage's main regression, for rows that have every term."""
        if not self.regressions:
            return None
        covered = np.logical_and.reduce([each.sample.features.covered for each in self.designs])
        return replace(self.designs[0].sample.features, covered=covered)

    def fitted(self) -> QFunction:
        if self.q_function is None:
            raise ValueError(f"Nobody was eligible at stage {self.number}, so it has no model.")
        return self.q_function

    def against(self, arm: int) -> Array:
        """The contrasts of each other treatment with one."""
        arms = np.eye(len(self.labels))
        return np.asarray(np.delete(arms, arm, axis=0) - arms[arm])

    def target(self, new: pd.DataFrame | None, contrasts: Array) -> tuple[QTarget, Array]:
        """The target for patients who have a choice, and the (k, J) treatments open to all."""
        q_function = self.fitted()
        terms = training_terms(q_function) if new is None else self._terms(new)
        options = open_to(terms)
        if not (covered := options.any(axis=1)).all():
            terms = {step: each[covered] for step, each in terms.items()}
        return QTarget(
            q_function, self.fits, self.trial.settings.cov_type, terms, contrasts
        ), options

    def q_values(self, new: pd.DataFrame | None) -> Array:
        """(k, J), missing where a patient lacks a term or cannot have the treatment."""
        if self.q_function is None:
            return np.empty((len(self.trial.table if new is None else new), 0))
        target, options = self.target(new, np.eye(len(self.labels)))
        return with_gaps(target.estimate(), target.contrasts, options)

    def intervals(self, new: pd.DataFrame | None, contrasts: Array, settings: Options) -> Intervals:
        target, options = self.target(new, contrasts)
        found = confidence_intervals(target, lambda: self.units, settings)
        estimate, lower, upper = (with_gaps(each, contrasts, options) for each in found.arrays)
        return Intervals(estimate, lower, upper, found.details)

    def _terms(self, new: pd.DataFrame) -> Terms:
        history = self.trial.history_of(new, self.number)
        built: dict[Encoder, Features] = {}
        for design in self.designs:
            if design.encoder not in built:
                built[design.encoder] = design.features(history)
        terms = {each._step: built[each._design.encoder] for each in self.regressions}
        if self.number > 1 and self.designs[0].sample.solver.aliased:
            # A history that the trial never randomised has no Q-value.
            ((step, features),) = terms.items()
            arms = range(len(self.labels))
            known = [step.sample.solver.can_predict(features.matrix(arm)) for arm in arms]
            terms[step] = replace(features, feasible=features.options & np.column_stack(known))
        return terms


def with_gaps(values: Array, contrasts: Array, options: Array) -> Array:
    """Spread values over all the patients, missing where a contrast needs a closed treatment."""
    if options.all():
        return values
    spread = np.full((len(options), values.shape[1]), np.nan)
    spread[options.any(axis=1)] = values
    spread[~options @ (contrasts != 0).T] = np.nan
    return spread
