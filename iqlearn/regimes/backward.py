"""Backward induction: each stage regresses its reward, plus the value of the stages after it.

    Qₖ(h, a) = E[rewardₖ + maxₐ Qₖ₊₁(H, a) given h, a]

With regret, the later stage's residual is added to that maximum.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array, count, naming
from iqlearn.core.families import Family
from iqlearn.core.features import Sample
from iqlearn.core.glm import GLMStep
from iqlearn.core.regression_steps import RegressionStep
from iqlearn.core.responses import Response
from iqlearn.core.row_weights import Refitted
from iqlearn.core.steps import Fits
from iqlearn.formula.terms import Variable
from iqlearn.regimes.best import Best
from iqlearn.trial.interim_gaps import fill_gaps
from iqlearn.trial.outcome import Outcome, reward_values, sole_support
from iqlearn.trial.stage_design import StageDesign, design_regression, read_reward
from iqlearn.trial.trial import Trial, has_propensity_formula


@dataclass(frozen=True)
class Imputation:
    """The ``rows`` that have nothing to carry back, and the sample of their group that does."""

    rows: Array
    sample: Sample


@dataclass(frozen=True)
class Plan:
    """One stage's part in the backward pass. ``design`` is ``None`` if nobody was eligible.

    The rows that ``have_response`` have a reward and a value from the later stages.
    """

    design: StageDesign | None
    reward: Outcome | None
    skipped: Array
    have_response: Array
    imputations: Sequence[Imputation] = ()


def read_rewards(trial: Trial, formulas: Sequence[str]) -> list[Outcome | None]:
    rewards = []
    for number in range(len(formulas), 0, -1):
        with naming(f"Stage-{number} model"):
            rewards.append(read_reward(trial, number, trial.parse(formulas[number - 1])))
    return rewards[::-1]


def plan_stages(
    trial: Trial,
    formulas: Sequence[str],
    rewards: Sequence[Outcome | None],
    weights: Sequence[Refitted | None],
) -> list[Plan]:
    plans: list[Plan] = []
    later: list[Variable] = []
    # Who has a value to carry back from the later stages.
    carries = np.ones(len(trial.table), dtype=bool)
    for number in range(len(formulas), 0, -1):
        title, text = f"Stage-{number} model", formulas[number - 1]
        history, groups = trial.histories[number - 1], trial.later_groups(number)
        reward, weight = rewards[number - 1], weights[number - 1]
        needs = {"nothing to carry back": np.logical_or.reduce([carries, *groups])}
        if reward:
            carries = carries & reward.present
        plan = Plan(None, reward, history.skipped, carries)
        if history.eligible.any():
            design = design_regression(
                title,
                trial,
                number,
                text,
                needs,
                weight=weight,
                fills_reward=bool(groups),
                later_rewards=later,
            )
            if number > 1:
                design = fill_gaps(design, _columns(trial, formulas[: number - 1]))
            plan = replace(plan, design=design, imputations=_imputations(design, carries, groups))
        plans.insert(0, plan)
        if reward:
            later.append(reward.variable)
        carries = carries & history.skipped
        if plan.design:
            carries = carries | plan.design.sample.features.covered
    return plans


def _columns(trial: Trial, formulas: Sequence[str]) -> Iterator[Hashable]:
    for number, text in enumerate(formulas, start=1):
        with naming(f"Stage-{number} model"):
            yield from trial.parse(text).columns


def backward_steps(
    plans: Sequence[Plan], direction: int, regret: bool, arms: Sequence[Array] | None = None
) -> list[GLMStep | None]:
    """Each stage's regression, for the best later treatments or else for ``arms``."""
    steps: list[GLMStep | None] = []
    later = Response()
    for stage, plan in reversed(list(enumerate(plans))):
        carried = Response(reward_values(plan.reward)) + later
        if plan.design is None:
            steps.insert(0, None)
            later = carried
            continue
        support = sole_support([each.reward for each in plans[stage:]])
        outcome = plan.design.trial.outcome
        response = _imputed(carried, plan.imputations, outcome.family)
        # A count that is observed weighs as much as its exposure; rates carried back weigh alike.
        exposure = 1.0 if response.parts else outcome.exposure
        step = GLMStep(plan.design.sample, response, outcome.family, support, exposure)
        steps.insert(0, step)
        later = Response.of(Best(step, direction)) if arms is None else step.prediction(arms[stage])
        earlier = [each.design.sample for each in plans[:stage] if each.design]
        if earlier and step.sample.features.filled is not None:
            gain = later - step.prediction(step.sample.arms)
            weights = plan.design.trial.base_weights
            later += filling_error(gain, step, earlier[-1], weights)
        if has_propensity_formula(plan.design.trial.options):
            # The main effect cancels, so that it need not be right.
            later += (response - step.prediction(step.sample.arms)).times(
                step.sample.features.covered
            )
        else:
            later += carried_residual(step, earlier, plan.have_response) if regret else Response()
            later += own_residual(step, plan.have_response)
        if plan.skipped.any():
            later += carried.times(plan.skipped)
    return steps


