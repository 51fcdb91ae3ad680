"""Resampling doubly robust Q-learning, propensities included, against a statsmodels loop."""

import incomplete_designs as designs
import numpy as np
import patsy
import statsmodels.api as sm
from measure import best_seconds, report

REPS = 1_000


def statsmodels_loop(trial):
    """Only the two logistic and two weighted regressions, on ready arrays."""
    formulas = "x1", "x2 + A1", "x1 * A1", "x1 * A1 + x2 + A2 + A2:x2"
    z1, z2, x1, x2 = (np.asarray(patsy.dmatrix(each, trial)) for each in formulas)
    a1, a2, y, tailoring = (trial[name].to_numpy() for name in ("A1", "A2", "y", "x2"))
    names = patsy.dmatrix(formulas[3], trial).design_info.column_names
    constant, slope = names.index("A2"), names.index("A2:x2")

    def weighted(response, terms, treated, history):
        propensity = sm.Logit(treated, history).fit(disp=False).predict()
        return sm.WLS(response, terms, np.abs(treated - propensity)).fit().params

    def run() -> None:
        for rows in np.random.default_rng(0).integers(len(y), size=(REPS, len(y))):
            coef = weighted(y[rows], x2[rows], a2[rows], z2[rows])
            blip = coef[constant] + coef[slope] * tailoring[rows]
            weighted(y[rows] + ((blip > 0) - a2[rows]) * blip, x1[rows], a1[rows], z1[rows])

    return run


if __name__ == "__main__":
    trial = designs.confounded(400, 0)
    fit = designs.confounded_fit(trial, "propensity")
    ours, loop = best_seconds(lambda: fit.effect_conf_int(trial[:5]), statsmodels_loop(trial))
    print(f"dWOLS: {1e3 * ours:.0f} ms, {loop / ours:.1f} times faster than the loop")
    report({"15 times faster than the loop": loop / ours >= 15})
