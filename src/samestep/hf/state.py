"""What a resume needs of a Trainer, beyond its Step, its Loader and `trainer_state.json`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.trainer_callback import ExportableState

from samestep.errors import CheckpointError
from samestep.hf.trl_metrics import TrlMetrics
from samestep.runtime.run import require_context


class TrainerProgress:
    """
    Attributes:
        epoch: The first whose `on_epoch_end` has not come.
    """

    def __init__(self, trainer: Any, trl_metrics: TrlMetrics, *, with_state: bool) -> None:
        """`with_state` takes in the TrainerState too, for checkpoints that have no file of it."""
        self._trainer, self._trl_metrics, self._with_state = trainer, trl_metrics, with_state
        self.epoch = 0

    @property
    def has_stopped_early(self) -> bool:
        return any(
            callback.early_stopping_patience_counter >= callback.early_stopping_patience > 0
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, EarlyStoppingCallback)
        )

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
        }
        if getattr(trainer.args, "sync_ref_model", False):  # TRL's reference model then follows the weights.
            state["reference"] = trainer.ref_model.state_dict()
        if self._with_state:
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
        if "reference" in state:
            trainer.ref_model.load_state_dict(state["reference"])
        for key, value in json.loads(state.get("state", "{}")).items():
            if not key.endswith("process_zero"):
                setattr(trainer.state, key, value)

    def _callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                found[f"{name} {sum(key.startswith(f'{name} ') for key in found)}"] = callback
        return found
