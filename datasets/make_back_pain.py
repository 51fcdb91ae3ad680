"""Simulate a SMART in chronic back pain. Run this file to write back_pain.csv beside it."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit


def simulate(size: int = 362, seed: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    age, is_female = rng.normal(52, 11, size).round(), rng.random(size) < 0.55
    years, is_depressed = rng.lognormal(1, 0.8, size).round(1), rng.random(size) < 0.35
    first, second = rng.choice([-1, 1], (2, size))
    usual = 50 + 0.15 * (age - 52) + 4 * is_depressed + rng.normal(0, 8, size)

    # Exercise (+1) helps most, except for the depressed; then combining (+1) beats switching.
    early = -8 - first * (3 - 5 * is_depressed) + rng.normal(0, 4, size)
    responds = rng.random(size) < expit(-0.4 - (early + 9) / 4)
    late = np.where(responds, -1, -3 - 2 * second)
    pain = usual + np.array([0 * early, early, early + late / 2, early + late])
    pain = np.clip(pain + rng.normal(0, 6, (4, size)), 0, 100).round()

    # Those in more pain leave more often.
    leaves = rng.random((2, size)) < expit(-2.7 + (pain[1:3] - 40) / 15)
    pain[2, leaves[0]] = pain[3, leaves.any(axis=0)] = np.nan
    reason = pd.Series(rng.choice(["no benefit", "moved away"], size, p=[0.7, 0.3]))
    return pd.DataFrame(
        {
            "age": age.astype(int),
            "sex": np.where(is_female, "female", "male"),
            "years": years,
            "depressed": np.where(is_depressed, "yes", "no"),
            "A1": np.where(first > 0, "exercise", "CBT"),
            "R": 1 * responds,
            "A2": pd.Series(np.where(second > 0, "combine", "switch")).mask(responds),
            **dict(zip(["pain0", "pain8", "pain16", "pain24"], pain, strict=True)),
            "reason": reason.where(leaves.any(axis=0)),
        }
    )


if __name__ == "__main__":
    simulate().to_csv(Path(__file__).with_name("back_pain.csv"), index=False)
