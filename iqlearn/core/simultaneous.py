"""Statements that hold for many estimates at once, from the distribution of the largest error."""

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.core.distributions import t_critical, t_pvalue
from iqlearn.core.error_models import resample_quantile
from iqlearn.core.estimates import Estimates

_DRAWS = 20_000


class PairwiseComparisons:
    """Every difference θᵢ − θⱼ of some estimates, whose errors e are multivariate t."""

    def __init__(self, estimates: Estimates, rng: np.random.Generator) -> None:
        self._names = pd.Index(estimates.names).to_flat_index()
        self._df = estimates.error.df
        self._differences = np.subtract.outer(estimates.values, estimates.values)
        covariance = estimates.error.covariance()
        variances = np.add.outer(np.diag(covariance), np.diag(covariance)) - 2 * covariance
        self._se = np.sqrt(np.maximum(variances, 0))
        # A difference with no error, such as that of an estimate from itself, has a ratio of 0.
        self._scale = np.where(self._se > 1e-9 * self._se.max(), self._se, np.inf)
        zeros = np.zeros(len(covariance))
        errors = rng.multivariate_normal(zeros, covariance, _DRAWS, check_valid="ignore")
        errors /= np.sqrt(rng.chisquare(self._df, (_DRAWS, 1)) / self._df)
        # For each i, the draws of maxⱼ (eⱼ − eᵢ) / seᵢⱼ.
        ratios = ((errors - errors[:, [i]]) / scale for i, scale in enumerate(self._scale))
        self._leads = np.array([each.max(axis=1) for each in ratios])

    def may_be_best(self, direction: int, alpha: float) -> Array:
        """Hsu's multiple comparisons with the best (Annals of Statistics 12, 1984)."""
        deficits = (-direction * self._differences / self._scale).max(axis=1)
        return np.asarray(deficits <= np.quantile(self._leads, 1 - alpha, axis=1))

    def table(self, alpha: float) -> pd.DataFrame:
        """Max-t intervals and p-values for each pair, never bolder than the pair's own."""
        first, second = np.triu_indices(len(self._names), 1)
        estimate, se = self._differences[first, second], self._se[first, second]
        largest = np.sort(self._leads.max(axis=0))
        margin = max(np.quantile(largest, 1 - alpha), t_critical(self._df, alpha)) * se
        ratios = np.abs(estimate) / self._scale[first, second]
        pvalues = np.maximum(1 - largest.searchsorted(ratios) / _DRAWS, t_pvalue(self._df, ratios))
        pairs = [self._names[first], self._names[second]]
        limits = {"lower": estimate - margin, "upper": estimate + margin}
        return pd.DataFrame(
            {"estimate": estimate, "se": se, **limits, "pvalue": pvalues},
            pd.MultiIndex.from_arrays(pairs, names=["first", "second"]),
        )


def simultaneous_band(
    lower: Array, upper: Array, errors: Array, alpha: float
) -> tuple[Array, Array]:
    """Stretch pointwise intervals until the largest drawn error fits as often as one does."""
    sizes = np.abs(errors).reshape(len(errors), -1)
    scale = resample_quantile(sizes, 1 - alpha)
    largest = (sizes / np.where(scale > 0, scale, np.inf)).max(axis=1)
    stretch = max(resample_quantile(largest, 1 - alpha), 1)
    middle, margin = (upper + lower) / 2, (upper - lower) / 2
    return middle - stretch * margin, middle + stretch * margin
