"""What every launcher's reader returns."""

import hashlib
from dataclasses import dataclass

from samestep.text import PrintableError

LOOPBACK = "127.0.0.1"
# For a script on another library's trainer, which has no place of its own for the number.
MICRO_BATCHES = "SAMESTEP_MICRO_BATCHES"
# Below the ports that Linux lends to outgoing connections, and clear of torchrun's 29400 and 29500.
_PORTS = range(20_000, 29_000)
_CANDIDATES = 8


class LaunchError(PrintableError, ValueError):
    """The job cannot start as it was launched."""


@dataclass(frozen=True)
class Placement:
    """Where this process stands in the job."""

    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    # None where the launcher does not say. `init` then counts the host's processes.
    local_world_size: int | None = 1
    # None where only the running processes can agree on one.
    master_addr: str | None = None
    master_port: int | None = None
    # The variables behind the two, for error messages.
    addr_from: str = "MASTER_ADDR"
    port_from: str = "MASTER_PORT"
    # Names the job where the port is derived from it, and may move if it is taken.
    job: str | None = None
    # The launcher's own choice of device.
    device_index: int | None = None
    # Whether the launcher's agent serves the store. Otherwise rank 0 does.
    agent_store: bool = False
    # False for a copy of the script that takes no part in training. Its rank is -1.
    is_worker: bool = True
    hint: str | None = None
    # Whether it would run alone, though a launcher has certainly started others with it.
    is_stray: bool = False

    @property
    def on_one_host(self) -> bool:
        return self.local_world_size == self.world_size


def job_ports(job: str) -> list[int]:
    """The ports that a job tries, in order. Every process works out the same ones."""
    digests = (hashlib.sha256(f"{attempt}/{job!a}".encode()).digest() for attempt in range(_CANDIDATES))
    return [_PORTS[int.from_bytes(digest) % len(_PORTS)] for digest in digests]
