"""IQ-learning's outcome model: means and distributions, under the best or any second treatment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from iqlearn.common import Array
from iqlearn.core.families import GAUSSIAN
from iqlearn.core.features import Sample
from iqlearn.core.glm import GLMStep
from iqlearn.core.steps import Fits, is_batched
from iqlearn.evaluation.q_functions import Q, QFunction, RegressionQFunction
from iqlearn.evaluation.targets import Quantile, Target
from iqlearn.regimes.backward import expected_residual
from iqlearn.regimes.component import Component
from iqlearn.regimes.fitted import Check, FittedRegime, LearnedModel
from iqlearn.regimes.iq import outcome_distribution as outcomes
from iqlearn.regimes.iq.density_checks import gain_check, noise_check, variance_checks
from iqlearn.regimes.iq.interactive import InteractiveQFunction
from iqlearn.regimes.iq.iq_prose import describe_iq_models
from iqlearn.regimes.iq.linked import LinkedQFunction
from iqlearn.regimes.iq.noise import NoiseForm, NoiseModel
from iqlearn.regimes.iq.outcome_distribution import Distribution, ProbabilityQFunction, QuantileStep
from iqlearn.regimes.iq.regressions import (
    addition,
    carried_noise,
    fit_variance,
    sets_vary_within_arms,
)
from iqlearn.regimes.iq.roles import INELIGIBLE
from iqlearn.regimes.iq.variance import VarianceStep
from iqlearn.trial.outcome import Outcome


@dataclass(frozen=True, eq=False)
class InteractiveModel(LearnedModel):
    """``given_variance`` is the user's model for the variance of the main effect, if any."""

    stage2: Component
    main: Component
    q_function: InteractiveQFunction
    fits: Fits
    target: Target
    given_variance: Component | None
    pools_noise: bool
    has_own_checks = True

    @cached_property
    def main_variance(self) -> Component:
        return self.given_variance or fit_variance(self.main)

    @cached_property
    def noise(self) -> NoiseModel:
        """That of the stage-2 rule, which reads the first treatment only if its formula does."""
        step, design = self.stage2.step, self.stage2.design
        if self.pools_noise:
            return NoiseModel(step, NoiseForm(by_arm=False))
        by_first = self.main.design.treatment.name in design.formula.columns
        return NoiseModel.of(step, self.stage2.fits, by_first=by_first)

    @cached_property
    def _noise_given_history(self) -> NoiseModel:
        """That which stage 1 sees. The part of the residuals that its terms explain is in m."""
        if not self.main.carries_residuals:
            return self.noise
        stage2 = cast(GLMStep, self.stage2.step)
        unexplained = stage2.residual() - expected_residual(stage2, [self.main.design.sample])
        sample = replace(stage2.sample, features=replace(stage2.sample.features, offset=None))
        step = GLMStep(sample, unexplained)
        if self.pools_noise:
            return NoiseModel(step, NoiseForm(by_arm=False))
        return NoiseModel.of(step, self.stage2.fits.branch(), by_first=True)

    @cached_property
    def aim(self) -> float | QuantileStep | None:
        """The threshold that second treatments are chosen for, if not for the mean."""
        trial = self.main.design.trial
        if self.target is None:
            return None
        if isinstance(self.target, Quantile):
            distribution, observed = self._distributions[0], trial.outcome.observed
            return QuantileStep.of(distribution, self.target.tau, trial.direction, observed)
        return trial.outcome.cut(self.target.y, is_below=trial.direction > 0)

    @cached_property
    def mean(self) -> QFunction:
        """That of stage 1. With a link, ``q_function`` is only its part on that scale."""
        if (family := self.stage2.step.link) == GAUSSIAN:
            return self.q_function
        added = addition(self.stage2, self.main.design, is_regret=self.main.carries_residuals)
        step = None
        if added.parts or self.main.design.reward:
            sample = self.main.step.sample
            step = GLMStep(replace(sample, features=replace(sample.features, offset=None)), added)
        spread, fits = cast(VarianceStep, self.main_variance.step), self.fits
        return LinkedQFunction.of(self.q_function, family, spread, step, fits)

    def means(self) -> Sequence[QFunction]:
        return [self.mean, RegressionQFunction(self.stage2.step)]

    def probabilities(self, y: float | QuantileStep, direction: int) -> Sequence[QFunction]:
        return [ProbabilityQFunction(each, y, direction, self.aim) for each in self._distributions]

    def following(self, arms: Sequence[Array]) -> "_Following":
        return _Following(self, arms[1])

    def describe(self, fit: FittedRegime) -> Iterator[str]:
        return describe_iq_models(fit, cast(Any, fit.learner).density, self.pools_noise)

    def own_checks(self, component: Component, seed: int) -> Iterator[Check]:
        is_variance = component.scale == "log variance" and component.has_coefficients
        if is_variance and is_batched([component.step]):
            yield from variance_checks(component, self.q_function.density, seed)
        if component is self.stage2 and self.target is not None and self.pools_noise:
            yield noise_check(self.stage2.step, self.fits)
        if component is self.main and sets_vary_within_arms(self.stage2):
            yield gain_check(self.q_function, self.stage2.step, self.fits)

    def log_score(self, fits: Fits, rows: Array) -> Array | None:
        is_pair = len(self.q_function.contrasts) == 1
        return self.q_function.log_score(fits, rows) if is_pair else None

    def check_distribution_is_modelled(self) -> None:
        if self.main.design.reward:
            raise ValueError(
                "The outcome's distribution is modelled without rewards. Add any reward to the "
                "outcome and to the stage-2 terms."
            )

    def distributions(
        self, q_function: InteractiveQFunction, spread: VarianceStep, arms: Array | None
    ) -> list[Distribution]:
        """Each stage's, under the second ``arms`` or else the best."""
        check_has_distribution(self.main.design.trial.outcome)
        if self.target is not None and q_function.density not in ("empirical", "normal"):
            raise ValueError("With a target, density is 'empirical' or 'normal'.")
        fits = self.fits.branch(self.main_variance.fits)
        first: Distribution = outcomes.PairedDistribution.of(
            self._noise_given_history, spread, q_function, fits, arms
        )
        if mixture := q_function.mixture:
            noise = NoiseModel(mixture.ineligible, NoiseForm(by_arm=True))
            if not self.pools_noise:
                noise = NoiseModel.of(mixture.ineligible, fits, by_first=False)
            ineligible = outcomes.RegressionDistribution(INELIGIBLE, noise)
            first = outcomes.MixedDistribution(first, ineligible, mixture)
        return [first, outcomes.RegressionDistribution(Q, self.noise)]

    @cached_property
    def _distributions(self) -> list[Distribution]:
        spread = cast(VarianceStep, self.main_variance.step)
        return self.distributions(self.q_function, spread, None)


