"""Bias and coverage with imputation, dropout models, shifts and doubly robust rules.

    python benchmarks/incomplete_coverage.py [TRIALS] [DESIGN ...]

Bias is the largest over a target's quantities, in standard deviations of the estimate. That of
imputation is measured against the fit to the same trial without gaps, which takes out most noise.
"""

import sys
import warnings
from functools import partial

import incomplete_designs as designs
import numpy as np
import pandas as pd
from hard_designs import limits
from joblib import Parallel, delayed
from measure import outside, report

import iqlearn as iq

NEW = pd.DataFrame(
    {"x1": [-1.0, 0, 1], "site": [*designs.SITES], "A1": [1, -1, 1], "x2": [1.0, -1, 0]}
)
REPS = 400


def imputed(rng, effect, n=300):
    whole, gaps = designs.gaps(n, rng, effect)
    options = {"treatments": designs.TREATMENTS, "main": designs.GAPS[0], "rng": rng}
    fit = iq.IQLearning(designs.GAPS[1], gaps, missing="impute", **options).fit()
    ideal = iq.IQLearning(designs.GAPS[1], whole, **options).fit()
    q1, last = designs.gaps_q1(NEW, effect), fit.stage(2)
    coefficients = {"x2": 0.5, "A2": 0.2 * effect, "A2:x2": 0.8 * effect, "site[T.north]": 0.6}
    coefficients |= {"site[T.west]": -0.4, "A1:site[T.north]": 0.3}
    table = last.conf_int().assign(estimate=last.params).loc[[*coefficients]]
    effects = 2 * effect * (0.2 + 0.8 * NEW.x2)
    ideal_q1, ideal_q2 = (ideal.predict(NEW, stage=stage).to_numpy() for stage in (1, 2))
    found = {
        "stage-2 coefficients": (
            table,
            [*coefficients.values()],
            ideal.stage(2).params[table.index],
        ),
        "stage-2 effect": (fit.effect_conf_int(NEW, stage=2), effects, np.diff(ideal_q2)),
        "Q1": (fit.q_conf_int(NEW, reps=REPS), q1, ideal_q1),
        "stage-1 effect": (fit.effect_conf_int(NEW, reps=REPS), np.diff(q1), np.diff(ideal_q1)),
    }
    return {name: np.c_[limits(*own), np.ravel(whole)] for name, (*own, whole) in found.items()}


def imputed_q(rng, effect):
    """With a zero effect, Q-learning's linear model is right too."""
    whole, gaps = designs.gaps(300, rng, effect)
    options = {"treatments": designs.TREATMENTS, "rng": rng}
    fit = iq.QLearning(designs.GAPS, gaps, missing="impute", **options).fit()
    ideal = iq.QLearning(designs.GAPS, whole, **options).fit()
    q1 = limits(fit.q_conf_int(NEW, reps=REPS), designs.gaps_q1(NEW, effect))
    value = limits(fit.value((1, 1)), 0.45 + 0.44 * effect)
    return {
        "Q1": np.c_[q1, ideal.predict(NEW).stack()],
        "value": np.c_[value, ideal.value((1, 1)).estimate],
    }


def imputed_responders(rng):
    """It played no part in the choice of method."""
    whole, gaps = designs.responder_gaps(400, rng)
    fit = iq.IQLearning(data=gaps, missing="impute", rng=rng, **designs.RESPONDERS).fit()
    ideal, new = (
        iq.IQLearning(data=whole, **designs.RESPONDERS).fit(),
        NEW.assign(smoker=NEW.x1 > 0),
    )
    truth = pd.Series({"smoker[T.True]": 0.7, "log(level)": 0.4, "A2": 0.1, "A2:log(level)": 0.6})
    table = fit.stage2.conf_int().assign(estimate=fit.stage2.params).loc[truth.index]
    q1 = limits(fit.q_conf_int(new, reps=REPS), designs.responder_gaps_q1(new))
    return {
        "stage-2 coefficients": np.c_[limits(table, truth), ideal.stage2.params[truth.index]],
        "Q1": np.c_[q1, ideal.predict(new).stack()],
    }


