"""Real SMARTs: convergence at large n, coverage at n = 300, and the honesty of cross-fitting."""

import sys

import designs
import numpy as np
import pandas as pd
from designs import OPTIONS, STAGE1, STAGE2, Responders
from measure import COVERAGE, covers, outside, report

import iqlearn as iq

TRIALS, LARGE = int([*sys.argv, 1000][1]), 1_000_000
NEW = pd.DataFrame({"x": [-1.5, -0.5, 0.5, 1.5]})
FIXED = [(first, second) for first in (-1, 1) for second in (-1, 1)]


def learn(kind: str, data: pd.DataFrame, **options):
    if kind == "Q":
        return iq.QLearning([STAGE1, STAGE2], data, **OPTIONS | options).fit()
    return iq.IQLearning(STAGE2, data, main=STAGE1, **OPTIONS | options).fit()


def convergence() -> pd.Series:
    """The largest error in Q1."""
    errors = {}
    for kind in ("IQ", "Q"):
        for dropout in (False, True):
            design = Responders(linear=kind == "Q", dropout=dropout)
            data, truth = design.sample(LARGE, 0), design.q1(NEW.x)
            name = f"{kind}, responders, {data.y.isna().mean():.0%} missing"
            errors[name] = learn(kind, data).predict(NEW) - truth
        errors[f"{kind}, complete cases"] = (
            learn(kind, data.dropna(subset="y")).predict(NEW) - truth
        )
    arms = learn("IQ", designs.three_arms(LARGE, 0), eligible=None)
    errors["IQ, three arms"] = arms.predict(NEW) - designs.three_arms_q1(NEW.x)
    stages = iq.QLearning(data=designs.three_stages(LARGE, 0), **designs.THREE_STAGES).fit()
    errors["Q, three stages"] = stages.predict(NEW) - designs.three_stages_q1(NEW.x)
    return pd.Series({name: error.abs().max(axis=None) for name, error in errors.items()})


def holds(value: iq.Value, truth: float) -> bool:
    lower, upper = value.conf_int()
    return lower <= truth <= upper


def run_trial(scenario: dict, rng: np.random.Generator) -> dict:
    results = {}
    for kind, (design, truths) in scenario.items():
        fit = learn(kind, design.sample(300, rng), cluster="site" if design.cluster_size else None)
        fixed = [
            holds(fit.value(regime), truth) for regime, truth in zip(FIXED, truths, strict=True)
        ]
        results[kind] = {
            "fixed": np.mean(fixed),
            "learned": holds(fit.value(rng=rng), design.value(fit)),
        }
        if not design.binary:
            results[kind]["Q1"] = covers(fit.q_conf_int(NEW, reps=400, rng=rng), design.q1(NEW.x))
    return results


def run_noise(size: int, rng: np.random.Generator) -> dict:
    fit = learn("IQ", Responders().sample(size, rng).assign(y=rng.normal(size=size)))
    values = {"cross-fitted": fit.value(rng=rng), "in sample": fit.value(cross_fit=False)}
    return {
        name: {"mean": each.estimate, "coverage": holds(each, 0)} for name, each in values.items()
    }


def scenario(**options) -> dict:
    both = {kind: Responders(linear=kind == "Q", **options) for kind in ("IQ", "Q")}
    return {kind: (each, [each.value(regime) for regime in FIXED]) for kind, each in both.items()}


if __name__ == "__main__":
    errors = convergence()
    print(errors.round(3).to_string(), flush=True)
    scenarios = {
        "responders": scenario(),
        "dropout": scenario(dropout=True),
        "0/1 outcome": scenario(binary=True),
        "30 clusters": scenario(cluster_size=10),
    }
    table = iq.simulate.monte_carlo(run_trial, scenarios, trials=TRIALS, n_jobs=-1).table
    wide = table.pivot(index=["scenario", "method"], columns="metric", values="estimate")
    print(wide.round(3), f"\nMonte Carlo errors up to {table.mc_error.max():.4f}")
    noise = iq.simulate.monte_carlo(run_noise, {"pure noise": 300}, trials=TRIALS, n_jobs=-1)
    print(noise)
    honest = noise.table.query("method == 'cross-fitted'").set_index("metric")
    is_biased = errors.index.str.contains("complete")
    report(
        {
            "Q1 converges to within 0.02": outside(errors[~is_biased], high=0.02),
            "complete cases do not": outside(errors[is_biased], low=0.1),
            "94–96% for Q1 and values": outside(wide, *COVERAGE),
            "94–96% for a regime learned from noise": outside(
                honest.estimate[["coverage"]], *COVERAGE
            ),
            "which is worth zero": abs(honest.estimate["mean"]) < 3 * honest.mc_error["mean"],
        }
    )
