"""IQ-learning, one checkable regression at a time."""

from dataclasses import replace

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.design.regression import design_earlier_stage
from iqlearn.estimators.iq_learning import (
    ContrastMeanStep,
    MainEffectStep,
    VarianceFit,
    VarianceStep,
)
from iqlearn.inference.intervals import Options
from iqlearn.models.regression import (
    LastStageResults,
    RegressionResults,
    ResampledResults,
)
from iqlearn.reporting.diagnostics import Residuals


class MainEffectResults(RegressionResults):
    """The regression of the fitted stage-2 main effect on the stage-1 terms."""


class VarianceResults(ResampledResults):
    """The model for the log variance of the contrast, given the stage-1 terms.

    ``params`` are on the scale of log σ². They are missing when the contrast is an exact function
    of the stage-1 terms, as there is then no variance to model.
    """

    _fit: VarianceFit
    _step: VarianceStep

    @property
    def standardized_resid(self) -> "pd.Series[float]":
        """The residuals of the contrast mean, divided by their fitted standard deviations."""
        return self._by_row(self._fit.standardized[0])

    def _by_term(self, values: Array) -> "pd.Series[float]":
        return super()._by_term(values + np.nan if self._fit.exact[0] else values)

    def _residuals(self) -> Residuals:
        return replace(super()._residuals(), is_log_square=True)

    def _table(self, options: Options) -> tuple[pd.DataFrame, str]:
        if self._fit.exact[0]:
            note = "The stage-1 terms determine the contrast exactly, so its variance is zero."
            return self.params.to_frame("coef"), note
        table, note = super()._table(options)
        constant = f": the constant SD is {np.exp(self.params.iloc[0] / 2):.4g}"
        return table, f"Log scale{constant * (len(table) == 1)}. {note}"


class ContrastMeanResults(RegressionResults):
    """The regression of the fitted stage-2 contrast on the stage-1 terms."""

    def fit_variance(self, formula: str = "~ 1") -> VarianceResults:
        """Model the variance of the residuals, by regressing their log square on ``formula``."""
        title = "Contrast-variance model"
        design = design_earlier_stage(title, formula, 1, self._design, needs_treatment=False)
        if () not in design.formula.terms:
            raise ValueError(f"{title}: {formula!r} needs an intercept, which sets the scale.")
        return self._then(VarianceResults, design, VarianceStep(design.sample, self._step))


class Stage2Results(LastStageResults):
    """The stage-2 regression, from which the stage-1 regressions are fitted."""

    def fit_main(self, formula: str) -> MainEffectResults:
        """Regress the fitted main effect on ``formula``, which must hold the first treatment."""
        design = design_earlier_stage("Main-effect model", formula, 1, self._design)
        return self._then(MainEffectResults, design, MainEffectStep(design.sample, self._step))

    def fit_contrast_mean(self, formula: str) -> ContrastMeanResults:
        """Regress the fitted contrast on ``formula``."""
        title = "Contrast-mean model"
        design = design_earlier_stage(title, formula, 1, self._design, needs_treatment=False)
        return self._then(ContrastMeanResults, design, ContrastMeanStep(design.sample, self._step))
