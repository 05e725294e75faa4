"""One call of `train`: the stock Trainer's order of events, over a Loader and a Step."""

import logging
import math
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import is_peft_model
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR
from transformers.utils.logging import get_logger

from samestep.checkpoint import redirect
from samestep.checkpoint.memory.keeper import Snapshot
from samestep.checkpoint.resume.resume import resume_from_memory
from samestep.checkpoint.save.capture import Snapshots
from samestep.checkpoint.state.contents import Contents
from samestep.frameworks.data import training_loader
from samestep.frameworks.micro_batches import count_micro_batches
from samestep.hf import resuming
from samestep.hf.audits import attach, saved_micro_batches
from samestep.hf.data import data_seed, source_of
from samestep.hf.model import all_that_trains, prepare
from samestep.hf.rollouts import Rollouts
from samestep.hf.saving import Saving
from samestep.hf.state import TrainerProgress
from samestep.hf.trl_metrics import TrlMetrics
from samestep.hf.update import Updates, advance, fire
from samestep.hf.world import as_ranks, join
from samestep.loading.batch import Batch
from samestep.loading.loader import steps_into_epoch
from samestep.overrides import overriding
from samestep.runtime.monitor.deadlines import enforcing
from samestep.runtime.rng.streams import Streams
from samestep.runtime.stop import signals
from samestep.scaler.scaler import Scaler
from samestep.step.losses.result import StepResult
from samestep.step.sharding.model import sharded_of
from samestep.step.step import Step

_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")

_log = logging.getLogger("samestep")


