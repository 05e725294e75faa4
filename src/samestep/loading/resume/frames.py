"""Which turn the script's loops are in, as read from its frames."""

import dis
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, reduce
from itertools import groupby, pairwise, takewhile
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from samestep.runtime.objects.members import locals_of
from samestep.runtime.objects.origin import users_frames

# A frame's code, and the instruction that it is at.
Spot = tuple[CodeType, int]
RATE = "lr"


class Turn(NamedTuple):
    # Of the loops' variables, where they are numbers or strings.
    values: list[Any]
    # The whole numbers that the `for` statements name, such as the ends of a range.
    bounds: list[int | None]
    # The attributes that the rest of the turn sets, the methods that it calls, and `RATE` if it sets that.
    rest: frozenset[str]
    # Whether a `for` statement has a minus in it.
    subtracts: bool
    # The lines that lead to it, which tell two loops in a row apart.
    place: str
    # A checksum of the innermost loop's function, and where in it that loop starts.
    statement: list[int]
    # Whether the turn has set a learning rate by hand on its way here.
    has_set_rate: bool


class _Loop(NamedTuple):
    start: int
    stop: int
    # Each a variable, and the attributes taken of it.
    variables: list[list[str]]
    bounds: list[list[str]]
    subtracts: bool = False
    kinds: tuple[type, ...] = (int, float, str)


def spots(frame: FrameType | None) -> list[Spot]:
    return [(each.f_code, each.f_lasti) for each in users_frames(frame)]


def turn_at(frame: FrameType, outside: Collection[Spot]) -> Turn | None:
    """Of the loops around `frame`, less those that also hold one of `outside`. None if they count nothing."""
    values: list[Any] = []
    bounds: list[int | None] = []
    rest: set[str] = set()
    subtracts, has_set_rate, place = False, False, ""
    statement: list[int] = []
    for each in users_frames(frame):
        code, at = each.f_code, each.f_lasti
        earlier = [offset for other, offset in outside if other is code]
        place += "" if at in earlier else f"{code.co_name}:{each.f_lineno} "
        loops = [
            loop
            for loop in _loops(code)
            if loop.start < at < loop.stop and not any(loop.start < spot < loop.stop for spot in earlier)
        ]
        known = each.f_globals | (locals_of(each) or {}) if loops else {}
        for loop in loops:
            values += (v for path in loop.variables if (v := _read(known, path, loop.kinds)) is not None)
            bounds += (_read(known, path, (int,)) for path in loop.bounds)
            subtracts |= loop.subtracts
            after = _after(code, at)
            rest.update(_touched(code, after, loop.stop), [RATE] * _sets_rate(code, after, loop.stop, known))
            has_set_rate |= _sets_rate(code, loop.start, at, known)
        if loops and not statement:
            statement = [zlib.crc32(code.co_code), max(loop.start for loop in loops)]
    return (
        Turn(values, bounds, frozenset(rest), subtracts, place, statement, has_set_rate) if values else None
    )


@lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(256)
def _loops(code: CodeType) -> list[_Loop]:
    steps = _instructions(code)
    fors = (_for_loop(steps, at) for at, each in enumerate(steps) if each.opname == "FOR_ITER")
    return [*fors, *_while_loops(steps)]


def _for_loop(steps: list[dis.Instruction], at: int) -> _Loop:
    loop, after = steps[at], steps[at + 1 :]
    owner = list(takewhile(lambda each: each.opname.startswith("LOAD"), after))
    if after[len(owner)].opname == "STORE_ATTR":  # As in `for self.epoch in`.
        variables = [[*path, after[len(owner)].argval] for path in _paths(owner)]
    else:
        stores = takewhile(lambda each: each.opname.startswith(("STORE", "UNPACK")), after)
        variables = [[name] for each in stores if "STORE" in each.opname for name in _names(each, "STORE")]
    header = list(takewhile(lambda each: _line(each) >= _line(loop), steps[at - 1 :: -1]))[::-1]
    subtracts = any(each.opname == "BINARY_OP" and each.argrepr == "-" for each in header)
    return _Loop(loop.offset, loop.argval, variables, _paths(header), subtracts)


def _while_loops(steps: list[dis.Instruction]) -> Iterator[_Loop]:
    """Those like `while epoch < n`: a comparison that jumps over a body, which jumps back."""
    back = [each for each in steps if "JUMP_BACKWARD" in each.opname]
    for header, body in pairwise(list(line) for _, line in groupby(steps, _line)):
        test = list(takewhile(lambda each: each.opname != "COMPARE_OP", header))
        stop = next((each.argval for each in header[len(test) :] if "POP_JUMP" in each.opname), 0)
        start = body[0].offset
        if any(header[0].offset <= each.argval <= start < each.offset < stop for each in back):
            paths = _paths(test)
            yield _Loop(header[-1].offset, stop, paths[:1], paths[1:], kinds=(int,))


def _paths(steps: Iterable[dis.Instruction]) -> list[list[str]]:
    paths: list[list[str]] = []
    for each in steps:
        if each.opname == "LOAD_ATTR" and paths:
            paths[-1].append(each.argval)
        elif each.opname.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")):
            paths += ([name] for name in _names(each, "LOAD"))
    return paths


def _names(instruction: dis.Instruction, action: str) -> list[str]:
    """From Python 3.13 on, one instruction may do for two."""
    if isinstance(instruction.argval, str):
        return [instruction.argval]
    return list(instruction.argval or ())[: instruction.opname.count(action)]


def _line(instruction: dis.Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def _read(known: dict[str, Any], path: list[str], kinds: tuple[type, ...]) -> Any:
    with suppress(Exception):
        value = reduce(getattr, path[1:], known[path[0]])
        if type(value := value.item() if isinstance(value, np.generic) else value) in kinds:
            return value
    return None


@lru_cache(256)
def _after(code: CodeType, at: int) -> int:
    """The end of the statement that is at `at`, which may be the loop over the batches."""
    steps = _instructions(code)
    line = _line([each for each in steps if each.offset <= at][-1])
    ends = (
        each.argval
        for each in steps
        if each.opname == "FOR_ITER" and each.offset >= at and _line(each) == line
    )
    return next(ends, at)


def _sets_rate(code: CodeType, start: int, stop: int, known: dict[str, Any]) -> bool:
    """As `group["lr"] = ...` does, here or in a function that is named here."""
    functions = (known.get(name) for name in _loaded(code, start, stop))
    codes = [each.__code__ for each in functions if type(each) is FunctionType]
    return any(start <= at < stop for at in _rate_stores(code)) or any(map(_rate_stores, codes))


@lru_cache(256)
def _loaded(code: CodeType, start: int, stop: int) -> set[str]:
    return {path[0] for path in _paths(each for each in _instructions(code) if start <= each.offset < stop)}


@lru_cache(256)
def _rate_stores(code: CodeType) -> list[int]:
    steps = _instructions(code)
    lines = {_line(each) for each in steps if each.opname == "LOAD_CONST" and each.argval == RATE}
    return [each.offset for each in steps if each.opname == "STORE_SUBSCR" and _line(each) in lines]


@lru_cache(256)
def _touched(code: CodeType, start: int, stop: int) -> frozenset[str]:
    return frozenset(
        each.argval
        for each in _instructions(code)
        if start <= each.offset < stop and (each.opname == "STORE_ATTR" or _loads_a_method(each))
    )


def _loads_a_method(instruction: dis.Instruction) -> bool:
    if sys.version_info < (3, 12):
        return instruction.opname == "LOAD_METHOD"
    return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)
