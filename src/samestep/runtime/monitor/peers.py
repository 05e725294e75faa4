"""The few processes that this one keeps an eye on: the next rank, rank 0 and those on its host."""

import mmap
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import psutil
import torch.distributed as dist

from samestep.runtime.comm import shared_memory
from samestep.runtime.comm.activity import MIRROR_BYTES, MirroredActivity, read_mirror
from samestep.runtime.comm.group import Group
from samestep.runtime.join.rendezvous import tcp_store
from samestep.runtime.monitor.heartbeat_store import HeartbeatStore
from samestep.runtime.monitor.liveness import LivenessSocket, open_liveness_port
from samestep.runtime.monitor.status import Status


class Peers:
    """Building it is a joint call. Ranks form a ring, so watching costs the same in a job of any size."""

    def __init__(self, group: Group, store: dist.Store, address: str) -> None:
        self.next_rank = (group.rank + 1) % group.size
        self.port = open_liveness_port(address)
        ticket = None
        with suppress(OSError):
            ticket = shared_memory.create(MIRROR_BYTES)
            group.activity = MirroredActivity(shared_memory.attach(ticket))
        own = secrets.token_hex(8) if group.rank == 0 else "", self.port.getsockname()[:2], ticket
        names, ports, tickets = zip(*group.gather("init", own), strict=True)
        self._mirrors: dict[int, mmap.mmap] = {}
        for rank in {0, self.next_rank}.intersection(group.neighbours):
            with suppress(OSError):
                if tickets[rank] is not None:
                    self._mirrors[rank] = shared_memory.attach(tickets[rank])
        self._neighbours = {rank: psutil.Process(group.members[rank].pid) for rank in group.neighbours}
        del self._neighbours[group.rank]

        server = tcp_store(store)
        self.to_store = LivenessSocket(None if server is None else (server.host, server.port))
        self.to_next_rank = LivenessSocket(ports[self.next_rank])
        # A connection of its own, since a client serves one thread at a time.
        separate = store.clone()  # type: ignore[attr-defined]
        self.heartbeats = HeartbeatStore(
            dist.PrefixStore(f"watch/{names[0]}", separate), group.rank, group.size
        )
        group.gather("init")
        if ticket is not None:
            os.close(ticket.descriptor)

    def position(self, rank: int) -> tuple[int | None, str] | None:
        return read_mirror(self._mirrors[rank]) if rank in self._mirrors else None

    def latest(self, status: Status) -> tuple[Status, bool]:
        """A status brought up to date, and whether that was possible."""
        if (position := self.position(status.rank)) is None:
            return status, False
        return replace(status, step=position[0], phase=position[1]), True

    def end(self, silent: Sequence[int]) -> None:
        """A stopped or hung process would outlive its job, and most launchers would wait for it."""
        for rank in set(silent).intersection(self._neighbours):
            with suppress(psutil.Error):
                self._neighbours[rank].kill()
        self.to_next_rank.wake_peer()

    def close(self) -> None:
        self.to_store.close()
        self.to_next_rank.close()
        self.heartbeats.close()
