"""`python -m paddle.distributed.launch`."""

from dataclasses import replace

from samestep.launchers.placement import LaunchError, Placement
from samestep.launchers.variables import Variables, to_number

_RANKS = ("PADDLE_GLOBAL_RANK", "PADDLE_TRAINER_ID")
_LOCAL_RANKS = ("PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE")
_DEVICES = ("FLAGS_selected_gpus", "FLAGS_selected_xpus", "FLAGS_selected_npus")


def started(env: Variables) -> bool:
    return any(name in env for name in _RANKS)


def read(env: Variables) -> Placement:
    sizes = ("PADDLE_GLOBAL_SIZE", "PADDLE_TRAINERS_NUM")
    rank, size = env.place(_RANKS, sizes)
    local_rank, local_size = 0, 1 if size == 1 else None
    if "PADDLE_LOCAL_SIZE" in env:
        local_rank, local_size = env.place(_LOCAL_RANKS, ("PADDLE_LOCAL_SIZE",), within=size)
    elif any(name in env for name in _LOCAL_RANKS):
        local_rank, _ = env.place(_LOCAL_RANKS, sizes)
    # A node that runs one process lists all its devices.
    device = next((to_number(env.get(name).split(",")[0], name) for name in _DEVICES if name in env), None)
    placement = Placement("paddle", rank, size, local_rank, local_size, device_index=device)
    if "MASTER_ADDR" in env and "MASTER_PORT" in env:
        return replace(placement, master_addr=env.get("MASTER_ADDR"), master_port=env.port("MASTER_PORT"))
    if size == 1 and "PADDLE_MASTER" not in env:
        return placement
    name = env.first("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")
    host, _, port = env.get(name).split(",")[0].rpartition(":")
    if not host:
        raise LaunchError(f"{name} must start with host:port, not {env.get(name)[:80]!r}.")
    number = to_number(port, f"The port in {name}", 1, 65535)
    return replace(
        placement, master_addr=host.strip("[]"), master_port=number, addr_from=name, port_from=name
    )
