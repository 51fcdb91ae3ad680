"""Coverage on adaptively collected data, with each tail and the width beside the naive method's.

    python benchmarks/adaptive_coverage.py [RUNS] [DESIGN ...]

A cell is the per cent covered, the per cent wholly above and below the truth, and the median width
over the naive method's. The SMARTs resample, so they get a quarter of the runs.
"""

import sys
import warnings
from functools import partial

import adaptive_generators as designs
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from measure import outside, report
from scipy.special import expit, ndtr

import iqlearn as iq

LOGGED = {"A1": "p1", "A2": "p2"}
SMART = ["~ x1 * A1", "y ~ x1 * A1 + x2 + A2 + A2:A1 + A2:x2"]
REPS = 200


def limits(found, truth):
    """(quantities, 2): the limits, less the truth."""
    ends = found.conf_int() if hasattr(found, "conf_int") else found[["lower", "upper"]]
    return np.array(ends, dtype=float).reshape(-1, 2) - np.reshape(truth, (-1, 1))


def glm(generator, rng, **options):
    drawn = generator(1, rng, **options)
    data = pd.DataFrame(drawn.X[0, :, 1:]).add_prefix("x").assign(y=drawn.y[0])
    if drawn.ends:
        data["batch"] = np.searchsorted(drawn.ends, data.index, side="right")
    family = "binomial" if drawn.family == "logistic" else "poisson"
    model = partial(iq.DebiasedGLM, "y ~ .", data, family=family, batch=drawn.ends and "batch")
    fits = model(drift=False).fit().naive, model().fit()
    naive, ours = (limits(each.conf_int().loc["x0"], drawn.theta[1]) for each in fits)
    return {"slope": {"naive": naive, "debiased": ours}}


def as_log(drawn):
    arm, rows = drawn.arm[0], np.arange(drawn.arm.shape[1])
    data = pd.DataFrame({"arm": arm, "y": drawn.y[0], "p": drawn.probs[0, rows, arm]})
    data["batch"] = rows // drawn.batch
    return data.assign(x=drawn.x[0]) if hasattr(drawn, "x") else data


def experiments(data, formula, every=None, *, is_contextual=False):
    model = partial(iq.AdaptiveExperiment, formula, data, treatment="arm")
    fits = {"logged": model(propensity=every or "p", batch="batch").fit()}
    if not is_contextual:
        fits["logged, no batches"] = model(propensity="p").fit()
        fits["not contextual"] = model(propensity="p", batch="batch", contextual=False).fit()
    return fits | {"no probabilities": model(batch="batch").fit()}


def arms_and_sequences(data, means, fits, terms=""):
    """The first arm's mean, the last less the first, and whether a sequence ever misses that."""
    labels, gap = sorted(data.arm.unique()), means[-1] - means[0]
    first, last = labels[0], labels[-1]
    plain = iq.DebiasedOLS(f"y ~ 0 + C(arm){terms}", data, drift=False, cov_type="HC2").fit().naive
    own, other = (f"C(arm)[{each}]" for each in (first, last))
    found = {
        "mean": {"naive": limits(plain.t_test({own: 1}), means[0])},
        "difference": {"naive": limits(plain.t_test({other: 1, own: -1}), gap)},
        "sequence": {"naive": repeated_z_tests(data, first, last, gap)},
    }
    for name, fit in fits.items():
        found["mean"][name] = limits(fit.value(first), means[0])
        found["difference"][name] = limits(fit.value(last) - fit.value(first), gap)
        ends = limits(fit.confidence_sequence(last, first), gap)
        found["sequence"][name] = np.array([[ends[:, 0].max(), ends[:, 1].min()]])
    return found


def repeated_z_tests(data, first, last, gap):
    """Every 20 rows from row 100, with the pooled variance."""
    in_arm = np.array([data.arm == first, data.arm == last])
    size, total, squares = (
        np.cumsum(in_arm * data.y.to_numpy() ** k, 1)[:, 99::20] for k in range(3)
    )
    size = np.maximum(size, 1)
    variance = np.sum(squares - total**2 / size, axis=0) / np.maximum(size.sum(axis=0) - 2, 1)
    error, margin = (
        np.diff(total / size, axis=0)[0] - gap,
        1.96 * np.sqrt(variance * np.sum(1 / size, 0)),
    )
    return np.array([[np.max(error - margin), np.min(error + margin)]])


