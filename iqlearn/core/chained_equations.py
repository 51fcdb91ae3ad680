"""Multiple imputation by chained equations (van Buuren, Statistical Methods in Medical Research 16,
2007), for a stack of chains at once.

Each column in turn is regressed on the others and the outcome, within each path of treatments, so
that every interaction with a treatment survives. The parameters are drawn first, and then the
values. Each value is that of some row which has one, so that it is always possible.

scikit-learn's imputer takes no categories, and statsmodels' draws from the global generator.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy import linalg, special

from iqlearn.common import Array
from iqlearn.core.groups import patterns
from iqlearn.core.outcome_likelihood import PRIOR, OutcomeLikelihood, Sources, products
from iqlearn.core.weighted import nearest

_CYCLES = 10
_ROWS_A_TERM = 3
_CANDIDATES = 24


@dataclass(frozen=True)
class ChainColumn:
    """One column as (n, k) ``numbers``, standardised, and zero where it is missing or cannot exist.

    To be imputed, it needs the rows that have it, its ``gaps`` and, for a label, each row's
    position in ``codes``. It ``is_curved`` if the outcome is not linear in it within a path.
    """

    numbers: Array
    is_observed: Array
    gaps: Array
    codes: Array | None = None
    is_curved: bool = False

    def of_rows(self, rows: Array) -> "ChainColumn":
        codes = None if self.codes is None else self.codes[rows]
        return ChainColumn(self.numbers[rows], self.is_observed[rows], self.gaps[rows], codes)


@dataclass(frozen=True)
class _Model:
    """``takers`` get their values from a regression on the ``givers``.

    ``groups`` (n, g) have their own intercepts, and ``arms`` (n, a) their own slopes.
    """

    takers: Array
    givers: Array
    outcome: Array
    groups: Array
    arms: Array


class ChainedEquations:
    """``outcome`` is (n, q), and ``arms`` (stages, n). The ``likelihood`` serves curved columns."""

    def __init__(
        self,
        columns: Sequence[ChainColumn],
        outcome: Array,
        arms: Array,
        likelihood: OutcomeLikelihood,
    ) -> None:
        self._columns, self._arms, self._likelihood = columns, arms, likelihood
        self._models, self._proposals = {}, {}
        for position, column in enumerate(columns):
            if column.gaps.any():
                models = self._choose(column, column.is_observed, outcome, likelihood.exposure > 0)
                self._models[position] = list(models)
            if column.gaps.any() and column.is_curved:
                # Without the outcome the observed rows are not typical, so the filled ones count.
                exists = column.is_observed | column.gaps
                self._proposals[position] = list(
                    self._choose(column, exists, outcome[:, :0], exists)
                )

    def draw(self, chains: int, rng: np.random.Generator) -> dict[int, Array]:
        """For each incomplete column, (chains, n): the row that each row takes its value from."""
        sources = {}
        for position in self._models:
            column = self._columns[position]
            sources[position] = np.tile(np.arange(len(column.gaps)), (chains, 1))
            first = rng.choice(np.flatnonzero(column.is_observed), (chains, column.gaps.sum()))
            sources[position][:, column.gaps] = first
        cycles = 2 * _CYCLES if self._proposals else _CYCLES if len(sources) > 1 else 1
        for cycle in range(cycles):
            for position, models in self._models.items():
                if cycle and position in self._proposals:
                    self._choose_among_candidates(position, sources, rng)
                    continue
                for model in models:
                    sources[position][:, model.takers] = self._propose(
                        position, model, sources, 1, rng
                    )
        return sources

    def _propose(
        self, position: int, model: _Model, sources: Sources, number: int, rng: np.random.Generator
    ) -> Array:
        """(chains, number·takers), from one draw of each chain's parameters."""
        column, design = self._columns[position], self._design(position, model, sources)
        known, wanted = np.split(design, [len(model.givers)], axis=1)
        draw = _draw_numbers if column.codes is None else _draw_labels
        return draw(
            column, sources[position][:, model.givers], known, np.tile(wanted, (1, number, 1)), rng
        )

    def _choose_among_candidates(
        self, position: int, sources: Sources, rng: np.random.Generator
    ) -> None:
        """The current value is one of them, which makes this an exact step however few they are."""
        log_likelihood = self._likelihood.draw(sources, rng)
        for model in self._proposals[position]:
            proposed = self._propose(position, model, sources, _CANDIDATES, rng)
            candidates = np.hstack([sources[position][:, model.takers], proposed])
            rows = np.tile(model.takers, _CANDIDATES + 1)
            own = {each: source[:, rows] for each, source in sources.items()} | {
                position: candidates
            }
            scores = log_likelihood(rows, own) + rng.gumbel(size=candidates.shape)
            shape = len(candidates), _CANDIDATES + 1, -1
            chosen = scores.reshape(shape).argmax(axis=1, keepdims=True)
            sources[position][:, model.takers] = np.take_along_axis(
                candidates.reshape(shape), chosen, 1
            )[:, 0]

    def _choose(
        self, column: ChainColumn, can_give: Array, outcome: Array, has_outcome: Array
    ) -> Iterator[_Model]:
        """A path's own patients if they are enough; else all, with slopes by arm if possible."""
        path, nothing = patterns(has_outcome, *self._arms), outcome[:, :0]
        size = sum(each.numbers.shape[1] for each in self._columns if each is not column)
        size, unplaced = size + 1 + outcome.shape[1], column.gaps.copy()
        for members in (path == each for each in np.unique(path[column.gaps])):
            if np.sum(members & column.is_observed) >= _ROWS_A_TERM * size:
                takers, givers = (
                    np.flatnonzero(members & each) for each in (column.gaps, can_give)
                )
                yield _Model(takers, givers, outcome, np.ones((len(path), 1)), nothing)
                unplaced &= ~members
        groups, by_arm = np.insert(self._likelihood.paths, 0, 1, axis=1), self._likelihood.by_arm
        for uses_outcome in (True, False):
            takers = np.flatnonzero(unplaced & (has_outcome == uses_outcome))
            givers = np.flatnonzero(can_give & (has_outcome | (not uses_outcome)))
            has_room = len(givers) >= 2 * size * (1 + by_arm.shape[1])
            if len(takers) and len(givers):
                own = outcome if uses_outcome else nothing
                yield _Model(takers, givers, own, groups, by_arm if has_room else nothing)

    def _design(self, position: int, model: _Model, sources: Sources) -> Array:
        """(chains, givers and then takers, p), with the intercept first."""
        rows = np.concatenate([model.givers, model.takers])
        own = np.tile(rows, (len(sources[position]), 1))
        others = [
            column.numbers[sources[each][:, rows] if each in sources else own]
            for each, column in enumerate(self._columns)
            if each != position
        ]
        terms = np.concatenate([*others, model.outcome[own]], axis=2)
        return np.concatenate([model.groups[own], terms, products(model.arms[own], terms)], axis=2)


