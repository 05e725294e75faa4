"""Random generators that users' code owns, keyed as the global ones are."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from samestep.order.seeds import derive_seed

_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class OwnGenerators:
    """Lends them to a `with` block, and puts their states back after it.

    Those that are in one state as the block begins stay in step, as an image's and its mask's must.

    Attributes:
        drawn: Whether a block has drawn from one.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        """Takes the generators among `objects`. Their names key them, so must be the same in every run."""
        self.generators = {name: objects[name] for name in sorted(objects) if is_generator(objects[name])}
        self.drawn = False

    def __enter__(self) -> None:
        self._saved = self._keyed = self._states()
        self._labels = [list(self.generators)[self._saved.index(state)] for state in self._saved]

    def key(self, seed: int, purpose: str, *position: int) -> None:
        self._notice_draws()
        for generator, label in zip(self.generators.values(), self._labels, strict=True):
            _seed(generator, derive_seed(seed, f"{purpose}/{label}", *position))
        if not self.drawn:
            self._keyed = self._states()

    def __exit__(self, *_: object) -> None:
        self._notice_draws()
        for generator, state in zip(self.generators.values(), self._saved, strict=True):
            set_state(generator, state)

    def _notice_draws(self) -> None:
        self.drawn = self.drawn or self._states() != self._keyed

    def _states(self) -> list[Any]:
        return list(map(get_state, self.generators.values()))


def is_generator(value: object) -> bool:
    """One with a state, other than the global ones."""
    kind = type(value)
    return issubclass(kind, _KINDS) and not issubclass(kind, random.SystemRandom) and not _is_global(value)


def get_state(generator: Any) -> Any:
    """In a form that `==` compares."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return _listed(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state({**kind(seed).state, "has_gauss": 0, "gauss": 0.0})
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _is_global(generator: Any) -> bool:
    if isinstance(generator, torch.Generator):
        defaults = getattr(torch.get_device_module(generator.device), "default_generators", ())
        return any(generator is default for default in (torch.default_generator, *defaults))
    return any(generator is getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))
