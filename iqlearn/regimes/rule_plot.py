"""The numbers behind ``plot_rule``."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, NotEstimableError
from iqlearn.regimes.covariates import axis_for, describe, reference_patient
from iqlearn.regimes.fitted import Stage, with_gaps
from iqlearn.regimes.intervals import Options, bands
from iqlearn.regimes.words import covariates
from iqlearn.reporting import effect_plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_rule(
    stage: Stage, x: str, at: Mapping[str, Any], options: Options | None, ax: "Axes | None"
) -> "Figure":
    values, best = stage.q_values(None), stage.best(None)
    trial, design = stage.trial, stage.designs[0]
    table, treatment = design.history.table, design.treatment
    x, at = table.spelling(x), {table.spelling(name): each for name, each in at.items()}
    if x in [each.name for each in trial.treatments[stage.number - 1 :]]:
        raise ValueError(f"{x!r} is not known when the stage-{stage.number} treatment is chosen.")
    rows = (best >= 0) & table.complete([x])
    axis = axis_for(table, x, rows, is_factor=any(d.encoder.is_factor(x) for d in stage.designs))
    names = covariates(stage)
    patient = reference_patient(table, [name for name in names if name != x], rows, at)
    if axis.levels is None:
        grid = np.linspace(axis.values.min(), axis.values.max(), 101)
    else:
        grid = np.arange(len(axis.levels))
    profile = pd.DataFrame({x: grid if axis.levels is None else axis.levels, **patient})
    is_open = ~np.isnan(stage.q_values(profile)).all(axis=0)
    if is_open.sum() < 2:
        raise NotEstimableError(
            f"A patient with {describe(patient)} has no choice. Choose another with at=."
        )

    first, *rest = np.flatnonzero(is_open)
    labels = treatment.labels
    differences = values[rows][:, rest] - values[rows][:, [first]]
    shown = ~np.isnan(differences).all(axis=1)
    groups = {f"Recommended {each}": shown & (best[rows] == arm) for arm, each in enumerate(labels)}
    groups = {name: members for name, members in groups.items() if members.any() or is_open.all()}
    effect = f"Q({labels[rest[0]] if len(rest) == 1 else treatment.name}) − Q({labels[first]})"
    caption = f"Stage {stage.number}." + f" Reference patient: {describe(patient)}" * bool(patient)
    curves = _curves(stage, profile, grid, [first, *rest], options)
    return effect_plots.plot_rule(axis, differences, groups, curves, (effect, caption), ax)


def _curves(
    stage: Stage, profile: pd.DataFrame, grid: Array, arms: list[Any], options: Options | None
) -> list[effect_plots.Curve]:
    """The effect of each of ``arms`` against the first of them."""
    units = np.eye(len(stage.labels))
    contrasts = units[arms[1:]] - units[arms[0]]
    target, is_open = stage.target(profile, contrasts)
    limits = {}
    if options is not None:
        pointwise, simultaneous = bands(target, stage.units, options)
        level = f"{100 * (1 - options.alpha):g}%"
        for name, band in (("simultaneous", simultaneous), ("pointwise", pointwise)):
            limits[f"{level} {name}"] = [with_gaps(e, contrasts, is_open) for e in band.arrays[1:]]
    estimate = with_gaps(target.estimate(), contrasts, is_open)
    return [
        effect_plots.Curve(
            "Reference patient" + f": {stage.labels[arm]}" * (len(arms) > 2),
            grid,
            estimate[:, column],
            {name: (low[:, column], high[:, column]) for name, (low, high) in limits.items()},
        )
        for column, arm in enumerate(arms[1:])
    ]
