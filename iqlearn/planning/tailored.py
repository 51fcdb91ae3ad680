"""The size at which a learned regime is nearly the best possible, found by simulation.

The aim is P(regret ≤ ε) ≥ γ. Sizes double until that holds, and the probit of the chance is
interpolated against log n. Fresh trials then confirm the size, which steps up while it is short.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.common import Array, NotEstimableError
from iqlearn.regimes.regime_results import RegimeResults
from iqlearn.simulate.smarts import TrialModel, follow, mean_regret
from iqlearn.simulate.study import Measures, Study, monte_carlo

SMALLEST, LARGEST = 25, 51_200
_POPULATION = 5_000
_STEP_UP = 1.05


@dataclass(frozen=True)
class TailoredAim:
    model: TrialModel
    learner: Callable[[pd.DataFrame], RegimeResults]
    regret: float

    @cached_property
    def _population(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The patients who score every regime, and their true Q₁."""
        patients = self.model.baseline(_POPULATION, np.random.default_rng(0))
        return patients, self.model.q1(patients)

    def study(self, n: int, trials: int, rng: np.random.Generator, n_jobs: int | None) -> Study:
        scenario = self, *self._population, n
        return monte_carlo(
            _run_trial, {"as planned": scenario}, trials=trials, rng=rng, n_jobs=n_jobs
        )

    def search(
        self, power: float, trials: int, rng: np.random.Generator, n_jobs: int | None
    ) -> "tuple[int, pd.Series[float]]":
        """The size, and the share of trials that met the aim at each size tried."""
        shares: dict[int, float] = {}
        quantiles: list[float] = []

        def measure(n: int) -> Array:
            found = self.study(n, trials, rng, n_jobs).trials
            regrets = found.value[found.metric == "regret"].fillna(np.inf).to_numpy()
            shares[n] = float(np.mean(regrets <= self.regret))
            return regrets

        n = SMALLEST
        while (quantile := np.quantile(measure(n), power, method="inverted_cdf")) > self.regret:
            quantiles.append(float(quantile))
            self._check_falling(n, quantiles, power)
            n *= 2
        if n > SMALLEST:
            scores = special.ndtri(
                np.clip([shares[n // 2], shares[n]], 0.5 / trials, 1 - 0.5 / trials)
            )
            n = math.ceil(n / 2 * 2 ** np.interp(special.ndtri(power), scores, [0, 1]))
            # Within one Monte Carlo error of the aim, the trials cannot tell that it is short.
            least = power - np.sqrt(power * (1 - power) / trials)
            while np.mean(measure(n) <= self.regret) < least:
                n = math.ceil(n * _STEP_UP)
        return n, pd.Series(shares).sort_index()

    def _check_falling(self, n: int, quantiles: list[float], power: float) -> None:
        """Regret falls as 1/n to a floor, which is zero only if the working models are right."""
        if math.isinf(quantiles[-1]) and n >= 64 * SMALLEST:
            # A learner that still fails is at fault, and its own error says how.
            self.learner(self.model.sample(n))
        # Small trials choose at random, so their regret is flat too.
        is_flat = n >= 64 * SMALLEST and quantiles[-1] > 0.8 * quantiles[-3]
        if (is_flat and quantiles[-1] > 1.5 * self.regret) or n >= LARGEST:
            raise NotEstimableError(
                f"No size suffices. At n = {n:,} the regret of {power:.0%} of trials is up to "
                f"{quantiles[-1]:.3g}, against {quantiles[-3]:.3g} at a quarter of that size. Use "
                "richer working models, or allow a larger regret."
            )


def _run_trial(
    scenario: tuple[TailoredAim, pd.DataFrame, pd.DataFrame, int], rng: np.random.Generator
) -> Measures:
    aim, patients, truth, n = scenario
    data = aim.model.sample(n, rng)
    try:
        history = follow(aim.model, aim.learner(data), patients, np.random.default_rng(1))
        regret = mean_regret(aim.model, history, truth)
    except ValueError:
        # A trial that is too small to fit has not met the aim.
        regret = np.nan
    measures = {"power": regret <= aim.regret, "regret": regret, "no answer": np.isnan(regret)}
    return {"learned regime": measures}
