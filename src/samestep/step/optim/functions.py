"""Describes a schedule's function, such as LambdaLR's, without calling it: its code, and what that reads."""

import dis
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from samestep.runtime.objects.members import closure, defaults
from samestep.runtime.objects.origin import is_users_module

# Bytecode differs between versions of Python, so only those of one version are compared.
CODE = f"code (Python {sys.version_info.major}.{sys.version_info.minor})"
# What follows it in a text is only shown, not compared.
SHOWN = "\0"
_DEEPEST = 4


def is_function(value: object) -> bool:
    return isinstance(value, FunctionType | MethodType | partial) or (
        callable(value) and not isinstance(value, type) and is_users_module(type(value).__module__)
    )


def parts_of_function(function: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The names and values of what decides its result. The value for `CODE` is a text."""
    given: dict[str, Any] = {}
    if isinstance(function, partial):
        given = {f"argument {at}": value for at, value in enumerate(function.args)} | function.keywords
        function = function.func
    if is_function(function) and not isinstance(function, FunctionType | MethodType):
        function = function.__call__
    if isinstance(function, MethodType):
        given, function = given | {"self": function.__self__}, function.__func__
    if not isinstance(function, FunctionType) or depth > _DEEPEST:
        return
    text, global_names, words = _read(function.__code__, function.__doc__)
    yield CODE, text
    for name, value in (_variables(function, global_names) | given).items():
        for place, part in _used_parts(name, value, words):
            if name != "self" and is_function(part) and part is not function:
                yield from ((f"{place}'s {key}", item) for key, item in parts_of_function(part, depth + 1))
            elif not (isinstance(part, list) and "append" in words):  # That would be a log.
                yield place, part


def _variables(function: FunctionType, global_names: frozenset[str]) -> dict[str, Any]:
    found = defaults(function) | closure(function)
    if is_users_module(function.__module__):
        found |= {
            name: function.__globals__[name] for name in sorted(global_names & function.__globals__.keys())
        }
    return found


def _used_parts(name: str, value: Any, words: frozenset[object], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Of a config, only the entries that the code names."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        entries = value
    elif isinstance(value, ModuleType) and not is_users_module(value.__name__):
        return
    elif hasattr(value, "__dict__") and (name == "self" or not is_function(value)) and vars(value):
        entries = vars(value)
    else:
        yield name, value
        return
    for key in sorted(words.intersection(entries), key=str) if depth < _DEEPEST else ():
        yield from _used_parts(f"{name}.{key}", entries[key], words, depth + 1)


@lru_cache(maxsize=256)
def _read(code: CodeType, docstring: str | None) -> tuple[str, frozenset[str], frozenset[object]]:
    """Its digest and source, the globals that it reads, and every name and text in it."""
    instructions = list(_instructions(code))
    program = repr([(operation, None if value == docstring else value) for operation, value in instructions])
    try:
        source = " ".join(inspect.getsource(code).split())
    except Exception:  # There is no file, or it has changed.
        source = f"{code.co_name} with {[v for op, v in instructions if op == 'LOAD_CONST']}"
    digest = hashlib.sha256(program.encode()).hexdigest()[:8]
    return (
        f"{digest}{SHOWN} `{source[:120]}`",
        frozenset(value for operation, value in instructions if operation == "LOAD_GLOBAL"),
        frozenset(value for _, value in instructions if isinstance(value, str)),
    )


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Less what renaming an argument or moving the function would change."""
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if isinstance(value, CodeType):
            yield from _instructions(value)
        elif "FAST" in instruction.opname:
            yield instruction.opname, instruction.arg
        else:
            yield instruction.opname, sorted(map(repr, value)) if isinstance(value, frozenset) else value
