"""DebiasedOLS in adaptive designs: coverage, width and bias.

Pass the path of the IWPC warfarin table to use its covariates; the default is the simulated cohort.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from measure import outside, report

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
    # The comparator is plain least squares, without the default's trend.
    plain = iq.DebiasedOLS(formula, log, drift=False).fit()
    for form, batch in {"row": None, "batch": "batch"}.items():
        if batch is None or batch in log:
            fit = iq.DebiasedOLS(formula, log, batch=batch).fit()
            for name, (target, truth) in targets.items():
                naive, _ = simulate.measure_debiasing(plain, target, truth).values()
                _, debiased = simulate.measure_debiasing(fit, target, truth).values()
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
    # An interval of fixed width that just covers 95% of the errors.
    needed = 2 * groups.bias.apply(lambda errors: errors.abs().quantile(0.95))
    table["over needed"] = groups.width.median() / needed
    return table.assign(bias_error=spread / np.sqrt(RUNS))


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
        "dosing": (dosing.sample, DOSE, top),
        "observed doses": (
            simulate.TopSampling(DOSE, cohort(), outcomes="observed").sample,
            DOSE,
            top,
        ),
        "two batches": (two_batches(400, 50), everything, signal | {"null": ("x2", 0)}),
        "not adaptive": (two_batches(500, 10, top=1), everything, signal),
        "rare dummy": (rare_dummy, "y ~ x + rare", {"rare": ("rare", 0)}),
    }
    for name, policy in policies.items():
        scenarios[name] = partial(policy, (0, 0)), "y ~ 0 + arm", arms
        unequal = partial(policy, (0, 0), sd=(1, 2))
        scenarios[f"unequal {name}"] = unequal, "y ~ 0 + arm", {"difference": (DIFFERENCE, 0)}
    for name, (rho, terms) in series.items():
        scenarios[f"AR(1) at {name}"] = (
            partial(simulate.autoregression, rho),
            f"y ~ {terms}",
            {"lag": ("lag", rho)},
        )
    table = summarise(scenarios)
    print(table.round(3).to_string(), flush=True)

    sizes = [(800, 12), (400, 12), (400, 25), (400, 50)]
    growth = summarise(
        {p / n: (two_batches(n, p), everything, signal) for n, p in sizes}
    ).droplevel("target")
    share = growth.index.get_level_values("scenario")
    growth["predicted"] = -0.446 * share * 0.5 / (0.25 + 2 * share)
    print("Bias along θ, by p/n", growth[["bias", "bias_error", "predicted"]].round(4), sep="\n")

    ours, naive = table.drop("OLS", level="form"), growth.xs("OLS", level="form")
    remaining = growth.bias.drop("OLS", level="form").div(naive.bias, level="scenario")
    report(
        {
            "93.5–98%": outside(ours.coverage, 0.935, 0.98),
            "at most 10% wider than needed": outside(ours["over needed"], high=1.1),
            "bias under 0.1 SD": outside(ours["bias / SD"], -0.1, 0.1),
            "least-squares bias grows with p/n": naive.bias.is_monotonic_decreasing,
            "under 15% of it remains": outside(remaining, -0.15, 0.15),
        }
    )
