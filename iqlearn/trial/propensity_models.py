"""Propensities that are estimated: observed shares, or a logistic model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.features import Sample
from iqlearn.core.groups import indicators, patterns
from iqlearn.core.least_squares import basis_beyond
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

    @property
    def uses_covariates(self) -> bool:
        """Whether it is fitted on them."""
        return any(isinstance(step, LogitStep) for step in self.weight.inputs)

    def of_arms(self, arms: Array) -> Array:
        """(n,): each row's propensity for its arm. It means nothing where that is −1."""
        return np.asarray(self.propensities[np.arange(len(arms)), arms])


def by_default(
    trial: Trial,
    stage: int,
    designs: Sequence[Sequence[StageDesign]],
    rewards: Sequence[Outcome | None],
    options: Array,
    is_treated: Array,
    fits: Fits,
) -> Assignment:
    """A model on the terms of the ``designs`` so far, with an intercept for each stratum.

    Strata are the patterns of earlier treatments and feasible ones. Where the terms add nothing to
    them, or there are no designs, the model is each stratum's observed shares.
    """
    earlier, treatment = trial.treatments[: stage - 1], trial.treatment(stage)
    strata = patterns(*(each.arms for each in earlier), options)
    if designs:
        terms, covered = _history(designs, rewards[: stage - 1])
        rows, intercepts = is_treated & covered & (options.sum(axis=1) > 1), indicators(strata)
        if rows.any() and basis_beyond(terms, intercepts, rows).size:
            sample = designs[-1][0].sample
            fitted = _logistic(
                sample, intercepts, terms, rows, covered, options, fits, is_written=False
            )
            return Assignment(*fitted, "fitted on the models' terms")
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
    intercept, terms = np.split(features.main, [int(() in design.formula.terms)], axis=1)
    rows, covered = sample.used, features.covered
    fitted = _logistic(sample, intercept, terms, rows, covered, options, fits, is_written=True)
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
    covered = [design.sample.features.covered for design in designs[-1]]
    return np.array(list(columns.values())).T, np.logical_and.reduce(covered)


def _logistic(
    sample: Sample,
    intercepts: Array,
    terms: Array,
    used: Array,
    covered: Array,
    options: Array,
    fits: Fits,
    *,
    is_written: bool,
) -> tuple[Array, RowWeight]:
    """A logistic or multinomial regression within each pattern of feasible treatments."""
    propensities, weights, pattern = np.full(options.shape, np.nan), [], patterns(options)
    for each in np.unique(pattern[used]):
        members, rows = covered & (pattern == each), used & (pattern == each)
        seen = np.unique(sample.arms[rows])
        propensities[members] = np.isin(np.arange(options.shape[1]), seen)
        if len(seen) > 1:
            is_category, clusters = (
                (sample.arms == seen[:, None]) & rows,
                sample.treated_together(rows),
            )
            step = LogitStep.of(
                is_category,
                intercepts,
                terms,
                fits.weights[0],
                is_written=is_written,
                clusters=clusters,
            )
            is_possible = ~np.array([step.ruled_out(fits, each) for each in range(len(seen))])
            fitted = step.probabilities(fits)[0] * is_possible
            propensities[np.ix_(members, seen)] = fitted.T[members]
            weights.append(InverseProbability(step))
    return propensities, WeightProduct(weights)
