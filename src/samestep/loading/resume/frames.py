"""Which iteration the script's loops are in, as read from its frames."""

import zlib
from collections.abc import Collection
from contextlib import suppress
from functools import reduce
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from samestep.loading.resume import bytecode
from samestep.loading.resume.bytecode import RATE
from samestep.runtime.objects.members import locals_of
from samestep.runtime.objects.origin import users_frames

# A frame's code, and the instruction that it is at.
Spot = tuple[CodeType, int]


class Iteration(NamedTuple):
    # Of the loops' variables, where they are numbers or strings.
    values: list[Any]
    # The whole numbers that the `for` statements name, such as the ends of a range.
    bounds: list[int | None]
    # The attributes that the rest of it sets, the methods that it calls, and `RATE` if it sets that.
    rest: frozenset[str]
    # Whether a `for` statement has a minus in it.
    subtracts: bool
    # The lines that lead to it, which tell two loops in a row apart.
    place: str
    # A checksum of the innermost loop's function, and where in it that loop starts.
    statement: list[int]
    # Whether the iteration has set a learning rate by hand on its way here.
    has_set_rate: bool


def spots(frame: FrameType | None) -> list[Spot]:
    return [(each.f_code, each.f_lasti) for each in users_frames(frame)]


def iteration_at(frame: FrameType, outside: Collection[Spot]) -> Iteration | None:
    """Of the loops around `frame`, less those that hold one of `outside`. None if they count nothing."""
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
            for loop in bytecode.loops(code)
            if loop.start < at < loop.stop and not any(loop.start < spot < loop.stop for spot in earlier)
        ]
        known = each.f_globals | (locals_of(each) or {}) if loops else {}
        for loop in loops:
            values += (v for path in loop.variables if (v := _read(known, path, loop.kinds)) is not None)
            bounds += (_read(known, path, (int,)) for path in loop.bounds)
            subtracts |= loop.subtracts
            after = bytecode.statement_end(code, at)
            rest |= bytecode.touched(code, after, loop.stop)
            if _sets_rate(code, after, loop.stop, known):
                rest.add(RATE)
            has_set_rate |= _sets_rate(code, loop.start, at, known)
        if loops and not statement:
            statement = [zlib.crc32(code.co_code), max(loop.start for loop in loops)]
    if not values:
        return None
    return Iteration(values, bounds, frozenset(rest), subtracts, place, statement, has_set_rate)


def epoch_at(frame: FrameType) -> int | None:
    """Of the innermost `for` loop around `frame` whose variable is named for an epoch."""
    for each in users_frames(frame):
        for loop in reversed(bytecode.loops(each.f_code)):
            paths = [path for path in loop.variables if "epoch" in path[-1].lower()]
            if paths and str in loop.kinds and loop.start < each.f_lasti < loop.stop:
                return _read(each.f_globals | (locals_of(each) or {}), paths[0], (int,))  # type: ignore[no-any-return]
    return None


def _read(known: dict[str, Any], path: list[str], kinds: tuple[type, ...]) -> Any:
    with suppress(Exception):
        value = reduce(getattr, path[1:], known[path[0]])
        if type(value := value.item() if isinstance(value, np.generic) else value) in kinds:
            return value
    return None


def _sets_rate(code: CodeType, start: int, stop: int, known: dict[str, Any]) -> bool:
    """As `group["lr"] = ...` does, here or in a function that is named here."""
    functions = (known.get(name) for name in bytecode.names_loaded(code, start, stop))
    codes = [each.__code__ for each in functions if type(each) is FunctionType]
    is_here = any(start <= at < stop for at in bytecode.rate_stores(code))
    return is_here or any(map(bytecode.rate_stores, codes))
