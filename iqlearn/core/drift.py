"""A smooth trend over the order of collection: its terms, and how many of them the data call for.

When allocation adapts, an arm is given mostly early or mostly late, so a trend passes for its
effect. The terms are polynomials with a mean of zero, so that a model's other terms describe the
average over the study, on the scale of any link.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.common import OVERWHELMING, SUGGESTIVE, Array, describe_pvalue
from iqlearn.core.least_squares import LeastSquares

MOST_DEGREES = 5
_ROWS_A_TERM = 20
# Time moves in at most this many steps, which no smooth trend can tell from more.
_MOST_STEPS = 1_000


class DriftRule(NamedTuple):
    """Each degree, beyond any line that is always fitted, must add the χ² of this ``pvalue``."""

    has_line: bool
    pvalue: float


# Weighting has no defence against a trend that is too small to detect, and a line costs it little.
WEIGHTED = DriftRule(True, 0.1)
# Debiasing withstands a small trend, and a line can double the width of a mean's interval.
DEBIASED_ARMS = DriftRule(False, SUGGESTIVE)
# A regression may be of a wandering series, which mimics a trend.
DEBIASED = DriftRule(False, OVERWHELMING)


@dataclass(frozen=True)
class Timeline:
    """``step`` numbers each row's place in time, and ``terms`` is (steps, degrees)."""

    step: Array
    terms: Array

    @classmethod
    def of(cls, ranks: Array) -> "Timeline":
        """Rows that were collected together share a rank. Ranks count up from zero."""
        step = ranks * min(ranks.max() + 1, _MOST_STEPS) // (ranks.max() + 1)
        sizes = np.bincount(step)
        middles = (np.cumsum(sizes) - sizes / 2) / len(step)
        powers = np.polynomial.legendre.legvander(
            2 * middles - 1, min(MOST_DEGREES, len(sizes) - 1)
        )
        return cls(step, (powers - sizes @ powers / len(step))[:, 1:])

    def columns(self, degrees: Any) -> Array:
        """(n, k), for a list of degrees."""
        return np.asarray(self.terms[:, np.array(degrees, dtype=int) - 1][self.step])


@dataclass(frozen=True)
class Drift:
    """The ``degrees`` of the terms to fit, and the χ² test of those or else of a straight line."""

    degrees: tuple[int, ...] = ()
    statistic: float = np.nan
    pvalue: float = np.nan

    def describe(self, subject: str) -> list[str]:
        """``subject`` is what depends on the time."""
        if np.isnan(self.pvalue):
            return []
        test = f"Drift ({describe_pvalue(self.pvalue)})"
        if not self.degrees:
            return [f"{test} is not adjusted for"]
        shape = "a line" if self.degrees == (1,) else f"a polynomial of degree {self.degrees[-1]}"
        return [f"{test} is adjusted for, as {shape}. {subject} for the average over the study"]

    def as_checks(self, alpha: float) -> pd.DataFrame:
        is_flagged = self.pvalue < alpha
        advice = "Time is adjusted for." if self.degrees else "Pass drift=1 to adjust for it."
        row = self.statistic, self.pvalue, is_flagged, advice if is_flagged else ""
        index = pd.Index(["drift"], name="check")
        return pd.DataFrame([row], index, ["statistic", "pvalue", "flagged", "try"])


def check_drift(drift: object) -> None:
    if drift != "auto" and drift not in range(MOST_DEGREES + 1):
        raise ValueError(
            f"drift must be 'auto', False, or a degree from 1 to {MOST_DEGREES}, not {drift!r}."
        )


def find_drift(
    timeline: Timeline,
    solver: LeastSquares,
    resid: Array,
    drift: Any,
    scale: Array | float = 1.0,
    *,
    rule: DriftRule = WEIGHTED,
) -> Drift:
    """For the residuals of an unweighted ``solver``, whose rows were multiplied by ``scale``.

    With Z its basis, T the terms and RᵀR = TᵀT − TᵀZZᵀT, the scores z = R⁻ᵀTᵀr/σ are independent
    standard normals, one for each degree, unless there is a trend.
    """
    factor = scale * solver.used
    # Summing within steps first keeps a long log quick. Its steps are runs of rows.
    runs = np.flatnonzero(np.diff(timeline.step, prepend=-1))
    terms = timeline.terms[timeline.step[runs]]

    def summed(values: Array) -> Array:
        return np.asarray(np.add.reduceat(values, runs, axis=-1))

    shared = summed(solver.basis.T * scale if np.ndim(scale) else solver.basis.T) @ terms
    whole = (terms.T * summed(factor**2)) @ terms
    information, sums = whole - shared.T @ shared, summed(resid * factor) @ terms
    most = (
        solver.df_resid // _ROWS_A_TERM if drift in ("auto", 0) else min(drift, solver.df_resid - 1)
    )
    # A degree that the model's own terms span is no candidate.
    kept: list[int] = []
    for degree in range(min(most, len(sums))):
        own = information[np.ix_([*kept, degree], [*kept, degree])]
        if np.linalg.eigvalsh(own)[0] > 1e-4 * whole[degree, degree]:
            kept.append(degree)
    if not kept:
        return Drift()
    explained = (
        np.linalg.solve(np.linalg.cholesky(information[np.ix_(kept, kept)]), sums[kept]) ** 2
    )
    total = resid @ (resid * solver.used)
    variance = max(total - explained.sum(), 1e-12 * total, 1e-300) / (solver.df_resid - len(kept))
    statistics = np.append(0, np.cumsum(explained) / variance)
    size = len(kept) if drift else 0
    if drift == "auto":
        least = int(rule.has_line and kept[0] == 0)
        penalty = special.chdtri(1, rule.pvalue)
        size = least + int(np.argmax((statistics - penalty * np.arange(len(statistics)))[least:]))
    statistic = float(statistics[max(size, 1)])
    pvalue = float(special.chdtrc(max(size, 1), statistic))
    return Drift(tuple(each + 1 for each in kept[:size]), statistic, pvalue)
