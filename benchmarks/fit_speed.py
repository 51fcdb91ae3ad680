"""Fitting and recommending for up to a million patients, against four statsmodels fits."""

import resource
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from measure import best_seconds, peak_megabytes, report

import iqlearn as iq

STAGE2 = "y ~ age + female + score + A1 + mid + A2 * (female + mid)"
STAGE1 = {
    "main": "~ age + female + score + A1 * score",
    "contrast_mean": "~ age + female + score + A1 * (female + score)",
    "contrast_variance": "~ age + score + A1 * score",
}


def make_trial(size: int) -> pd.DataFrame:
    """Treatments are numbers, which is the fastest case for statsmodels."""
    rng = np.random.default_rng(0)
    first, second = rng.choice([-1, 1], (2, size))
    score, female = rng.normal(size=size), rng.integers(2, size=size)
    mid = 0.6 * score - 0.3 * first + np.exp(0.3 * first) * rng.normal(size=size)
    y = 0.5 * mid + second * (0.2 - 0.4 * female + 0.8 * mid) + rng.normal(size=size)
    baseline = {"age": rng.normal(50, 10, size), "female": female, "score": score}
    return pd.DataFrame({**baseline, "A1": first, "mid": mid, "A2": second, "y": y})


def fit(trial: pd.DataFrame) -> iq.IQLearningResults:
    return iq.IQLearning(STAGE2, trial, treatments=("A1", "A2"), **STAGE1).fit()


def fit_and_recommend(trial: pd.DataFrame) -> None:
    result = fit(trial)
    result.recommend()
    result.recommend(stage=2)


def four_statsmodels_fits(trial: pd.DataFrame) -> None:
    for formula in (STAGE2, *(f"y {terms}" for terms in STAGE1.values())):
        smf.ols(formula, trial).fit()


if __name__ == "__main__":
    fit_and_recommend(make_trial(1_000_000))
    process_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    rows = {}
    for size in (100_000, 300_000, 1_000_000):
        trial = make_trial(size)
        ours = partial(fit_and_recommend, trial)
        seconds, baseline = best_seconds(ours, partial(four_statsmodels_fits, trial), repeats=5)
        rows[size] = {"seconds": seconds, "ratio": seconds / baseline, "MB": peak_megabytes(ours)}
    table = pd.DataFrame(rows).T
    growth = table.iloc[-1] / table.iloc[0]
    print(table.round(2), f"\nPeak of the whole process: {process_peak:.0f} MB")
    print(f"Ten times the rows: {growth.seconds:.1f} times the time, {growth.MB:.1f} the memory")
    report(
        {
            "no slower than four statsmodels fits": table.ratio.iloc[-1] <= 1,
            "about linear": max(growth.seconds, growth.MB) <= 15,
            "under 1.5 GB": process_peak < 1500,
        }
    )
