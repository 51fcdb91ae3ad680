"""The batched bootstrap: a resample is a row of counts, and a block of them is one refit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from iqlearn.common import Array, count, progress_bar
from iqlearn.design.formula import columns_of
from iqlearn.design.regression import Regression
from iqlearn.design.table import Column
from iqlearn.estimators.iq_learning import VarianceStep
from iqlearn.estimators.steps import Fit, Noise, QFunction, chains
from iqlearn.inference.sandwich import residual_df, residuals
from iqlearn.inference.targets import Target

# A block of weights is quickest while it fits in the processor's cache, but it takes a few dozen
# resamples to pay for the Gram products. The last bound keeps memory from growing with n × reps.
_CACHE_CELLS = 2**16
_EFFICIENT_BLOCK = 64
_MOST_CELLS = 2**22
# The weight added to every row of a resample that has lost a level. The lost level then keeps its
# estimate from the data, and everything else stays as it was drawn.
_RESCUE_WEIGHT = 0.01
_FRAGILE_LEVERAGE = 0.499
_MANY_SINGULAR = 0.05


@dataclass(frozen=True)
class Units:
    """What is resampled: ``rows`` are positions among ``size`` rows of data."""

    rows: Array
    size: int

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self, reps: int, m: int, rng: np.random.Generator) -> Array:
        """(reps, size) counts of m draws with replacement."""
        drawn = self.rows.take(rng.integers(len(self.rows), size=(reps, m), dtype=np.uint32))
        drawn += self.size * np.arange(reps)[:, None]
        counts = np.bincount(drawn.ravel(), minlength=reps * self.size)
        return counts.reshape(reps, self.size).astype(float)

    def within(self, counts: Array) -> "Units":
        """The units of one resample, from which to resample again."""
        return Units(np.repeat(self.rows, counts[self.rows].astype(int)), self.size)


def resampling_units(regressions: Sequence[Regression]) -> Units:
    """The rows that some regression uses, in an order that follows from their values alone.

    The same seed then draws the same patients however the frame is sorted.
    """
    table = regressions[0].trial.table
    rows = np.flatnonzero(np.logical_or.reduce([each.sample.used for each in regressions]))
    terms = [term for each in regressions for term in each.formula.terms]
    treatments = [each.name for each in regressions[0].trial.treatments]
    covariates = [name for name in columns_of(terms) if name not in treatments]
    # The outcome's size comes first and the treatments last, so that signs and labels matter least.
    keys = [np.abs(_sortable(table[name])) for name in regressions[0].outcome.columns]
    keys += [_sortable(table[name]) for name in (*covariates, *treatments)]
    keys += [_sortable(table[name]) for name in regressions[0].outcome.columns]
    return Units(rows[np.lexsort([key[rows] for key in reversed(keys)])], len(table))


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
    statistic: Callable[[Sequence[Fit]], Array],
    units: Units,
    m: int,
    reps: int,
    rng: np.random.Generator,
) -> Draws:
    """Refit every stage on ``reps`` resamples of size ``m``."""
    blocks = []
    singular = 0
    sizes = [step.sample.features.size**2 for step in target.q_function.steps]
    width = max(units.size, math.prod(target.shape), *sizes)
    block = max(_CACHE_CELLS // width, min(_EFFICIENT_BLOCK, _MOST_CELLS // width), 1)
    pooled = _pooled_noise(target, units, reps, rng.spawn(1)[0])
    with progress_bar(reps, "Resampling") as bar:
        for start in range(0, reps, block):
            size = min(block, reps - start)
            noise = {step: (rows, each[start:][:size]) for step, (rows, each) in pooled.items()}
            fits, failed = refit_rescued(target.q_function, units.draw(size, m, rng), noise)
            singular += failed
            blocks.append(statistic(fits))
            bar.update(size)
    return Draws(np.concatenate(blocks), singular)


def refit_rescued(q_function: QFunction, weights: Array, noise: Noise) -> tuple[Sequence[Fit], int]:
    """Refit, giving every row a positive weight in singular resamples; and count those."""
    fits = q_function.refit(weights, noise)
    failed = np.logical_or.reduce([fit.singular for fit in fits])
    if failed.any():
        weights[failed] += _RESCUE_WEIGHT
        fits = q_function.refit(weights, noise)
    return fits, int(failed.sum())


def _pooled_noise(target: Target, units: Units, reps: int, rng: np.random.Generator) -> Noise:
    """Noise for the patients in a cell of one or two, which resampling alone would leave out.

    The fit absorbs such a patient's noise, so it is drawn afresh: the pooled SD times the leverage.
    """
    noise = {}
    for step, fit in chains(target.q_function.steps, target.fits).items():
        leverage = step.sample.solver.leverage
        rows = units.rows[leverage[units.rows] > _FRAGILE_LEVERAGE]
        if len(rows) and not isinstance(step, VarianceStep):
            sd = np.sqrt(np.sum(residuals(step, fit) ** 2) / residual_df(step))
            noise[step] = rows, sd * leverage[rows] * rng.normal(size=(reps, len(rows)))
    return noise
