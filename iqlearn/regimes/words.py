"""A stage's rule in words."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.formula.table import Table
from iqlearn.regimes.covariates import reference_patient
from iqlearn.regimes.regression_tables import coding_note
from iqlearn.regimes.small_groups import LEAST_PATIENTS
from iqlearn.regimes.stage import Stage
from iqlearn.trial.enrolment import TREND

_MOST_GROUPS = 6
_CLOSE_ENOUGH = 0.9


def exact_rule(stage: Stage) -> str | None:
    """The inequality that decides between two treatments, if one linear regression does."""
    component, labels = stage.first_component, stage.rule.labels
    design, features = component.design, component.design.sample.features
    is_one_inequality = len(stage.components) == 1 and len(labels) == 2 and not stage.probability
    if not is_one_inequality or features.feasible is not None:
        return None
    name, (first, second) = str(labels.name), labels
    params = stage.trial.direction * component.estimates.params
    slopes = params[params.index.isin(design.names[features.main.shape[1] :])]
    exact = slopes.to_numpy()
    constant, slopes = slopes.get(name, 0.0), slopes.drop(name, errors="ignore")
    if slopes.empty:
        return f"Give {second if constant > 0 else first} to everyone."
    # With large, close terms, a rounded rule can be a different one.
    kept = design.sample.solver.kept[features.main.shape[1] :]
    columns = features.contrast[features.covered][:, kept]
    for digits in range(4, 18):
        rounded = np.array([float(f"{each:.{digits}g}") for each in exact])
        if np.array_equal(columns @ rounded > 0, columns @ exact > 0):
            break
    names = stage.trial.names
    terms = " ".join(
        f"{'-' if slope < 0 else '+'} {abs(slope):.{digits}g} × "
        + names.term(str(term)[len(name) + 1 :])
        for term, slope in slopes.items()
    )
    earlier = stage.trial.treatments[: stage.number - 1]
    coding = (
        f" {coding_note(earlier, names)}" if any(names(e.name) in terms for e in earlier) else ""
    )
    condition = f"{re.sub('^- ', '-', terms.removeprefix('+ '))} is above {-constant:.{digits}g}"
    return f"Give {second} when {condition}; otherwise give {first}.{coding}"


def covariates(stage: Stage) -> list[Hashable]:
    names = [name for each in stage.designs for name in each.formula.columns]
    names = [name for name in names if name not in (stage.rule.labels.name, *TREND)]
    if stage.needs_first_treatment:
        names.append(stage.trial.treatment(1).name)
    treatments = stage.trial.treatments[: stage.number]
    needed = [name for treatment in treatments for name in treatment.condition_columns]
    return list(dict.fromkeys([*names, *needed]))


def simple_rule(stage: Stage) -> tuple[pd.DataFrame, pd.DataFrame, list[Hashable]]:
    """A few groups that follow the rule closely, their typical patients, and the columns used."""
    from sklearn.tree import DecisionTreeClassifier

    best, table, names = stage.recommended(), stage.designs[0].history.table, covariates(stage)
    rows = best >= 0
    splits = [(None, None, np.zeros(len(rows))), *_splits(table, names)]
    matrix = np.nan_to_num(np.column_stack([values for *_, values in splits]))
    options = {"min_samples_leaf": LEAST_PATIENTS, "min_impurity_decrease": 0.01, "random_state": 0}
    for size in range(2, _MOST_GROUPS + 1):
        model = DecisionTreeClassifier(max_leaf_nodes=size, **options).fit(matrix[rows], best[rows])
        if model.score(matrix[rows], best[rows]) >= _CLOSE_ENOUGH:
            break
    tree = model.tree_
    groups = {}
    patients, used = [], []

    def verdicts(node: int) -> set[int]:
        left, right = tree.children_left[node], tree.children_right[node]
        return {int(tree.value[node].argmax())} if left < 0 else verdicts(left) | verdicts(right)

    def visit(node: int, members: Array, conditions: dict[Any, str]) -> None:
        if len(verdicts(node)) == 1:
            arm = int(np.bincount(best[members]).argmax())
            row = stage.rule.labels[arm], int(members.sum()), np.mean(best[members] == arm)
            groups[_join(conditions)] = row
            patients.append(reference_patient(table, names, members, {}))
            return
        name, level, values = splits[tree.feature[node]]
        used.append(name)
        is_low = matrix[:, tree.feature[node]].astype(np.float32) <= tree.threshold[node]
        cut = _short_number(values[members & is_low].max(), values[members & ~is_low].min())
        for child, side in ((tree.children_left[node], True), (tree.children_right[node], False)):
            shown = stage.trial.names(name)
            if level is None:
                text = f"{shown} {'is at most' if side else 'is above'} {cut}"
            elif side:
                others = [each for each in table[name].labels.categories if each != level]
                text = f"{shown} is " + (f"{others[0]}" if len(others) == 1 else f"not {level}")
            else:
                text = f"{shown} is {level}"
            visit(child, members & (is_low == side), {**conditions, (shown, level, side): text})

    visit(0, rows, {})
    index = pd.Index(list(groups), name="patients")
    frame = pd.DataFrame(list(groups.values()), index, ["recommended", "number", "share given it"])
    return frame, pd.DataFrame(patients, index), list(dict.fromkeys(used))


def _join(conditions: dict[Any, str]) -> str:
    """Keys are a column, a level or ``None``, and a side. Two bounds read as one range."""
    phrases = []
    for (name, level, is_low), text in conditions.items():
        above = conditions.get((name, None, False)) if level is None else None
        if above and is_low:
            phrases.append(f"{above} but {text.removeprefix(f'{name} is ')}")
        elif not (above and (name, None, True) in conditions):
            phrases.append(text)
    return " and ".join(phrases) or "Everyone"


def _splits(table: Table, names: list[Hashable]) -> Iterator[tuple[Any, Any, Array]]:
    for name in names:
        column = table[name]
        if column.kind == "number" and pd.Series(column.values).nunique() > 2:
            yield name, None, column.values
        else:
            for level in column.labels.categories:
                yield name, level, 1.0 * (column.labels == level)


def _short_number(low: float, high: float) -> str:
    """The shortest number from ``low`` up to, but not reaching, ``high``."""
    candidates = (
        f"{each:.{digits}g}" for digits in range(1, 16) for each in ((low + high) / 2, low)
    )
    return f"{float(next((each for each in candidates if low <= float(each) < high), low)):.15g}"
