"""Checks on what users pass in, with one wording everywhere."""

import math
import os
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any


def flag(name: str, value: object) -> bool:
    """Also 0, 1 and None, as Python reads them. Not "false", which Python reads as true."""
    return value is not None and stated_flag(name, value)


def stated_flag(name: str, value: object) -> bool:
    """As `flag`, but not None, which is what a config file's key gives when its value is forgotten."""
    plain = _unwrapped(value)
    if not isinstance(plain, Real) or plain not in (0, 1):
        raise TypeError(f"{name} must be true or false, not {value!r}.")
    return bool(plain)


def number(name: str, value: object, lowest: float, below: float = math.inf) -> float:
    if not lowest <= (real := _real(name, value)) < below:
        raise ValueError(f"{name} must be at least {lowest:g} and below {below:g}, not {value}.")
    return real


def positive_number(name: str, value: object, *, infinite: bool = False) -> float:
    """`infinite` admits infinity, for a bound that may be lifted."""
    real = _real(name, value)
    if not real > 0 or (real == math.inf and not infinite):
        raise ValueError(f"{name} must be a positive{'' if infinite else ', finite'} number, not {value}.")
    return real


def _real(name: str, value: object) -> float:
    plain = _unwrapped(value)
    if isinstance(plain, bool) or not isinstance(plain, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(plain)


def _unwrapped(value: Any) -> object:
    """The Python value of a NumPy scalar or of a tensor without dimensions."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def location(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be a path, not {value!r}.")
    return os.fsdecode(value)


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
    return f"{nearest}Choose from: {', '.join(name if name.isprintable() else repr(name) for name in valid)}."
