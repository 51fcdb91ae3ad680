"""Generative models that know their own truth, and Monte Carlo studies on them."""

from iqlearn.simulate.adaptive import (
    GaussianTopSampling,
    TopSampling,
    autoregression,
    epsilon_greedy,
    measure_debiasing,
    thompson,
    ucb,
)
from iqlearn.simulate.regimes import compare_learners
from iqlearn.simulate.study import Study, monte_carlo
from iqlearn.simulate.trials import EffectSizeModel, NonRegularModel, TrialModel, nine_examples

__all__ = [
    "EffectSizeModel",
    "GaussianTopSampling",
    "NonRegularModel",
    "Study",
    "TopSampling",
    "TrialModel",
    "autoregression",
    "compare_learners",
    "epsilon_greedy",
    "measure_debiasing",
    "monte_carlo",
    "nine_examples",
    "thompson",
    "ucb",
]
