"""Q-learning's intervals in the nine non-regular examples, and its error beside IQ-learning's."""

import numpy as np
import pandas as pd
from measure import COVERAGE, covers, outside, report, width

import iqlearn as iq

TRIALS, REPS = 2_000, 1_000
METHODS = {"default": {}, "xi = 0.1": {"xi": 0.1}, "aci": {"method": "aci", "reps": 200}}
PATIENTS = pd.DataFrame({"X1": [-1, 1]})


def run_trial(scenario: tuple, rng: np.random.Generator) -> dict:
    model, coefficient, q1 = scenario
    data = model.sample(150, rng)
    fit = iq.QLearning([model.stage1, model.stage2], data, treatments=("A1", "A2")).fit()
    shared = {"reps": REPS, "rng": int(rng.integers(2**32))}
    results = {}
    for name, options in METHODS.items():
        limits = fit.stage(1).conf_int(**shared | options).loc[["A1"]]
        results[name] = {"coverage": covers(limits, coefficient), "width": width(limits)}
    results["default"]["Q1 coverage"] = covers(fit.q_conf_int(PATIENTS, **shared), q1)
    return results


if __name__ == "__main__":
    scenarios = {
        name: (model, model.treatment_coefficient, model.q1(PATIENTS).to_numpy())
        for name, model in iq.simulate.nine_examples().items()
    }
    table = iq.simulate.monte_carlo(run_trial, scenarios, trials=TRIALS, n_jobs=-1).table
    wide = table.pivot(index="scenario", columns=["method", "metric"], values="estimate")
    print(wide.round(3).to_string(), f"\nMonte Carlo errors up to {table.mc_error.max():.4f}")

    model = iq.simulate.EffectSizeModel(1)
    study = iq.simulate.compare_learners({1: model}, intervals=False, n_jobs=-1)
    errors = study.table.query("metric == 'squared error'").set_index("method").estimate
    ratio = errors["Q-learning"] / errors["IQ-learning"]
    print(study, f"\nQ-learning's squared error is {ratio:.1f} times IQ-learning's")
    report(
        {
            "94–96%": outside(wide["default"].filter(like="coverage"), *COVERAGE),
            "mean width at most 0.46": outside(wide["default", "width"], high=0.46),
            "over five times the error": ratio > 5,
        }
    )
