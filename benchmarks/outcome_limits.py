"""At large n, Q₁ and values against forward simulation, for each type of outcome.

The working models are right, or nearly so. Errors are in standard errors of the estimate.
"""

import numpy as np
import pandas as pd
from measure import outside, report
from outcome_designs import Events, Survival

DISCRETE = {"is_discrete": True}
DESIGNS = {
    "events": Events(**DISCRETE),
    "rare events": Events(level=-2.6, **DISCRETE),
    "counts": Events(level=0.3, is_count=True, **DISCRETE),
    "restricted mean": Survival(**DISCRETE),
    "horizon": Survival(family="binomial", **DISCRETE),
    "crossing": Survival(crossing=True, **DISCRETE),
    "declining": Survival(declining=0.3, **DISCRETE),
    "selective censoring": Survival(selective=0.6, censoring=0.2, **DISCRETE),
    "unequal censoring": Survival(later=4, censoring=0.1, **DISCRETE),
}
NEW = pd.DataFrame({"x1": [-1.0, 1.0]})


def errors(design, learner: str, n: int) -> dict[str, tuple[float, float]]:
    """The error and the standard error of each estimate."""
    fit, found = design.fit(learner, design.sample(n, 0)), {}
    limits = fit.q_conf_int(NEW, reps=200)
    for (row, arm), own in limits.iterrows():
        truth = design.value(arm, design.best_second, NEW.x1[row], 4 * n)
        found[f"Q1({NEW.x1[row]:g}, {arm})"] = own.estimate - truth, (own.upper - own.lower) / 3.92
    first = fit.recommend(NEW).to_numpy()
    learned = design.value(lambda x1: first[1 * (x1 > 0)], design.best_second, n=4 * n)
    tailored = [lambda d: np.sign(d.x1), lambda d: np.where(d.x2 > 0, -1, 1)]
    regimes = {
        "learned": (None, learned),
        "fixed": ((1, -1), design.value(1, -1, n=4 * n)),
        "tailored": (tailored, design.value(np.sign, tailored[1], n=4 * n)),
    }
    for name, (regime, truth) in regimes.items():
        se = np.nan
        for method in (None, "ipw", "aipw", "plugin"):
            value = fit.value(regime, method=method, cross_fit=method != "plugin")
            # The plug-in takes that of the estimate before it, as its own is slow to find.
            se = se if method == "plugin" else value.se
            found[f"{name}, {method or 'default'}"] = value.estimate - truth, se
    return found


if __name__ == "__main__":
    tables = {
        (name, learner): pd.DataFrame(errors(design, learner, 100_000), ["error", "se"]).T
        for name, design in DESIGNS.items()
        for learner in ("Q", "IQ")
    }
    table = pd.concat(tables).eval("ratio = error / se").abs()
    print(table.groupby(level=[0, 1], sort=False).max().round(4))
    report({"within 3.5 standard errors": outside(table.ratio, high=3.5)})
