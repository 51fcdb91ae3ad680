"""Simulated power and size at each planned sample size, and how long planning takes.

python benchmarks/planned_power.py [TRIALS] [PLAN ...]
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from incomplete_designs import gaps_q1
from measure import best_seconds, outside, report

import iqlearn as iq

USUAL = {"effect": 0.4, "response": 0.4}
CLUSTERS = {"cluster_size": 10, "icc": 0.05}
CELLS = {"means": [[0.4, -0.3, 0.1], [0.5, 0.5, 0.9]], "sds": [[1, 1.3, 1.1], [1, 1.2, 1]]}


class Tailoring(iq.simulate.TrialModel):
    stage1, stage2 = "~ A1 * x1", "y ~ A1 * x1 + A2 * x2"

    def baseline(self, n, rng):
        return pd.DataFrame({"x1": rng.normal(size=n)})

    def interim(self, history, rng):
        return history.assign(x2=history.x1 / 2 + 0.3 * history.A1 + rng.normal(size=len(history)))

    def mean_outcome(self, h):
        return h.x1 / 2 + 0.2 * h.A1 + 0.3 * h.A1 * h.x1 + h.x2 / 2 + h.A2 * (0.2 + 0.8 * h.x2)

    def q1(self, patients):
        return pd.DataFrame(gaps_q1(patients.assign(site="east")), patients.index, [-1, 1])


PLANS = {
    "first": ("first", USUAL),
    "second": ("second", USUAL),
    "regimes": ("regimes", USUAL),
    "all again": ("regimes", {**USUAL, "design": "all"}),
    "one arm": ("regimes", {**USUAL, "design": "one_arm"}),
    "baseline": ("regimes", {**USUAL, "correlation": 0.5}),
    "dropout": ("regimes", {**USUAL, "dropout": 0.2}),
    "binary": ("regimes", {"rates": (0.6, 0.4), "response": 0.4}),
    "cells": ("regimes", {**CELLS, "response": (0.3, 0.5)}),
    "clusters": ("regimes", USUAL | CLUSTERS),
    "clusters, first": ("first", {"effect": 0.5, "cluster_size": 20, "icc": 0.1, "dropout": 0.2}),
    "clusters, binary": ("second", {"rates": (0.5, 0.3), "response": 0.3, **CLUSTERS}),
    "clusters, second": (
        "second",
        {"effect": 0.7, "response": 0.5, "cluster_size": 15, "icc": 0.1},
    ),
    "large clusters, second": (
        "second",
        {"effect": 0.6, "response": 0.2, "cluster_size": 30, "icc": 0.05},
    ),
    "few clusters": ("regimes", {**USUAL, "effect": 0.5, "cluster_size": 50, "icc": 0.01}),
    "rare events": ("regimes", {"rates": (0.05, 0.2), "response": 0.4}),
    "best": ("best", USUAL),
    "best, cells": ("best", {**CELLS, "response": 0.35, "margin": 0.5, "power": 0.9}),
    "highest": ("best", {"effect": 0.2, "design": "all", "select": "highest"}),
    "small": ("regimes", {"effect": 0.8, "response": 0.4}),
    "small, allowed for": ("regimes", {"effect": 0.8, "response": 0.4, "small_sample": True}),
    "tailored": ("tailored", {"model": Tailoring(), "regret": 0.02, "n_jobs": -1}),
}

if __name__ == "__main__":
    trials, rows = int(sys.argv[1]) if sys.argv[1:] else 2000, {}
    for name in sys.argv[2:] or PLANS:
        aim, options = PLANS[name]
        plan = iq.sample_size(aim, **options)
        found = plan.simulate(trials, n_jobs=-1).table.groupby("metric").estimate.max()
        rows[name] = {
            "n": plan.n,
            "aim": options.get("power", 0.8),
            "expected": plan.power,
            **found,
        }
        if aim != "tailored":
            (rows[name]["seconds"],) = best_seconds(partial(iq.sample_size, aim, **options))
        print(name, {key: round(each, 3) for key, each in rows[name].items()}, flush=True)
    table = pd.DataFrame(rows).T
    goals = {
        "power is within three points of the aim": outside(table.power - table.aim, -0.03, 0.03),
        "size is at most 5% and two errors": outside(
            table["size"], 0, 0.05 + 2 * np.sqrt(0.0475 / trials)
        ),
        "planning takes under a second": outside(table.seconds, high=1),
    }
    report(goals)
