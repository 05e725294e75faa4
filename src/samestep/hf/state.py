"""What a resume needs of a Trainer, beyond its Step, its Loader and `trainer_state.json`."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState

from samestep.checkpoint.format.per_rank import OF_MAIN
from samestep.checkpoint.state.unlisted.changes import Changes
from samestep.errors import CheckpointError
from samestep.hf.rollouts import Rollouts
from samestep.hf.trl_metrics import TrlMetrics
from samestep.runtime.objects.members import hooks_of
from samestep.runtime.objects.origin import is_users_module
from samestep.runtime.run import require_context
from samestep.step.step import Step

# The Loader keeps what callbacks change in the data.
_KEPT_ELSEWHERE = (
    *("state", "control", "accelerator", "lr_scheduler", "callback_handler"),
    *("processing_class", "train_dataset", "eval_dataset", "data_collator"),
)


class TrainerProgress:
    """
    Attributes:
        epoch: The first whose `on_epoch_end` has not come.
    """

    def __init__(
        self, trainer: Any, step: Step, trl_metrics: TrlMetrics, rollouts: Rollouts, *, with_state: bool
    ) -> None:
        """`with_state` takes in the TrainerState too, for checkpoints that have no file of it."""
        self._trainer, self._trl_metrics, self.with_state = trainer, trl_metrics, with_state
        self._rollouts, self.epoch = rollouts, 0
        elsewhere = [trainer, trainer.args, *(getattr(trainer, name) for name in _KEPT_ELSEWHERE)]
        self._changes = Changes(self._with_state_of_their_own, step, elsewhere)
        # Until `on_train_begin` has run, in which a callback may build or reset its state.
        self._waiting: Mapping[str, Any] | None = {}
        self._hooks = 0

    def after_train_begin(self) -> None:
        """A joint call."""
        waiting, self._waiting, context = self._waiting, None, require_context("Trainer")
        self._changes.look()
        if waiting and (lost := self._changes.load_state_dict(waiting)) and context.run.is_main:
            context.promise.note(
                "lost-state",
                f"The checkpoint has the state of {lost[0].replace('/', '.')}, and nothing is there to "
                "take it. Build that object by on_train_begin, or give the callback state_dict and "
                "load_state_dict.",
            )
        context.group.gather("Trainer.train()")
        context.promise.settle()

    @property
    def has_stopped_early(self) -> bool:
        return any(
            callback.early_stopping_patience_counter >= callback.early_stopping_patience > 0
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, EarlyStoppingCallback)
        )

    def before_first_step(self) -> None:
        """After a resume. A joint call."""
        hooks, self._hooks = self._hooks, 0
        if self._count_hooks() < hooks:
            require_context("Trainer").promise.refuse(
                "lost-state",
                "The saved run had hooks on the model that this one lacks, as when a callback registers one "
                "at a certain step. Register it in on_train_begin, and let it look at the step.",
            )

    def _count_hooks(self) -> int:
        """The script's own, which every process has."""
        hooks = (
            getattr(hook, "func", hook)
            for module in self._trainer.model.modules()
            for hook in hooks_of(module)
        )
        count = sum(is_users_module(getattr(hook, "__module__", None) or "builtins") for hook in hooks)
        return int(min(require_context("Trainer").group.gather("counting hooks", count)))

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "epoch": self.epoch,
            "size": trainer.args.per_device_train_batch_size,
            "precision": trainer.accelerator.mixed_precision,
            "unlogged": (trainer._tr_loss.item(), trainer._globalstep_last_logged),
            "callbacks": {
                name: json.dumps(callback.state().get("attributes", {}))
                for name, callback in self._callbacks().items()
            },
            "tallies": self._trl_metrics.state_dict(),
            "hooks": self._hooks or self._count_hooks(),
            "rollouts": self._rollouts.state_dict(),
            OF_MAIN: self._changes.state_dict(is_stopping=trainer.control.should_training_stop)
            if self._waiting is None
            else self._waiting,
        }
        if self.with_state:
            # Rank 0's, since each process has its own timings.
            text = json.dumps(dataclasses.asdict(trainer.state))
            state["state"] = require_context("Trainer").run.broadcast(text)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        size, may_change = trainer.args.per_device_train_batch_size, "batch_size" in trainer.allow_changes
        if size != state["size"] and not (may_change or trainer.args.ignore_data_skip):
            raise CheckpointError(
                f"per_device_train_batch_size was {state['size']} and is now {size}, so the run cannot go on "
                "where it was. Undo the change, or set ignore_data_skip=True to begin the epoch again."
            )
        then, now = state["precision"], trainer.accelerator.mixed_precision
        if then != now and "schedule" not in trainer.allow_changes:
            require_context("Trainer").promise.note(
                "changed-schedule",
                f"Mixed precision was {then!r} and is now {now!r}, so this is another run. Undo that, or "
                'confirm it with Trainer(..., allow_changes=["schedule"]).',
            )
        self.epoch, (loss, trainer._globalstep_last_logged) = state["epoch"], state["unlogged"]
        trainer._tr_loss.fill_(loss)
        trainer._total_loss_scalar = -loss  # `train_loss` is over the steps from here on.
        for name, callback in self._callbacks().items():
            known = callback.state().get("attributes", {})
            for key, value in json.loads(state["callbacks"].get(name, "{}")).items():
                if key in known:
                    setattr(callback, key, value)
        self._trl_metrics.load_state_dict(state["tallies"])
        self._rollouts.load_state_dict(state.get("rollouts", {}))
        self._hooks = state.get("hooks", 0)
        if self._waiting is None:
            self._changes.load_state_dict(state[OF_MAIN])
        else:
            self._waiting = state.get(OF_MAIN, {})
        if "reference" in state:  # Earlier checkpoints have the model that TRL's callback syncs here.
            trainer.ref_model.load_state_dict(state["reference"])
        for key, value in json.loads(state.get("state", "{}")).items():
            if not key.endswith("process_zero"):
                setattr(trainer.state, key, value)

    def _callbacks(self) -> dict[str, Any]:
        return _named(c for c in self._trainer.callback_handler.callbacks if isinstance(c, ExportableState))

    def _with_state_of_their_own(self) -> dict[str, Any]:
        """transformers' callbacks have none beyond what they export."""
        callbacks = self._trainer.callback_handler.callbacks
        others = [each for each in callbacks if not type(each).__module__.startswith("transformers.")]
        stock = {"the trainer": self._trainer, "the arguments": self._trainer.args}
        return _named([*others, *self._trainer.accelerator._custom_objects]) | stock


def _named(objects: Iterable[Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for each in objects:
        name = type(each).__name__
        found[f"{name} {sum(key.startswith(f'{name} ') for key in found)}"] = each
    return found
