"""The delta method for IQ-learning's stage-1 Q-values.

Q = L ± E|μ + σe| depends on three regressions. With the empirical density it also depends on the
residuals e: they move with those regressions, and they are a sample. What they add is a function
of t = −μ/σ alone, so it is tabulated once for all patients.
"""

import numpy as np
from scipy import sparse, special

from iqlearn.common import Array
from iqlearn.core.distributions import normal_pdf
from iqlearn.core.sandwich import Scores
from iqlearn.core.steps import Fits
from iqlearn.regimes.estimands import QTarget, Target
from iqlearn.regimes.iq.densities import ratio_to_scale
from iqlearn.regimes.iq.q_function import (
    InteractiveQFunction,
    MixedQFunction,
    VarianceStep,
    among_eligible,
)

_BINS = 1024


class LinearisedQ:
    """Errors are whitened: a Q-value's is a vector whose squared length is its variance."""

    def __init__(self, target: QTarget) -> None:
        q_function = among_eligible(target.q_function)
        assert isinstance(q_function, InteractiveQFunction)
        self._q, steps = q_function, target.q_function.steps
        scores = Scores(steps, target.fits, target.cov_type)
        meat = scores.meat()
        scale = np.sqrt(np.diag(meat))
        scale[scale == 0] = 1
        values, vectors = np.linalg.eigh(meat / np.outer(scale, scale))
        vectors, roots = vectors[:, values > 1e-12], np.sqrt(values[values > 1e-12])
        root, whiten = (vectors * roots).T * scale, (vectors / roots).T / scale
        self._errors = np.hstack(
            [root @ scores.mixing(step) @ step.sample.solver.to_coef.T for step in steps]
        )
        self._density = None
        if q_function.density == "empirical":
            self._density = _EmpiricalErrors(
                q_function.variances[0], target.fits, scores, root, whiten
            )

    def variance(self, target: Target) -> Array:
        """(patients, quantities)."""
        assert isinstance(target, QTarget)
        density, contrasts, fits, terms = self._density, target.contrasts, target.fits, target.terms
        (step,), main = self._q.variances, self._q.main
        centre = step.mean.predict(fits, terms[step.mean])[:, 0]
        scale = step.scale(fits, terms[step])[:, 0]
        ratio = ratio_to_scale(centre, scale)
        if density is None:
            by_centre = special.erf(ratio / np.sqrt(2))
            by_scale = 2 * normal_pdf(ratio)
        else:
            cells = density.cells(-ratio)
            by_centre, by_scale = density.mean_sign[cells], density.mean_signed[cells]
        sign = np.array(
            [[self._q.direction * (arm in self._q.choices)] for arm in range(len(centre))]
        )
        scale, by_centre = sign * scale, sign * by_centre
        # The derivative of Q in the linear predictor of each step.
        slopes = [np.ones_like(centre), by_centre, by_scale * scale / 2]
        mixed = target.q_function
        if isinstance(mixed, MixedQFunction):
            share = mixed.shares(fits, terms, centre[:, None].shape)[:, 0]
            gain = main.predict(fits, terms[main]) - mixed.others.predict(fits, terms[mixed.others])
            gain = gain[:, 0] + by_centre * centre + by_scale * scale
            slopes = [*(share * each for each in slopes), 1 - share, gain * share * (1 - share)]
            scale = scale * share
        errors = np.empty((*centre.shape, len(self._errors)))
        for arm, out in enumerate(errors):
            pairs = zip(mixed.steps, slopes, strict=False)
            gradient = np.vstack([terms[each].matrix(arm).T * slope[arm] for each, slope in pairs])
            np.matmul(gradient.T, self._errors.T, out=out)
            if density is not None:
                out += density.errors.take(cells[arm], axis=0) * scale[arm, :, None]
        combined = np.tensordot(contrasts, errors, axes=1)
        total = np.einsum("ckp,ckp->kc", combined, combined)
        if density is not None:
            total += density.unexplained(cells, scale, contrasts)
        return np.asarray(np.maximum(total, 0))


