"""Threshold and quantile regimes against forward simulation, and how their cost grows."""

from functools import partial

import numpy as np
import pandas as pd
from designs import RISK, risky
from measure import COVERAGE, best_seconds, outside, report

import iqlearn as iq

LARGE, FUTURE, TRIALS = 100_000, 400_000, 300
TARGETS = {"threshold": iq.Threshold(-0.5), "quantile": iq.Quantile(0.2)}


def fit(data: pd.DataFrame, target) -> iq.IQLearningResults:
    # The stage-2 model rightly omits A1, which the default would refuse once in a thousand trials.
    options = {"main_variance": "~ A1", "contrast_variance": "~ A1", "pseudo_outcome": "fitted"}
    return iq.IQLearning(data=data, target=target, **options, **RISK).fit()


def simulated(regime: iq.IQLearningResults, target, size: int = FUTURE) -> float:
    y = risky(size, 1, regime).y
    return (y > target.y).mean() if isinstance(target, iq.Threshold) else y.quantile(target.tau)


def fit_and_recommend(data: pd.DataFrame, target) -> None:
    fit(data, target).recommend()


def run_trial(scenario: tuple, rng: np.random.Generator) -> dict:
    target, value, chance = scenario
    result = fit(risky(300, rng), target)
    lower, upper = result.value((-1, 1)).conf_int()
    measures = {"value": lower <= value <= upper}
    if isinstance(target, iq.Threshold):
        limits = result.q_conf_int(pd.DataFrame({"x": [0.0]}), reps=200, rng=rng)
        measures["Q1"] = np.mean((limits.lower <= chance) & (chance <= limits.upper))
    return {"coverage": measures}


def truths(target) -> tuple:
    fixed = risky(2_000_000, 2, first=-1).query("A2 == 1").y
    if isinstance(target, iq.Quantile):
        return target, fixed.quantile(target.tau), None
    near = risky(4_000_000, 3).query("abs(x) < 0.05")
    best = near.y + near.v.abs() - near.A2 * near.v
    return target, (fixed > target.y).mean(), (best > target.y).groupby(near.A1).mean().to_numpy()


if __name__ == "__main__":
    data, rows = risky(LARGE, 0), {}
    for name, target in TARGETS.items():
        small, large = best_seconds(
            *(partial(fit_and_recommend, data[:n], target) for n in (2_000, 20_000))
        )
        aimed = fit(data, target)
        rows[name] = {
            "simulated": simulated(aimed, target),
            "mean regime": simulated(fit(data, None), target),
            "estimated": aimed.value().estimate,
            "modelled": aimed.threshold
            if name == "quantile"
            else aimed.predict().max(axis=1).mean(),
            "seconds at 20,000": large,
            "over 2,000": large / small,
        }
    table = pd.DataFrame(rows).T
    print(table.round(3).to_string())
    scenarios = {name: truths(target) for name, target in TARGETS.items()}
    study = iq.simulate.monte_carlo(run_trial, scenarios, trials=TRIALS, n_jobs=-1)
    print(study)
    errors = table[["estimated", "modelled"]].sub(table.simulated, axis=0)
    report(
        {
            "each beats the mean regime": outside(table.simulated - table["mean regime"], low=0),
            "values within 0.02": outside(errors, -0.02, 0.02),
            "94–96%": outside(study.table.set_index(["scenario", "metric"]).estimate, *COVERAGE),
            "about n log n, which is 13 times": outside(table["over 2,000"], high=16),
        }
    )
