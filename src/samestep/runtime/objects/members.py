"""The attributes of an object, and the variables of a function or a frame."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from inspect import CO_OPTIMIZED
from itertools import chain, pairwise
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from samestep.runtime.objects.origin import is_machinery, is_open, is_users, is_users_class, is_users_module

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MODULE_TABLES = ("_parameters", "_buffers", "_modules", *_HOOKS)
MODULE_MACHINERY = frozenset(vars(nn.Module()))
if not MODULE_MACHINERY.issuperset(MODULE_TABLES):
    raise ImportError(f"samestep needs nn.Module to have {MODULE_TABLES}. Use a PyTorch that it supports.")


class Names(NamedTuple):
    """Those in a piece of code, and in the functions inside it."""

    globals: tuple[str, ...]
    # With those of attributes and imports.
    code: tuple[str, ...]
    # With the strings that could be a name.
    all: tuple[str, ...]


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


def hooks_of(module: nn.Module) -> Iterator[object]:
    """Its own and its parameters'."""
    own = vars(module)
    for table in _HOOKS:
        yield from own.get(table, {}).values()
    for parameter in filter(lambda each: each is not None, own.get("_parameters", {}).values()):
        for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
            yield from (hooks or {}).values()


def closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return dict(positional) | (function.__kwdefaults__ or {})


def namespaces(function: FunctionType) -> Iterator[tuple[str, dict[str, Any], tuple[str, ...]]]:
    """Of a function of the user's: its globals and the user's modules there, each with what it names."""
    if is_users(function.__code__.co_filename):
        names, known = names_in(function.__code__), function.__globals__
        yield "the globals", known, names.globals
        for name in names.globals:
            if type(module := known.get(name)) is ModuleType and is_users_module(module.__name__):
                yield name, vars(module), names.all


def named_globals(function: FunctionType) -> dict[str, Any]:
    return {name: table[name] for _, table, names in namespaces(function) for name in names if name in table}


def own_variables(function: FunctionType) -> dict[str, Any]:
    """What it closes over, and its defaults."""
    return {} if is_machinery(function.__module__) else closure(function) | defaults(function)


def variables_of_frame(frame: FrameType) -> dict[str, Any]:
    """Those that its code names."""
    code, known = frame.f_code, frame.f_globals | (locals_of(frame) or {})
    named = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *names_in(code).globals)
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


@lru_cache(4096)
def names_in(code: CodeType) -> Names:
    operations = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME", "STORE_NAME")
    variables = tuple(each.argval for each in dis.get_instructions(code) if each.opname in operations)
    strings = (each for each in code.co_consts if type(each) is str and each.isidentifier())
    own = Names(variables, code.co_names, (*code.co_names, *strings))
    inner = (names_in(each) for each in code.co_consts if type(each) is CodeType)
    return Names(*(tuple(dict.fromkeys(chain(*field))) for field in zip(own, *inner, strict=True)))


@lru_cache(4096)
def _slots_of(kind: type) -> list[tuple[str, Any]]:
    own = [base for base in kind.__mro__ if "__slots__" in vars(base) and is_users_class(base)]
    return [(n, item) for base in own for n, item in vars(base).items() if type(item) is MemberDescriptorType]


@lru_cache(256)
def _calls_locals(code: CodeType) -> bool:
    """`vars(args)` does not."""
    steps = pairwise(dis.get_instructions(code)) if {"locals", "vars"}.intersection(code.co_names) else ()
    return any(
        load.argval in ("locals", "vars") and "CALL" in call.opname and not call.arg for load, call in steps
    )
