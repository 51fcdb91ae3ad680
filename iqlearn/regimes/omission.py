"""Terms of an earlier stage that a later model leaves out, and whose effects it would lose.

The earlier stage sees only the later model's fitted values. An effect that this model cannot
express stays in its residuals, unless those are carried back too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from iqlearn.common import CLEAR, Array, quote
from iqlearn.core.association import association_pvalue
from iqlearn.core.groups import crossed
from iqlearn.core.least_squares import LeastSquares, is_exact_fit
from iqlearn.core.regression_steps import RegressionStep
from iqlearn.core.score_tests import Test, omitted_terms, omitted_terms_in_few_clusters
from iqlearn.core.steps import Fits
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

    def test(self, step: RegressionStep, fits: Fits) -> Test | None:
        if not self.terms:
            return None
        return omitted_terms(step, fits, self.matrix, self.rows)

    def clearly_matter(self, step: RegressionStep, fits: Fits) -> bool:
        if not self.terms or is_exact_fit(fits[step].response, step.residuals(fits)):
            return False
        # The score statistic cannot exceed the number of clusters, so few give it little power.
        cutoff = special.chdtri(len(self.terms), CLEAR)
        if step.sample.clusters is not None and step.sample.degrees_of_freedom < 4 * cutoff:
            test = omitted_terms_in_few_clusters(step, fits, self.matrix, self.rows)
        else:
            test = self.test(step, fits)
        return test is not None and test.pvalue < CLEAR

    def fitted(
        self, step: RegressionStep, fits: Fits, weights: Array
    ) -> tuple[tuple[str, ...], Array]:
        """The terms that add to the model's, and their (n,) effect on its residuals."""
        rank, columns = step.sample.solver.rank, [step.sample.solver.basis, self.matrix]
        joint = LeastSquares(np.hstack(columns), self.rows, weights)
        terms = dict.fromkeys(np.array(self.terms)[joint.kept[rank:]].tolist())
        return tuple(terms), self.matrix @ joint.coefficients(step.residuals(fits))[rank:]


@dataclass(frozen=True)
class Omission:
    """One that the data clearly reject."""

    model: str
    earlier_stage: int
    terms: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"The {self.model.lower()} leaves out the stage-{self.earlier_stage} terms "
            f"{quote(self.terms, most=20)}, and the data reject that (p < {CLEAR:g})."
        )

    @property
    def note(self) -> str:
        return (
            f"{self} So that their effects are not lost, its residuals are carried back, as by "
            'pseudo_outcome="regret". Adding the terms to it is more precise; '
            'pseudo_outcome="fitted" gives the published estimator.'
        )

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self} {reason}, so add them to that model; or, for the published estimator, pass "
            'pseudo_outcome="fitted".'
        )


def find_omission(
    later: StageDesign, step: RegressionStep, fits: Fits, earlier: StageDesign
) -> Omission | None:
    omitted, weights = OmittedColumns.of(later, [earlier]), later.trial.base_weights
    if not omitted.clearly_matter(step, fits):
        return None
    terms, effect = omitted.fitted(step, fits, weights)
    omission = Omission(later.title, earlier.stage, terms)
    if predicts_treatment(effect, step, weights, omitted.rows):
        raise omission.refusal(
            f"They also predict {later.treatment.name!r}, whose effect they would confound"
        )
    return omission


def predicts_treatment(effect: Array, step: RegressionStep, weights: Array, rows: Array) -> bool:
    """Carrying back residuals trusts the contrast, which needs a treatment blind to the effect."""
    from scipy.sparse.csgraph import connected_components

    features, arms = step.sample.features[rows], step.sample.arms[rows]
    # Treatments that are never options for the same patient are never compared.
    _, menu = connected_components(features.options.T @ features.options, directed=False)
    given = np.hstack([features.main, crossed(features.contrast, menu[arms])])
    treated, clusters = crossed(features.contrast, arms), step.sample.treated_together(rows)
    return association_pvalue(treated, effect[rows, None], given, weights[rows], clusters) < CLEAR
