"""Saving the run, and saving its best weights."""

import math
import os
import posixpath
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TypeVar

from samestep.arguments import location, number, stated_flag, whole
from samestep.checkpoint.checkpoints import Checkpoints
from samestep.checkpoint.redirect import output_path
from samestep.order.seeds import fingerprint
from samestep.runtime.comm.broadcast import broadcast_model
from samestep.runtime.link import confirm_round
from samestep.runtime.run import context_of
from samestep.runtime.stop.signals import STOP_SIGNALS, stop_signals
from samestep.step.sharding.model import sharded_of
from samestep.step.sharding.weights import load_into, save_sharded_weights
from samestep.storage import Storage
from samestep.trainer.builtin.by_metric import MetricHook
from samestep.trainer.builtin.ema import EMAHook
from samestep.trainer.hook import Hook, Priority
from samestep.trainer.loop import TrainerLoop
from samestep.urls import shown
from samestep.weights.plain import (
    load_weights,
    read_header,
    save_weights,
    set_aside,
)

T = TypeVar("T")


class CheckpointHook(Hook):
    """Keeps `Checkpoints` of the step, the loader and every hook. `fit` resumes from the newest.

    It saves between steps, when all other hooks have run, and always saves the last step.

    Args:
        save_dir: A folder or URL.
        interval: Epochs or steps between saves.
        by_epoch: False counts steps.
        max_checkpoint_num: How many stay. None keeps all.
        minutes: The longest time between saves, however long an epoch or `interval` takes. None sets none.
        resume: False refuses a folder that already has a checkpoint.
        allow_changes: As in `Checkpoints`.
        save_frozen: As in `Checkpoints`.
        signals: As in `Checkpoints`.
        extra: Further objects with `state_dict` and `load_state_dict`.
    """

    # So that other hooks' `before_run` sees the resumed run.
    priority = Priority.VERY_HIGH

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        interval: int = 1,
        by_epoch: bool = True,
        max_checkpoint_num: int | None = 3,
        *,
        minutes: float | None = 10,
        resume: bool = True,
        allow_changes: Collection[str] = (),
        save_frozen: bool = True,
        signals: Collection[int | str] = STOP_SIGNALS,
        extra: Sequence[object] = (),
    ) -> None:
        self.save_dir = location("save_dir", save_dir)
        self.interval, self.by_epoch = whole("interval", interval, 1), stated_flag("by_epoch", by_epoch)
        keep = max_checkpoint_num
        self._keep = None if keep is None else whole("max_checkpoint_num", keep, 1)
        self._minutes = math.inf if minutes is None else number("minutes", minutes, 0)
        self._resume, self._allow_changes, self._extra = stated_flag("resume", resume), allow_changes, extra
        self._save_frozen = stated_flag("save_frozen", save_frozen)
        self._signals = stop_signals(signals)
        self._opened_for: TrainerLoop | None = None
        self._ended_cleanly = False

    def before_run(self, trainer: TrainerLoop) -> None:
        again = self._opened_for is trainer
        checkpoints = (_Continued if again and self._ended_cleanly else Checkpoints)(
            self.save_dir,
            *(trainer.step, trainer.loader, trainer, *self._extra),
            every=None if self.by_epoch else self.interval,
            minutes=self._minutes,
            keep=self._keep,
            resume=self._resume or again,
            allow_changes=self._allow_changes,
            save_frozen=self._save_frozen,
            signals=self._signals,
        )
        self._checkpoints = trainer._cleanup.enter_context(checkpoints)
        self._opened_for, self._ended_cleanly = trainer, False

    def after_run(self, trainer: TrainerLoop) -> None:
        self._ended_cleanly = True

    def _between_steps(self, trainer: TrainerLoop) -> None:
        due = self.by_epoch and trainer.inner_iter == 0 and trainer.epoch % self.interval == 0
        if not self._checkpoints.maybe_save() and due:
            self._checkpoints.save()


class _Continued(Checkpoints):
    """For a second `fit`. Loading would undo what the script changed since, such as the learning rate."""

    _loads = False


