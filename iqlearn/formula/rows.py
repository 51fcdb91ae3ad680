"""Which rows a regression uses, and whether they can support its terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from iqlearn.common import Array, count, quote
from iqlearn.core.least_squares import LeastSquares
from iqlearn.formula.encoder import Encoder
from iqlearn.formula.table import Table
from iqlearn.formula.terms import Variable
from iqlearn.formula.variable import available


def settle_rows(
    table: Table, needs: Mapping[str, Array], among: Array | bool = True
) -> tuple[Array, dict[str, int]]:
    """The rows that meet every need, and how many each need was the first to rule out."""
    used = table.occupied & among
    left_out = {}
    for reason, met in needs.items():
        if lost := int((used & ~met).sum()):
            left_out[reason] = lost
        used &= met
    if not used.any():
        raise ValueError(f"no row is left to fit ({_describe_left_out(left_out)}).")
    return used, left_out


def describe_rows(used: int, left_out: Mapping[str, int]) -> str:
    return f"{count(used)} used" + (
        f" (left out, {_describe_left_out(left_out)})" if left_out else ""
    )


def _describe_left_out(left_out: Mapping[str, int]) -> str:
    return "; ".join(f"{reason}: {rows:,}" for reason, rows in left_out.items())


def present_rows(
    variables: Sequence[Variable],
    table: Table,
    functions: Mapping[str, Any],
    missing: str,
    among: Array | bool = True,
) -> dict[str, Array]:
    """For each column, the rows that have it, keyed by the reason for leaving out the rest."""
    masks = available(variables, table, functions)
    for name, mask in masks.items() if missing == "raise" else ():
        if gaps := (table.occupied & among & ~mask).sum():
            raise ValueError(
                f"{name!r} is missing in {count(gaps)}. Fill them in, or pass missing='drop'."
            )
    return {f"{name} missing": mask for name, mask in masks.items()}


def check_enough_rows(
    names: Sequence[str],
    used: Array,
    left_out: Mapping[str, int],
    encoder: Encoder,
    remedy: str = "fewer terms",
) -> None:
    if not names:
        raise ValueError("the formula has no terms.")
    if used.sum() <= len(names):
        raise ValueError(
            f"too few rows: {describe_rows(used.sum(), left_out)} for {len(names):,} coefficients."
            + (encoder.largest_factor() or f" Use {remedy}.")
        )


def prepare_solver(
    design: Array,
    used: Array,
    names: Sequence[str],
    weights: Array | None = None,
    may_alias: Array | None = None,
) -> LeastSquares:
    """The solver for a design, or an error that names a redundant column.

    A redundancy is allowed if it involves one of the columns that ``may_alias`` marks.
    """
    if not np.isfinite(design).all():
        overflowing = np.array(names)[~np.isfinite(design).all(axis=0)].tolist()
        raise ValueError(f"{quote(overflowing)} is too large to compute. Rescale its columns.")
    solver = LeastSquares(design, used, weights)
    for column, partners in solver.aliased.items():
        if may_alias is None or not may_alias[[column, *partners]].any():
            cause = (
                f"collinear with {quote(names[each] for each in partners)}" if partners else "zero"
            )
            hint = ' Beside an intercept, cr() needs constraints="center".' * (
                "cr(" in names[column]
            )
            raise ValueError(
                f"{names[column]!r} is {cause} in the {count(used.sum())} used, so its effect "
                f"cannot be estimated. Leave out that term, or merge rare levels.{hint}"
            )
    return solver
