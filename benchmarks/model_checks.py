"""How often each check fires on a right model, and on a clear instance of its fault."""

import numpy as np
import pandas as pd
from designs import BUILDING, FAULTS, with_fault
from measure import outside, report

import iqlearn as iq

TRIALS = 1_000


def run_trial(scenario: tuple, rng: np.random.Generator) -> dict:
    fault, variance = scenario
    fit = iq.IQLearning(
        pseudo_outcome="fitted",
        data=with_fault(fault, 250, rng),
        contrast_variance=variance,
        **BUILDING,
    ).fit()
    return {": ".join(check): {"flagged": flag} for check, flag in fit.checks().flagged.items()}


def rates(scenarios: dict, trials: int) -> pd.DataFrame:
    table = iq.simulate.monte_carlo(run_trial, scenarios, trials=trials, n_jobs=-1).table
    return table.pivot(index="method", columns="scenario", values="estimate")


if __name__ == "__main__":
    table = rates({"right": (None, "~ 1"), "right, modelled": (None, BUILDING["main"])}, TRIALS)
    faulty = rates({fault: (fault, "~ 1") for fault in FAULTS.values()}, TRIALS // 2)
    power = {
        ": ".join(check): faulty.loc[": ".join(check), fault] for check, fault in FAULTS.items()
    }
    print(table.assign(power=pd.Series(power)).round(3).to_string())
    report(
        {
            "3–8% when right": outside(table, 0.03, 0.08),
            "80% power": outside(pd.Series(power), low=0.8),
        }
    )
