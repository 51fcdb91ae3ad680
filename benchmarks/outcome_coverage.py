"""Coverage of the default intervals for events, counts and survival.

    python benchmarks/outcome_coverage.py [TRIALS] [DESIGN ...]

The truths of values come from forward simulation. Those of Q-values are the working models' limits,
from a fit to 300,000 patients without censoring; ``outcome_limits.py`` checks such limits.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from hard_designs import limits
from joblib import Parallel, delayed
from measure import outside, report
from outcome_designs import Events, Survival, signs

import iqlearn as iq

DESIGNS = {
    "common": Events(),
    "rare": Events(level=-2.6),
    "common_null": Events(effect=0),
    "rare_null": Events(effect=0, level=-2.4),
    "counts": Events(level=0.3, is_count=True),
    "counts_null": Events(effect=0, level=0.3, is_count=True),
    "censored_10": Survival(censoring=0.05),
    "censored_40": Survival(censoring=0.27),
    "crossing": Survival(censoring=0.15, crossing=True),
    "survival_null": Survival(effect=0, censoring=0.27),
    "horizon": Survival(censoring=0.27, family="binomial"),
    "horizon_null": Survival(effect=0, censoring=0.05, family="binomial"),
    "rare_counts": Events(level=-2.8, is_count=True),
    "rare_deaths": Survival(censoring=0.15, hazard=0.15),
    "declining": Survival(censoring=0.1, declining=0.2),
    "selective": Survival(censoring=0.15, selective=0.6),
    "unequal_censoring": Survival(censoring=0.1, later=4),
}
NEW = pd.DataFrame({"x1": [-1, 0, 1], "A1": [1, -1, 1], "x2": [-1, 0, 1], "time2": [0.6, 0.9, 1.2]})
REGIMES = [(-1, -1), (-1, 1), (1, -1), (1, 1)]
REPS = 300


def truths(design) -> dict:
    rng, n = np.random.default_rng(2), 300_000
    x1, first = design.baseline(n, rng), signs(rng, n)
    is_complete = isinstance(design, Survival)
    data = design.follow(x1, first, lambda _: signs(rng, n), rng, is_complete)
    fits = {learner: design.fit(learner, data, pseudo_outcome="fitted") for learner in ("Q", "IQ")}
    found = {learner: fit.predict(NEW).to_numpy() for learner, fit in fits.items()}
    found["Q2"] = fits["Q"].predict(NEW, stage=2).to_numpy()
    found["values"] = np.array([design.value(*regime) for regime in REGIMES])
    if is_complete:
        followed = [
            design.follow(x1, np.full(n, a), lambda _, b=b: b, rng, True) for a, b in REGIMES
        ]
        found["curves"] = [[np.mean(each.time > t) for t in (1, 3)] for each in followed]
    return found


def intervals(design, truth, n: int, trial: int) -> dict | None:
    data, rows = design.sample(n, [n, trial]), {}
    warnings.simplefilter("ignore", iq.IQLearnWarning)
    try:
        fits = {learner: design.fit(learner, data) for learner in ("IQ", "Q")}
    except ValueError:
        return None
    for name, fit in fits.items():
        rows[f"{name} Q1"] = limits(fit.q_conf_int(NEW, reps=REPS), truth[name])
        rows[f"{name} effect"] = limits(fit.effect_conf_int(NEW, reps=REPS), np.diff(truth[name]))
    rows["Q2"] = limits(fit.q_conf_int(NEW, stage=2), truth["Q2"])
    rows["effect 2"] = limits(fit.effect_conf_int(NEW, stage=2), np.diff(truth["Q2"]))
    values = truth["values"]
    if "curves" in truth:
        regimes = fit.embedded_regimes()
        rows["curves"] = limits(regimes.survival([1, 3]), truth["curves"])
    else:
        regimes = {regime: fit.value(regime) for regime in REGIMES[1:]}
    rows["value"] = np.vstack([limits(regimes[REGIMES[i]], values[i]) for i in (1, 2, 3)])
    best, rivals = regimes[1, 1], [(regimes[REGIMES[i]], values[i]) for i in (1, 2)]
    rows["difference"] = np.vstack([limits(best - v, values[3] - true) for v, true in rivals])
    if ratios := [(v, true) for v, true in rivals if min(v.estimate, best.estimate) > 0]:
        rows["ratio"] = limits(best / ratios[0][0], values[3] / ratios[0][1])
    return rows


def study(design, truth, n: int, trials: int) -> pd.DataFrame:
    tasks = (delayed(intervals)(design, truth, n, trial) for trial in range(trials))
    fitted, table = list(filter(None, Parallel(n_jobs=-1)(tasks))), {}
    for target in fitted[0]:
        estimate, lower, upper, true = np.moveaxis(
            [e[target] for e in fitted if target in e], -1, 0
        )
        covers = ((lower <= true) & (true <= upper)).mean(axis=1)
        needed = 2 * np.quantile(np.abs(estimate - true), 0.95, axis=0)
        table[target] = {
            "covers": covers.mean(),
            "mc_error": covers.std() / np.sqrt(len(covers)),
            "too high": np.mean(true < lower),
            "too low": np.mean(true > upper),
            "width": np.median(np.median(upper - lower, axis=0) / needed),
            "refused": 1 - len(fitted) / trials,
        }
    return pd.DataFrame(table).T


if __name__ == "__main__":
    trials, names, tables = int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:], {}
    for name in names or DESIGNS:
        truth = truths(DESIGNS[name])
        for n in (150, 400):
            tables[name, n] = study(DESIGNS[name], truth, n, trials)
            print(f"{name}, n = {n}\n{tables[name, n].round(3)}", flush=True)
    table = pd.concat(tables)
    report(
        {
            "94%, less two Monte Carlo errors": outside(table.covers + 2 * table.mc_error, 0.94),
            "at most 5% refused": outside(table.refused.groupby(level=[0, 1]).max(), high=0.05),
        }
    )
