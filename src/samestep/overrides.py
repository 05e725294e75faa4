"""Attributes that hold for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overriding(holder: object, **values: object) -> Iterator[None]:
    before = {name: getattr(holder, name) for name in values}
    try:
        for name, value in values.items():
            setattr(holder, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(holder, name, value)
