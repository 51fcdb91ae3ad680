"""The public view of one regression in a regime."""

from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from iqlearn.common import Array, Seed, count
from iqlearn.core.estimates import CoefficientResults, Estimates
from iqlearn.core.rubin import missing_information
from iqlearn.regimes import regression_tables as tables
from iqlearn.regimes.component import Component
from iqlearn.regimes.intervals import XI, IntervalOptions
from iqlearn.reporting import diagnostics
from iqlearn.reporting.canvas import Figure
from iqlearn.reporting.summary import Summary


@dataclass(frozen=True, repr=False, eq=False)
class RegressionResults(CoefficientResults):
    """One fitted regression, in statsmodels' vocabulary.

    Coefficients are named as patsy names them, with the treatment first in a contrast term.
    Standard errors before the last stage carry the uncertainty of the stages after it. For a
    variance model and Q-learning's earlier stages the sandwich is not reliable, so standard errors
    and tests come from the resamples of :meth:`conf_int`.

    Notes
    -----
    Intervals assume independent patients, or clusters, and refer to the working model.

    Examples
    --------
    >>> import iqlearn as iq
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 + A2 * month4_BMI"]
    >>> fit = iq.QLearning(formulas, iq.load_dataset("weight_loss"), treatments=("A1", "A2")).fit()
    >>> bool(fit.stage(2).wald_test("A2 = 0, A2:month4_BMI = 0").pvalue < 0.05)
    True
    """

    _component: Component

    @property
    def formula(self) -> str:
        """The formula as it was given."""
        return self._component.design.formula.text

    @property
    def cov_type(self) -> str:
        """The covariance in use: the model's, or ``"m_out_of_n"`` if it comes from resamples."""
        method = self._component.default_method
        return self._component.cov_type if method == "wald" else method

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return int(self._component.design.sample.used.sum())

    @property
    def df_resid(self) -> int:
        """The rows used, less the coefficients."""
        return self._component.design.sample.solver.df_resid

    @property
    def fmi(self) -> "pd.Series[float]":
        """Each coefficient's fraction of missing information, if it is pooled; otherwise zero."""
        estimand = self._component.estimand
        if len(estimand.parts) == 1:
            return self._estimates.named(0.0)
        return self._estimates.named(missing_information(self._estimates.error, estimand.spread))

    @property
    def estimator(self) -> Any:
        """The fitted scikit-learn regressor, or ``None`` for a formula alone."""
        return self._component.estimator

    @property
    def resid(self) -> "pd.Series[float]":
        """Residuals of the rows used. A scikit-learn regressor's are out of fold."""
        return self._by_row(self._component.step.residuals(self._component.fits))

    @property
    def fittedvalues(self) -> "pd.Series[float]":
        """Fitted values of the rows used."""
        return self._by_row(self._component.step.as_treated(self._component.fits)[0])

    def conf_int(
        self,
        alpha: float = 0.05,
        *,
        method: str | None = None,
        reps: int = 1000,
        rng: Seed = 0,
        xi: float | Literal["auto"] = XI,
    ) -> pd.DataFrame:
        """Intervals for the coefficients.

        Parameters
        ----------
        method : str, optional
            By default ``"m_out_of_n"`` for a variance model and Q-learning's earlier stages, and
            ``"wald"`` for the rest.
        alpha, reps, rng, xi
            As in :meth:`RegimeResults.q_conf_int`.

        Returns
        -------
        DataFrame
            ``lower`` and ``upper``. ``attrs`` holds the details of the method.
        """
        options = IntervalOptions(alpha, method or self._component.default_method, reps, rng, xi)
        estimates, details = self._component.estimates_by(options)
        limits = estimates.conf_int(alpha)
        limits.attrs.update(details)
        return limits

    def summary(
        self, alpha: float = 0.05, *, method: str = "m_out_of_n", reps: int = 1000, rng: Seed = 0
    ) -> Summary:
        """The coefficient table.

        Parameters
        ----------
        alpha, method, reps, rng
            As in :meth:`RegimeResults.summary`.

        Returns
        -------
        Summary
        """
        design = self._component.design
        options = tables.summary_options(alpha, method, reps, rng)
        section = tables.regression_section(self._component, options)
        note = tables.coding_note(design.trial.treatments[: design.stage], design.trial.names)
        return Summary("Regression results", [section], [note])

    def plot_diagnostics(self) -> Figure:
        """Residuals against fitted values, normal Q-Q, scale and location, and leverage.

        Returns
        -------
        Figure
        """
        return diagnostics.plot_residuals([tables.residual_panels(self._component)])

    def __repr__(self) -> str:
        return f"<{self._component.design.title}: {self.formula}, on {count(self.nobs)}>"

    @property
    def _estimates(self) -> Estimates:
        return self._component.estimates

    def _by_row(self, values: Array) -> "pd.Series[float]":
        design = self._component.design
        used = design.sample.used
        return pd.Series(values[used], index=design.trial.table.frame.index[used])


def component_of(results: RegressionResults) -> Component:
    """The record behind a view that the user hands back."""
    return results._component  # noqa: SLF001
