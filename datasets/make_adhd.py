"""Simulate a SMART in ADHD. Run this file to write adhd.csv beside it."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit


def simulate(size: int = 300, seed: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    odd, prior = 1 * (rng.random(size) < 0.4), 1 * (rng.random(size) < 0.3)
    severity = rng.normal(size=size).round(2)
    first, second = rng.choice([-1, 1], (2, size))

    # Medication (+1) suits children who have had it before, and behavioural therapy the others.
    fit = first * (0.9 * prior - 0.4)
    responds = rng.random(size) < expit(-0.5 - 0.4 * severity + 0.6 * fit)
    adheres = 1 * (rng.random(size) < expit(0.2 - 0.3 * odd + 0.3 * first))
    # Intensifying (+1) helps those who adhere to their first treatment; augmenting helps the rest.
    later = 0.3 * adheres + second * (adheres - 0.5)
    mean = 3 - 0.3 * odd - 0.4 * severity + 0.7 * fit + np.where(responds, 1, later)
    y = (mean + rng.normal(0, 0.9, size)).round(2)

    stays = rng.random(size) < expit(2.2 - 0.5 * severity + 0.6 * adheres * ~responds)
    return pd.DataFrame(
        {
            "odd": odd,
            "severity": severity,
            "prior_medication": prior,
            "A1": np.where(first > 0, "medication", "therapy"),
            "R": 1 * responds,
            "adherence": np.where(responds, np.nan, adheres),
            "A2": pd.Series(np.where(second > 0, "intensify", "augment")).mask(responds),
            "y": np.where(stays, y, np.nan),
        }
    )


if __name__ == "__main__":
    simulate().to_csv(Path(__file__).with_name("adhd.csv"), index=False)
