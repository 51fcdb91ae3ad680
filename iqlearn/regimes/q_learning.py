"""Q-learning, and its results."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iqlearn.common import Array, count, naming, warn
from iqlearn.core.features import Sample
from iqlearn.core.steps import Fits, LinearQFunction, LinearStep, QFunction
from iqlearn.formula.terms import Variable, update_formula
from iqlearn.regimes.backward import Plan, backward_steps, gap_sample
from iqlearn.regimes.fitted import Stage
from iqlearn.regimes.last_stage import LastStageResults
from iqlearn.regimes.learner import Learner
from iqlearn.regimes.omission import Omission, find_omission
from iqlearn.regimes.regime_results import RegimeResults
from iqlearn.regimes.regression_results import RegressionResults, ResampledResults
from iqlearn.trial.outcome import Outcome
from iqlearn.trial.stage_design import Regression, design_regression, read_reward
from iqlearn.trial.trial import Trial


@dataclass(frozen=True, eq=False)
class QLearning(Learner[Sequence[str]]):
    """Q-learning with a linear model at each stage.

    Parameters
    ----------
    formula : list of str
        One model for each stage, first stage first. The last has the outcome on its left. An
        earlier one may have that stage's reward there, and the sum of them all is then optimised.
    data : DataFrame
        One row for each patient. It is never changed.
    treatments : sequence of str
        The treatment column of each stage.
    maximize, eligible, feasible, missing, weights, cluster, pseudo_outcome, functions, cov_type
        As in :class:`IQLearning`.

    Notes
    -----
    Working backwards, each stage regresses :math:`\\max_a Q_{k+1}(H_{k+1}, a)` on its terms. That
    maximum is seldom linear in earlier covariates, even in simple settings, so the earlier models
    are approximations. :class:`IQLearning` avoids this.

    Examples
    --------
    >>> import iqlearn as iq
    >>> trial = iq.load_dataset("weight_loss")
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 * parent_BMI + A2 * (baseline_BMI + month4_BMI)"]
    >>> fit = iq.QLearning(formulas, trial, treatments=("A1", "A2")).fit()
    >>> fit.stage(1).params.index.tolist()
    ['Intercept', 'parent_BMI', 'A1', 'A1:parent_BMI']
    """

    def fit(self, *, cov_type: str | None = None) -> "QLearningResults":
        """Fit every stage, last first. ``cov_type`` overrides the model's."""
        formulas = _as_list(self.formula)
        if len(formulas) != len(self._names) or not formulas:
            raise ValueError(
                "Q-learning needs one formula for each treatment, first stage first, but has "
                f"{len(formulas)} for {count(len(self._names), 'treatment')}."
            )
        if self.n_jobs is not None:
            raise ValueError(
                "n_jobs= is for IQ-learning's regressors. Q-learning has no use for it."
            )
        trial = self._read(formulas[-1], cov_type)
        return QLearningResults(*learn_backwards(trial, formulas), tuple(formulas))


def learn_backwards(
    trial: Trial, formulas: Sequence[str]
) -> tuple[tuple[Stage, ...], tuple[Plan, ...]]:
    designs, rewards, plans = _design_stages(trial, formulas)
    regret = trial.settings.pseudo_outcome == "regret"
    steps, fits = backward_steps(plans, trial.direction, regret), Fits(trial.base_weights[None])
    omissions = _omissions(designs, steps, fits)
    if omissions:
        regret, fits = True, Fits(fits.weights)
        steps = backward_steps(plans, trial.direction, regret)
        if len(steps) > 2:
            # The effects now reach the middle stages, whose models may leave them out too.
            omissions = list(dict.fromkeys([*omissions, *_omissions(designs, steps, fits)]))
    for omission in omissions:
        warn(omission.note)
    stages: list[Stage] = []
    later: tuple[RegressionResults, ...] = ()
    for number in range(len(formulas), 0, -1):
        design, step, reward = designs[number], steps[number - 1], rewards[number]
        if design is None or step is None:
            stages.insert(0, Stage(trial, number, reward))
            continue
        kind = ResampledResults if step.inputs else LastStageResults
        later = (kind(design, step, fits, later),)
        own = [each for each in omissions if each.earlier_stage == number]
        stage = Stage(trial, number, reward, LinearQFunction(step), later)
        stages.insert(0, replace(stage, carries_residuals=regret, omissions=own))
    return tuple(stages), tuple(plans)


