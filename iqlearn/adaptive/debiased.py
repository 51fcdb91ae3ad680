"""Online debiasing of least squares and of the LASSO."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.adaptive import ols
from iqlearn.adaptive.collection import Collection, read_collection
from iqlearn.adaptive.covariance import LargestVariance, linear_error
from iqlearn.adaptive.lasso import fit_debiased_lasso
from iqlearn.adaptive.linear_fit import DebiasedFit, LinearFit
from iqlearn.adaptive.linear_results import DebiasedResults
from iqlearn.common import Array, Seed, check_choice, check_reps, count, naming, quote
from iqlearn.core.distributions import t_critical
from iqlearn.core.least_squares import identified_solver
from iqlearn.core.sandwich import COV_TYPES
from iqlearn.formula.rows import check_enough_rows
from iqlearn.formula.table import check_frame
from iqlearn.formula.terms import check_formula

# A coefficient is flagged when more than this share of the naive error stays in it, or when its
# interval is more than this many times as wide as that of least squares.
_UNREPAIRED = 0.5
_VERY_WIDE = 3


@dataclass(frozen=True, eq=False)
class _DebiasedModel(ABC):
    formula: str
    data: pd.DataFrame = field(repr=False)
    _: KW_ONLY
    order: str | None = None
    batch: str | None = None
    missing: str = "drop"
    functions: Mapping[str, Any] | None = None
    cov_type: str = "max"

    def __post_init__(self) -> None:
        check_formula(self.formula)
        check_frame(self.data)
        check_choice("missing", self.missing, ("drop", "raise"))
        check_choice("cov_type", self.cov_type, COV_TYPES)

    def fit(self, *, cov_type: str | None = None) -> DebiasedResults:
        """Fit and debias.

        Parameters
        ----------
        cov_type : str, optional
            In place of the model's.

        Returns
        -------
        DebiasedResults
        """
        cov_type = cov_type or self.cov_type
        check_choice("cov_type", cov_type, COV_TYPES)
        with naming(type(self).__name__):
            data = read_collection(
                self.formula,
                self.data,
                order=self.order,
                batch=self.batch,
                missing=self.missing,
                functions=self.functions,
            )
            return DebiasedResults(self._fit(data, cov_type))

    @abstractmethod
    def _fit(self, data: Collection, cov_type: str) -> DebiasedFit: ...

    def _collection_note(self, data: Collection) -> str:
        order = "the frame's order" if self.order is None else f"order of {self.order}"
        if data.ends is None:
            return f"Collected row by row, in {order}"
        batches = "1 batch" if len(data.ends) == 1 else f"{len(data.ends):,} batches"
        return f"Collected in {batches}, in {order}"


@dataclass(frozen=True, eq=False)
class DebiasedOLS(_DebiasedModel):
    """Least squares with intervals that stay valid when data are collected adaptively.

    Parameters
    ----------
    formula : str
        A dot means every column but the outcome, ``order`` and ``batch``.
    data : DataFrame
        Rows must be in the order of collection, unless ``order`` is given. Dates or numbered
        batches that say otherwise are an error.
    order : str, optional
        A numeric or datetime column that gives that order. Tied rows keep the frame's order.
    batch : str, optional
        A column of batch labels: a promise that every row of a batch was chosen before any of its
        outcomes was seen. It narrows the intervals.
    c : float
        How early the default spends its weights. 1 is narrower but can under-cover.
    nu : float, optional
        The published scalar regulariser in place of the default; see :func:`calibrate_nu`. Its
        results depend on the units of the columns.
    base : scikit-learn linear regressor, optional
        The estimator to correct, such as ``Ridge()``, in place of least squares.
    cov_type : {"max", "nonrobust", "HC0", "HC1", "HC2", "HC3"}
        By default each coefficient or contrast takes the larger of its classical and HC2 variances.
    missing, functions
        As in :class:`IQLearning`.

    Notes
    -----
    The estimate is :math:`\\hat\\theta + W^T (y - X\\hat\\theta)`, with each row of :math:`W` fixed
    before that row's outcome is seen. It assumes that the linear model is right, that the noise
    has mean zero given the past, and that the number of rows was fixed in advance. The default
    weights are not the paper's: they rest on simulation.

    References
    ----------
    Deshpande, Mackey, Syrgkanis and Taddy (2018). Accurate inference for adaptive linear models.
    *Proceedings of the International Conference on Machine Learning* 35.

    Examples
    --------
    >>> import iqlearn as iq
    >>> log = iq.simulate.thompson(means=(0, 0), n=500)
    >>> fit = iq.DebiasedOLS("y ~ arm", log).fit()
    >>> fit.conf_int().index.tolist()
    ['Intercept', 'arm[T.B]']
    """

    _: KW_ONLY
    c: float = 2.0
    nu: float | None = None
    base: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("c", self.c), ("nu", 1 if self.nu is None else self.nu)):
            if not 0 < value < np.inf:
                raise ValueError(f"{name} must be a positive number, not {value!r}.")
        if self.nu is not None and self.c != DebiasedOLS.c:
            raise ValueError("c= tunes the default weights, which nu= replaces. Pass only one.")

    def _fit(self, data: Collection, cov_type: str) -> DebiasedFit:
        names, used = data.names, np.ones(len(data.rows), dtype=bool)
        check_enough_rows(names, used, data.left_out, data.encoder, "DebiasedLasso or fewer terms")
        design, y = data.matrix(), data.response
        solver = identified_solver(design, used, names)
        found = ols.debias_least_squares(design, solver, y, data.ends, self.c, self.nu)
        ols_error = linear_error(found.naive, "nonrobust" if cov_type == "max" else cov_type)
        ols_margin = _margin(ols_error)
        coef, error = found.debiased.coef, linear_error(found.debiased, cov_type, found.naive)
        notes = self._notes(np.array(names), found.unrepaired_share, _margin(error) / ols_margin)
        tuning = f"c = {self.c:g}" if self.nu is None else f"the published rule, nu = {self.nu:g}"
        method = [f"{self._collection_note(data)}; weights with {tuning}"]
        if self.base is None:
            title, naive_coef, naive_error = "Least squares", found.naive.coef, ols_error
        else:
            title = repr(self.base)
            naive_coef = ols.fit_base(self.base, design, solver, y, data.has_intercept)
            naive_error = LargestVariance.unknown(len(names), solver.df_resid)
            # The weights leave B·(θ̃ − θ̂) of the base's shrinkage. As a bias, it widens intervals.
            bias = found.bias_matrix @ solver.to_basis @ (naive_coef - found.naive.coef)
            coef, error = coef + bias, error.plus_bias(bias)
            method.append(f"Naive estimates are from {title}")
        return DebiasedFit(
            "Debiased least squares",
            data,
            names,
            coef,
            error,
            solver.leverage,
            naive=LinearFit(title, data, names, naive_coef, naive_error, solver.leverage),
            cov_type=cov_type,
            method=method,
            notes=notes,
            least_squares_margin=ols_margin,
        )

    def _notes(self, names: Array, unrepaired: Array, width_ratio: Array) -> dict[str, list[str]]:
        cause = "too little information came late: an abandoned arm, a rare level or few rows"
        if self.nu is not None:
            cause += ", or nu is too large for its units"
        advice = "A column is rare, or very uneven over the batches."
        if self.batch is None:
            advice = (
                "A column is rare or starts late. If the data came in batches, pass their labels "
                "as batch=."
            )
        biased = (
            f"cannot be repaired, because {cause}. The estimate keeps most of any adaptive bias, "
            "and the interval may under-cover."
        )
        wide = f"over {_VERY_WIDE} times as wide as least squares. {advice}"
        is_biased, is_wide = unrepaired > _UNREPAIRED, width_ratio > _VERY_WIDE
        return {biased: names[is_biased].tolist(), wide: names[is_wide].tolist()}


def _margin(error: LargestVariance) -> Array:
    """Half the width of each 95% interval."""
    return np.asarray(t_critical(error.df, 0.05) * error.standard_errors())


@dataclass(frozen=True, eq=False)
class DebiasedLasso(_DebiasedModel):
    """Intervals for a sparse linear model with many columns, on adaptively collected data.

    Parameters
    ----------
    formula, data, order, batch, cov_type, missing, functions
        As in :class:`DebiasedOLS`. Without ``batch``, rows are grouped into growing episodes.
    coefficients : list of str, optional
        Debias only these, which is faster. Every column still enters the fit.

    Notes
    -----
    It assumes a right linear model with s real effects, and many more rows than (s log p)². The
    tuning, and the least-squares refit on the LASSO's support that it corrects, are not the
    paper's: they rest on simulation.

    References
    ----------
    Deshpande, Javanmard and Mehrabi (2019). Online debiasing for adaptively collected
    high-dimensional data. arXiv:1911.01040.

    Examples
    --------
    >>> import iqlearn as iq
    >>> log = iq.simulate.GaussianTopSampling([2.0] + [0.0] * 149, sizes=(50, 50)).sample()
    >>> fit = iq.DebiasedLasso("y ~ .", log, batch="batch").fit()
    >>> fit.adjusted_pvalues().idxmin()
    'x1'
    """

    _: KW_ONLY
    coefficients: Sequence[str] | None = None

    def _fit(self, data: Collection, cov_type: str) -> DebiasedFit:
        if data.encoder.most_levels > len(data.rows) / 2 or len(data.rows) < 10:
            raise ValueError(
                f"too few rows: {count(len(data.rows))}.{data.encoder.largest_factor()}"
            )
        wanted = self._wanted(data)
        found = fit_debiased_lasso(
            data.matrix(), data.response, data.ends, wanted, data.has_intercept, data.margins
        )
        estimate, names = found.debiased, np.array(data.names)[wanted]
        notes = {
            "no estimate, as the column is constant.": found.is_constant,
            "no estimate, as the columns are exact combinations of one another. Leave one out, or "
            "pass a factor in place of its dummies.": found.is_collinear,
            "no estimate, as a column is too rare, varies within no batch, or starts too "
            "late.": found.is_unscored,
            "each is nearly a copy of another column, so its interval may "
            "under-cover.": found.is_fragile,
        }
        unknown = LargestVariance.unknown(len(data.names), estimate.df_resid)
        kept = f"The LASSO keeps {count(found.selected, 'column')}"
        return DebiasedFit(
            "Debiased LASSO",
            data,
            names.tolist(),
            estimate.coef,
            linear_error(estimate, cov_type),
            estimate.leverage,
            is_known=~(found.is_constant | found.is_collinear | found.is_unscored),
            naive=LinearFit("LASSO", data, data.names, found.lasso, unknown, estimate.leverage),
            cov_type=cov_type,
            method=[self._collection_note(data), kept],
            notes={note: names[flags].tolist() for note, flags in notes.items()},
        )

    def _wanted(self, data: Collection) -> Array:
        if self.coefficients is None:
            return np.arange(len(data.names))
        given = [self.coefficients] if isinstance(self.coefficients, str) else self.coefficients
        chosen = list(dict.fromkeys(map(str, given)))
        slopes = data.names[1:] if data.has_intercept else data.names
        if not chosen or not set(chosen) <= set(slopes):
            unknown = [name for name in chosen if name not in slopes]
            raise ValueError(f"coefficients must be among {quote(slopes)}, not [{quote(unknown)}].")
        return np.array([data.names.index(name) for name in chosen])


def calibrate_nu(
    formula: str,
    simulate: Callable[[np.random.Generator], pd.DataFrame],
    *,
    quantile: float = 0.1,
    reps: int = 500,
    rng: Seed = 0,
    **options: Any,
) -> float:
    """The published choice of ``nu``: a low quantile of the least eigenvalue of XᵀX, over log n.

    Parameters
    ----------
    formula : str
        The formula to be fitted. The result holds only for these columns, in these units.
    simulate : function
        Takes a Generator and returns one run of the design, as a DataFrame.
    quantile : float
        The paper takes 0.15 for bandits and 0.05 for a time series with a unit root.
    reps : int
        The number of runs.
    rng : int or Generator
    **options
        ``order``, ``batch``, ``missing`` and ``functions``, as for :class:`DebiasedOLS`.

    Returns
    -------
    float

    References
    ----------
    Deshpande, Mackey, Syrgkanis and Taddy (2018). Accurate inference for adaptive linear models.
    *Proceedings of the International Conference on Machine Learning* 35.

    Examples
    --------
    >>> import iqlearn as iq
    >>> def simulate(rng):
    ...     return iq.simulate.autoregression(1.0, n=100, rng=rng)
    >>> iq.calibrate_nu("y ~ 0 + lag", simulate, reps=50) > 0
    True
    """
    rng = np.random.default_rng(rng)
    check_reps(reps)
    if reps * quantile < 1:
        raise ValueError(f"{reps=} is too few for {quantile=}.")
    sizes, values = [], []
    for _ in range(reps):
        design = read_collection(formula, simulate(rng), **options).matrix()
        singular = np.linalg.svd(design, compute_uv=False)
        is_full_rank = len(singular) == design.shape[1] and singular[-1] > 1e-13 * singular[0]
        sizes.append(design.shape[1])
        values.append(singular[-1] ** 2 / np.log(len(design)) if is_full_rank else 0)
    # A run that never shows a level has no information in that direction.
    nu = float(np.quantile(np.where(np.array(sizes) == max(sizes), values, 0), quantile))
    if nu == 0:
        raise ValueError(
            f"Over {quantile:.0%} of the simulated designs are singular. Use fewer terms."
        )
    return nu
