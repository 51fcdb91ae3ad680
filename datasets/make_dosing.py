"""Simulate a cohort on a stable anticoagulant dose. Run this file to write dosing.csv beside it."""

from pathlib import Path

import numpy as np
import pandas as pd


def simulate(size: int = 4_000, seed: int = 1) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    group = rng.choice(3, size, p=[0.25, 0.15, 0.6])
    age = np.clip(rng.normal(6, 1.4, size).round(), 2, 9).astype(int)
    height = rng.normal(np.array([162, 170, 171])[group], 9).round().astype(int)
    bmi = np.exp(rng.normal(np.log([23.5, 30, 28])[group], 0.18))
    weight = (bmi * (height / 100) ** 2).round(1)
    sensitive = rng.binomial(2, np.array([0.88, 0.1, 0.4])[group])
    slow = rng.choice(3, size, p=[0.76, 0.14, 0.1])
    inducer, amiodarone = rng.random(size) < 0.02, rng.random(size) < 0.06

    mean = 5.2 - 0.25 * age + 0.01 * height + 0.013 * weight - 0.8 * sensitive
    mean += np.array([0, -0.5, -1.0])[slow] - 0.2 * (group == 1) + inducer - 0.6 * amiodarone
    dose = np.maximum(mean + rng.normal(0, 1, size), 1) ** 2
    return pd.DataFrame(
        {
            "age_decades": age,
            "height_cm": height,
            "weight_kg": weight,
            "race": np.array(["asian", "black", "white"])[group],
            "vkorc1": np.array(["GG", "AG", "AA"])[sensitive],
            "cyp2c9": np.array(["*1/*1", "*1/*2", "*1/*3"])[slow],
            "enzyme_inducer": 1 * inducer,
            "amiodarone": 1 * amiodarone,
            "dose_mg_week": dose.round(1),
            "sqrt_dose": np.sqrt(dose.round(1)).round(3),
        }
    )


if __name__ == "__main__":
    simulate().to_csv(Path(__file__).with_name("dosing.csv"), index=False)
