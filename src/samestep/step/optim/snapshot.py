"""An optimizer's belongings as values that a checkpoint can hold, and back.

Plain values stay as they are. Anything else becomes a *mark*: a tuple of "samestep:" and a kind, and then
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

from samestep.step.optim.internals import SEQUENCES, Belongings, attributes, is_atom

Path = tuple[Any, ...]

MISSING: Any = object()
_PREFIX = "samestep:"
_DEEPEST = 20
_FACTORIES = (int, float, list, dict, set)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class Describer:
    """Its tensors are the live ones. What it meets again becomes a reference to the first place.

    Attributes:
        unsaved: The places and types of what a resume would not get back.
    """

    def __init__(self, belongings: Belongings, device: torch.device) -> None:
        self._belongings, self._device = belongings, device
        model = belongings.model
        self._marks = {id(module): _mark("module", name) for name, module in model.named_modules()}
        self._marks |= {id(p): _mark("parameter", name) for name, p in model.named_parameters()}
        self._ids = {id(parameter): name for name, parameter in model.named_parameters()}
        self._alive: list[object] = []  # So that no id is used twice.
        self.unsaved: list[str] = []

    def know(self, value: object, path: Path) -> None:
        self._marks[id(value)] = _mark("same", path)
        self._alive.append(value)

    def describe(self, value: Any, path: Path) -> Any:
        if type(value) is int and value in self._ids:
            return _mark("id", self._ids[value])
        if is_atom(value):
            return value
        if id(value) in self._marks:
            return self._marks[id(value)]
        if isinstance(value, Enum) and self._can_build(type(value)):
            return _mark("enum", *_name_of(type(value)), value.name)
        if len(path) > _DEEPEST or (
            isinstance(value, Tensor) and path[0] != "state" and not _is_plain(value)
        ):
            return self._leave_out(value, path, lost=True)
        if isinstance(value, dict | set | frozenset) and not all(map(self._is_key, value)):
            return self._leave_out(value, path, lost=not self._belongings.was_built(value))
        if isinstance(value, tuple | frozenset | set):
            return self._collection(value, path)
        if isinstance(value, Tensor):
            self.know(value, path)
            usual = value.layout != torch.strided or (value.is_contiguous() and value.device == self._device)
            return value if usual else _mark("tensor", value, value.stride(), value.is_cpu)
        if isinstance(value, np.ndarray) and value.dtype != object:
            self.know(value, path)
            return value
        if isinstance(value, dict | list | deque):
            self.know(value, path)
            return self._mapping(value, path) if isinstance(value, dict) else self._collection(value, path)
        if (state := _generator_state(value)) is not None:
            self.know(value, path)
            return _mark("generator", *state)
        if not isinstance(value, Enum) and self._belongings.opens(value):
            self.know(value, path)
            if not self._belongings.was_built(value) and not self._can_build(type(value)):
                return self._leave_out(value, path, lost=True)
            return _mark("object", *_name_of(type(value)), self.attributes(value, path))
        is_new = not callable(value) and not self._belongings.was_built(value)
        return self._leave_out(value, path, lost=is_new or isinstance(value, Iterator))

    def attributes(self, holder: object, path: Path) -> dict[str, Any]:
        # Mappings come last, since their keys may be tensors that the others hold.
        items = sorted(attributes(holder).items(), key=lambda item: isinstance(item[1], dict))
        return {
            name: self.describe(value, (*path, name))
            for name, value in items
            if not self._belongings.is_as_built(holder, name, value)
        }

    def _collection(self, value: Any, path: Path) -> Any:
        items = [self.describe(item, (*path, at)) for at, item in enumerate(value)]
        if hasattr(value, "_fields"):
            if not self._belongings.was_built(value) and not self._can_build(type(value)):
                return self._leave_out(value, path, lost=True)
            return _mark("named tuple", *_name_of(type(value)), items)
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return next(kind for kind in SEQUENCES if isinstance(value, kind))(items)

    def _mapping(self, value: dict[Any, Any], path: Path) -> dict[Any, Any]:
        described: dict[Any, Any] = {}
        if type(value) in (OrderedDict, Counter):
            described = type(value)()
        elif isinstance(value, defaultdict) and value.default_factory in _FACTORIES:
            described = defaultdict(value.default_factory)
        for key, item in value.items():
            if isinstance(key, Tensor) and id(key) not in self._marks:
                continue  # A parameter that has left the model.
            label = self.describe(key, (*path, "key"))
            described[label] = self.describe(item, (*path, label))
        return described

    def _is_key(self, key: object) -> bool:
        """Whether its description can be hashed."""
        if type(key) in (tuple, frozenset):
            return all(map(self._is_key, key))  # type: ignore[call-overload]
        return is_atom(key) or isinstance(key, Tensor | Enum) or id(key) in self._marks

    def _can_build(self, kind: type) -> bool:
        return self._belongings.classes.get(_name_of(kind)) is kind

    def _leave_out(self, value: object, path: Path, *, lost: bool) -> Any:
        if lost:
            place = ".".join(str(part[-1] if isinstance(part, tuple) else part) for part in path)
            self.unsaved.append(f"a {type(value).__name__} at {place}")
        return _mark("as built")


class Restorer:
    """Fills the live containers, tensors and objects where it can, so that whatever shares them follows."""

    def __init__(self, belongings: Belongings, device: torch.device, fresh: Collection[str]) -> None:
        """Where `fresh` names any parameters, what the script built for them stays."""
        self._belongings, self._device = belongings, device
        self._modules = dict(belongings.model.named_modules())
        self._parameters = dict(belongings.model.named_parameters())
        self._fresh = {id(self._parameters[name]) for name in fresh if name in self._parameters}
        self._made: dict[Path, Any] = {}
        self._filled = {id(each): each for each in (*self._modules.values(), *self._parameters.values())}
        self._weights = {_memory(parameter) for parameter in self._parameters.values()}

    def know(self, value: Any, path: Path) -> Any:
        self._made[path] = self._filled[id(value)] = value
        return value

    def restore(self, saved: Any, live: Any, path: Path) -> Any:
        """The value to put where `live` is. Either may be `MISSING`."""
        if type(saved) is tuple and saved and isinstance(saved[0], str) and saved[0].startswith(_PREFIX):
            return self._marked(saved[0].removeprefix(_PREFIX), saved[1:], live, path)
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
        for name, described in saved.items():
            if name in ("__class__", "__dict__"):
                raise ValueError(f"The optimizer's state would replace an object's {name}.")
            if (value := self.restore(described, live.get(name, MISSING), (*path, name))) is not MISSING:
                object.__setattr__(holder, name, value)

    def _marked(self, kind: str, fields: Any, live: Any, path: Path) -> Any:
        mark: Any = kind, *fields
        match mark:
            case "parameter", name:
                return self._parameters.get(name, MISSING)
            case "id", name:
                return id(self._parameters[name]) if name in self._parameters else MISSING
            case "module", name:
                return self._modules.get(name, MISSING)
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
                return live if items is MISSING else tuple.__new__(self._class(module, name, live), items)
            case "object", module, name, described:
                if not self._is_free(live, object) or type(live).__qualname__ != name:
                    if live is not MISSING and (module, name) not in self._belongings.classes:
                        return live  # The script now builds something else there.
                    cls = self._class(module, name, live)
                    live = cls() if cls.__module__ == "types" else object.__new__(cls)
                self.attributes(described, self.know(live, path), path)
        return live

    def _class(self, module: str, name: str, live: object) -> Any:
        kind = type(live) if type(live).__qualname__ == name else self._belongings.classes.get((module, name))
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
            key = self.restore(label, MISSING, (*path, "key"))
            if key is not MISSING and id(key) not in self._fresh:
                value = self.restore(item, before.get(key, MISSING), (*path, label))
                if value is not MISSING:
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
            self.restore(item, before[at] if at < len(before) else MISSING, (*path, at))
            for at, item in enumerate(saved)
        ]
        if any(item is MISSING for item in items):
            return live
        if kind not in (list, deque):
            return kind(items)
        made.clear()
        made.extend(items)
        return made

    def _is_free(self, live: object, kind: type) -> bool:
        """What the script built as one thing may have become two, of which only one can fill it."""
        return live is not MISSING and isinstance(live, kind) and id(live) not in self._filled


def _mark(kind: str, *fields: object) -> tuple[Any, ...]:
    return (_PREFIX + kind, *fields)


def _is_plain(tensor: Tensor) -> bool:
    is_usual = (
        tensor.layout in (torch.strided, torch.sparse_coo) and not tensor.is_meta and not tensor.is_quantized
    )
    return is_usual and type(tensor) in (Tensor, torch.nn.Parameter)


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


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
        generator = live if fits else torch.Generator("cpu" if family == "torch" else device)
        generator.set_state(state)
    elif family == "python":
        generator = live if fits else random.Random(0)
        generator.setstate(state)
    else:
        bits = {name: getattr(np.random, name) for name in _BIT_GENERATORS}[state["bit_generator"]](0)
        if family == "RandomState":
            generator = live if fits else np.random.RandomState(bits)
            generator.set_state(state)
        else:
            generator = live if fits else np.random.Generator(bits)
            generator.bit_generator.state = state
    return generator