def bandit(rng, means=(0.0, 0.0), **options):
    data = as_log(designs.logged_bandit(1, rng, means, **options))
    found = arms_and_sequences(data, means, experiments(data, "y ~ 1"))
    model, truth = iq.DebiasedOLS, means[1] - means[0]
    if options.get("binary"):
        model, truth = iq.DebiasedGLM, np.diff(np.log(np.divide(means, np.subtract(1, means))))
    fits = {"naive": model("y ~ arm", data, drift=False).fit().naive}
    fits |= {
        "debiased": model("y ~ arm", data).fit(),
        "logged": model("y ~ arm", data, propensity="p").fit(),
    }
    return found | {
        "coefficient": {name: limits(fit.t_test("arm"), truth) for name, fit in fits.items()}
    }


def contextual(rng, **options):
    drawn = designs.contextual_bandit(1, rng, **options)
    data = as_log(drawn)
    analyse = partial(experiments, data, is_contextual=True)
    fits = analyse("y ~ x")
    if options.get("curve"):
        # Without probabilities the model must be right.
        fits["no probabilities"] = analyse("y ~ x + I(x^2)")["no probabilities"]
    fits["logged, x left out"] = analyse("y ~ 1")["logged"]
    found = arms_and_sequences(data, drawn.means, fits, " + C(arm):x")
    values = {name: fit.value(lambda d: 1 * (d.x > 0)) for name, fit in fits.items()}
    return found | {"rule": {name: limits(each, drawn.rule_value) for name, each in values.items()}}


def many_arms(rng, means, wave=0.0, **options):
    """The package's own simulator. A ``wave`` is a season that the allocation did not see."""
    data = iq.simulate.logged_bandit(means, rng=rng, batch=20, **options)
    data["y"] += wave * np.sin(2 * np.pi * (data.index + 0.5) / len(data))
    fits = experiments(data, "y ~ 1", {label: f"p{label}" for label in data.arm.unique()})
    return arms_and_sequences(data, means, fits)


def smart(rng, model=designs.NULL, *, is_binary=False, **options):
    drawn = designs.adaptive_smart(1, rng, model, **options)
    columns = {
        name: getattr(drawn, name.lower())[0] for name in ("x1", "A1", "x2", "A2", "y", "p1", "p2")
    }
    data = pd.DataFrame(columns).rename_axis("enrolled").reset_index()
    new = pd.DataFrame({"x1": [1.0], "A1": 1, "x2": 0.0})
    q1 = designs.smart_q1(model, 1, np.array([-1, 1]))
    values = [
        designs.smart_embedded_value(model, *each)
        for each in ((-1, 1, -1), (1, -1, 1), (-1, -1, -1))
    ]
    effect, coefficient = (
        np.mean(
            [designs.smart_embedded_value(model, a, b, b) * a for a in (-1, 1) for b in (-1, 1)]
        )
        * 2,
        model.contrast[0],
    )
    if is_binary:
        # Only the null is used, in which y is x1 and two standard normals.
        data["y"] = np.where(rng.random(len(data)) < expit(data.x1 / 2 - 1.5), np.nan, data.y > 0)
        q1, values = np.full(2, ndtr(1 / np.sqrt(2))), [0.5] * 3
    adaptive = {"propensity": LOGGED, "order": "enrolled"}
    found = {}
    for name, own in {"naive": {}, "adaptive": adaptive}.items():
        own = {"treatments": ("A1", "A2"), **own}
        fit = iq.QLearning(SMART, data, **own).fit()
        interactive = iq.IQLearning(SMART[1], data, main=SMART[0], **own).fit()
        primary = iq.PrimaryAnalysis("y ~ x1", data, **own).fit()
        one, other = (fit.value((a, lambda d, a=a: np.where(d.x2 > 0, a, -a))) for a in (-1, 1))
        cells = {
            "value": limits(one, values[0]),
            "difference": limits(one - other, values[0] - values[1]),
            "stage-2 coefficient": limits(fit.stage(2).t_test("A2"), coefficient),
            "Q1, Q-learning": limits(fit.q_conf_int(new, reps=REPS), q1)[:1],
            "Q1, IQ-learning": limits(interactive.q_conf_int(new, reps=REPS), q1)[:1],
            "stage-1 effect": limits(fit.effect_conf_int(new, reps=REPS), np.diff(q1)),
            "primary, regime": limits(primary.embedded_regimes().table[:1], values[2]),
            "primary, main effect": limits(primary.main_effects()[:1], effect),
        }
        if model is designs.NULL:
            cells["learned value"] = limits(fit.value(splits=5), values[0])
        for cell, ends in cells.items():
            found.setdefault(cell, {})[name] = ends
    return found


