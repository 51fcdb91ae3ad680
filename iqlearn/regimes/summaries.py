"""A regime's summary, and its plot of every regression's residuals."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import quote
from iqlearn.core.families import GAUSSIAN
from iqlearn.evaluation.setting import entered
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.model_prose import describe_confounders
from iqlearn.regimes.regression_tables import residual_panels
from iqlearn.reporting import diagnostics
from iqlearn.reporting.canvas import Figure
from iqlearn.reporting.grid import Formats
from iqlearn.reporting.summary import PVALUE, Section, Summary
from iqlearn.trial.flow import describe_losses
from iqlearn.trial.outcome import TotalOutcome


def regime_summary(
    fit: FittedRegime, regressions: Sequence[Section], checks: pd.DataFrame, *, resampled: bool
) -> Summary:
    about = [*describe_regime(fit), *fit.notes]
    shares: Formats = {"share recommended": "percent"}
    treatments = Section(
        "Treatments", fit.trial.names.table(_treatment_table(fit)), about, formats=shares
    )
    is_partial = fit.model.has_own_checks and not resampled
    sections = [treatments, *regressions, _checks_section(checks, is_partial)]
    note = "Estimates and intervals refer to the working models, and cannot repair a wrong one."
    return Summary(f"{fit.method} results", sections, [note])


def describe_outcome(fit: FittedRegime) -> str:
    better = "larger" if fit.trial.options.maximize else "smaller"
    name = fit.trial.names.term(TotalOutcome.of(fit.rewards).label)
    return f"Outcome: {name} ({better} is better)"


def describe_regime(fit: FittedRegime) -> list[str]:
    options, treatments, lines = fit.trial.options, fit.trial.treatments, [describe_outcome(fit)]
    if (family := fit.trial.outcome.family) != GAUSSIAN:
        lines.append(f"Models are for the {family.scale}; Q-values are on the outcome's scale")
    lines += describe_patients(fit)
    lines += [line for treatment in treatments for line in treatment.describe()]
    lines += [f"Nobody was eligible for {each.name}" for each in treatments if not each.labels]
    named = {"Sampling weights": options.weights, "Clusters": options.cluster}
    named |= {"Propensities": options.propensity, "Dropout model": options.dropout_model}
    named["Adaptive, with regressions weighted by 1/sqrt(p), in order of"] = options.order
    lines += [f"{role}: {name}" for role, name in named.items() if name is not None]
    if fit.trial.allocation is not None:
        lines.append("The propensities differ between patients, so the regressions are weighted")
    if fit.omitted:
        terms = quote(dict.fromkeys(fit.omitted), most=20)
        lines.append(f"Residuals are carried back, as a later model omits {terms}")
    elif fit.learner.pseudo_outcome == "regret":
        lines.append("Pseudo-outcome: regret")
    lines += describe_confounders(fit)
    lines += [
        f"{design.title}: {quote(design.added_terms)} was added, to adjust for the feasible sets"
        for design in (component.design for component in fit.components)
        if design.added_terms
    ]
    return [*lines, *fit.target_notes]


def describe_patients(fit: FittedRegime) -> list[str]:
    has_outcome = ~np.isnan(TotalOutcome.of(fit.rewards).values)
    return describe_losses(fit.trial, entered(fit.designs[0]), has_outcome)


def plot_residuals(fit: FittedRegime) -> Figure:
    components = [component for component in fit.components if component.scale != "log odds"]
    return diagnostics.plot_residuals(list(map(residual_panels, components)))


def _treatment_table(fit: FittedRegime) -> pd.DataFrame:
    rows: dict[tuple[str, Hashable], dict[str, Any]] = {}
    for stage, treatment in zip(fit.stages, fit.trial.treatments, strict=True):
        best, is_signed = stage.recommended(), len(treatment.labels) == 2
        codes = ["-1", "+1"] if is_signed else ["reference", *treatment.code_names]
        for arm, label in enumerate(treatment.labels):
            rows[treatment.name, label] = {
                "code": codes[arm],
                "received": int(np.sum(treatment.arms == arm)),
                "share recommended": np.mean(best[best >= 0] == arm),
            }
    index = pd.MultiIndex.from_tuples(list(rows), names=["treatment", "level"])
    return pd.DataFrame(list(rows.values()), index=index)


def _checks_section(checks: pd.DataFrame, is_partial: bool) -> Section:
    rows = checks["try"].reset_index().to_numpy()
    advice = [f"{model}, {check}: {text}" for model, check, text in rows if text]
    table = checks[["statistic", "pvalue"]]
    above = ["The checks that resample are left out: see checks()."] if is_partial else []
    below = advice or ["None of these is flagged."]
    return Section("Model checks", table, above, below, PVALUE)
