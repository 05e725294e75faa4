"""Objects that keep the rank and world size that they were built with, as open_clip's losses do."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from samestep.runtime.objects.members import MODULE_TABLES
from samestep.runtime.objects.origin import is_open, package_of

KEYS = ("rank", "world_size")


class KeptRanks:
    """In a pass they have that pass's. A module's dicts are then its own too, since they cache by rank.

    Attributes:
        tables: The attributes of each such object.
    """

    def __init__(self, rank: int, size: int) -> None:
        self._own = rank, size
        self.tables: list[dict[str, Any]] = []
        self._before: list[dict[str, Any]] = []

    def find(self, objects: Mapping[str, Any]) -> list[str]:
        """Returns the names of the modules that take themselves to be alone in a job of several processes."""
        kept = {name: value for name, value in objects.items() if _keeps(value) is not None}
        found = [value for value in kept.values() if _keeps(value) == self._own]
        self.tables = [vars(value) for value in found]
        self._before = [
            {
                key: held
                for key, held in vars(value).items()
                if key in KEYS
                or (isinstance(value, nn.Module) and type(held) is dict and key not in MODULE_TABLES)
            }
            for value in found
        ]
        alone = (name for name, value in kept.items() if _keeps(value) == (0, 1) != self._own)
        return [name for name in alone if isinstance(kept[name], nn.Module)]

    def keys(self) -> dict[int, list[str]]:
        """Those that are set for a pass, by the id of their table."""
        return {id(table): list(before) for table, before in zip(self.tables, self._before, strict=True)}

    def forget(self) -> None:
        self.tables, self._before = [], []

    def enter(self, rank: int, size: int) -> None:
        for table, before in zip(self.tables, self._before, strict=True):
            table.update(
                {key: dict(held) for key, held in before.items() if key not in KEYS},
                rank=rank,
                world_size=size,
            )

    def leave(self) -> None:
        for table, before in zip(self.tables, self._before, strict=True):
            table.update(before)


def _keeps(value: Any) -> tuple[int, ...] | None:
    if not is_open(value) or package_of(type(value).__module__) in ("samestep", "torch"):
        return None
    held = tuple(object.__getattribute__(value, "__dict__").get(key) for key in KEYS)
    return held if all(type(number) is int for number in held) else None
