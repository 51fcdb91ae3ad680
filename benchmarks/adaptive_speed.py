"""DebiasedGLM against statsmodels, and the growth of AdaptiveExperiment's time and memory."""

from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from debiasing_speed import FORMULA, NAMES
from measure import best_seconds, outside, peak_megabytes, report

import iqlearn as iq


def glm_ratio(log, family, theirs):
    ours, baseline = best_seconds(
        lambda: iq.DebiasedGLM(FORMULA, log, family=family).fit().bse,
        lambda: smf.glm(FORMULA, log, family=theirs).fit().bse,
        repeats=2,
    )
    return {"seconds": ours, "ratio": ours / baseline}


def ten_arms(size, rng):
    chances = np.repeat(rng.dirichlet(np.full(10, 20), size // 100), 100, axis=0)
    arms = (rng.random((size, 1)) > chances[:, :-1].cumsum(axis=1)).sum(axis=1)
    log = pd.DataFrame(chances).add_prefix("p")
    return log.assign(arm=arms, y=rng.normal(size=size), batch=np.arange(size) // 100)


def analyse(log, options):
    fit = iq.AdaptiveExperiment("y ~ 1", log, treatment="arm", **options).fit()
    return fit.arms(), fit.confidence_sequence(1, 0)


if __name__ == "__main__":
    rng, size = np.random.default_rng(0), 1_000_000
    log = pd.DataFrame(rng.normal(size=(size, 10)), columns=NAMES)
    events, counts = (
        rng.random(size) < 1 / (1 + np.exp(1 - log.x1)),
        rng.poisson(np.exp(log.x1 / 2)),
    )
    glms = {
        "binomial": glm_ratio(log.assign(y=1 * events), "binomial", sm.families.Binomial()),
        "poisson": glm_ratio(log.assign(y=counts), "poisson", sm.families.Poisson()),
    }
    glms = pd.DataFrame(glms).T
    print(glms.round(2))

    logged, rows = {"propensity": {arm: f"p{arm}" for arm in range(10)}}, {}
    routes = {"by row": logged, "by batch": {**logged, "batch": "batch"}, "no probabilities": {}}
    logs = ten_arms(size // 10, rng), ten_arms(size, rng)
    for name, options in routes.items():
        tasks = [partial(analyse, each, options) for each in logs]
        (small, large), (least, most) = best_seconds(*tasks, repeats=2), map(peak_megabytes, tasks)
        rows[name] = {
            "seconds": large,
            "MB": most,
            "time grows": large / small,
            "MB grow": most / least,
        }
    table = pd.DataFrame(rows).T
    print(table.round(1))
    goals = {
        "at most 3 times statsmodels' GLM": outside(glms.ratio, high=3),
        "ten times the rows take at most 13 times as much": outside(
            table.filter(like="grow"), high=13
        ),
        "under 1 GB": outside(table.MB, high=1000),
    }
    report(goals)
