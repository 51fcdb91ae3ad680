"""The results of one regression in a regime."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.common import Array, Seed, check_choice, count
from iqlearn.design.regression import Regression, describe_rows, design_last_stage
from iqlearn.design.trial import Trial
from iqlearn.estimators.steps import Fit, OutcomeStep, Step
from iqlearn.inference import sandwich
from iqlearn.inference.intervals import (
    XI,
    Intervals,
    Options,
    Resampled,
    confidence_intervals,
    plan_resampling,
)
from iqlearn.inference.resampling import Units, describe_singular, resampling_units
from iqlearn.inference.targets import Target
from iqlearn.models.covariates import axis_for, groups_for
from iqlearn.reporting import diagnostics, effects
from iqlearn.reporting.summary import Section, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Results = TypeVar("Results", bound="RegressionResults")


@dataclass(frozen=True, repr=False, eq=False)
class RegressionResults:
    """One fitted regression, in statsmodels' vocabulary.

    Coefficients are named as patsy names them, with the treatment first in a contrast term.
    Standard errors before the last stage carry the uncertainty of the stages after it.
    """

    _design: Regression
    _step: Step
    _fit: Fit
    _source: "RegressionResults | None"
    cov_type: str
    _default_method: ClassVar[str] = "wald"

    @property
    def formula(self) -> str:
        return self._design.formula.text

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return int(self._design.sample.used.sum())

    @property
    def df_resid(self) -> int:
        return sandwich.residual_df(self._step)

    @property
    def params(self) -> "pd.Series[float]":
        return self._by_term(self._fit.coef[0])

    @property
    def bse(self) -> "pd.Series[float]":
        """Standard errors."""
        return self._by_term(np.sqrt(np.diag(self._covariance)))

    @property
    def tvalues(self) -> "pd.Series[float]":
        return self.params / self.bse.where(self.bse > 0)

    @property
    def pvalues(self) -> "pd.Series[float]":
        """Two-sided p-values for a zero coefficient."""
        return self._by_term(self._wald_pvalues(self.tvalues))

    @property
    def resid(self) -> "pd.Series[float]":
        """Residuals of the rows used."""
        return self._by_row(sandwich.residuals(self._step, self._fit))

    @property
    def fittedvalues(self) -> "pd.Series[float]":
        """Fitted values of the rows used."""
        return self._by_row(self._design.sample.solver.fitted(self._fit.coef)[0])

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients."""
        names = list(self._design.names)
        return pd.DataFrame(self._covariance, index=names, columns=names, copy=True)

    def conf_int(
        self,
        alpha: float = 0.05,
        *,
        method: str | None = None,
        reps: int = 1000,
        rng: Seed = 0,
        xi: float | Literal["auto"] = XI,
    ) -> pd.DataFrame:
        """Intervals for the coefficients, as columns ``lower`` and ``upper``.

        The default method is ``"m_out_of_n"`` for the variance model and Q-learning's earlier
        stages, and ``"wald"`` for the rest. The options are those of ``q_conf_int``.
        """
        options = Options(alpha, method or self._default_method, reps, rng, xi)
        return self._limits(confidence_intervals(self._target, lambda: self._units, options))

    def summary(
        self, alpha: float = 0.05, *, method: str = "m_out_of_n", reps: int = 1000, rng: Seed = 0
    ) -> Summary:
        """The coefficient table. The options are those of the regime's summary."""
        section = self._section(summary_options(alpha, method, reps, rng))
        return Summary(self._design.title, [section], [self._coding_note()])

    def plot_diagnostics(self) -> "Figure":
        """Residuals against fitted values, normal Q-Q, scale and location, and leverage."""
        return diagnostics.plot_residuals([self._residuals()])

    def __repr__(self) -> str:
        return f"<{self._design.title}: {self.formula}, on {count(self.nobs)}>"

    def _then(self, kind: type[Results], design: Regression, step: Step) -> Results:
        """Fit a regression whose response comes from this one."""
        return kind(design, step, step.fit(self._fit.weights, self._fit), self, self.cov_type)

    @property
    def _target(self) -> Target:
        return Target.coefficients(self._step, self._fit, self.cov_type)

    @property
    def _chain(self) -> "list[RegressionResults]":
        """This regression and those that it depends on, the last stage first."""
        return [*(self._source._chain if self._source else ()), self]

    @cached_property
    def _units(self) -> Units:
        return resampling_units([each._design for each in self._chain])

    def _limits(self, intervals: Intervals) -> pd.DataFrame:
        ends = {
            "lower": self._by_term(intervals.lower[0]),
            "upper": self._by_term(intervals.upper[0]),
        }
        return with_details(pd.DataFrame(ends), intervals)

    @property
    def _covariance(self) -> Array:
        return self._sandwich

    @cached_property
    def _sandwich(self) -> Array:
        to_coef = self._design.sample.solver.to_coef
        in_basis = sandwich.covariance(self._step, self._fit, self.cov_type)
        covariance = to_coef @ in_basis @ to_coef.T
        # In an exact fit, a term that the response does not hold has a coefficient of exactly 0.
        varies = np.diag(covariance) > 1e-14 * np.trace(in_basis) * np.sum(to_coef**2, axis=1)
        return np.asarray(covariance * np.outer(varies, varies))

    def _by_term(self, values: Array) -> "pd.Series[float]":
        return pd.Series(values, index=list(self._design.names), copy=True)

    def _by_row(self, values: Array) -> "pd.Series[float]":
        used = self._design.sample.used
        return pd.Series(values[used], index=self._design.trial.table.frame.index[used])

    def _wald_pvalues(self, ratios: "pd.Series[float]") -> Array:
        return np.asarray(2 * special.stdtr(self.df_resid, -np.abs(ratios.to_numpy())))

    def _table(self, options: Options) -> tuple[pd.DataFrame, str]:
        """The coefficient table, and a note on its method."""
        errors = self._by_term(np.sqrt(np.diag(self._sandwich)))
        ratios = self.params / errors.where(errors > 0)
        columns = {"coef": self.params, "std err": errors, "t": ratios}
        table = pd.DataFrame({**columns, "P>|t|": self._by_term(self._wald_pvalues(ratios))})
        kind = "are classical" if self.cov_type == "nonrobust" else f"are robust ({self.cov_type})"
        if self._step.source is not None:
            kind = "carry the uncertainty of the later stages"
        note = f"Standard errors and {100 * (1 - options.alpha):g}% intervals {kind}."
        return table.join(self.conf_int(options.alpha, method="wald")), note

    def _section(self, options: Options) -> Section:
        table, note = self._table(options)
        above = [self.formula, describe_rows(self.nobs, self._design.left_out)]
        return Section(self._design.title, table, above, [note])

    def _coding_note(self) -> str:
        treatments = self._design.trial.treatments[: self._design.stage]
        return " ".join(
            f"{each.name} is coded -1 for {each.labels[0]} and +1 for {each.labels[1]}."
            if len(each.labels) == 2
            else f"{each.name} is a factor with reference level {each.labels[0]}."
            for each in treatments
        )

    def _residuals(self) -> diagnostics.Residuals:
        sample = self._design.sample
        fitted, resid = self.fittedvalues.to_numpy(), self.resid.to_numpy()
        leverage = sample.solver.leverage[sample.used]
        title = self._design.title
        return diagnostics.Residuals(title, fitted, resid, leverage, sample.features.size)


