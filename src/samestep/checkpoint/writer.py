"""Writes snapshots in the background: write, sync, publish, and only then prune."""

import hashlib
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from samestep.checkpoint.claim import confirm
from samestep.checkpoint.contents import Share
from samestep.checkpoint.errors import CheckpointError
from samestep.checkpoint.folder import MANIFEST, Folder, Slot, part_name
from samestep.checkpoint.manifest import Manifest, Part
from samestep.checkpoint.record import Record
from samestep.checkpoint.together import together
from samestep.runtime.group import Group

# A slow store is no reason to give up. A process that dies closes its connections, which is noticed at once.
_PATIENCE = timedelta(hours=6)


class Writer:
    """One save at a time. Building it is a joint call.

    Attributes:
        failure: Why the latest save failed. Every process gets the same, though not at the same moment.
    """

    def __init__(
        self,
        group: Group,
        folder: Folder,
        token: bytes,
        record: Record,
        environment: dict[str, object],
        keep: int | None,
        damaged: Collection[Slot],
    ) -> None:
        self._group, self._folder, self._token, self._record = group, folder, token, record
        self._environment, self._keep, self._damaged = environment, keep, damaged
        # The thread cannot share the training loop's process group.
        self._backend = dist.new_group(backend="gloo", timeout=_PATIENCE) if group.size > 1 else None
        self._thread: threading.Thread | None = None
        self.failure: Exception | None = None

    def start(self, slot: Slot, share: Share, file: memoryview, tensors: list[str]) -> None:
        self._thread = threading.Thread(
            target=self._run, args=(slot, share, file, tensors), name="samestep-save", daemon=True
        )
        self._thread.start()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def close(self) -> None:
        self.join()
        if self._backend is not None and dist.is_initialized():
            dist.destroy_process_group(self._backend)

    def _run(self, slot: Slot, share: Share, file: memoryview, tensors: list[str]) -> None:
        folder, is_main = self._folder, self._group.rank == 0
        jointly = partial(together, self._gather, f"Saving {folder.show(slot)} failed")

        def write() -> tuple[Share, Part]:
            folder.write(f"{slot}/{part_name(self._group.rank)}", file)
            return share, Part(bytes=len(file), sha256=hashlib.sha256(file).hexdigest(), tensors=tensors)

        try:
            jointly(lambda: is_main and confirm(folder, self._token))  # type: ignore[func-returns-value]
            written = jointly(write)
            jointly(lambda: is_main and self._publish(slot, written))  # type: ignore[func-returns-value]
        except Exception as error:
            if is_main:
                self._discard(slot)
            self.failure = error
            self._group.alert()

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
        self._folder.publish(f"{slot}/{MANIFEST}", manifest.to_bytes())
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
