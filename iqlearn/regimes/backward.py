"""Q-learning: each stage regresses its reward, plus the value of the stages after it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core.features import Sample
from iqlearn.core.steps import Best, LinearStep, Response


@dataclass(frozen=True)
class Plan:
    """One stage's part in the backward pass. ``sample`` is ``None`` if nobody was eligible.

    ``gaps`` holds, for each later group in which some have nothing to carry back, the sample of
    those who do, and the others. Subgroups come first.
    """

    sample: Sample | None
    reward: Array | float
    skipped: Array
    gaps: Sequence[tuple[Sample, Array]] = ()


def backward_steps(
    plans: Sequence[Plan], direction: int, regret: bool, rule: Sequence[Array] | None = None
) -> list[LinearStep | None]:
    """Each stage's regression, for the best later treatments or else for the arms in ``rule``."""
    steps: list[LinearStep | None] = []
    later = Response()
    for stage, plan in reversed(list(enumerate(plans))):
        carried = Response(plan.reward) + later
        if plan.sample is None:
            steps.insert(0, None)
            later = carried
            continue
        step = LinearStep(plan.sample, _filled(carried, plan))
        steps.insert(0, step)
        later = Response.of(Best(step, direction)) if rule is None else step.prediction(rule[stage])
        if regret:
            later += step.carried_residual([e.sample for e in plans[:stage] if e.sample])
        if plan.skipped.any():
            later += carried.only(plan.skipped)
    return steps


def _filled(carried: Response, plan: Plan) -> Response:
    """Fill each gap from its own group: dropping them would tilt the mix of the groups."""
    for sample, rows in plan.gaps:
        carried = carried.only(~rows) + LinearStep(sample, carried).prediction(sample.arms).only(
            rows
        )
    return carried


def gap_sample(sample: Sample, donors: Array, rows: Array) -> Sample | None:
    """The regression that fills ``rows``: on the stage's terms or, with few donors, on its arms."""
    features = sample.features
    ones = np.ones((len(rows), 1))
    for terms, least in ((features, 2), (replace(features, main=ones, contrast=ones), 1)):
        if donors.sum() > least * terms.size:
            subset = sample.on(terms, donors)
            if subset.solver.can_predict(terms.matrix(sample.arms)[rows]).all():
                return subset
    return None
