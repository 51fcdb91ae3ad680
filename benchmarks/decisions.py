"""How often a judgement of the design goes wrong, and a LASSO with a small arm."""

import warnings

import numpy as np
import pandas as pd
from measure import COVERAGE, covers, outside, report
from scipy.special import expit

import iqlearn as iq

TRIALS = 1_000
AB = ("A1", "A2")


def trial(n, rng):
    first, second = rng.choice(["a", "b"], (2, n))
    x, s, e = rng.normal(size=(3, n))
    return pd.DataFrame({"x": x, "A1": first, "s": s, "A2": second, "e": e})


def is_refused(call):
    try:
        call()
    except ValueError:
        return True
    return False


def empty_cells(n, rng):
    """Three treatments at each stage, all feasible."""
    d = pd.DataFrame({"A1": rng.integers(3, size=n), "A2": rng.choice(3, n, p=[0.4, 0.4, 0.2])})
    if d.A2.value_counts().min() < 2:
        return empty_cells(n, rng)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", iq.IQLearnWarning)
        model = iq.QLearning(["~ A1", "y ~ A1 + A2"], d.assign(y=rng.normal(size=n)), treatments=AB)
        return {"taken as infeasible": model.fit().predict(stage=2).isna().any(axis=None)}


def propensity_column(n, rng):
    d = trial(n, rng).assign(p=lambda d: expit(d.x), y=lambda d: d.e)
    d["A1"] = rng.random(n) < d.p
    fit = iq.QLearning("y ~ A1", d.assign(right=d.p.where(d.A1, 1 - d.p)), treatments="A1").fit()
    return {
        "right one refused": is_refused(lambda: fit.value(True, propensity="right")),
        "one label's refused": is_refused(lambda: fit.value(True, propensity="p")),
    }


def small_arm(rows, rng):
    """50 covariates with mean 5, each with an interaction, and an arm of few of the 300 rows."""
    d = pd.DataFrame(5 + rng.normal(size=(300, 50))).add_prefix("x")
    formula = f"y ~ arm * ({' + '.join(d.columns)})"
    d["arm"] = rng.permutation(np.arange(300) < rows) * 1
    d["y"] = d.x0 - d.x2 + d.arm * (0.5 + 0.7 * d.x1) + rng.normal(size=300)
    truth = pd.Series({"arm": 0.5, "arm:x1": 0.7, "arm:x3": 0.0})
    limits = iq.DebiasedLasso(formula, d, coefficients=truth.index).fit().conf_int()
    return {f"coverage of {name}": covers(limits.loc[[name]], truth[name]) for name in truth.index}


def run(scenario, rng):
    study, setting = scenario
    return {study.__name__: study(setting, rng)}


if __name__ == "__main__":
    settings = {
        empty_cells: (40, 100),
        propensity_column: (100, 300),
        small_arm: (40,),
    }
    scenarios = {f"{f.__name__} {each}": (f, each) for f in settings for each in settings[f]}
    table = iq.simulate.monte_carlo(run, scenarios, trials=TRIALS, n_jobs=-1).table
    print(table.drop(columns=["method", "trials"]).round(3).to_string(index=False))
    cells = table.set_index(["scenario", "metric"]).estimate
    metrics = cells.index.get_level_values("metric")
    by_default = cells[metrics.str.contains("coverage")]
    mistakes = cells[metrics.isin(["taken as infeasible", "right one refused"])]
    report(
        {
            "94–96% by default": outside(by_default, *COVERAGE),
            "a wrong decision in under 0.5%": outside(mistakes, high=0.005),
        }
    )
