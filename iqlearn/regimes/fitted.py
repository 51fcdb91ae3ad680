"""One fitted stage: from a frame of patients to arrays of Q-values and their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, Seed, naming
from iqlearn.core.bootstrap import Units, resampling_units
from iqlearn.core.features import Features
from iqlearn.core.steps import (
    Fits,
    QFunction,
    Step,
    Terms,
    is_batched,
    open_to,
    training_terms,
)
from iqlearn.formula.encoder import Encoder
from iqlearn.formula.labels import match_levels
from iqlearn.regimes.estimands import QTarget
from iqlearn.regimes.intervals import XI, Intervals, Options, confidence_intervals
from iqlearn.regimes.iq.outcome_distribution import ChanceQFunction
from iqlearn.regimes.iq.q_function import among_eligible
from iqlearn.regimes.omission import Omission
from iqlearn.regimes.regression_results import RegressionResults
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.stage_design import Regression
from iqlearn.trial.trial import Trial

_TIE = 1e-10
# Where two chances are both 0 or 1, this much of the mean decides.
_TIE_BREAK = 1e-5


@dataclass(frozen=True)
class Stage:
    """A Q-function, with the fitted regression behind each of its steps.

    A stage at which nobody was eligible has neither. With a threshold or quantile target,
    ``chance`` is reported in place of the ``mean``, which still breaks its ties.
    ``omissions`` are this stage's terms that a later model should not have left out.
    """

    trial: Trial
    number: int
    reward: Outcome | None
    mean: QFunction | None = None
    regressions: Sequence[RegressionResults] = ()
    chance: ChanceQFunction | None = None
    shared_fits: Fits | None = None
    carries_residuals: bool = False
    omissions: Sequence[Omission] = ()
    needs_first_treatment: bool = False

    @property
    def q_function(self) -> QFunction | None:
        return self.chance or self.mean

    @property
    def direction(self) -> int:
        """+1 if larger Q-values are better."""
        return 1 if self.chance else self.trial.direction

    @property
    def tie(self) -> float:
        """Q-values closer than this differ only by rounding."""
        return _TIE if self.chance else _TIE * self._outcome_range

    @cached_property
    def _outcome_range(self) -> float:
        return float(np.ptp(self.trial.outcome.values[self.trial.outcome.present]))

    @property
    def designs(self) -> list[Regression]:
        return [each._design for each in self.regressions]

    @property
    def labels(self) -> "pd.Index[Any]":
        treatment = self.trial.treatment(self.number)
        return pd.Index(treatment.labels, name=treatment.name)

    @property
    def is_quick(self) -> bool:
        """Whether a thousand resamples are cheap enough to draw without being asked."""
        return is_batched(self.fitted().steps) and not isinstance(self.density, Step)

    @property
    def density(self) -> Any:
        """IQ-learning's density at stage 1: its name, or the step that fits a family."""
        return getattr(among_eligible(self.mean), "density", None)

    @cached_property
    def fits(self) -> Fits:
        first, *others = (each._fits for each in self.regressions)
        return self.shared_fits or first.branch(*others)

    def options(
        self, alpha: float, method: str | None = None, reps: int = 1000, rng: Seed = 0, xi: Any = XI
    ) -> Options:
        is_plain = self.chance is None and not any(step.inputs for step in self.fitted().steps)
        return Options(alpha, method or ("wald" if is_plain else "m_out_of_n"), reps, rng, xi)

    def best(self, new: pd.DataFrame | None) -> Array:
        """The arm recommended for each patient, or −1."""
        if self.q_function is None:
            return np.full(len(self.trial.table if new is None else new), -1)
        target, options = self.target(new, np.eye(len(self.labels)))
        arms = np.full(len(options), -1)
        arms[options.any(axis=1)] = self._choose(self.fits, target.terms)[0]
        return arms

    def best_under(self, fits: Fits, rows: Array) -> Array:
        """(B, rows): the same for some training rows, under other fits."""
        return self._choose(
            fits, {s: each[rows] for s, each in training_terms(self.fitted()).items()}
        )

    def _choose(self, fits: Fits, terms: Terms) -> Array:
        assert self.mean is not None
        merit = self.trial.direction * self.mean.q_values(fits, terms)
        if self.chance:
            merit = self.chance.q_values(fits, terms) + _TIE_BREAK * merit / self._outcome_range
        np.copyto(merit, np.nan, where=~open_to(terms).T[:, None])
        is_best = merit >= np.fmax.reduce(merit) - self.tie * (_TIE_BREAK if self.chance else 1)
        return np.select(list(is_best), list(range(len(is_best))), default=-1)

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
        if not (covered := np.asarray(options.any(axis=1))).all():
            terms = {step: each[covered] for step, each in terms.items()}
        return QTarget(
            q_function,
            self.fits,
            self.trial.settings.cov_type,
            self.trial.direction,
            terms,
            contrasts,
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
        if self.chance:
            least = -1.0 * (contrasts < 0).any(axis=1)
            lower, upper = np.clip(lower, least, 1), np.clip(upper, least, 1)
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
        if self.needs_first_treatment:
            first = self.trial.treatment(1)
            with naming(f"The noise differs by {first.name!r}"):
                labels = history.table[first.name].labels
                codes = match_levels(first.name, labels, pd.CategoricalDtype([*first.labels])).codes
            terms = {
                step: replace(each, first_arms=codes, covered=each.covered & (codes >= 0))
                for step, each in terms.items()
            }
        return terms


def with_gaps(values: Array, contrasts: Array, options: Array) -> Array:
    """Spread values over all the patients, missing where a contrast needs a closed treatment."""
    if options.all():
        return values
    spread = np.full((len(options), values.shape[1]), np.nan)
    spread[options.any(axis=1)] = values
    spread[~options @ (contrasts != 0).T] = np.nan
    return spread
