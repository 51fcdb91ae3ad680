"""What a step hands to the sandwich: its estimating equations Σᵢψᵢ(θ) = 0, and their derivatives.

A regression's parameters θ are its coordinates in its own orthonormal basis, where badly scaled
covariates cost no accuracy.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from iqlearn.common import Array
from iqlearn.core.least_squares import LeastSquares


@dataclass(frozen=True)
class Scores:
    """ψᵢ = wᵢ·rᵢ·zᵢ, kept as its factors so that nothing the size of the data is copied.

    If z is the basis of a regression, ``solver`` gives the leverages that ``cov_type`` corrects.
    If w has fitted weights in it, ``through_weights`` maps ψ to each row's influence on Σψ by them.
    """

    instruments: Array
    resid: Array
    weights: Array | float
    solver: LeastSquares | None = None
    through_weights: Callable[[Array], Array | float] | None = None


@dataclass(frozen=True)
class Equations:
    """``jacobian`` is ∂Σψ/∂θ in the step's own parameters, and ``inputs`` in each other step's.

    Any parameters beyond the coefficients come last, and no other step may depend on them.
    """

    scores: Sequence[Scores]
    jacobian: Array
    inputs: Mapping[Hashable, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Derivative:
    """∂vᵢ/∂θ = factorᵢ·matrix[i]·projection, of one value v a row in the parameters of ``step``."""

    step: Hashable
    matrix: Array
    projection: Array
    factor: Array | float = 1.0

    def times(self, factor: Array | float) -> "Derivative":
        return replace(self, factor=self.factor * factor)


def summed_derivatives(
    instruments: Array, derivatives: Iterable[Derivative]
) -> dict[Hashable, Array]:
    """Σᵢ zᵢ·(∂vᵢ/∂θ)ᵀ, for each step that v depends on."""
    sums: dict[Hashable, Array] = {}
    for derivative in derivatives:
        if np.ndim(derivative.factor):
            product = (instruments.T * derivative.factor) @ derivative.matrix
        else:
            product = derivative.factor * (instruments.T @ derivative.matrix)
        sums[derivative.step] = sums.get(derivative.step, 0) + product @ derivative.projection
    return sums
