"""`Checkpoints`: resume if possible, save on schedule, and stop cleanly on a signal."""

import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from types import TracebackType
from typing import Any, Self

from samestep.checkpoint import redirect
from samestep.checkpoint.claim import can_see, claim
from samestep.checkpoint.contents import Contents
from samestep.checkpoint.errors import CheckpointError
from samestep.checkpoint.folder import Folder, Slot
from samestep.checkpoint.options import Options
from samestep.checkpoint.parts import Stage
from samestep.checkpoint.progress import Progress
from samestep.checkpoint.record import Record
from samestep.checkpoint.resume import resume as resume_newest
from samestep.checkpoint.together import together
from samestep.checkpoint.writer import Writer
from samestep.loading.batch import Batch
from samestep.runtime import signals
from samestep.runtime.disagreement import name_ranks
from samestep.runtime.run import require_run
from samestep.step.observers import Observer
from samestep.step.result import StepResult
from samestep.step.step import Step

_log = logging.getLogger("samestep")


class Checkpoints:
    """Saves a run, and resumes it to the same bits on any number of processes.

    Building it resumes from the newest whole checkpoint, if there is one. Leaving its `with` block cleanly
    saves the last step. Every process builds it and makes the same calls on it.

    While it is open, SIGTERM, SIGUSR1 or Ctrl-C on any process makes all of them save at the next
    `maybe_save` and exit with status 75.

    Args:
        folder: A path that every host sees, or an fsspec URL such as `s3://bucket/run`.
        *stateful: `Step`s, `Loader`s and anything else with `state_dict` and `load_state_dict`. Of the
            last kind, rank 0's state is saved and every process loads it.
        every: Steps between saves.
        minutes: The longest time between saves.
        keep: How many checkpoints stay. None keeps all.
        resume: False refuses a folder that already has a checkpoint.
        allow_changes: What may differ from the checkpoint, such as `["batch_size"]`. The error that
            refuses a change gives its name.

    Attributes:
        resumed_from: The step that the run resumed at, or None if it started afresh.
    """

    # False where the objects are known to be ahead of the folder, as in a trainer's second `fit`.
    _loads = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *stateful: object,
        every: int | None = None,
        minutes: float | None = None,
        keep: int | None = 3,
        resume: bool = True,
        allow_changes: Collection[str] = (),
    ) -> None:
        self._run = require_run("Checkpoints")
        self._group = self._run._group
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"Checkpoints takes a folder or URL first, not {folder!r}.")
        allowed = [allow_changes] if isinstance(allow_changes, str) else sorted(allow_changes)
        self._options = Options(Folder(folder), every, minutes, keep, resume, allowed)
        if redirect.adjust is not None:
            self._options = redirect.adjust(self, self._options)
        self._folder = self._options.folder
        self._contents = Contents(self._run, stateful)
        self._writer: Writer | None = None
        self._closed = False
        self.resumed_from: int | None = None
        with ExitStack() as cleanup:
            self._open(cleanup)
            self._cleanup = cleanup.pop_all()
        self._run._cleanup.callback(self._cleanup.close)

    def maybe_save(self) -> bool:
        """Call it last in the loop's body. Starts a save if one is due, and says whether it did.

        It also raises if an earlier save failed, and exits if a signal asked the job to stop.
        """
        if self._open_writer() is None:
            return False
        progress, group, every = self._progress, self._group, self._options.every
        progress.step += not self._contents.loaders
        progress.look()
        if not self._overdue and time.monotonic() >= self._deadline:
            self._overdue = True
            group.alert()
        if group.activity.calls == self._calls_seen:
            group.gather("maybe_save")  # A loop with no Step has nothing else to carry alerts.
        due = every is not None and progress.step // every > self._saved_step // every
        if group.alerts != self._alerts_seen:
            due |= self._confer()
        if due:
            self.save()
        self._calls_seen = group.activity.calls
        return due

    def save(self) -> None:
        """Take a snapshot now, and write it in the background. An earlier save finishes first."""
        if (writer := self._open_writer()) is None:
            return
        self.wait()
        loaders_ahead = self._progress.look()
        step = self._progress.step
        slot = Slot(step, self._revisions.get(step, -1) + 1)
        taken: list[Any] = []

        def snapshot() -> None:
            share, tensors = self._contents.capture(loaders_ahead)
            taken.extend([share, self._stage.snapshot(tensors), list(tensors)])

        self._jointly(f"save step {step}", f"Saving {self._folder.show(slot)} failed", snapshot)
        writer.start(slot, *taken)
        self._revisions[step], self._saved_step, self._trained_since_save = slot.revision, step, False
        self._restart_clock()

    def wait(self) -> None:
        """Return once the latest save is safely stored, or raise why it is not."""
        if (writer := self._open_writer()) is not None:
            writer.join()
            failure, writer.failure = writer.failure, None
            if failure is not None:
                raise failure

    def close(self) -> None:
        """Save the last step and give the folder up, as leaving the `with` block does."""
        with self._cleanup:
            if self._writer is not None and not self._closed:
                self._save_last()
                self._confer()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
            return
        # After an error the state may be half updated, and the other processes may not be here.
        with self._cleanup:
            if isinstance(error, signals.Stopped) and self._writer is not None and not self._closed:
                self._save_last()  # An inner Checkpoints took the signal.

    def _open(self, cleanup: ExitStack) -> None:
        options, folder = self._options, self._folder
        facts = {"the objects to save": list(self._contents.objects), **vars(options), "folder": None}
        self._group.agree("Checkpoints()", facts, "Build the same Checkpoints on every process.")
        cleanup.callback(setattr, self, "_closed", True)
        token, slots = self._jointly(
            "Checkpoints()", f"Cannot use {folder}", lambda: self._run.is_main and self._claim(cleanup)
        )[0]
        if token:
            self._check_visible(token)
        resumed = (
            resume_newest(self._run, folder, slots, self._contents, options.allow_changes)
            if slots and self._loads
            else None
        )
        self.resumed_from = resumed.step if resumed else None
        if not token:
            return

        contents = self._contents
        if contents.steps and not contents.loaders and self._run.is_main:
            warnings.warn(
                "Checkpoints has a Step but no Loader, so a resumed run would start its data again. List the "
                "loader too.",
                stacklevel=3,
            )
        # State that cannot be saved should fail now, not an hour into the run.
        self._jointly("Checkpoints()", "Cannot save this state", lambda: bool(contents.capture({})))
        self._progress = Progress(contents.loaders, self.resumed_from, has_step=bool(contents.steps))
        self._revisions = dict(slots)
        self._saved_step, self._trained_since_save = self._progress.step, False
        self._stage, self._record = Stage(self._run.device), Record(folder)
        self._record_failure: str | None = None
        cleanup.callback(self._record.close)
        damaged = {slot for slot in slots if resumed and slot > resumed}
        self._writer = Writer(
            self._group, folder, token, self._record, contents.environment(), options.keep, damaged
        )
        for name, step in contents.steps.items():
            step._observers.append(observer := _AfterStep(partial(self._after_step, name)))
            cleanup.callback(step._observers.remove, observer)
        self._alerts_seen, self._calls_seen = self._group.alerts, self._group.activity.calls
        self._stop = cleanup.enter_context(signals.stop_requests(self._group.alert))
        cleanup.callback(self._writer.close)
        self._restart_clock()

    def _claim(self, cleanup: ExitStack) -> tuple[bytes | None, list[Slot]]:
        """On rank 0: the job's token, unless it only reads, and the checkpoints that it may resume from."""
        folder, last = self._folder, self._options.read_up_to
        if last is not None:
            return None, [slot for slot in folder.published() if slot.step <= last]
        if not self._options.resume and (found := folder.published()):
            raise CheckpointError(
                f"resume=False, but {folder} already has a checkpoint of step {found[-1].step}. Use a new "
                "folder, or pass resume=True to continue that run."
            )
        token, slots = claim(folder, cleanup), folder.slots()
        for slot, published in slots.items():
            if not published:
                folder.remove(slot)
        return token, [slot for slot, published in slots.items() if published]

    def _check_visible(self, token: bytes) -> None:
        folder = self._folder
        seen = self._jointly("Checkpoints()", f"Cannot use {folder}", lambda: can_see(folder, token))
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            hosts = ", ".join(dict.fromkeys(self._group.members[rank].host for rank in blind))
            raise CheckpointError(
                f"Not every process sees the same {folder}: {name_ranks(blind)} (on {hosts}) cannot read "
                "what rank 0 wrote there. Use a shared file system or a URL, under one name for all ranks."
            )

    def _after_step(self, name: str, batch: Batch, result: StepResult) -> None:
        self._trained_since_save = True
        self._progress.trained_on(batch)
        if self._group.rank == 0:
            try:
                self._record.add(
                    name, batch.step, batch._uses - 1, result.loss, result.grad_norm, result.fingerprint
                )
            except OSError as error:
                self._record_failure = f"Writing the step record in {self._folder} failed: {error}"
                self._group.alert()

    def _confer(self) -> bool:
        """Learn what an alert was about. Returns whether a save is due by the clock."""
        assert self._writer is not None
        self._alerts_seen = self._group.alerts
        own = self._stop.signal, self._overdue, self._writer.failure is not None, self._record_failure
        stops, overdue, failed, record_failures = zip(*self._group.gather("maybe_save", own), strict=True)
        if any(failed):
            self.wait()
        if record_failures[0]:
            self._record_failure = None
            raise CheckpointError(record_failures[0])
        if received := next(filter(None, stops), None):
            self._save_last()
            if self._run.is_main:
                _log.warning("samestep: %s. Saved step %d in %s.", received, self._saved_step, self._folder)
            raise signals.Stopped
        return any(overdue)

    def _save_last(self) -> None:
        self._progress.look()
        if self._progress.step != self._saved_step or self._trained_since_save or not self._revisions:
            self.save()
        self.wait()

    def _restart_clock(self) -> None:
        self._deadline = time.monotonic() + 60 * (self._options.minutes or math.inf)
        self._overdue = False

    def _open_writer(self) -> Writer | None:
        """None while `replay` only reads."""
        if self._closed:
            raise CheckpointError("These Checkpoints are closed. Keep the loop inside their `with` block.")
        return self._writer

    def _jointly(self, call: str, doing: str, work: Callable[[], Any]) -> list[Any]:
        return together(partial(self._group.gather, call), doing, work)


class _AfterStep(Observer):
    def __init__(self, call: Callable[[Batch, StepResult], None]) -> None:
        self._call = call

    def after_step(self, step: Step, batch: Batch, result: StepResult) -> None:
        self._call(batch, result)
