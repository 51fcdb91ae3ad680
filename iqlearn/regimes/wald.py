"""Standard errors by the delta method."""

import numpy as np

from iqlearn.common import Array
from iqlearn.core import sandwich
from iqlearn.core.steps import is_batched
from iqlearn.regimes.estimands import QTarget, Target
from iqlearn.regimes.iq.delta import LinearisedQ
from iqlearn.regimes.iq.outcome_distribution import ChanceQFunction
from iqlearn.regimes.iq.q_function import InteractiveQFunction, among_eligible

# Patients are taken in pieces that stay in the processor's cache.
_PIECE = 4_096


def can_linearise(target: Target) -> bool:
    """Otherwise a Wald interval takes its standard error from resamples."""
    q_function, sample = among_eligible(target.q_function), target.step.sample
    if not is_batched(target.q_function.steps) or isinstance(q_function, ChanceQFunction):
        return False
    if not isinstance(q_function, InteractiveQFunction):
        return True
    is_plain = sample.clusters is None and np.ndim(sample.solver.weights) == 0
    is_smooth = q_function.density == "normal" or (q_function.density == "empirical" and is_plain)
    return len(q_function.variances) == 1 and is_smooth


def standard_errors(target: Target) -> Array:
    """(cases, quantities)."""
    if isinstance(among_eligible(target.q_function), InteractiveQFunction):
        assert isinstance(target, QTarget)
        linearised = LinearisedQ(target)
        variances = [linearised.variance(piece) for piece in target.split(_PIECE)]
    else:
        covariance = step_covariance(target)
        gradients = (linear_gradient(piece) for piece in target.split(_PIECE))
        variances = [sandwich.quadratic_form(each, covariance) for each in gradients]
    return np.asarray(np.sqrt(np.vstack(variances)))


def step_covariance(target: Target) -> Array:
    """The covariance of a target's only regression, in its basis."""
    return sandwich.covariance(target.step, target.fits, target.cov_type)


def linear_gradient(target: Target) -> Array:
    """(cases, quantities, p): the derivative of a linear target, in its regression's basis."""
    to_coef = target.step.sample.solver.to_coef
    if not isinstance(target, QTarget):
        return to_coef[None]
    arms = [
        target.terms[target.step].matrix(arm) @ to_coef for arm in range(target.contrasts.shape[1])
    ]
    return np.moveaxis(np.tensordot(target.contrasts, arms, axes=1), 0, 1)
