"""The model that users make for the debiased LASSO."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from iqlearn.adaptive.collection import Collection
from iqlearn.adaptive.covariance import LargestVariance, linear_error
from iqlearn.adaptive.debiased import DebiasedModel
from iqlearn.adaptive.lasso import fit_debiased_lasso
from iqlearn.adaptive.linear_fit import DebiasedFit, LinearFit
from iqlearn.adaptive.methods_section import lasso_methods
from iqlearn.common import Array, count, one_or_many, quote


@dataclass(frozen=True, eq=False)
class DebiasedLasso(DebiasedModel):
    """Intervals for a sparse linear model with many columns, on adaptively collected data.

    Parameters
    ----------
    formula, data, order, batch, cov_type, missing, functions, labels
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
            display=self._display,
            cov_type=cov_type,
            method=[self._collection_note(data), kept],
            methods_section=lasso_methods(data, self._options, cov_type),
            notes={note: names[flags].tolist() for note, flags in notes.items()},
        )

    def _wanted(self, data: Collection) -> Array:
        if self.coefficients is None:
            return np.arange(len(data.names))
        chosen = list(dict.fromkeys(map(str, one_or_many(self.coefficients))))
        slopes = data.names[1:] if data.has_intercept else data.names
        if not chosen or not set(chosen) <= set(slopes):
            unknown = [name for name in chosen if name not in slopes]
            raise ValueError(f"coefficients must be among {quote(slopes)}, not [{quote(unknown)}].")
        return np.array([data.names.index(name) for name in chosen])
