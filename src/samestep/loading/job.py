"""What a loader needs to know of the job. A user's own loop may do without `init`."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.launchers.detect import detect
from samestep.order.plan import share
from samestep.runtime.comm.activity import Activity
from samestep.runtime.comm.shares import Bounds, Shares
from samestep.runtime.promise import Promise
from samestep.runtime.run import active_context, require_context


class Job(NamedTuple):
    seed: int
    position: int
    processes: int
    device: torch.device
    activity: Activity
    # Every process's value, given the name of the call and this one's.
    gather: Callable[[str, Any], list[Any]]
    promise: Promise
    shares: Shares

    def share_of(self, micro_batches: int, bounds: Bounds | None = None) -> range:
        """The micro-batches that this process loads."""
        if bounds is not None:
            return range(*bounds[self.position : self.position + 2])
        return share(self.position, self.processes, micro_batches)


def current_job() -> Job:
    if active_context() is None and (dist.is_initialized() or detect(os.environ).world_size == 1):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        return Job(0, rank, size, torch.device("cpu"), Activity(), _gather, Promise(None), Shares(size))
    context = require_context("Loader")
    group = context.group
    return Job(
        context.settings.seed,
        group.position,
        group.size,
        context.device,
        group.activity,
        group.gather,
        context.promise,
        group.shares,
    )


def _gather(call: str, value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
