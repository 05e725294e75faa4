"""The classes that an optimizer's own code refers to, and so may make objects of."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any


def classes_named_by(roots: Iterable[object], packages: Collection[str]) -> set[type]:
    """It follows names through these packages' classes and functions, and runs none of them."""
    seen: dict[int, object] = {}
    pending = list(roots)
    modules = {name: each for name, each in list(sys.modules.items()) if name.partition(".")[0] in packages}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            pending += _referred_to_by(value, packages, modules)
    return {value for value in seen.values() if isinstance(value, type)}


def _referred_to_by(
    value: Any, packages: Collection[str], modules: Mapping[str, ModuleType]
) -> Iterator[object]:
    def is_own(module: object) -> bool:
        return str(module).partition(".")[0] in packages

    if isinstance(value, FunctionType):
        yield vars(value).get("__wrapped__")
        if is_own(value.__module__):
            yield from (value.__defaults__, value.__kwdefaults__, *_cells(value))
            names, tables = set(_names(value.__code__)), [value.__globals__]
            # For `module.Class`, and for an import inside the function.
            homes = {each for each in modules if _is_among(each, names)}
            homes |= {m.__name__ for m in map(tables[0].get, names) if type(m) is ModuleType}
            tables += [vars(modules[home]) for home in homes & modules.keys()]
            yield from (table.get(name) for table in tables for name in names)
    elif isinstance(value, type):
        if is_own(value.__module__):
            yield from (*value.__bases__, *vars(value).values())
    elif isinstance(value, MethodType | staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, partial):
        yield value.func
    elif isinstance(value, property):
        yield value.fget
    elif type(value) in (dict, list, tuple):  # Such as a table of projectors by name.
        yield from filter(callable, value.values() if type(value) is dict else value)
    else:
        yield type(value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _cells(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has no value yet.
            continue


def _is_among(module: str, names: Collection[str]) -> bool:
    """A relative import names only the last parts."""
    parts = module.split(".")
    return any(".".join(parts[start:]) in names for start in range(len(parts)))
