"""The numbers behind ``plot_rule``."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, NotEstimableError, confidence
from iqlearn.regimes.covariates import axis_for, covariates, describe, reference_patient
from iqlearn.regimes.intervals import IntervalOptions, bands
from iqlearn.regimes.rule import Patients
from iqlearn.regimes.stage import Stage
from iqlearn.reporting import effect_plots
from iqlearn.reporting.canvas import Axes, Figure


def plot_rule(
    stage: Stage, x: str, at: Mapping[str, Any], options: IntervalOptions | None, ax: Axes | None
) -> Figure:
    values, best = stage.rule.q_values(stage.patients(None)), stage.recommended()
    trial, design = stage.trial, stage.designs[0]
    table, treatment = design.history.table, design.treatment
    x, at = table.spelling(x), {table.spelling(name): each for name, each in at.items()}
    if x in [each.name for each in trial.treatments[stage.number - 1 :]]:
        raise ValueError(f"{x!r} is not known when the stage-{stage.number} treatment is chosen.")
    rows = (best >= 0) & table.complete([x])
    axis = axis_for(table, x, rows, is_factor=stage.is_factor(x))
    names = covariates(stage)
    patient = reference_patient(table, [name for name in names if name != x], rows, at)
    described = describe(patient, trial.names)
    if axis.levels is None:
        grid = np.linspace(axis.values.min(), axis.values.max(), 101)
    else:
        grid = np.arange(len(axis.levels))
    along = grid if axis.levels is None else axis.levels
    profile = stage.patients(pd.DataFrame({x: along, **patient}))
    is_open = profile.options.any(axis=0)
    if is_open.sum() < 2:
        raise NotEstimableError(
            f"A patient with {described} has no choice. Choose another with at=."
        )

    first, *rest = np.flatnonzero(is_open)
    labels = treatment.labels
    differences = values[rows][:, rest] - values[rows][:, [first]]
    shown = ~np.isnan(differences).all(axis=1)
    groups = {f"Recommended {each}": shown & (best[rows] == arm) for arm, each in enumerate(labels)}
    groups = {name: members for name, members in groups.items() if members.any() or is_open.all()}
    other = labels[rest[0]] if len(rest) == 1 else trial.names(treatment.name)
    effect = f"Q({other}) − Q({labels[first]})"
    caption = f"Stage {stage.number}."
    if patient:
        caption += f" Reference patient: {described}"
    curves = _curves(stage, profile, grid, [first, *rest], options)
    axis = replace(axis, name=trial.names(x))
    return effect_plots.plot_rule(axis, differences, groups, curves, (effect, caption), ax)


def _curves(
    stage: Stage, profile: Patients, grid: Array, arms: list[Any], options: IntervalOptions | None
) -> list[effect_plots.Curve]:
    """The effect of each of ``arms`` against the first of them."""
    labels = stage.rule.labels
    contrasts = np.eye(len(labels))[arms[1:]] - np.eye(len(labels))[arms[0]]
    estimand, limits = stage.estimand(profile, contrasts), {}
    if options is not None:
        for name, band in bands(estimand, lambda: stage.units, options).items():
            ends = [profile.spread(end, contrasts) for end in band]
            limits[f"{confidence(options.alpha)} {name}"] = ends
    values = estimand.estimate()
    estimate = profile.spread(estimand.reported(values, values, values)[0], contrasts)
    return [
        effect_plots.Curve(
            f"Reference patient: {labels[arm]}" if len(arms) > 2 else "Reference patient",
            grid,
            estimate[:, column],
            {name: (low[:, column], high[:, column]) for name, (low, high) in limits.items()},
        )
        for column, arm in enumerate(arms[1:])
    ]
