"""The functions that a formula may call, with the meanings that R gives them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import patsy

from iqlearn.common import Array


@dataclass(frozen=True)
class Factor:
    """Values that a formula declares to be labels."""

    values: Any
    contrast: Any = None
    levels: Sequence[Any] | None = None


def factor(x: Any, levels: Sequence[Any] | None = None, **others: Any) -> Factor:
    if others:
        raise ValueError("factor() takes only levels=[...]; for contrasts, write C(g, Poly)")
    return Factor(x, levels=levels)


def log(x: Array, base: float = np.e) -> Array:
    return np.asarray(np.log(x) / np.log(base))


def as_number(x: Any) -> Any:
    """R adds booleans as 0 and 1, where NumPy would take their logical or."""
    return x.astype(float) if getattr(x, "dtype", None) == np.dtype(bool) else x


class _Polynomial:
    """R's ``poly``: polynomials that are orthonormal over the training rows."""

    def memorize_chunk(self, x: Array, degree: int = 1, *, raw: bool = False) -> None:
        if not isinstance(degree, int) or not 0 < degree < len(np.unique(x)):
            raise ValueError("the degree must be a whole number below the count of distinct values")
        self.centre, self.scale = x.mean(), x.std()
        triangle = np.linalg.qr(self._powers(x, degree), mode="r")
        self.rotation = np.linalg.inv(triangle) * np.sign(np.diag(triangle))

    def memorize_finish(self) -> None:
        """Nothing is left to learn, as the rows come in one chunk."""

    def transform(self, x: Array, degree: int = 1, *, raw: bool = False) -> Array:
        if raw:
            return np.vander(x, degree + 1, increasing=True)[:, 1:]
        return np.asarray(self._powers(x, degree) @ self.rotation[:, 1:])

    def _powers(self, x: Array, degree: int) -> Array:
        return np.vander((x - self.centre) / self.scale, degree + 1, increasing=True)


class _Scale:
    """R's ``scale``, which divides by the n − 1 standard deviation; patsy's divides by n."""

    def memorize_chunk(self, x: Array, center: float = True, scale: float = True) -> None:
        self.centre = x.mean() if center is True else float(center)
        spread = np.sqrt(np.sum((x - self.centre) ** 2) / (len(x) - 1))
        self.spread = spread if scale is True else 1.0 if scale is False else scale

    def memorize_finish(self) -> None:
        """Nothing is left to learn, as the rows come in one chunk."""

    def transform(self, x: Array, center: float = True, scale: float = True) -> Array:
        return np.asarray((x - self.centre) / self.spread)


class _Center(_Scale):
    """Unlike patsy's, this takes booleans."""

    def memorize_chunk(self, x: Array, center: float = True, scale: float = False) -> None:
        super().memorize_chunk(x, center, scale)


class _BSpline:
    """patsy's B-splines, continued as straight lines beyond the range of the training rows."""

    def memorize_chunk(
        self, x: Array, df: int | None = None, knots: Any = None, **options: Any
    ) -> None:
        self.lower = options.get("lower_bound", x.min())
        self.upper = options.get("upper_bound", x.max())
        self.basis = patsy.splines.BS()
        self.basis.memorize_chunk(x, df, None if knots is None else np.atleast_1d(knots), **options)

    def memorize_finish(self) -> None:
        self.basis.memorize_finish()

    def transform(self, x: Array, *_: Any, **__: Any) -> Array:
        inside = np.clip(x, self.lower, self.upper)
        step = 1e-6 * (self.upper - self.lower)
        ends = self.basis.transform(np.array([self.lower, self.upper]))
        near = self.basis.transform(np.array([self.lower + step, self.upper - step]))
        beyond = np.column_stack([np.maximum(inside - x, 0), np.maximum(x - inside, 0)])
        return np.asarray(self.basis.transform(inside) + beyond @ (ends - near) / step)


_FROM_PATSY = ("I", "standardize", "cr", "cc", "te")
_CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
_FROM_NUMPY = ("abs", "exp", "sqrt", "log2", "log10", "log1p", "sin", "cos", "floor", "round")

FUNCTIONS: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in _FROM_PATSY + _CONTRASTS},
    **{name: getattr(np, name) for name in _FROM_NUMPY},
    "np": np,
    "C": Factor,
    "factor": factor,
    "log": log,
    "ifelse": np.where,
    "pmin": lambda *columns: functools.reduce(np.minimum, columns),
    "pmax": lambda *columns: functools.reduce(np.maximum, columns),
    "center": patsy.stateful_transform(_Center),
    "bs": patsy.stateful_transform(_BSpline),
    "poly": patsy.stateful_transform(_Polynomial),
    "scale": patsy.stateful_transform(_Scale),
}

_SPLINE = 'cr(x, df=4, constraints="center")'
# R spellings that are not supported, each with one that is.
INSTEAD = {
    "%in%": 'np.isin(x, ["a", "b"]) for membership, or a:b for nesting',
    "%%": "I(x % 2)",
    "%/%": "I(x // 2)",
    "c": "a list, such as [1, 2]",
    "ns": _SPLINE,
    "s": _SPLINE,
    "rcs": _SPLINE,
    "relevel": 'C(g, Treatment("reference"))',
    "ordered": "C(g, Poly)",
    "interaction": "a:b",
    "cut": "factor(np.digitize(x, [10, 20]))",
    "as.numeric": "the column alone, once pd.to_numeric has converted it",
    "as.character": "factor(x)",
    "::": "the function without its package",
    "NA": "a column made beforehand, with NaN for its gaps",
    "contr.sum": "C(g, Sum)",
    "contr.poly": "C(g, Poly)",
    "contr.helmert": "C(g, Helmert)",
    "contr.treatment": "C(g, Treatment)",
    "as.integer": "floor(x)",
    "ceiling": "np.ceil(x)",
    "mean": "center(x)",
    "sd": "scale(x)",
    "min": "pmin(x, 0)",
    "max": "pmax(x, 0)",
    "offset": "the offset into the outcome, as in I(y - x) ~ ...",
    "is.na": 'a column made beforehand, such as data["x"].isna()',
}
