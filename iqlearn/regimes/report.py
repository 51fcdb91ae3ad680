"""The contents of the one-page report."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from iqlearn.common import NotEstimableError, Seed
from iqlearn.regimes.covariates import describe
from iqlearn.regimes.fitted import Stage
from iqlearn.regimes.intervals import Options
from iqlearn.regimes.small_groups import LEAST_PATIENTS, has_small_level, small_group_names
from iqlearn.regimes.words import exact_rule, simple_rule
from iqlearn.reporting.page import Page
from iqlearn.reporting.summary import Section, Summary

if TYPE_CHECKING:
    from iqlearn.regimes.regime_results import RegimeResults


def build_report(
    regime: "RegimeResults", title: str, propensity: Any, alpha: float, rng: Seed
) -> str:
    page = Page(title)
    page.text(*regime._about())
    page.heading("Patient flow")
    page.figure(regime.plot_flow(), "The number of patients on each path through the trial.")
    for stage in regime._stages:
        if stage.regressions:
            _describe_stage(page, regime, stage, alpha, rng)

    page.heading("How well do the strategies do?")
    page.text("A strategy's value is the result to expect if every patient followed it.")
    try:
        learned = regime.value(propensity=propensity, rng=rng)
        embedded = regime.embedded_regimes(propensity=propensity, alpha=alpha, rng=rng)
    except NotEstimableError as error:
        if propensity is not None:
            raise
        page.text(f"These data cannot give the values. {error}")
    else:
        page.summary(learned.summary(alpha))
        page.figure(embedded.plot(), "The fixed strategies that are built into the trial's design.")
        page.summary(embedded.summary())

    page.heading("For the statistician")
    page.summary(_statistical_summary(regime, alpha, rng))
    page.figure(regime.plot_diagnostics(), "The residuals of each regression.")
    return page.render()


def _statistical_summary(regime: "RegimeResults", alpha: float, rng: Seed) -> Summary:
    """The fit's summary, less whatever describes or names a small group."""
    options, checks = Options(alpha, "m_out_of_n", rng=rng), regime.checks(alpha)
    sections = []
    for regression in regime._regressions:
        section, hidden = regression._section(options), small_group_names(regression._design)
        if hidden:
            note = f"Coefficients that describe under {LEAST_PATIENTS} patients are withheld."
            section = replace(
                section,
                table=section.table.drop(hidden, errors="ignore"),
                above=[line for line in section.above if not _names_level(line, hidden)],
                below=[*section.below, note],
            )
            checks["try"] = [
                "See checks()." if _names_level(e, hidden) else e for e in checks["try"]
            ]
        sections.append(section)
    return regime._summary(sections, checks, is_whole=True)


def _names_level(text: str, coefficients: list[str]) -> bool:
    return any(name.endswith("]") and name in text for name in coefficients)


def _describe_stage(
    page: Page, regime: "RegimeResults", stage: Stage, alpha: float, rng: Seed
) -> None:
    page.heading(f"Stage {stage.number}: choosing {stage.labels.name}")
    groups, typical, used = simple_rule(stage)
    contrast_names = stage.designs[0].names[stage.designs[0].sample.features.main.shape[1] :]
    is_private = set(contrast_names) & set(small_group_names(stage.designs[0]))
    exact = None if is_private else exact_rule(stage)
    agreement = np.average(groups["share given it"], weights=groups["number"])
    page.text(*([exact] if exact else []))
    page.text(
        f"The simple rule below gives the model's recommendation for {agreement:.0%} of the "
        "patients."
    )
    page.items(
        [
            f"{'Everyone' if name == 'Everyone' else f'If {name}'}: give {stage.labels.name} = "
            f"{label}."
            for name, label in groups["recommended"].items()
        ]
    )
    treatment = stage.trial.treatment(stage.number)
    if limits := treatment.describe():
        page.text(f"These limits come before the rule, and overrule it. {'. '.join(limits)}.")
    below = []
    if stage.is_quick:
        groups = groups.join(_advantage(stage, groups, typical, alpha, rng))
        below = [
            "The advantage is over the next best treatment, for a typical patient of the group, "
            f"with its {100 * (1 - alpha):g}% interval. If that includes zero, the data leave the "
            "choice open."
        ]
        below += [
            f"Typical where {name}: {describe(dict(row.items()))}."
            for name, row in typical.astype(object).iterrows()
            if len(row)
        ]
    page.summary(
        Summary("", [Section("", groups, below=below, formats={"share given it": "percent"})])
    )
    for name in [each for each in used if not has_small_level(stage, each)][:2]:
        try:
            figure = regime.plot_rule(str(name), stage=stage.number, alpha=alpha, rng=rng)
        except NotEstimableError:
            # The typical patient may have no choice to draw; the table above still stands.
            continue
        page.figure(
            figure,
            f"The treatment effect against {name}. The choice changes where it crosses zero.",
        )


def _advantage(
    stage: Stage, groups: pd.DataFrame, typical: pd.DataFrame, alpha: float, rng: Seed
) -> pd.DataFrame:
    arms, merits = np.eye(len(stage.labels)), stage.direction * stage.q_values(typical)
    limits = np.full((len(groups), 3), np.nan)
    for row, label in enumerate(groups["recommended"]):
        own = stage.labels.tolist().index(label)
        rivals = np.where(np.arange(len(arms)) == own, np.nan, merits[row])
        if not np.isnan(rivals).all():
            contrast = stage.direction * (arms[[own]] - arms[np.nanargmax(rivals)])
            found = stage.intervals(typical.iloc[[row]], contrast, stage.options(alpha, rng=rng))
            limits[row] = np.ravel(found.arrays)
    return pd.DataFrame(limits, groups.index, ["advantage", "lower", "upper"])