def check_has_distribution(outcome: Outcome) -> None:
    if outcome.follow_up:
        raise ValueError(
            "A time to an event takes no target. For the chance of passing the horizon pass "
            'family="binomial", and for its distribution see embedded_regimes().survival().'
        )
    if len(np.unique(outcome.observed)) <= 2:
        raise ValueError("An outcome of two values has no distribution beyond its mean.")
    if outcome.family != GAUSSIAN:
        raise ValueError('Targets and the outcome\'s distribution need family="gaussian".')


@dataclass(frozen=True, eq=False)
class _Following:
    """With the second treatments fixed there is no maximum, so one regression serves.

    It takes the terms of both the main effect and the contrast.
    """

    model: InteractiveModel
    arms: Array

    def means(self) -> Sequence[QFunction]:
        return [self._q_function, RegressionQFunction(self.model.stage2.step)]

    def probabilities(self, y: float, direction: int) -> Sequence[QFunction]:
        aim = self.model.aim
        return [ProbabilityQFunction(each, y, direction, aim) for each in self._distributions]

    @property
    def _contrast_variance(self) -> VarianceStep:
        return next(iter(self.model.q_function.contrasts.values())).variance

    @cached_property
    def _q_function(self) -> InteractiveQFunction:
        stage2, main = cast(GLMStep, self.model.stage2.step), self.model.main.design
        response = stage2.prediction(self.arms)
        response += addition(self.model.stage2, main, is_regret=self.model.main.carries_residuals)
        sample = _joined(main.sample, self._contrast_variance.mean.sample)
        step = GLMStep(sample, response, stage2.family)
        return replace(self.model.q_function, main=step, contrasts={}, pools={})

    @cached_property
    def _distributions(self) -> list[Distribution]:
        mean, of_main = self._q_function.main, self.model.main_variance.step
        terms = _joined(of_main.sample, self._contrast_variance.sample).features
        sample = mean.sample.on(terms, mean.sample.used & terms.covered)
        spread = VarianceStep(sample, mean, left_out=carried_noise(self.model.main))
        return self.model.distributions(self._q_function, spread, self.arms)


def _joined(one: Sample, other: Sample) -> Sample:
    """The rows of the first, with the terms of both."""
    left, right = one.features, other.features
    main, contrast = np.hstack([left.main, right.main]), np.hstack([left.contrast, right.contrast])
    terms = replace(left, main=main, contrast=contrast, covered=left.covered & right.covered)
    return one.on(terms, one.used & right.covered)
