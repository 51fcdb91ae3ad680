"""The normal and t laws, from scipy.special: scipy.stats is slow to import."""

from typing import Any

import numpy as np
from scipy import special

from iqlearn.common import Array, check_alpha


def normal_pdf(z: Array) -> Array:
    """Infinite values are allowed."""
    return np.asarray(np.exp(-0.5 * np.minimum(np.abs(z), 40) ** 2) / np.sqrt(2 * np.pi))


def t_critical(df: Any, alpha: float) -> Any:
    """The multiple of a standard error that gives a two-sided interval."""
    check_alpha(alpha)
    return special.stdtrit(df, 1 - alpha / 2)


def t_pvalue(df: Any, ratio: Any) -> Any:
    """Two-sided."""
    return 2 * special.stdtr(df, -np.abs(ratio))
