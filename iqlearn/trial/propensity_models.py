"""Propensities that are estimated: observed shares, or a logistic model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import SUGGESTIVE, Array
from iqlearn.core.association import association_pvalue
from iqlearn.core.groups import indicators, patterns
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.probabilities import InverseProbability, LogitStep, SharesStep
from iqlearn.core.row_weights import RowWeight, WeightProduct
from iqlearn.core.steps import Fits
from iqlearn.formula.terms import Variable, split_sides
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.stage_design import StageDesign, design_regression
from iqlearn.trial.trial import Trial


@dataclass(frozen=True)
class Assignment:
    """One stage's (n, J) ``propensities`` in the data, missing where unknown or not applicable.

    ``weight`` is one over that of the treatment received, as a function of any step that fits it.
    ``design`` is that of the user's formula.
    """

    propensities: Array
    weight: RowWeight
    source: str = "the observed shares"
    design: StageDesign | None = None

    def of_arms(self, arms: Array) -> Array:
        """(n,): each row's propensity for its arm. It means nothing where that is −1."""
        return np.asarray(self.propensities[np.arange(len(arms)), arms])


def by_default(
    trial: Trial,
    designs: Sequence[Sequence[StageDesign]],
    rewards: Sequence[Outcome | None],
    options: Array,
    is_treated: Array,
    fits: Fits,
) -> Assignment:
    """The shares within each pattern of earlier treatments and feasible ones.

    If the terms of the ``designs`` so far predict the treatment beyond that, a model on them all.
    """
    *earlier, treatment = trial.treatments[: len(designs)]
    strata = patterns(*(each.arms for each in earlier), options)
    terms, covered = _history(designs, rewards[: len(earlier)])
    rows = is_treated & covered & (options.sum(axis=1) > 1)
    if rows.any():
        received, given = indicators(treatment.arms[rows]), indicators(strata[rows])
        clusters = designs[-1][0].sample.treated_together(rows)
        weights = trial.base_weights[rows]
        if association_pvalue(received, terms[rows], given, weights, clusters) < SUGGESTIVE:
            terms = np.hstack([strata[:, None] == np.unique(strata[rows]), terms])
            source = f"fitted on the models' terms, which predict it (p < {SUGGESTIVE:g})"
            fitted = _logistic(terms, treatment.arms, rows, covered, options, fits)
            return Assignment(*fitted, source)
    step = SharesStep((treatment.arms == np.arange(options.shape[1])[:, None]) & is_treated, strata)
    return Assignment(step.probabilities(fits)[0].T, InverseProbability(step))


def by_formula(
    trial: Trial,
    stage: int,
    formula: str,
    options: Array,
    later_rewards: Sequence[Variable],
    fits: Fits,
) -> Assignment:
    name, (left, right) = trial.treatment(stage).name, split_sides(formula)
    if left and trial.table.spelling(left.strip("`")) != name:
        raise ValueError(f"{formula!r} is a model of {left!r}. Start it with '~'.")
    design = design_regression(
        "its model", trial, stage, f"~ {right}", is_q=False, later_rewards=later_rewards
    )
    sample, features = design.sample, design.sample.features
    if features.contrast.size:
        raise ValueError(f"{name!r} cannot predict itself. Leave it out of {formula!r}.")
    fitted = _logistic(features.main, sample.arms, sample.used, features.covered, options, fits)
    return Assignment(*fitted, formula, design)


def _history(
    designs: Sequence[Sequence[StageDesign]], rewards: Sequence[Outcome | None]
) -> tuple[Array, Array]:
    """Each term, offset and reward before the last stage's treatment, and who has its terms."""
    columns: dict[object, Array] = {each.variable: each.values for each in rewards if each}
    for design in (each for stage in designs for each in stage):
        if (offset := design.sample.features.offset) is not None:
            columns[design.title] = offset
    for design in (each for stage in designs[:-1] for each in stage):
        columns |= zip(design.names, design.sample.as_treated().T, strict=True)
    for design in designs[-1]:
        features = design.sample.features
        columns |= zip(design.names, features.main.T, strict=False)
        columns |= zip(design.encoder.names[1], features.contrast.T, strict=True)
    covered = [design.sample.features.observed().covered for design in designs[-1]]
    return np.array(list(columns.values())).T, np.logical_and.reduce(covered)


def _logistic(
    terms: Array, arms: Array, used: Array, covered: Array, options: Array, fits: Fits
) -> tuple[Array, RowWeight]:
    """A logistic or multinomial regression within each pattern of feasible treatments."""
    propensities, weights, pattern = np.full(options.shape, np.nan), [], patterns(options)
    for each in np.unique(pattern[used]):
        members, rows = covered & (pattern == each), used & (pattern == each)
        seen = np.unique(arms[rows])
        propensities[members] = np.isin(np.arange(options.shape[1]), seen)
        if len(seen) > 1:
            step = LogitStep((arms == seen[:, None]) & rows, terms, LeastSquares(terms, rows))
            propensities[np.ix_(members, seen)] = step.probabilities(fits)[0].T[members]
            weights.append(InverseProbability(step))
    return propensities, WeightProduct(weights)