def _omissions(
    designs: Mapping[int, Regression | None], steps: Sequence[LinearStep | None], fits: Fits
) -> list[Omission]:
    """Of each stage's terms, from every later model."""
    fitted = [(designs[number], step) for number, step in enumerate(steps, start=1)]
    found = [
        find_omission(later, step, fits, earlier)
        for (earlier, _), (later, step) in itertools.combinations(fitted, 2)
        if earlier and later and step
    ]
    return [each for each in found if each]


def _design_stages(
    trial: Trial, formulas: Sequence[str]
) -> tuple[dict[int, Regression | None], dict[int, Outcome | None], list[Plan]]:
    designs: dict[int, Regression | None] = {}
    rewards: dict[int, Outcome | None] = {}
    plans: list[Plan] = []
    later_rewards: list[Variable] = []
    # Who has a value to carry back from the later stages.
    carries = np.ones(len(trial.table), dtype=bool)
    for number in range(len(formulas), 0, -1):
        title, text = f"Stage-{number} model", formulas[number - 1]
        history, groups = trial.histories[number - 1], trial.later_groups(number)
        with naming(title):
            reward = read_reward(trial, number, trial.parse(text))
        needs = {"nothing to carry back": np.logical_or.reduce([carries, *groups])}
        carries = carries & (reward.present if reward else True)
        design, gaps = None, []
        if history.eligible.any():
            design = design_regression(
                title,
                trial,
                number,
                text,
                needs,
                fills_reward=bool(groups),
                later_rewards=later_rewards,
            )
            gaps = _gaps(design, carries, groups)
        designs[number], rewards[number] = design, reward
        later_rewards += [reward.variable] if reward else []
        sample = design.sample if design else None
        plans.insert(0, Plan(sample, reward.values if reward else 0.0, history.skipped, gaps))
        carries = (carries & history.skipped) | (sample.features.covered if sample else False)
    return designs, rewards, plans


def _gaps(
    design: Regression, carries: Array, groups: Sequence[Array]
) -> list[tuple[Sample, Array]]:
    gaps = []
    for members in (design.sample.used & each for each in groups):
        lost = members & ~carries
        if lost.any() and (sample := gap_sample(design.sample, members & carries, lost)):
            gaps.append((sample, lost))
            carries = carries | lost
    if stranded := np.count_nonzero(design.sample.used & ~carries):
        raise ValueError(
            f"{design.title}: {count(stranded, 'patient')} have nothing to carry back, and too few "
            "with the same treatment and eligibility do. Remove them."
        )
    return gaps


@dataclass(frozen=True, repr=False, eq=False)
class QLearningResults(RegimeResults):
    """A regime learned by Q-learning, with one regression for each stage.

    Notes
    -----
    The assumptions are those of :class:`QLearning`.

    Examples
    --------
    >>> import iqlearn as iq
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 + A2 * month4_BMI"]
    >>> fit = iq.QLearning(formulas, iq.load_dataset("weight_loss"), treatments=("A1", "A2")).fit()
    >>> fit.stage(1).nobs
    400
    """

    _learner = "Q-learning"
    _plans: tuple[Plan, ...]
    _formulas: tuple[str, ...]

    def stage(self, stage: int) -> RegressionResults:
        """The regression of a stage, counted from 1."""
        self._stage(stage).fitted()
        return self._stage(stage).regressions[0]

    def update(self, **changes: Any) -> "QLearningResults":
        old = list(self._formulas)
        new = _as_list(changes.pop("formula", old))
        if new != old and len(new) == len(old):
            new = [update_formula(*pair) for pair in zip(old, new, strict=True)]
        return QLearning(new, **self._options() | changes).fit()

    def _following(self, rule: Sequence[Array]) -> list[QFunction | None]:
        regret = self._stages[0].carries_residuals
        steps = backward_steps(self._plans, self._trial.direction, regret, rule)
        return [LinearQFunction(step) if step else None for step in steps]

    def _settings(self) -> list[str]:
        filled = [sum(rows.sum() for _, rows in plan.gaps) for plan in self._plans]
        return [
            f"Stage {stage}: {count(rows)} with nothing to carry back, filled in from their group"
            for stage, rows in enumerate(filled, start=1)
            if rows
        ]


def _as_list(formulas: Sequence[str]) -> list[str]:
    return [formulas] if isinstance(formulas, str) else list(formulas)
