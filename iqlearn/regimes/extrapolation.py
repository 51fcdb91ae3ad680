"""Telling when a doubly robust rule is asked about patients outside the overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.common import Array, count, warn
from iqlearn.core.probabilities import LogitStep
from iqlearn.core.steps import Fits
from iqlearn.evaluation.balance import EXTREME_PROPENSITY, is_extreme
from iqlearn.formula.table import as_pandas
from iqlearn.regimes.rule import Reader
from iqlearn.trial.propensity_models import Assignment
from iqlearn.trial.stage_design import StageDesign, encode_features


@dataclass(frozen=True)
class Overlap:
    """A propensity model: its ``design``, and each set of options with its coefficients."""

    design: StageDesign
    models: Sequence[tuple[Array, Array]]

    @classmethod
    def of(cls, assignment: Assignment, fits: Fits) -> "Overlap | None":
        if (design := assignment.design) is None:
            return None
        models = [
            (
                design.sample.arms[step.is_category.argmax(axis=1)],
                fits[step].coef[0] @ step.solver.to_coef.T,
            )
            for step in assignment.weight.inputs
            if isinstance(step, LogitStep)
        ]
        return cls(design, models)

    def warn_about(self, new: pd.DataFrame, reader: Reader) -> None:
        """It is silent if the patients lack the propensity's columns, which no rule needs."""
        encoder = self.design.encoder
        schema = self.design.history.table.schema(encoder.columns)
        history, decision = reader.history_of(as_pandas(new), schema), reader.decisions[-1]
        if not all(map(history.table.has, schema)):
            return
        features = encode_features(encoder, history, decision)
        outside = np.zeros(len(features.covered), dtype=bool)
        for arms, coef in self.models:
            log_odds = np.insert(features.main @ coef.T, 0, 0, axis=1)
            has_these = features.options[:, arms].all(axis=1)
            propensities = np.maximum(special.softmax(log_odds, axis=1), 1e-300)
            outside |= has_these & is_extreme(propensities)
        if outside.any():
            warn(describe_extrapolation(outside.sum(), decision.name))


def describe_extrapolation(patients: int, treatment: str) -> str:
    return (
        f"For {count(patients, 'patient')}, some option for {treatment} has a propensity under "
        f"{EXTREME_PROPENSITY:g}, so the recommendation extrapolates beyond the overlap"
    )
