"""What a stream of the user's own takes from one epoch to the next, such as its generator or a count."""

import re
from collections.abc import Mapping
from typing import Any

from samestep.loading.state.data_objects import DataObjects
from samestep.loading.state.settings import DataSettings
from samestep.runtime.objects.origin import users_classes
from samestep.runtime.rng.generators import get_state, set_state


class StreamState:
    """The stream is read inside `with` this, so that only what reading changes is kept."""

    def __init__(self, dataset: Any, saved: Mapping[str, Any] | None) -> None:
        is_users = any(users_classes(type(each)) for each in DataObjects({"": dataset}).objects.values())
        self._roots = {"dataset": dataset} if is_users else {}
        self._settings, generators = DataSettings(self._roots), DataObjects(self._roots).generators
        self._built = {path: get_state(each) for path, each in generators.items()}
        if saved is not None:
            with self:
                self._settings.load(saved["values"])
            for path in generators.keys() & saved["generators"]:
                set_state(generators[path], saved["generators"][path])

    def __enter__(self) -> None:
        self._settings.accept()

    def __exit__(self, *_: object) -> None:
        self._settings.look()

    def state(self) -> dict[str, Any] | None:
        """A library's stream is left to its `set_epoch`."""
        held = DataObjects(self._roots)
        owners = {path for path, value in held.objects.items() if users_classes(type(value))}

        def is_users(path: str) -> bool:
            return path in owners or re.sub(r"\.\w+(\[.*)?$", "", path) in owners

        values = {path: own for path, own in self._settings.changed()[0].items() if is_users(path)}
        states = {path: get_state(held.generators[path]) for path in held.generators.keys() & self._built}
        states = {path: now for path, now in states.items() if is_users(path) and now != self._built[path]}
        return {"values": values, "generators": states} if values or states else None
