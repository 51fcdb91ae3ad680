"""Steps whose regression is any scikit-learn regressor. They refit one weight vector at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from iqlearn.common import Array
from iqlearn.core.features import Features, Sample
from iqlearn.core.steps import Fit, Fits, Response, Step
from iqlearn.regimes.iq.q_function import VarianceFit, VarianceStep


def seeded_clone(model: Any) -> Any:
    """An unfitted copy, with a fixed seed wherever the user left it open."""
    from sklearn.base import clone

    model = clone(model)
    unseeded = [
        k for k, v in model.get_params().items() if k.endswith("random_state") and v is None
    ]
    return model.set_params(**dict.fromkeys(unseeded, 0))


def takes_weights(model: Any) -> bool:
    from sklearn.utils.validation import has_fit_parameter

    return bool(has_fit_parameter(model, "sample_weight"))


@dataclass(frozen=True, eq=False)
class Regressor:
    """``rows`` are the rows in use, in a fixed order, and ``folds`` holds the fold of each.

    A patient's copies in a resample share a fold, so none is predicted from itself.
    """

    model: Any
    sample: Sample
    rows: Array
    folds: Array
    first_column: int
    n_jobs: int | None

    def train(self, weights: Array, response: Array) -> list[Any]:
        return self._each(_train, weights, response)

    def held_out(self, weights: Array, response: Array) -> Array:
        """(B, n) predictions, each from a model that did not see that row."""
        predictions = np.zeros(weights.shape)
        predictions[:, self.rows] = self._each(_held_out, weights, response, self.folds)
        return predictions

    def predict(self, models: Sequence[Any], features: Features) -> Array:
        arms, size = range(len(features.coding)), len(features.covered)
        if not size:
            return np.empty((len(arms), len(models), 0))
        matrix = np.vstack([features.matrix(arm) for arm in arms])[:, self.first_column :]
        return np.stack(
            [model.predict(matrix).reshape(len(arms), size) for model in models], axis=1
        )

    def _each(self, task: Any, weights: Array, response: Array, *arguments: Array) -> list[Any]:
        from joblib import Parallel, delayed

        matrix = self.sample.features.matrix(self.sample.arms)[self.rows, self.first_column :]
        pairs = zip(
            np.broadcast_to(response, weights.shape)[:, self.rows],
            weights[:, self.rows],
            strict=True,
        )
        tasks = (delayed(task)(self.model, matrix, y, counts, *arguments) for y, counts in pairs)
        return list(Parallel(n_jobs=self.n_jobs if len(weights) > 1 else 1)(tasks))


def _train(model: Any, matrix: Array, y: Array, weights: Array) -> Any:
    if takes_weights(model) and not np.array_equal(weights, np.rint(weights)):
        rows = np.flatnonzero(weights)
        return seeded_clone(model).fit(matrix[rows], y[rows], sample_weight=weights[rows])
    rows = np.repeat(np.arange(len(y)), np.rint(weights).astype(int))
    return seeded_clone(model).fit(matrix[rows], y[rows])


def _held_out(model: Any, matrix: Array, y: Array, weights: Array, folds: Array) -> Array:
    predictions = np.empty(len(y))
    for fold in np.unique(folds):
        trained = _train(model, matrix, y, weights * (folds != fold))
        predictions[folds == fold] = np.ravel(trained.predict(matrix[folds == fold]))
    return predictions


def _without_coefficients(response: Array, stack: int, models: Sequence[Any] = ()) -> Fit:
    return Fit(response, np.zeros((stack, 1)), np.zeros(stack, dtype=bool), models=models)


@dataclass(frozen=True, eq=False)
class FlexibleStep(Step):
    """Its fitted values are out of fold, since a flexible model's own residuals are too small."""

    response: Response
    regressor: Regressor
    is_batched = False

    @property
    def inputs(self) -> Sequence[Step]:
        return self.response.inputs

    def fit(self, fits: Fits) -> Fit:
        response = self.response.value(fits)
        return _without_coefficients(
            response, len(fits.weights), self.regressor.train(fits.weights, response)
        )

    def fitted(self, fits: Fits) -> Array:
        return fits[self._held_out].response.copy()

    def predict(self, fits: Fits, features: Features) -> Array:
        return self.regressor.predict(fits[self].models, features)

    @cached_property
    def _held_out(self) -> Step:
        return _HeldOutStep(self.sample, self)


@dataclass(frozen=True, eq=False)
class _HeldOutStep(Step):
    """A step of its own, so that it is computed only when wanted, and then once."""

    of: FlexibleStep

    def fit(self, fits: Fits) -> Fit:
        predictions = self.of.regressor.held_out(fits.weights, fits[self.of].response)
        return _without_coefficients(predictions, len(fits.weights))


@dataclass(frozen=True, eq=False)
class FlexibleVarianceStep(VarianceStep):
    """Its one coefficient is the shift."""

    regressor: Regressor
    is_batched = False

    def fitted(self, fits: Fits) -> Array:
        fit = cast(VarianceFit, fits[self])
        return np.asarray((fit.unshifted + fit.coef) * self.sample.used)

    def predict(self, fits: Fits, features: Features) -> Array:
        return np.asarray(self.regressor.predict(fits[self].models, features) + fits[self].coef)

    def _regress(self, weights: Array, log_square: Array) -> tuple[Fit, Array]:
        fit = _without_coefficients(log_square, len(weights))
        models = self.regressor.train(weights, log_square)
        return replace(fit, models=models), self.regressor.held_out(weights, log_square)
