"""The datasets that ship with the package."""

from importlib.resources import files

import pandas as pd

from iqlearn.common import check_choice

_NAMES = ("weight_loss", "adhd", "remission", "recovery", "back_pain", "dosing")


def load_dataset(name: str) -> pd.DataFrame:
    """Read one of the package's datasets. All are simulated: no row is a real patient.

    Parameters
    ----------
    name : {"weight_loss", "adhd", "remission", "recovery", "back_pain", "dosing"}
        ``datasets/README.md`` is the codebook.

    Returns
    -------
    DataFrame

    Examples
    --------
    >>> load_dataset("weight_loss").shape
    (400, 9)
    """
    check_choice("name", name, _NAMES)
    with files("iqlearn.datasets").joinpath(f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)
