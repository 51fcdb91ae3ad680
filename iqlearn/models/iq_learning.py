"""Interactive Q-learning in one call, and its results."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from iqlearn.common import check_choice, quote
from iqlearn.design.formula import update_formula
from iqlearn.design.trial import Trial
from iqlearn.estimators.iq_learning import DENSITIES, InteractiveQFunction, MainEffectStep
from iqlearn.estimators.steps import LinearQFunction
from iqlearn.models.iq_steps import (
    ContrastMeanResults,
    MainEffectResults,
    Stage2Results,
    VarianceResults,
)
from iqlearn.models.learner import Learner
from iqlearn.models.regime import RegimeResults
from iqlearn.models.regression import fit_last_stage
from iqlearn.models.stage import Stage
from iqlearn.reporting import diagnostics

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class IQLearning(Learner[str]):
    """Interactive Q-learning for a two-stage trial.

    Parameters
    ----------
    formula : str
        The stage-2 model. Terms with the second treatment form the contrast, and the others the
        main effect.
    data : DataFrame
        One row for each patient. It is never changed.
    treatments : pair of str
        The columns of the first and second treatments. Of two levels, the first (in Categorical
        order, else sorted) is coded −1.
    main : str
        The stage-1 model for the fitted main effect.
    contrast_mean : str, optional
        The stage-1 model for the fitted contrast. By default, the terms of ``main``.
    contrast_variance : str
        The model for the log variance of the contrast. By default, a constant.
    density : {"empirical", "normal"}
        The distribution of the standardised contrast. The empirical one is taken within each arm.
    maximize : bool
        ``False`` when smaller outcomes are better.
    missing : {"drop", "raise"}
        Whether each regression uses every row that can inform it, or any gap is an error.
    functions : mapping, optional
        Extra names for formulas. Nothing is taken from the caller's variables.
    cov_type : {"HC2", "HC3", "HC1", "HC0", "nonrobust"}
        The covariance of the stage-2 regression, as in statsmodels.

    Notes
    -----
    Stage 2 is least squares for :math:`Q_2 = m + A_2 \\Delta`. With :math:`L` the regression of
    the fitted :math:`m`, and :math:`\\mu` and :math:`\\sigma` the mean and standard deviation of
    the fitted :math:`\\Delta`,

    .. math:: Q_1(h, a) = L(h, a) + E|\\mu(h, a) + \\sigma(h, a) e|.

    It assumes that treatments are randomised, or unconfounded given the terms of the models, and
    that the models are right. An effect of the first treatment that the stage-2 model cannot
    express is lost. See Laber, Linn and Stefanski, *Interactive model building for Q-learning*,
    Biometrika 101 (2014).

    Examples
    --------
    >>> import iqlearn as iq
    >>> trial = iq.load_dataset("weight_loss")
    >>> fit = iq.IQLearning(
    ...     "y ~ baseline_BMI + A1 * parent_BMI + A2 * (baseline_BMI + month4_BMI)",
    ...     trial,
    ...     treatments=("A1", "A2"),
    ...     main="~ baseline_BMI + A1 * parent_BMI",
    ... ).fit()
    >>> new = pd.DataFrame({"baseline_BMI": [35, 35], "parent_BMI": [24, 42]})
    >>> fit.recommend(new).tolist()
    ['MR', 'CD']
    """

    _: KW_ONLY
    main: str
    contrast_mean: str | None = None
    contrast_variance: str = "~ 1"
    density: str = "empirical"

    def fit(self, *, cov_type: str | None = None) -> "IQLearningResults":
        """Fit the four regressions. ``cov_type`` overrides the model's."""
        stage2 = _fit_stage2(self._read(), self.formula, cov_type or self.cov_type)
        main = stage2.fit_main(self.main)
        mean = stage2.fit_contrast_mean(self.contrast_mean or self.main)
        variance = mean.fit_variance(self.contrast_variance)
        fit = combine(main, variance, density=self.density)
        return IQLearningResults(fit._stages, _mean_follows_main=self.contrast_mean is None)


def fit_stage2(
    formula: str, data: pd.DataFrame, *, treatments: Sequence[str], **options: Any
) -> Stage2Results:
    """Fit the first regression of IQ-learning, to go on from it step by step.

    The arguments are those of :class:`IQLearning`, without the stage-1 models and the density.

    Examples
    --------
    >>> import iqlearn as iq
    >>> trial = iq.load_dataset("weight_loss")
    >>> stage2 = iq.fit_stage2(
    ...     "y ~ baseline_BMI + A1 + A2 * month4_BMI", trial, treatments=("A1", "A2")
    ... )
    >>> main = stage2.fit_main("~ A1 * baseline_BMI")
    >>> variance = stage2.fit_contrast_mean("~ A1 * baseline_BMI").fit_variance("~ A1")
    >>> iq.combine(main, variance).predict().columns.tolist()
    ['CD', 'MR']
    """
    model = Learner(formula, data, treatments=treatments, **options)
    # The next step may name any column, so a pickle of this one must keep them all.
    return _fit_stage2(model._read(keep_unused=True), formula, model.cov_type)


