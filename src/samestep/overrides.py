"""Attributes and variables that hold for the length of a block."""

import os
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


@contextmanager
def with_variables(**values: str) -> Iterator[None]:
    """Of the environment."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def shadowing(holder: object, **values: object) -> Iterator[None]:
    """As `overriding`, for methods of the holder's class. It leaves no attribute behind."""
    own = vars(holder)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
