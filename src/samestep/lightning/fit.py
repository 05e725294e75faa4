"""One call of `fit`, from the strategy's side."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from samestep.checkpoint import redirect
from samestep.checkpoint.format.progress import KEY, Progress
from samestep.checkpoint.memory.keeper import Snapshot
from samestep.frameworks import audits, progress
from samestep.frameworks.gather import detached
from samestep.frameworks.joining import scripts_seed
from samestep.frameworks.micro_batches import count_micro_batches, stated
from samestep.lightning import files, place
from samestep.lightning.audits import Audit, record_location
from samestep.lightning.automatic import Automatic
from samestep.lightning.library import scripts_hooks
from samestep.lightning.manual import Manual
from samestep.lightning.restarts import InMemory, Restarter, note_folders
from samestep.lightning.saving import FitState
from samestep.lightning.stopping import Stopping
from samestep.lightning.tallies import Tallies
from samestep.lightning.training_data import StepData, TrainingLoader, is_watched, loaders_of, marks_of
from samestep.runtime.comm.broadcast import broadcast, is_writable
from samestep.runtime.rng.seeding import choose_seed
from samestep.runtime.rng.streams import Streams
from samestep.runtime.run import Context
from samestep.step.step import parts_of

_EDITS = (
    "on_train_batch_start changes the batch. That hook comes once in a step and sees a copy of one "
    "micro-batch, so the change would be lost. Move it to on_after_batch_transfer, which comes for each."
)
_STOCK_MID_EPOCH = (
    "The checkpoint was saved in the middle of an epoch by another strategy, and does not tell which samples "
    "that epoch has had. Resume from one of an epoch's end. With this cause allowed, the samples begin again."
)


class Fit:
    """
    Attributes:
        driver: From `begin` on.
    """

    driver: Automatic | Manual

    def __init__(self, context: Context, trainer: Any, given: int | None, accumulation: int) -> None:
        self._context, self._trainer, self._given, self._accumulation = context, trainer, given, accumulation
        self.module = trainer.lightning_module
        launcher = trainer.strategy.launcher
        self._audit = launcher if isinstance(launcher, Audit) else None
        self._restarts = launcher.restarts if isinstance(launcher, Restarter) else None
        # The entry of the checkpoint to resume from, until training starts.
        self._entry: Mapping[str, Any] | None = None
        self._saved: Progress | None = None
        self._state: FitState | None = None
        self._cleanup, self._recorder = ExitStack(), audits.Recorder()
        self._loaders_made = 0
        self._made_beside: Any = None
        self._outputs: Any = None
        self.data: StepData | None = None
        self.is_open = True

    @cached_property
    def micro_batches(self) -> int:
        """A joint call."""
        saved = getattr(self._saved or self._audit, "micro_batches", None)
        count = count_micro_batches(
            self._context, self._given, saved, self._accumulation, "SamestepStrategy("
        )
        if count < self._accumulation:
            raise ValueError(
                f"micro_batches={count} is all the DataLoader's batches in an update, and so cannot be below "
                f"accumulate_grad_batches={self._accumulation}. Pass the accumulation times the devices."
            )
        return count

    def stock_processes(self) -> int:
        """Those that would give its batch. It is no joint call, and may precede the checkpoint."""
        count = stated(self._given) or getattr(self._saved or self._audit, "micro_batches", None)
        if count is None and redirect.micro_batches is not None:
            count = redirect.micro_batches(self._accumulation * self._context.run.world_size)
        # By `configure_optimizers`, a script multiplies this by the accumulation, which is 1 by then.
        accumulation = 1 if self.module._current_fx_name == "configure_optimizers" else self._accumulation
        return max(1, (count or self._accumulation) // accumulation)

    @cached_property
    def seed(self) -> int:
        """A joint call."""
        return scripts_seed(self._context) if self._saved is None else self._saved.seed

    def read(self, checkpoint: dict[str, Any], path: object) -> None:
        """Before Lightning takes its own part of the checkpoint."""
        if KEY not in checkpoint:
            batches = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress", {})
            epochs = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_progress", {}).get("total")
            is_inside = epochs and epochs["started"] > epochs["processed"] and not batches["is_last_batch"]
            if is_inside and "optimizer_states" in checkpoint:
                self._context.promise.refuse("lost-state", _STOCK_MID_EPOCH)
            return
        self._entry = entry = checkpoint[KEY]
        self._saved = Progress.from_text(entry["header"], path)
        self._loaded = progress.read(self._context, self._saved, entry["tensors"])
        # With nothing but the scheduler left of the epoch, hooks find the next one, as in a stock resume.
        if (where := self._loaded["place"])["stage"] != place.EPOCH_END or where["due"]:
            checkpoint["loops"]["fit_loop"] = where["counters"]
        if not where.get("is_over"):
            self._cleanup.enter_context(place.running_to_the_end(self._trainer))

    def loader(self, dataloader: Any) -> TrainingLoader:
        """Lightning may ask again in each epoch, and each loader then keeps its number."""
        trainer = self._trainer
        if (known := trainer.fit_loop._combined_loader) is not self._made_beside:
            self._made_beside, self._loaders_made = known, 0
        self._loaders_made += 1
        facts = self.micro_batches, self.seed, self._loaders_made - 1
        return TrainingLoader(self._context, trainer, dataloader, *facts)

    def begin(self) -> None:
        """Before Lightning installs its signal handlers."""
        self._stopping = Stopping(self._context, self._trainer)

    def start(self) -> None:
        """After `on_train_start`, by when callbacks have made their changes to the model. A joint call."""
        context, trainer = self._context, self._trainer
        choose_seed(self.seed)
        tallies = Tallies(context, self.module)
        kind = Automatic if self.module.automatic_optimization else Manual
        self.driver = driver = kind(context, trainer, tallies)
        self._state = FitState(context, trainer, tallies, driver.passes)
        self._stopping.listen(self._cleanup)
        files.fence_links(trainer, self._cleanup)
        if self._restarts is not None:
            may_write_files = any(scripts_hooks(trainer, "on_save_checkpoint"))
            self._restarts.begin(context, self._cleanup, keeps=not may_write_files)
            note_folders(self._restarts, trainer)
        self._started_at = self._saved.step if self._saved else trainer.fit_loop.total_batch_idx + 1
        if self._audit is not None:
            audits.announce(driver.summing.step, self._audit.record, self._started_at)
        elif context.run.is_main and (location := record_location(trainer)) is not None:
            with suppress(OSError):  # A script that has its own folders may run where it cannot write.
                self._recorder.write_to(location)
            self._cleanup.callback(self._recorder.flush)
            parts_of(driver.summing.step).observers.append(self._recorder)
        if self._entry is not None:
            self._resume(self._state)

    def take_batch(self, shown: Any, transfer: Callable[[Any], Any]) -> Any:
        """Between two batches. Returns what the hooks see."""
        trainer, context = self._trainer, self._context
        self._stopping.look()
        done = trainer.fit_loop.total_batch_idx + 1
        if self._restarts is not None and done > self._started_at:
            self._restarts.between_steps(done, self._snapshot, self._stopping.save)
        if self._audit and self._audit.saves and done > self._started_at and not done % self._audit.saves[1]:
            trainer.save_checkpoint(self._audit.saves[0], weights_only=False)
        if not trainer.fit_loop.epoch_loop.batch_progress.current.ready:
            # As DDP does. A hook of rank 0's may have run the model to draw samples.
            broadcast(context.group, "a new epoch", filter(is_writable, self.module.buffers()))
        self.data = StepData(trainer, context.device)
        shown = transfer(shown) if is_watched(trainer) else shown
        self._marks = marks_of(shown)
        return shown

    def training_step(self, shown: Any, arguments: Sequence[Any]) -> Any:
        assert self.data is not None
        if self._marks and self._marks != marks_of(shown):
            raise RuntimeError(_EDITS)
        self._marks = []  # An optimizer may call its closure again.
        outputs = self.driver.training_step(self.data, arguments)
        self._outputs = detached(outputs)
        return outputs

    def before_validation(self) -> None:
        if self._state is not None:
            self._state.before_validation()

    def look_for_signals(self) -> None:
        self._stopping.look()

    def entry(self) -> Mapping[str, Any] | None:
        """For a checkpoint."""
        if self._state is None or self._entry is not None:
            return self._entry
        trainer, pending = self._trainer, set[Any]()
        if isinstance(self.driver, Manual):
            pending = self.driver.pending
        elif trainer.fit_loop._should_accumulate():
            pending = set(self.driver.passes.parameters)
        state = self._state.state_dict(self._outputs, pending)
        is_over = not self.is_open or self.module._current_fx_name == "on_train_end"
        state["place"]["is_over"] = is_over
        step = state["place"]["counters"]["epoch_loop.batch_progress"]["total"]["processed"]
        saved, tensors = progress.capture(self._context, step, self.micro_batches, self.seed, state)
        saved.record = record_location(trainer)
        self._recorder.flush()
        call = {} if self._restarts is None or is_over else {"call": self._restarts.signature}
        return {"header": saved.to_text(), "tensors": tensors, **call}

    def note_save(self, path: object, entry: Mapping[str, Any]) -> None:
        if (restarts := self._restarts) is not None and entry.get("call") == restarts.signature:
            step = self._trainer.fit_loop.epoch_loop.batch_progress.total.processed
            restarts.link.note(restarts.key, (str(path), step))

    def end(self) -> None:
        if self._restarts is not None:
            self._restarts.end()

    def close(self) -> None:
        self.data, self.is_open = None, False
        self._cleanup.close()

    def _snapshot(self) -> Snapshot:
        self._trainer.save_checkpoint(file := InMemory(), weights_only=False)
        return file.snapshot()

    def _resume(self, state: FitState) -> None:
        loaded, trainer, self._entry = self._loaded, self._trainer, None
        del self._loaded
        pending = state.load_state_dict(loaded)
        if isinstance(self.driver, Manual):
            self.driver.pending = pending
        progress.restore_generators(self._context, loaded)
        self._outputs = loaded["outputs"]

        def fetch(shown: Any) -> Any:
            for loader in loaders_of(trainer):
                loader.take()
            with Streams(0, self._context.device):  # The saved run had drawn this before its save.
                shown = self.module._on_before_batch_transfer(trainer.precision_plugin.convert_input(shown))
                return self.module._apply_batch_transfer_handler(shown, self._context.device)

        place.go_on(trainer, loaded["place"], self._outputs or {}, fetch)
