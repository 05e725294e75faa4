"""Saves and restores the schedulers that the loop steps, as if they were listed."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn, optim

from samestep import migrations
from samestep.checkpoint.format.values import Encoder
from samestep.checkpoint.state.unlisted.variables import script_objects
from samestep.errors import CheckpointError
from samestep.runtime.objects.members import attributes
from samestep.runtime.promise import Promise
from samestep.step.optim.configs import plain, with_configs
from samestep.step.optim.hyperparameters import can_replay, text_of, with_nested
from samestep.step.optim.schedulers import stepping_alone, times_stepped
from samestep.step.optim.updater import group_settings


class UnlistedSchedulers:
    """
    Attributes:
        found: Those that were there when `Checkpoints` was built. One built later can only be checked.
    """

    def __init__(
        self, optimizers: Sequence[optim.Optimizer], known: Iterable[Any], objects: Iterable[tuple[str, Any]]
    ) -> None:
        self._optimizers, self._known = optimizers, list(known)
        self.found = self._among(objects)
        self._known += self.found.values()
        # How often the loop steps each before its first update.
        self._leads: dict[str, int] = {}
        # From a resume until the next update: how far the saved run's were, and these as they were restored.
        self._behind: dict[str, int] = {}
        self._restored: dict[str, dict[str, Any]] = {}
        self._ends_epoch = False
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def stateful(self) -> dict[str, Any]:
        """Each with the methods of a listed one."""
        return {
            name: SimpleNamespace(
                optimizer=each.optimizer,
                step=each.step,
                state_dict=partial(_state_of, each),
                load_state_dict=partial(_load, each),
            )
            for name, each in self.found.items()
        }

    def state_dict(self) -> dict[str, Any]:
        # Each of torch's schedulers leaves this key, and to look takes some milliseconds.
        has_any = any("initial_lr" in group for each in self._optimizers for group in each.param_groups)
        later = self._among(script_objects()) if has_any else {}
        counts = {name: times_stepped(each) for name, each in later.items() if _would_differ_if_new(each)}
        return {
            "states": {name: _state_of(scheduler) for name, scheduler in self.found.items()},
            "leads": self._leads,
            "later": {**self._behind, **counts},
        }

    def load(self, saved: Mapping[str, Any], replayed: Collection[int]) -> None:
        """`replayed` has the ids of those that have been brought to the saved step in another way."""
        self._leads, self._behind = dict(saved["leads"]), dict(saved["later"])
        for name, state in (saved["states"] or {}).items():
            if name not in self.found:
                self._behind[name] = state.get("last_epoch", 0)
            elif id(self.found[name]) not in replayed:
                _load(self.found[name], state)

    def catch_up(self, as_built: Sequence[Sequence[dict[str, Any]]], counts: Collection[int]) -> list[str]:
        """For a checkpoint without their states. Returns the names of those that must start afresh."""
        names = [name for name, each in self.found.items() if hasattr(each, "last_epoch") and counts]
        if names and all(can_replay(self.found[name]) for name in names):
            schedulers = list(map(self.stateful().__getitem__, names))
            with stepping_alone():
                if migrations.place_schedulers(schedulers, self._optimizers, as_built, counts):
                    return []
        return names

    def resumed(self, *, ends_epoch: bool) -> None:
        """Everything has been loaded. With `ends_epoch`, the script has yet to end the saved epoch."""
        self._ends_epoch = ends_epoch
        self._restored = {name: copy.deepcopy(_state_of(each)) for name, each in self.found.items()}
        self._groups = self._snapshot() if self.found else []

    def before_first_update(self, promise: Promise) -> None:
        restored, self._restored = self._restored, {}
        extra = {}
        for name, scheduler in self.found.items():
            then = restored.get(name, {}).get("last_epoch", 0)
            moved = times_stepped(scheduler) - then
            if then == 0:
                self._leads.setdefault(name, moved)
            elif moved >= max(then + self._leads.get(name, 0), 1 + self._ends_epoch):
                extra[name] = moved - then
        if extra:  # The script has stepped them up to the resumed step by itself, on top of the load.
            for group, values in self._groups:
                group.update(values)
            for name, count in extra.items():
                _load(self.found[name], restored[name])
                with stepping_alone():
                    for _ in range(count):
                        self.found[name].step()
        behind, self._behind = self._behind, {}
        for name, scheduler in self._among(script_objects()).items() if behind else ():
            if times_stepped(scheduler) < behind.get(name, 0):
                promise.refuse(
                    "lost-state",
                    f"The {name} was at last_epoch {behind[name]} when the checkpoint was saved, and starts "
                    "again, since it is built after Checkpoints. Build it before, with SequentialLR for a "
                    f"schedule in stages, or build it with last_epoch={behind[name] - 1} this time.",
                )

    def _among(self, objects: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """By class and optimizer, so that renaming a variable changes nothing."""
        numbers = {id(optimizer): number for number, optimizer in enumerate(self._optimizers)}
        candidates = [
            item for _, item in objects if id(_optimizer_of(item)) in numbers and _only_schedules(item)
        ]
        inner = {id(each) for item in candidates for each in with_nested([item]) if each is not item}
        inner |= set(map(id, with_nested(self._known)))
        found, counts = {}, Counter[str]()
        for item in candidates:
            if id(item) not in inner:
                whose = f" of optimizer {numbers[id(item.optimizer)]}" if len(numbers) > 1 else ""
                counts[name := type(item).__name__ + whose] += 1
                found[name if counts[name] == 1 else f"{name} ({counts[name]})"] = item
        return found

    def _snapshot(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        return [(group, rates_of(group)) for each in self._optimizers for group in each.param_groups]


def rates_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a parameter group that a scheduler may set."""
    return {key: copy.deepcopy(value) for key, value in group_settings(group).items() if text_of(value)}


