"""How far the seed moves the value of a learned regime, in units of its standard error."""

import numpy as np
import pandas as pd
from hard_designs import Smart, iq_fit, q_fit
from joblib import Parallel, delayed
from measure import outside, report

TRIALS, SEEDS = 10, 30
MODELS = {"noise": Smart(response=-1, first=0, second=0), "clear effects": Smart(response=-1)}


def spread(model: Smart, learn, n: int, trial: int) -> float:
    fit = learn(model.sample(np.random.default_rng([n, trial]), n))
    values = [fit.value(rng=seed) for seed in range(SEEDS)]
    return np.std([each.estimate for each in values], ddof=1) / np.mean([v.se for v in values])


if __name__ == "__main__":
    rows = {}
    for name, model in MODELS.items():
        for learn, n in ((q_fit, 70), (iq_fit, 300), (q_fit, 2_000), (q_fit, 20_000)):
            tasks = (delayed(spread)(model, learn, n, trial) for trial in range(TRIALS))
            rows[name, n] = pd.Series(Parallel(n_jobs=-1)(tasks)).agg(["median", "max"])
    table = pd.DataFrame(rows).T
    print("SD over seeds, over the standard error", table.round(3), sep="\n")
    report({"under a fifth": outside(table["max"], high=0.2)})
