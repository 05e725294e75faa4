"""Work on checkpoints that fails on every process, or on none."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from samestep.errors import CheckpointError
from samestep.runtime.comm.group import Group
from samestep.runtime.comm.joint_work import all_or_none
from samestep.runtime.promise import PromiseError

T = TypeVar("T")


def jointly(group: Group, call: str, doing: str, work: Callable[[], T]) -> list[T]:
    """Every process's result. A `PromiseError` stays one, and any other error becomes a `CheckpointError`."""

    def attempt() -> tuple[Any, PromiseError | None]:
        try:
            return work(), None
        except PromiseError as refusal:
            return None, refusal

    results = all_or_none(CheckpointError, partial(group.gather, call), doing, attempt)
    for _, refusal in results:
        if refusal is not None:
            raise refusal
    return [value for value, _ in results]
