"""From terms to design matrices, the same way for training rows and new patients."""

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import patsy

from iqlearn.common import Array, count
from iqlearn.design.formula import Term, Variable, variables_of
from iqlearn.design.table import Table, match_levels, recode
from iqlearn.design.variable import LearnedVariable, complete

NOT_RANDOMISED = "not randomised"
MAX_LEVELS = 2_000
MAX_CELLS = 200_000_000


class Encoder:
    """Builds one matrix for each list of terms, as learned from ``table`` at ``rows``.

    ``treatments`` maps each treatment to its labels, so that every formula codes it alike.
    """

    def __init__(
        self,
        term_lists: Sequence[Sequence[Term]],
        table: Table,
        rows: Array,
        functions: Mapping[str, Any],
        treatments: Mapping[Hashable, Sequence[Hashable]],
    ) -> None:
        self._arguments = (term_lists, table, rows, functions, treatments)
        terms = [term for terms in term_lists for term in terms]
        self._functions = functions
        positions = np.flatnonzero(rows)
        self._variables: dict[str, LearnedVariable | _CodedTreatment] = {}
        self._parsed = variables_of(terms)
        for variable in self._parsed:
            if variable.label in self._variables:
                raise ValueError(f"two different terms are both called {variable.label!r}.")
            if variable.code is None and variable.columns[0] in treatments:
                self._variables[variable.label] = _CodedTreatment(
                    variable, treatments[variable.columns[0]], table, positions
                )
            else:
                self._variables[variable.label] = LearnedVariable(
                    variable, table, positions, functions
                )
        self._check_size(terms, len(table), len(positions))
        self._designs = self._plan(term_lists, table, positions[:1])
        self.names: list[list[str]] = [design.column_names for design in self._designs]

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # patsy's objects do not pickle, so they are learned again from the same rows.
        return Encoder, self._arguments

    def encode(self, table: Table, among: Array | bool = True) -> tuple[list[Array], Array]:
        """The matrices, and which rows they cover; the other rows are zero.

        A level that the fit never saw is an error for new patients. A training row can hold one
        only if the fit left it out, and then it is not covered.
        """
        covered = complete(self._parsed, table, self._functions) & among
        rows = np.flatnonzero(covered)
        matrices = [np.zeros((len(table), len(names)), order="F") for names in self.names]
        if not len(rows):
            return matrices, covered
        values = {}
        for label, variable in self._variables.items():
            value = variable.evaluate(table, rows)
            if variable.levels is None:
                values[label] = value.reshape(len(rows), -1)
            elif table.like is not None:
                values[label] = match_levels(label, value, variable.levels).codes
            else:
                values[label] = recode(value, variable.levels.categories)
                covered[rows] &= values[label] >= 0
        target = slice(None) if len(rows) == len(table) else rows
        for matrix, design in zip(matrices, self._designs, strict=True):
            for position, column in enumerate(_columns(design, values)):
                matrix[target, position] = column
            matrix[~covered] = 0
        return matrices, covered

    def uses(self, columns: Collection[Hashable]) -> Array:
        """Which columns of the first matrix involve any of these columns of the data."""
        labels = {
            each.label for each in self._parsed if any(name in columns for name in each.columns)
        }
        found = np.zeros(len(self.names[0]), dtype=bool)
        for term, positions in self._designs[0].term_slices.items():
            found[positions] = any(factor.name() in labels for factor in term.factors)
        return found

    def is_factor(self, column: Hashable) -> bool:
        """Whether the column holds levels, between which there is nothing to predict."""
        return any(column in variable.declared_factors for variable in self._parsed)

    @property
    def most_levels(self) -> int:
        return max((v.width for v in self._variables.values() if v.levels is not None), default=0)

    def largest_factor(self) -> str:
        """A hint for a design with too many columns; empty if no factor is to blame."""
        if self.most_levels < 5:
            return ""
        label = next(
            name for name, each in self._variables.items() if each.width == self.most_levels
        )
        return (
            f" {label!r} is a factor with {self.most_levels:,} levels: leave it out if it "
            "identifies patients, or else merge levels."
        )

    def _check_size(self, terms: list[Term], rows: int, used: int) -> None:
        for label, variable in self._variables.items():
            if variable.levels is not None and variable.width < 2:
                raise ValueError(
                    f"{label!r} is {variable.levels.categories.tolist()[0]!r} in all "
                    f"{count(used)} used, so its effect cannot be estimated. Leave it out."
                )
        widths = [math.prod(self._variables[each.label].width for each in term) for term in terms]
        if max(widths, default=0) > MAX_LEVELS or rows * sum(widths) > MAX_CELLS:
            raise ValueError(
                f"the design is too large to build: about {sum(widths):,} columns for "
                f"{count(rows)}. The limit is {MAX_LEVELS:,} columns a term and {MAX_CELLS:,} "
                f"cells in all.{self.largest_factor()}"
            )

    def _plan(self, term_lists: Sequence[Sequence[Term]], table: Table, row: Array) -> list[Any]:
        """Let patsy choose and name the columns, from one example row."""
        example = {}
        for label, variable in self._variables.items():
            if variable.levels is None:
                example[label] = variable.evaluate(table, row)
            else:
                levels = variable.levels.categories.tolist()
                example[label] = patsy.builtins.C(levels[:1], variable.contrast, levels)
        lookups = [
            [patsy.Term([patsy.LookupFactor(each.label) for each in term]) for term in terms]
            for terms in term_lists
        ]
        try:
            return list(patsy.design_matrix_builders(lookups, lambda: iter([example]), eval_env=0))
        except patsy.PatsyError as error:
            raise ValueError(f"{error.message}.") from None


def _columns(design: Any, values: Mapping[str, Array]) -> Iterator[Array | float]:
    """The columns that patsy planned. Its own builder copies each input, and fills by rows."""
    for subterm in itertools.chain.from_iterable(design.term_codings.values()):
        parts = []
        for factor in subterm.factors:
            coding, value = subterm.contrast_matrices.get(factor), values[factor.name()]
            parts.append(value.T if coding is None else coding.matrix.T[:, value])
        # In patsy's order, the first factor varies fastest.
        for combination in itertools.product(*reversed(parts)):
            yield functools.reduce(np.multiply, combination) if combination else 1.0


class _CodedTreatment:
    """An earlier treatment as a covariate: −1 and +1, or a factor if it has more levels.

    Patients who were not randomised at its stage are coded 0, or are one more level.
    """

    contrast = None

    def __init__(
        self, variable: Variable, labels: Sequence[Hashable], table: Table, rows: Array
    ) -> None:
        self._name = variable.columns[0]
        self._labels = pd.CategoricalDtype([*labels, NOT_RANDOMISED])
        self.levels, self.width = None, 1
        if len(labels) != 2:
            self.levels = self._read(table, rows).remove_unused_categories().dtype
            self.width = len(self.levels.categories)

    def evaluate(self, table: Table, rows: Array) -> Any:
        labels = self._read(table, rows)
        return np.array([-1.0, 1.0, 0.0])[labels.codes] if self.levels is None else labels

    def _read(self, table: Table, rows: Array) -> Any:
        return match_levels(self._name, table[self._name].labels[rows], self._labels)
