"""Hyperparameters: the optimizers' and schedulers' arguments, clipping, precision and scaling.

A loop or a scheduler changes these as it goes, so their last values say little about the script. A
checkpoint therefore also keeps them as they were when its `Checkpoints` was built, at an *opening*.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn, optim

from samestep.step.optim import hyperparameters as settings
from samestep.step.optim.hyperparameters import Hyperparameter, text_of
from samestep.step.optim.schedulers import times_stepped
from samestep.step.step import Step, parts_of
from samestep.step.validation import as_list

MODULE = "the module "
OF_STEP = ("clip_norm", "precision", "reduction", "loss scaling")
START = "0"
# The first and the latest, by how far training had come. They are kept by Step or optimizer, which
# outlives any one `Checkpoints`.
_openings: WeakKeyDictionary[Any, dict[str, dict[str, str]]] = WeakKeyDictionary()


class Hyperparameters:
    """Of a Step, or of an optimizer or a scaler that is listed by itself.

    Attributes:
        listed: The schedulers of its optimizers that the loop steps, by their names in the checkpoint.
        unlisted: The same, of those that `Checkpoints` found by itself.
        position: The key of this opening in `openings`.
    """

    def __init__(
        self, subject: Any, listed: Mapping[str, Any], unlisted: Mapping[str, Any], position: int
    ) -> None:
        """The two mappings have all schedulers that no Step advances, and `position` is the loaders'."""
        self.step = step = subject if isinstance(subject, Step) else None
        is_optimizer = isinstance(subject, optim.Optimizer)
        self.optimizers = as_list(step.optimizer if step else subject if is_optimizer else None)
        self.schedulers = as_list(step.scheduler) if step else []
        self.scaler = step.scaler if step else None if is_optimizer else subject
        own = {id(group) for optimizer in self.optimizers for group in optimizer.param_groups}
        self.listed, self.unlisted = (
            {
                name: each
                for name, each in some.items()
                if own.intersection(map(id, each.optimizer.param_groups))
            }
            for some in (listed, unlisted)
        )
        has_state = is_optimizer and bool(getattr(subject, "state", None))
        self.position = str(step.updates if step else int(max(position, has_state, self._epoch({}))))
        self.openings = _openings.setdefault(subject, {})
        for stale in self.openings.keys() - {START}:
            del self.openings[stale]
        if step:
            self.openings.setdefault(START, parts_of(step).state.settings_as_built)
        if step or self.position not in self.openings:
            self.openings[self.position] = self._texts()

    def settings(self) -> dict[str, Hyperparameter]:
        """As they are now."""
        listed = list(self.listed.values())
        found = settings.optimizer_settings(self.optimizers)
        schedulers = settings.with_nested([*self.schedulers, *listed])
        scheduled = {text_of(rate) for each in schedulers for rate in getattr(each, "_last_lr", ())}
        for label, setting in found.items():
            if label.startswith(settings.CURRENT_LR) and setting.text in scheduled:
                setting.text = "the schedule's"  # So that only a rate set by hand counts as a change.
        if self.optimizers:
            found |= settings.scheduler_settings(listed, "listed ")
            found |= settings.scheduler_settings(list(self.unlisted.values()), "unlisted ")
        if step := self.step:
            found |= settings.scheduler_settings(self.schedulers) | settings.scaler_settings(self.scaler)
            found["clip_norm"] = Hyperparameter(
                str(None if step.clip_norm is None else float(step.clip_norm))
            )
            found["precision"] = Hyperparameter(parts_of(step).precision.name)
            found["reduction"] = Hyperparameter("exact" if parts_of(step).ddp is None else "ddp")
            for name, module in step.model.named_modules():
                arguments = ", ".join(
                    f"{key}={text_of(value)}" for key, value in arguments_of(module).items()
                )
                found[f"{MODULE}{name!r}"] = Hyperparameter(f"{type(module).__name__}({arguments})")
        elif self.scaler is not None:  # Nothing tells whether its scale is still the first.
            found |= {
                label: each
                for label, each in settings.scaler_settings(self.scaler).items()
                if each.is_argument
            }
        return found

    def record(self) -> dict[str, Any]:
        first = next(iter(self.openings.values()))
        moved = {label: text for label, text in self._texts().items() if text != first.get(label)}
        record = {"openings": self.openings, "moved": moved, "epoch": self._epoch(self.unlisted)}
        if self.step:
            record["clip_norm"] = self.step.clip_norm
            record["modules"] = {
                name: {key: value for key, value in arguments_of(module).items() if type(value) is float}
                for name, module in self.step.model.named_modules()
                if f"{MODULE}{name!r}" in moved
            }
        return record

    def _texts(self) -> dict[str, str]:
        return {label: setting.text for label, setting in self.settings().items()}

    def _epoch(self, others: Mapping[str, Any]) -> int:
        """How often the loop has stepped its listed schedulers, and these."""
        return max(map(times_stepped, [*self.listed.values(), *others.values()]), default=0)


def arguments_of(module: nn.Module) -> dict[str, Any]:
    """Of torch's own modules. No tensor shows some of them, such as a dropout's rate."""
    names = getattr(module, "__constants__", ()) if type(module).__module__.startswith("torch.nn.") else ()
    return {name: vars(module).get(name) for name in names if name != "inplace"}
