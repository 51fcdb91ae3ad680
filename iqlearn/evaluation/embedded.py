"""The fixed regimes that a SMART's design embeds, compared with one another."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, product
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, NotEstimableError, check_alpha, naming
from iqlearn.core.estimates import Estimates
from iqlearn.core.groups import patterns
from iqlearn.core.simultaneous import PairwiseComparisons
from iqlearn.evaluation.influence import ValueEstimate, joint_error
from iqlearn.evaluation.policy import Policy
from iqlearn.evaluation.setting import Evaluation
from iqlearn.evaluation.user_rule import NOBODY, not_yet_known
from iqlearn.evaluation.valuation import as_value, estimate_value
from iqlearn.evaluation.value import Value
from iqlearn.reporting import trial_plots
from iqlearn.reporting.canvas import Axes, Figure
from iqlearn.reporting.summary import Section, Summary

_MOST_REGIMES = 64


@dataclass(frozen=True, repr=False, eq=False)
class EmbeddedRegimes:
    """The value of each fixed regime. ``regimes[labels]`` gives one of them, to subtract.

    Attributes
    ----------
    table : DataFrame
        ``estimate``, ``se``, ``lower`` and ``upper``, indexed by each regime's labels.
    differences : DataFrame
        The same for each pair, first less second, with ``pvalue``. The intervals hold for all
        pairs at once, and the p-values are adjusted to match.
    best : list
        The regimes that may be best: the set holds the best one with chance 1 − alpha.

    Notes
    -----
    The assumptions are those of :class:`Value`.

    Examples
    --------
    >>> import iqlearn as iq
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 + A2 * month4_BMI"]
    >>> fit = iq.QLearning(formulas, iq.load_dataset("weight_loss"), treatments=("A1", "A2")).fit()
    >>> fit.embedded_regimes().table.index.tolist()
    [('CD', 'CD'), ('CD', 'MR'), ('MR', 'CD'), ('MR', 'MR')]
    """

    table: pd.DataFrame
    differences: pd.DataFrame
    best: list[Any]
    _values: Mapping[Any, Value]
    _alpha: float
    _scale: str
    _notes: Sequence[str]

    def __getitem__(self, labels: Any) -> Value:
        return self._values[labels]

    def summary(self) -> Summary:
        """Both tables.

        Returns
        -------
        Summary
        """
        level = f"{100 * (1 - self._alpha):g}%"
        marks = ["yes" if labels in self.best else "no" for labels in self.table.index]
        sizes = [round(each.effective_n) for each in self._values.values()]
        values = self.table.copy()
        values["effective n"], values["may be best"] = sizes, marks
        pairs = self.differences.rename(columns={"pvalue": "p-value"})
        pairs.index = pd.MultiIndex.from_tuples(
            [tuple(map(_name, pair)) for pair in pairs.index], names=pairs.index.names
        )
        adjusted = f"The {level} intervals hold for all pairs at once, and p-values are adjusted."
        sections = [
            Section(self._scale, values, self._notes, [f"Each interval is {level}."]),
            Section("Differences", pairs, below=[adjusted], formats={"p-value": "pvalue"}),
        ]
        return Summary("Embedded regimes", sections)

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """A forest plot, which marks the regimes that may be best.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw.

        Returns
        -------
        Figure
        """
        table = self.table.set_axis([_name(labels) for labels in self.table.index])
        is_best = np.array([labels in self.best for labels in self.table.index])
        xlabel = f"{self._scale}, with {100 * (1 - self._alpha):g}% interval"
        return trial_plots.plot_forest(
            table, is_best, xlabel, ", ".join(map(str, self.table.index.names)), ax
        )

    def __repr__(self) -> str:
        return self.summary().as_text()


def compare_embedded(
    evaluation: Evaluation,
    as_policy: Callable[[Sequence[Array]], Policy],
    by: Mapping[str, str],
    alpha: float,
    seed: int,
) -> EmbeddedRegimes:
    """``as_policy`` gives each regime's arms their outcome model, if any."""
    check_alpha(alpha)
    trial = evaluation.trial
    names, by = list(trial.options.treatments), trial.by_treatment("by", by)
    for name, given in by.items():
        column, future = trial.table.spelling(given), evaluation.future(names.index(name) + 1)
        if column in future:
            raise not_yet_known(column, future[column], name)
    found: dict[Any, ValueEstimate] = {}
    for labels, arms in enumerate_regimes(evaluation, by, evaluation.patients):
        if len(found) == _MOST_REGIMES:
            raise NotEstimableError(
                f"There are over {_MOST_REGIMES} embedded regimes. Use value() for some."
            )
        key = labels if len(labels) > 1 else labels[0]
        with naming(f"Regime {_name(key)}"):
            found[key] = estimate_value(evaluation, as_policy(arms))
    values = {key: as_value(evaluation, found[key], _name(key), seed) for key in found}
    index = pd.Index(list(found), tupleize_cols=len(names) > 1).set_names(names)
    rows = [(value.estimate, value.se, *value.conf_int(alpha)) for value in values.values()]
    table = pd.DataFrame(rows, index, ["estimate", "se", "lower", "upper"])

    rng = np.random.default_rng(seed)
    error = joint_error(list(found.values()), evaluation.units, rng)
    pairs = PairwiseComparisons(Estimates(index, table["estimate"].to_numpy(), error), rng)
    best = list(compress(found, pairs.may_be_best(evaluation.direction, alpha)))
    return EmbeddedRegimes(
        table, pairs.table(alpha), best, values, alpha, evaluation.cohort.scale, evaluation.notes
    )


def enumerate_regimes(
    evaluation: Evaluation, by: Mapping[str, str], following: Array, stage: int = 0
) -> Iterator[tuple[tuple[Hashable, ...], list[Array]]]:
    """Labels and arms after ``stage`` stages: one treatment for each group with its own options."""
    if stage == len(evaluation.courses):
        yield (), []
        return
    treatment, course = evaluation.trial.treatments[stage], evaluation.courses[stage]
    features, rows = evaluation.features[stage], following & course.is_at_risk
    options = np.zeros((len(rows), 1), dtype=bool) if features is None else features.options
    group, is_split = np.zeros(len(rows), dtype=int), treatment.name in by and rows.any()
    if is_split:
        group = evaluation.trial.histories[stage].table[by[treatment.name]].labels.codes
        if (group[rows] < 0).any():
            raise ValueError(
                f"{by[treatment.name]!r} is missing for some patients who were treated."
            )
    group = patterns(group, ~options)
    leaders = [np.flatnonzero(rows & (group == each))[0] for each in np.unique(group[rows])]
    for choice in product(*(np.flatnonzero(options[leader]) for leader in leaders)):
        # Patients who are off this path keep their own treatment, for the outcome models' sake.
        arms = course.arms.copy()
        for leader, arm in zip(leaders, choice, strict=True):
            arms[group == group[leader]] = arm
        chosen = [treatment.labels[arm] for arm in choice]
        label: Hashable = " / ".join(map(str, chosen)) if chosen else NOBODY
        if not is_split and len(set(chosen)) == 1:
            label = chosen[0]
        onward = following & (~course.is_at_risk | (course.arms == arms))
        for labels, later_arms in enumerate_regimes(evaluation, by, onward, stage + 1):
            yield (label, *labels), [arms, *later_arms]


def _name(labels: Any) -> str:
    return ", ".join(map(str, labels)) if isinstance(labels, tuple) else str(labels)
