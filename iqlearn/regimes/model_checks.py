"""A regime's model checks, each with the next thing to try, and its influential patients."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array, count
from iqlearn.core import score_tests as checks
from iqlearn.core.bootstrap import refit_rescued
from iqlearn.core.score_tests import Test
from iqlearn.core.steps import LinearStep, LogisticStep, is_batched
from iqlearn.regimes.fitted import Stage
from iqlearn.regimes.iq.q_function import VarianceStep
from iqlearn.regimes.omission import OmittedColumns
from iqlearn.regimes.regression_results import RegressionResults

Row = tuple[str, str, Test | None, str]
# Leaving out a patient costs a refit and a prediction for all, so large trials try the likeliest.
_MOST_LEFT_OUT = 500
_MOST_JUDGED = 2_000


def check_table(stages: Sequence[Stage], alpha: float, *, resamples: bool) -> pd.DataFrame:
    rows = {
        (model, check): (
            test.statistic,
            test.pvalue,
            test.pvalue < alpha,
            advice * (test.pvalue < alpha),
        )
        for model, check, test, advice in _run(
            [each for each in stages if each.regressions], resamples
        )
        if test is not None
    }
    index = pd.MultiIndex.from_tuples(list(rows), names=["model", "check"])
    return pd.DataFrame(list(rows.values()), index, ["statistic", "pvalue", "flagged", "try"])


def _run(stages: Sequence[Stage], resamples: bool) -> Iterator[Row]:
    for position, stage in reversed(list(enumerate(stages))):
        for regression in stage.regressions:
            step = regression._step
            if isinstance(step, LinearStep) and not regression._residuals().is_exact:
                yield _non_linearity(regression, step)
                for earlier in reversed(stages[:position]):
                    yield _earlier_terms(regression, step, earlier)
                if regression is stages[-1].regressions[0]:
                    yield _influence(regression, stages)
            elif isinstance(step, VarianceStep) and resamples and is_batched([step]):
                yield from _density(regression, step, stage.density)


def _non_linearity(regression: RegressionResults, step: LinearStep) -> Row:
    """Against the square of each continuous term, and of the fitted values."""
    sample, names = step.sample, np.array(regression._design.names)
    features, codes = sample.features, sample.features.coding[sample.arms]
    parts = [_squares(features.contrast, sample.used) * code[:, None] for code in codes.T]
    fitted = step.fitted(regression._fits).T
    added = np.hstack([_squares(features.main, sample.used), *parts, _squares(fitted, sample.used)])
    test = checks.omitted_terms(step, regression._fits, added, sample.used)
    advice = "Add interactions between the covariates, or use a flexible learner."
    if test and test.worst < len(names):
        advice = f"Let {names[test.worst]} bend, with a spline such as bs(x, df=4)."
    return regression._design.title, "non-linearity", test, advice


def _squares(matrix: Array, rows: Array) -> Array:
    # A column of two values has no curve. Centring keeps large numbers from swamping one.
    values = matrix[rows]
    is_curved = ((values > values.min(axis=0)) & (values < values.max(axis=0))).any(axis=0)
    return np.asarray((matrix - values.mean(axis=0)) ** 2 * is_curved)


def _earlier_terms(regression: RegressionResults, step: LinearStep, earlier: Stage) -> Row:
    designs = [
        each._design
        for each in earlier.regressions
        if isinstance(each._step, LinearStep) or not each._step.is_batched
    ]
    omitted = OmittedColumns.of(regression._design, designs)
    test = omitted.test(step, regression._fits)
    first = omitted.terms[test.worst] if test else ""
    advice = f"Add the stage-{earlier.number} terms to it, first {first}"
    if earlier.carries_residuals:
        advice += ". Its residuals are carried back, so nothing is lost but precision."
    else:
        advice += '; or pass pseudo_outcome="regret".'
    return regression._design.title, f"stage-{earlier.number} terms", test, advice


def _influence(regression: RegressionResults, stages: Sequence[Stage]) -> Row:
    test = checks.largest_influence(regression._step, regression._fits)
    advice = "Check the patients at the top of influence()."
    if test.pvalue < 0.5 and all(stage.is_quick for stage in stages):
        flips = sum(_flips(stage, np.array([test.worst]))[0] for stage in stages)
        advice += f" Leaving out one changes {count(flips, 'recommendation')}."
    return regression._design.title, "influential patients", test, advice


def _density(regression: RegressionResults, step: VarianceStep, density: Any) -> Iterator[Row]:
    if step.result(regression._fits).exact[0]:
        return
    terms = np.hstack(
        [step.mean.sample.as_treated(), _squares(step.sample.features.main, step.sample.used)]
    )
    spread, shape, arms = checks.spread_and_shape(
        step, regression._target, regression._units, terms
    )
    title = regression._design.title
    option = "main_variance" if title.startswith("Main") else "contrast_variance"
    allowed = "Nothing: the density in use allows for this."
    yield (
        title,
        "non-constant variance",
        spread,
        f"Add terms of the mean model to {option}, or let its terms bend.",
    )
    yield title, "normality", shape, 'Use density="empirical".' if density == "normal" else allowed
    is_pooled = density not in ("empirical", "kernel")
    yield (
        title,
        "arms differ",
        arms,
        f'Add the treatment to {option}, or use density="empirical".' if is_pooled else allowed,
    )


def influence_table(stages: Sequence[Stage]) -> pd.DataFrame:
    stages = [each for each in stages if each.regressions]
    regressions = [each for stage in reversed(stages) for each in stage.regressions]
    columns: dict[str, Array] = {
        each._design.title: np.where(
            each._step.sample.used, checks.cooks_distance(each._step, each._fits), np.nan
        )
        for each in regressions
        if each._step.is_batched
        and not isinstance(each._step, VarianceStep | LogisticStep)
        and not each._residuals().is_exact
    }
    used = np.flatnonzero(np.logical_or.reduce([each._step.sample.used for each in regressions]))
    largest = np.fmax.reduce([np.zeros(len(stages[0].trial.table)), *columns.values()])
    order = used[np.argsort(-largest[used], kind="stable")]
    table = pd.DataFrame(
        {name: values[order] for name, values in columns.items()},
        stages[0].trial.table.frame.index[order],
    )
    for stage in stages:
        tried = order[: _MOST_LEFT_OUT if stage.is_quick else 10]
        table[f"stage-{stage.number} flips"] = np.append(
            _flips(stage, tried), np.full(len(order) - len(tried), np.nan)
        )
    return table


def _flips(stage: Stage, left_out: Array) -> Array:
    """How many other patients' recommendations change when each of these rows is left out."""
    units, has_choice = stage.units, np.flatnonzero(stage.best(None) >= 0)
    judged = has_choice[:: 1 + (len(has_choice) - 1) // _MOST_JUDGED]
    before = stage.best_under(stage.fits.branch(), judged)[0]
    flips = []
    for some in np.array_split(left_out, 1 + len(left_out) * len(units.unit) // 2**18):
        counts = np.tile(np.arange(len(units) + 1) < len(units), (len(some), 1))
        counts[np.arange(len(some)), units.unit[some]] = False
        fits, _ = refit_rescued(stage.fitted().steps, units, counts)
        flips.append(
            np.sum((stage.best_under(fits, judged) != before) & (judged != some[:, None]), axis=1)
        )
    return np.asarray(np.rint(np.concatenate(flips) * len(has_choice) / len(judged)))
