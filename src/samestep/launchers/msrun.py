"""MindSpore's msrun."""

from samestep.launchers.placement import LaunchError, Placement
from samestep.launchers.variables import Variables


def started(env: Variables) -> bool:
    return "MS_ROLE" in env


def read(env: Variables) -> Placement:
    role = env.text("MS_ROLE")
    if role == "MS_SCHED":
        # Its RANK_ID is 0, but it must not take rank 0's place.
        return Placement("msrun", -1, env.number("MS_WORKER_NUM", low=1), -1, None, is_worker=False)
    if role != "MS_WORKER":
        raise LaunchError(f"MS_ROLE must be MS_WORKER or MS_SCHED, not {role[:40]!r}.")
    if "MS_NODE_ID" not in env:
        raise LaunchError(
            "MS_NODE_ID is not set, so msrun has given this process no rank (RANK_ID may be a leftover). "
            "Pass --node_rank to msrun on every host."
        )
    rank, size = env.place(("MS_NODE_ID", "RANK_ID"), ("MS_WORKER_NUM", "RANK_SIZE"))
    device = env.number("DEVICE_ID") if "DEVICE_ID" in env else None
    return Placement(
        "msrun",
        rank,
        size,
        local_rank=device or 0,
        local_world_size=1 if size == 1 else None,
        # The scheduler's port is free, since its copy of the script leaves at `init`.
        master_addr=env.text("MS_SCHED_HOST"),
        master_port=env.port("MS_SCHED_PORT"),
        addr_from="MS_SCHED_HOST",
        port_from="MS_SCHED_PORT",
        device_index=device,
    )
