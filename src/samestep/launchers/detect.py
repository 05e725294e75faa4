"""Finds the launcher that started this process."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """Where this process stands in the job."""

    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    master_addr: str | None = None
    master_port: int | None = None


def detect(env: Mapping[str, str]) -> Placement:
    """The placement that a mapping of environment variables describes."""
    if "RANK" not in env:
        return Placement()
    sizes = (int(env[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    rank, world_size, local_rank, local_world_size = sizes
    address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
    return Placement("torchrun", rank, world_size, local_rank, local_world_size, *address)
