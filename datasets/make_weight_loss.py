"""Simulate the weight-loss trial. Run this file to write weight_loss.csv beside it."""

from pathlib import Path

import numpy as np
import pandas as pd


def simulate(size: int = 400, seed: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    female = rng.random(size) < 0.6
    race = rng.choice(["black", "other", "white"], size, p=[0.35, 0.2, 0.45])
    parent = np.clip(rng.normal(32, 5, size), 20, 50).round(1)
    baseline = np.clip(37 + 0.25 * (parent - 32) + rng.normal(0, 3.2, size), 28, 50).round(1)
    first, second = rng.choice([-1, 1], (2, size))

    # Meal replacement works better when parents are lighter, and its results vary more.
    early_loss = 1.8 + 0.2 * female + first * (0.15 - 0.09 * (parent - 32))
    month4 = (baseline - early_loss + np.exp(0.45 + 0.25 * first) * rng.normal(size=size)).round(1)

    # After four months, it is the better choice for those whose BMI is still high.
    main = 6 + 0.8 * female - 0.1 * (parent - 32) - 0.6 * (month4 - 35)
    contrast = 0.4 * (month4 - 35) - 0.15 * (parent - 32)
    percent_lost = main + second * contrast + rng.normal(0, 2.5, size)
    month12 = (baseline * (1 - percent_lost / 100)).round(1)
    return pd.DataFrame(
        {
            "gender": np.where(female, "female", "male"),
            "race": race,
            "parent_BMI": parent,
            "baseline_BMI": baseline,
            "A1": np.where(first > 0, "MR", "CD"),
            "month4_BMI": month4,
            "A2": np.where(second > 0, "MR", "CD"),
            "month12_BMI": month12,
            "y": (100 * (baseline - month12) / baseline).round(2),
        }
    )


if __name__ == "__main__":
    simulate().to_csv(Path(__file__).with_name("weight_loss.csv"), index=False)
