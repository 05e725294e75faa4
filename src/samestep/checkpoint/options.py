"""The arguments of `Checkpoints`."""

from collections.abc import Collection
from dataclasses import dataclass

from samestep.arguments import whole_number
from samestep.checkpoint.folder import Folder


@dataclass(frozen=True)
class Options:
    folder: Folder
    every: int | None
    minutes: float | None
    keep: int | None
    resume: bool
    allow_changes: Collection[str]
    # Load the newest checkpoint that is not past this step, and write nothing.
    read_up_to: int | None = None

    def __post_init__(self) -> None:
        for name in ("every", "keep"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)
        if self.minutes is not None and not self.minutes > 0:
            raise ValueError(f"minutes must be a positive number, not {self.minutes!r}.")
        if not isinstance(self.resume, bool):
            raise TypeError(f"resume must be True or False, not {self.resume!r}.")
