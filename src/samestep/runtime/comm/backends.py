"""The process groups that a run has made, and taking them down without waiting for a failed job."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# The others end the job soon after an exception, and its traceback must be out by then.
_PATIENCE_SECONDS = 0.5

# Left standing by a run that ended with an error, for the next `init` to clear.
_abandoned: list[Any] = []
_closing: list[threading.Thread] = []


class Backends:
    def __init__(self) -> None:
        # The run is ending with an error, so the other processes may never join in.
        self.failed = False
        self._groups: list[Any] = []
        self._on_device = False
        self._closing_group: Any = None

    def start_default(self, backend: str, timeout: float, **place: Any) -> None:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **place)
        self._add(dist.group.WORLD, backend)

    def new(self, backend: str, timeout: float) -> Any:
        """A group of all processes. Joint."""
        return self._add(dist.new_group(backend=backend, timeout=timedelta(seconds=timeout)), backend)

    def new_like_default(self, timeout: float) -> Any:
        """Joint."""
        self._groups.append(dist.new_group(timeout=timedelta(seconds=timeout)))
        return self._groups[-1]

    def has(self, group: Any) -> bool:
        return group in self._groups

    def new_for_device(self, backend: str, timeout: float) -> Any:
        """As `new`, for a backend such as NCCL, whose end needs every process and notices no death."""
        self._closing_group, self._on_device = self.new("gloo", timeout), True
        # NCCL's watchdog aborts a process that has waited too long, so the report must come first.
        return self.new(backend, timeout + 15)

    def destroy(self, group: Any) -> None:
        """Ahead of the rest, when all processes do."""
        if group in self._groups:
            self._groups.remove(group)
            _destroy([group])

    def close(self) -> None:
        together = not self.failed and self._all_are_closing()
        if not together:
            self.destroy(self._closing_group)  # Which tells those who wait in it.
        groups, self._groups, self._closing_group = self._groups, [], None
        if together:
            _destroy(groups)
        elif self._on_device:
            _abandoned.extend(groups)  # Destroying NCCL's is a joint call.
        elif groups:
            # gloo needs no other process, but it first waits for its pending work.
            thread = threading.Thread(target=_destroy, args=(groups,), name="samestep-backends", daemon=True)
            with suppress(RuntimeError):  # Python 3.12 starts no thread at exit.
                thread.start()
                _closing[:] = [thread]
                thread.join(_PATIENCE_SECONDS)

    def _all_are_closing(self) -> bool:
        """A process may still fail after this one's last joint call. gloo notices that, and has a timeout."""
        if self._closing_group is not None and dist.is_initialized():
            try:
                dist.all_reduce(torch.zeros(1, device="cpu"), group=self._closing_group)
            except RuntimeError:
                return False
        return True

    def _add(self, group: Any, backend: str) -> Any:
        self._groups.append(group)
        self._on_device |= backend != "gloo"
        return group


def clear_abandoned(timeout: float) -> None:
    """For a script that caught the error and starts another run, as all its processes then do."""
    while _closing:
        _closing.pop().join(timeout)
    _destroy(_abandoned)


def _destroy(groups: list[Any]) -> None:
    for group in reversed(groups):
        if dist.is_initialized():
            with suppress(ValueError):  # The script has destroyed it, and made another default group.
                dist.destroy_process_group(group)
    groups.clear()  # Only now, since gloo waits when its last reference goes.
