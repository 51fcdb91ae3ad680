"""What IQ-learning can optimise in place of the mean."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Threshold:
    """Make an outcome better than ``y`` as likely as possible.

    Better is above ``y``, or below it with ``maximize=False``. The stage-2 noise may differ by
    treatment, and its spread with the stage-2 terms.

    Examples
    --------
    >>> import iqlearn as iq
    >>> fit = iq.IQLearning(
    ...     "y ~ parent_BMI + A2 * month4_BMI",
    ...     iq.load_dataset("weight_loss"),
    ...     treatments=("A1", "A2"),
    ...     main="~ baseline_BMI + A1 * parent_BMI",
    ...     main_variance="~ A1",
    ...     target=iq.Threshold(5),
    ... ).fit()
    >>> bool(fit.predict().stack().between(0, 1).all())
    True
    """

    y: float

    def __post_init__(self) -> None:
        if not np.isfinite(self.y):
            raise ValueError(
                f"A threshold must be a number on the outcome's scale, not {self.y!r}."
            )


@dataclass(frozen=True)
class Quantile:
    """Make the ``tau``-quantile of the outcome as good as possible.

    ``tau`` refers to the outcome as it is, so ``Quantile(0.9)`` with ``maximize=False`` makes the
    90th percentile small. The noise is that of :class:`Threshold`.

    Examples
    --------
    >>> Quantile(0.25)
    Quantile(tau=0.25)
    """

    tau: float

    def __post_init__(self) -> None:
        if not 0 < self.tau < 1:
            raise ValueError(
                f"tau must lie between 0 and 1 (0.5 for the median), not {self.tau!r}."
            )
