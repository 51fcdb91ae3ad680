"""A scipy.stats family, fitted to the standardised residuals of all arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from iqlearn.common import Array
from iqlearn.core.least_squares import weighted_quantile
from iqlearn.core.steps import Fit, Fits, Step

# Expectations are sums over the family's quantiles at these normal scores, which reach its tails.
_SCORES = np.linspace(-6, 6, 601)
_MOST_POINTS = 5_000


@dataclass(frozen=True, eq=False)
class FamilyStep(Step):
    """Maximum likelihood. A frozen distribution, such as ``t(5)``, keeps its shape.

    The coefficients are scipy's: the shapes, then the location and scale.
    """

    variance: Any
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
    def names(self) -> list[str]:
        return [*filter(None, (self.distribution.shapes or "").split(", ")), "loc", "scale"]

    def fit(self, fits: Fits) -> Fit:
        from joblib import Parallel, delayed

        resid, used, shapes = (
            self.variance.result(fits).standardized,
            self.sample.used,
            self.names[:-2],
        )
        given = dict(zip(shapes, getattr(self.family, "args", ()), strict=False)) | getattr(
            self.family, "kwds", {}
        )
        fixed = {f"fix_{name}": value for name, value in given.items() if name in shapes}
        pairs = zip(resid[:, used], fits.weights[:, used], strict=True)
        tasks = (delayed(_fit_one)(self.distribution, *pair, fixed) for pair in pairs)
        coef = np.array(Parallel(n_jobs=self.n_jobs if len(resid) > 1 else 1)(tasks))
        return Fit(resid, coef, np.zeros(len(coef), dtype=bool))

    def points(self, fits: Fits) -> tuple[Array, Array]:
        """(B, points) values and weights that stand for each fitted distribution."""
        values = self.distribution.ppf(special.ndtr(_SCORES), *fits[self].coef.T[..., None])
        return values, np.broadcast_to(np.exp(-(_SCORES**2) / 2), values.shape)


def _fit_one(distribution: Any, resid: Array, weights: Array, fixed: dict[str, float]) -> Array:
    if not resid.any():
        return np.array([*np.ones(distribution.numargs), 0, 1])
    size = min(round(weights.sum()), _MOST_POINTS)
    # For whole-number weights these quantiles are the residuals themselves, repeated.
    points = weighted_quantile(resid, weights, (np.arange(size) + 0.5) / size)
    with np.errstate(all="ignore"):
        return np.array(distribution.fit(points, **fixed))
