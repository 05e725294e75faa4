"""Checks on what users pass in, with one wording everywhere."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from numbers import Integral


def whole_number(name: str, value: object, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}.")
    return int(value)


def whole(name: str, value: object, minimum: int | None = None) -> int:
    """As `whole_number`, but JSON's 1e4 is one too."""
    return whole_number(
        name, int(value) if isinstance(value, float) and value.is_integer() else value, minimum
    )


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. {suggest(value, choices)}")
    return value


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """The nearest valid name, if one is near, and then all of them."""
    valid = sorted(choices)
    nearest = "".join(f"Did you mean {name!r}? " for name in get_close_matches(str(wrong), valid, n=1))
    return f"{nearest}Choose from: {', '.join(valid)}."
