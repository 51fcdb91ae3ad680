"""Small and awkward trials, on which the small-sample rules were settled. Every truth is exact.

Each design returns, for each target, rows of estimate, lower, upper and truth.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

import iqlearn as iq

AB = ("A1", "A2")
NORMAL = ndtri((np.arange(1000) + 0.5) / 1000)
NEW = pd.DataFrame({"x": [-1.0, 0.0, 1.0]})
LATER = pd.DataFrame({"x": 0.0, "A1": 1, "s": [-1.0, 0.0, 1.0], "R": 0})
REGIMES = [(-1, -1), (-1, 1), (1, -1), (1, 1)]


def signs(rng, n, p=0.5):
    return np.where(rng.random(n) < p, 1, -1)


def mean_abs(mean, sd):
    z = mean / max(sd, 1e-12)
    return mean * (2 * ndtr(z) - 1) + sd * np.sqrt(2 / np.pi) * np.exp(-z * z / 2)


def limits(result, truth):
    """Rows of estimate, lower, upper and truth."""
    if isinstance(result, pd.DataFrame):
        return np.c_[result[["estimate", "lower", "upper"]].to_numpy(float), np.ravel(truth)]
    return np.array([[result.estimate, *result.conf_int(), truth]])


@dataclass(frozen=True)
class Smart:
    """Non-responders are randomised again. IQ-learning's working models are right."""

    response: float = 0.85  # log odds
    first: float = 1.0  # scales the effects of A1
    second: float = 1.0  # and those of A2

    def responds(self, x, a1):
        return expit(self.response + 0.3 * x + 0.3 * self.first * a1)

    def mean(self, x, a1, s, a2, responded):
        again = 1 + self.first * a1 * (0.1 + 0.3 * x) + s / 2 + self.second * a2 * (0.3 + 0.6 * s)
        return x / 2 + np.where(responded, 1.5 + 0.2 * self.first * a1, again)

    def sample(self, rng, n, a1=None):
        x, a2 = rng.normal(size=n), signs(rng, n)
        a1 = signs(rng, n) if a1 is None else a1
        s = x / 2 + 0.3 * self.first * a1 + rng.normal(size=n)
        responded = rng.random(n) < self.responds(x, a1)
        y = self.mean(x, a1, s, a2, responded) + rng.normal(size=n)
        columns = {"x": x, "A1": a1, "s": s, "R": 1 * responded, "y": y}
        return pd.DataFrame(columns).assign(A2=np.where(responded, np.nan, a2))

    def q1(self, x, a1, a2=None):
        s, p = x / 2 + 0.3 * self.first * a1, self.responds(x, a1)
        contrast = self.second * (0.3 + 0.6 * s)
        gain = mean_abs(contrast, 0.6 * self.second) if a2 is None else a2 * contrast
        return p * self.mean(x, a1, s, 0, True) + (1 - p) * (self.mean(x, a1, s, 0, False) + gain)

    def q_table(self, linear=False):
        """Q1 for NEW; Q-learning aims at its linear projection."""
        x = NEW.x.to_numpy()
        if linear:
            lines = [np.polyfit(NORMAL, self.q1(NORMAL, a1), 1) for a1 in (-1, 1)]
            return np.column_stack([np.polyval(line, x) for line in lines])
        return np.c_[self.q1(x, -1), self.q1(x, 1)]

    def values(self):
        return np.array([self.q1(NORMAL, *regime).mean() for regime in REGIMES])

    def later_effect(self):
        return 2 * self.second * (0.3 + 0.6 * LATER.s)


def q_fit(data, extra="", **options):
    formulas = [f"~ A1 * x{extra}", f"y ~ A1 * x + A2 * s{extra}"]
    return iq.QLearning(formulas, data, treatments=AB, eligible={"A2": "R == 0"}, **options).fit()


def iq_fit(data, **options):
    options = {"treatments": AB, "main": "~ A1 * x", "eligible": {"A2": "R == 0"}, **options}
    return iq.IQLearning("y ~ A1 * x + A2 * s", data, **options).fit()


def regime_rows(fit, truths):
    a, b = fit.value((1, 1)), fit.value((1, -1))
    return {"value": limits(a, truths[3]), "difference": limits(a - b, truths[3] - truths[2])}


def small(rng, n=70, model=Smart()):
    """About twenty patients are randomised again."""
    data, q = model.sample(rng, n), model.q_table()
    effect = limits(iq_fit(data).effect_conf_int(NEW, reps=300), q[:, 1] - q[:, 0])
    return regime_rows(q_fit(data), model.values()) | {"IQ effect": effect}


