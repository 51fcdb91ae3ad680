"""What a fitted regime offers, whichever method learned it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from iqlearn.common import Array, check_choice
from iqlearn.design.arrays import Features
from iqlearn.design.formula import columns_of
from iqlearn.design.table import Table
from iqlearn.design.trial import Trial
from iqlearn.estimators.steps import QFunction
from iqlearn.models.covariates import axis_for, describe, reference_patient
from iqlearn.models.regression import RegressionResults
from iqlearn.reporting import diagnostics, effects
from iqlearn.reporting.summary import Section, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Regime = TypeVar("Regime", bound="RegimeResults")
# Q-values closer than this share of the outcome's range differ only by rounding: they tie.
_TIE = 1e-10


@dataclass(frozen=True)
class Stage:
    """One stage's Q-function, with the fitted regression behind each of its steps."""

    q_function: QFunction
    regressions: Sequence[RegressionResults]

    def features(self, new: Table | None) -> list[Features]:
        return [each._design.features(new) for each in self.regressions]

    def q_values(self, features: Sequence[Features]) -> Array:
        """(k, J), missing for patients who lack a term."""
        values = self.q_function.q_values([each._fit for each in self.regressions], features)
        covered = np.logical_and.reduce([each.covered for each in features])
        return np.where(covered, values[:, 0], np.nan).T


