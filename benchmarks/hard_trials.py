"""Coverage of the default intervals in small and awkward trials.

    python benchmarks/hard_trials.py [TRIALS] [DESIGN ...]

A row holds when it covers at least 94% (less two Monte Carlo errors), misses at most 5% on either
side (plus the same), and is at most 1.5 times as wide as the errors call for (1.8 with few
clusters, where t is wide). Refusals may not pass 5%.
"""

import sys
import warnings

import confirming_designs
import hard_designs
import numpy as np
from joblib import Parallel, delayed
from measure import report

import iqlearn as iq


def run_trial(design, trial: int) -> dict | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", iq.IQLearnWarning)
        try:
            return design(np.random.default_rng([0, trial]))
        except ValueError:
            return None


def study(design, trials: int) -> dict[str, bool]:
    """Print a row for each target, and return whether each holds."""
    name = design.__name__
    results = Parallel(n_jobs=-1)(delayed(run_trial)(design, trial) for trial in range(trials))
    fitted = [each for each in results if each is not None]
    refused, verdicts = 1 - len(fitted) / trials, {} if fitted else {name: False}
    for target in dict.fromkeys(target for each in fitted for target in each):
        rows = np.array([each[target] for each in fitted if target in each])
        # A set of treatments has no limits: it holds the best one, or does not.
        covers, tails, width = rows.reshape(len(rows), -1).mean(axis=1), (np.nan, np.nan), np.nan
        if rows.dtype != bool:
            estimate, lower, upper, truth = np.moveaxis(rows, -1, 0)
            covers = ((lower <= truth) & (truth <= upper)).mean(axis=1)
            tails = np.mean(truth < lower), np.mean(truth > upper)
            needed = 2 * np.quantile(np.abs(estimate - truth), 0.95, axis=0)
            width = np.median(np.median(upper - lower, axis=0) / needed)
        slack, widest = 2 * covers.std() / np.sqrt(len(covers)), 1.8 if "clusters" in name else 1.5
        misses = [covers.mean() < 0.94 - slack, max(tails) > 0.05 + slack, width > widest]
        verdicts[f"{name}: {target}"] = holds = not any(misses) and refused <= 0.05
        print(
            f"{name:19}{target:18} covers {covers.mean():6.1%} ± {slack / 2:.1%}  tails "
            f"{tails[0]:5.1%} {tails[1]:5.1%}  width ×{width:.2f}  refused {refused:.1%}  "
            f"{'holds' if holds else 'FALLS SHORT'}",
            flush=True,
        )
    return verdicts


if __name__ == "__main__":
    trials, names = int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:]
    designs = [*hard_designs.DESIGNS, *confirming_designs.DESIGNS]
    chosen = [design for design in designs if not names or design.__name__ in names]
    verdicts = {row: holds for each in chosen for row, holds in study(each, trials).items()}
    short = [row for row, holds in verdicts.items() if not holds]
    report({f"every row holds, but for {short}" if short else "every row holds": not short})
