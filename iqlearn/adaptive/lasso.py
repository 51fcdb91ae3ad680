"""Online debiasing of the LASSO, through a least-squares refit on its support."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import sparse

from iqlearn.adaptive.nodewise import Nodewise
from iqlearn.adaptive.ols import LinearEstimate
from iqlearn.common import Array, progress_bar
from iqlearn.core.least_squares import LeastSquares

_DIRECTION_CELLS = 2**16
_CLOSE = (0.3, 0.6, 0.9)
# As for a whole data set, an arm of fewer rows than this cannot support a sparse fit.
_LEAST_ROWS = 10


@dataclass(frozen=True)
class LassoFit:
    """``lasso`` covers every column. The rest covers those wanted, with why any has no estimate.

    ``fragile`` marks near copies of other columns that there was no room to refit.
    """

    lasso: Array
    selected: int
    debiased: LinearEstimate
    constant: Array
    confounded: Array
    unscored: Array
    fragile: Array


def fit_debiased_lasso(
    design: Array,
    y: Array,
    ends: Array | None,
    wanted: Array,
    has_intercept: bool,
    margins: Mapping[int, Sequence[int]],
) -> LassoFit:
    """An intercept is the first column. It can be wanted only together with all the others.

    ``margins`` gives each interaction's lower-order columns. With age far from zero, arm:age is
    nearly a copy of arm, and the LASSO would take one for the other. So it is fitted to X·T, in
    which each interaction is orthogonal to its margins, and θ = T·θ′.
    """
    if not margins:
        return _fit(design, y, ends, wanted, has_intercept)
    change = _orthogonalising(design, margins, has_intercept)
    needed = np.unique(change[wanted].indices)
    found = _fit(design @ change, y, ends, needed, has_intercept)
    back = change[wanted][:, needed]
    coef = back @ found.debiased.coef
    own = needed.searchsorted(wanted)
    return LassoFit(
        change @ found.lasso,
        found.selected,
        replace(found.debiased, coef=coef, weights=found.debiased.weights @ back.T),
        constant=found.constant[own],
        confounded=abs(back) @ found.confounded > 0,
        unscored=found.unscored[own] | np.isnan(coef),
        fragile=found.fragile[own],
    )


def _orthogonalising(
    design: Array, margins: Mapping[int, Sequence[int]], has_intercept: bool
) -> "sparse.csr_array[np.float64]":
    """T, which takes from each interaction its regression on its margins."""
    change = sparse.lil_array(sparse.identity(design.shape[1]))
    every_row = np.ones(len(design), dtype=bool)
    for column, lower in margins.items():
        columns = [0, *lower] if has_intercept else list(lower)
        solver = LeastSquares(design[:, [*columns, column]], every_row)
        # One that its margins determine is left as it is, to be reported as collinear.
        if solver.kept[-1]:
            solver = LeastSquares(design[:, columns], every_row)
            change[columns, column] = -solver.solve(1.0 * every_row[None], design[:, column])[0][0]
    return sparse.csr_array(change)


def _fit(
    design: Array, y: Array, ends: Array | None, wanted: Array, has_intercept: bool
) -> LassoFit:
    n, p = design.shape
    varies = np.ptp(design, axis=0) > 0 if has_intercept else np.any(design != 0, axis=0)
    if not varies.any():
        raise ValueError("the formula has no column that varies.")
    mean, level = design.mean(axis=0) * has_intercept, y.mean() * has_intercept
    scale = np.where(varies, np.sqrt(np.mean((design - mean) ** 2, axis=0)), np.inf)
    design, y = (design - mean) / scale, y - level
    active = np.asfortranarray(design[:, varies])

    lasso, closeness, confounded = np.zeros(p), np.zeros(p), np.zeros(p, dtype=bool)
    lasso[varies], closeness[varies] = scaled_lasso(active, y), _closeness(active)
    lack_rows = np.zeros(p, dtype=bool)
    confounded[varies], lack_rows[varies] = _dependence(active)
    confounded |= closeness > 1 - 1e-12
    selected = np.abs(lasso) > 1e-10 * np.abs(lasso).max()
    answerable = (varies & ~confounded)[wanted]
    scores = np.zeros((n, len(wanted)))
    among_active = (np.cumsum(varies) - 1)[wanted[answerable]]
    scores[:, answerable] = _online_scores(active, ends, among_active, has_intercept)
    # A score is scaled to add about 1 a row to this sum. Far less means that it missed the column.
    is_scored = np.einsum("ij,ij->j", scores, design[:, wanted]) > 0.02 * n
    # Refitting every column of an arm that lacks rows would have no unique answer.
    refittable = varies & (selected | ~lack_rows)
    support = _refit_columns(
        design, refittable, selected, closeness, _may_lack_score(design, ends) | confounded
    )
    estimate = _correct_refit(
        design, y, np.flatnonzero(support), scores * is_scored, wanted, has_intercept
    )
    # A prediction may use a column without a score only if the refit has estimated it.
    estimate.coef[~is_scored & (varies & ~support)[wanted]] = np.nan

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
        constant[0], confounded[0], unscored[0] = False, confounded.any(), np.isnan(coef[0])
    debiased = replace(estimate, coef=coef, weights=weights)
    fragile = (~support & (closeness > _CLOSE[-1]))[wanted] & is_scored
    return LassoFit(lasso, int(selected.sum()), debiased, constant, confounded, unscored, fragile)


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
) -> LinearEstimate:
    """Correct a least-squares refit on ``support``.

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
    weights = scores / np.where(reach > 0, reach, 1)
    if has_intercept:
        weights -= weights.mean(axis=0)
    weights += basis @ (inverse @ (support[:, None] == coordinates) - basis.T @ weights)
    leverage = np.sum(basis**2, axis=1) + has_intercept / n
    resid = y - basis @ (basis.T @ y)
    return LinearEstimate(y @ weights, weights, None, resid, leverage, df_resid)


