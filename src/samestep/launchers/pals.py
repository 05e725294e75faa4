"""HPE Cray's Parallel Application Launch Service, whose command is mpiexec or aprun."""

import struct
from collections import Counter
from typing import NamedTuple

from samestep.launchers.placement import LOOPBACK, LaunchError, Placement
from samestep.launchers.variables import MAX_PROCESSES, Variables

# With PMIx, PALS exports none of these. The last two are what its users export by custom.
_SIZES = ("PMI_SIZE", "PALS_WORLD_SIZE", "WORLD_SIZE")
# The file PALS_APINFO, as Slurm's apinfo.h lays it out. Of its header: the entry size, offset and length of
# the table of processes, and the same for the table of nodes.
_HEADER = struct.Struct("=64xQQi4xQQi")
# A process's local rank, command and node; a node's number and host name.
_PROCESS, _NODE = struct.Struct("=iii"), struct.Struct("=i64s")
_LARGEST_ENTRY = 256


class _Application(NamedTuple):
    size: int
    local_rank: int
    local_size: int
    first_host: str


def started(env: Variables) -> bool:
    # `srun --mpi=cray_shasta` imitates PALS.
    return "PALS_RANKID" in env and "SLURM_STEP_ID" not in env


def read(env: Variables) -> Placement:
    rank = env.number("PALS_RANKID")
    local_rank = env.number("PALS_LOCAL_RANKID") if "PALS_LOCAL_RANKID" in env else None
    local_size, host = None, None
    if application := _read_application(env.get("PALS_APINFO"), rank, local_rank):
        size, local_rank, local_size, host = application
    elif sizes := next(((name,) for name in _SIZES if name in env), None):
        _, size = env.place(("PALS_RANKID",), sizes)
        if "PALS_LOCAL_SIZE" in env:
            _, local_size = env.place(("PALS_LOCAL_RANKID",), ("PALS_LOCAL_SIZE",), within=size)
    else:
        unknown = (
            f"PALS_RANKID={rank} shows that PALS started this process, but neither PMI_SIZE nor the file "
            "PALS_APINFO tells how many it started. Export WORLD_SIZE with that number, or pass "
            "init(launcher='none') to run each process alone."
        )
        if rank or env.get("PALS_LOCAL_SIZE") not in ("", "1"):
            raise LaunchError(unknown)
        return Placement(hint=unknown)  # It may well be the only one.
    placement = Placement("pals", rank, size, local_rank or 0, 1 if size == 1 else local_size)
    job = f"pals/{env.get('PALS_APID')}" if "PALS_APID" in env else None
    return env.with_rendezvous(placement, LOOPBACK if placement.on_one_host else host, "rank 0's host", job)


def _read_application(path: str, rank: int, local_rank: int | None) -> _Application | None:
    """None unless the file agrees with the variables, since PALS does not publish its layout."""
    try:
        with open(path, "rb") as file:
            entry, start, size, node_entry, nodes_start, nodes = _HEADER.unpack(file.read(_HEADER.size))
            if not (rank < size <= MAX_PROCESSES and _PROCESS.size <= entry <= _LARGEST_ENTRY):
                return None
            file.seek(start)
            table = file.read(entry * size)
            local_ranks, _, homes = zip(
                *(_PROCESS.unpack_from(table, entry * n) for n in range(size)), strict=True
            )
            if local_rank not in (None, local_ranks[rank]) or set(homes) != set(range(min(nodes, size))):
                return None
            file.seek(nodes_start + node_entry * homes[0])
            host = _NODE.unpack(file.read(_NODE.size))[1].partition(b"\0")[0].decode()
    except (OSError, ValueError, OverflowError, struct.error):
        return None
    return _Application(size, local_ranks[rank], Counter(homes)[homes[rank]], host) if host else None
