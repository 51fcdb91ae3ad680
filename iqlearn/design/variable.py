"""Evaluating one variable of a formula, on training rows and on new ones."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import patsy

from iqlearn.common import Array, count, quote
from iqlearn.design.formula import Variable, alias
from iqlearn.design.functions import FUNCTIONS, Factor, as_number
from iqlearn.design.table import Table, as_categorical, recode

_OPERATORS = {
    "_and": np.logical_and,
    "_or": np.logical_or,
    "_not": np.logical_not,
    "_number": as_number,
}


def available(
    variables: Iterable[Variable], table: Table, functions: Mapping[str, Any]
) -> dict[Hashable, Array]:
    """For each column, the rows that have it or, by the branch of an ``ifelse``, do not need it."""
    masks: dict[Hashable, Array] = {}
    for variable in variables:
        for name in variable.columns:
            mask = table[name].present
            if name in variable.guards and not mask.all():
                inputs = _inputs(variable, table, np.arange(len(table)))
                with _explained(variable):
                    mask = mask | ~_scope(functions).eval(
                        variable.guards[name], inner_namespace=inputs
                    )
            masks[name] = masks[name] & mask if name in masks else mask
    return masks


def complete(variables: Iterable[Variable], table: Table, functions: Mapping[str, Any]) -> Array:
    masks = available(variables, table, functions).values()
    return np.asarray(np.logical_and.reduce([np.ones(len(table), dtype=bool), *masks]))


def _scope(functions: Mapping[str, Any]) -> Any:
    return patsy.EvalEnvironment([_OPERATORS, dict(functions), FUNCTIONS])


def _inputs(variable: Variable, table: Table, rows: Array) -> dict[str, Any]:
    return {alias(i): table[name].take(rows) for i, name in enumerate(variable.columns)}


@contextmanager
def _explained(variable: Variable) -> Iterator[None]:
    try:
        # Values that come out non-finite are reported afterwards, with their count.
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        cause = error.__cause__ or error
        raise ValueError(
            f"{variable.label} cannot be computed: {str(cause).rstrip('.')}."
        ) from cause


class LearnedVariable:
    """A variable with what it learned from the training rows: means, knots and levels.

    ``levels`` is ``None`` for numbers, which then fill ``width`` columns.
    """

    def __init__(
        self, variable: Variable, table: Table, rows: Array, functions: Mapping[str, Any]
    ) -> None:
        self.variable = variable
        for name in set(variable.columns) - variable.declared_factors:
            if doubt := table[name].doubt:
                raise ValueError(f"{doubt}. If these are labels, write factor({name}).")
        if variable.code is not None:
            self._memorize(_inputs(self.variable, table, rows), functions)
        result = self._compute(table, rows)
        self.contrast = result.contrast if isinstance(result, Factor) else None
        values = self._checked(result, len(rows))
        self.levels: pd.CategoricalDtype[Any] | None = None
        if isinstance(values, pd.Categorical):
            self.levels = pd.CategoricalDtype(self._order(values, getattr(result, "levels", None)))
            self.width = len(self.levels.categories)
        else:
            self.width = values.shape[1] if values.ndim == 2 else 1
        if variable.code is not None:
            self._check_row_by_row(table, rows, values)

    def evaluate(self, table: Table, rows: Array) -> Any:
        """A float array or a Categorical, for rows without gaps."""
        return self._checked(self._compute(table, rows), len(rows))

    def _memorize(self, inputs: dict[str, Any], functions: Mapping[str, Any]) -> None:
        self._factor = patsy.EvalFactor(self.variable.code)
        self._state: dict[str, Any] = {}
        scope = _scope(functions)
        with _explained(self.variable):
            for sweep in range(self._factor.memorize_passes_needed(self._state, scope)):
                self._factor.memorize_chunk(self._state, sweep, inputs)
                self._factor.memorize_finish(self._state, sweep)

    def _compute(self, table: Table, rows: Array) -> Any:
        inputs = _inputs(self.variable, table, rows)
        if self.variable.code is None:
            return inputs[alias(0)]
        with _explained(self.variable):
            return self._factor.eval(self._state, inputs)

    def _checked(self, result: Any, size: int) -> Any:
        values = result.values if isinstance(result, Factor) else result
        if np.shape(values)[:1] != (size,):
            raise ValueError(f"{self.variable.label} must give one value for each row.")
        if not isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
            values = np.asarray(values)
        if isinstance(result, Factor) or values.dtype.kind not in "iuf":
            values = as_categorical(values)
            bad = values.codes < 0
        else:
            values = values.astype(float, copy=False)
            bad = ~np.isfinite(values).reshape(size, -1).all(axis=1)
        if bad.any():
            raise ValueError(
                f"{self.variable.label} is infinite or undefined in {count(bad.sum())}. "
                "Change the transformation, or set those values to NaN to leave them out."
            )
        return values

    def _order(self, values: "pd.Categorical[Any]", declared: Any) -> list[Any]:
        seen = list(values.categories)
        if declared is None:
            return seen
        if unlisted := [level for level in seen if level not in declared]:
            raise ValueError(f"the levels of {self.variable.label} leave out {quote(unlisted)}.")
        return [level for level in declared if level in seen]

    def _check_row_by_row(self, table: Table, rows: Array, values: Any) -> None:
        """Refuse ``x - x.mean()`` and its kind, which would be recomputed on new patients."""
        levels = None if self.levels is None else self.levels.categories

        def as_numbers(result: Any) -> Array:
            return np.asarray(result if levels is None else recode(result, levels), dtype=float)

        whole = as_numbers(values).reshape(len(rows), -1)
        probes = {0, len(rows) - 1, int(whole[:, 0].argmin()), int(whole[:, 0].argmax())}
        tolerance = 1e-9 * np.abs(whole).max()
        for probe in probes:
            try:
                alone = as_numbers(self.evaluate(table, rows[[probe]])).ravel()
                same = np.allclose(alone, whole[probe], rtol=0, atol=tolerance)
            except ValueError:
                same = False
            if not same:
                raise ValueError(
                    f"{self.variable.label} depends on the other rows, so it would change meaning "
                    "for new patients. Use center(), scale() or a fixed number instead."
                )
