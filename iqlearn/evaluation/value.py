"""The value of a regime, or the difference between two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, count
from iqlearn.core.bootstrap import Units
from iqlearn.core.distributions import t_critical, t_pvalue
from iqlearn.evaluation.evaluator import Valuation, Valued
from iqlearn.evaluation.scores import Estimate, error_roots
from iqlearn.reporting.summary import Section, Summary
from iqlearn.trial.assignment import describe_propensity
from iqlearn.trial.outcome import TotalOutcome
from iqlearn.trial.trial import Trial

METHOD_NAMES = {
    "aipw": "augmented inverse-probability weighting",
    "ipw": "inverse-probability weighting",
    "plugin": "plug-in, which trusts the Q-functions entirely",
}
# A weight is extreme when it is this many times the mean among those who followed the regime.
_EXTREME = 5
_FEW_EVENTS = 10


@dataclass(frozen=True, repr=False, eq=False)
class Value:
    """The mean outcome if every patient followed a regime.

    Subtracting two values on the same patients gives their difference, with a paired interval.

    Notes
    -----
    It assumes that treatments were randomised or unconfounded, that every patient could have
    followed the regime, and that dropout depends only on the history in the models.

    Examples
    --------
    >>> import iqlearn as iq
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 + A2 * month4_BMI"]
    >>> fit = iq.QLearning(formulas, iq.load_dataset("weight_loss"), treatments=("A1", "A2")).fit()
    >>> (fit.value() - fit.value(("CD", "CD"))).estimate > 0
    True
    """

    _name: str
    _estimate: Estimate
    _trial: Trial
    _units: Units
    _weights: Array | None
    _patients: Array
    _notes: Sequence[str]
    _seed: int
    _scale: str
    _outcome: TotalOutcome
    _events: Array | None = None
    _inverse: Callable[[float], Array] | None = None

    @property
    def estimate(self) -> float:
        """The estimated value."""
        return self._estimate.value

    @cached_property
    def se(self) -> float:
        """The standard error."""
        roots = error_roots([self._estimate], self._units, np.random.default_rng(self._seed))
        return float(np.linalg.norm(roots))

    @property
    def pvalue(self) -> float:
        """Two-sided, against zero."""
        if self.se == 0:
            return float(self.estimate == 0)
        return float(t_pvalue(self._estimate.df, self.estimate / self.se))

    @property
    def weights(self) -> "pd.Series[float]":
        """Each patient's inverse-probability weight: zero unless they followed the regime."""
        if self._weights is None:
            raise AttributeError("A difference has no weights of its own.")
        weights = (self._weights * self._trial.base_weights)[self._patients]
        return pd.Series(weights, index=self._trial.table.frame.index[self._patients])

    @property
    def effective_n(self) -> float:
        """The number of equally weighted patients that the weights are worth."""
        weights = self.weights.to_numpy()
        return float(weights.sum() ** 2 / np.sum(weights**2)) if weights.any() else 0.0

    def conf_int(self, alpha: float = 0.05) -> tuple[float, float]:
        """The lower and upper limits."""
        margin = float(t_critical(self._estimate.df, alpha)) * self.se
        lower, upper = self.estimate - margin, self.estimate + margin
        if self._inverse is not None:
            # A quantile of tied outcomes jumps, which a symmetric interval cannot follow.
            low, high = self._inverse(margin)
            return float(min(lower, low)), float(max(upper, high))
        if self._events is None or self._weights is None:
            return lower, upper
        followed = self._events[self._weights > 0]
        if len(followed) and min(followed.sum(), np.sum(~followed)) < _FEW_EVENTS:
            # So few events say little of their own variance, so Wilson's interval is a floor.
            from statsmodels.stats.proportion import proportion_confint

            size = self.effective_n
            low, high = proportion_confint(
                np.clip(self.estimate, 0, 1) * size, size, alpha, "wilson"
            )
            lower, upper = min(lower, low), max(upper, high)
        return float(np.clip(lower, 0, 1)), float(np.clip(upper, 0, 1))

    def summary(self, alpha: float = 0.05) -> Summary:
        """The estimate and its interval, with the effective sample size and extreme weights."""
        lower, upper = self.conf_int(alpha)
        row = {"estimate": self.estimate, "std err": self.se, "lower": lower, "upper": upper}
        below = [f"The interval is {100 * (1 - alpha):g}%."]
        if self._weights is None:
            row["p-value"] = self.pvalue
        elif len(followed := self.weights[self.weights > 0]):
            extreme = int((followed > _EXTREME * followed.mean()).sum())
            below.append(
                f"{len(followed):,} of {count(self._patients.sum(), 'patient')} followed the "
                f"regime to the end: an effective sample size of {self.effective_n:.1f}. The "
                f"largest weight is {followed.max():.3g}, and {extreme:,} exceed {_EXTREME} times "
                "their mean."
            )
        table = pd.DataFrame(row, index=[self._name])
        title = "Difference in value" if self._weights is None else "Value of a regime"
        return Summary(
            title, [Section(self._scale, table, self._notes, below, {"p-value": "pvalue"})]
        )

    def __sub__(self, other: "Value") -> "Value":
        if not isinstance(other, Value):
            return NotImplemented
        one = self._trial
        if self._scale != other._scale:
            raise ValueError(f"These values have different scales: {self._scale}; {other._scale}.")
        if not are_paired(one, other._trial):
            raise ValueError(
                "A paired difference needs two values on the same patients: the same rows in the "
                "same order, with the same clusters and weights."
            )
        if self._outcome.differs_from(other._outcome):
            raise ValueError(
                f"These are values of different outcomes: {self._outcome.label!r} and "
                f"{other._outcome.label!r} differ for some patients."
            )
        patients = self._patients | other._patients
        units = (
            self._units if (self._units.unit < len(self._units))[patients].all() else other._units
        )
        if not (units.unit < len(units))[patients].all():
            units = Units.of(np.flatnonzero(patients), one)
        name, notes = (
            f"({self._name}) - ({other._name})",
            list(dict.fromkeys([*self._notes, *other._notes])),
        )
        return Value(
            name,
            self._estimate - other._estimate,
            one,
            units,
            None,
            patients,
            notes,
            self._seed,
            self._scale,
            self._outcome,
        )

    def __repr__(self) -> str:
        lower, upper = self.conf_int()
        return f"<Value of {self._name}: {self.estimate:.4g} ({lower:.4g} to {upper:.4g})>"


