"""`Trainer`, `Seq2SeqTrainer` and `exact`."""

import copy
import os
from collections.abc import Collection
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import transformers
from transformers.trainer_utils import get_last_checkpoint

from samestep.arguments import whole_number
from samestep.checkpoint import redirect
from samestep.frameworks.micro_batches import stated
from samestep.frameworks.restarts import restarts_of
from samestep.hf import resuming, saving, world
from samestep.hf.audits import start_of_replay
from samestep.hf.evaluation import EvaluationLoop
from samestep.hf.fields import check_fields
from samestep.hf.folders import signed_in
from samestep.hf.given import keep_last_batch
from samestep.hf.internals import check_subclass, check_transformers, check_trl_methods
from samestep.hf.model import take_over
from samestep.hf.rollouts import refuse_outside_generation, size_evaluation, size_rollouts
from samestep.hf.sharding import save_sharded, show_callbacks_the_whole_model
from samestep.hf.training import Training
from samestep.overrides import overriding
from samestep.runtime.objects.origin import is_users_module
from samestep.step.gathered import for_a_joint_call
from samestep.step.sharding.model import sharded_of

Kind = TypeVar("Kind", bound=type)


class Trainer(transformers.Trainer):
    """transformers' Trainer, with the same weights on any number of processes and across a resume.

    It takes the stock arguments, and these.

    Args:
        micro_batches: How many batches of `per_device_train_batch_size` make a step, over all processes.
            The default is `$SAMESTEP_MICRO_BATCHES`, or that of the checkpoint that is resumed, or on one
            process `gradient_accumulation_steps`.
        allow_changes: What may differ from the checkpoint that is resumed, as in `Checkpoints`.
    """

    args: Any
    model: Any
    micro_batches: int | None = None
    allow_changes: Collection[str] = ()
    _training: Training | None = None
    # Where its last `train` has saved.
    _trained_in: object = None
    # After a restart: this call's last checkpoint, and its folder if a later call has set that aside.
    _restarted_from: str | None = None
    _aside: str | None = None

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *stock: Any,
        micro_batches: int | None = None,
        allow_changes: Collection[str] = (),
        **options: Any,
    ) -> None:
        check_transformers()
        check_subclass(type(self))
        _keep(self, micro_batches, allow_changes)
        args = transformers.TrainingArguments("tmp_trainer") if args is None else args
        _take_arguments(self, args)
        check_trl_methods(type(self), args)
        self._real_output_dir = args.output_dir
        if redirect.scratch is not None:
            args = copy.copy(args)
            args.output_dir, args.report_to, args.push_to_hub = _redirected(args.output_dir), [], False
        self._shards = bool(args.fsdp)
        # samestep saves on SIGTERM, and shards, in its own way.
        with overriding(args, enable_jit_checkpoint=False, fsdp=None, fsdp_plugin_args=None):
            super().__init__(model, args, *stock, **options)
        take_over(self.accelerator)
        if self._shards or (self.model is not None and sharded_of(self.model)):
            show_callbacks_the_whole_model(self.callback_handler)
        # With False, accelerate would split a stream's files by rank.
        self.accelerator.dataloader_config.dispatch_batches = None

    def train(self, resume_from_checkpoint: Any = None, *stock: Any, **options: Any) -> Any:
        """As the stock Trainer's. SIGTERM, SIGUSR1 and Ctrl-C save a checkpoint and exit with status 75."""
        check_fields(self.args)
        context = world.join(self.args)
        if context.run.is_main and redirect.scratch is None:
            saving.recover(self.args.output_dir)
        self._restarts = (
            None
            if any(stock[:1]) or options.get("trial")
            else restarts_of(self.args.output_dir, self.args.seed)
        )
        self._restarted_from = self._aside = None
        if self._restarts is not None:
            root = Path(self.args.output_dir)
            own = signed_in(root, self._restarts.signature) if context.run.is_main else []
            paths = context.run.broadcast([str(path) for path in own])
            self._restarted_from = next(filter(resuming.is_ours, reversed(paths)), None)
            self._aside = next((str(each) for path in paths if (each := Path(path).parent) != root), None)
            resume_from_checkpoint = self._restarted_from or resume_from_checkpoint
        if resume_from_checkpoint is True:
            folder = self.args.output_dir if redirect.scratch is None else self._real_output_dir
            last = get_last_checkpoint(folder) if context.run.is_main and os.path.isdir(folder) else None
            if (resume_from_checkpoint := context.run.broadcast(last)) is None:
                raise ValueError(f"No valid checkpoint found in output directory ({folder})")
        path = os.fspath(resume_from_checkpoint) if resume_from_checkpoint else None
        if redirect.replayed is not None:
            path = start_of_replay(self._real_output_dir, path)
        context.group.agree(
            "Trainer.train()",
            {"resume_from_checkpoint": path and os.path.basename(os.path.normpath(path))},
            "Give every process the same checkpoint, in a folder that all hosts see.",
        )
        return super().train(path, *stock, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Each sample counts once, and the results are the same on any number of processes."""
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        with for_a_joint_call(self.model):
            evaluation = EvaluationLoop(self, loss_only, ignore_keys)
            return evaluation.run(dataloader, metric_key_prefix, predicting=description == "Prediction")

    def get_total_train_batch_size(self, args: Any) -> int:
        if (count := self._training.micro_batches if self._training else stated(self.micro_batches)) is None:
            return super().get_total_train_batch_size(args)
        return int(args.per_device_train_batch_size * count)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As the stock Trainer's. With a sharded model, every process must call it."""
        output_dir = _redirected(output_dir or self.args.output_dir)
        if sharded_of(self.model) is None:
            super().save_model(output_dir, _internal_call)
            return
        save_sharded(self, output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def store_flos(self) -> None:
        """Every process has counted them all."""
        self.state.total_flos += self.current_flos
        self.current_flos = 0

    def end(self) -> None:
        world.leave()
        getattr(super(), "end", self.accelerator.end_training)()  # transformers 5.17 has none.

    def _inner_training_loop(  # type: ignore[override]
        self, *, resume_from_checkpoint: str | None, trial: Any, ignore_keys_for_eval: Any, **_: Any
    ) -> Any:
        try:
            with ExitStack() as cleanup:
                self._training = Training(self, resume_from_checkpoint, trial, ignore_keys_for_eval, cleanup)
                return self._training.run()
        finally:
            self._training = None

    def _get_output_dir(self, trial: Any) -> str:
        return self._aside or super()._get_output_dir(trial)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self._training is None:
            raise RuntimeError(
                "A checkpoint can be saved only during train(): set control.should_save in a callback. For "
                "the weights alone, call save_model()."
            )
        with for_a_joint_call(self.model):
            self._training.save()

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        if not self._shards and sharded_of(model) is None:
            super()._move_model_to_device(model, device)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Ours are loaded later, whole, once they have been checked."""
        if self.is_in_train and model is None and resuming.is_ours(resume_from_checkpoint):
            return
        if not resuming.load_weights(self.model if model is None else model, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not resuming.load_weights(self.model, str(self.state.best_model_checkpoint)):
            super()._load_best_model()


def exact(cls: Kind) -> Kind:
    """A subclass of `cls`, itself a subclass of transformers' Trainer, that runs on samestep's.

    Its constructor also takes `micro_batches` and `allow_changes`.

    Example:
        `trainer = exact(trl.SFTTrainer)(model, args, train_dataset=dataset)`
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise TypeError(f"exact takes a subclass of transformers.Trainer, not {cls!r:.80}.")
    return Trainer if cls is transformers.Trainer else _exact(cls)  # type: ignore[arg-type,return-value]


@cache
def _exact(cls: type) -> type:
    check_subclass(cls)

    class Exact(cls, *(() if issubclass(cls, Trainer) else (Trainer,))):  # type: ignore[misc]
        def __init__(
            self,
            *stock: Any,
            micro_batches: int | None = None,
            allow_changes: Collection[str] = (),
            **options: Any,
        ) -> None:
            _keep(self, micro_batches, allow_changes)
            # A subclass may build its model or prepare its data before it calls ours.
            for args in (*stock, *options.values()):
                if isinstance(args, transformers.TrainingArguments):
                    _take_arguments(self, args)
                    transformers.set_seed(args.seed)
            super().__init__(*stock, **options)

        def _precompute_ref_logps(self, *stock: Any, **options: Any) -> Any:
            """TRL's would fill the last batches up by the number of processes, which changes bits."""
            with world.join(self.args).run.main_first(), world.as_ranks(self.args):
                return super()._precompute_ref_logps(*stock, **options)

    Exact.__name__, Exact.__qualname__, Exact.__doc__ = cls.__name__, cls.__qualname__, cls.__doc__
    if is_users_module(cls.__module__):  # So that the checks look inside it, as they do in any subclass.
        Exact.__module__ = cls.__module__
    return Exact


class Seq2SeqTrainer(exact(transformers.Seq2SeqTrainer)):  # type: ignore[misc]
    """transformers' Seq2SeqTrainer, on samestep's `Trainer`."""


def _keep(trainer: Trainer, micro_batches: int | None, allow_changes: Collection[str]) -> None:
    if micro_batches is not None:
        trainer.micro_batches = whole_number("micro_batches", micro_batches, 1)
    if allow_changes:
        trainer.allow_changes = [allow_changes] if isinstance(allow_changes, str) else list(allow_changes)


def _take_arguments(trainer: Trainer, args: Any) -> None:
    check_fields(args)
    refuse_outside_generation(args, world.join(args))
    keep_last_batch(args)
    size_evaluation(args)
    if (count := stated(trainer.micro_batches)) is not None:
        size_rollouts(args, count)
    elif isinstance(size := getattr(args, "generation_batch_size", None), int):
        vars(args)["generation_batch_size"] = int(size)  # Until `train` knows the number.


def _redirected(path: str) -> str:
    """`verify` keeps a script away from its real output."""
    is_scratch = redirect.scratch is not None and os.fspath(path).startswith(str(redirect.scratch))
    return path if is_scratch else redirect.output_path(path)
