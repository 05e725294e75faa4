"""The objects that a function, a dataset or a module can get at, each under a name that a user would know."""

import dis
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
from itertools import islice, pairwise
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.runtime.rng.generators import is_generator

# Submodules count towards neither limit.
MAX_DEPTH = 8
MAX_OBJECTS = 5000
# Of a list or a dict. A longer one is data.
MAX_ITEMS = 64

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_TABLES = ("_parameters", "_buffers", "_modules", *_HOOKS)
MODULE_MACHINERY = frozenset(vars(nn.Module()))
_LEAVES = (type(None), int, float, complex, str, bytes, np.generic, np.ndarray, torch.Tensor, torch.dtype)
_CONTAINERS = (dict, list, tuple, deque, set)
_OURS = ("runtime", "loading", "step", "checkpoint", "diagnose", "trainer", "scaler", "hf")
_MACHINERY = (
    *(f"samestep.{part}." for part in _OURS),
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


def reachable(
    roots: Mapping[str, object], *, services: bool = False, most_items: int | None = MAX_ITEMS
) -> dict[str, Any]:
    """Each object once, by its shortest path. No property or other code of the user's is run.

    Without `services`, it leaves out libraries' objects that may work on other threads, such as loggers.
    """
    found: dict[str, Any] = {}
    seen: set[int] = set()
    pending = deque((path, value, 0) for path, value in roots.items())
    budget = MAX_OBJECTS
    while pending:
        path, value, depth = pending.popleft()
        if id(value) in seen or issubclass(type(value), _LEAVES):
            continue
        seen.add(id(value))
        is_module = issubclass(type(value), nn.Module)
        if not is_module and ((not services and _is_service(value)) or (budget := budget - 1) < 0):
            continue
        while path in found:
            path += "'"
        found[path] = value
        if is_module:
            # First, so that a submodule goes by its own name and not by that of a reference to it.
            children = reversed(vars(value).get("_modules", {}).items())
            pending.extendleft((f"{path}.{name}", child, depth) for name, child in children)
        if depth < MAX_DEPTH:
            pending.extend((name, child, depth + 1) for name, child in _children(path, value, most_items))
    return found


def is_open(value: object) -> bool:
    """Whether it has attributes to look at. Python's own objects and training's machinery have none."""
    kind: Any = type(value)
    return _is_open(kind)


def attributes(value: object) -> dict[str, Any]:
    if not is_open(value):
        return slots(value)
    own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    if issubclass(type(value), nn.Module):
        return {name: item for name, item in own.items() if name not in MODULE_MACHINERY}
    return dict(own)


def slots(value: object) -> dict[str, Any]:
    """Of an object of the user's that keeps its attributes in `__slots__`."""
    found = {}
    kind: Any = type(value)
    for name, member in _slots_of(kind):
        with suppress(AttributeError):
            found[name] = member.__get__(value)
    return found


def cells(function: FunctionType) -> dict[str, CellType]:
    if f"{function.__module__}.".startswith(_MACHINERY):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def globals_of(function: FunctionType) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """For a function of the user's: its globals and those of the user's modules there, with what it names."""
    if is_users(function.__code__.co_filename) and not f"{function.__module__}.".startswith(_MACHINERY):
        names, known = names_in(function.__code__), function.__globals__
        yield known, names
        for value in map(known.get, names):
            if type(value) is ModuleType and _is_users_module(value):
                yield vars(value), names


def variables_of_frame(frame: FrameType) -> dict[str, Any]:
    """Those that its code names."""
    code, known = frame.f_code, frame.f_globals | (locals_of(frame) or {})
    named = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *names_in(code))
    return {name: known[name] for name in named if name in known and type(known[name]) is not ModuleType}


def locals_of(frame: FrameType) -> dict[str, Any] | None:
    """None where reading them would change what the frame's own call of `locals()` has returned."""
    code = frame.f_code
    if not code.co_flags & CO_OPTIMIZED or sys.version_info >= (3, 13):
        return dict(frame.f_locals)
    if _calls_locals(code):
        return None
    variables = dict(shared := frame.f_locals)
    shared.clear()  # It would keep a pass's tensors alive.
    return variables


def users_classes(kind: type) -> Iterator[type]:
    return filter(_is_users_class, kind.__mro__)


def is_users(filename: str | None) -> bool:
    return filename is not None and not filename.startswith((*_LIBRARIES, "<frozen "))


def names_in(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if type(each) is CodeType for name in names_in(each))
    return list(dict.fromkeys((*code.co_names, *inner)))


