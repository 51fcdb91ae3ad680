"""Interactive Q-learning: in one call, or from regressions fitted one at a time."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, cast

import numpy as np
import pandas as pd

from iqlearn.common import CLEAR, check_choice, warn
from iqlearn.core import score_tests as checks
from iqlearn.core.steps import (
    Fits,
    LinearQFunction,
    LinearStep,
    LogisticStep,
    QFunction,
    Response,
)
from iqlearn.evaluation.targets import Quantile, Threshold
from iqlearn.formula.terms import terms_alone, update_formula
from iqlearn.regimes.fitted import Stage
from iqlearn.regimes.iq.iq_results import IQLearningResults
from iqlearn.regimes.iq.outcome_distribution import ChanceQFunction, QuantileStep
from iqlearn.regimes.iq.q_function import DENSITIES, Choice, InteractiveQFunction, MixedQFunction
from iqlearn.regimes.iq.regressions import Stage2Results
from iqlearn.regimes.iq.scipy_density import FamilyStep
from iqlearn.regimes.iq.stepwise import (
    ContrastMeanResults,
    EligibilityResults,
    IneligibleResults,
    MainEffectResults,
    Model,
    PerTreatment,
    VarianceResults,
    split_model,
)
from iqlearn.regimes.learner import Learner
from iqlearn.regimes.q_learning import learn_backwards
from iqlearn.regimes.regression_results import RegressionResults
from iqlearn.trial.stage_design import design_regression
from iqlearn.trial.trial import Trial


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
    density : {"empirical", "normal", "kernel"} or scipy.stats family
        The distribution of the standardised contrast. The empirical and kernel ones are taken
        within each arm. A family such as ``scipy.stats.t`` is fitted to all arms.
    target : Threshold or Quantile, optional
        What to optimise in place of the mean.
    main_variance : str
        With a target, the model for the log variance of the main effect.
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
    pseudo_outcome : {"auto", "fitted", "regret"}
        What stage 1 regresses. ``"fitted"``, the published estimator, takes the stage-2 model's
        predictions. ``"regret"`` adds its residuals, which in a randomised trial survives a wrong
        stage-2 main effect. The default is ``"regret"``, with a warning, when the stage-2 model
        omits stage-1 terms that the data call for (p < 0.001), and otherwise ``"fitted"``.
    maximize : bool
        ``False`` when smaller outcomes are better.
    missing : {"drop", "raise"}
        Whether each regression uses every row that can inform it, or any gap is an error.
    functions : mapping, optional
        Extra names for formulas. Nothing is taken from the caller's variables.
    cov_type : {"HC2", "HC3", "HC1", "HC0", "nonrobust"}
        The covariance of the stage-2 regression, as in statsmodels.
    n_jobs : int, optional
        Workers for the refits that scikit-learn regressors and scipy families need in intervals.

    Notes
    -----
    Each of ``main``, ``contrast_mean`` and the variance models may be a pair of a formula and a
    scikit-learn regressor; all but ``main`` may be a regressor alone, for the default terms.

    Stage 2 is least squares for :math:`Q_2 = m + A_2 \\Delta`. With :math:`L` the regression of
    the fitted :math:`m`, and :math:`\\mu` and :math:`\\sigma` the mean and standard deviation of
    the fitted :math:`\\Delta`,

    .. math:: Q_1(h, a) = L(h, a) + E|\\mu(h, a) + \\sigma(h, a) e|.

    It assumes that treatments are randomised, or unconfounded given the terms of the models, and
    that the models are right. See Laber, Linn and Stefanski, *Interactive model building for
    Q-learning*, Biometrika 101 (2014).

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
    main: Model
    contrast_mean: Model = None
    contrast_variance: Model = "~ 1"
    density: Any = "empirical"
    eligibility_model: str | None = None
    ineligible_model: str | None = None
    target: Threshold | Quantile | None = None
    main_variance: Model = "~ 1"

    def fit(self, *, cov_type: str | None = None) -> IQLearningResults:
        """Fit the regressions in turn. ``cov_type`` overrides the model's."""
        trial = _read_two_stages(self, cov_type)
        names = [each.name for each in fields(self) if each.name not in vars(trial.settings)]
        given = {name: getattr(self, name) for name in names if name != "data"}
        terms, regressor = split_model(self.main, None)
        for option in ("eligibility_model", "ineligible_model"):
            if given[option] is not None and trial.treatment(2).eligible is None:
                raise ValueError(
                    f"{option}= has no use without eligible=, as all are randomised again."
                )
        if not trial.histories[1].eligible.any() and self.target is None and regressor is None:
            return IQLearningResults(learn_backwards(trial, [terms, self.formula])[0], given)
        stage2 = _fit_stage2(trial, self.formula)
        main = stage2._fit_main(self.main)
        if main._omission and self.target is None:
            warn(main._omission.note)
        mean = stage2.fit_contrast_mean(split_model(self.contrast_mean, terms))
        others: dict[str, Any] = {"density": self.density, "target": self.target}
        if self.eligibility_model and len(stage2._certain) < len(trial.treatment(1).labels):
            others["eligibility"] = stage2.fit_eligibility(
                update_formula(terms_alone(terms), self.eligibility_model)
            )
        if self.ineligible_model and trial.histories[1].skipped.any():
            others["ineligible"] = stage2.fit_ineligible(
                update_formula(terms, self.ineligible_model)
            )
        first = main if self.main_variance == "~ 1" else main.fit_variance(self.main_variance)
        return replace(
            combine(first, mean.fit_variance(self.contrast_variance), **others), _given=given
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
    main: MainEffectResults | VarianceResults,
    variance: VarianceResults | ContrastMeanResults | PerTreatment[Any],
    *,
    density: Any = "empirical",
    eligibility: EligibilityResults | None = None,
    ineligible: IneligibleResults | None = None,
    target: Threshold | Quantile | None = None,
) -> IQLearningResults:
    """Join regressions from one :func:`fit_stage2` into a regime.

    Parameters
    ----------
    main : result of ``fit_main``
        Or, for a target, the result of its own ``fit_variance``.
    variance : result of ``fit_variance``
        A result of ``fit_contrast_mean`` stands for its constant variance.
    density, target
        As in :class:`IQLearning`.
    eligibility, ineligible : results of ``fit_eligibility`` and ``fit_ineligible``, optional
        If only some patients were eligible, they are by default fitted on the terms of ``main``.

    Examples
    --------
    >>> import iqlearn as iq
    >>> trial = iq.load_dataset("weight_loss")
    >>> stage2 = iq.fit_stage2("y ~ A1 + A2 * month4_BMI", trial, treatments=("A1", "A2"))
    >>> iq.combine(stage2.fit_main("~ A1"), stage2.fit_contrast_mean("~ A1")).density
    'empirical'
    """
    spread = main if isinstance(main, VarianceResults) else None
    mean = spread._sources[0] if spread else main
    parts = list(variance.values()) if isinstance(variance, PerTreatment) else [variance]
    variances = [
        each.fit_variance() if isinstance(each, ContrastMeanResults) else each for each in parts
    ]
    is_contrast = isinstance(variances[0], VarianceResults) and variances[0]._step.of_contrast
    if not isinstance(mean, MainEffectResults) or not is_contrast:
        raise TypeError("combine takes the result of fit_main, then that of fit_variance.")
    stage2, trial = cast(Stage2Results, mean._sources[0]), mean._design.trial
    if any(
        each._design.trial is not trial
        for each in [*variances, *filter(None, [eligibility, ineligible])]
    ):
        raise ValueError(
            "These regressions come from different stage-2 fits. Fit them all from the result of "
            "one call of fit_stage2."
        )
    interactive = _interactive(stage2, mean, variances, density)
    first: QFunction = interactive
    regressions: list[RegressionResults] = [
        mean,
        *(each._sources[0] for each in variances),
        *variances,
    ]
    if trial.histories[1].skipped.any():
        ineligible = ineligible or stage2.fit_ineligible(mean.formula)
        if ineligible._design.formula.outcome != mean._design.formula.outcome:
            raise ValueError("The main model and that of the ineligible need the same reward.")
        if len(stage2._certain) < len(trial.treatment(1).labels):
            eligibility = eligibility or stage2.fit_eligibility(terms_alone(mean.formula))
        chance = cast(LogisticStep, eligibility._step) if eligibility else None
        first = MixedQFunction(first, cast(LinearStep, ineligible._step), chance, stage2._certain)
        regressions += [ineligible, *filter(None, [eligibility])]
    omissions = [mean._omission] if mean._omission else []
    regret = bool(omissions) or trial.settings.pseudo_outcome == "regret"
    stages = (
        Stage(
            trial,
            1,
            mean._design.reward,
            first,
            regressions,
            carries_residuals=regret,
            omissions=omissions,
        ),
        Stage(trial, 2, trial.outcome, LinearQFunction(stage2._step), (stage2,)),
    )
    models: dict[str, RegressionResults] = {
        "main": mean,
        "contrast_mean": regressions[1],
        "contrast_variance": variances[0],
    }
    models |= {"main_variance": spread} if spread else {}
    given: dict[str, Any] = {name: _as_given(each) for name, each in models.items()}
    given |= {"formula": stage2.formula, "density": density, "target": target}
    given |= {
        "eligibility_model": eligibility and eligibility.formula,
        "ineligible_model": ineligible and ineligible.formula,
    }
    _check_gains(interactive, stages[0])
    fit = IQLearningResults(stages, given, _spread=spread)
    return fit if target is None else _aimed_at(fit, target)


