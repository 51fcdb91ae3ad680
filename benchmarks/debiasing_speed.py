"""DebiasedOLS against statsmodels, and DebiasedLasso against scikit-learn's LassoCV."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from debiased_lasso_coverage import two_batches
from measure import best_seconds, peak_megabytes, report
from sklearn.linear_model import LassoCV

import iqlearn as iq

NAMES = [f"x{j}" for j in range(1, 11)]
FORMULA = "y ~ " + " + ".join(NAMES)


def debiased(log: pd.DataFrame) -> pd.Series:
    return iq.DebiasedOLS(FORMULA, log).fit().bse


def least_squares(log: pd.DataFrame) -> pd.Series:
    return smf.ols(FORMULA, log).fit().bse


if __name__ == "__main__":
    rows = {}
    for size in (100_000, 1_000_000):
        log = pd.DataFrame(np.random.default_rng(0).normal(size=(size, 11)), columns=[*NAMES, "y"])
        ours = partial(debiased, log)
        seconds, baseline = best_seconds(ours, partial(least_squares, log), repeats=5)
        rows[size] = {"seconds": seconds, "ratio": seconds / baseline, "MB": peak_megabytes(ours)}
    table = pd.DataFrame(rows).T
    print(table.round(2))

    wide = two_batches(1_000, 600, 0)[0]()
    seconds, baseline = best_seconds(
        lambda: iq.DebiasedLasso("y ~ .", wide, batch="batch").fit().bse,
        lambda: LassoCV().fit(wide.filter(like="x"), wide.y),
        repeats=5,
    )
    print(f"All 600 coefficients: {seconds:.2f} s, {seconds / baseline:.2f} times LassoCV")
    report(
        {
            "at most 1.5 times statsmodels": table.ratio.iloc[-1] <= 1.5,
            "memory linear in n": table.MB.iloc[-1] <= 11 * table.MB.iloc[0],
            "at most twice LassoCV": seconds <= 2 * baseline,
        }
    )
