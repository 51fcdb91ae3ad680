"""Designs whose effect is large enough to matter, and small enough to escape a significance test.

Truths are exact or from quadrature. Each design returns, for each target, a row of estimate, lower,
upper and truth.
"""

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr

import iqlearn as iq

TWO = {"treatments": ("A1", "A2")}
RESPONDERS = {**TWO, "eligible": {"A2": "R == 0"}}
FIRST, SECOND = "~ x * A1", "y ~ x * A1 + z * A2"
NODES, MASS = np.polynomial.hermite_e.hermegauss(200)
MASS = MASS / MASS.sum()  # MASS @ f(NODES) is the mean of f(Z), for a standard normal Z


def coin(rng, n, p=0.5):
    return np.where(rng.random(n) < p, 1, -1)


def patient(**columns):
    return pd.DataFrame(columns, index=[0])


def of_value(value, truth):
    return value.estimate, *value.conf_int(), truth


def of_row(table, truth, row=0):
    return *table.iloc[row][["estimate", "lower", "upper"]], truth


def learn(learner, data, first=FIRST, second=SECOND, **options):
    if learner == "Q":
        return iq.QLearning([first, second], data, **{**TWO, **options}).fit()
    return iq.IQLearning(second, data, main=first, **{**TWO, **options}).fit()


def omitted_term(rng, effect=0.3, n=300, learner="IQ", outcome="continuous"):
    """The stage-2 formula leaves out A1, which has a moderate direct effect."""
    x, z, a1, a2 = rng.normal(size=n), rng.normal(size=n), coin(rng, n), coin(rng, n)
    mean = effect * a1 / 2 + 0.5 * z + a2 * (0.2 + 0.6 * z)
    y = 1 * (rng.random(n) < expit(mean)) if outcome == "binary" else mean + rng.normal(size=n)
    options = {"target": iq.Threshold(0)} if outcome == "threshold" else {}
    data = pd.DataFrame({"x": x, "z": z, "A1": a1, "A2": a2, "y": y})
    fit = learn(learner, data, second="y ~ z * A2", **options)
    scale = {"continuous": lambda v: v, "binary": expit, "threshold": ndtr}[outcome]
    best = 0.5 * NODES + np.abs(0.2 + 0.6 * NODES)
    truth = MASS @ (scale(best + effect / 2) - scale(best - effect / 2))
    return {"stage-1 effect": of_row(fit.effect_conf_int(patient(x=0.0), reps=200), truth)}


def omitted_term_binary(rng):
    return omitted_term(rng, effect=0.6, learner="Q", outcome="binary")


def omitted_term_threshold(rng):
    return omitted_term(rng, outcome="threshold")


def allocation_by_omitted_term(rng, effect=0.3, share=0.75, n=300):
    """The second allocation depends on A1, which the stage-2 formula leaves out."""
    x, z, a1 = rng.normal(size=n), rng.normal(size=n), coin(rng, n)
    a2 = coin(rng, n, np.where(a1 == 1, share, 1 - share))
    y = effect * a1 / 2 + 0.5 * z + 0.6 * a2 * z + rng.normal(size=n)
    fit = learn(
        "Q", pd.DataFrame({"x": x, "z": z, "A1": a1, "A2": a2, "y": y}), second="y ~ z * A2"
    )
    return {"stage-2 effect": of_row(fit.effect_conf_int(patient(x=0.0, z=0.0, A1=1), stage=2), 0)}


def overlapping_sets(rng, effect=0.4, n=300):
    """Responders do better and may have b or c; the others a or b. No formula has R."""
    x, a1, r = rng.normal(size=n), coin(rng, n), 1 * (rng.random(n) < 0.5)
    a2 = np.where(rng.random(n) < 0.5, "b", np.where(r, "c", "a"))
    y = 0.5 * x + 0.2 * a1 + effect * r + rng.normal(size=n)
    data = pd.DataFrame({"x": x, "A1": a1, "R": r, "A2": a2, "y": y})
    fit = learn(
        "Q", data, second="y ~ x * A1 + A2", feasible={"A2": {"a": "R == 0", "c": "R == 1"}}
    )
    return {"b minus a": of_row(fit.effect_conf_int(patient(x=0.0, A1=1, R=0), stage=2), 0)}


