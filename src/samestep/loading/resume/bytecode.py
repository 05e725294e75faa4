"""The loops of a function, as read from its bytecode. Python may change that in any release."""

import dis
import sys
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import groupby, pairwise, takewhile
from types import CodeType
from typing import Any, NamedTuple

RATE = "lr"


class Loop(NamedTuple):
    # Offsets in the code.
    start: int
    stop: int
    # Each a variable, and the attributes taken of it.
    variables: list[list[str]]
    bounds: list[list[str]]
    subtracts: bool = False
    # Of the values that count.
    kinds: tuple[type, ...] = (int, float, str)


@cache
def is_readable() -> bool:
    """Whether this module reads a known function rightly under the Python that runs it."""
    code = _sample.__code__
    try:
        epochs, batches, steps = loops(code)
        rest = statement_end(code, batches.start - 1)
        found = [
            [(each.variables, each.bounds, each.subtracts) for each in (epochs, steps)],
            epochs.start < batches.start < rest < epochs.stop <= steps.start,
            touched(code, rest, epochs.stop),
            [steps.start < at < steps.stop for at in rate_stores(code)],
        ]
    except Exception:
        return False
    headers = [
        ([["epoch"]], [["range"], ["first"], ["run", "epochs"]], True),
        ([["first"]], [["last"]], False),
    ]
    return found == [headers, True, {"step", "done"}, [True]]


def _sample(run: Any, first: int, last: int) -> None:
    for epoch in range(first, run.epochs - 1):
        for batch in run.loader:
            run.train(batch)
        run.scheduler.step()
        run.done = epoch
    while first < last:
        run.group["lr"] = first
        first += 1


@lru_cache(256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(256)
def loops(code: CodeType) -> list[Loop]:
    steps = _instructions(code)
    fors = (_for_loop(steps, at) for at, each in enumerate(steps) if each.opname == "FOR_ITER")
    return [*fors, *_while_loops(steps)]


def _for_loop(steps: list[dis.Instruction], at: int) -> Loop:
    loop, after = steps[at], steps[at + 1 :]
    owner = list(takewhile(lambda each: each.opname.startswith("LOAD"), after))
    if after[len(owner)].opname == "STORE_ATTR":  # As in `for self.epoch in`.
        variables = [[*path, after[len(owner)].argval] for path in _paths(owner)]
    else:
        stores = takewhile(lambda each: each.opname.startswith(("STORE", "UNPACK")), after)
        variables = [[name] for each in stores if "STORE" in each.opname for name in _names(each, "STORE")]
    header = list(takewhile(lambda each: _line(each) >= _line(loop), steps[at - 1 :: -1]))[::-1]
    subtracts = any(each.opname == "BINARY_OP" and each.argrepr == "-" for each in header)
    return Loop(loop.offset, loop.argval, variables, _paths(header), subtracts)


def _while_loops(steps: list[dis.Instruction]) -> Iterator[Loop]:
    """Those like `while epoch < n`: a comparison that jumps over a body, which jumps back."""
    back = [each for each in steps if "JUMP_BACKWARD" in each.opname]
    for header, body in pairwise(list(line) for _, line in groupby(steps, _line)):
        test = list(takewhile(lambda each: each.opname != "COMPARE_OP", header))
        stop = next((each.argval for each in header[len(test) :] if "POP_JUMP" in each.opname), 0)
        start = body[0].offset
        if any(header[0].offset <= each.argval <= start < each.offset < stop for each in back):
            paths = _paths(test)
            yield Loop(header[-1].offset, stop, paths[:1], paths[1:], kinds=(int,))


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


@lru_cache(256)
def statement_end(code: CodeType, at: int) -> int:
    """The end of the statement that is at `at`, which may be the loop over the batches."""
    steps = _instructions(code)
    line = _line([each for each in steps if each.offset <= at][-1])
    ends = (
        each.argval
        for each in steps
        if each.opname == "FOR_ITER" and each.offset >= at and _line(each) == line
    )
    return next(ends, at)


@lru_cache(256)
def names_loaded(code: CodeType, start: int, stop: int) -> set[str]:
    return {path[0] for path in _paths(each for each in _instructions(code) if start <= each.offset < stop)}


@lru_cache(256)
def rate_stores(code: CodeType) -> list[int]:
    steps = _instructions(code)
    lines = {_line(each) for each in steps if each.opname == "LOAD_CONST" and each.argval == RATE}
    return [each.offset for each in steps if each.opname == "STORE_SUBSCR" and _line(each) in lines]


@lru_cache(256)
def touched(code: CodeType, start: int, stop: int) -> frozenset[str]:
    """The attributes that this stretch sets, and the methods that it calls."""
    return frozenset(
        each.argval
        for each in _instructions(code)
        if start <= each.offset < stop and (each.opname == "STORE_ATTR" or _loads_a_method(each))
    )


def _loads_a_method(instruction: dis.Instruction) -> bool:
    if sys.version_info < (3, 12):
        return instruction.opname == "LOAD_METHOD"
    return instruction.opname == "LOAD_ATTR" and bool((instruction.arg or 0) & 1)
