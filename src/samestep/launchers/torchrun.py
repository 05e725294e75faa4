"""torchrun, and whatever else sets PyTorch's RANK and WORLD_SIZE."""

from dataclasses import replace

from samestep.launchers.placement import Placement
from samestep.launchers.variables import Variables


def started(env: Variables) -> bool:
    # Job scripts often export one of the two for another launcher's processes.
    return "TORCHELASTIC_RUN_ID" in env or ("RANK" in env and "WORLD_SIZE" in env)


def read(env: Variables) -> Placement:
    rank, size = env.place(("RANK",), ("WORLD_SIZE",))
    local_rank, local_size = 0, 1 if size == 1 else None
    if "LOCAL_WORLD_SIZE" in env:
        local_rank, local_size = env.place(("LOCAL_RANK",), ("LOCAL_WORLD_SIZE",), within=size)
    elif "LOCAL_RANK" in env:
        local_rank, _ = env.place(("LOCAL_RANK",), ("WORLD_SIZE",))
    placement = Placement("torchrun", rank, size, local_rank, local_size)
    if size == 1:
        return env.with_rendezvous(placement, None, "MASTER_ADDR", job=None)
    return replace(
        placement,
        master_addr=env.text("MASTER_ADDR"),
        master_port=env.port("MASTER_PORT"),
        agent_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )
