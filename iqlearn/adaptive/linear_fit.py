"""The record of a linear model on adaptively collected data, which the results only view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from iqlearn.adaptive.collection import Collection
from iqlearn.adaptive.covariance import LargestVariance
from iqlearn.common import Array
from iqlearn.core.drift import Drift
from iqlearn.core.estimates import Estimates
from iqlearn.core.families import GAUSSIAN, Family
from iqlearn.reporting.display_names import DisplayNames
from iqlearn.reporting.methods_text import Methods


@dataclass(frozen=True)
class LinearFit:
    """``leverage``, and the fitted ``trend`` of any drift, are in the order of collection."""

    title: str
    data: Collection
    names: list[str]
    coef: Array
    error: LargestVariance
    leverage: Array
    is_known: Array | bool = True
    family: Family = GAUSSIAN
    trend: Array | float = 0.0
    display: DisplayNames = field(default_factory=DisplayNames)

    @cached_property
    def estimates(self) -> Estimates:
        return Estimates(self.names, self.coef, self.error, self.is_known)


@dataclass(frozen=True, kw_only=True)
class DebiasedFit(LinearFit):
    """Each of the ``notes`` maps to the coefficients that it is about.

    ``least_squares_margin`` is half the width of their 95% intervals, where least squares exists.
    """

    naive: LinearFit
    cov_type: str
    method: Sequence[str]
    methods_section: Methods
    notes: Mapping[str, Sequence[str]]
    least_squares_margin: Array | None = None
    drift: Drift = field(default_factory=Drift)
