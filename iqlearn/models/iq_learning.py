"""Interactive Q-learning in one call, and its results."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from iqlearn.common import Array, check_choice
from iqlearn.design.arrays import Features
from iqlearn.design.formula import split_sides, update_formula
from iqlearn.design.regression import design_regression
from iqlearn.design.trial import Trial
from iqlearn.estimators.iq_learning import (
    DENSITIES,
    Choice,
    InteractiveQFunction,
    MixedQFunction,
    among_eligible,
)
from iqlearn.estimators.steps import (
    Fits,
    LinearQFunction,
    LinearStep,
    LogisticStep,
    QFunction,
    Response,
)
from iqlearn.models.iq_steps import (
    ContrastMeanResults,
    EligibilityResults,
    IneligibleResults,
    MainEffectResults,
    PerTreatment,
    Stage2Results,
    VarianceResults,
)
from iqlearn.models.learner import Learner
from iqlearn.models.q_learning import learn_backwards
from iqlearn.models.regime import RegimeResults
from iqlearn.models.regression import RegressionResults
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
        The stage-1 model for the fitted main effect. A stage-1 reward may stand on its left.
    contrast_mean : str, optional
        The stage-1 model for the fitted contrast. By default, the terms of ``main``.
    contrast_variance : str
        The model for the log variance of the contrast. By default, a constant.
    density : {"empirical", "normal"}
        The distribution of the standardised contrast. The empirical one is taken within each arm.
    eligibility_model, ineligible_model : str, optional
        With ``eligible``: the logistic model for being randomised again, and the model for the
        outcome of those who are not. By default, the terms of ``main``.
    eligible : mapping, optional
        Who was randomised at a later stage, as in ``{"A2": "R == 0"}``. The stage's columns are
        ignored for the others, whatever they hold.
    feasible : mapping, optional
        For each restricted label, who could receive it: ``{"A2": {"switch": "A1 == 'drug'"}}``.
    weights, cluster : str, optional
        Columns of sampling weights, and of the unit that is resampled and summed in the sandwich.
    pseudo_outcome : {"fitted", "regret"}
        ``"regret"`` carries back the observed outcome plus the fitted loss from the treatment
        received. In a randomised trial that survives a wrong stage-2 main effect.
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
    eligibility_model: str | None = None
    ineligible_model: str | None = None

    def fit(self, *, cov_type: str | None = None) -> "IQLearningResults":
        """Fit the regressions in turn. ``cov_type`` overrides the model's."""
        check_choice("density", self.density, DENSITIES)
        trial = _read_two_stages(self, cov_type)
        given = {name: getattr(self, name) for name in ("formula", "density", *_STAGE1_MODELS)}
        if not trial.histories[1].eligible.any():
            return IQLearningResults(learn_backwards(trial, [self.main, self.formula])[0], given)
        stage2, terms = _fit_stage2(trial, self.formula), f"~ {split_sides(self.main)[1]}"
        main = stage2.fit_main(self.main)
        variance = stage2.fit_contrast_mean(self.contrast_mean or terms).fit_variance(
            self.contrast_variance
        )
        others: dict[str, Any] = {}
        if self.eligibility_model and len(stage2._certain) < len(trial.treatment(1).labels):
            others["eligibility"] = stage2.fit_eligibility(self.eligibility_model)
        if self.ineligible_model and trial.histories[1].skipped.any():
            others["ineligible"] = stage2.fit_ineligible(
                update_formula(self.main, self.ineligible_model)
            )
        return replace(combine(main, variance, density=self.density, **others), _given=given)


_STAGE1_MODELS = (
    "main",
    "contrast_mean",
    "contrast_variance",
    "eligibility_model",
    "ineligible_model",
)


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
    return _fit_stage2(_read_two_stages(model, None, keep_unused=True), formula)


def _read_two_stages(
    model: Learner[str], cov_type: str | None, *, keep_unused: bool = False
) -> Trial:
    if len(model._names) != 2:
        raise ValueError(
            "IQ-learning needs two stages, as in treatments=('A1', 'A2'). QLearning takes any "
            "number."
        )
    return model._read(model.formula, cov_type, keep_unused=keep_unused)


