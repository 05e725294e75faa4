"""What a loader needs to know of the job. A user's own loop may do without `init`."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.launchers.detect import detect
from samestep.runtime.activity import Activity
from samestep.runtime.run import active_run, require_run


class Job(NamedTuple):
    seed: int
    position: int
    processes: int
    device: torch.device
    activity: Activity
    # Every process's value, given the name of the call and this one's.
    gather: Callable[[str, Any], list[Any]]


def current_job() -> Job:
    if active_run() is None and dist.is_initialized():
        return Job(0, dist.get_rank(), dist.get_world_size(), torch.device("cpu"), Activity(), _gather)
    if active_run() is None and detect(os.environ).world_size == 1:
        return Job(0, 0, 1, torch.device("cpu"), Activity(), _gather)
    run = require_run("Loader")
    group = run._group
    return Job(run.seed, group.position, run.world_size, run.device, group.activity, group.gather)


def _gather(call: str, value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
