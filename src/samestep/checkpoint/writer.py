"""Writes snapshots in the background: write, sync, publish, and only then prune."""

import hashlib
import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from samestep.checkpoint.claim import confirm
from samestep.checkpoint.contents import Share
from samestep.checkpoint.errors import CheckpointError
from samestep.checkpoint.folder import MANIFEST, Slot, part_name
from samestep.checkpoint.manifest import Manifest, Part
from samestep.checkpoint.options import Options
from samestep.checkpoint.parts import SnapshotMemory
from samestep.checkpoint.record import Record
from samestep.runtime.joint_work import all_or_none
from samestep.runtime.run import Run, context_of

# A slow store is no reason to give up. A process that dies closes its connections, which is noticed at once.
_PATIENCE = timedelta(hours=6)


class Writer:
    """One save at a time. Building it is a joint call.

    Attributes:
        failure: Why the latest save failed. Every process gets the same, though not at the same moment.
    """

    def __init__(
        self,
        run: Run,
        options: Options,
        token: bytes,
        record: Record,
        environment: dict[str, object],
        damaged: Collection[Slot],
    ) -> None:
        self._group, self._folder, self._keep = context_of(run).group, options.folder, options.keep
        self._token, self._record, self._environment, self._damaged = token, record, environment, damaged
        self._memory = SnapshotMemory(run.device)
        # The thread cannot share the training loop's process group.
        self._backend = dist.new_group(backend="gloo", timeout=_PATIENCE) if run.world_size > 1 else None
        self._thread: threading.Thread | None = None
        self.failure: Exception | None = None

    def prepare(self, size: int) -> None:
        """Get memory ready for the first snapshot, in the background."""
        self._in_background(self._memory.reserve, size)

    def snapshot(self, share: Share, tensors: Mapping[str, Tensor]) -> None:
        """Copy the tensors aside. No save may be running."""
        self._taken = share, self._memory.snapshot(tensors), list(tensors)

    def start(self, slot: Slot) -> None:
        """Write the latest snapshot."""
        self._in_background(self._run, slot, *self._taken)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def close(self) -> None:
        self.join()
        if self.failure is not None and self._group.rank == 0:  # Another error came before it was raised.
            logging.getLogger("samestep").warning("samestep: %s", self.failure)
        if self._backend is not None and dist.is_initialized():
            dist.destroy_process_group(self._backend)

    def _in_background(self, work: Callable[..., None], *arguments: object) -> None:
        self._thread = threading.Thread(target=work, args=arguments, name="samestep-save", daemon=True)
        self._thread.start()

    def _run(self, slot: Slot, share: Share, file: memoryview, tensors: list[str]) -> None:
        folder, is_main = self._folder, self._group.rank == 0
        jointly = partial(all_or_none, CheckpointError, self._gather, f"Saving {folder.show(slot)} failed")

        def write() -> tuple[Share, Part]:
            folder.write(f"{slot}/{part_name(self._group.rank)}", file)
            return share, Part(bytes=len(file), sha256=hashlib.sha256(file).hexdigest(), tensors=tensors)

        try:
            jointly(lambda: self._begin(slot) if is_main else None)
            written = jointly(write)
            jointly(lambda: self._publish(slot, written) if is_main else None)
        except Exception as error:
            if is_main:
                self._discard(slot)
            self.failure = error
            self._group.alert()

    def _begin(self, slot: Slot) -> None:
        confirm(self._folder, self._token)
        self._folder.begin(slot)

    def _publish(self, slot: Slot, written: list[tuple[Share, Part]]) -> None:
        shares = [share for share, _ in written]
        if any(share.dealt != shares[0].dealt for share in shares):
            raise CheckpointError(
                "The model's state_dict has other tensors on some processes, so they cannot share the save. "
                "Register a cache with persistent=False."
            )
        objects = shares[0].objects
        for name in shares[0].owned:
            objects[name]["owned"] = dict(
                sorted(item for share in shares for item in share.owned[name].items())
            )
        manifest = Manifest(
            step=slot.step,
            saved_at=datetime.now(UTC).isoformat(timespec="seconds"),
            processes=len(shares),
            environment=self._environment,
            objects=objects,
            random=[share.random for share in shares],
            files={part_name(rank): part for rank, (_, part) in enumerate(written)},
        )
        self._record.send()
        confirm(self._folder, self._token)
        self._folder.finish(slot, manifest.to_bytes())
        for old in _outdated(self._folder.published(), slot, self._keep, self._damaged):
            self._folder.remove(old)

    def _discard(self, slot: Slot) -> None:
        """Give a full disk its space back. What is left goes when the folder is next opened."""
        with suppress(Exception):
            confirm(self._folder, self._token)
            if MANIFEST not in self._folder.names(slot):
                self._folder.remove(slot)

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._group.size
        if self._backend is not None:
            dist.all_gather_object(values, value, group=self._backend)
        return values


def _outdated(slots: Iterable[Slot], new: Slot, keep: int | None, damaged: Collection[Slot]) -> list[Slot]:
    """A damaged checkpoint never counts as kept, and stays until the run has passed it again."""
    passed = sorted(slot for slot in slots if slot <= new)
    latest_of_step = list({slot.step: slot for slot in passed if slot not in damaged}.values())
    kept = set(latest_of_step[-keep:] if keep else latest_of_step)
    return [slot for slot in passed if slot not in kept]