def feasible_for_some(rng, advantage=1.5, n=300):
    """Treatment c is open to 10% of those with x = 0 and half of the others. May be refused."""
    x, a1 = 1.0 * (rng.random(n) < 0.5), coin(rng, n)
    w = 1 * (rng.random(n) < 0.1 + 0.4 * x)
    a2 = np.array(["a", "b", "c"])[rng.integers(2 + w)]
    y = 0.2 * a1 + 0.5 * (a2 == "b") + (0.5 + advantage) * (a2 == "c") + rng.normal(size=n)
    data = pd.DataFrame({"x": x, "A1": a1, "W": w, "A2": a2, "y": y})
    fit = learn("IQ", data, second="y ~ x * A1 + W + A2", feasible={"A2": {"c": "W == 1"}})
    return {"Q1": of_row(fit.q_conf_int(patient(x=0.0), reps=200), 0.7 + 0.1 * advantage, row=1)}


def contrast_variance(rng, slope=0.25, n=300):
    """The tailoring variable z is more variable at larger x."""
    x, a1, a2 = rng.normal(size=n), coin(rng, n), coin(rng, n)
    z = np.exp(slope * x) * rng.normal(size=n)
    y = 0.5 * x + 0.2 * a1 + a2 * z + rng.normal(size=n)
    fit = learn("IQ", pd.DataFrame({"x": x, "z": z, "A1": a1, "A2": a2, "y": y}))
    truth = 0.7 + np.exp(slope) * np.sqrt(2 / np.pi)
    return {"Q1": of_row(fit.q_conf_int(patient(x=1.0), reps=200), truth, row=1)}


def main_variance(rng, slope=0.25, n=300):
    """The prognostic z is more variable at larger x, and the target is a probability."""
    x, a1, a2 = rng.normal(size=n), coin(rng, n), coin(rng, n)
    z = np.exp(slope * x) * rng.normal(size=n)
    y = 0.2 * x + 0.1 * a1 + z + 0.3 * a2 + 0.7 * rng.normal(size=n)
    data = pd.DataFrame({"x": x, "z": z, "A1": a1, "A2": a2, "y": y})
    fit = learn("IQ", data, target=iq.Threshold(-1))
    truth = ndtr(1.6 / np.sqrt(np.exp(2 * slope) + 0.49))
    return {"Q1": of_row(fit.q_conf_int(patient(x=1.0), reps=200), truth, row=1)}


def curved_trajectory(rng, gain=0.45, n=300):
    """One arm's gain levels off soon after the second stage starts."""
    a1, a2, r = coin(rng, n), coin(rng, n), 1 * (rng.random(n) < 0.4)
    curve = gain * np.array([0, 0, 0, 0.7, 0.95, 1, 1])
    y = (rng.normal(size=(n, 1)) + rng.normal(size=(n, 7))) / np.sqrt(2) + np.outer(a1 == 1, curve)
    data = pd.DataFrame(y).add_prefix("y").assign(A1=a1, R=r, A2=np.where(r, np.nan, a2))
    formula, schedule = "cbind(y1, y2, y3, y4, y5, y6) ~ y0", [1, 2, 3, 4, 5, 6]
    model = iq.PrimaryAnalysis(formula, data, times=schedule, stage_times={"A2": 2}, **RESPONDERS)
    return {"last visit": of_value(model.fit().embedded_regimes()[1, 1], gain)}


def weak_confounding(rng, log_odds=0.3, n=300):
    """The first treatment depends slightly on four prognostic covariates."""
    x = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abcd"))
    score = x.sum(axis=1) / 2
    a1, a2 = coin(rng, n, expit(log_odds * score)), coin(rng, n)
    data = x.assign(A1=a1, A2=a2, y=score + 0.2 * a1 + 0.1 * a2 + rng.normal(size=n))
    fit = learn("Q", data, "~ a + b + c + d + A1", "y ~ a + b + c + d + A1 + A2")
    difference = fit.value((1, 1), method="ipw") - fit.value((-1, 1), method="ipw")
    return {"IPW difference": of_value(difference, 0.4)}


