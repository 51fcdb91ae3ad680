"""Online debiasing of the LASSO, through a least-squares refit on its support."""

import math
import warnings
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from iqlearn.common import Array, progress_bar
from iqlearn.estimators.debiasing import LinearEstimate
from iqlearn.numerics.nodewise import Nodewise

_DIRECTION_CELLS = 2**16


@dataclass(frozen=True)
class LassoFit:
    """``lasso`` covers every column. The rest covers those wanted, with why any has no estimate."""

    lasso: Array
    selected: int
    debiased: LinearEstimate
    constant: Array
    confounded: Array
    unscored: Array


def fit_debiased_lasso(
    design: Array, y: Array, ends: Array | None, wanted: Array, has_intercept: bool
) -> LassoFit:
    """An intercept is the first column. It can be wanted only together with all the others."""
    n, p = design.shape
    varies = np.ptp(design, axis=0) > 0 if has_intercept else np.any(design != 0, axis=0)
    if not varies.any():
        raise ValueError("the formula has no column that varies.")
    mean, level = design.mean(axis=0) * has_intercept, y.mean() * has_intercept
    scale = np.where(varies, np.sqrt(np.mean((design - mean) ** 2, axis=0)), np.inf)
    design, y = (design - mean) / scale, y - level
    active = np.asfortranarray(design[:, varies])

    lasso, confounded = np.zeros(p), np.zeros(p, dtype=bool)
    lasso[varies], confounded[varies] = scaled_lasso(active, y), _confounded(active)
    support = np.flatnonzero(np.abs(lasso) > 1e-10 * np.abs(lasso).max())
    answerable = (varies & ~confounded)[wanted]
    scores = np.zeros((n, len(wanted)))
    among_active = (np.cumsum(varies) - 1)[wanted[answerable]]
    scores[:, answerable] = _online_scores(active, ends, among_active, has_intercept)
    estimate, is_scored = _correct_refit(design, y, support, scores, wanted, has_intercept)

    lasso, coef, weights = (
        lasso / scale,
        estimate.coef / scale[wanted],
        estimate.weights / scale[wanted],
    )
    constant, confounded, unscored = ~varies[wanted], confounded[wanted], answerable & ~is_scored
    if has_intercept:
        lasso[0] = level - mean @ lasso
    if has_intercept and len(wanted) == p:
        coef[0], weights[:, 0] = level - mean @ coef, 1 / n - weights @ mean
        constant[0], confounded[0], unscored[0] = False, confounded.any(), unscored.any()
    debiased = replace(estimate, coef=coef, weights=weights)
    return LassoFit(lasso, len(support), debiased, constant, confounded, unscored)


def scaled_lasso(design: Array, y: Array, multiple: float = 1.0) -> Array:
    """The LASSO with λ = s·√(2 log p / n), for standardised columns; s is the residual's RMS."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import Lasso

    n, p = design.shape
    design, size = np.asfortranarray(design), np.sqrt(np.mean(y**2))
    model = Lasso(fit_intercept=False, warm_start=True, tol=1e-8, max_iter=5_000, copy_X=False)
    noise = 1.0
    for _ in range(100):
        model.alpha = multiple * noise * np.sqrt(2 * np.log(max(p, 2)) / n)
        with warnings.catch_warnings():
            # Only the support is used, and it settles long before a tolerance this strict is met.
            warnings.simplefilter("ignore", ConvergenceWarning)
            model.fit(design, y / size)
        previous, noise = noise, np.sqrt(np.mean((y / size - design @ model.coef_) ** 2))
        if abs(noise - previous) < 1e-3 * previous or noise < 1e-6:
            break
    return np.asarray(model.coef_ * size)


def segments(n: int, ends: Array | None) -> list[tuple[slice, slice]]:
    """Each run of rows, and the reference rows that were known before any of its outcomes."""
    if ends is not None:
        return [(slice(*pair), slice(*pair)) for pair in pairwise([0, *ends])]
    episodes = [math.ceil(math.sqrt(n))]
    while episodes[-1] < n:
        episodes.append(min(n, math.ceil(1.5 * episodes[-1])))
    return [(slice(start, end), slice(start)) for start, end in pairwise(episodes)]


def _online_scores(design: Array, ends: Array | None, coordinates: Array, centre: bool) -> Array:
    """(n, coordinates): for each coordinate, a predictable score that is blind to the others."""
    scores = np.zeros((len(design), len(coordinates)))
    runs = segments(len(design), ends)
    step = max(32, _DIRECTION_CELLS // design.shape[1])
    with progress_bar(len(runs) * len(coordinates), "Debiasing") as bar:
        for rows, reference in runs:
            nodewise = Nodewise(design[reference], centre=centre)
            for start in range(0, len(coordinates), step):
                some = coordinates[start : start + step]
                scores[rows, start : start + step] = nodewise.scores(design[rows], some)
                bar.update(len(some))
    return scores


def _correct_refit(
    design: Array, y: Array, support: Array, scores: Array, coordinates: Array, has_intercept: bool
) -> tuple[LinearEstimate, Array]:
    """Correct a least-squares refit on ``support``; also say which coordinates had a score.

    With an intercept, ``design`` and ``y`` must be centred.
    """
    n = len(y)
    basis, sizes, rotation = np.linalg.svd(design[:, support], full_matrices=False)
    kept = sizes > 1e-8 * np.sqrt(n)
    basis, inverse = basis[:, kept], rotation[kept] / sizes[kept, None]
    df_resid = n - int(kept.sum()) - has_intercept
    if df_resid < n / 2:
        raise ValueError(
            f"the LASSO keeps {len(support):,} columns for {n:,} rows. The method needs a sparse "
            "model, with far fewer real effects than rows."
        )
    reach = np.einsum("ij,ij->j", scores, design[:, coordinates])
    is_scored = np.abs(reach) > 1e-8 * np.sqrt(n) * np.linalg.norm(scores, axis=0)
    weights = scores * np.divide(1, reach, out=np.zeros_like(reach), where=is_scored)
    if has_intercept:
        weights -= weights.mean(axis=0)
    weights += basis @ (inverse @ (support[:, None] == coordinates) - basis.T @ weights)
    leverage = np.sum(basis**2, axis=1) + has_intercept / n
    resid = y - basis @ (basis.T @ y)
    return LinearEstimate(y @ weights, weights, None, resid, leverage, df_resid), is_scored


def _confounded(design: Array) -> Array:
    """Which of some standardised columns are an exact combination of a few others.

    With more columns than rows every column is a combination of many, so the search is then among
    pairs, and among the dummies.
    """
    n, p = design.shape
    found = np.zeros(p, dtype=bool)
    for start in range(0, p, 512):
        correlations = design[:, start : start + 512].T @ design / n
        found[start : start + 512] = np.sum(np.abs(correlations) > 1 - 1e-12, axis=1) > 1
    is_dummy = ((design == design.min(axis=0)) | (design == design.max(axis=0))).all(axis=0)
    among = np.arange(p) if p < n - 1 else np.flatnonzero(is_dummy & (2 * is_dummy.sum() < n))
    values, vectors = np.linalg.eigh(design[:, among].T @ design[:, among] / n)
    found[among] |= np.sum(vectors[:, values < 1e-11] ** 2, axis=1) > 1e-8
    return found