def _optimizer_of(item: Any) -> object:
    """It runs none of the user's code."""
    is_torchs = issubclass(type(item), optim.lr_scheduler.LRScheduler)
    return (vars(item) if is_torchs else attributes(item)).get("optimizer")


def _only_schedules(item: Any) -> bool:
    """A trainer of the user's has an optimizer and a `step` too, and a model."""
    if isinstance(item, optim.lr_scheduler.LRScheduler):
        return True
    kinds = list(map(type, vars(item).values()))
    trains = any(issubclass(kind, nn.Module) or kind.__module__.startswith("samestep.") for kind in kinds)
    return callable(getattr(type(item), "step", None)) and not trains and not hasattr(item, "zero_grad")


def _would_differ_if_new(scheduler: Any) -> bool:
    """ExponentialLR has no memory, and a schedule that has run its course gives way to a new one."""
    ends = (getattr(scheduler, name, None) for name in ("T_max", "total_steps", "total_iters"))
    is_over = any(isinstance(end, int) and times_stepped(scheduler) >= end for end in ends)
    return type(scheduler) is not optim.lr_scheduler.ExponentialLR and not is_over


def _state_of(scheduler: Any) -> dict[str, Any]:
    """What a checkpoint can hold of it. The script builds the rest, such as functions, again."""
    state = scheduler.state_dict() if _has_methods(scheduler) else vars(scheduler)
    return {key: value for key, value in plain(dict(state)).items() if _can_save(value)}


def _load(scheduler: Any, saved: Mapping[str, Any]) -> None:
    live = dict(scheduler.state_dict() if _has_methods(scheduler) else vars(scheduler))
    state = live | with_configs(copy.deepcopy(saved), live)
    if _has_methods(scheduler):
        scheduler.load_state_dict(state)
    else:
        vars(scheduler).update(state)


def _has_methods(scheduler: Any) -> bool:
    return hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")


def _can_save(value: Any) -> bool:
    try:
        Encoder().encode(value, "")
    except CheckpointError:
        return False
    return True
