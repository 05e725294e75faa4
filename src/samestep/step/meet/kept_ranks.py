"""Objects that keep the rank and world size that they were built with, as open_clip's losses do."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from samestep.runtime.objects.members import MODULE_TABLES
from samestep.runtime.objects.origin import is_metric, is_open, package_of

_RANK, _SIZE, _SYNCS = "rank", "world_size", "distributed_available_fn"


class KeptRanks:
    """In a pass they have that pass's. A module's dicts are then its own too, since they cache by rank.

    A size of 1 is followed on any number of processes, since on one it cannot be told from the job's.

    Attributes:
        tables: The attributes of each such object.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self.tables: list[dict[str, Any]] = []
        self._before: list[dict[str, Any]] = []

    def find(self, objects: Mapping[str, Any], *, follows_one: bool) -> list[str]:
        """Returns the names of the modules that take themselves to be alone in a job of several processes."""
        kept = {name: keys for name, value in objects.items() if (keys := self._keys(value, follows_one))}
        self.tables = [vars(objects[name]) for name in kept]
        self._before = [{key: vars(objects[name])[key] for key in keys} for name, keys in kept.items()]
        return [
            name
            for name, before in zip(kept, self._before, strict=True)
            if before.get(_SIZE) == 1 < self._size and isinstance(objects[name], nn.Module)
        ]

    def keys(self) -> dict[int, list[str]]:
        """Those that are set for a pass, by the id of their table."""
        return {id(table): list(before) for table, before in zip(self.tables, self._before, strict=True)}

    def enter(self, rank: int, size: int) -> None:
        if not self.tables:
            return
        for table, before in zip(self.tables, self._before, strict=True):
            values = {_RANK: rank, _SIZE: size, _SYNCS: _never}
            table.update({key: values[key] if key in values else dict(held) for key, held in before.items()})

    def leave(self) -> None:
        if not self.tables:
            return
        for table, before in zip(self.tables, self._before, strict=True):
            table.update(before)

    def _keys(self, value: Any, follows_one: bool) -> list[str]:
        if not is_open(value) or package_of(type(value).__module__) in ("samestep", "torch"):
            return []
        held = object.__getattribute__(value, "__dict__")
        if is_metric(value):
            return [_SYNCS] if _SYNCS in held else []  # Its state is the process's, and not a micro-batch's.
        size, rank = held.get(_SIZE), held.get(_RANK)
        if type(size) is not int or not (follows_one if size == 1 else size == self._size):
            return []
        has_rank = type(rank) is int and rank == (0 if size == 1 else self._rank)
        keys = [_SIZE, _RANK] if has_rank else [_SIZE]
        if not issubclass(type(value), nn.Module):
            return keys
        if not has_rank and next(value.parameters(), None) is not None:
            return []  # The size of tensor parallelism, as in Mamba's layers.
        return keys + [key for key, item in held.items() if type(item) is dict and key not in MODULE_TABLES]


def _never() -> bool:
    return False
