"""Survival curves, with bands and the numbers at risk beneath them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from iqlearn.common import Array
from iqlearn.reporting import canvas
from iqlearn.reporting.canvas import Axes, Figure, colour, finish, literal

_LINES = ("-", "--", "-.", ":")


@dataclass(frozen=True)
class SurvivalCurve:
    """It has each of its ``heights`` from that time on. So has the band its (2, k) ``limits``."""

    name: str
    times: Array
    heights: Array
    band_times: Array
    limits: Array | None
    number_at_risk: Callable[[float], int]


def plot_survival(
    curves: Sequence[SurvivalCurve], labels: tuple[str, str, str], ax: Axes | None
) -> Figure:
    """``labels`` are those of the time, the survival and the regimes."""
    from matplotlib.ticker import MaxNLocator

    horizon = curves[0].times[-1]
    figure, ax = canvas.single_axes(ax, height=4.4 + 0.19 * len(curves))
    steps = MaxNLocator(6, steps=[1, 1.2, 2, 3, 5, 6, 10]).tick_values(0, horizon)
    ticks = [min(each, horizon) for each in steps if 0 <= each <= horizon * (1 + 1e-9)]
    style: dict[str, Any] = {"textcoords": "offset points", "va": "top", "fontsize": "small"}
    heading = {"xycoords": "axes fraction", "ha": "right", **style}
    ax.annotate("Number at risk", (0, 0), (-20, -42), fontweight="bold", **heading)
    for group, curve in enumerate(curves):
        name, shade, depth = literal(curve.name), colour(group), -56 - 13 * group
        if curve.limits is not None:
            low, high = curve.limits
            ax.fill_between(curve.band_times, low, high, step="post", color=shade, alpha=0.1, lw=0)
        line = _LINES[group % len(_LINES)]
        ax.step(curve.times, curve.heights, line, where="post", color=shade, label=f" {name}")
        ax.annotate(name, (0, 0), (-20, depth), color=shade, **heading)
        for time in ticks:
            number, place = f"{curve.number_at_risk(time):,}", ax.get_xaxis_transform()
            ax.annotate(number, (time, 0), (0, depth), xycoords=place, ha="center", **style)
    ax.set(xlim=(0, horizon), ylim=(0, 1.02), xticks=ticks)
    finish(ax, *labels[:2])
    ax.legend(title=literal(labels[2]), frameon=False, fontsize="small", ncols=1 + len(curves) // 7)
    return figure
