"""Who stayed observed through each stage, and the weights that stand in for those who did not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array, NotEstimableError
from iqlearn.core.features import Features
from iqlearn.core.least_squares import LeastSquares
from iqlearn.core.probabilities import InverseProbability, LogitStep, SharesStep
from iqlearn.core.row_weights import KnownWeight, RowWeight, WeightProduct
from iqlearn.trial.assignment import Assignment
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.trial import Trial


@dataclass(frozen=True)
class Course:
    """One stage as the weights see it. Rows ``is_at_risk`` if eligible, with the stage's terms.

    ``weight`` is 1 / P(the treatment received, and staying observed), or zero for those then lost.
    """

    arms: Array
    is_at_risk: Array
    weight: RowWeight


def trace_courses(
    trial: Trial,
    features: Sequence[Features | None],
    rewards: Sequence[Outcome | None],
    assignments: Sequence[Assignment],
) -> list[Course]:
    """From the last stage back, since staying observed means reaching the next stage or the end."""
    size = len(trial.table)
    courses: list[Course] = []
    has_future = np.ones(size, dtype=bool)
    for stage in range(len(features), 0, -1):
        terms, reward, arms = features[stage - 1], rewards[stage - 1], trial.treatment(stage).arms
        stays = has_future & reward.present if reward else has_future
        course = Course(arms, np.zeros(size, dtype=bool), KnownWeight(np.zeros(size)))
        if terms is not None:
            # Without a first treatment a patient never entered; without a later one, they left.
            at_risk = terms.covered & (trial.base_weights > 0) & ((arms >= 0) | (stage > 1))
            treated = at_risk & (arms >= 0)
            assignment = assignments[stage - 1]
            received = assignment.propensities[np.flatnonzero(treated), arms[treated]]
            if unknown := np.count_nonzero(np.isnan(received)):
                name = trial.treatment(stage).name
                raise NotEstimableError(
                    f"The propensity of {name!r} is missing for {unknown:,} patients."
                )
            factors = _censoring_weights(trial, features[: stage - 1], terms, at_risk, stays)
            observed = KnownWeight(treated & stays)
            course = Course(arms, at_risk, WeightProduct([observed, *factors, assignment.weight]))
        courses.insert(0, course)
        has_future = course.is_at_risk | (trial.histories[stage - 1].skipped & stays)
    return courses


def _censoring_weights(
    trial: Trial, earlier: Sequence[Features | None], terms: Features, at_risk: Array, stays: Array
) -> list[RowWeight]:
    """One factor for leaving before the stage's treatment, and one for each group left after it."""
    stage = len(earlier) + 1
    arms, weights = trial.treatment(stage).arms, trial.base_weights
    treated = at_risk & (arms >= 0)
    # Dropout may depend on any model's terms, so those of the earlier stages come too.
    past = [
        features.matrix(treatment.arms)
        for features, treatment in zip(earlier, trial.treatments, strict=False)
        if features is not None
    ]
    covariates = np.hstack([np.ones((len(arms), 1)), terms.main, terms.contrast])
    factors = [_inverse_staying([[covariates, *past], [covariates]], at_risk, treated, weights)]
    if stays[treated].all():
        return factors

    within_arms = replace(terms, main=covariates, contrast=covariates).matrix(arms)
    arms_alone = replace(terms, main=covariates[:, :1], contrast=covariates[:, :1]).matrix(arms)
    own = terms.matrix(arms)
    designs = [[within_arms, *past], [own, *past], [own], [arms_alone]]
    # Subgroups come first. Once a group's survivors stand for it, it is whole in the wider groups.
    is_represented = stays
    for group in (*trial.later_groups(stage), treated):
        members = group & treated
        if (members & ~is_represented).any() and (members & is_represented).any():
            factors.append(_inverse_staying(designs, members, is_represented, weights))
            is_represented = is_represented | members
    if stranded := np.count_nonzero(treated & ~is_represented):
        raise NotEstimableError(f"All {stranded:,} patients of stage {stage} were lost.")
    return factors


def _inverse_staying(
    designs: Sequence[Sequence[Array]], among: Array, stays: Array, weights: Array
) -> RowWeight:
    """1 / P(staying), for the rows ``among`` that stayed. The others have no weight anyway.

    The logistic model takes the first design with two losses and two stays a term, or a constant.
    """
    is_category = np.array([among & ~stays, among & stays])
    fewer = is_category.sum(axis=1).min()
    if not fewer:
        return WeightProduct([])
    for blocks in designs:
        terms = np.column_stack([np.ones(len(among)), *blocks])
        solver = LeastSquares(terms, among, weights)
        if fewer >= 2 * solver.rank:
            return InverseProbability(LogitStep(is_category, 1.0, terms, solver))
    return InverseProbability(SharesStep(is_category, 1.0, np.zeros(len(among), dtype=int)))