def _children(path: str, value: Any, most_items: int | None) -> Iterator[tuple[str, object]]:
    kind: Any = type(value)
    if kind is FunctionType:
        yield from variables(value).items()
    elif kind in (MethodType, BuiltinMethodType):
        if type(value.__self__) is not ModuleType:
            yield path.rpartition(".")[0] or type(value.__self__).__name__, value.__self__
            yield path, getattr(value, "__func__", None)
    elif issubclass(kind, partial):
        yield from ((path, value.func), (f"{path}.args", value.args), *value.keywords.items())
    elif issubclass(kind, type):
        for base in users_classes(value):
            yield from ((f"{base.__name__}.{name}", item) for name, item in vars(base).items())
    elif kind in (staticmethod, classmethod):
        yield path, value.__func__
    elif issubclass(kind, dict):
        items = enumerate(islice(dict.items(value), most_items))
        yield from ((f"{path}[{key if type(key) in (str, int) else at!r}]", v) for at, (key, v) in items)
    elif kind in (list, tuple, deque):
        yield from ((f"{path}[{at}]", item) for at, item in enumerate(islice(value, most_items)))
    else:
        yield from ((f"{path}.{name}", item) for name, item in attributes(value).items())
        if issubclass(kind, nn.Module):
            yield from ((f"a hook of {path}", hook) for hook in _hooks_of(value))
        if _is_users_class(kind):
            yield kind.__name__, kind


def _hooks_of(module: nn.Module) -> Iterator[object]:
    own = vars(module)
    for table in _HOOKS:
        yield from own.get(table, {}).values()
    for parameter in filter(lambda each: each is not None, own.get("_parameters", {}).values()):
        for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
            yield from (hooks or {}).values()


def variables(function: FunctionType) -> dict[str, Any]:
    """What a function closes over, its defaults and, if it is the user's own, the globals that it names."""
    return dict(_named_by(function))


def _named_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    for table, names in globals_of(function):
        yield from ((name, table[name]) for name in names if name in table)
    for name, cell in cells(function).items():
        with suppress(ValueError):  # Not assigned yet.
            yield name, cell.cell_contents
    code, defaults = function.__code__, function.__defaults__ or ()
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


@lru_cache(4096)
def _slots_of(kind: type) -> list[tuple[str, Any]]:
    own = [base for base in kind.__mro__ if "__slots__" in vars(base) and _is_written_by_user(base)]
    return [(n, item) for base in own for n, item in vars(base).items() if type(item) is MemberDescriptorType]


@lru_cache(256)
def _calls_locals(code: CodeType) -> bool:
    """`vars(args)` does not."""
    steps = pairwise(dis.get_instructions(code)) if {"locals", "vars"}.intersection(code.co_names) else ()
    return any(
        load.argval in ("locals", "vars") and "CALL" in call.opname and not call.arg for load, call in steps
    )


def _is_service(value: object) -> bool:
    """A library's object that is not called and holds more than data, as a meter does not."""
    if callable(value) or any(users_classes(type(value))):
        return False
    data = (*_LEAVES, *_CONTAINERS, torch.device, nn.Module)
    return not all(issubclass(type(item), data) or is_generator(item) for item in attributes(value).values())


def _is_users_module(module: ModuleType) -> bool:
    return is_users(vars(module).get("__file__")) and module.__name__.partition(".")[0] != "samestep"


@lru_cache(4096)
def _is_open(kind: type) -> bool:
    if not kind.__dictoffset__ or issubclass(kind, type | torch.optim.Optimizer):
        return False
    home = str(kind.__module__)
    is_pythons = home.partition(".")[0] in sys.stdlib_module_names
    return kind in (SimpleNamespace, Namespace) or not (is_pythons or f"{home}.".startswith(_MACHINERY))


@lru_cache(4096)
def _is_users_class(kind: type) -> bool:
    return _is_open(kind) and _is_written_by_user(kind)


def _is_written_by_user(kind: type) -> bool:
    """One with no method, such as a dataclass of the script's, goes by its module."""
    files = [item.__code__.co_filename for item in vars(kind).values() if type(item) is FunctionType]
    home: Any = getattr(sys.modules.get(kind.__module__), "__file__", None)
    written = [name for name in files if name != "<string>"] or [home]
    is_ours = kind.__module__.startswith(_MACHINERY)
    return not is_ours and (kind.__module__ == "__main__" or any(map(is_users, written)))
