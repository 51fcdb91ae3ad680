"""Splines and boosting against a linear model, when the contrast mean is a wave."""

import numpy as np
import pandas as pd
from designs import wavy, wavy_q1
from measure import outside, report
from sklearn.ensemble import GradientBoostingRegressor

import iqlearn as iq

TRIALS = 20
NEW = pd.DataFrame({"x": np.linspace(-2, 2, 201)})
MEANS = {
    "linear": "~ x + A1",
    "spline": "~ A1 + bs(x, df=7)",
    "boosted": GradientBoostingRegressor(),
}


def run_trial(size: int, rng: np.random.Generator) -> dict:
    data, options = wavy(size, rng), {"treatments": ("A1", "A2"), "main": "~ x + A1"}
    fits = {
        name: iq.IQLearning("y ~ x + A2 * z", data, contrast_mean=mean, **options).fit()
        for name, mean in MEANS.items()
    }
    table = iq.compare(fits).table
    loss, score = table["Contrast-mean model"], table["Density log score"]
    return {
        name: {
            "squared error": np.mean((fit.predict(NEW).to_numpy() - wavy_q1(NEW.x)) ** 2),
            "preferred to linear": loss[name] < loss["linear"] and score[name] > score["linear"],
        }
        for name, fit in fits.items()
    }


if __name__ == "__main__":
    study = iq.simulate.monte_carlo(run_trial, {2_000: 2_000}, trials=TRIALS, n_jobs=-1)
    print(study)
    table = study.table.pivot(index="method", columns="metric", values="estimate")
    flexible = table.drop("linear")
    ratios = flexible["squared error"] / table["squared error"]["linear"]
    report(
        {
            "half the error": outside(ratios, high=0.5),
            "preferred by compare": outside(flexible["preferred to linear"], low=1),
        }
    )
