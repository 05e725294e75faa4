"""The attributes that a step's source does more with than append to, such as a cache or a ring buffer."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType

from samestep.lightning.library import is_lightnings
from samestep.runtime.objects.members import names_in

_ADDING = ("append", "extend")


@lru_cache(64)
def attributes_read(step: str, kinds: tuple[type, ...]) -> frozenset[str]:
    """By the method `step`, and by the methods of those classes that it may call."""
    names, functions = [step, "forward", "__call__", "__len__", "__getitem__"], dict[FunctionType, None]()
    for name in names:
        for kind in (base for each in kinds for base in each.__mro__ if not _is_librarys(base)):
            method = vars(kind).get(name)
            method = inspect.unwrap(getattr(method, "fget", method))  # type: ignore[arg-type]
            if type(method) is FunctionType and method not in functions:
                functions[method] = None
                names += names_in(method.__code__).code
    return frozenset(name for function in functions for name in _read_in(function))


def _is_librarys(kind: type) -> bool:
    return is_lightnings(kind) or kind.__module__.startswith("torch.")


def _read_in(function: FunctionType) -> Iterator[str]:
    with suppress(OSError, SyntaxError):
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        spared = {each for node in nodes for each in _only_added_to(node)}
        loaded = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load))
        used = {node.id for node in loaded if node not in spared}
        for node in nodes:  # Under another name.
            if isinstance(node, ast.Assign) and all(
                getattr(each, "id", "") not in {*used, ""} for each in node.targets
            ):
                spared.update(_holders(node.value))
        yield from (node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in spared)


def _only_added_to(node: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Call(func=ast.Attribute(value=holder, attr=name)) if name in _ADDING:
            yield from _holders(holder)
        case ast.AugAssign(
            target=holder,
            op=ast.Add(),
            value=ast.List() | ast.ListComp() | ast.Call(func=ast.Attribute(attr="tolist")),
        ):
            yield from _holders(holder)
        case ast.Assign(targets=[holder], value=ast.List(elts=[])):
            yield from _holders(holder)
        case ast.If(
            test=ast.Compare(ops=[ast.NotIn()], comparators=[holder]),
            body=[ast.Assign(value=ast.List(elts=[]))],
        ):
            yield from _holders(holder)
        case ast.Compare(left=holder, ops=[ast.Is() | ast.IsNot()]):
            yield from _holders(holder)


def _holders(node: ast.AST) -> Iterator[ast.AST]:
    """The attribute or variable in `self.rows[key]` and its like."""
    match node:
        case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner, attr="setdefault")):
            yield from _holders(inner)
        case ast.IfExp(body=one, orelse=other):
            yield from (*_holders(one), *_holders(other))
        case _:
            yield node