def long_dropout_model(rng, lost=0.12, n=200):
    """Few drop out, according to z in one arm. The user's model is right, but has eight terms."""
    x, z = pd.DataFrame(rng.normal(size=(n, 4)), columns=list("abcd")), rng.normal(size=n)
    a1, a2, r = coin(rng, n), coin(rng, n), 1 * (rng.random(n) < 0.4)
    y = 0.2 * x.sum(axis=1) + z + 0.2 * a1 + 0.7 * rng.normal(size=n)
    is_lost = rng.random(n) < expit(logit(lost) - (a1 == 1) * (1.5 * z + 0.3))
    data = x.assign(z=z, A1=a1, R=r, A2=np.where(r, np.nan, a2), y=y.mask(is_lost))
    model = "~ A1 * z + a + b + c + d"
    fit = iq.PrimaryAnalysis("y ~ a + b + c + d", data, dropout_model=model, **RESPONDERS).fit()
    return {"A1 effect": of_row(fit.main_effects(), 0.4)}


def responder_dropout(rng, log_odds=1.5, n=300, learner="Q"):
    """Dropout depends on z, which is in the stage-2 formula and recorded for responders too."""
    x, z, a1, a2 = rng.normal(size=n), rng.normal(size=n), coin(rng, n), coin(rng, n)
    r = 1 * (rng.random(n) < 0.6)
    y = 0.3 * x + 0.2 * a1 + 0.8 * z + 0.2 * (1 - r) * a2 * z + 0.6 * rng.normal(size=n)
    y[rng.random(n) < expit(-1 - log_odds * z * (a1 == 1))] = np.nan
    data = pd.DataFrame({"x": x, "z": z, "A1": a1, "R": r, "A2": np.where(r, np.nan, a2), "y": y})
    fit = learn(learner, data, **RESPONDERS)
    return {"difference": of_value(fit.value((1, 1)) - fit.value((-1, 1)), 0.4)}


def covariate_missing_by_outcome(rng, log_odds=0.6, n=300, learner="Q"):
    """The tailoring variable is missing at random, more often when the outcome is poor."""
    x, z, a1, a2 = rng.normal(size=n), rng.normal(size=n), coin(rng, n), coin(rng, n)
    y = 0.5 * x + 0.2 * a1 + 0.5 * z + 0.5 * a2 * z + rng.normal(size=n)
    z[rng.random(n) < expit(-1.1 - log_odds * y)] = np.nan
    fit = learn(learner, pd.DataFrame({"x": x, "z": z, "A1": a1, "A2": a2, "y": y}))
    value = fit.value((1, lambda d: np.sign(d.z)))
    return {"rule's value": of_value(value, 0.2 + 0.5 * np.sqrt(2 / np.pi))}


def starved_arm(rng, floor=0.001, n=600, after=150):
    """Arm A's probability falls to almost nothing. Only the received arm's is logged."""
    late = [floor, (1 - floor) / 2, (1 - floor) / 2]
    p = np.where(np.arange(n)[:, None] < after, 1 / 3, late)
    arm = (rng.random((n, 1)) > p.cumsum(axis=1)[:, :2]).sum(axis=1)
    log = pd.DataFrame({"arm": np.array(list("ABC"))[arm], "p": p[np.arange(n), arm]})
    model = iq.AdaptiveExperiment(
        "y ~ 1", log.assign(y=rng.normal(size=n)), treatment="arm", propensity="p"
    )
    fit = model.fit()
    return {
        "A": of_value(fit.value("A"), 0),
        "A minus B": of_value(fit.value("A") - fit.value("B"), 0),
    }


def moderate_drift(rng, drift=-0.3):
    """The outcome drifts by 0.3 SD. The target is the better arm's mean over the study."""
    log = iq.simulate.logged_bandit((0, 0.3), batch=50, floor=0.05, drift=drift, rng=rng)
    fit = iq.DebiasedOLS("y ~ arm", log, batch="batch").fit()
    return {"B": of_row(fit.mean_conf_int(patient(arm="B")), 0.3)}


DESIGNS = [
    omitted_term,
    omitted_term_binary,
    omitted_term_threshold,
    allocation_by_omitted_term,
    overlapping_sets,
    feasible_for_some,
    contrast_variance,
    main_variance,
    curved_trajectory,
    weak_confounding,
    long_dropout_model,
    responder_dropout,
    covariate_missing_by_outcome,
    starved_arm,
    moderate_drift,
]
