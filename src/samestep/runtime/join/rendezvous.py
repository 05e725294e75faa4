"""Connects every process to the job's store, and names the ranks that never come."""

import hashlib
import itertools
import os
import secrets
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from samestep.launchers.placement import LOOPBACK, LaunchError, Placement
from samestep.runtime.comm.errors import name_ranks
from samestep.runtime.join import network
from samestep.runtime.join.meeting_point import MeetingPoint, find_meeting_point
from samestep.runtime.log import RankLog

_STRANGER_SECONDS = 10
_COMPLETE = "complete"


class Rendezvous:
    """One process's way into the job."""

    def __init__(self, placement: Placement, timeout: float, warn_after: float) -> None:
        self._placement, self._timeout, self._warn_after = placement, timeout, warn_after
        self._started = time.monotonic()
        self._warned = False
        self._log = RankLog(placement.rank)

    def meet(self) -> dist.Store:
        """A store with no keys of an earlier attempt, once every rank has arrived."""
        placement = self._placement
        if placement.world_size == 1:
            return dist.HashStore()
        point = find_meeting_point(placement, self._timeout, self._warn_after)
        try:
            if placement.agent_store:
                store = self._connect(point.hosts[0], point.ports[0])
                return self._call_roll(store, time.sleep) if placement.rank == 0 else self._answer_roll(store)
            if placement.rank != 0:
                return self._answer_roll(self._find_store(point))
            only_on = _only_on(point, placement)
            with _open_port(point, only_on) as listener:
                store = serve_store(only_on, self._timeout)
                greeting = _greeting(point) + str(store.port).encode()
                return self._call_roll(store, lambda seconds: _greet(listener, greeting, seconds))
        except dist.DistError as error:
            raise LaunchError(
                f"Rank {placement.rank} lost the store at {point} before all had arrived. Read the log of "
                f"rank 0, or of its launcher. The store said: {error}"
            ) from None

    def _connect(self, host: str, port: int) -> dist.TCPStore:
        return dist.TCPStore(host, port, timeout=timedelta(seconds=self._timeout))

    def _find_store(self, point: MeetingPoint) -> dist.TCPStore:
        """A store's client hangs on a stranger's port, so rank 0 first greets with its job and store."""
        expected, trouble = _greeting(point), ""
        stranger_since = None
        pauses = self._pauses(lambda: f"Rank 0 did not arrive at {point}{trouble}")
        turns = itertools.count()
        while True:
            # Rank 0 seldom has to move, so it gets a while before the other ports and hosts are tried.
            ports, hosts = point.ports[:1], point.hosts
            if self._waited() > 1:
                ports, hosts = point.ports, point.hosts_in_round(next(turns))
            for port, host in itertools.product(ports, hosts):
                try:
                    heard = _listen_at(host, port)
                except OSError as error:
                    if host in point.hosts:
                        trouble, stranger_since = f" ({error})", None
                    continue
                if heard.startswith(expected):
                    return self._connect(host, int(heard.removeprefix(expected)))
                if host in point.hosts:
                    stranger_since = stranger_since or time.monotonic()
                    if point.fixed_by and time.monotonic() - stranger_since > _STRANGER_SECONDS:
                        raise _port_in_use(point)
            time.sleep(next(pauses))

    def _call_roll(self, store: dist.Store, sleep: Callable[[float], None]) -> dist.Store:
        # torchrun's store outlives its workers and its hosts count restarts apart, so rank 0 names each try.
        attempt, size = secrets.token_hex(8), self._placement.world_size
        roll = dist.PrefixStore(f"samestep/{attempt}", store)
        roll.multi_set(["size", "arrived"], [str(size), "0"])  # type: ignore[attr-defined]
        store.set("samestep/attempt", attempt)
        try:
            for pause in self._pauses(lambda: self._absent(roll)):
                if roll.check(["problem"]):
                    raise LaunchError(roll.get("problem").decode())
                if roll.add("count", 0) == size - 1:
                    break
                sleep(pause)
        except LaunchError as error:
            roll.set("outcome", str(error))
            sleep(1)  # The store may end with this process.
            raise
        roll.set("outcome", _COMPLETE)
        return roll

    def _answer_roll(self, store: dist.Store) -> dist.Store:
        seen, roll = b"", None
        # Rank 0 has the better view, so it gets time to speak first.
        pauses = self._pauses(lambda: self._absent(roll), grace=3)
        while True:
            if store.check(["samestep/attempt"]) and (attempt := store.get("samestep/attempt")) != seen:
                seen, roll = attempt, dist.PrefixStore(f"samestep/{attempt.decode()}", store)
                if roll.check(["outcome"]):
                    roll = None  # An earlier attempt's.
                else:
                    self._sign(roll)
            if roll is not None and roll.check(["outcome"]):
                if (outcome := roll.get("outcome").decode()) != _COMPLETE:
                    raise LaunchError(outcome)
                return roll
            time.sleep(next(pauses))

    def _sign(self, roll: dist.Store) -> None:
        placement = self._placement
        remedy = f"Check the variables that {placement.launcher} sets, and that no other job uses this port."
        if (size := int(roll.get("size"))) != placement.world_size:
            sizes = f"Rank 0 has a WORLD_SIZE of {size}, and rank {placement.rank} of {placement.world_size}."
            roll.set("problem", f"{sizes} {remedy}")
        elif roll.add(f"rank/{placement.rank}", 1) > 1:
            roll.set("problem", f"Two processes have RANK {placement.rank}. {remedy}")
        else:
            roll.append("arrived", f",{placement.rank}")  # type: ignore[attr-defined]
            roll.add("count", 1)

    def _absent(self, roll: dist.Store | None) -> str:
        size = self._placement.world_size
        arrived = set(map(int, roll.get("arrived").split(b","))) if roll is not None else set()
        absent = [rank for rank in range(size) if rank not in arrived] if arrived else []
        return f"Of {size} processes, {name_ranks(absent or [0])} did not arrive at init()"

    def _waited(self) -> float:
        return time.monotonic() - self._started

    def _pauses(self, complaint: Callable[[], str], grace: float = 0) -> Iterator[float]:
        """Growing pauses between looks. Warns once, and raises at the timeout."""
        pause = 0.002
        while self._waited() < self._timeout + grace:
            if self._waited() > self._warn_after and not self._warned:
                self._warned = True
                self._log.warning("samestep: %s within %g s. Still waiting.", complaint(), self._warn_after)
            yield (pause := min(pause * 1.3, 0.25))
        raise LaunchError(
            f"{complaint()}. Rank {self._placement.rank} gave up after {self._timeout:g} s. Read the missing "
            "ranks' logs, or raise init(timeout=...)."
        )


