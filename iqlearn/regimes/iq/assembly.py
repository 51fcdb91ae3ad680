"""Joining IQ-learning's regressions into a fitted regime."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from iqlearn.common import check_choice
from iqlearn.core.families import GAUSSIAN
from iqlearn.core.steps import Fits
from iqlearn.evaluation.q_functions import RegressionQFunction
from iqlearn.evaluation.targets import Quantile, Target, Threshold
from iqlearn.formula.terms import terms_alone
from iqlearn.regimes.best import Best
from iqlearn.regimes.component import Component
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.iq import regressions
from iqlearn.regimes.iq.decomposition import IQ_CUTOFF
from iqlearn.regimes.iq.interactive import DENSITIES, InteractiveQFunction, ResidualPool
from iqlearn.regimes.iq.iq_model import InteractiveModel, check_has_distribution
from iqlearn.regimes.iq.mixture import Mixture
from iqlearn.regimes.iq.outcome_distribution import level_of
from iqlearn.regimes.iq.scipy_density import ScipyDensityStep, density_name
from iqlearn.regimes.iq.variance import Quantity, VarianceStep
from iqlearn.regimes.learner import Learner
from iqlearn.regimes.nonregular import NearTie
from iqlearn.regimes.stage import Stage
from iqlearn.trial.outcome import q_bounds

METHOD = "IQ-learning"


@dataclass(frozen=True)
class Regressions:
    """The stage-1 regressions from one stage-2 fit. Each variance knows its mean."""

    main: Component
    variances: Sequence[Component]
    main_variance: Component | None = None
    ineligible: Component | None = None
    eligibility: Component | None = None

    @property
    def stage2(self) -> Component:
        return cast(Component, self.main.source)

    @property
    def means(self) -> list[Component]:
        return [cast(Component, variance.source) for variance in self.variances]

    @property
    def components(self) -> list[Component]:
        optional = filter(None, [self.ineligible, self.eligibility])
        return [self.main, *self.means, *self.variances, *optional]

    def completed(self) -> "Regressions":
        """If only some were eligible, with default models for that on the terms of ``main``."""
        trial, formula = self.main.design.trial, self.main.design.formula
        if any(component.design.trial is not trial for component in self.components):
            raise ValueError(
                "These regressions come from different stage-2 fits. Fit them all from the result "
                "of one call of fit_stage2."
            )
        if not trial.histories[1].skipped.any():
            return self
        ineligible = self.ineligible or regressions.fit_ineligible(self.stage2, formula.text)
        if ineligible.design.formula.outcome != formula.outcome:
            raise ValueError("The main model and that of the ineligible need the same reward.")
        eligibility = self.eligibility
        if eligibility is None and regressions.needs_eligibility_model(trial):
            eligibility = regressions.fit_eligibility(self.stage2, terms_alone(formula.text))
        return replace(self, ineligible=ineligible, eligibility=eligibility)


def check_distribution_options(density: Any, target: Target, noise: str) -> None:
    check_choice("noise", noise, ("modelled", "pooled"))
    if not hasattr(getattr(density, "dist", density), "pdf"):
        check_choice("density", density, DENSITIES)
    if not isinstance(target, Threshold | Quantile | None):
        raise TypeError(f"target must be iq.Threshold(y) or iq.Quantile(tau), not {target!r}.")


def assemble(
    learner: Learner[Any], parts: Regressions, density: Any, target: Target, noise: str
) -> FittedRegime:
    main, stage2, trial = parts.main, parts.stage2, parts.main.design.trial
    if target is not None:
        check_has_distribution(trial.outcome)
    is_linked = trial.outcome.family != GAUSSIAN
    if is_linked and density not in ("empirical", "normal"):
        raise ValueError(
            "With a link, density is 'empirical' or 'normal'. For a linear model of this outcome, "
            'pass family="gaussian".'
        )
    fits = stage2.fits.branch(*(component.fits for component in parts.components))
    q_function = _q_function(parts, density, fits)
    kinks = parts.variances[0].nonregularity
    if len(parts.variances) > 1:
        kinks = replace(kinks, pretests=[NearTie(Best(stage2.step, trial.direction), IQ_CUTOFF)])
    first = Stage(trial, 1, main.design.reward, fits, parts.components, q_function, kinks)
    second = Stage(trial, 2, trial.outcome, fits, [stage2], RegressionQFunction(stage2.step))
    first = replace(first, bounds=q_bounds([first.reward, trial.outcome]))
    second = replace(second, bounds=q_bounds([trial.outcome]))
    model = InteractiveModel(
        stage2, main, q_function, fits, target, parts.main_variance, noise == "pooled"
    )
    if is_linked:
        first = replace(first, components=[*parts.components, model.main_variance], mean=model.mean)
    fit = FittedRegime(METHOD, learner, trial, (first, second), model, target, main.omitted)
    fit = replace(fit, notes=[_describe_density(density, q_function.density, fits)])
    if target is None:
        return fit
    model.check_distribution_is_modelled()
    assert model.aim is not None
    before, after = model.probabilities(model.aim, trial.direction)
    first = replace(first, components=[*parts.components, model.main_variance], probability=before)
    by_first = bool(model.noise.form.first_arms)
    second = replace(second, probability=after, needs_first_treatment=by_first)
    if isinstance(target, Quantile):
        # Its threshold is estimated from stage 1, and so from the ineligible too.
        second = replace(second, other_components=first.components)
    target_notes = [_describe_target(model), _describe_noise(model)]
    return replace(fit, stages=(first, second), target_notes=target_notes)


def threshold_of(model: InteractiveModel) -> float | None:
    """As the user gave it; for a quantile, the best one that the model finds."""
    if isinstance(model.target, Threshold):
        return model.target.y
    return None if model.aim is None else float(level_of(model.aim, model.fits)[0])


def _describe_density(given: Any, fitted: str | ScipyDensityStep, fits: Fits) -> str:
    text = f"Density of the standardised contrast: {density_name(given)}"
    if isinstance(fitted, str):
        return text
    params = ", ".join(f"{name} = {value:.3g}" for name, value in fitted.params(fits).items())
    return f"{text} ({params})"


def _q_function(parts: Regressions, density: Any, fits: Fits) -> InteractiveQFunction:
    main, trial = parts.main, parts.main.design.trial
    offered = regressions.second_options(parts.stage2)
    contrasts = {}
    for mean, variance in zip(parts.means, parts.variances, strict=True):
        step = cast(VarianceStep, variance.step)
        contrasts[cast(int, mean.key.arm)] = Quantity(step, mean.key, variance.key)
    if list(contrasts) != regressions.modelled_arms(offered):
        raise TypeError("combine needs the variance models of all the second treatments together.")
    if len(trial.treatment(2).labels) > 2 and density not in ("empirical", "normal"):
        raise ValueError(
            "With more than two second treatments, density is 'empirical' or 'normal'."
        )
    if not isinstance(density, str):
        density = ScipyDensityStep(contrasts[1].variance, density, main.options.n_jobs)
        density.check_has_mean(fits)
    pools = {}
    for first in np.flatnonzero(offered.any(axis=1)).tolist():
        own = {arm: contrasts[arm] for arm in regressions.modelled_arms(offered[[first]])}
        pools[first] = ResidualPool.of(own, first, fits, is_smoothed=density == "kernel")
    mixture = None
    if parts.ineligible:
        eligibility = parts.eligibility.step if parts.eligibility else None
        certain = regressions.certain_eligibility(trial)
        mixture = Mixture(parts.ineligible.step, eligibility, certain)
    return InteractiveQFunction(main.step, contrasts, pools, density, trial.direction, mixture)


def _describe_target(model: InteractiveModel) -> str:
    side, threshold = "above" if model.q_function.direction > 0 else "below", threshold_of(model)
    text = f"the chance of an outcome {side} {threshold:.4g}"
    if isinstance(model.target, Quantile):
        text = (
            f"the {model.target.tau:g}-quantile, at best about {threshold:.4g}. Q-values are {text}"
        )
    return f"Target: {text}"


def _describe_noise(model: InteractiveModel) -> str:
    form, (first, second) = model.noise.form, model.main.design.trial.options.treatments
    differs = {first: form.first_arms, second: form.by_arm}
    groups = [name for name in differs if differs[name]]
    text = f"taken within each {' and '.join(groups)}" if groups else "pooled over treatments"
    spread = ", with a spread that depends on its terms" if form.richness else ""
    return f"Stage-2 noise: {text}{spread}"
