"""What an interval is for: a regression's coefficients, or contrasts of patients' Q-values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core.error_models import Covariance, ErrorModel, StandardErrors
from iqlearn.core.sandwich import PIECE, coefficient_covariance
from iqlearn.core.steps import Fits, RegressionStep
from iqlearn.evaluation.q_functions import QFunction, Terms, take
from iqlearn.regimes.nonregular import Nonregularity


@dataclass(frozen=True)
class Estimand(ABC):
    """``fits`` are the fits to the data."""

    fits: Fits
    cov_type: str
    nonregularity: Nonregularity

    @property
    @abstractmethod
    def steps(self) -> Sequence[RegressionStep]: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def evaluate(self, fits: Fits) -> Array:
        """(B, *shape), under B fits."""

    @abstractmethod
    def linearised_error(self) -> ErrorModel | None:
        """By the sandwich and the delta method, if every step has its derivatives."""

    def split(self, patients: int) -> Iterator["Estimand"]:
        """The same estimand, in pieces for at most so many patients."""
        yield self

    def estimate(self) -> Array:
        return np.asarray(self.evaluate(self.fits)[0])

    def no_effect_share(self, fits: Fits) -> float:
        return self.nonregularity.no_effect_share(fits, self.fits, self.cov_type)

    @property
    def degrees_of_freedom(self) -> int:
        return min(step.sample.degrees_of_freedom for step in self.steps)


@dataclass(frozen=True)
class Coefficients(Estimand):
    """Those of one regression, less any that are aliased."""

    step: RegressionStep

    @property
    def steps(self) -> Sequence[RegressionStep]:
        return (self.step,)

    @property
    def shape(self) -> tuple[int]:
        return (self.step.sample.solver.rank,)

    def evaluate(self, fits: Fits) -> Array:
        return np.asarray(fits[self.step].coef[:, self.step.sample.solver.kept])

    def linearised_error(self) -> Covariance | None:
        covariance = coefficient_covariance(self.step, self.fits, self.cov_type)
        kept = self.step.sample.solver.kept
        return covariance and replace(covariance, gradient=covariance.gradient[kept])


@dataclass(frozen=True)
class QContrasts(Estimand):
    """For each patient, the combinations ``contrasts`` (quantities, J) of the Q-values."""

    q_function: QFunction
    terms: Terms
    contrasts: Array

    @property
    def steps(self) -> Sequence[RegressionStep]:
        return self.q_function.steps

    @property
    def shape(self) -> tuple[int, int]:
        return len(next(iter(self.terms.values())).covered), len(self.contrasts)

    def evaluate(self, fits: Fits) -> Array:
        values = self.q_function.predictor(fits).q_values(self.terms)
        return np.moveaxis(np.tensordot(self.contrasts, values, axes=1), 0, -1)

    def linearised_error(self) -> StandardErrors | None:
        delta = self.q_function.delta_method(self.fits, self.cov_type)
        if delta is None:
            return None
        variances = [delta.variances(piece.terms, self.contrasts) for piece in self.split(PIECE)]
        return StandardErrors(np.sqrt(np.vstack(variances)), self.degrees_of_freedom)

    def split(self, patients: int) -> Iterator["QContrasts"]:
        for start in range(0, max(self.shape[0], 1), patients):
            yield replace(self, terms=take(self.terms, slice(start, start + patients)))