def _fit_stage2(trial: Trial, formula: str) -> Stage2Results:
    if not trial.histories[1].eligible.any():
        raise ValueError("Nobody was eligible at stage 2. IQLearning then fits stage 1 alone.")
    design = design_regression("Stage-2 model", trial, 2, formula)
    step = LinearStep(design.sample, Response(trial.outcome.values))
    return Stage2Results(design, step, Fits(trial.base_weights[None]))


def combine(
    main: MainEffectResults,
    variance: VarianceResults | ContrastMeanResults | PerTreatment[Any],
    *,
    density: str = "empirical",
    eligibility: EligibilityResults | None = None,
    ineligible: IneligibleResults | None = None,
) -> "IQLearningResults":
    """Join regressions from one :func:`fit_stage2` into a regime.

    Parameters
    ----------
    main : result of ``fit_main``
    variance : result of ``fit_variance``
        A result of ``fit_contrast_mean`` stands for its constant variance.
    density : {"empirical", "normal"}
    eligibility, ineligible : results of ``fit_eligibility`` and ``fit_ineligible``, optional
        If only some patients were eligible, they are by default fitted on the terms of ``main``.

    Examples
    --------
    See :func:`fit_stage2`.
    """
    check_choice("density", density, DENSITIES)
    parts = list(variance.values()) if isinstance(variance, PerTreatment) else [variance]
    variances = [
        each.fit_variance() if isinstance(each, ContrastMeanResults) else each for each in parts
    ]
    if not isinstance(main, MainEffectResults) or not isinstance(variances[0], VarianceResults):
        raise TypeError("combine takes the result of fit_main, then that of fit_variance.")
    stage2, means = cast(Stage2Results, main._sources[0]), [each._sources[0] for each in variances]
    trial, reward = stage2._design.trial, main._design.reward
    given = [*means, *filter(None, [eligibility, ineligible])]
    if any(each._design.trial is not trial for each in given):
        raise ValueError(
            "These regressions come from different stage-2 fits. Fit them all from the result of "
            "one call of fit_stage2."
        )
    offered = stage2._choices[:, stage2._choices.any(axis=0)][:, -len(variances) :]
    if offered.shape[1] != len(variances) or (
        len(trial.treatment(2).labels) > 2 and len(variances) < 2
    ):
        raise TypeError("combine needs the variance models of all the second treatments together.")
    fits, steps = (
        main._fits.branch(*(each._fits for each in variances)),
        [each._step for each in variances],
    )
    choices = {
        arm: Choice.among([steps[each] for each in np.flatnonzero(row)], arm, fits)
        for arm, row in enumerate(offered)
        if row.any()
    }
    first: QFunction = InteractiveQFunction(
        stage2._step, main._step, steps, choices, density, trial.direction
    )
    regressions: list[RegressionResults] = [main, *means, *variances]
    if trial.histories[1].skipped.any():
        ineligible = ineligible or stage2.fit_ineligible(main.formula)
        if ineligible._design.formula.outcome != main._design.formula.outcome:
            raise ValueError("The main model and that of the ineligible need the same reward.")
        if len(stage2._certain) < len(offered):
            eligibility = eligibility or stage2.fit_eligibility(f"~ {split_sides(main.formula)[1]}")
        chance = cast(LogisticStep, eligibility._step) if eligibility else None
        first = MixedQFunction(first, cast(LinearStep, ineligible._step), chance, stage2._certain)
        regressions += [ineligible, *filter(None, [eligibility])]
    stages = (
        Stage(trial, 1, reward, first, regressions),
        Stage(trial, 2, trial.outcome, LinearQFunction(stage2._step), (stage2,)),
    )
    models = main, means[0], variances[0], eligibility, ineligible
    formulas = {
        name: each and each.formula for name, each in zip(_STAGE1_MODELS, models, strict=True)
    }
    return IQLearningResults(stages, {"formula": stage2.formula, "density": density, **formulas})


