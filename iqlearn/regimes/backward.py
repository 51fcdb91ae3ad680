"""Backward induction: each stage regresses its reward, plus the value of the stages after it.

    Qₖ(h, a) = E[rewardₖ + maxₐ Qₖ₊₁(H, a) given h, a]

With regret, the later stage's residual is added to that maximum.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array, count, naming
from iqlearn.core.features import Sample
from iqlearn.core.glm import GLMStep
from iqlearn.core.responses import Response
from iqlearn.formula.terms import Variable
from iqlearn.regimes.best import Best
from iqlearn.trial.outcome import Outcome, reward_values
from iqlearn.trial.stage_design import StageDesign, design_regression, read_reward
from iqlearn.trial.trial import Trial


@dataclass(frozen=True)
class Imputation:
    """The ``rows`` that have nothing to carry back, and the sample of their group that does."""

    rows: Array
    sample: Sample


@dataclass(frozen=True)
class Plan:
    """One stage's part in the backward pass. ``design`` is ``None`` if nobody was eligible."""

    design: StageDesign | None
    reward: Outcome | None
    skipped: Array
    imputations: Sequence[Imputation] = ()


def plan_stages(trial: Trial, formulas: Sequence[str]) -> list[Plan]:
    plans: list[Plan] = []
    later: list[Variable] = []
    # Who has a value to carry back from the later stages.
    carries = np.ones(len(trial.table), dtype=bool)
    for number in range(len(formulas), 0, -1):
        title, text = f"Stage-{number} model", formulas[number - 1]
        history, groups = trial.histories[number - 1], trial.later_groups(number)
        with naming(title):
            reward = read_reward(trial, number, trial.parse(text))
        needs = {"nothing to carry back": np.logical_or.reduce([carries, *groups])}
        if reward:
            carries = carries & reward.present
        plan = Plan(None, reward, history.skipped)
        if history.eligible.any():
            design = design_regression(
                title, trial, number, text, needs, fills_reward=bool(groups), later_rewards=later
            )
            plan = replace(plan, design=design, imputations=_imputations(design, carries, groups))
        plans.insert(0, plan)
        if reward:
            later.append(reward.variable)
        carries = carries & history.skipped
        if plan.design:
            carries = carries | plan.design.sample.features.covered
    return plans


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
        step = GLMStep(plan.design.sample, _imputed(carried, plan.imputations))
        steps.insert(0, step)
        later = Response.of(Best(step, direction)) if arms is None else step.prediction(arms[stage])
        if regret:
            earlier = [each.design.sample for each in plans[:stage] if each.design]
            later += carried_residual(step, earlier)
        if plan.skipped.any():
            later += carried.times(plan.skipped)
    return steps


def carried_residual(step: GLMStep, earlier: Sequence[Sample]) -> Response:
    """The residual, which holds the effects of any ``earlier`` terms that the step omits.

    A patient who has a prediction but no response would dilute those effects with a zero, and so
    takes the regression of the residuals on the step's main terms and the earlier ones.
    """
    sample, features, residual = step.sample, step.sample.features, step.residual()
    lost = features.covered & ~sample.used
    if not lost.any():
        return residual
    history = np.hstack([features.main, *(each.as_treated() for each in earlier)])
    terms = replace(features, main=history, contrast=history[:, :0], offset=None)
    expected = GLMStep(sample.on(terms, sample.used), residual)
    return residual + expected.prediction(sample.arms).times(lost)


def _imputed(response: Response, imputations: Sequence[Imputation]) -> Response:
    """Each from their own group: leaving them out would tilt the mix of the groups."""
    for imputation in imputations:
        predicted = GLMStep(imputation.sample, response).prediction(imputation.sample.arms)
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
