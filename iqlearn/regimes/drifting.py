"""Learning from a response-adaptive trial, whose outcomes may drift as it goes on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from iqlearn.common import OVERWHELMING, warn_later
from iqlearn.core.groups import crossed
from iqlearn.core.score_tests import omitted_terms
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.learner import Learner, changed, with_terms, without_data
from iqlearn.regimes.omission import learn_unconfounded
from iqlearn.trial.enrolment import Enrolment


def learn_with_drift(learner: Learner[Any], learn: Callable[[Any], FittedRegime]) -> FittedRegime:
    """Every model of a mean gets the trend's terms. A first fit supplies the designs."""
    if learner.order is None:
        return learn_unconfounded(learner, learn)
    with warn_later() as repeat_warnings:
        fit = learn(learner)
    enrolment = fit.trial.enrolment
    assert enrolment is not None
    steps = [stage.first_component.step for stage in fit.stages if stage.components]
    regressions = [(s.sample.as_treated(), s.used, s.residuals(fit.fits)) for s in steps]
    drift = enrolment.drift_in(regressions, learner.drift)
    if drift.degrees:
        frame, update = enrolment.with_trend(fit.trial.table.frame, drift)
        fit = learn(changed(learner, frame, with_terms(learner, 1, update)))
    else:
        repeat_warnings()
    # With drift=False, the trend that the user chose to ignore would set it off.
    if learner.drift:
        _check_unconfounded(fit, enrolment)
    notes = [*fit.notes, *drift.describe("Q-values and values are")]
    return replace(fit, learner=without_data(learner, fit.trial), drift=drift, notes=notes)


def _check_unconfounded(fit: FittedRegime, enrolment: Enrolment) -> None:
    """Weights of 1/√p undo only part of the confounding by a covariate that moved p.

    If the models have every such covariate, their residuals are unrelated to the probabilities.
    """
    pairs = zip(enrolment.propensities, fit.trial.treatments, strict=True)
    by_arm = [crossed(received[:, None], treatment.arms) for received, treatment in pairs]
    for stage in (each for each in fit.stages if each.components):
        step = stage.first_component.step
        test = omitted_terms(step, stage.fits, np.hstack(by_arm[: stage.number]), step.sample.used)
        if test and test.pvalue < OVERWHELMING:
            raise ValueError(
                "The logged probabilities predict the outcome beyond the terms of the "
                f"stage-{stage.number} model (p = {test.pvalue:.1g}), so the treatments are "
                "confounded. Put whatever the allocation used in that model and the later ones, "
                "with any curve that it needs. A season can do this too."
            )
