"""Simulate a SMART in leukaemia. Run this file to write remission.csv beside it."""

from pathlib import Path

import numpy as np
import pandas as pd


def simulate(size: int = 500, seed: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    age = np.clip(rng.normal(62, 10, size), 30, 88).round().astype(int)
    decades, (first, second) = (age - 62) / 10, rng.choice([-1, 1], (2, size))

    # Intensive induction (+1) brings more remissions, but the old tolerate it badly.
    death = rng.exponential(size=size) / (0.07 * np.exp(0.2 * decades + 0.45 * first * decades))
    remits = rng.random(size) < 0.68 + 0.06 * first
    remission = np.where(remits, rng.uniform(1, 4, size).round(1), np.inf)
    residual = 1 * (rng.random(size) < 0.45)
    # Maintenance (+1) helps those with residual disease, and harms the rest a little.
    log_hazard = 0.2 * decades + 0.3 * first * decades + 0.6 * residual
    log_hazard += second * (0.2 - 0.8 * residual)
    later_death = remission + rng.exponential(size=size) / (0.025 * np.exp(log_hazard))
    death = np.where(remission < death, later_death, death)

    # Some move away, and the trial closes 30 to 66 months after a patient enters.
    last_seen = np.minimum(rng.exponential(150, size), rng.uniform(30, 66, size))
    is_due = remission < np.minimum(death, last_seen)
    declines = is_due & (rng.random(size) < 0.1)
    last_seen = np.where(declines, remission, last_seen)
    maintenance = pd.Series(np.where(second > 0, "maintenance", "observation"))
    return pd.DataFrame(
        {
            "age": age,
            "A1": np.where(first > 0, "intensive", "standard"),
            "remission_month": np.where(is_due, remission, np.nan),
            "residual_disease": np.where(is_due, residual, np.nan),
            "A2": maintenance.where(is_due & ~declines),
            "months": np.minimum(death, last_seen).round(2),
            "died": 1 * (death <= last_seen),
        }
    )


if __name__ == "__main__":
    simulate().to_csv(Path(__file__).with_name("remission.csv"), index=False)
