"""Everything that an optimizer of unknown make holds: attributes, inner optimizers and helper objects."""

import copy
import sys
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.utils.data import Dataset

from samestep.runtime.objects.members import MODULE_MACHINERY
from samestep.runtime.objects.origin import is_users_module, package_of
from samestep.step.optim.classes import classes_named_by

ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
SEQUENCES = (list, tuple, set, frozenset, deque)
_TORCH_HOLDERS = (optim.Optimizer, optim.lr_scheduler.LRScheduler, nn.Module)
_MODULE_MACHINERY = MODULE_MACHINERY - {"_parameters", "_buffers", "_modules"}


class OptimizerObjects:
    """It follows references from the optimizer, and stops at the model and at other libraries' objects.

    Attributes:
        optimizers: The optimizer, and those inside it.
    """

    def __init__(self, optimizer: optim.Optimizer, model: nn.Module) -> None:
        self.optimizer, self.model = optimizer, model
        self._packages = _packages_of(optimizer)
        for _, value in self.walk():
            if isinstance(value, optim.Optimizer):
                self._packages |= _packages_of(value)
        self._as_built = {id(value): value for _, value in self.walk() if not isinstance(value, Tensor)}
        self.optimizers = [value for value in self._as_built.values() if isinstance(value, optim.Optimizer)]
        self._attributes: dict[int, dict[str, Any]] = {
            id(holder): {
                name: copy.deepcopy(value) if is_constant(value) else ...
                for name, value in attributes(holder).items()
            }
            for holder in self._as_built.values()
            if self.opens(holder)
        }

    @staticmethod
    def optimizers_in(optimizer: optim.Optimizer) -> list[optim.Optimizer]:
        """The optimizer and those that are its attributes, or theirs, which is quick to find."""
        family = [optimizer]
        for member in family:
            for value in vars(member).values():
                inner = value if isinstance(value, list | tuple) else [value]
                family += [each for each in inner if isinstance(each, optim.Optimizer) and each not in family]
        return family

    def walk(self) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """Each thing but numbers and text, after the attribute names and keys that lead to it.

        Only tensors come more than once.
        """
        seen = {id(module) for module in self.model.modules()}
        waiting: deque[tuple[tuple[Any, ...], Any]] = deque([((), self.optimizer)])
        while waiting:
            path, value = waiting.popleft()
            if is_atom(value) or id(value) in seen:
                continue
            yield path, value
            if isinstance(value, Tensor):
                continue
            seen.add(id(value))
            if isinstance(value, dict):
                waiting += [((*path, key), each) for key, item in value.items() for each in (key, item)]
            elif isinstance(value, SEQUENCES):
                waiting += [(path, item) for item in value]
            elif self.opens(value):
                waiting += [((*path, name), item) for name, item in attributes(value).items()]

    def opens(self, value: object) -> bool:
        """Whether this is an object whose attributes are the optimizer's state."""
        if isinstance(value, (*_TORCH_HOLDERS, SimpleNamespace)):
            return True
        if isinstance(value, (type, Dataset, Tensor, dict, *SEQUENCES)):
            return False
        if not self._is_of_package(type(value)) and not is_users_module(type(value).__module__):
            return False
        # One that holds a Step or a Loader runs the training, and is no part of the optimizer.
        return not any(_package(type(item)) == "samestep" for item in attributes(value).values())

    @cached_property
    def classes(self) -> dict[tuple[str, str], type]:
        """By module and name, those whose objects the optimizer would make by itself.

        The script and the optimizer's code decide them. A checkpoint can only choose among them.
        """
        found = classes_named_by(self._as_built.values(), self._packages) | {SimpleNamespace}
        return {(kind.__module__, kind.__qualname__): kind for kind in found if self._is_of_package(kind)}

    def _is_of_package(self, kind: type) -> bool:
        return (kind is SimpleNamespace or _package(kind) in self._packages) and not hasattr(kind, "__del__")

    def was_built(self, value: object) -> bool:
        """Whether the script built it with the optimizer, and so builds it again before a resume."""
        return id(value) in self._as_built

    def is_as_built(self, holder: object, name: str, value: object) -> bool:
        """Such an attribute is not saved. It may be the process's own, as a rank is."""
        built = self._attributes.get(id(holder), {}).get(name, ...)
        return built is not ... and type(built) is type(value) and is_constant(value) and built == value

    def rewind(self) -> None:
        """Undo what steps did to the attributes that a state from before them leaves out."""
        for key, built in self._attributes.items():
            holder = self._as_built[key]
            for name, value in attributes(holder).items():
                if name not in built and (is_constant(value) or isinstance(value, Tensor)):
                    object.__delattr__(holder, name)
                elif built.get(name, ...) is ... or self.is_as_built(holder, name, value):
                    continue
                elif isinstance(value, dict) and isinstance(built[name], dict):
                    value.clear()  # In place, since a wrapper may share it.
                    value.update(copy.deepcopy(built[name]))
                else:
                    object.__setattr__(holder, name, copy.deepcopy(built[name]))


def attributes(holder: object) -> dict[str, Any]:
    """With its slots, and less the hooks that torch and samestep keep on it."""
    state: Any = object.__getstate__(holder)
    found = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}
    return {
        name: value
        for name, value in found.items()
        if not (name.startswith("_optimizer_") and name.endswith("_hooks"))
        and not (isinstance(holder, optim.Optimizer) and _package(type(value)) == "samestep")
        and not (isinstance(holder, nn.Module) and name in _MODULE_MACHINERY)
    }


def is_atom(value: object) -> bool:
    return type(value) in ATOMS or isinstance(value, Path | np.generic)


def is_constant(value: object, depth: int = 8) -> bool:
    """Whether it is numbers and text only, in any containers."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, SEQUENCES):
        return depth > 0 and all(is_constant(item, depth - 1) for item in value)
    return is_atom(value)


def _package(kind: type) -> str:
    return package_of(kind.__module__)


def _packages_of(optimizer: optim.Optimizer) -> set[str]:
    return set(map(_package, type(optimizer).__mro__)) - {"torch", *sys.stdlib_module_names}
