"""The patients who move the regressions, and the recommendations, most."""

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.core.bootstrap import refit_rescued
from iqlearn.core.cooks_distance import cooks_distance
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.stage import Stage

# Leaving out a patient costs a refit and a prediction for all, so large trials try the likeliest.
_MOST_LEFT_OUT = 500
_MOST_JUDGED = 2_000


def influence_table(fit: FittedRegime) -> pd.DataFrame:
    distances = {}
    for component in fit.components:
        if component.is_parametric_mean and not component.is_exact:
            solver, resid = component.step.working_regression(component.fits)
            cooks = cooks_distance(solver, resid)
            distances[component.design.title] = np.where(solver.used, cooks, np.nan)
    used = np.flatnonzero(np.logical_or.reduce([each.step.sample.used for each in fit.components]))
    largest = np.fmax.reduce([np.zeros(len(fit.trial.table)), *distances.values()])
    order = used[np.argsort(-largest[used], kind="stable")]
    table = pd.DataFrame(distances, fit.trial.table.frame.index).iloc[order].copy()
    for stage in fit.stages:
        if stage.components:
            tried = order[: _MOST_LEFT_OUT if stage.is_quick else 10]
            untried = np.full(len(order) - len(tried), np.nan)
            table[f"stage-{stage.number} flips"] = np.append(count_flips(stage, tried), untried)
    return table


def count_flips(stage: Stage, left_out: Array) -> Array:
    """How many other patients' recommendations change when each of these rows is left out."""
    units, recommended = stage.units, stage.recommended()
    has_choice = np.flatnonzero(recommended >= 0)
    judged = has_choice[:: 1 + (len(has_choice) - 1) // _MOST_JUDGED]
    flips = []
    at_once = max(1, 2**18 // len(units.unit))
    for some in np.split(left_out, range(at_once, len(left_out), at_once)):
        counts = np.ones((len(some), len(units) + 1))
        counts[:, -1] = counts[np.arange(len(some)), units.unit[some]] = 0
        fits, _ = refit_rescued(stage.q_function.steps, units, counts)
        is_flipped = stage.recommended_under(fits, judged) != recommended[judged]
        flips.append(np.sum(is_flipped & (judged != some[:, None]), axis=1))
    return np.asarray(np.rint(np.concatenate(flips) * len(has_choice) / len(judged)))
