"""Coverage of the default intervals when an effect is moderate.

    python benchmarks/moderate_effects.py near [TRIALS] [DESIGN ...]
    python benchmarks/moderate_effects.py sweep [TRIALS] [DESIGN ...]

The first runs the designs on which the defaults were settled. The second runs others, at each
effect and size. A cell holds if it covers 94%, less two Monte Carlo errors, and at most 5% of its
trials are refused, unless its design may be. A near miss must also be at most 1.3 times as wide as
its errors call for.
"""

import sys
import warnings
from functools import partial

import near_miss_designs
import numpy as np
import pandas as pd
import sweep_designs
from joblib import Parallel, delayed
from measure import outside, report

import iqlearn as iq

EFFECTS, SIZES = (0, 0.3, 0.6, 1.2), (80, 300)


def run_trial(design, trial: int) -> dict:
    """Without targets if the trial is refused."""
    warnings.simplefilter("ignore", iq.IQLearnWarning)
    try:
        return design(np.random.default_rng([0, trial]))
    except ValueError:
        return {}


def study(name: str, design, trials: int, may_refuse: bool) -> dict:
    results = Parallel(n_jobs=-1)(delayed(run_trial)(design, trial) for trial in range(trials))
    answered = list(filter(None, results))
    refused = 1 - len(answered) / trials
    cells = {name: {"refused": refused, "unwanted": refused * (not may_refuse)}}
    # A handful of answers says nothing of coverage.
    if refused < 0.95:
        shared, cells = cells[name], {}
        for target in answered[0]:
            estimate, lower, upper, truth = np.array([each[target] for each in answered], float).T
            cells[f"{name}: {target}"] = shared | {
                "covers": np.mean((lower <= truth) & (truth <= upper)),
                "mc_error": np.sqrt(0.95 * 0.05 / len(answered)),
                "width": np.median(upper - lower) / (2 * np.quantile(abs(estimate - truth), 0.95)),
            }
    for cell, figures in cells.items():
        shown = (f"{key} {value:.3f}" for key, value in figures.items() if key != "unwanted")
        print(f"{cell:62}", *shown, sep="  ", flush=True)
    return cells


if __name__ == "__main__":
    is_sweep, trials, names = sys.argv[1] == "sweep", int([*sys.argv, 1000][2]), sys.argv[3:]
    settings = (
        [{"effect": effect, "n": n} for n in SIZES for effect in EFFECTS] if is_sweep else [{}]
    )
    cells = {}
    for design in (sweep_designs if is_sweep else near_miss_designs).DESIGNS:
        for setting in settings if not names or design.__name__ in names else ():
            name = ", ".join([design.__name__, *(f"{key} = {v}" for key, v in setting.items())])
            may_refuse = "May be refused" in (design.__doc__ or "")
            cells |= study(name, partial(design, **setting), trials, may_refuse)
    table = pd.DataFrame(cells).T
    goals = {
        "94%, less two Monte Carlo errors": outside(table.covers + 2 * table.mc_error, 0.94),
        "at most 5% refused": outside(table.unwanted, high=0.05),
    }
    if not is_sweep:
        goals["at most 1.3 times as wide as needed"] = outside(table.width, high=1.3)
    report(goals)