class ResampledResults(RegressionResults):
    """A regression for which the sandwich is not reliable, so that it resamples by default.

    ``bse``, ``pvalues`` and the summary come from the resamples of ``conf_int()``'s defaults.
    """

    _default_method = "m_out_of_n"

    @property
    def pvalues(self) -> "pd.Series[float]":
        """The least alpha at which each interval leaves out zero."""
        return self._by_term(self._by_default.pvalues()[0])

    def _resample(self, options: Options) -> Resampled:
        plan = plan_resampling(self._target, self._units, options)
        return Resampled(self._target, self._units, *plan)

    @cached_property
    def _by_default(self) -> Resampled:
        return self._resample(Options(0.05, self._default_method))

    @property
    def _covariance(self) -> Array:
        return self._by_default.covariance()

    def _table(self, options: Options) -> tuple[pd.DataFrame, str]:
        if options.method == "wald":
            table, note = super()._table(options)
            return table, f"{note} They can be too narrow if some patients have no later effect."
        is_default = options == Options(options.alpha, self._default_method)
        resampled = self._by_default if is_default else self._resample(options)
        errors, details = np.sqrt(np.diag(resampled.covariance())), resampled.details
        columns = {"coef": self.params, "std err": self._by_term(errors)}
        table = pd.DataFrame({**columns, "p-value": self._by_term(resampled.pvalues()[0])})
        note = (
            f"Standard errors and {100 * (1 - options.alpha):g}% intervals are from "
            f"{details['reps']:,} resamples of m = {details['m']:,} out of {details['n']:,}, "
            "refitting every stage. Patients with no clear later effect: "
            f"{details['no_effect_share']:.0%}. {describe_singular(details)}"
        )
        return table.join(self._limits(resampled.intervals(options.alpha))), note.strip()