@dataclass(frozen=True, repr=False, eq=False)
class RegimeResults(ABC):
    """A treatment regime learned from a trial.

    Wherever a method takes ``new``, ``None`` means the training rows. Output keeps the index and
    order of ``new`` and the user's treatment labels. Stages are counted from 1.
    """

    _stages: tuple[Stage, ...]

    def predict(self, new: pd.DataFrame | None = None, *, stage: int = 1) -> pd.DataFrame:
        """Q-values: the expected outcome of each treatment, if later ones are chosen best.

        Returns
        -------
        DataFrame
            One column for each treatment label. A row that lacks a covariate is missing.
        """
        treatment = self._trial.treatment(stage)
        table, index = self._patients(new)
        fitted = self._stages[stage - 1]
        columns = pd.Index(treatment.labels, name=treatment.name)
        return pd.DataFrame(fitted.q_values(fitted.features(table)), index, columns)

    def recommend(self, new: pd.DataFrame | None = None, *, stage: int = 1) -> "pd.Series[Any]":
        """The treatment with the best Q-value. A tie goes to the first level."""
        values = self.predict(new, stage=stage)
        labels = pd.Series(values.columns, name=values.columns.name)
        return labels.reindex(self._best(values.to_numpy())).set_axis(values.index)

    @abstractmethod
    def update(self: Regime, **changes: Any) -> Regime:
        """Refit with some arguments changed. In a formula, a dot stands for the old terms."""

    def summary(self, alpha: float = 0.05) -> Summary:
        """The treatments, the share of patients recommended each, and every regression."""
        outcome = self._regressions[0]._design.outcome.label
        better = "larger" if self._trial.direction > 0 else "smaller"
        above = [f"Outcome: {outcome} ({better} is better)", *self._settings()]
        sections = [Section("Treatments", self._treatment_table(), above)]
        sections += [each._section(alpha) for each in self._regressions]
        note = "Estimates and intervals refer to the working models, and cannot repair a wrong one."
        return Summary(self._title(), sections, [note])

    def plot_diagnostics(self) -> "Figure":
        """The four residual panels of every regression, one row each."""
        return diagnostics.plot_residuals([each._residuals() for each in self._regressions])

    def plot_rule(
        self,
        x: str,
        *,
        stage: int = 1,
        at: Mapping[str, Any] | None = None,
        ax: "Axes | None" = None,
    ) -> "Figure":
        """The treatment effect against the column ``x``; the rule changes where it crosses zero.

        Points are the patients, marked by recommendation. The curve is for a reference patient,
        with the median or commonest value of each other covariate unless ``at`` gives one.
        """
        trial, treatment = self._trial, self._trial.treatment(stage)
        if x in [each.name for each in trial.treatments[stage - 1 :]]:
            raise ValueError(f"{x!r} is not known when the stage-{stage} treatment is chosen.")
        values = self.predict(stage=stage).to_numpy()
        rows = ~np.isnan(values[:, 0]) & trial.table.complete([x])
        values = values[rows]
        designs = [each._design for each in self._stages[stage - 1].regressions]
        axis = axis_for(trial, x, rows, is_factor=any(d.encoder.is_factor(x) for d in designs))
        names = columns_of(term for design in designs for term in design.formula.terms)
        others = [name for name in names if name not in (x, treatment.name)]
        patient = reference_patient(trial, others, rows, at or {})

        if axis.levels is None:
            grid = np.linspace(axis.values.min(), axis.values.max(), 101)
        else:
            grid = np.arange(len(axis.levels))
        profile = pd.DataFrame({x: grid if axis.levels is None else axis.levels, **patient})
        along = self.predict(profile, stage=stage).to_numpy()
        first, *rest = treatment.labels
        curves = [
            effects.Curve(
                "Reference patient" + f": {label}" * (len(rest) > 1),
                grid,
                along[:, arm] - along[:, 0],
            )
            for arm, label in enumerate(rest, start=1)
        ]
        best = self._best(values)
        groups = {f"Recommended {each}": best == arm for arm, each in enumerate(treatment.labels)}
        effect = f"Q({rest[0] if len(rest) == 1 else treatment.name}) − Q({first})"
        caption = f"Stage {stage}." + f" Reference patient: {describe(patient)}" * bool(patient)
        differences = values[:, 1:] - values[:, :1]
        return effects.plot_rule(axis, differences, groups, curves, (effect, caption), ax)

    def __repr__(self) -> str:
        return "\n  ".join([self._title(), *map(repr, self._regressions)])

    @abstractmethod
    def _title(self) -> str: ...

    def _settings(self) -> list[str]:
        return []

    @property
    def _trial(self) -> Trial:
        return self._regressions[0]._design.trial

    @property
    def _regressions(self) -> list[RegressionResults]:
        """In the order of fitting: the last stage first."""
        return [each for stage in reversed(self._stages) for each in stage.regressions]

    def _stage(self, stage: int) -> Stage:
        check_choice("stage", stage, range(1, len(self._stages) + 1))
        return self._stages[stage - 1]

    def _options(self) -> dict[str, Any]:
        """The arguments that both learners take, as this fit had them."""
        trial = self._trial
        return {
            "data": trial.table.frame,
            "treatments": tuple(each.name for each in trial.treatments),
            "maximize": trial.direction > 0,
            "missing": trial.missing,
            "functions": trial.functions,
            "cov_type": self._regressions[0].cov_type,
        }

    def _patients(self, new: pd.DataFrame | None) -> "tuple[Table | None, pd.Index[Any]]":
        if new is None:
            return None, self._trial.table.frame.index
        return self._trial.new_table(new), new.index

    def _best(self, values: Array) -> Array:
        """The position of the best of (k, J) Q-values; −1 where they are missing."""
        last = self._regressions[0]
        tolerance = _TIE * np.ptp(last._fit.response[0, last._design.sample.used])
        merit = self._trial.direction * values.T
        is_best = merit >= np.fmax.reduce(merit) - tolerance
        return np.select(list(is_best), list(range(len(is_best))), default=-1)

    def _treatment_table(self) -> pd.DataFrame:
        rows: dict[tuple[str, Hashable], dict[str, Any]] = {}
        for stage, treatment in enumerate(self._trial.treatments, start=1):
            best = self._best(self.predict(stage=stage).to_numpy())
            is_signed = len(treatment.labels) == 2
            codes = ["-1", "+1"] if is_signed else ["reference", *treatment.code_names]
            for arm, label in enumerate(treatment.labels):
                rows[treatment.name, label] = {
                    "code": codes[arm],
                    "received": int(np.sum(treatment.arms == arm)),
                    "share recommended": np.mean(best[best >= 0] == arm),
                }
        index = pd.MultiIndex.from_tuples(list(rows), names=["treatment", "level"])
        return pd.DataFrame(list(rows.values()), index=index)
