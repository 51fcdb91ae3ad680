"""The published choice of the scalar regulariser, from simulations of the design."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.adaptive.collection import read_collection
from iqlearn.common import Seed, check_reps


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
