"""The arguments of `Checkpoints`."""

from collections.abc import Collection
from dataclasses import dataclass

from samestep.arguments import positive_number, whole_number
from samestep.checkpoint.store.folder import Folder


@dataclass(frozen=True)
class Options:
    folder: Folder
    every: int | None
    minutes: float | None
    keep: int | None
    resume: bool
    allow_changes: Collection[str]
    signals: Collection[int]
    # Load the newest checkpoint that is not past this step, and write nothing.
    read_up_to: int | None = None

    def __post_init__(self) -> None:
        for name in ("every", "keep"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        if self.minutes is not None:
            positive_number("minutes", self.minutes, infinite=True)
        if not isinstance(self.resume, bool):
            raise TypeError(f"resume must be True or False, not {self.resume!r}.")
