"""A stage's rule as one inequality."""

import re

import numpy as np

from iqlearn.regimes.regression_tables import coding_note
from iqlearn.regimes.stage import Stage


def exact_rule(stage: Stage) -> str | None:
    """The inequality that decides between two treatments, if one linear regression does."""
    labels, best = stage.rule.labels, stage.recommended()
    if len(given := np.unique(best[best >= 0])) == 1:
        return f"The fitted model favours {labels[given[0]]} for every patient in the trial."
    component, names = stage.first_component, stage.trial.names
    design, features = component.design, component.design.sample.features
    is_one_inequality = len(stage.components) == 1 and len(labels) == 2 and not stage.probability
    if not is_one_inequality or features.feasible is not None:
        return None
    name, (first, second) = str(labels.name), labels
    params = stage.trial.direction * component.estimates.params
    slopes = params[params.index.isin(design.names[features.main.shape[1] :])]
    is_constant = slopes.index == name
    if is_constant.all():
        return None
    exact, side = slopes.to_numpy(), "above"
    if np.sum(~is_constant) == 1:
        # b·x > c reads as a cut-off on x itself.
        exact = exact / abs(exact[~is_constant].item())
    # With large, close terms, a rounded rule can be a different one.
    kept = design.sample.solver.kept[features.main.shape[1] :]
    columns = features.contrast[features.covered][:, kept]
    for digits in range(4, 18):
        rounded = np.array([float(f"{each:.{digits}g}") for each in exact])
        if np.array_equal(columns @ rounded > 0, columns @ exact > 0):
            break
    shown = [names.term(str(term)[len(name) + 1 :]) for term in slopes.index[~is_constant]]
    bound, factors = -rounded[is_constant].sum(), rounded[~is_constant]
    if len(shown) == 1:
        total, side, bound = shown[0], side if factors[0] > 0 else "below", bound * factors[0]
    else:
        parts = (
            f"{'-' if factor < 0 else '+'} {abs(factor):.{digits}g} × {term}"
            for factor, term in zip(factors, shown, strict=True)
        )
        total = re.sub("^- ", "-", " ".join(parts).removeprefix("+ "))
    earlier = stage.trial.treatments[: stage.number - 1]
    is_coded = any(names(each.name) in total for each in earlier)
    return (
        f"The fitted model favours {second} when {total} is {side} {bound + 0:.{digits}g}, and "
        f"otherwise {first}.{f' {coding_note(earlier, names)}' if is_coded else ''}"
    )
