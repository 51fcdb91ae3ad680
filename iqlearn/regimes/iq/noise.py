"""The noise of a regression, as thresholds and quantiles need it: Y − Q(h, a) = σ(h, a)·e.

The residuals are pooled only as far as the data allow. The distribution of e may differ by this
stage's treatment and by the first, and log σ² may depend on the regression's terms.
"""

from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import SUGGESTIVE, Array
from iqlearn.core.association import association_pvalue, indicators
from iqlearn.core.features import Features
from iqlearn.core.roots import TabulatedCdf
from iqlearn.core.steps import Fits, Step
from iqlearn.regimes.iq.q_function import VarianceStep

# Fewer residuals than this cannot stand for a distribution, so they join a larger group.
_LEAST_RESIDUALS = 10


@dataclass(frozen=True)
class NoiseModel:
    """``richness`` says which of ``_spread_terms`` the model of ``log_variance`` takes, from 1."""

    step: Step
    by_arm: bool
    by_first: bool
    richness: int = 0
    log_variance: VarianceStep | None = None

    @classmethod
    def of(cls, step: Step, fits: Fits, *, by_arm: bool = False) -> "NoiseModel":
        """Test each way in which the noise may differ, and allow for those that the data show."""
        sample, used = step.sample, step.sample.used
        response, weights = fits[step].response[0, used], fits.weights[0, used]
        resid = response - step.fitted(fits)[0, used]
        if resid.std() <= 1e-9 * response.std():
            return cls(step, by_arm, by_first=False)
        arms, earlier = sample.arms[used], sample.features.first_arms
        first = np.zeros_like(arms) if earlier is None else earlier[used]
        # The size of a residual shows spread. Its sine shows skewness, and no outlier can sway it.
        size = np.abs(resid)[:, None]
        shape = np.column_stack([size, np.sin(1.5 * resid / resid.std())])
        paths = indicators(first * len(sample.features.coding) + arms)

        def differs(what: Array, by: Array, given: Array) -> bool:
            return association_pvalue(what, by, given, weights) < SUGGESTIVE

        model = cls(
            step,
            by_arm=by_arm or differs(shape, paths, indicators(first)),
            by_first=differs(shape, paths, indicators(arms)),
        )
        given = paths
        for richness, terms in enumerate(_spread_terms(sample.features[used]), start=1):
            design = terms.matrix(arms)
            if differs(size, design, given):
                model = replace(model, richness=richness)
            given = np.hstack([paths, design])
        if not model.richness:
            return model
        terms = model.variance_terms(sample.features)
        return replace(model, log_variance=VarianceStep(sample.on(terms, used), step, False))

    @property
    def favours_no_arm(self) -> bool:
        """If so, the treatment with the best mean is best for every target."""
        return not self.by_arm and self.log_variance is None

    def variance_terms(self, features: Features) -> Features:
        """The terms of log σ², with a level for each path of treatments."""
        features = _spread_terms(features)[self.richness - 1]
        levels = np.ones((len(features.covered), 1))
        if self.by_first:
            assert features.first_arms is not None
            levels = np.hstack([levels, features.first_arms[:, None] == self.first_arms])
        main, contrast = (np.hstack([levels, each]) for each in (features.main, features.contrast))
        return replace(features, main=main, contrast=contrast, offset=None)

    @property
    def first_arms(self) -> Array:
        return np.unique(np.asarray(self.step.sample.features.first_arms))

    def distribution(self, fits: Fits, first: int, arm: int) -> TabulatedCdf:
        """Of e, after these treatments."""
        sample = self.step.sample
        groups = [sample.used]
        if self.by_arm:
            groups.append(groups[-1] & (sample.arms == arm))
        if self.by_first:
            groups.append(groups[-1] & (sample.features.first_arms == first))
        rows = next((each for each in groups[::-1] if each.sum() >= _LEAST_RESIDUALS), sample.used)
        if self.log_variance is None:
            resid = fits[self.step].response - self.step.fitted(fits)
        else:
            resid = self.log_variance.result(fits).standardized
        return TabulatedCdf(resid[:, rows], fits.weights[:, rows])


def _spread_terms(features: Features) -> list[Features]:
    """Ever richer: the regression's own terms; all of them in each arm; and their squares too."""
    linear = np.hstack([features.main, features.contrast])
    curved = np.hstack([linear, linear**2])
    return [features, *(replace(features, main=each, contrast=each) for each in (linear, curved))]
