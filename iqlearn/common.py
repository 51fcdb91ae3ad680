"""What every layer shares: types, the warning class, progress bars and helpers for errors."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

Array = NDArray[Any]
Seed = int | np.random.Generator | None


class IQLearnWarning(UserWarning):
    """The result is as specified, but probably not what was meant.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", IQLearnWarning)  # treat each as an error
    """


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Say which model a ``ValueError`` is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error.__cause__


def progress_bar(total: int, description: str) -> "tqdm[Any]":
    """Shown on a terminal or in a notebook, and only once the work has taken two seconds."""
    return tqdm(total=total, desc=description, delay=2, leave=False, disable=None)


def steps_of(items: Collection[Any], description: str) -> Iterator[Any]:
    """The items, behind a progress bar."""
    with progress_bar(len(items), description) as bar:
        for item in items:
            yield item
            bar.update()


def fixed_seed(rng: Seed) -> int:
    """A seed that gives the same stream each time it is used, which a Generator does not."""
    return int(
        rng if isinstance(rng, int | np.integer) else np.random.default_rng(rng).integers(2**63)
    )


def check_choice(option: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{option} must be one of {quote(choices, most=10)}, not {value!r}.")


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1 (0.05 for 95%), not {alpha!r}.")


def quote(values: Iterable[object], most: int = 6) -> str:
    """The first few values, for a message."""
    shown = [repr(value) for value in values]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def count(number: Any, noun: str = "row") -> str:
    return f"{int(number):,} {noun}{'' if number == 1 else 's'}"
