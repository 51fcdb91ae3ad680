"""Summaries: DataFrames first, with text, HTML and LaTeX as views of them."""

import html
import re
import textwrap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
import pandas as pd

from iqlearn.common import check_choice

# Columns that are not in the units of their row.
Format = Literal["pvalue", "ratio", "percent"]
Formats = Mapping[Hashable, Format]
# statsmodels' headings for the columns of ``Estimates.table``.
COEFFICIENT_HEADINGS = {"estimate": "coef", "se": "std err", "pvalue": "P>|t|"}

_WIDTH = 78
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"$\sim$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "\n": " ",
    # After the end of a row, LaTeX would read these as options of the line break.
    "[": "{[}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Section:
    """One table of a :class:`Summary`.

    Parameters
    ----------
    title : str
    table : DataFrame
    above, below : list of str
        Lines of text around the table.
    formats : mapping
        As in :meth:`Summary.of`.
    """

    title: str
    table: pd.DataFrame
    above: Sequence[str] = ()
    below: Sequence[str] = ()
    formats: Formats = field(default_factory=dict)


class Summary:
    """The tables that describe a fit. Printing shows them as text, and notebooks as HTML.

    Parameters
    ----------
    title : str
    sections : list of Section
    notes : list of str
        Lines of text after the last table.

    Examples
    --------
    >>> import iqlearn as iq
    >>> formulas = ["~ A1 * parent_BMI", "y ~ A1 + A2 * month4_BMI"]
    >>> fit = iq.QLearning(formulas, iq.load_dataset("weight_loss"), treatments=("A1", "A2")).fit()
    >>> fit.summary().titles
    ['Treatments', 'Stage-2 model', 'Stage-1 model', 'Model checks']
    """

    def __init__(self, title: str, sections: Sequence[Section], notes: Sequence[str] = ()) -> None:
        self._title = title
        self._sections = tuple(sections)
        self._notes = tuple(notes)

    @classmethod
    def of(
        cls, table: pd.DataFrame, title: str = "", *, formats: Formats | None = None
    ) -> "Summary":
        """Any table, such as ``fit.patient_flow()``, ready to show or export the same way.

        Parameters
        ----------
        table : DataFrame
        title : str
        formats : mapping, optional
            Marks columns as ``"pvalue"``, ``"ratio"`` or ``"percent"``. The others are printed as
            plain numbers, whatever their names.

        Returns
        -------
        Summary
        """
        for column, kind in (formats or {}).items():
            check_choice("A key of formats", column, table.columns)
            check_choice(f"The format of {column!r}", kind, get_args(Format))
        return cls("", [Section(title, table.copy(), formats=dict(formats or {}))])

    @property
    def tables(self) -> list[pd.DataFrame]:
        """The numbers at full precision, in the order shown."""
        return [section.table.copy() for section in self._sections]

    @property
    def titles(self) -> list[str]:
        """The title of each table."""
        return [section.title for section in self._sections]

    def as_text(self, digits: int = 4) -> str:
        """The summary as plain text.

        Parameters
        ----------
        digits : int
            The number of decimals.

        Returns
        -------
        str
        """
        grids = [_text_grid(_cells(section, digits)) for section in self._sections]
        width = max(_WIDTH, *(len(grid[0]) for grid in grids))

        def wrap(lines: Sequence[str]) -> list[str]:
            return [textwrap.fill(line, width, subsequent_indent="  ") for line in lines]

        lines = [self._title.center(width).rstrip()]
        for section, (header, *body) in zip(self._sections, grids, strict=True):
            lines += ["=" * width, section.title, *wrap(section.above), "-" * width]
            lines += [header.rstrip(), *(row.rstrip() for row in body)]
            lines += ["-" * width, *wrap(section.below)] if section.below else []
        return "\n".join([*lines, "=" * width, *wrap(self._notes)])

    def as_html(self, digits: int = 4) -> str:
        """The summary as an HTML fragment.

        Parameters
        ----------
        digits : int
            The number of decimals.

        Returns
        -------
        str
        """

        def paragraphs(lines: Sequence[str]) -> list[str]:
            return [f"<p>{html.escape(line)}</p>" for line in lines]

        parts = [f"<h3>{html.escape(self._title)}</h3>"] if self._title else []
        for section in self._sections:
            parts += [f"<h4>{html.escape(section.title)}</h4>"] if section.title else []
            parts += paragraphs(section.above)
            parts += [_html_table(_cells(section, digits)), *paragraphs(section.below)]
        # These classes keep a notebook's MathJax from typesetting labels with dollar signs.
        opening = '<div class="iqlearn-summary tex2jax_ignore mathjax_ignore">'
        return "\n".join([opening, *parts, *paragraphs(self._notes), "</div>"])

    def as_latex(self, digits: int = 4) -> str:
        """The summary as LaTeX that needs no package.

        Parameters
        ----------
        digits : int
            The number of decimals.

        Returns
        -------
        str
        """

        def paragraphs(lines: Sequence[str], style: str) -> list[str]:
            return [rf"\noindent{{{style} {_escape_latex(line)}\par}}" for line in lines if line]

        parts = paragraphs([self._title], r"\large\bfseries")
        for section in self._sections:
            # A minipage keeps a heading on the same page as its table.
            parts += [r"\par\bigskip\noindent\begin{minipage}{\linewidth}"]
            parts += paragraphs([section.title], r"\bfseries")
            parts += paragraphs(section.above, r"\small")
            parts += [_latex_table(_cells(section, digits))]
            parts += [*paragraphs(section.below, r"\small"), r"\end{minipage}"]
        return "\n".join([*parts, r"\par\bigskip", *paragraphs(self._notes, r"\small")])

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()


