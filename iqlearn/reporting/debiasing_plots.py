"""Plots of debiased fits, and of studies of them."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import special

from iqlearn.common import Array
from iqlearn.core.distributions import normal_pdf
from iqlearn.reporting import canvas
from iqlearn.reporting.canvas import GUIDE, Axes, Figure, colour, finish, literal
from iqlearn.reporting.diagnostics import qq_panel


def plot_intervals(tables: Mapping[str, pd.DataFrame], xlabel: str) -> Figure:
    """A strip for each coefficient, since coefficients seldom share units."""
    terms = next(iter(tables.values())).index
    figure = canvas.new_figure(6.8, 0.9 + 0.6 * len(terms))
    for ax, term in zip(figure.subplots(len(terms), squeeze=False)[:, 0], terms, strict=True):
        for group, (name, table) in enumerate(tables.items()):
            row, shade = table.loc[term], colour(group)
            ax.hlines(-group, row["lower"], row["upper"], color=shade)
            ax.plot(
                row["estimate"], -group, canvas.marker(group), color=shade, markersize=5, label=name
            )
        ax.axvline(0, **GUIDE)
        ax.set(yticks=[], ylim=(0.4 - len(tables), 0.6))
        ax.set_ylabel(literal(term), rotation=0, ha="right", va="center")
        ax.tick_params(labelsize="small")
        ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_xlabel(xlabel)
    figure.legend(
        *ax.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False
    )
    return figure


def plot_information(curves: pd.DataFrame, ends: Array | None, ax: Axes | None) -> Figure:
    figure, ax = canvas.single_axes(ax, height=4.8)
    for group, (name, shares) in enumerate(curves.items()):
        # A leading space keeps matplotlib from hiding a name that starts with an underscore.
        ax.plot(curves.index, shares, color=colour(group), label=f" {literal(name)}")
    ax.plot([0, curves.index[-1]], [0, 1], **GUIDE, label=" A fixed design")
    if ends is not None and len(ends) <= 30:
        for end in ends[:-1]:
            ax.axvline(end, color="0.85", linewidth=0.8, zorder=0)
    finish(ax, "Rows collected", "Share of the final information")
    canvas.legend_below(ax)
    return figure


def plot_errors(errors: Mapping[str, Array], title: str) -> Figure:
    """For each method, a histogram and a Q-Q plot of errors divided by their standard errors."""
    figure = canvas.new_figure(8.5, 0.4 + 3 * len(errors))
    figure.suptitle(literal(title), fontweight="bold")
    grid = figure.subplots(len(errors), 2, squeeze=False, sharex="col", sharey="col")
    reach = max(4, *(np.abs(values).max() for values in errors.values()))
    points = np.linspace(-reach, reach, 201)
    for group, ((name, values), (left, right)) in enumerate(zip(errors.items(), grid, strict=True)):
        left.hist(
            values, points[::5], density=True, color=colour(group), alpha=0.45, edgecolor="white"
        )
        left.plot(points, normal_pdf(points), color="black", lw=1.2)
        qq_panel(right, values, special.ndtri, group, envelope=True)
        summary = f"{name}: mean {values.mean():.2f}, SD {values.std(ddof=1):.2f}"
        finish(left, "Error / standard error", "Density", summary)
        finish(right, "Normal quantile", "Error / standard error", f"{name}: normal Q-Q")
        for ax in (left, right):
            ax.tick_params(labelbottom=True)
    return figure
