"""IQ-learning's intervals for Q1 and for the stage-1 effect, in the effect-size study.

python benchmarks/iq_coverage.py [TRIALS]
"""

import sys
from itertools import product

import numpy as np
import pandas as pd
from measure import COVERAGE, covers, outside, report, width

import iqlearn as iq

TRIALS, REPS, PATIENTS = int([*sys.argv, 1000][1]), 500, 10
EFFECTS = (0, 0.1, 0.25, 0.5, 1, 2, 4)


def run_trial(scenario: tuple[float, int], rng: np.random.Generator) -> dict:
    effect, size = scenario
    model = iq.simulate.EffectSizeModel(effect)
    stage2 = iq.fit_stage2(model.stage2, model.sample(size, rng), treatments=("A1", "A2"))
    main, mean = stage2.fit_main(model.stage1), stage2.fit_contrast_mean(model.stage1)
    variances = {"constant": mean.fit_variance(), "modelled": mean.fit_variance(model.stage1)}
    patients = model.baseline(PATIENTS, rng)
    truth = model.q1(patients).to_numpy()
    options = {"reps": REPS, "rng": int(rng.integers(2**32))}
    results = {}
    for variance, density in product(variances, ("normal", "empirical")):
        fit = iq.combine(main, variances[variance], density=density)
        default = fit.q_conf_int(patients, **options)
        measures = {
            "Q1": covers(default, truth),
            "effect": covers(fit.effect_conf_int(patients, **options), np.diff(truth)),
            "width": width(default),
            "basic width": width(fit.q_conf_int(patients, method="basic", **options)),
        }
        if size == 250 and effect >= 0.5:
            measures["Wald"] = covers(fit.q_conf_int(patients, method="wald"), truth)
        results[f"{variance}, {density}"] = measures
    return results


def run(size: int) -> pd.DataFrame:
    scenarios = {effect: (effect, size) for effect in EFFECTS}
    table = iq.simulate.monte_carlo(run_trial, scenarios, trials=TRIALS, n_jobs=-1).table
    wide = table.pivot(index=["scenario", "method"], columns="metric", values="estimate")
    error = table[table.metric.isin(["Q1", "effect"])].mc_error.max()
    print(f"n = {size}; Monte Carlo errors of coverage up to {error:.4f}")
    wide["over basic"] = wide["width"] / wide.pop("basic width")
    print(wide.round(3).to_string(), flush=True)
    return wide


if __name__ == "__main__":
    table = pd.concat({size: run(size) for size in (250, 100)})
    report(
        {
            "94–96% by default": outside(table[["Q1", "effect"]], *COVERAGE),
            "94–96% by Wald, for a clear effect in a large trial": outside(table.Wald, *COVERAGE),
            "at most 10% wider than basic": outside(table["over basic"], high=1.1),
        }
    )
