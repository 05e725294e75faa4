"""Notices collectives that users' code calls inside a pass."""

import os
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

import samestep

_MOVES_DATA = re.compile(r"_?(all_?(reduce|gather|to_?all)|broadcast|reduce|gather|scatter|send|recv)")
_TORCH, _OURS = (os.path.join(package.__path__[0], "") for package in (torch, samestep))


def collectives_so_far() -> int:
    """On the default group. Compiled ones bypass Python, and only torch's private counter shows them."""
    group: Any = dist.group.WORLD
    is_real = type(group) is dist.ProcessGroup
    return int(group._get_sequence_number_for_group()) if is_real else 0


@contextmanager
def noticing_collectives(notice: Callable[[str], None], *, with_barriers: bool = False) -> Iterator[None]:
    """`notice(place)` runs before each, since one that the other processes lack would never return.

    The functions of `torch.distributed`, however they were imported, end in a method of `ProcessGroup`,
    which is wrapped for the block. A dispatch or function mode would see them too, but would change kernels.
    """
    if not dist.is_initialized():
        yield
        return
    with ExitStack() as undo:
        for name in (*moving_methods(), *(["barrier"] if with_barriers else ())):
            undo.callback(setattr, dist.ProcessGroup, name, vars(dist.ProcessGroup)[name])
            setattr(dist.ProcessGroup, name, _noticed(getattr(dist.ProcessGroup, name), notice))
        yield


@cache
def moving_methods() -> list[str]:
    names = list(filter(_MOVES_DATA.match, vars(dist.ProcessGroup)))
    if missing := {"allreduce", "allgather", "broadcast", "send", "recv"}.difference(names):
        raise RuntimeError(
            f"This PyTorch's ProcessGroup lacks {sorted(missing)}. Use one that samestep supports."
        )
    return names


def _noticed(method: Callable[..., Any], notice: Callable[[str], None]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        callers = [frame for frame in traceback.extract_stack()[:-1] if not frame.filename.startswith(_TORCH)]
        if callers and not callers[-1].filename.startswith(_OURS):
            notice(f"at {callers[-1].filename}:{callers[-1].lineno}, in {callers[-1].name}")
        return method(*arguments, **options)

    return call
