"""Modules' plain attributes, such as a count of calls, which follow the rule for buffers."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import is_
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.runtime.devices.checksum import is_plain_tensor
from samestep.runtime.objects.members import MODULE_TABLES, attributes
from samestep.runtime.objects.origin import is_metric
from samestep.runtime.objects.tables import ABSENT

Values = dict[str, dict[str, Any]]  # By module, and then by attribute.
# Of one tensor. A larger one is more likely an output that is kept for a look, or a table.
MOST_BYTES = 2**20
_MOST_ITEMS = 1024
# After the last value, so that another number of them shows.
_END = (ABSENT,)


@dataclass
class InPlace:
    """New values for a tensor that others may refer to."""

    values: Tensor


@dataclass(slots=True)
class AttributeSnapshot:
    """The attributes at the start of a step."""

    values: Values = field(default_factory=dict)
    flat: list[Any] = field(default_factory=list)
    # Each small tensor's version and copy.
    tensors: dict[tuple[str, str], tuple[int, Tensor]] = field(default_factory=dict)
    # What each module's containers and helper objects hold, and its hooks, submodules and parameters.
    inner: dict[str, list[Any]] = field(default_factory=dict)
    members: dict[str, list[Any]] = field(default_factory=dict)


class Attributes:
    """A module follows the rule if a pass changes its numbers, and nothing that could not go back with them.

    A flag alone marks work that is done once, such as installing hooks, and stays.
    """

    def __init__(self) -> None:
        self._modules: dict[str, nn.Module] = {}
        self._tensors: list[tuple[str, str]] = []
        self._is_thorough = False
        self.exempt: set[str] = set()
        # By the id of a module's attributes, those that samestep itself sets for a pass.
        self.ignored: Mapping[int, Collection[str]] = {}

    def follow(self, modules: Mapping[str, nn.Module], *, thorough: bool) -> None:
        """With `thorough`, it also looks inside what the modules hold."""
        self._modules = {name: module for name, module in modules.items() if not is_metric(module)}
        self._is_thorough = thorough
        self._views = [vars(module).values() for module in self._modules.values()]
        self._tensors = [
            (name, key) for name, m in self._modules.items() for key, v in vars(m).items() if _is_small(v)
        ]

    def snapshot(self) -> AttributeSnapshot:
        if not self._modules:
            return AttributeSnapshot()
        start = AttributeSnapshot(
            {name: dict(vars(module)) for name, module in self._modules.items()},
            list(chain(*self._views, _END)),
        )
        for name, key in self._tensors:
            tensor: Any = start.values[name].get(key)
            if _is_small(tensor):
                start.tensors[name, key] = _version(tensor), tensor.clone()
        if self._is_thorough:
            start.inner = {name: _inner(module) for name, module in self._modules.items()}
            start.members = {name: _members(module) for name, module in self._modules.items()}
        return start

    def changed(self, start: AttributeSnapshot) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        if not start.values:
            return found
        if not all(map(is_, chain(*self._views, _END), start.flat)):
            for name, then in start.values.items():
                now = vars(self._modules[name])
                if len(now) != len(then) or not all(map(is_, now.values(), then.values())):
                    ignored = self.ignored.get(id(now), ())
                    keys = (k for k in then | now if then.get(k, ABSENT) is not now.get(k, ABSENT))
                    found[name] = [key for key in keys if key not in ignored]
        for (name, key), (version, _) in start.tensors.items():
            if _version(start.values[name][key]) != version and key not in found.get(name, ()):
                found.setdefault(name, []).append(key)
        return found

    def follows_rule(self, name: str, keys: Collection[str], start: AttributeSnapshot) -> bool:
        module = self._modules[name]
        # A tensor with a graph belongs to its pass, as a hook's weight or an auxiliary loss does.
        values = [v for key in keys if not getattr(v := vars(module).get(key), "requires_grad", False)]
        if name not in self.exempt and not (
            all(map(can_travel, values)) and self._holds_the_same(name, start)
        ):
            self.exempt.add(name)
        return name not in self.exempt and any(map(_holds_numbers, values))

    def read(self, name: str, keys: Iterable[str], start: AttributeSnapshot) -> dict[str, Any]:
        """Copies, in the form that `write` takes."""
        own = vars(self._modules[name])
        values = {key: own[key] for key in sorted(keys) if key in own and can_travel(own[key])}
        for key, value in values.items():
            if isinstance(value, Tensor):
                is_same = (name, key) in start.tensors and value is start.values[name][key]
                values[key] = InPlace(value.clone()) if is_same else value.clone()
        return values

    def put_back(self, name: str, keys: Iterable[str], start: AttributeSnapshot) -> None:
        module = self._modules[name]
        for key in keys:
            then = start.values[name].get(key, ABSENT)
            if not can_travel(vars(module).get(key)):
                continue
            if (name, key) in start.tensors and _version(then) != start.tensors[name, key][0]:
                copy = start.tensors[name, key][1]
                then.resize_as_(copy).copy_(copy)
                start.tensors[name, key] = _version(then), copy
            if then is ABSENT:
                vars(module).pop(key, None)
            else:
                vars(module)[key] = then

    def write(self, module: nn.Module, name: str, values: Mapping[str, Any]) -> None:
        own = vars(module)
        for key, value in values.items():
            tensor = value.values if isinstance(value, InPlace) else value
            if isinstance(value, InPlace) and _is_small(own.get(key)) and own[key].shape == tensor.shape:
                own[key].copy_(tensor)
                continue
            own[key] = tensor.clone() if isinstance(tensor, Tensor) else tensor
            if _is_small(tensor) and name in self._modules and (name, key) not in self._tensors:
                self._tensors.append((name, key))

    def _holds_the_same(self, name: str, start: AttributeSnapshot) -> bool:
        """In its own containers and helpers, and in the hooks and members of the modules inside it."""
        if name not in start.inner:
            return True
        module = self._modules[name]
        inside = (path for path in start.members if not name or f"{path}.".startswith(f"{name}."))
        return _same(start.inner[name], _inner(module)) and all(
            _same(start.members[path], _members(self._modules[path])) for path in inside
        )


def can_travel(value: Any) -> bool:
    """To another process, and into a checkpoint."""
    kind = type(value)
    if kind in (tuple, torch.Size):
        return all(map(can_travel, value))
    if kind is Tensor:
        return is_plain_tensor(value) and not value.requires_grad and value.nbytes <= MOST_BYTES
    if kind is np.ndarray or issubclass(kind, np.number | np.bool_):
        return bool(value.dtype.kind in "biuf" and value.nbytes <= MOST_BYTES)
    return value is None or kind in (bool, int, float, str, torch.dtype)


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_numbers, value))
    return isinstance(value, int | float | np.number | np.ndarray | Tensor) and not isinstance(value, bool)


def _is_small(value: Any) -> bool:
    return (
        type(value) is Tensor and can_travel(value) and 0 not in value.stride() and not value.is_inference()
    )


def _version(tensor: Tensor) -> int:
    return int(tensor._version)


def _is_ours(hook: Any) -> bool:
    """Those come and go with the passes."""
    function = hook.func if type(hook) is partial else hook
    return type(function) is FunctionType and function.__module__.startswith("samestep.")


def _members(module: nn.Module) -> list[Any]:
    """By key, since a sharded module swaps its parameters."""
    tables = (vars(module).get(name) for name in MODULE_TABLES if name != "_buffers")
    return [
        str(key) for table in tables if isinstance(table, dict) for key in table if not _is_ours(table[key])
    ]


def _inner(module: nn.Module) -> list[Any]:
    held: list[Any] = []
    for value in attributes(module).values():
        if isinstance(value, dict | list | deque | set):
            items = dict.values(value) if isinstance(value, dict) else value
            held += [str(len(value))] if len(value) > _MOST_ITEMS else items
        elif not isinstance(value, nn.Module | Tensor):
            held += attributes(value).values()
    return held


def _same(then: list[Any], now: list[Any]) -> bool:
    pairs = zip(then, now, strict=False)
    return len(then) == len(now) and all(a is b or (type(a) is type(b) is str and a == b) for a, b in pairs)
