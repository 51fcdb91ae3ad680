"""The user's frame, read column by column into numbers or labels, always by position."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np
import pandas as pd

from iqlearn.common import Array, count, quote

_NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_GAP_MARKERS = {"", ".", "?", "na", "n/a", "nan", "null", "#n/a", "#value!", "#div/0!"}
_NUMBER = re.compile(r"[<>≤≥~$€£'(]?=?\s*[-+−]?[\d.,'’\s]*\d\.?(e[-+]?\d+)?\s*[%)]?")
# Past this many labels, text such as "31.5 kg" or "2024-01-03" is a measurement, not a group.
_MANY_LABELS = 20


@dataclass(frozen=True)
class Column:
    """Floats with NaN for gaps (numbers and booleans), or a Categorical (labels).

    ``doubt`` says why labels may not be meant as labels. ``factor()`` overrules it.
    """

    kind: Literal["number", "boolean", "label"]
    values: Any
    doubt: str | None = None

    @cached_property
    def present(self) -> Array:
        return np.asarray(pd.notna(self.values))

    def take(self, rows: Array) -> Any:
        """The values of rows without gaps."""
        values = self.values[rows]
        return values.astype(bool) if self.kind == "boolean" else values

    @cached_property
    def labels(self) -> "pd.Categorical[Any]":
        if self.kind == "label":
            return pd.Categorical(self.values)
        labels = as_categorical(self.values)
        return labels.rename_categories(bool) if self.kind == "boolean" else labels


class Table:
    """A frame whose columns are checked when first used.

    New patients pass the training table as ``like``, so that their columns are read the same way.
    A pickle keeps only the columns in use, unless ``keep_unused`` is set.
    """

    def __init__(
        self, frame: pd.DataFrame, *, like: "Table | None" = None, keep_unused: bool = False
    ) -> None:
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(
                f"Patients must come as a pandas DataFrame, not as {type(frame).__name__}. "
                "For one patient, use data.iloc[[i]] or pd.DataFrame([{...}])."
            )
        self._frame = frame.copy() if like is None else frame
        self.like = like
        self.keep_unused = keep_unused
        self._columns: dict[Hashable, Column] = {}
        self._in_use: set[Hashable] = set()

    @property
    def frame(self) -> pd.DataFrame:
        return self._frame

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, name: Hashable) -> Column:
        if name not in self._columns:
            column = self._read(name)
            if self.like is not None:
                column = _conform(name, column, self.like[name])
            self._columns[name] = column
            self.keep([name])
        return self._columns[name]

    def __getstate__(self) -> dict[str, Any]:
        kept = self.frame.columns.isin(self._in_use) | self.keep_unused
        frame = self.frame.loc[:, kept]
        return {**vars(self), "_frame": frame, "occupied": self.occupied, "_columns": {}}

    def keep(self, names: Iterable[Hashable]) -> None:
        """Mark columns as needed after a pickle round trip."""
        self._in_use.update(names)

    @cached_property
    def occupied(self) -> Array:
        """Rows that are not wholly empty."""
        return np.asarray(self.frame.notna().to_numpy().any(axis=1))

    def complete(self, names: Iterable[Hashable]) -> Array:
        complete = np.ones(len(self), dtype=bool)
        for name in names:
            complete &= self[name].present
        return complete

    def _read(self, name: Hashable) -> Column:
        return _read(name, self.series(name))

    def series(self, name: Any) -> "pd.Series[Any]":
        if name not in self.frame.columns:
            raise ValueError(unknown_column(name, self.frame.columns))
        series = self.frame[name]
        if isinstance(series, pd.DataFrame):
            raise ValueError(f"{series.shape[1]} columns are named {name!r}. Rename or drop one.")
        return cast("pd.Series[Any]", series)


class StageTable(Table):
    """What one stage sees of a table. Other ``rows`` are blank, whatever they hold."""

    def __init__(
        self, whole: Table, rows: Array, replaced: dict[Hashable, Column], like: Table | None
    ) -> None:
        self.like, self._whole, self._rows, self._replaced = like, whole, rows, replaced
        self._columns = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_columns": {}}

    @property
    def frame(self) -> pd.DataFrame:
        return self._whole.frame

    @cached_property
    def occupied(self) -> Array:
        return self._whole.occupied

    def keep(self, names: Iterable[Hashable]) -> None:
        self._whole.keep(names)

    def _read(self, name: Hashable) -> Column:
        if name in self._replaced:
            return self._replaced[name]
        whole = self._whole.series(name)
        # Going through positions keeps booleans and integers from turning into objects.
        column = _read(name, whole.iloc[self._rows])
        if column.doubt and pd.api.types.infer_dtype(whole) in ("string", "mixed", "mixed-integer"):
            numbers = pd.to_numeric(whole, errors="coerce")
            is_text = (numbers.isna() & whole.notna()).to_numpy()
            # A marker such as "n/a" in the other rows is what made pandas read numbers as text.
            if is_text.any() and not is_text[self._rows].any():
                column = _read(name, numbers.iloc[self._rows])
        positions = np.where(self._rows, np.cumsum(self._rows) - 1, -1)
        values = pd.api.extensions.take(column.values, positions, allow_fill=True)
        return Column(column.kind, values, column.doubt)


def unknown_column(name: Hashable, columns: Iterable[Hashable]) -> str:
    by_spelling = {str(column).strip().casefold(): column for column in columns}
    close = difflib.get_close_matches(str(name).casefold(), by_spelling, n=1)
    if close:
        return f"the data have no column {name!r}. Did you mean {by_spelling[close[0]]!r}?"
    message = f"the data have no column {name!r}. They have {quote(by_spelling.values(), most=12)}."
    is_misread = len(by_spelling) == 1 or "unnamed: 1" in by_spelling
    return message + " If they come from a file, check its sep= and header rows." * is_misread


def as_categorical(values: Any) -> "pd.Categorical[Any]":
    """Labels in use, in Categorical order or else sorted. Whole floats become integers."""
    labels = pd.Categorical(values)
    seen = np.bincount(labels.codes[labels.codes >= 0], minlength=len(labels.categories))
    if not seen.all():
        labels = labels.remove_unused_categories()
    levels = labels.categories
    if levels.dtype.kind == "f" and all(level.is_integer() for level in levels):
        return labels.rename_categories(int)
    return labels


def _read(name: Hashable, series: "pd.Series[Any]") -> Column:
    if isinstance(series.dtype, pd.CategoricalDtype):
        labels = as_categorical(series.array)
        _check_spellings(name, labels.categories)
        # Choosing the dtype declares a factor, but read_csv(dtype="category") makes them too.
        levels = labels.categories
        is_odd = len(levels) > _MANY_LABELS or levels.isin(["", " ", "."]).any()
        is_text = levels.inferred_type == "string"
        return Column("label", labels, _doubt(name, labels) if is_text and is_odd else None)
    inferred = pd.api.types.infer_dtype(series, skipna=True)
    present = np.asarray(pd.notna(series.array))
    if inferred in _NUMERIC or inferred == "boolean" or not present.any():
        values = np.full(len(series), np.nan)
        values[present] = series.array[present].to_numpy(dtype=float)
        if infinite := np.isinf(values).sum():
            raise ValueError(
                f"{name!r} is infinite in {count(infinite)}. Correct them, or set them to NaN."
            )
        return Column("boolean" if inferred == "boolean" else "number", values)
    codes, uniques = pd.factorize(series)
    # Mixed types have no order, so they are compared as the text they print as.
    cells = [str(cell) if inferred.startswith("mixed") else cell for cell in uniques]
    distinct = pd.Categorical(cells)
    labels = distinct.take(codes, allow_fill=True)
    _check_spellings(name, labels.categories)
    if inferred == "string" or inferred.startswith("mixed"):
        return Column("label", labels, _doubt(name, labels))
    doubt = f"{name!r} holds {inferred} values. Convert them to numbers, such as days from entry"
    return Column("label", labels, doubt)


def _check_spellings(name: Hashable, levels: Iterable[object]) -> None:
    spellings = defaultdict(list)
    for level in levels:
        if isinstance(level, str) and level.strip():
            plain = " ".join(unicodedata.normalize("NFKC", level).casefold().split())
            spellings[plain.rstrip(".") or plain].append(level)
    clashes = [quote(group) for group in spellings.values() if len(group) > 1]
    if clashes:
        raise ValueError(
            f"{name!r} has labels that differ only in case or spaces, or look alike: "
            f"{'; '.join(clashes[:6])}. Spell each one way, for instance with "
            ".str.strip().str.lower()."
        )


def _doubt(name: Hashable, labels: "pd.Categorical[Any]") -> str | None:
    cells = pd.Series(labels.categories, dtype=object)
    rows = np.bincount(labels.codes[labels.codes >= 0], minlength=len(cells))
    plain = cells.str.strip().str.casefold()
    marker = plain.isin(_GAP_MARKERS).to_numpy()
    pattern = _NUMBER.pattern + (".*" if len(cells) > _MANY_LABELS else "")
    number = plain.str.fullmatch(pattern).to_numpy(dtype=bool)
    if number.any() and 2 * rows[number].sum() >= rows[~marker].sum():
        bad = pd.to_numeric(cells, errors="coerce").isna().to_numpy()
        bad = bad if bad.any() else number
        return (
            f"{name!r} looks like numbers but holds text, such as {quote(cells[bad])} "
            f"({count(rows[bad].sum())}). Read it with na_values= or decimal=, or convert it "
            "with pd.to_numeric"
        )
    if marker.any():
        return (
            f"{name!r} holds {quote(cells[marker])} in {count(rows[marker].sum())}, which looks "
            "like a missing value. Read it with na_values=, or replace it with NaN"
        )
    return None


def _conform(name: Hashable, column: Column, training: Column) -> Column:
    if training.kind == "label":
        return Column("label", match_levels(name, column.labels, training.values.dtype))
    if column.kind == "label":
        levels = column.values.categories
        if pd.api.types.infer_dtype(levels) not in {*_NUMERIC, "boolean"}:
            raise ValueError(
                f"{name!r} held {training.kind}s in the fit, but now holds {quote(levels)}. "
                f"Convert it to {training.kind}s."
            )
        column = Column("number", np.asarray(column.values, dtype=float))
    if training.kind == "boolean" and not np.isin(column.values[column.present], (0, 1)).all():
        raise ValueError(f"{name!r} held True and False in the fit, but now holds other numbers.")
    return Column(training.kind, column.values)


def recode(labels: "pd.Categorical[Any]", levels: Iterable[Hashable]) -> Array:
    """Each label's position among ``levels``; −1 if it is missing or not among them."""
    position = {level: index for index, level in enumerate(levels)}
    return np.take([position.get(level, -1) for level in labels.categories] + [-1], labels.codes)


def match_levels(
    name: Hashable, labels: "pd.Categorical[Any]", seen: "pd.CategoricalDtype[Any]"
) -> "pd.Categorical[Any]":
    """Put labels on the levels of the fit, refusing any other."""
    codes = recode(labels, seen.categories)
    unseen = (codes < 0) & (labels.codes >= 0)
    if unseen.any():
        raise ValueError(
            f"{name!r} is {quote(labels[unseen].remove_unused_categories().categories)} in "
            f"{count(unseen.sum())}, which the fit never saw. It knows {quote(seen.categories)}."
        )
    return pd.Categorical.from_codes(codes, dtype=seen)
