"""The numbers behind ``plot_rule``."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.design.formula import columns_of
from iqlearn.inference.intervals import Options, bands
from iqlearn.models.covariates import axis_for, describe, reference_patient
from iqlearn.models.stage import Stage
from iqlearn.reporting import effects

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def plot_rule(
    stage: Stage,
    values: Array,
    best: Array,
    x: str,
    at: Mapping[str, Any],
    options: Options | None,
    ax: "Axes | None",
) -> "Figure":
    """``values`` are the training rows' Q-values, and ``best`` their recommendations."""
    design = stage.designs[0]
    trial, treatment = design.trial, design.treatment
    if x in [each.name for each in trial.treatments[design.stage - 1 :]]:
        raise ValueError(f"{x!r} is not known when the stage-{design.stage} treatment is chosen.")
    rows = (best >= 0) & trial.table.complete([x])
    axis = axis_for(trial, x, rows, is_factor=any(d.encoder.is_factor(x) for d in stage.designs))
    names = columns_of(term for each in stage.designs for term in each.formula.terms)
    patient = reference_patient(trial, [n for n in names if n not in (x, treatment.name)], rows, at)
    if axis.levels is None:
        grid = np.linspace(axis.values.min(), axis.values.max(), 101)
    else:
        grid = np.arange(len(axis.levels))
    profile = pd.DataFrame({x: grid if axis.levels is None else axis.levels, **patient})

    first, *rest = treatment.labels
    groups = {f"Recommended {each}": best[rows] == arm for arm, each in enumerate(treatment.labels)}
    effect = f"Q({rest[0] if len(rest) == 1 else treatment.name}) − Q({first})"
    caption = f"Stage {design.stage}." + f" Reference patient: {describe(patient)}" * bool(patient)
    curves = _curves(stage, profile, grid, options)
    differences = values[rows, 1:] - values[rows, :1]
    return effects.plot_rule(axis, differences, groups, curves, (effect, caption), ax)


def _curves(
    stage: Stage, profile: pd.DataFrame, grid: Array, options: Options | None
) -> list[effects.Curve]:
    target, covered = stage.target(profile, stage.against_first)
    estimate, limits = target.estimate(), {}
    if options is not None:
        pointwise, simultaneous = bands(target, stage.units, options)
        level = f"{100 * (1 - options.alpha):g}%"
        limits = {f"{level} simultaneous": simultaneous, f"{level} pointwise": pointwise}
    others = stage.labels[1:]
    return [
        effects.Curve(
            "Reference patient" + f": {label}" * (len(others) > 1),
            grid[covered],
            estimate[:, arm],
            {name: (band.lower[:, arm], band.upper[:, arm]) for name, band in limits.items()},
        )
        for arm, label in enumerate(others)
    ]
