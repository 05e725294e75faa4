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


class OutsideModuleChecks(Observer):
    """Lives as long as its Step."""

    def __init__(self, step: Step) -> None:
        self._outside, self._promise = parts_of(step).setup.outside, parts_of(step).context.promise
        self._reached: dict[str, Family] = {}
        self._used: dict[str, Family] = {}
        # By name: the checksum at first use and, from a load until the next step, as it was saved.
        self._initial: dict[str, int] = {}
        self._saved: dict[str, int] = {}
        self._as_loaded: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()

    def begin_step(self, objects: dict[str, Any]) -> None:
        """At the start of a step."""
        self._reached = self._families(objects)
        for name in sorted(self._saved.keys() & self._reached.keys()):
            family = self._used[name] = self._reached[name]
            # One that has changed since the load may have been restored, and then moved on by the script.
            unmoved = self._as_loaded.get(family[0]), self._initial.get(name)
            if (now := _checksum(family)) != self._saved[name] and now in unmoved:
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

    def end_step(self) -> dict[str, int]:
        """The checksums of those that were used, which alone are held from now on."""
        self._reached = {}
        sums = self._checksums()
        self._initial = sums | self._initial
        return sums

    def state_dict(self) -> dict[str, Any]:
        sums = self._saved or self._checksums()
        return {"modules": sums, "initial_modules": self._initial} if sums else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved, self._initial = dict(state.get("modules", {})), dict(state.get("initial_modules", {}))
        # A loop of the user's own has not begun, but the script that loads is likely to hold its modules.
        frame = next(users_frames(inspect.currentframe()), None)
        for start in {None, frame} if self._saved else ():
            for family in self._families(reachable(self._outside.roots(start), services=True)).values():
                self._as_loaded[family[0]] = _checksum(family)

    def _checksums(self) -> dict[str, int]:
        return {name: value for name, family in self._used.items() if (value := _checksum(family))}

    def _families(self, objects: dict[str, Any]) -> dict[str, Family]:
        families: dict[str, Family] = {}
        for name, module in self._outside.modules(objects).items():
            if type(module).__hash__ is not None:
                families.setdefault(name.removeprefix(PREFIX).partition(".")[0], []).append(module)
        return families


def _checksum(family: Family) -> int:
    """Of the parameters and persistent buffers."""
    tensors = (
        tensor
        for module in family
        for key, tensor in chain(module._parameters.items(), module._buffers.items())
        if key not in module._non_persistent_buffers_set and is_plain_tensor(tensor)
    )
    return sum(checksums(tensors)) % 2**63  # type: ignore[arg-type]