def _remaining(share: Array) -> Array:
    """The factor for the noise, when the draw of the coefficients has added a ``share`` of it.

    In full, both would flatten the slopes on the column in a small trial (von Hippel, Sociological
    Methods and Research 42, 2013).
    """
    return np.asarray(np.sqrt(np.maximum(1 - share, 0.5)))


def _draw_numbers(
    column: ChainColumn, givers: Array, known: Array, wanted: Array, rng: np.random.Generator
) -> Array:
    """Bayesian least squares. A giver's residual is the noise, and the nearest value is taken.

    ``givers`` (chains, rows) are the rows that hold the values of the ``known`` ones.
    """
    (_, size, terms), values = known.shape, column.numbers[:, 0]
    precision = known.swapaxes(1, 2) @ known + PRIOR * np.diag(np.arange(terms) > 0)
    covariance = np.linalg.inv(precision)
    coef = covariance @ known.swapaxes(1, 2) @ values[givers][..., None]
    resid = values[givers] - (known @ coef)[..., 0]
    # The prior leaves each coefficient only part of a degree of freedom.
    df = size - terms + PRIOR * np.einsum("mjj->m", covariance[:, 1:, 1:])
    inflation = np.sqrt(size / rng.chisquare(np.maximum(df, 3)))[:, None]
    sd = inflation * np.sqrt(np.mean(resid**2, axis=1, keepdims=True))
    coef = coef + sd[..., None] * np.linalg.cholesky(covariance) @ rng.normal(size=coef.shape)
    noise = np.take_along_axis(resid, rng.integers(size, size=wanted.shape[:2]), axis=1)
    noise *= _remaining(np.sum((wanted @ covariance) * wanted, axis=2))
    observed = np.flatnonzero(column.is_observed)
    return np.asarray(
        observed[nearest(values[observed], (wanted @ coef)[..., 0] + inflation * noise)]
    )


def _draw_labels(
    column: ChainColumn, givers: Array, known: Array, wanted: Array, rng: np.random.Generator
) -> Array:
    """A multinomial logit, drawn from the normal approximation to its posterior."""
    _, first, position = np.unique(
        cast(Array, column.codes)[givers], return_index=True, return_inverse=True
    )
    position = position.reshape(givers.shape)
    (chains, _, terms), others = known.shape, len(first) - 1
    if not others:
        return np.full(wanted.shape[:2], givers[0, 0])
    # Contrasts that sum to zero, so that the prior treats every level alike.
    contrasts = linalg.helmert(len(first)) * np.sqrt(0.5)
    coef = np.zeros((chains, terms, others))
    for _ in range(50):
        probability = special.softmax(known @ coef @ contrasts, axis=2)
        mean = probability @ contrasts.T
        scores = known.swapaxes(1, 2) @ (contrasts.T[position] - mean) - PRIOR * coef
        precision = np.empty((chains, terms, others, terms, others))
        for j, k in np.ndindex(others, others):
            curvature = probability @ (contrasts[j] * contrasts[k]) - mean[..., j] * mean[..., k]
            precision[:, :, j, :, k] = (known.swapaxes(1, 2) * curvature[:, None]) @ known
        precision = precision.reshape(chains, terms * others, -1) + PRIOR * np.eye(terms * others)
        step = np.linalg.solve(precision, scores.reshape(chains, -1, 1))
        coef += (step / np.maximum(np.abs(step).max(axis=1, keepdims=True) / 2, 1)).reshape(
            coef.shape
        )
        if np.abs(step).max() < 0.02:
            break
    factor = np.linalg.cholesky(precision).swapaxes(1, 2)
    coef += np.linalg.solve(factor, rng.normal(size=step.shape)).reshape(coef.shape)
    covariance = np.linalg.inv(precision).reshape(chains, terms, others, terms, others)
    variance = np.sum((wanted @ np.einsum("mpjqj->mpq", covariance)) * wanted, axis=2) / others
    # The difference of two Gumbel draws is logistic, with variance π²/3.
    noise = (
        rng.gumbel(size=(*variance.shape, len(first)))
        * _remaining(3 * variance / np.pi**2)[..., None]
    )
    return np.asarray(givers.ravel()[first][np.argmax(wanted @ coef @ contrasts + noise, axis=2)])
