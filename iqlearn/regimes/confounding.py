"""Whether a fit's regressions allow for propensities that were given only after it was made.

Those correct the values. The regressions stay confounded by whatever moved them, unless they have
it as a term.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from iqlearn.common import NotEstimableError, quote
from iqlearn.core.groups import indicators, patterns
from iqlearn.core.least_squares import LeastSquares, is_exact_fit
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.trial.assignment import propensities_by_treatment
from iqlearn.trial.propensity_models import Assignment
from iqlearn.trial.stage_design import StageDesign
from iqlearn.trial.trial import is_formula


def check_allows_for(
    fit: FittedRegime, number: int, propensity: Any, assignments: Sequence[Assignment]
) -> None:
    """A stage's effects rest on its own regressions and on the later ones."""
    given = propensities_by_treatment(fit.trial, propensity)
    declared = propensities_by_treatment(fit.trial, fit.trial.options.propensity)
    for stage in fit.stages[number - 1 :]:
        name, assignment = fit.trial.treatment(stage.number).name, assignments[stage.number - 1]
        source, own = given.get(name), declared.get(name, "")
        # Numbers are the same for all who have the same options.
        if not isinstance(source, str) or source == own:
            continue
        for design in (each.design for each in stage.components if each.scale != "log variance"):
            if assignment.design:
                known = {*design.formula.columns, *fit.trial.options.treatments}
                known |= set(fit.trial.parse(own).columns if is_formula(own) else ())
                columns = assignment.design.formula.columns
                if lacking := [each for each in columns if each not in known]:
                    raise NotEstimableError(
                        f"The propensity of {name!r} depends on {quote(lacking)}, which the "
                        f"{design.title.lower()} lacks, so its effects may be confounded. Add "
                        "those terms to it."
                    )
            elif not _explains(design, assignment):
                raise NotEstimableError(
                    f"{source!r} differs between patients in a way that the {design.title.lower()} "
                    "ignores, so its effects may be confounded. Give propensity= to the learner."
                )


def _explains(design: StageDesign, assignment: Assignment) -> bool:
    """Whether each arm's log odds are linear in the terms and the path, as a stratum's are."""
    sample, features = design.sample, design.sample.features
    earlier = [each.arms for each in design.trial.treatments[: design.stage - 1]]
    terms = np.hstack([features.main, indicators(patterns(*earlier, features.options))])
    received = assignment.of_arms(sample.arms)
    is_randomised = sample.used & (received > 0) & (received < 1)
    for arm in np.unique(sample.arms[is_randomised]):
        rows = is_randomised & (sample.arms == arm)
        log_odds = special.logit(np.where(rows, received, 0.5))
        if not is_exact_fit(log_odds, log_odds - LeastSquares(terms, rows).project(log_odds)):
            return False
    return True
