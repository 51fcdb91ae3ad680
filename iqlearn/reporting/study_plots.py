"""Plots of Monte Carlo studies."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.reporting.canvas import (
    GUIDE,
    Axes,
    Figure,
    colour,
    finish,
    literal,
    marker,
    new_figure,
    single_axes,
)


def plot_metrics(
    table: pd.DataFrame, metrics: Sequence[str], xlabel: str, nominal: float
) -> Figure:
    columns = min(3, len(metrics))
    rows = math.ceil(len(metrics) / columns)
    figure = new_figure(4 * columns, 3.3 * rows + 0.4)
    scenarios, methods = (table[name].unique().tolist() for name in ("scenario", "method"))
    # Lines say that scenarios have an order, which only numbers do.
    line = "-" if pd.api.types.is_numeric_dtype(table["scenario"]) else "none"
    handles: dict[str, Any] = {}
    for panel, metric in enumerate(metrics, start=1):
        ax = figure.add_subplot(rows, columns, panel)
        measured = table[table["metric"] == metric]
        for method, values in measured.groupby("method", sort=False):
            group = methods.index(method)
            shift = 0.3 * ((group + 0.5) / len(methods) - 0.5)
            positions = np.array([scenarios.index(each) for each in values["scenario"]]) + shift
            handles[literal(method)] = ax.errorbar(
                positions,
                values["estimate"],
                2 * values["mc_error"],
                color=colour(group),
                marker=marker(group),
                markersize=4,
                linestyle=line,
            )
        if "coverage" in metric or metric == "bias":
            ax.axhline(0 if metric == "bias" else nominal, **GUIDE)
        elif 0 < 30 * measured["estimate"].min() < measured["estimate"].max():
            ax.set_yscale("log")
        ax.set_xticks(range(len(scenarios)), [literal(each) for each in scenarios])
        finish(ax, xlabel, metric[:1].upper() + metric[1:])
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot_power(
    curve: "pd.Series[float]", n: int, power: float, texts: tuple[str, str], ax: Axes | None
) -> Figure:
    """The ``curve`` is indexed by size. ``texts`` are the vertical axis and the planned point."""
    figure, ax = single_axes(ax)
    ax.plot(curve.index, 100 * curve, "-" if len(curve) > 12 else ".-", color=colour(0))
    ax.plot([0, n, n], [100 * power, 100 * power, 0], **GUIDE)
    ax.plot(n, 100 * power, "o", color=colour(1))
    ax.annotate(texts[1], (n, 100 * power), (8, -14), textcoords="offset points")
    ax.set(xlim=(0, None), ylim=(0, 100))
    finish(ax, "Patients enrolled", texts[0])
    return figure