def own_residual(step: GLMStep, have_response: Array) -> Response:
    """For rows whose covariates were filled in: it undoes the error of their main effect.

    Under weights for staying, those who have a residual are not typical, so none is used.
    """
    filled = step.sample.features.filled
    if filled is None or step.sample.weight:
        return Response()
    return (step.response - step.prediction(step.sample.arms)).times(filled & have_response)


def filling_error(
    response: Response, later: RegressionStep, earlier: Sample, weights: Array
) -> Response:
    """A resample keeps the values that were filled in, and so would miss the error of the match.

    In a ``response`` made of the ``later`` contrast, they err about as the complete rows'
    regression on the ``earlier`` terms does. So they get the regression of its residuals, which is
    zero in the data and that error in a resample.
    """
    features = later.sample.features
    if features.filled_contrast is None or not features.filled_contrast.any():
        return Response()
    complete = earlier.on(
        replace(earlier.features, offset=None), earlier.used & features.observed().covered
    )
    values = response.value(Fits(weights[None]))[0]
    error = GLMStep(complete, Response(values - complete.solver.project(values)))
    return error.prediction(earlier.arms).times(features.filled_contrast)


def carried_residual(step: GLMStep, earlier: Sequence[Sample], have_response: Array) -> Response:
    """The residual, which holds the effects of any ``earlier`` terms that the step omits.

    A patient who has a prediction but no response would dilute those effects with a zero, and so
    takes the regression of the residuals on the step's main terms and the earlier ones. Under
    weights for staying everybody takes that, as those who have a residual are not typical.
    """
    sample, features, residual = step.sample, step.sample.features, step.residual()
    lost = features.covered & ~sample.used
    if features.filled is not None:
        lost &= ~(features.filled & have_response)
    if not lost.any() and not sample.weight:
        return residual
    history = np.hstack([features.main, *(each.as_treated() for each in earlier)])
    terms = replace(features, main=history, contrast=history[:, :0], offset=None)
    expected = GLMStep(sample.on(terms, sample.used), residual)
    if sample.weight:
        return expected.prediction(sample.arms).times(features.covered)
    return residual + expected.prediction(sample.arms).times(lost)


def _imputed(response: Response, imputations: Sequence[Imputation], family: Family) -> Response:
    """Each from their own group: leaving them out would tilt the mix of the groups."""
    for imputation in imputations:
        predicted = GLMStep(imputation.sample, response, family).prediction(imputation.sample.arms)
        response = response.times(~imputation.rows) + predicted.times(imputation.rows)
    return response


def _imputations(design: StageDesign, carries: Array, groups: Sequence[Array]) -> list[Imputation]:
    imputations = []
    for group in groups:
        members = design.sample.used & group
        lost = members & ~carries
        if lost.any() and (sample := _imputation_sample(design.sample, members & carries, lost)):
            imputations.append(Imputation(lost, sample))
            carries = carries | lost
    if stranded := np.count_nonzero(design.sample.used & ~carries):
        raise ValueError(
            f"{design.title}: {count(stranded, 'patient')} have nothing to carry back, and too few "
            "with the same treatment and eligibility do. Remove them."
        )
    return imputations


def _imputation_sample(sample: Sample, complete: Array, lost: Array) -> Sample | None:
    """On the stage's terms, given over two ``complete`` rows a term; or else on its arms alone."""
    ones = np.ones((len(lost), 1))
    arms_alone = replace(sample.features, main=ones, contrast=ones)
    for terms, rows_a_term in ((sample.features, 2), (arms_alone, 1)):
        if complete.sum() > rows_a_term * terms.size:
            subset = sample.on(terms, complete)
            if subset.solver.row_space.contains(terms.matrix(sample.arms)[lost]).all():
                return subset
    return None
