"""Our entry in Lightning's checkpoint. It holds text and tensors, so the file opens without samestep."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torchmetrics import Metric

from samestep.checkpoint.format.values import Encoder
from samestep.checkpoint.state.unlisted.changes import Changes
from samestep.errors import CheckpointError
from samestep.frameworks.sums import Sums
from samestep.lightning import place, running
from samestep.lightning.library import is_lightnings, pl
from samestep.lightning.tallies import Tallies
from samestep.lightning.training_data import loaders_of
from samestep.lightning.writes import LIGHTNINGS_ATTRIBUTES, Start
from samestep.runtime.run import Context


class FitState:
    """Build it before a resume."""

    def __init__(self, context: Context, trainer: Any, tallies: Tallies, passes: Sums) -> None:
        self._context, self._trainer, self._tallies, self._passes = context, trainer, tallies, passes
        module = trainer.lightning_module
        elsewhere = [trainer, module, trainer.datamodule, *trainer.optimizers, *trainer.loggers]
        self._changes = Changes(self._callbacks, passes.step, elsewhere, _is_kept_elsewhere, module)
        self._before_validation: dict[str, Any] = {}

    def before_validation(self) -> None:
        """One that a save interrupts is done again, so its tallies must not count."""
        self._before_validation = {
            "metrics": running.metric_states(self._tallies),
            "objects": Start(self._trainer.lightning_module),
        }

    def state_dict(self, outputs: Any, pending: set[Any]) -> dict[str, Any]:
        """`outputs` are the latest batch's. The gradients of the `pending` parameters are yet to count."""
        trainer, module = self._trainer, self._trainer.lightning_module
        where = place.locate(trainer)
        earlier = self._before_validation if where["stage"] == place.VALIDATING else {}
        modes = {name: each.training for name, each in module.named_modules()}
        if where["stage"] in (place.VALIDATING, place.VALIDATED):
            modes |= trainer.fit_loop.epoch_loop.val_loop._module_mode.mode
        # Lightning resets these once the hooks of a validation's end have run.
        logged = trainer.fit_loop.epoch_loop.val_loop._results.values()
        used_up = [each.value for each in logged if where["stage"] == place.VALIDATED and not each.is_tensor]
        with ExitStack() as undo:
            if earlier:
                undo.callback(earlier["objects"].set_aside())
            changes = self._changes.state_dict(is_stopping=trainer.should_stop)
            changes = copy.deepcopy(changes) if earlier else changes
        parameters = self._passes.step.model.named_parameters()
        return {
            "place": where,
            "step": self._passes.state_dict(),
            "loaders": [
                each.epochs.state_dict(repeats_last=where["repeats_batch"]) for each in loaders_of(trainer)
            ],
            "metrics": earlier.get("metrics") or running.metric_states(self._tallies, used_up),
            "logged": running.logged_so_far(trainer),
            "in_eval_mode": [name for name, trains in modes.items() if not trains],
            "changes": changes,
            "accumulation": trainer.accumulate_grad_batches,  # Which a callback sets as an epoch starts.
            "outputs": _savable(outputs) if where["stage"] == place.BATCH_END else None,
            "gradients": {name: p.grad for name, p in parameters if p in pending and p.grad is not None},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> set[Any]:
        """Returns the parameters that have gradients again. A joint call."""
        trainer, promise, loaders = self._trainer, self._context.promise, loaders_of(self._trainer)
        if len(loaders) != len(state["loaders"]):
            counts = len(state["loaders"]), len(loaders)
            promise.refuse(
                "changed-data", "The saved run had {} training loaders, and this one has {}.".format(*counts)
            )
        for loader, position in zip(loaders, state["loaders"], strict=False):
            loader.epochs.load_state_dict(position)
            loader.epochs.goes_on = state["place"]["stage"] not in (place.NEW_EPOCH, place.EPOCH_END)
        self._passes.load_state_dict(state["step"])
        if lost := self._changes.load_state_dict(state["changes"]):
            promise.refuse(
                "lost-state",
                f"The checkpoint has the state of {lost[0].replace('/', '.')}, and nothing is there to take "
                "it. Build that object by on_train_start, or give the callback state_dict and "
                "load_state_dict.",
            )
        running.load_metric_states(self._tallies, state["metrics"])
        running.load_logged(trainer, state["logged"])
        in_eval_mode = set(state["in_eval_mode"])
        for name, module in trainer.lightning_module.named_modules():
            module.training = name not in in_eval_mode
        trainer.accumulate_grad_batches = state["accumulation"]
        stoppers = trainer.early_stopping_callbacks
        trainer.should_stop |= any(
            each.stopped_epoch or each.wait_count >= each.patience > 0 for each in stoppers
        )
        parameters = dict(self._passes.step.model.named_parameters())
        for name, gradient in state["gradients"].items():
            parameters[name].grad = gradient.clone()
        return {parameters[name] for name in state["gradients"]}

    def _callbacks(self) -> dict[str, Any]:
        """The attributes of the script's, if they have no `state_dict` of their own."""
        own = (each for each in self._trainer.callbacks if not is_lightnings(type(each)))
        plain = [each for each in own if is_lightnings(each.state_dict) and not _extends_stock(each)]
        return {f"{type(each).__name__} {at}": vars(each) for at, each in enumerate(plain)}


def _extends_stock(callback: Any) -> bool:
    return any(is_lightnings(kind) and kind is not pl.Callback for kind in type(callback).__mro__)


def _is_kept_elsewhere(holder: Any, key: Any) -> bool:
    if isinstance(holder, Metric) or key == "training":
        return True
    return isinstance(holder, pl.LightningModule) and key in LIGHTNINGS_ATTRIBUTES and key != "_hparams"


def _savable(outputs: Any) -> Any:
    try:
        Encoder().encode(outputs, "")
    except CheckpointError:
        return {"loss": outputs.get("loss")}
    return outputs
