"""Checks on hooks' arguments. From a config file, any value can arrive in any place."""

import os
from numbers import Real
from typing import Any


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, not {value!r}.")
    return value


def number(name: str, value: Any, lowest: float, below: float = float("inf")) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not lowest <= float(value) < below:
        raise ValueError(f"{name} must be at least {lowest:g} and below {below:g}, not {value}.")
    return float(value)


def location(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"{name} must be a path, not {value!r}.")
    return str(os.fspath(value))
