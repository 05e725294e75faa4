"""The objects that a function, a dataset or a module can get at, each under a name that a user would know."""

import os
import site
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from inspect import CO_OPTIMIZED
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

# Submodules count towards neither limit.
MAX_DEPTH = 8
MAX_OBJECTS = 5000
# Of a list or a dict. A longer one is data.
MAX_ITEMS = 64

_LEAVES = (type(None), int, float, complex, str, bytes, np.generic, np.ndarray, torch.Tensor, torch.dtype)
_MODULE_MACHINERY = frozenset(vars(nn.Module()))
_MACHINERY = (
    *(f"samestep.{part}." for part in ("runtime", "loading", "step", "checkpoint", "trainer", "scaler")),
    *("torch.optim.", "torch._dynamo.", "torch.distributed.", "torch.utils.data.dataloader"),
)
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        # A cluster's environment modules put each library's own on the path.
        *(folder for folder in sys.path if os.path.basename(os.path.normpath(folder)) == "site-packages"),
    )
)


def reachable(roots: Mapping[str, object]) -> dict[str, Any]:
    """Each object once, by its shortest path. No property or other code of the user's is run."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    pending = deque((path, value, 0) for path, value in roots.items())
    budget = MAX_OBJECTS
    while pending:
        path, value, depth = pending.popleft()
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        is_module = issubclass(type(value), nn.Module)
        if not is_module and (budget := budget - 1) < 0:
            continue
        seen.add(id(value))
        path = path if path not in found else f"{path} ({len(found)})"
        found[path] = value
        if is_module:
            # First, so that a submodule goes by its own name and not by that of a reference to it.
            children = reversed(vars(value).get("_modules", {}).items())
            pending.extendleft((f"{path}.{name}", child, depth) for name, child in children)
        if depth < MAX_DEPTH:
            pending.extend((name, child, depth + 1) for name, child in _children(path, value))
    return found


def attributes(value: object) -> dict[str, Any]:
    """An object's plain attributes. Empty for Python's own objects, and for training's machinery."""
    kind: Any = type(value)
    if not _is_open(kind):
        return {}
    own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    if issubclass(kind, nn.Module):
        return {name: item for name, item in own.items() if name not in _MODULE_MACHINERY}
    return dict(own)


def variables(function: FunctionType) -> dict[str, Any]:
    """What a function closes over and, if it is the user's own, the globals that it names."""
    found = {}
    if is_users(function.__code__.co_filename):
        known = function.__globals__
        found = {name: known[name] for name in names_in(function.__code__) if name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def variables_of_frame(frame: FrameType) -> dict[str, Any]:
    """Those that its code names."""
    code, own = frame.f_code, frame.f_locals
    known = {**frame.f_globals, **own}
    if type(own) is dict and code.co_flags & CO_OPTIMIZED:
        own.clear()  # Before Python 3.13 it is a copy, which would keep this pass's tensors alive.
    named = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *names_in(code))
    return {name: known[name] for name in named if name in known and type(known[name]) is not ModuleType}


def names_in(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if type(constant) is CodeType for name in names_in(constant))
    return list(dict.fromkeys((*code.co_names, *inner)))


def is_users(filename: str | None) -> bool:
    return filename is not None and not filename.startswith((*_LIBRARIES, "<frozen "))


def _children(path: str, value: Any) -> Iterator[tuple[str, object]]:
    kind: Any = type(value)
    if kind is FunctionType:
        if not f"{value.__module__}.".startswith(_MACHINERY):
            yield from _named_by(value)
    elif kind is MethodType:
        yield path.rpartition(".")[0] or type(value.__self__).__name__, value.__self__
        yield path, value.__func__
    elif issubclass(kind, partial):
        yield from ((path, value.func), (f"{path}.args", value.args), *value.keywords.items())
    elif issubclass(kind, type):
        for base in filter(_is_users_class, value.__mro__):
            yield from ((f"{base.__name__}.{name}", item) for name, item in vars(base).items())
    elif kind in (staticmethod, classmethod):
        yield path, value.__func__
    elif issubclass(kind, dict):
        items = islice(dict.items(value), MAX_ITEMS)
        yield from ((f"{path}[{key!r}]", item) for key, item in items if type(key) in (str, int))
    elif kind in (list, tuple, deque):
        yield from ((f"{path}[{at}]", item) for at, item in enumerate(islice(value, MAX_ITEMS)))
    else:
        yield from ((f"{path}.{name}", item) for name, item in attributes(value).items())
        if issubclass(kind, nn.Module):
            for table in ("_forward_pre_hooks", "_forward_hooks"):
                yield from ((f"a hook of {path}", hook) for hook in vars(value).get(table, {}).values())
        if _is_users_class(kind):
            yield kind.__name__, kind


def _named_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    for name, value in variables(function).items():
        if type(value) is not ModuleType:
            yield name, value
        elif is_users(vars(value).get("__file__")):
            inside = vars(value)
            yield from ((f"{name}.{n}", inside[n]) for n in names_in(function.__code__) if n in inside)
    code, defaults = function.__code__, function.__defaults__ or ()
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


@lru_cache(4096)
def _is_open(kind: type) -> bool:
    if not kind.__dictoffset__ or issubclass(kind, type | torch.optim.Optimizer):
        return False
    home = str(kind.__module__)
    is_pythons = home.partition(".")[0] in sys.stdlib_module_names
    return kind in (SimpleNamespace, Namespace) or not (is_pythons or f"{home}.".startswith(_MACHINERY))


@lru_cache(4096)
def _is_users_class(kind: type) -> bool:
    methods = (item for item in vars(kind).values() if type(item) is FunctionType)
    return _is_open(kind) and any(is_users(method.__code__.co_filename) for method in methods)
