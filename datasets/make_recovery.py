"""Simulate a SMART in alcohol dependence. Run this file to write recovery.csv beside it."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit


def simulate(size: int = 800, seed: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    severity, distance = rng.normal(size=size).round(2), rng.gamma(3, 5, size).round()
    far, (first, second) = (distance - 15) / 9, rng.choice([-1, 1], (2, size))
    responds = rng.random(size) < expit(-0.4 - 0.5 * severity + 0.2 * first)
    craving = (0.5 * severity + rng.normal(size=size)).round(2)

    # Counselling (+1) suits the more severe, and stepping up (+1) those who crave.
    later = np.where(responds, 12, -3 * craving + second * (1 + 5 * craving))
    y = 50 - 5 * severity - 5 * far + first * (3.5 + 3 * severity) + later + rng.normal(0, 10, size)

    # Those who live far away leave more often, and would have done worse.
    leaves = ~responds & (rng.random(size) < expit(-1.8 + 0.7 * far))
    is_lost = leaves | (rng.random(size) < expit(-1.1 + 0.9 * far + 0.3 * first))
    reason = np.where(rng.random(size) < expit(far), "travel", "withdrew")
    # Those who go on to do badly often skip the questionnaire on craving.
    skips = rng.random(size) < expit(-1.2 - (y - 50) / 10)
    return pd.DataFrame(
        {
            "severity": severity,
            "distance": distance.astype(int),
            "A1": np.where(first > 0, "counselling", "app"),
            "R": 1 * responds,
            "craving": np.where(responds | leaves | skips, np.nan, craving),
            "A2": pd.Series(np.where(second > 0, "step up", "continue")).mask(responds | leaves),
            "y": np.where(is_lost, np.nan, y.round(1)),
            "reason": pd.Series(reason).where(is_lost),
        }
    )


if __name__ == "__main__":
    simulate().to_csv(Path(__file__).with_name("recovery.csv"), index=False)
