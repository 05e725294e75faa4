"""Takes snapshots as often as their cost allows, and hands them to this host's launcher and the next's."""

import hashlib
import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import median_low
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from samestep.checkpoint.format.manifest import Part
from samestep.checkpoint.memory.files import MemoryFile, available_bytes
from samestep.checkpoint.store.folder import MANIFEST, part_name
from samestep.runtime.comm.group import Group
from samestep.runtime.link import Link

# Of the time, by our own clocks. They miss some, such as the launcher's, and 3% is promised.
_SHARE = 0.025
# A restart takes longer than this anyway.
_SHORTEST_SECONDS = 0.25
_LONGEST_SECONDS = 10
# Of the memory that is free before the first snapshot.
_MEMORY_SHARE = 0.5
# Only for a thread that was left behind: gloo would count the time for which a job is suspended.
BACKEND_SECONDS = 6 * 3600
_PARTING_SECONDS = 2.0

_log = logging.getLogger("samestep")
_open: list["Keeper"] = []


class Snapshot(NamedTuple):
    """One process's."""

    # Its file, which is left alone until the next snapshot. It may be empty.
    data: memoryview
    facts: Any
    # From every process's facts and the description of its file.
    manifest: Callable[[list[Any], list[Part]], bytes]


class Keeper:
    """Building it is a joint call."""

    def __init__(self, link: Link, group: Group, device: torch.device, key: str) -> None:
        """`key` tells these snapshots from others of the job."""
        self._link, self._group, self._key, self._on_cpu = link, group, key, device.type == "cpu"
        # The thread cannot share the training loop's process group.
        self._backend = group.backends.new("gloo", BACKEND_SECONDS) if group.size > 1 else None
        # By their launchers, of which one machine may have several.
        hosts = defaultdict(list)
        for rank, place in enumerate(group.gather("snapshots", link.round.place)):
            hosts[place].append(rank)
        self._hosts, self._is_first = [*hosts.values()], hosts[link.round.place][0] == group.rank
        self._partners = _partners(self._hosts)
        # Two sets take turns, and the launcher holds the second.
        self._files: list[dict[str, MemoryFile]] = [defaultdict(MemoryFile), defaultdict(MemoryFile)]
        is_alone = torch.get_num_threads() == 1
        self._loop_clock = time.pthread_getcpuclockid(threading.get_ident()) if is_alone else None
        self._ended = threading.Event()
        self._ended.set()
        self._costs: deque[float] = deque(maxlen=3)
        self._asking_seconds = 0.0
        self._last: tuple[int, float] | None = None
        self._next_step, self._count, self._has_told = 0, 0, False
        self._overdue_at, self._room = math.inf, available_bytes() * _MEMORY_SHARE
        self._alerts, self._has_asked = group.alerts, False
        self._all_fit, self._fits, self._is_whole = True, True, False
        for other in _open:
            other._forget()
        _open.append(self)

    @property
    def is_on(self) -> bool:
        """Two that are open would each choose steps of their own, and a resume needs one."""
        return self._all_fit and _open == [self]

    def is_due(self, step: int) -> bool:
        """Between any two steps. It is a joint call at those that all have agreed on."""
        if not self.is_on or (step < self._next_step and not self._is_overdue()):
            return False
        since = (
            None if self._last is None else (time.monotonic() - self._last[1]) / max(1, step - self._last[0])
        )
        cost, asked = median_low(self._costs or [0.0]), time.perf_counter()
        own = self._ended.is_set(), self._fits, cost, since, self._asking_seconds
        idle, fits, costs, paces, waits = zip(*self._group.gather("a snapshot", own), strict=True)
        self._asking_seconds = time.perf_counter() - asked
        if not all(idle):
            self._next_step = step + 1
            return False
        self._all_fit = all(fits)
        seconds = max(_SHORTEST_SECONDS, (max(costs) + min(waits)) / _SHARE)
        self._next_step = step + (math.ceil(seconds / paces[0]) if paces[0] else 1)
        self._overdue_at = time.monotonic() + min(2 * seconds, max(seconds, _LONGEST_SECONDS)) + 1
        self._has_asked = False
        if (
            seconds > _LONGEST_SECONDS
            and self._count > len(self._costs) + 1
            and not self._has_told
            and not self._group.rank
        ):
            self._has_told = True
            _log.warning(
                "samestep: a checkpoint in memory costs %.2f s, so one is taken every %.0f s.",
                max(costs),
                seconds,
            )
        return self.is_on

    def keep(self, step: int, take: Callable[[], Snapshot], notes: Mapping[str, Any]) -> None:
        """A joint call. A resume gets the `notes` back."""
        self._ended.wait()
        started, activity = time.perf_counter(), self._group.activity
        phase, activity.phase = activity.phase, "saving"
        snapshot = take()
        activity.phase, self._count, self._last = phase, self._count + 1, (step, time.monotonic())
        facts = {
            "key": self._key,
            "snapshot": f"{self._link.round.number}-{self._count}",
            "step": step,
            **notes,
        }
        self._ended, self._is_whole = threading.Event(), False
        arguments = snapshot, facts, time.perf_counter() - started
        threading.Thread(target=self._run, args=arguments, name="samestep-keep", daemon=True).start()

    def keep_last(self, step: int, take: Callable[[], Snapshot], notes: Mapping[str, Any]) -> bool:
        """Before the processes stop. Returns whether the launchers have it."""
        if not self.is_on:
            return False
        self.keep(step, take, notes)
        self._ended.wait()
        return all(self._group.gather("a snapshot", self._is_whole))

    def release(self, *, drops: bool = True) -> None:
        """All processes have come to the end. It `drops` the snapshots if the disk has all that matters."""
        self._ended.wait()
        if drops:
            self._link.tell("drop", key=self._key, but=None)
        self._group.backends.destroy(self._backend)

    def _is_overdue(self) -> bool:
        """By any process's clock, as when steps have become slow or an evaluation has come between."""
        if not self._has_asked and time.monotonic() > self._overdue_at:
            self._has_asked = True
            self._group.alert()
        seen, self._alerts = self._alerts, self._group.alerts
        return seen != self._alerts and any(self._group.gather("a snapshot", self._has_asked))

    def _forget(self) -> None:
        self._ended.wait()
        self._next_step = 0
        self._link.tell("drop", key=self._key, but=None)

    def close(self) -> None:
        _open.remove(self)
        if self._ended.wait(_PARTING_SECONDS):
            for file in (file for files in self._files for file in files.values()):
                file.close()

    def _run(self, snapshot: Snapshot, facts: dict[str, Any], cost: float) -> None:
        try:
            before = self._cpu_seconds()
            with suppress(RuntimeError):  # Another process has died, so the round ends.
                self._hand_over(snapshot, facts)
            # An accelerator works on meanwhile.
            cost += (self._cpu_seconds() - before) * self._on_cpu
            # The first two get their pages, which about doubles it.
            self._costs.append(cost / 2 if self._count <= len(self._files) else cost)
        finally:
            self._ended.set()

    def _cpu_seconds(self) -> float:
        """Of this thread and gloo's. Beside PyTorch's own threads, gloo's are taken to match this one."""
        if self._loop_clock is None:
            return 2 * time.thread_time()
        return time.process_time() - time.clock_gettime(self._loop_clock)

    def _hand_over(self, snapshot: Snapshot, facts: dict[str, Any]) -> None:
        group, data, files = self._group, snapshot.data, self._files[0]
        part = Part(bytes=len(data), sha256=hashlib.sha256(data).hexdigest(), tensors=[])
        described, parts, rooms = map(
            list, zip(*self._gather((snapshot.facts, part, self._room)), strict=True)
        )
        sizes = [each["bytes"] for each in parts]
        if not self._has_room(sizes, rooms):
            return
        if data:
            files[part_name(group.rank)].write(data)
        works = []
        for source, target in self._partners.items():
            if sizes[source] and group.rank == source:
                works.append(dist.isend(torch.frombuffer(data, dtype=torch.uint8), target, self._backend))
            if sizes[source] and group.rank == target:
                works.append(
                    dist.irecv(files[part_name(source)].mapped(sizes[source]), source, self._backend)
                )
        if self._is_first:
            files[MANIFEST].write(snapshot.manifest(described, parts))
        for work in filter(None, works):
            work.wait()
        names = [MANIFEST, *(part_name(rank) for rank, size in enumerate(sizes) if size)]
        for name, file in files.items():
            self._link.tell("keep", file.descriptor, **facts, name=name, files=len(names))
        self._link.ask("sync")
        if self._backend is not None:  # Only then can every launcher let go of the one before.
            dist.all_reduce(torch.zeros(1, device="cpu"), group=self._backend)
        self._link.tell("drop", key=self._key, but=facts["snapshot"])
        self._files.reverse()
        self._is_whole = True

    def _has_room(self, sizes: list[int], rooms: list[float]) -> bool:
        """For a process's copy, and for two snapshots of its host's share and of the one before it."""
        needs = {host[0]: 3 * sum(sizes[rank] for rank in host) for host in self._hosts}
        firsts = {rank: host[0] for host in self._hosts for rank in host}
        for source, target in self._partners.items():
            needs[firsts[target]] += 2 * sizes[source]
        short = next((rank for rank, need in needs.items() if need > rooms[rank]), None)
        if short is not None and not self._group.rank:
            _log.warning(
                "samestep: checkpoints in memory would take %.1f GiB on host %s, over half of what is free "
                "there. A restart will resume from the disk.",
                *(needs[short] / 2**30, self._group.members[short].host),
            )
        self._fits = short is None
        return self._fits

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self._group.size
        if self._backend is not None:
            dist.all_gather_object(values, value, group=self._backend)
        return values


def _partners(hosts: list[list[int]]) -> dict[int, int]:
    """For each rank, the one on the next host that gets its copy."""
    pairs = zip(hosts, [*hosts[1:], hosts[0]], strict=True) if len(hosts) > 1 else ()
    return {rank: after[at % len(after)] for host, after in pairs for at, rank in enumerate(host)}
