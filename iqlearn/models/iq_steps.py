"""IQ-learning, one checkable regression at a time."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.design.regression import Regression, design_regression
from iqlearn.estimators.iq_learning import VarianceFit, VarianceStep, contrast, main_effect
from iqlearn.estimators.steps import Fits, LinearStep, LogisticStep, Response
from iqlearn.inference.intervals import Options
from iqlearn.models.last_stage import LastStageResults
from iqlearn.models.regression import RegressionResults, ResampledResults, Results
from iqlearn.reporting import diagnostics
from iqlearn.reporting.summary import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MainEffectResults(RegressionResults):
    """The regression of the fitted stage-2 main effect on the stage-1 terms."""


class IneligibleResults(RegressionResults):
    """The regression of the outcome on the stage-1 terms, among those not randomised again."""


class EligibilityResults(RegressionResults):
    """The logistic regression for being randomised again. ``params`` are log odds."""

    def _table(self, options: Options) -> tuple[pd.DataFrame, str]:
        table, note = super()._table(options)
        if (self.fittedvalues - 0.5).abs().max() > 0.5 - 1e-6:
            note += " Some chances are 0 or 1: predictions hold, but those log odds are infinite."
        return table, f"Log odds. {note}"


class VarianceResults(ResampledResults):
    """The model for the log variance of the contrast, given the stage-1 terms.

    ``params`` are on the scale of log σ². They are missing when the contrast is an exact function
    of the stage-1 terms, as there is then no variance to model.
    """

    _step: VarianceStep

    @property
    def standardized_resid(self) -> "pd.Series[float]":
        """The residuals of the contrast mean, divided by their fitted standard deviations."""
        return self._by_row(self._fit.standardized[0])

    @property
    def _fit(self) -> VarianceFit:
        return self._step.result(self._fits)

    def _by_term(self, values: Array) -> "pd.Series[float]":
        return super()._by_term(values + np.nan if self._fit.exact[0] else values)

    def _residuals(self) -> diagnostics.Residuals:
        return replace(super()._residuals(), is_log_square=True)

    def _table(self, options: Options) -> tuple[pd.DataFrame, str]:
        if self._fit.exact[0]:
            note = "The stage-1 terms determine the response exactly, so its variance is zero."
            return self.params.to_frame("coef"), note
        table, note = super()._table(options)
        constant = f": the constant SD is {np.exp(self.params.iloc[0] / 2):.4g}"
        return table, f"Log scale{constant * (len(table) == 1)}. {note}"


@dataclass(frozen=True, repr=False, eq=False)
class ContrastMeanResults(RegressionResults):
    """The regression of the fitted stage-2 contrast on the stage-1 terms."""

    _group: Mapping[str, Array] | None = None

    def fit_variance(self, formula: str = "~ 1") -> VarianceResults:
        """Model the variance of the residuals, by regressing their log square on ``formula``."""
        title = self._design.title.replace("-mean", "-variance", 1)
        needs = {"no residual": self._design.sample.used}
        design = _design_stage1(title, self._design, formula, self._group, needs, is_main=False)
        if () not in design.formula.terms:
            raise ValueError(f"{title}: {formula!r} needs an intercept, which sets the scale.")
        return self._then(VarianceResults, design, VarianceStep(design.sample, self._step))


class PerTreatment(Mapping[Hashable, Results], Generic[Results]):
    """With more than two second treatments, one regression for each, keyed by its label.

    A treatment's contrast is its Q-value less the mean over the patient's feasible treatments.
    """

    def __init__(self, results: Mapping[Hashable, Results]) -> None:
        self._results = dict(results)

    def __getitem__(self, label: Hashable) -> Results:
        return self._results[label]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values()))

    @property
    def params(self) -> pd.DataFrame:
        """One column of coefficients for each treatment."""
        return pd.DataFrame({label: each.params for label, each in self.items()})

    def fit_variance(
        self: "PerTreatment[ContrastMeanResults]", formula: str = "~ 1"
    ) -> "PerTreatment[VarianceResults]":
        """Model the variance of each contrast."""
        return PerTreatment({label: each.fit_variance(formula) for label, each in self.items()})

    def summary(self, alpha: float = 0.05) -> Summary:
        """The coefficient table of each."""
        options = Options(alpha, "m_out_of_n")
        return Summary("Contrast models", [each._section(options) for each in self.values()])

    def plot_diagnostics(self) -> "Figure":
        """The four residual panels of each, one row each."""
        return diagnostics.plot_residuals([each._residuals() for each in self.values()])


class Stage2Results(LastStageResults):
    """The stage-2 regression, from which the stage-1 regressions are fitted."""

    _step: LinearStep

    def fit_main(self, formula: str) -> MainEffectResults:
        """Regress the fitted main effect on ``formula``, which must hold the first treatment.

        A stage-1 reward on the left of the formula is added to it.
        """
        group = self._eligible if self._design.history.skipped.any() else None
        design = _design_stage1("Main-effect model", self._design, formula, group, self._predicted)
        response = main_effect(self._step) + Response(
            design.reward.values if design.reward else 0.0
        )
        if self._design.trial.settings.pseudo_outcome == "regret":
            response += self._step.residual()
        return self._then(MainEffectResults, design, LinearStep(design.sample, response))

    def fit_contrast_mean(self, formula: str) -> Any:
        """Regress the fitted contrast on ``formula``.

        With more than two second treatments, the result maps each label to its regression.
        """
        labels, choices = self._design.treatment.labels, self._choices
        if not choices.any():
            raise ValueError("No patient has a choice of second treatments. Use QLearning.")
        results = {}
        for arm in np.flatnonzero(choices.any(axis=0))[len(labels) == 2 :]:
            title = "Contrast-mean model" + f" for {labels[arm]}" * (len(labels) > 2)
            group = None
            if self._design.history.is_restricted:
                first = self._design.trial.treatment(1).arms
                group = {**self._eligible, "no such choice in their arm": choices[first, arm]}
            design = _design_stage1(
                title, self._design, formula, group, self._predicted, is_main=False
            )
            step = LinearStep(design.sample, contrast(self._step, arm))
            results[labels[arm]] = ContrastMeanResults(
                design, step, self._fits.branch(), (self,), group
            )
        return PerTreatment(results) if len(labels) > 2 else results[labels[1]]

    def fit_ineligible(self, formula: str) -> IneligibleResults:
        """Regress the outcome of the patients who were not randomised again on ``formula``."""
        trial, group = (
            self._design.trial,
            {"eligible or unknown": self._design.history.skipped},
        )
        needs = {f"{trial.outcome.variable.label} missing": trial.outcome.present}
        design = _design_stage1("Model for the ineligible", self._design, formula, group, needs)
        outcome = trial.outcome.values + (design.reward.values if design.reward else 0.0)
        return IneligibleResults(
            design, LinearStep(design.sample, Response(outcome)), Fits(self._fits.weights)
        )

    def fit_eligibility(self, formula: str) -> EligibilityResults:
        """Model the chance of being randomised again, by logistic regression on ``formula``.

        First treatments after which nobody or everybody was eligible need no model.
        """
        history, first = self._design.history, self._design.trial.treatment(1).arms
        group = {
            "eligibility unknown": history.eligible | history.skipped,
            "certain in their arm": ~np.isin(first, list(self._certain)),
        }
        design = _design_stage1(
            "Eligibility model", self._design, formula, group, {}, is_main=False
        )
        step = LogisticStep(design.sample, history.eligible)
        return EligibilityResults(design, step, Fits(self._fits.weights))

    @property
    def _eligible(self) -> dict[str, Array]:
        return self._design.history.needs

    @property
    def _predicted(self) -> dict[str, Array]:
        return {"no stage-2 prediction": self._design.sample.features.covered}

    @cached_property
    def _choices(self) -> Array:
        """(first arms, second arms): the options after each first treatment, if several."""
        first, options = self._design.trial.treatment(1), self._design.sample.features.options
        offered = np.array(
            [(options.T & (first.arms == arm)).any(axis=1) for arm in range(len(first.labels))]
        )
        return np.asarray(offered & (offered.sum(axis=1, keepdims=True) > 1))

    @property
    def _certain(self) -> dict[int, float]:
        """The chance of eligibility after each first treatment for which it is 0 or 1."""
        first, history = self._design.trial.treatment(1), self._design.history
        certain = {}
        for arm in range(len(first.labels)):
            members = (first.arms == arm) & (self._design.trial.base_weights > 0)
            if not (history.eligible[members].any() and history.skipped[members].any()):
                certain[arm] = float(history.eligible[members].any())
        return certain


def _design_stage1(
    title: str,
    source: Regression,
    formula: str,
    group: Mapping[str, Array] | None,
    needs: Mapping[str, Array],
    *,
    is_main: bool = True,
) -> Regression:
    """For a group, the terms are learned from every patient, as the fit must predict for all."""
    roles = {"needs_treatment": is_main, "takes_reward": is_main}
    design = design_regression(
        title, source.trial, 1, formula, None if group else needs, later_rewards=(), **roles
    )
    return design.within(title, group, needs) if group else design
