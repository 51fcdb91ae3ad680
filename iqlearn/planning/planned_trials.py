"""Trials drawn from a plan's assumptions, and analysed as the real one would be."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.evaluation.primary.primary_analysis import PrimaryAnalysis
from iqlearn.planning.assumptions import Assumptions
from iqlearn.planning.comparisons import PlannedComparison
from iqlearn.simulate.study import Measures


def draw_trial(given: Assumptions, n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Arms and second treatments are 0 and 1. A cluster shares its treatments and its response."""
    units = -(-n // given.cluster_size)
    cluster = np.arange(n) // given.cluster_size
    arm, cell = np.divmod(rng.choice(6, units, p=given.chances)[cluster], 3)

    def noise() -> np.ndarray:
        shared, own = rng.normal(size=units)[cluster], rng.normal(size=n)
        if given.is_binary:
            # Two patients who each copy their cluster with chance √ICC have that correlation.
            return np.where(rng.random(n) < np.sqrt(given.icc), shared, own)
        return np.asarray(np.sqrt(given.icc) * shared + np.sqrt(1 - given.icc) * own)

    baseline, means = noise(), given.means[arm, cell]
    z = given.correlation * baseline + np.sqrt(1 - given.correlation**2) * noise()
    y = 1.0 * (special.ndtr(z) < means) if given.is_binary else means + given.sds[arm, cell] * z
    columns = {"cluster": cluster, "y0": baseline, "A1": arm, "due": cell > 0}
    columns["A2"] = np.where(cell > 0, cell - 1, np.nan)
    return pd.DataFrame(columns).assign(y=np.where(rng.random(n) < given.dropout, np.nan, y))


def run_trial(scenario: tuple[PlannedComparison, int, bool], rng: np.random.Generator) -> Measures:
    """The scenario is a comparison, the patients enrolled, and whether all means are made equal."""
    comparison, n, is_null = scenario
    given = comparison.assumptions
    if is_null:
        given = replace(given, means=np.full((2, 3), comparison.means.mean()))
    try:
        rejects, is_refused = _rejects(comparison, draw_trial(given, n, rng), is_null), False
    except ValueError:
        # A tiny trial can leave a cell empty. It then shows nothing.
        rejects, is_refused = False, True
    return {"primary analysis": {"size" if is_null else "power": rejects, "no answer": is_refused}}


def _rejects(comparison: PlannedComparison, data: pd.DataFrame, is_null: bool) -> bool:
    given, aim, alpha = comparison.assumptions, comparison.aim, comparison.alpha
    treatments = ["A1"] if aim == "first" else ["A1", "A2"]
    primary = PrimaryAnalysis(
        "y ~ y0" if given.correlation else "y ~ 1",
        data,
        treatments=treatments,
        eligible=dict.fromkeys(treatments[1:], "due"),
        propensity=0.5,
        cluster="cluster" if given.cluster_size > 1 else None,
    ).fit()
    if aim in ("first", "second"):
        return bool(primary.main_effects().pvalue.iloc[-1] < alpha)
    regimes = primary.embedded_regimes(alpha=alpha)
    keys = regimes.table.index
    if aim == "regimes":
        return (regimes[keys[0]] - regimes[keys[2]]).pvalue < alpha
    kept = regimes.best if comparison.select == "set" else [regimes.table.estimate.idxmax()]
    if is_null:
        return keys[0] not in kept
    return not keys[comparison.rivals].isin(kept).any()
