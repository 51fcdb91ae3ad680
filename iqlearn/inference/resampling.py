"""The batched bootstrap: a resample is a row of counts, and a block of them is one refit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from iqlearn.common import Array, count, progress_bar
from iqlearn.design.formula import columns_of
from iqlearn.design.regression import Regression
from iqlearn.design.table import Column
from iqlearn.estimators.steps import Fit, QFunction

# A block of weights is quickest while it fits in the processor's cache, but it takes a few dozen
# resamples to pay for the Gram products. The last bound keeps memory from growing with n × reps.
_CACHE_CELLS = 2**16
_EFFICIENT_BLOCK = 64
_MOST_CELLS = 2**22
# The weight added to every row of a resample that has lost a level. The lost level then keeps its
# estimate from the data, and everything else stays as it was drawn.
_RESCUE_WEIGHT = 0.01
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
    q_function: QFunction,
    statistic: Callable[[Sequence[Fit]], Array],
    units: Units,
    m: int,
    reps: int,
    rng: np.random.Generator,
    cases: int = 1,
) -> Draws:
    """Refit every stage on ``reps`` resamples of size ``m``. ``cases`` sizes the blocks."""
    blocks = []
    singular = 0
    width = max(units.size, cases, *(step.sample.features.size**2 for step in q_function.steps))
    block = max(_CACHE_CELLS // width, min(_EFFICIENT_BLOCK, _MOST_CELLS // width), 1)
    with progress_bar(reps, "Resampling") as bar:
        for start in range(0, reps, block):
            size = min(block, reps - start)
            fits, failed = refit_rescued(q_function, units.draw(size, m, rng))
            singular += failed
            blocks.append(statistic(fits))
            bar.update(size)
    return Draws(np.concatenate(blocks), singular)


def refit_rescued(q_function: QFunction, weights: Array) -> tuple[Sequence[Fit], int]:
    """Refit, giving every row a positive weight in singular resamples; and count those."""
    fits = q_function.refit(weights)
    failed = np.logical_or.reduce([fit.singular for fit in fits])
    if failed.any():
        weights[failed] += _RESCUE_WEIGHT
        fits = q_function.refit(weights)
    return fits, int(failed.sum())