def no_later_effect(rng, n=100, model=Smart(response=-1, second=0)):
    data, q = model.sample(rng, n), model.q_table()
    fit = iq_fit(data)
    return {
        "IQ Q1": limits(fit.q_conf_int(NEW, reps=300), q),
        "IQ effect": limits(fit.effect_conf_int(NEW, reps=300), q[:, 1] - q[:, 0]),
    }


def no_effect_at_all(rng, n=100, model=Smart(first=0, second=0)):
    """Every regime has the same value. Refusing the plug-in's interval is a fair answer."""
    fit, truth = q_fit(model.sample(rng, n)), model.values()[0]
    rows = {"learned value": limits(fit.value(), truth)}
    try:
        return rows | {"learned plug-in": limits(fit.value(method="plugin"), truth)}
    except ValueError:
        return rows


def weighted(rng, n=200, model=Smart(response=0)):
    """Sampling weights leave an effective size of about 45%."""
    data = model.sample(rng, 20 * n)
    chance = np.exp(np.clip((data.x + (data.y - 1.2) / 1.4) / 1.75, -2, 2))
    chance *= n / chance.sum()
    fit = q_fit(data.assign(w=1 / chance)[rng.random(len(data)) < chance], weights="w")
    later = limits(fit.effect_conf_int(LATER, stage=2), model.later_effect())
    return regime_rows(fit, model.values()) | {"stage-2 effect": later}


def few_clusters(rng, clusters=8, size=20, model=Smart(response=0)):
    site = np.repeat(np.arange(clusters), size)
    data = model.sample(rng, len(site), rng.permutation(np.arange(clusters) % 2 * 2 - 1)[site])
    data = data.assign(site=site, y=data.y + 0.35 * rng.normal(size=clusters)[site])
    fit = q_fit(data, cluster="site")
    return {
        "Q1": limits(fit.q_conf_int(NEW, reps=300), model.q_table(linear=True)),
        "plug-in": limits(fit.value((1, 1), method="plugin"), model.values()[3]),
        "value": limits(fit.value((1, 1)), model.values()[3]),
    }


def rare_events(rng, n=150, rate=0.1):
    """A 0/1 outcome that depends on nothing."""
    data = Smart().sample(rng, n).assign(y=1 * (rng.random(n) < rate))
    fit = q_fit(data)
    later = limits(fit.q_conf_int(LATER, stage=2), np.full(6, rate))
    return regime_rows(fit, np.full(4, rate)) | {"Q2": later}


def heavy_dropout(rng, n=650, kept=0.06, model=Smart(response=-0.2)):
    """Few responders have an outcome, and the models have five idle covariates."""
    data = model.sample(rng, n).assign(**{name: rng.normal(size=n) for name in "abcde"})
    data["y"] = data.y.where(rng.random(n) < np.where(data.R == 1, kept, 0.7))
    return regime_rows(q_fit(data, " + a + b + c + d + e"), model.values())


def interim_gaps(rng, n=600, model=Smart(response=-1)):
    """An idle stage-2 covariate is missing according to A1 and s, which are both in the model."""
    data = model.sample(rng, n)
    lost = (data.A1 == 1) & (data.s < 0) & (rng.random(n) < 0.6)
    data["lab"] = np.where(lost, np.nan, rng.normal(size=n))
    options = {"treatments": AB, "main": "~ A1 * x", "eligible": {"A2": "R == 0"}}
    fit = iq.IQLearning("y ~ lab + A1 * x + A2 * s", data, **options).fit()
    return {
        "IQ Q1": limits(fit.q_conf_int(NEW, reps=200), model.q_table()),
        "value": limits(fit.value((1, 1)), model.values()[3]),
    }


def confounded(rng, n=500, model=Smart(response=-30)):
    """Treatments depend on covariates in the models, and the models lack a square."""
    x = rng.normal(size=n)
    a1 = signs(rng, n, expit(x))
    s = x / 2 + 0.3 * a1 + rng.normal(size=n)
    a2 = signs(rng, n, expit(s))
    y = model.mean(x, a1, s, a2, False) + 0.3 * (x**2 - 1) + rng.normal(size=n)
    data = pd.DataFrame({"x": x, "A1": a1, "s": s, "A2": a2, "y": y})
    fit = iq.QLearning(["~ A1 * x", "y ~ A1 * x + A2 * s"], data, treatments=AB).fit()
    return {
        name: limits(fit.value((1, 1), method=name), model.values()[3]) for name in ("aipw", "ipw")
    }


