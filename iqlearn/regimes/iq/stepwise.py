"""The results of IQ-learning's stage-1 regressions."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.core.bootstrap import resampling_units
from iqlearn.core.sklearn_steps import FlexibleVarianceStep, Regressor, seeded_clone, takes_weights
from iqlearn.formula.terms import terms_alone
from iqlearn.regimes.intervals import Options
from iqlearn.regimes.iq.q_function import VarianceFit, VarianceStep, exact_arms
from iqlearn.regimes.omission import Omission
from iqlearn.regimes.regression_results import RegressionResults, ResampledResults, Results
from iqlearn.reporting import diagnostics
from iqlearn.reporting.summary import Summary
from iqlearn.trial.stage_design import Regression, design_regression

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A formula; or a formula and a scikit-learn regressor; or a regressor alone, for default terms.
Model = Any
_FOLDS = 5


def split_model(model: Model, default_formula: str | None) -> tuple[str, Any]:
    """The formula, and the regressor or ``None``."""
    if isinstance(model, str):
        return model, None
    formula, regressor = model if isinstance(model, tuple | list) else (None, model)
    if formula is None and default_formula is not None:
        formula = terms_alone(default_formula)
    if not isinstance(formula, str) or not (regressor is None or hasattr(regressor, "predict")):
        raise TypeError(
            f"A model is a formula, or a pair of a formula and a regressor, not {model!r}."
        )
    return formula, regressor


def prepare_regressor(model: Any, design: Regression) -> Regressor:
    if design.trial.weights is not None and not takes_weights(model):
        raise ValueError(
            f"{design.title}: {model!r} takes no sample_weight, so it cannot use weights=."
        )
    units = resampling_units([design])
    folds = np.random.default_rng(0).permutation(len(units))[units.unit[units.rows]] % _FOLDS
    skips_intercept = (
        () in design.formula.terms
        and len(design.names) > 1
        and getattr(model, "fit_intercept", True)
    )
    return Regressor(
        seeded_clone(model),
        design.sample,
        units.rows,
        folds,
        int(skips_intercept),
        design.trial.settings.n_jobs,
    )


class IneligibleResults(RegressionResults):
    """The regression of the outcome on the stage-1 terms, among those not randomised again."""


class EligibilityResults(RegressionResults):
    """The logistic regression for being randomised again. ``params`` are log odds."""

    def _table(self, options: Options) -> tuple[pd.DataFrame, str]:
        table, note = super()._table(options)
        if (self.fittedvalues - 0.5).abs().max() > 0.5 - 1e-6:
            note += " Some chances are 0 or 1: predictions hold, but those log odds are infinite."
        return table, f"Log odds. {note}"


class VarianceResults(ResampledResults):
    """The model for the log variance of the contrast, given the stage-1 terms.

    ``params`` are on the scale of log σ². They are missing when the contrast is an exact function
    of the stage-1 terms, as there is then no variance to model.
    """

    _step: VarianceStep

    @property
    def standardized_resid(self) -> "pd.Series[float]":
        """The residuals of the contrast mean, divided by their fitted standard deviations."""
        return self._by_row(self._fit.standardized[0])

    @property
    def _fit(self) -> VarianceFit:
        return self._step.result(self._fits)

    def _by_term(self, values: Array) -> "pd.Series[float]":
        return super()._by_term(values + np.nan if self._fit.exact[0] else values)

    def _residuals(self) -> diagnostics.Residuals:
        return replace(super()._residuals(), is_log_square=True)

    def _table(self, options: Options) -> tuple[pd.DataFrame, str]:
        if self._fit.exact[0]:
            note = "The stage-1 terms determine the response exactly, so its variance is zero."
            return self._by_term(np.zeros(len(self._design.names))).to_frame("coef"), note
        table, note = super()._table(options)
        constant = f": the constant SD is {np.exp(self.params.iloc[0] / 2):.4g}"
        return table, f"Log scale{constant * (len(table) == 1)}. {note}"


@dataclass(frozen=True, repr=False, eq=False)
class MeanResults(RegressionResults):
    """A stage-1 regression whose residuals may have a model for their variance."""

    _group: Mapping[str, Array] | None = None

    def fit_variance(self, model: Model = "~ 1") -> VarianceResults:
        """Model the variance of the residuals, by regressing their log square.

        ``model`` is a formula, a pair of a formula and a scikit-learn regressor, or a regressor
        alone for this regression's terms.
        """
        formula, regressor = split_model(model, self.formula)
        title = self._design.title.replace("-mean", "-variance").replace("-effect", "-variance")
        needs = {"no residual": self._design.sample.used}
        group, exact = self._group, exact_arms(self._step, self._fits)
        if exact:
            group = {
                **(group or {}),
                "no spread in their arm": ~np.isin(self._design.sample.arms, exact),
            }
        design = design_stage1(title, self._design, formula, group, needs, is_main=False)
        if () not in design.formula.terms:
            raise ValueError(f"{title}: {formula!r} needs an intercept, which sets the scale.")
        common = design.sample, self._step, isinstance(self, ContrastMeanResults)
        step = VarianceStep(*common, exact_arms=exact)
        if regressor is not None:
            step = FlexibleVarianceStep(
                *common, prepare_regressor(regressor, design), exact_arms=exact
            )
        return self._then(VarianceResults, design, step)


@dataclass(frozen=True, repr=False, eq=False)
class MainEffectResults(MeanResults):
    """The regression of the fitted stage-2 main effect on the stage-1 terms."""

    _omission: Omission | None = None


class ContrastMeanResults(MeanResults):
    """The regression of the fitted stage-2 contrast on the stage-1 terms."""


class PerTreatment(Mapping[Hashable, Results], Generic[Results]):
    """With more than two second treatments, one regression for each, keyed by its label.

    A treatment's contrast is its Q-value less the mean over the patient's feasible treatments.
    """

    def __init__(self, results: Mapping[Hashable, Results]) -> None:
        self._results = dict(results)

    def __getitem__(self, label: Hashable) -> Results:
        return self._results[label]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.values()))

    @property
    def params(self) -> pd.DataFrame:
        """One column of coefficients for each treatment."""
        return pd.DataFrame({label: each.params for label, each in self.items()})

    def fit_variance(
        self: "PerTreatment[ContrastMeanResults]", model: Model = "~ 1"
    ) -> "PerTreatment[VarianceResults]":
        """Model the variance of each contrast."""
        return PerTreatment({label: each.fit_variance(model) for label, each in self.items()})

    def summary(self, alpha: float = 0.05) -> Summary:
        """The coefficient table of each."""
        options = Options(alpha, "m_out_of_n")
        return Summary("Contrast models", [each._section(options) for each in self.values()])

    def plot_diagnostics(self) -> "Figure":
        """The four residual panels of each, one row each."""
        return diagnostics.plot_residuals([each._residuals() for each in self.values()])


def design_stage1(
    title: str,
    source: Regression,
    formula: str,
    group: Mapping[str, Array] | None,
    needs: Mapping[str, Array],
    *,
    is_main: bool = True,
) -> Regression:
    """For a group, the terms are learned from every patient, as the fit must predict for all."""
    own = None if group else needs
    design = design_regression(
        title,
        source.trial,
        1,
        formula,
        own,
        needs_treatment=is_main,
        takes_reward=is_main,
        takes_offset=is_main,
    )
    return design.within(title, group, needs) if group else design
