"""Learning from a response-adaptive trial, whose outcomes may drift as it goes on."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from iqlearn.common import warn_later
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.learner import Learner, changed, with_terms, without_data


def learn_with_drift(learner: Learner[Any], learn: Callable[[Any], FittedRegime]) -> FittedRegime:
    """If any stage's regression shows a trend, every model of a mean gets its terms."""
    if learner.order is None:
        return learn(learner)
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
    notes = [*fit.notes, *drift.describe("Q-values and values are")]
    return replace(fit, learner=without_data(learner, fit.trial), drift=drift, notes=notes)
