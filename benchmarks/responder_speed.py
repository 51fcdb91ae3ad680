"""An interval in the responder design, against a statsmodels loop on ready arrays."""

import numpy as np
import pandas as pd
from measure import best_seconds, outside, report
from real_designs import NEW, Responders, learn
from statsmodels.discrete.discrete_model import Logit
from statsmodels.regression.linear_model import OLS

REPS = 1_000


def statsmodels_loop(data, kind: str):
    """Only the regressions: no Q-values and no quantiles."""
    x, first, z, second, y = (data[name].to_numpy() for name in ("x", "A1", "z", "A2", "y"))
    baseline = np.column_stack([np.ones(len(x)), x, first, first * x])
    main, contrast = np.column_stack([baseline, z]), np.column_stack([np.ones(len(x)), z])
    design, eligible = np.hstack([main, second[:, None] * contrast]), data.R.to_numpy() == 0

    def run() -> None:
        for rows in np.random.default_rng(0).integers(len(y), size=(REPS, len(y))):
            some, others = rows[eligible[rows]], rows[~eligible[rows]]
            coef = OLS(y[some], design[some]).fit().params
            effect, gap = main[some] @ coef[:5], contrast[some] @ coef[5:]
            if kind == "Q":
                OLS(
                    np.append(effect + abs(gap), y[others]), baseline[np.append(some, others)]
                ).fit()
                continue
            OLS(effect, baseline[some]).fit()
            OLS(gap, baseline[some]).fit().resid.std()
            OLS(y[others], baseline[others]).fit()
            Logit(eligible[rows], baseline[rows]).fit(disp=False)

    return run


def speed_up(kind: str) -> float:
    data = Responders().sample(300, 0)
    fit = learn(kind, data)
    ours, loop = best_seconds(
        lambda: fit.q_conf_int(NEW, reps=REPS), statsmodels_loop(data, kind), repeats=7
    )
    print(f"{kind}-learning: {1e3 * ours:.0f} ms, {loop / ours:.1f} times faster than the loop")
    return loop / ours


if __name__ == "__main__":
    ratios = pd.Series({kind: speed_up(kind) for kind in ("IQ", "Q")})
    report({"10 times faster than the loop": outside(ratios, low=10)})