def _as_given(regression: RegressionResults) -> Model:
    regressor = getattr(regression._step, "regressor", None)
    return regression.formula if regressor is None else (regression.formula, regressor.model)


def _interactive(
    stage2: Stage2Results,
    main: MainEffectResults,
    variances: Sequence[VarianceResults],
    density: Any,
) -> InteractiveQFunction:
    trial, steps = stage2._design.trial, [each._step for each in variances]
    is_pair = len(trial.treatment(2).labels) == 2
    offered = stage2._choices[:, stage2._choices.any(axis=0)][:, is_pair:]
    if offered.shape[1] != len(steps):
        raise TypeError("combine needs the variance models of all the second treatments together.")
    if not hasattr(getattr(density, "dist", density), "pdf"):
        check_choice("density", density, DENSITIES)
    if not is_pair and density not in ("empirical", "normal"):
        raise ValueError(
            "With more than two second treatments, density is 'empirical' or 'normal'."
        )
    fits = main._fits.branch(*(each._fits for each in variances))
    if not isinstance(density, str):
        density = FamilyStep(steps[0].sample, steps[0], density, trial.settings.n_jobs)
        has_spread = not steps[0].result(fits).exact[0]
        if has_spread and not np.isfinite(density.distribution.mean(*fits[density].coef[0])):
            raise ValueError(
                f"The fitted {density.distribution.name} density has no mean. Use another."
            )
    choices = {
        arm: Choice.among(
            [steps[each] for each in np.flatnonzero(row)], arm, fits, density == "kernel"
        )
        for arm, row in enumerate(offered)
        if row.any()
    }
    second_arms = [1] if is_pair else np.flatnonzero(stage2._choices.any(axis=0)).tolist()
    return InteractiveQFunction(
        stage2._step, main._step, steps, second_arms, choices, density, trial.direction
    )