def _fit_stage2(trial: Trial, formula: str, cov_type: str) -> Stage2Results:
    if len(trial.treatments) != 2:
        raise ValueError(
            "IQ-learning needs two stages, as in treatments=('A1', 'A2'). "
            "QLearning takes any number."
        )
    second = trial.treatment(2)
    if len(second.labels) > 2:
        raise ValueError(
            f"IQ-learning needs two second treatments, but {second.name!r} has "
            f"{quote(second.labels)}. QLearning takes any number."
        )
    return fit_last_stage(Stage2Results, trial, formula, cov_type)


def combine(
    main: MainEffectResults,
    variance: VarianceResults | ContrastMeanResults,
    *,
    density: str = "empirical",
) -> "IQLearningResults":
    """Join regressions from one :func:`fit_stage2` into a regime.

    Parameters
    ----------
    main : result of ``fit_main``
    variance : result of ``fit_variance``
        A result of ``fit_contrast_mean`` stands for its constant variance.
    density : {"empirical", "normal"}

    Examples
    --------
    See :func:`fit_stage2`.
    """
    check_choice("density", density, DENSITIES)
    if isinstance(variance, ContrastMeanResults):
        variance = variance.fit_variance()
    if not (isinstance(main, MainEffectResults) and isinstance(variance, VarianceResults)):
        raise TypeError("combine takes the result of fit_main, then that of fit_variance.")
    stage2, mean = main._source, variance._source
    assert stage2 is not None
    assert mean is not None
    if mean._source is not stage2:
        raise ValueError(
            "The main-effect and contrast models come from different stage-2 fits. "
            "Fit both from the result of one call of fit_stage2."
        )
    direction = stage2._design.trial.direction
    first = InteractiveQFunction(
        cast(MainEffectStep, main._step), variance._step, density, direction
    )
    stages = Stage(first, (main, mean, variance)), Stage(LinearQFunction(stage2._step), (stage2,))
    return IQLearningResults(stages)


@dataclass(frozen=True, repr=False, eq=False)
class IQLearningResults(RegimeResults):
    """A regime learned by IQ-learning, with its four regressions."""

    _mean_follows_main: bool = False

    @property
    def stage2(self) -> Stage2Results:
        return cast(Stage2Results, self._regressions[0])

    @property
    def main(self) -> MainEffectResults:
        return cast(MainEffectResults, self._regressions[1])

    @property
    def contrast_mean(self) -> ContrastMeanResults:
        return cast(ContrastMeanResults, self._regressions[2])

    @property
    def contrast_variance(self) -> VarianceResults:
        return cast(VarianceResults, self._regressions[3])

    @property
    def density(self) -> str:
        return cast(InteractiveQFunction, self._stages[0].q_function).density

    @property
    def standardized_resid(self) -> "pd.Series[float]":
        """The residuals of the contrast mean, divided by their fitted standard deviations."""
        return self.contrast_variance.standardized_resid

    def stage(self, stage: int) -> Stage2Results:
        """The stage-2 regression, as Q-learning's results name it."""
        if stage != 2:
            raise ValueError(
                "Only stage 2 of IQ-learning is a single regression. For stage 1, see main, "
                "contrast_mean and contrast_variance."
            )
        return self.stage2

    def plot_density(self) -> "Figure":
        """For each first treatment: a Q-Q plot, the density, and spread against fitted value."""
        treatment, sample = self._trial.treatment(1), self.contrast_variance._design.sample
        fitted = self.contrast_mean._design.sample.solver.fitted(self.contrast_mean._fit.coef)[0]
        resid = self.contrast_variance._fit.standardized[0]
        arms = {}
        for arm, label in enumerate(treatment.labels):
            rows = sample.used & (sample.arms == arm)
            arms[f"{treatment.name} = {label}"] = fitted[rows], resid[rows]
        return diagnostics.plot_density(arms, self.density)

    def update(self, **changes: Any) -> "IQLearningResults":
        formulas = {
            "formula": self.stage2.formula,
            "main": self.main.formula,
            "contrast_mean": self.contrast_mean.formula,
            "contrast_variance": self.contrast_variance.formula,
        }
        for name, old in formulas.items():
            if changes.get(name) is not None:
                changes[name] = update_formula(old, changes[name])
        arguments = {**self._options(), **formulas, "density": self.density}
        if self._mean_follows_main:
            arguments["contrast_mean"] = None
        return IQLearning(**arguments | changes).fit()

    def _title(self) -> str:
        return "IQ-learning results"

    def _settings(self) -> list[str]:
        return [f"Density of the standardised contrast: {self.density}"]
