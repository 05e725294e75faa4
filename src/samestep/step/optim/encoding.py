"""An optimizer's objects as values that a checkpoint can hold, and back.

Plain values stay as they are. Anything else becomes a *tag*: a tuple of "samestep:" and a kind, and then
the kind's fields. docs/checkpoint-format.md lists them.
"""

import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.runtime.objects.tables import ABSENT
from samestep.runtime.rng.generators import set_state
from samestep.step.dtensors import local
from samestep.step.optim.objects import SEQUENCES, OptimizerObjects, attributes, is_atom

Path = tuple[Any, ...]

_PREFIX = "samestep:"
_DEEPEST = 20
_FACTORIES = (int, float, list, dict, set)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class StateEncoder:
    """Its tensors are the live ones. What it meets again becomes a reference to the first place.

    Attributes:
        unsaved: The places and types of what a resume would not get back.
    """

    def __init__(self, objects: OptimizerObjects, device: torch.device) -> None:
        self._objects, self._device = objects, device
        model = objects.model
        self._tags = {id(module): _tag("module", name) for name, module in model.named_modules()}
        self._tags |= {id(p): _tag("parameter", name) for name, p in model.named_parameters()}
        self._ids = {id(parameter): name for name, parameter in model.named_parameters()}
        self._alive: list[object] = []  # So that no id is used twice.
        self.unsaved: list[str] = []

    def know(self, value: object, path: Path) -> None:
        self._tags[id(value)] = _tag("same", path)
        self._alive.append(value)

    def encode(self, value: Any, path: Path) -> Any:
        if type(value) is int and value in self._ids:
            return _tag("id", self._ids[value])
        if is_atom(value):
            return value
        if id(value) in self._tags:
            return self._tags[id(value)]
        if isinstance(value, Enum) and self._can_build(type(value)):
            return _tag("enum", *_name_of(type(value)), value.name)
        if len(path) > _DEEPEST or (
            isinstance(value, Tensor) and path[0] != "state" and not _is_plain(value)
        ):
            return self._leave_out(value, path, lost=True)
        if isinstance(value, dict | set | frozenset) and not all(map(self._is_key, value)):
            return self._leave_out(value, path, lost=not self._objects.was_built(value))
        if isinstance(value, tuple | frozenset | set):
            return self._collection(value, path)
        if isinstance(value, Tensor):
            self.know(value, path)
            usual = value.layout != torch.strided or (value.is_contiguous() and value.device == self._device)
            return value if usual else _tag("tensor", value, value.stride(), value.is_cpu)
        if isinstance(value, np.ndarray) and value.dtype != object:
            self.know(value, path)
            return value
        if isinstance(value, dict | list | deque):
            self.know(value, path)
            return self._mapping(value, path) if isinstance(value, dict) else self._collection(value, path)
        if (state := _generator_state(value)) is not None:
            self.know(value, path)
            return _tag("generator", *state)
        if not isinstance(value, Enum) and self._objects.opens(value):
            self.know(value, path)
            if not self._objects.was_built(value) and not self._can_build(type(value)):
                return self._leave_out(value, path, lost=True)
            return _tag("object", *_name_of(type(value)), self.attributes(value, path))
        is_new = not callable(value) and not self._objects.was_built(value)
        return self._leave_out(value, path, lost=is_new or isinstance(value, Iterator))

    def attributes(self, holder: object, path: Path) -> dict[str, Any]:
        # Mappings come last, since their keys may be tensors that the others hold.
        items = sorted(attributes(holder).items(), key=lambda item: isinstance(item[1], dict))
        return {
            name: self.encode(value, (*path, name))
            for name, value in items
            if not self._objects.is_as_built(holder, name, value)
        }

    def _collection(self, value: Any, path: Path) -> Any:
        items = [self.encode(item, (*path, at)) for at, item in enumerate(value)]
        if hasattr(value, "_fields"):
            if not self._objects.was_built(value) and not self._can_build(type(value)):
                return self._leave_out(value, path, lost=True)
            return _tag("named tuple", *_name_of(type(value)), items)
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return next(kind for kind in SEQUENCES if isinstance(value, kind))(items)

    def _mapping(self, value: dict[Any, Any], path: Path) -> dict[Any, Any]:
        encoded: dict[Any, Any] = {}
        if type(value) in (OrderedDict, Counter):
            encoded = type(value)()
        elif isinstance(value, defaultdict) and value.default_factory in _FACTORIES:
            encoded = defaultdict(value.default_factory)
        for key, item in value.items():
            if isinstance(key, Tensor) and id(key) not in self._tags:
                continue  # A parameter that has left the model.
            label = self.encode(key, (*path, "key"))
            encoded[label] = self.encode(item, (*path, label))
        return encoded

    def _is_key(self, key: object) -> bool:
        """Whether its description can be hashed."""
        if type(key) in (tuple, frozenset):
            return all(map(self._is_key, key))  # type: ignore[call-overload]
        return is_atom(key) or isinstance(key, Tensor | Enum) or id(key) in self._tags

    def _can_build(self, kind: type) -> bool:
        return self._objects.classes.get(_name_of(kind)) is kind

    def _leave_out(self, value: object, path: Path, *, lost: bool) -> Any:
        if lost:
            place = ".".join(str(part[-1] if isinstance(part, tuple) else part) for part in path)
            self.unsaved.append(f"a {type(value).__name__} at {place}")
        return _tag("as built")


