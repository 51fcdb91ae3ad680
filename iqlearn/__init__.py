"""Treatment regimes from multi-stage trials, and valid inference on adaptively collected data."""

from iqlearn import simulate
from iqlearn.common import IQLearnWarning
from iqlearn.example_data import load_dataset
from iqlearn.models.debiased import DebiasedLasso, DebiasedOLS, calibrate_nu
from iqlearn.models.embedded import EmbeddedRegimes
from iqlearn.models.iq_learning import IQLearning, IQLearningResults, combine, fit_stage2
from iqlearn.models.linear import DebiasedResults
from iqlearn.models.q_learning import QLearning, QLearningResults
from iqlearn.models.regression import RegressionResults
from iqlearn.models.value import Value
from iqlearn.reporting.summary import Summary

__version__ = "0.1.0"

__all__ = [
    "DebiasedLasso",
    "DebiasedOLS",
    "DebiasedResults",
    "EmbeddedRegimes",
    "IQLearnWarning",
    "IQLearning",
    "IQLearningResults",
    "QLearning",
    "QLearningResults",
    "RegressionResults",
    "Summary",
    "Value",
    "calibrate_nu",
    "combine",
    "fit_stage2",
    "load_dataset",
    "simulate",
]
