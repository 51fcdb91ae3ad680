"""Timing, memory, coverage and verdicts for the benchmark scripts."""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def best_seconds(*tasks: Callable[[], object], repeats: int = 3) -> list[float]:
    """The best time of each task. They take turns, so a busy spell hits all alike."""
    best = [float("inf")] * len(tasks)
    for _ in range(repeats):
        for position, task in enumerate(tasks):
            start = time.perf_counter()
            task()
            best[position] = min(best[position], time.perf_counter() - start)
    return best


def peak_megabytes(task: Callable[[], object]) -> float:
    """The most memory that the task holds at once, beyond what was held before it."""
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def covers(limits: pd.DataFrame, truth: ArrayLike) -> float:
    truth = np.ravel(truth)
    return np.mean((limits["lower"].to_numpy() <= truth) & (truth <= limits["upper"].to_numpy()))


def width(limits: pd.DataFrame) -> float:
    return np.mean(limits["upper"].to_numpy() - limits["lower"].to_numpy())


def report(targets: dict[str, bool]) -> None:
    """Print each target, and exit with an error if any is missed."""
    for target, is_met in targets.items():
        print("met   " if is_met else "MISSED", target)
    raise SystemExit(not all(targets.values()))
