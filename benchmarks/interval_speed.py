"""The batched bootstrap against a statsmodels loop, and intervals at large n.

Pass the path of R iqLearn's bmiData as a CSV to use it; the default is a simulated trial of the
same size, with the same formulas.
"""

import sys

import numpy as np
import pandas as pd
import patsy
from fit_speed import fit, make_trial
from measure import best_seconds, peak_megabytes, report
from statsmodels.regression.linear_model import OLS

import iqlearn as iq

REPS = 1_000
STAGE2 = "y ~ gender + parent_BMI + month4_BMI + A2 * (parent_BMI + month4_BMI)"
BASELINE = "~ gender + race + parent_BMI + baseline_BMI"
STAGE1 = {
    "main": f"{BASELINE} + A1 * (gender + parent_BMI)",
    "contrast_mean": f"{BASELINE} + A1 * (gender + parent_BMI + baseline_BMI)",
    "contrast_variance": f"{BASELINE} + A1 * (parent_BMI + baseline_BMI)",
}


def bmi_trial() -> pd.DataFrame:
    if len(sys.argv) > 1:
        trial = pd.read_csv(sys.argv[1])
    else:
        trial = iq.load_dataset("weight_loss")[:210]
        trial = trial.assign(gender=1 * (trial.gender == "male"), race=1 * (trial.race == "white"))
    return trial.assign(y=100 * (1 - trial.month12_BMI / trial.baseline_BMI))


def statsmodels_loop(trial: pd.DataFrame):
    """Only the four regressions, on ready arrays: no Q-values and no quantiles."""
    coded = trial.assign(**{name: 2.0 * (trial[name] == "MR") - 1 for name in ("A1", "A2")})
    outcome, design = patsy.dmatrices(STAGE2, coded, return_type="dataframe")
    in_contrast = design.columns.str.contains("A2")
    y, x, second = outcome.to_numpy()[:, 0], design.to_numpy(), coded.A2.to_numpy()
    main, mean, variance = (np.asarray(patsy.dmatrix(each, coded)) for each in STAGE1.values())

    def run() -> None:
        for rows in np.random.default_rng(0).integers(len(y), size=(REPS, len(y))):
            terms = x[rows]
            coef = OLS(y[rows], terms).fit().params
            OLS(terms @ (coef * ~in_contrast), main[rows]).fit()
            resid = OLS(second[rows] * (terms @ (coef * in_contrast)), mean[rows]).fit().resid
            OLS(np.log(resid**2), variance[rows]).fit()

    return run


if __name__ == "__main__":
    trial = bmi_trial()
    small = iq.IQLearning(
        STAGE2, trial, treatments=("A1", "A2"), pseudo_outcome="fitted", **STAGE1
    ).fit()
    ours, loop = best_seconds(
        lambda: small.q_conf_int(trial[:5], reps=REPS), statsmodels_loop(trial), repeats=15
    )
    print(f"BMI model: {1e3 * ours:.1f} ms, {loop / ours:.1f} times faster than the loop")

    trial = make_trial(100_000)
    large = fit(trial)
    (seconds,) = best_seconds(lambda: large.q_conf_int(trial[:5], reps=REPS), repeats=1)
    memory = peak_megabytes(lambda: fit(trial).q_conf_int(trial[:20_000], reps=REPS))
    print(f"n = 100,000: {seconds:.1f} s for 5 patients; {memory:.0f} MB with the fit, for 20,000")

    trial = make_trial(1_000_000)
    huge = fit(trial)
    fitting, first, second = best_seconds(
        lambda: fit(trial).predict(),
        lambda: huge.q_conf_int(method="wald"),
        lambda: huge.q_conf_int(stage=2),
    )
    print(f"A million Wald intervals over the fit and its Q-values ({fitting:.2f} s):", end=" ")
    print(f"{first / fitting:.2f} at stage 1, {second / fitting:.2f} at stage 2")
    report(
        {
            "25 times faster than the loop": loop / ours >= 25,
            "under 1 GB": memory < 1_000,
            "Wald within twice the fit": max(first, second) <= 2 * fitting,
        }
    )
