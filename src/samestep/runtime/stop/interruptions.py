"""Recognises a signal handler's doing. A handler runs between any two lines, so nothing is known whole."""

import inspect
import signal
import sys
import traceback
from functools import partial
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any


def raised_by_handler(error: BaseException | None, since: BaseException | None = None) -> bool:
    """Also if it was raised in answer to one that was, as in `except KeyboardInterrupt: sys.exit()`.

    `since`, and what led to it, do not count.
    """
    seen = {id(since)}
    while error is not None and id(error) not in seen:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, KeyboardInterrupt) or any(_interrupts(*pair) for pair in pairwise(frames)):
            return True
        seen.add(id(error))
        error = error.__context__
    return False


def inside_handler() -> bool:
    """Whether a signal handler is among this call's callers."""
    handlers = _handlers()
    # Only their frames are opened, since reading a frame's variables keeps them alive.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code in handlers)
    return any(frame.f_back and _interrupts(frame.f_back, frame) for frame in frames)


def _interrupts(caller: FrameType, frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts."""
    names, rest, _, variables = inspect.getargvalues(frame)
    if not variables.keys() >= {*names, *filter(None, [rest])}:
        return frame.f_code in _handlers()  # It has deleted its unused arguments.
    more = variables[rest] if rest and isinstance(variables[rest], tuple) else ()
    return any(value is caller for value in (*(variables[name] for name in names), *more))


def _handlers() -> set[CodeType]:
    codes = set()
    for handler in filter(callable, map(signal.getsignal, signal.valid_signals())):
        function: Any = handler.func if isinstance(handler, partial) else handler
        codes.add(getattr(function if inspect.isroutine(function) else function.__call__, "__code__", None))
    return set(filter(None, codes))