def _refit_columns(
    design: Array, varies: Array, selected: Array, closeness: Array, awkward: Array
) -> Array:
    """The LASSO's support, with the columns whose omission it cannot be trusted to detect.

    The LASSO takes one of several correlated columns for all of them, and the correction then
    leaves a bias that no standard error shows. So they are refitted too, as far as the rows allow.
    """
    n = len(design)
    if varies.sum() <= n / 4:
        return varies
    basis = np.linalg.qr(design[:, selected])[0]
    explained = np.sum((basis.T @ design) ** 2, axis=0) / n
    support = selected.copy()
    for extra in (awkward, explained > 0.5, *(closeness > each for each in reversed(_CLOSE))):
        if (
            np.sum(varies & extra & ~selected) <= n / 8
            and np.sum(varies & (support | extra)) <= n / 3
        ):
            support |= varies & extra
    return support


def _may_lack_score(design: Array, ends: Array | None) -> Array:
    """Columns that vary in the reference rows of few scored rows, or that are very rare."""
    runs = segments(len(design), ends)
    scored = sum((rows.stop - rows.start) * (np.ptp(design[ref], axis=0) > 0) for rows, ref in runs)
    unusual = np.sum(design != np.median(design, axis=0), axis=0)
    return np.asarray((scored < 0.1 * len(design)) | (unusual <= 5))


def _closeness(design: Array) -> Array:
    """Each standardised column's largest correlation with another."""
    largest = []
    for start in range(0, design.shape[1], 512):
        correlations = np.abs(design[:, start : start + 512].T @ design) / len(design)
        np.fill_diagonal(correlations[:, start:], 0)
        largest.append(correlations.max(axis=1))
    return np.concatenate(largest)


def _dependence(design: Array) -> tuple[Array, Array]:
    """Of standardised columns: those that are collinear, and those that only lack rows.

    An arm with fewer rows than it has columns makes these dependent by count, as p > n does all
    columns, and fits each of its rows exactly. Sparsity still tells such columns apart, so among
    them only the dummies are searched further.
    """
    n, p = design.shape
    collinear, lack_rows = np.zeros(p, dtype=bool), np.zeros(p, dtype=bool)
    is_dummy = ((design == design.min(axis=0)) | (design == design.max(axis=0))).all(axis=0)
    is_wide = p >= n - 1
    for columns in [np.arange(p)] if is_wide else _dependent_sets(design):
        if is_wide or _rows_fitted_exactly(design[:, columns]) >= _LEAST_ROWS:
            lack_rows[columns] = not is_wide
            dummies = columns[is_dummy[columns]]
            for some in _dependent_sets(design[:, dummies]) if 2 * len(dummies) < n else []:
                collinear[dummies[some]] = (
                    _rows_fitted_exactly(design[:, dummies[some]]) < _LEAST_ROWS
                )
        else:
            collinear[columns] = True
    return collinear, lack_rows & ~collinear


def _dependent_sets(design: Array) -> list[Array]:
    """The groups of columns that exact linear relations tie together."""
    from scipy.sparse.csgraph import connected_components

    gram = design.T @ design / len(design)
    if not (np.linalg.eigvalsh(gram) < 1e-11).any():
        return []
    values, vectors = np.linalg.eigh(gram)
    null_space = vectors[:, values < 1e-11]
    involved = np.flatnonzero(np.sum(null_space**2, axis=1) > 1e-8)
    is_tied = np.abs(null_space[involved] @ null_space[involved].T) > 1e-8
    size, group = connected_components(is_tied, directed=False)
    return [involved[group == each] for each in range(size)]


def _rows_fitted_exactly(design: Array) -> int:
    """How many rows have leverage 1 in a regression on these columns and a constant."""
    basis, sizes, _ = np.linalg.svd(np.insert(design, 0, 1, axis=1), full_matrices=False)
    leverage = np.sum(basis[:, sizes > 1e-6 * np.sqrt(len(design))] ** 2, axis=1)
    return int(np.sum(leverage > 1 - 1e-6))
