"""Decides, alike on every process, when to save and when to stop."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from samestep.checkpoint.contents import Contents
from samestep.checkpoint.errors import CheckpointError
from samestep.checkpoint.folder import Slot
from samestep.checkpoint.options import Options
from samestep.checkpoint.progress import Progress
from samestep.checkpoint.record import Record
from samestep.checkpoint.writer import Writer
from samestep.loading.batch import Batch, portion_of
from samestep.runtime import signals
from samestep.runtime.joint_work import all_or_none
from samestep.runtime.run import Run, context_of
from samestep.step.observers import Observer
from samestep.step.result import StepResult
from samestep.step.step import Step, parts_of

_log = logging.getLogger("samestep")


class Saver(Observer):
    """What only one process knows (a signal, the clock, a failed write) raises an alert, which the next
    step's own exchange carries. Only then do the processes spend a call on comparing notes.
    """

    def __init__(
        self,
        run: Run,
        options: Options,
        contents: Contents,
        token: bytes,
        slots: list[Slot],
        resumed: Slot | None,
        cleanup: ExitStack,
    ) -> None:
        self._group = context_of(run).group
        self._options, self._contents = options, contents
        # State that cannot be saved should fail now, not an hour into the run.
        self._jointly("Checkpoints()", "Cannot save this state", lambda: bool(contents.capture({})))
        self._progress = Progress(
            contents.loaders, resumed.step if resumed else None, has_step=bool(contents.steps)
        )
        self._revisions = dict(slots)
        self._saved_step, self._trained_since_save = self._progress.step, False
        self._deadline, self._overdue = self._next_deadline(), False
        # Not before the optimizers have state, nor long before the memory is needed.
        self._prepare_at = self._saved_step + (1 if options.minutes else (options.every or math.inf) / 2)
        self._alerts_seen, self._calls_seen = self._group.alerts, self._group.activity.calls
        self._stop = cleanup.enter_context(signals.stop_requests(self._group.alert))

        self._record = Record(options.folder)
        self._record_failure: str | None = None
        cleanup.callback(self._record.close)
        damaged = {slot for slot in slots if resumed and slot > resumed}
        self._writer = Writer(run, options, token, self._record, contents.environment(), damaged)
        cleanup.callback(self._writer.close)
        self._names = {step: name for name, step in contents.steps.items()}
        for step in self._names:
            parts_of(step).observers.append(self)
            cleanup.callback(parts_of(step).observers.remove, self)

    def after_step(self, step: Step, batch: Batch, result: StepResult) -> None:
        self._trained_since_save = True
        self._progress.trained_on(batch)
        if self._group.rank == 0:
            name, use = self._names[step], portion_of(batch).uses - 1
            try:
                self._record.add(name, batch.step, use, result.loss, result.grad_norm, result.fingerprint)
            except OSError as error:
                self._record_failure = f"Writing the step record in {self._options.folder} failed: {error}"
                self._group.alert()

    def maybe_save(self) -> bool:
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
        elif progress.step >= self._prepare_at:
            self._prepare_at = math.inf
            self._writer.prepare(sum(tensor.nbytes for tensor in self._contents.capture({})[1].values()))
        self._calls_seen = group.activity.calls
        return due

    def save(self) -> None:
        self.wait()
        loaders_ahead = self._progress.look()
        step = self._progress.step
        slot = Slot(step, self._revisions.get(step, -1) + 1)
        self._group.activity.phase = "saving"
        self._jointly(
            f"save step {step}",
            f"Saving {self._options.folder.show(slot)} failed",
            lambda: self._writer.snapshot(*self._contents.capture(loaders_ahead)),
        )
        self._writer.start(slot)
        self._prepare_at = math.inf
        self._group.activity.phase = "user code"
        self._revisions[step], self._saved_step, self._trained_since_save = slot.revision, step, False
        self._deadline, self._overdue = self._next_deadline(), False

    def wait(self) -> None:
        self._group.activity.phase = "saving"
        self._writer.join()
        self._group.activity.phase = "user code"
        failure, self._writer.failure = self._writer.failure, None
        if failure is not None:
            raise failure

    def save_last(self) -> None:
        self._progress.look()
        moved = self._progress.step != self._saved_step or self._trained_since_save
        if moved or not self._revisions:
            self.save()
        self.wait()

    def finish(self) -> None:
        """A signal that came during the last step or save still ends the job."""
        if not (self._contents.steps or self._contents.loaders):
            self._trained_since_save = True  # Nothing tells whether the objects have changed.
        self.save_last()
        self._confer()

    def _confer(self) -> bool:
        """Learn what an alert was about. Returns whether a save is due by the clock."""
        self._alerts_seen = self._group.alerts
        own = self._stop.signal, self._overdue, self._writer.failure is not None, self._record_failure
        stops, overdue, failed, record_failures = zip(*self._group.gather("maybe_save", own), strict=True)
        if any(failed):
            self.wait()
        if record_failures[0]:
            self._record_failure = None
            raise CheckpointError(record_failures[0])
        if received := next(filter(None, stops), None):
            self.save_last()
            if self._group.rank == 0:
                _log.warning(
                    "samestep: stopping on %s. Step %d is saved in %s.",
                    received,
                    self._saved_step,
                    self._options.folder,
                )
            raise signals.Stopped
        return any(overdue)

    def _next_deadline(self) -> float:
        return time.monotonic() + 60 * (self._options.minutes or math.inf)

    def _jointly(self, call: str, doing: str, work: Callable[[], object]) -> None:
        all_or_none(CheckpointError, partial(self._group.gather, call), doing, work)
