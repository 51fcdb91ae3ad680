"""DebiasedOLS in adaptive designs: coverage, width and bias.

Pass the path of the IWPC warfarin table to use its covariates; the default is the simulated cohort.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from measure import report

import iqlearn as iq
from iqlearn import simulate

RUNS = 2_000
DOSE = "sqrt_dose ~ age_decades + height_cm + weight_kg + race + vkorc1 + cyp2c9"
DOSE += " + enzyme_inducer + amiodarone"
ARM, DIFFERENCE = "arm[A]", "arm[B] - arm[A]"


def cohort() -> pd.DataFrame:
    if len(sys.argv) == 1:
        return iq.load_dataset("dosing")
    table = pd.read_csv(sys.argv[1])
    return table.assign(cyp2c9=table.cyp2c9.replace(["*2/*2", "*2/*3", "*3/*3"], "two variants"))


def rare_dummy(rng: np.random.Generator) -> pd.DataFrame:
    frame = pd.DataFrame(rng.normal(size=(500, 2)), columns=["x", "y"])
    return frame.assign(rare=1 * (rng.permutation(500) < max(1, rng.binomial(500, 0.02))))


def two_batches(n: int, p: int, top: float = 0.15):
    theta = 0.5 * np.eye(p)[0]
    return simulate.GaussianTopSampling(theta, sizes=(n // 2, n // 2), top=top).sample


def run_trial(scenario: tuple, rng: np.random.Generator) -> dict:
    sample, formula, targets = scenario
    log, results = sample(rng=rng), {}
    for form, batch in {"row": None, "batch": "batch"}.items():
        if batch is None or batch in log:
            fit = iq.DebiasedOLS(formula, log, batch=batch).fit()
            for name, (target, truth) in targets.items():
                naive, debiased = simulate.measure_debiasing(fit, target, truth).values()
                results[f"{name}|OLS"] = naive
                results[f"{name}|{form}"] = debiased | {"ratio": debiased["width"] / naive["width"]}
    return results


def summarise(scenarios: dict) -> pd.DataFrame:
    trials = simulate.monte_carlo(run_trial, scenarios, trials=RUNS, n_jobs=-1).trials
    trials[["target", "form"]] = trials.method.str.split("|", expand=True)
    cells = ["scenario", "target", "form"]
    groups = trials.pivot(index=[*cells, "trial"], columns="metric", values="value").groupby(cells)
    table = groups.agg(
        coverage=("coverage", "mean"), ratio=("ratio", "median"), bias=("bias", "mean")
    )
    spread = groups.bias.std()
    table["bias / SD"] = (
        table.bias
        / spread.xs("OLS", level="form").reindex(spread.index.droplevel("form")).to_numpy()
    )
    return table.assign(bias_error=spread / np.sqrt(RUNS))


# The median width over that of least squares in the prototype of the method.
PROTOTYPE = {
    ("a", "top"): {"row": 1.84, "batch": 1.52},
    ("b", "signal"): {"row": 1.69, "batch": 1.22},
    ("b", "null"): {"row": 1.57, "batch": 1.14},
    ("c greedy", "arm"): {"row": 1.19},
    ("c greedy", "difference"): {"row": 1.26},
    ("c UCB", "arm"): {"row": 1.26},
    ("c UCB", "difference"): {"row": 1.29},
    ("c Thompson", "arm"): {"row": 1.22},
    ("c Thompson", "difference"): {"row": 1.24},
    ("d 0.95", "lag"): {"row": 1.53},
    ("d 1", "lag"): {"row": 2.51},
    ("d 1, intercept", "lag"): {"row": 2.91},
    ("e", "signal"): {"row": 1.24, "batch": 1.06},
}

if __name__ == "__main__":
    dosing, everything = simulate.TopSampling(DOSE, cohort()), "y ~ 0 + . - batch"
    top = {"top": (dosing.top_profile, dosing.top_profile @ dosing.params)}
    arms, signal = {"arm": (ARM, 0), "difference": (DIFFERENCE, 0)}, {"signal": ("x1", 0.5)}
    policies = {
        "greedy": simulate.epsilon_greedy,
        "UCB": simulate.ucb,
        "Thompson": simulate.thompson,
    }
    series = {"0.95": (0.95, "0 + lag"), "1": (1, "0 + lag"), "1, intercept": (1, "lag")}
    scenarios = {
        "a": (dosing.sample, DOSE, top),
        "a observed": (simulate.TopSampling(DOSE, cohort(), outcomes="observed").sample, DOSE, top),
        "b": (two_batches(400, 50), everything, signal | {"null": ("x2", 0)}),
        "e": (two_batches(500, 10, top=1), everything, signal),
        "rare dummy": (rare_dummy, "y ~ x + rare", {"rare": ("rare", 0)}),
    }
    for name, policy in policies.items():
        scenarios[f"c {name}"] = partial(policy, (0, 0)), "y ~ 0 + arm", arms
        unequal = partial(policy, (0, 0), sd=(1, 2))
        scenarios[f"unequal {name}"] = unequal, "y ~ 0 + arm", {"difference": (DIFFERENCE, 0)}
    for name, (rho, terms) in series.items():
        scenarios[f"d {name}"] = (
            partial(simulate.autoregression, rho),
            f"y ~ {terms}",
            {"lag": ("lag", rho)},
        )
    table = summarise(scenarios)
    expected = {
        (*cell, form): ratio for cell, forms in PROTOTYPE.items() for form, ratio in forms.items()
    }
    table["over prototype"] = table.ratio / pd.Series(expected).reindex(table.index)
    print(table.round(3).to_string(), flush=True)

    sizes = [(800, 12), (400, 12), (400, 25), (400, 50)]
    growth = summarise(
        {p / n: (two_batches(n, p), everything, signal) for n, p in sizes}
    ).droplevel("target")
    share = growth.index.get_level_values("scenario")
    growth["predicted"] = -0.446 * share * 0.5 / (0.25 + 2 * share)
    print("Bias along θ, by p/n", growth[["bias", "bias_error", "predicted"]].round(4), sep="\n")

    ours = table.drop("OLS", level="form")
    design = ours.index.get_level_values("scenario")
    usual = ours.coverage[design.str.match("(a|b|e|c .*)$")]
    naive, batch = (growth.xs(form, level="form") for form in ("OLS", "batch"))
    report(
        {
            "93.5–98% in a, b, c and e": usual.between(0.935, 0.98).all(),
            "92.5% in d": ours.coverage[design.str.startswith("d ")].min() >= 0.925,
            "at most 10% wider than the prototype": ours["over prototype"].max() <= 1.1,
            "93% with unequal noise": ours.coverage[design.str.startswith("unequal")].min() >= 0.93,
            "93% for a 2% dummy": ours.coverage["rare dummy"].min() >= 0.93,
            "bias under 0.1 SD in a": ours["bias / SD"]["a"].abs().max() < 0.1,
            "least-squares bias grows with p/n": naive.bias.is_monotonic_decreasing,
            "debiasing removes it": (
                batch.bias.abs() < 0.15 * naive.bias.abs() + 2 * batch.bias_error
            ).all(),
        }
    )