def are_paired(one: Trial, other: Trial) -> bool:
    pairs = zip(_groupings(one), _groupings(other), strict=True)
    same_index = one.table.frame.index.equals(other.table.frame.index)
    return same_index and all(np.array_equal(*pair) for pair in pairs)


def _groupings(trial: Trial) -> list[Array]:
    """What identifies the patients, whatever the labels."""
    clusters = np.zeros(len(trial.table)) if trial.clusters is None else trial.clusters
    return [
        pd.factorize(trial.treatments[0].arms)[0],
        pd.factorize(clusters)[0],
        trial.base_weights,
    ]


def make_value(
    valuation: Valuation,
    valued: Valued,
    name: str,
    propensity: Any,
    seed: int,
    notes: Sequence[str] = (),
) -> Value:
    about = [*describe_method(valuation.method, propensity), *notes]
    common = valuation.trial, valuation.units, valued.weights, valuation.patients
    return Value(
        name,
        valued.estimate,
        *common,
        about,
        seed,
        valuation.scale,
        valuation.outcome,
        valued.events,
        valued.inverse,
    )


def describe_method(method: str, propensity: Any) -> list[str]:
    propensities = [f"Propensities: {describe_propensity(propensity)}"] * (method != "plugin")
    return [f"Method: {METHOD_NAMES[method]}", *propensities]
