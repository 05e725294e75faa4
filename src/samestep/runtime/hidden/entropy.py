"""Notices a generator that is seeded from the system inside a call."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

_SEEDERS = {
    "np.random.default_rng()": (np.random, "default_rng"),
    "np.random.seed()": (np.random, "seed"),
    "random.seed()": (random, "seed"),
}


@contextmanager
def noticing_entropy(notice: Callable[[str], None]) -> Iterator[None]:
    """`notice` gets the call as a user would write it."""
    with ExitStack() as undo:
        for call, (module, name) in _SEEDERS.items():
            undo.callback(setattr, module, name, original := getattr(module, name))
            setattr(module, name, _noticed(original, call, notice))
        yield


def _noticed(seeder: Callable[..., Any], call: str, notice: Callable[[str], None]) -> Callable[..., Any]:
    def seed(*arguments: Any, **options: Any) -> Any:
        if next(iter((*arguments, *options.values())), None) is None:
            notice(f"an unseeded {call}")
        return seeder(*arguments, **options)

    return seed