class BestCkptSaverHook(MetricHook):
    """Keeps the weights that scored best in `<save_dir>/best.safetensors`, which `load_state_dict` takes.

    It never replaces weights that it did not write: another run's are refused, or kept under another name.

    Args:
        save_dir: A folder or URL. The default is the `CheckpointHook`'s.
        metric_key: The metric's name.
        rule: "min" or "max". Only a well-known name, such as "loss", "mse" or "accuracy", needs none.
        restore_best: Put those weights in the model when `fit` ends. The last checkpoint keeps the last ones.

    Attributes:
        best: The best value so far, or None.
        best_step: The steps that the run had taken by then.
    """

    priority = Priority.LOW

    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        metric_key: str = "loss",
        rule: str | None = None,
        restore_best: bool = False,
    ) -> None:
        super().__init__(metric_key, rule)
        self.save_dir = None if save_dir is None else location("save_dir", save_dir)
        self.restore_best = stated_flag("restore_best", restore_best)
        self.best_step: int | None = None
        # Tells the run from others by its first step, which a restart takes again to the same bits.
        self.origin = ""

    def after_init(self, trainer: TrainerLoop) -> None:
        beside = (hook.save_dir for hook in trainer.hooks if isinstance(hook, CheckpointHook))
        if (folder := self.save_dir or next(beside, None)) is None:
            raise ValueError("BestCkptSaverHook needs a save_dir, or a CheckpointHook to take it from.")
        self._path = posixpath.join(folder, "best.safetensors")
        if self.restore_best and sharded_of(trainer.model) and Storage(folder).local is None:
            raise ValueError("restore_best reads a sharded model's rows from a path. Give save_dir no URL.")
        if sum(getattr(hook, "_path", None) == self._path for hook in trainer.hooks) > 1:
            raise ValueError(
                f"Two BestCkptSaverHooks would write {shown(self._path)}. Give each its own save_dir."
            )

    def after_train_iter(self, trainer: TrainerLoop) -> None:
        if trainer.iter == 0:
            self._begin(trainer)

    def after_run(self, trainer: TrainerLoop) -> None:
        if not self.restore_best or self.best is None:
            return
        model = trainer.model
        if sharded_of(model):
            load_into(model, output_path(self._path), convert=False)
        else:
            self._on_file(trainer, "Loading", lambda path: model.load_state_dict(load_weights(path)))
            broadcast_model(context_of(trainer.run).group, "restore_best", model)
        for hook in trainer.hooks:
            if isinstance(hook, EMAHook):
                hook.average.clear()  # Or `evaluate` would put the last average in their place.

    def state_dict(self) -> dict[str, object]:
        return super().state_dict() | {"best_step": self.best_step, "origin": self.origin}

    def _begin(self, trainer: TrainerLoop) -> None:
        if self.origin or trainer.result is None:
            return
        start = self._goal(), trainer.result.fingerprint, trainer.scalars.get("lr")
        origin = fingerprint(repr(start).encode())
        there = self._on_file(trainer, "Reading", read_header)
        if trainer.run.broadcast(there is not None and not self._is_own(there.metadata, origin)):
            context_of(trainer.run).promise.refuse(
                "other-run",
                f"{shown(self._path)} holds another run's best weights. Give this run its own save_dir, or "
                "move that file away.",
            )
        self.origin = origin

    def _is_own(self, metadata: Mapping[str, str], origin: str) -> bool:
        """A baseline from before the first step has no origin yet."""
        baseline = {"origin": "", "step": str(self.best_step), "value": repr(self.best)}
        return metadata.get("origin", "") == origin or baseline.items() <= metadata.items()

    def _see(self, trainer: TrainerLoop, value: float) -> None:
        if trainer.iter == 0:
            self._begin(trainer)
        if not self._improves(value):
            return
        metadata = {"origin": self.origin, "step": str(trainer.loader.step), "value": repr(value)}

        def make_room(path: str) -> None:
            if (there := read_header(path)) is None or metadata.items() <= there.metadata.items():
                return
            if self.best is None or not self._is_own(there.metadata, self.origin):
                trainer.run.log.info("samestep: the earlier %s is now %s.", shown(path), set_aside(path))

        self._on_file(trainer, "Saving", make_room)
        if sharded_of(trainer.model):
            save_sharded_weights(trainer.model.state_dict(), output_path(self._path), **metadata)
        else:
            self._on_file(trainer, "Saving", partial(save_weights, trainer.model.state_dict(), **metadata))
        self.best, self.best_step = value, trainer.loader.step

    def _on_file(self, trainer: TrainerLoop, doing: str, work: Callable[[str], T]) -> T | None:
        confirm_round()
        return trainer._on_main(f"{doing} {shown(self._path)} failed", lambda: work(output_path(self._path)))
