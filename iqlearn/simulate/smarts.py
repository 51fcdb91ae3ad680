"""Generative models of two-stage trials that know their own truth."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.common import Array, Seed, check_choice
from iqlearn.regimes.iq.densities import normal_mean_abs
from iqlearn.regimes.regime_results import RegimeResults

Rule = Hashable | Callable[[pd.DataFrame], Any]
Regime = RegimeResults | Sequence[Rule]


class TrialModel(ABC):
    """A two-stage trial with equal randomisation of ``A1`` and ``A2``, and the outcome ``y``.

    For a model of your own, define :meth:`baseline`, :meth:`interim` and :meth:`mean_outcome`.
    Larger outcomes are better. Stage-1 Q-values and regime values then come from forward
    simulation; override :meth:`q1` if you have a closed form.

    Examples
    --------
    >>> class Simple(TrialModel):
    ...     def baseline(self, n, rng):
    ...         return pd.DataFrame({"x": rng.normal(size=n)})
    ...     def interim(self, history, rng):
    ...         return history.assign(z=history.x * history.A1 + rng.normal(size=len(history)))
    ...     def mean_outcome(self, history):
    ...         return history.z * (1 + history.A2)
    >>> Simple().sample(3).columns.tolist()
    ['x', 'A1', 'z', 'A2', 'y']
    >>> Simple().optimal(pd.DataFrame({"x": [-1.0, 1.0]})).tolist()
    [-1, 1]
    """

    labels: tuple[Sequence[Any], Sequence[Any]] = ((-1, 1), (-1, 1))

    @abstractmethod
    def baseline(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        """Draw the covariates of ``n`` new patients."""

    @abstractmethod
    def interim(self, history: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        """Return ``history``, which holds ``A1``, with the covariates of stage 2 added."""

    @abstractmethod
    def mean_outcome(self, history: pd.DataFrame) -> Any:
        """The expected outcome of each row of ``history``, which holds ``A2``."""

    def noise(self, history: pd.DataFrame, rng: np.random.Generator) -> Any:
        """What is added to the mean outcome: by default, standard normal noise."""
        return rng.normal(size=len(history))

    def sample(self, n: int, rng: Seed = 0) -> pd.DataFrame:
        """Run a trial of ``n`` patients."""
        rng = np.random.default_rng(rng)
        first, second = (rng.choice(np.array(labels), n) for labels in self.labels)
        history = self.interim(self.baseline(n, rng).assign(A1=first), rng).assign(A2=second)
        return history.assign(y=self.mean_outcome(history) + self.noise(history, rng))

    def q2(self, history: pd.DataFrame) -> pd.DataFrame:
        """True stage-2 Q-values, one column for each treatment."""
        values = {each: self.mean_outcome(history.assign(A2=each)) for each in self.labels[1]}
        return pd.DataFrame(values, index=history.index)

    def q1(self, patients: pd.DataFrame) -> pd.DataFrame:
        """True stage-1 Q-values; unless overridden, from 10,000 simulated courses a patient."""
        draws, step = 10_000, 50
        values = np.empty((len(patients), len(self.labels[0])))
        for start, (arm, label) in product(
            range(0, len(patients), step), enumerate(self.labels[0])
        ):
            some = patients.iloc[start : start + step]
            copies = some.iloc[np.repeat(np.arange(len(some)), draws)].reset_index(drop=True)
            # The arms share their random numbers, which sharpens the difference between them.
            history = self.interim(copies.assign(A1=label), np.random.default_rng(start))
            best = self.q2(history).to_numpy().max(axis=1)
            values[start : start + step, arm] = best.reshape(-1, draws).mean(axis=1)
        return pd.DataFrame(values, patients.index, list(self.labels[0]))

    def optimal(self, patients: pd.DataFrame, *, stage: int = 1) -> "pd.Series[Any]":
        """The best treatment for each patient."""
        check_choice("stage", stage, (1, 2))
        return (self.q1 if stage == 1 else self.q2)(patients).idxmax(axis=1)

    def value(self, regime: Regime | None = None, *, n: int = 100_000, rng: Seed = 0) -> float:
        """The mean outcome if everybody followed ``regime``, from ``n`` simulated patients.

        ``regime`` is a fitted regime, or a label or a function of the data for each stage.
        ``None`` is the optimal regime.
        """
        rng = np.random.default_rng(rng)
        if regime is None:
            # Q1 is costly, so it serves only for the gain over one fixed first treatment.
            values = self.q1(self.baseline(2_000, rng)).to_numpy()
            fixed = self.labels[0][0], partial(self.optimal, stage=2)
            return self.value(fixed, n=n, rng=rng) + float(
                np.mean(values.max(axis=1) - values[:, 0])
            )
        return float(np.mean(self.mean_outcome(self._follow(regime, self.baseline(n, rng), rng))))

    def _follow(
        self, regime: Regime, patients: pd.DataFrame, rng: np.random.Generator
    ) -> pd.DataFrame:
        return self._treat(regime, self.interim(self._treat(regime, patients, 1), rng), 2)

    def _regret(self, history: pd.DataFrame, q1: pd.DataFrame) -> float:
        """The mean loss against the best treatments. Unlike a value, it has no baseline noise."""
        regret = 0.0
        for name, frame in (("A1", q1), ("A2", self.q2(history))):
            values, received = frame.to_numpy(), frame.columns.get_indexer(pd.Index(history[name]))
            regret += np.mean(values.max(axis=1) - values[np.arange(len(values)), received])
        return float(regret)

    def _treat(self, regime: Regime, history: pd.DataFrame, stage: int) -> pd.DataFrame:
        rule: Any
        if isinstance(regime, RegimeResults):
            rule = regime.recommend(history, stage=stage)
        elif len(regime) == 2:
            rule = regime[stage - 1]
        else:
            raise ValueError(f"A regime needs one rule for each of two stages, not {regime!r}.")
        treated = history.assign(**{f"A{stage}": rule})
        if not treated[f"A{stage}"].isin(self.labels[stage - 1]).all():
            raise ValueError(f"The stage-{stage} rule must choose from {self.labels[stage - 1]}.")
        return treated


@dataclass(frozen=True)
class EffectSizeModel(TrialModel):
    """The effect-size study of Laber's 2013 talk on Interactive Q-learning, with four covariates.

    Baseline covariates ``x1`` to ``x4`` are normal with mean 0.1 and correlation 0.5^|j − k|.
    Then z = (A1/2 + 3/2)·x + N(0, I) and y = (1 + A2)·β'z + N(0, 1), where β is proportional to
    (−1, −1, 4, 4) and has length ``effect``. ``stage1`` and ``stage2`` are the working models.

    Examples
    --------
    >>> round(EffectSizeModel(effect=1).value(), 2)
    2.22
    """

    effect: float
    stage1 = "~ A1 * (x1 + x2 + x3 + x4)"
    stage2 = "y ~ A2 * (z1 + z2 + z3 + z4)"

    def baseline(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        values = 0.1 + rng.normal(size=(n, 4)) @ np.linalg.cholesky(_CORRELATION).T
        return pd.DataFrame(values, columns=_BASELINE)

    def interim(self, history: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        growth = history["A1"].to_numpy()[:, None] / 2 + 1.5
        values = growth * history[_BASELINE].to_numpy() + rng.normal(size=(len(history), 4))
        return history.assign(**dict(zip(_INTERIM, values.T, strict=True)))

    def mean_outcome(self, history: pd.DataFrame) -> Any:
        return (1 + history["A2"]) * (history[_INTERIM].to_numpy() @ self._beta)

    def q1(self, patients: pd.DataFrame) -> pd.DataFrame:
        """Exact stage-1 Q-values."""
        values = self._q1(patients[_BASELINE].to_numpy() @ self._beta)
        return pd.DataFrame(values, patients.index, [-1, 1])

    def value(self, regime: Regime | None = None, *, n: int = 100_000, rng: Seed = 0) -> float:
        """The optimal value by quadrature, less the regime's mean regret in ``n`` patients."""
        points = np.linspace(-8, 8, 4001)
        score = 0.1 * self._beta.sum() + np.sqrt(self._beta @ _CORRELATION @ self._beta) * points
        best = np.average(self._q1(score).max(axis=1), weights=np.exp(-(points**2) / 2))
        if regime is None:
            return float(best)
        rng = np.random.default_rng(rng)
        history = self._follow(regime, self.baseline(n, rng), rng)
        return float(best - self._regret(history, self.q1(history)))

    @property
    def _beta(self) -> Array:
        return np.asarray(self.effect * np.array([-1, -1, 4, 4]) / np.sqrt(34))

    def _q1(self, score: Array) -> Array:
        mean = np.outer(score, [1.0, 2.0])
        return np.asarray(mean + normal_mean_abs(mean, np.full_like(mean, abs(self.effect))))


