"""IQ-learning, one checkable regression at a time."""

from functools import cached_property
from typing import Any

import numpy as np

from iqlearn.common import OVERWHELMING, Array, warn
from iqlearn.core.sklearn_steps import FlexibleStep
from iqlearn.core.steps import Fits, LinearStep, LogisticStep, Response, Step
from iqlearn.regimes.iq.q_function import contrast, main_effect
from iqlearn.regimes.iq.stepwise import (
    ContrastMeanResults,
    EligibilityResults,
    IneligibleResults,
    MainEffectResults,
    Model,
    PerTreatment,
    design_stage1,
    prepare_regressor,
    split_model,
)
from iqlearn.regimes.last_stage import LastStageResults
from iqlearn.regimes.omission import find_omission
from iqlearn.trial.eligibility import patterns
from iqlearn.trial.stage_design import Regression


class Stage2Results(LastStageResults):
    """The stage-2 regression, from which the stage-1 regressions are fitted."""

    _step: LinearStep

    def fit_main(self, model: Model) -> MainEffectResults:
        """Regress the fitted main effect on a formula, which must hold the first treatment.

        A stage-1 reward on the left of the formula is added to it. For a flexible fit, pass a pair
        of the formula and a scikit-learn regressor.
        """
        main = self._fit_main(model)
        if main._omission:
            warn(main._omission.note)
        return main

    def _fit_main(self, model: Model) -> MainEffectResults:
        formula, regressor = split_model(model, None)
        self._check_losses()
        group = self._eligible if self._design.history.skipped.any() else None
        design = design_stage1("Main-effect model", self._design, formula, group, self._predicted)
        response = main_effect(self._step) + Response(
            design.reward.values if design.reward else 0.0
        )
        omission = find_omission(self._design, self._step, self._fits, design)
        if omission or self._design.trial.settings.pseudo_outcome == "regret":
            response += self._step.carried_residual([design.sample])
        step = _mean_step(design, response, regressor)
        return MainEffectResults(design, step, self._fits.branch(), (self,), group, omission)

    def fit_contrast_mean(self, model: Model) -> Any:
        """Regress the fitted contrast on a formula, or a pair of one and a scikit-learn regressor.

        With more than two second treatments, the result maps each label to its regression.
        """
        formula, regressor = split_model(model, None)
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
            design = design_stage1(
                title, self._design, formula, group, self._predicted, is_main=False
            )
            step = _mean_step(design, contrast(self._step, arm), regressor)
            results[labels[arm]] = ContrastMeanResults(
                design, step, self._fits.branch(), (self,), group
            )
        return PerTreatment(results) if len(labels) > 2 else results[labels[1]]

    def fit_ineligible(self, formula: str) -> IneligibleResults:
        """Regress the outcome of the patients who were not randomised again on ``formula``."""
        self._check_eligibility_declared("a model for the ineligible")
        trial, group = (self._design.trial, {"eligible or unknown": self._design.history.skipped})
        needs = {f"{trial.outcome.variable.label} missing": trial.outcome.present}
        design = design_stage1("Model for the ineligible", self._design, formula, group, needs)
        outcome = trial.outcome.values + (design.reward.values if design.reward else 0.0)
        return IneligibleResults(
            design, LinearStep(design.sample, Response(outcome)), Fits(self._fits.weights)
        )

    def fit_eligibility(self, formula: str) -> EligibilityResults:
        """Model the chance of being randomised again, by logistic regression on ``formula``.

        First treatments after which nobody or everybody was eligible need no model.
        """
        self._check_eligibility_declared("an eligibility model")
        history, first = self._design.history, self._design.trial.treatment(1).arms
        group = {
            "eligibility unknown": history.eligible | history.skipped,
            "certain in their arm": ~np.isin(first, list(self._certain)),
        }
        design = design_stage1("Eligibility model", self._design, formula, group, {}, is_main=False)
        step = LogisticStep(design.sample, history.eligible)
        return EligibilityResults(design, step, Fits(self._fits.weights))

    def _check_eligibility_declared(self, model: str) -> None:
        if self._design.treatment.eligible is None:
            raise ValueError(
                f"Without eligible=, everyone is randomised again: {model} has no use."
            )

    def _check_losses(self) -> None:
        """Stage 1 pools the feasible sets, so unequal losses among them would tilt their mix."""
        history, first = self._design.history, self._design.trial.treatment(1).arms
        if not self._design.treatment.feasible or history.feasible is None:
            return
        from scipy.stats import fisher_exact

        pattern, covered = patterns(history.feasible), self._design.sample.features.covered
        arms = [history.can_choose & (first == arm) for arm in np.unique(first[first >= 0])]
        groups = [(rows, pattern == each) for rows in arms for each in np.unique(pattern[rows])]
        for rows, members in groups:
            table = np.bincount(2 * members[rows] + covered[rows], minlength=4).reshape(2, 2)
            if fisher_exact(table).pvalue < OVERWHELMING / len(groups):
                raise ValueError(
                    "The share of patients who lack a stage-2 covariate differs between feasible "
                    "sets, which would bias IQ-learning's stage 1. QLearning allows for it."
                )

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


def _mean_step(design: Regression, response: Response, regressor: Any) -> Step:
    if regressor is None:
        return LinearStep(design.sample, response)
    if design.formula.offsets:
        raise ValueError(f"{design.title}: a regressor takes no offset. Make it a term.")
    return FlexibleStep(design.sample, response, prepare_regressor(regressor, design))