class LastStageResults(RegressionResults):
    """The regression of the outcome, split into a main effect and a treatment contrast.

    With two treatments, Q = ``main_effect`` ± ``contrast``: the contrast is half of the second
    level's advantage. With more, the main effect is the first level's Q-value.
    """

    @property
    def main_effect(self) -> "pd.Series[float]":
        """The fitted main effect of every row; missing where the row lacks a term."""
        values = self._design.sample.features.main_effect(self._fit.coef)
        return self._by_patient(values.T, ["main_effect"])["main_effect"]

    @property
    def contrast(self) -> Any:
        """The fitted contrast of every row: a Series, or with more than two levels a DataFrame."""
        values = self._design.sample.features.contrasts(self._fit.coef)[:, 0].T
        if values.shape[1] == 1:
            return self._by_patient(values, ["contrast"])["contrast"]
        return self._by_patient(values, list(self._design.treatment.labels[1:]))

    def plot_contrast(self, x: str, by: str | None = None, *, ax: "Axes | None" = None) -> "Figure":
        """The fitted contrast against the column ``x``, with a smooth for each level of ``by``.

        Curves suggest terms for the contrast mean, and changes of spread for its variance.
        """
        trial, treatment = self._design.trial, self._design.treatment
        features = self._design.sample.features
        rows = features.covered & trial.table.complete([x] if by is None else [x, by])
        contrasts = features.contrasts(self._fit.coef)[:, 0, rows]
        groups = (
            {"": np.ones(rows.sum(), dtype=bool)} if by is None else groups_for(trial, by, rows)
        )
        first, *others = treatment.labels
        name = f"Contrast: half of Q({others[0]}) − Q({first})"
        if len(others) > 1:
            name = f"Contrast with {first}"
            level = np.repeat(np.arange(len(others)), rows.sum())
            groups = {
                f"{treatment.name} = {label}; {group}".rstrip("; "): np.tile(members, len(others))
                & (level == position)
                for position, label in enumerate(others)
                for group, members in groups.items()
            }
        axis = axis_for(trial, x, np.tile(np.flatnonzero(rows), len(others)))
        return effects.plot_contrast(axis, contrasts.ravel(), groups, name, ax)

    def _by_patient(self, values: Array, columns: list[Any]) -> pd.DataFrame:
        covered = self._design.sample.features.covered
        index = self._design.trial.table.frame.index
        return pd.DataFrame(np.where(covered[:, None], values, np.nan), index, columns)


def fit_last_stage(kind: type[Results], trial: Trial, formula: str, cov_type: str) -> Results:
    check_choice("cov_type", cov_type, sandwich.COV_TYPES)
    design, outcome = design_last_stage(trial, formula)
    step = OutcomeStep(design.sample, None, outcome)
    return kind(design, step, step.fit(np.ones((1, len(outcome)))), None, cov_type)


def with_details(frame: pd.DataFrame, intervals: Intervals) -> pd.DataFrame:
    frame.attrs.update(intervals.details)
    return frame


def summary_options(alpha: float, method: str, reps: int, rng: Seed) -> Options:
    check_choice("method", method, ("m_out_of_n", "wald"))
    return Options(alpha, method, reps, rng)