class StateDecoder:
    """Fills the live containers, tensors and objects where it can, so that whatever shares them follows."""

    def __init__(self, objects: OptimizerObjects, device: torch.device, fresh: Collection[str]) -> None:
        """Where `fresh` names any parameters, what the script built for them stays."""
        self._objects, self._device = objects, device
        self._modules = dict(objects.model.named_modules())
        self._parameters = dict(objects.model.named_parameters())
        self._fresh = {id(self._parameters[name]) for name in fresh if name in self._parameters}
        self._made: dict[Path, Any] = {}
        self._filled = {id(each): each for each in (*self._modules.values(), *self._parameters.values())}
        self._weights = {_memory(parameter) for parameter in self._parameters.values()}

    def know(self, value: Any, path: Path) -> Any:
        self._made[path] = self._filled[id(value)] = value
        return value

    def decode(self, saved: Any, live: Any, path: Path) -> Any:
        """The value to put where `live` is. Either may be `ABSENT`."""
        if type(saved) is tuple and saved and isinstance(saved[0], str) and saved[0].startswith(_PREFIX):
            return self._tagged(saved[0].removeprefix(_PREFIX), saved[1:], live, path)
        if is_atom(saved):
            return saved
        if isinstance(saved, Tensor):
            return self._tensor(saved.to(self._device), None, live, path)
        if isinstance(saved, np.ndarray):
            if not self._is_free(live, np.ndarray) or (live.shape, live.dtype) != (saved.shape, saved.dtype):
                return self.know(saved.copy(), path)
            live[...] = saved
            return self.know(live, path)
        if isinstance(saved, dict):
            return self._mapping(saved, live, path)
        return self._collection(saved, live, path)

    def attributes(self, saved: dict[str, Any], holder: object, path: Path) -> None:
        live = attributes(holder)
        for name, encoded in saved.items():
            if name in ("__class__", "__dict__"):
                raise ValueError(f"The optimizer's state would replace an object's {name}.")
            if (value := self.decode(encoded, live.get(name, ABSENT), (*path, name))) is not ABSENT:
                object.__setattr__(holder, name, value)

    def _tagged(self, kind: str, fields: Any, live: Any, path: Path) -> Any:
        tag: Any = kind, *fields
        match tag:
            case "parameter", name:
                return self._parameters.get(name, ABSENT)
            case "id", name:
                return id(self._parameters[name]) if name in self._parameters else ABSENT
            case "module", name:
                return self._modules.get(name, ABSENT)
            case "same", first:
                return self._made.get(first, live)
            case "tensor", tensor, stride, on_host:
                return self._tensor(tensor.to("cpu" if on_host else self._device), stride, live, path)
            case "generator", family, state:
                return self.know(_restore_generator(family, state, live, self._device), path)
            case "enum", module, name, member:
                return self._class(module, name, live)[member]
            case "named tuple", module, name, items:
                items = self._collection(tuple(items), live, path)
                return live if items is ABSENT else tuple.__new__(self._class(module, name, live), items)
            case "object", module, name, encoded:
                if not self._is_free(live, object) or type(live).__qualname__ != name:
                    if live is not ABSENT and (module, name) not in self._objects.classes:
                        return live  # The script now builds something else there.
                    cls = self._class(module, name, live)
                    live = cls() if cls.__module__ == "types" else object.__new__(cls)
                self.attributes(encoded, self.know(live, path), path)
        return live

    def _class(self, module: str, name: str, live: object) -> Any:
        kind = type(live) if type(live).__qualname__ == name else self._objects.classes.get((module, name))
        if kind is None:
            raise ValueError(
                f"The optimizer's state holds a {module}.{name}, which the optimizer's code does not make. "
                "Use the version of its package which wrote the checkpoint."
            )
        return kind

    def _tensor(self, saved: Tensor, stride: tuple[int, ...] | None, live: Any, path: Path) -> Any:
        saved = saved.detach()
        if saved.layout != torch.strided:
            return self.know(saved.clone(), path)
        if stride is None or 0 in stride:
            stride = torch.empty(saved.shape, device="meta").stride()
        if self._is_free(live, Tensor) and live.layout == torch.strided:
            if self._fresh and live.shape != saved.shape:
                return self.know(live, path)
            same = (live.shape, live.dtype, live.device) == (saved.shape, saved.dtype, saved.device)
            # A view of the weights, which are loaded already, may since have been replaced.
            if same and live.stride() == stride and _memory(live) not in self._weights:
                live.detach().copy_(saved)
                return self.know(live, path)
            if same and _memory(live) in self._weights and torch.equal(live, saved):
                return self.know(live, path)
        made = torch.empty_strided(saved.shape, stride, dtype=saved.dtype, device=saved.device)
        return self.know(made.copy_(saved), path)

    def _mapping(self, saved: dict[Any, Any], live: Any, path: Path) -> Any:
        before = dict(live) if isinstance(live, dict) else {}
        made = self.know(live if self._is_free(live, dict) else copy.copy(saved), path)
        made.clear()
        for label, item in saved.items():
            key = self.decode(label, ABSENT, (*path, "key"))
            if key is not ABSENT and id(key) not in self._fresh:
                value = self.decode(item, before.get(key, ABSENT), (*path, label))
                if value is not ABSENT:
                    made[key] = value
        for key in before:
            if id(key) in self._fresh:
                made[key] = before[key]
        return made

    def _collection(self, saved: Any, live: Any, path: Path) -> Any:
        kind = type(saved)
        before = list(live) if isinstance(live, list | tuple | deque) else []
        if kind in (list, deque):
            made = self.know(live if self._is_free(live, kind) else copy.copy(saved), path)
        items = [
            self.decode(item, before[at] if at < len(before) else ABSENT, (*path, at))
            for at, item in enumerate(saved)
        ]
        if any(item is ABSENT for item in items):
            return live
        if kind not in (list, deque):
            return kind(items)
        made.clear()
        made.extend(items)
        return made

    def _is_free(self, live: object, kind: type) -> bool:
        """What the script built as one thing may have become two, of which only one can fill it."""
        return live is not ABSENT and isinstance(live, kind) and id(live) not in self._filled


