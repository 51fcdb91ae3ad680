"""The names that readers see in place of columns' own."""

import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from iqlearn.formula.labels import tidy
from iqlearn.reporting.grid import Formats

# Levels of an index with these names hold columns or terms. Others hold the data's own values.
_TERM_LEVELS = ("treatment", "term", "variable")


@dataclass(frozen=True)
class DisplayNames:
    labels: Mapping[Any, str] = field(default_factory=dict)

    def __call__(self, column: Hashable) -> str:
        return self.labels.get(column, str(column))

    def joined(self, columns: Sequence[Hashable]) -> str:
        return ", ".join(map(self, columns))

    def term(self, text: Hashable) -> str:
        """In ``A1[T.b]:log(age)`` or ``site = north``, the columns but not their levels."""
        names = {str(column): label for column, label in self.labels.items()}
        if not names or str(text) in names:
            return names.get(str(text), str(text))
        columns = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        pattern = rf"(?<![\w.])({columns})(?![\w.(])|\[.*?\]| = .*|'.*?'|\".*?\""
        return re.sub(pattern, lambda found: names.get(found[1], found[0]), str(text))

    def readable(self, coefficient: Hashable) -> str:
        """For a plot: ``arm[T.b]:age`` as ``arm = b × age``."""

        def plainly(found: re.Match[str]) -> str:
            return " × " if found[0] == ":" else f" = {found[1]}"

        parts = re.split(r"(\[.*?\](?=:|$)|:)", str(coefficient))
        joints = (re.sub(r"^\[(?:T\.)?(.*)\]$|^:$", plainly, each) for each in parts[1::2])
        pairs = itertools.zip_longest(map(self.term, parts[::2]), joints, fillvalue="")
        return "".join(itertools.chain(*pairs))

    def table(self, table: pd.DataFrame, *, has_terms: bool = False) -> pd.DataFrame:
        """With its index named for display. A plain index may be one that ``has_terms``."""
        if not self.labels:
            return table
        for level, name in enumerate(table.index.names):
            if has_terms or name in _TERM_LEVELS:
                table = table.rename(index=self.term, level=level)
        return table.rename_axis([self.labels.get(name, name) for name in table.index.names])

    def annotated(
        self, table: pd.DataFrame, notes: Sequence[str] = (), formats: Formats | None = None
    ) -> pd.DataFrame:
        """A table keeps the data's names, and carries what ``Summary.of`` needs to show it."""
        table.attrs |= {"notes": list(notes), "labels": dict(self.labels)}
        table.attrs["formats"] = dict(formats or {})
        return table


def read_labels(labels: Any) -> dict[Any, str]:
    """One mapping may serve several frames, so it may name columns that this one lacks."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping) or not all(isinstance(e, str) for e in labels.values()):
        raise TypeError(f"labels must be a dict from columns to their names, not {labels!r}.")
    return {tidy(column): label for column, label in labels.items()}
