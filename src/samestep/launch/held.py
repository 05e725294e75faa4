"""The files of checkpoints that a launcher holds for its processes. They have no name, and end with it."""

import os
from collections.abc import Iterator
from typing import Any

from samestep.runtime.link import Message


class Held:
    def __init__(self) -> None:
        # By the checkpoints' key, the snapshot and the file's name.
        self._files: dict[tuple[str, str, str], tuple[Message, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._files)

    def keep(self, facts: Message, file: int) -> None:
        place = facts["key"], facts["snapshot"], facts["name"]
        if place in self._files:
            os.close(self._files[place][1])
        self._files[place] = facts, file

    def drop(self, key: str | None, but: Any = None) -> None:
        """With no `key`, all."""
        for place in [place for place in self._files if key in (None, place[0]) and place[1] != but]:
            os.close(self._files.pop(place)[1])

    def of(self, key: str) -> Iterator[tuple[Message, int]]:
        return (held for place, held in self._files.items() if place[0] == key)
