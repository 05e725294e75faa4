"""What a loop's source shows: a count of batches that decides its length, loss or rates, and its sums."""

import ast
import linecache
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from inspect import CO_GENERATOR
from types import CodeType, FrameType
from typing import Any, NamedTuple

from samestep.runtime.objects.members import locals_of
from samestep.runtime.objects.origin import users_frames

_Loop = ast.For | ast.While
# With the conditions that it is under.
_Statement = tuple[ast.stmt, tuple[ast.expr, ...]]
_SYNC = ("sync_gradients", "end_of_dataloader")
_RANGES = ("range", "trange")
_RATE = re.compile(r"(\S*group\S*|p?g)(\['lr'\] \S?= |\.update\(lr=)")
_FAR_AHEAD = 10**8


class _Use(NamedTuple):
    words: str
    # Code that tells whether it can happen in this run. An option may have turned it off.
    guards: list[CodeType]


def counted_batches(frame: FrameType) -> str | None:
    """What the loop that is taking a batch does by its count. Without source, nothing is found."""
    for each in users_frames(frame):
        if not each.f_code.co_flags & CO_GENERATOR:
            uses = _uses(each.f_code, each.f_lineno)
            variables = each.f_globals | (locals_of(each) or {}) if uses else {}
            return next((use.words for use in uses if all(_may_hold(g, variables) for g in use.guards)), None)
    return None


def _may_hold(guard: CodeType, variables: dict[str, Any]) -> bool:
    with suppress(Exception):
        return bool(eval(guard, variables))  # The script's own condition, which calls nothing.
    return True


@lru_cache(64)
def _uses(code: CodeType, line: int) -> list[_Use]:
    if (loop := _loop_at(code, line)) is None:
        return []
    body = list(_statements(loop.body, ()))
    leaves = any(isinstance(node, ast.Break | ast.Return) for node, _ in body)
    if isinstance(loop, ast.For) and _calls(loop.iter, "islice", *_RANGES * (not leaves)):
        return [_Use(f"takes a set number of batches, in line {loop.lineno}", [])]
    if isinstance(loop, ast.While):
        body.append((ast.Break(lineno=loop.lineno), (ast.UnaryOp(ast.Not(), loop.test),)))
    (counts, data), uses = _sources(loop, body), []
    changing = {ast.unparse(target) for node, _ in body for target, _ in _assignments(node)} | data
    for node, tests in body:
        reasons = (*tests, *([] if isinstance(node, ast.Return) else [node]))
        if (verb := _verb(node)) and (names := counts & {n for each in reasons for n in _inputs(each, data)}):
            words = f"{verb} by `{min(names)}`, which follows its count of batches, in line {node.lineno}"
            uses.append(_Use(words, [g for test in tests for g in _guards(test, counts, changing - counts)]))
        for target, value in _assignments(node):
            name, is_count = ast.unparse(target), bool(counts & set(_inputs(value, data)))
            counts = counts | {name} if is_count else counts - {name}
            data |= {name} if data & _names(value) or _calls(value, "next") else set()
    return uses


def summed_in(frame: FrameType) -> frozenset[str]:
    """What the `for` loop there adds to, unless it also collects items, which that may count."""
    return _summed(frame.f_code, frame.f_lineno)


@lru_cache(64)
def _summed(code: CodeType, line: int) -> frozenset[str]:
    if not isinstance(loop := _loop_at(code, line), ast.For) or _calls(loop, "append", "extend", "cat"):
        return frozenset()
    sums = (node.target for node in ast.walk(loop) if isinstance(node, ast.AugAssign))
    return frozenset(map(ast.unparse, sums))


