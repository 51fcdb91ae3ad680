"""Treatment regimes from multi-stage trials, and valid inference on adaptively collected data."""

from iqlearn import simulate
from iqlearn.common import IQLearnWarning
from iqlearn.example_data import load_dataset
from iqlearn.models.comparison import Comparison, compare
from iqlearn.models.debiased import DebiasedLasso, DebiasedOLS, calibrate_nu
from iqlearn.models.embedded import EmbeddedRegimes
from iqlearn.models.iq_learning import IQLearning, combine, fit_stage2
from iqlearn.models.iq_results import IQLearningResults
from iqlearn.models.linear import DebiasedResults
from iqlearn.models.q_learning import QLearning, QLearningResults
from iqlearn.models.regression import RegressionResults
from iqlearn.models.targets import Quantile, Threshold
from iqlearn.models.value import Value
from iqlearn.reporting.summary import Summary

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "DebiasedLasso",
    "DebiasedOLS",
    "DebiasedResults",
    "EmbeddedRegimes",
    "IQLearnWarning",
    "IQLearning",
    "IQLearningResults",
    "QLearning",
    "QLearningResults",
    "Quantile",
    "RegressionResults",
    "Summary",
    "Threshold",
    "Value",
    "calibrate_nu",
    "combine",
    "compare",
    "fit_stage2",
    "load_dataset",
    "simulate",
]
