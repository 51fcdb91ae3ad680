"""The results of one linear model on adaptively collected data, corrected or not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from iqlearn.adaptive.collection import Collection, linear_combinations
from iqlearn.adaptive.covariance import Variances
from iqlearn.adaptive.decorrelation import information_path
from iqlearn.common import Array, count, quote
from iqlearn.core.distributions import t_critical, t_pvalue
from iqlearn.formula.rows import describe_rows
from iqlearn.formula.table import as_pandas
from iqlearn.reporting import debiasing_plots, diagnostics
from iqlearn.reporting.summary import Formats, Section, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_FEW_DF = 10
_FORMATS: Formats = {"P>|t|": "pvalue", "p-value (Holm)": "pvalue", "width ratio": "ratio"}


@dataclass(frozen=True, repr=False, eq=False)
class LinearResults:
    """Coefficients with their uncertainty, in statsmodels' vocabulary.

    A penalised fit has no valid standard errors, so its own are missing.
    """

    _title: str
    _data: Collection
    _names: list[str]
    _coef: Array
    _variances: Variances | None
    _is_known: Array
    _leverage: Array
    df_resid: int

    @property
    def nobs(self) -> int:
        """The number of rows used."""
        return len(self._data.rows)

    @property
    def params(self) -> "pd.Series[float]":
        """The coefficients."""
        return self._by_term(self._coef)

    @property
    def bse(self) -> "pd.Series[float]":
        """Standard errors."""
        return self._by_term(self._variances.standard_errors() if self._variances else np.nan)

    @property
    def tvalues(self) -> "pd.Series[float]":
        """The coefficients over their standard errors."""
        return self.params / self.bse

    @property
    def pvalues(self) -> "pd.Series[float]":
        """Two-sided p-values for a zero coefficient."""
        return self._by_term(t_pvalue(self._df(), self.tvalues.to_numpy()))

    @property
    def fittedvalues(self) -> "pd.Series[float]":
        """Fitted values of the rows used, in the frame's order."""
        return self.predict().iloc[np.sort(self._data.rows)]

    @property
    def resid(self) -> "pd.Series[float]":
        """Residuals of the rows used, in the frame's order."""
        return -self.fittedvalues + self._data.outcome[np.argsort(self._data.rows)]

    def adjusted_pvalues(self, method: str = "holm") -> "pd.Series[float]":
        """P-values adjusted over the coefficients reported, the intercept aside.

        ``method`` is one of statsmodels' ``multipletests``, such as ``"fdr_by"``.
        """
        from statsmodels.stats.multitest import multipletests

        family = self.pvalues.drop("Intercept", errors="ignore").dropna()
        adjusted = multipletests(family, method=method)[1] if len(family) else []
        return pd.Series(adjusted, family.index, dtype=float).reindex(self._names)

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the coefficients.

        With ``cov_type="max"`` no one matrix gives every variance: this is the robust one, with
        ``bse`` squared on its diagonal. For a combination, use :meth:`t_test`.
        """
        matrix = self._variances.matrix() if self._variances else np.nan
        known = np.outer(self._is_known, self._is_known)
        return pd.DataFrame(np.where(known, matrix, np.nan), self._names, self._names)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals for the coefficients, as columns ``lower`` and ``upper``."""
        margin = self._quantile(alpha) * self.bse
        return pd.DataFrame({"lower": self.params - margin, "upper": self.params + margin})

    def t_test(self, hypothesis: Any) -> Any:
        """Test linear combinations of the coefficients.

        Parameters
        ----------
        hypothesis : str, mapping or array
            Text such as ``"age - weight = 0"``, a weight for each of some coefficients, or rows of
            weights for all of them.

        Returns
        -------
        statsmodels ContrastResults
            With ``effect``, ``sd``, ``tvalue``, ``pvalue`` and ``conf_int(alpha)``.
        """
        from statsmodels.stats.contrast import ContrastResults

        combinations, constants = linear_combinations(hypothesis, self._names)
        if unknown := np.array(self._names)[combinations.any(axis=0) & ~self._is_known].tolist():
            raise ValueError(f"{quote(unknown)} has no estimate; the summary says why.")
        effect, sd = combinations @ self._coef, self._errors(combinations)
        return ContrastResults(
            effect=effect,
            sd=sd,
            t=(effect - constants) / sd,
            df_denom=float(np.min(self._df(combinations))),
        )

    def predict(self, new: pd.DataFrame | None = None) -> "pd.Series[float]":
        """The mean outcome of each patient profile; missing where a row lacks a covariate.

        Debiasing buys valid intervals with variance, so for prediction alone use ``naive``.
        """
        _, estimate, index = self._profiles(new)
        return pd.Series(estimate, index)

    def mean_conf_int(self, new: pd.DataFrame | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """``estimate``, ``lower`` and ``upper`` for the mean outcome of each patient profile."""
        matrix, estimate, index = self._profiles(new)
        margin = self._quantile(alpha, matrix) * self._errors(matrix)
        limits = {"estimate": estimate, "lower": estimate - margin, "upper": estimate + margin}
        return pd.DataFrame(limits, index=index)

    def summary(self, alpha: float = 0.05) -> Summary:
        """The coefficient table."""
        note = "These estimates are not corrected for how the data were collected."
        return Summary(
            self._title,
            [Section("Coefficients", self._table(alpha), self._about(), formats=_FORMATS)],
            [note],
        )

    def plot_diagnostics(self) -> "Figure":
        """Residuals against fitted values, normal Q-Q, scale and location, and leverage."""
        fitted, resid = self.fittedvalues.to_numpy(), self.resid.to_numpy()
        leverage, size = self._leverage[np.argsort(self._data.rows)], self.nobs - self.df_resid
        rows = diagnostics.Residuals(self._title, fitted, resid, leverage, size)
        return diagnostics.plot_residuals([rows])

    def __repr__(self) -> str:
        return f"<{self._title}: {self._data.formula.text}, on {count(self.nobs)}>"

    def _by_term(self, values: Array | float) -> "pd.Series[float]":
        return pd.Series(np.where(self._is_known, values, np.nan), index=self._names)

    def _df(self, combinations: Array | None = None) -> Any:
        if self._variances is None:
            return self.df_resid
        return self._variances.degrees_of_freedom(self.df_resid, combinations)

    def _quantile(self, alpha: float, combinations: Array | None = None) -> Any:
        return t_critical(self._df(combinations), alpha)

    def _errors(self, combinations: Array) -> Array:
        if self._variances is None:
            return np.full(len(combinations), np.nan)
        return self._variances.standard_errors(combinations)

    def _profiles(self, new: pd.DataFrame | None) -> "tuple[Array, Array, pd.Index[Any]]":
        if self._names != self._data.names:
            raise ValueError("A prediction needs every coefficient. Fit without coefficients=.")
        new = None if new is None else as_pandas(new)
        found = self._data.encode(new)
        (matrix,), offset = found.matrices, 0 if found.offset is None else found.offset
        estimate = np.where(found.covered, matrix @ self._coef + offset, np.nan)
        return matrix, estimate, (self._data.table.frame if new is None else new).index

    def _table(self, alpha: float) -> pd.DataFrame:
        columns = {"coef": self.params, "std err": self.bse, "P>|t|": self.pvalues}
        return pd.DataFrame(columns).join(self.conf_int(alpha))

    def _about(self) -> list[str]:
        return [self._data.formula.text, describe_rows(self.nobs, self._data.left_out)]


@dataclass(frozen=True, repr=False, eq=False)
class DebiasedResults(LinearResults):
    """A linear model whose intervals allow for adaptive collection.

    Attributes
    ----------
    naive : LinearResults
        The uncorrected fit.
    cov_type : str

    Notes
    -----
    The assumptions are those of :class:`DebiasedOLS` or :class:`DebiasedLasso`.

    Examples
    --------
    >>> import iqlearn as iq
    >>> fit = iq.DebiasedOLS("y ~ 0 + arm", iq.simulate.ucb((0, 0))).fit()
    >>> fit.t_test("arm[B] - arm[A]").conf_int().shape
    (1, 2)
    """

    naive: LinearResults
    cov_type: str
    _method: Sequence[str]
    _notes: Mapping[str, Sequence[str]]
    _least_squares_bse: Array | None

    @property
    def width_ratio(self) -> "pd.Series[float]":
        """The width of each 95% interval over that of least squares; missing for the LASSO."""
        usual = np.nan if self._least_squares_bse is None else self._least_squares_bse
        ratio: pd.Series[float] = (
            self.bse * self._quantile(0.05) / self.naive._quantile(0.05) / usual
        )
        return ratio

    def summary(self, alpha: float = 0.05) -> Summary:
        """The naive and debiased estimates side by side, and what could not be repaired."""
        table = self._table(alpha)
        table.insert(0, "naive", self.naive.params)
        if self._least_squares_bse is None:
            table.insert(4, "p-value (Holm)", self.adjusted_pvalues())
        else:
            table["width ratio"] = self.width_ratio
        kind = {"max": "the larger of classical and robust (HC2)", "nonrobust": "classical"}
        errors = kind.get(self.cov_type, f"robust ({self.cov_type})")
        below = [f"Intervals are {100 * (1 - alpha):g}%. Standard errors are {errors}."]
        below += [f"{quote(names)}: {note}" for note, names in self._notes.items() if names]
        df = self._by_term(self._df())
        if len(few := df[df < min(_FEW_DF, self.df_resid)]):
            below.append(
                f"{quote(few.index)}: few rows carry these, so t has only {few.min():.0f} to "
                f"{few.max():.0f} degrees of freedom."
            )
        section = Section("Coefficients", table, [*self._about(), *self._method], below, _FORMATS)
        note = "Debiasing corrects for adaptive collection. It does not repair a wrong model."
        return Summary(self._title, [section], [note])

    def plot_diagnostics(self) -> "Figure":
        """The residual panels of the naive fit, whose residuals hold no added noise."""
        return self.naive.plot_diagnostics()

    def plot_intervals(self, terms: Sequence[str] | None = None, alpha: float = 0.05) -> "Figure":
        """The naive and debiased intervals of each coefficient, each on its own scale.

        By default it draws every coefficient, or of more than 20 those with the least p-values.
        """
        terms = self._choose(terms, most=20)
        fits = {"Naive": self.naive, "Debiased": self}
        tables = {name: fit._table(alpha).loc[terms] for name, fit in fits.items()}
        return debiasing_plots.plot_intervals(
            tables, f"Coefficient, with {100 * (1 - alpha):g}% interval"
        )

    def plot_information(
        self, terms: Sequence[str] | None = None, *, ax: "Axes | None" = None
    ) -> "Figure":
        """The share of each coefficient's information that had arrived by each row.

        A fixed design follows the diagonal. A curve that goes flat marks an abandoned arm, and one
        that starts late a column that needs batch labels. By default it draws the seven curves
        that stray furthest.
        """
        chosen = self._choose(terms, most=len(self._names))
        columns = pd.Index(self._data.names).get_indexer(pd.Index(chosen))
        is_joint = self._least_squares_bse is not None
        rows, shares = information_path(
            self._data.matrix(), columns, self._data.has_intercept, is_joint
        )
        curves = pd.DataFrame(shares, rows, chosen)
        if terms is None:
            stray = curves.sub(rows / rows[-1], axis=0).abs().max()
            curves = curves.loc[:, stray.rank(ascending=False, method="first") <= 7]
        return debiasing_plots.plot_information(curves, self._data.ends, ax)

    def _choose(self, terms: Sequence[str] | None, most: int) -> list[str]:
        if terms is None:
            is_shown = self.pvalues.rank(method="first") <= most
            return list(is_shown.index[is_shown])
        terms = [terms] if isinstance(terms, str) else list(terms)
        if unknown := [name for name in terms if name not in self._names]:
            raise ValueError(
                f"{quote(unknown)} is not among the coefficients: {quote(self._names)}."
            )
        return terms
