"""Follows the modules that passes use beside the model, such as a teacher, so that a resume loses none."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from samestep.observers import Observer
from samestep.runtime.devices.checksum import checksums, is_plain_tensor
from samestep.runtime.objects.origin import users_frames
from samestep.runtime.objects.walk import reachable
from samestep.step.passes.outside import PREFIX
from samestep.step.step import Step, parts_of

# Of the modules under one name of the script's.
Family = list[nn.Module]


class OtherModules(Observer):
    """Lives as long as its Step."""

    def __init__(self, step: Step) -> None:
        self._outside, self._promise = parts_of(step).setting.outside, parts_of(step).context.promise
        self._reached: dict[str, Family] = {}
        self._used: dict[str, Family] = {}
        # By name: the marks as each was first used, and after a load, until the next step, as it was saved.
        self._initial: dict[str, int] = {}
        self._saved: dict[str, int] = {}
        self._as_loaded: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()

    def look(self, objects: dict[str, Any]) -> None:
        """At the start of a step."""
        self._reached = self._families(objects)
        for name in sorted(self._saved.keys() & self._reached.keys()):
            family = self._used[name] = self._reached[name]
            # One that has changed since the load may have been restored, and then moved on by the script.
            unmoved = self._as_loaded.get(family[0]), self._initial.get(name)
            if (now := _mark(family)) != self._saved[name] and now in unmoved:
                self._promise.note(
                    "lost-state",
                    f"Passes use {name}, which is not as it was when the checkpoint was saved. List it in "
                    "Checkpoints, or build it as it was.",
                )
        self._saved, self._as_loaded = {}, WeakKeyDictionary()

    @contextmanager
    def noticing(self, *, compiled: bool) -> Iterator[None]:
        """Around a pass. A global hook would disturb compiled code, so there all count as used."""
        if compiled:
            self._used |= self._reached
            yield
            return
        ran: set[int] = set()
        with register_module_forward_pre_hook(
            lambda m, _: None if torch.compiler.is_compiling() else ran.add(id(m))
        ):
            yield
        self._used |= {
            name: each for name, each in self._reached.items() if not ran.isdisjoint(map(id, each))
        }

    def marks(self) -> dict[str, int]:
        """At the end of a step, after which only those that were used are held."""
        self._reached = {}
        marks = self._marks()
        self._initial = marks | self._initial
        return marks

    def state_dict(self) -> dict[str, Any]:
        marks = self._saved or self._marks()
        return {"modules": marks, "initial_modules": self._initial} if marks else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved, self._initial = dict(state.get("modules", {})), dict(state.get("initial_modules", {}))
        # A loop of the user's own has not begun, but the script that loads is likely to hold its modules.
        frame = next(users_frames(inspect.currentframe()), None)
        for start in {None, frame} if self._saved else ():
            for family in self._families(reachable(self._outside.roots(start), services=True)).values():
                self._as_loaded[family[0]] = _mark(family)

    def _marks(self) -> dict[str, int]:
        return {name: mark for name, family in self._used.items() if (mark := _mark(family))}

    def _families(self, objects: dict[str, Any]) -> dict[str, Family]:
        families: dict[str, Family] = {}
        for name, module in self._outside.modules(objects).items():
            if type(module).__hash__ is not None:
                families.setdefault(name.removeprefix(PREFIX).partition(".")[0], []).append(module)
        return families


def _mark(family: Family) -> int:
    """Of the parameters and persistent buffers."""
    tensors = (
        tensor
        for module in family
        for key, tensor in chain(module._parameters.items(), module._buffers.items())
        if key not in module._non_persistent_buffers_set and is_plain_tensor(tensor)
    )
    return sum(checksums(tensors)) % 2**63  # type: ignore[arg-type]
