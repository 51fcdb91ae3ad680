"""Coverage of mean effects and values in subgroups, and the size of the tests of interaction.

    python benchmarks/subgroup_coverage.py [TRIALS]

The subgroups are by sex, which no model names and nothing depends on, in trials of 200.
"""

import sys

import incomplete_designs as designs
import numpy as np
import pandas as pd
from measure import covers, outside, report
from scipy import stats

import iqlearn as iq

GRID = pd.MultiIndex.from_product(
    [stats.norm.ppf(np.arange(0.5, 2000) / 2000), designs.SITES], names=["x1", "site"]
).to_frame()


def run_trial(scenario, rng):
    learner, effect = scenario
    data = designs.gaps(200, rng, effect)[0].assign(sex=rng.choice(["f", "m"], 200, p=[0.3, 0.7]))
    first, second = designs.GAPS
    model = iq.QLearning(designs.GAPS, data, treatments=designs.TREATMENTS)
    if learner == "IQ":
        model = iq.IQLearning(second, data, treatments=designs.TREATMENTS, main=first)
    fit, truth = model.fit(), np.diff(designs.gaps_q1(GRID, effect)).mean()
    try:
        early, late = fit.effects("sex", reps=400), fit.effects("sex", 2)
        values = fit.value((1, 1), by="sex")
    except ValueError as error:
        # By chance, sex can look like a result of the treatment.
        if "must be known before" not in str(error):
            raise
        return {"all": {"refused": True}}
    found = {
        "stage-1 effects": (covers(early, truth), early.attrs["interaction"]),
        "stage-2 effects": (covers(late, 0.4 * effect), late.attrs["interaction"]),
        "values": (covers(values.table, 0.45 + 0.44 * effect), values.interaction),
    }
    measures = {name: {"coverage": share, "size": p < 0.05} for name, (share, p) in found.items()}
    return {**measures, "all": {"refused": False}}


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 500
    scenarios = {"IQ-learning": ("IQ", 1), "Q-learning, no later effect": ("Q", 0)}
    table = iq.simulate.monte_carlo(run_trial, scenarios, trials=trials, n_jobs=-1).table
    table = table.set_index(["metric", "scenario", "method"]).sort_index()
    print(table.round(3))
    coverage, size = table.loc["coverage"], table.loc["size"]
    goals = {
        "94%, less two errors": outside(coverage.estimate + 2 * coverage.mc_error, 0.94),
        "size is at most 5% and two errors": outside(size.estimate - 2 * size.mc_error, high=0.05),
    }
    report(goals)