class Training:
    """Every process builds it and runs it."""

    def __init__(
        self, trainer: Any, resumed: str | None, trial: Any, ignore_keys: list[str] | None, cleanup: ExitStack
    ) -> None:
        self._trainer, self._trial, self._ignore_keys, self._cleanup = trainer, trial, ignore_keys, cleanup
        self._context = join(args := trainer.args)
        self.micro_batches = count = count_micro_batches(
            self._context,
            trainer.micro_batches,
            saved_micro_batches(trainer._real_output_dir, resumed),
            args.gradient_accumulation_steps,
            "Trainer(..., ",
        )
        # accelerate would take whichever seed torch was given last.
        trainer.accelerator.dataloader_config.data_seed = data_seed(args)
        rollouts = Rollouts(trainer, self._context, count)
        ranks = count if rollouts.are_kept else 1
        with as_ranks(args, ranks, accumulation=count // ranks):
            dataloader = trainer.get_train_dataloader()
            sizes = trainer.set_initial_training_values(args, dataloader)
        self._epochs, steps_per_epoch, _, self._samples, _, batches, max_steps = sizes
        self._batches_per_epoch = batches * ranks
        self._loader = training_loader(
            source_of(dataloader), count, data_seed(args), pins=args.dataloader_pin_memory
        )
        trainer._init_training_state(max_steps, steps_per_epoch, self._epochs, resumed, trial)
        trainer.current_gradient_accumulation_steps = 1
        self._model = trainer.model_wrapped = prepare(trainer)
        self._step = self._build_step(max_steps)
        trainer.callback_handler.train_dataloader = dataloader
        self._start_log()

        trl_metrics, is_audited = TrlMetrics(trainer), redirect.adjust is not None
        self._updates = Updates(trainer, self._step, self._model, trl_metrics, rollouts)
        self._progress = TrainerProgress(trainer, self._step, trl_metrics, rollouts, with_state=is_audited)
        stateful = self._step, self._loader, trainer.lr_scheduler, self._progress
        contents = Contents(self._context.run, stateful, save_frozen=not is_peft_model(trainer.model))
        self._restarts, self._snapshots = trainer._restarts, Snapshots(self._context, contents)
        allowed = [*trainer.allow_changes, *(resuming.OF_THE_DATA if args.ignore_data_skip else ())]
        is_restart = trainer._restarted_from is not None
        saved = trainer.state.global_step if resumed else None
        if self._restarts and resume_from_memory(self._context, self._restarts.key, saved, contents, allowed):
            is_restart = True
        elif resumed is not None and resuming.is_ours(resumed):
            resuming.resume(self._context, resumed, contents, allowed)
        elif resumed is not None:
            resuming.adopt(self._context, resumed, self._step, trainer.lr_scheduler)
            self._find_position(resumed, steps_per_epoch)
        if resumed is not None and args.ignore_data_skip and not is_restart:
            self._begin_epoch(self._progress.epoch)
        if trainer._aside and (best := trainer.state.best_model_checkpoint):
            trainer.state.best_model_checkpoint = str(Path(trainer._aside, Path(best).name))
        self._audited, root = attach(trainer, stateful, cleanup), trainer._get_output_dir(trial=trial)
        self._saving = None if is_audited else Saving(trainer, root, self._context, contents, cleanup)
        self._resumes = trainer.state.global_step > 0
        self._latest: tuple[float | None, float | None] = None, None
        self._stopping = False

    def run(self) -> Any:
        trainer, state, group = self._trainer, self._trainer.state, self._context.group
        self._stop = self._cleanup.enter_context(signals.stop_requests(signals.STOP_SIGNALS, group.alert))
        self._cleanup.enter_context(enforcing(self._stop, group))
        if self._restarts is not None:
            self._restarts.begin(self._context, self._cleanup, keeps=True)
        trainer._initial_global_step = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        self._announce()
        self._started = time.time()
        # What a callback draws there, the saved run had drawn before its checkpoint.
        with Streams(0, self._context.device) if self._resumes else nullcontext():
            fire(trainer, "on_train_begin")
        self._progress.after_train_begin()
        self._cleanup.enter_context(self._updates.showing_gradients())
        if trainer.args.eval_on_start:
            self._evaluate_at_start()
        is_over = self._resumes and self._progress.has_stopped_early
        while not is_over and self._progress.epoch < self._epochs:
            self._run_epoch(self._progress.epoch)
            is_over = trainer.control.should_training_stop or state.global_step >= state.max_steps
        if self._saving is not None:
            self._saving.finish()
        if self._restarts is not None:
            self._restarts.end()
        self._cleanup.close()
        output = trainer._finalize_training(self._trial, self._samples, self._started)
        group.gather("Trainer.train()")
        return output

    def save(self) -> None:
        trainer = self._trainer
        if self._saving is not None:
            self._saving.save(resumable=self._stopping or not trainer.args.save_only_model)
        else:  # A subclass may add files of its own.
            Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}").mkdir(exist_ok=True)

    def _run_epoch(self, epoch: int) -> None:
        trainer = self._trainer
        fire(trainer, "on_epoch_begin")
        self._steps_in_epoch = steps_into_epoch(self._loader)
        for batch in self._loader.repeat(steps=trainer.state.max_steps, epochs=epoch + 1):
            self._take_step(batch)
            if trainer.control.should_training_stop or trainer.control.should_epoch_stop:
                break
        if not trainer.control.should_training_stop and self._loader.step < trainer.state.max_steps:
            self._begin_epoch(epoch + 1)
        # A run that is stopped in the middle of an epoch may be resumed there.
        self._progress.epoch = self._loader.epoch
        fire(trainer, "on_epoch_end")
        self._log_save_evaluate(epoch)

    def _take_step(self, batch: Batch) -> None:
        trainer, state = self._trainer, self._trainer.state
        fire(trainer, "on_step_begin")
        if self._resumes and state.global_step == trainer._initial_global_step:
            self._progress.before_first_step()
        result, micro_batches = self._updates(batch, self._steps_in_epoch)
        self._latest = result.grad_norm, trainer._get_learning_rate()
        if not result.skipped and not isinstance(trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR):
            advance(trainer.lr_scheduler)
        self._add_to_log(result)
        state.global_step += 1
        done = self._steps_in_epoch * self.micro_batches + micro_batches
        state.epoch = batch.epoch + done / self._batches_per_epoch
        self._steps_in_epoch += 1
        fire(trainer, "on_step_end")
        self._log_save_evaluate(batch.epoch)
        if self._audited is not None:
            self._audited.maybe_save()
        ends = trainer.control.should_training_stop or trainer.control.should_epoch_stop
        if self._restarts is not None and not ends:
            self._restarts.between_steps(state.global_step, self._snapshot, self._save_to_stop)

    def _snapshot(self) -> Snapshot:
        with overriding(self._progress, with_state=True):
            return self._snapshots.take(self._trainer.state.global_step, {}, {})

    def _save_to_stop(self) -> None:
        trainer = self._trainer
        if self._saving is not None and self._saving.saved_step != trainer.state.global_step:
            self._stopping = True
            trainer._save_checkpoint(self._model, self._trial)
            fire(trainer, "on_save")
            self._saving.after_callbacks()

    def _log_save_evaluate(self, epoch: int) -> None:
        trainer, (grad_norm, learning_rate) = self._trainer, self._latest
        self._sync_control()
        trainer._maybe_log_save_evaluate(
            *(trainer._tr_loss, grad_norm, self._model, self._trial, epoch),
            *(self._ignore_keys, self._started),
            learning_rate=learning_rate,
        )
        if self._saving is not None:
            self._saving.after_callbacks()
        if received := self._sync_control():
            self._save_to_stop()
            if self._context.run.is_main:
                where = trainer.state.global_step, trainer.args.output_dir
                _log.warning("samestep: stopping on %s. Step %d is saved in %s.", received, *where)
            self._cleanup.close()
            raise self._stop.held or signals.Stopped

    def _sync_control(self) -> str | None:
        """What a callback asks for on any process, all do. Returns the signal that asks to stop, if any."""
        control, group = self._trainer.control, self._context.group
        own = self._stop.signal, *(getattr(control, flag) for flag in _FLAGS)
        stops, *flags = zip(*group.gather("a Trainer's callbacks", own), strict=True)
        for flag, values in zip(_FLAGS, flags, strict=True):
            setattr(control, flag, any(values))
        group.activity.advances += 1
        return next(filter(None, stops), None)

    def _build_step(self, max_steps: int) -> Step:
        trainer, args = self._trainer, self._trainer.args
        if trainer._created_lr_scheduler:
            trainer.lr_scheduler, trainer._created_lr_scheduler = None, False
        if sharded_of(trainer.model) is None:
            trainer.model.to(self._context.device)
        trainer.create_optimizer_and_scheduler(num_training_steps=max_steps)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(trainer.callback_handler, name, getattr(trainer, name))
        return Step(
            all_that_trains(trainer),
            trainer.optimizer,
            clip_norm=args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None,
            scaler=Scaler() if trainer.accelerator.mixed_precision == "fp16" else None,
        )

    def _find_position(self, path: str, steps_per_epoch: int) -> None:
        """A stock folder has only the step."""
        state = self._trainer.state
        epoch, into = divmod(state.global_step, steps_per_epoch)
        self._progress.epoch = epoch
        position = {"step": state.global_step, "epoch": epoch, "epoch_step": state.global_step - into}
        self._loader.load_state_dict(position)
        now = epoch + into * self.micro_batches / self._batches_per_epoch
        is_sized = steps_per_epoch != state.max_steps
        if is_sized and not math.isclose(state.epoch or 0, now, rel_tol=0.05):
            self._context.promise.refuse(
                "changed-data",
                f"The run that wrote {path} was at epoch {state.epoch:.3g} by step {state.global_step}, and "
                f"this one would be at {now:.3g}, so its batch or its data is another. Pass micro_batches= "
                "that run's gradient_accumulation_steps times its processes.",
            )

    def _begin_epoch(self, epoch: int) -> None:
        loader = self._loader
        if loader.epoch != epoch or steps_into_epoch(loader):
            loader.load_state_dict({"step": loader.step, "epoch": epoch, "epoch_step": loader.step})

    def _evaluate_at_start(self) -> None:
        """After a resume too, as in the stock Trainer, but that must not use up early stopping's patience."""
        before = self._progress.state_dict()
        self._trainer._evaluate(self._trial, self._ignore_keys, skip_scheduler=True)
        if self._resumes:
            self._progress.load_state_dict(before)
            self._trainer.control.should_training_stop = False

    def _announce(self) -> None:
        trainer, log = self._trainer, get_logger("transformers.trainer")  # Which follows `log_level`.
        facts = {
            "Epochs": self._epochs,
            "Samples in a micro-batch": trainer.args.per_device_train_batch_size,
            "Micro-batches in a step": self.micro_batches,
            "Steps": trainer.state.max_steps,
            "Steps taken so far": trainer.state.global_step,
            "Trainable parameters": sum(p.numel() for p in trainer.model.parameters() if p.requires_grad),
        }
        log.info("***** Running training *****")
        for name, value in facts.items():
            log.info("  %s = %s", name, f"{value:,}")

    def _start_log(self) -> None:
        trainer, run = self._trainer, self._context.run
        # The stock code takes its mean over the processes, which is exact for fp32 values in fp64.
        dtype = torch.float64 if run.world_size > 1 else torch.float32
        trainer._tr_loss = torch.zeros((), dtype=dtype, device=run.device)
        trainer._total_loss_scalar, trainer._globalstep_last_logged = 0.0, trainer.state.global_step

    def _add_to_log(self, result: StepResult) -> None:
        trainer, loss = self._trainer, result.loss
        total = trainer._tr_loss.item()
        if trainer.args.logging_nan_inf_filter and not math.isfinite(loss):
            loss = total / max(1, trainer.state.global_step - trainer._globalstep_last_logged)
        trainer._tr_loss.fill_(float(np.float32(total + loss)))
