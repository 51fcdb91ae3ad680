"""Values and Q1 against forward simulation, in random combinations of the design options.

python benchmarks/combinations_of_options.py [FIRST_SEED] [LAST_SEED]
"""

import sys
from collections import Counter

import numpy as np
from combinations import REFUSALS, Combination, errors
from joblib import Parallel, delayed
from measure import report

MOST_ERRORS = 4


def run(seed: int):
    return errors(seed, 15_000 if Combination.draw(seed).target else 60_000)


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:3])) if sys.argv[1:] else range(1000, 1300)
    results = dict(zip(seeds, Parallel(n_jobs=-1)(delayed(run)(s) for s in seeds), strict=True))
    fitted = {seed: each for seed, each in results.items() if isinstance(each, dict)}
    refused = [each for each in results.values() if isinstance(each, str)]
    print("Refused:", Counter(reason for reason in REFUSALS for e in refused if reason in e))
    misses = {}
    for seed, found in fitted.items():
        if missed := {
            name: round(float(z), 1) for name, z in found.items() if abs(z) > MOST_ERRORS
        }:
            misses[seed] = missed
            print(seed, missed, Combination.draw(seed), sep="\n  ")
    every = np.array([z for found in fitted.values() for z in found.values()])
    print(
        f"{len(fitted)} fitted, {len(every):,} estimates. Errors in standard errors: "
        f"root mean square {np.sqrt(np.mean(every**2)):.2f}, largest {np.abs(every).max():.1f}"
    )
    report({f"every estimate within {MOST_ERRORS} standard errors": not misses})
