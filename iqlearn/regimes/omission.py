"""Terms of an earlier stage that a later model leaves out.

The earlier stage sees only the later model's fitted values. An effect that this model cannot
express stays in its residuals, so those are then carried back too. Nothing here reads an outcome.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, compress
from typing import Any

import numpy as np

from iqlearn.common import CLEAR, Array
from iqlearn.core.association import association_test
from iqlearn.core.groups import crossed, indicators
from iqlearn.core.least_squares import LeastSquares
from iqlearn.formula.syntax import source
from iqlearn.formula.terms import Term, term_label
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.learner import Learner, changed, with_terms
from iqlearn.trial.assignment import has_declared_propensity
from iqlearn.trial.stage_design import StageDesign


@dataclass(frozen=True)
class OmittedColumns:
    """The earlier design's columns that a later formula lacks.

    ``spellings`` are the terms as a formula takes them, and blank for an offset. Those who have
    them were ``treated`` at the later stage, and are its ``rows`` if it uses them.
    """

    matrix: Array
    terms: list[str]
    spellings: list[str]
    treated: Array
    rows: Array

    @classmethod
    def of(cls, later: StageDesign, earlier: Sequence[StageDesign]) -> "OmittedColumns":
        history = earlier[0].history
        included = set(map(frozenset, later.column_terms))
        included |= {frozenset([offset]) for offset in later.formula.offsets}
        columns = [np.empty((len(history.skipped), 0))]
        terms, spellings = [], []
        rows = later.sample.features.covered & (later.sample.arms >= 0)
        if history.skipped.any():
            columns.append(1.0 * history.eligible[:, None])
            terms.append(f"I({getattr(earlier[0].treatment.eligible, 'text', '')})")
            spellings.append(terms[-1])
        for design in earlier:
            sample = design.sample
            rows = rows & ((sample.features.covered & (sample.arms >= 0)) | history.skipped)
            is_omitted = [frozenset(term) not in included for term in design.column_terms]
            if any(is_omitted):
                columns.append(sample.as_treated()[:, is_omitted])
                terms += map(term_label, compress(design.column_terms, is_omitted))
                spellings += map(_spelling, compress(design.column_terms, is_omitted))
            offset = sample.features.offset
            if offset is not None and design.formula.offsets != later.formula.offsets:
                columns.append(offset[:, None])
                terms.append(" + ".join(each.label for each in design.formula.offsets))
                spellings.append("")
        return cls(np.hstack(columns), terms, spellings, rows, rows & later.sample.used)


def find_omitted_terms(later: StageDesign, earlier: StageDesign) -> list[str]:
    """The earlier model's terms that the later one does not span, as bs(x) spans x."""
    omitted = OmittedColumns.of(later, [earlier])
    return list(dict.fromkeys(omitted.terms[each] for each in _unspanned(later, omitted)))


def learn_unconfounded(learner: Learner[Any], learn: Callable[[Any], FittedRegime]) -> FittedRegime:
    """A later model gains the terms that it omits if its allocation depends on them.

    No residual can mend that. Refusing would stop one randomised trial in a thousand, which the
    terms do no harm.
    """
    fit, adjusted = learn(learner), learner
    added: list[tuple[int, str]] = []
    while found := [each for each in find_confounders(fit) if each not in added]:
        for stage, term in found:
            adjusted = changed(adjusted, learner.data, with_terms(adjusted, stage, f"~ . + {term}"))
        fit, added = learn(adjusted), added + found
    if not added:
        return fit
    return replace(fit, learner=replace(fit.learner, formula=learner.formula), confounders=added)


def find_confounders(fit: FittedRegime) -> list[tuple[int, str]]:
    """Each omitted term, with its later stage, if that treatment depends on the omitted terms.

    A declared propensity takes the test's place.
    """
    designs = [stage.first_component.design for stage in fit.stages if stage.components]
    found = []
    for earlier, later in combinations(designs if fit.omitted else (), 2):
        if has_declared_propensity(fit.trial, later.stage):
            continue
        omitted = OmittedColumns.of(later, [earlier])
        if fit.incomplete:
            # Imputed values were drawn from the outcomes.
            names = {*earlier.formula.columns, *later.formula.columns}
            is_observed = np.all([fit.incomplete.series(name).notna() for name in names], axis=0)
            omitted = replace(omitted, treated=omitted.treated & is_observed)
        positions = [each for each in _unspanned(later, omitted) if omitted.spellings[each]]
        is_testable = positions and omitted.treated.any()
        if is_testable and _allocation_pvalue(later, omitted, positions) < CLEAR:
            found += [(later.stage, omitted.spellings[each]) for each in positions]
    return list(dict.fromkeys(found))


def _spelling(term: Term) -> str:
    return ":".join(source(each.tree) for each in term) or "1"


def _unspanned(later: StageDesign, omitted: OmittedColumns) -> list[int]:
    if not omitted.terms:
        return []
    solver = later.sample.solver
    adds_to_span = LeastSquares(np.hstack([solver.basis, omitted.matrix]), omitted.rows).kept
    return np.flatnonzero(adds_to_span[solver.rank :]).tolist()


def _allocation_pvalue(later: StageDesign, omitted: OmittedColumns, positions: list[int]) -> float:
    """The p-value that the treatment is unrelated to some omitted columns, given the model's."""
    from scipy.sparse.csgraph import connected_components

    sample, weights = later.sample, later.trial.base_weights
    rows = omitted.treated & (weights > 0)
    features, arms = sample.features[rows], sample.arms[rows]
    # Treatments that are never options for the same patient are never compared.
    _, menu = connected_components(features.options.T @ features.options, directed=False)
    given = np.hstack([features.main, crossed(features.contrast, menu[arms])])
    columns, clusters = omitted.matrix[:, positions][rows], sample.treated_together(rows)
    return association_test(indicators(arms), columns, given, weights[rows], clusters).pvalue
