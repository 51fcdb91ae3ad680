"""DebiasedLasso beside the classic offline method, with ten signals among hundreds of columns."""

from functools import partial

import numpy as np
import pandas as pd
from measure import outside, report
from scipy import signal

import iqlearn as iq
from iqlearn.adaptive.lasso import scaled_lasso

RUNS = 500
SIGNALS = np.arange(0, 70, 7)
GROUPS = {"signal": SIGNALS, "next to a signal": SIGNALS + 1, "distant null": SIGNALS + 200}
CHOSEN = np.concatenate(list(GROUPS.values()))


def coefficients(p: int, size: float) -> np.ndarray:
    return size * np.isin(np.arange(p), SIGNALS)


def lasso_score(design: np.ndarray, y: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.mean(design**2, axis=0))
    return scaled_lasso(design / scale, y, multiple=0.7) / scale


def two_batches(n: int, p: int, correlation: float):
    theta, options = coefficients(p, 1), {"correlation": correlation, "score": lasso_score}
    return iq.simulate.GaussianTopSampling(theta, sizes=(n // 2, n // 2), **options).sample, theta


def lagged_outcome(theta: np.ndarray, rng: np.random.Generator, n: int = 600) -> pd.DataFrame:
    """The first column is the previous outcome, and the rest are AR(1) series."""
    design = signal.lfilter([np.sqrt(0.75)], [1, -0.5], rng.normal(size=(n, len(theta))), axis=0)
    y = signal.lfilter([1], [1, -theta[0]], design[:, 1:] @ theta[1:] + rng.normal(size=n))
    design[:, 0] = np.append(0, y[:-1])
    return pd.DataFrame(design, columns=[f"x{j + 1}" for j in range(len(theta))]).assign(y=y)


def classic(log: pd.DataFrame, fit: iq.DebiasedResults) -> tuple[np.ndarray, np.ndarray]:
    """Javanmard and Montanari's estimate and standard errors, from the same LASSO."""
    design = log.filter(like="x").to_numpy()
    design = design - design.mean(axis=0) * ("Intercept" in fit.naive.params)
    (n, p), scale = design.shape, np.sqrt(np.mean(design**2, axis=0))
    design, lasso = design / scale, fit.naive.params.filter(like="x").to_numpy()
    gram, units = design.T @ design / n, np.eye(p)[:, CHOSEN]
    # The dual of their constrained programme is a LASSO, solved here by accelerated gradient steps.
    step = 1 / np.linalg.eigvalsh(gram)[-1]
    directions = ahead = units
    for iteration in range(100):
        moved = ahead - step * (gram @ ahead - units)
        shrunk = np.sign(moved) * np.maximum(np.abs(moved) - step * np.sqrt(np.log(p) / n), 0)
        ahead, directions = shrunk + iteration / (iteration + 3) * (shrunk - directions), shrunk
    weights, resid = design @ directions / (n * scale[CHOSEN]), fit.naive.resid.to_numpy()
    kept = design[:, lasso != 0]
    noise = np.linalg.norm(resid - kept @ np.linalg.lstsq(kept, resid, rcond=None)[0]) / np.sqrt(
        fit.df_resid
    )
    return lasso[CHOSEN] + resid @ weights, noise * np.linalg.norm(weights, axis=0)


def run_trial(scenario: tuple, rng: np.random.Generator) -> dict:
    sample, theta, formula = scenario
    log, names = sample(rng=rng), [f"x{j + 1}" for j in CHOSEN]
    fit = iq.DebiasedLasso(
        formula, log, batch="batch" if "batch" in log else None, coefficients=names
    ).fit()
    estimate, error = classic(log, fit)
    limits = {
        "online": fit.conf_int().to_numpy().T,
        "classic": estimate + np.outer([-1.96, 1.96], error),
    }
    results = {}
    for method, (lower, upper) in limits.items():
        covered = ((lower <= theta[CHOSEN]) & (theta[CHOSEN] <= upper)).reshape(3, -1)
        results[method] = dict(zip(GROUPS, covered.mean(axis=1), strict=True))
        results[method] |= {"first signal": covered[0, 0], "width": np.mean((upper - lower)[:10])}
    return results


if __name__ == "__main__":
    lagged = np.append(0.9, coefficients(600, 0.3)[1:])
    scenarios = {
        "L1": (*two_batches(1_000, 600, 0), "y ~ 0 + ."),
        "L3": (*two_batches(600, 800, 0.5), "y ~ ."),
        "L5": (partial(lagged_outcome, lagged), lagged, "y ~ 0 + ."),
    }
    table = iq.simulate.monte_carlo(run_trial, scenarios, trials=RUNS, n_jobs=-1).table
    wide = table.pivot(index=["method", "scenario"], columns="metric", values="estimate")
    error = table[table.metric.isin(list(GROUPS))].mc_error.max()
    print(wide.round(3).to_string(), f"\nMonte Carlo errors of the three groups up to {error:.4f}")
    report({"93.5–97%": outside(wide.loc["online", [*GROUPS, "first signal"]], 0.935, 0.97)})
