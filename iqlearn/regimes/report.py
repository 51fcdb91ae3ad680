"""The contents of the one-page report."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import NotEstimableError, Seed, fixed_seed
from iqlearn.regimes import summaries
from iqlearn.regimes.covariates import describe
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.intervals import IntervalOptions
from iqlearn.regimes.model_checks import check_table
from iqlearn.regimes.regime_values import (
    CrossFitting,
    embedded_values,
    evaluations_of,
    regime_value,
)
from iqlearn.regimes.regression_tables import regression_section
from iqlearn.regimes.rule_plot import plot_rule
from iqlearn.regimes.small_groups import LEAST_PATIENTS, has_small_level, small_group_names
from iqlearn.regimes.stage import Stage
from iqlearn.regimes.words import exact_rule, simple_rule
from iqlearn.reporting.page import Page
from iqlearn.reporting.summary import Section, Summary
from iqlearn.reporting.trial_plots import plot_flow
from iqlearn.trial.flow import flow_table


def build_report(fit: FittedRegime, title: str, propensity: Any, alpha: float, rng: Seed) -> str:
    page = Page(title)
    page.text(*summaries.describe_regime(fit))
    page.heading("Patient flow")
    flow = plot_flow(fit.trial.names.table(flow_table(fit.trial)))
    page.figure(flow, "The number of patients on each path through the trial.")
    for stage in fit.stages:
        if stage.components:
            _describe_stage(page, stage, stage.interval_options(alpha, rng=rng))

    page.heading("How well do the strategies do?")
    page.text("A strategy's value is the result to expect if every patient followed it.")
    try:
        evaluations = evaluations_of(fit, None, propensity)
        learned = regime_value(fit, evaluations, None, CrossFitting(), fixed_seed(rng))
        if fit.trial.censoring:
            evaluations = evaluations_of(fit, None, propensity, labels_alone=True)
        embedded = embedded_values(fit, evaluations, {}, alpha, fixed_seed(rng))
    except NotEstimableError as error:
        if propensity is not None:
            raise
        page.text(f"These data cannot give the values. {error}")
    else:
        page.summary(learned.summary(alpha))
        page.figure(embedded.plot(), "The fixed strategies that are built into the trial's design.")
        page.summary(embedded.summary())
        if fit.trial.censoring:
            page.figure(embedded.plot_survival(), "Survival under each fixed strategy.")

    page.heading("For the statistician")
    page.summary(_statistical_summary(fit, alpha, rng))
    page.figure(summaries.plot_residuals(fit), "The residuals of each regression.")
    return page.render()


def _statistical_summary(fit: FittedRegime, alpha: float, rng: Seed) -> Summary:
    """The fit's summary, less whatever describes or names a small group."""
    options = IntervalOptions(alpha, "m_out_of_n", rng=rng)
    checks, sections = check_table(fit, alpha, fixed_seed(rng)), []
    for component in fit.components:
        section = regression_section(component, options)
        if hidden := small_group_names(component.design):
            note = f"Coefficients that describe under {LEAST_PATIENTS} patients are withheld."
            section = replace(
                section,
                table=section.table.drop(
                    index=list(map(fit.trial.names.term, hidden)), errors="ignore"
                ),
                above=[line for line in section.above if not _names_level(line, hidden)],
                below=[*section.below, note],
            )
            checks["try"] = [
                "See checks()." if _names_level(text, hidden) else text for text in checks["try"]
            ]
        sections.append(section)
    return summaries.regime_summary(fit, sections, checks, resampled=True)


def _names_level(text: str, coefficients: list[str]) -> bool:
    return any(name.endswith("]") and name in text for name in coefficients)


def _describe_stage(page: Page, stage: Stage, options: IntervalOptions) -> None:
    treatment, names = stage.trial.treatment(stage.number), stage.trial.names
    page.heading(f"Stage {stage.number}: choosing {names(treatment.name)}")
    groups, typical, used = simple_rule(stage)
    contrast_names = stage.designs[0].names[stage.designs[0].sample.features.main.shape[1] :]
    is_private = set(contrast_names) & set(small_group_names(stage.designs[0]))
    exact = None if is_private else exact_rule(stage)
    agreement = np.average(groups["share given it"], weights=groups["number"])
    if exact:
        page.text(exact)
    page.text(
        f"The simple rule below gives the model's recommendation for {agreement:.0%} of the "
        "patients."
    )
    page.items(
        [
            f"{'Everyone' if name == 'Everyone' else f'If {name}'}: give {names(treatment.name)} = "
            f"{label}."
            for name, label in groups["recommended"].items()
        ]
    )
    if limits := treatment.describe():
        page.text(f"These limits come before the rule, and overrule it. {'. '.join(limits)}.")
    below = []
    if stage.is_quick:
        groups = groups.join(_advantage(stage, groups, typical, options))
        below = [
            "The advantage is over the next best treatment, for a typical patient of the group, "
            f"with its {100 * (1 - options.alpha):g}% interval. If that includes zero, the data "
            "leave the choice open."
        ]
        below += [
            f"Typical where {name}: {describe(dict(row.items()), names)}."
            for name, row in typical.astype(object).iterrows()
            if len(row)
        ]
    section = Section("", groups, below=below, formats={"share given it": "percent"})
    page.summary(Summary("", [section]))
    for name in [each for each in used if not has_small_level(stage, each)][:2]:
        try:
            figure = plot_rule(stage, str(name), {}, options if stage.is_quick else None, None)
        except NotEstimableError:
            # The typical patient may have no choice to draw; the table above still stands.
            continue
        page.figure(
            figure,
            f"The effect against {names(name)}. The choice changes where it crosses zero.",
        )


def _advantage(
    stage: Stage, groups: pd.DataFrame, typical: pd.DataFrame, options: IntervalOptions
) -> pd.DataFrame:
    labels = stage.rule.labels.tolist()
    arms = np.eye(len(labels))
    signed = stage.direction * stage.rule.q_values(stage.patients(typical))
    limits = np.full((len(groups), 3), np.nan)
    for row, label in enumerate(groups["recommended"]):
        own = labels.index(label)
        rivals = np.where(np.arange(len(arms)) == own, np.nan, signed[row])
        if not np.isnan(rivals).all():
            contrast = stage.direction * (arms[[own]] - arms[np.nanargmax(rivals)])
            found = stage.intervals(stage.patients(typical.iloc[[row]]), contrast, options)
            limits[row] = np.ravel(found.arrays)
    return pd.DataFrame(limits, groups.index, ["advantage", "lower", "upper"])
