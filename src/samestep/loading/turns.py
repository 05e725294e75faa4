"""Which turn the script's `for` loops are in, as read from its frames."""

import dis
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

from samestep.runtime.reach import is_users, locals_of

# A frame's code, and the instruction that it is at.
Spot = tuple[CodeType, int]


class Turn(NamedTuple):
    # Of the loops' variables, where they are numbers or strings.
    values: list[Any]
    # The whole numbers that the `for` statements name, such as the ends of a range.
    bounds: list[int | None]
    # The attributes that the rest of the turn sets, and the methods that it calls.
    rest: frozenset[str]
    # Whether a `for` statement has a minus in it.
    subtracts: bool = False


class _Loop(NamedTuple):
    start: int
    stop: int
    variables: list[str]
    # Each a variable, and the attributes taken of it.
    bounds: list[list[str]]
    subtracts: bool


def spots(frame: FrameType | None) -> list[Spot]:
    return [(each.f_code, each.f_lasti) for each in _users_frames(frame)]


def turn_at(frame: FrameType, outside: Collection[Spot]) -> Turn | None:
    """Of the loops around `frame`, less those that also hold one of `outside`. None if they count nothing."""
    values: list[Any] = []
    bounds: list[int | None] = []
    rest: set[str] = set()
    subtracts = False
    for each in _users_frames(frame):
        code, at = each.f_code, each.f_lasti
        earlier = [place for other, place in outside if other is code]
        loops = [
            loop
            for loop in _loops(code)
            if loop.start < at < loop.stop and not any(loop.start < place < loop.stop for place in earlier)
        ]
        known = each.f_globals | (locals_of(each) or {}) if loops else {}
        for loop in loops:
            values += (v for name in loop.variables if type(v := known.get(name)) in (int, float, str))
            bounds += (_whole(known, *names) for names in loop.bounds)
            subtracts |= loop.subtracts
            rest.update(_rest(code, at, loop.stop))
    return Turn(values, bounds, frozenset(rest), subtracts) if values else None


def _users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if (
            is_users(frame.f_code.co_filename)
            and frame.f_globals.get("__name__", "").split(".")[0] != "samestep"
        ):
            yield frame
        frame = frame.f_back


@lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(256)
def _loops(code: CodeType) -> list[_Loop]:
    steps, loops = _instructions(code), []
    for at, loop in enumerate(steps):
        if loop.opname != "FOR_ITER":
            continue
        stores = takewhile(lambda each: each.opname.startswith(("STORE", "UNPACK")), steps[at + 1 :])
        variables = [
            name for each in stores if each.opname.startswith("STORE") for name in _names(each, "STORE")
        ]
        line = _line(loop)
        header = list(takewhile(lambda each: _line(each) >= line, steps[at - 1 :: -1]))  # noqa: B023
        bounds: list[list[str]] = []
        for each in reversed(header):
            if each.opname == "LOAD_ATTR" and bounds:
                bounds[-1].append(each.argval)
            elif each.opname.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")):
                bounds += ([name] for name in _names(each, "LOAD"))
        subtracts = any(each.opname == "BINARY_OP" and each.argrepr == "-" for each in header)
        loops.append(_Loop(loop.offset, loop.argval, variables, bounds, subtracts))
    return loops


def _names(instruction: dis.Instruction, action: str) -> list[str]:
    """From Python 3.13 on, one instruction may do for two."""
    if isinstance(instruction.argval, str):
        return [instruction.argval]
    return list(instruction.argval or ())[: instruction.opname.count(action)]


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _whole(known: dict[str, Any], name: str, *attributes: str) -> int | None:
    with suppress(Exception):
        if type(value := reduce(getattr, attributes, known[name])) is int:
            return value
    return None


@lru_cache(256)
def _rest(code: CodeType, at: int, stop: int) -> frozenset[str]:
    """After the statement that is at `at`, which may be the loop over the batches."""
    steps = _instructions(code)
    line = _line([each for each in steps if each.offset <= at][-1])
    ends = (
        each.argval
        for each in steps
        if each.opname == "FOR_ITER" and each.offset >= at and _line(each) == line
    )
    start = next(ends, at)
    return frozenset(
        each.argval
        for each in steps
        if start <= each.offset < stop and (each.opname == "STORE_ATTR" or _loads_a_method(each))
    )


def _loads_a_method(instruction: dis.Instruction) -> bool:
    if sys.version_info < (3, 12):
        return instruction.opname == "LOAD_METHOD"
    return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)
