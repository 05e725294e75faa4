"""Notices data code whose results follow the process that runs it."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from types import FrameType
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from samestep.runtime.hidden.watch import StateWatch
from samestep.runtime.reach import attributes, is_users, reachable

T = TypeVar("T")
Notes = tuple[tuple[str, str], ...]

# The first calls are watched, and then a few in a row now and again.
_FIRST, _BURST, _EVERY = 12, 4, 4096
_PROFILED = 2
_PLACEMENT = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
_ASKING = ("get_rank", "get_world_size", "all_reduce", "all_gather", "all_gather_object", "broadcast")
_FOLLOWS = "so the micro-batches change with the number of processes and workers, and after a resume"


class DataWatch:
    """One for each process or worker that makes micro-batches."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = {name: root for name, root in roots.items() if root is not None}
        self._calls = 0
        self._state = StateWatch()
        # The paths of objects that keep a cache. Their numbers say what is in it.
        self._caching: set[str] = set()

    def run(self, work: Callable[[], T]) -> tuple[T, Notes]:
        call, self._calls = self._calls, self._calls + 1
        if not self._roots or (call >= _FIRST and call % _EVERY >= _BURST):
            return work(), ()
        objects = reachable(self._roots)
        held = {path: _held(value) for path, value in objects.items()}
        with self._state.call(objects), _questions(listen=call < _PROFILED) as questions:
            result = work()
        self._caching.update(path for path, value in objects.items() if _swapped(held[path], _held(value)))
        return result, (*self._notes(), *map(_asked, questions))

    def _notes(self) -> Iterator[tuple[str, str]]:
        for path in self._state.generators:
            yield (
                "data-state",
                f"The data code draws from a generator of its own, {path}, {_FOLLOWS}. Draw from the global "
                "generators of torch, NumPy or random, which the loader seeds (for a Hugging Face collator, "
                "leave out seed=), or seed it anew for each sample.",
            )
        settled = self._state.settled()
        for path in self._state.carried:
            # An array that takes another's place is the shard or file now open.
            is_array = path in settled and settled[path].size != ()
            if not is_array and path.rpartition(".")[0] not in self._caching:
                yield (
                    "data-state",
                    f"The data code carries {path} from one micro-batch to the next, {_FOLLOWS}. Let a "
                    "sample depend on its index alone, or on set_epoch or the step that post_process gets.",
                )


def _held(value: object) -> dict[str, tuple[object, object]]:
    """Each attribute, and for a dict its size and last key."""
    return {
        name: (item, (len(item), id(next(reversed(item), None))) if isinstance(item, dict) else None)
        for name, item in attributes(value).items()
        if item is not None
    }


def _swapped(before: Mapping[str, tuple[object, object]], after: Mapping[str, tuple[object, object]]) -> bool:
    """Whether a dict's keys changed, or an object gave way to another. A list counts if its key did too."""
    changed = [
        item
        for name, (item, keys) in before.items()
        if name in after and (after[name][0] is not item or after[name][1] != keys)
    ]
    keys = [item for item in changed if isinstance(item, Number | str) or _is_scalar(item)]
    lists = [item for item in changed if isinstance(item, list)]
    return len(changed) > len(keys) + len(lists) or bool(keys and lists)


def _is_scalar(value: object) -> bool:
    return isinstance(value, Tensor) and not value.ndim


@contextmanager
def _questions(*, listen: bool) -> Iterator[dict[tuple[str, str], None]]:
    """What the code in the block asks about the job's processes, and where."""
    found: dict[tuple[str, str], None] = {}
    if not listen or sys.getprofile() is not None:
        yield found
        return
    functions = (getattr(dist, name) for name in _ASKING)
    asking = {getattr(f, "__wrapped__", f).__code__: f"torch.distributed.{f.__name__}" for f in functions}
    reading = type(os.environ).__getitem__.__code__

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event != "call":
            return
        if frame.f_code is reading and (name := frame.f_locals.get("key")) in _PLACEMENT:
            what, only_users = f"the variable {name}", True
        elif frame.f_code in asking:
            what, only_users = asking[frame.f_code], False
        else:
            return
        if (caller := _caller(frame)) is not None and (is_users(caller.f_code.co_filename) or not only_users):
            found[what, f"{caller.f_code.co_filename}:{caller.f_lineno}"] = None

    sys.setprofile(on_event)
    try:
        yield found
    finally:
        sys.setprofile(None)


def _caller(frame: FrameType) -> FrameType | None:
    """None where the question is asked for a log line, or while a module is imported."""
    caller, outer = None, frame.f_back
    while outer is not None and outer.f_code is not DataWatch.run.__code__:
        module = str(outer.f_globals.get("__name__"))
        if outer.f_code.co_name == "<module>" or {"logging", "logger"} & set(module.split(".")):
            return None
        if (
            caller is None
            and not module.startswith(("torch.distributed", "collections.abc"))
            and module != "os"
        ):
            caller = outer
        outer = outer.f_back
    return caller


def _asked(question: tuple[str, str]) -> tuple[str, str]:
    what, place = question
    return (
        "rank-in-data",
        f"The data code uses {what} at {place}. Whatever that decides changes with the number of processes. "
        "The loader shares out the samples and seeds the global generators, so leave the rank out of it.",
    )