@dataclass(frozen=True)
class _Cells:
    """A table as text, header first. The first ``stubs`` columns are the index."""

    rows: list[list[str]]
    stubs: int


def _cells(section: Section, digits: int) -> _Cells:
    table, formats = section.table, section.formats
    stubs = table.index.nlevels
    columns = [
        ["" if name is None else str(name), *map(str, table.index.get_level_values(level))]
        for level, name in enumerate(table.index.names)
    ]
    # A row's numbers share its units, so they share a notation.
    measures = table.select_dtypes(float).abs()
    sizes = measures.loc[:, [name not in formats for name in measures]].max(axis=1)
    for name, values in table.items():
        pairs = zip(values, sizes, strict=True)
        columns.append(
            [str(name), *(_format(value, formats.get(name), size, digits) for value, size in pairs)]
        )
    return _Cells([list(row) for row in zip(*columns, strict=True)], stubs)


def _format(value: object, kind: Format | None, size: float, digits: int) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if np.isnan(value):
        return ""
    if kind == "pvalue":
        return "<0.001" if value < 0.001 else f"{value:.3f}"
    if kind is not None:
        return f"{value:.1%}" if kind == "percent" else f"{value:.2f}"
    is_plain = not size > 0 or 10.0 ** (1 - digits) <= size < 1e6
    return f"{value:.{digits}f}" if is_plain else f"{value:.{max(digits - 1, 1)}e}"


def _text_grid(cells: _Cells) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells.rows, strict=True)]
    spare = max(0, _WIDTH - sum(widths) - 2 * (len(widths) - 1)) // (len(widths) - cells.stubs)
    return [
        "  ".join(
            cell.ljust(width) if position < cells.stubs else cell.rjust(width + min(spare, 6))
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells.rows
    ]


def _html_table(cells: _Cells) -> str:
    def row(values: list[str], is_header: bool) -> str:
        parts = []
        for position, value in enumerate(values):
            is_stub = position < cells.stubs
            tag = "th" if is_header or is_stub else "td"
            style = f"text-align: {'left' if is_stub else 'right'}; padding: 0.15em 0.6em"
            parts.append(f'<{tag} style="{style}">{html.escape(value)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    body = "\n".join(row(values, False) for values in cells.rows[1:])
    return (
        f"<table>\n<thead>{row(cells.rows[0], True)}</thead>\n<tbody>\n{body}\n</tbody>\n</table>"
    )


def _latex_table(cells: _Cells) -> str:
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in cells.rows)
    alignment = "l" * cells.stubs + "r" * (len(cells.rows[0]) - cells.stubs)
    is_wide = len(_text_grid(cells)[0]) > _WIDTH
    size = r"\scriptsize\setlength{\tabcolsep}{3pt}" if is_wide else r"\small"
    opening = rf"\smallskip\noindent{{{size}\begin{{tabular}}{{{alignment}}}"
    closing = r"\end{tabular}}\par\smallskip"
    return "\n".join([opening, r"\hline", header, r"\hline", *body, r"\hline", closing])


def _escape_latex(text: str) -> str:
    escaped = text.translate(str.maketrans(_LATEX)).replace("--", "-{}-")
    return re.sub(r"(?<![^\s(])-(?=\d)", "$-$", escaped)
