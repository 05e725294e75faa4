"""Facts about this process's host."""

import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Member:
    """What each process tells the others when the job starts."""

    host: str
    # Equal for processes that share a kernel, a network and process ids.
    host_key: tuple[object, ...]
    pid: int
    cores: frozenset[int]
    # Below `len(cores)` in a container with a CPU quota.
    core_quota: float


def this_member() -> Member:
    name = os.environ.get("SAMESTEP_HOST") or socket.gethostname()
    if sys.platform != "linux":
        return Member(name, (name,), os.getpid(), frozenset(range(os.cpu_count() or 1)), float("inf"))
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    namespaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("net", "pid")]
    cores = frozenset(os.sched_getaffinity(0))
    return Member(name, (name, boot, *namespaces), os.getpid(), cores, _core_quota())


def _core_quota() -> float:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    except (OSError, ValueError):  # No such controller, or a quota of "max".
        return float("inf")
