"""Everything of a `Step` that the next step depends on."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samestep.nested import map_tensors
from samestep.runtime.comm.broadcast import is_writable
from samestep.runtime.comm.group import Group
from samestep.scaler.scaler import advance
from samestep.step.dtensors import is_sharded, whole
from samestep.step.optim.configs import plain, with_configs
from samestep.step.optim.hyperparameters import (
    optimizer_settings,
    scaler_settings,
    scheduler_settings,
)
from samestep.step.optim.optimizers import Optimizers
from samestep.step.optim.schedulers import after_update, counts_epochs


class StepState:
    """In two parts: `shared` is equal on every process, and `owned` is divided among them."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Optimizers,
        schedulers: Sequence[Any],
        scaler: Any,
        attributes: Any = None,
    ) -> None:
        """`attributes` has `state_dict` and `load_state_dict`, for what passes change outside the buffers."""
        self._attributes = attributes
        self._model, self._optimizers, self._schedulers, self._scaler = model, optimizers, schedulers, scaler
        self.updates = 0
        self.skips_in_a_row = 0
        # The schedulers that follow epochs, and the epoch that they were last told.
        self._by_epoch, self._epoch = list(filter(counts_epochs, schedulers)), 0
        settings = optimizer_settings(optimizers.optimizers) | scaler_settings(scaler)
        settings |= scheduler_settings(schedulers)
        # For a `Checkpoints` that is built only after training has changed them.
        self.settings_as_built = {
            label: setting.text
            for label, setting in settings.items()
            if setting.is_argument or label.endswith("init_scale")
        }

    def begin(self, epoch: int) -> None:
        """Before a step on a batch of this epoch."""
        if epoch != self._epoch:
            self._epoch = epoch
            for scheduler in self._by_epoch:
                scheduler.step(epoch)

    def advance(self, *, overflowed: bool) -> None:
        """The scaler follows attempted updates, and schedulers follow applied ones."""
        if self._scaler is not None:
            advance(self._scaler, overflowed=overflowed)
        self.skips_in_a_row = self.skips_in_a_row + 1 if overflowed else 0
        if not overflowed:
            self.updates += 1
            for scheduler in self._schedulers:
                after_update(scheduler, self.updates)

    def shared(self) -> dict[str, Any]:
        """Its tensors are the live ones."""
        model = self._model.state_dict()
        return {
            "model": model,
            **self._optimizers.shared_state(),
            "schedulers": [plain(scheduler.state_dict()) for scheduler in self._schedulers],
            **({"epoch": self._epoch} if self._by_epoch else {}),
            "scaler": None if self._scaler is None else self._scaler.state_dict(),
            **self.rest(model),
        }

    def rest(self, model: Mapping[str, Any]) -> dict[str, Any]:
        """Of `shared`, what is in no state_dict of the script's. `model` is the model's."""
        return {
            "other_buffers": {
                name: tensor for name, tensor in self._model.named_buffers() if name not in model
            },
            "updates": self.updates,
            "skips_in_a_row": self.skips_in_a_row,
            **({} if self._attributes is None else {"attributes": self._attributes.state_dict()}),
        }

    def owned(self) -> dict[str, dict[str, Any]]:
        """Optimizer state and master weights, by parameter name, with `#n` for a large one's chunks."""
        return self._optimizers.owned_state()

    def gathered(self, group: Group) -> dict[str, Any]:
        own = map_tensors(self.owned(), lambda tensor: tensor.detach().to("cpu", copy=True))
        parts = {key: state for part in group.gather("step.state_dict()", own) for key, state in part.items()}
        shared = self.shared()
        for name, tensor in shared["model"].items():
            if is_sharded(tensor):
                shared["model"][name] = whole(tensor, "step.state_dict()").to("cpu", copy=True)
        return shared | {"optimizer_state": dict(sorted(parts.items()))}

    def load(self, shared: Mapping[str, Any], owned: Mapping[str, Any], fresh: Collection[str] = ()) -> None:
        """`owned` has every process's part. It may be lazy: only this process's keys are read.

        These stay as they are: the weights if `model` is None, the optimizers if `param_groups` is, the
        schedulers if `schedulers` is, and the optimizer state of the parameters named in `fresh`.
        """
        if shared["schedulers"] is not None and len(shared["schedulers"]) != len(self._schedulers):
            raise ValueError(
                f"The saved Step has {len(shared['schedulers'])} scheduler(s), and this one has "
                f"{len(self._schedulers)}. Build it as it was when the state was saved."
            )
        if shared["model"] is not None:
            _load_weights(self._model, shared["model"])
        buffers = dict(self._model.named_buffers())
        for name, saved in shared["other_buffers"].items():
            if name in buffers and buffers[name].shape == saved.shape and is_writable(buffers[name]):
                buffers[name].detach().copy_(saved)
        if self._attributes is not None:
            self._attributes.load_state_dict(shared["attributes"])
        for scheduler, state in zip(self._schedulers, shared["schedulers"] or (), strict=False):
            scheduler.load_state_dict(with_configs(copy.deepcopy(state), scheduler.state_dict()))
        self._epoch = 0 if shared["schedulers"] is None else shared.get("epoch", 0)
        if shared["param_groups"] is not None:
            self._optimizers.load_members(shared)
            self._optimizers.load(shared, owned, fresh)
        if self._scaler is not None and shared["scaler"]:
            self._scaler.load_state_dict(shared["scaler"])
        self.updates, self.skips_in_a_row = shared["updates"], shared["skips_in_a_row"]


def _load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """A quantized layer gives entries that it does not take back. They must be as it has them already."""
    missing, refused = model.load_state_dict(weights, strict=False)
    own = model.state_dict() if refused else {}

    def is_there(name: str) -> bool:
        now, then = own.get(name), weights[name]
        return isinstance(now, Tensor) and isinstance(then, Tensor) and torch.equal(now.cpu(), then.cpu())

    if missing or not all(map(is_there, refused)):
        model.load_state_dict(weights)  # Which raises, and names them.
