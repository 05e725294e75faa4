"""Writes snapshots in the background: write, sync, publish, and only then prune."""

import hashlib
import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from torch import Tensor

from samestep.checkpoint.format.divergence import DivergenceDetector
from samestep.checkpoint.format.manifest import Part
from samestep.checkpoint.format.parts import SnapshotMemory
from samestep.checkpoint.save.stages import SaveStages, Stalled
from samestep.checkpoint.save.step_record import StepRecord
from samestep.checkpoint.state.assembly import assemble
from samestep.checkpoint.state.contents import Contribution
from samestep.checkpoint.store.background import LOOK_SECONDS, BackgroundCall
from samestep.checkpoint.store.folder import MANIFEST, Slot, part_name
from samestep.checkpoint.store.lease import confirm
from samestep.checkpoint.store.options import Options
from samestep.checkpoint.store.retention import Retention
from samestep.runtime.run import Run, context_of
from samestep.runtime.stop.signals import StopRequest

Advance = Callable[[], None]

_log = logging.getLogger("samestep")


class _Written(NamedTuple):
    contribution: Contribution
    part: Part
    holds_nan: bool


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
        record: StepRecord,
        environment: dict[str, object],
        retention: Retention,
        stop: StopRequest,
    ) -> None:
        self._group, self._folder = context_of(run).group, options.folder
        self._token, self._record, self._environment, self._retention = token, record, environment, retention
        self._memory = SnapshotMemory(run.device)
        self._closing = self._stalled = False
        self._stages = SaveStages(self._group, lambda: self._closing or stop.signal is not None)
        # Not the thread itself, which passes for ended once a signal handler has raised in its `join`.
        self._ended: threading.Event | None = None
        self.failure: Exception | None = None

    def prepare(self, size: int) -> None:
        """Get memory ready for the first snapshot, in the background."""
        self._in_background(self._memory.reserve, size)

    def snapshot(
        self, contribution: Contribution, tensors: Mapping[str, Tensor], adapters: Mapping[str, object]
    ) -> None:
        """Copy the tensors aside. No save may be running. `adapters` has peft's configs, by Step."""
        self._adapters = adapters
        self._taken = contribution, self._memory.snapshot(tensors), list(tensors)

    def start(self, slot: Slot, divergence: DivergenceDetector) -> None:
        """Write the latest snapshot."""
        divergence.snapshot()
        self._in_background(self._run, slot, divergence, *self._taken)

    def ends_soon(self) -> bool:
        """Whether the running save, if there is one, is over within a moment."""
        return self._ended is None or self._ended.wait(LOOK_SECONDS)

    def join(self) -> None:
        while not self.ends_soon():
            self._group.activity.advances += 1
            self._stages.check()

    def release(self) -> None:
        """All processes have come to the end."""
        self._stages.close()

    def close(self) -> None:
        self._closing = True
        try:
            self.join()
        except Stalled as error:
            self.failure = error
        if self.failure is not None and self._group.rank == 0:  # Another error came before it was raised.
            _log.warning("samestep: %s", self.failure)
        self._group.activity.advances += 1
        closing = BackgroundCall(lambda _: self._record.send())
        if closing.ends_within(0 if self._stalled else self._group.timeout):
            closing.outcome.result()
        else:
            _log.warning("samestep: %s does not answer, so the step record lacks its end.", self._folder)

    def _in_background(self, work: Callable[..., None], *arguments: object) -> None:
        ended = threading.Event()

        def run() -> None:
            try:
                work(*arguments)
            finally:
                ended.set()

        threading.Thread(target=run, name="samestep-save", daemon=True).start()
        self._ended = ended

    def _run(
        self,
        slot: Slot,
        divergence: DivergenceDetector,
        contribution: Contribution,
        file: memoryview,
        tensors: list[str],
    ) -> None:
        folder, is_main = self._folder, self._group.rank == 0
        jointly = partial(self._stages.run, f"Saving {folder.show(slot)}")

        def write(advance: Advance) -> _Written:
            folder.write(f"{slot}/{part_name(self._group.rank)}", file, advance)
            advance()
            part = Part(bytes=len(file), sha256=hashlib.sha256(file).hexdigest(), tensors=tensors)
            return _Written(contribution, part, self._memory.holds_nan())

        try:
            jointly(lambda advance: self._begin(slot, advance) if is_main else None)
            written = jointly(write)
            jointly(lambda advance: self._publish(slot, divergence, written, advance) if is_main else None)
            self._stalled = False
        except Exception as error:
            self._stalled = isinstance(error, Stalled)
            if is_main and not self._stalled:
                BackgroundCall(lambda _: self._discard(slot)).ends_within(self._group.timeout)
            self.failure = error
            self._group.alert()

    def _begin(self, slot: Slot, advance: Advance) -> None:
        confirm(self._folder, self._token)
        advance()
        self._folder.begin(slot)
        confirm(self._folder, self._token)  # So a job that takes over either is seen here, or sees the mark.

    def _publish(
        self, slot: Slot, divergence: DivergenceDetector, written: list[_Written], advance: Advance
    ) -> None:
        holds_nan = any(one.holds_nan for one in written)
        trend, before_divergence = divergence.at_save(slot.step, holds_nan=holds_nan)
        contributions, parts, _ = zip(*written, strict=True)
        manifest = assemble(slot.step, contributions, parts, self._environment, trend, self._adapters)
        self._record.send()
        confirm(self._folder, self._token)
        advance()
        self._folder.finish(slot, manifest.to_bytes())
        for old in self._retention.add(slot, before_divergence):
            advance()
            self._folder.remove(old)

    def _discard(self, slot: Slot) -> None:
        """Give a full disk its space back. What is left goes when the folder is next opened."""
        with suppress(Exception):
            confirm(self._folder, self._token)
            if MANIFEST not in self._folder.names(slot):
                self._folder.remove(slot)