def dropout(rng):
    shifts = (0.5, -1.0)
    data = designs.informative_dropout(400, rng, shifts)[1]
    options = {"eligible": {"A2": "R == 0"}, "dropout_model": "~ travel + A1"}
    fit = iq.QLearning(
        ["~ A1 + x", "y ~ A1 + x + A2"], data, treatments=("A1", "A2"), **options
    ).fit()
    found = fit.sensitivity(dict(zip((-1, 1), shifts, strict=True)), compare=((1, 1), (-1, 1)))
    q1 = 0.4 + 0.6 * 0.2 + np.array([-0.3, 0.3])
    return {
        "Q1": limits(fit.q_conf_int(data[:1].assign(x=0), reps=REPS), q1),
        "value": limits(fit.value((1, 1)), q1[1]),
        "shifted": limits(found.table, designs.shifted_truth(shifts)),
    }


def robust(rng, right, stages, effect=1.0):
    fit, rows = designs.confounded_fit(designs.confounded(400, rng, stages, effect), right), {}
    x = np.array([-1.0, 0, 1])
    new = pd.DataFrame({"x1": x, "x2": x, "x3": x, "A1": 0, "A2": 0})
    for stage, (constant, slope) in enumerate(designs.BLIPS[:stages], start=1):
        blip = (constant + slope * x) * (effect if stage == stages else 1)
        rows[f"stage-{stage} effect"] = limits(
            fit.effect_conf_int(new, stage=stage, reps=REPS), blip
        )
    return rows


def robust_arms(rng, right):
    fit = designs.three_arms_fit(designs.three_arms(400, rng), right)
    blips = np.column_stack([0.5 + NEW.x1, -0.3 - 0.6 * NEW.x1])
    return {"effects": limits(fit.effect_conf_int(NEW), blips)}


DESIGNS = {
    "imputed": partial(imputed, effect=1),
    "imputed_null": partial(imputed, effect=0),
    "imputed_small_paths": partial(imputed, effect=1, n=100),
    "imputed_q_null": partial(imputed_q, effect=0),
    "imputed_responders": imputed_responders,
    "dropout": dropout,
    "robust_null": partial(robust, right="propensity", stages=2, effect=0),
}
for model in ("propensity", "outcome"):
    DESIGNS[f"robust_{model}"] = partial(robust, right=model, stages=2)
    DESIGNS[f"robust_three_stages_{model}"] = partial(robust, right=model, stages=3)
    DESIGNS[f"robust_three_arms_{model}"] = partial(robust_arms, right=model)


def run_trial(design, trial: int) -> dict:
    warnings.simplefilter("ignore", iq.IQLearnWarning)
    return design(np.random.default_rng([1, trial]))


def study(design, trials: int) -> pd.DataFrame:
    results, table = (
        Parallel(n_jobs=-1)(delayed(run_trial)(design, each) for each in range(trials)),
        {},
    )
    for target in results[0]:
        estimate, lower, upper, truth, *ideal = np.moveaxis(
            [each[target] for each in results], -1, 0
        )
        covers = ((lower <= truth) & (truth <= upper)).mean(axis=1)
        bias = np.mean(estimate - (ideal[0] if ideal else truth), axis=0) / estimate.std(axis=0)
        needed = 2 * np.quantile(np.abs(estimate - truth), 0.95, axis=0)
        table[target] = {
            "covers": covers.mean(),
            "mc_error": covers.std() / np.sqrt(trials),
            "bias": np.abs(bias).max(),
            "width": np.median(np.median(upper - lower, axis=0) / needed),
        }
    return pd.DataFrame(table).T


if __name__ == "__main__":
    trials, names, tables = int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:], {}
    for name in names or DESIGNS:
        tables[name] = study(DESIGNS[name], trials)
        print(f"{name}\n{tables[name].round(3)}", flush=True)
    table = pd.concat(tables)
    goals = {"covers at least 93%": outside(table.covers, 0.93)}
    if len(biases := table.bias.filter(like="imputed")):
        goals["imputation's bias is under a tenth of an SD"] = outside(biases, high=0.1)
    report(goals)
