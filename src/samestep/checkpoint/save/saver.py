"""Decides, alike on every process, when to save and when to stop."""

import logging
import math
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from torch import optim

from samestep.checkpoint.format.divergence import DivergenceDetector
from samestep.checkpoint.memory.keeper import Keeper
from samestep.checkpoint.resume.resume import Resumed
from samestep.checkpoint.save.capture import Snapshots, capture
from samestep.checkpoint.save.safe_points import SafePoints
from samestep.checkpoint.save.scheduler_lag import SchedulerLag
from samestep.checkpoint.save.step_record import StepRecord
from samestep.checkpoint.save.writer import Writer
from samestep.checkpoint.state.contents import Contents
from samestep.checkpoint.state.position import StepCounter
from samestep.checkpoint.store.folder import Slot
from samestep.checkpoint.store.lease import avoided
from samestep.checkpoint.store.options import Options
from samestep.checkpoint.store.retention import Retention
from samestep.errors import CheckpointError
from samestep.loading.batch import Batch, local_batch_of
from samestep.observers import Observer
from samestep.runtime.link import SAVE, current_link
from samestep.runtime.monitor.deadlines import enforcing
from samestep.runtime.run import Run, context_of
from samestep.runtime.stop import signals
from samestep.runtime.stop.interruptions import inside_handler
from samestep.step.losses.result import StepResult
from samestep.step.optim.updater import is_known_to_shard, updater_of
from samestep.step.step import Step, parts_of
from samestep.text import printable_lines
from samestep.weights.adapters import adapter_configs

T = TypeVar("T")

