"""Tells a random generator that goes on from call to call from one that each call seeds anew."""

import random
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

# How far a Mersenne Twister is followed, in words, in search of its later state.
_FOLLOWED, _AT_ONCE = 2**24, 2**16
_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


class OwnedGenerators:
    """Watches every generator but the global ones, which samestep keys."""

    def __init__(self) -> None:
        self._before: dict[str, tuple[Any, Any]] = {}
        self._draws: Counter[str] = Counter()
        self._reseeded: set[str] = set()

    def before(self, objects: Mapping[str, Any]) -> None:
        self._before = {
            path: (value, _state(value))
            for path, value in objects.items()
            if issubclass(type(value), _KINDS) and not _is_global(value) and path not in self._reseeded
        }

    def after(self) -> list[str]:
        """The paths of those that have gone on from where an earlier call left them."""
        drawn = []
        for path, (generator, earlier) in self._before.items():
            if isinstance(generator, random.SystemRandom):
                continue
            if (later := _state(generator)) == earlier:
                continue
            if not _continues(earlier, later):
                self._reseeded.add(path)
                continue
            # Once is not enough: a call may seed it with one number each time, and then draw alike.
            self._draws[path] += 1
            if self._draws[path] > 1:
                drawn.append(path)
        self._before = {}
        return drawn


def _is_global(generator: Any) -> bool:
    if isinstance(generator, torch.Generator):
        device = generator.device
        defaults = getattr(torch.get_device_module(device), "default_generators", ())
        return any(generator is default for default in (torch.default_generator, *defaults))
    return generator is getattr(random.random, "__self__", None) or generator is getattr(
        np.random.rand, "__self__", None
    )


def _state(generator: Any) -> tuple[object, Any]:
    """What seeding changes and drawing does not, where there is such a thing, and then the rest."""
    if isinstance(generator, random.SystemRandom):
        return None, None
    if isinstance(generator, torch.Generator):
        return generator.initial_seed(), generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return "twister", random.Random.getstate(generator)[1]
    is_legacy = isinstance(generator, np.random.RandomState)
    whole = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    state = whole["state"]
    if whole["bit_generator"] == "MT19937":
        return "twister", (*state["key"].tolist(), state["pos"])
    return repr(state.get("inc", state.get("key"))), repr(whole)


def _continues(earlier: tuple[object, Any], later: tuple[object, Any]) -> bool:
    if earlier[0] != "twister":
        return earlier[0] == later[0]
    source, (first, second) = _twister(earlier[1]), _twister(later[1]).random_raw(2)
    words = source.random_raw(1)
    for _ in range(_FOLLOWED // _AT_ONCE):
        words = np.concatenate([words[-1:], source.random_raw(_AT_ONCE)])
        if np.any((words[:-1] == first) & (words[1:] == second)):
            return True
    return False


def _twister(words: tuple[int, ...]) -> Any:
    twister: Any = np.random.MT19937(0)
    key = np.array(words[:-1], dtype=np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": words[-1]}}
    return twister