@dataclass(frozen=True, repr=False, eq=False)
class IQLearningResults(RegimeResults):
    """A regime learned by IQ-learning, with its regressions.

    With more than two second treatments, ``contrast_mean`` and ``contrast_variance`` map each
    label to its regression, and ``standardized_resid`` has a column for each.
    """

    _given: dict[str, Any]

    @property
    def stage2(self) -> Stage2Results:
        self._stages[1].fitted()
        return cast(Stage2Results, self._stages[1].regressions[0])

    @property
    def main(self) -> RegressionResults:
        return self._stages[0].regressions[0]

    @property
    def contrast_mean(self) -> Any:
        return self._per_treatment(ContrastMeanResults)

    @property
    def contrast_variance(self) -> Any:
        return self._per_treatment(VarianceResults)

    @property
    def eligibility(self) -> EligibilityResults | None:
        """The model for being randomised again, if that is uncertain in some arm."""
        return next(iter(self._of_kind(EligibilityResults)), None)

    @property
    def ineligible(self) -> IneligibleResults | None:
        """The model for the outcome of those not randomised again, if there are any."""
        return next(iter(self._of_kind(IneligibleResults)), None)

    @property
    def density(self) -> Any:
        return self._given["density"]

    @property
    def standardized_resid(self) -> Any:
        """The residuals of the contrast mean, divided by their fitted standard deviations."""
        variance = self.contrast_variance
        if not isinstance(variance, PerTreatment):
            return variance.standardized_resid
        columns = {
            k: np.where(v._design.sample.used, v._fit.standardized[0], np.nan)
            for k, v in variance.items()
        }
        return pd.DataFrame(columns, index=self._index(None)).dropna(how="all")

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
        first, variance = self._trial.treatment(1), self.contrast_variance
        panels = {}
        for second, each in (
            variance.items() if isinstance(variance, PerTreatment) else [(None, variance)]
        ):
            fitted, sample = each._step.mean.fitted(each._fits)[0], each._design.sample
            for arm in np.unique(sample.arms[sample.used]):
                rows = sample.used & (sample.arms == arm)
                name = f"{first.name} = {first.labels[arm]}" + f", then {second}" * (
                    second is not None
                )
                panels[name] = fitted[rows], each._fit.standardized[0, rows]
        return diagnostics.plot_density(panels, self.density)

    def update(self, **changes: Any) -> "IQLearningResults":
        terms = f"~ {split_sides(self._given['main'])[1]}"
        for name in ("formula", *_STAGE1_MODELS):
            if isinstance(changes.get(name), str):
                changes[name] = update_formula(self._given[name] or terms, changes[name])
        return IQLearning(**self._options() | self._given | changes).fit()

    def _of_kind(self, kind: type[Any]) -> list[Any]:
        return [each for each in self._stages[0].regressions if isinstance(each, kind)]

    def _per_treatment(self, kind: type[Any]) -> Any:
        labels = [
            self._trial.treatment(2).labels[arm]
            for arm in np.flatnonzero(self.stage2._choices.any(axis=0))
        ]
        results = self._of_kind(kind)
        return (
            results[0]
            if len(results) == 1
            else PerTreatment(dict(zip(labels, results, strict=True)))
        )

    def _following(self, rule: Sequence[Array]) -> list[QFunction | None]:
        """With the second treatment fixed there is no maximum, so one regression serves."""
        first, second = (each.q_function for each in self._stages)
        if first is None or second is None:
            return [first, second]
        interactive = cast(InteractiveQFunction, among_eligible(first))
        stage2, main, reward = self.stage2._step, interactive.main.sample, self._stages[0].reward
        one, other = main.features, interactive.variances[0].mean.sample.features
        terms = np.hstack([one.main, other.main]), np.hstack([one.contrast, other.contrast])
        features = Features(*terms, one.coding, one.covered & other.covered)
        response = stage2.prediction(rule[1]) + Response(reward.values if reward else 0.0)
        if self._trial.settings.pseudo_outcome == "regret":
            response += stage2.residual()
        following = LinearQFunction(
            LinearStep(main.on(features, main.used & other.covered), response)
        )
        return [
            replace(first, eligible=following) if isinstance(first, MixedQFunction) else following,
            second,
        ]

    def _title(self) -> str:
        return "IQ-learning results"

    def _settings(self) -> list[str]:
        return [f"Density of the standardised contrast: {self.density}"]
