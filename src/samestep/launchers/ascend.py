"""Ascend rank tables. The user's script starts each process and exports its RANK_ID."""

import json
from typing import Any, NamedTuple

from samestep.launchers.placement import LOOPBACK, LaunchError, Placement
from samestep.launchers.variables import Variables, to_number

_MAX_BYTES = 64 * 2**20


class _Seat(NamedTuple):
    server: str
    local_rank: int
    local_size: int
    device: int


def started(env: Variables) -> bool:
    return "RANK_TABLE_FILE" in env and "RANK_ID" in env


def read(env: Variables) -> Placement:
    path = env.text("RANK_TABLE_FILE")
    seats = _read_table(path)
    rank = env.number("RANK_ID")
    if "RANK_SIZE" in env and (size := env.number("RANK_SIZE")) != len(seats):
        raise LaunchError(
            f"RANK_SIZE={size} contradicts the {len(seats)} devices in the rank table {path!r}."
        )
    if rank not in seats:
        raise LaunchError(f"RANK_ID={rank} is not among the {len(seats)} ranks in the rank table {path!r}.")
    own, first = seats[rank], seats[0]
    device = env.number("DEVICE_ID") if "DEVICE_ID" in env else own.device
    placement = Placement("ascend", rank, len(seats), own.local_rank, own.local_size, device_index=device)
    address = LOOPBACK if placement.on_one_host and "." not in first.server else first.server
    # No two jobs hold the same device.
    job = f"ascend/{first.server}/{first.device}"
    return env.with_rendezvous(placement, address, f"server_id in {path!r}", job)


def _read_table(path: str) -> dict[int, _Seat]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is larger than {_MAX_BYTES // 2**20} MiB")
        return _seats(json.loads(data))
    except (OSError, ValueError, RecursionError) as error:
        raise LaunchError(f"Cannot use the rank table {path!r} (RANK_TABLE_FILE): {error}") from None


def _seats(table: Any) -> dict[int, _Seat]:
    servers = _field(table, "server_list", list)
    if (status := table.get("status", "completed")) != "completed":
        raise ValueError(f"its status is {status!r}, not 'completed'. Wait until it has been written.")
    if to_number(table.get("server_count", len(servers)), "server_count") != len(servers):
        raise ValueError(f"server_count contradicts the {len(servers)} entries of server_list.")
    seats: dict[int, _Seat] = {}
    for server in servers:
        name, devices = _field(server, "server_id", str), _field(server, "device", list)
        for local_rank, device in enumerate(devices):
            rank, index = (to_number(_field(device, key, str | int), key) for key in ("rank_id", "device_id"))
            if rank in seats:
                raise ValueError(f"rank_id {rank} appears twice.")
            seats[rank] = _Seat(name.strip(), local_rank, len(devices), index)
    for rank in range(len(seats)):
        if rank not in seats:
            raise ValueError(f"rank_id {rank} is missing. Ranks count from 0, with no gaps.")
    return seats


def _field(entry: Any, key: str, kind: Any) -> Any:
    if not isinstance(entry, dict) or not isinstance(entry.get(key), kind) or entry[key] in ("", []):
        raise ValueError(f"{key!r} is missing, empty or of the wrong type in {repr(entry)[:80]}.")
    return entry[key]
