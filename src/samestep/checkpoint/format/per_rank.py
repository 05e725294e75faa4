"""A listed object's state where it differs from rank 0's: a generator for each rank, say, or a meter.

A checkpoint has rank 0's state whole, and a *patch* on it for each rank that differs.
"""

import copy
import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from samestep.checkpoint.format.values import Encoder
from samestep.errors import CheckpointError
from samestep.runtime.devices.checksum import checksums

# A longer dict is compared, and patched, as a whole.
_MOST_KEYS = 4096
# What a state has under this key, every process takes from rank 0.
OF_MAIN = "rank 0's"


class RankStates:
    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._digests: dict[str, Any] = {}
        self._as_opened: dict[str, Any] | None = None
        self._moved: set[str] = set()

    def digest(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """Note this process's states, in a form that is short enough to send."""
        self._digests = {name: _digests(states[name]) for name in self._names}
        self._as_opened = self._as_opened or self._digests
        return self._digests

    def patches(self, states: Mapping[str, Any], of_main: Mapping[str, Any]) -> dict[str, Any]:
        """After `digest`. `moved` says that the loop made the difference, so a new process would lack it."""
        assert self._as_opened is not None
        return {
            name: {
                "patch": _patch(states[name], own, of_main[name]),
                "moved": name in self._moved or _has_moved(own, of_main[name], self._as_opened[name]),
            }
            for name, own in self._digests.items()
            if own != of_main[name]
        }

    def patched(self, name: str, state: Any, patches: Mapping[str, Any]) -> Any:
        if name not in patches:
            return state
        if patches[name]["moved"]:
            self._moved.add(name)
        return _apply(patches[name]["patch"], state)


def _digests(value: Any) -> Any:
    if isinstance(value, dict) and len(value) <= _MOST_KEYS and all(type(key) in (str, int) for key in value):
        return {key: None if key == OF_MAIN else _digests(item) for key, item in value.items()}
    encoder = Encoder()
    try:
        # A set's order is the process's own.
        encoded = sorted(map(repr, value)) if type(value) in (set, frozenset) else encoder.encode(value, "")
    except CheckpointError:  # A sharded tensor, which is saved whole. Rank 0 refuses anything else.
        return None
    text = json.dumps([encoded, checksums(encoder.tensors.values())])
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


def _patch(value: Any, own: Any, of_main: Any) -> dict[str, Any]:
    if own == of_main or own is None:
        return {}
    if isinstance(own, dict) and isinstance(of_main, dict):
        return {"keys": {key: _patch(value[key], own[key], of_main.get(key, ...)) for key in own}}
    return {"value": value}


def _apply(patch: Mapping[str, Any], value: Any) -> Any:
    if "keys" not in patch:
        return patch.get("value", value)
    patched = copy.copy(value)
    patched.clear()
    for key, inner in patch["keys"].items():
        patched[key] = _apply(inner, value.get(key))
    return patched


def _has_moved(own: Any, of_main: Any, as_opened: Any) -> bool:
    if isinstance(own, dict) and isinstance(of_main, dict):
        before = as_opened if isinstance(as_opened, dict) else {}
        return any(_has_moved(own[key], of_main.get(key), before.get(key)) for key in own)
    return own not in (of_main, as_opened)