def serve_store(only_on: str | None, timeout: float, port: int = 0) -> dist.TCPStore:
    """On one address, or with None on all. Left to itself, a store listens on all, whatever its host."""
    listener = network.listen(only_on, port)
    return dist.TCPStore(
        only_on or LOOPBACK,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def tcp_store(store: dist.Store) -> dist.TCPStore | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None


def own_address(store: dist.Store, size: int) -> str:
    """The address at which the others reach this process. Joint."""
    server = tcp_store(store)
    if server is None:
        return network.own_name_address() if size > 1 else LOOPBACK
    address = network.address_towards(server.host)
    # On the store's own host, that way may be loopback. The way to another host is not.
    if not network.is_loopback(address):
        store.set("address/outside", address)
    if store.add("address/count", 1) == size:
        store.compare_set("address/outside", "", address)
    if network.is_loopback(address):
        return network.address_towards(store.get("address/outside").decode())
    return address


def _only_on(point: MeetingPoint, placement: Placement) -> str | None:
    """A job that stays on loopback opens no port to the network."""
    host = point.hosts[0]
    if network.is_loopback(host) and (placement.on_one_host or os.environ.get("GLOO_SOCKET_IFNAME") == "lo"):
        return LOOPBACK if host == "localhost" else host
    return None


def _open_port(point: MeetingPoint, only_on: str | None) -> socket.socket:
    for port in point.ports:
        with suppress(OSError):
            return network.listen(only_on, port)
    raise _port_in_use(point)


def _port_in_use(point: MeetingPoint) -> LaunchError:
    return LaunchError(
        f"The port at {point} is in use by another program, or is reserved. Set "
        f"{point.fixed_by or 'MASTER_PORT'} to a free one."
    )


def _greeting(point: MeetingPoint) -> bytes:
    return f"samestep {hashlib.sha256(ascii(point.job).encode()).hexdigest()[:16]} ".encode()


def _greet(listener: socket.socket, greeting: bytes, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0 and poll.poll(1000 * left):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(greeting)


def _listen_at(host: str, port: int) -> bytes:
    """What answers at a port, which may be nothing. Nothing is sent to it."""
    with socket.create_connection((host, port), timeout=1) as connection:
        try:
            return connection.recv(64)
        except TimeoutError:
            return b""
