"""IQ-learning's models, as its methods section describes them."""

from collections.abc import Iterator
from typing import Any

from iqlearn.core.families import GAUSSIAN
from iqlearn.regimes.fitted import FittedRegime
from iqlearn.regimes.iq import roles
from iqlearn.regimes.iq.noise import ROWS_FOR_SD, ROWS_FOR_SHAPE, ROWS_PER_COEFFICIENT
from iqlearn.regimes.iq.scipy_density import density_name
from iqlearn.regimes.model_prose import describe_pseudo_outcome, name_model

_RESPONSES = {
    roles.MAIN.role: "The mean of the fitted main effect",
    roles.MAIN_VARIANCE.role: "The log variance of the main effect",
    roles.CONTRAST_MEAN: "The mean of the fitted contrast",
    roles.CONTRAST_VARIANCE: "The log variance of the contrast",
    roles.ELIGIBILITY.role: "The probability of being eligible for the second treatment",
    roles.INELIGIBLE.role: "The outcome of those who were not eligible",
}
_DENSITIES = {
    "empirical": "the empirical distribution of the standardised residuals in each first arm",
    "kernel": "a kernel density of the standardised residuals in each first arm",
}


def describe_iq_models(fit: FittedRegime, density: Any, pools_noise: bool) -> Iterator[str]:
    first, second = fit.stages
    yield "The regime was learned by Interactive Q-learning (Laber et al., 2014)."
    yield (
        f"Stage 2 had {name_model(second.first_component)}, whose predictions were split into a "
        "main effect and a treatment contrast."
    )
    # With several second treatments, each has a contrast of its own with the same models.
    models = {each.key.role: name_model(each) for each in first.components}
    yield from (
        f"{text} had {models[role]}." for role, text in _RESPONSES.items() if role in models
    )
    name = density_name(density)
    yield (
        "The stage-1 Q-function averaged the best second treatment's Q-value over "
        f"{_DENSITIES.get(name, f'a {name} distribution for the standardised residuals')}."
    )
    if (family := fit.trial.outcome.family) != GAUSSIAN:
        yield f"The main effect and the contrast were on the scale of the {family.scale}."
    yield from describe_pseudo_outcome(fit)
    if fit.target is None:
        return
    yield "The distribution of the outcome followed from those models (Linn et al., 2017)."
    if pools_noise:
        yield "The stage-2 residuals had one distribution for all patients."
        return
    squares, slopes, linear = ROWS_PER_COEFFICIENT.values()
    yield (
        "Unlike in that paper, the stage-2 residuals on each path of treatments had their own "
        f"variance if there were at least {ROWS_FOR_SD}, and their own distribution if there were "
        f"{ROWS_FOR_SHAPE}. Their log variance was linear in the stage-2 terms if there were "
        f"{linear} patients per coefficient, with slopes by treatment if there were {slopes}, and "
        f"with squares too if there were {squares}."
    )