# With no interval, a kill loses at most this much.
DEFAULT_MINUTES = 10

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
        resumed: Resumed | None,
        cleanup: ExitStack,
        *,
        keeps: bool,
    ) -> None:
        self._context = context_of(run)
        self._group, self._promise = self._context.group, self._context.promise
        self._options, self._contents = options, contents
        # State that cannot be saved should fail now, not an hour into the run.
        capture(self._context, contents, "Checkpoints()", "Cannot save this state", {}, lambda *_: None)
        self._counter = StepCounter(
            contents.loaders,
            resumed.slot.step if resumed else None,
            has_step=bool(contents.steps),
            objects=contents.stateful(),
        )
        self._revisions = dict(sorted([*slots, *avoided(token)]))
        self._newest = resumed and resumed.slot.step
        self._saved_step, self._trained_since_save = self._counter.step, False
        self._saved_at, self._overdue = time.monotonic(), False
        if resumed and resumed.unsaved_for is not None:  # From memory, so the disk is behind.
            self._newest = slots[-1].step if slots else None
            self._saved_step, self._trained_since_save = self._newest or 0, True
            self._saved_at -= resumed.unsaved_for
        self._minutes = options.minutes or (math.inf if options.every else DEFAULT_MINUTES)
        # Not before the optimizers have state, nor long before the memory is needed.
        self._prepare_at = self._saved_step + (
            1 if self._minutes < math.inf else (options.every or math.inf) / 2
        )
        self._alerts_seen, self._calls_seen = self._group.alerts, self._group.activity.calls
        self._safe_points, self._lag = (
            SafePoints(contents),
            SchedulerLag(contents.schedulers, contents.loaders.values()),
        )
        self._resumed_at, self._has_begun = self._newest, False
        self._divergence = DivergenceDetector(
            resumed.trend if resumed else {}, slots[0].step if slots and resumed else None
        )
        link = current_link() if keeps else None
        self._keeper = None if link is None else Keeper(link, self._group, run.device, options.folder.key)
        self._snapshots, self._is_kept = Snapshots(self._context, contents), False
        if self._keeper is not None:
            cleanup.callback(self._keeper.close)
        self._stop = cleanup.enter_context(signals.stop_requests(options.signals, self._group.alert))
        if options.signals:
            cleanup.enter_context(enforcing(self._stop, self._group))

        self._record = StepRecord(options.folder)
        self._record_failure: str | None = None
        retention = Retention(options.folder, options.keep, slots, resumed and resumed.slot)
        self._writer = Writer(run, options, token, self._record, contents.environment, retention, self._stop)
        cleanup.callback(self._writer.close)
        self._names = {step: name for name, step in contents.steps.items()}
        for step in self._names:
            parts_of(step).observers.append(self)
            cleanup.callback(parts_of(step).observers.remove, self)
        for item in contents.objects.values():
            if isinstance(item, optim.Optimizer) and is_known_to_shard(item) and updater_of(item) is None:
                cleanup.enter_context(item.register_step_pre_hook(lambda *_: self._begin()))

    def before_step(self, step: Step, batch: Batch) -> None:
        self._begin()
        self._contents.unlisted_loaders.before_step(batch, self._promise)
        self._lag.before_step(batch, self._promise)
        self._safe_points.begin_step(step)

    def on_abandon(self, step: Step) -> None:
        self._safe_points.abandon_step(step)

    def after_step(self, step: Step, batch: Batch, result: StepResult) -> None:
        self._trained_since_save = True
        self._counter.trained_on(batch)
        self._contents.unlisted_loaders.after_step(batch)
        self._safe_points.end_step(step, batch.step)
        if self._group.rank == 0:
            name, use = self._names[step], local_batch_of(batch).uses - 1
            if result.count:
                self._divergence.add(name, math.nan if result.skipped else result.loss, self._newest)
            try:
                self._record.add(name, batch.step, use, result.loss, result.grad_norm, result.fingerprint)
            except OSError as error:
                self._record_failure = f"Writing the step record in {self._options.folder} failed: {error}"
                self._group.alert()

    def maybe_save(self) -> bool:
        counter, group, every, keeper = self._counter, self._group, self._options.every, self._keeper
        self._safe_points.vouch("maybe_save()")
        self._safe_points.uses_maybe_save = True
        group.activity.advances += 1
        counter.step += not self._contents.loaders
        counter.look(in_loop=True)
        self._contents.unlisted_loaders.look()
        if not self._overdue and time.monotonic() >= self._saved_at + 60 * self._minutes:
            self._overdue = True
            group.alert()
        if group.activity.calls == self._calls_seen:
            group.gather("maybe_save")  # A loop with no Step has nothing else to carry alerts.
        waits = self._lag.must_wait()
        due = every is not None and counter.step // every > self._saved_step // every and not waits
        if group.alerts != self._alerts_seen and not waits:
            due |= self._handle_alerts()
        if due:
            self._save()
        elif counter.step >= self._prepare_at:
            self._prepare_at = math.inf
            _, tensors = self._contents.capture(self._contents.states({}), {})
            self._writer.prepare(sum(tensor.nbytes for tensor in tensors.values()))
        if keeper and not waits and keeper.is_due(counter.step):
            self._keep(keeper.keep)
        self._calls_seen = group.activity.calls
        return due

    def save(self) -> None:
        """On the script's own call."""
        if inside_handler():
            self._overdue = True  # Which makes every process save at the next `maybe_save`.
            self._group.alert()
        elif doubt := self._safe_points.interruption(sys.exception()):
            self._warn_unsaved(doubt)
        else:
            self._safe_points.vouch("save()")
            self._save()
            if not self._safe_points.uses_maybe_save and self._group.alerts != self._alerts_seen:
                self._handle_alerts()  # This loop has no other place to stop.

    def _save(self) -> None:
        self.wait()
        loaders_ahead = self._counter.look()
        step = self._counter.step
        slot = Slot(step, self._revisions.get(step, -1) + 1)
        self._group.activity.phase = "saving"
        capture(
            self._context,
            self._contents,
            f"save step {step}",
            f"Saving {self._options.folder.show(slot)} failed",
            loaders_ahead,
            lambda share, tensors: self._writer.snapshot(share, tensors, self._adapters()),
        )
        self._writer.start(slot, self._divergence)
        self._newest = step
        self._group.activity.advances += 1
        self._prepare_at = math.inf
        self._group.activity.phase = "user code"
        self._revisions[step], self._saved_step, self._trained_since_save = slot.revision, step, False
        self._saved_at, self._overdue = time.monotonic(), False

    def _keep(self, keep: Callable[..., T]) -> T:
        ahead, step = self._counter.look(), self._counter.step
        notes = {"unsaved_for": time.monotonic() - self._saved_at}
        return keep(step, lambda: self._snapshots.take(step, ahead, self._divergence.state()), notes)

    def _begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._contents.unlisted_schedulers.before_first_update(self._promise)

    def wait(self) -> None:
        activity = self._group.activity
        phase, activity.phase = activity.phase, "saving"
        self._writer.join()
        activity.phase = phase
        failure, self._writer.failure = self._writer.failure, None
        if failure is not None:
            raise failure

    def _save_last(self) -> None:
        self._counter.look()
        moved = self._counter.step != self._saved_step or self._trained_since_save
        if moved or self._newest is None:
            self._save()
        self.wait()

    def finish(self, error: BaseException | None) -> None:
        """The script ends its loop. A signal that came during the last step or save still ends the job."""
        if doubt := self._safe_points.doubt(error):
            self._warn_unsaved(doubt)
            return
        if not (self._contents.steps or self._contents.loaders):
            self._trained_since_save = True  # Nothing tells whether the objects have changed.
        self._save_last()
        self._handle_alerts(pauses=False)
        self._release()
        counts_steps = self._contents.loaders or self._contents.steps
        if (
            counts_steps
            and 0 < self._saved_step == self._resumed_at
            and not (self._has_begun or self._group.rank)
        ):
            _log.warning(
                "samestep: no step was taken, since %s already holds this run at step %d. Its weights are "
                "loaded. To train anew, use another folder.",
                *(self._options.folder, self._saved_step),
            )

    def leave(self) -> None:
        """As `finish`, with no last save."""
        self.wait()
        self._group.gather("leaving Checkpoints")
        self._release()

    def _release(self) -> None:
        self._writer.release()
        if self._keeper is not None:
            self._keeper.release()

    def break_off(self, error: BaseException) -> None:
        """After an error the state may be half updated, and the other processes may not be here."""
        if isinstance(error, signals.Stopped) or isinstance(error.__cause__, signals.Stopped):
            if not self._safe_points.is_in_step() and not self._is_kept:
                self._save_last()  # Another Checkpoints may have taken the signal.
        elif isinstance(error, Exception) and not self._writer.ends_soon():
            trace = printable_lines("".join(traceback.format_exception(error)).rstrip())
            _log.warning(
                "samestep: rank %d lets its save finish, and then raises:\n%s", self._group.rank, trace
            )

    def _handle_alerts(self, *, pauses: bool = True) -> bool:
        """Learn what an alert was about. Returns whether a save is due by the clock."""
        self._alerts_seen = self._group.alerts
        own = self._stop.signal, self._overdue, self._writer.failure is not None, self._record_failure
        everyone = self._group.gather("maybe_save", (*own, self._stop.pause))
        stops, overdue, failed, record_failures, reasons = zip(*everyone, strict=True)
        if any(failed):
            self.wait()
        if record_failures[0]:
            self._record_failure = None
            raise CheckpointError(record_failures[0])
        if received := next(filter(None, stops), None):
            self._save_last()
            if self._group.rank == 0:
                _log.warning(
                    "samestep: stopping on %s. Step %d is saved in %s.",
                    received,
                    self._saved_step,
                    self._options.folder,
                )
            if self._stop.held is not None:
                raise self._stop.held from signals.Stopped()
            raise signals.Stopped
        if any(reasons) and pauses and self._keeper is not None:  # The launcher starts the processes again.
            self._is_kept = SAVE not in reasons and self._keep(self._keeper.keep_last)
            if not self._is_kept:
                self._save_last()
            raise signals.Stopped
        return any(overdue)

    def _warn_unsaved(self, reason: str) -> None:
        kept = "There is no earlier checkpoint" if self._newest is None else f"Step {self._newest} stays"
        warnings.warn(f"The last state is not saved, since {reason}. {kept}.", stacklevel=4)

    def _adapters(self) -> dict[str, object]:
        steps = self._contents.steps.items()
        return {name: configs for name, step in steps if (configs := adapter_configs(step.model))}