def unequal_noise(rng, n=300, sds=(1.0, 2.0), goal=-1.0):
    """A threshold target, when the noise depends on the first treatment."""
    x, a1, a2 = rng.normal(size=n), signs(rng, n), signs(rng, n)
    s = x / 2 + rng.normal(size=n)
    y = (
        0.3 * x
        + s / 2
        + 0.1 * a1
        + a2 * (0.3 + 0.4 * s)
        + np.take(sds, a1 > 0) * rng.normal(size=n)
    )
    data = pd.DataFrame({"x": x, "A1": a1, "s": s, "A2": a2, "y": y})
    options = {"treatments": AB, "main": "~ A1 * x", "target": iq.Threshold(goal)}
    fit = iq.IQLearning("y ~ x + A1 + A2 * s", data, **options).fit()
    x = NEW.x.to_numpy()[:, None]
    best = 0.3 * x + (x / 2 + NORMAL) / 2 + np.abs(0.3 + 0.4 * (x / 2 + NORMAL))
    truth = [
        ndtr((best + 0.1 * a - goal) / sd).mean(axis=1) for a, sd in zip((-1, 1), sds, strict=True)
    ]
    return {"chance": limits(fit.q_conf_int(NEW, reps=100), np.column_stack(truth))}


def exact_in_one_arm(rng, n=400):
    """The interim measure exists in one arm only, and the normal density is right."""
    x, a1, a2 = rng.normal(size=n), signs(rng, n), signs(rng, n)
    s = (a1 == 1) * rng.normal(size=n)
    y = x / 2 + s / 2 + a2 * (0.2 + s) + rng.normal(size=n)
    data = pd.DataFrame({"x": x, "A1": a1, "s": s, "A2": a2, "y": y})
    options = {"main": "~ A1 * x", "contrast_variance": "~ A1", "density": "normal"}
    fit = iq.IQLearning("y ~ x + A1 + A2 * s", data, treatments=AB, **options).fit()
    return {
        "effect": limits(fit.effect_conf_int(NEW, reps=200), np.full(3, mean_abs(0.2, 1) - 0.2))
    }


def correlated_lasso(rng, n=300, p=200, correlation=0.8):
    """Two batches, the second enrolled by a ridge fit to the first; all columns are correlated."""

    def draw(rows):
        shared = np.sqrt(correlation) * rng.normal(size=(rows, 1))
        return shared + np.sqrt(1 - correlation) * rng.normal(size=(rows, p))

    theta, half = np.r_[0.5, -0.5, 0.4, 0.3, 0.6, np.zeros(p - 5)], n // 2
    early, pool = draw(half), draw(2 * n)
    y = early @ theta + rng.normal(size=half)
    ridge = early.T @ np.linalg.solve(early @ early.T + 20 * np.eye(half), y)
    late = pool[np.argsort(-pool @ ridge)[:half]]
    data = pd.DataFrame(np.r_[early, late]).add_prefix("x")
    data = data.assign(y=np.r_[y, late @ theta + rng.normal(size=half)], batch=np.arange(n) // half)
    names = [f"x{j}" for j in range(5)]
    fit = iq.DebiasedLasso("y ~ .", data, batch="batch", coefficients=names).fit()
    return {"signals": limits(fit.conf_int().assign(estimate=fit.params).loc[names], theta[:5])}


def blocked_lasso(rng, n=240, blocks=6, size=50):
    """More columns than rows, correlated at 0.7 within blocks, and collected row by row."""
    shared = np.repeat(rng.normal(size=(n, blocks)), size, axis=1)
    design = np.sqrt(0.7) * shared + np.sqrt(0.3) * rng.normal(size=shared.shape)
    theta = pd.Series({"x0": 0.6, "x1": -0.4, "x50": 0.5, "x100": -0.3, "x101": 0.0})
    data = pd.DataFrame(design).add_prefix("x")
    data = data.assign(y=data[theta.index] @ theta + rng.normal(size=n))
    fit = iq.DebiasedLasso("y ~ .", data, coefficients=theta.index).fit()
    return {"coefficients": limits(fit.conf_int().assign(estimate=fit.params), theta)}


DESIGNS = [
    small,
    no_later_effect,
    no_effect_at_all,
    weighted,
    few_clusters,
    rare_events,
    heavy_dropout,
    interim_gaps,
    confounded,
    unequal_noise,
    exact_in_one_arm,
    correlated_lasso,
    blocked_lasso,
]
