"""The classes that an optimizer's own code refers to, and so may make objects of."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from samestep.runtime.objects.members import closure, names_in
from samestep.runtime.objects.origin import package_of


def classes_named_by(roots: Iterable[object], packages: Collection[str]) -> set[type]:
    """It follows names through these packages' classes and functions, and runs none of them."""
    seen: dict[int, object] = {}
    pending = list(roots)
    modules = {name: each for name, each in list(sys.modules.items()) if package_of(name) in packages}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            pending += _referred_to_by(value, packages, modules)
    return {value for value in seen.values() if isinstance(value, type)}


def _referred_to_by(
    value: Any, packages: Collection[str], modules: Mapping[str, ModuleType]
) -> Iterator[object]:
    if isinstance(value, FunctionType):
        yield vars(value).get("__wrapped__")
        if package_of(value.__module__) in packages:
            yield from (value.__defaults__, value.__kwdefaults__, *closure(value).values())
            names, tables = set(names_in(value.__code__).code), [value.__globals__]
            # For `module.Class`, and for an import inside the function.
            homes = {each for each in modules if _is_among(each, names)}
            homes |= {m.__name__ for m in map(tables[0].get, names) if type(m) is ModuleType}
            tables += [vars(modules[home]) for home in homes & modules.keys()]
            yield from (table.get(name) for table in tables for name in names)
    elif isinstance(value, type):
        if package_of(value.__module__) in packages:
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


def _is_among(module: str, names: Collection[str]) -> bool:
    """A relative import names only the last parts."""
    parts = module.split(".")
    return any(".".join(parts[start:]) in names for start in range(len(parts)))
