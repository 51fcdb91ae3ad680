"""The parts of a regime's summary that belong to no one regression."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.regimes.fitted import Stage
from iqlearn.reporting.summary import Section


def describe_trial(stages: Sequence[Stage]) -> list[str]:
    trial, settings = stages[0].trial, stages[0].trial.settings
    outcome = " + ".join(each.reward.variable.label for each in stages if each.reward)
    lines = [f"Outcome: {outcome} ({'larger' if settings.maximize else 'smaller'} is better)"]
    lines += [line for each in trial.treatments for line in each.describe()]
    lines += [
        f"Nobody was eligible for {each.name}" for each in trial.treatments if not each.labels
    ]
    named = {"Sampling weights": settings.weights, "Clusters": settings.cluster}
    lines += [f"{role}: {name}" for role, name in named.items() if name is not None]
    if settings.pseudo_outcome == "regret":
        lines.append("Pseudo-outcome: regret")
    return lines + [omission.note for each in stages for omission in each.omissions]


def treatment_table(stages: Sequence[Stage]) -> pd.DataFrame:
    rows: dict[tuple[str, Hashable], dict[str, Any]] = {}
    for stage in stages:
        treatment, best = stage.trial.treatment(stage.number), stage.best(None)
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


def checks_section(checks: pd.DataFrame, is_partial: bool) -> Section:
    rows = checks["try"].reset_index().to_numpy()
    advice = [f"{model}, {check}: {text}" for model, check, text in rows if text]
    table = checks[["statistic", "pvalue"]].rename(columns={"pvalue": "p-value"})
    skipped = ["The checks that resample are left out: see checks()."] * is_partial
    return Section(
        "Model checks",
        table,
        skipped,
        advice or ["None of these is flagged."],
        {"p-value": "pvalue"},
    )
