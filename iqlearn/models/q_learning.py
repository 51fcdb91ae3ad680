"""Q-learning, and its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from iqlearn.common import count
from iqlearn.design.formula import update_formula
from iqlearn.design.regression import design_earlier_stage
from iqlearn.estimators.q_learning import BestValueStep
from iqlearn.estimators.steps import LinearQFunction
from iqlearn.models.learner import Learner
from iqlearn.models.regime import RegimeResults
from iqlearn.models.regression import (
    LastStageResults,
    RegressionResults,
    ResampledResults,
    fit_last_stage,
)
from iqlearn.models.stage import Stage


@dataclass(frozen=True, eq=False)
class QLearning(Learner[Sequence[str]]):
    """Q-learning with a linear model at each stage.

    Parameters
    ----------
    formula : list of str
        One model for each stage, first stage first. The last has the outcome on its left.
    data : DataFrame
        One row for each patient. It is never changed.
    treatments : sequence of str
        The treatment column of each stage.
    maximize, missing, functions, cov_type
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
        trial, formulas = self._read(), _as_list(self.formula)
        if len(formulas) != len(trial.treatments) or not formulas:
            raise ValueError(
                "Q-learning needs one formula for each treatment, first stage first, but has "
                f"{len(formulas)} for {count(len(trial.treatments), 'treatment')}."
            )
        fits: list[RegressionResults] = [
            fit_last_stage(LastStageResults, trial, formulas[-1], cov_type or self.cov_type)
        ]
        for stage in range(len(formulas) - 1, 0, -1):
            later = fits[0]
            title = f"Stage-{stage} model"
            design = design_earlier_stage(title, formulas[stage - 1], stage, later._design)
            step = BestValueStep(design.sample, later._step, trial.direction)
            fits.insert(0, later._then(ResampledResults, design, step))
        return QLearningResults(tuple(Stage(LinearQFunction(fit._step), (fit,)) for fit in fits))


class QLearningResults(RegimeResults):
    """A regime learned by Q-learning, with one regression for each stage."""

    def stage(self, stage: int) -> RegressionResults:
        """The regression of a stage, counted from 1."""
        return self._stage(stage).regressions[0]

    def update(self, **changes: Any) -> "QLearningResults":
        old = [each.formula for each in reversed(self._regressions)]
        new = _as_list(changes.pop("formula", old))
        if new != old and len(new) == len(old):
            new = [update_formula(*pair) for pair in zip(old, new, strict=True)]
        return QLearning(new, **self._options() | changes).fit()

    def _title(self) -> str:
        return "Q-learning results"


def _as_list(formulas: Sequence[str]) -> list[str]:
    return [formulas] if isinstance(formulas, str) else list(formulas)