def _check_gains(q_function: InteractiveQFunction, stage: Stage) -> None:
    """Refuse feasible sets that vary within a first arm, where the data reject their model."""
    if not stage.trial.treatment(2).feasible:
        return
    test = checks.gain_calibration(q_function, stage.fits)
    if test is not None and test.pvalue < CLEAR:
        raise ValueError(
            "The feasible sets vary among patients with the same first treatment, and one "
            "distribution of the contrast does not fit them all: the expected gain from the second "
            f"treatment is off by about {test.statistic:.2g} (p = {test.pvalue:.1g}). Use "
            "QLearning, or declare patients without a choice with eligible=."
        )


def _aimed_at(fit: IQLearningResults, target: Threshold | Quantile) -> IQLearningResults:
    if not isinstance(target, Threshold | Quantile):
        raise TypeError(f"target must be iq.Threshold(y) or iq.Quantile(tau), not {target!r}.")
    trial, (first, second) = fit._trial, fit._stages
    fit._check_distribution_is_modelled()
    spread = fit.main_variance
    before, after = fit._distributions(None)
    assert before is not None
    assert after is not None
    level: float | QuantileStep
    if isinstance(target, Threshold):
        level = trial.outcome.cut(target.y, is_below=trial.direction > 0)
    else:
        level = QuantileStep.of(
            before, target.tau, trial.direction, trial.outcome.values[trial.outcome.present]
        )
    # Both stages share one set of fits, so that the best quantile is found once.
    fits = first.fits.branch(spread._fits)
    chances = [ChanceQFunction(each, level, trial.direction, aim=level) for each in (before, after)]
    chances[0].level(fits)
    stages = (
        replace(
            first, regressions=[*first.regressions, spread], chance=chances[0], shared_fits=fits
        ),
        replace(
            second, chance=chances[1], shared_fits=fits, needs_first_treatment=fit._noise.by_first
        ),
    )
    return replace(fit, _stages=stages, _spread=spread)
