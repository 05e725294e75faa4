"""What a loader needs to know of the job. A user's own loop may do without `init`."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.launchers.detect import detect
from samestep.runtime.comm.activity import Activity
from samestep.runtime.promise import Promise
from samestep.runtime.run import active_context, require_context


class Surroundings(NamedTuple):
    seed: int
    position: int
    processes: int
    device: torch.device
    activity: Activity
    # Every process's value, given the name of the call and this one's.
    gather: Callable[[str, Any], list[Any]]
    promise: Promise


def current_surroundings() -> Surroundings:
    if active_context() is None and dist.is_initialized():
        return Surroundings(
            0,
            dist.get_rank(),
            dist.get_world_size(),
            torch.device("cpu"),
            Activity(),
            _gather,
            Promise(None),
        )
    if active_context() is None and detect(os.environ).world_size == 1:
        return Surroundings(0, 0, 1, torch.device("cpu"), Activity(), _gather, Promise(None))
    context = require_context("Loader")
    group = context.group
    return Surroundings(
        context.settings.seed,
        group.position,
        group.size,
        context.device,
        group.activity,
        group.gather,
        context.promise,
    )


def _gather(call: str, value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