_BASELINE = ["x1", "x2", "x3", "x4"]
_INTERIM = ["z1", "z2", "z3", "z4"]
_CORRELATION = 0.5 ** np.abs(np.subtract.outer(np.arange(4), np.arange(4)))


@dataclass(frozen=True)
class NonRegularModel(TrialModel):
    """The standard test bed for Q-learning's intervals; :func:`nine_examples` gives its cases.

    ``X1`` and ``X2`` are ±1, with P(X2 = 1) = expit(d1·X1 + d2·A1), and
    y = g3·A1 + A2·(g5 + g6·X2 + g7·A1) + N(0, 1). ``stage1`` and ``stage2`` are the working models.

    Examples
    --------
    >>> round(nine_examples()["6"].treatment_coefficient, 5)
    -0.36877
    """

    g3: float
    g5: float
    g6: float
    g7: float
    d1: float
    d2: float
    stage1 = "~ X1 * A1"
    stage2 = "y ~ X1 * A1 + X2 + A2 * (X2 + A1)"

    def baseline(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        return pd.DataFrame({"X1": rng.choice([-1, 1], n)})

    def interim(self, history: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
        return history.assign(X2=np.where(rng.random(len(history)) < self._chance(history), 1, -1))

    def mean_outcome(self, history: pd.DataFrame) -> Any:
        contrast = self.g5 + self.g6 * history["X2"] + self.g7 * history["A1"]
        return self.g3 * history["A1"] + history["A2"] * contrast

    def q1(self, patients: pd.DataFrame) -> pd.DataFrame:
        """Exact stage-1 Q-values."""
        best = {
            arm: self._average(patients.assign(A1=arm), lambda each: self.q2(each).max(axis=1))
            for arm in (-1, 1)
        }
        return pd.DataFrame(best, index=patients.index)

    def value(self, regime: Regime | None = None, *, n: int = 100_000, rng: Seed = 0) -> float:
        """The exact value, summed over every history."""
        patients = pd.DataFrame({"X1": [-1, 1]})
        if regime is None:
            return float(self.q1(patients).max(axis=1).mean())
        history = self._treat(regime, patients, 1)
        means = self._average(history, lambda each: self.mean_outcome(self._treat(regime, each, 2)))
        return float(means.mean())

    @property
    def treatment_coefficient(self) -> float:
        """The true coefficient of ``A1`` in the stage-1 working model."""
        values = self.q1(pd.DataFrame({"X1": [-1, 1]}))
        return float((values[1] - values[-1]).mean() / 2)

    def _chance(self, history: pd.DataFrame) -> Array:
        return np.asarray(special.expit(self.d1 * history["X1"] + self.d2 * history["A1"]))

    def _average(self, history: pd.DataFrame, outcome: Callable[[pd.DataFrame], Any]) -> Any:
        chance = self._chance(history)
        return chance * outcome(history.assign(X2=1)) + (1 - chance) * outcome(
            history.assign(X2=-1)
        )


def nine_examples() -> dict[str, NonRegularModel]:
    """Examples 1 to 6 and A to C of the literature on non-regular inference in Q-learning.

    The parameters of 4, 5 and C have not been confirmed against the papers; each model computes
    its truth from its own parameters.

    Examples
    --------
    >>> list(nine_examples())
    ['1', '2', '3', '4', '5', '6', 'A', 'B', 'C']
    """
    return {
        "1": NonRegularModel(0, 0, 0, 0, 0.5, 0.5),
        "2": NonRegularModel(0, 0.01, 0, 0, 0.5, 0.5),
        "3": NonRegularModel(-0.5, 0.5, 0, 0.5, 0.5, 0.5),
        "4": NonRegularModel(-0.5, 0.5, 0, 0.49, 0.5, 0.5),
        "5": NonRegularModel(-0.5, 1, 0.5, 0.5, 1, 0),
        "6": NonRegularModel(-0.5, 0.25, 0.5, 0.5, 0.1, 0.1),
        "A": NonRegularModel(-0.25, 0.75, 0.5, 0.5, 0.1, 0.1),
        "B": NonRegularModel(0, 0.25, 0, 0.25, 0, 0),
        "C": NonRegularModel(0, 0.25, 0, 0.24, 0, 0),
    }
