"""A regime learned by IQ-learning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from iqlearn.common import Array, Seed, fixed_seed, steps_of
from iqlearn.core.features import Features, Sample
from iqlearn.core.steps import LinearQFunction, LinearStep, QFunction, Response
from iqlearn.evaluation.evaluator import FOLDS, Valuation
from iqlearn.evaluation.targets import Quantile, Threshold
from iqlearn.evaluation.value import make_value
from iqlearn.formula.terms import has_dot, split_sides, update_formula
from iqlearn.regimes.iq.noise import NoiseModel
from iqlearn.regimes.iq.outcome_distribution import (
    Distribution,
    MixedDistribution,
    PairedDistribution,
    ShiftedNoise,
)
from iqlearn.regimes.iq.q_function import (
    InteractiveQFunction,
    MixedQFunction,
    VarianceStep,
    among_eligible,
)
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
from iqlearn.regimes.regime_results import RegimeResults
from iqlearn.regimes.regression_results import RegressionResults
from iqlearn.reporting import diagnostics, trial_plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_MODELS = (
    "formula",
    "main",
    "contrast_mean",
    "contrast_variance",
    "main_variance",
    "eligibility_model",
    "ineligible_model",
)


@dataclass(frozen=True, repr=False, eq=False)
class IQLearningResults(RegimeResults):
    """A regime learned by IQ-learning, with its regressions.

    With more than two second treatments, ``contrast_mean`` and ``contrast_variance`` map each
    label to its regression, and ``standardized_resid`` has a column for each.

    Notes
    -----
    The assumptions are those of :class:`IQLearning`.

    Examples
    --------
    >>> import iqlearn as iq
    >>> trial = iq.load_dataset("weight_loss")
    >>> model = iq.IQLearning("y ~ A2 * month4_BMI", trial, treatments=("A1", "A2"), main="~ A1")
    >>> model.fit().contrast_mean.params.index.tolist()
    ['Intercept', 'A1']
    """

    _learner = "IQ-learning"
    _given: dict[str, Any]
    _spread: VarianceResults | None = None

    @property
    def stage2(self) -> Stage2Results:
        """The stage-2 regression."""
        self._stages[1].fitted()
        return cast(Stage2Results, self._stages[1].regressions[0])

    @property
    def main(self) -> RegressionResults:
        """The regression of the stage-2 main effect."""
        return self._stages[0].regressions[0]

    @property
    def contrast_mean(self) -> Any:
        """The regression of the stage-2 contrast."""
        return self._per_treatment(ContrastMeanResults)

    @property
    def contrast_variance(self) -> Any:
        """The model for the log variance of the contrast."""
        return self._per_treatment(VarianceResults)

    @cached_property
    def main_variance(self) -> VarianceResults:
        """The model for the spread of the main effect, which the outcome's distribution needs."""
        self._stages[1].fitted()
        return self._spread or cast(MainEffectResults, self.main).fit_variance()

    @property
    def threshold(self) -> float | None:
        """The target's threshold; for a quantile, the best one that the model finds."""
        stage, goal = self._stages[0], self._goal
        if isinstance(goal, Threshold):
            return goal.y
        return None if stage.chance is None else float(stage.chance.level(stage.fits)[0])

    @property
    def density_params(self) -> "pd.Series[float] | None":
        """The fitted parameters, if the density is a scipy family."""
        family = self._stages[0].density
        if not isinstance(family, FamilyStep):
            return None
        return pd.Series(self._stages[0].fits[family].coef[0], family.names)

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
        """The density, as it was given."""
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
        panels, curves = {}, {}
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
                if self.density not in ("empirical", "normal"):
                    curves[name] = partial(
                        self._interactive.log_pdf, self._stages[0].fits, int(arm)
                    )
        return diagnostics.plot_density(panels, self._density_name, curves)

    def outcome_distribution(
        self,
        regime: Any = None,
        *,
        at: Any = None,
        method: str = "aipw",
        propensity: Any = None,
        cross_fit: bool = True,
        folds: int = FOLDS,
        alpha: float = 0.05,
        rng: Seed = 0,
    ) -> pd.DataFrame:
        """The chance of an outcome up to each value ``at``, if every patient followed a regime.

        The other options are those of :meth:`value`. By default there are 31 values.

        Returns
        -------
        DataFrame
            ``estimate``, with pointwise ``lower`` and ``upper``, indexed by the outcome.
        """
        outcome, seed = self._trial.outcome, fixed_seed(rng)
        if method == "plugin" or self._stages[0].reward:
            self._check_distribution_is_modelled()
        valuation = Valuation(self, method, propensity)
        policy = valuation.policy(regime, cross_fit, folds, seed)
        ends = np.quantile(outcome.values[outcome.present], [0.01, 0.99])
        grid = np.unique(
            np.linspace(ends[0], ends[1], 31) if at is None else np.asarray(at, dtype=float)
        )
        rows = []
        for y in steps_of(grid, "Estimating"):
            value = make_value(valuation, valuation.up_to(policy, y), "", propensity, seed)
            rows.append((value.estimate, *value.conf_int(alpha)))
        # Sorting makes each curve increase, and can only bring it closer to the truth.
        index = pd.Index(grid, name=outcome.variable.label)
        return pd.DataFrame(
            np.sort(np.clip(rows, 0, 1), axis=0), index, ["estimate", "lower", "upper"]
        )

    def plot_distribution(
        self, regimes: Mapping[str, Any] | None = None, *, ax: "Axes | None" = None, **options: Any
    ) -> "Figure":
        """:meth:`outcome_distribution` for each named regime; by default, the learned one."""
        regimes = regimes or {"The learned regime": None}
        curves = {
            name: self.outcome_distribution(each, **options) for name, each in regimes.items()
        }
        return trial_plots.plot_distributions(curves, self.threshold, ax)

    def update(self, **changes: Any) -> "IQLearningResults":
        from iqlearn.regimes.iq.iq_learning import IQLearning

        terms = split_model(self._given["main"], None)[0]
        for name, new in changes.items():
            if name in _MODELS:
                changes[name] = _updated(self._given.get(name), new, terms, name)
        return IQLearning(**self._options() | self._given | changes).fit()

    @property
    def _goal(self) -> Threshold | Quantile | None:
        return cast(Threshold | Quantile | None, self._given["target"])

    @property
    def _interactive(self) -> InteractiveQFunction:
        self._stages[1].fitted()
        return cast(InteractiveQFunction, among_eligible(self._stages[0].mean))

    @property
    def _density_name(self) -> str:
        return str(getattr(getattr(self.density, "dist", self.density), "name", self.density))

    def _of_kind(self, kind: type[Any]) -> list[Any]:
        return [each for each in self._stages[0].regressions if isinstance(each, kind)]

    def _per_treatment(self, kind: type[Any]) -> Any:
        labels = [
            self._trial.treatment(2).labels[arm]
            for arm in np.flatnonzero(self.stage2._choices.any(axis=0))
        ]
        results = [each for each in self._of_kind(kind) if each is not self._spread]
        return (
            results[0]
            if len(results) == 1
            else PerTreatment(dict(zip(labels, results, strict=True)))
        )

    def _following(self, rule: Sequence[Array]) -> list[QFunction | None]:
        first, second = (each.mean for each in self._stages)
        if second is None:
            return [first, second]
        eligible = LinearQFunction(self._regress_following(rule[1]))
        return [
            replace(first, eligible=eligible) if isinstance(first, MixedQFunction) else eligible,
            second,
        ]

    def _regress_following(self, arms: Array) -> LinearStep:
        """With the second treatment fixed there is no maximum, so one regression serves."""
        stage2, reward = self.stage2._step, self._stages[0].reward
        response = stage2.prediction(arms) + Response(reward.values if reward else 0.0)
        interactive = self._interactive
        if self._stages[0].carries_residuals:
            response += stage2.carried_residual([interactive.main.sample])
        return LinearStep(
            _joined(interactive.main.sample, interactive.variances[0].mean.sample), response
        )

    def _check_distribution_is_modelled(self) -> None:
        stage = self._stages[0]
        if stage.omissions:
            raise stage.omissions[0].refusal(
                "The outcome's distribution has no way to carry their effects back"
            )
        if stage.reward or stage.carries_residuals:
            raise ValueError(
                "The outcome's distribution is modelled without rewards or regret. Add any reward "
                "to the outcome and to the stage-2 terms."
            )

    @cached_property
    def _noise(self) -> NoiseModel:
        return NoiseModel.of(self.stage2._step, self.stage2._fits)

    def _distributions(self, rule: Sequence[Array] | None) -> list[Distribution | None]:
        outcome, stage, gains = self._trial.outcome, self._stages[0], self._interactive
        if len(np.unique(outcome.values[outcome.present])) <= 2:
            raise ValueError("An outcome of two values has no distribution beyond its mean.")
        if self._goal is not None and self.density not in ("empirical", "normal"):
            raise ValueError("With a target, density is 'empirical' or 'normal'.")
        spread, fits = self.main_variance._step, stage.fits.branch(self.main_variance._fits)
        first: Distribution
        if rule is None:
            first = PairedDistribution(self._noise, spread, fits, gains=gains)
        else:
            mean = self._regress_following(rule[1])
            terms = _joined(spread.sample, gains.variances[0].sample).features
            step = VarianceStep(
                mean.sample.on(terms, mean.sample.used & terms.covered), mean, False
            )
            first = PairedDistribution(self._noise, step, fits, rule=rule[1])
        if isinstance(stage.mean, MixedQFunction):
            others = ShiftedNoise(NoiseModel.of(stage.mean.others, fits, by_arm=True))
            first = MixedDistribution(first, others, stage.mean)
        return [first, ShiftedNoise(self._noise)]

    def _about(self) -> list[str]:
        goal, side = self._goal, "above" if self._trial.direction > 0 else "below"
        if goal is None:
            return super()._about()
        best = (
            f"the {goal.tau:g}-quantile, at best about {self.threshold:.4g}. Q-values are "
            if isinstance(goal, Quantile)
            else ""
        )
        return [
            *super()._about(),
            f"Target: {best}the chance of an outcome {side} {self.threshold:.4g}",
            self._describe_noise(),
        ]

    def _describe_noise(self) -> str:
        noise, (first, second) = self._noise, self._trial.settings.treatments
        groups = [name for name, by in ((first, noise.by_first), (second, noise.by_arm)) if by]
        text = f"taken within each {' and '.join(groups)}" if groups else "pooled over treatments"
        spread = "" if noise.log_variance is None else ", with a spread that depends on its terms"
        return f"Stage-2 noise, as the data suggest: {text}{spread}"

    def _settings(self) -> list[str]:
        params = self.density_params
        fitted = (
            "" if params is None else f" ({', '.join(f'{k} = {v:.3g}' for k, v in params.items())})"
        )
        return [f"Density of the standardised contrast: {self._density_name}{fitted}"]


def _updated(old: Model, new: Model, main: str, name: str) -> Model:
    """A formula with a dot changes the old model's terms, and keeps its regressor."""
    default = main if name == "ineligible_model" and old is None else None
    formula, regressor = split_model(default or old, main)
    if isinstance(new, tuple | list) and isinstance(new[0], str):
        return update_formula(formula, new[0]), new[1]
    if not isinstance(new, str):
        return new
    updated = update_formula(formula, new)
    return (
        (updated, regressor) if regressor is not None and has_dot(split_sides(new)[1]) else updated
    )


def _joined(one: Sample, other: Sample) -> Sample:
    """The rows of the first, with the terms of both."""
    left, right = one.features, other.features
    terms = np.hstack([left.main, right.main]), np.hstack([left.contrast, right.contrast])
    return one.on(
        Features(*terms, left.coding, left.covered & right.covered, offset=left.offset),
        one.used & right.covered,
    )
