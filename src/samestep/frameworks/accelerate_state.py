"""Accelerate's own idea of the job, which all of its objects share."""

from typing import Any

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState, is_initialized

from samestep.runtime.run import Run


def tell_accelerate(run: Run) -> None:
    """It misses srun, and every launcher on a CPU without `cpu=True`. Each would think itself alone."""
    for state in shared_states():
        state.num_processes, state.process_index = run.world_size, run.rank
        state.local_process_index, state.device = run.local_rank, run.device
        if run.world_size > 1:
            state.distributed_type = kind_of(run.device)
            state.backend = state.backend or dist.get_default_backend_for_device(run.device)


def kind_of(device: torch.device) -> DistributedType:
    kind = {"cuda": "GPU", "mps": "CPU"}.get(device.type, device.type.upper())
    return DistributedType(f"MULTI_{kind}")


def shared_states() -> list[Any]:
    """All instances of either class share their attributes."""
    return [PartialState(), *([AcceleratorState()] if is_initialized() else [])]
