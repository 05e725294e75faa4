"""The handle that `init` returns."""

from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

import torch

from samestep.launchers.detect import Placement
from samestep.runtime.group import Group


@dataclass(frozen=True)
class Settings:
    """The arguments of `init` that every process must share."""

    seed: int
    mode: str
    debug: bool
    threads: int
    deterministic: bool


class Run:
    """This process's part in the job. Leaving its `with` block, or exiting, closes it."""

    def __init__(
        self, placement: Placement, device: torch.device, settings: Settings, group: Group, cleanup: ExitStack
    ) -> None:
        global _current
        self.rank = placement.rank
        self.world_size = placement.world_size
        self.local_rank = placement.local_rank
        self.local_world_size = placement.local_world_size
        self.launcher = placement.launcher
        self.device = device
        self.seed = settings.seed
        self._settings = settings
        self._group = group
        self._cleanup = cleanup
        _current = self

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def print(self, *values: object, **options: Any) -> None:
        """`print`, on rank 0 only."""
        if self.is_main:
            print(*values, **{"flush": True, **options})

    def close(self) -> None:
        """Leave the job. A process group that the user made stays."""
        global _current
        if _current is self:
            _current = None
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Run(launcher={self.launcher!r}, rank={self.rank} of {self.world_size}, device={self.device})"


_current: Run | None = None


def active_run() -> Run | None:
    return _current


def require_run(user: str) -> Run:
    if _current is None:
        raise RuntimeError(f"{user} needs a run. Call samestep.init() first, before you build the model.")
    return _current
