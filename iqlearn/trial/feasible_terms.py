"""Adjusting a stage's regression for its feasible sets.

Treatments were randomised within each set. Where two sets share a treatment, a model that does not
tell them apart compares patients across sets, and so confounds the effects.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core.groups import indicators, patterns
from iqlearn.core.least_squares import basis_beyond
from iqlearn.trial.stage_design import StageDesign


def adjusted_for_sets(build: Callable[[str], StageDesign], text: str) -> StageDesign:
    """The design of a formula, with the terms that it needs to give each set its own level."""
    design = build(text)
    if design.history.feasible is None:
        return design
    sets, used = indicators(patterns(design.history.feasible)), design.sample.used
    columns, added = design.sample.solver.basis, []
    unexplained = basis_beyond(sets, columns, used).shape[1]
    for term, values in _candidates(design):
        if not unexplained:
            break
        extended = np.hstack([columns, values])
        if (remaining := basis_beyond(sets, extended, used).shape[1]) < unexplained:
            columns, unexplained = extended, remaining
            added.append(term)
    return replace(build(" + ".join([text, *added])), added_terms=added) if added else design


def _candidates(design: StageDesign) -> Iterator[tuple[str, Array]]:
    """What decides the sets, and then the products of those: each as a term and its columns."""
    table, treatment = design.history.table, design.treatment
    deciding = {
        f"as.numeric({condition.expression})": 1.0 * condition.evaluate(table)[0][:, None]
        for condition in treatment.feasible.values()
    }
    for name, _ in treatment.never_after:
        deciding[f"`{name}`"] = indicators(table[name].labels.codes)
    for order in range(1, len(deciding) + 1):
        for terms in itertools.combinations(deciding, order):
            yield ":".join(terms), functools.reduce(_products, map(deciding.__getitem__, terms))


def _products(left: Array, right: Array) -> Array:
    return np.asarray(left[:, :, None] * right[:, None]).reshape(len(left), -1)