DESIGNS = {
    "enrolment, logistic": partial(glm, designs.top_enrolment),
    "enrolment, Poisson": partial(glm, designs.top_enrolment, family="poisson", slope=0.4),
    "Thompson .5/.5": partial(glm, designs.bernoulli_thompson, rates=(0.5, 0.5)),
    "Thompson .2/.2": partial(glm, designs.bernoulli_thompson),
    "Thompson .05/.05": partial(glm, designs.bernoulli_thompson, rates=(0.05, 0.05)),
    "Thompson .3/.5": partial(glm, designs.bernoulli_thompson, rates=(0.3, 0.5)),
    "series, logistic": partial(glm, designs.autoregression),
    "series, Poisson": partial(
        glm, designs.autoregression, family="poisson", theta=(0.1, 0.9), memory=0
    ),
    "equal means": bandit,
    "gap 0.3": partial(bandit, means=(0, 0.3)),
    "rates .1/.1": partial(bandit, means=(0.1, 0.1), binary=True),
    "rates .1/.2": partial(bandit, means=(0.1, 0.2), binary=True),
    "rates .8/.9": partial(bandit, means=(0.8, 0.9), binary=True),
    "drift": partial(bandit, drift=1),
    "slight drift": partial(bandit, drift=0.2),
    "contextual": contextual,
    "curved": partial(contextual, effect=(0.2, 0.3), curve=0.5),
    "three arms": partial(many_arms, means=(0, 0.1, 0.2)),
    "six arms, events": partial(
        many_arms, means=(0.2, 0.2, 0.2, 0.25, 0.3, 0.3), family="binomial"
    ),
    "four arms, curved drift": partial(many_arms, means=(0, 0, 0.2, 0.2), drift=-0.5, wave=0.4),
    "SMART, null": smart,
    "SMART, effects": partial(smart, model=designs.EFFECTS),
    "SMART, tie": partial(smart, model=designs.TIE, n=1600, floor=0.02),
    "SMART, drift": partial(smart, drift=1),
    "SMART, mild": partial(smart, power=0.5, floor=0.2),
    "SMART, binary with dropout": partial(smart, is_binary=True),
}


def run(design, number):
    warnings.simplefilter("ignore", iq.IQLearnWarning)
    try:
        return design(np.random.default_rng([3, number]))
    except ValueError as error:
        return str(error)


def study(design, runs):
    results = Parallel(n_jobs=-1)(delayed(run)(design, each) for each in range(runs))
    if refused := [each for each in results if isinstance(each, str)]:
        print(f"{len(refused)} of {runs} runs were refused, as in: {refused[0]}")
    results, table = [each for each in results if isinstance(each, dict)], {}
    for target, methods in results[0].items():
        widths = {}
        for method in methods:
            lower, upper = np.concatenate([each[target][method] for each in results]).T
            lower, upper = lower[~np.isnan(lower)], upper[~np.isnan(lower)]
            widths[method] = np.nan if target == "sequence" else np.median(upper - lower)
            table[target, method] = {
                "covers": 100 * np.mean((lower <= 0) & (upper >= 0)),
                "above": 100 * np.mean(lower > 0),
                "below": 100 * np.mean(upper < 0),
                "width": widths[method] / widths.get("naive", np.nan),
                "mc_error": 100 * np.sqrt(0.94 * 0.06 / len(lower)),
            }
    return pd.DataFrame(table).T


if __name__ == "__main__":
    runs, tables = int(sys.argv[1]) if sys.argv[1:] else 1200, {}
    for name in sys.argv[2:] or DESIGNS:
        tables[name] = study(DESIGNS[name], runs // 4 if "SMART" in name else runs)
        print(f"{name}\n{tables[name].round(2).to_string()}", flush=True)
    table = pd.concat(tables, names=["design", "target", "method"]).drop("naive", level="method")
    is_sequence = table.index.get_level_values("target") == "sequence"
    has_drift = table.index.get_level_values("design").str.contains("drift")
    goals = {
        "94%, less two errors": (table.covers + 2 * table.mc_error)[~is_sequence & ~has_drift] - 94,
        "92.5% under drift": table.covers[~is_sequence & has_drift] - 92.5,
        "a sequence ever misses in at most 7.5%": table.covers[is_sequence] - 92.5,
    }
    report({goal: outside(margins, 0) for goal, margins in goals.items() if len(margins)})
