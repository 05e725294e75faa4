"""A folder of checkpoints: their names, and the files that mark them as whole or unfinished."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from samestep.storage import Storage

MANIFEST = "manifest.json"
# Marks a checkpoint that is being written or deleted. On a file system, it becomes the manifest.
_UNFINISHED = f"{MANIFEST}.partial"
_SLOT = re.compile(r"step-([0-9]{9,})(?:\.([1-9][0-9]*))?")
_PART = re.compile(r"part-[0-9]{5,}\.safetensors")


class Slot(NamedTuple):
    """A checkpoint's place. A step that is saved again takes the next revision, so nothing is overwritten."""

    step: int
    revision: int = 0

    def __str__(self) -> str:
        return f"step-{self.step:09d}" + (f".{self.revision}" if self.revision else "")

    @staticmethod
    def parse(name: str) -> "Slot | None":
        match = _SLOT.fullmatch(name)
        slot = Slot(int(match[1]), int(match[2] or 0)) if match else None
        return slot if str(slot) == name else None


def part_name(rank: int) -> str:
    return f"part-{rank:05d}.safetensors"


class Folder(Storage):
    def slots(self) -> dict[Slot, bool]:
        """Oldest first, each with whether it was published."""
        slots = sorted(filter(None, map(Slot.parse, self.names())))
        return {slot: self._is_published(slot) for slot in slots}

    def published(self) -> list[Slot]:
        return [slot for slot, published in self.slots().items() if published]

    def begin(self, slot: Slot) -> None:
        self.write(f"{slot}/{_UNFINISHED}", b"")

    def finish(self, slot: Slot, manifest: bytes) -> None:
        self.publish(f"{slot}/{MANIFEST}", manifest)
        if self.local is None:
            self.delete(f"{slot}/{_UNFINISHED}")

    def remove(self, slot: Slot) -> None:
        """Delete a checkpoint, its manifest first. Other files in it stay, and so does a link's target."""
        if self.local and (self.local / str(slot)).is_symlink():
            return
        names = self.names(slot)
        if MANIFEST in names:
            self.begin(slot)
            self.delete(f"{slot}/{MANIFEST}")
        for name in [*filter(_PART.fullmatch, names), _UNFINISHED]:
            self.delete(f"{slot}/{name}")
        if self.local:
            with suppress(OSError):
                os.rmdir(self._path(slot))

    def _is_published(self, slot: Slot) -> bool:
        """Parts with neither file beside them have lost their manifest: that is damage, not litter."""
        names = self.names(slot)
        return MANIFEST in names or (_UNFINISHED not in names and any(map(_PART.fullmatch, names)))