class _EmpiricalErrors:
    """The error of each arm's mean of |e − t|, for t at each edge of a fixed grid.

    A cell is an arm and an edge. With s = sign(e − t), ``mean_sign`` and ``mean_signed`` are the
    means of s and s·e. ``errors`` is the part of the error that the scores explain.
    """

    def __init__(
        self, step: VarianceStep, fits: Fits, scores: Scores, root: Array, whiten: Array
    ) -> None:
        resid = step.result(fits).standardized[0]
        used, arms = step.has_residual, np.maximum(step.sample.arms, 0)
        self._arms = len(step.sample.features.coding)
        sizes = np.maximum(np.bincount(arms, used, self._arms), 1)
        self._share = used / sizes[arms]
        self._bin = arms * _BINS + np.minimum(_on_grid(resid).astype(int), _BINS - 1)

        ones = np.ones((len(resid), 1))
        self.mean_sign, self.mean_signed = (
            self._signed_sums(ones, f)[:, 0] for f in (ones[:, 0], resid)
        )
        edges = np.clip(np.linspace(-1, 1, _BINS + 1), -1 + 1e-3, 1 - 1e-3)
        cut = np.tile(edges / (1 - np.abs(edges)), self._arms)
        distance = self.mean_signed - cut * self.mean_sign
        first, second = (
            np.repeat(np.bincount(arms, self._share * resid**k, self._arms), _BINS + 1)
            for k in (1, 2)
        )
        self._direct = (second - 2 * cut * first + cut**2 - distance**2) / np.repeat(
            sizes, _BINS + 1
        )

        plain = by_resid = np.zeros(1)
        for rows, piece in scores.pieces():
            piece = np.ascontiguousarray(piece)
            plain = plain + self._binned(rows, 1.0) @ piece
            by_resid = by_resid + self._binned(rows, resid[rows]) @ piece
        totals = np.repeat(plain.reshape(self._arms, _BINS, -1).sum(axis=1), _BINS + 1, axis=0)
        covariance = (
            self._signed(by_resid) - cut[:, None] * self._signed(plain) - distance[:, None] * totals
        )
        self._explained = covariance @ whiten.T
        self._direct -= np.sum(self._explained**2, axis=1)
        moved = scores.through_residuals(step, self._signed_sums)
        moved -= scores.mixing(step) @ self._signed_sums(step.sample.solver.basis, resid / 2).T
        self.errors: Array = self._explained + (root @ moved).T

    def cells(self, cuts: Array) -> Array:
        """The nearest cell to each of (J, k) values of t."""
        return np.asarray(
            np.rint(_on_grid(cuts)).astype(int) + (_BINS + 1) * np.arange(self._arms)[:, None]
        )

    def unexplained(self, cells: Array, scale: Array, contrasts: Array) -> Array:
        """(k, quantities): the variance of the rest.

        Arms are separate samples, so their rests must undo the covariance of their explained parts.
        """
        total = (scale**2 * self._direct[cells]).T @ contrasts.T**2
        for one, other in zip(*np.triu_indices(self._arms, 1), strict=True):
            weights = contrasts[:, one] * contrasts[:, other]
            if weights.any():
                shared = np.einsum("kp,kp->k", *self._explained[cells[[one, other]]])
                total -= 2 * np.outer(shared * scale[one] * scale[other], weights)
        return np.asarray(total)

    def _binned(self, rows: slice, factor: Array | float) -> "sparse.csc_array[np.float64]":
        """The matrix that averages ``factor`` times each of these rows into its arm and bin."""
        bins = self._bin[rows]
        entries = self._share[rows] * factor, bins, np.arange(len(bins) + 1)
        return sparse.csc_array(entries, shape=(self._arms * _BINS, len(bins)))

    def _signed_sums(self, matrix: Array, factor: Array | float) -> Array:
        weights, size = self._share * factor, self._arms * _BINS
        sums = [np.bincount(self._bin, weights * column, size) for column in matrix.T]
        return self._signed(np.column_stack(sums))

    def _signed(self, by_bin: Array) -> Array:
        """From sums over each bin to the sums above each edge less those below it."""
        by_arm = by_bin.reshape(self._arms, _BINS, -1)
        below = np.cumsum(np.insert(by_arm, 0, 0, axis=1), axis=1)
        return np.asarray(below[:, -1:] - 2 * below).reshape(-1, by_arm.shape[2])


def _on_grid(values: Array) -> Array:
    """Position from 0 to the number of bins. These are finest near 0, as residuals have SD 1."""
    return np.asarray(_BINS / 2 * (1 + np.sign(values) * (1 - 1 / (1 + np.abs(values)))))
