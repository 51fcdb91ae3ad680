"""Generative models that know their own truth, and Monte Carlo studies on them."""

from iqlearn.simulate.learners import compare_learners
from iqlearn.simulate.sampling import (
    GaussianTopSampling,
    TopSampling,
    autoregression,
    epsilon_greedy,
    measure_debiasing,
    thompson,
    ucb,
)
from iqlearn.simulate.smarts import EffectSizeModel, NonRegularModel, TrialModel, nine_examples
from iqlearn.simulate.study import Study, monte_carlo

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
