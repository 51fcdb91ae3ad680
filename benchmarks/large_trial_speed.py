"""The default summary, interval, plot and report of a large trial, as multiples of its fit."""

import tempfile
from functools import partial
from pathlib import Path

import fit_speed
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from measure import best_seconds, outside, report

import iqlearn as iq


def fit_q(trial: pd.DataFrame) -> iq.QLearningResults:
    formulas = [fit_speed.STAGE1["main"], fit_speed.STAGE2]
    return iq.QLearning(formulas, trial, treatments=("A1", "A2")).fit()


def multiples(learn, trial: pd.DataFrame, page: Path, repeats: int) -> dict[str, float]:
    """Each task starts from a fresh fit, whose time is then taken off."""
    tasks = {
        "summary": lambda: learn(trial).summary(),
        "effect": lambda: learn(trial).effect_conf_int(trial[:5]),
        "plot": lambda: plt.close(learn(trial).plot_rule("score")),
        "report": lambda: learn(trial).report(page),
    }
    (fit,) = best_seconds(partial(learn, trial), repeats=5)
    others = best_seconds(*tasks.values(), repeats=repeats)
    return {"fit, in seconds": fit, **dict(zip(tasks, np.array(others) / fit - 1, strict=True))}


if __name__ == "__main__":
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for size, repeats in ((100_000, 3), (1_000_000, 1)):
            trial = fit_speed.make_trial(size)
            # With no effects the folds disagree most, so the learned value takes the most splits.
            noise = trial.assign(y=np.random.default_rng(1).normal(size=size))
            for effects, data in (("clear", trial), ("none", noise)):
                for name, learn in (("IQ", fit_speed.fit), ("Q", fit_q)):
                    rows[size, effects, name] = multiples(learn, data, Path(folder, "a"), repeats)
    table = pd.DataFrame(rows).T
    print(table.round(2).to_string())
    report(
        {
            "at most 15 fits": outside(table[["summary", "effect", "plot"]], high=15),
            "a report in at most 100": outside(table.report, high=100),
        }
    )
