"""Standard errors by the delta method."""

import numpy as np

from iqlearn.common import Array
from iqlearn.estimators.iq_learning import InteractiveQFunction
from iqlearn.inference import sandwich
from iqlearn.inference.delta_iq import LinearisedQ
from iqlearn.inference.targets import QTarget, Target

# Patients are taken in pieces that stay in the processor's cache.
_PIECE = 4_096


def standard_errors(target: Target) -> Array:
    """(cases, quantities)."""
    if isinstance(target.q_function, InteractiveQFunction):
        assert isinstance(target, QTarget)
        linearised = LinearisedQ(target.q_function, target)
        variances = [linearised.variance(piece) for piece in target.split(_PIECE)]
    else:
        covariance = step_covariance(target)
        gradients = (linear_gradient(piece) for piece in target.split(_PIECE))
        variances = [sandwich.quadratic_form(each, covariance) for each in gradients]
    return np.asarray(np.sqrt(np.vstack(variances)))


def step_covariance(target: Target) -> Array:
    """The covariance of a target's only regression, in its basis."""
    (step,), (fit,) = target.q_function.steps, target.fits
    return sandwich.covariance(step, fit, target.cov_type)


def linear_gradient(target: Target) -> Array:
    """(cases, quantities, p): the derivative of a linear target, in its regression's basis."""
    to_coef = target.q_function.steps[0].sample.solver.to_coef
    if not isinstance(target, QTarget):
        return to_coef[None]
    arms = [target.features[0].matrix(arm) @ to_coef for arm in range(target.contrasts.shape[1])]
    return np.moveaxis(np.tensordot(target.contrasts, arms, axes=1), 0, 1)
