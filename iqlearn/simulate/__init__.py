"""Generative models that know their own truth, and Monte Carlo studies on them."""

from iqlearn.simulate.regimes import compare_learners
from iqlearn.simulate.study import Study, monte_carlo
from iqlearn.simulate.trials import EffectSizeModel, NonRegularModel, TrialModel, nine_examples

__all__ = [
    "EffectSizeModel",
    "NonRegularModel",
    "Study",
    "TrialModel",
    "compare_learners",
    "monte_carlo",
    "nine_examples",
]
