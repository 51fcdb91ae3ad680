"""The survival curve under a policy, and its value: the curve's area, or its height at the horizon.

A patient counts for every regime that they have followed so far, with a weight that changes each
time a treatment is due. Each first treatment has its own curve, as it may have its own censoring.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from iqlearn.common import Array, NotFollowedError
from iqlearn.core.bootstrap import Units
from iqlearn.core.distributions import t_critical
from iqlearn.core.families import BINOMIAL, GAUSSIAN
from iqlearn.core.kaplan_meier import KaplanMeier, log_log_limits
from iqlearn.core.weighted import effective_size
from iqlearn.evaluation.aipw import NO_FOLLOWER
from iqlearn.evaluation.influence import ValueEstimate
from iqlearn.evaluation.policy import Policy
from iqlearn.evaluation.setting import Evaluation
from iqlearn.reporting.canvas import thin
from iqlearn.reporting.survival_plots import SurvivalCurve
from iqlearn.trial.censoring import Censoring
from iqlearn.trial.follow_up import FollowUp

# The degrees of freedom come from the influence values, and fall to about the number of events.
_LEAST_DF = 3
# Each step of a band costs a pass over the patients, so a large trial's narrow band has fewer.
_BAND_CELLS, _BAND_STEPS = 2_000_000, (50, 400)


@dataclass(frozen=True)
class RegimeCurve:
    """A mixture of ``curves``, one for the ``rows`` of each first treatment that the policy gives.

    ``shares`` are the patients' weights in the mixture, and ``final`` their last, on a mean of 1.
    ``counts`` is a curve that has the weights before censoring, for the numbers at risk.
    """

    curves: Sequence[KaplanMeier]
    rows: Sequence[Array]
    shares: Array
    final: Array
    counts: KaplanMeier
    units: Units
    horizon: float

    @classmethod
    def of(cls, evaluation: Evaluation, policy: Policy) -> "RegimeCurve":
        trial = evaluation.trial
        follow_up = cast(FollowUp, trial.outcome.follow_up)
        censoring = cast(Censoring, trial.censoring)
        weighting = evaluation.weighting(policy.is_unknown)
        follows = np.mean([evaluation.follows(arms) for arms in policy.arms], axis=0)
        follows = follows * evaluation.patients
        changes = np.vstack([np.full(len(trial.table), -np.inf), censoring.starts[1:]])
        weights = weighting.allocation(np.isfinite(censoring.starts)) * follows
        time, has_event = follow_up.time, follow_up.ends_early
        counts = KaplanMeier(time, has_event, changes, weights * trial.base_weights)
        if censoring.depends_on:
            # The curve would mix patients who are censored at different rates. So it takes only
            # those whose outcome is known, with their weights for censoring.
            changes, weights = changes[:1], weighting.fitted[-1] * follows[-1]
        final, weights = weights[-1], weights * trial.base_weights
        if not final.any():
            raise NotFollowedError(NO_FOLLOWER)
        first_arms, entered = evaluation.received[0], weights[0] > 0
        rows = [entered & (first_arms == arm) for arm in np.unique(first_arms[entered])]
        curves = [KaplanMeier(time[r], has_event[r], changes[:, r], weights[:, r]) for r in rows]
        shares = weights[0] / weights[0].sum()
        return cls(curves, rows, shares, final, counts, evaluation.units, follow_up.horizon)

    @property
    def times(self) -> Array:
        """Where it steps down."""
        return np.unique(np.concatenate([curve.times for curve in self.curves]))

    def survival(self, times: Array) -> Array:
        pairs = zip(self.curves, self.rows, strict=True)
        heights = sum(self.shares[rows].sum() * curve.survival(times) for curve, rows in pairs)
        return np.asarray(np.round(heights, 14))

    def height(self, time: float) -> tuple[float, Array]:
        """S(time), and each patient's influence on it."""
        parts = [(float(c.survival(time)), c.survival_errors(time)) for c in self.curves]
        return self._mixed(parts)

    def area(self) -> tuple[float, Array]:
        return self._mixed([curve.area(self.horizon) for curve in self.curves])

    def limits(self, times: Array, alpha: float) -> Array:
        """(2, times): pointwise, on the scale of log(−log S)."""
        limits = np.ones((2, len(times)))
        for column, time in enumerate(times):
            height, errors = self.height(time)
            if 0 < height < 1:
                df = self._fewest_clusters - 1 if self.units.are_clusters else np.inf
                sd = np.linalg.norm(np.bincount(self.units.unit, errors))
                limits[:, column] = log_log_limits(height, t_critical(max(df, 1), alpha) * sd)
            elif time > 0:
                # With no event yet, or no survivor, the limit is Clopper and Pearson's.
                weights = self.counts.weights_at(time if height else 0)
                size = effective_size(weights if height else self.final)
                bound = (alpha / 2) ** (1 / max(size, 1))
                limits[:, column] = (bound, 1) if height else (0, 1 - bound)
        return limits

    def number_at_risk(self, time: float) -> int:
        """Of the patients who have followed the regime so far."""
        return int(np.count_nonzero(self.counts.weights_at(time)))

    def drawn(self, name: str, alpha: float | None) -> SurvivalCurve:
        """With a band, if it has an ``alpha``. Of very many steps, an even spread is drawn."""
        times = np.unique([0, *self.times[thin(len(self.times))], self.horizon])
        steps = min(len(times), np.clip(_BAND_CELLS // len(self.shares), *_BAND_STEPS))
        some = times[np.linspace(0, len(times) - 1, steps).astype(int)]
        limits = None if alpha is None else self.limits(some, alpha)
        return SurvivalCurve(name, times, self.survival(times), some, limits, self.number_at_risk)

    @cached_property
    def _fewest_clusters(self) -> int:
        return len(np.unique(self.units.unit[self.final > 0]))

    def _mixed(self, parts: Sequence[tuple[float, Array]]) -> tuple[float, Array]:
        masses = [self.shares[rows].sum() for rows in self.rows]
        value = round(sum(mass * own for mass, (own, _) in zip(masses, parts, strict=True)), 14)
        errors = np.zeros(len(self.shares))
        for mass, rows, (own, influence) in zip(masses, self.rows, parts, strict=True):
            errors[rows] = mass * influence + self.shares[rows] * (own - value)
        if self.units.are_clusters:
            # As a jackknife would: a cluster pulls the curve towards itself, by about its share.
            held = np.bincount(
                self.units.unit, self.shares * self.final / max(self.shares @ self.final, 1e-300)
            )
            errors /= 1 - np.minimum(held, 0.5)[self.units.unit]
        return float(value), errors


def estimate_survival(evaluation: Evaluation, policy: Policy) -> ValueEstimate:
    outcome, size = evaluation.trial.outcome, len(evaluation.units)

    def measure(curve: RegimeCurve) -> tuple[float, Array]:
        return curve.area() if outcome.family == GAUSSIAN else curve.height(curve.horizon)

    curve = RegimeCurve.of(evaluation, policy)
    value, errors = measure(curve)
    estimate = ValueEstimate(value, errors, errors)
    if policy.in_sample is not None:
        # The folds depend on one another as far as the regime changes with those left out.
        usual = measure(RegimeCurve.of(evaluation, policy.in_sample))[1]
        first = [replace(policy, arms=arms[None]) for arms in policy.arms[: policy.first_splits]]
        changes = np.array([measure(RegimeCurve.of(evaluation, each))[1] - usual for each in first])
        estimate = replace(estimate, instability=changes / np.sqrt(len(first)))
    # ``joint_error`` expects a jackknife's errors, which are this much larger.
    errors = _with_one_event(errors, curve, evaluation) * np.sqrt(size / (size - 1))
    estimate = replace(estimate, errors=errors, k=errors, least_df=_LEAST_DF)
    if outcome.family == BINOMIAL and 0 < value < 1:
        estimate = replace(estimate, limits=partial(log_log_limits, value))
    return estimate.described(curve.final, estimate.noise, outcome.support)


def _with_one_event(errors: Array, curve: RegimeCurve, evaluation: Evaluation) -> Array:
    """No regime has less variance than one typical event in one of its followers would give it."""
    outcome, rows = evaluation.trial.outcome, evaluation.units.rows
    loss = np.mean(outcome.support.high - outcome.observed[outcome.observed < outcome.support.high])
    weights = curve.final * evaluation.trial.base_weights
    shortfall = (loss / effective_size(weights)) ** 2 - errors @ errors
    if shortfall <= 0:
        return errors
    errors = errors.copy()
    towards_middle = -1 if curve.survival(np.array(curve.horizon)) > 0.5 else 1
    errors[rows[weights[rows].argmax()]] += towards_middle * np.sqrt(shortfall)
    return errors


def survival_tables(
    curves: Mapping[Any, RegimeCurve], times: ArrayLike | None, alpha: float
) -> dict[Any, pd.DataFrame]:
    horizon = next(iter(curves.values())).horizon
    grid = np.atleast_1d(np.asarray(horizon if times is None else times, dtype=float))
    if grid.ndim > 1 or not ((grid >= 0) & (grid <= horizon)).all():
        raise ValueError(
            f"times must lie from 0 to the horizon of {horizon:g}. For later ones, refit with a "
            "later horizon=."
        )
    tables = {}
    for key, curve in curves.items():
        lower, upper = curve.limits(grid, alpha)
        columns = {"estimate": curve.survival(grid), "lower": lower, "upper": upper}
        tables[key] = pd.DataFrame(columns, pd.Index(grid, name="time"))
    return tables
