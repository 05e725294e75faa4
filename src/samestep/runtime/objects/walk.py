"""The objects that a function, a dataset or a module can get at, each under a name that a user would know.

These names key users' generators and stand in checkpoints, so they must not change.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.runtime.objects.members import attributes, hooks_of, named_globals, own_variables
from samestep.runtime.objects.origin import users_classes
from samestep.runtime.rng.generators import is_generator

# Submodules count towards neither limit.
MAX_DEPTH = 8
MAX_OBJECTS = 5000
# Of a list or a dict. A longer one is data.
MAX_ITEMS = 64

_ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype)
_ARRAYS = (np.ndarray, torch.Tensor)
_SEQUENCES = (list, tuple, deque)
_DATA = (*_ATOMS, *_ARRAYS, *_SEQUENCES, dict, set, torch.device, nn.Module)

Children = Iterable[tuple[str, Any]]


def walk(
    roots: Mapping[str, object], inside: Callable[[str, Any], Children], leaves_out: Callable[[Any], bool]
) -> Iterator[tuple[str, Any, str | None]]:
    """Each object once, with its shortest path and the path of what holds it. Numbers and text are none."""
    paths: set[str] = set()
    seen: set[int] = set()
    pending: deque[tuple[str, Any, str | None, int]] = deque((*root, None, 0) for root in roots.items())
    budget = MAX_OBJECTS
    while pending:
        path, value, holder, depth = pending.popleft()
        if id(value) in seen or issubclass(type(value), _ATOMS):
            continue
        seen.add(id(value))
        is_module = issubclass(type(value), nn.Module)
        if leaves_out(value) or (not is_module and (budget := budget - 1) < 0):
            continue
        while path in paths:
            path += "'"
        paths.add(path)
        yield path, value, holder
        if is_module:
            # First, so that a submodule goes by its own name and not by that of a reference to it.
            submodules = reversed(vars(value).get("_modules", {}).items())
            pending.extendleft((f"{path}.{name}", child, path, depth) for name, child in submodules)
        if depth < MAX_DEPTH:
            pending.extend((name, child, path, depth + 1) for name, child in inside(path, value))


def children(path: str, value: Any, most_items: int | None = MAX_ITEMS, *, exact: bool = False) -> Children:
    """What it holds, by path. Unless `exact`, a variable goes by its own name, which others may share."""
    kind = type(value)
    if kind is FunctionType:
        yield from named_globals(value).items()
        yield from ((f"{path}().{n}" if exact else n, item) for n, item in own_variables(value).items())
    elif kind in (MethodType, BuiltinMethodType):
        if type(owner := value.__self__) is not ModuleType:
            yield f"{path}.__self__" if exact else path.rpartition(".")[0] or type(owner).__name__, owner
            yield path, getattr(value, "__func__", None)
    elif kind in (staticmethod, classmethod, property):
        yield path, value.fget if kind is property else value.__func__
    elif issubclass(kind, partial):
        yield from ((path, value.func), (f"{path}.args", value.args), *value.keywords.items())
    elif issubclass(kind, type):
        bases = users_classes(value)
        yield from ((f"{path}.{name}", item) for name, item in vars(value).items() if value in bases)
        yield from ((base.__name__, base) for base in bases)
    else:
        for at, (key, item) in enumerate(islice(items_of(value), most_items)):
            yield f"{path}[{key if type(key) in (str, int) else at!r}]", item
        yield from [
            (f"{path}.{n}", item) for n, item in attributes(value).items() if type(item) not in _ATOMS
        ]
        if issubclass(kind, nn.Module):
            yield from ((f"a hook of {path}", hook) for hook in hooks_of(value))
        if users_classes(kind):
            yield kind.__name__, kind


def items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """Of a dict or a sequence, by key or position. Anything else has none."""
    if issubclass(kind := type(value), dict):
        return dict.items(value)
    for base in _SEQUENCES:
        if issubclass(kind, base):
            return enumerate(base.__iter__(value))
    return ()


def reachable(
    roots: Mapping[str, object], *, services: bool = False, most_items: int | None = MAX_ITEMS
) -> dict[str, Any]:
    """By path, but for arrays and tensors.

    Without `services`, it leaves out libraries' objects that may work on other threads, such as loggers.
    """

    def leaves_out(value: object) -> bool:
        return issubclass(type(value), _ARRAYS) or (not services and is_service(value))

    found = walk(roots, partial(children, most_items=most_items), leaves_out)
    return {path: value for path, value, _ in found}


def is_service(value: object) -> bool:
    """A library's object that is not called and holds more than data, as a meter does not."""
    if callable(value) or issubclass(type(value), _DATA) or users_classes(type(value)):
        return False
    return not all(issubclass(type(item), _DATA) or is_generator(item) for item in attributes(value).values())
