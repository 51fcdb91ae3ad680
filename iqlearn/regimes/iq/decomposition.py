"""The stage-2 fit as stage 1 sees it: a main effect m, and a contrast Δ for each treatment."""

from dataclasses import dataclass

import numpy as np

from iqlearn.common import Array
from iqlearn.core.features import Features
from iqlearn.core.regression_steps import RegressionStep
from iqlearn.core.responses import Linear, Response
from iqlearn.core.steps import Fits
from iqlearn.regimes.iq.variance import VarianceStep
from iqlearn.regimes.nonregular import difference_variance, share_within

# IQ-learning's pretests are at 5%: χ² with one degree of freedom.
IQ_CUTOFF = 3.84


def main_effect(stage2: RegressionStep) -> Response:
    """m: the mean of a patient's feasible Q-values."""
    features = stage2.sample.features
    if _is_plain_pair(features):
        part = Linear(stage2, features.main, slice(features.main.shape[1]), features.offset)
    else:
        part = Linear(stage2, features.coded(_mean_code(features)), offset=features.offset)
    return Response.of(part)


def contrast(stage2: RegressionStep, arm: int) -> Response:
    """Δ: a treatment's Q-value less m. It is 0 where infeasible, which keeps the maximum."""
    features = stage2.sample.features
    coefficients = slice(features.main.shape[1], None)
    if _is_plain_pair(features) and arm == 1:
        return Response.of(Linear(stage2, features.contrast, coefficients))
    codes = (features.coding[arm] - _mean_code(features)) * features.options[:, [arm]]
    return Response.of(Linear(stage2, features.coded(codes)[:, coefficients], coefficients))


@dataclass(frozen=True)
class NoSpread:
    """IQ-learning averages over the contrast, so its pretest is μ² + σ² ≤ cutoff·Var(Δ)."""

    stage2: RegressionStep
    variance: VarianceStep

    def no_effect_share(self, fits: Fits, data: Fits, cov_type: str) -> float:
        step = self.variance
        has_spread = step.sample.used & ~step.result(fits).is_exact[0]
        mean_square = step.mean.fitted(fits)[0] ** 2 + np.exp(step.fitted(fits)[0]) * has_spread
        bound = IQ_CUTOFF * difference_variance(self.stage2, data, cov_type, 1, 0) / 4
        return share_within(mean_square, bound, step.sample.weights(fits)[0] * step.has_residual)


def _is_plain_pair(features: Features) -> bool:
    return len(features.coding) == 2 and features.feasible is None


def _mean_code(features: Features) -> Array:
    options = features.options
    return np.asarray(options @ features.coding / np.maximum(options.sum(axis=1, keepdims=True), 1))
