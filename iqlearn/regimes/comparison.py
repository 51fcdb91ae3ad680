"""Candidate fits side by side, on the same folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, Seed, check_alpha, fixed_seed
from iqlearn.core.bootstrap import resampling_units
from iqlearn.core.steps import Fits
from iqlearn.evaluation.evaluator import FOLDS, Policy, Valuation
from iqlearn.evaluation.value import Value, are_paired, make_value
from iqlearn.regimes.iq.q_function import InteractiveQFunction, VarianceStep, among_eligible
from iqlearn.regimes.regime_results import RegimeResults
from iqlearn.reporting.summary import Section, Summary
from iqlearn.trial.outcome import TotalOutcome

LOG_SCORE = "Density log score"


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of :func:`compare`.

    Attributes
    ----------
    table : DataFrame
        A row for each fit: the held-out mean squared error of each regression (smaller is better),
        the log score of the contrast's density (larger is better), and the cross-fitted ``value``
        with ``lower`` and ``upper``.
    agreement : DataFrame
        For each stage and pair of fits, the share of patients given the same treatment.
    values : dict
        Each fit's :class:`Value`. Subtract two for a paired interval.

    Examples
    --------
    >>> import iqlearn as iq
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 + A2 * month4_BMI"]
    >>> fit = iq.QLearning(formulas, iq.load_dataset("weight_loss"), treatments=("A1", "A2")).fit()
    >>> list(iq.compare({"Q": fit}).values)
    ['Q']
    """

    table: pd.DataFrame
    agreement: pd.DataFrame
    values: Mapping[Any, Value]
    _notes: Sequence[str]

    def summary(self) -> Summary:
        """The losses, the values and the agreement."""
        limits = ["value", "lower", "upper"]
        about = ["Mean squared errors: smaller is better. Log score: larger is better."]
        sections = [
            Section("Held-out loss", self.table.drop(columns=limits).T, about, self._notes),
            Section("Cross-fitted value", self.table[limits]),
            Section("Agreement between recommendations", self.agreement),
        ]
        return Summary("Comparison of fits", sections)

    def __repr__(self) -> str:
        return self.summary().as_text()


def compare(
    *fits: RegimeResults | Mapping[Any, RegimeResults] | Sequence[RegimeResults],
    propensity: Any = None,
    folds: int = FOLDS,
    alpha: float = 0.05,
    rng: Seed = 0,
) -> Comparison:
    """Cross-validate fits of the same trial, IQ- and Q-learning alike, on the same folds.

    Parameters
    ----------
    fits
        The fits, or one dict that names them.
    propensity
        As in ``value``.

    Notes
    -----
    Each loss is over the rows that all the fits with that regression use. A stage-1 response comes
    from the stage-2 model, so those losses are comparable only between fits that share it. The
    value of whichever fit wins is optimistic.

    Examples
    --------
    >>> import iqlearn as iq
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 + A2 * month4_BMI"]
    >>> rich = iq.QLearning(formulas, iq.load_dataset("weight_loss"), treatments=("A1", "A2")).fit()
    >>> plain = rich.update(formula=["~ A1", "~ A1 + A2"])
    >>> iq.compare({"rich": rich, "plain": plain}).table["Stage-2 model"].idxmin()
    'rich'
    """
    check_alpha(alpha)
    named = _named(fits)
    first, seed = next(iter(named.values())), fixed_seed(rng)
    for name, fit in named.items():
        is_same = are_paired(fit._trial, first._trial) and not _outcome(fit).differs_from(
            _outcome(first)
        )
        if not is_same or _aim(fit) != _aim(first):
            raise ValueError(f"Fit {name!r} differs from the first in its rows, outcome or target.")
    valuations = {name: Valuation(fit, "aipw", propensity) for name, fit in named.items()}
    rows = np.logical_or.reduce([each.units.unit < len(each.units) for each in valuations.values()])
    units = resampling_units([each._design for each in first._regressions], rows)
    losses, values = {}, {}
    for name, valuation in valuations.items():
        valuation.units = units
        policy = valuation.learned(folds, seed)
        losses[name] = _held_out_losses(named[name], policy)
        values[name] = make_value(valuation, valuation.of(policy), str(name), propensity, seed)

    table = pd.DataFrame(index=pd.Index(list(named), name="fit", tupleize_cols=False))
    for title in sorted(
        dict.fromkeys(t for each in losses.values() for t in each), key=LOG_SCORE.__eq__
    ):
        by_fit = {name: each.get(title, np.array(np.nan)) for name, each in losses.items()}
        by_fit = {name: each for name, each in by_fit.items() if not np.isnan(each).all()}
        if not by_fit:
            continue
        shared = ~np.isnan(list(by_fit.values())).any(axis=0)
        weights = first._trial.base_weights[shared]
        table[title] = [
            np.average(by_fit[n][shared], weights=weights) if n in by_fit else np.nan for n in named
        ]
    table[["value", "lower", "upper"]] = [
        (each.estimate, *each.conf_int(alpha)) for each in values.values()
    ]
    return Comparison(table, _agreement(named), values, _caveats(list(named.values())))


