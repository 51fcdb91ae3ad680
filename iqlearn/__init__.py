"""Treatment regimes from multi-stage trials, by Interactive Q-learning and Q-learning."""

from iqlearn import simulate
from iqlearn.common import IQLearnWarning
from iqlearn.example_data import load_dataset
from iqlearn.models.iq_learning import IQLearning, IQLearningResults, combine, fit_stage2
from iqlearn.models.q_learning import QLearning, QLearningResults
from iqlearn.models.regression import RegressionResults
from iqlearn.reporting.summary import Summary

__version__ = "0.1.0"

__all__ = [
    "IQLearnWarning",
    "IQLearning",
    "IQLearningResults",
    "QLearning",
    "QLearningResults",
    "RegressionResults",
    "Summary",
    "combine",
    "fit_stage2",
    "load_dataset",
    "simulate",
]
