"""Embedded regimes by weighted and replicated regression (Nahum-Shani et al., Psychological Methods
17, 2012), and their trajectories (Lu et al., Statistics in Medicine 35, 2016).

A patient is copied for each regime that they have followed so far, with one over the chance of
their treatments as the weight. Every regime has its own mean. With repeated outcomes, regimes share
a mean for as long as they have given the same treatments.
"""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, NotEstimableError, NotFollowedError
from iqlearn.core.score_tests import Test
from iqlearn.evaluation.embedded import NONE_FOLLOWED, list_regimes
from iqlearn.evaluation.influence import ValueEstimate
from iqlearn.evaluation.primary.marginal import Cell, MarginalRegression
from iqlearn.evaluation.primary.primary_fit import PrimaryFit
from iqlearn.evaluation.user_rule import name_of
from iqlearn.trial.eligibility import Treatment

Labels = tuple[Hashable, ...]


class ReplicatedRegression:
    """``regimes`` holds the arms of each. ``followed`` lists those that have a mean."""

    def __init__(self, fit: PrimaryFit, by: Mapping[str, str]) -> None:
        self._fit, self.regimes = fit, list_regimes(fit.evaluation, by)
        self.followed = [key for key, arms in self.regimes.items() if self._is_followed(arms)]
        if not self.followed:
            raise NotEstimableError(NONE_FOLLOWED)
        self.is_linear = fit.trajectory == "linear"
        terms = self._terms(is_linear=self.is_linear)
        self.regression = self._regress(terms)
        self.names = [*terms.columns, *fit.covariate_names]

    def curvature_test(self) -> Test:
        """The score test of linear trajectories, against a free mean at each visit."""
        return self.regression.score_test(self._terms(is_linear=False).to_numpy())

    def means(self, by_visit: Array) -> dict[Any, ValueEstimate | None]:
        """Each regime's sum of its means at the visits, times these."""
        found: dict[Any, ValueEstimate | None] = dict.fromkeys(self.regimes)
        for key, is_own in zip(self.followed, np.eye(len(self.followed)), strict=True):
            found[key] = self.regression.mean(np.kron(is_own, by_visit))
        return found

    def _is_followed(self, arms: Sequence[Array]) -> bool:
        """To the end, by some of those who reached each stage on its path."""
        evaluation = self._fit.evaluation
        try:
            evaluation.check_positivity(arms)
        except NotFollowedError:
            return False
        follows = evaluation.follows(np.array(arms))
        reached = evaluation.is_at_risk & np.vstack([evaluation.patients, follows[:-1]])
        finished = follows[-1] & (self._fit.visits[-1].weights > 0)
        return bool(((reached & finished).any(axis=1) == reached.any(axis=1)).all())

    def _regress(self, terms: pd.DataFrame) -> MarginalRegression:
        fit, evaluation, cells = self._fit, self._fit.evaluation, []
        stages = fit.schedule.stages if fit.schedule else [len(fit.trial.treatments)]
        rows = iter(terms.to_numpy())
        for key in self.followed:
            follows = [evaluation.patients, *evaluation.follows(np.array(self.regimes[key]))]
            cells += [Cell(next(rows), visit, follows[s]) for visit, s in enumerate(stages)]
        return MarginalRegression(
            evaluation, fit.visits, cells, fit.covariates, evaluation.patients, fit.cov_type
        )

    def _terms(self, *, is_linear: bool) -> pd.DataFrame:
        """A row for each regime and then visit. Each block is a function of time, by treatments."""
        schedule, treatments = self._fit.schedule, self._fit.trial.treatments
        blocks: list[tuple[str, Array, int]] = [("", np.ones(1), len(treatments))]
        if schedule and is_linear:
            blocks = [
                (f"s{s}", time, s) for s, time in enumerate(schedule.time_in_stage.T, start=1)
            ]
            # Without a visit at baseline, the first slopes may hold the constant already.
            if np.ptp(schedule.time_in_stage[:, 0]) > 0:
                blocks.insert(0, ("", np.ones(len(schedule.times)), 0))
        elif schedule:
            visits = zip(schedule.times, np.eye(len(schedule.times)), schedule.stages, strict=True)
            blocks = [(f"time[{time:g}]", is_then, stage) for time, is_then, stage in visits]
        labels = [key if len(treatments) > 1 else (key,) for key in self.followed]
        columns = {}
        for prefix, over_time, stage in blocks:
            for name, code in _codes([each[:stage] for each in labels], treatments[:stage]).items():
                term = ":".join(filter(None, [prefix, name])) or "Intercept"
                columns[term] = np.kron(code, over_time)
        return pd.DataFrame(columns)


def _codes(regimes: Sequence[Labels], treatments: Sequence[Treatment]) -> dict[str, Array]:
    """The terms of A1 * A2 if the regimes are all its cells, and otherwise an indicator of each."""
    if set(regimes) != set(itertools.product(*(each.labels for each in treatments))):
        return {
            f"regime[{name_of(own)}]": np.array([each == own for each in regimes], dtype=float)
            for own in regimes
        }

    def cross(terms: dict[str, Array], stage: int) -> dict[str, Array]:
        treatment = treatments[stage]
        codes = treatment.coding[[treatment.labels.index(each[stage]) for each in regimes]]
        return terms | {
            ":".join(filter(None, [name, code_name])): values * code
            for code_name, code in zip(treatment.code_names, codes.T, strict=True)
            for name, values in terms.items()
        }

    return functools.reduce(cross, range(len(treatments)), {"": np.ones(len(regimes))})
