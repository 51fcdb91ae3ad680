"""A scipy.stats family, fitted to the standardised residuals of all arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.common import Array
from iqlearn.core.steps import Fit, Fits, Step
from iqlearn.core.weighted import weighted_quantile
from iqlearn.regimes.iq.densities import Points
from iqlearn.regimes.iq.variance import VarianceStep

# Expectations are sums over the family's quantiles at these normal scores, which reach its tails.
_SCORES = np.linspace(-6, 6, 601)
_MOST_POINTS = 5_000


@dataclass(frozen=True, eq=False)
class ScipyDensityStep(Step):
    """Maximum likelihood. A frozen distribution, such as ``t(5)``, keeps its shape.

    The coefficients are scipy's: the shapes, then the location and scale.
    """

    variance: VarianceStep
    family: Any
    n_jobs: int | None
    is_batched = False

    @property
    def inputs(self) -> Sequence[Step]:
        return (self.variance,)

    @property
    def distribution(self) -> Any:
        return getattr(self.family, "dist", self.family)

    @property
    def shapes(self) -> list[str]:
        return list(filter(None, (self.distribution.shapes or "").split(", ")))

    def fit(self, fits: Fits) -> Fit:
        from joblib import Parallel, delayed

        resid, used = self.variance.result(fits).standardized, self.variance.sample.used
        frozen = dict(zip(self.shapes, getattr(self.family, "args", ()), strict=False))
        frozen |= getattr(self.family, "kwds", {})
        fixed = {f"fix_{name}": value for name, value in frozen.items() if name in self.shapes}
        pairs = zip(resid[:, used], self.variance.sample.weights(fits)[:, used], strict=True)
        tasks = (delayed(_fit_one)(self.distribution, *pair, fixed) for pair in pairs)
        return Fit.regular(np.array(Parallel(n_jobs=self.n_jobs if len(resid) > 1 else 1)(tasks)))

    def params(self, fits: Fits) -> "pd.Series[float]":
        return pd.Series(fits[self].coef[0], [*self.shapes, "loc", "scale"])

    def points(self, fits: Fits) -> Points:
        values = self.distribution.ppf(special.ndtr(_SCORES), *fits[self].coef.T[..., None])
        return Points(values[None], np.broadcast_to(np.exp(-(_SCORES**2) / 2), values.shape))

    def log_pdf(self, fits: Fits, points: Array) -> Array:
        return np.asarray(self.distribution.logpdf(points, *fits[self].coef[0]))

    def check_has_mean(self, fits: Fits) -> None:
        has_spread = not self.variance.result(fits).is_exact[0]
        if has_spread and not np.isfinite(self.distribution.mean(*fits[self].coef[0])):
            raise ValueError(
                f"The fitted {self.distribution.name} density has no mean. Use another."
            )


def density_name(density: Any) -> str:
    """Of a name, a scipy family or a frozen one."""
    return str(getattr(getattr(density, "dist", density), "name", density))


def _fit_one(distribution: Any, resid: Array, weights: Array, fixed: dict[str, float]) -> Array:
    if not resid.any():
        return np.array([*np.ones(distribution.numargs), 0, 1])
    size = min(round(weights.sum()), _MOST_POINTS)
    # For whole-number weights these quantiles are the residuals themselves, repeated.
    points = weighted_quantile(resid, weights, (np.arange(size) + 0.5) / size)
    with np.errstate(all="ignore"):
        return np.array(distribution.fit(points, **fixed))
