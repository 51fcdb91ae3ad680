"""The results of one regression in a regime."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar

import numpy as np
import pandas as pd

from iqlearn.common import Array, Seed, check_choice, count
from iqlearn.core import sandwich
from iqlearn.core.bootstrap import Units, describe_singular, resampling_units
from iqlearn.core.distributions import t_pvalue
from iqlearn.core.steps import Fits, LinearQFunction, Step, is_batched
from iqlearn.formula.rows import describe_rows
from iqlearn.regimes.estimands import Target
from iqlearn.regimes.intervals import (
    XI,
    Intervals,
    Options,
    Resampled,
    confidence_intervals,
    plan_resampling,
)
from iqlearn.reporting import diagnostics
from iqlearn.reporting.summary import Formats, Section, Summary
from iqlearn.trial.stage_design import Regression

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Results = TypeVar("Results", bound="RegressionResults")
_FORMATS: Formats = {"t": "ratio", "P>|t|": "pvalue", "p-value": "pvalue"}


@dataclass(frozen=True, repr=False, eq=False)
class RegressionResults:
    """One fitted regression, in statsmodels' vocabulary.

    Coefficients are named as patsy names them, with the treatment first in a contrast term.
    Standard errors before the last stage carry the uncertainty of the stages after it.

    Notes
    -----
    Intervals assume independent patients, or clusters, and refer to the working model.

    Examples
    --------
    >>> import iqlearn as iq
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 + A2 * month4_BMI"]
    >>> fit = iq.QLearning(formulas, iq.load_dataset("weight_loss"), treatments=("A1", "A2")).fit()
    >>> fit.stage(2).conf_int().columns.tolist()
    ['lower', 'upper']
    """

    _design: Regression
    _step: Step
    _fits: Fits
    _sources: "tuple[RegressionResults, ...]" = ()
    _default_method: ClassVar[str] = "wald"

    def __post_init__(self) -> None:
        self._fits[self._step]

    @property
    def formula(self) -> str:
        """The formula as it was given."""
        return self._design.formula.text

    @property
    def cov_type(self) -> str:
        """The covariance in use."""
        return self._design.trial.settings.cov_type

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return int(self._design.sample.used.sum())

    @property
    def df_resid(self) -> int:
        """The rows used, less the coefficients."""
        return sandwich.residual_df(self._step)

    @property
    def estimator(self) -> Any:
        """The fitted scikit-learn regressor, or ``None`` for a formula alone."""
        return next(iter(self._fits[self._step].models), None)

    @property
    def params(self) -> "pd.Series[float]":
        """The coefficients."""
        self._check_linear()
        return self._by_term(self._fits[self._step].coef[0])

    @property
    def bse(self) -> "pd.Series[float]":
        """Standard errors."""
        return self._by_term(np.sqrt(np.diag(self._covariance)))

    @property
    def tvalues(self) -> "pd.Series[float]":
        """The coefficients over their standard errors."""
        return self.params / self.bse.where(self.bse > 0)

    @property
    def pvalues(self) -> "pd.Series[float]":
        """Two-sided p-values for a zero coefficient."""
        return self._wald_pvalues(self.tvalues)

    @property
    def resid(self) -> "pd.Series[float]":
        """Residuals of the rows used. A scikit-learn regressor's are out of fold."""
        return self._by_row(sandwich.residuals(self._step, self._fits))

    @property
    def fittedvalues(self) -> "pd.Series[float]":
        """Fitted values of the rows used."""
        return self._by_row(self._step.as_treated(self._fits)[0])

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients."""
        kept, names = self._design.sample.solver.kept, self.params.index
        return pd.DataFrame(self._covariance[np.ix_(kept, kept)], index=names, columns=names)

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
        return Summary("Regression results", [section], [self._coding_note()])

    def plot_diagnostics(self) -> "Figure":
        """Residuals against fitted values, normal Q-Q, scale and location, and leverage."""
        return diagnostics.plot_residuals([self._residuals()])

    def __repr__(self) -> str:
        return f"<{self._design.title}: {self.formula}, on {count(self.nobs)}>"

    def _then(self, kind: type[Results], design: Regression, step: Step) -> Results:
        """Fit a regression whose response comes from this one."""
        return kind(design, step, self._fits.branch(), (self,))

    def _check_linear(self) -> None:
        if self.estimator is not None:
            raise AttributeError(f"{self._design.title} has no coefficients. See its `estimator`.")

    @property
    def _target(self) -> Target:
        self._check_linear()
        return Target(
            LinearQFunction(self._step), self._fits, self.cov_type, self._design.trial.direction
        )

    @property
    def _chain(self) -> "list[RegressionResults]":
        """This regression and those that it depends on, the last stage first."""
        return [*(each for source in self._sources for each in source._chain), self]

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
        self._check_linear()
        to_coef = self._design.sample.solver.to_coef
        in_basis = sandwich.covariance(self._step, self._fits, self.cov_type)
        covariance = to_coef @ in_basis @ to_coef.T
        # In an exact fit, a term that the response does not hold has a coefficient of exactly 0.
        varies = np.diag(covariance) > 1e-14 * np.trace(in_basis) * np.sum(to_coef**2, axis=1)
        return np.asarray(covariance * np.outer(varies, varies))

    def _by_term(self, values: Array) -> "pd.Series[float]":
        return pd.Series(values, index=list(self._design.names))[self._design.sample.solver.kept]

    def _by_row(self, values: Array) -> "pd.Series[float]":
        used = self._design.sample.used
        return pd.Series(values[used], index=self._design.trial.table.frame.index[used])

    def _wald_pvalues(self, ratios: "pd.Series[float]") -> "pd.Series[float]":
        return pd.Series(t_pvalue(self._target.degrees_of_freedom, ratios))

    def _table(self, options: Options) -> tuple[pd.DataFrame, str]:
        """The coefficient table, and a note on its method."""
        errors = self._by_term(np.sqrt(np.diag(self._sandwich)))
        ratios = self.params / errors.where(errors > 0)
        columns = {"coef": self.params, "std err": errors, "t": ratios}
        table = pd.DataFrame({**columns, "P>|t|": self._wald_pvalues(ratios)})
        kind = "are classical" if self.cov_type == "nonrobust" else f"are robust ({self.cov_type})"
        if self._step.inputs:
            kind = "carry the uncertainty of the later stages"
        kind += ", by cluster" * (self._design.sample.clusters is not None)
        note = f"Standard errors and {100 * (1 - options.alpha):g}% intervals {kind}."
        return table.join(self.conf_int(options.alpha, method="wald")), note

    def _accuracy(self) -> tuple[pd.DataFrame, str]:
        response, resid = self._by_row(self._fits[self._step].response[0]), self.resid
        error = float(np.mean(resid**2))
        measures = {
            "root mean squared error": np.sqrt(error),
            "R squared": 1 - error / np.var(response),
        }
        return pd.DataFrame({"out of fold": measures}), f"Fitted by {self.estimator!r}."

    def _section(self, options: Options) -> Section:
        table, note = self._table(options) if self.estimator is None else self._accuracy()
        above = [self.formula, describe_rows(self.nobs, self._design.left_out)]
        if aliased := [self._design.names[each] for each in self._design.sample.solver.aliased]:
            above.append(f"Redundant in these rows by design, and left out: {', '.join(aliased)}")
        return Section(self._design.title, table, above, [note], _FORMATS)

    def _coding_note(self, stage: int | None = None) -> str:
        treatments = self._design.trial.treatments[: stage or self._design.stage]
        return " ".join(
            f"{each.name} is coded -1 for {each.labels[0]} and +1 for {each.labels[1]}."
            if len(each.labels) == 2
            else f"{each.name} is a factor with reference level {each.labels[0]}."
            for each in treatments
            if each.labels
        )

    def _residuals(self) -> diagnostics.Residuals:
        sample = self._design.sample
        fitted, resid = self._step.fitted(self._fits)[0, sample.used], self.resid.to_numpy()
        leverage = sample.solver.leverage[sample.used]
        title = self._design.title
        return diagnostics.Residuals(title, fitted, resid, leverage, sample.solver.rank)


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
        if not is_batched([self._step]):
            note = "Estimates only: conf_int() refits the flexible model, which is slow."
            return self.params.to_frame("coef"), note
        if options.method == "wald":
            table, note = super()._table(options)
            return table, f"{note} They can be too narrow if some patients have no later effect."
        is_default = options == Options(options.alpha, self._default_method)
        resampled = self._by_default if is_default else self._resample(options)
        errors, details = np.sqrt(np.diag(resampled.covariance())), resampled.details
        columns = {"coef": self.params, "std err": self._by_term(errors)}
        table = pd.DataFrame({**columns, "p-value": self._by_term(resampled.pvalues()[0])})
        test = "their own contrast" if self._target.maxima else "their contrast's mean and spread"
        note = (
            f"Standard errors and {100 * (1 - options.alpha):g}% intervals are from "
            f"{details['reps']:,} resamples of m = {details['m']:,} out of {details['n']:,}, "
            f"refitting every stage, so no p-value falls below {resampled.least_pvalue:.1g}. "
            f"Patients with no clear later effect, by {test}: "
            f"{details['no_effect_share']:.0%}. {describe_singular(details)}"
        )
        return table.join(self._limits(resampled.intervals(options.alpha))), note.strip()


def with_details(frame: pd.DataFrame, intervals: Intervals) -> pd.DataFrame:
    frame.attrs.update(intervals.details)
    return frame


def summary_options(alpha: float, method: str, reps: int, rng: Seed) -> Options:
    check_choice("method", method, ("m_out_of_n", "wald"))
    return Options(alpha, method, reps, rng)
