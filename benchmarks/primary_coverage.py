"""Coverage of main effects and regime means, at 60 and 200 patients.

    python benchmarks/primary_coverage.py [TRIALS] [DESIGN ...]

Width is the median over what 95% of the errors would need. A trial that is refused has no interval,
and their share is shown.
"""

import sys

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from measure import outside, report
from primary_designs import DESIGNS, truths


def run_trial(design, n, truth, trial):
    found, data = {}, design.sample(n, np.random.default_rng([2, trial]))
    tables = {"effects": "main_effects", "means": "embedded_regimes"}
    for name, method in (
        tables | {"areas": "areas"} if design.outcome == "repeated" else tables
    ).items():
        try:
            table = getattr(design.analyse(data), method)()
            table = getattr(table, "table", table)[["estimate", "lower", "upper"]]
            found[name] = table.to_numpy() - truth[name][:, None]
        except ValueError:
            found[name] = np.full((len(truth[name]), 3), np.nan)
    return found


def study(design, n, trials):
    tasks = (delayed(run_trial)(design, n, truths(design), each) for each in range(trials))
    results, table = Parallel(n_jobs=-1)(tasks), {}
    for name in results[0]:
        error, lower, upper = np.moveaxis([each[name] for each in results], -1, 0)
        covers = pd.DataFrame(np.where(np.isnan(error), np.nan, (lower <= 0) & (upper >= 0)))
        needed = 2 * np.nanquantile(np.abs(error), 0.95, axis=0)
        table[name] = {
            "covers": covers.stack().mean(),
            "lowest": covers.mean().min(),
            "mc_error": np.sqrt(0.94 * 0.06 / covers.count().min()),
            "width": np.median(np.nanmedian(upper - lower, axis=0) / needed),
            "no answer": np.isnan(error).mean(),
        }
    return pd.DataFrame(table).T


if __name__ == "__main__":
    trials, tables = int(sys.argv[1]) if sys.argv[1:] else 1000, {}
    for name in sys.argv[2:] or DESIGNS:
        tables[name] = pd.concat({n: study(DESIGNS[name], n, trials) for n in (60, 200)})
        print(f"{name}\n{tables[name].round(3)}", flush=True)
    table = pd.concat(tables)
    report({"each covers 94%, less two errors": outside(table.lowest + 2 * table.mc_error, 0.94)})
