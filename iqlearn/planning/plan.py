"""The public view of a planned sample size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from iqlearn.common import Seed
from iqlearn.planning.protocol import percent
from iqlearn.reporting import study_plots
from iqlearn.reporting.canvas import Axes, Figure
from iqlearn.reporting.grid import Formats
from iqlearn.reporting.summary import Section, Summary
from iqlearn.simulate.study import Study

# From the patients in a trial, the number of trials, a generator and ``n_jobs``.
Simulation = Callable[[int, int, np.random.Generator, int | None], Study]


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """The result of :func:`sample_size`.

    Attributes
    ----------
    n : int
        The patients to enrol.
    clusters : int or None
        The clusters to enrol, if it has any.
    closed_form : float or None
        The patients by the large-sample formula, not rounded. A tailored regime has none.
    power : float
        What the analysis is expected to have at this size, with its t intervals.
    curve : Series
        The power at other sizes.
    statement : str
        The result and its assumptions, in sentences for a protocol.

    Examples
    --------
    >>> import iqlearn as iq
    >>> plan = iq.sample_size("regimes", effect=0.4, response=0.4, cluster_size=10, icc=0.05)
    >>> plan.clusters, round(plan.closed_form / 10, 1)
    (54, 45.5)
    """

    n: int
    clusters: int | None
    closed_form: float | None
    power: float
    curve: "pd.Series[float]"
    statement: str
    _aim: float
    _notes: Sequence[str]
    _simulation: Simulation

    def summary(self) -> Summary:
        """The size, with the statement and what it rests on.

        Returns
        -------
        Summary
        """
        row = {"patients": self.n, "clusters": self.clusters, "aim": self._aim, "power": self.power}
        table = pd.DataFrame({name: each for name, each in row.items() if each}, index=[""])
        formats: Formats = {"aim": "percent", "power": "percent"}
        return Summary(
            "Sample size", [Section("Plan", table, [self.statement], self._notes, formats)]
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Power against the number of patients.

        Parameters
        ----------
        ax : Axes, optional
            Where to draw.

        Returns
        -------
        Figure
        """
        point = f"n = {self.n:,}" + (f" in {self.clusters:,} clusters" if self.clusters else "")
        texts = "Power (%)", f"{point}: {percent(self._aim)}"
        return study_plots.plot_power(self.curve, self.n, self._aim, texts, ax)

    def simulate(self, trials: int = 1000, *, rng: Seed = 1, n_jobs: int | None = None) -> Study:
        """Check the plan, by analysing trials that are drawn from its assumptions.

        Parameters
        ----------
        trials, rng, n_jobs
            As in :func:`iqlearn.simulate.monte_carlo`.

        Returns
        -------
        Study
            The ``power`` as planned, the test's ``size`` with no effect, and the share of trials
            with ``no answer``. For the best regime, the size is how often a given one is ruled out.
        """
        return self._simulation(self.n, trials, np.random.default_rng(rng), n_jobs)

    def __repr__(self) -> str:
        return self.summary().as_text()