def _loop_at(code: CodeType, line: int) -> _Loop | None:
    """The one that takes a batch in that line, in its header or with `next`."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # The file has been edited since.
        return None
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and code.co_firstlineno <= node.lineno <= line <= (node.end_lineno or 0)
    ]
    if not around or not (isinstance(around[-1], ast.For) or _calls(around[-1], "next")):
        return None
    return next((node for node in reversed(around) if isinstance(node, _Loop)), None)


def _verb(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Break | ast.Return):
        return "ends"
    if _RATE.match(ast.unparse(node)):
        return "sets a learning rate"
    return "computes its loss" if _calls(node, "backward") else None


def _sources(loop: _Loop, body: list[_Statement]) -> tuple[set[str], set[str]]:
    """What goes up by one with each batch, and what holds the batch."""
    counts, data = set[str](), set[str]()
    if isinstance(loop, ast.For):
        first = loop.target.elts[0] if isinstance(loop.target, ast.Tuple) else loop.target
        counts = _names(first) if _counts_first(loop.iter) else set()
        data = _names(loop.target) - counts
    for node, tests in body:
        if isinstance(node, ast.Continue) and any(name.endswith(_SYNC) for t in tests for name in _names(t)):
            break
        for target, value in () if tests else _assignments(node):
            counts |= {name} if ast.unparse(value) == f"{(name := ast.unparse(target))} + 1" else set()
    return counts, data


def _counts_first(header: ast.expr) -> bool:
    """Whether the first of its items is the count, also through `zip` or a progress bar."""
    if not isinstance(header, ast.Call):
        return False
    return _name_of(header) in ("enumerate", "count", *_RANGES) or any(map(_counts_first, header.args[:1]))


def _inputs(node: ast.AST, data: set[str]) -> Iterator[str]:
    """A function that gets the batch and the count may want the count for its log alone."""
    if isinstance(node, ast.Name | ast.Attribute):
        yield ast.unparse(node)
    gets_batch = isinstance(node, ast.Call) and _name_of(node) != "backward" and data & _names(node)
    for child in ast.iter_child_nodes(node):
        yield from _inputs(child, data) if not gets_batch or data & _names(child) else ()


def _guards(test: ast.expr, counts: set[str], changing: set[str]) -> Iterator[CodeType]:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        yield from (guard for each in test.values for guard in _guards(each, counts, changing))
        return
    if isinstance(test, ast.Compare) and ast.unparse(test.left) in counts:
        bound = ast.unparse(test.comparators[0])
        if isinstance(test.ops[0], ast.Gt | ast.GtE | ast.Eq):
            least = "0 <=" if isinstance(test.ops[0], ast.Eq) else ""
            test = ast.parse(f"({bound}) != None and {least} ({bound}) < {_FAR_AHEAD}", mode="eval").body
    names = _names(test)
    is_fixed = names.isdisjoint(counts | changing) and not any(name.endswith(_SYNC) for name in names)
    if is_fixed and not any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(test)):
        yield compile(ast.unparse(test), "<condition>", "eval")


def _statements(block: list[ast.stmt], tests: tuple[ast.expr, ...]) -> Iterator[_Statement]:
    """The simple ones. An inner loop's `break` is left out."""
    for node in block:
        if isinstance(node, ast.If):
            yield from _statements(node.body, (*tests, node.test))
            yield from _statements(node.orelse, (*tests, ast.UnaryOp(ast.Not(), node.test)))
        elif isinstance(node, ast.With | ast.Try):
            yield from _statements(node.body, tests)
        elif isinstance(node, _Loop):
            if isinstance(node, ast.For):
                yield ast.Assign([node.target], node.iter, lineno=node.lineno), (*tests, ast.Constant(True))
            inner = _statements(node.body, (*tests, ast.Constant(True)))
            yield from (each for each in inner if not isinstance(each[0], ast.Break))
        elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node, tests


def _assignments(node: ast.stmt) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target with its value."""
    if isinstance(node, ast.AugAssign):
        yield node.target, ast.BinOp(node.target, node.op, node.value)
    for target in node.targets if isinstance(node, ast.Assign) else ():
        assert isinstance(node, ast.Assign)
        targets = target.elts if isinstance(target, ast.Tuple) else [target]
        is_paired = isinstance(node.value, ast.Tuple) and len(node.value.elts) == len(targets) > 1
        yield from zip(targets, node.value.elts if is_paired else [node.value] * len(targets), strict=True)  # type: ignore[attr-defined]


def _names(node: ast.AST) -> set[str]:
    return {ast.unparse(each) for each in ast.walk(node) if isinstance(each, ast.Name | ast.Attribute)}


def _calls(node: ast.AST, *names: str) -> bool:
    return any(isinstance(each, ast.Call) and _name_of(each) in names for each in ast.walk(node))


def _name_of(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