def _outcome(fit: RegimeResults) -> TotalOutcome:
    return TotalOutcome.of([stage.reward for stage in fit._stages])


def _aim(fit: RegimeResults) -> object:
    return fit._goal, fit._trial.direction


def _caveats(fits: Sequence[RegimeResults]) -> list[str]:
    sources = {
        (frozenset(f._regressions[0].params.index), f._stages[0].carries_residuals) for f in fits
    }
    if len(sources) > 1:
        return ["The last stages differ, so the other losses are for different responses."]
    if any(fit._stages[0].density for fit in fits):
        return ["Variance losses differ with the mean model; across those, use the log score."]
    return []


def _named(fits: tuple[Any, ...]) -> dict[Any, RegimeResults]:
    given = fits[0] if len(fits) == 1 and not isinstance(fits[0], RegimeResults) else fits
    named = (
        dict(given)
        if isinstance(given, Mapping)
        else {f"fit {i}": f for i, f in enumerate(given, 1)}
    )
    if not named or not all(isinstance(each, RegimeResults) for each in named.values()):
        raise TypeError("compare takes fitted regimes, or one dict that names them.")
    return named


def _held_out_losses(regime: RegimeResults, policy: Policy) -> dict[str, Array]:
    """For each regression, each row's loss under the fit that left out its fold."""
    losses: dict[str, Array] = {}
    for rows, fits in policy.parts:
        found = {
            each._design.title: _squared_errors(each._step, fits)
            for each in regime._regressions
            if not (isinstance(each._step, VarianceStep) and each._step.result(each._fits).exact[0])
        }
        interactive = among_eligible(regime._stages[0].mean)
        if isinstance(interactive, InteractiveQFunction) and len(interactive.variances) == 1:
            found[LOG_SCORE] = interactive.log_density(fits, rows)
        for title, values in found.items():
            losses.setdefault(title, np.full(len(rows), np.nan))[rows] = values[rows]
    return losses


def _squared_errors(step: Any, fits: Fits) -> Array:
    return np.where(
        step.sample.used, (fits[step].response[0] - step.as_treated(fits)[0]) ** 2, np.nan
    )


def _agreement(named: Mapping[Any, RegimeResults]) -> pd.DataFrame:
    tables = {}
    for stage in range(1, len(next(iter(named.values()))._stages) + 1):
        advice = pd.DataFrame(
            {name: fit.recommend(stage=stage).to_numpy() for name, fit in named.items()}
        ).dropna()
        tables[stage] = pd.DataFrame(
            {name: advice.eq(advice[name], axis=0).mean() for name in named}
        )
    return pd.concat(tables, names=["stage", "fit"])
