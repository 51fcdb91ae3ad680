"""Terms of an earlier stage that a later model leaves out.

The earlier stage sees only the later model's fitted values. An effect that this model cannot
express stays in its residuals, so those are then carried back too. Nothing here reads an outcome.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iqlearn.common import CLEAR, Array, quote
from iqlearn.core.association import association_test
from iqlearn.core.groups import crossed, indicators
from iqlearn.core.least_squares import LeastSquares
from iqlearn.formula.terms import term_label
from iqlearn.trial.stage_design import StageDesign


@dataclass(frozen=True)
class OmittedColumns:
    """The earlier design's columns that a later formula lacks, and the rows that have them."""

    matrix: Array
    terms: list[str]
    rows: Array

    @classmethod
    def of(cls, later: StageDesign, earlier: Sequence[StageDesign]) -> "OmittedColumns":
        history = earlier[0].history
        included = set(map(frozenset, later.column_terms))
        included |= {frozenset([offset]) for offset in later.formula.offsets}
        columns = [np.empty((len(history.skipped), 0))]
        terms = []
        rows = later.sample.used
        if history.skipped.any():
            columns.append(1.0 * history.eligible[:, None])
            terms.append(f"I({getattr(earlier[0].treatment.eligible, 'text', '')})")
        for design in earlier:
            sample = design.sample
            rows = rows & ((sample.features.covered & (sample.arms >= 0)) | history.skipped)
            is_omitted = [frozenset(term) not in included for term in design.column_terms]
            if any(is_omitted):
                columns.append(sample.as_treated()[:, is_omitted])
                terms += np.array([*map(term_label, design.column_terms)])[is_omitted].tolist()
            offset = sample.features.offset
            if offset is not None and design.formula.offsets != later.formula.offsets:
                columns.append(offset[:, None])
                terms.append(" + ".join(each.label for each in design.formula.offsets))
        return cls(np.hstack(columns), terms, rows)


def find_omitted_terms(later: StageDesign, earlier: StageDesign) -> list[str]:
    """The earlier model's terms that the later one does not span, as bs(x) spans x.

    It is an error if the later treatment clearly depends on them.
    """
    omitted, solver = OmittedColumns.of(later, [earlier]), later.sample.solver
    if not omitted.terms:
        return []
    adds_to_span = LeastSquares(np.hstack([solver.basis, omitted.matrix]), omitted.rows).kept
    positions = np.flatnonzero(adds_to_span[solver.rank :]).tolist()
    if positions and _allocation_pvalue(later, omitted, positions) < CLEAR:
        worst = min(positions, key=lambda each: _allocation_pvalue(later, omitted, [each]))
        raise ValueError(
            f"The {later.title.lower()} leaves out the stage-{earlier.stage} term "
            f"{quote([omitted.terms[worst]])}, on which the allocation of "
            f"{later.treatment.name!r} depends (p < {CLEAR:g}). That would confound its effect, so "
            "add the term to that model; or, for the published estimator, pass "
            'pseudo_outcome="fitted".'
        )
    return list(dict.fromkeys(omitted.terms[each] for each in positions))


def _allocation_pvalue(later: StageDesign, omitted: OmittedColumns, positions: list[int]) -> float:
    """The p-value that the treatment is unrelated to some omitted columns, given the model's."""
    from scipy.sparse.csgraph import connected_components

    sample, rows = later.sample, omitted.rows
    features, arms = sample.features[rows], sample.arms[rows]
    # Treatments that are never options for the same patient are never compared.
    _, menu = connected_components(features.options.T @ features.options, directed=False)
    given = np.hstack([features.main, crossed(features.contrast, menu[arms])])
    weights = np.broadcast_to(sample.solver.weights, len(rows))[rows]
    columns, clusters = omitted.matrix[:, positions][rows], sample.treated_together(rows)
    return association_test(indicators(arms), columns, given, weights, clusters).pvalue
