"""The job as Lightning sees it. Without a launcher, `Trainer(devices=N)` starts its own processes."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch

from samestep.frameworks.joining import is_seeded, join, was_started_here
from samestep.launchers.detect import detect
from samestep.launchers.placement import LaunchError, Placement
from samestep.lightning.library import pl
from samestep.overrides import with_variables
from samestep.runtime.run import Context, active_context


def launched() -> Placement | None:
    """Where a launcher other than Lightning's has put this process."""
    if (context := active_context()) is not None and not was_started_here(context):
        run = context.run
        return Placement(run.launcher, run.rank, run.world_size, run.local_rank, run.local_world_size)
    is_lightnings = "NODE_RANK" in os.environ and "RANK" not in os.environ
    placement = detect({k: v for k, v in os.environ.items() if not (is_lightnings and k == "WORLD_SIZE")})
    return None if placement.launcher == "none" else placement


def join_job(strategy: Any, options: Mapping[str, Any]) -> Context:
    outside, cluster = launched(), strategy.cluster_environment
    size = strategy.num_nodes * len(strategy.parallel_devices)
    if (context := active_context()) is not None:
        if outside is not None and outside.launcher == "none" and size > 1:
            raise LaunchError(
                f"samestep.init() has made this a run of one process, and the Trainer is to start {size}. "
                "Leave init out, and pass its arguments to SamestepStrategy."
            )
        if outside is None and context.run.world_size == 1 and (size > 1 or options):
            context.run.close()
        elif outside is None and context.run.world_size != size:
            raise LaunchError(
                f"An earlier Trainer has started {context.run.world_size} processes, and this one has {size} "
                "device(s). Give it as many, since the results are the same, or another strategy."
            )
        else:
            return context
    if outside is None and size > 1 and not is_seeded() and "PL_GLOBAL_SEED" in os.environ:
        pl.seed_everything(verbose=False)  # A process that was spawned has only the variable.
    if not is_seeded() and "seed" not in options and not strategy.global_rank:
        logging.getLogger("samestep").warning(
            "samestep: no seed was set, so a model that is already built differs from run to run. Call "
            "seed_everything before you build it."
        )
    # With one device in sight for each process, as under srun, only the launcher knows which is whose.
    is_listed = outside is None or len(strategy.parallel_devices) > max(1, outside.local_rank)
    device: torch.device | str = strategy.root_device if is_listed else strategy.root_device.type
    variables = {}
    if outside is None:  # Even one process gets a default group, which a DistributedSampler asks for.
        place = {"RANK": strategy.global_rank, "WORLD_SIZE": size, "LOCAL_RANK": strategy.local_rank}
        place |= {"LOCAL_WORLD_SIZE": len(strategy.parallel_devices)}
        place |= {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": cluster.main_port} if size > 1 else {}
        variables = {name: str(value) for name, value in place.items()}
    with with_variables(**variables):
        return join(**{"device": device, **options})
