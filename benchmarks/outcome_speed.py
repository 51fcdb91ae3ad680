"""Resampling logistic Q-learning against a statsmodels loop, and how survival analyses scale."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import patsy
import statsmodels.api as sm
from measure import best_seconds, outside, peak_megabytes, report
from outcome_designs import FIRST, Events, Survival

REPS = 1_000


def statsmodels_loop(trial: pd.DataFrame):
    """Only the two regressions, on ready arrays."""
    terms, y = Events().formula.removeprefix("y"), trial.y.to_numpy()
    second, plus, minus = (
        np.asarray(patsy.dmatrix(terms, trial.assign(A2=arm))) for arm in (trial.A2, 1, -1)
    )
    first, family = np.asarray(patsy.dmatrix(FIRST, trial)), sm.families.Binomial()

    def run() -> None:
        for rows in np.random.default_rng(0).integers(len(y), size=(REPS, len(y))):
            fit = sm.GLM(y[rows], second[rows], family).fit()
            best = np.maximum(fit.predict(plus[rows]), fit.predict(minus[rows]))
            sm.GLM(best, first[rows], family).fit()

    return run


def survival_costs(n: int) -> pd.DataFrame:
    design = Survival()
    trial = design.sample(n, 0)
    fit = design.fit("Q", trial)
    tasks = {
        "Q-learning": lambda: design.fit("Q", trial),
        "IQ-learning": lambda: design.fit("IQ", trial),
        "curves": lambda: fit.embedded_regimes().survival([1, 2, 3]),
        "their plot": lambda: plt.close(fit.embedded_regimes().plot_survival()),
    }
    costs = {"seconds": best_seconds(*tasks.values()), "MB": [*map(peak_megabytes, tasks.values())]}
    return pd.DataFrame(costs, list(tasks))


if __name__ == "__main__":
    trial = Events().sample(300, 0)
    fit = Events().fit("Q", trial)
    ours, loop = best_seconds(lambda: fit.q_conf_int(trial[:5], reps=REPS), statsmodels_loop(trial))
    print(f"Logistic Q-learning: {1e3 * ours:.0f} ms, {loop / ours:.1f} times faster than the loop")

    costs = pd.concat({n: survival_costs(n) for n in (10_000, 100_000, 1_000_000)})
    growth = costs / costs.groupby(level=1).shift()
    print(pd.concat({"cost": costs, "growth": growth}, axis=1).round(2).to_string())
    report(
        {
            "25 times faster than the loop": loop / ours >= 25,
            "at most 13 times the cost for ten times the patients": outside(growth, high=13),
        }
    )
