"""What an interval is for: a regression's coefficients, or contrasts of patients' Q-values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core.coreset import Coreset
from iqlearn.core.distributions import probability_limits
from iqlearn.core.error_models import ErrorModel, JointErrorModel, StandardErrors
from iqlearn.core.regression_steps import RegressionStep
from iqlearn.core.sandwich import PIECE, coefficient_covariance, small_sample_error
from iqlearn.core.steps import Fits
from iqlearn.core.support import Support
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

    @abstractmethod
    def on(self, coreset: Coreset) -> "Estimand":
        """The same estimand, of a large trial's few rows."""

    @property
    def parts(self) -> Sequence["Estimand"]:
        """That of each imputation; without any, itself."""
        return (self,)

    @property
    def spread(self) -> Array:
        """(parts, *shape): that of Rubin's rules."""
        return np.zeros((1, *self.shape))

    def draw_errors(self, size: int, rng: np.random.Generator) -> Array | None:
        """(size, *shape): joint draws of the linearised errors, if their covariances are known."""
        return None

    def of_interest(self, errors: Array) -> Array:
        """Of some draws of its errors, those that a band must hold."""
        return errors

    def intervals(self, error: ErrorModel, alpha: float) -> tuple[Array, Array, Array]:
        """The estimate, and its lower and upper limits."""
        estimate = self.estimate()
        return self.reported(estimate, *self.limits(estimate, error, alpha))

    def limits(self, estimate: Array, error: ErrorModel, alpha: float) -> tuple[Array, Array]:
        return error.limits(estimate, alpha)

    def reported(self, estimate: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
        """From the scale on which errors are found, to that of the results."""
        return estimate, lower, upper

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

    def on(self, coreset: Coreset) -> "Coefficients":
        return replace(self, fits=coreset.fits, step=coreset.restrict(self.step))

    def linearised_error(self) -> JointErrorModel | None:
        arguments, kept = (self.step, self.fits, self.cov_type), self.step.sample.solver.kept
        error = small_sample_error(*arguments) or coefficient_covariance(*arguments)
        return error and error.combined(np.eye(len(kept))[kept])


@dataclass(frozen=True)
class QContrasts(Estimand):
    """For each patient, the combinations ``contrasts`` (quantities, J) of the Q-values.

    Those have ``bounds`` if they are probabilities, means of two values, or restricted times.
    """

    q_function: QFunction
    terms: Terms
    contrasts: Array
    bounds: Support | None = None
    is_probability: bool = False

    @property
    def is_effect(self) -> bool:
        return bool((self.contrasts < 0).any())

    @property
    def steps(self) -> Sequence[RegressionStep]:
        return self.q_function.steps

    @property
    def shape(self) -> tuple[int, int]:
        return len(next(iter(self.terms.values())).covered), len(self.contrasts)

    def evaluate(self, fits: Fits) -> Array:
        values = self.q_function.link.link(self.q_function.predictor(fits).q_values(self.terms))
        combined = self.contrasts @ values.reshape(len(values), -1)
        return combined.reshape(len(combined), *values.shape[1:]).transpose(1, 2, 0)

    def on(self, coreset: Coreset) -> "QContrasts":
        return replace(self, fits=coreset.fits, q_function=coreset.restrict(self.q_function))

    def draw_errors(self, size: int, rng: np.random.Generator) -> Array | None:
        delta = self.q_function.delta_method(self.fits, self.cov_type)
        return delta.draw(self.terms, self.contrasts, size, rng) if delta else None

    def no_effect_share(self, fits: Fits) -> float:
        share = super().no_effect_share(fits)
        return (
            share * self.q_function.uncancelled_share(fits) if share and self.is_effect else share
        )

    def limits(self, estimate: Array, error: ErrorModel, alpha: float) -> tuple[Array, Array]:
        lower, upper = error.limits(estimate, alpha)
        if self.is_probability and np.allclose(estimate - lower, upper - estimate):
            size = self.steps[0].sample.used.sum()
            lower, upper = probability_limits(
                estimate, upper - estimate, size, alpha, self.is_effect
            )
        return lower, upper

    def reported(self, estimate: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
        if self.bounds is None:
            return estimate, lower, upper
        bounds = self.bounds - self.bounds if self.is_effect else self.bounds
        return bounds.confine(estimate, lower, upper)

    def linearised_error(self) -> StandardErrors | None:
        delta = self.q_function.delta_method(self.fits, self.cov_type)
        if delta is None:
            return None
        df = self.degrees_of_freedom
        pieces = [delta.errors(piece.terms, self.contrasts, df) for piece in self.split(PIECE)]
        freedom = np.vstack([each.df for each in pieces]) if np.ndim(pieces[0].df) else df
        return StandardErrors(np.vstack([each.errors for each in pieces]), freedom)

    def split(self, patients: int) -> Iterator["QContrasts"]:
        for start in range(0, max(self.shape[0], 1), patients):
            yield replace(self, terms=take(self.terms, slice(start, start + patients)))
