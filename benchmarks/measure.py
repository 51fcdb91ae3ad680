"""Timing, memory, coverage and verdicts for the benchmark scripts."""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

# What a 95% interval for a regime should cover, in every cell.
COVERAGE = 0.94, 0.96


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


def outside(cells: pd.Series | pd.DataFrame, low: float = -np.inf, high: float = np.inf) -> dict:
    """The cells that miss a goal, with their values. Missing values are not cells."""
    if isinstance(cells, pd.DataFrame):
        cells = pd.concat({column: cells[column] for column in cells})
    cells = cells.dropna()
    assert len(cells), "Nothing was measured."
    return cells[~cells.between(low, high)].to_dict()


def report(goals: dict[str, bool | dict]) -> None:
    """Print each goal, and every cell ``outside`` it. Exit with an error if any is missed."""
    has_miss = False
    for goal, result in goals.items():
        misses = result if isinstance(result, dict) else {}
        is_met = not misses if isinstance(result, dict) else result
        print("met   " if is_met else "MISSED", goal)
        for cell, value in misses.items():
            print(f"         {cell}: {value:.4g}")
        has_miss |= not is_met
    raise SystemExit(has_miss)
