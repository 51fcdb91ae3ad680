"""Figures for a trial report: patient flow, a forest plot of regimes, and outcome distributions."""

from collections.abc import Mapping
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd

from iqlearn.common import Array
from iqlearn.reporting import canvas
from iqlearn.reporting.canvas import GUIDE, Axes, Figure, colour, finish, literal


def plot_forest(
    table: pd.DataFrame, is_best: Array, xlabel: str, ylabel: str, ax: Axes | None
) -> Figure:
    figure, ax = canvas.single_axes(ax, height=max(3.2, 1.4 + 0.35 * len(table)))
    for name, rows, shade in (("May be best", is_best, colour(0)), ("Ruled out", ~is_best, "0.55")):
        if rows.any():
            some, positions = table[rows], np.flatnonzero(rows)
            ax.hlines(positions, some["lower"], some["upper"], color=shade)
            shape = "s" if name == "May be best" else "o"
            ax.plot(some["estimate"], positions, shape, color=shade, label=name)
    ax.set_yticks(range(len(table)), [literal(name) for name in table.index])
    ax.set_ylim(len(table) - 0.4, -0.6)
    finish(ax, xlabel, ylabel)
    canvas.legend_below(ax)
    return figure


def plot_flow(table: pd.DataFrame) -> Figure:
    """A tree from left to right, with a leaf for each row of the flow table."""
    names = list(table.index.names)
    paths = [tuple(row) for row in table.index.to_frame().to_numpy()]
    figure = canvas.new_figure(2.2 * (len(names) + 2), 0.5 + 0.62 * len(paths))
    ax = figure.subplots()
    ax.set(xlim=(-0.45, len(names) + 1.45), ylim=(len(paths) - 0.5, -0.9))
    ax.set_axis_off()

    def box(depth: int, height: float, text: str, shade: str) -> None:
        style = {"boxstyle": "round,pad=0.35", "facecolor": shade, "edgecolor": "0.35"}
        ax.text(
            depth, height, literal(text), ha="center", va="center", fontsize="small", bbox=style
        )

    def draw(path: tuple[Any, ...]) -> float:
        depth = len(path)
        leaves = [row for row, each in enumerate(paths) if each[:depth] == path]
        height, counts = float(np.mean(leaves)), table.iloc[leaves].sum()
        label = fill(str(path[-1]), 24) if path else "Enrolled"
        box(depth, height, f"{label}\nn = {counts['patients']:,}", "#E3F0F8")
        if depth == len(names):
            ending = f"{counts['with outcome']:,} with outcome\n{counts['lost']:,} lost"
            box(depth + 1, height, ending, "white")
            ends = [height]
        else:
            ends = [
                draw(child) for child in dict.fromkeys(paths[row][: depth + 1] for row in leaves)
            ]
        for end in ends:
            ax.plot(
                depth + np.array([0, 0.5, 0.5, 1]), [height, height, end, end], color="0.35", lw=0.9
            )
        return height

    draw(())
    for depth, name in enumerate([*names, "Outcome"], start=1):
        ax.text(depth, -0.75, literal(name), ha="center", va="center", fontweight="bold")
    return figure


def plot_distributions(
    curves: Mapping[str, pd.DataFrame], threshold: float | None, ax: Axes | None
) -> Figure:
    figure, ax = canvas.single_axes(ax, height=4.6)
    for group, (name, curve) in enumerate(curves.items()):
        ax.fill_between(
            curve.index, curve["lower"], curve["upper"], color=colour(group), alpha=0.15, lw=0
        )
        ax.plot(curve.index, curve["estimate"], color=colour(group), label=f" {literal(name)}")
    if threshold is not None:
        ax.axvline(threshold, **GUIDE, label="Threshold")
    ax.set_ylim(0, 1)
    finish(ax, curve.index.name, "Chance of an outcome up to this")
    canvas.legend_below(ax)
    return figure
