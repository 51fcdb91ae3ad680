"""The batched bootstrap: a resample is a row of counts, and a block of them is one refit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, count, progress_bar
from iqlearn.core.sandwich import pooled_sd
from iqlearn.core.steps import Fits, LinearStep, Noise, Step, closure, is_batched
from iqlearn.formula.column import Column
from iqlearn.regimes.estimands import Target
from iqlearn.trial.stage_design import Regression
from iqlearn.trial.trial import Trial

# A block of weights is quickest while it fits in the processor's cache, but it takes a few dozen
# resamples to pay for the Gram products. The last bound keeps memory from growing with n × reps.
_CACHE_CELLS = 40_000
_EFFICIENT_BLOCK = 64
_MOST_CELLS = 2**22
# Fitted scikit-learn models can be large, so few are held at once.
_REFIT_BLOCK = 16
# The weight added to every row of a resample that has lost a level. The lost level then keeps its
# estimate from the data, and everything else stays as it was drawn.
_RESCUE_WEIGHT = 0.01
_FRAGILE_LEVERAGE = 0.499
_MANY_SINGULAR = 0.05


@dataclass(frozen=True)
class Units:
    """What is resampled: patients, or clusters of them.

    ``rows`` are the rows in play, in a fixed order. ``unit`` numbers each row's unit, from 0 to
    ``size`` − 1, and is ``size`` for other rows. ``pool`` lists the units of a resample, when that
    is to be resampled again.
    """

    rows: Array
    unit: Array
    size: int
    sampling_weights: Array | None = None
    pool: Array | None = None

    @classmethod
    def of(cls, rows: Array, trial: Trial) -> "Units":
        clusters = trial.clusters
        numbers = np.arange(len(rows)) if clusters is None else pd.factorize(clusters[rows])[0]
        size = int(numbers.max()) + 1
        unit = np.full(len(trial.table), size)
        unit[rows] = numbers
        return cls(rows, unit, size, trial.weights)

    def __len__(self) -> int:
        return self.size

    def counts(self, reps: int, m: int, rng: np.random.Generator) -> Array:
        """(reps, size + 1) counts of m draws with replacement."""
        drawn = rng.integers(self.size, size=(reps, m), dtype=np.uint32)
        drawn = drawn if self.pool is None else self.pool[drawn]
        cells = drawn + (self.size + 1) * np.arange(reps)[:, None]
        return np.bincount(cells.ravel(), minlength=reps * (self.size + 1)).reshape(reps, -1)

    def weights(self, counts: Array) -> Array:
        """(reps, n) row weights, from a weight for each unit."""
        weights = counts.astype(float).take(self.unit, axis=1)
        return weights if self.sampling_weights is None else weights * self.sampling_weights

    def within(self, counts: Array) -> "Units":
        return replace(self, pool=np.repeat(np.arange(self.size + 1), counts))


def resampling_units(regressions: Sequence[Regression], rows: Array | None = None) -> Units:
    """The rows that some regression uses, in an order that follows from their values alone.

    The same seed then draws the same patients however the frame is sorted.
    """
    trial = regressions[0].trial
    used = (
        np.logical_or.reduce([each.sample.used for each in regressions]) if rows is None else rows
    )
    rows, treatments = np.flatnonzero(used), [each.name for each in trial.treatments]
    covariates = {
        (each.stage, name): each.history.table[name]
        for each in regressions
        for name in each.formula.columns
        if name not in treatments
    }
    # The outcome's size comes first and the treatments last, so that signs and labels matter least.
    keys = [np.abs(trial.outcome.values), *map(_sortable, covariates.values())]
    keys += [*(each.arms for each in trial.treatments), trial.outcome.values, trial.base_weights]
    keys += [] if trial.clusters is None else [trial.clusters]
    return Units.of(rows[np.lexsort([key[rows] for key in reversed(keys)])], trial)


def _sortable(column: Column) -> Array:
    return np.asarray(column.values.codes if column.kind == "label" else column.values)


def describe_singular(details: Mapping[str, Any]) -> str:
    singular = details.get("singular", 0)
    if not singular:
        return ""
    text = f"{count(singular, 'resample')} lost a level, which then kept its estimate."
    if singular > _MANY_SINGULAR * details["reps"]:
        text += " Intervals that rest on so few patients can be too narrow."
    return text


@dataclass(frozen=True)
class Draws:
    """A statistic's value in each resample, and how many resamples were singular as drawn."""

    values: Array
    singular: int


def resample(
    target: Target,
    statistic: Callable[[Fits], Array],
    units: Units,
    m: int,
    reps: int,
    rng: np.random.Generator,
) -> Draws:
    """Refit every stage on ``reps`` resamples of size ``m``."""
    blocks = []
    singular = 0
    sizes = [step.sample.features.size**2 for step in target.q_function.steps]
    width = max(len(units.unit), math.prod(target.shape), *sizes)
    block = max(_CACHE_CELLS // width, min(_EFFICIENT_BLOCK, _MOST_CELLS // width), 1)
    if not is_batched(target.q_function.steps):
        block = min(block, _REFIT_BLOCK)
    pooled = _pooled_noise(target, units, reps, rng.spawn(1)[0])
    with progress_bar(reps, "Resampling") as bar:
        for start in range(0, reps, block):
            size = min(block, reps - start)
            noise = {step: (rows, each[start:][:size]) for step, (rows, each) in pooled.items()}
            fits, failed = refit_rescued(
                target.q_function.steps, units, units.counts(size, m, rng), noise
            )
            singular += failed
            blocks.append(statistic(fits))
            bar.update(size)
    return Draws(np.concatenate(blocks), singular)


def refit_rescued(
    steps: Sequence[Step], units: Units, counts: Array, noise: Noise | None = None
) -> tuple[Fits, int]:
    """Refit, giving every unit a positive weight in singular resamples; and count those."""
    fits = Fits(units.weights(counts), noise)
    failed = fits.singular(steps)
    if failed.any():
        fits = Fits(units.weights(counts + _RESCUE_WEIGHT * failed[:, None]), noise)
    return fits, int(failed.sum())


def _pooled_noise(target: Target, units: Units, reps: int, rng: np.random.Generator) -> Noise:
    """Noise for the patients in a cell of one or two, which resampling alone would leave out.

    The fit absorbs such a patient's noise, so it is drawn afresh: the pooled SD times the leverage.
    """
    noise: dict[Step, tuple[Array, Array]] = {}
    for step in closure(target.q_function.steps):
        leverage = step.sample.solver.leverage
        rows = units.rows[leverage[units.rows] > _FRAGILE_LEVERAGE]
        if len(rows) and isinstance(step, LinearStep):
            sd = pooled_sd(step, target.fits) * leverage[rows]
            noise[step] = rows, sd * rng.normal(size=(reps, len(rows)))
    return noise
