"""IQ-learning's stage-1 standard errors against the spread of the estimates over trials."""

import numpy as np
import pandas as pd
from measure import COVERAGE, outside, report

import iqlearn as iq

TRIALS = 2_000
STAGE2 = "y ~ score + A1 + A2 * (female + mid)"
STAGE1 = "~ female + A1 * score"


def make_trial(rng: np.random.Generator, effect: float, size: int = 250) -> pd.DataFrame:
    """Noise is skewed and unequal, and a tenth of the outcomes are missing."""
    first, second = rng.choice([-1, 1], (2, size))
    score, female = rng.normal(size=size), rng.integers(2, size=size)
    mid = 0.6 * score - 0.3 * first + np.exp(0.3 * first) * (rng.exponential(size=size) - 1)
    y = effect * (mid + second * (mid - 0.5 * female)) + (1 + 0.5 * female) * rng.normal(size=size)
    y[rng.random(size) < 0.1] = np.nan
    columns = {"female": female, "score": score, "A1": first, "mid": mid, "A2": second, "y": y}
    return pd.DataFrame(columns)


def study(effect: float) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    estimates, errors = [], []
    for _ in range(TRIALS):
        stage2 = iq.fit_stage2(
            STAGE2, make_trial(rng, effect), treatments=("A1", "A2"), pseudo_outcome="fitted"
        )
        fits = {"main": stage2.fit_main(STAGE1), "contrast": stage2.fit_contrast_mean(STAGE1)}
        estimates.append(pd.concat({name: fit.params for name, fit in fits.items()}))
        errors.append(pd.concat({name: fit.bse for name, fit in fits.items()}))
    squares = (pd.DataFrame(estimates) - pd.DataFrame(estimates).mean()) ** 2
    variances = pd.DataFrame(errors) ** 2
    ratio = np.sqrt(variances.mean() / squares.mean())
    relative = variances / variances.mean() - squares / squares.mean()
    truth = effect * np.array([0, 0, 0.6, -0.3, 0, 0, -0.5, 0.6, -0.3, 0])
    coverage = ((pd.DataFrame(estimates) - truth).abs() <= 1.97 * pd.DataFrame(errors)).mean()
    error = ratio * relative.sem() / 2
    return pd.DataFrame({"ratio": ratio, "mc_error": error, "coverage": coverage})


if __name__ == "__main__":
    table = pd.concat({effect: study(effect) for effect in (0, 0.25, 1)}, names=["effect"])
    table["z"] = (table.ratio - 1) / table.mc_error
    print("Root mean squared standard error over the SD of the estimates", table.round(3), sep="\n")
    # As the effect vanishes, some estimates become a product of two errors. The sandwich then
    # counts that product twice, and no estimate of variance that stays positive is unbiased.
    is_off = table.z.abs() > 3
    report(
        {
            "ratio within three Monte Carlo errors of 1": table.ratio[is_off].to_dict(),
            "94–96%": outside(table.coverage, *COVERAGE),
        }
    )
