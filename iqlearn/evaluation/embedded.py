"""The fixed regimes that a SMART's design embeds, compared with one another."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, NotEstimableError, check_alpha, naming
from iqlearn.core.distributions import t_critical, t_pvalue
from iqlearn.evaluation.evaluator import Valuation
from iqlearn.evaluation.scores import error_roots
from iqlearn.evaluation.user_rule import NOBODY, not_yet_known
from iqlearn.evaluation.value import Value, describe_method, make_value
from iqlearn.reporting import trial_plots
from iqlearn.reporting.summary import Section, Summary
from iqlearn.trial.eligibility import patterns

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DRAWS = 20_000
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
        """Both tables."""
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

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """A forest plot, which marks the regimes that may be best."""
        table = self.table.set_axis([_name(labels) for labels in self.table.index])
        is_best = np.array([labels in self.best for labels in self.table.index])
        xlabel = f"{self._scale}, with {100 * (1 - self._alpha):g}% interval"
        return trial_plots.plot_forest(
            table, is_best, xlabel, ", ".join(map(str, self.table.index.names)), ax
        )

    def __repr__(self) -> str:
        return self.summary().as_text()


def compare_embedded(
    valuation: Valuation, propensity: Any, by: Mapping[str, str], alpha: float, seed: int
) -> EmbeddedRegimes:
    check_alpha(alpha)
    names = [each.name for each in valuation.trial.treatments]
    by = valuation.trial.by_treatment("by", by)
    for name, column in by.items():
        column, future = (
            valuation.trial.table.spelling(column),
            valuation.future(names.index(name) + 1),
        )
        if column in future:
            raise not_yet_known(column, future[column], name)
    values: dict[Any, Value] = {}
    for labels, rule in _regimes(valuation, by, valuation.patients, 0):
        if len(values) == _MOST_REGIMES:
            raise NotEstimableError(
                f"There are over {_MOST_REGIMES} embedded regimes. Use value() for some."
            )
        key = labels if len(labels) > 1 else labels[0]
        with naming(f"Regime {_name(key)}"):
            values[key] = make_value(
                valuation, valuation.of(valuation.fixed(rule)), _name(key), propensity, seed
            )
    keys, rng = list(values), np.random.default_rng(seed)
    rows = [(each.estimate, each.se, *each.conf_int(alpha)) for each in values.values()]
    index = (
        pd.MultiIndex.from_tuples(keys, names=names)
        if len(names) > 1
        else pd.Index(keys, name=names[0])
    )
    table = pd.DataFrame(rows, index, ["estimate", "se", "lower", "upper"])

    estimates = [each._estimate for each in values.values()]
    roots = error_roots(estimates, valuation.units, rng)
    covariance, df = roots @ roots.T, min(each.df for each in estimates)
    spread = np.sqrt(
        np.maximum(np.add.outer(np.diag(covariance), np.diag(covariance)) - 2 * covariance, 0)
    )
    scale = np.where(spread > 1e-9 * spread.max(), spread, np.inf)
    gaps = np.subtract.outer(*[table["estimate"].to_numpy()] * 2)
    # Draws of the estimates' errors, from a multivariate t, give the law of the largest ratio.
    draws = rng.multivariate_normal(np.zeros(len(keys)), covariance, _DRAWS, check_valid="ignore")
    draws /= np.sqrt(rng.chisquare(df, (_DRAWS, 1)) / df)
    leads = np.array([((draws - draws[:, [i]]) / scale[i]).max(axis=1) for i in range(len(keys))])
    deficits = (-valuation.direction * gaps / scale).max(axis=1)
    best = [
        key
        for key, fits in zip(keys, deficits <= np.quantile(leads, 1 - alpha, axis=1), strict=True)
        if fits
    ]

    first, second = np.triu_indices(len(keys), 1)
    largest, estimate, se = np.sort(leads.max(axis=0)), gaps[first, second], spread[first, second]
    margin = max(np.quantile(largest, 1 - alpha), t_critical(df, alpha)) * se
    ratios = np.abs(estimate) / scale[first, second]
    pvalues = np.maximum(1 - largest.searchsorted(ratios) / _DRAWS, t_pvalue(df, ratios))
    flat = index.to_flat_index()
    pairs = pd.MultiIndex.from_arrays([flat[first], flat[second]], names=["first", "second"])
    columns = {
        "estimate": estimate,
        "se": se,
        "lower": estimate - margin,
        "upper": estimate + margin,
    }
    differences = pd.DataFrame({**columns, "pvalue": pvalues}, index=pairs)
    notes = describe_method(valuation.method, propensity)
    return EmbeddedRegimes(table, differences, best, values, alpha, valuation.scale, notes)


def _regimes(
    valuation: Valuation, by: Mapping[str, str], following: Array, stage: int
) -> Iterator[tuple[tuple[Hashable, ...], list[Array]]]:
    """Labels and arms from ``stage`` on: one treatment for each group with its own options."""
    if stage == len(valuation.courses):
        yield (), []
        return
    treatment, course = valuation.trial.treatments[stage], valuation.courses[stage]
    features, rows = valuation.features[stage], following & course.ready
    group, names = np.zeros(len(rows), dtype=int), None
    options = np.zeros((len(rows), 1), dtype=bool) if features is None else features.options
    if treatment.name in by and rows.any():
        names = valuation.trial.histories[stage].table[by[treatment.name]].labels
        if (names.codes[rows] < 0).any():
            raise ValueError(
                f"{by[treatment.name]!r} is missing for some patients who were treated."
            )
        group = names.codes
    group = patterns(group, ~options)
    leaders = [np.flatnonzero(rows & (group == each))[0] for each in np.unique(group[rows])]
    for choice in product(*(np.flatnonzero(options[leader]) for leader in leaders)):
        # Patients who are off this path keep their own treatment, for the outcome models' sake.
        arms = course.arms.copy()
        for leader, arm in zip(leaders, choice, strict=True):
            arms[group == group[leader]] = arm
        chosen = [treatment.labels[arm] for arm in choice]
        is_plain = names is None and len(set(chosen)) == 1
        label = chosen[0] if is_plain else " / ".join(map(str, chosen)) if chosen else NOBODY
        onward = following & (~course.ready | (course.arms == arms))
        for labels, rule in _regimes(valuation, by, onward, stage + 1):
            yield (label, *labels), [arms, *rule]


def _name(labels: Any) -> str:
    return ", ".join(map(str, labels)) if isinstance(labels, tuple) else str(labels)
