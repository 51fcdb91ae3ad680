"""Fitting step by step when stage-2 covariates are missing.

Only a stage-1 formula says which covariates are baseline ones, so each such step imputes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from iqlearn.common import fields_of
from iqlearn.formula.table import Table
from iqlearn.regimes.component import Component
from iqlearn.regimes.iq import regressions
from iqlearn.regimes.pooling import PooledComponent, with_complete_data
from iqlearn.trial.allocation import with_allocation_weights
from iqlearn.trial.imputation import imputer_for
from iqlearn.trial.reading import read_trial
from iqlearn.trial.stage_design import StageDesign


@dataclass(frozen=True, eq=False)
class PooledStep(PooledComponent):
    """``combine`` takes the models from the fit to the complete rows, and imputes for them all."""

    on_complete_rows: Component = field(kw_only=True)


def pooled_step(on_complete_rows: Component, members: Sequence[Component]) -> Component:
    if not members:
        return on_complete_rows
    return PooledStep(**fields_of(members[0]), members=members, on_complete_rows=on_complete_rows)


def on_complete_rows(component: Component) -> Component:
    return component.on_complete_rows if isinstance(component, PooledStep) else component


def needs_imputation(stage1: StageDesign) -> bool:
    later = [name for name in stage1.trial.incomplete if name not in stage1.formula.columns]
    return replace(stage1.trial, incomplete=later).needs_imputation


def imputed_stage2(stage1: Component) -> list[Component]:
    """The stage-2 regression on each imputed dataset; none if nothing is to be imputed."""
    if not needs_imputation(stage1.design):
        return []
    stage2, options = stage1.chain[0], stage1.options
    trial, formula = stage2.trial, stage2.formula.text
    imputer = imputer_for(trial, [[stage1.design.formula.text], [formula]])
    if not imputer.missing_counts:
        return []
    frames = imputer.frames(trial.options.imputations, np.random.default_rng(options.seed))
    formulas, complete = ["~ 1", formula], with_complete_data(trial.options)
    trials = (read_trial(Table(frame), formulas, complete) for frame in frames)
    weighted = (with_allocation_weights(each, formulas) for each in trials)
    return [regressions.fit_outcome(each, formula, options) for each in weighted]
