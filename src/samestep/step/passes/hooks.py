"""Module hooks that are in place only while passes run, so that copies and saved models have none."""

from typing import Any

from torch.utils.hooks import RemovableHandle


class PassHooks:
    """Each comes back under its first id, since torch.compile would take another id for another model."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, int, Any]] = []

    def add(self, handle: RemovableHandle) -> None:
        tables: list[Any] = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
        self._entries += [
            (table, handle.id, table[handle.id]) for table in tables if handle.id in (table or ())
        ]
        handle.remove()

    def __enter__(self) -> None:
        for table, key, value in self._entries:
            table[key] = value

    def __exit__(self, *_: object) -> None:
        for table, key, _value in self._entries:
            table.pop(key, None)
