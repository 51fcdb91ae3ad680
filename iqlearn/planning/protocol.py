"""A plan's assumptions and result, as sentences for a protocol."""

from iqlearn.common import Array
from iqlearn.planning.assumptions import Assumptions
from iqlearn.planning.comparisons import PlannedComparison

_COMPARED = {
    "first": "the two first treatments",
    "second": "the two second treatments, among those who are randomised again",
    "regimes": "two embedded regimes that start with different treatments",
}


def describe_plan(
    comparison: PlannedComparison, n: int, power: float, has_cells: bool
) -> list[str]:
    """``has_cells`` if the user gave each cell's mean or spread."""
    given, aim = comparison.assumptions, comparison.aim
    size = f"{n:,} patients"
    if given.cluster_size > 1:
        size = f"{n // given.cluster_size:,} clusters of {given.cluster_size:,} ({size})"
    unit = "" if has_cells or given.is_binary else " standard deviations"
    if aim == "best":
        shortfall = comparison.means.max() - comparison.means[comparison.rivals].max()
        worse = (
            f"every embedded regime that falls short of the best by {shortfall:.3g}{unit} or more"
        )
        result = f"With {size}, the best regime's estimate exceeds that of {worse}"
        if comparison.select == "set":
            result = f"With {size}, the {percent(1 - comparison.alpha)} set of best regimes leaves "
            result += f"out {worse}"
        result += f", with probability {percent(power)}."
    else:
        first, second = comparison.means
        difference = f"a difference of {abs(first - second):.3g}{unit} between"
        if given.is_binary:
            difference = f"rates of {percent(first)} and {percent(second)} under"
        result = (
            f"With {size}, a two-sided test at the {percent(comparison.alpha)} level has "
            f"{percent(power)} power to detect {difference} {_COMPARED[aim]}."
        )
    return [result, _design(given, aim), *_outcome(comparison, has_cells), *_adjustments(given)]


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _design(given: Assumptions, aim: str) -> str:
    who = "Clusters" if given.cluster_size > 1 else "Patients"
    text = f"{who} are randomised equally between two first treatments"
    one, other = map(percent, given.response)
    if aim == "first" and not given.response.any():
        return f"{text}."
    if given.design == "all":
        return f"{text}, and all again between two second ones."
    if given.design == "one_arm":
        return (
            f"{text}. Only the non-responders to one of them are randomised again, equally between "
            f"two, and its response rate is taken as {one}."
        )
    rates = f"rate is taken as {one}" if one == other else f"rates are taken as {one} and {other}"
    return f"{text}, and non-responders again between two second ones. The response {rates}."


def _outcome(comparison: PlannedComparison, has_cells: bool) -> list[str]:
    given = comparison.assumptions
    if has_cells:
        return [
            "Within each first treatment, for those not randomised again and for each second "
            f"treatment, the means are taken as {_rows(given.means)}, and the standard deviations "
            f"as {_rows(given.sds)}."
        ]
    if comparison.aim == "best":
        spread = "" if given.is_binary else ", and the outcome as equally variable on every path"
        return [f"The other regimes are taken as tied{spread}."]
    if comparison.aim == "regimes" and given.design != "all":
        return [
            "Non-responders' outcomes are taken to vary no more about a regime's mean than others'."
        ]
    return []


def _adjustments(given: Assumptions) -> list[str]:
    lines = []
    if given.correlation:
        lines.append(
            "The analysis adjusts for the baseline outcome, whose correlation with the final one "
            f"is taken as {given.correlation:g}."
        )
    if given.cluster_size > 1:
        lines.append(
            f"The intracluster correlation is taken as {given.icc:g}, and each cluster responds as "
            "a whole."
        )
    if given.dropout:
        lines.append(f"The size allows for {percent(given.dropout)} of outcomes missing at random.")
    return lines


def _rows(cells: Array) -> str:
    return " and ".join(f"({', '.join(f'{each:g}' for each in row)})" for row in cells)