def _tag(kind: str, *fields: object) -> tuple[Any, ...]:
    return (_PREFIX + kind, *fields)


def _is_plain(tensor: Tensor) -> bool:
    is_usual = (
        tensor.layout in (torch.strided, torch.sparse_coo) and not tensor.is_meta and not tensor.is_quantized
    )
    return is_usual and type(tensor) in (Tensor, torch.nn.Parameter)


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _memory(tensor: Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


def _generator_state(value: object) -> tuple[str, Any] | None:
    match value:
        case torch.Generator():
            return "torch" if value.device.type == "cpu" else "device", value.get_state()
        case random.Random() if not isinstance(value, random.SystemRandom):
            return "python", value.getstate()
        case np.random.RandomState():
            return "RandomState", value.get_state(legacy=False)
        case np.random.Generator() if type(value.bit_generator).__name__ in _BIT_GENERATORS:
            return "numpy", value.bit_generator.state
    return None


def _restore_generator(family: str, state: Any, live: Any, device: torch.device) -> Any:
    fits = (_generator_state(live) or [None])[0] == family
    if family in ("torch", "device"):
        return (live if fits else torch.Generator("cpu" if family == "torch" else device)).set_state(state)
    if not fits and family == "python":
        live = random.Random(0)
    elif not fits:
        bits = {name: getattr(np.random, name) for name in _BIT_GENERATORS}[state["bit_generator"]](0)
        live = (np.random.RandomState if family == "RandomState" else np.random.Generator)(bits)
    set_state(live, state)
    return live
