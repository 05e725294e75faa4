"""Sizes in bytes, as people write them."""

import re
from numbers import Real

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def byte_count(name: str, value: object) -> int:
    """A number of bytes, or text such as "200GB" or "1.5 TiB"."""
    count = 0.0
    if isinstance(value, Real) and not isinstance(value, bool):
        count = float(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        number, unit, binary = match.groups()
        count = float(number) * (1024 if binary else 1000) ** " kmgt".index((unit or " ").lower())
    if not 1 <= count < float("inf"):
        raise ValueError(f"{name} must be a number of bytes or a size such as '200GB', not {value!r}.")
    return int(count)
